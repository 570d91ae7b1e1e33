"""`cp.async`. As for every copy, the data moves at issue and only the completion is delayed."""

from typing import Any

from numba_hopper import ptx
from numba_hopper.sim.core.errors import get_current_site
from numba_hopper.sim.core.threads import Thread
from numba_hopper.sim.core.vector_clocks import make_completion_clock
from numba_hopper.sim.hardware.async_queues import AsyncQueue, arrive_on_completion
from numba_hopper.sim.hardware.mbarriers import get_mbarrier
from numba_hopper.sim.memory.arrays import Pointer
from numba_hopper.sim.models.registry import models
from numba_hopper.sim.sanitizer.accesses import AccessMode

_OPERATION = "a cp.async"


class _CopyQueue(AsyncQueue):
    """A thread's `cp.async` operations. `groups` has the epochs of the committed groups that are pending."""

    def __init__(self, thread: Thread) -> None:
        super().__init__(
            thread.block,
            "Its issuer calls ptx.cp_async_commit_group() and a ptx.cp_async_wait_group that covers it, or "
            "ptx.cp_async_wait_all(); other threads need a barrier after that.",
        )
        self.groups: list[int] = []
        self.read_mode, self.write_mode = (
            AccessMode("read", _OPERATION, thread),
            AccessMode("write", _OPERATION, thread),
        )


@models(ptx.cp_async, ignoring="cache prefetch")
def _cp_async(thread: Thread, dst: Pointer, src: Pointer, nbytes: int, src_size: int | None) -> None:
    copies, size = thread.get_state(_CopyQueue), nbytes if src_size is None else src_size
    site, data = get_current_site(), b""
    if size:
        source: Any = src.buffer
        source.check(src.addr, size, nbytes, "src")
        source.record_read(thread, src.addr, size, (copies, copies.epoch, copies.read_mode, *site))
        data = source.raw[src.addr - source.start : src.addr - source.start + size].tobytes()
    target: Any = dst.buffer
    target.check(dst.addr, nbytes, nbytes, "dst")
    target.record_write(thread, dst.addr, nbytes, (copies, copies.epoch, copies.write_mode, *site))
    target.raw[dst.addr - target.start : dst.addr - target.start + nbytes] = data.ljust(nbytes, b"\0")
    thread.block.external_accesses.pop(copies, None)  # a thread may exit without waiting for a prefetch


@models(ptx.cp_async_commit_group)
def _commit_group(thread: Thread) -> None:
    copies = thread.get_state(_CopyQueue)
    copies.groups.append(copies.close_batch())


@models(ptx.cp_async_wait_group)
def _wait_group(thread: Thread, n: int) -> None:
    copies = thread.get_state(_CopyQueue)
    if (finished := len(copies.groups) - n) > 0:
        make_completion_clock(copies, copies.groups[finished - 1]).apply_to(thread)
        del copies.groups[:finished]


@models(ptx.cp_async_wait_all)
def _wait_all(thread: Thread) -> None:
    _commit_group(thread)
    _wait_group(thread, 0)


@models(ptx.cp_async_mbarrier_arrive)
def _mbarrier_arrive(thread: Thread, bar: Pointer, noinc: bool) -> None:
    copies = thread.get_state(_CopyQueue)
    get_mbarrier(bar).phase.pending += not noinc
    arrive_on_completion(thread, bar, copies, copies.close_batch(), _OPERATION)
