"""A block's tensor memory (TMEM): its allocations and its race detection.

An access covers a set of lanes and a set of columns. Only asynchronous operations access TMEM, so another
thread's operation is ordered only if it happens before the accessing thread's last tcgen05 fence.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numba_hopper.errors import Invalid
from numba_hopper.limits import TMEM_COLUMNS, TMEM_LANES
from numba_hopper.sim.core.errors import Uncompilable, get_current_site
from numba_hopper.sim.core.formatting import format_ranges
from numba_hopper.sim.core.threads import Block, Thread, Warp
from numba_hopper.sim.core.vector_clocks import EMPTY_CLOCK, AgentEpoch, ReleaseClock, make_completion_clock
from numba_hopper.sim.hardware.async_queues import AsyncQueue
from numba_hopper.sim.sanitizer import race_reports
from numba_hopper.sim.sanitizer.accesses import AGENT, EPOCH, MODE, WRITE, Access, get_access_line


class TransferQueue(AsyncQueue):
    """A warp's `tcgen05_ld`s, or its `tcgen05_st`s. Those issued at `epoch` are fenced at `epoch + 1`."""

    def __init__(self, warp: Warp, name: str) -> None:
        super().__init__(warp.block, f"Its warp calls ptx.tcgen05_wait_{name}() first, before any barrier.")
        self.warp = warp
        self.waited = 0
        self.fenced = ReleaseClock()

    def wait(self, threads: list[Thread]) -> None:
        """Order `threads` after the completion of all the issued transfers."""
        self.waited, self.epoch = self.epoch, self.epoch + 2
        self.fenced, release_clock = (
            make_completion_clock(self, self.waited + 1),
            make_completion_clock(self, self.waited),
        )
        for thread in threads:
            release_clock.apply_to(thread)


def make_load_queue(warp: Warp) -> TransferQueue:
    """Create a warp's queue of `tcgen05_ld`s, for `get_state`."""
    return TransferQueue(warp, "ld")


def make_store_queue(warp: Warp) -> TransferQueue:
    """Create a warp's queue of `tcgen05_st`s, for `get_state`."""
    return TransferQueue(warp, "st")


def make_mma_queue(thread: Thread) -> AsyncQueue:
    """Create a thread's queue of `tcgen05_mma`s and `tcgen05_cp`s, for `get_state`."""
    hint = "Its issuer calls tmem.commit, tmem.release or ptx.tcgen05_commit; wait on that barrier first."
    return AsyncQueue(thread.block, hint)


class FenceState:
    """A thread's `order` clock at its last `tcgen05_fence_after_thread_sync`."""

    def __init__(self, thread: Thread) -> None:
        self.order = EMPTY_CLOCK


class _CtaGroupSizes(set[int]):
    def __init__(self, launch: object) -> None:
        super().__init__()


def get_cta_group(thread: Thread, cta_group: int) -> list[Block]:
    """Return the blocks that a thread's instruction acts on."""
    groups, blocks = thread.launch.get_state(_CtaGroupSizes), thread.block.cluster.blocks
    groups.add(cta_group)
    if len(groups) > 1:
        raise Uncompilable("all the tcgen05 instructions of a kernel must have the same cta_group")
    if len(blocks) % cta_group:
        raise Invalid("cta_group=2 needs clusters made of pairs of blocks; declare cluster.dims(2)")
    first = thread.block.rank // cta_group * cta_group
    return list(blocks[first : first + cta_group])


class _RegionAccess(NamedTuple):
    lanes: int  # a bitmask, like `columns`
    columns: int
    access: Access
    issue: AgentEpoch


def _to_bitmask(indices: Any) -> int:
    return sum(1 << index for index in np.flatnonzero(np.bincount(np.ravel(indices))).tolist())


def _format_region(lanes: int, columns: int) -> str:
    sets = (("lane", lanes), ("column", columns))
    return ", ".join(
        format_ranges(noun, (i for i in range(TMEM_COLUMNS) if bits >> i & 1)) for noun, bits in sets
    )


