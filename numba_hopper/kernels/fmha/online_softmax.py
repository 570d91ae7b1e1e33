"""Online softmax with conditional rescaling, for rows whose scores arrive one accumulator at a time.

Weights are relative to a reference score, which follows the row's maximum lazily. It is updated only for a
weight that reaches both 1 and the running sum: the rounding error of such a weight would show in the result,
and as the reference it is exactly 1. So most tiles need no shuffle, and no rescaling of the output.
"""

import math

import numpy as np
from numba import cuda

from numba_hopper import Record, device_function, ptx, registers, unroll, warps, wgmma
from numba_hopper.kernels.common.aliases import Float32, Pointer
from numba_hopper.kernels.common.constants import LOWEST

_MAX_LOG2_WEIGHT = np.float32(8)  # far inside the range of f16
_MAX_OFFSET = np.float32(256)  # a larger offset is rounded too coarsely to cancel the reference
_ZERO, _ONE, _LN_2 = np.float32(0), np.float32(1), np.float32(math.log(2))

type RowPair = tuple[Float32, Float32]
"""A value for each of a thread's two accumulator rows."""


class OnlineSoftmax(Record):
    """A thread's state for its two rows. A score's weight is `2 ** (score * scale + offset)`."""

    references: Pointer
    offsets: Pointer
    sums: Pointer  # of this thread's weights only
    threshold: Pointer  # the largest log2(weight); -inf beyond `_MAX_OFFSET`, so that every tile rescales
    scale: Float32

    def start(self, scores: wgmma.Accumulator) -> None:
        """Convert the first tile's scores to weights, in place. The whole warp calls it."""
        for row in unroll(2):
            self.references[row], self.sums[row] = LOWEST, 0
        self._rescale(scores, _get_thread_maxima(scores))
        self._exponentiate(scores)

    def update(self, scores: wgmma.Accumulator) -> tuple[bool, Float32, Float32]:
        """As `start`, for later tiles. Return whether the output needs rescaling, and each row's factor."""
        maxima, upper, lower = _get_thread_maxima(scores), _ONE, _ONE
        rescaled = cuda.any_sync(
            warps.FULL_MASK, self._needs_rescale(0, maxima) | self._needs_rescale(1, maxima)
        )
        if rescaled:
            upper, lower = self._rescale(scores, maxima)
        self._exponentiate(scores)
        return rescaled, upper, lower

    def reduce_sum(self, row: int) -> Float32:
        """Return the sum of a whole row's weights. The whole warp calls it."""
        total = self.sums[row]
        for distance in unroll(1, 3):
            total += cuda.shfl_xor_sync(warps.FULL_MASK, total, distance)
        return total

    def get_lse(self, row: int, total: Float32) -> Float32:
        """Return the log-sum-exp of a row whose weights sum to `total`."""
        return ptx.fma(self.references[row], self.scale * _LN_2, ptx.lg2_approx(total, ftz=True) * _LN_2)

    def _needs_rescale(self, row: int, maxima: RowPair) -> bool:
        limit = ptx.min(ptx.max(ptx.lg2_approx(self.sums[row], ftz=True), _ZERO), self.threshold[0])
        return ptx.fma(maxima[row], self.scale, self.offsets[row]) >= limit  # both sides can be -inf

    def _rescale(self, scores: wgmma.Accumulator, maxima: RowPair) -> RowPair:
        factors = self._update_reference(0, maxima[0]), self._update_reference(1, maxima[1])
        self.threshold[0] = _MAX_LOG2_WEIGHT
        if ptx.max(abs(self.offsets[0]), abs(self.offsets[1])) > _MAX_OFFSET:
            for i in unroll(len(scores)):
                scores[i] -= self.references[i >> 1 & 1]
            self.offsets[0], self.offsets[1], self.threshold[0] = 0, 0, -np.inf
        return factors

    def _update_reference(self, row: int, maximum: Float32) -> Float32:
        for distance in unroll(1, 3):
            maximum = ptx.max(maximum, cuda.shfl_xor_sync(warps.FULL_MASK, maximum, distance))
        maximum = ptx.max(maximum, self.references[row])
        factor = ptx.ex2_approx((self.references[row] - maximum) * self.scale, ftz=True)
        self.references[row], self.offsets[row] = maximum, maximum * -self.scale
        self.sums[row] *= factor
        return factor

    def _exponentiate(self, scores: wgmma.Accumulator) -> None:
        for i in unroll(len(scores)):
            weight = ptx.ex2_approx(ptx.fma(scores[i], self.scale, self.offsets[i >> 1 & 1]), ftz=True)
            self.sums[i >> 1 & 1] += weight
            scores[i] = weight


@device_function
def _get_thread_maxima(scores: wgmma.Accumulator) -> RowPair:
    """Return the maximum of this thread's scores in each row, by four independent dependency chains."""
    a, b, c, d = scores[0], scores[1], scores[2], scores[3]
    for i in unroll(4, len(scores), 4):
        a, b = ptx.max(a, scores[i]), ptx.max(b, scores[i + 1])
        c, d = ptx.max(c, scores[i + 2]), ptx.max(d, scores[i + 3])
    return ptx.max(a, b), ptx.max(c, d)


@device_function
def make_online_softmax(scale: Float32) -> OnlineSoftmax:
    """Allocate the state. `scale` is positive, and includes the factor log2(e)."""
    state = ptx.ptr(registers(7, np.float32))
    return OnlineSoftmax(state, state + 2, state + 4, state + 6, scale)
