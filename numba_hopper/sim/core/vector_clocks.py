"""The happens-before relation, as vector clocks.

An agent is anything that accesses memory: a thread, an mbarrier on behalf of the copies that complete on it,
or a queue of asynchronous operations. Each agent has a slot in its block, and an epoch that only increases.
Unlike in ThreadSanitizer, a thread has two clocks, because PTX has two strengths of ordering:

- `order` tracks execution order. Every synchronization propagates it, even a relaxed one, which suffices for
  a write after a read. Its `FENCED_*` rows track which accesses a proxy fence has also covered.
- `visible` tracks which writes the thread may read. Only a release and an acquire of sufficient scope
  propagate it.

Clocks are immutable, so threads share them, and a barrier costs one join regardless of its thread count.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The rows of `order`. The last three say which accesses have passed a proxy fence that covers the shared
# memory of the agent's own block, that of remote CTAs, and global memory.
FINISHED, FENCED_SHARED, FENCED_REMOTE, FENCED_GLOBAL = range(4)
ORDER_ROW_COUNT = 4

SCOPE_LEVELS = {"cta": 0, "cluster": 1, "gpu": 2, "sys": 2}


type Epochs = NDArray[np.int32]  # indexed by row and by agent slot


class Agent:
    """A source of memory accesses that are totally ordered by epoch. `block` is a `threads.Block`."""

    __slots__ = ("block", "slot")

    def __init__(self, block: Any) -> None:
        self.block = block
        self.slot: int = block.slot_count
        block.slot_count += 1

    def get_wait_hint(self, epoch: int) -> str | None:
        """Return how to wait for an asynchronous agent's operations up to `epoch`; None for a thread."""
        return None


type AgentEpoch = tuple[Agent, int]


class VectorClock(dict[object, Epochs]):
    """Maps each block to an array of epochs, indexed by row and by agent slot."""

    __slots__ = ()
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def covers(self, agent: Agent, epoch: int, row_index: int = FINISHED) -> bool:
        """Return whether what `agent` did at `epoch` happens before this clock."""
        epochs = self.get(agent.block)
        return (
            epochs is not None
            and agent.slot < epochs.shape[1]
            and epochs.item(row_index, agent.slot) >= epoch
        )


EMPTY_CLOCK = VectorClock()


class ClockOwner(Agent):
    """An agent that has clocks of its own. `threads.Thread` is the only subclass."""

    __slots__ = ("epoch", "order", "visible")

    def __init__(self, block: Any) -> None:
        super().__init__(block)
        self.epoch = 1
        self.order = self.visible = EMPTY_CLOCK


def _pad_epochs(epochs: Epochs | None, row_count: int, width: int) -> Epochs:
    wider = np.zeros((row_count, width), np.int32)
    if epochs is not None:
        wider[:, : epochs.shape[1]] = epochs
    return wider


def _combine(ufunc: np.ufunc, one: Epochs, other: Epochs) -> Epochs:
    if one.shape != other.shape:
        width = max(one.shape[1], other.shape[1])
        one, other = _pad_epochs(one, len(one), width), _pad_epochs(other, len(one), width)
    return ufunc(one, other)


def join_clocks(clocks: Iterable[VectorClock]) -> VectorClock:
    """Return the elementwise maximum of `clocks`."""
    known = [clock for clock in clocks if clock]
    if len(known) < 2:
        return known[0] if known else EMPTY_CLOCK
    result = VectorClock(known[0])
    seen = set(map(id, result.values()))
    for clock in known[1:]:
        for block, epochs in clock.items():
            if id(epochs) not in seen:
                seen.add(id(epochs))
                result[block] = _combine(np.maximum, result[block], epochs) if block in result else epochs
    return result


def intersect_clocks(clocks: Iterable[VectorClock]) -> VectorClock:
    """Return the elementwise minimum of `clocks`."""
    result, *rest = set(clocks)
    for clock in rest:
        result = VectorClock(
            (block, epochs if epochs is clock[block] else _combine(np.minimum, epochs, clock[block]))
            for block, epochs in result.items()
            if block in clock
        )
    return result


def advance_clock(
    clock: VectorClock, agent_epochs: Iterable[AgentEpoch], row_count: int, rows: Sequence[int] = (FINISHED,)
) -> VectorClock:
    """Return `clock`, which has `row_count` rows, with the given `rows` raised to `agent_epochs`."""
    result, block, row = VectorClock(clock), None, memoryview(b"")
    copied = set()
    for row_index in rows:
        block = None
        for agent, epoch in agent_epochs:
            if agent.block is not block:
                block = agent.block
                if block not in copied:
                    copied.add(block)
                    result[block] = _pad_epochs(result.get(block), row_count, block.slot_count)
                row = result[block][row_index].data
            if row[agent.slot] < epoch:
                row[agent.slot] = epoch
    return result if copied else clock


