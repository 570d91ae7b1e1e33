"""Grouping the threads' accesses into warp requests and counting their cost, for `nh.analyze_memory`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Literal

from numba_hopper.errors import Line
from numba_hopper.layout import banks
from numba_hopper.sim.core.errors import Site, get_source_line
from numba_hopper.sim.core.positions import get_instruction_offset, get_position
from numba_hopper.sim.core.threads import Cluster, current
from numba_hopper.sim.sanitizer.accesses import CODE, MODE, OFFSET, Access

type Operation = Literal["load", "store", "atomic"]
type _Statement = tuple[Site, str, Operation]  # with the state space
type _Lanes = dict[int, list[tuple[int, int]]]  # each lane's addresses and sizes, in order

# TMA, bulk copies and MMAs have their own paths to memory.
_COUNTED_OPERATIONS = ("", "a cp.async")


class MemoryTraffic:
    """The requests of a launch, by source line, state space and operation.

    `get_base_address` maps an argument's first address to that of its allocation, which a GPU aligns.
    The launch must run inside `positions.count_loop_iterations`.
    """

    def __init__(self, get_base_address: Callable[[int], int]) -> None:
        self._get_base_address = get_base_address
        self.restart()

    def restart(self) -> None:
        """Discard everything recorded."""
        self._pending: dict[Cluster, dict[tuple[_Statement, object], _Lanes]] = {}
        self._totals: defaultdict[_Statement, Counter[str]] = defaultdict(Counter)

    def record(
        self, space: str, buffer_start: int, ranges: Sequence[tuple[int, int]], access: Access
    ) -> None:
        """Record one lane's access."""
        mode, thread = access[MODE], current.thread
        if mode.operation not in _COUNTED_OPERATIONS:
            return
        if thread.block.cluster not in self._pending:
            self._flush([cluster for cluster in self._pending if not cluster.live])
            self._pending[thread.block.cluster] = {}
        is_atomic = mode.action == "update" and not mode.write_only
        operation: Operation = "load" if mode.action == "read" else "atomic" if is_atomic else "store"
        site = access[CODE], get_instruction_offset(access[CODE], access[OFFSET])
        key = (site, space, operation), (thread.warp, get_position())
        accesses = self._pending[thread.block.cluster].setdefault(key, {}).setdefault(thread.lane, [])
        ((address, size),) = ranges
        if space == "global":
            address -= self._get_base_address(buffer_start)
        if mode.action == "update" and accesses:  # a vector, which is simulated element by element
            accesses[0] = accesses[0][0], accesses[0][1] + size
        else:
            accesses.append((address, size))

    def _flush(self, clusters: list[Cluster]) -> None:
        for cluster in clusters:
            for (statement, _), lanes in self._pending.pop(cluster).items():
                for index in range(max(map(len, lanes.values()))):  # several for a slice assignment
                    request = {lane: each[index] for lane, each in lanes.items() if index < len(each)}
                    self._count_request(statement, request)

    def _count_request(self, statement: _Statement, request: banks.Request) -> None:
        (_, space, operation), totals = statement, self._totals[statement]
        if space == "shared":
            wavefronts, ideal = banks.count_wavefronts(request, operation)
            totals.update(requests=1, wavefronts=wavefronts, ideal_wavefronts=ideal)
        else:
            sectors, used_bytes = banks.count_sectors(request)
            totals.update(requests=1, sectors=sectors, used_bytes=used_bytes)

    def get_totals(self) -> dict[tuple[Line, str, Operation], Counter[str]]:
        """Return the counts of the finished launch."""
        self._flush(list(self._pending))
        totals: defaultdict[tuple[Line, str, Operation], Counter[str]] = defaultdict(Counter)
        for (site, space, operation), counts in self._totals.items():
            totals[get_source_line(*site), space, operation].update(counts)
        return totals
