"""The epilogues, which move a consumer's accumulator to the result through shared memory."""

from typing import Protocol

import numpy as np
from numba import cuda

from numba_hopper import (
    Const,
    Record,
    cluster,
    device_function,
    pipeline,
    ptx,
    registers,
    smem,
    tma,
    unroll,
    warps,
    wgmma,
)
from numba_hopper.kernels.common.aliases import Array, Int, Pointer
from numba_hopper.kernels.gemm.aliases import GlobalMatrix, PerProblem
from numba_hopper.kernels.gemm.fusion import AccumulatorOp
from numba_hopper.kernels.gemm.loaders import Stages, orient_tile, to_storage_order
from numba_hopper.kernels.gemm.tile_scheduler import WorkTile, divmod_unsigned, select_problem
from numba_hopper.kernels.gemm.traits import GemmTraits

_MAX_STORE_INTERVAL = 4  # K tiles between two subtiles of an `OverlappedEpilogue`
_NEXT_SUBTILE, _SUBTILE_COUNT, _COUNTDOWN, _INTERVAL = range(4)  # indices into its `progress`


class Epilogue(Protocol):
    """The interface of an epilogue."""

    def store_tile(self, acc: wgmma.Accumulator, work: WorkTile, row: Int) -> None:
        """Store, or start to store, a finished accumulator whose first row in the result is `row`."""

    def store_deferred(self) -> None:
        """Continue a store that `store_tile` deferred. The mainloop calls it after each K tile."""

    def store_tail(self) -> None:
        """Complete all stores, after the last tile."""


