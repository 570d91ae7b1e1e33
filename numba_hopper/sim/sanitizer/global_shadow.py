"""The shadow of global memory, which outlives the clusters and the launch that precede an access."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from numba_hopper.sim.core.threads import Launch
from numba_hopper.sim.core.vector_clocks import Agent, make_completion_clock
from numba_hopper.sim.sanitizer.accesses import MODE, Access, Accesses, AccessMode, ByteRanges
from numba_hopper.sim.sanitizer.pages import PAGE_BITS, ShadowPage
from numba_hopper.sim.sanitizer.shadow import RaceFilter, ShadowMemory

type _Runs = list[tuple[Any, int]]  # the contents of a cell, and the number of consecutive cells that have it


class ExitedBlock:
    """An agent that replaces all those of an exited block. No clock covers it, so every conflict with it is a
    race.
    """

    block, slot = None, 0

    def __init__(self, name: str) -> None:
        self.name = name

    def get_wait_hint(self, epoch: int) -> None:
        return None

    def __str__(self) -> str:
        return self.name


class _PrecedingGrid:
    """Takes the role of a block in the vector clocks, for the one agent of `PrecedingKernel`."""

    slot_count = 0


class PrecedingKernel(Agent):
    """The kernel before a programmatic launch. It counts as the last writer of all global memory.

    Attributes:
        write: That access. It is in the async proxy, because the wait needs no proxy fence after it.
        completion: What `griddepcontrol_wait` acquires.
    """

    def __init__(self, launch: Launch) -> None:
        super().__init__(_PrecedingGrid())
        mode = AccessMode("write", "the preceding kernel", async_proxy=True)
        self.write: Access = self, 1, mode, PrecedingKernel.__init__.__code__, 0
        self.completion = make_completion_clock(self, 1)


def _rank_conflicts(access: Access) -> tuple[bool, int]:
    """Return a sort key that puts first the access that conflicts with the most others."""
    return access[MODE].is_atomic, access[MODE].scope


class _Summarizer:
    """Replaces accesses by those of `ExitedBlock`s. Equal summaries are the same object."""

    def __init__(self) -> None:
        self._accesses: dict[tuple[object, ...], Access] = {}
        self._tuples: dict[tuple[int, ...], tuple[Access, ...]] = {}

    def summarize_cell(self, cell: Accesses) -> Access | None:
        """Return one access that conflicts with everything that those of `cell` conflict with."""
        if cell is None:
            return None
        access = min(cell.values(), key=_rank_conflicts) if isinstance(cell, dict) else cell
        agent, _, mode, code, offset = access
        if agent.block is None or type(agent) is PrecedingKernel:
            return access
        key = agent.block, id(code), offset, mode.action, mode.strong, mode.scope, mode.non_coherent
        if key not in self._accesses:
            anonymous_mode = mode._replace(issuer=None) if mode.issuer else mode
            self._accesses[key] = ExitedBlock(str(agent.block)), 1, anonymous_mode, code, offset
        return self._accesses[key]

    def summarize_cells(self, cells: Iterable[Accesses] | None) -> tuple[Access, ...] | None:
        """Return the summaries of the non-empty `cells`."""
        if cells is None:
            return None
        summaries = tuple(filter(None, map(self.summarize_cell, cells)))
        return self._tuples.setdefault(tuple(map(id, summaries)), summaries)


def _run_length_encode(cells: list[Any], summarize: Callable[[Any], Any]) -> _Runs:
    if not any(cells):
        return [(None, len(cells))]
    groups = (list(group) for _, group in itertools.groupby(map(summarize, cells), id))
    return [(group[0], len(group)) for group in groups]


class GlobalShadow(ShadowMemory):
    """The shadow of global memory. The accesses of exited clusters are compacted, to bound memory use."""

    def __init__(self, race_filter: RaceFilter) -> None:
        super().__init__(None, race_filter)
        self._compacted: dict[int, tuple[int, dict[str, _Runs]]] = {}
        self.on_first_use: Callable[[int], None] | None = None

    def __missing__(self, number: int) -> ShadowPage:
        if number not in self._compacted:
            if self.on_first_use:
                self.on_first_use(number << PAGE_BITS)
            return super().__missing__(number)
        page = self[number] = ShadowPage()
        page.granularity, columns = self._compacted.pop(number)
        for name, runs in columns.items():
            setattr(page, name, list(itertools.chain.from_iterable([cell] * length for cell, length in runs)))
        return page

    def record_unchecked(self, ranges: ByteRanges, access: Access, is_superseded: bool = False) -> None:
        """Record an access by an `ExitedBlock`, without checking for races.

        `is_superseded` says that it came before the last write of `ranges`.
        """
        for page, _, cells in self._iterate_cells(ranges):
            if is_superseded:
                for cell in cells:
                    page.superseded[cell] = (*(page.superseded[cell] or ()), access)
            else:
                page.get_column(f"{access[MODE].action}s")[cells.start : cells.stop] = [access] * len(cells)

    def compact(self) -> None:
        """Replace agents by `ExitedBlock`s and run-length encode the pages.

        This is valid only if no future access can be ordered after a recorded one. So the last write can
        stand for its equal stores.
        """
        summarizer = _Summarizer()
        summarizers: dict[str, Callable[[Any], Any]] = {
            **dict.fromkeys(("writes", "reads", "updates"), summarizer.summarize_cell),
            **dict.fromkeys(("superseded", "histories"), summarizer.summarize_cells),
        }
        for number, page in self.items():
            self._compacted[number] = (
                page.granularity,
                {
                    name: _run_length_encode(column, summarize)
                    for name, summarize in summarizers.items()
                    if (column := getattr(page, name))
                },
            )
        self.clear()
