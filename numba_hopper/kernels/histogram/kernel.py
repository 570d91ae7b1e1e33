"""A privatized histogram in shared memory, with counters so narrow that a block has one for every bin.

Up to eight counters share a word, and a value costs one atomic addition to it. The old word tells the thread
whether its counter overflowed, and it then corrects the bin in global memory. At the end the blocks of a
cluster sum their counters through distributed shared memory, so each bin gets one global atomic per cluster.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from numba_hopper import Const, Record, cluster, const, device_function, ptx, registers, unroll, warps
from numba_hopper.kernels.common.aliases import Array, Bool, Int, Kernel, Pointer

LOADS_IN_FLIGHT = 4  # vectors per thread

_NO_BIN = 0xFFFFFFFF


class BlockConfig(NamedTuple):
    """A block's threads, its words of counters, and the slots of its hot-bin cache. All are powers of two."""

    thread_count: int
    word_count: int
    slot_count: int

    def get_shared_bytes(self, counters_per_word: int) -> int:
        """Return the size of the dynamic shared memory."""
        return 4 * self.word_count + 16 if counters_per_word else 0


@device_function
def _fill_words(words: Pointer, count: int, value: int) -> None:
    for i in range(np.int32(4 * cuda.threadIdx.x), np.int32(count), np.int32(4 * cuda.blockDim.x)):
        ptx.st(words + i, (value, value, value, value))


class _HotBinCache(Record):
    """A direct-mapped table that counts overflows for the first bin to claim each slot, usually a hot one.

    It prevents the global atomics of a skewed input from serializing on a few addresses.
    """

    bins: Pointer
    counts: Pointer
    slot_count: Const[int]

    def try_increment(self, bin: int) -> bool:
        """Count one overflow of `bin`, or return False if another bin owns its slot."""
        slot = np.uint32(bin * 0x9E3779B1) // np.uint32(2**32 // self.slot_count)
        owner = ptx.ld(self.bins + slot, sem="relaxed", scope="cta")
        if owner == _NO_BIN:
            owner = ptx.atom_cas(self.bins + slot, _NO_BIN, bin, scope="cta")
        is_hit = (owner == _NO_BIN) | (owner == bin)
        if is_hit:
            ptx.red("add", self.counts + slot, 1, scope="cta")
        return is_hit


