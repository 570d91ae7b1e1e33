"""`wgmma` on accumulators in a `RegisterFile`. The product and its shared memory accesses are the model's."""

from typing import Any

import numpy as np

from numba_hopper.lang import cdiv
from numba_hopper.limits import WARPGROUP_SIZE
from numba_hopper.sim.models import wgmma
from numba_hopper.sim.vectorized import instructions
from numba_hopper.sim.vectorized.lanes import require
from numba_hopper.sim.vectorized.registers import RegisterFile
from numba_hopper.sim.vectorized.scheduler import Request
from numba_hopper.sim.vectorized.values import split_reference
from numba_hopper.sim.vectorized.vectors import Vector

_FULL_MASK = (1 << WARPGROUP_SIZE) - 1


def _get_uniform(vector: Any) -> Any:
    require(not np.count_nonzero(vector != vector[0]))
    return vector.item(0)


def execute_mma(batch: Any, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Execute `ptx.wgmma_mma_async` in the running warpgroups of a `ThreadBatch`."""
    batch.require_full_warpgroups()
    form = instructions.get_plan(batch, function, args, keywords).form
    operands = instructions.convert_operands(batch, function, form, args, keywords)
    (base, offsets), size = split_reference(operands["d"]), form.inputs["d"].nbytes
    file, a, metadata = base.buffer, operands["a"], operands.get("metadata")
    require(type(file) is RegisterFile)
    words = np.stack(a, axis=1) if type(a) is tuple else None
    changed = ~batch.idle_since_mma

    def execute(first: int) -> None:
        rows = slice(first, first + WARPGROUP_SIZE)
        address = base.addr + (_get_uniform(offsets[rows]) if type(offsets) is Vector else 0)
        descriptors = None if words is not None else _get_uniform(a[rows]), _get_uniform(operands["b"][rows])
        mma = wgmma.make_mma_operands(form, *descriptors, _get_uniform(operands["scale_d"][rows]))
        file.check(address, size, max(4, file.granularity))
        states = file.states[address // file.granularity : (address + size) // file.granularity, rows]
        _check_accumulator(batch, states, rows, (address, size), mma.scale_d)
        accumulators = file.data[rows, address : address + size]
        collective = batch.make_collective(first, WARPGROUP_SIZE)
        accumulators[:], access = wgmma.multiply(
            collective,
            mma,
            base.dtype.dtype,
            accumulators,
            None if words is None else words[rows],
            None if metadata is None else metadata[rows].tolist(),
        )
        if changed >> first & _FULL_MASK:
            collective.synchronize()
        a_mark, mark = wgmma.make_marks(access, address, size)
        states[:] = batch.in_flight.get_state(mark)
        if words is not None:
            _mark_a_registers(batch, rows, words[rows], batch.in_flight.get_state(a_mark))

    firsts = [first for first, _ in batch.lanes.split(WARPGROUP_SIZE)]
    masks = [_FULL_MASK << first for first in firsts]
    threads = batch.threads[firsts].tolist()
    result = batch.run_request(Request(execute, threads, [(first,) for first in firsts], batch.lanes, masks))
    batch.idle_since_mma |= batch.lanes.mask
    if words is not None:
        batch.loaded_words.append((batch.lanes.mask, None, None, None))
    return result


def _mark_a_registers(batch: Any, rows: slice, words: Any, state: int) -> None:
    """The vector form of the model's `_mark_a_registers`. An entry without a file is an earlier MMA."""
    mask, history = _FULL_MASK << rows.start, batch.loaded_words
    loads = [load for load in history if load[0] & mask][-4:]
    require(
        all(load[0] & mask == mask for load in loads) and (len(loads) == 4 or len(history) < history.maxlen)
    )
    if len(loads) == 4 and all(load[1] for load in loads):
        is_loaded = (np.stack([values[rows] for *_, values in loads], axis=1) == words).all(axis=1)
        for _, file, address, _ in loads:
            require(type(address) is int)
            file.states[address // file.granularity : cdiv(address + 4, file.granularity), rows][
                :, is_loaded
            ] = state


def _check_accumulator(
    batch: Any, states: Any, rows: slice, extent: tuple[int, int], accumulates: bool
) -> None:
    """The vector form of the model's `_check_accumulator`."""
    fence_epochs, lowest, highest = batch.fence_epochs[rows], int(states.min()), int(states.max())
    require(fence_epochs.min() > 1)
    require(highest < 0 or ((states < fence_epochs).all() and (not accumulates or states.all())))
    if lowest < 0:
        for state in [lowest] if highest == lowest else np.unique(states[states < 0]).tolist():
            if batch.in_flight.get_mark(state).shape != extent:
                indices = rows.start + (states == state).any(axis=0).nonzero()[0]
                batch.in_flight.find_pending(np.full(len(indices), state), indices, is_read=False)
