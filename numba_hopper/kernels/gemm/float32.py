"""`float32` GEMM on bf16 tensor cores, over the whole exponent range.

Each input is multiplied by `INPUT_SCALE` and split exactly into three bf16 terms. Six of the nine products
of terms are concatenated along K; the other three are below `float32`'s precision. The consumer multiplies
each partial sum by `PARTIAL_SCALE` as it accumulates it.

The scale makes every term a normal number, so nothing underflows, and a finite sum is accurate. An input
from 2**105 up, or a partial sum from 2**82 up, overflows instead. That leaves an infinity or a NaN in the
accumulator, as a non-finite input does, and `FallbackOp` recomputes such elements with `float32` FMAs.
"""

import math
from dataclasses import replace

import numpy as np
from numba import cuda

from numba_hopper import (
    Const,
    Record,
    bfloat16,
    compile_time,
    device_function,
    ptx,
    registers,
    unroll,
    warps,
    wgmma,
)
from numba_hopper.kernels.common import strided
from numba_hopper.kernels.common.aliases import Array, Int, Pointer
from numba_hopper.kernels.gemm import operands
from numba_hopper.kernels.gemm.aliases import PerProblem
from numba_hopper.kernels.gemm.fusion import EpilogueOp
from numba_hopper.kernels.gemm.operands import transpose
from numba_hopper.kernels.gemm.tile_scheduler import WorkTile, select_problem
from numba_hopper.ops import Job, StridedView, View, pad_to_tma_alignment

INPUT_SCALE = 2.0**23  # takes the smallest subnormal to the smallest normal number
PARTIAL_SCALE = INPUT_SCALE**-2
SEGMENT_COUNT = 6

# The term of A and of B in each segment of K, where term 0 is the largest. The smallest products come first.
_A_TERMS, _B_TERMS = (2, 0, 1, 1, 0, 0), (0, 2, 1, 0, 1, 0)
_FALLBACK_COLUMNS = 32  # recomputed at a time; more would spill registers


def get_split_length(k: int) -> int:
    """Return the K of the operands from `split_operands`."""
    return SEGMENT_COUNT * pad_to_tma_alignment(k, np.dtype(bfloat16))


def split_operands(job: Job, a: View, b: View) -> tuple[View, View]:
    """Return bf16 operands with six times the K, whose product is `a @ b / PARTIAL_SCALE`."""
    return _split_operand(job, a, _A_TERMS), transpose(_split_operand(job, transpose(b), _B_TERMS))


def _split_operand(job: Job, matrices: View, terms: tuple[int, ...]) -> View:
    """Split matrices whose last axis is K. The result keeps their major axis."""
    source, column_major, dtype = (
        operands.drop_broadcast(matrices),
        operands.is_column_major(matrices),
        np.dtype(bfloat16),
    )
    batches, rows, k = *source.shape[:2], pad_to_tma_alignment(source.shape[2], dtype)
    shape = (batches, SEGMENT_COUNT * k, rows) if column_major else (batches, rows, SEGMENT_COUNT * k)
    result = transpose(operands.allocate_aligned(job, shape, dtype), column_major)
    segments = replace(
        result, shape=(SEGMENT_COUNT, *result.shape[:2], k), strides=(k * result.strides[2], *result.strides)
    )
    segments = segments.transpose(0, 1, 3, 2) if column_major else segments
    target = StridedView.from_view(segments), tuple(map(np.uint32, np.argsort(terms)))
    vector_size = strided.VECTOR_BYTES // dtype.itemsize
    strided.launch_transform(
        job, _store_terms, target, transpose(source, column_major), segments.shape[1:], vector_size
    )
    return result[:, :rows].broadcast_to((matrices.shape[0], rows, SEGMENT_COUNT * k))


@device_function
def _store_terms(
    target: tuple[Array, tuple[Int, ...]], index: tuple[Int, ...], values: Pointer, count: Const[int]
) -> None:
    """`target` holds the segments, and their indices: three for term 0, two for term 1, one for term 2."""
    segments, segment_indices = target
    words = registers(count // 2, np.uint32)
    for i in unroll(count):
        values[i] *= np.float32(INPUT_SCALE)
    for term in unroll(3):
        for i in unroll(count // 2):
            words[i] = ptx.cvt((values[2 * i], values[2 * i + 1]), bfloat16)
            values[2 * i] -= ptx.bitcast(np.uint32(words[i] << 16), np.float32)
            values[2 * i + 1] -= ptx.bitcast(np.uint32(words[i] & 0xFFFF0000), np.float32)
        for copy in unroll(3):
            if copy < 3 - term:
                address = ptx.ptr(segments, segment_indices[(0, 3, 5)[term] + copy], *index)
                ptx.st(address.view(np.uint32), strided.to_tuple(words, count // 2))


@compile_time
def _get_fallback_columns(accumulator_columns: int) -> int:
    return math.gcd(accumulator_columns, _FALLBACK_COLUMNS)


class FallbackOp(Record):
    """An `AccumulatorOp` that recomputes non-finite sums from the original operands, then applies `inner`."""

    inner: EpilogueOp
    a: PerProblem[Array]
    b: PerProblem[Array]

    def apply(self, acc: wgmma.Accumulator, work: WorkTile, row: Int, column_offset: Int = 0) -> None:
        """Update `acc` in place. Each warp decides separately for each `_FALLBACK_COLUMNS` columns."""
        columns = _get_fallback_columns(acc.columns)
        for j in unroll(acc.columns // columns):
            part, total = acc.part(columns, j), np.float32(0)
            for i in unroll(len(part)):
                total += part[i]  # finite sums are too small to overflow here
            if cuda.any_sync(warps.FULL_MASK, not abs(total) < np.float32(np.inf)):
                self._recompute(part, work, row, work.column + column_offset + j * columns)
        self.inner.apply(acc, work, row, column_offset)

    def _recompute(self, part: wgmma.Accumulator, work: WorkTile, first_row: Int, first_column: Int) -> None:
        """Replace this warp's elements of `part` by dot products. Out-of-bounds indices are clamped."""
        a, b, batch = (
            select_problem(self.a, work.problem),
            select_problem(self.b, work.problem),
            np.uint32(work.batch),
        )
        row, column = np.int32(first_row + part.row(0)), np.int32(first_column + part.column(0))
        upper_row = np.uint32(min(row, np.int32(work.m - 1)))
        lower_row = np.uint32(min(np.int32(row + 8), np.int32(work.m - 1)))
        part.fill(0)
        for k in range(np.int32(a.shape[2])):
            upper, lower = a[batch, upper_row, np.uint32(k)], a[batch, lower_row, np.uint32(k)]
            # The fence stops the compiler from keeping every column's address in registers.
            base = ptx.fence_operand(column)
            for i in unroll(len(part) // 2):
                j = min(np.int32(base + (i >> 1) * 8 + (i & 1)), np.int32(work.n - 1))
                value, element = b[batch, np.uint32(k), np.uint32(j)], (i >> 1) * 4 + (i & 1)
                part[element] = ptx.fma(upper, value, part[element])
                part[element + 2] = ptx.fma(lower, value, part[element + 2])
