"""Abstract values: what the compiler knows about a kernel's value.

A constant represents itself, one `Number` represents all run-time values of its type, an `AbstractArray`
represents an array or a range, and the other classes here a pointer, a struct, a record and an iterator.
"""

import enum
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any

from numba_hopper.isa.tuples import rebuild_tuple
from numba_hopper.lang.records import is_const
from numba_hopper.sim.core.numbers import (
    COMPLEX_TYPES,
    NUMBER_TYPES,
    Int32,
    Int64,
    Number,
    NumberType,
    Undefined,
    get_number_type,
)
from numba_hopper.sim.core.operators import unify_types
from numba_hopper.sim.cuda_api import cuda_module
from numba_hopper.sim.cuda_api.cuda_module import CUDA
from numba_hopper.sim.memory.arrays import Array, ElementType, Pointer
from numba_hopper.sim.memory.elements import Struct, get_element_type
from numba_hopper.sim.sanitizer.symbolization import RecordValue

type AbstractValue = Any

UNKNOWN = object()
NUMBERS = (Number, int, float, complex)

_OPAQUE = object()  # anything but None
REPRESENTATIVES = {kind: kind(1) for kind in (*NUMBER_TYPES.values(), *COMPLEX_TYPES.values())}


@dataclass(frozen=True)
class AbstractArray:
    """An element type and a rank. Only an entire statically sized array has a constant `shape`."""

    element_type: ElementType
    ndim: int
    shape: tuple[int, ...] | None = None


@dataclass(frozen=True)
class AbstractPointer:
    """A pointer to any state space."""

    element_type: NumberType


@dataclass(frozen=True)
class AbstractStruct:
    """An element of a structured array."""

    element_type: ElementType


@dataclass(frozen=True)
class AbstractRecord:
    """An `nh.Record`. `key` is the cache key of its `fields`, of which only `Const` ones are constant."""

    record_class: Any
    key: object
    fields: dict[str, AbstractValue] = field(compare=False)


@dataclass(frozen=True, eq=False)
class AbstractIterator:
    """The result of `enumerate` or `zip`."""

    item: AbstractValue


_ABSTRACT_CLASSES = (AbstractArray, AbstractPointer, AbstractStruct, AbstractRecord)
_FOLLOWED_CLASSES = (*NUMBERS, str, enum.Enum, type, FunctionType, Array, Pointer, Struct, *_ABSTRACT_CLASSES)


@functools.cache
def _get_constant_fields(record_class: Any) -> frozenset[str]:
    parameters = record_class._original.signature.parameters
    return frozenset(name for name, parameter in parameters.items() if is_const(parameter.annotation))


def make_abstract_record(record: Any) -> AbstractRecord:
    """Return the abstract value of a record, whose fields may already be abstract."""
    record_class: Any = type(record)
    constant_fields = _get_constant_fields(record_class)
    fields = {
        name: abstract_argument(value) if name in constant_fields else to_runtime(abstract_argument(value))
        for name, value in vars(record).items()
    }
    return AbstractRecord(record_class, tuple(map(get_cache_key, fields.values())), fields)


def _map_tuples(function: Any, *tuples: AbstractValue) -> AbstractValue:
    return rebuild_tuple(tuples[0], map(function, *tuples))


def abstract_value(value: AbstractValue) -> AbstractValue:
    """Return the abstract value of `value`."""
    if isinstance(value, Array):
        return AbstractArray(value.dtype, len(value.extents), value.extents if value.alignment else None)
    if isinstance(value, Pointer | Struct):
        return AbstractPointer(value.dtype) if isinstance(value, Pointer) else AbstractStruct(type(value))
    return (
        _map_tuples(abstract_value, value)
        if isinstance(value, tuple)
        else REPRESENTATIVES.get(type(value), value)
    )


def abstract_argument(value: AbstractValue) -> AbstractValue:
    """Return the abstract value of an argument. That of an unknown class of objects is opaque."""
    if isinstance(value, tuple):
        return _map_tuples(abstract_argument, value)
    if value is UNKNOWN or type(value) is Undefined:
        return UNKNOWN
    if isinstance(value, RecordValue):
        return make_abstract_record(value)
    is_followed = (
        value is None
        or isinstance(value, _FOLLOWED_CLASSES)
        or "__wrapped__" in getattr(value, "__dict__", ())
    )
    return abstract_value(value) if is_followed else _OPAQUE


def get_cache_key(value: AbstractValue) -> object:
    """Return a key that is equal for arguments with equal abstract values."""
    kind = type(value)
    if kind in REPRESENTATIVES:
        return kind
    if isinstance(value, tuple):
        return kind, *map(get_cache_key, value)
    return (kind, value) if isinstance(value, int | float) else abstract_argument(value)


def is_constant(value: AbstractValue) -> bool:
    """Return whether an abstract value is a compile-time constant."""
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    return not (
        value is UNKNOWN
        or value is _OPAQUE
        or isinstance(value, (Number, AbstractIterator, *_ABSTRACT_CLASSES))
    )


def flag_constant_numbers(values: tuple[AbstractValue, ...]) -> Iterator[bool]:
    """Yield whether each value, with tuples flattened, is a constant number."""
    for value in values:
        yield from (
            flag_constant_numbers(value) if isinstance(value, tuple) else [isinstance(value, int | float)]
        )


