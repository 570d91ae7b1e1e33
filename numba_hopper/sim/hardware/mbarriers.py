"""mbarriers: their phases, arrival and transaction counts, and the happens-before edges that they create."""

from numba_hopper.errors import Invalid
from numba_hopper.limits import MBARRIER_LIMIT
from numba_hopper.sim.core.errors import get_current_site
from numba_hopper.sim.core.formatting import format_count, format_ranges
from numba_hopper.sim.core.threads import Block, Thread, current
from numba_hopper.sim.core.trace import get_trace
from numba_hopper.sim.core.vector_clocks import Agent, AgentEpoch, ClockJoin, ReleaseClock, make_release_clock
from numba_hopper.sim.memory.arrays import Pointer
from numba_hopper.sim.memory.buffers import record_external_access
from numba_hopper.sim.sanitizer import race_reports
from numba_hopper.sim.sanitizer.accesses import AGENT, CODE, EPOCH, WRITE, Access, AccessMode, get_access_line
from numba_hopper.sim.sanitizer.symbolization import symbolize


class Phase:
    """One phase of an mbarrier. Its transaction count is `expected_bytes - completed_bytes`.

    Attributes:
        pending: The pending arrival count.
        cta_join: The clocks that a wait at any scope acquires.
        cluster_join: The clocks of remote arrivals, which only a wait at cluster scope acquires.
        release_clocks: Once the phase is complete, what a wait acquires at CTA and at cluster scope.
        waits: Each thread's latest wait for this phase.
        repeated: The waits of threads that had already waited for this phase.
    """

    def __init__(self, number: int, arrivals: int) -> None:
        self.number = number
        self.arrival_count = self.pending = arrivals
        self.expected_bytes = self.completed_bytes = self.issued_bytes = 0
        self.in_flight = 0
        self.last_copy: Access | None = None
        self.arrivals: list[AgentEpoch] = []
        self.cta_join, self.cluster_join = (
            ClockJoin(),
            ClockJoin(),
        )
        self.release_clocks = ReleaseClock(), ReleaseClock()
        self.waits: dict[Thread, Access] = {}
        self.repeated: dict[object, Access] = {}


