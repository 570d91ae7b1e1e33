"""Vectorized access to a row in global memory by a group of threads.

A row group is part of a warp, a block or a cluster. The launch configuration decides which, so one compiled
kernel serves every row length. Vectors start at 16-byte boundaries of memory, wherever the row starts. Those
that cross an end of the row, and those of an operand that is strided or aligned differently, use narrower
accesses.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numba import cuda

from numba_hopper import Const, Record, cluster, compile_time, device_function, ptx, reduce, registers, unroll
from numba_hopper.kernels.common.aliases import Array, Bool, DType, Int, Pointer, Scalar
from numba_hopper.kernels.rowwise.vectors import VECTOR_BYTES, Vectors

LOADS_IN_FLIGHT = 4  # vectors per thread
_GLOBAL_CACHE_POLICY: Any = "L1::evict_normal"  # the default; naming it marks an address as global


class RowBatch(NamedTuple):
    """The leading axes that remain after merging, their product, and the length of a row."""

    shape: tuple[int, ...]
    row_count: int
    length: int


class RowOperand(NamedTuple):
    """An array of rows, within the flat `memory` that it spans. Offsets and strides count elements."""

    memory: Array
    offset: int
    batch_strides: tuple[int, ...]
    stride: int  # along a row


class VectorVisitor(Protocol):
    """A record that accumulates the vectors of a row."""

    def add(self, vector: Vectors, index: Int) -> None:
        """Accumulate the row's vector number `index`."""


@compile_time
def _get_unsigned_type(dtype: DType) -> DType:
    return np.dtype(f"u{np.dtype(dtype).itemsize}")


@compile_time
def _get_float_bits(number: str, dtype: DType) -> int:
    return int(np.array(float(number), dtype).view(_get_unsigned_type(dtype)))


@compile_time
def _log2(power: int) -> int:
    return power.bit_length() - 1


class ThreadSlice(Record):
    """The indices of a thread's vectors in a row: `range(start, stop, step)`."""

    start: Int
    stop: Int
    step: Int


