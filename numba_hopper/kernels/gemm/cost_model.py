"""A model of a schedule's time in SM cycles. Its constants are fitted to an H100 SXM.

A *K block* is 128 bytes of K, and a *line* is one row's part of a K block.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from numba_hopper import cdiv
from numba_hopper.kernels.gemm import operands
from numba_hopper.kernels.gemm.schedule import SWIZZLE_BYTES, Schedule
from numba_hopper.kernels.gemm.tile_scheduler import RASTER_GROUP_M, ProblemShape, TileWidths
from numba_hopper.kernels.gemm.traits import GemmTraits, OperandLayout
from numba_hopper.ops import DeviceLimits, View

# The mainloop, per K block. The two tables are indexed by the alignment of the rows in bytes.
TMA_CYCLES_PER_LINE = {128: 0.993, 64: 1.2, 32: 1.55, 16: 2.12}  # one SM alone
L2_CYCLES_PER_LINE = {128: 2.4, 64: 3.01, 32: 3.08, 16: 4.41}  # when all SMs load at once
SMEM_WRITE_CYCLES_PER_LINE = 0.915
SMEM_READ_CYCLES_PER_LINE = 0.898  # for each MMA of 64 rows
TMA_ISSUE_CYCLES = 63  # per box
MMA_CYCLES_PER_ELEMENT = 0.0261  # per element of the tile
NARROW_TILE_SLOWDOWN = 0.0341  # of a tile that is narrower than tile_n
POWER_THROTTLE_SLOWDOWN = 0.579  # of the tensor cores, when all of them run for long
POWER_THROTTLE_ONSET_CYCLES = 67800  # the duration at which half of that slowdown applies
LOAD_LATENCY_CYCLES = 1040  # divided among the stages in flight
STAGE_SWITCH_CYCLES = 232  # exposed if there is only one consumer
PROMOTION_CYCLES = 120  # exposed if no MMA overlaps the promotion
DRAM_BYTES_PER_CYCLE = 2470
OVERLAP_EXPONENT = 6.86  # of the norm that combines overlapping times; infinity would be perfect overlap

# The epilogue, per tile.
TILE_CYCLES = 791
STORE_CYCLES_PER_ELEMENT = 0.137
OVERLAPPED_STORE_CYCLES_PER_ELEMENT = 0.0306
INTERLEAVED_STORE_CYCLES_PER_ELEMENT = 0.0177  # additional, with row_interleave
SUBTILE_CYCLES = 96.9
EXPOSED_SUBTILE_CYCLES = 239  # additional, in the last tile of an overlapped epilogue
SPLIT_K_CYCLES = 2030
FIXUP_STORE_CYCLES = 0.102  # per element of a stream-K slice, in its contributor
FIXUP_LOAD_CYCLES = 0.0579  # per element of a stream-K slice, in its owner
FIXUP_SYNC_CYCLES = 3230  # per stream-K slice

# The launch.
LAUNCH_CYCLES = 1350
PROLOGUE_CYCLES = 1860  # hidden if the grid can be co-resident with the stream's previous one
COOPERATIVE_LAUNCH_CYCLES = 383  # additional
STREAM_K_LAUNCH_CYCLES = 1120  # additional
CLUSTER_LAUNCH_CYCLES_PER_BLOCK = 222

MAX_SLICES_PER_TILE = 4


class OperandAccess(NamedTuple):
    """How the kernel loads an operand: whether it is K-major, and the alignment of its rows in bytes."""

    k_major: bool
    alignment: int

    @classmethod
    def from_view(cls, matrices: View) -> "OperandAccess":
        """Describe matrices whose last axis is K, as they are after any repacking."""
        mn_major = operands.is_column_major(matrices) and matrices.dtype.itemsize == 2
        stored = operands.transpose(matrices, mn_major)
        alignment = (
            max(math.gcd(stored.strides[1], SWIZZLE_BYTES), 16) if stored.is_tma_compatible else SWIZZLE_BYTES
        )
        return cls(not mn_major, alignment)


class Workload(NamedTuple):
    """The problems of one launch, as far as they affect its time."""

    shapes: list[ProblemShape]
    a: OperandAccess
    b: OperandAccess
    itemsize: int
    promoted: bool

    def swap_ab(self) -> "Workload":
        """Return the workload of the transposed problems."""
        shapes = [ProblemShape(batch_count, n, m, k) for batch_count, m, n, k in self.shapes]
        return self._replace(shapes=shapes, a=self.b, b=self.a)

    def interleave_rows(self, count: int) -> "Workload":
        """Return a single problem as a batch of `count` subsets of its rows, with K shifted to align A."""
        if count == 1:
            return self
        ((_, m, n, k),), alignment = self.shapes, min(count * self.a.alignment, SWIZZLE_BYTES)
        k_shift = (alignment - self.a.alignment) // self.itemsize
        b = OperandAccess(True, min(self.a.alignment, self.b.alignment)) if self.b.k_major else self.b
        shape = ProblemShape(count, m // count, n, k + k_shift)
        return self._replace(shapes=[shape], a=OperandAccess(True, alignment), b=b)

    def apply_schedule(self, schedule: Schedule) -> "Workload":
        """Return the workload that the kernel sees, after `row_interleave` and `swap_ab`."""
        workload = self.interleave_rows(schedule.row_interleave)
        return workload.swap_ab() if schedule.swap_ab else workload


class StreamKSlices(NamedTuple):
    """The fields of `StreamKParams` that the model chooses."""

    tile_count: int = 0
    slices_per_tile: int = 0
    k_tiles_per_slice: int = 0


class Estimate(NamedTuple):
    """A time, and the tiling that achieves it."""

    cycles: float
    widths: TileWidths | None = None
    slices: StreamKSlices = StreamKSlices()


def count_k_blocks(k: int, itemsize: int) -> int:
    """Return the number of K blocks that cover `k` elements."""
    return cdiv(k * itemsize, SWIZZLE_BYTES)


def _combine_overlapping(*cycles: float) -> float:
    """Return the time of concurrent activities, which is slightly more than the longest."""
    return float(sum([each**OVERLAP_EXPONENT for each in cycles]) ** (1 / OVERLAP_EXPONENT))


class _KernelProperties(NamedTuple):
    """What the model needs of a `GemmTraits`, cached."""

    width_granularity: int
    stage_count: int
    k_blocks_per_stage: int
    overlaps_epilogue: bool
    subtiles_per_column: float
    launch_cycles: float


@functools.cache
def _get_properties(schedule: Schedule, itemsize: int, b_k_major: bool, promoted: bool) -> _KernelProperties:
    """The constants were fitted with the traits of a 16-bit kernel standing in for every type."""
    half, tile_k_bytes = OperandLayout(np.dtype(np.float16)), schedule.get_tile_k_bytes(itemsize)
    b = OperandLayout(half.dtype, column_major=b_k_major)
    traits = GemmTraits(replace(schedule, tile_k=tile_k_bytes // 2), half, b, half, promoted=promoted)
    return _KernelProperties(
        traits.width_granularity,
        traits.stage_count,
        tile_k_bytes // SWIZZLE_BYTES,
        traits.overlaps_epilogue,
        schedule.mma_m_iterations / traits.subtile_n / schedule.split_k,
        LAUNCH_CYCLES
        + COOPERATIVE_LAUNCH_CYCLES * schedule.has_full_register_budget
        + STREAM_K_LAUNCH_CYCLES * schedule.stream_k
        + CLUSTER_LAUNCH_CYCLES_PER_BLOCK * schedule.cluster_size,
    )


def estimate_cycles_roughly(schedule: Schedule, workload: Workload, device: DeviceLimits) -> float:
    """Return a fast, optimistic estimate, which selects the candidates for `CostModel`."""
    properties = _get_properties(schedule, workload.itemsize, workload.b.k_major, workload.promoted)
    tile_m, tile_n, cluster_m, cluster_n = (
        schedule.tile_m,
        schedule.tile_n,
        schedule.cluster_m,
        schedule.cluster_n,
    )
    min_width, cluster_count = properties.width_granularity, device.cluster_counts[schedule.cluster_size - 1]
    work, k_blocks = 0.0, 0  # `work` is the K blocks per cluster, in tiles of `min_width`
    for batch_count, m, n, k in workload.shapes:
        k_blocks = count_k_blocks(k, workload.itemsize)
        tile_count = batch_count * cdiv(m, tile_m * cluster_m) * cdiv(n, min_width * cluster_n)
        work += tile_count * k_blocks / cluster_count
    if schedule.stream_k:
        work = max(work * 1.05, k_blocks / (MAX_SLICES_PER_TILE + 1) * tile_n / min_width)
    elif len(workload.shapes) == 1:
        work = math.ceil(work / k_blocks) * k_blocks
    l2_cycles = (
        tile_m / cluster_n * L2_CYCLES_PER_LINE[workload.a.alignment]
        + tile_n / cluster_m * L2_CYCLES_PER_LINE[workload.b.alignment]
    )
    smem_cycles = (tile_m + tile_n) * (SMEM_WRITE_CYCLES_PER_LINE + SMEM_READ_CYCLES_PER_LINE)
    k_block_cycles = _combine_overlapping(
        tile_m * tile_n * MMA_CYCLES_PER_ELEMENT, smem_cycles, l2_cycles * 0.7
    )
    overhead = (
        (FIXUP_SYNC_CYCLES + (FIXUP_STORE_CYCLES + FIXUP_LOAD_CYCLES) * tile_m * tile_n) * schedule.stream_k
        + SPLIT_K_CYCLES * (schedule.split_k > 1)
        + PROLOGUE_CYCLES * (schedule.blocks_per_sm == 1)
    )
    return work * min_width / tile_n * k_block_cycles / schedule.split_k + properties.launch_cycles + overhead


class CostModel:
    """The time of one schedule on a device, for the result of `Workload.apply_schedule`."""

    def __init__(self, schedule: Schedule, workload: Workload, device: DeviceLimits) -> None:
        self.schedule, self.workload, self.sm_count = schedule, workload, device.sm_count
        self.properties = _get_properties(schedule, workload.itemsize, workload.b.k_major, workload.promoted)
        self.exclusive_clusters = device.cluster_counts[schedule.cluster_size - 1]  # at one block per SM
        self.resident_clusters = self.exclusive_clusters * schedule.blocks_per_sm
        element_k_blocks = sum(map(math.prod, workload.shapes)) * workload.itemsize / SWIZZLE_BYTES
        mma_cycles = element_k_blocks * MMA_CYCLES_PER_ELEMENT / device.sm_count
        self.throttling = POWER_THROTTLE_SLOWDOWN * mma_cycles / (mma_cycles + POWER_THROTTLE_ONSET_CYCLES)

    def optimize(self) -> Estimate:
        """Return the estimate for the best tile widths. A group's problems have only wide tiles."""
        if len(self.workload.shapes) > 1:
            return Estimate(self._estimate_group())
        return min(self.estimate_single(widths, self.resident_clusters) for widths in self._list_widths())

    def estimate_single(self, widths: TileWidths, cluster_count: int) -> Estimate:
        """Return the estimate for a single problem, with the best stream-K slices if the schedule has any."""
        shape, schedule = self.workload.shapes[0], self.schedule
        tile_rows, k_blocks = self._count_tile_rows(shape), self._count_k_blocks_per_split(shape)
        tile_count = tile_rows * (widths.wide_count + widths.narrow_count)
        waves, wide_waves = (
            cdiv(tile_count, cluster_count),
            cdiv(tile_rows * widths.wide_count, cluster_count),
        )
        active_clusters = (
            min(cluster_count, tile_count * (MAX_SLICES_PER_TILE + 1))
            if schedule.stream_k
            else tile_count / waves
        )
        cycles, k_block_cycles, last_width = 0.0, 0.0, 0
        for wave_count, tiles_n, width in (
            (wide_waves, widths.wide_count, schedule.tile_n),
            (waves - wide_waves, widths.narrow_count, widths.narrow_width),
        ):
            if wave_count:
                k_block_cycles, last_width = (
                    self._estimate_k_block(shape, width, tiles_n, active_clusters),
                    width,
                )
                cycles += wave_count * (k_blocks * k_block_cycles + self._estimate_epilogue(width))
        saved, slices = max(self._list_slices(tile_count % cluster_count, cluster_count, k_block_cycles))
        return Estimate(self._add_launch(cycles - saved, tile_count, last_width), widths, slices)

    def _count_tile_rows(self, shape: ProblemShape) -> int:
        return shape.batch_count * cdiv(shape.m, self.schedule.tile_m * self.schedule.cluster_m)

    def _count_k_blocks_per_split(self, shape: ProblemShape) -> int:
        return cdiv(count_k_blocks(shape.k, self.workload.itemsize), self.schedule.split_k)

    def _list_widths(self) -> Iterator[TileWidths]:
        """Yield wide tiles only, and each mix of two widths that just fills a whole number of waves."""
        shape, tile_n, granularity = (
            self.workload.shapes[0],
            self.schedule.tile_n,
            self.properties.width_granularity,
        )
        tile_rows, n = self._count_tile_rows(shape), cdiv(shape.n, self.schedule.cluster_n)
        min_tiles_n, clusters = cdiv(n, tile_n), self.resident_clusters
        yield TileWidths(min_tiles_n)
        waves = cdiv(tile_rows * min_tiles_n, clusters)
        for width in range(granularity, tile_n, granularity):
            for tiles_n in {min_tiles_n, waves * clusters // tile_rows, (waves + 1) * clusters // tile_rows}:
                wide_count = max(cdiv(n - tiles_n * width, tile_n - width), 0)
                if wide_count < min_tiles_n:
                    yield TileWidths(wide_count, cdiv(n - wide_count * tile_n, width), width)

    def _list_slices(
        self, tile_count: int, cluster_count: int, k_block_cycles: float
    ) -> Iterator[tuple[float, StreamKSlices]]:
        """Yield each balanced slicing of the last wave's tiles, with the cycles that it saves."""
        yield 0, StreamKSlices(tile_count)
        if not (self.schedule.stream_k and tile_count):
            return
        k_blocks_per_stage, elements = (
            self.properties.k_blocks_per_stage,
            self.schedule.tile_m * self.schedule.tile_n,
        )
        k_tile_count = (
            self.workload.shapes[0].k * self.workload.itemsize // (SWIZZLE_BYTES * k_blocks_per_stage)
        )
        k_tile_cycles = k_block_cycles * k_blocks_per_stage
        for slices_per_tile in range(1, min(MAX_SLICES_PER_TILE, cluster_count // tile_count) + 1):
            waves = cdiv(tile_count * slices_per_tile, cluster_count - tile_count)  # of the contributors
            fixup_cycles = waves * (FIXUP_STORE_CYCLES * elements + FIXUP_SYNC_CYCLES)
            slice_length = int((k_tile_count - fixup_cycles / k_tile_cycles) / (waves + slices_per_tile))
            if slice_length >= 1:
                saved = slices_per_tile * (slice_length * k_tile_cycles - FIXUP_LOAD_CYCLES * elements)
                yield saved, StreamKSlices(tile_count, slices_per_tile, slice_length)

    def _estimate_group(self) -> float:
        tile_n, cluster_width, runs = self.schedule.tile_n, self.schedule.tile_n * self.schedule.cluster_n, []
        for shape in self.workload.shapes:
            full_count, remainder = divmod(shape.n, cluster_width)
            edge_width = min(remainder + -remainder % self.properties.width_granularity, tile_n)
            runs += [(shape, tile_n, full_count), (shape, edge_width, int(remainder > 0))]
        tile_count = sum(self._count_tile_rows(shape) * count for shape, _, count in runs)
        active_clusters, total, longest = tile_count / cdiv(tile_count, self.resident_clusters), 0.0, 0.0
        for shape, width, count in runs:
            if count:
                k_block_cycles = self._estimate_k_block(
                    shape, width, cdiv(shape.n, cluster_width), active_clusters
                )
                cycles = self._count_k_blocks_per_split(shape) * k_block_cycles + self._estimate_epilogue(
                    width
                )
                total, longest = total + cycles * self._count_tile_rows(shape) * count, max(longest, cycles)
        return self._add_launch(
            max(total / self.resident_clusters + longest / 2, longest), tile_count, tile_n
        )

    def _estimate_epilogue(self, width: int) -> float:
        """Return the cycles of a tile outside its mainloop."""
        schedule, properties = self.schedule, self.properties
        per_element = (
            OVERLAPPED_STORE_CYCLES_PER_ELEMENT if properties.overlaps_epilogue else STORE_CYCLES_PER_ELEMENT
        )
        per_element += INTERLEAVED_STORE_CYCLES_PER_ELEMENT * (schedule.row_interleave > 1)
        store_cycles = width * (
            per_element * schedule.tile_m + SUBTILE_CYCLES * properties.subtiles_per_column
        )
        return TILE_CYCLES + store_cycles + SPLIT_K_CYCLES * (schedule.split_k > 1)

    def _estimate_k_block(
        self, shape: ProblemShape, width: int, tiles_n: int, active_clusters: float
    ) -> float:
        """Return the cycles of one K block of a tile, in a problem that has `tiles_n` tiles along N."""
        schedule, workload, properties = self.schedule, self.workload, self.properties
        tile_m, cluster_m, cluster_n = schedule.tile_m, schedule.cluster_m, schedule.cluster_n
        blocks_per_sm = math.ceil(active_clusters / self.exclusive_clusters)
        occupancy = active_clusters * schedule.cluster_size / self.sm_count  # the mean blocks per SM

        b_width = width if workload.b.k_major else width + -width % 64
        a_alignment = workload.a.alignment
        b_alignment = math.gcd(workload.b.alignment, SWIZZLE_BYTES if b_width == width else 2 * width)
        a_lines, b_lines = tile_m / cluster_n, b_width / cluster_m  # those that this block fetches
        b_boxes = (
            b_width / properties.width_granularity
            if workload.b.k_major
            else b_width / 64 / properties.k_blocks_per_stage
        )

        # The tiles that run at once share their lines in L2, so DRAM supplies only the distinct ones.
        tiles_m = cdiv(shape.m, tile_m * cluster_m)
        concurrent = min(active_clusters, tiles_m * tiles_n)
        group_m = min(max(min(RASTER_GROUP_M, concurrent), concurrent / tiles_n), tiles_m)
        distinct_lines = group_m * tile_m * cluster_m + concurrent / group_m * width * cluster_n
        dram_lines = distinct_lines * active_clusters / concurrent * schedule.split_k

        mma = tile_m * width * MMA_CYCLES_PER_ELEMENT * (1 + self.throttling * min(occupancy, 1))
        smem = (
            tile_m / 64 * (64 + width) * SMEM_READ_CYCLES_PER_LINE
            + (tile_m + b_width) * SMEM_WRITE_CYCLES_PER_LINE
        )
        tma = a_lines * TMA_CYCLES_PER_LINE[a_alignment] + b_lines * TMA_CYCLES_PER_LINE[b_alignment]
        tma += TMA_ISSUE_CYCLES * (schedule.consumers_per_tile + b_boxes)
        l2 = a_lines * L2_CYCLES_PER_LINE[a_alignment] + b_lines * L2_CYCLES_PER_LINE[b_alignment]
        lone_consumer = (
            STAGE_SWITCH_CYCLES / properties.k_blocks_per_stage + width * MMA_CYCLES_PER_ELEMENT * 32
        )
        cycles = _combine_overlapping(
            blocks_per_sm * mma,
            blocks_per_sm * smem,
            blocks_per_sm * tma,
            occupancy * l2,
            dram_lines * SWIZZLE_BYTES / DRAM_BYTES_PER_CYCLE,
            LOAD_LATENCY_CYCLES / max(properties.stage_count - 1, 1) / properties.k_blocks_per_stage,
            lone_consumer if schedule.kind == "single" else 0,
        )
        slowdown = 1 + NARROW_TILE_SLOWDOWN * (width < schedule.tile_n)
        return PROMOTION_CYCLES * (workload.promoted and width < 256) + slowdown * cycles

    def _add_launch(self, cycles: float, tile_count: int, last_width: int) -> float:
        schedule, properties = self.schedule, self.properties
        block_count = min(tile_count, self.resident_clusters) * schedule.cluster_size
        is_prologue_exposed = 2 * block_count > self.sm_count * schedule.blocks_per_sm
        last_store = EXPOSED_SUBTILE_CYCLES * properties.subtiles_per_column * last_width
        cycles = cycles + properties.launch_cycles + PROLOGUE_CYCLES * is_prologue_exposed
        return cycles + last_store * properties.overlaps_epilogue
