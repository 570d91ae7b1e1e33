"""A launch's global memory: the buffers of its array arguments, and their shared shadow memory."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numba_hopper.errors import Invalid
from numba_hopper.sim.core.threads import Launch
from numba_hopper.sim.memory.arrays import Array, Pointer
from numba_hopper.sim.memory.buffers import CheckedBuffer
from numba_hopper.sim.memory.elements import get_element_type, make_array
from numba_hopper.sim.memory.traffic import MemoryTraffic
from numba_hopper.sim.sanitizer.accepted_races import AcceptedRaces
from numba_hopper.sim.sanitizer.global_shadow import GlobalShadow, PrecedingKernel
from numba_hopper.sim.sanitizer.pages import PAGE_SIZE


class GlobalMemory:
    """The array arguments. A global address is the host address, so overlapping arguments alias.

    While the launch can restart, each page is copied on its first access, so that `roll_back` can restore it.
    """

    def __init__(self, launch: Launch) -> None:
        self.shadow = GlobalShadow(launch.get_state(AcceptedRaces))
        self.shadow.traffic = launch.states.get(MemoryTraffic)
        if launch.config.programmatic:
            self.shadow.initial_write = launch.get_state(PrecedingKernel).write
        self._buffers: list[CheckedBuffer] = []
        self._checkpoint: list[tuple[memoryview, bytes]] = []
        if launch.can_restart:
            self.start_checkpoint()

    def map_array(self, name: str, array: NDArray[Any]) -> Array:
        """Return the kernel's view of the argument `name`, which shares `array`'s memory."""
        if not array.flags.aligned:
            raise Invalid(
                f"{name} is misaligned: it starts at {array.ctypes.data:#x} and has the strides "
                f"{array.strides}, but {array.dtype} needs multiples of {array.dtype.alignment} bytes; "
                "pass a copy"
            )
        low, high = np.lib.array_utils.byte_bounds(array) if array.size else (array.ctypes.data,) * 2
        data = memoryview((ctypes.c_uint8 * (high - low)).from_address(low))
        buffer = CheckedBuffer(data if array.flags.writeable else data.toreadonly(), low, name, self.shadow)
        self._buffers.append(buffer)
        base = Pointer(buffer, array.ctypes.data, get_element_type(array.dtype), "global")
        return make_array(base, array.shape, array.strides)

    def find_buffer(self, address: int) -> CheckedBuffer | None:
        """Return the argument that contains a raw global address."""
        return next((buffer for buffer in self._buffers if buffer.start <= address < buffer.stop), None)

    def _save_page(self, page_address: int) -> None:
        for buffer in self._buffers:
            start, stop = page_address - buffer.start, page_address + PAGE_SIZE - buffer.start
            if page_address < buffer.stop and stop > 0 and not buffer.raw.readonly:
                view = buffer.raw[max(start, 0) : stop]
                self._checkpoint.append((view, bytes(view)))

    def start_checkpoint(self) -> None:
        """Save each page before its first access."""
        self.shadow.on_first_use = self._save_page

    def roll_back(self) -> None:
        """Undo every write since the start of the launch."""
        for view, original in self._checkpoint:
            view[:] = original

    def discard_checkpoint(self) -> None:
        """Stop saving pages, and free those that were saved."""
        self.shadow.on_first_use, self._checkpoint = None, []
