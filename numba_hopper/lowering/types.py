"""The Numba types of this library's values, and conversions between types, dtypes and constants."""

from typing import Any

import numpy as np
from numba.cuda import types
from numba.cuda.typeconv import Conversion

from numba_hopper.isa import scalars
from numba_hopper.isa.arguments import Argument, Constant, Map, Memory, Other, Scalar, Space, Vector
from numba_hopper.isa.scalars import DType
from numba_hopper.lang.records import RecordClass
from numba_hopper.layout.tensor_maps import MapLayout
from numba_hopper.lowering.numba_internals import (
    NumbaType,
    TypingContext,
    numpy_support,
)


class NotConstant(Exception):
    """A value is only known at run time."""


class LibraryType:
    """Marks the types whose attributes and results this library resolves exactly, before inference."""


class Float8Type(types.Number):
    """An 8-bit float. It can be stored and converted, and has no arithmetic."""

    bitwidth = 8


class StaticType(LibraryType, types.Dummy):
    """A hashable Python object that exists only at compile time."""

    def __init__(self, value: Any) -> None:
        self.value = value
        super().__init__(f"constant {value!r}")

    @property
    def key(self) -> object:
        return type(self.value), self.value


class PointerType(LibraryType, types.Type):
    """A pointer to `dtype` in a state space."""

    def __init__(self, dtype: NumbaType, space: Space) -> None:
        self.dtype = dtype
        self.space = space
        super().__init__(f"{space} pointer to {dtype}")

    @property
    def is_32_bit(self) -> bool:
        """Whether it is a 32-bit address in the `shared::cta` or `shared::cluster` window."""
        return self.space in ("shared", "remote")

    def unify(self, context: TypingContext, other: NumbaType) -> "PointerType | None":
        if not isinstance(other, PointerType) or other.dtype != self.dtype:
            return None
        spaces = {self.space, other.space}
        if "remote" not in spaces:
            return PointerType(self.dtype, "generic")
        return None if spaces & {"global", "local"} else PointerType(self.dtype, "remote")

    def can_convert_to(self, context: TypingContext, other: NumbaType) -> Conversion | None:
        return Conversion.safe if self.unify(context, other) == other else None


class StateSpaceArray(types.Array):
    """An array type with a known state space, and optionally a known element count and alignment."""

    def __init__(
        self, array: types.Array, space: Space, count: int | None = None, alignment: int | None = None
    ) -> None:
        self.space, self.count, self.alignment = space, count, alignment
        self.plain = types.Array(array.dtype, array.ndim, array.layout, not array.mutable)
        name = f"{space} {self.plain}" + (f" of {count}" if count else "")
        super().__init__(array.dtype, array.ndim, array.layout, not array.mutable, name=name)

    @property
    def key(self) -> object:
        return self.plain.key, self.space, self.count, self.alignment

    def copy(self, *args: object, **kwargs: object) -> "StateSpaceArray":
        return StateSpaceArray(self.plain.copy(*args, **kwargs), self.space)

    def unify(self, context: TypingContext, other: NumbaType) -> NumbaType | None:
        array = self.plain.unify(context, getattr(other, "plain", other))
        spaces = {self.space, getattr(other, "space", None)}
        if array is None or (len(spaces) > 1 and "remote" not in spaces):
            return array
        return StateSpaceArray(array, "remote" if "remote" in spaces else self.space)

    def can_convert_to(self, context: TypingContext, other: NumbaType) -> Conversion | None:
        """A remote CTA's array never converts to an ordinary one, whose atomics compile differently."""
        if self.space == "remote" and getattr(other, "space", None) != "remote":
            return None
        return super().can_convert_to(context, other)


class TensorMapType(LibraryType, types.Type):
    """A tensor map, which a kernel receives by value and refers to by address."""

    def __init__(self, layout: MapLayout) -> None:
        self.layout = layout
        flags = ", ragged" * layout.ragged + ", empty" * layout.empty
        name = f"Im2colMap{layout.im2col_rank}D" if layout.im2col_rank else "TensorMap"
        super().__init__(f"{name}({layout.dtype}, {layout.box}, swizzle={layout.swizzle}{flags})")


