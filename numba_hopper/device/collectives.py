"""The values and operations of `reduce` and `scan`: scalars or tuples, moved as 32-bit words."""

from typing import Any

import numpy as np
from numba import cuda

from numba_hopper import ptx
from numba_hopper.device.warps import FULL_MASK
from numba_hopper.errors import Invalid
from numba_hopper.isa.scalars import DType, get_component_dtype
from numba_hopper.isa.value_types import Int32, Integer, Number, Numbers, Pointer, ScalarType
from numba_hopper.lang import Const, Record, compile_time, device_function, static_assert, unroll
from numba_hopper.limits import WARP_SIZE

type ReduceOp = Any
"""The name "sum", "min" or "max", a tuple of those, or a device function of two values."""

type Words = Any  # a tuple of `int32`, or a pointer or a `_ShuffleSource` that indexes like one

_get_component_dtype = compile_time(get_component_dtype)


@compile_time
def check_dtype(dtype: ScalarType) -> DType:
    """Return `dtype`, which must be the type of a scalar that can be shuffled."""
    dtype = np.dtype(dtype)
    if dtype.kind not in "iufc" or dtype.itemsize < 4:
        raise Invalid(f"it cannot reduce {dtype}; convert the value to an integer or float of 32 or 64 bits")
    return dtype


@compile_time
def check_op(op: ReduceOp, scalar_count: int) -> None:
    """Validate a named `op`, or the length of a tuple of them, for a value of `scalar_count` scalars."""
    if isinstance(op, tuple) and len(op) != scalar_count:
        raise Invalid(f"op has {len(op)} items and the value has {scalar_count}, but they must match")
    if isinstance(op, str) and op not in ("sum", "min", "max"):
        raise Invalid(f'op is {op!r}, but must be "sum", "min", "max" or a device function')


@compile_time
def _check_fits(words: int, capacity: int) -> None:
    if words > capacity:
        raise Invalid(f"the value has {4 * words} bytes, so make the reducer with nbytes={4 * words} or more")


# Values are shuffled and stored as tuples of 32-bit words.


@device_function
def _split_scalar(scalar: Number, dtype: Const[ScalarType]) -> Words:
    if check_dtype(dtype).kind == "c":
        return to_words((scalar.real, scalar.imag))
    if check_dtype(dtype).itemsize == 4:
        return (ptx.bitcast(scalar, np.int32),)
    return ptx.bitcast(scalar, np.int32)


@device_function
def to_words(value: Numbers) -> Words:
    """Return the bits of `value` as a tuple of `int32`."""
    if not isinstance(value, tuple):
        return _split_scalar(value, type(value))
    if len(value) == 1:
        return to_words(value[0])
    return to_words(value[0]) + to_words(value[1:])


@device_function
def _load_scalar(source: Words, word_index: int, dtype: Const[ScalarType]) -> tuple[Number, int]:
    if check_dtype(dtype).kind == "c":
        real, next_index = _load_scalar(source, word_index, _get_component_dtype(dtype))
        imag, end = _load_scalar(source, next_index, _get_component_dtype(dtype))
        return complex(real, imag), end
    if check_dtype(dtype).itemsize == 4:
        return ptx.bitcast(source[word_index], dtype), word_index + 1
    return ptx.bitcast((source[word_index], source[word_index + 1]), dtype), word_index + 2


@device_function
def load_value(source: Words, word_index: int, example: Numbers) -> tuple[Numbers, int]:
    """Return the value at `source[word_index]`, with the types of `example`, and the next word index."""
    if not isinstance(example, tuple):
        return _load_scalar(source, word_index, type(example))
    head, next_index = load_value(source, word_index, example[0])
    if len(example) == 1:
        return (head,), next_index
    tail, end = load_value(source, next_index, example[1:])
    return (head,) + tail, end  # noqa: RUF005


class _ShuffleSource(Record):
    """The `words` of another `lane`, read by indexing."""

    words: Words
    lane: Integer

    def __getitem__(self, i: int) -> Int32:
        return cuda.shfl_sync(FULL_MASK, self.words[i], self.lane)


@device_function
def shuffle(value: Numbers, lane: Integer) -> Numbers:
    """Return the `value` of `lane`. The whole warp calls it."""
    return load_value(_ShuffleSource(to_words(value), lane), 0, value)[0]


@device_function
def store_words(slot: Pointer, words: Words, capacity: Const[int]) -> None:
    """Store `words` to `slot`, which has room for `capacity`."""
    _check_fits(len(words), capacity)
    for i in unroll(len(words)):
        slot[i] = words[i]


@device_function
def cast_like(value: Numbers, example: Numbers) -> Numbers:
    """Convert `value` back to the types of `example`, after Numba's integer promotion."""
    if not isinstance(example, tuple):
        return type(example)(value)
    if len(example) == 1:
        return (cast_like(value[0], example[0]),)
    return (cast_like(value[0], example[0]),) + cast_like(value[1:], example[1:])  # noqa: RUF005


@device_function
def _combine(a: Numbers, b: Numbers, op: ReduceOp, dtype: Const[ScalarType]) -> Numbers:
    if op == "sum":
        return a + b
    static_assert(
        check_dtype(dtype).kind != "c", 'complex numbers have no order, so op must be "sum" or a function'
    )
    if check_dtype(dtype) == check_dtype(np.float32):
        return ptx.max(a, b, nan=True) if op == "max" else ptx.min(a, b, nan=True)
    return b if b != b or (b > a if op == "max" else b < a) else a


@device_function
def apply_op(a: Numbers, b: Numbers, op: ReduceOp) -> Numbers:
    """Combine two scalars with a named `op`, or two values with a function."""
    if isinstance(op, str):
        return _combine(a, b, op, type(a))
    return op(a, b)


@device_function
def get_block_size() -> Int32:
    """Return the number of threads in a block."""
    return np.int32(cuda.blockDim.x * cuda.blockDim.y * cuda.blockDim.z)


@device_function
def check_lanes(lanes: Integer) -> None:
    """Trap unless `lanes` is a power of two up to 32."""
    if not 1 <= lanes <= WARP_SIZE or lanes & (lanes - 1):
        ptx.trap()
