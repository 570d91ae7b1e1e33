"""mbarriers and pipelines that track their own arrival counts, transaction counts, stages and phases.

Each thread has its own pipeline state, in registers. A helper that is passed the pipeline advances its
caller's state. `barrier` and `create` synchronize the block, so call them before its warps specialize.
"""

import numpy as np
from numba import cuda

from numba_hopper import ptx
from numba_hopper.device import cluster, warps
from numba_hopper.errors import Invalid
from numba_hopper.isa.value_types import Int32, Pointer
from numba_hopper.lang import (
    Const,
    Record,
    allocate,
    compile_time,
    device_function,
    expect_cluster_size,
    registers,
    unroll,
)
from numba_hopper.limits import MAX_THREADS_PER_BLOCK, WARP_SIZE

__all__ = ["Barrier", "Pipeline", "barrier", "create"]


class _PipelineState(Record):
    """A stage index in the circular buffer, and its phase parity, as CUTLASS's `PipelineState`."""

    state: Pointer  # to two registers: the stage index and the phase parity
    stages: Const[int]

    @property
    def stage(self) -> Int32:
        return self.state[0]

    @property
    def parity(self) -> Int32:
        return self.state[1]

    def advance(self) -> None:
        is_last = self.state[0] == self.stages - 1
        self.state[0] = 0 if is_last else self.state[0] + 1
        self.state[1] = self.state[1] ^ np.int32(is_last)

    def skip(self, count: int) -> None:
        phase_count, stage = divmod(np.uint32(self.state[0] + count), np.uint32(self.stages))
        self.state[0] = stage
        self.state[1] = self.state[1] ^ np.int32(phase_count) & 1


@device_function
def _make_zeroed_registers(count: Const[int]) -> Pointer:
    state = ptx.ptr(registers(count, np.int32))
    for i in unroll(count):
        state[i] = 0
    return state


@device_function
def _init_barriers(count: Const[int], arrivals: Const[int]) -> Pointer:
    first = allocate(8 * count, 8).view(np.uint64)
    if warps.thread() == 0:
        for i in unroll(count):
            ptx.mbarrier_init(first + i, arrivals)
    return first


@device_function
def _sync_after_init(blocks: Const[int]) -> None:
    if blocks == 1:
        cuda.syncthreads()
    else:
        ptx.fence_mbarrier_init()
        cuda.syncthreads()
        cluster.arrive(sem="relaxed")
        cluster.wait()


@device_function
def _arrive_and_expect_tx(bar: Pointer, pending_bytes: Pointer) -> None:
    """Arrive on `bar`, adding to its transaction count the bytes of this thread's uncommitted copies."""
    if pending_bytes[0] == 0:
        ptx.fence_proxy_async(space="shared::cta")  # an MMA may read what generic-proxy stores wrote
        ptx.mbarrier_arrive(bar)
    else:
        ptx.mbarrier_arrive_expect_tx(bar, pending_bytes[0])
        pending_bytes[0] = 0


class Barrier(Record):
    """A reusable mbarrier, made by `pipeline.barrier`. A thread that waits must wait for every phase."""

    address: Pointer
    parity: Pointer
    pending_bytes: Pointer
    blocks: Const[int] = 1

    def expect(self, nbytes: int) -> Pointer:
        """Register a copy of `nbytes` for the next `arrive`, and return the address to pass as its `bar`.

        `tma.load` calls it. Call it yourself for a raw `ptx` copy, from a thread that will arrive.
        """
        self.pending_bytes[0] += nbytes
        return self.address

    def arrive(self) -> None:
        """Arrive. The phase also waits for the copies that this thread has started on the barrier."""
        _arrive_and_expect_tx(self.address, self.pending_bytes)

    def wait(self) -> None:
        """Wait for the completion of the next phase that this thread has not yet observed."""
        ptx.mbarrier_wait_parity(self.address, self.parity[0], scope="cta")
        self.parity[0] ^= 1


@device_function
def barrier(arrivals: Const[int] = 1) -> Barrier:
    """Create a `Barrier` on which `arrivals` threads arrive in each phase. The whole block calls it."""
    address = _init_barriers(1, arrivals)
    _sync_after_init(1)
    return Barrier(address, _make_zeroed_registers(1), _make_zeroed_registers(1))


