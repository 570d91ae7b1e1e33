"""Operators, attributes and subscripts, for a group of lanes."""

import operator
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from numba_hopper.sim.core.numbers import Number, NumberType
from numba_hopper.sim.cuda_api.cuda_module import CUDA
from numba_hopper.sim.frontend.cast_insertion import Cast, apply_cast
from numba_hopper.sim.memory.arrays import Pointer
from numba_hopper.sim.sanitizer.symbolization import MemoryReference, RecordValue
from numba_hopper.sim.vectorized.batch import Batch, Wait
from numba_hopper.sim.vectorized.lanes import pack_mask, require
from numba_hopper.sim.vectorized.registers import RegisterFile, load_registers, store_registers
from numba_hopper.sim.vectorized.values import (
    REFERENCE_TYPES,
    Mixed,
    Range,
    VectorReference,
    coalesce,
    has_reference,
    is_uniform,
    make_reference,
    split_reference,
)
from numba_hopper.sim.vectorized.vectors import (
    ELEMENT_TYPES,
    SCALAR_TYPES,
    Vector,
    apply,
    broadcast,
    get_element_type,
)

_AXES = {"x": 0, "y": 1, "z": 2}
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_ADDRESS_INDEPENDENT = ("dtype", "shape", "strides", "size", "ndim", "itemsize", "nbytes")


class Invocation(NamedTuple):
    """The result of an operation that calls a kernel's function, which the interpreter must enter."""

    function: Any
    args: tuple[Any, ...]
    keywords: dict[str, Any]


def to_index_vector(batch: Batch, index: Any) -> Any:
    """Return a vector of integers as `int64`, without changing any running lane's value."""
    require(index.dtype.kind in "iu")
    result = index.astype(np.int64, copy=False)
    require(index.dtype != np.uint64 or result[batch.lanes.selection].min() >= 0)
    return result


def offset_pointer(batch: Batch, pointer: Any, count: Any, sign: int = 1) -> Any:
    """Return `pointer + sign * count`."""
    base, offsets = split_reference(pointer)
    require(type(base) is Pointer)
    if type(count) is not Vector:
        return make_reference(base + count if sign > 0 else base - count, offsets)
    return VectorReference(base, offsets + to_index_vector(batch, count) * (sign * base.dtype.itemsize))


def apply_operator(batch: Batch, function: Any, left: Any, right: Any) -> Any:
    """Return the result of a binary operator."""
    kind = type(left)
    if kind in SCALAR_TYPES and type(right) in SCALAR_TYPES:
        return function(left, right)
    if kind is Cast:
        lanes = batch.lanes
        return apply_cast(left.to, right, lambda to, value: apply(to, value, lanes=lanes), get_element_type)
    if kind in REFERENCE_TYPES and function in (operator.add, operator.sub):
        return offset_pointer(batch, left, right, 1 if function is operator.add else -1)
    if kind is Vector or type(right) is Vector:
        return apply(function, left, right, lanes=batch.lanes)
    if function in _COMPARISONS:
        require(is_uniform((left, right)) and not has_reference((left, right)))
    else:
        require(all(isinstance(each, tuple | str | Number | int | float) for each in (left, right)))
    return function(left, right)


def get_attribute(batch: Batch, owner: Any, name: str) -> Any:
    """Return `owner.name`."""
    if isinstance(owner, RecordValue):
        member = getattr(type(owner), name, None)
        return Invocation(member.fget, (owner,), {}) if type(member) is property else getattr(owner, name)
    kind = type(owner)
    if kind in REFERENCE_TYPES:
        base, offsets = split_reference(owner)
        if name == "address":
            return base.address if base is owner else int(base.address) + offsets
        if name == "T":
            return make_reference(base.T, offsets)
        return getattr(base, name) if name in _ADDRESS_INDEPENDENT else _bind_method(type(base), name, owner)
    if kind is Vector:
        return owner if name == "real" else _bind_method(Number, name, owner)
    if owner is CUDA.threadIdx or owner is CUDA.blockIdx:
        return (batch.thread_index if owner is CUDA.threadIdx else batch.block_index)[_AXES[name]]
    if owner is CUDA and name == "laneid":
        return batch.lane_index
    require(kind is not Range and not isinstance(owner, MemoryReference))
    return getattr(owner, name)


def _get_method(record: RecordValue, name: str) -> Any:
    return getattr(type(record), name)


def _bind_method(kind: type, name: str, owner: Any) -> MethodType:
    method = getattr(kind, name)
    require(type(method) is FunctionType)
    return MethodType(method, owner)


