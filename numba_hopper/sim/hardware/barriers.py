"""A block's named barriers, the cluster barrier and the grid barrier."""

import math
import sys
from collections.abc import Iterable

from numba_hopper.errors import Invalid
from numba_hopper.limits import WARP_SIZE
from numba_hopper.sim.core.collectives import Collective, join_collective
from numba_hopper.sim.core.formatting import format_count, format_ranges
from numba_hopper.sim.core.threads import Block, Cluster, Launch, Thread, ThreadGroup
from numba_hopper.sim.core.trace import get_trace
from numba_hopper.sim.core.vector_clocks import ClockJoin, ReleaseClock


class _Generation:
    """One generation of a named barrier. It counts whole warps."""

    def __init__(self, block: Block, number: int, threads: int | None) -> None:
        self.block = block
        self.number = number
        self.threads = threads  # None for all that have not exited
        self.warps: list[ThreadGroup] = []
        self.clock_join = ClockJoin()
        self.waiters: list[Collective] = []

    def is_complete(self) -> bool:
        if self.threads is None:
            return len(self.warps) >= sum(bool(warp.live) for warp in self.block.warps)
        return len(self.warps) * WARP_SIZE >= self.threads

    def describe_blocker(self, thread: Thread) -> str:
        arrived = format_ranges("warp", (warp.number for warp in self.warps))
        if self.threads is None:
            absent = (warp.number for warp in self.block.warps if warp.live and warp not in self.warps)
            warps = format_ranges("warp", absent)
            return f"cuda.syncthreads() needs the whole block, but {warps} never reached it"
        arrived_count = len(self.warps) * WARP_SIZE
        return (
            f"barrier {self.number} needs {self.threads} threads and has {arrived_count} ({arrived}), so "
            f"{self.threads - arrived_count} never arrived"
        )