class SubtileEpilogue(Record):
    """Stores a tile in subtiles of 64 x `subtile_n`, through a circular buffer in shared memory.

    `out` holds tensor maps if `traits.tma_store`, and otherwise arrays of any strides.
    """

    out: PerProblem[GlobalMatrix]
    op: AccumulatorOp
    buffers: smem.Tiles
    warpgroup: warps.Warpgroup
    next_buffer: Pointer  # one register: an index among this consumer's buffers
    traits: Const[GemmTraits]

    def store_tile(self, acc: wgmma.Accumulator, work: WorkTile, row: Int) -> None:
        """Apply `op`, and store every subtile that is in bounds."""
        schedule, subtile_n = self.traits.schedule, self.traits.subtile_n
        for m_block in unroll(schedule.mma_m_iterations):
            part, part_row = acc.part(schedule.tile_n, m_block), row + 64 * m_block
            if part_row < work.m:
                self.op.apply(part, work, part_row)
                for j in unroll(schedule.tile_n // subtile_n):
                    if j * subtile_n < work.width:
                        subtile, column = part.part(subtile_n, j), work.column + j * subtile_n
                        self.store_subtile(subtile, work.problem, work.batch, part_row, column)

    def store_deferred(self) -> None:
        """Do nothing: no store is deferred."""

    def store_tail(self) -> None:
        """Wait until TMA has read the buffers."""
        if self.traits.tma_store:
            tma.store_wait(0, self.warpgroup)

    def store_subtile(
        self, subtile: "wgmma.Accumulator | _DeferredSubtile", problem: Int, batch: Int, row: Int, column: Int
    ) -> None:
        """Store one subtile at (`row`, `column`) of the result."""
        count, index = self.traits.epilogue_stage_count, self.next_buffer[0]
        consumer_index = self.warpgroup.index - self.traits.schedule.is_warp_specialized
        buffer = self.buffers[consumer_index * count + index]
        out, (outer, inner) = (
            select_problem(self.out, problem),
            to_storage_order(row, column, self.traits.out),
        )
        self.next_buffer[0] = 0 if index == count - 1 else index + 1
        if self.traits.tma_store:
            tma.store_wait(count - 1, self.warpgroup)
            subtile.store(orient_tile(buffer, self.traits.out))
            tma.store(out, (batch, outer, inner), buffer, self.warpgroup)
        else:
            subtile.store(orient_tile(buffer, self.traits.out))
            self.warpgroup.sync()  # also orders the reads of the other buffers before their reuse
            self._store_strided(buffer, out, batch, outer, inner)

    def _store_strided(self, buffer: smem.Tile, out: Array, batch: Int, row: Int, column: Int) -> None:
        """Copy a buffer with coalesced `st.global`. `out`, `row` and `column` are in storage order."""
        rows, columns = buffer.shape
        first, j = divmod(np.int64(self.warpgroup.rank & 127), columns)
        if column + j < out.shape[2]:
            element = ptx.ptr(out, np.uint32(batch), np.uint32(row + first), np.uint32(column + j))
            target, valid_rows = element.view(np.uint8), np.int32(min(out.shape[1] - row, rows) - first)
            for i in unroll(0, rows, 128 // columns):
                value = buffer[first + i, j]
                if i < valid_rows:
                    (target + i * out.strides[1]).view(buffer.dtype)[0] = value


class _DeferredSubtile(Record):
    """A fragment's subtile at a run-time `index`. It branches, as a register index must be a constant."""

    words: Pointer
    index: Int
    traits: Const[GemmTraits]

    def store(self, tile: smem.Tile, j: Const[int] = 0) -> None:
        subtile_n = self.traits.subtile_n
        if j + 1 == self.traits.schedule.tile_n // subtile_n or self.index == j:
            wgmma.Fragment(self.words + j * (subtile_n // 4), (64, subtile_n), tile.dtype).store(tile)
        else:
            self.store(tile, j + 1)


class OverlappedEpilogue(Record):
    """Rounds a tile to 16 bits in spare registers, and stores it during the next tile's mainloop.

    The subtiles are some K tiles apart, because a burst of stores from all blocks saturates L2.
    """

    inner: SubtileEpilogue
    rounded: wgmma.Fragment
    origin: Pointer  # four registers: the problem, batch, row and column of the deferred tile
    progress: Pointer  # four registers

    def store_tile(self, acc: wgmma.Accumulator, work: WorkTile, row: Int) -> None:
        """Complete the previous tile's store, and defer this tile's."""
        self.flush()
        self.defer_tile(acc, work, row)

    def defer_tile(self, acc: wgmma.Accumulator, work: WorkTile, row: Int) -> None:
        """Apply `op`, and round the tile into `rounded`. The previous tile must have been flushed."""
        traits, origin, subtile_n = self.inner.traits, self.origin, self.inner.traits.subtile_n
        self.inner.op.apply(acc, work, row)
        self.rounded.load(acc)
        origin[0], origin[1], origin[2], origin[3] = work.problem, work.batch, row, work.column
        self.progress[_NEXT_SUBTILE] = 0
        self.progress[_SUBTILE_COUNT] = (work.width + subtile_n - 1) // subtile_n if row < work.m else 0
        self.progress[_COUNTDOWN] = 0
        interval = divmod_unsigned(work.k_tile_count, traits.schedule.tile_n // subtile_n)[0]
        self.progress[_INTERVAL] = min(interval, _MAX_STORE_INTERVAL)

    def store_deferred(self) -> None:
        """Store the next subtile, if its interval has elapsed."""
        if self.progress[_NEXT_SUBTILE] < self.progress[_SUBTILE_COUNT]:
            self.progress[_COUNTDOWN] -= 1
            if self.progress[_COUNTDOWN] <= 0:
                self.progress[_COUNTDOWN] = self.progress[_INTERVAL]
                self._store_next_subtile()

    def store_tail(self) -> None:
        """Store the remaining subtiles, and wait until TMA has read the buffers."""
        self.flush()
        self.inner.store_tail()

    def flush(self) -> None:
        """Store the remaining subtiles, which frees the registers of `rounded`."""
        while self.progress[_NEXT_SUBTILE] < self.progress[_SUBTILE_COUNT]:
            self._store_next_subtile()

    def _store_next_subtile(self) -> None:
        traits, origin, j = self.inner.traits, self.origin, self.progress[_NEXT_SUBTILE]
        subtile = _DeferredSubtile(self.rounded.words, j, traits)
        self.inner.store_subtile(subtile, origin[0], origin[1], origin[2], origin[3] + j * traits.subtile_n)
        self.progress[_NEXT_SUBTILE] = j + 1


class SplitKEpilogue(Record):
    """Reduces the cluster's partial sums of its only tile through distributed shared memory.

    The blocks own the subtiles round-robin. Each block sends the subtiles that it does not own to the owner's
    `reduction_buffer`, which aliases the stages. The owner adds them in rank order, and stores the sum.
    """

    inner: SubtileEpilogue
    reduction_buffer: Pointer
    full_barrier: Pointer  # the mbarrier whose transaction count covers `reduction_buffer`

    def store_tile(self, acc: wgmma.Accumulator, work: WorkTile, row: Int) -> None:
        """Send this block's partial sums, then reduce and store the subtiles that it owns."""
        schedule, subtile_n, warpgroup = (
            self.inner.traits.schedule,
            self.inner.traits.subtile_n,
            self.inner.warpgroup,
        )
        split_k, consumers = schedule.split_k, schedule.consumers_per_tile
        subtile_count, rank = acc.columns // subtile_n, cuda.blockIdx.x % split_k
        first = (warpgroup.index - schedule.is_warp_specialized) * subtile_count if consumers > 1 else 0
        if first == 0 and warpgroup.elect():
            owned_count = self._get_owner(consumers * subtile_count + split_k - 1 - rank)[0]
            ptx.mbarrier_arrive_expect_tx(self.full_barrier, owned_count * (split_k - 1) * 64 * subtile_n * 4)
        cluster.arrive(sem="relaxed")  # after this barrier, no block reads its stages
        cluster.wait()
        for j in unroll(subtile_count):
            index, owner = self._get_owner(first + j)
            if owner != rank:
                self._send(acc.part(subtile_n, j), owner, index * (split_k - 1) + rank - (rank > owner))
        ptx.mbarrier_wait_parity(self.full_barrier, 0)
        for j in unroll(subtile_count):
            index, owner = self._get_owner(first + j)
            subtile_row = row + j * subtile_n // schedule.tile_n * 64
            offset = j * subtile_n % schedule.tile_n
            if owner == rank and subtile_row < work.m and offset < work.width:
                subtile = acc.part(subtile_n, j)
                for sender in unroll(split_k - 1):
                    self._add(subtile, index * (split_k - 1) + sender)
                self.inner.op.apply(subtile, work, subtile_row, offset)
                self.inner.store_subtile(subtile, work.problem, work.batch, subtile_row, work.column + offset)

    def store_deferred(self) -> None:
        """Do nothing: no store is deferred."""

    def store_tail(self) -> None:
        """Wait until TMA has read the buffers."""
        self.inner.store_tail()

    def _get_owner(self, subtile_index: Int) -> tuple[Int, Int]:
        """Return the subtile's index among those of its owner, and the owner's cluster rank."""
        return divmod_unsigned(subtile_index, self.inner.traits.schedule.split_k)

    def _get_address(self, subtile: wgmma.Accumulator, slot: Int, i: Int) -> Pointer:
        return self.reduction_buffer + (slot * len(subtile) + i) * 128 + 4 * self.inner.warpgroup.rank

    def _send(self, subtile: wgmma.Accumulator, owner: Int, slot: Int) -> None:
        target = ptx.mapa(self._get_address(subtile, slot, 0), owner)
        barrier = ptx.mapa(self.full_barrier, owner)
        for i in unroll(0, len(subtile), 4):
            ptx.st_async(
                target + i * 128, (subtile[i], subtile[i + 1], subtile[i + 2], subtile[i + 3]), barrier
            )

    def _add(self, subtile: wgmma.Accumulator, slot: Int) -> None:
        for i in unroll(0, len(subtile), 4):
            x, y, z, w = ptx.ld(self._get_address(subtile, slot, i), 4)
            sums = subtile[i] + x, subtile[i + 1] + y, subtile[i + 2] + z, subtile[i + 3] + w
            subtile[i], subtile[i + 1], subtile[i + 2], subtile[i + 3] = sums


@device_function
def make_epilogue(
    stages: Stages, out: PerProblem[GlobalMatrix], op: AccumulatorOp, warpgroup: warps.Warpgroup
) -> Epilogue:
    """Return the epilogue that the traits select. Every thread of the cluster calls it."""
    traits, schedule = stages.traits, stages.traits.schedule
    shape = to_storage_order(64, traits.subtile_n, traits.out)
    buffer_count = traits.epilogue_stage_count * schedule.consumer_count
    buffers = smem.tiles(buffer_count, shape, traits.out.dtype, traits.subtile_swizzle)
    next_buffer = ptx.ptr(registers(1, np.int32))
    next_buffer[0] = 0
    inner = SubtileEpilogue(out, op, buffers, warpgroup, next_buffer, traits)
    if schedule.split_k > 1:
        larger_tiles = stages.a_tiles if schedule.tile_m >= schedule.tile_n else stages.b_tiles
        full_barrier = pipeline.barrier()
        ptx.fence_mbarrier_init()
        return SplitKEpilogue(inner, larger_tiles.base.view(np.float32), full_barrier.address)
    if traits.overlaps_epilogue:
        rounded = wgmma.fragment((64, schedule.tile_n), traits.out.dtype)
        state = ptx.ptr(registers(8, np.int32))
        state[4] = state[5] = state[6] = state[7] = 0
        return OverlappedEpilogue(inner, rounded, origin=state, progress=state + 4)
    return inner
