"""Copies of host arrays on the GPU, for the duration of a launch."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numba import cuda

from numba_hopper.runtime import streams
from numba_hopper.runtime.arrays.native import NUMBA, wrap_for_numba
from numba_hopper.runtime.views import HOST, View

_ALLOCATION_ALIGNMENT = 256


def copy_to_gpu(host: View, stream: int, device: int) -> tuple[View, Callable[[], None]]:
    """Return a copy of host memory with the same strides, and a function that copies changes back."""
    start, end = host.get_address_range()
    padding = start % _ALLOCATION_ALIGNMENT  # keeps the alignment, so that the same rules hold on both sides
    host_bytes = View(start, (end - start,), (1,), np.dtype(np.uint8), HOST, host.owner).as_numpy()
    original = np.concatenate([np.zeros(padding, np.uint8), host_bytes])
    offset = padding + host.address - start
    with cuda.gpus[device]:
        numba_stream = wrap_for_numba(stream)
        memory = cuda.to_device(original, stream=numba_stream)

    def copy_back() -> None:
        streams.synchronize(stream, device)
        with cuda.gpus[device]:
            modified = memory.copy_to_host(stream=numba_stream)
        streams.synchronize(stream, device)
        if host.writeable and not np.array_equal(modified, original):
            host.as_numpy()[...] = replace(host, address=modified.ctypes.data + offset).as_numpy()

    return replace(host, address=NUMBA.get_address(memory) + offset, device=device, owner=memory), copy_back