class _Counters(Record):
    """The counters of `size` bins from `first_bin` on. An `index` is relative to `first_bin`.

    The bins of one word are `pitch` apart. With no counters per word, every value is an overflow of its bin.
    """

    words: Pointer
    hot_bins: _HotBinCache
    out: Array
    first_bin: Int
    size: Int
    pitch: Const[int]
    counters_per_word: Const[int]

    @property
    def counter_bits(self) -> int:
        return 32 // self.counters_per_word

    def increment(self, bins: Array, count: Const[int]) -> None:
        """Increment those of `count` bins that this block owns. If `count > 1`, the whole warp calls it."""
        if self.counters_per_word <= 1:
            for i in unroll(count):
                if self.counters_per_word == 1:  # the word after the last bin takes the values out of range
                    ptx.red("add", self.words + min(bins[i], self.size), 1, scope="cta")
                elif bins[i] < self.size:
                    self.record_overflow(bins[i])
        elif count == 1:
            self.increment_packed(bins, 1, 1)
        else:
            all_equal = True
            for i in unroll(1, count):
                all_equal &= bins[i] == bins[0]
            if cuda.all_sync(warps.FULL_MASK, all_equal):  # in sorted data, whose atomics contend for a word
                self.increment_packed(bins, 1, count)
            else:
                self.increment_packed(bins, count, 1)

    def increment_packed(self, bins: Array, count: Const[int], amount: Const[int]) -> None:
        old_words, overflowed = registers(count, np.uint32), False
        for i in unroll(count):
            index = np.uint32(bins[i] - self.first_bin)
            word = self.words + (index & self.pitch - 1)
            old_words[i] = ptx.atom("add", word, amount * self.get_unit(index), scope="cta")
            overflowed |= self.overflows(old_words[i], index, amount)
        if overflowed:
            for i in unroll(count):
                index = np.uint32(bins[i] - self.first_bin)
                if self.overflows(old_words[i], index, amount):
                    self.record_overflow(index)
                    self.propagate_carry(old_words[i], index)

    def propagate_carry(self, word: int, index: Int) -> None:
        """Account for the full counters above `index` that its carry made overflow too.

        These bypass the hot-bin cache: in a loop with a compare-and-swap, the warp would not reconverge.
        """
        next_index = np.uint32(index + self.pitch)
        while self.overflows(word, next_index, 1):
            self.apply_overflow(next_index, 1)
            next_index = np.uint32(next_index + self.pitch)

    def get_unit(self, index: Int) -> Int:
        """Return the lowest bit of a bin's counter, or 0 if this block does not own the bin."""
        return ptx.shf("l", 0, index < self.size, np.uint32(index // self.pitch) * self.counter_bits)

    def overflows(self, word: int, index: Int, amount: int) -> Bool:
        remaining = np.uint32(self.get_unit(index) * ((1 << self.counter_bits) - 1) & ~word)
        return remaining < np.uint32(amount * self.get_unit(index))

    def record_overflow(self, index: Int) -> None:
        if not self.hot_bins.try_increment(index):
            self.apply_overflow(index, 1)

    def apply_overflow(self, index: Int, count: int) -> None:
        """Correct `out` for `count` overflows. Each lost `2**counter_bits`, and added 1 to the next bin."""
        if self.counters_per_word == 0:
            self.add_to_output(index, count)
        else:
            self.add_to_output(index, np.int64(count) << self.counter_bits)
            self.add_to_output(index + self.pitch, -np.int64(count))

    def add_to_output(self, index: Int, amount: Int) -> None:
        if index < self.size:
            ptx.red("add", ptx.ptr(self.out, np.uint32(self.first_bin + index)), amount, scope="gpu")

    def flush(self) -> None:
        """Add the remaining counts to `out`. The whole cluster calls it, and each block takes some words."""
        cluster.sync()
        thread, thread_count = cuda.threadIdx.x, cuda.blockDim.x
        for slot in range(thread, np.int32(self.hot_bins.slot_count), thread_count):
            if self.hot_bins.counts[slot]:
                self.apply_overflow(self.hot_bins.bins[slot], self.hot_bins.counts[slot])
        if self.counters_per_word > 0:
            start = np.int32(cluster.rank() * thread_count + thread)
            step = np.int32(cluster.size() * thread_count)
            for index in range(start, np.int32(min(self.size, self.pitch)), step):
                self.flush_word(index)
            cluster.sync()  # no block exits while a remote block reads its counters

    def flush_word(self, index: Int) -> None:
        totals = registers(self.counters_per_word, np.int64)
        for field in unroll(self.counters_per_word):
            totals[field] = 0
        for rank in range(cluster.size()):
            word = ptx.mapa(self.words + index, rank)[0]
            for field in unroll(self.counters_per_word):
                totals[field] += word >> field * self.counter_bits & (1 << self.counter_bits) - 1
        for field in unroll(self.counters_per_word):
            if totals[field]:
                self.add_to_output(index + field * self.pitch, totals[field])


@functools.cache
def make_histogram_kernel(
    dtype: np.dtype[Any], vector_size: int, counters_per_word: int, config: BlockConfig
) -> Kernel:
    """Return the kernel that loads `vector_size` values of type `dtype` at a time.

    The blocks with the same `blockIdx.y` read all the values, and count those of one partition of the bins.
    """
    signed, unsigned = (np.int64, np.uint64) if dtype.itemsize == 8 else (np.int32, np.uint32)
    thread_count, pitch, slot_count = config
    tile_size = LOADS_IN_FLIGHT * thread_count * vector_size

    @device_function
    def count_values(
        counters: _Counters, values: Array, start: Int, count: Const[int], max_value: Array
    ) -> None:
        """Count `count` values from `start` on. `max_value` is unsigned, so it detects negative ones too."""
        bins = registers(count, np.uint32)
        for i in unroll(count):
            value = unsigned(signed(values[start + i]))
            max_value[0] = max(max_value[0], value)
            bins[i] = min(value, unsigned(_NO_BIN))
        counters.increment(bins, count)

    @device_function
    def count_tile(counters: _Counters, x: Array, start: int, max_value: Array) -> None:
        values = registers(LOADS_IN_FLIGHT * vector_size, dtype)
        for i in unroll(LOADS_IN_FLIGHT):
            address = ptx.ptr(x, np.uint64(start + (i * thread_count + cuda.threadIdx.x) * vector_size))
            loaded = ptx.ld(address, vector_size, nc=True, cache="L1::no_allocate")
            for j in unroll(vector_size):
                values[i * vector_size + j] = loaded[j] if vector_size > 1 else loaded
        for i in unroll(0, LOADS_IN_FLIGHT * vector_size, 4):
            count_values(counters, values, i, 4, max_value)

    @cuda.jit(launch_bounds=(thread_count, 1))
    def histogram(out: Array, error_flag: Array, x: Array, first_aligned: int) -> None:
        table, words = cuda.shared.array(const(2 * slot_count), np.uint32), cuda.shared.array(0, np.uint32)
        hot_bins = _HotBinCache(ptx.ptr(table), ptx.ptr(table, slot_count), slot_count)
        first_bin = cuda.blockIdx.y * counters_per_word * pitch
        size = min(out.size - first_bin, counters_per_word * pitch) if counters_per_word else out.size
        counters = _Counters(
            ptx.ptr(words), hot_bins, out, np.uint32(first_bin), np.uint32(size), pitch, counters_per_word
        )
        _fill_words(hot_bins.bins, slot_count, _NO_BIN)
        _fill_words(hot_bins.counts, slot_count, 0)
        if counters_per_word:
            _fill_words(counters.words, min(size, pitch) + 1, 0)
        cuda.syncthreads()

        tile_count, max_value = np.int32((x.size - first_aligned) // tile_size), registers(1, unsigned)
        max_value[0] = 0
        for i in range(cuda.blockIdx.x, tile_count, cuda.gridDim.x):
            count_tile(counters, x, first_aligned + i * tile_size, max_value)
        remainder = np.int32(x.size - tile_count * tile_size)  # the values before and after the tiles
        for i in range(np.int32(cuda.grid(1)), remainder, np.int32(cuda.gridsize(1))):
            count_values(counters, x, i if i < first_aligned else i + tile_count * tile_size, 1, max_value)
        if max_value[0] >= unsigned(out.size):
            if ptx.ptr(error_flag).address == 0:  # in a CUDA graph
                ptx.trap()
            ptx.st(error_flag, max_value[0], sem="relaxed")
        counters.flush()

    return histogram
