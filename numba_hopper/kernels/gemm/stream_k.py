"""Stream-K for the last wave of tiles, so that no cluster idles.

Each of the grid's last clusters is the *owner* of one such tile, and computes the start of its K. The other
clusters are *contributors*: they compute equal slices from the end of K, and write their partial sums to a
workspace, which the owner adds in a fixed order. Clusters that start together thus stay at the same K, and
share their loads in L2.

An owner spins until its partial sums are ready. That cannot deadlock: a contributor never waits, it has a
lower block index than any owner, and the grid has no more clusters than can be co-resident.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from numba_hopper import Const, Record, device_function, ptx, registers, unroll, warps, wgmma
from numba_hopper.kernels.common.aliases import Array, Int, Pointer
from numba_hopper.kernels.gemm.tile_scheduler import TileScheduler, WorkTile, divmod_unsigned
from numba_hopper.kernels.gemm.traits import GemmTraits

CONSUMER_WARPS = 8  # per block

# A set flag holds this number plus its own address, and the owner resets it. The workspace therefore needs
# no initialization: unrelated data matches with a probability of 2**-64.
_READY = 0x5EA1_9E37_79B9_7F4A


class StreamKParams(NamedTuple):
    """A kernel argument that describes the K slices of the last `tile_count` tiles."""

    tile_count: Int
    slices_per_tile: Int
    k_tiles_per_slice: Int
    partials: Array  # workspace: a float32 for each element of each slice
    ready_flags: Array  # workspace: an int64 for each consumer warp of each slice


class StreamKScheduler(Record):
    """A `Scheduler` for one problem. After its data-parallel tiles, a cluster owns a tile or takes slices."""

    data_parallel: TileScheduler
    params: StreamKParams
    traits: Const[GemmTraits]

    def get_partition(self) -> tuple[Int, Int, Int]:
        """Return this cluster's index, the number of contributors, and the number of data-parallel tiles."""
        cluster, end, cluster_count = self.data_parallel.get_tile_range()
        tile_count = self.params.tile_count
        return cluster, np.int32(cluster_count - tile_count), np.int32(end - tile_count)

    def get_tile_range(self) -> tuple[Int, Int, Int]:
        """Return the start, stop and step of this cluster's tile indices."""
        (cluster, contributors, first_shared), params, waves = self.get_partition(), self.params, np.int32(1)
        if cluster < contributors:
            slice_count = params.tile_count * params.slices_per_tile
            waves = divmod_unsigned(slice_count + contributors - 1 - cluster, contributors)[0]
        cluster_count = np.int32(contributors + params.tile_count)
        return cluster, np.int32(first_shared + waves * cluster_count), cluster_count

    def get_work_tile(self, tile: Int) -> WorkTile:
        """Return this block's part of a tile or of a slice."""
        (cluster, contributors, first_shared), params = self.get_partition(), self.params
        slice_index, output_tile, sliced_k_tiles = np.int32(-1), np.int32(tile), np.int32(0)
        if tile >= first_shared:
            sliced_k_tiles = np.int32(params.slices_per_tile * params.k_tiles_per_slice)
            output_tile = np.int32(cluster - contributors)
            if cluster < contributors:
                wave = divmod_unsigned(tile - first_shared, contributors + params.tile_count)[0]
                slice_index, output_tile = divmod_unsigned(wave * contributors + cluster, params.tile_count)
            output_tile = np.int32(output_tile + first_shared)
        w = self.data_parallel.get_work_tile(output_tile)
        k_start, k_tile_count = w.k_start, np.int32(w.k_tile_count - sliced_k_tiles)
        if slice_index >= 0:
            first_k_tile = k_tile_count + slice_index * params.k_tiles_per_slice
            k_start = np.int32(k_start + first_k_tile * self.traits.tile_k)
            k_tile_count = params.k_tiles_per_slice
        return WorkTile(w.problem, w.batch, w.row, w.column, w.width, k_start, k_tile_count, w.m, w.n)


