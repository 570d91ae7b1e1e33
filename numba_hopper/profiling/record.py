"""`record`: launch a kernel with its timeline marks enabled."""

import itertools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda
from numpy.typing import NDArray

from numba_hopper.errors import Invalid
from numba_hopper.profiling.timeline import Mark, Span, Timeline, build_spans
from numba_hopper.runtime import backends
from numba_hopper.runtime.error_context import error_context
from numba_hopper.runtime.launcher import Launcher
from numba_hopper.runtime.simulate import Simulator, simulate


class _Unconfigured:
    def __call__(self, *args: Any) -> None:
        with error_context("nh.record"):
            raise Invalid("the launch has no grid; write nh.record(kernel)[grid, block](*args)")


class Recorder(_Unconfigured):
    """A kernel that records on the GPU. `launchable` is its variant with the marks compiled in."""

    def __init__(self, kernel: Any, blocks: int, capacity: int) -> None:
        if problem := backends.find_driver_problem():
            raise Invalid(f"{problem}; record nh.simulate(kernel) instead")
        from numba_hopper.lowering import launching
        from numba_hopper.lowering.emitters import timeline

        self._memory = cuda.device_array((blocks, timeline.MAX_WARPS, capacity, 2), np.uint64)
        self._trace_buffer = timeline.TraceBuffer(
            self._memory.device_ctypes_pointer.value, blocks, capacity, []
        )
        if isinstance(kernel, Launcher):
            self.launchable: Any = Launcher(
                launching.clone_dispatcher(kernel.kernel),
                kernel.cluster,
                kernel.programmatic,
                kernel.tensor_maps,
            )
        else:
            self.launchable = launching.clone_dispatcher(kernel)

    def __getitem__(self, configuration: Any) -> Callable[..., Timeline]:
        from numba_hopper.lowering.emitters import timeline

        def launch(*args: Any) -> Timeline:
            self._memory.copy_to_device(np.zeros(self._memory.shape, np.uint64))
            cuda.synchronize()
            with timeline.record_marks(self._trace_buffer):
                self.launchable[configuration](*args)
            cuda.synchronize()
            with error_context("nh.record"):
                return decode_trace(self._memory.copy_to_host(), self._trace_buffer.marks)

        return launch


def decode_trace(buffer: NDArray[np.uint64], marks: list[tuple[str, str]]) -> Timeline:
    """Decode a GPU trace `buffer`, which has a (mark ID, nanosecond clock) pair for each mark."""
    mark_ids, clocks = buffer[..., 0], buffer[..., 1]
    if mark_ids[..., -1].any():
        raise Invalid(
            f"timeline buffer overflow: a warp exceeded capacity={buffer.shape[2]}; "
            "raise capacity=, or record fewer marks"
        )
    # The clock counts from 1970, so subtract in integers: a float64 would round it to 256 ns.
    microseconds = (clocks - clocks[mark_ids > 0].min(initial=np.iinfo(np.uint64).max)) / 1000
    tracks: dict[tuple[int, int], list[Mark]] = {}
    for block, warp, i in np.argwhere(mark_ids).tolist():
        mark = Mark(float(microseconds[block, warp, i]), *marks[mark_ids[block, warp, i] - 1])
        tracks.setdefault((block, warp), []).append(mark)
    return Timeline(tuple(build_spans(tracks)), "microseconds")


def _strip_index(name: str) -> str:
    return re.sub(r"\[\d+\]$", "", name)


class SimulatedRecorder(_Unconfigured):
    """A kernel that records in the simulator."""

    def __init__(self, simulator: Simulator, blocks: int) -> None:
        self._simulator = simulator
        self._blocks = blocks

    def __getitem__(self, configuration: Any) -> Callable[..., Timeline]:
        from numba_hopper.sim.core.trace import Trace

        def launch(*args: Any) -> Timeline:
            trace = Trace()
            self._simulator.configure(configuration, trace)(*args)
            spans = list(
                build_spans({key: [Mark(*mark) for mark in marks] for key, marks in trace.tracks().items()})
            )
            for block, name, start, end in (copy for copy in trace.copies if copy[0] < self._blocks):
                busy_depths = {
                    s.depth for s in spans if s.kind == "copy" and s.block == block and s.end > start
                }
                depth = next(depth for depth in itertools.count() if depth not in busy_depths)
                spans.append(Span(block, "async copies", _strip_index(name), start, end, depth, "copy"))
            for block, name, number, time in trace.phases():
                row = f"{_strip_index(name)} phases"
                spans.append(Span(block, row, f"{name} ends phase {number}", time, time, kind="phase"))
            return Timeline(tuple(span for span in spans if span.block < self._blocks), "logical steps")

        return launch


def record(kernel: Any, *, blocks: int = 2, capacity: int = 4096) -> Recorder | SimulatedRecorder:
    """Enable the `timeline` marks: `record(kernel)[grid, block](*args)` launches and returns a `Timeline`.

    Args:
        kernel: A `@cuda.jit` kernel or an `nh.launcher`, to record the GPU's global timer; or
            `nh.simulate(kernel)`, to record logical time, with waits, copies and mbarrier phases.
        blocks: The number of blocks that record, starting from block 0.
        capacity: The size of each warp's buffer on the GPU, in marks. An overflow raises `LaunchError`.
    """
    with error_context("nh.record"):
        if not all(type(value) is int and value > 0 for value in (blocks, capacity)):
            raise Invalid(
                f"blocks is {blocks!r} and capacity is {capacity!r}, but both must be positive integers"
            )
        if isinstance(kernel, Launcher) and backends.is_simulating():
            kernel = simulate(kernel.kernel, cluster=kernel.cluster, programmatic=kernel.programmatic)
        if isinstance(kernel, Simulator) or backends.is_simulating():
            return SimulatedRecorder(kernel if isinstance(kernel, Simulator) else simulate(kernel), blocks)
        if not (isinstance(kernel, Launcher) or hasattr(kernel, "py_func")):
            raise Invalid(
                f"kernel is {kernel!r}, but must be a @cuda.jit function, or one under "
                "nh.simulate or nh.launcher"
            )
        return Recorder(kernel, blocks, capacity)
