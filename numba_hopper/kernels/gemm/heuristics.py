"""Choosing a schedule: by rule for skinny GEMMs, and otherwise by the cost model."""

import functools
import heapq
import itertools
import math
from dataclasses import replace

from numba_hopper import cdiv
from numba_hopper.kernels.gemm.cost_model import CostModel, Workload, count_k_blocks, estimate_cycles_roughly
from numba_hopper.kernels.gemm.schedule import SWIZZLE_BYTES, Schedule
from numba_hopper.kernels.gemm.traits import requires_k_major_b
from numba_hopper.ops import DeviceLimits

# The tile_m, the cluster shape and the values of tile_n of the cooperative candidates. More candidates would
# gain under 1% on average, and each one that is chosen takes seconds to compile.
_COOPERATIVE_TILES = (
    (128, (1, 1), (256,)),
    (128, (2, 1), (256, 240, 224, 208, 176, 160, 128)),
    (128, (1, 2), (256, 160, 96, 80)),
    (128, (2, 2), (256, 224, 160, 128, 96)),
    (256, (2, 1), (192,)),
    (256, (1, 2), (192, 176, 160, 144)),
)
_CLUSTER_SHAPES = ((1, 1), (2, 1), (1, 2), (2, 2))
_SHORTLIST_SIZE = 32  # the number of candidates that get the full cost model
_MAX_SKINNY_SIZE = 64  # up to this M or N, the time is that of reading the other operand from DRAM
_MIN_SPLIT_K_BLOCKS = 16  # a shorter K does not amortize a reduction


