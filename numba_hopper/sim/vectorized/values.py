"""The values of a group of lanes, and their conversion to and from those of single threads.

A value is uniform, a `Vector`, a `VectorReference`, or a tuple or a record of those. A reference to shared
memory is relative to each lane's own block, or to its cluster if it is remote.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from numba_hopper.isa.tuples import rebuild_tuple
from numba_hopper.sim.core.numbers import NUMBER_TYPES, Undefined
from numba_hopper.sim.memory.arrays import Array, Pointer, SharedArray
from numba_hopper.sim.sanitizer.symbolization import MemoryReference, RecordValue
from numba_hopper.sim.vectorized.lanes import FallbackRequired, Lanes, Mask, get_lanes, pack_mask, require
from numba_hopper.sim.vectorized.vectors import (
    ELEMENT_TYPES,
    Vector,
    broadcast,
    get_element_type,
    get_lane_value,
)

type Piece = tuple[Mask, Any]


class VectorReference:
    """An array or a pointer, `base`, with a vector of byte offsets."""

    __slots__ = ("base", "offsets")

    def __init__(self, base: Any, offsets: Any) -> None:
        self.base = base
        self.offsets = offsets


REFERENCE_TYPES = frozenset((Pointer, Array, SharedArray, VectorReference))


def split_reference(reference: Any) -> tuple[Any, Any]:
    """Return the uniform part of an array or a pointer, and its byte offsets: a vector, or 0."""
    if type(reference) is VectorReference:
        return reference.base, reference.offsets
    require(type(reference) in REFERENCE_TYPES)
    return reference, 0


def make_reference(base: Any, offsets: Any) -> Any:
    """Invert `split_reference`."""
    return VectorReference(base, offsets) if type(offsets) is Vector else base


class Range:
    """The rest of a `range`. `number_type` is `int` in an unrolled loop. The bounds are `int`s or vectors."""

    __slots__ = ("number_type", "start", "step", "stop")

    def __init__(self, number_type: Any, start: Any, stop: Any, step: Any) -> None:
        self.number_type, self.start, self.stop, self.step = number_type, start, stop, step


@dataclass(slots=True)
class Mixed:
    """A value for each of several disjoint masks. A variable holds one from a merge until its next use."""

    pieces: list[Piece]


class IncompatibleValues(Exception):
    """No single value represents two values, because their types or constants differ."""


def is_uniform(value: Any) -> bool:
    """Return whether all the lanes have the same value."""
    if isinstance(value, tuple):
        return all(map(is_uniform, value))
    if type(value) is slice:
        return is_uniform((value.start, value.stop, value.step))
    return not isinstance(value, Vector | VectorReference | Range | RecordValue | MethodType)


def has_reference(value: Any) -> bool:
    """Return whether a uniform value is or contains an array or a pointer."""
    return any(map(has_reference, value)) if isinstance(value, tuple) else isinstance(value, MemoryReference)


def has_shared_reference(value: Any) -> bool:
    """Return whether a value is, or is a tuple that contains, a reference to shared memory."""
    if isinstance(value, tuple):
        return any(map(has_shared_reference, value))
    return type(value) in REFERENCE_TYPES and split_reference(value)[0].space in ("shared", "remote")


def _rebuild_record(example: Any, fields: Any) -> Any:
    record = object.__new__(type(example))
    vars(record).update(zip(vars(example), fields, strict=True))
    return record


_record_examples = WeakKeyDictionary[RecordValue, RecordValue]()


def get_example(value: Any, lane: int) -> Any:
    """Return a single thread's value with the type of `value`, and outside records its numbers in `lane`."""
    kind = type(value)
    if kind is Vector:
        return get_lane_value(value, lane)
    if kind is VectorReference:
        return value.base
    if isinstance(value, tuple):
        return rebuild_tuple(value, [get_example(item, lane) for item in value])
    if isinstance(value, RecordValue):
        if value not in _record_examples:
            _record_examples[value] = _rebuild_record(value, get_example(tuple(vars(value).values()), lane))
        return _record_examples[value]
    if kind is MethodType:
        return MethodType(value.__func__, get_example(value.__self__, lane))
    require(kind is not Range)
    return value


