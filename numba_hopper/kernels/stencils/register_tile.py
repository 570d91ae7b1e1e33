"""A thread's square tile of a grid: in registers, and in its slot of shared memory."""

import numpy as np

from numba_hopper import Const, Record, device_function, ptx, unroll
from numba_hopper.kernels.common.aliases import Array, Int, Pointer, Scalar

SIDE = 8  # the cells along each side of a register tile


class Slot(Record):
    """A thread's `SIDE` lines of `SIDE` cells in shared memory.

    The slots of 32 threads are interleaved in units of 16 bytes. A warp's access is then contiguous, which
    avoids bank conflicts, and coalesces its stores to a remote block.
    """

    start: Pointer

    def get_pointer(self, line: int, i: int) -> Pointer:
        """Return the address of cell `i` of `line`."""
        vector_size = 16 // self.start.dtype.itemsize
        return self.start + (line * SIDE + (i & -vector_size)) * 32 + (i & vector_size - 1)


@device_function
def get_slot_offset(index: int, itemsize: Const[int]) -> Int:
    """Return the byte offset of slot `index`."""
    return np.int32((index & -32) * SIDE * SIDE * itemsize + (index & 31) * 16)


@device_function
def make_slot(shared: Pointer, offset: int) -> Slot:
    """Return the slot at `offset` bytes from `shared`."""
    return Slot((shared.view(np.uint8) + offset).view(shared.dtype))


class Line(Record):
    """A row or a column of a register tile. It moves to and from a slot in vectors of 16 bytes."""

    cells: Array
    first: int
    stride: int

    def load(self, slot: Slot, line: int) -> None:
        """Load the cells from `line` of `slot`."""
        for i in unroll(0, SIDE, 16 // slot.start.dtype.itemsize):
            vector = ptx.ld(slot.get_pointer(line, i), 16 // slot.start.dtype.itemsize)
            for j in unroll(len(vector)):
                self.cells[self.first + (i + j) * self.stride] = vector[j]

    def store(self, slot: Slot, line: int) -> None:
        """Store the cells to `line` of `slot`."""
        for i in unroll(0, SIDE, 16 // slot.start.dtype.itemsize):
            ptx.st(slot.get_pointer(line, i), self._get_vector(i, slot.start.dtype.itemsize))

    def store_remote(self, slot: Slot, line: int, barrier: Pointer, rank: int) -> None:
        """As `store`, in block `rank`. The bytes count toward the transaction count of its `barrier`."""
        remote_slot = Slot(ptx.mapa(slot.start, rank))
        for i in unroll(0, SIDE, 16 // slot.start.dtype.itemsize):
            vector = self._get_vector(i, slot.start.dtype.itemsize)
            ptx.st_async(remote_slot.get_pointer(line, i), vector, ptx.mapa(barrier, rank))

    def _get_vector(self, i: int, itemsize: Const[int]) -> tuple[Scalar, ...]:
        cells, start, step = self.cells, self.first + i * self.stride, self.stride
        if itemsize == 8:
            return cells[start], cells[start + step]
        return cells[start], cells[start + step], cells[start + 2 * step], cells[start + 3 * step]


class RegisterTile(Record):
    """A thread's cells. Rows and columns -1 and `SIDE` are the halo, which holds the neighbors' edges."""

    cells: Array

    def get_row(self, i: int) -> Line:
        """Return row `i`, without its halo cells."""
        return Line(self.cells, _flatten_index(i, 0), 1)

    def get_column(self, j: int) -> Line:
        """Return column `j`, without its halo cells."""
        return Line(self.cells, _flatten_index(0, j), SIDE + 2)

    def __getitem__(self, index: tuple[int, int]) -> Scalar:
        return self.cells[_flatten_index(index[0], index[1])]

    def __setitem__(self, index: tuple[int, int], value: Scalar) -> None:
        self.cells[_flatten_index(index[0], index[1])] = value


@device_function
def _flatten_index(i: int, j: int) -> int:
    return (i + 1) * (SIDE + 2) + j + 1
