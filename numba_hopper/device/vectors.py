"""Vectorized loads and stores between memory and register arrays, at any alignment."""

import math
from dataclasses import dataclass

import numpy as np

from numba_hopper import ptx
from numba_hopper.device.conversions import convert, pack_word, unpack_word
from numba_hopper.errors import Invalid
from numba_hopper.isa.scalars import NUMBERS, DType, get_unsigned_dtype
from numba_hopper.isa.value_types import Addressable, Array, Integer, Numbers, Pointer, ScalarType
from numba_hopper.lang import Const, Record, compile_time, device_function, registers, static_assert, unroll
from numba_hopper.lang.primitives import as_number
from numba_hopper.ptx.addresses import as_index

MAX_ACCESS_BYTES = 16
MAX_COUNT = 256


@dataclass(frozen=True)
class _AccessPlan:
    """A vector of `count` elements, in segments of `segment`, as accesses of `nbytes`.

    An access moves `per_access` elements, in registers of type `word` that hold `per_word` each.
    `element_bits` is the unsigned type of an element's size.
    """

    count: int
    segment: int
    nbytes: int
    per_access: int
    per_word: int
    word: DType
    element_bits: DType


@compile_time
def _plan_accesses(count: int, segment: int | None, dtype: DType) -> _AccessPlan:
    if type(count) is not int or not 1 <= count <= MAX_COUNT:
        raise Invalid(f"count is {count}, but must be an integer from 1 to {MAX_COUNT}")
    segment = count if segment is None else segment
    if type(segment) is not int or segment < 1 or count % segment:
        raise Invalid(f"segment is {segment}, but must be a divisor of the vector's {count} elements")
    if dtype not in NUMBERS:
        raise Invalid(
            f"address holds {dtype}, but must hold integers or floats; use ptx.ptr(...).view(dtype)"
        )
    size = dtype.itemsize
    nbytes = math.gcd(segment * size, MAX_ACCESS_BYTES)
    word = get_unsigned_dtype(max(min(nbytes, 4), size))
    return _AccessPlan(
        count, segment, nbytes, nbytes // size, word.itemsize // size, word, get_unsigned_dtype(size)
    )


class _VectorLocation(Record):
    """The addresses of a vector's elements. `valid_count` is None, or the offset at which they end."""

    first: Pointer
    stride: Integer
    valid_count: Integer
    plan: Const[_AccessPlan]

    def get_offset(self, i: int) -> Integer:
        return i // self.plan.segment * self.stride + i % self.plan.segment

    def get_address(self, i: int, dtype: Const[ScalarType]) -> Pointer:
        return (self.first + self.get_offset(i)).view(dtype)

    def is_valid(self, i: int) -> bool:
        if self.valid_count is None:
            return True
        return self.get_offset(i) < self.valid_count

    def can_vectorize(self) -> bool:
        """Return whether every access is aligned, and either wholly valid or wholly invalid."""
        if self.plan.per_access == 1:
            return True
        is_aligned: bool = (self.first.address & (self.plan.nbytes - 1)) | (
            self.stride & (self.plan.per_access - 1)
        ) == 0
        if self.valid_count is None:
            return is_aligned
        is_whole = self.is_valid(self.plan.count - 1) & self.is_valid(self.plan.segment - 1)
        return is_aligned & (is_whole | (self.valid_count & (self.plan.per_access - 1) == 0))


@device_function
def _locate_vector(
    first: Pointer, count: Const[int], valid_count: Integer, segment: Const[int | None], stride: Integer
) -> _VectorLocation:
    static_assert((segment is None) == (stride is None), "segment and stride must be given together")
    plan = _plan_accesses(count, segment, first.dtype)
    end = None if valid_count is None else as_index(valid_count)
    return _VectorLocation(first, as_index(0 if stride is None else stride), end, plan)


