"""Packed floats in registers, which move to and from memory in vectors of 16 bytes."""

from typing import Any

import numpy as np

from numba_hopper import Const, Record, bfloat16, compile_time, device_function, ptx, unroll
from numba_hopper.kernels.common.aliases import Array, DType, Float32, Pointer, Scalar

VECTOR_BYTES = 16


@compile_time
def _is_bfloat16(dtype: DType) -> bool:
    return bool(np.dtype(dtype) == bfloat16)


@device_function
def to_float32(number: Scalar, dtype: Const[DType]) -> Float32:
    """Convert a number of type `dtype`."""
    return number if dtype.itemsize == 4 else ptx.cvt(number, np.float32)


@device_function
def from_float32(number: Float32, dtype: Const[DType]) -> Scalar:
    """Round a number to `dtype`."""
    return number if dtype.itemsize == 4 else ptx.cvt(number, dtype)


class Vectors(Record):
    """One or more vectors of `width` elements. Indexing returns an element of the first, as `float32`."""

    words: Pointer
    dtype: Const[DType]
    width: Const[int]

    @property
    def word_count(self) -> int:
        """The number of 32-bit words in one vector."""
        return self.width * self.dtype.itemsize // 4

    def get_vector(self, i: int) -> "Vectors":
        """Return vector `i`."""
        return Vectors(self.words + i * self.word_count, self.dtype, self.width)

    def __getitem__(self, j: int) -> Float32:
        if self.dtype.itemsize == 4:
            return ptx.bitcast(self.words[j], np.float32)
        word = self.words[j >> 1]
        if _is_bfloat16(self.dtype):  # one instruction, where `cvt` takes two for the upper half
            return ptx.bitcast(np.uint32(word & 0xFFFF0000 if j & 1 else word << 16), np.float32)
        low, high = ptx.cvt(ptx.bitcast(word, self.dtype), np.float32)
        return high if j & 1 else low

    def pack(self, values: Array) -> None:
        """Round `width` values of type `float32` into the vector."""
        for i in unroll(self.word_count):
            if self.dtype.itemsize == 4:
                self.words[i] = ptx.bitcast(values[i], np.uint32)
            else:
                self.words[i] = ptx.cvt((values[2 * i], values[2 * i + 1]), self.dtype)

    def load(self, address: Pointer, cache: Const[Any] = None) -> None:
        """Load the vector from aligned words."""
        count = min(self.word_count, 4)
        for first in unroll(0, self.word_count, count):
            loaded = ptx.ld(address + first, count, cache=cache)
            for i in unroll(count):
                self.words[first + i] = loaded[i]

    def load_unaligned(self, first: Pointer) -> None:
        """Load the vector word by word. This may also read one element before it, and two after it."""
        if self.dtype.itemsize == 4 or first.address & 2 == 0:  # nothing stalls until the words are used
            for i in unroll(self.word_count):
                self.words[i] = first.view(np.uint32)[i]
        else:
            words = (first - 1).view(np.uint32)
            for i in unroll(self.word_count):
                self.words[i] = ptx.shf("r", words[i], words[i + 1], 16)

    def store(self, address: Pointer, cache: Const[Any] = None) -> None:
        """Store a vector of 16 bytes to aligned words."""
        ptx.st(address, (self.words[0], self.words[1], self.words[2], self.words[3]), cache=cache)