def choose_schedule(workload: Workload, device: DeviceLimits, max_row_interleave: int = 1) -> Schedule:
    """Return the schedule with the lowest estimated time among those that `device` can launch."""
    m, n = max(shape.m for shape in workload.shapes), max(shape.n for shape in workload.shapes)
    if min(m, n) <= _MAX_SKINNY_SIZE:
        skinny = _choose_skinny_schedule(workload.swap_ab() if m < n else workload, min(m, n), device)
        return replace(skinny, swap_ab=m < n)
    # Interleaving lengthens K, and gives each subset of rows its own partial tile.
    limit = min(max_row_interleave, SWIZZLE_BYTES // workload.a.alignment, m // 256)
    interleaves = [1, *(count for count in (2, 4, 8) if count <= limit)]

    @functools.cache
    def estimate_cycles(schedule: Schedule) -> float:
        return CostModel(schedule, workload.apply_schedule(schedule), device).optimize().cycles

    best = heapq.nsmallest(2, _make_shortlist(workload, device, interleaves[:2]), key=estimate_cycles)
    variants = (replace(schedule, row_interleave=count) for schedule in best for count in interleaves)
    return min(variants, key=estimate_cycles)


@functools.cache
def get_candidates(itemsize: int, swap_ab: bool = False, row_interleave: int = 1) -> list[Schedule]:
    """Return the schedules that are considered for a GEMM that is not skinny."""
    make = functools.partial(Schedule, swap_ab=swap_ab, row_interleave=row_interleave)
    make_single = functools.partial(make, "single", tile_m=64)
    return [
        *(
            make(tile_m=tile_m, tile_n=tile_n, cluster_m=cluster_m, cluster_n=cluster_n, stream_k=stream_k)
            for tile_m, (cluster_m, cluster_n), tile_n_values in _COOPERATIVE_TILES
            for tile_n in tile_n_values
            for stream_k in (False, True)
        ),
        *(
            make_single(tile_n=tile_n, cluster_m=cluster_m, cluster_n=cluster_n, blocks_per_sm=2)
            for tile_n in (64, 96, 128)
            for cluster_m, cluster_n in _CLUSTER_SHAPES
        ),
        *(
            make_single(tile_n=64, tile_k=256 // itemsize, cluster_m=cluster_m, cluster_n=cluster_n)
            for cluster_m, cluster_n in _CLUSTER_SHAPES[1:]
        ),
        *(make(split_k=split_k) for split_k in (2, 3, 4, 6, 8)),
        *(make_single(split_k=split_k) for split_k in (2, 3, 4, 6)),
        *(make_single(tile_n=64, split_k=split_k, blocks_per_sm=2) for split_k in (2, 3, 4, 6, 8)),
    ]


def is_applicable(schedule: Schedule, workload: Workload) -> bool:
    """Whether a candidate can run a workload with no additional repacking."""
    if requires_k_major_b(schedule, workload.promoted) and not workload.b.k_major:
        return False
    k_blocks = count_k_blocks(workload.shapes[0].k, workload.itemsize)
    can_split = len(workload.shapes) == 1 and k_blocks >= _MIN_SPLIT_K_BLOCKS
    if (schedule.split_k > 1 or schedule.stream_k) and not can_split:
        return False
    # These leave registers for the partial sums.
    promoted_tile_n = (64,) if schedule.blocks_per_sm == 2 else (96, 128, 160, 256)
    return not workload.promoted or (schedule.tile_m < 256 and schedule.tile_n in promoted_tile_n)


def _make_shortlist(workload: Workload, device: DeviceLimits, interleaves: list[int]) -> list[Schedule]:
    estimates, max_cluster_size = [], device.max_cluster_size
    for swap_ab, row_interleave in itertools.product((False, True), interleaves):
        candidates = get_candidates(workload.itemsize, swap_ab, row_interleave)
        transformed = workload.apply_schedule(candidates[0])
        estimates += [
            (estimate_cycles_roughly(schedule, transformed, device), schedule)
            for schedule in candidates
            if schedule.cluster_size <= max_cluster_size and is_applicable(schedule, transformed)
        ]
    return [schedule for _, schedule in heapq.nsmallest(_SHORTLIST_SIZE, estimates, key=lambda pair: pair[0])]


def _choose_skinny_schedule(workload: Workload, n: int, device: DeviceLimits) -> Schedule:
    """Split K until the blocks saturate DRAM, and no further, because the reduction takes time."""
    tile_n, sm_count = max(8, 2 ** math.ceil(math.log2(n))), device.sm_count
    tile_count = sum(shape.batch_count * cdiv(shape.m, 64) for shape in workload.shapes)
    min_k = min(shape.k for shape in workload.shapes)
    max_split_k = count_k_blocks(min_k, workload.itemsize) // _MIN_SPLIT_K_BLOCKS
    has_long_k = max_split_k > 0
    split_k = max(size for size in range(1, 7) if size == 1 or tile_count <= device.cluster_counts[size - 1])
    tile_m, tile_k_bytes, blocks_per_sm = 64, 256 if has_long_k else 128, 2
    if has_long_k and tile_count > sm_count:  # an SM with one block more than the others would finish late
        if workload.a.k_major:
            split_k = 3 if tile_count < 4 * sm_count else 1
        elif tile_n < 64 or 2 * tile_count > 3 * sm_count:
            tile_m, tile_k_bytes = 128, 128
            blocks_per_sm = 1 if workload.promoted and tile_n == 64 else 2  # registers for the partial sums
    elif tile_n < 64:
        split_k = min(split_k, max(sm_count * 3 // 4 // tile_count, 2))
    elif has_long_k and split_k > 1:
        blocks_per_sm = 1  # for more stages
    elif has_long_k and workload.a.k_major:
        split_k = 2
    elif has_long_k:
        tile_m, tile_k_bytes, blocks_per_sm = 128, 128, 1  # for longer contiguous reads of an M-major A
    return Schedule(
        "single",
        tile_m=tile_m,
        tile_n=tile_n,
        tile_k=tile_k_bytes // workload.itemsize,
        split_k=max(min(split_k, max_split_k, device.max_cluster_size), 1),
        blocks_per_sm=blocks_per_sm,
        evict_first=True,
    )
