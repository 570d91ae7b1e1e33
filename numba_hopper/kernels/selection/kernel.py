"""The top-k kernel: one pass over the row finds each thread's maximum, which excludes nearly all elements.

The k largest elements all belong to the k threads with the largest maxima, the candidates. So the cluster
sends its maxima to its first block, which selects the candidates, reloads their vectors, and selects again.

A key has 32 bits that order the floats, above 31 bits that put the lower index of two equal floats first.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import cuda

from numba_hopper import Record, cluster, device_function, divmod32, ptx, reduce, registers, unroll
from numba_hopper.kernels.common.aliases import Array, Float32, Int, Pointer
from numba_hopper.kernels.rowwise.planning import MAX_THREADS
from numba_hopper.kernels.rowwise.rows import (
    Row,
    RowBatch,
    RowGroup,
    RowOperand,
    ThreadSlice,
    enter_row_group,
)
from numba_hopper.kernels.rowwise.vectors import Vectors, to_float32
from numba_hopper.kernels.selection.select import (
    KeyVisitor,
    make_selector,
    next_block_stride_index,
    sort_descending,
)

STATIC_SHARED_BYTES = 5 * 1024  # an upper bound for the selector, the reducer and the mbarrier
_INT32_MAX = 2**31 - 1


class TopKParams(NamedTuple):
    """The kernel's scalar arguments. The batch's last axis splits each row of `length` into chunks."""

    k: Int
    capacity: Int  # dynamic shared memory holds this many candidates, then max(capacity, group size) keys
    length: int
    is_merge: bool  # whether x holds the chunks' results, and `source_indices` their indices


@device_function
def _to_ordered_int(value: Float32) -> Int:
    """Return an `int32` that sorts as `value` does, with -0 equal to 0, and NaN as the largest."""
    bits = ptx.bitcast(value, np.int32)
    return np.int32(_INT32_MAX if value != value else -(bits & _INT32_MAX) if bits < 0 else bits)


@device_function
def _make_key(ordered: Int, index: Int) -> Int:
    return (np.int64(ordered) + 2**31) << 31 | (_INT32_MAX - index)


@device_function
def _get_value(key: Int) -> Float32:
    ordered = np.int32((key >> 31) - 2**31)
    return ptx.bitcast(np.uint32(-ordered | 2**31 if ordered < 0 else ordered), np.float32)


@device_function
def _get_index(key: Int) -> Int:
    return np.int32(_INT32_MAX - (key & _INT32_MAX))


class _RunningMax(Record):
    """The running maximum as an ordered integer, and the index of the first vector that contains it."""

    state: Array

    def add(self, vector: Vectors, index: Int) -> None:
        maximum = vector[0]
        for j in unroll(1, vector.width):
            maximum = ptx.max(maximum, vector[j], nan=True)
        ordered = _to_ordered_int(maximum)
        if ordered > self.state[0]:
            self.state[0], self.state[1] = ordered, index


class _ThreadMaxima(Record):
    """A `KeySource` of the threads' maxima in shared memory."""

    keys: Pointer
    count: Int

    def visit(self, visitor: KeyVisitor) -> None:
        i = cuda.threadIdx.x
        while i < self.count:
            visitor.add(self.keys[i])
            i = next_block_stride_index(i)


class _ElementFilter(Record):
    """A `VectorVisitor` that passes keys to `visitor`. One comparison with `threshold` rejects most."""

    row: Row
    threshold: Float32
    visitor: KeyVisitor

    def add(self, vector: Vectors, index: Int) -> None:
        mask = np.uint32(0)
        for j in unroll(vector.width):
            mask = np.uint32(mask if vector[j] < self.threshold else mask | 1 << j)
        while mask:
            last = ptx.bfind(mask)
            mask, column = np.uint32(mask ^ 1 << last), self.row.get_column(index) + last
            if 0 <= column < self.row.length:
                value = to_float32(self.row[column], self.row.dtype)
                self.visitor.add(_make_key(_to_ordered_int(value), np.int32(index * vector.width + last)))


class _Candidates(Record):
    """A `KeySource` of all the elements of the `count` threads whose maxima are `maxima`."""

    row: Row
    indices: ThreadSlice
    maxima: Pointer
    count: Int

    def visit(self, visitor: KeyVisitor) -> None:
        """Divide each candidate's vectors among several reader threads."""
        element_filter, step = _ElementFilter(self.row, _get_value(visitor.low), visitor), self.indices.step
        reader_count: Int = max(divmod32(cuda.blockDim.x, self.count)[0], np.int32(1))
        i = cuda.threadIdx.x
        while i < self.count * reader_count:
            candidate, reader = divmod32(i, reader_count)
            v = np.uint32(_get_index(self.maxima[candidate])) // self.row.width
            start = np.int32((v & (step - 1)) + reader * step)
            self.row.visit(
                ThreadSlice(start, self.indices.stop, np.int32(reader_count * step)), element_filter, 2
            )
            i = next_block_stride_index(i)