class ReleaseClock:
    """The pair of clocks that a release passes to its acquirers."""

    __slots__ = ("_joined", "order", "visible")

    def __init__(self, order: VectorClock = EMPTY_CLOCK, visible: VectorClock = EMPTY_CLOCK) -> None:
        self.order = order
        self.visible = visible
        self._joined: dict[tuple[VectorClock, VectorClock], VectorClock] = {}

    def _join(self, old: VectorClock, new: VectorClock) -> VectorClock:
        if old is new or not new:
            return old
        joined = self._joined.get((old, new))
        if joined is None:
            joined = self._joined[old, new] = join_clocks((old, new))
            self._joined[joined, new] = joined
        return joined

    def apply_to(self, thread: ClockOwner, acquire: bool = True) -> None:
        """Join `order` into `thread`'s clock, and `visible` too if `acquire` is set."""
        thread.order = self._join(thread.order, self.order)
        if acquire:
            thread.visible = self._join(thread.visible, self.visible)

    def __or__(self, other: "ReleaseClock") -> "ReleaseClock":
        return ReleaseClock(
            join_clocks((self.order, other.order)), join_clocks((self.visible, other.visible))
        )


class ClockJoin:
    """Accumulates the clocks of the arrivals at a synchronization, and joins them once at the end."""

    __slots__ = ("agent_epochs", "orders", "published", "visibles")

    def __init__(self) -> None:
        self.orders: set[VectorClock] = set()
        self.visibles: set[VectorClock] = set()
        self.agent_epochs: list[AgentEpoch] = []
        self.published: list[AgentEpoch] = []

    def add(self, threads: Iterable[ClockOwner], release: bool = True) -> None:
        """Add the clocks of `threads`, and start their next epochs. A `release` makes writes visible."""
        agent_epochs, order, visible = [], None, None
        for thread in threads:
            agent_epochs.append((thread, thread.epoch))
            thread.epoch += 1
            if thread.order is not order:
                self.orders.add(order := thread.order)
            if release and thread.visible is not visible:
                self.visibles.add(visible := thread.visible)
        self.agent_epochs += agent_epochs
        if release:
            self.published += agent_epochs

    def add_release_clock(self, release_clock: ReleaseClock, release: bool = True) -> None:
        """Add an earlier synchronization's clocks, for transitivity."""
        self.orders.add(release_clock.order)
        if release:
            self.visibles.add(release_clock.visible)

    def add_completion(self, agent: Agent, epoch: int) -> None:
        """Add the completion of `agent`'s operations up to `epoch`, which makes their writes visible."""
        self.agent_epochs.append((agent, epoch))
        self.published.append((agent, epoch))

    def to_release_clock(self) -> ReleaseClock:
        """Return the join of everything added so far."""
        order = advance_clock(join_clocks(self.orders), self.agent_epochs, ORDER_ROW_COUNT)
        visible = advance_clock(join_clocks(self.visibles), self.published, 1)
        self.orders, self.visibles, self.agent_epochs, self.published = {order}, {visible}, [], []
        return ReleaseClock(order, visible)


def make_release_clock(thread: ClockOwner) -> ReleaseClock:
    """Return the clocks of a release by `thread`, and start its next epoch."""
    clock_join = ClockJoin()
    clock_join.add((thread,))
    return clock_join.to_release_clock()


def make_completion_clock(agent: Agent, epoch: int) -> ReleaseClock:
    """Return the clocks for the completion of `agent`'s operations up to `epoch`."""
    clock_join = ClockJoin()
    clock_join.add_completion(agent, epoch)
    return clock_join.to_release_clock()


def apply_proxy_fence(clock: VectorClock, fence_block: object, space: str | None) -> VectorClock:
    """Return an `order` clock after a proxy fence for `space`, executed in `fence_block`."""
    result = VectorClock()
    for block, epochs in clock.items():
        result[block] = epochs = epochs.copy()
        epochs[get_fenced_rows(space, block is fence_block)] = epochs[FINISHED]
    return result


def get_fenced_rows(space: str | None, own_block: bool) -> list[int]:
    """Return the rows that a proxy fence advances, for agents of its own block or of a remote CTA."""
    if space == "shared::cta":
        return [FENCED_SHARED if own_block else FENCED_REMOTE]
    shared = [FENCED_SHARED, FENCED_REMOTE] if space != "global" else []
    return shared + ([FENCED_GLOBAL] if space != "shared::cluster" else [])
