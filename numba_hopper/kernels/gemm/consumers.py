"""The consumer side of the mainloop: three ways for a warpgroup to multiply its rows of a tile.

Each has `mma`, which consumes the next stage, and `mma_tail`, after which `acc` holds the result. `acc` has
64 rows, so a consumer's `mma_m_iterations` blocks of 64 rows lie side by side in it.
"""

import numpy as np

from numba_hopper import Const, Record, device_function, ptx, registers, smem, unroll, warps, wgmma
from numba_hopper.kernels.common.aliases import Bool, Float32, Int
from numba_hopper.kernels.gemm.loaders import Stages
from numba_hopper.kernels.gemm.tile_scheduler import WorkTile
from numba_hopper.kernels.gemm.traits import GemmTraits


class _ConsumerBase(Record):
    stages: Stages
    acc: wgmma.Accumulator
    first_m_block: Int  # this consumer's first row in the tile, divided by 64

    def _wait_for_stage(self) -> Int:
        stage, schedule = self.stages.pipe.wait(), self.stages.traits.schedule
        if schedule.loader == "cp.async" and schedule.kind != "multistage":
            ptx.fence_proxy_async(space="shared::cta")  # wgmma reads through the async proxy
        return stage

    def _is_in_bounds(self, work: WorkTile) -> Bool:
        return (64 * self.first_m_block < np.int32(work.m - work.row)) & (work.width > 0)

    def _get_a(self, stage: Int, m_block: Int) -> smem.Tile:
        return self.stages.get_a(stage).part((64, self.stages.traits.tile_k), self.first_m_block + m_block)


class WgmmaConsumer(_ConsumerBase):
    """Keeps one K tile's wgmmas in flight while it waits for the next stage."""

    def mma(self, work: WorkTile, k_tile: Int) -> None:
        """Issue the wgmmas of the next stage, and release the previous stage."""
        schedule, stage = self.stages.traits.schedule, self._wait_for_stage()
        if self._is_in_bounds(work):
            self._issue(stage, work.width, k_tile > 0, schedule.tile_n)
        wgmma.wait(schedule.mma_m_iterations)
        if k_tile > 0:
            self.stages.pipe.release(fence=False)

    def mma_tail(self, work: WorkTile) -> None:
        """Wait for the last wgmmas, and release their stage."""
        wgmma.wait(0)
        self.stages.pipe.release(fence=False)

    def _issue(self, stage: Int, width: Int, accumulate: Bool, mma_n: Const[int]) -> None:
        """Issue the narrowest wgmma, of up to `mma_n` columns, that covers `width`."""
        traits = self.stages.traits
        if mma_n > traits.width_granularity and width <= mma_n - traits.width_granularity:
            self._issue(stage, width, accumulate, mma_n - traits.width_granularity)
        else:
            b = self.stages.get_b(stage).left(mma_n)
            for m_block in unroll(traits.schedule.mma_m_iterations):
                acc = wgmma.Accumulator(self.acc.part(traits.schedule.tile_n, m_block).values, mma_n)
                wgmma.mma(acc, self._get_a(stage, m_block), b, accumulate)


class PromotingConsumer(_ConsumerBase):
    """Accumulates the tensor cores' short partial sums with `float32` additions, for fp8 and `float32`.

    If `partial` has only half of the columns, the two halves are staggered. Each half then sums two
    consecutive stages, so a stage is still consumed in one call and costs one promotion.
    """

    partial: wgmma.Accumulator

    def mma(self, work: WorkTile, k_tile: Int) -> None:
        """Multiply the next stage."""
        traits, stage = self.stages.traits, self._wait_for_stage()
        if k_tile == 0:
            self.acc.fill(0)
        if traits.partial_n == traits.schedule.tile_n:
            self._issue(work, stage, 0, False)
            wgmma.wait(0)
            self.stages.pipe.release(fence=False)
            self._promote(0)
        else:
            self._issue(work, stage, k_tile & 1, k_tile > 0)
            wgmma.wait(1)
            if k_tile > 0:
                self.stages.pipe.release(fence=False)
            self._wait_and_promote(k_tile & 1)
            self._issue(work, stage, ~k_tile & 1, False)

    def mma_tail(self, work: WorkTile) -> None:
        """Promote the last partial sums."""
        if self.stages.traits.partial_n < self.stages.traits.schedule.tile_n:
            self._wait_and_promote(work.k_tile_count & 1)
            self.stages.pipe.release(fence=False)

    def _issue(self, work: WorkTile, stage: Int, half: Int, accumulate: Bool) -> None:
        traits = self.stages.traits
        b = self.stages.get_b(stage).part((traits.tile_k, traits.partial_n), 0, half)
        if self._is_in_bounds(work):
            for m_block in unroll(traits.schedule.mma_m_iterations):
                partial = self.partial.part(traits.partial_n, m_block)
                wgmma.mma(partial, self._get_a(stage, m_block), b, accumulate)

    def _wait_and_promote(self, half: Int) -> None:
        wgmma.wait(0)
        if half:  # a register index must be a constant
            self._promote(1)
        else:
            self._promote(0)

    def _promote(self, half: Const[int]) -> None:
        total = self.acc.part(self.partial.columns, half)
        for i in unroll(len(total)):
            total[i] = _add_partial(total[i], self.partial[i], self.stages.traits)


