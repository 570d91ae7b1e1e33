"""Jacobi sweeps with temporal blocking: a tile stays in a cluster's registers, 8 x 8 cells per thread.

A block holds a horizontal band of the tile. At each step its threads exchange the edges of their register
tiles through shared memory. Those at the top and bottom of the band send theirs to the adjacent block with
`st.async`.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from numba_hopper import Const, Record, cdiv, cluster, device_function, ptx, registers, unroll, warps
from numba_hopper.kernels.common.aliases import Array, Int, Kernel, Pointer
from numba_hopper.kernels.stencils.register_tile import SIDE, RegisterTile, Slot, get_slot_offset, make_slot

# A thread's slot in shared memory stages its whole register tile for the load and for the store. In between,
# its lines hold these four edges, double-buffered for even and odd steps.
NORTH, SOUTH, WEST, EAST, EDGE_COUNT = range(5)

type FixedMasks = tuple[Int, Int]
"""A bit for each row, and for each column, of a register tile, which is set if its cells never change."""


class SplitGrids(NamedTuple):
    """A batch of grids whose first rows are in `head`, and whose remaining rows are in `tail`."""

    head: Array
    tail: Array


class TilingParams(NamedTuple):
    """The tiles that cover rows `top` to `bottom` of each grid. Each has `halo` cells around it."""

    top: Int
    bottom: Int
    tile_height: Int
    tile_width: Int
    tiles_y: Int
    tiles_x: Int
    halo: Int


def get_max_threads(dtype: np.dtype[Any]) -> int:
    """Return the number of threads whose register tiles fill half of an SM's register file."""
    return 2048 // dtype.itemsize


