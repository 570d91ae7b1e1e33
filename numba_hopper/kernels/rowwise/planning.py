"""The host side of the row kernels: flattening the leading axes, and choosing the launch configuration."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from numba_hopper import bfloat16, cdiv
from numba_hopper.errors import Invalid
from numba_hopper.kernels.common.aliases import Kernel
from numba_hopper.kernels.common.planning import ceil_power_of_two, floor_power_of_two
from numba_hopper.kernels.rowwise.rows import RowBatch, RowOperand
from numba_hopper.kernels.rowwise.vectors import VECTOR_BYTES
from numba_hopper.ops import DeviceLimits, Job, View

MAX_THREADS = 512
MAX_LENGTH = 2**32
_THREADS_PER_SM = 1024  # the occupancy that `launch_bounds` guarantees
_BLOCK_OVERHEAD_BYTES = 3 * 1024  # of shared memory: the reduction's, and what the driver reserves


class RowLaunchConfig(NamedTuple):
    """How rows map to threads, blocks and clusters."""

    thread_count: int  # per row and block
    cluster_size: int = 1  # the blocks per row
    smem_capacity: int = 0  # the vectors that a thread can cache in shared memory
    rows_per_block: int = 1  # above 1 only if `thread_count` is at most a warp

    def launch(self, job: Job, kernel: Kernel, batch: RowBatch, *args: object, shared: int = 0) -> None:
        """Launch `kernel(batch, *args)`, with `shared` bytes of dynamic shared memory besides the cache."""
        job.launch(
            kernel,
            cdiv(batch.row_count, self.rows_per_block) * self.cluster_size,
            (self.thread_count, self.rows_per_block),
            batch,
            *args,
            cluster=self.cluster_size,
            programmatic=True,
            shared=shared + self.smem_capacity * self.thread_count * self.rows_per_block * VECTOR_BYTES,
        )


def check_float_rows(name: str, x: View, max_length: int = MAX_LENGTH) -> None:
    """Raise `Invalid` unless the row kernels can read the argument `name`."""
    if x.dtype not in (np.float32, np.float16, bfloat16):
        raise Invalid(f"{name} is {x.dtype}, but must be float32, float16 or bfloat16")
    if not x.ndim:
        raise Invalid(f"{name} has no axes, but needs at least one")
    if x.shape[-1] > max_length:
        raise Invalid(f"{name} has rows of {x.shape[-1]} elements, but the limit is {max_length}")


def flatten_rows(*arrays: View) -> tuple[RowBatch, *tuple[RowOperand, ...]]:
    """Merge the leading axes of non-empty arrays, which have the same sizes there, wherever strides allow."""
    sizes: list[int] = []
    axis_strides: list[list[int]] = []
    for axis, size in enumerate(arrays[0].shape[:-1]):
        strides = [array.strides[axis] for array in arrays]
        if size > 1:
            can_merge = bool(axis_strides) and axis_strides[-1] == [size * stride for stride in strides]
            if can_merge:
                axis_strides.pop()
            sizes.append(size * sizes.pop() if can_merge else size)
            axis_strides.append(strides)
    array_strides = zip(*axis_strides or [[0] * len(arrays)], strict=True)
    batch = RowBatch(tuple(sizes or [1]), math.prod(sizes), arrays[0].shape[-1])
    return batch, *map(_make_operand, arrays, array_strides)


def _make_operand(array: View, batch_strides: tuple[int, ...]) -> RowOperand:
    """Convert addresses and strides to elements. `operation` has checked that they are aligned to those."""
    itemsize, (low, high) = array.dtype.itemsize, array.get_address_range()
    return RowOperand(
        replace(array, address=low, shape=((high - low) // itemsize,), strides=(itemsize,)),
        (array.address - low) // itemsize,
        tuple(stride // itemsize for stride in batch_strides),
        array.strides[-1] // itemsize if array.shape[-1] > 1 else 1,
    )


def is_skewed(operand: RowOperand) -> bool:
    """Return whether any contiguous row of `operand` starts inside a vector."""
    itemsize = operand.memory.dtype.itemsize
    start = operand.memory.address // itemsize + operand.offset
    return operand.stride == 1 and any(
        offset * itemsize % VECTOR_BYTES for offset in (start, *operand.batch_strides)
    )


def count_vectors(batch: RowBatch, operand: RowOperand) -> int:
    """Return the largest number of vectors in a row of `operand`."""
    width = VECTOR_BYTES // operand.memory.dtype.itemsize
    return cdiv(batch.length + is_skewed(operand) * (width - 1), width)


def get_full_occupancy_capacity(device: DeviceLimits) -> int:
    """Return the vectors that each thread can cache while four blocks of 256 threads share an SM."""
    cache_bytes = device.shared_bytes_per_sm - 4 * _BLOCK_OVERHEAD_BYTES
    return max(cache_bytes // (_THREADS_PER_SM * VECTOR_BYTES), 1)


def choose_config(
    device: DeviceLimits, batch: RowBatch, x: RowOperand, out: RowOperand | None = None
) -> RowLaunchConfig:
    """Choose the configuration for the rows of `x`. A kernel that stores rows of `out` gets a row cache."""
    vector_count, resident_threads = count_vectors(batch, out or x), _THREADS_PER_SM * device.sm_count
    is_transposed = 0 < abs(x.batch_strides[-1]) < abs(x.stride)
    if is_transposed and vector_count >= 64 and 32 * batch.row_count >= resident_threads:
        return RowLaunchConfig(8, rows_per_block=16)  # adjacent rows share sectors, so a warp takes several
    group_size = ceil_power_of_two(
        max(
            vector_count / (get_full_occupancy_capacity(device) if out else 32),  # amortizes the prologue
            min((vector_count + 1) / 8, 512) if out else 0,  # short rows are fastest at 4 to 7 per thread
            min(math.sqrt(vector_count), 16),  # short rows still read whole sectors
            min(resident_threads / 2 / batch.row_count, vector_count / 2),  # few rows still fill the GPU
        )
    )
    thread_count = min(group_size, 256 if group_size <= 2048 else MAX_THREADS)
    cluster_size = min(group_size // thread_count, floor_power_of_two(device.max_cluster_size))
    rows_per_block = 128 // thread_count if thread_count <= 32 else 1
    cache_bytes = device.max_shared_bytes - _BLOCK_OVERHEAD_BYTES
    max_capacity = cache_bytes // (thread_count * rows_per_block * VECTOR_BYTES)
    capacity = min(cdiv(vector_count, thread_count * cluster_size), max_capacity) if out else 0
    return RowLaunchConfig(thread_count, cluster_size, capacity, rows_per_block)
