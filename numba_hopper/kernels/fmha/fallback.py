"""Recomputation in `float64` of the attention rows whose tensor-core result is not finite.

The main loops sum unnormalized products in `float32`, which can overflow although the result is finite.
They also multiply masked values by a weight of 0, which gives NaN if a value is not finite, and they give
NaN for a row of -inf scores. Every such case leaves an infinity or a NaN in the output. So the main loops
need no special cases: the epilogue tests its output, and a warp recomputes each row that fails the test.

Arrays and pointers hold pairs of 16-bit floats as `uint32` words.
"""

import math

import numpy as np
from numba import cuda

from numba_hopper import Const, Record, device_function, ptx, reduce, registers, unroll, warps
from numba_hopper.kernels.common.aliases import Array, DType, Float32, Float64, Int, Pointer

_INITIAL_MAX = -1e300  # below every finite score, and finite itself so that it can be subtracted
_LN_2 = math.log(2)


@device_function
def has_nonfinite(words: Pointer, count: Const[int], dtype: Const[DType]) -> bool:
    """Return whether any float in `count` words is infinite or NaN. Such a float times 0 is NaN."""
    zeros = total = ptx.bitcast(np.uint32(0), dtype)
    for i in unroll(count):
        total = ptx.fma(ptx.bitcast(words[i], dtype), zeros, total)
    return ptx.bitcast(total, np.uint32) != 0


@device_function
def _unpack(word: Int, dtype: Const[DType]) -> tuple[Float64, Float64]:
    low, high = ptx.cvt(ptx.bitcast(word, dtype), np.float32)
    return np.float64(low), np.float64(high)


class Fallback(Record):
    """The attention of single queries to one KV head. The whole warp calls its methods."""

    k: Array  # (keys, head_dim / 2)
    v: Array
    scale_log2: Float64
    head_dim: Const[int]
    dtype: Const[DType]

    def is_required(self, out: Pointer, start: int, stop: int) -> bool:
        """Return whether any of the words from `start` to `stop` of an output row is not finite."""
        words = registers(self.head_dim // 64, np.uint32)
        for i in unroll(self.head_dim // 64):
            index = 32 * i + warps.lane()
            words[i] = 0
            if start <= index < stop:  # relaxed, because L1 may hold the sector from before a TMA store
                words[i] = ptx.ld(out + index, sem="relaxed", scope="gpu")
        return cuda.any_sync(warps.FULL_MASK, has_nonfinite(words, self.head_dim // 64, self.dtype))

    def recompute_row(self, q: Pointer, key_count: int, out: Pointer, start: int, stop: int) -> Float32:
        """Attend to the first `key_count` keys, store words `start` to `stop`, and return the log-sum-exp."""
        sums = registers(self.head_dim // 32, np.float64)
        for i in unroll(self.head_dim // 32):
            sums[i] = 0
        row_max, row_sum, first_key = _INITIAL_MAX, 0.0, np.int32(0)
        # The magnitude applies after the subtraction, which cancels the maximum exactly.
        magnitude, sign = abs(self.scale_log2), -1.0 if self.scale_log2 < 0 else 1.0
        # A NaN sum makes the whole row NaN. The vote tells ptxas that the loop is warp-uniform.
        while cuda.all_sync(warps.FULL_MASK, (first_key < key_count) & (row_sum == row_sum)):
            key = first_key + warps.lane()
            score = sign * self._compute_dot(q, key) if key < key_count else -math.inf
            new_max = max(row_max, reduce.warp(score, "max"))
            correction = np.float64(ptx.ex2_approx((row_max - new_max) * magnitude))
            weight = ptx.ex2_approx((score - new_max) * magnitude) if key < key_count else np.float32(0)
            row_max, row_sum = new_max, row_sum * correction + reduce.warp(weight, "sum")
            for i in unroll(self.head_dim // 32):
                sums[i] *= correction
            self._accumulate_values(sums, weight, first_key, min(np.int32(key_count - first_key), 32))
            first_key = np.int32(first_key + 32)
        factor = 0.0 if row_sum == 0 else np.float64(ptx.rcp_approx(np.float32(row_sum)))
        for i in unroll(self.head_dim // 64):
            index = 32 * i + warps.lane()
            if start <= index < stop:
                pair = np.float32(sums[2 * i] * factor), np.float32(sums[2 * i + 1] * factor)
                out[index] = ptx.cvt(pair, self.dtype)
        return np.float32((row_max * magnitude + ptx.lg2_approx(np.float32(row_sum))) * _LN_2)

    def _compute_dot(self, q: Pointer, key: int) -> Float64:
        row, dot = ptx.ptr(self.k, np.uint32(key), 0), 0.0
        for i in range(self.head_dim // 2):
            (q_low, q_high), (k_low, k_high) = _unpack(q[i], self.dtype), _unpack(row[i], self.dtype)
            dot += q_low * k_low + q_high * k_high
        return dot

    def _accumulate_values(self, sums: Array, weight: Float32, first_key: Int, count: Int) -> None:
        """Add `count` rows of V. Lane `j` holds the weight of key `first_key + j`."""
        for j in range(count):
            key_weight = np.float64(cuda.shfl_sync(warps.FULL_MASK, weight, j))
            row = ptx.ptr(self.v, np.uint32(first_key + j), warps.lane())
            for i in unroll(self.head_dim // 64):
                low, high = _unpack(row[32 * i], self.dtype)
                sums[2 * i] += key_weight * low
                sums[2 * i + 1] += key_weight * high
