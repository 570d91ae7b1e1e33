"""Adapters for the arrays of NumPy, CuPy and Numba."""

import sys
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from numba import cuda

from numba_hopper.errors import Invalid
from numba_hopper.isa.scalars import DType
from numba_hopper.runtime import driver, streams
from numba_hopper.runtime.arrays.base import Allocate, Array, ArrayLibrary
from numba_hopper.runtime.streams import Stream
from numba_hopper.runtime.views import HOST, View


class NumPyLibrary(ArrayLibrary):
    def inspect(self, array: Array) -> tuple[Hashable, int]:
        return (array.dtype, tuple(array.shape), array.strides, array.flags.writeable), array.ctypes.data

    def get_view(self, name: str, array: Array) -> View:
        if hasattr(type(array), "mask") and np.ma.isMaskedArray(array):
            raise Invalid(f"{name} is a masked array, but kernels have no masks; pass its .filled(value)")
        shape, writeable = tuple(array.shape), array.flags.writeable
        return View(array.ctypes.data, shape, array.strides, array.dtype, HOST, array, name, writeable)

    def make_allocator(self, shape: tuple[int, ...], dtype: DType, device: int) -> Allocate:
        return lambda handle, stream: np.empty(shape, dtype)


class CudasimLibrary(NumPyLibrary):
    """The device arrays of Numba's simulator, which forward attributes to a NumPy array."""

    def make_allocator(self, shape: tuple[int, ...], dtype: DType, device: int) -> Allocate:
        return lambda handle, stream: cuda.device_array(shape, dtype)


class CuPyLibrary(ArrayLibrary):
    def inspect(self, array: Array) -> tuple[Hashable, int]:
        data = array.data
        return (array.dtype, array.shape, array.strides, data.device_id), data.ptr

    def get_address(self, array: Array) -> int:
        return array.data.ptr

    def get_view(self, name: str, array: Array) -> View:
        return View(
            array.data.ptr, array.shape, array.strides, array.dtype, array.data.device_id, array, name
        )

    def make_allocator(self, shape: tuple[int, ...], dtype: DType, device: int) -> Allocate:
        cupy = sys.modules["cupy"]

        def allocate(handle: int, stream: Stream | None) -> Array:
            if stream is None and cupy.cuda.get_device_id() == device:
                return cupy.empty(shape, dtype)
            with cupy.cuda.Device(device), cupy.cuda.Stream.from_external(streams.ExternalStream(handle)):
                return cupy.empty(shape, dtype)

        return allocate

    def make_stream_getter(self, device: int) -> Callable[[Array], int]:
        get_current_stream = sys.modules["cupy"].cuda.get_current_stream
        return lambda array: get_current_stream(device).ptr

    def prevent_reuse(
        self, arrays: Sequence[Array], stream: int, requested: Stream | None, device: int
    ) -> bool:
        return requested is None or stream == sys.modules["cupy"].cuda.get_current_stream(device).ptr


class NumbaLibrary(ArrayLibrary):
    """Numba frees with `cuMemFree`, which waits for the device, so memory is never reused early."""

    def inspect(self, array: Array) -> tuple[Hashable, int]:
        address = array.device_ctypes_pointer.value or 0
        device = driver.get_pointer_device(address)
        return (array.dtype, array.shape, array.strides, device, not array.stream), address

    def get_address(self, array: Array) -> int:
        return array.device_ctypes_pointer.value or 0

    def get_view(self, name: str, array: Array) -> View:
        address = self.get_address(array)
        return View(
            address, array.shape, array.strides, array.dtype, driver.get_pointer_device(address), array, name
        )

    def make_allocator(self, shape: tuple[int, ...], dtype: DType, device: int) -> Allocate:
        def allocate(handle: int, stream: Stream | None) -> Array:
            with cuda.gpus[device]:
                return cuda.device_array(shape, dtype, stream=wrap_for_numba(handle, stream))

        return allocate

    def make_stream_getter(self, device: int) -> Callable[[Array], int]:
        return lambda array: streams.get_handle(array.stream)

    def get_own_stream(self, array: Array) -> Stream | None:
        return array.stream or None


def wrap_for_numba(handle: int, stream: Stream | None = None) -> Stream:
    """Return the Numba stream for a handle. It keeps `stream`, which owns the handle, alive."""
    if streams.is_same_stream(handle, streams.DEFAULT_STREAM):
        return 0
    if isinstance(stream, cuda.cudadrv.driver.Stream):
        return stream
    wrapper = cuda.external_stream(handle)
    wrapper.owner = stream
    return wrapper


NUMPY, NUMBA = NumPyLibrary(), NumbaLibrary()
