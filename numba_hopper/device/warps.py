"""Thread, warp and warpgroup indices, leader election, and thread groups."""

import numpy as np
from numba import cuda

from numba_hopper import ptx
from numba_hopper.errors import Invalid
from numba_hopper.isa.value_types import Int32, Integer, Number, ScalarType
from numba_hopper.lang import Const, Record, compile_time, device_function, static_assert
from numba_hopper.lang.primitives import unify_type
from numba_hopper.limits import MAX_THREADS_PER_BLOCK, WARP_SIZE, WARPGROUP_SIZE

__all__ = [
    "Block",
    "Warpgroup",
    "block",
    "elect",
    "index",
    "lane",
    "thread",
    "uniform",
    "warpgroup",
    "warpgroup_index",
]

FULL_MASK = 0xFFFFFFFF
FIRST_WARPGROUP_BARRIER = 8


@device_function
def thread() -> Int32:
    """Return this thread's linear index in its block, with x varying fastest."""
    return np.int32(
        (cuda.threadIdx.z * cuda.blockDim.y + cuda.threadIdx.y) * cuda.blockDim.x + cuda.threadIdx.x
    )


@device_function
def lane() -> Integer:
    """Return this thread's lane index in its warp."""
    return cuda.laneid


@compile_time
def _get_shuffle_dtype(dtype: ScalarType) -> ScalarType:
    """Return a type that Numba's shuffles accept, and that preserves all the bits of `dtype`."""
    dtype = np.dtype(dtype)
    if dtype.kind in "biu":
        return np.dtype(np.int64 if dtype.itemsize == 8 else np.int32)
    if dtype not in (np.float32, np.float64):
        raise Invalid(f"value is {dtype}, but must be a bool, an integer, a float32 or a float64")
    return dtype


@device_function
def _broadcast_lane_0(value: Number, dtype: Const[ScalarType]) -> Number:
    return dtype(cuda.shfl_sync(FULL_MASK, _get_shuffle_dtype(dtype)(value), 0))


@device_function
def uniform(value: Number) -> Number:
    """Return lane 0's `value`, which ptxas then knows to be warp-uniform. The whole warp calls it.

    `value` is a bool, any integer, a `float32` or a `float64`.
    """
    typed = unify_type(value, "warp")
    return _broadcast_lane_0(typed, type(typed))


@device_function
def index() -> Integer:
    """Return this warp's index in its block, as a warp-uniform value. The whole warp calls it.

    In a divergent branch, use `warps.thread() >> 5`.
    """
    return _broadcast_lane_0(thread() >> 5, np.int32)


@device_function
def warpgroup_index() -> Integer:
    """Return this warpgroup's index in its block: 0 for threads 0 to 127. The whole warp calls it."""
    return index() >> 2


@device_function
def elect(threads: Const[int]) -> bool:
    """Return true in one of every `threads` consecutive threads, always the same. The whole warp calls it."""
    static_assert(1 <= threads <= MAX_THREADS_PER_BLOCK, "threads must be from 1 to 1024")
    if threads % WARP_SIZE:
        return np.uint32(thread()) % np.uint32(threads) == 0
    return np.uint32(index()) % np.uint32(threads // WARP_SIZE) == 0 and ptx.elect_sync()


class Block(Record):
    """All the threads of the block, as a group.

    Attributes:
        rank: This thread's index in the group.
    """

    rank: int

    def sync(self) -> None:
        """Synchronize the group."""
        cuda.syncthreads()

    def elect(self) -> bool:
        """Return true in one thread of the group, always the same. The whole group calls it."""
        return self.rank < WARP_SIZE and ptx.elect_sync()


class Warpgroup(Record):
    """128 consecutive threads, as a group. They synchronize on named barrier `8 + index`.

    Attributes:
        index: The warpgroup's index in the block.
        warp: The index of this thread's warp in the warpgroup, from 0 to 3.
    """

    index: int
    warp: int

    @property
    def rank(self) -> Integer:
        """This thread's index in the group."""
        return self.warp * WARP_SIZE + lane()

    def sync(self) -> None:
        """Synchronize the group."""
        ptx.bar_sync(FIRST_WARPGROUP_BARRIER + self.index, WARPGROUP_SIZE)

    def elect(self) -> bool:
        """Return true in one thread of the group, always the same. The whole group calls it."""
        return self.warp == 0 and ptx.elect_sync()


@device_function
def block() -> Block:
    """Return the calling thread's block, as a group."""
    return Block(thread())


@device_function
def warpgroup() -> Warpgroup:
    """Return the calling thread's warpgroup, as a group. The whole warp calls it."""
    warp = index()
    return Warpgroup(warp >> 2, warp & 3)