class MBarrier(Agent):
    """An mbarrier. As an agent it represents the copies that complete on it, at epoch = phase + 1."""

    def __init__(self, bar: Pointer, arrivals: int, init: Access) -> None:
        super().__init__(bar.buffer.block)
        self.buffer, self.addr = bar.buffer, bar.addr
        self.init = init
        self.init_fence_epoch: int | None = None  # when the initializing thread called `fence_mbarrier_init`
        self.arrivals = arrivals
        self.layout = "v0"
        self.second_last, self.last, self.phase = Phase(-2, 0), Phase(-1, 0), Phase(0, arrivals)
        self.waiters: list[tuple[Thread, Access]] = []
        self.users: dict[Thread, Access] = {}

    def get_name(self, thread: Thread | None = None) -> str:
        """Return the user's variable name for the mbarrier."""
        return symbolize(self.buffer, self.addr, thread)

    def describe_stale_wait(self, thread: object) -> str:
        """Return a hint if `thread` waited twice for the last phase, which suggests a wrong parity."""
        wait = self.last.repeated.get(thread)
        if wait is None:
            return ""
        return (
            f" The wait of {thread} on line {get_access_line(wait).number} returned immediately, for phase "
            f"{self.last.number} of {self.get_name()} again; the parity must flip with every phase."
        )

    def get_wait_hint(self, epoch: int) -> str:
        return (
            f"It completes on phase {epoch - 1} of {self.get_name()}, so a wait for that phase, with "
            f"parity {(epoch - 1) % 2}, must happen before the second access."
        )

    def record_use(self, thread: Thread) -> Access:
        """Record a use by `thread`, which the initialization must happen before."""
        access = self.users[thread] = thread, thread.epoch, WRITE, *get_current_site()
        owner, epoch = self.init[AGENT], self.init[EPOCH]
        if owner is thread or thread.visible.covers(owner, epoch):
            return access
        if self.init_fence_epoch is not None and thread.order.covers(owner, self.init_fence_epoch):
            return access
        local = thread.block is self.block
        fix = "cuda.syncthreads()" if local else "ptx.fence_mbarrier_init() and then cluster.sync()"
        hint = f"It may not be initialized yet. Put {fix} between them."
        raise race_reports.make_race_error(
            f"data race on {self.get_name()}", self.init, "initializes it", access, "uses it", hint
        )

    def arrive(self, thread: Thread, number: int, sem: str, scope: str) -> int:
        """Perform `number` arrivals, and return the state token."""
        phase = self.phase
        if number > phase.pending:
            raise Invalid(
                f"this arrives {format_count(number, 'time')} on {self.get_name()}, but "
                f"{self.describe_phase()}; pass mbarrier_init the number of arrivals per phase"
            )
        token = phase.number << 32 | phase.pending
        phase.arrivals.append((thread, thread.epoch))
        if trace := get_trace(thread.launch):
            trace.get_name(thread, self)
            trace.add_dependency(thread, phase)
        local = thread.block is self.block
        if not local:
            record_external_access(self.buffer, self.users[thread])
        is_in_scope = local or scope == "cluster"
        clock_join = phase.cta_join if local or not is_in_scope else phase.cluster_join
        if sem != "release" and is_in_scope and thread.released[not local :]:
            clock_join.add_release_clock(thread.released[not local])
        if clock_join is phase.cluster_join:
            release_clock = make_release_clock(thread)
            phase.cluster_join.add_release_clock(release_clock, sem == "release")
            phase.cta_join.add_release_clock(release_clock, release=False)
        else:
            clock_join.add((thread,), is_in_scope and sem == "release")
        self.count_arrivals(number)
        return token

    def count_arrivals(self, number: int) -> None:
        """Subtract `number` from the pending count."""
        self.phase.pending -= number
        self.block.launch.scheduler.progress += 1
        self._try_complete_phase()

    def expect_tx(self, nbytes: int) -> None:
        """Add `nbytes` to the transaction count."""
        self.phase.expected_bytes += nbytes
        if abs(self.phase.expected_bytes - self.phase.completed_bytes) >= MBARRIER_LIMIT:
            raise Invalid(
                f"{self.get_name()} now expects {self.phase.expected_bytes} bytes, but the transaction count "
                "must stay below 2**20"
            )
        self._try_complete_phase()

    def start_copy(self, thread: Thread, nbytes: int, mode: AccessMode) -> Access:
        """Issue an operation that subtracts `nbytes` from the transaction count on completion; return its
        access.
        """
        use, phase = self.record_use(thread), self.phase
        access = phase.last_copy = self, phase.number + 1, mode, *use[CODE:]
        if not self._is_completion_ordered_before(thread, self.last):
            raise Invalid(
                f"the completion of phase {self.last.number} of {self.get_name()} does not happen before "
                f"this copy, so its {nbytes} bytes may complete on that phase, which expects "
                f"{self.last.expected_bytes} bytes and would receive {self.last.issued_bytes + nbytes}. Add "
                "every copy's bytes to the transaction count, or wait for a phase to complete before "
                "issuing the next phase's copies"
            )
        record_external_access(self.buffer, access)
        phase.cta_join.add((thread,), release=False)
        phase.issued_bytes += nbytes
        phase.in_flight += 1
        if trace := get_trace(thread.launch):
            trace.record_copy(thread, self, mode.operation)

        def complete() -> None:
            phase.in_flight -= 1
            self.complete_tx(nbytes)

        thread.launch.scheduler.schedule_completion(complete)
        return access

    def complete_tx(self, nbytes: int) -> None:
        """Subtract `nbytes` from the transaction count."""
        self.phase.completed_bytes += nbytes
        self._try_complete_phase()

    def _is_completion_ordered_before(self, thread: Thread, phase: Phase) -> bool:
        """Return whether the completion of `phase` happens before `thread`'s next operation."""
        if phase.number < 0 or thread.order.covers(self, phase.number + 1):
            return True
        return not phase.last_copy and all(thread.is_ordered_after(*arrival) for arrival in phase.arrivals)

    def _try_complete_phase(self) -> None:
        phase = self.phase
        if phase.pending or phase.completed_bytes != phase.expected_bytes:
            return
        if phase.in_flight and phase.last_copy:
            raise race_reports.make_misuse_error(
                f"phase {phase.number} of {self.get_name(self.init[AGENT])} completes while a copy is in "
                f"flight: it expects {phase.expected_bytes} bytes, but its copies transfer "
                f"{phase.issued_bytes}. Add them all to the transaction count before the last arrival",
                phase.last_copy,
            )
        phase.cta_join.add_release_clock(self.last.release_clocks[0])
        phase.cta_join.add_completion(self, phase.number + 1)
        cta_clock = phase.cta_join.to_release_clock()
        if self.last.release_clocks[1] is not self.last.release_clocks[0]:
            phase.cluster_join.add_release_clock(self.last.release_clocks[1])
        phase.release_clocks = (
            cta_clock,
            cta_clock | phase.cluster_join.to_release_clock() if phase.cluster_join.orders else cta_clock,
        )
        self._check_phase_overrun(cta_clock)
        if trace := get_trace(self.block.launch):
            trace.record_phase_end(self)
        self.second_last, self.last, self.phase = self.last, phase, Phase(phase.number + 1, self.arrivals)
        waiters, self.waiters = self.waiters, []
        phase.waits.update(waiters)
        self.block.launch.scheduler.wake(thread for thread, _ in waiters)

    def _check_phase_overrun(self, completion_clock: ReleaseClock) -> None:
        waits = self.last.waits
        safe = set()
        for thread, wait in waits.items():
            if thread.warp not in safe and completion_clock.order.covers(thread, wait[EPOCH]):
                safe.add(thread.warp)
        for thread, wait in waits.items():
            if thread.warp not in safe:
                raise race_reports.make_single_access_race_error(
                    f"{self.get_name(thread)} can run ahead of a waiter. {thread} waits for parity "
                    f"{self.last.number % 2}, but phase {self.phase.number} can complete before it checks; "
                    "the parity then flips back, and the thread hangs. Make the next phase depend on the "
                    "waiting threads, with a second mbarrier or a pipeline.",
                    wait,
                )

    def is_phase_complete(self, parity: int) -> bool:
        """Return whether the latest phase with `parity` is complete."""
        return self.phase.number & 1 != parity

    def wait_for_phase(self, thread: Thread, access: Access) -> tuple[Phase, Phase]:
        """Block until the current phase completes. Return the previous phase and the current one."""
        phases = self.last, self.phase
        self.waiters.append((thread, access))
        thread.launch.scheduler.wait(self)
        return phases

    def check_unambiguous(self, thread: Thread, before: Phase, access: Access) -> None:
        """Raise if a wait by parity could also return for the phase two earlier."""
        if not self._is_completion_ordered_before(thread, before):
            earlier = f"phase {before.number - 1}" if before.number else "the initial state"
            raise race_reports.make_single_access_race_error(
                f"this wait on {self.get_name()} for parity {(before.number + 1) % 2} may return for phase "
                f"{before.number + 1} or already for {earlier}, since {thread} has not observed phase "
                f"{before.number} complete. The parity flips with every phase; wait for each in order.",
                access,
            )

    def acquire_phase(self, thread: Thread, phase: Phase, sem: str, scope: str) -> None:
        """Order `thread` after the completion of `phase`."""
        if trace := get_trace(thread.launch):
            trace.record_wait(thread, phase, trace.get_name(thread, self))
        is_cluster_scope = scope == "cluster"
        phase.release_clocks[is_cluster_scope].apply_to(thread, sem == "acquire")
        if sem != "acquire" or phase.release_clocks[is_cluster_scope] is not phase.release_clocks[1]:
            thread.observed[self] = phase.release_clocks

    def describe_phase(self) -> str:
        """Return the current phase's arrival and transaction counts, for error messages."""
        phase = self.phase
        arrived = phase.arrival_count - phase.pending
        text = f"its phase {phase.number} has {arrived} of {format_count(phase.arrival_count, 'arrival')}"
        if phase.arrivals:
            blocks: dict[Block, list[int]] = {}
            for thread, _ in phase.arrivals:
                blocks.setdefault(thread.block, []).append(thread.slot)
            sources = (
                format_ranges("thread", slots) + ("" if block is self.block else f" of {block}")
                for block, slots in blocks.items()
            )
            text += f" (from {'; '.join(sources)})"
        if phase.expected_bytes or phase.completed_bytes:
            text += f", expects {phase.expected_bytes} bytes and received {phase.completed_bytes}"
        return text

    def describe_blocker(self, thread: Thread) -> str:
        phase = self.phase
        missing = [f"{format_count(phase.pending, 'arrival')} never happened"] * bool(phase.pending)
        if phase.completed_bytes < phase.expected_bytes:
            missing.append(
                f"the transaction count is stuck at {phase.expected_bytes - phase.completed_bytes} bytes"
            )
        elif phase.completed_bytes > phase.expected_bytes:
            missing.append(f"{phase.completed_bytes - phase.expected_bytes} bytes were never expected")
        text = f"the wait for parity {phase.number % 2} of {self.get_name(thread)} cannot complete: "
        text += f"{self.describe_phase()}, so {' and '.join(missing)}"
        if not (
            phase.arrivals or phase.expected_bytes or phase.completed_bytes or "." in self.get_name(thread)
        ):
            text += (
                f". If that phase is not meant to happen, the parity to wait for is {1 - phase.number % 2}"
            )
        return f"{text}. It was initialized on line {get_access_line(self.init).number}"


class MBarrierTable(dict[int, MBarrier]):
    """A block's initialized mbarriers, by address."""

    def __init__(self, block: Block) -> None:
        super().__init__()


def get_mbarrier(bar: Pointer) -> MBarrier:
    """Return the initialized mbarrier at `bar`."""
    buffer = bar.buffer
    barrier: MBarrier | None = buffer.block.get_state(MBarrierTable).get(bar.addr)
    if barrier is None:
        buffer.check(bar.addr, 8, 8, "the barrier")
        remote = buffer.block is not current.thread.block
        sync = "ptx.fence_mbarrier_init() and cluster.sync()" if remote else "cuda.syncthreads()"
        raise Invalid(
            f"{symbolize(buffer, bar.addr)} has not been initialized; call ptx.mbarrier_init on it in one "
            f"thread, then {sync}, before any use"
        )
    return barrier
