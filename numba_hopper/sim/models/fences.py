"""Fences."""

from numba_hopper import ptx
from numba_hopper.sim.core.threads import Block, Thread
from numba_hopper.sim.core.vector_clocks import (
    ORDER_ROW_COUNT,
    VectorClock,
    advance_clock,
    apply_proxy_fence,
    get_fenced_rows,
)
from numba_hopper.sim.hardware import atomics
from numba_hopper.sim.hardware.mbarriers import MBarrierTable
from numba_hopper.sim.models.registry import models
from numba_hopper.sim.sanitizer.accesses import AGENT


@models(ptx.fence)
def _fence(thread: Thread, sem: str, scope: str) -> None:
    atomics.execute_fence(thread, sem, scope)


@models(ptx.fence_sync_restrict)
def _fence_shared(thread: Thread, sem: str) -> None:
    atomics.execute_fence(thread, sem, "cluster")


@models(ptx.fence_mbarrier_init)
def _fence_mbarrier_init(thread: Thread) -> None:
    for barrier in thread.block.get_state(MBarrierTable).values():
        if barrier.init[AGENT] is thread and barrier.init_fence_epoch is None:
            thread.epoch += 1
            barrier.init_fence_epoch = thread.epoch


class _LastFence:
    """The latest proxy fence in a block. The next thread most likely starts from the same clock."""

    def __init__(self, block: Block) -> None:
        self.before: tuple[VectorClock, str | None] | None = None
        self.after = VectorClock()


@models(ptx.fence_proxy_async)
def _fence_proxy_async(thread: Thread, space: str | None) -> None:
    last = thread.block.get_state(_LastFence)
    if last.before != (thread.order, space):
        last.before, last.after = (thread.order, space), apply_proxy_fence(thread.order, thread.block, space)
    thread.order = advance_clock(
        last.after, ((thread, thread.epoch),), ORDER_ROW_COUNT, get_fenced_rows(space, True)
    )
    thread.epoch += 1


@models(ptx.fence_proxy_async_sync_restrict)
def _fence_proxy_async_shared(thread: Thread, sem: str) -> None:
    if sem == "acquire":
        atomics.execute_fence(thread, sem, "cluster")
    _fence_proxy_async(thread, "shared::cluster")
    if sem == "release":
        atomics.execute_fence(thread, sem, "cluster")


@models(ptx.fence_proxy_alias)
def _fence_proxy_alias(thread: Thread) -> None:
    """Simulated memory has one address, so there is nothing to order."""