class TensorMemory:
    """A block's TMEM cells, their initialization flags, and the accesses that later ones must be ordered
    after.
    """

    def __init__(self, block: Block) -> None:
        self.block = block
        self.cells = np.zeros((TMEM_LANES, TMEM_COLUMNS), np.uint32)
        self.written = np.zeros((TMEM_LANES, TMEM_COLUMNS), bool)
        self.allocations: dict[int, tuple[int, Access]] = {}
        self.max_columns = TMEM_COLUMNS  # for the next allocation; 0 once the permit is relinquished
        self._accesses: list[_RegionAccess] = []
        block.on_exit.append(self._on_exit)

    def _on_exit(self, thread: Thread) -> None:
        for columns, access in self.allocations.values() if not self.block.live else ():
            raise race_reports.make_misuse_error(
                f"{self.block} exits without freeing these {columns} columns of tensor memory; "
                "end with tmem.free or ptx.tcgen05_dealloc",
                access,
            )

    def _get_allocated_mask(self) -> int:
        return sum(2**columns - 1 << start for start, (columns, _) in self.allocations.items())

    def allocate(self, thread: Thread, columns: int) -> int:
        """Block until `columns` columns are free, and return the first."""
        if not self.max_columns:
            raise Invalid(
                "the block has relinquished its allocation permit; relinquish it after the last allocation"
            )
        if columns > self.max_columns:
            raise Invalid(
                f"this asks for {columns} columns after {self.max_columns}; allocate the larger first"
            )
        self.max_columns = columns
        while True:
            for start in range(0, TMEM_COLUMNS, columns):
                if not self._get_allocated_mask() >> start & 2**columns - 1:
                    self.allocations[start] = columns, (thread, thread.epoch, WRITE, *get_current_site())
                    return start
            thread.launch.scheduler.poll(self)

    def describe_blocker(self, thread: Thread) -> str:
        lines = format_ranges(
            "line", (get_access_line(access).number for _, access in self.allocations.values())
        )
        allocated = self._get_allocated_mask().bit_count()
        return f"the block holds {allocated} of the {TMEM_COLUMNS} columns, from {lines}"

    def free(self, thread: Thread, address: int, columns: int) -> None:
        """Free an allocation. All its accesses must happen before this."""
        held, _ = self.allocations.pop(address, (0, None))
        if held != columns:
            found = f"the allocation there has {held}" if held else "no allocation starts there"
            raise Invalid(f"this frees {columns} columns at address {address:#x}, but {found}")
        freed, access = 2**columns - 1 << address, (thread, thread.epoch, WRITE, *get_current_site())
        for use in self._accesses:
            if use.columns & freed and not thread.is_ordered_after(use.access[AGENT], use.access[EPOCH]):
                raise self._make_race_error(use, use.lanes, freed, access, "frees", _get_in_flight_hint(use))
        self._accesses = [use for use in self._accesses if not use.columns & freed]
        self.written[:, address : address + columns] = False
        thread.launch.scheduler.progress += 1

    def record_access(
        self, thread: Thread, access: Access, address: int, lanes: NDArray[Any], columns: NDArray[Any]
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """Check and record an access to `lanes` and `columns` relative to `address`, and return the cells'
        index.
        """
        lanes, columns = lanes + (address >> 16), columns + (address & 0xFFFF)
        if lanes.max() >= TMEM_LANES:
            raise Invalid(
                f"address {address:#x} makes this reach lane {lanes.max()}, but there are {TMEM_LANES}"
            )
        new = _RegionAccess(_to_bitmask(lanes), _to_bitmask(columns), access, (thread, thread.epoch))
        if new.columns & ~self._get_allocated_mask():
            raise Invalid(
                f"this uses tensor memory up to column {columns.max()}, which {self.block} has not fully "
                "allocated; take the address from tmem.allocate or ptx.tcgen05_alloc"
            )
        writes, kept = access[MODE].action != "read", []
        for old in self._accesses:
            if old.lanes & new.lanes and old.columns & new.columns:
                if (writes or old.access[MODE].action != "read") and (
                    hint := _find_missing_ordering(old, access, thread)
                ):
                    raise self._make_race_error(
                        old, new.lanes, new.columns, access, access[MODE].action + "s", hint
                    )
                replaces = writes or (
                    old.access[AGENT] is access[AGENT] and old.access[MODE].action == "read"
                )
                if replaces and not old.lanes & ~new.lanes:
                    old = old._replace(columns=old.columns & ~new.columns)
            kept += [old] * bool(old.columns)
        self._accesses = [*kept, new]
        return lanes, columns

    def read(self, index: tuple[NDArray[Any], NDArray[Any]], name: str) -> NDArray[Any]:
        """Return the cells at `index`, which must be initialized."""
        if not self.written[index].all():
            raise Invalid(f"{name} is in uninitialized tensor memory")
        return self.cells[index]

    def write(self, index: tuple[NDArray[Any], NDArray[Any]], words: Any) -> None:
        """Store `words` in the cells at `index`."""
        self.cells[index], self.written[index] = words, True

    def _make_race_error(
        self, old: _RegionAccess, lanes: int, columns: int, access: Access, second_verb: str, hint: str
    ) -> Exception:
        headline = f"data race on tensor memory, {_format_region(old.lanes & lanes, old.columns & columns)}"
        return race_reports.make_race_error(
            headline, old.access, f"{old.access[MODE].action}s it", access, f"{second_verb} it", hint
        )


def _get_in_flight_hint(use: _RegionAccess) -> str:
    return f"The first may still be in flight. {use.access[AGENT].hint}"


def _find_missing_ordering(old: _RegionAccess, access: Access, thread: Thread) -> str | None:
    """Return a hint for the ordering missing between `old` and a conflicting access, or None if they do not
    race.
    """
    (agent, epoch), fenced = old.access[:2], thread.get_state(FenceState).order
    if not isinstance(agent, TransferQueue):
        pipelined = not isinstance(access[AGENT], TransferQueue)
        if pipelined and (agent is access[AGENT] or fenced.covers(*old.issue)):
            return None
    elif agent.warp is thread.warp:
        return None if epoch <= agent.waited else _get_in_flight_hint(old)
    elif thread.is_ordered_after(agent, epoch) and not thread.is_ordered_after(agent, epoch := epoch + 1):
        return (
            "The first has completed, but its warp must call "
            "ptx.tcgen05_fence_before_thread_sync() before it signals."
        )
    if not thread.is_ordered_after(agent, epoch):
        return _get_in_flight_hint(old)
    if not fenced.covers(agent, epoch):
        return (
            "The first has completed, but call ptx.tcgen05_fence_after_thread_sync() between the "
            "wait and the second."
        )
    return None
