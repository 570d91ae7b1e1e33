"""Shadow memory: the latest accesses to each byte, and the happens-before check of each new access.

`ShadowMemory.record` is the race detector. `memory.buffers.CheckedBuffer` inlines its common cases.
"""

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, Protocol

from numba_hopper.sim.core.vector_clocks import (
    FENCED_GLOBAL,
    FENCED_REMOTE,
    FENCED_SHARED,
    SCOPE_LEVELS,
    Agent,
    VectorClock,
)
from numba_hopper.sim.sanitizer.accesses import (
    AGENT,
    GRID_SCOPE,
    MODE,
    READ,
    WRITE,
    Access,
    Accesses,
    AccessMode,
    ByteRanges,
    are_morally_strong,
    is_same_statement,
)
from numba_hopper.sim.sanitizer.pages import (
    PAGE_BITS,
    PAGE_MASK,
    PAGE_SIZE,
    IndexedRanges,
    ShadowPage,
    add_access,
    add_reads,
    get_access_key,
    iterate_accesses,
)

type MissingOrdering = Literal["order", "visibility", "proxy fence", "coherence"]


class Conflict(Exception):
    """An access races with `earlier`, or reads uninitialized memory if `earlier` is None."""

    def __init__(
        self, address: int, earlier: Access | None, missing_ordering: MissingOrdering | None = None
    ) -> None:
        self.address = address
        self.earlier = earlier
        self.missing_ordering = missing_ordering


class AccessContext(NamedTuple):
    """What happens before an access: everything in two clocks, and `thread`'s own earlier accesses."""

    order: VectorClock
    visible: VectorClock
    thread: Agent | None


class RaceFilter(Protocol):
    """The interface of `accepted_races.AcceptedRaces`."""

    is_active: bool

    def accept_conflict(self, page: ShadowPage, cell: int, conflict: Conflict, access: Access) -> bool:
        """Return whether the user accepts `conflict`. If so, `page` has `histories` from now on."""

    def record(
        self,
        shadow: "ShadowMemory",
        page: ShadowPage,
        cell: int,
        address: int,
        access: Access,
        context: AccessContext,
        is_equal_store: bool,
    ) -> None:
        """Add `access` to the history of `cell`. Raises `Conflict` for a race that is not accepted."""