def get_max_block_height(block_width: int, dtype: np.dtype[Any], max_shared_bytes: int) -> int:
    """Return the most rows of `block_width` threads that a block can have. Below 1, none fits."""
    slot_count = (max_shared_bytes - 128) // (32 * SIDE * SIDE * dtype.itemsize) * 32
    return min(get_max_threads(dtype) // block_width, slot_count // block_width - 2)


def get_shared_bytes(block: tuple[int, int, int], dtype: np.dtype[Any]) -> int:
    """Return the size of a slot per thread, plus a row of slots each for the blocks above and below."""
    width, height, tile_count = block
    return cdiv(width * (height * tile_count + 2), 32) * 32 * SIDE * SIDE * dtype.itemsize


class _Extent(Record):
    """A tile along one axis. It stores cells `start` to `stop`, and loads `halo_start` to `halo_stop`."""

    halo_start: Int
    start: Int
    stop: Int
    halo_stop: Int

    @property
    def origin(self) -> Int:
        """The first cell of the first register tile. If possible, the last one ends at `halo_stop`."""
        return np.int32(
            self.halo_start - (self.halo_start - self.halo_stop & SIDE - 1 if self.halo_start else 0)
        )

    def clamp(self, i: int) -> Int:
        return np.uint32(max(min(np.int32(i), np.int32(self.halo_stop - 1)), self.halo_start))

    def get_fixed_mask(self, thread: int) -> Int:
        """Return a bit for each cell of the `thread`-th register tile, set on or beyond the boundary."""
        bits = np.int64(0)
        for i in unroll(SIDE):
            bits |= np.int64(not self.halo_start < self.origin + thread * SIDE + i < self.halo_stop - 1) << i
        return np.uint32(bits)


@device_function
def _make_extent(start: int, stop: int, halo: int, size: int) -> _Extent:
    halo_start, halo_stop = max(start - halo, 0), min(stop + halo, size)
    return _Extent(np.int32(halo_start), np.int32(start), np.int32(stop), np.int32(halo_stop))


@device_function
def _locate_tile(tile: int, tiling: TilingParams, grids: SplitGrids) -> tuple[Int, _Extent, _Extent]:
    """Return the index of the tile's grid, and the tile's rows and columns in it."""
    tile_row, j = divmod(np.uint32(tile), np.uint32(tiling.tiles_x))
    grid, i = divmod(np.uint32(tile_row), np.uint32(tiling.tiles_y))
    top, left = tiling.top + np.int64(i) * tiling.tile_height, np.int64(j) * tiling.tile_width
    height, width = grids.head.shape[1] + grids.tail.shape[1], grids.head.shape[2]
    rows = _make_extent(top, min(top + tiling.tile_height, tiling.bottom), tiling.halo, height)
    return np.int32(grid), rows, _make_extent(left, min(left + tiling.tile_width, width), tiling.halo, width)


@device_function
def _get_row(grids: SplitGrids, grid: int, row: int) -> Array:
    split = grids.head.shape[1]
    if row < split:
        return grids.head[np.uint32(grid), np.uint32(row)]
    return grids.tail[np.uint32(grid), np.uint32(row - split)]


class _SlotOffsets(Record):
    """The byte offsets of a thread's slot, of its neighbors', and of those that it fills in remote blocks."""

    own: Int
    north: Int
    south: Int
    west: Int
    east: Int
    remote_above: Int  # negative if the thread sends nothing there
    remote_below: Int


@device_function
def _make_opaque(value: int) -> Int:
    """Return `value` through an instruction that keeps the compiler from rematerializing it in a loop."""
    return np.int32(ptx.prmt(value, 0, 0x3210))


@functools.cache
def make_jacobi_kernel(dtype: np.dtype[Any], clustered: bool, aligned: bool) -> Kernel:
    """Return the kernel for `dtype`. A block has `blockDim.z` tiles, or is part of a cluster's single tile.

    `aligned` promises that a grid's boundary lies on edges of register tiles. That holds unless one tile
    spans a side that is not a multiple of `SIDE`.
    """
    real, itemsize = dtype.type, dtype.itemsize
    possible_fixed_bits = 1 | 1 << SIDE - 1 if aligned else 0xFF

    @device_function
    def get_slot(shared: Pointer, index: int) -> Slot:
        return make_slot(shared, get_slot_offset(index, itemsize))

    @device_function
    def load_rows(
        shared: Pointer,
        first_slot: int,
        source: SplitGrids,
        grid: int,
        top: Int,
        rows: _Extent,
        columns: _Extent,
    ) -> None:
        """Start the coalesced copies that fill the slots of a row of threads. Indices clamp to the tile."""
        for i in range(SIDE):
            row = _get_row(source, grid, rows.clamp(top + i))
            for part in unroll(SIDE):
                j = part * cuda.blockDim.x + cuda.threadIdx.x
                column = columns.clamp(columns.origin + j)
                cell = get_slot(shared, first_slot + (j >> 3)).get_pointer(i, j & 7)
                ptx.cp_async(cell, ptx.ptr(row, column), itemsize)

    @device_function
    def store_rows(
        shared: Pointer,
        first_slot: int,
        target: SplitGrids,
        grid: int,
        top: Int,
        rows: _Extent,
        columns: _Extent,
    ) -> None:
        for i in range(max(rows.start - top, 0), min(rows.stop - top, SIDE)):
            row = _get_row(target, grid, top + i)
            for part in unroll(SIDE):
                j = part * cuda.blockDim.x + cuda.threadIdx.x
                column = np.int32(columns.origin + j)
                if columns.start <= column < columns.stop:
                    row[np.uint32(column)] = get_slot(shared, first_slot + (j >> 3)).get_pointer(i, j & 7)[0]

    @device_function
    def get_slot_offsets(slot: int) -> _SlotOffsets:
        width, y, rank = cuda.blockDim.x, cuda.threadIdx.y, cluster.rank()
        band_size = width * cuda.blockDim.y
        sends_up, sends_down = rank > 0 and y == 0, rank < cluster.size() - 1 and y == cuda.blockDim.y - 1
        return _SlotOffsets(
            _make_opaque(get_slot_offset(slot, itemsize)),
            _make_opaque(get_slot_offset(slot - width, itemsize)),
            _make_opaque(get_slot_offset(slot + width, itemsize)),
            _make_opaque(get_slot_offset(slot - 1, itemsize)),
            _make_opaque(get_slot_offset(slot + 1, itemsize)),
            _make_opaque(get_slot_offset(slot + band_size, itemsize) if sends_up else -1),
            _make_opaque(get_slot_offset(slot - band_size, itemsize) if sends_down else -1),
        )

    @device_function
    def send_edges(tile: RegisterTile, edges: Pointer, offsets: _SlotOffsets, barrier: Pointer) -> None:
        """Send the band's top and bottom rows to the adjacent blocks, and expect theirs on `barrier`."""
        rank = cluster.rank()
        if offsets.remote_above >= 0:
            tile.get_row(0).store_remote(make_slot(edges, offsets.remote_above), NORTH, barrier, rank - 1)
        if offsets.remote_below >= 0:
            tile.get_row(SIDE - 1).store_remote(
                make_slot(edges, offsets.remote_below), SOUTH, barrier, rank + 1
            )
        if offsets.own == get_slot_offset(cuda.blockDim.x, itemsize):
            sender_count = np.int32(rank > 0) + np.int32(rank < cluster.size() - 1)
            ptx.mbarrier_arrive_expect_tx(barrier, sender_count * cuda.blockDim.x * SIDE * itemsize)

    @device_function
    def update_cells(new: RegisterTile, old: RegisterTile, fixed: FixedMasks, interior: Const[bool]) -> None:
        """Update the `interior` of an aligned register tile, which needs no halo; or all the other cells.

        One cell's south + east is the north + west of the next on its diagonal, and is added only once.
        """
        for i in unroll(SIDE):
            mask = np.uint32(0xFF if fixed[0] >> i & 1 else fixed[1])
            for j in unroll(SIDE):
                if interior == (aligned and 0 < i < SIDE - 1 and 0 < j < SIDE - 1):
                    mean = ((old[i - 1, j] + old[i, j - 1]) + (old[i + 1, j] + old[i, j + 1])) * real(0.25)
                    new[i, j] = old[i, j] if np.uint32(mask & 1 << j) else mean

    @device_function
    def run_step(
        tile: RegisterTile,
        shared: Pointer,
        offsets: _SlotOffsets,
        barriers: Pointer,
        fixed: FixedMasks,
        step: int,
    ) -> None:
        """Run one sweep. The buffer of `step - 2` is free: its readers have all sent newer edges since."""
        edges, barrier = Slot(shared).get_pointer((step & 1) * EDGE_COUNT, 0), barriers + (step & 1)
        if clustered:
            send_edges(tile, edges, offsets, barrier)
        tile.get_row(0).store(make_slot(edges, offsets.own), NORTH)
        tile.get_row(SIDE - 1).store(make_slot(edges, offsets.own), SOUTH)
        tile.get_column(0).store(make_slot(edges, offsets.own), WEST)
        tile.get_column(SIDE - 1).store(make_slot(edges, offsets.own), EAST)
        new = RegisterTile(registers((SIDE + 2) ** 2, real))
        update_cells(new, tile, fixed, True)  # overlaps the halo exchange
        cuda.syncthreads()
        if clustered and max(offsets.remote_above, offsets.remote_below) >= 0:
            ptx.mbarrier_wait_parity(barrier, step >> 1 & 1)
        tile.get_row(-1).load(make_slot(edges, offsets.north), SOUTH)
        tile.get_column(-1).load(make_slot(edges, offsets.west), EAST)
        tile.get_column(SIDE).load(make_slot(edges, offsets.east), WEST)
        tile.get_row(SIDE).load(make_slot(edges, offsets.south), NORTH)
        update_cells(new, tile, fixed, False)
        for i in unroll(SIDE):
            for j in unroll(SIDE):
                tile[i, j] = new[i, j]

    @cuda.jit(launch_bounds=(get_max_threads(dtype), 1))
    def jacobi_sweeps(target: SplitGrids, source: SplitGrids, tiling: TilingParams, steps: int) -> None:
        shared = ptx.ptr(cuda.shared.array(0, real, alignment=128))
        barriers = ptx.ptr(cuda.shared.array(2, np.uint64))
        x, y, z = cuda.threadIdx.x, cuda.threadIdx.y, cuda.threadIdx.z
        slot, cluster_y = warps.thread() + cuda.blockDim.x, cluster.rank() * cuda.blockDim.y + y
        grid, rows, columns = _locate_tile(cluster.index() * cuda.blockDim.z + z, tiling, source)
        top, grid_count = np.int32(rows.origin + cluster_y * SIDE), source.head.shape[0]

        load_rows(shared, slot - x, source, min(grid, grid_count - 1), top, rows, columns)
        if warps.thread() == 0:
            ptx.mbarrier_init(barriers, 1)
            ptx.mbarrier_init(barriers + 1, 1)
            ptx.fence_mbarrier_init()
        ptx.cp_async_wait_all()
        cuda.syncthreads()
        tile = RegisterTile(registers((SIDE + 2) ** 2, real))
        for i in unroll(SIDE):
            tile.get_row(i).load(get_slot(shared, slot), i)
            if y == 0 and z == 0:  # outer slots that no remote block fills are read only for fixed cells
                tile.get_row(i).store(get_slot(shared, x), i)
                tile.get_row(i).store(
                    get_slot(shared, slot + cuda.blockDim.x * cuda.blockDim.y * cuda.blockDim.z), i
                )
        cluster.sync()

        fixed_rows = np.uint32(_make_opaque(rows.get_fixed_mask(cluster_y)) & possible_fixed_bits)
        fixed = fixed_rows, np.uint32(_make_opaque(columns.get_fixed_mask(x)) & possible_fixed_bits)
        offsets = get_slot_offsets(slot)
        for step in range(steps):
            run_step(tile, shared, offsets, barriers, fixed, step)
        cuda.syncthreads()
        for i in unroll(SIDE):
            tile.get_row(i).store(get_slot(shared, slot), i)
        cuda.syncthreads()
        if grid < grid_count:
            store_rows(shared, slot - x, target, grid, top, rows, columns)

    return jacobi_sweeps