class MmaSyncConsumer(_ConsumerBase):
    """Each warp multiplies 16 of every 64 rows, with `ldmatrix` and `mma.sync`."""

    def mma(self, work: WorkTile, k_tile: Int) -> None:
        """Multiply the next stage, and release it."""
        traits, stage, lane = self.stages.traits, self._wait_for_stage(), warps.lane()
        tile_n, half_mma_k = traits.schedule.tile_n, 16 // traits.a.dtype.itemsize
        if k_tile == 0:
            self.acc.fill(0)
        for k in range(0, traits.tile_k, 2 * half_mma_k):
            for m_block in unroll(traits.schedule.mma_m_iterations):
                row = (warps.thread() >> 5 & 3) * 16 + (lane & 8)
                a = _load_fragment(self._get_a(stage, m_block), row, k + (lane >> 4) * half_mma_k, 4)
                for n in unroll(0, tile_n, 8):
                    b = _load_fragment(self.stages.get_b(stage).T, n, k + (lane >> 3 & 1) * half_mma_k, 2)
                    self._issue(self.acc.part(8, (m_block * tile_n + n) >> 3), a, b)
        self.stages.pipe.release()

    def mma_tail(self, work: WorkTile) -> None:
        """Do nothing: `mma.sync` is synchronous."""

    def _issue(self, total: wgmma.Accumulator, a: tuple[Int, ...], b: tuple[Int, ...]) -> None:
        traits = self.stages.traits
        partial = wgmma.accumulator((64, 8)) if traits.promoted else total
        ptx.mma_sync(partial.values, a, b, atype=traits.a.dtype, btype=traits.b.dtype)
        if traits.promoted:
            for i in unroll(4):
                total[i] = _add_partial(total[i], partial[i], traits)


type Consumer = WgmmaConsumer | PromotingConsumer | MmaSyncConsumer


@device_function
def _add_partial(total: Float32, partial: Float32, traits: Const[GemmTraits]) -> Float32:
    if traits.partial_scale == 1:
        return total + partial
    return ptx.fma(partial, np.float32(traits.partial_scale), total)


@device_function
def _load_fragment(tile: smem.Tile, row: Int, k: Int, count: Const[int]) -> tuple[Int, ...]:
    """Load `count` matrices of 8 rows by 16 bytes of K. Each group of 8 lanes passes the origin of one."""
    offset = warps.lane() & 7
    if tile.layout.transposed:
        return ptx.ldmatrix(tile.pointer(row, k + offset), count, trans=True)
    return ptx.ldmatrix(tile.pointer(row + offset, k), count)


@device_function
def make_consumer(stages: Stages, index_in_tile: Int) -> Consumer:
    """Return the consumer that the traits select. `index_in_tile` is less than `consumers_per_tile`."""
    traits, schedule = stages.traits, stages.traits.schedule
    iterations = schedule.mma_m_iterations
    columns, first_m_block = iterations * schedule.tile_n, np.int32(index_in_tile * iterations)
    # `wgmma.accumulator` is limited to 256 columns.
    acc = wgmma.Accumulator(ptx.ptr(registers(columns // 2, np.float32)), columns)
    acc.fill(0)
    if schedule.kind == "multistage":
        return MmaSyncConsumer(stages, acc, first_m_block)
    if traits.promoted:
        partial = wgmma.accumulator((64, iterations * traits.partial_n))
        return PromotingConsumer(stages, acc, first_m_block, partial)
    return WgmmaConsumer(stages, acc, first_m_block)
