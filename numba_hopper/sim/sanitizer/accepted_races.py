"""The races that the user accepts, and finding the others on the same memory.

A shadow cell keeps only the latest accesses. That suffices until its first race, but afterwards an accepted
access could hide an earlier one. So a launch that accepts races also keeps a `CellHistory` for each cell.
"""

import linecache
import os
import re
from collections.abc import Iterable, Iterator
from types import CodeType

from numba_hopper.errors import RaceKind
from numba_hopper.sim.core.threads import Launch
from numba_hopper.sim.sanitizer.accesses import (
    AGENT,
    CODE,
    MBARRIER_OBJECT,
    MODE,
    OFFSET,
    Access,
    Accesses,
    are_morally_strong,
    get_access_line,
    is_same_statement,
)
from numba_hopper.sim.sanitizer.global_shadow import PrecedingKernel
from numba_hopper.sim.sanitizer.pages import ShadowPage, iterate_accesses
from numba_hopper.sim.sanitizer.shadow import AccessContext, Conflict, ShadowMemory

ACCEPT_COMMENT = "# nh: accept-race"
_ACCEPT_COMMENT_PATTERN = re.compile(r"#\s*nh:\s*accept-race(?![\w-])")


def classify_race(first: Access, second: Access) -> RaceKind | None:
    """Return the kind of a race between two threads, or None if an access is an asynchronous operation's."""
    one, other = first[MODE], second[MODE]
    if one.operation or other.operation:
        return None
    if one.is_atomic or other.is_atomic:
        return "atomic-scope" if one.is_atomic and other.is_atomic else "mixed-atomic"
    return "write-write" if one.action == other.action else "read-write"


def _get_group_key(access: Access) -> tuple[object, ...]:
    """Return what determines whether `access` conflicts with another, and whether that is accepted."""
    mode = access[MODE]
    return id(access[CODE]), access[OFFSET], mode._replace(issuer=None) if mode.issuer else mode


class CellHistory:
    """Each agent's latest access to a cell from each site.

    Attributes:
        has_race: Whether a race on the cell was accepted, so that only this history is complete.
    """

    __slots__ = ("_groups", "has_race")

    def __init__(self, cells: Iterable[Accesses]) -> None:
        self.has_race = False
        self._groups: dict[object, dict[object, Access]] = {}
        for cell in cells:
            for access in iterate_accesses(cell):
                self.add(access)

    def add(self, access: Access) -> None:
        """Record `access`, in place of its agent's previous one from the same site."""
        self._groups.setdefault(_get_group_key(access), {})[access[AGENT]] = access

    def __iter__(self) -> Iterator[dict[object, Access]]:
        """Yield the accesses from each site."""
        return iter(self._groups.values())

    def copy(self) -> "CellHistory":
        """Return an independent copy."""
        history = CellHistory(self)
        history.has_race = self.has_race
        return history


def _get_history(page: ShadowPage, cell: int) -> CellHistory:
    histories = page.get_column("histories")
    history = histories[cell]
    if not isinstance(history, CellHistory):  # None, or the tuple that compaction left
        known = history or (*(page.superseded[cell] or ()), *page.get_latest(cell))
        history = histories[cell] = CellHistory(known)
    return history


class AcceptedRaces:
    """A launch's `RaceFilter`.

    Attributes:
        is_active: Whether there is a rule or a comment, so that new shadow pages keep histories.
    """

    def __init__(self, launch: Launch) -> None:
        self._rules = launch.config.accepted_races
        self.is_active = bool(self._rules)
        self._accepted_sites: dict[tuple[CodeType, int], bool] = {}

    def scan_comments(self, code: CodeType) -> None:
        """Become active if a line of the function `code` has the comment that accepts races."""
        last_line = max((number or 0 for _, _, number in code.co_lines()), default=0)
        source = "".join(linecache.getlines(code.co_filename)[code.co_firstlineno - 1 : last_line])
        self.is_active |= bool(_ACCEPT_COMMENT_PATTERN.search(source))

    def _is_site_accepted(self, access: Access) -> bool:
        site = access[CODE], access[OFFSET]
        if site not in self._accepted_sites:
            line = get_access_line(access)
            path = os.path.abspath(line.file)
            self._accepted_sites[site] = bool(_ACCEPT_COMMENT_PATTERN.search(line.text)) or any(
                rule.number == line.number and (path == rule.file or path.endswith(os.sep + rule.file))
                for rule in self._rules
                if not isinstance(rule, str)
            )
        return self._accepted_sites[site]

    def _is_accepted(self, earlier: Access, access: Access) -> bool:
        is_misuse = (
            earlier[MODE].non_coherent or access[MODE].non_coherent or earlier[MODE] == MBARRIER_OBJECT
        )
        if is_misuse and not isinstance(earlier[AGENT], PrecedingKernel):
            return False
        return (
            self._is_site_accepted(access)
            or self._is_site_accepted(earlier)
            or classify_race(earlier, access) in self._rules
        )

    def accept_conflict(self, page: ShadowPage, cell: int, conflict: Conflict, access: Access) -> bool:
        """Return whether the user accepts `conflict`. If so, `page` has `histories` from now on."""
        if not (conflict.earlier and self._is_accepted(conflict.earlier, access)):
            return False
        page.disable_fast_paths()
        _get_history(page, cell).has_race = True
        return True

    def record(
        self,
        shadow: ShadowMemory,
        page: ShadowPage,
        cell: int,
        address: int,
        access: Access,
        context: AccessContext,
        is_equal_store: bool,
    ) -> None:
        """Add `access` to the history of `cell`. Raises `Conflict` for a race that is not accepted."""
        history, mode = _get_history(page, cell), access[MODE]
        for group in history if history.has_race else ():
            sample = next(iter(group.values()))
            if (
                sample[MODE].action == mode.action == "read"
                or (is_equal_store and is_same_statement(sample, access))
                or self._is_accepted(sample, access)
            ):
                continue
            for earlier in group.values():
                if not are_morally_strong(earlier, access) and (
                    missing_ordering := shadow.find_missing_ordering(earlier, mode, context)
                ):
                    raise Conflict(address, earlier, missing_ordering)
        history.add(access)
