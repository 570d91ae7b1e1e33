"""Warp and warpgroup collectives: instructions that several threads execute together."""

from collections.abc import Callable
from typing import Any

from numba_hopper.errors import Invalid
from numba_hopper.sim.core.formatting import format_ranges
from numba_hopper.sim.core.threads import Thread, ThreadGroup
from numba_hopper.sim.core.vector_clocks import ClockJoin


class Collective:
    """A collective instruction that some threads of a group have reached.

    Attributes:
        missing: One bit for each thread in `mask` that has not arrived.
        values: Each thread's operands, by its index in the group.
        result: The return value of `on_complete`.
        votes: For a named barrier, the `values` of every warp that waited on it.
    """

    def __init__(
        self,
        group: ThreadGroup,
        name: str,
        mask: int,
        on_complete: Callable[["Collective"], Any],
        requires_all: bool,
    ) -> None:
        self.group = group
        self.name = name
        self.mask = self.missing = mask
        self.on_complete = on_complete
        self.requires_all = requires_all
        self.threads: list[Thread] = []
        self.values: dict[int, Any] = {}
        self.result: Any = None
        self.defers_wake = False  # set by an `on_complete` that wakes the threads itself
        self.votes: Any = None

    def try_complete(self) -> None:
        """Run `on_complete` and wake the threads, unless a participating thread is missing."""
        if self.missing & (self.mask if self.requires_all else self.group.live):
            return
        del self.group.collectives[self.name, self.mask]
        self.result = self.on_complete(self)
        if not self.defers_wake:
            self.group.block.launch.scheduler.wake(self.threads)

    def synchronize(self, memory: bool = False) -> None:
        """Add happens-before edges between all the threads. With `memory`, also make their writes visible."""
        clock_join = ClockJoin()
        clock_join.add(self.threads, memory)
        release_clock = clock_join.to_release_clock()
        for thread in self.threads:
            thread.order = release_clock.order
            if memory:
                thread.visible = release_clock.visible

    def get_uniform_operand(
        self, description: str, select: Callable[[Any], Any] = lambda value: value
    ) -> Any:
        """Return the operand that `select` extracts, which must be equal in all the threads."""
        first, *rest = map(select, self.values.values())
        for other in rest:
            if other != first:
                raise Invalid(
                    f"{self.name}: {description} must be the same in the whole {self.group.noun}, "
                    f"but is {first} in one thread and {other} in another"
                )
        return first

    def describe_blocker(self, thread: Thread) -> str:
        group = self.group
        absent = [position for position in range(group.size) if self.missing >> position & 1]
        running = [position for position in absent if group.live >> position & 1]
        if running:
            reason = f"{format_ranges(group.member, running)} never reached it"
        else:
            reason = f"{format_ranges(group.member, absent)} exited or are outside the block"
        mask_text = "" if self.mask == group.full_mask else f" in mask {self.mask:#010x}"
        return f"{self.name} needs every thread of the {group.noun}{mask_text}, but {reason}"


def join_collective(
    thread: Thread,
    group: ThreadGroup,
    name: str,
    value: Any = None,
    on_complete: Callable[[Collective], Any] = Collective.synchronize,
    *,
    mask: int | None = None,
    requires_all: bool = False,
) -> Collective:
    """Block until the threads of `group` in `mask` have all reached the collective `name`.

    The last thread to arrive runs `on_complete`. Exited threads count as arrived, unless `requires_all` is
    set, as for `.aligned` instructions.
    """
    position = thread.slot - group.first_slot
    if mask is None:
        mask = group.full_mask
    elif not mask >> position & 1:
        raise Invalid(f"{name}: the mask is {mask:#010x}, which excludes the calling lane, {position}")
    collective: Any = group.collectives.get((name, mask))
    if collective is None:
        collective = group.collectives[name, mask] = Collective(group, name, mask, on_complete, requires_all)
    collective.threads.append(thread)
    collective.values[position] = value
    collective.missing ^= 1 << position
    for companion in thread.companions:
        collective.threads.append(companion)
        collective.values[companion.slot - group.first_slot] = value
        collective.missing ^= 1 << companion.slot - group.first_slot
    thread.wait_condition = collective
    if not collective.missing & group.live:
        collective.try_complete()
    thread.launch.scheduler.suspend()
    return collective