class Row(Record):
    """A row in global memory. Vector `v` starts at column `v * width - skew`; padding has `fill_bits`."""

    start: Pointer
    stride: Int
    length: Int
    skew: Int
    origin: Pointer  # to vector 0
    first_full: Int  # the `full_count` vectors from this one on are aligned and inside the row
    full_count: Int
    dtype: Const[DType]
    width: Const[int]
    fill_bits: Const[int]

    def __getitem__(self, column: Int) -> Scalar:
        return self.start[column * self.stride]

    def __setitem__(self, column: Int, value: Scalar) -> None:
        self.start[column * self.stride] = value

    def make_vectors(self, count: Const[int]) -> Vectors:
        """Allocate registers for `count` of the row's vectors."""
        words = registers(count * self.width * self.dtype.itemsize // 4, np.uint32)
        return Vectors(ptx.ptr(words), self.dtype, self.width)

    def get_column(self, v: Int) -> Int:
        """Return the first column of vector `v`."""
        return np.int64(v) * self.width - self.skew

    def is_full(self, v: Int) -> bool:
        """Return whether vector `v` takes a single access, at `get_address(v)`."""
        return np.uint32(v - self.first_full) < self.full_count

    def get_address(self, v: Int) -> Pointer:
        """Return a pointer to the words of a full vector."""
        return (self.origin + np.int64(v) * self.width).view(np.uint32)

    def _get_elements(self, v: Int) -> tuple[Pointer, Int]:
        """Return a pointer to the bits of a vector's first element, and a mask of those inside the row."""
        column = self.get_column(v)
        mask = ptx.bmsk(0, min(self.length - column, self.width)) & ptx.bmsk(max(-column, 0), self.width)
        return self.start.view(_get_unsigned_type(self.dtype)) + column * self.stride, np.uint32(mask)

    def prefetch(self, v: Int) -> None:
        """Prefetch vector `v` into L2."""
        ptx.prefetch(self.start + max(self.get_column(v), 0) * self.stride)

    def load(self, v: Int, vector: Vectors) -> None:
        """Load vector `v`."""
        if self.is_full(v):
            vector.load(self.get_address(v), _GLOBAL_CACHE_POLICY)
        elif self.stride == 1 and v > 0 and self.get_column(v) + self.width + 2 <= self.length:
            vector.load_unaligned(self.origin + np.int64(v) * self.width)
        else:
            self._gather(v, vector)

    def _gather(self, v: Int, vector: Vectors) -> None:
        element, mask = self._get_elements(v)
        bits = registers(self.width, np.uint32)
        for j in unroll(self.width):
            bits[j] = self.fill_bits
            if np.uint32(mask & (1 << j)):
                bits[j] = element[0]
            element += self.stride
        for i in unroll(vector.word_count):
            vector.words[i] = bits[i] if self.dtype.itemsize == 4 else bits[2 * i] | bits[2 * i + 1] << 16

    def store(self, v: Int, vector: Vectors) -> None:
        """Store the part of vector `v` that is inside the row."""
        if self.is_full(v):
            vector.store(self.get_address(v), _GLOBAL_CACHE_POLICY)
            return
        element, mask = self._get_elements(v)
        for j in unroll(self.width):
            if np.uint32(mask & (1 << j)):
                word = vector.words[j * self.dtype.itemsize // 4]
                element[0] = word >> (8 * j * self.dtype.itemsize % 32)
            element += self.stride

    def make_window(self, indices: ThreadSlice, count: Const[int]) -> "Window":
        """Allocate registers for `count` consecutive vectors of `indices`."""
        return Window(self, indices, self.make_vectors(count), count)

    def visit(
        self, indices: ThreadSlice, visitor: VectorVisitor, count: Const[int] = LOADS_IN_FLIGHT
    ) -> None:
        """Pass each vector of `indices` to `visitor`, in order, loading `count` at a time."""
        window, first = self.make_window(indices, count), indices.start
        while first < indices.stop:
            window.load(first)
            for i in unroll(count):
                v = np.int32(first + i * indices.step)
                if v < indices.stop:
                    visitor.add(window.vectors.get_vector(i), v)
            first = np.int32(first + count * indices.step)


class Window(Record):
    """Consecutive vectors of a thread's slice, whose loads are in flight together."""

    row: Row
    indices: ThreadSlice
    vectors: Vectors
    count: Const[int]

    def load(self, first: Int) -> None:
        """Load the vectors from index `first` on, up to the end of the slice."""
        for i in unroll(self.count):
            v = np.int32(first + i * self.indices.step)
            if v < self.indices.stop:
                self.row.load(v, self.vectors.get_vector(i))


class RowGroup(Record):
    """The threads that process one row, and the calling thread's rank among them."""

    index: Array  # the row's index on each leading axis
    active: Bool  # false for the last block's excess groups, which get the last row and no vectors
    rank: Int
    size: Int
    length: Int

    def truncate(self, length: Int) -> "RowGroup":
        """Return the same group, on at most the first `length` elements of its row."""
        return RowGroup(self.index, self.active, self.rank, self.size, min(self.length, length))

    def get_pointer(self, operand: RowOperand) -> Pointer:
        """Return the address of the group's row in `operand`."""
        offset = operand.offset
        for axis in unroll(len(operand.batch_strides)):
            offset += self.index[axis] * operand.batch_strides[axis]
        return ptx.ptr(operand.memory) + offset

    def get_row(self, operand: RowOperand, fill: Const[str] = "0", *, like: Row | None = None) -> Row:
        """Return the group's row in `operand`, with its own vector boundaries or with those of `like`."""
        return self._make_row(self.get_pointer(operand), operand.stride, fill, like)

    def _make_row(self, start: Pointer, stride: Int, fill: Const[str], like: Row | None) -> Row:
        if like is None:
            width = VECTOR_BYTES // start.dtype.itemsize
            skew = np.int32(start.address >> _log2(start.dtype.itemsize) & (width - 1) if stride == 1 else 0)
        else:
            width, skew = like.width, like.skew
        origin, alignment = start - skew, min(width * start.dtype.itemsize, VECTOR_BYTES)
        aligned = stride == 1 and origin.address & (alignment - 1) == 0
        first: Int = np.int32(skew > 0)
        full_count = np.uint32(max(np.int32(self.length + skew >> _log2(width)) - first, 0) if aligned else 0)
        bits = _get_float_bits(fill, start.dtype)
        return Row(start, stride, self.length, skew, origin, first, full_count, start.dtype, width, bits)

    def get_slice(self, row: Row) -> ThreadSlice:
        """Return this thread's vectors of `row`, rotated so that a warp accesses whole cache lines."""
        first = np.int32(self.rank - (row.start.address >> 4 & 7 if self.size >= 32 else 0))
        stop = row.length + row.skew + row.width - 1 >> _log2(row.width) if self.active else 0
        return ThreadSlice(np.int32(first + self.size if first < 0 else first), np.int32(stop), self.size)

    def all_reduce(self, reducer: reduce.ClusterReducer, value: Any, op: Any) -> Any:
        """Reduce `value` across the group, as `nh.reduce` does. A group above a warp uses `reducer`."""
        if self.size <= 32:
            return reduce.warp(value, op, self.size)
        return reducer.reduce(value, op)


@device_function
def enter_row_group(batch: RowBatch) -> RowGroup:
    """Return this thread's group, after waiting for the previous kernel and triggering the next one (PDL).

    A group extends along x, across the blocks of a cluster. A block has one group for each y.
    """
    row_index = np.int64(ptx.clusterid()) * cuda.blockDim.y + cuda.threadIdx.y
    index, rest = registers(len(batch.shape), np.int64), min(row_index, batch.row_count - 1)
    for axis in unroll(len(batch.shape) - 1, 0, -1):
        outer, inner = divmod(np.uint64(rest), np.uint64(batch.shape[axis]))
        rest, index[axis] = np.int64(outer), inner
    index[0] = rest
    rank = np.int32(cluster.rank() * cuda.blockDim.x + cuda.threadIdx.x)
    ptx.griddepcontrol_wait()
    ptx.griddepcontrol_launch_dependents()
    return RowGroup(
        index, row_index < batch.row_count, rank, np.int32(cluster.size() * cuda.blockDim.x), batch.length
    )
