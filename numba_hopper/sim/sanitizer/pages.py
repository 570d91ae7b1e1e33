"""The pages and cells of shadow memory."""

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any

from numba_hopper.sim.sanitizer.accesses import (
    AGENT,
    GRID_SCOPE,
    Access,
    Accesses,
    ByteRanges,
)

PAGE_BITS = 10
PAGE_SIZE = 1 << PAGE_BITS
PAGE_MASK = PAGE_SIZE - 1
_MAX_GRANULARITY = 128


class ShadowPage:
    """The shadow cells of `PAGE_SIZE` bytes. A cell covers `granularity` bytes, the coarsest that fits all
    accesses.

    Attributes:
        writes: For each cell, the last write.
        reads: For each cell, the `Accesses` that read it since the last write: the latest of each agent.
        superseded: For each cell, a tuple of the `Accesses` that the last write replaced, or None. An equal
            store need not be ordered after that write, so it is checked against these.
        updates: As `reads`, for atomic updates. This column and the next two are None until they are needed.
        equal_stores: For each cell and by thread, the stores of the last write's value from the same site.
        histories: For each cell, what a `RaceFilter` keeps about it.

    The inlined fast paths handle only the pages whose `updates` is None.
    """

    COLUMNS = ("writes", "reads", "superseded", "updates", "equal_stores", "histories")
    __slots__ = ("granularity", *COLUMNS)

    def __init__(self, initial_write: Access | None = None) -> None:
        self.granularity = _MAX_GRANULARITY
        self.writes: list[Any] = [initial_write] * (PAGE_SIZE // _MAX_GRANULARITY)
        self.reads: list[Any] = [None] * len(self.writes)
        self.superseded: list[Any] = [None] * len(self.writes)
        self.updates: list[Any] | None = None
        self.equal_stores: list[Any] | None = None
        self.histories: list[Any] | None = None

    def get_column(self, name: str) -> list[Any]:
        """Return the column `name`, creating it on first use."""
        if (column := getattr(self, name)) is None:
            setattr(self, name, column := [None] * len(self.writes))
        return column

    def disable_fast_paths(self) -> None:
        """Make every later access to the page go through `ShadowMemory.record`."""
        self.get_column("updates")

    def refine(self, granularity: int) -> None:
        """Split the cells into cells of `granularity` bytes."""
        parts = range(self.granularity // granularity)

        def split(cells: list[Any]) -> list[Any]:
            if not any(cells):
                return [None] * (PAGE_SIZE // granularity)
            return [
                cell if cell is None or type(cell) is tuple else cell.copy() for cell in cells for _ in parts
            ]

        self.granularity = granularity
        for name in self.COLUMNS:
            if column := getattr(self, name):
                setattr(self, name, split(column))

    def get_latest(self, cell: int) -> tuple[Accesses, ...]:
        """Return the last write of `cell`, and the accesses since."""
        return (
            self.writes[cell],
            self.reads[cell],
            self.updates and self.updates[cell],
            self.equal_stores and self.equal_stores[cell],
        )  # type: ignore[return-value]

    def replace_latest(self, cell: int, write: Access | None) -> None:
        """Make `write` the only access of `cell` that later ones are checked against."""
        self.writes[cell], self.reads[cell] = write, None
        if self.updates:
            self.updates[cell] = None
        if self.equal_stores:
            self.equal_stores[cell] = None


def iterate_accesses(accesses: Accesses) -> Iterable[Access]:
    """Return the accesses in a cell."""
    if accesses is None:
        return ()
    return accesses.values() if isinstance(accesses, dict) else (accesses,)


def get_access_key(access: Access) -> object:
    """Return the key under which `access` replaces an earlier one that has the same conflicts."""
    agent, _, mode = access[:3]
    if mode.strong or mode.non_coherent or mode.scope < GRID_SCOPE:
        return agent, mode.scope, mode.non_coherent
    return agent


def add_access(cells: list[Any], cell: int, access: Access, key: object) -> None:
    """Add `access` to a cell of `reads` or `updates`, in place of any earlier one with the same `key`."""
    old = cells[cell]
    if type(old) is dict:
        old[key] = access
    elif old is None or (old_key := get_access_key(old)) == key:
        cells[cell] = access
    else:
        cells[cell] = {old_key: old, key: access}


def add_reads(column: list[Any], cells: Iterable[int], access: Access) -> None:
    """Add a weak, coherent read to `cells` of a page's `reads`."""
    agent = access[AGENT]
    for cell in cells:
        old = column[cell]
        if type(old) is dict:
            old[agent] = access
        elif old is None or old[AGENT] is agent:
            column[cell] = access
        else:
            column[cell] = {get_access_key(old): old, agent: access}


class IndexedRanges(list[tuple[int, int]]):
    """`ByteRanges` that are used many times. `pages` lists their cells of `granularity` bytes, by page."""

    def __init__(self, ranges: ByteRanges) -> None:
        super().__init__(ranges)
        bits = functools.reduce(operator.or_, itertools.chain(*self), _MAX_GRANULARITY)
        self.granularity = size = bits & -bits
        self.pages: dict[int, list[int]] = {}
        for start, length in self:
            for address in range(start, start + length, size):
                self.pages.setdefault(address >> PAGE_BITS, []).append((address & PAGE_MASK) // size)
