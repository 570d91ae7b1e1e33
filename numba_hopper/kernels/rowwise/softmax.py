"""`softmax`: a row stays in its cluster's shared memory during the reduction, so it is read only once."""

import numpy as np
from numba import cuda

from numba_hopper import Record, device_function, ptx, reduce, registers, unroll
from numba_hopper.kernels.common.aliases import Array, Float32, Int, Stream, UserArray
from numba_hopper.kernels.common.constants import LOG2_E, LOWEST
from numba_hopper.kernels.common.tracing import copy_to_output, make_empty_like
from numba_hopper.kernels.rowwise import planning
from numba_hopper.kernels.rowwise.row_cache import cache_row
from numba_hopper.kernels.rowwise.rows import RowBatch, RowGroup, RowOperand, enter_row_group
from numba_hopper.kernels.rowwise.vectors import Vectors
from numba_hopper.ops import Job, TorchOperator, View, is_torch_tracing, operation

type MaxAndSum = tuple[Float32, Float32]
"""The maximum logit, and the sum of `exp(logit - maximum)`."""


@device_function
def _exp(x: Float32) -> Float32:
    return ptx.ex2_approx(x * np.float32(LOG2_E), ftz=True)


@device_function
def _merge_sums(left: MaxAndSum, right: MaxAndSum) -> MaxAndSum:
    maximum = ptx.max(left[0], right[0])
    return maximum, left[1] * _exp(left[0] - maximum) + right[1] * _exp(right[0] - maximum)


class OnlineNormalizer(Record):
    """A thread's running `MaxAndSum`, in two registers."""

    state: Array

    def add(self, vector: Vectors, index: Int) -> None:
        """Accumulate a vector of logits."""
        maximum = self.state[0]
        for j in unroll(vector.width):
            maximum = ptx.max(maximum, vector[j])
        total = self.state[1] * _exp(self.state[0] - maximum)
        for j in unroll(vector.width):
            total += _exp(vector[j] - maximum)
        self.state[0], self.state[1] = maximum, total

    def reduce_row(self, group: RowGroup, reducer: reduce.ClusterReducer) -> MaxAndSum:
        """Return the result for the whole row. The whole group calls it."""
        return group.all_reduce(reducer, (self.state[0], self.state[1]), _merge_sums)


@device_function
def make_normalizer() -> OnlineNormalizer:
    """Allocate an empty sum."""
    state = registers(2, np.float32)
    state[0], state[1] = LOWEST, 0
    return OnlineNormalizer(state)


class _Probability(Record):
    maximum: Float32
    scale: Float32

    def apply(self, logit: Float32) -> Float32:
        # Squaring a root keeps subnormal probabilities, in fewer instructions than `ex2` without `ftz`.
        root = ptx.ex2_approx((logit - self.maximum) * np.float32(LOG2_E / 2), ftz=True)
        return root * self.scale * root


@cuda.jit(launch_bounds=(planning.MAX_THREADS, 2))
def softmax_kernel(batch: RowBatch, x: RowOperand, out: RowOperand, smem_capacity: int) -> None:
    group = enter_row_group(batch)
    target = group.get_row(out)
    cache = cache_row(group.get_row(x, "-inf", like=target), group.get_slice(target), smem_capacity)
    reducer, normalizer = reduce.cluster(), make_normalizer()
    cache.visit(normalizer)
    maximum, total = normalizer.reduce_row(group, reducer)
    cache.store(target, _Probability(maximum, ptx.rcp_approx(total, ftz=True)))


def softmax(x: UserArray, *, out: UserArray = None, stream: Stream = None) -> UserArray:
    """Compute the softmax over the last axis, in `float32`.

    As in PyTorch, a row that contains NaN or +inf, or only -inf, becomes all NaN.

    Args:
        x: An array of f32, f16 or bf16, with any shape and strides.
        out: The output array, which can be `x` itself. By default, a new array of `x`'s library.
        stream: By default, the current stream of the arrays' library.
    """
    if stream is None and is_torch_tracing():
        return copy_to_output(out, _TORCH_OPERATOR(x))
    return _softmax(stream, x, out)


_TORCH_OPERATOR = TorchOperator(
    "numba_hopper::softmax", "(Tensor x) -> Tensor", softmax, fake=make_empty_like
)


@operation("nh.kernels.softmax")
def _softmax(job: Job, x: View, out: View | None) -> View:
    planning.check_float_rows("x", x)
    out = job.get_output(out, x.shape, x.dtype, in_place=[x])
    if x.size:
        batch, *operands = planning.flatten_rows(x, out)
        config = planning.choose_config(job.device, batch, *operands)
        config.launch(job, softmax_kernel, batch, *operands, np.int32(config.smem_capacity))
    return out
