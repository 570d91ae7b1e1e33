"""Adapters for the exchange protocols: the CUDA Array Interface and DLPack, the latter also for JAX."""

import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from numba_hopper.errors import Invalid
from numba_hopper.isa.scalars import DType
from numba_hopper.runtime import backends, driver, retention, streams
from numba_hopper.runtime.arrays.base import Allocate, Array, ArrayLibrary
from numba_hopper.runtime.arrays.native import NUMBA, NUMPY
from numba_hopper.runtime.streams import Stream
from numba_hopper.runtime.views import HOST, View

# DLDeviceType
_HOST_DEVICE_TYPES = (1, 3)  # kDLCPU, kDLCUDAHost
_GPU_DEVICE_TYPES = (2, 13)  # kDLCUDA, kDLCUDAManaged


class ImportedArray(NamedTuple):
    """One export of `source`. Its values are ready for work on `stream`, or on any stream for None."""

    source: Array
    view: View
    stream: int | None

    def __cuda_stream__(self) -> tuple[int, int]:
        """The handle is valid only while `source` lives, so the import stands for its stream."""
        return 0, self.stream or streams.DEFAULT_STREAM


class _ProtocolLibrary(ArrayLibrary):
    """Arrays of an unknown library. Results are Numba's arrays, or NumPy's on the host."""

    needs_import = True

    def inspect(self, array: ImportedArray) -> tuple[Hashable, int]:
        view = array.view
        return (
            view.dtype,
            view.shape,
            view.strides,
            view.device,
            view.writeable,
            array.stream is None,
        ), view.address

    def get_address(self, array: Array) -> int:
        if isinstance(array, ImportedArray):
            return array.view.address
        return (NUMPY if isinstance(array, np.ndarray) else NUMBA).get_address(array)

    def get_view(self, name: str, array: ImportedArray) -> View:
        return replace(array.view, name=name)

    def make_allocator(self, shape: tuple[int, ...], dtype: DType, device: int) -> Allocate:
        return (NUMPY if device == HOST else NUMBA).make_allocator(shape, dtype, device)

    def make_stream_getter(self, device: int) -> Callable[[ImportedArray], int]:
        return lambda array: array.stream or streams.DEFAULT_STREAM

    def get_own_stream(self, array: ImportedArray) -> Stream | None:
        return None if array.stream is None else array


class CudaArrayInterfaceLibrary(_ProtocolLibrary):
    def import_array(self, name: str, array: Array) -> ImportedArray:
        try:
            interface = array.__cuda_array_interface__
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise Invalid(f"{name} cannot be exported with __cuda_array_interface__: {error}") from None
        if interface.get("mask") is not None:
            raise Invalid(f"{name} is a masked array, but kernels have no masks; fill its masked elements")
        if problem := backends.find_driver_problem():
            raise Invalid(f"{name} is in GPU memory, but {problem}")
        address, read_only = interface["data"]
        dtype = getattr(array, "dtype", None)  # `typestr` cannot name bfloat16 or fp8
        dtype = dtype if isinstance(dtype, np.dtype) else np.dtype(interface["typestr"])
        view = View.create(
            address or 0, tuple(interface["shape"]), dtype, driver.get_pointer_device(address or 0), array
        )
        view = replace(view, strides=tuple(interface.get("strides") or view.strides), writeable=not read_only)
        return ImportedArray(array, view, interface.get("stream"))

    def prevent_reuse(
        self, arrays: Sequence[ImportedArray], stream: int, requested: Stream | None, device: int
    ) -> bool:
        return all(array.stream is not None for array in arrays)


class DLPackLibrary(_ProtocolLibrary):
    """DLPack orders the producer's work before the consumer's, and nothing in the other direction."""

    tracks_writes = True

    def import_array(self, name: str, array: Array) -> ImportedArray:
        try:
            device_type, device = array.__dlpack_device__()
            if device_type in _HOST_DEVICE_TYPES:
                return ImportedArray(array, NUMPY.get_view(name, self._convert_to_numpy(array)), None)
            if device_type in _GPU_DEVICE_TYPES:
                return ImportedArray(array, _import_from_gpu(array, device), streams.LEGACY_STREAM)
        except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise Invalid(f"{name} cannot be exported with DLPack: {reason}") from None
        raise Invalid(
            f"{name} has DLPack device type {int(device_type)}, but must be on a CUDA GPU or the CPU"
        )

    def _convert_to_numpy(self, array: Array) -> Array:
        return np.from_dlpack(array)

    def prevent_reuse(
        self, arrays: Sequence[Array], stream: int, requested: Stream | None, device: int
    ) -> bool:
        return False

    def mark_written(self, array: ImportedArray, stream: int) -> None:
        if array.view.on_gpu and not streams.is_capturing(stream):
            streams.synchronize(stream, array.view.device)


def _import_from_gpu(array: Array, device: int) -> View:
    if problem := backends.find_driver_problem():
        raise Invalid(problem)
    from cuda.core.utils import StridedMemoryView

    exported = StridedMemoryView.from_dlpack(array, streams.LEGACY_STREAM)
    dtype = getattr(array, "dtype", None)  # cuda.core does not know DLPack's codes for fp8
    dtype = dtype if isinstance(dtype, np.dtype) else exported.dtype
    view = View.create(exported.ptr, tuple(exported.shape), dtype, device, exported)
    strides = tuple(stride * dtype.itemsize for stride in exported.strides or ()) or view.strides
    return replace(view, strides=strides, writeable=not exported.readonly)


class JaxLibrary(DLPackLibrary):
    """A result is written into a buffer that only this library sees, and JAX then imports it."""

    def import_array(self, name: str, array: Array) -> ImportedArray:
        if isinstance(array, sys.modules["jax"].core.Tracer):
            raise Invalid(
                f"{name} is a JAX tracer, which has no memory; call this outside jit, grad and vmap"
            )
        imported = super().import_array(name, array)
        return imported._replace(view=replace(imported.view, writeable=False))

    def _convert_to_numpy(self, array: Array) -> Array:
        return np.asarray(array)  # NumPy's DLPack has no bfloat16

    def make_allocator(self, shape: tuple[int, ...], dtype: DType, device: int) -> Allocate:
        if device == HOST:
            return NUMPY.make_allocator(shape, dtype, device)
        jax = sys.modules["jax"]
        jax_device = next(
            each for each in jax.local_devices(backend="gpu") if each.local_hardware_id == device
        )

        def allocate(handle: int, stream: Stream | None) -> ImportedArray:
            with jax.ensure_compile_time_eval(), jax.enable_x64(True):  # or int64 would get half its bytes
                return self.import_array("the result", jax.numpy.empty(shape, dtype, device=jax_device))

        return allocate

    def export_result(self, array: Array, stream: int) -> Array:
        jax = sys.modules["jax"]
        if isinstance(array, np.ndarray):
            return jax.device_put(array, jax.devices("cpu")[0])
        retention.retain_until_complete([(array, array.view.nbytes)], stream, array.view.device)
        return jax.dlpack.from_dlpack(_PendingResult(array, stream))


class _PendingResult(NamedTuple):
    """A DLPack producer of an array that work on `stream` is still writing."""

    array: ImportedArray
    stream: int

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.array.source.__dlpack_device__()

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> object:
        if stream is None:
            streams.synchronize(self.stream, self.array.view.device)
        else:
            streams.add_dependency(self.stream, stream, self.array.view.device)
        return self.array.source.__dlpack__(stream=stream, **options)
