"""A batch of blocks that run together, and what the interpreter needs of its memory and synchronization."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from numba_hopper.isa.launches import Dim3
from numba_hopper.limits import WARP_SIZE, WARPGROUP_SIZE
from numba_hopper.sim.core.numbers import Int32
from numba_hopper.sim.core.threads import Launch
from numba_hopper.sim.vectorized.lanes import FallbackRequired, Lanes, Mask, get_lanes, pack_mask
from numba_hopper.sim.vectorized.program import Operation


class Frame:
    """A call of `function` by a group of lanes. Groups share their callers' frames, which never change.

    Attributes:
        pc: The index of the next operation.
        caller_pcs: The index of the call in each of the callers, outermost first.
    """

    __slots__ = ("caller", "caller_pcs", "function", "operations", "pc", "stack", "variables")
    function: Any  # a `FunctionType`, which mypy would bind as a method
    operations: Sequence[Operation]
    pc: int
    variables: list[Any]
    stack: list[Any]
    caller: "Frame | None"
    caller_pcs: tuple[int, ...]

    def copy(self) -> "Frame":
        """Return a frame in the same state that can run independently."""
        frame = Frame()
        frame.function, frame.operations, frame.pc = self.function, self.operations, self.pc
        frame.caller, frame.caller_pcs = self.caller, self.caller_pcs
        frame.variables, frame.stack = self.variables.copy(), self.stack.copy()
        return frame

    @property
    def offset(self) -> int:
        """The bytecode offset of the operation that is executing."""
        return self.operations[self.pc - 1].offset


class Wait:
    """The result of an operation that blocks. `frame` is where its lanes continue."""

    def __init__(self, frame: Frame, mask: Mask) -> None:
        self.frame = frame
        self.mask = mask


class ThreadRequired(FallbackRequired):
    """A function that was called once for a group depends on the calling thread."""


class ConvergenceRequired(Exception):
    """An instruction needs whole warpgroups, and only the running lanes in `mask` form some."""

    def __init__(self, mask: Mask) -> None:
        self.mask = mask


class _AbsentThread:
    """`current.thread` while the interpreter runs. It has only the launch's constants."""

    __slots__ = ("launch",)

    def __init__(self, launch: Any) -> None:
        self.launch = launch

    def __getattr__(self, name: str) -> NoReturn:
        raise ThreadRequired


class _LaunchConstants(SimpleNamespace):
    def __getattr__(self, name: str) -> NoReturn:
        raise ThreadRequired


def get_block_stride(launch: Launch, has_warpgroups: bool) -> int:
    """Return the number of lanes for each block: its threads, padded to whole warps or warpgroups."""
    thread_count = math.prod(launch.block)
    return thread_count + -thread_count % (
        WARPGROUP_SIZE if has_warpgroups and thread_count > WARPGROUP_SIZE else WARP_SIZE
    )


def _make_index_vectors(positions: Any, rows: Any) -> list[Any]:
    """Return the x, y and z of each lane, which has the position in its entry of `rows`."""
    axes = np.asarray(positions, np.int32).T
    return [axis[rows] if axis.min() < axis.max() else Int32(int(axis[0])) for axis in axes]


class Batch:
    """The blocks at `positions`. Subclasses implement their memory and their synchronization.

    Attributes:
        width: The length of a vector. Block `i` starts at lane `i * block_stride`.
        lanes: The running group's lanes, and `frame` its innermost frame.
        resumed: The groups whose blocking operation has finished: their frame, mask and result.
        idle_count: A measure of the work since memory last changed, to detect infinite loops.
        fence_epochs: For each lane, 1 plus its `wgmma_fence_count`.
        loaded_words: The vector form of `LoadedWords`: the mask, file, address and values of each load.
    """

    frame: Frame

    def __init__(self, launch: Launch, positions: Sequence[Dim3] | Any, block_stride: int) -> None:
        self.launch = launch
        self.block_stride = block_stride
        self.block_count = len(positions)
        self.width = self.block_count * self.block_stride
        self.block_numbers, self.slots = divmod(np.arange(self.width), self.block_stride)
        thread_count = math.prod(launch.block)
        thread_positions = np.transpose(
            np.unravel_index(np.arange(block_stride) % thread_count, launch.block, "F")
        )
        self.thread_index = _make_index_vectors(thread_positions, self.slots)
        self.block_index = _make_index_vectors(positions, self.block_numbers)
        self.lane_index = (self.slots % WARP_SIZE).astype(np.int32)
        self.lanes: Lanes = get_lanes(pack_mask(self.slots < thread_count), self.width)
        self.resumed: list[tuple[Frame, Mask, Any]] = []
        self.idle_count = 0
        self.fence_epochs = np.ones(self.width, np.int32)
        self.loaded_words: deque[tuple[Mask, Any, Any, Any]] = deque(maxlen=32)
        names = "arch", "grid", "block", "cluster", "grid_size", "block_size"
        self.absent_thread: Any = _AbsentThread(_LaunchConstants(**{n: getattr(launch, n) for n in names}))

    def load(self, base: Any, addresses: Any) -> Any:
        """Load from the memory of the reference `base`. `addresses` has one for each running lane."""
        raise NotImplementedError

    def store(self, base: Any, addresses: Any, values: Any) -> Any:
        """Store `values`, which have the type of `base`. Otherwise as `load`."""
        raise NotImplementedError

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Call a function of the simulator that uses the state of a thread or a block."""
        raise NotImplementedError

    def synchronize_warps(self) -> None:
        """Order the lanes of each running warp, which are all in the group, without making writes visible."""

    def exit_lanes(self) -> None:
        """End the running lanes' threads."""

    def unblock(self) -> bool:
        """Add to `resumed`, when no group is ready. Return False if all the threads have exited."""
        raise NotImplementedError