class NamedBarriers:
    """A block's named barriers. `cuda.syncthreads()` is barrier 0."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.generations: dict[int, _Generation] = {}
        block.on_exit.append(self._on_exit)

    def _on_exit(self, thread: Thread) -> None:
        if not thread.warp.live and 0 in self.generations:
            self._try_complete(self.generations[0])

    def arrive(self, collective: Collective, number: int, threads: int | None, waits: bool) -> None:
        """Count the arrival of a warp whose threads have all reached the barrier."""
        generation = self.generations.get(number)
        if generation is None:
            generation = self.generations[number] = _Generation(self.block, number, threads)
        block_thread_count = len(self.block.warps) * WARP_SIZE
        if (threads or block_thread_count) != (generation.threads or block_thread_count):
            raise Invalid(
                f"this uses barrier {number} for {threads or block_thread_count} threads, while other "
                f"threads wait on it for {generation.threads or block_thread_count}; give each group of "
                "threads its own id (cuda.syncthreads() uses 0)"
            )
        if collective.group in generation.warps:
            raise Invalid(
                f"{collective.group} arrives at barrier {number} again before its "
                f"{generation.threads} threads have "
                "all arrived; between two arrivals, wait for the other threads on a second barrier"
            )
        generation.warps.append(collective.group)
        generation.clock_join.add(collective.threads)
        if trace := get_trace(self.block.launch):
            for thread in collective.threads:
                trace.add_dependency(thread, generation)
        if waits:
            collective.defers_wake = True
            generation.waiters.append(collective)
            for thread in collective.threads:
                thread.wait_condition = generation
        self._try_complete(generation)

    def _try_complete(self, generation: _Generation) -> None:
        if not generation.is_complete():
            return
        del self.generations[generation.number]
        if generation.threads is None and self.block.live < self.block.size:
            generation.clock_join.add_release_clock(self.block.exit_join.to_release_clock())
        release_clock = generation.clock_join.to_release_clock()
        votes = [collective.values for collective in generation.waiters]
        for collective in generation.waiters:
            collective.votes = votes
            for thread in collective.threads:
                thread.order, thread.visible = release_clock.order, release_clock.visible
            if trace := get_trace(self.block.launch):
                for thread in collective.threads:
                    trace.record_wait(thread, generation, collective.name)
            self.block.launch.scheduler.wake(collective.threads)


def _arrive_as_warp(collective: Collective) -> None:
    operands = {value[:3] for value in set(collective.values.values())}
    if len(operands) > 1:
        collective.get_uniform_operand(
            "the barrier's id, its count, and whether to wait", lambda value: value[:3]
        )
    collective.group.block.get_state(NamedBarriers).arrive(collective, *operands.pop())


def sync_named_barrier(
    thread: Thread, number: int, threads: int | None, waits: bool = True, vote: bool | None = None
) -> list[bool]:
    """Arrive at barrier `number`, which expects `threads` threads, or all. With a `vote`, return all the
    votes.
    """
    name = "cuda.syncthreads()" if threads is None else f"barrier {number}"
    collective = join_collective(thread, thread.warp, name, (number, threads, waits, vote), _arrive_as_warp)
    if vote is None:
        return []
    return [value[3] for values in collective.votes for value in values.values()]


class _MultiBlockBarrier:
    """A barrier of every thread of several blocks. Those that have exited count as arrived."""

    title = ""
    publishes_exits = False  # whether it makes the writes of exited threads visible

    def __init__(self) -> None:
        self.arrived: set[Thread] = set()
        self.clock_join = ClockJoin()
        self.outcome: list[ReleaseClock] = []  # receives this generation's clocks on completion
        self.unfinished: dict[Thread, list[ReleaseClock]] = {}
        self.waiters: list[Thread] = []

    def get_blocks(self) -> Iterable[Block]:
        raise NotImplementedError

    def get_expected_count(self) -> int:
        return sum(block.live for block in self.get_blocks())

    def arrive(self, thread: Thread, release: bool) -> None:
        """Arrive without waiting."""
        if thread in self.unfinished:
            raise Invalid("this thread has already arrived; it must wait before it arrives again")
        if not release and thread.released[1:]:
            self.clock_join.add_release_clock(thread.released[1])
        self.clock_join.add((thread,), release)
        self.arrived.add(thread)
        self.unfinished[thread] = self.outcome
        if trace := get_trace(thread.launch):
            trace.add_dependency(thread, self)
        self._try_complete()

    def wait(self, thread: Thread) -> None:
        """Wait for the generation in which `thread` arrived."""
        outcome = self.unfinished.pop(thread, None)
        if outcome is None:
            raise Invalid("this thread has not arrived, so it would wait for itself; arrive first")
        if not outcome:
            self.waiters.append(thread)
            thread.launch.scheduler.wait(self)
        outcome[0].apply_to(thread)
        if trace := get_trace(thread.launch):
            trace.record_wait(thread, outcome[0], self.title)

    def _on_exit(self, thread: Thread) -> None:
        self.arrived.discard(thread)
        self._try_complete()

    def _try_complete(self) -> None:
        if not self.arrived or len(self.arrived) < self.get_expected_count():
            return
        scheduler = next(iter(self.arrived)).launch.scheduler
        for block in self.get_blocks():
            if block.live < block.size:
                self.clock_join.add_release_clock(block.exit_join.to_release_clock(), self.publishes_exits)
        self.outcome.append(self.clock_join.to_release_clock())
        if trace := get_trace(next(iter(self.arrived)).launch):
            trace.add_dependency(self, self.outcome[0])
        scheduler.wake(self.waiters)
        self.arrived, self.clock_join, self.outcome, self.waiters = set(), ClockJoin(), [], []

    def describe_blocker(self, thread: Thread) -> str:
        absent = [
            f"{format_ranges('thread', slots)} of {block}"
            for block in self.get_blocks()
            if (slots := [each.slot for each in block.threads if each.greenlet and each not in self.arrived])
        ]
        missing = "; ".join(absent[:4]) + "; ..." * (len(absent) > 4) or "blocks that have not started"
        return f"{self.title} needs every thread, but {missing} never arrived"


class ClusterBarrier(_MultiBlockBarrier):
    """The barrier of a cluster."""

    title = "the cluster barrier"

    def __init__(self, cluster: Cluster) -> None:
        super().__init__()
        self.cluster = cluster
        for block in cluster.blocks:
            block.on_exit.append(self._on_exit)

    def get_blocks(self) -> Iterable[Block]:
        return self.cluster.blocks


class GridBarrier(_MultiBlockBarrier):
    """The barrier of a cooperative launch.

    Cooperative groups implements it as a block barrier, an atomic and a spin loop in thread 0 of each block,
    and a second block barrier. So any thread may have exited, except thread 0 of a block.
    """

    title = "the grid barrier"
    crosses_clusters = True
    publishes_exits = True

    def __init__(self, launch: Launch) -> None:
        super().__init__()
        self.launch = launch
        self._blocks: set[Block] = set()  # those in which thread 0 has ever arrived, and has not exited
        self._live_count = 0  # of their threads
        launch.has_cross_cluster_sync = True

    def get_blocks(self) -> Iterable[Block]:
        return (block for cluster in self.launch.clusters for block in cluster.blocks)

    def get_expected_count(self) -> int:
        return self._live_count if len(self._blocks) == math.prod(self.launch.grid) else sys.maxsize

    def arrive(self, thread: Thread, release: bool) -> None:
        if thread.slot == 0 and thread.block not in self._blocks:
            self._blocks.add(thread.block)
            self._live_count += thread.block.live
            thread.block.on_exit.append(self._on_exit)
        super().arrive(thread, release)

    def _on_exit(self, thread: Thread) -> None:
        self._live_count -= 1
        if thread.slot == 0:
            self._blocks.remove(thread.block)
        super()._on_exit(thread)

    def describe_blocker(self, thread: Thread) -> str:
        running = sum(bool(block.threads[0].greenlet) for block in self.get_blocks())
        started = math.prod(self.launch.grid) - self.launch.pending_cluster_count * math.prod(
            self.launch.cluster
        )
        if running == started:
            return super().describe_blocker(thread)
        return (
            f"{self.title} needs thread 0 of every block, but it has exited in "
            f"{format_count(started - running, 'block')}. Only the other threads may exit before it"
        )
