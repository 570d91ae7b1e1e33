"""Recording a launch in logical time, for `nh.record`.

The simulator runs warps sequentially, so its execution order shows no overlap. A trace gives each thread a
logical clock instead: a span takes one step, a copy takes `COPY_STEPS`, and a wait lasts until its event.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

from numba_hopper.sim.core.threads import Launch, Thread

COPY_STEPS = 3  # from issue to completion; a block's copies also complete at least one step apart


class Trace:
    """The marks, waits, copies and barrier phases of a launch."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        """Discard everything recorded."""
        self.copies: list[tuple[int, str, int, int]] = []  # block, name, start, end
        self._marks: defaultdict[Thread, list[tuple[int, str, str]]] = defaultdict(list)
        self._times: defaultdict[Hashable, int] = defaultdict(int)  # of threads, phases, and blocks' copies
        self._names: dict[Any, str] = {}
        self._phases: list[tuple[Any, Any]] = []

    def mark(self, thread: Thread, action: str, name: str = "") -> None:
        """Record a `timeline` mark of the kernel."""
        marks = self._marks[thread]
        opened = next((mark for mark in reversed(marks) if mark[1] != "role"), None)
        if action == "end" and opened and opened[1] == "begin":
            self._times[thread] += 1
        marks.append((self._times[thread], action, name))

    def add_dependency(self, source: Hashable, event: Hashable) -> None:
        """Record that `event`, such as a barrier's phase, cannot precede `source`, such as a thread."""
        self._times[event] = max(self._times[event], self._times[source])

    def record_wait(self, thread: Thread, event: Hashable, name: str) -> None:
        """Advance `thread`'s clock to `event`, and record the wait as a span."""
        before, after = self._times[thread], self._times[event]
        if after > before:
            self._marks[thread] += [(before, "wait", f"wait for {name}"), (after, "end", "")]
            self._times[thread] = after

    def get_name(self, thread: Thread, barrier: Any) -> str:
        """Return the user's variable name for an mbarrier."""
        if barrier not in self._names:
            self._names[barrier] = re.sub(r"`| in block .*", "", barrier.get_name(thread))
        return self._names[barrier]

    def record_copy(self, thread: Thread, barrier: Any, operation: str) -> None:
        """Record a copy on the barrier's current phase. Copies that start at the same step are merged."""
        block, start = barrier.block, self._times[thread]
        copy = block.linear_index, f"{operation} on {self.get_name(thread, barrier)}", start
        if not (self.copies and self.copies[-1][:3] == copy):
            self._times[block] = max(start + COPY_STEPS, self._times[block] + 1)
            self.copies.append((*copy, self._times[block]))
        self._times[barrier.phase] = max(self._times[barrier.phase], self._times[block])

    def record_phase_end(self, barrier: Any) -> None:
        """Record the completion of the barrier's current phase."""
        self._times[barrier.phase] = max(self._times[barrier.phase], self._times[barrier.last])
        self._phases.append((barrier, barrier.phase))

    def phases(self) -> Iterator[tuple[int, str, int, int]]:
        """Yield the block index, barrier name, phase number and time of each completed phase."""
        for barrier, phase in self._phases:
            yield (
                barrier.block.linear_index,
                self._names.get(barrier, "barrier"),
                phase.number,
                self._times[phase],
            )

    def tracks(self) -> dict[tuple[int, int], list[tuple[int, str, str]]]:
        """Return, by block index and warp, the marks of the thread with the most marks."""
        ordered = sorted(self._marks.items(), key=lambda item: len(item[1]))
        return {(thread.block.linear_index, thread.warp.number): marks for thread, marks in ordered}


def get_trace(launch: Launch) -> Trace | None:
    """Return the trace that `launch` records into, if `nh.record` asked for one."""
    return launch.states.get(Trace)
