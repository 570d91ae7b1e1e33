"""In-order queues of asynchronous operations. Each queue is an agent in the vector clocks."""

from collections import deque
from collections.abc import Callable, Iterable

from numba_hopper.sim.core.threads import Block, Thread
from numba_hopper.sim.core.vector_clocks import Agent, make_completion_clock, make_release_clock
from numba_hopper.sim.hardware.mbarriers import get_mbarrier
from numba_hopper.sim.memory.arrays import Pointer
from numba_hopper.sim.memory.buffers import record_external_access
from numba_hopper.sim.sanitizer.accesses import CODE, AccessMode


class AsyncQueue(Agent):
    """One issuer's operations of one kind, which complete in order. New operations get the current `epoch`.

    `hint` is the sentence of a race report that says how to wait for them.
    """

    __slots__ = ("arrivals", "epoch", "hint")

    def __init__(self, block: Block, hint: str) -> None:
        super().__init__(block)
        self.hint = hint
        self.epoch = 1
        self.arrivals: deque[Callable[[], None]] = deque()

    def close_batch(self) -> int:
        """End the current batch of operations, and return its epoch."""
        self.epoch += 1
        return self.epoch - 1

    def get_wait_hint(self, epoch: int) -> str:
        return self.hint


def arrive_on_completion(thread: Thread, bar: Pointer, queue: AsyncQueue, epoch: int, operation: str) -> None:
    """Arrive once on `bar`, at some point after `queue`'s operations up to `epoch` have completed."""
    barrier = get_mbarrier(bar)
    use = barrier.record_use(thread)
    access = queue, epoch, AccessMode("update", operation, thread), *use[CODE:]
    if barrier.block is not thread.block:
        record_external_access(barrier.buffer, access)
    issue = make_release_clock(thread)

    def complete() -> None:
        phase = barrier.phase
        phase.arrivals.append(use[:2])
        phase.last_copy = phase.last_copy or access
        phase.cta_join.add_release_clock(issue, release=False)
        phase.cta_join.add_completion(queue, epoch)
        barrier.count_arrivals(1)

    queue.arrivals.append(complete)
    thread.launch.scheduler.schedule_completion(lambda: queue.arrivals.popleft()())


class CommitGroupQueue(Agent):
    """Asynchronous operations that are committed in groups and complete in order. The epoch is the group
    number.
    """

    __slots__ = ("committed", "finished", "hint")

    def __init__(self, block: Block, hint: str) -> None:
        super().__init__(block)
        self.hint = hint
        self.committed = self.finished = 0

    @property
    def open_epoch(self) -> int:
        """The epoch of the operations that are issued now."""
        return self.committed + 1

    def wait(self, threads: Iterable[Thread], pending: int) -> None:
        """Order `threads` after the completion of all but the last `pending` groups."""
        if self.committed - pending > self.finished:
            self.finished = self.committed - pending
            release_clock = make_completion_clock(self, self.finished)
            for thread in threads:
                release_clock.apply_to(thread)

    def get_wait_hint(self, epoch: int) -> str:
        if epoch > self.committed:
            return f"It was never committed, so no wait covers it. {self.hint}"
        if epoch > self.finished:
            newer = self.committed - epoch
            return (
                f"No wait covers it: that needs a wait_group that leaves at most {newer} pending. {self.hint}"
            )
        return f"Its issuer has waited for it, but that wait does not happen before this access. {self.hint}"