class ShadowMemory(dict[int, ShadowPage]):
    """The shadow pages of one block's shared memory, by page number. `block` is None for global memory."""

    def __init__(self, block: Any, race_filter: RaceFilter) -> None:
        self.block = block
        self.race_filter = race_filter
        self.initial_write: Access | None = None
        self.traffic: Any = None  # a `MemoryTraffic`, which must see every access
        self.loads_since_store = 0
        self.read_caches: list[dict[Any, Any]] = []  # the non-empty `SharedArray` caches
        self._followed_updates: dict[object, Accesses] = {}  # the read cache of `_follows_all`
        # Atomics need no check against each other while all their scopes include all their threads.
        self._narrowest_scope = GRID_SCOPE
        self._required_scope = SCOPE_LEVELS["cta"] if block else GRID_SCOPE

    def invalidate_read_caches(self) -> None:
        """Clear the `SharedArray` read caches, before any change other than a new reader."""
        while self.read_caches:
            self.read_caches.pop().clear()

    def __missing__(self, number: int) -> ShadowPage:
        page = self[number] = ShadowPage(self.initial_write)
        if self.race_filter.is_active:
            page.get_column("histories")
        if self.race_filter.is_active or self.traffic:
            page.disable_fast_paths()
        return page

    def _iterate_cells(self, ranges: ByteRanges) -> Iterator[tuple[ShadowPage, int, Any]]:
        """Yield each page that `ranges` covers, its address, and the indices of the cells."""
        if type(ranges) is IndexedRanges and all(
            self[n].granularity == ranges.granularity for n in ranges.pages
        ):
            yield from ((self[number], number << PAGE_BITS, cells) for number, cells in ranges.pages.items())
            return
        for address, size in ranges:
            alignment = address | size
            alignment &= -alignment
            while size > 0:
                page, start = self[address >> PAGE_BITS], address & PAGE_MASK
                if alignment < page.granularity:
                    self.invalidate_read_caches()
                    page.refine(alignment)
                stop = min(start + size, PAGE_SIZE)
                yield page, address - start, range(start // page.granularity, stop // page.granularity)
                address, size = address + stop - start, size - (stop - start)

    def find_missing_ordering(
        self, earlier: Access, mode: AccessMode, context: AccessContext
    ) -> MissingOrdering | None:
        """Return the ordering missing between `earlier` and a conflicting access, or None if they do not
        race.
        """
        agent, epoch, earlier_mode = earlier[:3]
        if (mode.non_coherent or earlier_mode.non_coherent) and earlier is not self.initial_write:
            return "coherence"
        is_same_thread = agent is context.thread
        if not (is_same_thread or context.order.covers(agent, epoch)):
            return "order"  # no happens-before edge at all
        crosses_proxies = mode.async_proxy and not earlier_mode.async_proxy
        # Another agent's write must also be visible, which takes a release and an acquire.
        if earlier_mode.action != "read" and not is_same_thread:
            overwrites_completed_data = mode.action == "write" and (earlier_mode.operation or crosses_proxies)
            if not (overwrites_completed_data or context.visible.covers(agent, epoch)):
                return "visibility"
        # The async proxy follows the generic proxy only through a proxy fence. Global reads need none.
        if crosses_proxies and (self.block or earlier_mode.action != "read"):
            row = FENCED_SHARED if agent.block is self.block else FENCED_REMOTE
            if not context.order.covers(agent, epoch, row if self.block else FENCED_GLOBAL):
                return "proxy fence"
        return None

    def record(
        self, ranges: ByteRanges, access: Access, context: AccessContext, is_unchanged: bool = False
    ) -> None:
        """Check `access` against the earlier accesses to `ranges`, and record it. Raises `Conflict`.

        `is_unchanged` marks a plain store of the value that is already in memory.
        """
        mode, key = access[MODE], get_access_key(access)
        action, is_atomic = mode.action, mode.is_atomic
        checked: dict[int, object] = {}  # by id; one earlier access usually spans many cells
        if action != "read":
            self.invalidate_read_caches()
        is_copy = mode.operation and not is_atomic and key is access[AGENT]
        checks_updates = not is_atomic or self._has_narrow_scope(access)

        def check(accesses: Accesses) -> None:
            for earlier in iterate_accesses(accesses):
                if id(earlier) not in checked and not (is_atomic and are_morally_strong(earlier, access)):
                    if missing_ordering := self.find_missing_ordering(earlier, mode, context):
                        conflict = Conflict(base + cell * page.granularity, earlier, missing_ordering)
                        if self.race_filter.accept_conflict(page, cell, conflict, access):
                            return  # the filter checks the rest of this cell
                        raise conflict
                    checked[id(earlier)] = earlier

        for page, base, cells in self._iterate_cells(ranges):
            if action == "update" or mode.non_coherent:
                page.disable_fast_paths()
            elif is_copy and self._try_record_copy(page, cells, access, context, checked):
                continue
            writes, reads = page.writes, page.reads
            for cell in cells:
                write, updates = writes[cell], page.updates and page.updates[cell]
                equal_stores = page.equal_stores and page.equal_stores[cell]
                is_equal_store = is_unchanged and write and not updates and is_same_statement(write, access)
                # Every access conflicts with the last write. Without one, shared memory is uninitialized.
                if write is None:
                    if self.block and action != "write" and not (mode.write_only or updates):
                        add_access(reads, cell, access, key)  # so that a racing write reports it
                        raise Conflict(base + cell * page.granularity, None)
                elif is_equal_store:
                    is_repeated = self._check_equal_store(page, cell, access, context, check)
                elif not equal_stores:
                    if id(write) not in checked:
                        check(write)
                elif action != "read":
                    check(write)
                    check(equal_stores)
                elif not self._follows_any(equal_stores, mode, context):
                    check(write)
                # Writes and updates conflict with reads, and everything conflicts with updates.
                if action != "read" and reads[cell] and not is_equal_store and id(reads[cell]) not in checked:
                    check(reads[cell])
                if updates and checks_updates and not self._follows_all(updates, mode, context):
                    check(updates)
                if page.histories:
                    address = base + cell * page.granularity
                    self.race_filter.record(self, page, cell, address, access, context, bool(is_equal_store))
                if action == "read":
                    add_access(reads, cell, access, key)
                elif action == "update":
                    add_access(page.updates, cell, access, key)  # type: ignore[arg-type]
                elif is_equal_store:
                    self._add_equal_store(page, cell, access, context, is_repeated)
                else:
                    if mode is WRITE:  # only a plain store can have equal stores
                        page.superseded[cell] = write, reads[cell], updates, equal_stores
                    writes[cell], reads[cell] = access, None
                    if updates or equal_stores:
                        page.replace_latest(cell, access)

    def _try_record_copy(
        self, page: ShadowPage, cells: Any, access: Access, context: AccessContext, checked: dict[int, object]
    ) -> bool:
        """Record an asynchronous read or write of many cells, if it is simple and race-free.

        A few earlier accesses span all the cells, so this checks each once. It adds them to `checked`.
        """
        mode, writes, reads = access[MODE], page.writes, page.reads
        if page.updates is not None or page.equal_stores:
            return False
        earlier = (
            writes[cells.start : cells.stop] if type(cells) is range else [writes[cell] for cell in cells]
        )
        if mode.action == "write":
            for accesses in filter(None, map(reads.__getitem__, cells)):
                earlier += accesses.values() if type(accesses) is dict else (accesses,)
        if earlier and earlier.count(earlier[0]) == len(earlier):
            del earlier[1:]
        for each in earlier:
            if each is None:
                if self.block and mode.action == "read":
                    return False
            elif id(each) not in checked:
                if self.find_missing_ordering(each, mode, context):
                    return False
                checked[id(each)] = each
        if mode.action == "read":
            add_reads(reads, cells, access)
        else:
            for cell in cells:
                writes[cell], reads[cell] = access, None
        return True

    def _follows_all(self, updates: Accesses, mode: AccessMode, context: AccessContext) -> bool:
        """Return whether a plain read by any thread with the clocks of `context` follows all of `updates`."""
        if mode is not READ or type(updates) is not dict:
            return False
        key = id(updates), context.order, context.visible
        if key not in self._followed_updates:
            anonymous = AccessContext(context.order, context.visible, None)
            if any(self.find_missing_ordering(update, mode, anonymous) for update in updates.values()):
                return False
            if not self._followed_updates:
                self.read_caches.append(self._followed_updates)
            self._followed_updates[key] = updates
        return True

    def _has_narrow_scope(self, atomic: Access) -> bool:
        """Note the scope of `atomic`, and return whether any atomics of this memory can race."""
        mode = atomic[MODE]
        self._narrowest_scope = min(self._narrowest_scope, mode.scope)
        if self.block and getattr(mode.issuer, "block", atomic[AGENT].block) is not self.block:
            self._required_scope = SCOPE_LEVELS["cluster"]
        return self._narrowest_scope < self._required_scope

    def _follows_any(self, stores: dict[object, Access], mode: AccessMode, context: AccessContext) -> bool:
        if context.thread in stores and not (mode.async_proxy or mode.non_coherent):
            return True
        return any(not self.find_missing_ordering(store, mode, context) for store in stores.values())

    def _check_equal_store(
        self,
        page: ShadowPage,
        cell: int,
        store: Access,
        context: AccessContext,
        check: Callable[[Accesses], None],
    ) -> bool:
        """Check a store of the last write's value from the same site; return whether it follows that write.

        It does not race with the equal stores. Nor does it race with the reads after them, which get that
        value either way, unless it follows one of those stores: a later iteration could store another value.
        """
        is_repeated = not self.find_missing_ordering(page.writes[cell], WRITE, context)
        if is_repeated or (page.equal_stores and store[AGENT] in (page.equal_stores[cell] or ())):
            check(page.reads[cell])
        else:
            for accesses in page.superseded[cell] or ():
                check(accesses)
        return is_repeated

    def _add_equal_store(
        self, page: ShadowPage, cell: int, store: Access, context: AccessContext, is_repeated: bool
    ) -> None:
        stores = page.get_column("equal_stores")[cell] or {}
        if is_repeated:
            stores = {
                thread: other
                for thread, other in stores.items()
                if self.find_missing_ordering(other, WRITE, context)
            }
            if page.reads[cell]:
                page.superseded[cell] = (page.reads[cell],)
            page.writes[cell], page.reads[cell] = store, None
        else:
            stores[store[AGENT]] = store
        page.get_column("equal_stores")[cell] = stores or None

    def overwrite(self, address: int, size: int, access: Access | None) -> None:
        """Make `access` the last write of `size` bytes, without checking for races."""
        self.invalidate_read_caches()
        for page, _, cells in self._iterate_cells([(address, size)]):
            for cell in cells:
                page.replace_latest(cell, access)
