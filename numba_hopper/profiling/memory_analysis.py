"""`analyze_memory`: bank conflicts and global sectors per source line, from the simulator."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from numba_hopper.errors import Invalid, Line
from numba_hopper.layout.banks import SECTOR_BYTES
from numba_hopper.runtime.error_context import error_context
from numba_hopper.runtime.launcher import Launcher
from numba_hopper.runtime.simulate import Simulator, simulate

type _Row = tuple[Line, Sequence[object]]


@dataclass(frozen=True)
class SharedAccesses:
    """The shared-memory loads, stores or atomics of one source line.

    Attributes:
        line: The source line.
        operation: "load", "store" or "atomic".
        requests: The number of times that a warp executed one.
        wavefronts: The number of passes over the banks that they took.
        ideal_wavefronts: The number that they would take without bank conflicts.
    """

    line: Line
    operation: str
    requests: int
    wavefronts: int
    ideal_wavefronts: int

    @property
    def bank_conflicts(self) -> int:
        """The number of excess wavefronts."""
        return self.wavefronts - self.ideal_wavefronts


@dataclass(frozen=True)
class GlobalAccesses:
    """The global-memory loads, stores or atomics of one source line.

    Attributes:
        line: The source line.
        operation: "load", "store" or "atomic".
        requests: The number of times that a warp executed one.
        sectors: The number of 32-byte sectors that each request touched, summed.
        used_bytes: The number of distinct bytes that each request accessed, summed.
    """

    line: Line
    operation: str
    requests: int
    sectors: int
    used_bytes: int

    @property
    def efficiency(self) -> float:
        """The fraction of the sectors' bytes that were used."""
        return self.used_bytes / (SECTOR_BYTES * self.sectors)


def _format_table(header: Sequence[str], rows: Sequence[_Row]) -> str:
    """Return a table with a right-aligned column for each value, followed by the source line."""
    has_one_file = len({line.file for line, _ in rows}) == 1
    table = [([*header, "line"], "")]
    for line, values in rows:
        location = str(line.number) if has_one_file else f"{os.path.basename(line.file)}:{line.number}"
        table.append(([*map(str, values), location], line.text))
    widths = [max(map(len, column)) for column in zip(*(cells for cells, _ in table), strict=True)]
    return "\n".join("  ".join([*map(str.rjust, cells, widths), text]).rstrip() for cells, text in table)


@dataclass(frozen=True, repr=False)
class MemoryReport:
    """The memory requests of a launch, in source order. `print` it for a table.

    Attributes:
        shared_accesses: An entry for each line and operation that accessed shared memory.
        global_accesses: The same for global memory.
    """

    shared_accesses: tuple[SharedAccesses, ...]
    global_accesses: tuple[GlobalAccesses, ...]

    @property
    def bank_conflicts(self) -> int:
        """The number of excess wavefronts in the whole launch."""
        return sum(each.bank_conflicts for each in self.shared_accesses)

    def __repr__(self) -> str:
        shared_rows: list[_Row] = []
        global_rows: list[_Row] = []
        for shared in self.shared_accesses:
            degree = (
                f"{shared.wavefronts / shared.ideal_wavefronts:.3g}-way" if shared.bank_conflicts else "none"
            )
            values = shared.operation, shared.requests, shared.wavefronts, shared.ideal_wavefronts, degree
            shared_rows.append((shared.line, values))
        for each in self.global_accesses:
            used = f"{each.used_bytes / SECTOR_BYTES:.1f}".removesuffix(".0")
            efficiency = f"{each.efficiency:.0%}"
            global_rows.append((each.line, (each.operation, each.requests, each.sectors, used, efficiency)))
        tables = [
            (("shared", "requests", "wavefronts", "ideal", "conflicts"), shared_rows),
            (("global", "requests", "sectors", "used", "efficiency"), global_rows),
        ]
        text = "\n\n".join(_format_table(header, rows) for header, rows in tables if rows)
        return text or "No thread loaded from or stored to shared or global memory."


def _iterate_allocations(args: tuple[Any, ...]) -> Iterator[tuple[int, int]]:
    """Yield the first and the end address of the allocation behind each NumPy array in `args`."""
    for arg in args:
        if isinstance(arg, tuple):
            yield from _iterate_allocations(arg)
        elif isinstance(arg, np.ndarray):
            while isinstance(arg.base, np.ndarray):
                arg = arg.base
            yield np.lib.array_utils.byte_bounds(arg)


class MemoryAnalyzer:
    """A kernel whose launches return a `MemoryReport`."""

    def __init__(
        self, simulator: Simulator, convert_arguments: Callable[[Sequence[Any]], Sequence[Any]]
    ) -> None:
        self._convert_arguments = convert_arguments
        self._simulator = simulator

    def __getitem__(self, configuration: Any) -> Callable[..., MemoryReport]:
        # On first use, to keep the import quick.
        from numba_hopper.sim.core.positions import count_loop_iterations
        from numba_hopper.sim.memory.traffic import MemoryTraffic

        def launch(*args: Any) -> MemoryReport:
            allocations = list(_iterate_allocations(args))

            @functools.cache
            def get_base_address(address: int) -> int:
                return next((start for start, stop in allocations if start <= address < stop), address)

            traffic = MemoryTraffic(get_base_address)
            with error_context("nh.analyze_memory"), count_loop_iterations():
                self._simulator.configure(configuration, traffic)(*self._convert_arguments(args))
            totals = sorted(traffic.get_totals().items())
            return MemoryReport(
                tuple(
                    SharedAccesses(line, operation, **counts)
                    for (line, space, operation), counts in totals
                    if space == "shared"
                ),
                tuple(
                    GlobalAccesses(line, operation, **counts)
                    for (line, space, operation), counts in totals
                    if space == "global"
                ),
            )

        return launch

    def __call__(self, *args: Any) -> None:
        with error_context("nh.analyze_memory"):
            raise Invalid("the launch has no grid; write nh.analyze_memory(kernel)[grid, block](*args)")


def analyze_memory(kernel: Any) -> MemoryAnalyzer:
    """Count bank conflicts and global sectors per source line, without a GPU.

    `analyze_memory(kernel)[grid, block](*args)` simulates the launch, and returns a `MemoryReport`.

    Args:
        kernel: A `@cuda.jit` kernel, an `nh.launcher`, or `nh.simulate(kernel, ...)` to set its options.
    """
    if isinstance(kernel, Launcher):
        simulator = simulate(kernel.kernel, cluster=kernel.cluster, programmatic=kernel.programmatic)
        return MemoryAnalyzer(simulator, kernel.make_tensor_maps)
    return MemoryAnalyzer(kernel if isinstance(kernel, Simulator) else simulate(kernel), tuple)
