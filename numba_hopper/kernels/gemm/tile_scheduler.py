"""The persistent tile scheduler, which assigns the tiles of one or more problems to clusters."""

from typing import NamedTuple, Protocol

import numpy as np
from numba import cuda

from numba_hopper import Const, Record, cdiv, device_function, unroll
from numba_hopper.kernels.common.aliases import Int
from numba_hopper.kernels.gemm.aliases import PerProblem
from numba_hopper.kernels.gemm.schedule import SWIZZLE_BYTES, Schedule
from numba_hopper.kernels.gemm.traits import GemmTraits

RASTER_GROUP_M = 8  # tiles advance this far along M before they advance along N, to reuse A and B in L2


class ProblemShape(NamedTuple):
    """The shape of a batch of GEMMs."""

    batch_count: int
    m: int
    n: int
    k: int


class TileWidths(NamedTuple):
    """The tiles along N: `wide_count` of `tile_n`, then `narrow_count` of `narrow_width` per block."""

    wide_count: int
    narrow_count: int = 0
    narrow_width: int = 0


class TileSchedulerParams(NamedTuple):
    """The tiling of one problem, as a kernel argument of `int32`. A tile here is that of a whole cluster.

    All wide tiles are scheduled before the narrow ones, which reduce wave quantization.
    """

    m: Int
    n: Int
    k: Int
    batch_count: Int
    tiles_m: Int
    wide_count: Int
    narrow_count: Int
    narrow_width: Int
    end_tile: Int  # the number of tiles of this problem and of those before it
    k_skew: Int = np.int32(0)  # for `row_interleave`: batch i starts at K = -i * k_skew, modulo 128 bytes


def make_scheduler_params(
    schedule: Schedule,
    shape: tuple[int, int, int, int],
    widths: TileWidths | None = None,
    first_tile: int = 0,
) -> TileSchedulerParams:
    """Tile a problem of `shape`, (batches, M, N, K). `first_tile` is the previous problem's `end_tile`."""
    batch_count, m, n, k = shape
    tiles_m = cdiv(m, schedule.tile_m * schedule.cluster_m)
    widths = widths or TileWidths(cdiv(n, schedule.tile_n * schedule.cluster_n))
    end_tile = first_tile + batch_count * tiles_m * (widths.wide_count + widths.narrow_count)
    return TileSchedulerParams(*map(np.int32, (m, n, k, batch_count, tiles_m, *widths, end_tile)))


class WorkTile(Record):
    """One block's tile: `width` columns from (`row`, `column`), over `k_tile_count` stages from `k_start`.

    It may lie entirely outside the `m` x `n` result, if another block's part of the cluster tile does not.
    """

    problem: Int
    batch: Int
    row: Int
    column: Int
    width: Int
    k_start: Int
    k_tile_count: Int
    m: Int
    n: Int


class Scheduler(Protocol):
    """The interface of a tile scheduler."""

    @property
    def traits(self) -> GemmTraits:
        """The kernel's configuration."""

    def get_tile_range(self) -> tuple[Int, Int, Int]:
        """Return the start, stop and step of this cluster's tile indices."""

    def get_work_tile(self, tile: Int) -> WorkTile:
        """Return this block's part of the tile with index `tile`."""


@device_function
def select_problem[T](entries: PerProblem[T], problem: Int) -> T:
    """Return `entries[problem]`. The modulo removes Numba's bounds check."""
    return entries[0] if len(entries) == 1 else entries[np.uint32(problem) % np.uint32(len(entries))]


@device_function
def divmod_unsigned(a: Int, b: Int) -> tuple[Int, Int]:
    """Return `divmod` of non-negative integers as `int32`, with an unsigned 32-bit division."""
    quotient, remainder = divmod(np.uint32(a), np.uint32(b))
    return np.int32(quotient), np.int32(remainder)


class TileScheduler(Record):
    """A `Scheduler` that assigns tiles to clusters round-robin."""

    params: PerProblem[TileSchedulerParams]
    traits: Const[GemmTraits]

    def get_tile_range(self) -> tuple[Int, Int, Int]:
        """Return the start, stop and step of this cluster's tile indices."""
        cluster_size, end = self.traits.schedule.cluster_size, self.params[-1].end_tile
        return np.int32(cuda.blockIdx.x // cluster_size), end, np.int32(cuda.gridDim.x // cluster_size)

    def get_work_tile(self, tile: Int) -> WorkTile:
        """Return this block's part of the tile with index `tile`."""
        traits, schedule, problem = self.traits, self.traits.schedule, np.int32(0)
        for i in unroll(len(self.params) - 1):
            problem = np.int32(problem + (tile >= self.params[i].end_tile))
        p, cluster_m, cluster_n = select_problem(self.params, problem), schedule.cluster_m, schedule.cluster_n

        # The index among the problem's narrow tiles or, if that is negative, among its wide tiles.
        index = np.int32(tile - p.end_tile + p.batch_count * p.tiles_m * p.narrow_count)
        wide_columns = np.int32(p.wide_count * schedule.tile_n * cluster_n)
        tiles_n, first_column, width = p.narrow_count, wide_columns, p.narrow_width
        if traits.width_granularity == schedule.tile_n or index < 0:
            index = np.int32(index + p.batch_count * p.tiles_m * p.wide_count)
            tiles_n, first_column, width = p.wide_count, np.int32(0), np.int32(schedule.tile_n)

        batch, rest = (
            divmod_unsigned(index, p.tiles_m * tiles_n) if p.batch_count > 1 else (np.int32(0), index)
        )
        group, rest = divmod_unsigned(rest, RASTER_GROUP_M * tiles_n)
        group_height = min(np.int32(RASTER_GROUP_M), np.int32(p.tiles_m - group * RASTER_GROUP_M))
        j, i = divmod_unsigned(rest, group_height)
        if group & 1:  # serpentine order: start with the columns of B that are still in L2
            j = np.int32(tiles_n - 1 - j)

        rank_n, rank_m = divmod(cuda.blockIdx.x % schedule.multicast_size, cluster_m)
        row = ((group * RASTER_GROUP_M + i) * cluster_m + rank_m) * schedule.tile_m
        column = first_column + (j * cluster_n + rank_n) * width

        k_shift = np.int32(batch * p.k_skew & SWIZZLE_BYTES // traits.a.dtype.itemsize - 1)
        k_begin, k_end = np.int32(0), divmod_unsigned(p.k + k_shift + traits.tile_k - 1, traits.tile_k)[0]
        if schedule.split_k > 1:
            rank_k = cuda.blockIdx.x % schedule.split_k
            k_begin = divmod_unsigned(k_end * rank_k, schedule.split_k)[0]
            k_end = divmod_unsigned(k_end * (rank_k + 1), schedule.split_k)[0]
        return WorkTile(
            problem,
            batch,
            np.int32(row),
            np.int32(column),
            min(width, np.int32(p.n - column)),
            np.int32(k_begin * traits.tile_k - k_shift),
            np.int32(k_end - k_begin),
            p.m,
            p.n,
        )
