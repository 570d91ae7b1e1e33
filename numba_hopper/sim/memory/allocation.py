"""Allocating shared and local memory for the running thread."""

import sys
from typing import Any

from numba_hopper.sim.core.numbers import NumberType
from numba_hopper.sim.core.threads import current
from numba_hopper.sim.memory.arrays import Pointer
from numba_hopper.sim.memory.buffers import LocalBuffer
from numba_hopper.sim.memory.shared_memory import SharedMemory


def get_call_path() -> tuple[tuple[tuple[int, int], ...], bool]:
    """Return the call sites that identify an allocation, and whether a non-inlined function ends them."""
    non_inlined, path = current.thread.launch.non_inlined_code_ids, []
    frame: Any = sys._getframe(2)
    while frame:
        code = id(frame.f_code)
        path.append((code, frame.f_lasti))
        if code in non_inlined:
            return tuple(path), True
        frame = frame.f_back
    return tuple(path), False


def allocate_shared(key: object, nbytes: int | None, alignment: int, number_type: NumberType) -> Pointer:
    """Return the running block's shared memory allocation `key`, creating it on first use."""
    thread = current.thread
    start = thread.launch.shared_layout.allocate(key, nbytes, alignment)
    return Pointer(thread.block.get_state(SharedMemory)[start], start, number_type, "shared")


def allocate_local(count: int, number_type: NumberType) -> Pointer:
    """Return new local memory of `count` elements for the running thread."""
    return Pointer(LocalBuffer(count * number_type.itemsize, number_type.itemsize), 0, number_type, "local")