class StreamKFixup(Record):
    """An `Epilogue` that sends a slice's partial sums to its owner, and complete tiles to `inner`."""

    inner: Any  # an OverlappedEpilogue if `traits.overlaps_epilogue`, otherwise a SubtileEpilogue
    scheduler: StreamKScheduler
    wave: Pointer  # one register, which is negative during the data-parallel waves

    def store_tile(self, acc: wgmma.Accumulator, work: WorkTile, row: Int) -> None:
        """Store the next tile or slice."""
        (cluster, contributors, _), params = self.scheduler.get_partition(), self.scheduler.params
        wave, in_bounds = self.wave[0], row < work.m and work.width > 0
        self.wave[0] = wave + 1
        if wave >= 0 and cluster < contributors:
            if in_bounds:
                self._store_partials(acc, wave * contributors + cluster)
        else:
            if self.scheduler.traits.overlaps_epilogue:
                self.inner.flush()  # frees its registers for the loads below
            if wave >= 0 and in_bounds:
                for i in range(params.slices_per_tile):
                    self._add_partials(acc, i * params.tile_count + cluster - contributors)
            if self.scheduler.traits.overlaps_epilogue:
                self.inner.defer_tile(acc, work, row)
            else:
                self.inner.store_tile(acc, work, row)

    def store_deferred(self) -> None:
        """Forward to `inner`."""
        self.inner.store_deferred()

    def store_tail(self) -> None:
        """Forward to `inner`."""
        self.inner.store_tail()

    def _get_workspace(self, acc: wgmma.Accumulator, slice_index: Int) -> tuple[Pointer, Pointer]:
        """Return the addresses of this thread's first partial sum, and of its warp's ready flag."""
        cluster_size, params = self.scheduler.traits.schedule.cluster_size, self.scheduler.params
        block = slice_index * cluster_size + cuda.blockIdx.x % cluster_size
        warp = np.int32(block * CONSUMER_WARPS + (warps.thread() >> 5) % CONSUMER_WARPS)
        partials = ptx.ptr(params.partials) + (warp * 32 * len(acc) + 4 * warps.lane())
        return partials, ptx.ptr(params.ready_flags) + warp

    def _store_partials(self, acc: wgmma.Accumulator, slice_index: Int) -> None:
        partials, flag = self._get_workspace(acc, slice_index)
        for i in unroll(0, len(acc), 4):
            ptx.st(partials + 32 * i, (acc[i], acc[i + 1], acc[i + 2], acc[i + 3]), cache="cg")
        cuda.syncwarp()
        if warps.lane() == 0:
            ptx.st(flag, _READY + np.int64(flag.address), sem="release", scope="gpu")
        cuda.syncwarp()

    def _add_partials(self, acc: wgmma.Accumulator, slice_index: Int) -> None:
        partials, flag = self._get_workspace(acc, slice_index)
        ready = _READY + np.int64(flag.address)
        # Without the vote, ptxas treats the whole consumer as divergent, and spills registers.
        while cuda.any_sync(warps.FULL_MASK, ptx.ld(flag, sem="acquire", scope="gpu") != ready):
            pass
        cuda.syncwarp()
        for i in unroll(0, len(acc), 4):
            values = ptx.ld(partials + 32 * i, 4, cache="cg")
            for j in unroll(4):
                acc[i + j] += values[j]
        if warps.lane() == 0:
            ptx.st(flag, 0, sem="relaxed", scope="gpu")
        cuda.syncwarp()


@device_function
def make_stream_k_fixup(scheduler: StreamKScheduler, inner: Any) -> StreamKFixup:
    """Wrap the result of `make_epilogue` for use with `scheduler`."""
    wave = ptx.ptr(registers(1, np.int32))
    wave[0] = -divmod_unsigned(scheduler.get_partition()[2], scheduler.data_parallel.get_tile_range()[2])[0]
    return StreamKFixup(inner, scheduler, wave)
