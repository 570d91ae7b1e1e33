"""The producer side of the mainloop: the shared-memory stages, and the two loaders that fill them."""

import numpy as np

from numba_hopper import Const, Record, TensorMap, device_function, pipeline, ptx, smem, tma, unroll, warps
from numba_hopper.kernels.common.aliases import Array, Int
from numba_hopper.kernels.gemm.aliases import GlobalMatrix
from numba_hopper.kernels.gemm.schedule import SWIZZLE_BYTES
from numba_hopper.kernels.gemm.tile_scheduler import WorkTile
from numba_hopper.kernels.gemm.traits import GemmTraits, OperandLayout


@device_function
def orient_tile(tile: smem.Tile, layout: Const[OperandLayout]) -> smem.Tile:
    """Convert a tile between storage order and logical order, in either direction."""
    return tile.T if layout.column_major else tile


@device_function
def to_storage_order(row: Int, column: Int, layout: Const[OperandLayout]) -> tuple[Int, Int]:
    """Return coordinates or a shape with the contiguous axis last."""
    return (column, row) if layout.column_major else (row, column)


@device_function
def _get_tma_coordinates(
    work: WorkTile, row: Int, column: Int, layout: Const[OperandLayout]
) -> tuple[Int, ...]:
    outer, inner = to_storage_order(row, column, layout)
    return work.batch, outer, inner


class Stages(Record):
    """The circular buffer of K tiles of A and B, and the pipeline that synchronizes it."""

    a_tiles: smem.Tiles
    b_tiles: smem.Tiles
    pipe: pipeline.Pipeline
    traits: Const[GemmTraits]

    def get_a(self, stage: Int) -> smem.Tile:
        """Return a stage's `tile_m` x `tile_k` of A."""
        return orient_tile(self.a_tiles[stage], self.traits.a)

    def get_b(self, stage: Int) -> smem.Tile:
        """Return a stage's `tile_k` x `stage_n` of B."""
        return orient_tile(self.b_tiles[stage], self.traits.b)

    def load_tail(self) -> None:
        """Keep the producer alive for the remote consumers' last releases, or for its own `cp.async`s."""
        if self.traits.schedule.multicast_size > 1:
            self.pipe.close()
        if self.traits.schedule.loader == "cp.async":
            ptx.cp_async_wait_all()


@device_function
def make_stages(traits: Const[GemmTraits]) -> Stages:
    """Allocate the stages. Every thread of the cluster calls it."""
    schedule, count, a, b = traits.schedule, traits.stage_count, traits.a, traits.b
    a_tiles = smem.tiles(count, to_storage_order(schedule.tile_m, traits.tile_k, a), a.dtype, SWIZZLE_BYTES)
    b_tiles = smem.tiles(count, to_storage_order(traits.tile_k, traits.stage_n, b), b.dtype, SWIZZLE_BYTES)
    pipe = pipeline.create(
        count,
        consumers=128 * schedule.consumers_per_tile,
        producers=schedule.producer_thread_count,
        blocks=schedule.multicast_size,
    )
    return Stages(a_tiles, b_tiles, pipe, traits)


