"""`topk`: argument validation and launch configuration.

A few very long rows are split into chunks, and a second launch selects among the chunks' results.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numba_hopper import cdiv
from numba_hopper.errors import Invalid
from numba_hopper.kernels.common import validation
from numba_hopper.kernels.common.aliases import Stream, UserArray
from numba_hopper.kernels.common.planning import ceil_power_of_two, check_shared_bytes, floor_power_of_two
from numba_hopper.kernels.common.tracing import copy_to_output
from numba_hopper.kernels.rowwise import planning
from numba_hopper.kernels.rowwise.rows import RowBatch, RowOperand
from numba_hopper.kernels.selection.kernel import STATIC_SHARED_BYTES, TopKParams, topk_kernel
from numba_hopper.ops import DeviceLimits, Job, TorchOperator, View, is_torch_tracing, operation

MAX_K = 1024
MAX_LENGTH = 2**31 - 16


class TopK(NamedTuple):
    """The result of `topk`."""

    values: UserArray
    indices: UserArray


def topk(x: UserArray, k: int, *, out: Sequence[UserArray] | None = None, stream: Stream = None) -> TopK:
    """Return the `k` largest elements along the last axis, in descending order, and their `int64` indices.

    NaN counts as the largest, as in PyTorch. Of equal elements, the one with the lower index comes first.

    Args:
        x: An array of f32, f16 or bf16, with any shape and strides.
        k: From 0 to 1024, and at most a row's length.
        out: A pair of output arrays, for the values and the indices. By default, new arrays of `x`'s library.
        stream: By default, the current stream of the arrays' library.
    """
    if stream is None and is_torch_tracing():
        return TopK(*copy_to_output(out, _TORCH_OPERATOR(x, k)))
    return _topk(stream, x, k, list(out) if isinstance(out, tuple) else out)


def _make_empty_results(x: UserArray, k: int) -> tuple[UserArray, UserArray]:
    values = x.new_empty((*x.shape[:-1], k))
    return values, values.long()


_TORCH_OPERATOR = TorchOperator(
    "numba_hopper::topk",
    "(Tensor x, SymInt k) -> (Tensor, Tensor)",
    lambda x, k: tuple(topk(x, k)),
    fake=_make_empty_results,
)


@operation("nh.kernels.topk")
def _topk(job: Job, x: View, k: object, out: object) -> TopK:
    planning.check_float_rows("x", x, MAX_LENGTH)
    range_text = f"from 0 to {MAX_K}, and at most a row's length, {x.shape[-1]}"
    k = validation.check_integer("k", k, 0, min(MAX_K, x.shape[-1]), range_text)
    outputs = [None, None] if out is None else out
    if not (isinstance(outputs, list) and len(outputs) == 2):
        raise Invalid("out must be a pair of arrays, for the values and the indices")
    values = job.get_output(outputs[0], (*x.shape[:-1], k), x.dtype)
    indices = job.get_output(outputs[1], values.shape, np.int64)
    if not values.size:
        return TopK(values, indices)
    chunk_count = _choose_chunk_count(job.device, x)
    if chunk_count == 1:
        _launch_kernel(job, k, x, values, indices)
    else:
        shape = *x.shape[:-1], chunk_count * k
        chunk_values, chunk_indices = (
            job.allocate_workspace(shape, x.dtype),
            job.allocate_workspace(shape, np.int64),
        )
        _launch_kernel(job, k, x, chunk_values, chunk_indices)
        _launch_kernel(job, k, chunk_values, values, indices, chunk_indices)
    return TopK(values, indices)


def _choose_chunk_count(device: DeviceLimits, x: View) -> int:
    """Split rows that are too few to fill the GPU, if they are long enough to amortize a second launch."""
    chunk_count = min(device.sm_count // 5 // math.prod(x.shape[:-1]), x.shape[-1] // 2**17)
    return chunk_count if chunk_count >= 4 and x.shape[-1] >= 2**21 else 1


def _launch_kernel(
    job: Job, k: int, x: View, values: View, indices: View, source_indices: View | None = None
) -> None:
    """Select `k` elements from each of `values.shape[-1] // k` chunks of each row."""
    chunk_count = values.shape[-1] // k
    chunk_length = cdiv(x.shape[-1], chunk_count)
    batch, *operands = planning.flatten_rows(x, source_indices or indices, values, indices)
    batch = RowBatch((*batch.shape, chunk_count), batch.row_count * chunk_count, chunk_length)
    operands = [
        operand._replace(
            batch_strides=(*operand.batch_strides, operand.stride * length if chunk_count > 1 else 0)
        )
        for operand, length in zip(operands, (chunk_length, k, k, k), strict=True)
    ]
    config, capacity = _choose_config(job.device, batch, operands[0], k), max(2 * ceil_power_of_two(k), 64)
    params = TopKParams(np.int32(k), np.int32(capacity), x.shape[-1], source_indices is not None)
    shared_bytes = 8 * (capacity + max(capacity, config.thread_count * config.cluster_size))
    check_shared_bytes(job.device, shared_bytes + STATIC_SHARED_BYTES)
    config.launch(job, topk_kernel, batch, *operands, params, shared=shared_bytes)


def _choose_config(device: DeviceLimits, batch: RowBatch, x: RowOperand, k: int) -> planning.RowLaunchConfig:
    """Choose enough threads per row to fill the GPU, and to make `k` candidates a small fraction of them."""
    vector_count = planning.count_vectors(batch, x)
    size_to_fill_gpu = device.sm_count * 384 / batch.row_count
    preferred_size = max(min(max(size_to_fill_gpu, 8 * k), vector_count / 4), min(4 * k, vector_count))
    group_size = min(max(ceil_power_of_two(preferred_size), 32), 4096)
    thread_count = min(group_size, planning.MAX_THREADS)
    cluster_size = min(group_size // thread_count, floor_power_of_two(device.max_cluster_size))
    return planning.RowLaunchConfig(thread_count, cluster_size)
