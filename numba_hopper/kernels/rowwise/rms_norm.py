"""`rms_norm`: a row stays in its cluster's shared memory while its squares are summed."""

import numpy as np
from numba import cuda

from numba_hopper import Record, device_function, ptx, reduce, registers, unroll
from numba_hopper.errors import Invalid
from numba_hopper.kernels.common import validation
from numba_hopper.kernels.common.aliases import Array, Float32, Int, Stream, UserArray
from numba_hopper.kernels.common.tracing import copy_to_output, make_empty_like
from numba_hopper.kernels.rowwise import planning
from numba_hopper.kernels.rowwise.row_cache import PrefetchBuffer, SmemRowCache, cache_row
from numba_hopper.kernels.rowwise.rows import (
    LOADS_IN_FLIGHT,
    Row,
    RowBatch,
    RowOperand,
    ThreadSlice,
    enter_row_group,
)
from numba_hopper.kernels.rowwise.vectors import VECTOR_BYTES, Vectors
from numba_hopper.ops import DeviceLimits, Job, TorchOperator, View, is_torch_tracing, operation

type Capacities = tuple[Int, Int]
"""The vectors of x, and of the weight, that a thread can cache in shared memory."""


class _SumOfSquares(Record):
    total: Array

    def add(self, vector: Vectors, index: Int) -> None:
        total = np.float32(0)
        for j in unroll(vector.width):
            total += vector[j] * vector[j]
        self.total[0] += total


class _Scale(Record):
    factor: Float32

    def apply(self, x: Float32) -> Float32:
        return x * self.factor


@device_function
def _cache_weights(weight: Row, indices: ThreadSlice, capacities: Capacities) -> Int:
    """Start caching the weights that follow those in registers, and return the first index not cached."""
    if weight.width * weight.dtype.itemsize != VECTOR_BYTES:
        return np.int32(0)
    rest = ThreadSlice(np.int32(indices.start + LOADS_IN_FLIGHT * indices.step), indices.stop, indices.step)
    return cache_row(weight, rest, capacities[1], capacities[0]).stop


@device_function
def _prefetch_weights(weight: Row, cache: SmemRowCache, stop: Int, x_capacity: Int) -> PrefetchBuffer:
    """Start loading up to 64 bytes of weights into registers, so that the reduction hides the latency."""
    window = weight.make_window(
        cache.indices, min(64 // (weight.width * weight.dtype.itemsize), LOADS_IN_FLIGHT)
    )
    window.load(cache.indices.start)
    return PrefetchBuffer(window, stop, np.int32(x_capacity * cache.pitch))


@device_function
def _normalize_row(
    batch: RowBatch, operands: tuple[RowOperand, ...], eps: Float32, capacities: Capacities
) -> None:
    group = enter_row_group(batch)
    target = group.get_row(operands[1])
    cache = cache_row(group.get_row(operands[0], like=target), group.get_slice(target), capacities[0])
    weight = group.get_row(operands[-1], like=target)
    stop = _cache_weights(weight, cache.indices, capacities) if len(operands) == 3 else None
    reducer, squares = reduce.cluster(), _SumOfSquares(registers(1, np.float32))
    squares.total[0] = 0
    cache.visit(squares)
    weights = _prefetch_weights(weight, cache, stop, capacities[0]) if len(operands) == 3 else None
    total = group.all_reduce(reducer, squares.total[0], "sum")
    mean = total * ptx.rcp_approx(np.float32(batch.length), ftz=True)
    cache.store(target, _Scale(ptx.rsqrt_approx(mean + eps)), weights)


@cuda.jit(launch_bounds=(planning.MAX_THREADS, 2))
def rms_norm_kernel(
    batch: RowBatch, operands: tuple[RowOperand, ...], eps: Float32, capacities: Capacities
) -> None:
    """`operands` are x, out, and optionally the weight."""
    _normalize_row(batch, operands, eps, capacities)


def rms_norm(
    x: UserArray,
    weight: UserArray = None,
    eps: float | None = None,
    *,
    out: UserArray = None,
    stream: Stream = None,
) -> UserArray:
    """Compute `x / sqrt(mean(x**2) + eps) * weight` over the last axis, in `float32` with one rounding.

    Args:
        x: An array of f32, f16 or bf16, with any shape and strides.
        weight: A vector as long as a row, of any of those types; or None.
        eps: By default 2**-23, the epsilon of `float32`.
        out: The output array, which can be `x` itself. By default, a new array of `x`'s library.
        stream: By default, the current stream of the arrays' library.
    """
    if stream is None and is_torch_tracing():
        return copy_to_output(out, _TORCH_OPERATOR(x, weight, eps))
    return _rms_norm(stream, x, weight, eps, out)


_TORCH_OPERATOR = TorchOperator(
    "numba_hopper::rms_norm",
    "(Tensor x, Tensor? weight, float? eps) -> Tensor",
    rms_norm,
    fake=make_empty_like,
)


@operation("nh.kernels.rms_norm")
def _rms_norm(job: Job, x: View, weight: View | None, eps: object, out: View | None) -> View:
    planning.check_float_rows("x", x)
    if weight is not None:
        planning.check_float_rows("weight", weight)
        if weight.shape != x.shape[-1:]:
            raise Invalid(f"weight has shape {weight.shape}, but must be {x.shape[-1:]}, as a row of x is")
    eps = np.float32(2**-23 if eps is None else validation.check_real("eps", eps, 0))
    out = job.get_output(out, x.shape, x.dtype, in_place=[x])
    if x.size:
        weights = [] if weight is None else [weight.broadcast_to(x.shape)]
        batch, *operands = planning.flatten_rows(x, out, *weights)
        config = planning.choose_config(job.device, batch, *operands[:2])
        weight_capacity = _get_weight_capacity(job.device, config, *operands[1:]) if weights else 0
        capacities = np.int32(config.smem_capacity), np.int32(weight_capacity)
        config = config._replace(smem_capacity=config.smem_capacity + weight_capacity)
        config.launch(job, rms_norm_kernel, batch, tuple(operands), eps, capacities)
    return out


def _get_weight_capacity(
    device: DeviceLimits, config: planning.RowLaunchConfig, out: RowOperand, weight: RowOperand
) -> int:
    """The weights of a row that spans a cluster miss L1. If aligned, they get the unused shared memory."""
    same_layout = out.memory.dtype.itemsize == weight.memory.dtype.itemsize and weight.stride == 1
    if config.cluster_size == 1 or not same_layout or planning.is_skewed(out) or planning.is_skewed(weight):
        return 0
    unused_capacity = planning.get_full_occupancy_capacity(device) - config.smem_capacity
    return max(min(config.smem_capacity - LOADS_IN_FLIGHT, unused_capacity), 0)