def to_runtime(value: AbstractValue) -> AbstractValue:
    """Return `value` with each constant number replaced by a run-time number of its type."""
    if isinstance(value, tuple):
        return _map_tuples(to_runtime, value)
    return REPRESENTATIVES[get_number_type(value)] if isinstance(value, int | float | complex) else value


def get_cast_target(value: AbstractValue) -> Any:
    """Return the `Cast.to` that converts to the type of `value`."""
    if isinstance(value, tuple):
        return items if any(items := tuple(map(get_cast_target, value))) else None
    return type(value) if type(value) in REPRESENTATIVES else None


def are_equal(one: AbstractValue, other: AbstractValue) -> bool:
    """Return whether two abstract values are equal."""
    if type(one) is not type(other) or one is other:
        return one is other
    if isinstance(one, tuple):
        return len(one) == len(other) and all(map(are_equal, one, other))
    if type(one) is AbstractIterator:
        return are_equal(one.item, other.item)
    return isinstance(one, (int, float, complex, *_ABSTRACT_CLASSES)) and one == other


def join(one: AbstractValue, other: AbstractValue) -> AbstractValue:
    """Return the least upper bound of two abstract values."""
    if are_equal(one, other) or Undefined in (type(one), type(other)):
        return other if type(one) is Undefined else one
    if type(one) is type(other) and isinstance(one, tuple) and len(one) == len(other):
        return _map_tuples(join, one, other)
    if isinstance(one, NUMBERS) and isinstance(other, NUMBERS):
        return REPRESENTATIVES[unify_types(get_number_type(one), get_number_type(other))]
    if type(one) is type(other) is AbstractArray and (one.element_type, one.ndim) == (
        other.element_type,
        other.ndim,
    ):
        return AbstractArray(one.element_type, one.ndim)
    return UNKNOWN


def _get_element(element_type: ElementType) -> AbstractValue:
    is_struct = issubclass(element_type, Struct)
    return AbstractStruct(element_type) if is_struct else REPRESENTATIVES.get(element_type, UNKNOWN)


def _get_field(struct_type: ElementType, key: str | int, ndim: int) -> AbstractValue:
    """Return the abstract value of a field of a struct, or of an array of them with `ndim` axes."""
    dtype = struct_type.dtype[key]
    element_type = get_element_type(dtype.base)
    return AbstractArray(element_type, ndim + dtype.ndim) if ndim + dtype.ndim else _get_element(element_type)


def get_item(owner: AbstractValue, index: AbstractValue) -> AbstractValue:
    """Return the abstract value of `owner[index]`."""
    if isinstance(owner, tuple):
        return functools.reduce(join, to_runtime(owner)) if type(index) in REPRESENTATIVES else owner[index]
    if type(owner) is AbstractIterator:
        return owner.item
    if type(owner) is AbstractPointer:
        return REPRESENTATIVES[owner.element_type]
    if type(owner) is AbstractStruct:
        return _get_field(owner.element_type, index, 0) if type(index) in (str, int) else UNKNOWN
    if type(owner) is AbstractArray and type(index) is str:
        return _get_field(owner.element_type, index, owner.ndim)
    indices = index if type(index) is tuple else (index,)
    if type(owner) is not AbstractArray or not all(isinstance(each, (*NUMBERS, slice)) for each in indices):
        return UNKNOWN
    left = owner.ndim - sum(type(each) is not slice for each in indices)
    return AbstractArray(owner.element_type, left) if left else _get_element(owner.element_type)


def _get_array_attribute(array: AbstractArray, name: str) -> AbstractValue:
    if name in (array.element_type.dtype.names or ()):
        return _get_field(array.element_type, name, array.ndim)
    if type(method := vars(Array).get(name)) is FunctionType:
        return MethodType(method, array)
    number = REPRESENTATIVES[Int64]
    shape = array.shape or (number,) * array.ndim
    return {
        "shape": shape,
        "size": math.prod(shape),
        "strides": (number,) * array.ndim,
        "ndim": array.ndim,
        "dtype": array.element_type,
        "itemsize": array.element_type.itemsize,
        "T": AbstractArray(array.element_type, array.ndim),
    }[name]


def get_attribute(owner: AbstractValue, name: str) -> AbstractValue:
    """Return the abstract value of `owner.name`. For a record's property, it is the `property`."""
    if type(owner) is AbstractArray:
        return _get_array_attribute(owner, name)
    if type(owner) is AbstractStruct:
        return _get_field(owner.element_type, name, 0)
    if type(owner) is AbstractPointer:
        members = {"dtype": owner.element_type, "address": REPRESENTATIVES[Int64]}
        return MethodType(Pointer.view, owner) if name == "view" else members[name]
    if type(owner) is AbstractRecord:
        if name in owner.fields:
            return owner.fields[name]
        member = getattr(owner.record_class, name)
        return MethodType(member, owner) if type(member) is FunctionType else member
    if any(owner is triple for triple in cuda_module.DIM3_VARIABLES) or (owner is CUDA and name == "laneid"):
        return REPRESENTATIVES[Int32]
    return getattr(owner, name)
