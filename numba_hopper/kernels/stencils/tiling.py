"""The choice of tile shape, block shape and cluster size for the Jacobi kernel, by a cost model."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from numba_hopper import cdiv
from numba_hopper.kernels.common.aliases import Kernel
from numba_hopper.kernels.stencils.kernel import (
    SplitGrids,
    TilingParams,
    get_max_block_height,
    get_max_threads,
    get_shared_bytes,
    make_jacobi_kernel,
)
from numba_hopper.kernels.stencils.register_tile import SIDE
from numba_hopper.ops import DeviceLimits, Job

_MAX_BLOCK_WIDTHS = 32, 64, 128  # the candidates, in threads
_SHARED_BLOCK_THREADS = 128  # small grids share a block, up to this many threads
# The cycles of one step.
_WARP_CYCLES = 75  # per warp on a scheduler, and per byte of a cell
_BARRIER_CYCLES = 300
_CLUSTER_CYCLES = 400  # for the halo exchange between blocks


class TileConfig(NamedTuple):
    """A division of grids into tiles, and of a tile among the blocks of a cluster."""

    tile_height: int
    tile_width: int
    halo: int
    block: tuple[int, int, int]
    cluster_size: int
    aligned: bool
    dtype: np.dtype[Any]

    @property
    def kernel(self) -> Kernel:
        """The kernel variant for this configuration."""
        return make_jacobi_kernel(self.dtype, self.cluster_size > 1, self.aligned)

    @property
    def launch_options(self) -> dict[str, Any]:
        """The keyword arguments of `Job.launch` and `Job.max_clusters`."""
        return {"cluster": self.cluster_size, "shared": get_shared_bytes(self.block, self.dtype)}

    def get_tiling(self, grids: SplitGrids, rows: range) -> tuple[TilingParams, int]:
        """Return the tiles that cover `rows` of each grid, and the number of clusters that they need."""
        grid_count, _, column_count = grids.head.shape
        tiles_y, tiles_x = cdiv(len(rows), self.tile_height), cdiv(column_count, self.tile_width)
        fields = rows.start, rows.stop, self.tile_height, self.tile_width, tiles_y, tiles_x, self.halo
        return TilingParams(*map(np.int32, fields)), cdiv(grid_count * tiles_y * tiles_x, self.block[2])

    def launch(self, job: Job, target: SplitGrids, source: SplitGrids, rows: range, steps: int) -> None:
        """Write `rows` of `target`, with `steps` sweeps of `source`."""
        tiling, cluster_count = self.get_tiling(target, rows)
        args = target, source, tiling, np.int32(steps)
        job.launch(self.kernel, cluster_count * self.cluster_size, self.block, *args, **self.launch_options)

    def estimate_cycles(self, job: Job, grids: SplitGrids, row_count: int, *, query_occupancy: bool) -> float:
        """Estimate the cycles of one step; infinity if no cluster can be resident.

        The occupancy query compiles the kernel. Without it, the result is a lower bound.
        """
        tiling, cluster_count = self.get_tiling(grids, range(row_count))
        warp_count, sm_count = cdiv(math.prod(self.block), 32), job.device.sm_count
        if query_occupancy:
            args = grids, grids, tiling, np.int32(0)
            resident_count = job.get_max_active_clusters(
                self.kernel, self.block, *args, **self.launch_options
            )
            if not resident_count:
                return math.inf
        else:
            blocks_per_sm = get_max_threads(self.dtype) // (32 * warp_count)
            resident_count = max(sm_count * blocks_per_sm // self.cluster_size, 1)
        warps_per_sm = warp_count * cdiv(min(cluster_count, resident_count) * self.cluster_size, sm_count)
        cycles = cdiv(warps_per_sm, 4) * _WARP_CYCLES * self.dtype.itemsize + _BARRIER_CYCLES
        return cdiv(cluster_count, resident_count) * (cycles + _CLUSTER_CYCLES * (self.cluster_size > 1))


def get_tile_length(length: int, size: int, capacity: int, halo: int) -> int:
    """Divide `length` cells of a side of `size` evenly among tiles that hold `capacity`, halos included.

    Return the cells per tile, or 0 if the halos leave no space.
    """
    max_length = length if size <= capacity else capacity - 2 * halo
    return cdiv(length, cdiv(length, max_length)) if max_length > 0 else 0


def _generate_configs(
    device: DeviceLimits, grids: SplitGrids, row_count: int, halo: int
) -> Iterator[TileConfig]:
    (grid_count, head_height, width), dtype = grids.head.shape, grids.head.dtype
    height = head_height + grids.tail.shape[1]
    for tile_width in {get_tile_length(width, width, limit * SIDE, halo) for limit in _MAX_BLOCK_WIDTHS} - {
        0
    }:
        block_x = cdiv(min(tile_width + 2 * halo, width), SIDE)
        max_block_y = get_max_block_height(block_x, dtype, device.max_shared_bytes)
        for cluster_size in range(1, device.max_cluster_size + 1):
            if tile_height := get_tile_length(row_count, height, cluster_size * max_block_y * SIDE, halo):
                block_y = cdiv(min(tile_height + 2 * halo, height), cluster_size * SIDE)
                max_block_z = min(_SHARED_BLOCK_THREADS // (block_x * block_y), max_block_y // block_y, 64)
                block = block_x, block_y, max(min(max_block_z, grid_count), 1) if cluster_size == 1 else 1
                aligned = all(
                    side % SIDE == 0 or tile_side + 2 * halo < side
                    for tile_side, side in ((tile_height, height), (tile_width, width))
                )
                yield TileConfig(tile_height, tile_width, halo, block, cluster_size, aligned, dtype)


def choose_config(job: Job, grids: SplitGrids, row_count: int, halo: int) -> TileConfig | None:
    """Return the fastest configuration for `halo` steps on `row_count` rows of each grid, if any fits."""
    best_config, best_cycles = None, math.inf
    lower_bounds = {
        config: config.estimate_cycles(job, grids, row_count, query_occupancy=False)
        for config in _generate_configs(job.device, grids, row_count, halo)
    }
    for config in sorted(lower_bounds, key=lower_bounds.__getitem__):
        if lower_bounds[config] >= best_cycles:
            break
        if (cycles := config.estimate_cycles(job, grids, row_count, query_occupancy=True)) < best_cycles:
            best_config, best_cycles = config, cycles
    return best_config
