"""Accesses by a vector of threads, and the proof that none of them races.

Here only block barriers order threads, so an access is identified by a stamp: its block, the number of
barriers before it, and its thread, from the high bits down. For each action, an element keeps the greatest
stamp, and the greatest with the bits of block and thread inverted. If a new access is ordered after those
two, then all came from its own block, and those since the last barrier from its own thread.
"""

import itertools
from typing import Any

import numpy as np

from numba_hopper.sim.core.errors import Site
from numba_hopper.sim.memory.arrays import Array, Pointer
from numba_hopper.sim.memory.buffers import Buffer
from numba_hopper.sim.sanitizer.accesses import READ, UPDATE, WRITE, AccessMode
from numba_hopper.sim.sanitizer.global_shadow import ExitedBlock, GlobalShadow
from numba_hopper.sim.vectorized.lanes import require

BARRIER, BLOCK = 1 << 10, 1 << 50  # what each adds to a stamp
_INVERSION_MASK = (2**63 - BLOCK) | (BARRIER - 1)
_CONFLICTS = {READ: (WRITE, UPDATE), WRITE: (READ, WRITE, UPDATE), UPDATE: (READ, WRITE)}
_PAGE_BITS = 6
_IN_PAGE = np.arange(1 << _PAGE_BITS)


class Memory:
    """What one batch does to an allocation of `size` elements. Only the pages that it uses get cells.

    Attributes:
        values: The element in each cell.
    """

    def __init__(self, dtype: np.dtype[Any], size: int) -> None:
        self.values = np.zeros(0, dtype)
        self._slots = np.full((size >> _PAGE_BITS) + 1, -1, np.int32)
        self._used = 0
        self._history: dict[AccessMode, Any] = {}  # for each cell, the two stamps and the number of a site

    def _add_pages(self, pages: Any) -> None:
        first = self._used >> _PAGE_BITS
        self._slots[pages] = np.arange(first, first + len(pages))
        self._used += len(pages) << _PAGE_BITS
        if self._used > len(self.values):
            self.values = np.concatenate((self.values, np.zeros(self._used, self.values.dtype)))
            for mode, stamps in self._history.items():
                self._history[mode] = np.concatenate((stamps, np.zeros((3, self._used), np.int64)), axis=1)

    def access(self, elements: Any, mode: AccessMode, stamps: Any, site: Site) -> Any:
        """Check and record an access by each thread, and return the accessed cells."""
        pages = elements >> _PAGE_BITS
        slots = self._slots[pages]
        if slots.min() < 0:
            new = pages[slots < 0]
            self._add_pages(np.unique(new[np.diff(new, prepend=-1) != 0]))  # neighbors mostly share a page
            slots = self._slots[pages]
        cells = slots.astype(np.int64) << _PAGE_BITS | elements & len(_IN_PAGE) - 1
        if mode not in self._history:
            self._history[mode] = np.zeros((3, len(self.values)), np.int64)
        for side, current in enumerate((stamps, stamps ^ _INVERSION_MASK)):
            np.maximum.at(self._history[mode][side], cells, current)
            for other in self._history.keys() & _CONFLICTS[mode]:
                earlier = self._history[other][side][cells]
                difference = earlier ^ current
                require(
                    (
                        (earlier == 0) | (difference == 0) | ((difference >= BARRIER) & (difference < BLOCK))
                    ).all()
                )
        self._check_contents(elements, cells, mode, site)
        return cells

    def _check_contents(self, elements: Any, cells: Any, mode: AccessMode, site: Site) -> None:
        require(mode is WRITE or self._history[WRITE][0][cells].all())


class ArgumentMemory(Memory):
    """An array argument. A batch's writes reach it on `commit`, which keeps one byte of history per element
    and mode.
    """

    def __init__(self, buffer: Buffer, dtype: np.dtype[Any]) -> None:
        self._array = np.frombuffer(buffer.raw, dtype)
        super().__init__(dtype, len(self._array))
        self._start = buffer.start
        self._pages: list[Any] = []
        self._sites: dict[Site, int] = {}
        self._past: dict[AccessMode, Any] = {}  # for each element, the number of a site
        self._superseded: dict[AccessMode, Any] = {}  # the same, for the accesses before its last write

    def _add_pages(self, pages: Any) -> None:
        start = self._used
        super()._add_pages(pages)
        self._pages.append(pages)
        self.values[start : self._used] = self._array.take(_get_page_elements(pages), mode="clip")

    def _check_contents(self, elements: Any, cells: Any, mode: AccessMode, site: Site) -> None:
        number = self._sites.setdefault(site, len(self._sites) + 1)
        require(number < 256 and (mode is READ or self._array.flags.writeable))
        require(not any(self._past[other][elements].any() for other in self._past.keys() & _CONFLICTS[mode]))
        if mode is WRITE:
            for other, (_, _, sites) in self._history.items():
                earlier = sites[cells]
                is_superseded = earlier != 0
                if other is WRITE:
                    is_superseded &= earlier != number
                if is_superseded.any():
                    if other not in self._superseded:
                        self._superseded[other] = np.zeros(len(self._array), np.uint8)
                    self._superseded[other][elements[is_superseded]] = earlier[is_superseded]
        self._history[mode][2][cells] = number

    def commit(self) -> None:
        """Apply the batch's writes and history, and reset for the next batch."""
        if not self._pages:
            return
        pages = np.concatenate(self._pages)
        elements = _get_page_elements(pages)
        for mode, (_, _, sites) in self._history.items():
            (cells,) = sites.nonzero()
            if mode not in self._past:
                self._past[mode] = np.zeros(len(self._array), np.uint8)
            self._past[mode][elements[cells]] = sites[cells]
            if mode is not READ:
                self._array[elements[cells]] = self.values[cells]
        self._slots[pages] = -1
        self._pages, self._history, self._used = [], {}, 0

    def export_history(self, shadow: GlobalShadow) -> None:
        """Add the committed accesses to the scalar engine's shadow memory."""
        size, agent = self._array.itemsize, ExitedBlock("an earlier block")
        for history in (self._past, self._superseded) if WRITE in self._past else (self._past,):
            for (mode, past), (site, number) in itertools.product(history.items(), self._sites.items()):
                mask = (
                    past == number if history is self._past else (past == number) & (self._past[WRITE] != 0)
                )
                bounds = np.diff(mask, prepend=False, append=False).nonzero()[0].reshape(-1, 2).tolist()
                ranges = [(self._start + a * size, (b - a) * size) for a, b in bounds]
                shadow.record_unchecked(
                    ranges, (agent, 1, mode, site[0], site[1]), history is self._superseded
                )


def _get_page_elements(pages: Any) -> Any:
    return (pages[:, None] << _PAGE_BITS | _IN_PAGE).ravel()


class Arguments(dict[Buffer, ArgumentMemory]):
    """The global arrays that a launch has used."""

    def add(self, array: Array | Pointer) -> ArgumentMemory:
        """Start tracking `array`, or fall back if it overlaps another argument."""
        new = array.buffer
        shared = (old for old in self if old.space == new.space == "global")  # the others are constants
        require(all(old.stop <= new.start or new.stop <= old.start for old in shared))
        self[new] = ArgumentMemory(new, array.dtype.dtype)
        return self[new]

    def commit(self) -> None:
        """Commit every argument."""
        for memory in self.values():
            memory.commit()

    def export_history(self, shadow: GlobalShadow) -> None:
        """Add the committed accesses to `shadow`, so that the scalar engine can continue."""
        for buffer, memory in self.items():
            if buffer.shadow is shadow:
                memory.export_history(shadow)
