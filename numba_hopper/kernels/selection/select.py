"""Block-wide radix selection and sorting of distinct, non-negative `int64` keys."""

from typing import Protocol

import numpy as np
from numba import cuda

from numba_hopper import Record, device_function, ptx, unroll, warps
from numba_hopper.kernels.common.aliases import Int, Pointer

RADIX_BITS = 10
BIN_COUNT = 1 << RADIX_BITS
MAX_RANK_SORT_COUNT = 192  # up to this many keys, comparing all pairs is faster than a bitonic sort


class KeyVisitor(Protocol):
    """A record that accumulates keys, and ignores those below `low`."""

    @property
    def low(self) -> Int:
        """The smallest key of interest."""

    def add(self, key: Int) -> None:
        """Accumulate one key."""


class KeySource(Protocol):
    """A record that generates the keys again for each pass, so that they need no storage."""

    def visit(self, visitor: KeyVisitor) -> None:
        """Pass each key from `visitor.low` up to one thread's visitor. The whole block calls it."""


@device_function
def next_block_stride_index(i: Int) -> Int:
    """Advance a block-stride loop. A `range` would need a division to count its iterations."""
    return np.int32(i + cuda.blockDim.x)


class _Histogram(Record):
    """Counts the keys from `high` down to `low`, in bins of `2**shift`."""

    bins: Pointer
    low: Int
    high: Int
    shift: Int

    def add(self, key: Int) -> None:
        if self.low <= key <= self.high:
            ptx.red("add", self.bins.view(np.uint32) + ((self.high - key) >> self.shift), 1, scope="cta")


class _KeyBuffer(Record):
    """Counts the keys from `low` up, and stores the first `capacity` of them."""

    keys: Pointer
    count: Pointer
    low: Int
    capacity: Int

    def add(self, key: Int) -> None:
        if key >= self.low:
            index = ptx.atom("add", self.count, 1, scope="cta")
            if index < self.capacity:
                self.keys[index] = key


@device_function
def _find_threshold_lane(count: Int, initial: Int, k: Int) -> tuple[Int, Int, Int]:
    """Scan `count` across the warp from `initial`, and find the first lane at which the sum reaches `k`.

    Return that lane, its exclusive sum and its inclusive sum.
    """
    total = count
    for level in unroll(5):
        previous = cuda.shfl_up_sync(warps.FULL_MASK, total, 1 << level)
        if warps.lane() >= 1 << level:
            total = np.int32(total + previous)
    lane = np.int32(cuda.popc(np.uint32(cuda.ballot_sync(warps.FULL_MASK, initial + total < k))))
    inclusive = np.int32(initial + cuda.shfl_sync(warps.FULL_MASK, total, lane))
    return lane, np.int32(inclusive - cuda.shfl_sync(warps.FULL_MASK, count, lane)), inclusive


class RadixSelector(Record):
    """Collects a superset of the `k` largest keys. The whole block calls its methods."""

    k: Int
    bins: Pointer
    sums: Pointer  # one for each 32 bins
    count: Pointer

    def select(
        self, source: KeySource, keys: Pointer, capacity: Int, low: Int, high: Int, estimated_count: Int
    ) -> tuple[Int, Int]:
        """Store in `keys` all the keys from a threshold up, and return that threshold and their count.

        The `k` largest lie from `low` to `high`. The range is narrowed until at most `capacity` remain. If
        `estimated_count` is at most `capacity`, the first attempt uses the whole range.
        """
        count, count_above = np.int32(estimated_count), np.int32(0)
        while True:
            while count > capacity:
                low, high, count_above, count = self._narrow_range(source, low, high, count_above)
            count = self._collect_keys(source, keys, capacity, low)
            if count <= capacity:
                return low, count

    def _narrow_range(
        self, source: KeySource, low: Int, high: Int, count_above: Int
    ) -> tuple[Int, Int, Int, Int]:
        """Return the bounds of the k-th key's bin, and the number of keys above it and from it up."""
        lane, shift = warps.lane(), np.int32(max(ptx.bfind(high - low) + 1 - RADIX_BITS, 0))
        i = cuda.threadIdx.x
        while i < BIN_COUNT:
            self.bins[i] = 0
            i = next_block_stride_index(i)
        cuda.syncthreads()
        source.visit(_Histogram(self.bins, low, high, shift))
        cuda.syncthreads()
        i = cuda.threadIdx.x
        while i < BIN_COUNT:
            total = ptx.redux_sync("add", self.bins[i])
            if lane == 0:
                self.sums[i >> 5] = total
            i = next_block_stride_index(i)
        cuda.syncthreads()
        coarse, count_above, _ = _find_threshold_lane(self.sums[lane], count_above, self.k)
        fine, count_above, count = _find_threshold_lane(self.bins[32 * coarse + lane], count_above, self.k)
        cuda.syncthreads()
        high -= (32 * coarse + fine) << shift
        return max(high - ((1 << shift) - 1), low), high, count_above, count

    def _collect_keys(self, source: KeySource, keys: Pointer, capacity: Int, low: Int) -> Int:
        if cuda.threadIdx.x == 0:
            self.count[0] = 0
        cuda.syncthreads()
        source.visit(_KeyBuffer(keys, self.count, low, capacity))
        cuda.syncthreads()
        count = self.count[0]
        cuda.syncthreads()
        return count


@device_function
def make_selector(k: Int) -> RadixSelector:
    """Allocate a selector's shared memory. The block is one-dimensional and consists of whole warps."""
    memory = ptx.ptr(cuda.shared.array(BIN_COUNT + 32 + 1, np.int32))
    return RadixSelector(k, memory, memory + BIN_COUNT, memory + BIN_COUNT + 32)


@device_function
def sort_descending(keys: Pointer, count: Int) -> None:
    """Sort `count` keys in shared memory. The whole block calls it."""
    if count <= min(cuda.blockDim.x, MAX_RANK_SORT_COUNT):
        _sort_by_rank(keys, count)
    else:
        _sort_bitonic(keys, count)


@device_function
def _sort_by_rank(keys: Pointer, count: Int) -> None:
    key, rank = np.int64(0), np.int32(0)
    if cuda.threadIdx.x < count:
        key = keys[cuda.threadIdx.x]
        for i in range(count):
            rank = np.int32(rank + (keys[i] > key))
    cuda.syncthreads()
    if cuda.threadIdx.x < count:
        keys[rank] = key
    cuda.syncthreads()


@device_function
def _sort_bitonic(keys: Pointer, count: Int) -> None:
    """All the network's comparators have the same direction, so it can skip those past `count`."""
    run_length = np.int32(1)
    while run_length < count:
        distance = run_length
        while distance > 0:
            pair = cuda.threadIdx.x
            while pair + (pair & -distance) < count:
                left = np.int32(pair + (pair & -distance))
                right = np.int32(left ^ (2 * run_length - 1 if distance == run_length else distance))
                if right < count:
                    left_key, right_key = keys[left], keys[right]
                    if left_key < right_key:
                        keys[left], keys[right] = right_key, left_key
                pair = next_block_stride_index(pair)
            cuda.syncthreads()
            distance = np.int32(distance >> 1)
        run_length = np.int32(2 * run_length)