def _split_index(batch: Batch, array: Any, index: Any) -> tuple[Any, Any]:
    """Return `index` with 0 for each vector, and the lanes' byte offsets from that, after a bounds check."""
    base, offsets = split_reference(array)
    indices = list(index) if isinstance(index, tuple) else [index]
    for axis, each in enumerate(indices):
        if type(each) is Vector:
            require(not any(other is None or other is Ellipsis for other in indices))
            each, size = to_index_vector(batch, each), base.extents[axis]
            active = each[batch.lanes.selection]
            lowest = active[active.argmin()]
            require(-size <= lowest and active[active.argmax()] < size)
            offsets = offsets + (each % size if lowest < 0 else each) * base.byte_strides[axis]
            indices[axis] = 0
    return tuple(indices) if isinstance(index, tuple) else indices[0], offsets


def require_in_bounds(buffer: Any, addresses: Any, size: int) -> None:
    """Require that `size` bytes at one address, or at each of an array, are aligned and within `buffer`."""
    lowest = highest = bits = addresses
    if type(addresses) is Vector:
        lowest, highest = addresses[addresses.argmin()], addresses[addresses.argmax()]
        bits = np.bitwise_or.reduce(addresses)
    require(buffer.start <= lowest and highest <= buffer.stop - size and not bits % size)


def get_element_addresses(batch: Batch, reference: Any, index: Any) -> Any:
    """Return the address of `reference[index]` as an `int` or a vector, or None if it is not one element."""
    base = split_reference(reference)[0]
    require(base.dtype in ELEMENT_TYPES)
    size, buffer = base.dtype.itemsize, base.buffer
    if type(base) is Pointer:
        element, offsets = split_reference(offset_pointer(batch, reference, index))
        addresses = element.addr + offsets
        require_in_bounds(
            buffer, addresses[batch.lanes.selection] if type(addresses) is Vector else addresses, size
        )
        return addresses
    index, offsets = _split_index(batch, reference, index)
    if not is_uniform(index) or (address := base.get_element_address(index)) is None:
        return None
    require(not any(each % size for each in (address, *base.byte_strides)))
    return address + offsets


def get_item(batch: Batch, owner: Any, index: Any) -> Any:
    """Return `owner[index]`."""
    if type(owner) in REFERENCE_TYPES:
        return _load(batch, owner, index)
    if isinstance(owner, RecordValue):
        return Invocation(_get_method(owner, "__getitem__"), (owner, index), {})
    require(isinstance(owner, tuple | str))
    if type(index) is not Vector:
        return owner[index]
    positions = np.unique(to_index_vector(batch, index)[batch.lanes.selection]).tolist()
    pieces = [(pack_mask(index == position) & batch.lanes.mask, owner[position]) for position in positions]
    return coalesce(pieces, batch.width)


def _load(batch: Batch, reference: Any, index: Any) -> Any:
    base, lanes = split_reference(reference)[0], batch.lanes
    addresses = get_element_addresses(batch, reference, index)
    if addresses is None:
        uniform_index, offsets = _split_index(batch, reference, index)
        if is_uniform(uniform_index):
            return make_reference(base[uniform_index], offsets)
        return batch.call(operator.getitem, (reference, index), {})
    if type(base.buffer) is not RegisterFile:
        return batch.load(base, lanes.select(addresses))
    active = addresses[lanes.selection] if type(addresses) is Vector else addresses
    return load_registers(batch, base.buffer, active, base.dtype)


def unpack_array(batch: Batch, array: Any) -> tuple[Any, ...]:
    """Return the items along an array's first axis, if loading them neither blocks nor divides the group."""
    items = tuple(_load(batch, array, index) for index in range(len(split_reference(array)[0])))
    require(not any(type(item) in (Wait, Mixed) for item in items))
    return items


def convert_values(batch: Batch, value: Any, number_type: NumberType) -> Any:
    """Return an array of each running lane's `value`, converted to `number_type`."""
    require(type(value) is Vector or type(value) in SCALAR_TYPES)
    converted = apply(number_type, value, lanes=batch.lanes)
    if type(converted) is Vector:
        return converted[batch.lanes.selection]
    return broadcast(converted, batch.lanes.count)


def set_item(batch: Batch, owner: Any, index: Any, value: Any) -> Any:
    """Execute `owner[index] = value`."""
    if isinstance(owner, RecordValue):
        return Invocation(_get_method(owner, "__setitem__"), (owner, index, value), {})
    base, lanes = split_reference(owner)[0], batch.lanes
    addresses = get_element_addresses(batch, owner, index)
    if addresses is None:
        return batch.call(operator.setitem, (owner, index, value), {})
    require(type(base) is not Pointer or base.dtype.kind == "f" or get_element_type(value).kind != "f")
    values = convert_values(batch, value, base.dtype)
    if type(base.buffer) is not RegisterFile:
        return batch.store(base, lanes.select(addresses), values)
    active = addresses[lanes.selection] if type(addresses) is Vector else addresses
    return store_registers(batch, base.buffer, active, base.dtype, values)
