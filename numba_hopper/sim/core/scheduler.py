"""The cooperative scheduler. Each thread is a greenlet, and runs until it blocks."""

import contextvars
import random
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import greenlet


class Schedulable(Protocol):
    """What the scheduler uses of a `threads.Thread`."""

    greenlet: Any
    warp: Any
    wait_condition: Any


class _ReadyList[T](Protocol):
    ready: list[T]


class Current[T]:
    """Holds the running thread. A slot is faster to read than a context variable."""

    __slots__ = ("thread",)
    thread: T


class Scheduler[T: Schedulable]:
    """Runs ready warps and completes asynchronous operations, in an order that depends only on the seed.

    With seed 0, warps run round-robin and operations complete as late as possible. Other seeds choose at
    random.

    Attributes:
        progress: A counter of the events that could end a spin loop.
        polling: The threads that may be spinning. They resume when no other thread is ready.
    """

    def __init__(self, seed: int, current: Current[T], run_thread: Callable[[], None]) -> None:
        self.progress = 0
        self.polling: list[T] = []
        self._current = current
        self._run_thread = run_thread
        self._random = random.Random(seed) if seed else None
        self._warps: deque[_ReadyList[T]] = deque()
        self._pending_completions: deque[Callable[[], None]] = deque()
        self._running: list[T] = []
        self._faulted: list[T] = []
        self._hub = greenlet.getcurrent()
        self._workers: list[Any] = []
        self._idle: list[Any] = []

    def wake(self, threads: Iterable[T]) -> None:
        """Make threads ready."""
        for thread in threads:
            warp = thread.warp
            if not warp.ready:
                self._warps.append(warp)
            warp.ready.append(thread)

    def schedule_completion(self, completion: Callable[[], None]) -> None:
        """Call `completion` later, when the scheduler completes the asynchronous operation."""
        self._pending_completions.append(completion)

    def suspend(self) -> None:
        """Block the running thread until it is woken."""
        running = self._running
        if running and (running[-1].greenlet or self._idle):
            thread = self._current.thread = running.pop()
            if thread.greenlet is None:
                thread.greenlet = self._idle.pop()
            thread.greenlet.switch()
        else:
            self._hub.switch()

    def wait(self, wait_condition: object) -> None:
        """Block the running thread until `wait_condition` wakes it."""
        self._current.thread.wait_condition = wait_condition
        self.suspend()

    def poll(self, wait_condition: object) -> None:
        """Suspend the running thread, which may be spinning, until no other thread is ready."""
        self.polling.append(self._current.thread)
        self.wait(wait_condition)

    def yield_to_warp(self) -> None:
        """Run the other ready threads of the running thread's warp first."""
        self._running.insert(0, self._current.thread)
        self.suspend()

    def defer_fault(self) -> None:
        """Suspend the running thread, which read uninitialized memory, until no other thread is ready."""
        self._faulted.append(self._current.thread)
        self.suspend()

    def resume_polling(self) -> None:
        """Make the polling threads ready."""
        polling, self.polling = self.polling, []
        self.wake(polling)

    def run(self) -> None:
        """Run until no thread is ready. An exception in a thread propagates from here."""
        while self._running or self._warps or self._pending_completions or self._faulted:
            if not (self._running or self._warps or self._pending_completions):
                self.wake(self._faulted)
                self._faulted.clear()
            if not self._running:
                self._schedule_next()
                continue
            thread = self._current.thread = self._running.pop()
            if thread.greenlet is None and self._idle:
                thread.greenlet = self._idle.pop()
            elif thread.greenlet is None:  # only the hub starts greenlets, or their stacks would nest
                thread.greenlet = greenlet.greenlet(self._work)
                thread.greenlet.gr_context = contextvars.copy_context()  # NumPy keeps its error state there
                self._workers.append(thread.greenlet)
            thread.greenlet.switch()

    def _schedule_next(self) -> None:
        warps, rng = self._warps, self._random
        if not warps or (rng and self._pending_completions and rng.random() < 0.25):
            self._pending_completions.rotate(rng.randrange(len(self._pending_completions)) if rng else 0)
            self._pending_completions.popleft()()
            self.progress += 1
            return
        warps.rotate(rng.randrange(len(warps)) if rng else 0)
        warp = warps.popleft()
        self._running, warp.ready = warp.ready, []
        if not (rng and rng.getrandbits(1)):
            self._running.reverse()

    def _work(self, *_: object) -> None:
        """Run one thread after another, because creating a greenlet costs more than running most threads."""
        while True:
            self._run_thread()
            self._idle.append(self._current.thread.greenlet)
            self._current.thread.greenlet = None
            self.progress += 1
            self.suspend()

    def close(self) -> None:
        """Terminate the remaining greenlets."""
        for worker in self._workers:
            worker.throw()