def _get_geometry(reference: Any) -> tuple[Any, ...]:
    """Return everything about an array or a pointer but its address."""
    buffer, space = reference.buffer, reference.space
    memory = buffer if buffer.block is None else (buffer.start, space != "shared" and buffer.block.rank)
    if type(reference) is Pointer:
        return memory, space, reference.dtype
    return memory, space, reference.dtype, reference.extents, reference.byte_strides, reference.alignment


def _combine_integers(one: Any, other: Any, lanes: Lanes) -> Any:
    if one is other or (type(one) is int is type(other) and one == other):
        return one
    return np.where(lanes.flags, other, one)


def combine(one: Any, other: Any, lanes: Lanes) -> Any:
    """Return the value that is `other` in `lanes` and `one` elsewhere. Raises `IncompatibleValues`."""
    if one is other:
        return one
    kind, other_kind = type(one), type(other)
    if (kind is Vector or kind in ELEMENT_TYPES) and (other_kind is Vector or other_kind in ELEMENT_TYPES):
        if get_element_type(one) is not get_element_type(other):
            raise IncompatibleValues
        if kind is other_kind is not Vector and kind.pack(one.v) == kind.pack(other.v):
            return one
        return np.where(lanes.flags, broadcast(other, 1), broadcast(one, 1))
    if kind in REFERENCE_TYPES and other_kind in REFERENCE_TYPES:
        (base, offsets), (other_base, other_offsets) = split_reference(one), split_reference(other)
        if _get_geometry(base) != _get_geometry(other_base):
            raise IncompatibleValues
        other_offsets = other_offsets + (other_base.addr - base.addr)
        return make_reference(base, _combine_integers(offsets, other_offsets, lanes))
    if kind is other_kind:
        if isinstance(one, tuple) and len(one) == len(other):
            return rebuild_tuple(one, [combine(a, b, lanes) for a, b in zip(one, other, strict=True)])
        if isinstance(one, RecordValue):
            fields = combine(tuple(vars(one).values()), tuple(vars(other).values()), lanes)
            return _rebuild_record(one, fields)
        if kind is MethodType and one.__func__ is other.__func__:
            return MethodType(one.__func__, combine(one.__self__, other.__self__, lanes))
        if kind is Range and one.number_type is other.number_type:
            pairs = (one.start, other.start), (one.stop, other.stop), (one.step, other.step)
            bounds = tuple(_combine_integers(a, b, lanes) for a, b in pairs)
            if one.number_type is not int or is_uniform(bounds):
                return Range(one.number_type, *bounds)
        if kind in (int, bool, float, str) and repr(one) == repr(other):
            return one
    raise IncompatibleValues


def get_pieces(value: Any, mask: Mask) -> list[Piece]:
    """Return the pieces of any value that cover `mask`."""
    if type(value) is not Mixed:
        return [(mask, value)]
    return [(part, each) for whole, each in value.pieces if (part := whole & mask)]


_MAX_PIECES = 64


def coalesce(pieces: Sequence[Piece], width: int) -> Any:
    """Return one value for all the pieces, or else a `Mixed` of mutually incompatible ones."""
    result: list[Piece] = []
    for mask, value in pieces:
        for index, (earlier_mask, earlier) in enumerate(result):
            try:
                combined = value if value is earlier else combine(earlier, value, get_lanes(mask, width))
            except IncompatibleValues:
                continue
            result[index] = earlier_mask | mask, combined
            break
        else:
            result.append((mask, value))
            require(len(result) <= _MAX_PIECES)
    return result[0][1] if len(result) == 1 else Mixed(result)