@device_function
def load_vector(
    address: Addressable,
    count: Const[int],
    dtype: Const[ScalarType] = None,
    valid_count: Integer = None,
    *,
    segment: Const[int | None] = None,
    stride: Integer = None,
) -> Array:
    """Load `count` consecutive elements into a register array, as `nh.registers` allocates.

    Each access has the largest size, up to 16 bytes, that divides the vector's. If an access would be
    misaligned, or would cross `valid_count`, the thread loads element by element instead.

    Each call site has one array, which the next iteration of a loop overwrites. To keep the elements, copy
    them: reading an earlier iteration's array after the call is a compile error.

    Args:
        address: A pointer, such as `ptx.ptr(x, row, column)`, or an array, whose strides are not applied.
        count: The number of elements, from 1 to 256.
        dtype: The type to convert to, as in `store_vector`. By default, that of `address`.
        valid_count: Elements at this offset from `address` or beyond are not read, and are 0. It may be
            negative, or past the vector's end.
        segment: Divides the vector into segments of this many consecutive elements. With segments of 16
            bytes, the accesses of consecutive threads can be coalesced for any `count`.
        stride: The offset from one segment to the next, in elements. Element `i` is then at offset
            `i // segment * stride + i % segment`.
    """
    source = _locate_vector(ptx.ptr(address), count, valid_count, segment, stride)
    return _load_vector(source, source.first.dtype if dtype is None else dtype)


@device_function
def _load_vector(source: _VectorLocation, dtype: Const[ScalarType]) -> Array:
    plan = source.plan
    words = ptx.ptr(registers(plan.count // plan.per_word, plan.word))
    for i in unroll(plan.count // plan.per_word):
        words[i] = 0
    if source.can_vectorize():
        for i in unroll(0, plan.count, plan.per_access):
            if source.is_valid(i):
                address = source.get_address(i, plan.word)
                ptx.ld(address, plan.per_access // plan.per_word, out=words + i // plan.per_word)
    else:
        for i in unroll(plan.count):
            if source.is_valid(i):
                bits = ptx.ld(source.get_address(i, plan.element_bits))
                shift = i % plan.per_word * 8 * plan.element_bits.itemsize
                words[i // plan.per_word] |= bits << np.uint32(shift)
    values = registers(plan.count, dtype)
    for i in unroll(plan.count // plan.per_word):
        unpack_word(words[i], source.first.dtype, ptx.ptr(values, i * plan.per_word))
    return values


@device_function
def store_vector(
    address: Addressable,
    values: Array | Numbers,
    valid_count: Integer = None,
    *,
    segment: Const[int | None] = None,
    stride: Integer = None,
) -> None:
    """Store `values` to consecutive elements, with the accesses of `load_vector`.

    Values are converted to the type of `address`, rounding to nearest even. Conversion to fp8, `int8` or
    `uint8` saturates. A float is not converted to a wider integer type.

    Args:
        address: A pointer, such as `ptx.ptr(x, row, column)`, or an array, whose strides are not applied.
        values: A whole register array, or a tuple of up to 32 numbers of one type.
        valid_count: Elements at this offset from `address` or beyond are not written.
        segment: As in `load_vector`.
        stride: As in `load_vector`.
    """
    if isinstance(values, tuple):
        ptx.bitcast(values, np.uint8)  # rejects a tuple of mixed types, in both back ends
    first = as_number(values[0])
    target = _locate_vector(ptx.ptr(address), len(values), valid_count, segment, stride)
    _store_vector(target, values, type(first))


@device_function
def _store_vector(target: _VectorLocation, values: Array | Numbers, source: Const[ScalarType]) -> None:
    plan, dtype = target.plan, target.first.dtype
    if target.can_vectorize():
        words = registers(plan.per_access // plan.per_word, plan.word)
        for start in unroll(0, plan.count, plan.per_access):
            for i in unroll(len(words)):
                words[i] = pack_word(values, start + i * plan.per_word, source, dtype, plan.word)
            if target.is_valid(start):
                ptx.st(target.get_address(start, plan.word), words)
    else:
        for i in unroll(plan.count):
            if target.is_valid(i):
                ptx.st(target.get_address(i, dtype), convert(values[i], dtype))


vars(load_vector)["allocates_result"] = True  # the compiler checks that a loop does not keep it
for _function in (load_vector, store_vector):
    vars(_function)["title"] = f"nh.{_function.__name__}"
