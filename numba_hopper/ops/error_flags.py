"""Turns a flag that a kernel sets, when it finds invalid data, into an error for the caller."""

import threading
from collections.abc import Callable

import numpy as np
from numba import cuda
from numpy.typing import NDArray

from numba_hopper.errors import Invalid
from numba_hopper.runtime import driver, streams
from numba_hopper.runtime.devices import Context

type FlagMemory = NDArray[np.uint64] | None


class _ThreadState(threading.local):
    mapped_memory: FlagMemory = None  # host memory that every GPU can write


_thread_state = _ThreadState()


class ErrorFlag:
    """A `uint64` that stays 0 if the data is valid. `format_message` explains any other value."""

    def __init__(self, format_message: Callable[[int], str], context: Context | None) -> None:
        self._format_message, self._context = format_message, context

    def allocate(self, stream: int, requested: object) -> FlagMemory:
        """Return a cleared flag for one call; None during graph capture, when the host cannot read it."""
        if self._context is None:
            return np.zeros(1, np.uint64)
        if streams.is_capturing(stream):
            return None
        if _thread_state.mapped_memory is None:
            with cuda.gpus[self._context.device]:
                _thread_state.mapped_memory = np.asarray(cuda.mapped_array(1, np.uint64, portable=True))
        _thread_state.mapped_memory[0] = 0
        return _thread_state.mapped_memory

    @staticmethod
    def get_address(memory: FlagMemory) -> int:
        """Return the address that a kernel writes."""
        return 0 if memory is None else memory.__array_interface__["data"][0]

    def check(self, memory: FlagMemory, stream: int) -> None:
        """Wait for `stream`, and raise `Invalid` if its work has set the flag."""
        if memory is not None:
            if self._context is not None:
                driver.call_in_context(
                    self._context.handle, driver.import_bindings().cuStreamSynchronize, stream
                )
            if memory[0]:
                raise Invalid(self._format_message(int(memory[0])))