@device_function
def _find_thread_max(row: Row, indices: ThreadSlice) -> Int:
    """Return the key that the thread's maximum would have at the end of its vector; -1 for no elements."""
    running = _RunningMax(registers(2, np.int32))
    running.state[0], running.state[1] = -(2**31), 0
    row.visit(indices, running)
    return (
        _make_key(running.state[0], (running.state[1] + 1) * row.width - 1)
        if indices.start < indices.stop
        else -1
    )


@device_function
def _gather_maxima(group: RowGroup, row: Row, indices: ThreadSlice, maxima: Pointer) -> None:
    """Fill `maxima` in the cluster's first block, in the order of the threads' first vectors."""
    barrier = cuda.shared.array(1, np.uint64)
    if cluster.size() > 1:
        if group.rank == 0:
            ptx.mbarrier_init(barrier, 1)
            ptx.mbarrier_arrive_expect_tx(barrier, 8 * (group.size - cuda.blockDim.x))
            ptx.fence_mbarrier_init()
        cluster.arrive(sem="relaxed")
    key = _find_thread_max(row, indices)
    if cluster.size() > 1:
        cluster.wait()
    if cluster.rank() > 0:
        ptx.st_async(ptx.mapa(maxima + indices.start, 0), key, ptx.mapa(barrier, 0))
    else:
        maxima[indices.start] = key
        cuda.syncthreads()
        if cluster.size() > 1:
            ptx.mbarrier_wait_parity(barrier, 0)


@device_function
def _find_bounds(maxima: _ThreadMaxima) -> tuple[Int, Int]:
    """Return a lower and an upper bound of the keys in `maxima`."""
    low, high = np.uint32(2**32 - 1), np.uint32(0)
    i = cuda.threadIdx.x
    while i < maxima.count:
        value_bits = np.uint32(maxima.keys[i] >> 31)
        low, high = min(low, value_bits), max(high, value_bits)
        i = next_block_stride_index(i)
    low, high = reduce.block().reduce((low, high), ("min", "max"))
    return np.int64(low) << 31, np.int64(high) << 31 | _INT32_MAX


@device_function
def _select_elements(
    row: Row, indices: ThreadSlice, keys: Pointer, candidates: Pointer, k: int, capacity: int
) -> None:
    """Replace the threads' maxima in `keys` by the sorted keys of the row's largest elements."""
    selector, maxima = make_selector(k), _ThreadMaxima(keys, min(indices.step, indices.stop))
    low, high = _find_bounds(maxima)
    low, count = selector.select(maxima, candidates, np.int32(k + (k >> 2) + 8), low, high, maxima.count)
    if count < k:  # every thread is a candidate, and no element is excluded
        low = _make_key(_to_ordered_int(np.float32(-math.inf)), _INT32_MAX)
    _, count = selector.select(_Candidates(row, indices, candidates, count), keys, capacity, low, high, 0)
    sort_descending(keys, count)


@cuda.jit(launch_bounds=(MAX_THREADS, 2))
def topk_kernel(
    batch: RowBatch,
    x: RowOperand,
    source_indices: RowOperand,
    values: RowOperand,
    indices: RowOperand,
    params: TopKParams,
) -> None:
    """A row group is a whole block or cluster, and its size is a power of two."""
    group = enter_row_group(batch)
    start = group.index[len(batch.shape) - 1] * batch.length
    row = group.truncate(params.length - start).get_row(x, "-inf")
    thread_slice = group.get_slice(row)
    candidates = ptx.ptr(cuda.shared.array(0, np.int64))
    keys = candidates + params.capacity
    _gather_maxima(group, row, thread_slice, keys)
    if cluster.rank() > 0:
        return
    _select_elements(row, thread_slice, keys, candidates, params.k, params.capacity)
    i = cuda.threadIdx.x
    while i < params.k:
        column = _get_index(keys[i]) - row.skew
        group.get_pointer(values)[i * values.stride] = row[column]
        index = group.get_pointer(source_indices)[column] if params.is_merge else start + column
        group.get_pointer(indices)[i * indices.stride] = index
        i = next_block_stride_index(i)
