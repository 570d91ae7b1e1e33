"""Running a function of the simulator in each thread of a group, on greenlets, because it may block."""

import contextvars
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import greenlet
import numpy as np

from numba_hopper.sim.core.scheduler import Scheduler
from numba_hopper.sim.core.threads import Thread, current
from numba_hopper.sim.vectorized.batch import Frame
from numba_hopper.sim.vectorized.lanes import FallbackRequired, Lanes, Mask, get_lanes, pack_mask
from numba_hopper.sim.vectorized.values import coalesce, gather

_UNFINISHED, _TAKEN = object(), object()


class Request:
    """A call of `function` in each of `threads`, with the corresponding tuple of `arguments`.

    Attributes:
        represented: For each thread, the lanes that get its result; None if each of `lanes` has a thread.
        trampoline: A function that calls its argument. Its frame stands for the user's line (see `sites`).
    """

    trampoline: Callable[..., None]
    frame: Frame

    def __init__(
        self,
        function: Callable[..., Any],
        threads: Sequence[Thread],
        arguments: Sequence[Sequence[Any]],
        lanes: Lanes,
        represented: Sequence[Mask] | None = None,
    ) -> None:
        self.function, self.threads, self.arguments = function, threads, arguments
        self.lanes, self.represented = lanes, represented
        self.results: list[Any] = [_UNFINISHED] * len(threads)
        self.unfinished_count = self.untaken_count = len(threads)

    def run(self, positions: Iterator[int]) -> None:
        """Make the calls at `positions`. If one blocks, another greenlet can continue with the iterator."""
        function, threads, arguments, results = self.function, self.threads, self.arguments, self.results
        for position in positions:
            current.thread = threads[position]
            results[position] = function(*arguments[position])
            self.unfinished_count -= 1

    def take_results(self) -> tuple[Mask, Any]:
        """Return the lanes whose calls have returned since the last time, and their result."""
        results, lanes = self.results, self.lanes
        positions: Sequence[int] = range(len(results))
        if self.unfinished_count or self.untaken_count < len(results):
            positions = [i for i in positions if results[i] is not _UNFINISHED and results[i] is not _TAKEN]
            results = [results[position] for position in positions]
            for position in positions:
                self.results[position] = _TAKEN
        self.untaken_count = self.unfinished_count
        if self.represented is not None:
            masks = [self.represented[position] for position in positions]
            return sum(masks), coalesce(list(zip(masks, results, strict=True)), lanes.width)
        if len(positions) < lanes.count:
            flags = np.zeros(lanes.width, np.bool_)
            flags[lanes.indices[positions]] = True
            lanes = get_lanes(pack_mask(flags), lanes.width)
        return lanes.mask, gather(results, lanes)


class RequestScheduler(Scheduler[Thread]):
    """Replaces a launch's scheduler. A thread has a greenlet only while it is blocked in a `Request`."""

    def __init__(self) -> None:
        super().__init__(0, current, lambda: None)
        self._woken: deque[Thread] = deque()
        self._next: Any = None

    def start(self, request: Request, chunk_size: int | None = None) -> None:
        """Start the calls. With a `chunk_size`, each waits for the previous one of its chunk to return."""
        count = len(request.threads)
        for first in range(0, count, chunk_size or count):
            positions = iter(range(first, min(first + (chunk_size or count), count)))
            self._run_on_worker(request, positions)
            while not chunk_size and operator.length_hint(positions):
                self._run_on_worker(request, positions)
        self.run()

    def _run_on_worker(self, request: Request, positions: Iterator[int]) -> None:
        if not self._idle:
            worker = greenlet.greenlet(self._work)
            worker.gr_context = contextvars.copy_context()  # NumPy keeps its error state there
            self._workers.append(worker)
            self._idle.append(worker)
        self._next = request, positions
        self._idle.pop().switch()

    def _work(self, *_: object) -> None:
        while True:
            self._next[0].trampoline(self._next[0].run, self._next[1])
            self._idle.append(greenlet.getcurrent())
            self._hub.switch()

    def run(self) -> None:
        """Continue the calls of the threads that were woken."""
        while self._woken:
            thread = self._woken.popleft()
            if (worker := thread.greenlet) is not None:  # otherwise another thread represents it
                current.thread, thread.greenlet = thread, None
                worker.switch()

    def complete_operation(self) -> bool:
        """Complete the oldest asynchronous operation, and return whether there was one."""
        if not self._pending_completions:
            return False
        self._pending_completions.popleft()()
        self.progress += 1
        self.run()
        return True

    def wake(self, threads: Iterable[Thread]) -> None:
        self._woken.extend(threads)

    def suspend(self) -> None:
        current.thread.greenlet = greenlet.getcurrent()
        self._hub.switch()

    def yield_to_warp(self) -> None:
        raise FallbackRequired

    defer_fault = yield_to_warp
