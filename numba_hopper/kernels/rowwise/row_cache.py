"""Caching a row in dynamic shared memory between the reduction pass and the output pass."""

from typing import Protocol

import numpy as np
from numba import cuda

from numba_hopper import Record, device_function, ptx, registers, unroll, warps
from numba_hopper.kernels.common.aliases import Float32, Int, Pointer
from numba_hopper.kernels.rowwise.rows import LOADS_IN_FLIGHT, Row, ThreadSlice, VectorVisitor, Window
from numba_hopper.kernels.rowwise.vectors import VECTOR_BYTES, Vectors


class ElementFunction(Protocol):
    """A record that computes an output element from an input element."""

    def apply(self, x: Float32) -> Float32:
        """Return the output for `x`."""


class PrefetchBuffer(Record):
    """The vectors of a second row, loaded before the output pass of a `SmemRowCache` needs them.

    The next few are in registers. The later ones, up to `stop`, are `slot_offset` words past the cache's.
    """

    window: Window
    stop: Int
    slot_offset: Int

    def advance(self, i: int, v: Int, slot: Pointer) -> None:
        """Refill the window's entry `i`, which held vector `v`. The cache has its vector `v` in `slot`."""
        window = self.window
        next_index = np.int32(v + window.count * window.indices.step)
        if next_index < self.stop:
            window.vectors.get_vector(i).load(slot + self.slot_offset)
        elif next_index < window.indices.stop:
            window.row.load(next_index, window.vectors.get_vector(i))


class SmemRowCache(Record):
    """A thread's vectors of a row in shared memory. Those that do not fit are loaded in both passes.

    A thread reads only what it copied itself, so no barrier is needed.
    """

    row: Row
    indices: ThreadSlice
    stop: Int  # the vectors before this index are cached
    slots: Pointer
    pitch: Int  # the words between a thread's consecutive slots

    def visit(self, visitor: VectorVisitor) -> None:
        """Wait for the copies, and then do as `Row.visit`."""
        vector, v, slot = self.row.make_vectors(1), self.indices.start, self.slots
        ptx.cp_async_wait_all()
        while v < self.stop:
            vector.load(slot)
            visitor.add(vector, v)
            v, slot = np.int32(v + self.indices.step), slot + self.pitch
        self.row.visit(ThreadSlice(v, self.indices.stop, self.indices.step), visitor)

    def store(self, out: Row, function: ElementFunction, weights: PrefetchBuffer | None = None) -> None:
        """After `visit`, store `function.apply(x)` for each element, multiplied by `weights` if given."""
        indices, first, slot = self.indices, self.indices.start, self.slots
        vector, values = self.row.make_vectors(1), registers(self.row.width, np.float32)
        count = 1 if weights is None else weights.window.count
        while first < indices.stop:
            for i in unroll(count):
                v = np.int32(first + i * indices.step)
                if v < indices.stop:
                    self._reload(v, slot + i * self.pitch, vector)
                    for j in unroll(self.row.width):
                        values[j] = function.apply(vector[j])
                        if weights is not None:
                            values[j] *= weights.window.vectors.get_vector(i)[j]
                    vector.pack(values)
                    out.store(v, vector)
                    if weights is not None:
                        weights.advance(i, v, slot + i * self.pitch)
            first, slot = np.int32(first + count * indices.step), slot + count * self.pitch

    def _reload(self, v: Int, slot: Pointer, vector: Vectors) -> None:
        if v < self.stop:
            vector.load(slot)
        else:
            self.row.prefetch(
                min(np.int32(v + LOADS_IN_FLIGHT * self.indices.step), np.int32(self.indices.stop - 1))
            )
            self.row.load(v, vector)


@device_function
def cache_row(row: Row, indices: ThreadSlice, capacity: Int, first_slot: Int = 0) -> SmemRowCache:
    """Start copying up to `capacity` vectors to this thread's slots, from `first_slot` on."""
    pitch = np.int32(4 * cuda.blockDim.x * cuda.blockDim.y)
    slots = ptx.ptr(cuda.shared.array(0, np.uint32, alignment=16)) + 4 * warps.thread() + first_slot * pitch
    stop = min(indices.stop, np.int32(indices.start + capacity * indices.step))
    v, slot, has_partial = indices.start, slots, False
    while v < stop:
        if row.is_full(v):
            ptx.cp_async(slot, row.get_address(v), VECTOR_BYTES, prefetch="L2::256B")
        else:
            row.prefetch(v)
            has_partial = True
        v, slot = np.int32(v + indices.step), slot + pitch
    vector, v, slot = row.make_vectors(1), indices.start, slots
    while has_partial and v < stop:  # these copies are synchronous, so they follow all the asynchronous ones
        if not row.is_full(v):
            row.load(v, vector)
            vector.store(slot)
        v, slot = np.int32(v + indices.step), slot + pitch
    return SmemRowCache(row, indices, stop, slots, pitch)
