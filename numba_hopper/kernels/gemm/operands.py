"""The layouts of 3-D operands, (batch, rows, columns), and repacking of those that TMA cannot load."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from numba_hopper.kernels.common import strided
from numba_hopper.kernels.gemm.schedule import SWIZZLE_BYTES
from numba_hopper.kernels.gemm.traits import OperandLayout
from numba_hopper.ops import Job, View, pad_to_tma_alignment


def transpose(matrices: View, condition: bool = True) -> View:
    """Return the transpose of each matrix if `condition`, and otherwise the matrices unchanged."""
    return matrices.transpose(0, 2, 1) if condition else matrices


def supports_tma_store(matrices: View) -> bool:
    """Whether TMA, which stores whole 16-byte units, can write the rows without writing past their ends."""
    return matrices.is_tma_compatible and matrices.shape[2] == pad_to_tma_alignment(
        matrices.shape[2], matrices.dtype
    )


def is_column_major(matrices: View) -> bool:
    """Whether to treat the matrices as column-major: for TMA if possible, otherwise for coalescing."""
    if matrices.is_tma_compatible != transpose(matrices).is_tma_compatible:
        return not matrices.is_tma_compatible
    _, rows, columns = matrices.shape
    return columns == 1 or (rows > 1 and abs(matrices.strides[1]) < abs(matrices.strides[2]))


def get_majority_layout(group: Sequence[View]) -> OperandLayout:
    """Return the layout that most of a group's elements have."""
    balance = sum(matrices.size if is_column_major(matrices) else -matrices.size for matrices in group)
    return OperandLayout(group[0].dtype, column_major=balance > 0)


def drop_broadcast(matrices: View) -> View:
    """Return a batch of one if the batch axis is broadcast."""
    return matrices[:1] if matrices.strides[0] == 0 else matrices


def allocate_aligned(job: Job, shape: tuple[int, ...], dtype: np.dtype[Any]) -> View:
    """Return a workspace whose rows are padded to 16 bytes. Long rows also start on cache lines."""
    line_length, columns = SWIZZLE_BYTES // dtype.itemsize, pad_to_tma_alignment(shape[2], dtype)
    pitch = columns + -columns % line_length if columns > 4 * line_length else columns
    return job.allocate_workspace((*shape[:2], pitch), dtype)[..., :columns]


def make_loadable(job: Job, matrices: View, layout: OperandLayout) -> View:
    """Return the matrices in the storage order of `layout`, repacked if a tensor map cannot describe them."""
    source = transpose(matrices, layout.column_major)
    if source.is_tma_compatible:
        return source
    target = allocate_aligned(job, drop_broadcast(source).shape, source.dtype)
    strided.copy(job, target, drop_broadcast(source))
    return target[..., : source.shape[2]].broadcast_to(source.shape)


def make_zero_operands(job: Job, a: View, b: View) -> tuple[View, View]:
    """Return zeros with K = 16 to replace operands with K = 0, so that the epilogue still runs."""
    row = job.allocate_workspace((1, 1, 16), a.dtype)
    strided.fill(job, row, 0)
    return row.broadcast_to((*a.shape[:2], 16)), transpose(row).broadcast_to((b.shape[0], 16, b.shape[2]))
