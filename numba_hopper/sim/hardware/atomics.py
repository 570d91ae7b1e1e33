"""Fences, atomics and strong accesses, with their release and acquire patterns."""

import functools
from collections.abc import Callable
from typing import Any

from numba_hopper.sim.core.errors import get_current_site
from numba_hopper.sim.core.numbers import PythonNumber
from numba_hopper.sim.core.threads import Thread
from numba_hopper.sim.core.vector_clocks import SCOPE_LEVELS, ReleaseClock, make_release_clock
from numba_hopper.sim.memory.arrays import Pointer
from numba_hopper.sim.memory.buffers import CheckedBuffer, SpinWait, get_access_context
from numba_hopper.sim.sanitizer.accesses import UPDATE, AccessMode

RELEASING = ("release", "acq_rel", "sc")
ACQUIRING = ("acquire", "acq_rel", "sc")


def execute_fence(thread: Thread, sem: str, scope: str) -> None:
    """Acquire what earlier relaxed operations observed, and prepare later ones to release."""
    level = SCOPE_LEVELS[scope]
    if sem in ACQUIRING:
        for source, release_clocks in list(thread.observed.items()):
            for release_clock in release_clocks[: level + 1]:
                release_clock.apply_to(thread)
            if level + 1 >= len(release_clocks):
                del thread.observed[source]
    if sem in RELEASING:
        thread.released = (make_release_clock(thread),) * (level + 1) + thread.released[level + 1 :]


class _ReleaseClocks(dict[object, dict[object, ReleaseClock]]):
    """For each address, the clocks released through it, by scope instance: a block, a cluster or the grid."""

    def __init__(self, owner: object) -> None:
        super().__init__()


def _get_scope_instances(thread: Thread) -> tuple[object, object, object]:
    return thread.block, thread.block.cluster, None


class _RecentAtomics:
    """A thread's latest atomic accesses that changed nothing, for spin-loop detection."""

    def __init__(self, thread: Thread) -> None:
        self.recent: list[object] = []


def _acquire(thread: Thread, target: Pointer, sem: str, scope: str) -> None:
    thread.last_atomic_read = target.buffer, target.addr, get_current_site()
    if released := (target.buffer.block or thread.launch).get_state(_ReleaseClocks).get(target.addr):
        release_clocks = tuple(
            released.get(scope_instance) or ReleaseClock() for scope_instance in _get_scope_instances(thread)
        )
        thread.observed[target.buffer, target.addr] = release_clocks
        if sem in ACQUIRING:
            for release_clock in release_clocks[: SCOPE_LEVELS[scope] + 1]:
                release_clock.apply_to(thread)


def _release(thread: Thread, target: Pointer, release_clocks: tuple[ReleaseClock, ...]) -> None:
    released = (target.buffer.block or thread.launch).get_state(_ReleaseClocks).setdefault(target.addr, {})
    for scope_instance, release_clock in zip(_get_scope_instances(thread), release_clocks, strict=False):
        released[scope_instance] = (
            released[scope_instance] | release_clock if scope_instance in released else release_clock
        )
    thread.launch.has_cross_cluster_sync |= len(release_clocks) == 3 and target.buffer.block is None


def _poll_if_repeated(thread: Thread, target: Pointer, outcome: object) -> None:
    recent, key = thread.get_state(_RecentAtomics).recent, (target.buffer, target.addr, outcome)
    if key in recent:
        thread.launch.scheduler.poll(SpinWait(target.buffer, target.addr))
    else:
        recent[:] = *recent[-15:], key


def load_strong(
    thread: Thread, source: Pointer, count: int, sem: str, scope: str
) -> tuple[PythonNumber, ...]:
    """Perform a strong load, which does not race with atomics and strong stores."""
    values = source.read(count, AccessMode("read", strong=True, scope=SCOPE_LEVELS[scope]))
    _acquire(thread, source, sem, scope)
    _poll_if_repeated(thread, source, None)
    return values


@functools.cache
def _get_update_mode(reads: bool, scope: str) -> AccessMode:
    return AccessMode("update", write_only=not reads, scope=SCOPE_LEVELS[scope])


def update_atomically(
    thread: Thread,
    target: Pointer,
    update: Callable[[Any], Any],
    sem: str = "relaxed",
    scope: str = "gpu",
    *,
    reads: bool = True,
) -> PythonNumber:
    """Replace the value at `target` by `update` of it, and return the old value. A strong store has
    `reads=False`.
    """
    buffer, address, number_type = target.buffer, target.addr, target.dtype
    size, offset = number_type.itemsize, address - buffer.start
    buffer.check(address, size, size, "this atomic access")
    release_clocks = thread.released
    if sem in RELEASING:
        release_clocks = (make_release_clock(thread),) * (SCOPE_LEVELS[scope] + 1) + release_clocks[
            SCOPE_LEVELS[scope] + 1 :
        ]
    release_clocks = release_clocks[: SCOPE_LEVELS[scope] + 1]
    if isinstance(buffer, CheckedBuffer):
        # A thread that acquires through this access is ordered after it, so it gets the released epoch.
        epoch = release_clocks[-1].order[thread.block].item(thread.slot) if release_clocks else thread.epoch
        mode = _get_update_mode(reads, scope)
        buffer.record(
            ((address, size),), (thread, epoch, mode, *get_current_site()), get_access_context(thread)
        )
    else:
        buffer.record_thread_access(address, size, UPDATE)
    (old,) = number_type.unpack(buffer.raw, offset)
    data = number_type.pack(number_type.fit(update(old)))
    if reads:
        _acquire(thread, target, sem, scope)
    if release_clocks:
        _release(thread, target, release_clocks)
    if buffer.raw[offset : offset + size] != data:
        buffer.raw[offset : offset + size] = data
        thread.launch.scheduler.progress += 1
    elif reads:
        _poll_if_repeated(thread, target, data)
    return old


def _ignore_nans(pick: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda old, value: value if old != old else old if value != value else pick(old, value)


REDUCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "add": lambda old, value: old + value,
    "min": _ignore_nans(min),
    "max": _ignore_nans(max),
    "inc": lambda old, value: 0 if old >= value else old + 1,
    "dec": lambda old, value: value if old == 0 or old > value else old - 1,
    "and": lambda old, value: old & value,
    "or": lambda old, value: old | value,
    "xor": lambda old, value: old ^ value,
    "exch": lambda old, value: value,
}
"""PTX's operations, on Python numbers. The caller converts the result to the operand type."""