class TmaLoader(Record):
    """One thread fills the stages from 3-D tensor maps, whose boxes are `traits.boxes`."""

    stages: Stages
    a: TensorMap
    b: TensorMap

    def load(self, work: WorkTile, k_tile: Int) -> None:
        """Acquire a stage, and start loading K tile number `k_tile` into it.

        Boxes that are entirely out of bounds are skipped, here and by the consumers, because TMA's
        out-of-bounds fill takes three times as long as a load.
        """
        stages, traits, schedule = self.stages, self.stages.traits, self.stages.traits.schedule
        k, load_m, load_n = (
            work.k_start + k_tile * traits.tile_k,
            64 * schedule.mma_m_iterations,
            traits.load_n,
        )
        # Each is the number of blocks that share the operand, and the stride between their cluster ranks.
        multicast_a = (2, schedule.cluster_m) if schedule.cluster_n > 1 else False
        multicast_b = (2, 1) if schedule.cluster_m > 1 else False
        policy = ptx.createpolicy("L2::evict_first") if schedule.evict_first else None
        stage = stages.pipe.acquire()
        for i in unroll(schedule.tile_m // load_m):
            if i * load_m < np.int32(work.m - work.row):
                a_part = orient_tile(stages.get_a(stage).part((load_m, traits.tile_k), i, 0), traits.a)
                coordinates = _get_tma_coordinates(work, work.row + i * load_m, k, traits.a)
                tma.load(a_part, self.a, coordinates, stages.pipe, multicast=multicast_a, cache_hint=policy)
        for j in unroll(traits.stage_n // load_n):
            if j * load_n < work.width:
                b_part = orient_tile(stages.get_b(stage).part((traits.tile_k, load_n), 0, j), traits.b)
                coordinates = _get_tma_coordinates(work, k, work.column + j * load_n, traits.b)
                tma.load(b_part, self.b, coordinates, stages.pipe, multicast=multicast_b)
        stages.pipe.commit()


class CpAsyncLoader(Record):
    """`thread_count` threads fill the stages with `cp.async`, from 3-D arrays with 16-byte aligned rows."""

    stages: Stages
    a: Array
    b: Array
    thread: Int
    thread_count: Const[int]

    def load(self, work: WorkTile, k_tile: Int) -> None:
        """Acquire a stage, and start loading K tile number `k_tile` into it."""
        stages, traits = self.stages, self.stages.traits
        k = work.k_start + k_tile * traits.tile_k
        stage = stages.pipe.acquire()
        self._copy(stages.a_tiles[stage], self.a, work.batch, to_storage_order(work.row, k, traits.a))
        self._copy(stages.b_tiles[stage], self.b, work.batch, to_storage_order(k, work.column, traits.b))
        stages.pipe.commit_copies()

    def _copy(self, tile: smem.Tile, array: Array, batch: Int, origin: tuple[Int, Int]) -> None:
        """Eight threads copy each 128 bytes of a row. Out-of-bounds elements are filled with zeros."""
        itemsize, row_step = tile.dtype.itemsize, self.thread_count // 8
        column_step = SWIZZLE_BYTES // itemsize
        thread_row, thread_column = self.thread >> 3 & 127, (self.thread & 7) * (column_step // 8)
        base = ptx.ptr(array, np.uint32(batch)).view(np.uint8)
        for tile_column in unroll(0, tile.shape[1], column_step):
            column = origin[1] + tile_column + thread_column
            nbytes = np.int32(max(min(array.shape[2] - column, column_step // 8), 0) * itemsize)
            valid_rows = np.int32(array.shape[1] - origin[0] - thread_row) if nbytes else np.int32(0)
            # The fences stop the compiler from keeping every copy's operands in registers across K tiles.
            valid_rows = ptx.fence_operand(valid_rows)
            source = base + ptx.fence_operand((origin[0] + thread_row) * array.strides[1] + column * itemsize)
            target = tile.pointer(thread_row, tile_column + thread_column).view(np.uint8)
            for row in unroll(0, tile.shape[0], row_step):
                if tile.shape[0] >= row_step or thread_row < tile.shape[0]:
                    valid = row < valid_rows
                    ptx.cp_async(
                        target + row * SWIZZLE_BYTES, source if valid else base, 16, nbytes if valid else 0
                    )
                source += row_step * array.strides[1]


@device_function
def make_loader(stages: Stages, a: GlobalMatrix, b: GlobalMatrix) -> TmaLoader | CpAsyncLoader:
    """Return the loader of `schedule.loader`. The block's first `producer_thread_count` threads use it."""
    schedule = stages.traits.schedule
    if schedule.loader == "tma":
        return TmaLoader(stages, a, b)
    return CpAsyncLoader(stages, a, b, warps.thread(), schedule.producer_thread_count)
