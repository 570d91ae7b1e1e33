"""Building the kernel launches for a list of GEMM problems."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from numba_hopper import TensorMap, cdiv
from numba_hopper.errors import Invalid
from numba_hopper.kernels.gemm import float32, operands
from numba_hopper.kernels.gemm.cost_model import CostModel, OperandAccess, Workload
from numba_hopper.kernels.gemm.fusion import Fusion
from numba_hopper.kernels.gemm.heuristics import choose_schedule
from numba_hopper.kernels.gemm.kernel import make_kernel
from numba_hopper.kernels.gemm.operands import transpose
from numba_hopper.kernels.gemm.schedule import SWIZZLE_BYTES, Schedule
from numba_hopper.kernels.gemm.stream_k import CONSUMER_WARPS, StreamKParams
from numba_hopper.kernels.gemm.tile_scheduler import (
    ProblemShape,
    TileSchedulerParams,
    TileWidths,
    make_scheduler_params,
)
from numba_hopper.kernels.gemm.traits import GemmTraits, OperandLayout, requires_k_major_b
from numba_hopper.ops import Job, StridedView, View

# A kernel is compiled for one of these numbers of problems. The maximum is what fits in the 32 KB of kernel
# parameters, where a float32 problem has two more arrays.
GROUP_SIZES = (1, 8, 32, 64)
MAX_GROUP_SIZE, MAX_FLOAT32_GROUP_SIZE = 64, 32


class Problem(NamedTuple):
    """A batched GEMM, `out = a @ b`. Each view has three axes."""

    a: View
    b: View
    out: View
    float32_operands: tuple[View, ...] = ()
    """The original A and B, if `a` and `b` are their bf16 terms."""

    @property
    def shape(self) -> ProblemShape:
        """The number of batches, M, N and K."""
        batch_count, m, n = self.out.shape
        return ProblemShape(batch_count, m, n, self.a.shape[2])

    @property
    def is_promoted(self) -> bool:
        """The value of `GemmTraits.promoted`: true for fp8 and for split `float32`."""
        return self.a.dtype.itemsize == 1 or bool(self.float32_operands)

    @property
    def max_row_interleave(self) -> int:
        """The largest `row_interleave` that applies."""
        applies = (
            self.shape.batch_count == 1 and self.a.is_tma_compatible and operands.supports_tma_store(self.out)
        )
        return math.gcd(self.shape.m, 8) if applies else 1

    def swap_ab(self) -> "Problem":
        """Return the problem `out.T = b.T @ a.T`."""
        float32_operands = tuple(map(transpose, reversed(self.float32_operands)))
        return Problem(transpose(self.b), transpose(self.a), transpose(self.out), float32_operands)

    def interleave_rows(self, count: int) -> "Problem":
        """Return a batch of `count` problems, of which number i has the rows `i::count`."""

        def split_rows(matrix: View) -> View:
            (_, rows, columns), (_, row_stride, column_stride) = matrix.shape, matrix.strides
            strides = row_stride, count * row_stride, column_stride
            return replace(matrix, shape=(count, rows // count, columns), strides=strides)

        def split_operands(a: View, b: View) -> tuple[View, View]:
            return split_rows(a), b.broadcast_to((count, *b.shape[1:]))

        float32_operands = self.float32_operands and split_operands(*self.float32_operands)
        return Problem(*split_operands(self.a, self.b), split_rows(self.out), float32_operands)


def launch_problems(job: Job, problems: Sequence[Problem], schedule: Schedule | None, fusion: Fusion) -> None:
    """Launch non-empty problems whose types the tensor cores support. A `schedule` of None is chosen here."""
    if schedule and schedule.cluster_size > job.device.max_cluster_size:
        raise Invalid(
            f"the schedule needs clusters of {schedule.cluster_size} blocks, but the maximum cluster size of "
            f"this device ({job.device.sm_count} SMs) is {job.device.max_cluster_size}"
        )
    longest_first = sorted(problems, key=lambda problem: -problem.shape.k)
    group_size = MAX_FLOAT32_GROUP_SIZE if problems[0].float32_operands else MAX_GROUP_SIZE
    for group in itertools.batched(longest_first, group_size):
        workload, is_single = _describe_workload(group), len(group) == 1
        max_interleave = group[0].max_row_interleave if is_single and fusion.is_identity else 1
        chosen = schedule or choose_schedule(workload, job.device, max_interleave)
        row_interleave = min(chosen.row_interleave, max_interleave)
        chosen = replace(chosen, row_interleave=row_interleave, stream_k=chosen.stream_k and is_single)
        _launch_group(job, group, workload.apply_schedule(chosen), chosen, fusion)


def _launch_group(
    job: Job, problems: Sequence[Problem], workload: Workload, schedule: Schedule, fusion: Fusion
) -> None:
    k_skew = 0
    if schedule.row_interleave > 1:
        row_stride = problems[0].a.strides[1]
        k_skew = (
            row_stride % math.gcd(schedule.row_interleave * row_stride, SWIZZLE_BYTES) // workload.itemsize
        )
        problems = [problems[0].interleave_rows(schedule.row_interleave)]
    if schedule.swap_ab:
        problems = [problem.swap_ab() for problem in problems]
    min_k_bytes = min(problem.shape.k for problem in problems) * workload.itemsize
    k_tile_count = cdiv(min_k_bytes, schedule.get_tile_k_bytes(workload.itemsize))
    schedule = replace(schedule, split_k=min(schedule.split_k, k_tile_count))  # each block needs a K tile

    traits, model = _make_traits(problems, schedule), CostModel(schedule, workload, job.device)
    widths = model.optimize().widths
    params = _make_group_params(problems, schedule, widths, k_skew)
    kernel = make_kernel(traits, fusion.get_function(schedule.swap_ab))
    a, b, out = map(_pad_group, _make_matrix_arguments(job, problems, traits))
    arguments = a, b, out, _pad_group(params), fusion.extras
    stream_k: Any = _allocate_stream_k_params(job, schedule) if schedule.stream_k else ()
    float32_operands = tuple(
        _pad_group([StridedView.from_view(view) for view in views])
        for views in zip(*(problem.float32_operands for problem in problems), strict=True)
    )

    cluster_count, cluster_size = int(params[-1].end_tile), schedule.cluster_size
    if schedule.split_k == 1:  # a persistent grid
        max_clusters = job.get_max_active_clusters(
            kernel, schedule.thread_count, *arguments, stream_k, float32_operands, cluster=cluster_size
        )
        if not max_clusters:
            raise Invalid(f"the occupancy of {schedule} on this device ({job.device.sm_count} SMs) is 0")
        cluster_count = min(model.resident_clusters if stream_k else cluster_count, max_clusters)
    if stream_k and widths:
        slices = model.estimate_single(widths, cluster_count).slices
        stream_k = stream_k._replace(**{name: np.int32(value) for name, value in slices._asdict().items()})
    job.launch(
        kernel,
        cluster_count * cluster_size,
        schedule.thread_count,
        *arguments,
        stream_k,
        float32_operands,
        cluster=cluster_size if cluster_size > 1 else None,
        programmatic=True,
    )


def _describe_workload(problems: Sequence[Problem]) -> Workload:
    largest = max(problems, key=lambda problem: math.prod(problem.shape))
    a, b = OperandAccess.from_view(largest.a), OperandAccess.from_view(transpose(largest.b))
    return Workload(
        [problem.shape for problem in problems], a, b, largest.a.dtype.itemsize, largest.is_promoted
    )


def _make_traits(problems: Sequence[Problem], schedule: Schedule) -> GemmTraits:
    a = operands.get_majority_layout([problem.a for problem in problems])
    b = operands.get_majority_layout([problem.b for problem in problems])
    out = operands.get_majority_layout([problem.out for problem in problems])
    if a.dtype.itemsize != 2:  # wgmma supports MN-major operands only for 16-bit types
        a = replace(a, column_major=False)
    if b.dtype.itemsize != 2 or requires_k_major_b(schedule, problems[0].is_promoted):
        b = replace(b, column_major=True)
    traits = GemmTraits(
        replace(schedule, swap_ab=False, row_interleave=1),  # so that these variants share one kernel
        a,
        b,
        out,
        tma_store=all(
            operands.supports_tma_store(transpose(each.out, out.column_major)) for each in problems
        ),
        promoted=problems[0].is_promoted,
        partial_scale=float32.PARTIAL_SCALE if problems[0].float32_operands else 1.0,
    )
    traits.check_resources()
    return traits


def _make_group_params(
    problems: Sequence[Problem], schedule: Schedule, widths: TileWidths | None, k_skew: int
) -> list[TileSchedulerParams]:
    params: list[TileSchedulerParams] = []
    for problem in problems:
        first_tile = int(params[-1].end_tile) if params else 0
        entry = make_scheduler_params(schedule, problem.shape, widths, first_tile)
        params.append(entry._replace(k_skew=np.int32(k_skew)))
    return params


def _make_matrix_arguments(
    job: Job, problems: Sequence[Problem], traits: GemmTraits
) -> tuple[list[TensorMap | View], ...]:
    """Return the A, B and result of each problem, as tensor maps or arrays in storage order."""
    a_box, b_box, out_box = traits.boxes

    def make_input(matrices: View, layout: OperandLayout, box: tuple[int, int]) -> TensorMap | View:
        view = operands.make_loadable(job, matrices, layout)
        if traits.schedule.loader == "tma":
            return TensorMap(view, (1, *box), SWIZZLE_BYTES).as_load_only()
        return StridedView.from_view(view)

    def make_output(matrices: View) -> TensorMap | View:
        view = transpose(matrices, traits.out.column_major)
        return (
            TensorMap(view, (1, *out_box), traits.subtile_swizzle)
            if traits.tma_store
            else StridedView.from_view(view)
        )

    return (
        [make_input(problem.a, traits.a, a_box) for problem in problems],
        [make_input(problem.b, traits.b, b_box) for problem in problems],
        [make_output(problem.out) for problem in problems],
    )


def _pad_group(entries: Sequence[object]) -> tuple[object, ...]:
    """Repeat the last entry up to the next of `GROUP_SIZES`."""
    size = next(size for size in GROUP_SIZES if size >= len(entries))
    return (*entries, *[entries[-1]] * (size - len(entries)))


def _allocate_stream_k_params(job: Job, schedule: Schedule) -> StreamKParams:
    """Return parameters with no slices yet, and a workspace for one slice per SM."""
    flag_count, zero = job.device.sm_count * CONSUMER_WARPS, np.int32(0)
    partial_count = job.device.sm_count * schedule.tile_m * schedule.tile_n
    workspace = job.allocate_workspace((partial_count + 2 * flag_count,), np.float32)
    return StreamKParams(
        zero, zero, zero, workspace[:partial_count], workspace[partial_count:].view(np.int64)
    )
