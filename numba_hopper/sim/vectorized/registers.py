"""The registers and local memory of all the lanes of a batch: the vector form of `LocalBuffer`."""

from typing import Any

import numpy as np

from numba_hopper.lang import cdiv
from numba_hopper.sim.core.numbers import NumberType, UInt32
from numba_hopper.sim.core.threads import current
from numba_hopper.sim.memory.buffers import Buffer, InFlight, LocalBuffer
from numba_hopper.sim.sanitizer.accesses import AGENT, EPOCH, MODE
from numba_hopper.sim.vectorized.lanes import Lanes, require
from numba_hopper.sim.vectorized.values import rebase_reference
from numba_hopper.sim.vectorized.vectors import Vector


class RegisterFile(Buffer):
    """One allocation in each lane. Its `raw` is empty, so the scalar engine's accessors cannot use it.

    Attributes:
        data: A row of bytes for each lane.
        states: For each cell of `granularity` bytes and each lane: 0 if it is uninitialized, the lane's fence
            epoch at its last access, or a negative state from `InFlightTable`.
    """

    space = "local"

    def __init__(self, count: int, granularity: int, width: int) -> None:
        super().__init__(b"", 0, "a local array")
        self.stop, self.granularity = count * granularity, granularity
        self.data = np.zeros((width, cdiv(self.stop, 8) * 8), np.uint8)
        self.states = np.zeros((count, width), np.int32)

    def record_access(self, batch: Any, addresses: Any, size: int, is_read: bool) -> None:
        """Check and record an ordinary access of `size` bytes by each running lane."""
        lanes: Lanes = batch.lanes
        require(size >= self.granularity or is_read)
        columns = lanes.indices if type(addresses) is Vector else lanes.selection
        for offset in range(0, size, self.granularity):
            cells = (addresses + offset) // self.granularity, columns
            states = self.states[cells]
            new_states = batch.fence_epochs[lanes.selection]
            if (lowest := states[states.argmin()]) <= 0:
                require(not is_read or states.all())
                if lowest < 0:
                    is_pending = batch.in_flight.find_pending(states, lanes.indices, is_read)
                    new_states = np.where(is_pending, states, new_states)
            self.states[cells] = new_states

    def get_elements(self, number_type: NumberType) -> Any:
        """Return `data` as a row of numbers for each lane."""
        return self.data.view(number_type.dtype)


class InFlightTable:
    """Numbers a batch's `InFlight` marks with negative states, for `RegisterFile.states`."""

    def __init__(self, threads: Any) -> None:
        self._threads = threads
        self._states: dict[tuple[Any, ...], int] = {}
        self._marks: list[InFlight] = []
        self._completed = np.zeros(len(threads), np.int32)  # the state that each lane last found complete

    def get_state(self, mark: InFlight) -> int:
        """Return the state for `mark`, and for all those that complete with it."""
        key = mark.access[AGENT], mark.access[EPOCH], mark.access[MODE].action, mark.shape
        if key not in self._states:
            self._states[key] = ~len(self._marks)
            self._marks.append(mark)
        return self._states[key]

    def get_mark(self, state: int) -> InFlight:
        """Invert `get_state`."""
        return self._marks[~state]

    def find_pending(self, states: Any, indices: Any, is_read: bool) -> Any:
        """Return which lanes in `indices` have not waited for their `states`. Only two reads may overlap."""
        is_pending = (states < 0) & (states != self._completed[indices])
        for position in is_pending.nonzero()[0].tolist():
            access, index = self._marks[~states.item(position)].access, indices.item(position)
            if self._threads[index].is_ordered_after(access[AGENT], access[EPOCH]):
                is_pending[position], self._completed[index] = False, states[position]
            else:
                require(is_read and access[MODE].action == "read")
        return is_pending


def call_with_registers(
    batch: Any, call: Any, operands: dict[int, tuple[Any, int]], lane: int, values: tuple[Any, ...]
) -> Any:
    """Call an instruction's plan in the running thread, which is `lane`, on `LocalBuffer`s.

    `operands` has a reference into a `RegisterFile` and a size for some positions in `values`. The buffers
    share the file's data, and the states of those bytes are converted before and after.
    """
    table, arguments, buffers = batch.in_flight, list(values), {}
    current.thread.wgmma_fence_count = batch.fence_epochs.item(lane) - 1
    for position, (pointer, size) in operands.items():
        file: Any = pointer.buffer
        buffer = LocalBuffer(file.stop, file.granularity)
        buffer.raw, cells = file.data[lane, : file.stop].data, buffer.get_cells(pointer.addr, size)
        states = file.states[cells, lane]
        buffer.register_states[cells] = [
            state - 1 if state > 0 else table.get_mark(state) if state else None for state in states.tolist()
        ]
        arguments[position] = rebase_reference(pointer, buffer, pointer.addr)
        buffers[buffer] = cells, states
    result = call(arguments)
    for buffer, (cells, states) in buffers.items():
        states[:] = [
            mark + 1 if type(mark) is int else table.get_state(mark) if mark else 0
            for mark in buffer.register_states[cells]
        ]
    return result


def load_registers(batch: Any, file: RegisterFile, addresses: Any, number_type: NumberType) -> Any:
    """Return the vector at `addresses`: one for all the running lanes, or an array with one for each."""
    file.record_access(batch, addresses, number_type.itemsize, is_read=True)
    elements, columns = file.get_elements(number_type), addresses // number_type.itemsize
    if type(addresses) is Vector:
        values = batch.lanes.expand(elements[batch.lanes.indices, columns])
    else:
        values = elements[:, columns].copy()
    if number_type is UInt32:
        batch.loaded_words.append((batch.lanes.mask, file, addresses, values))
    return values


def store_registers(
    batch: Any, file: RegisterFile, addresses: Any, number_type: NumberType, values: Any
) -> None:
    """Store `values`, which has an element for each running lane. `addresses` is as for `load_registers`."""
    file.record_access(batch, addresses, number_type.itemsize, is_read=False)
    rows = batch.lanes.indices if type(addresses) is Vector else batch.lanes.selection
    file.get_elements(number_type)[rows, addresses // number_type.itemsize] = values