class RecordType(LibraryType, types.Type):
    """A record class, with the values of its constant fields and the types of the others."""

    def __init__(
        self, record_class: RecordClass, constants: dict[str, object], fields: dict[str, NumbaType]
    ) -> None:
        self.record_class = record_class
        self.constants = constants
        self.fields = fields
        members = ", ".join(f"{name}={value}" for name, value in {**fields, **constants}.items())
        super().__init__(f"{record_class.__name__}({members})")

    @property
    def key(self) -> object:
        return self.record_class, tuple(self.constants.items()), tuple(self.fields.items())

    def unify(self, context: TypingContext, other: NumbaType) -> "RecordType | None":
        if not isinstance(other, RecordType) or (self.record_class, self.constants) != (
            other.record_class,
            other.constants,
        ):
            return None
        fields = {
            name: context.unify_pairs(numba_type, other.fields[name])
            for name, numba_type in self.fields.items()
        }
        return None if None in fields.values() else RecordType(self.record_class, self.constants, fields)

    def can_convert_to(self, context: TypingContext, other: NumbaType) -> Conversion | None:
        return Conversion.safe if self.unify(context, other) == other else None


for _fp8 in (scalars.e4m3, scalars.e5m2):
    numpy_support.FROM_DTYPE.setdefault(_fp8, Float8Type(_fp8.name))

_DTYPES = {numpy_support.from_dtype(dtype): dtype for dtype in scalars.PTX_NAMES}


def to_numba_type(dtype: DType) -> NumbaType:
    """Return the Numba type of a NumPy dtype."""
    return numpy_support.from_dtype(dtype)


def to_numpy_dtype(numba_type: NumbaType) -> DType:
    """Return the NumPy dtype of a Numba type."""
    return _DTYPES[numba_type] if numba_type in _DTYPES else numpy_support.as_dtype(numba_type)


def is_number(numba_type: NumbaType) -> bool:
    """Whether a type is one of PTX's scalar types."""
    return types.unliteral(numba_type) in _DTYPES


def normalize_constant(value: object) -> object:
    """Return `value` with every NumPy scalar class or Numba number type replaced by its dtype."""
    if isinstance(value, type) and issubclass(value, np.generic):
        return np.dtype(value)
    if isinstance(value, types.Type) and value in _DTYPES:
        return _DTYPES[value]
    return tuple(map(normalize_constant, value)) if type(value) is tuple else value


def make_constant_type(value: object) -> NumbaType:
    """Return the Numba type that carries the constant `value`."""
    if value is None:
        return types.none
    if type(value) in (bool, int, str):
        return types.literal(value)
    if type(value) is tuple:
        return types.Tuple([make_constant_type(item) for item in value])
    if isinstance(value, np.dtype):
        return types.NumberClass(to_numba_type(value))
    return types.float64 if type(value) is float else StaticType(value)


def get_constant(numba_type: NumbaType) -> Any:
    """Return the constant that a type carries. Raises `NotConstant`."""
    if isinstance(numba_type, types.IntegerLiteral | types.BooleanLiteral | types.StringLiteral):
        return numba_type.literal_value
    if isinstance(numba_type, StaticType | types.Omitted):
        return normalize_constant(numba_type.value)
    if isinstance(numba_type, types.NoneType):
        return None
    if isinstance(numba_type, types.DTypeSpec):
        return to_numpy_dtype(numba_type.dtype)
    if isinstance(numba_type, types.BaseAnonymousTuple):
        return tuple(get_constant(item) for item in numba_type)
    raise NotConstant


def describe_type(numba_type: NumbaType) -> Argument:
    """Return the `Argument` that operand constraints check for a value of this type."""
    if isinstance(numba_type, types.BaseTuple):
        return Vector(tuple(describe_type(item) for item in numba_type))
    if isinstance(numba_type, StateSpaceArray):
        return Memory(
            to_numpy_dtype(numba_type.dtype), numba_type.space, numba_type.count, numba_type.alignment
        )
    if isinstance(numba_type, PointerType | types.Array):
        return Memory(to_numpy_dtype(numba_type.dtype), getattr(numba_type, "space", "generic"))
    if isinstance(numba_type, RecordType):
        return Other(f"a {numba_type.record_class.__name__}")
    if isinstance(numba_type, TensorMapType):
        return Map(**vars(numba_type.layout))
    try:
        return Constant(get_constant(numba_type))
    except NotConstant:
        return (
            Scalar(_DTYPES[numba_type]) if numba_type in _DTYPES else Other(f"a value of type {numba_type}")
        )