def rebase_reference(base: Any, buffer: Any, address: int) -> Pointer | Array:
    """Return an array or a pointer like `base`, at `address` of `buffer`."""
    pointer = Pointer(buffer, address, base.dtype, base.space)
    return (
        pointer if type(base) is Pointer else Array(pointer, base.extents, base.byte_strides, base.alignment)
    )


def scatter(value: Any, indices: Any, get_buffers: Callable[[Any, Any], list[Any]]) -> list[Any]:
    """Return the value of each lane in `indices`. `get_buffers` returns their buffers for a reference."""
    kind = type(value)
    if kind is Vector:
        number_type, active = NUMBER_TYPES[value.dtype], value[indices]
        if number_type.kind == "f" and (number_type.itemsize < 4 or np.isnan(active).any()):
            return [get_lane_value(active, position) for position in range(len(active))]
        return list(map(number_type.box, active.tolist()))
    if kind in REFERENCE_TYPES:
        base, offsets = split_reference(value)
        buffers = get_buffers(base, indices)
        if base is value:
            references = {buffer: rebase_reference(base, buffer, base.addr) for buffer in set(buffers)}
            return list(map(references.__getitem__, buffers))
        return list(
            map(rebase_reference, itertools.repeat(base), buffers, (base.addr + offsets[indices]).tolist())
        )
    if is_uniform(value) and not has_reference(value):
        return [value] * len(indices)
    if kind is slice:
        return [slice(*each) for each in scatter((value.start, value.stop, value.step), indices, get_buffers)]
    require(isinstance(value, tuple))
    rows = zip(*[scatter(item, indices, get_buffers) for item in value], strict=True)
    return list(rows) if kind is tuple else [rebuild_tuple(value, row) for row in rows]


def _get_signature(value: Any) -> object:
    """Return a key that is equal for the values of threads that one value can represent."""
    kind = type(value)
    if kind in ELEMENT_TYPES:
        return kind
    if kind in REFERENCE_TYPES:
        return _get_geometry(value)
    if isinstance(value, tuple):
        return kind, *map(_get_signature, value)
    if kind is Undefined:
        return value.reason
    require(value is None or kind in (int, bool, float))
    return kind, repr(value)


def _gather_alike(results: Sequence[Any], lanes: Lanes) -> Any:
    """Implement `gather`, or raise `IncompatibleValues` unless all the signatures are equal."""
    first = results[0]
    kind = type(first)
    if len(set(map(type, results))) > 1 and kind not in REFERENCE_TYPES:
        raise IncompatibleValues
    if first is None:
        return None
    if kind in ELEMENT_TYPES:
        pack = kind.pack
        data = b"".join([pack(number.v) for number in results])
        is_constant = data == data[: kind.itemsize] * len(results)
        return first if is_constant else lanes.expand(np.frombuffer(data, kind.dtype))
    if isinstance(first, tuple) and len(set(map(len, results))) == 1:
        return rebuild_tuple(first, [_gather_alike(column, lanes) for column in zip(*results, strict=True)])
    if len(set(map(_get_signature, results))) > 1:
        raise IncompatibleValues
    if kind not in REFERENCE_TYPES:
        return first
    offsets = np.array([result.addr - first.addr for result in results])
    return VectorReference(first, lanes.expand(offsets)) if offsets.any() else first


def gather(results: Sequence[Any], lanes: Lanes) -> Any:
    """Return the value, possibly `Mixed`, that has one of `results` in each of `lanes`."""
    try:
        return _gather_alike(results, lanes)
    except IncompatibleValues:
        pass
    positions: dict[object, list[int]] = {}
    for position, result in enumerate(results):
        positions.setdefault(_get_signature(result), []).append(position)
    if len(positions) > _MAX_PIECES:
        raise FallbackRequired
    pieces = []
    for chosen in positions.values():
        flags = np.zeros(lanes.width, np.bool_)
        flags[lanes.indices[chosen]] = True
        part = get_lanes(pack_mask(flags), lanes.width)
        pieces.append((part.mask, _gather_alike([results[position] for position in chosen], part)))
    return Mixed(pieces)