class Pipeline(Record):
    """A circular buffer of stages, with a full and an empty mbarrier each, made by `pipeline.create`.

    A producer calls `acquire`, fills the stage and calls `commit`. A consumer calls `wait`, reads the stage
    and calls `release`, which may lag behind its waits.
    """

    full: Pointer
    empty: Pointer
    producer_state: _PipelineState
    consumer_state: _PipelineState
    release_state: _PipelineState
    pending_bytes: Pointer
    stages: Const[int]
    blocks: Const[int]

    def acquire(self) -> Int32:
        """Producer: wait until the next stage is empty, and return its index."""
        ptx.mbarrier_wait_parity(
            self.empty + self.producer_state.stage, self.producer_state.parity ^ 1, scope="cta"
        )
        return self.producer_state.stage

    def expect(self, nbytes: int) -> Pointer:
        """Producer: register a copy of `nbytes` to the acquired stage, and return its `bar` operand.

        `tma.load` calls it. Call it yourself for a raw `ptx` copy.
        """
        self.pending_bytes[0] += nbytes
        return self.full + self.producer_state.stage

    def commit(self) -> None:
        """Producer: commit the acquired stage. It becomes full once its copies have completed."""
        _arrive_and_expect_tx(self.full + self.producer_state.stage, self.pending_bytes)
        self.producer_state.advance()

    def commit_copies(self) -> None:
        """Producer: as `commit`, for a thread that fills its part of the stage with `ptx.cp_async`.

        `cp.async` writes through the generic proxy, so a consumer must call `ptx.fence_proxy_async` before it
        passes such a stage to `wgmma.mma`.
        """
        ptx.cp_async_mbarrier_arrive(self.full + self.producer_state.stage, noinc=True)
        self.producer_state.advance()

    def close(self) -> None:
        """Producer: wait until every stage has been released, as CUTLASS's `producer_tail`.

        A producer must end with it if `blocks > 1`, so that its block outlives the last remote arrivals.
        """
        for _ in range(self.stages):
            self.acquire()
            self.producer_state.advance()

    def wait(self) -> Int32:
        """Consumer: wait until the next stage is full, and return its index."""
        stage = self.consumer_state.stage
        ptx.mbarrier_wait_parity(self.full + stage, self.consumer_state.parity, scope="cta")
        self.consumer_state.advance()
        return stage

    def skip(self, count: int) -> None:
        """Consumer: advance past `count` stages that other consumers process.

        Their waits for those stages must happen before this thread's next `wait`.
        """
        self.consumer_state.skip(count)
        self.release_state.skip(count)

    def release(self, *, fence: Const[bool] = True) -> None:
        """Consumer: release the oldest stage that this warp holds. The whole warp calls it.

        The proxy fence orders this warp's reads before the TMA load that refills the stage. It covers this
        block's shared memory only, so it needs no device-wide fence. `fence=False` is sufficient if only MMAs
        read the stage, and `wgmma.wait` has observed their completion.
        """
        if fence:
            # The warp read its own block's shared memory, whichever block issues the refill.
            ptx.fence_proxy_async(space="shared::cta")
            cuda.syncwarp()
        bar, lane = self.empty + self.release_state.stage, warps.lane()
        if lane < self.blocks:
            if self.blocks == 1:
                ptx.mbarrier_arrive(bar)
            else:
                ptx.mbarrier_arrive(ptx.mapa(bar, lane), scope="cta")
        self.release_state.advance()


@compile_time
def _count_release_arrivals(stages: int, consumers: int, blocks: int) -> int:
    if not 1 <= stages <= 64:
        raise Invalid(f"stages is {stages}, but must be from 1 to 64")
    if consumers not in range(WARP_SIZE, MAX_THREADS_PER_BLOCK + 1, WARP_SIZE):
        raise Invalid(f"consumers is {consumers}, but counts threads in whole warps: 32, 64, ... 1024")
    return consumers // WARP_SIZE * blocks


@device_function
def create(
    stages: Const[int], consumers: Const[int], *, producers: Const[int] = 1, blocks: Const[int] = 1
) -> Pipeline:
    """Create a `Pipeline`. The whole block calls it, or the whole cluster if `blocks > 1`.

    Args:
        stages: The number of stages, from 1 to 64. Allocate as many tiles, with `smem.tiles`.
        consumers: The number of threads of this block that release each stage, a multiple of 32.
        producers: The number of threads of this block that commit each stage.
        blocks: The cluster size, if stages are filled by multicast. A stage is then empty only when every
            block has released it.
    """
    if blocks > 1:
        expect_cluster_size(blocks)
    full = _init_barriers(stages, producers)
    empty = _init_barriers(stages, _count_release_arrivals(stages, consumers, blocks))
    _sync_after_init(blocks)
    state = _make_zeroed_registers(7)
    producer_state, consumer_state, release_state = (
        _PipelineState(state, stages),
        _PipelineState(state + 2, stages),
        _PipelineState(state + 4, stages),
    )
    return Pipeline(full, empty, producer_state, consumer_state, release_state, state + 6, stages, blocks)
