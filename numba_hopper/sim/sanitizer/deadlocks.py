"""Detecting deadlocks, spin loops and infinite loops, and reporting them."""

import contextlib
import itertools
import signal
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from numba_hopper.errors import Deadlock, Line
from numba_hopper.sim.core.errors import (
    USER_BUILTINS,
    get_building_block_name,
    iterate_frames,
    iterate_user_frames,
)
from numba_hopper.sim.core.formatting import format_count, format_ranges
from numba_hopper.sim.core.numbers import Number
from numba_hopper.sim.core.scheduler import Scheduler
from numba_hopper.sim.core.threads import Block, Thread, current
from numba_hopper.sim.sanitizer.symbolization import MemoryReference, RecordValue

_MAX_REPORTED_GROUPS = 8
_IDENTICAL_ROUNDS = 6  # with equal thread states, after which a spin loop is infinite
_SAMPLE_INTERVAL_SECONDS = 0.2
_LOOP_TIMEOUT_SECONDS = 60  # for a thread that neither writes nor blocks
_MAX_POLLS = 300_000  # without progress, for spin loops whose variables keep changing


def _flatten_value(value: Any) -> Iterator[object]:
    if isinstance(value, Number | int | float):
        yield repr(value)
    elif isinstance(value, tuple | RecordValue):
        for member in value if isinstance(value, tuple) else vars(value).values():
            yield from _flatten_value(member)
    elif isinstance(value, MemoryReference):
        yield value.addr, bytes(value.buffer.raw) if value.buffer.space == "local" else None


def _hash_thread_state(frame: FrameType | None) -> int:
    """Return a hash of a thread's program counters and local variables."""
    kernel_code = [
        each
        for each in iterate_frames(frame)
        if not each.f_globals.get("__name__", "").startswith("numba_hopper.sim.")
    ]
    return hash(tuple((each.f_lasti, *_flatten_value(tuple(each.f_locals.values()))) for each in kernel_code))


@contextlib.contextmanager
def detect_infinite_loops() -> Iterator[None]:
    """Detect a loop that never yields to the scheduler, by sampling the thread's state on a timer.

    The timer counts CPU time, so it does not fire in a paused debugger. It needs POSIX and the main thread.
    """
    if not hasattr(signal, "SIGVTALRM") or threading.current_thread() is not threading.main_thread():
        yield
        return
    seen: dict[object, list[int]] = {}

    def sample_thread(number: int, frame: FrameType | None) -> None:
        inside = next(iterate_user_frames(frame), None)
        if inside is None:
            return
        key = current.thread, current.thread.epoch, current.thread.launch.scheduler.progress
        states = [*seen.get(key, ()), _hash_thread_state(frame)]
        seen.clear()
        seen[key] = states
        if states.count(states[-1]) > 2 or len(states) * _SAMPLE_INTERVAL_SECONDS > _LOOP_TIMEOUT_SECONDS:
            raise Deadlock(
                f"{current.thread} is in an infinite loop: nothing in the loop changes its condition",
                Line(inside.f_code.co_filename, inside.f_lineno or inside.f_code.co_firstlineno),
            )

    handler = signal.signal(signal.SIGVTALRM, sample_thread)
    timer = signal.setitimer(signal.ITIMER_VIRTUAL, _SAMPLE_INTERVAL_SECONDS, _SAMPLE_INTERVAL_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
        signal.signal(signal.SIGVTALRM, handler)


class SpinDetector:
    """Counts the scheduler rounds in which threads polled without any progress."""

    def __init__(self, scheduler: Scheduler[Thread]) -> None:
        self._scheduler = scheduler
        self.reset()

    def reset(self) -> None:
        """Reset the counters."""
        self.idle_rounds = self._polls = self._repeats = 0
        self._progress = self._scheduler.progress
        self._states: set[frozenset[tuple[Thread, int]]] = set()

    def count_round(self) -> bool:
        """Count a round, and return whether no thread can ever make progress."""
        polling = self._scheduler.polling
        if self._progress != self._scheduler.progress:
            self.reset()
        self.idle_rounds += 1
        self._polls += len(polling)
        if 4 < self.idle_rounds < 32 and self.idle_rounds - self._repeats < 12:
            states = frozenset((thread, _hash_thread_state(thread.greenlet.gr_frame)) for thread in polling)
            self._repeats += states in self._states
            self._states.add(states)
        return (
            not polling
            or self._repeats >= _IDENTICAL_ROUNDS
            or (self._polls > _MAX_POLLS and self.idle_rounds > 100)
        )


def _get_blocked_line(thread: Thread) -> Line:
    frame = next(iterate_user_frames(thread.greenlet.gr_frame))
    return Line(frame.f_code.co_filename, frame.f_lineno)


def _describe_building_block(thread: Thread) -> str:
    """Return a message prefix naming the library function in which `thread` is blocked, if any."""
    inner = itertools.takewhile(
        lambda frame: frame.f_builtins is not USER_BUILTINS, iterate_frames(thread.greenlet.gr_frame)
    )
    name = get_building_block_name([*inner][-1])
    return f"in {name}, " if name else ""


def make_deadlock_error(blocks: Iterable[Block], note: str = "") -> Deadlock:
    """Return a report that groups the blocked threads by source line and by cause."""
    groups: dict[tuple[Line, str], dict[Block, list[int]]] = defaultdict(lambda: defaultdict(list))
    explanations: dict[tuple[int, Line], str] = {}
    exited = []
    for block in blocks:
        for thread in block.threads:
            if thread.greenlet and thread.wait_condition:
                key = id(thread.wait_condition), _get_blocked_line(thread)
                if key not in explanations:
                    cause = thread.wait_condition.describe_blocker(thread)
                    explanations[key] = _describe_building_block(thread) + cause
                groups[key[1], explanations[key]][block].append(thread.slot)
        if exited_slots := [thread.slot for thread in block.threads if not thread.greenlet]:
            exited.append(f"{format_ranges('thread', exited_slots)} of {block}")
    total = sum(len(slots) for members in groups.values() for slots in members.values())
    paragraphs = [f"{format_count(total, 'thread')} {'is' if total == 1 else 'are'} deadlocked."]
    for (line, cause), members in list(groups.items())[:_MAX_REPORTED_GROUPS]:
        threads = _join_truncated(
            [f"{format_ranges('thread', slots)} of {block}" for block, slots in members.items()]
        )
        paragraphs.append(f"Waiting here: {threads}\n{line}\nCause: {cause}.")
    if len(groups) > _MAX_REPORTED_GROUPS:
        paragraphs.append(
            f"{format_count(len(groups) - _MAX_REPORTED_GROUPS, 'more group')} of threads not shown."
        )
    if exited:
        paragraphs.append(f"Already exited: {_join_truncated(exited)}.")
    error = Deadlock("\n\n".join(filter(None, [*paragraphs, note])))
    error.line = next(iter(groups))[0]
    return error


def _join_truncated(items: list[str]) -> str:
    return "; ".join(items[:4]) + (
        f"; and more in {format_count(len(items) - 4, 'block')}" if items[4:] else ""
    )
