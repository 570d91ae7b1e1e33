"""The host functions of a `cuda` module, on host memory. Device arrays are those of Numba's own simulator."""

import contextlib
import functools
from types import ModuleType
from typing import Any

import numpy as np
from numba import config
from numba.cuda.simulator.cudadrv import devicearray as host_arrays
from numba.cuda.simulator.cudadrv.devicearray import FakeCUDAArray
from numpy.typing import DTypeLike, NDArray

from numba_hopper.runtime import arrays
from numba_hopper.runtime.drop_in.device import DEVICE, Context, DeviceList, Event, Stream
from numba_hopper.runtime.drop_in.patching import patch_attributes

_CONTEXT, _DEFAULT_STREAM, _DEVICES = Context(), Stream(), DeviceList([DEVICE])


class MappedArray(np.ndarray[Any, Any]):
    """Mapped or managed memory: a NumPy array that a kernel accesses in place."""

    def copy_to_host(self, ary: Any = None, stream: object = 0) -> Any:
        """Return a copy, in `ary` if that is given."""
        return FakeCUDAArray(np.asarray(self)).copy_to_host(ary)

    def copy_to_device(self, ary: Any, stream: object = 0) -> None:
        """Overwrite the elements with those of `ary`."""
        FakeCUDAArray(np.asarray(self)).copy_to_device(ary)


def _allocate(
    shape: Any,
    dtype: DTypeLike = np.float64,
    strides: Any = None,
    order: Any = "C",
    *args: Any,
    **options: Any,
) -> NDArray[Any]:
    """Return zeroed memory, so that a run is reproducible."""
    dtype = np.dtype(getattr(dtype, "name", dtype) if hasattr(dtype, "bitwidth") else dtype)  # a Numba type
    if strides is None or not np.prod(shape):
        return np.zeros(shape, dtype, order)
    nbytes = int(np.sum((np.asarray(shape) - 1) * strides)) + dtype.itemsize
    return np.ndarray(shape, dtype, np.zeros(nbytes, np.uint8), strides=strides)


def _device_array(
    shape: Any, dtype: DTypeLike = np.float64, strides: Any = None, order: str = "C", stream: object = 0
) -> Any:
    return FakeCUDAArray(_allocate(shape, dtype, strides, order), stream)


def _allocate_like(ary: Any, *args: Any, **options: Any) -> NDArray[Any]:
    return np.zeros_like(getattr(ary, "_ary", ary), subok=False)


def _to_device(obj: Any, stream: object = 0, copy: bool = True, to: Any = None) -> Any:
    if to is not None:
        if copy:
            to.copy_to_device(obj)
        return to
    if _is_cuda_array(obj):
        return obj
    if isinstance(obj, np.void):
        return FakeCUDAArray(obj.copy(), stream)
    array = host_arrays.to_device(np.asarray(obj))
    array.stream = stream
    return array


def _is_cuda_array(obj: object) -> bool:
    return isinstance(obj, FakeCUDAArray | MappedArray) or hasattr(obj, "__cuda_array_interface__")


def _as_cuda_array(obj: object, sync: bool = True) -> object:
    """Return a device array that shares the memory of `obj`, which may be a tensor on the CPU."""
    if _is_cuda_array(obj):
        return obj
    if isinstance(obj, np.ndarray) or not arrays.find_library(type(obj)):
        raise TypeError(f"obj is a {type(obj).__name__}, which does not implement the CUDA Array Interface")
    array = FakeCUDAArray(arrays.get_view("obj", obj).as_numpy())
    array.owner = obj
    return array


def _select_device(device_id: int = 0) -> object:
    return _DEVICES[device_id]


def _detect() -> bool:
    print(f"Found 1 CUDA devices\nid 0    {DEVICE.name}    [SUPPORTED]")
    return True


def _map_arrays(*arylist: NDArray[Any], stream: object = 0) -> contextlib.nullcontext[Any]:
    mapped = [array.view(MappedArray) for array in arylist]
    return contextlib.nullcontext(mapped[0] if len(mapped) == 1 else mapped)


def _mapped_array(*args: Any, **options: Any) -> MappedArray:
    return _allocate(*args, **options).view(MappedArray)


_HOST_API: dict[str, object] = {
    "to_device": _to_device,
    "device_array": _device_array,
    "device_array_like": lambda ary, stream=0: FakeCUDAArray(_allocate_like(ary), stream),
    "pinned_array": _allocate,
    "pinned_array_like": _allocate_like,
    "mapped_array": _mapped_array,
    "managed_array": _mapped_array,
    "mapped_array_like": lambda *args, **options: _allocate_like(*args).view(MappedArray),
    "mapped": _map_arrays,
    "is_cuda_array": _is_cuda_array,
    "as_cuda_array": _as_cuda_array,
    "stream": Stream,
    "external_stream": lambda ptr: Stream(),
    **dict.fromkeys(
        ("default_stream", "legacy_default_stream", "per_thread_default_stream"), lambda: _DEFAULT_STREAM
    ),
    "event": Event,
    "event_elapsed_time": Event.elapsed_time,
    **dict.fromkeys(("pinned", "defer_cleanup", "profiling"), lambda *arylist: contextlib.nullcontext()),
    **dict.fromkeys(("synchronize", "close", "profile_start", "profile_stop", "cuda_error"), lambda: None),
    **dict.fromkeys(("is_available", "is_supported_version"), lambda: True),
    "require_context": lambda function: function,
    "current_context": lambda devnum=None: _CONTEXT,
    "get_current_device": lambda: DEVICE,
    "select_device": _select_device,
    "list_devices": lambda: _DEVICES,
    "gpus": _DEVICES,
    "detect": _detect,
}


@functools.cache
def _make_array_facade(original: type) -> type:
    """Return a `DeviceNDArray` whose constructor and `isinstance` also cover simulated device arrays."""

    class FacadeClass(type(original)):  # type: ignore[misc]
        def __instancecheck__(cls, value: object) -> bool:
            if cls is facade:
                return isinstance(value, original | FakeCUDAArray)
            return super().__instancecheck__(value)

        def __call__(cls, shape: Any, strides: Any, dtype: Any, stream: Any = 0, gpu_data: Any = None) -> Any:
            if gpu_data is None:
                return _device_array(shape, dtype, strides, stream=stream)
            if isinstance(gpu_data, np.ndarray):
                return FakeCUDAArray(np.ndarray(shape, dtype, gpu_data, strides=strides), stream)
            return original(shape, strides, dtype, stream, gpu_data)

    facade: type = FacadeClass(original.__name__, (original,), {})
    return facade


def _get_memory(array: Any) -> NDArray[np.uint8]:
    """Return the bytes from a device array's first element to its last."""
    host = array._ary
    nbytes = np.lib.array_utils.byte_bounds(host)[1] - host.ctypes.data if host.size else 0
    first = np.lib.stride_tricks.as_strided(host, (1,), (host.itemsize,)).view(np.uint8)
    return np.lib.stride_tricks.as_strided(first, (nbytes,), (1,))


def _copy_to_host(array: Any, ary: Any = None, stream: object = 0) -> Any:
    """Copy as a real device array does, which ignores axes of size 1 and returns a record for a record."""
    if ary is None:
        return array._ary.copy("K") if isinstance(array._ary, np.ndarray) else array._ary.copy()
    if isinstance(ary, np.void):
        for name in ary.dtype.names or ():
            ary[name] = array._ary[name]
        return ary
    host_arrays.check_array_compatibility(array._ary.copy("K"), ary)
    np.copyto(ary, array._ary.reshape(ary.shape))
    return ary


def patch_host_api(cuda: ModuleType, patches: contextlib.ExitStack) -> None:
    """Replace the host functions of `cuda`, in the submodules that define them too."""
    patch_attributes(cuda, patches, **_HOST_API)
    patch_attributes(
        FakeCUDAArray,
        patches,
        gpu_data=property(_get_memory),
        copy_to_host=_copy_to_host,
        __hash__=object.__hash__,
    )
    if cuda.__name__ == "numba.cuda" and config.ENABLE_CUDASIM:
        return
    patch_attributes(cuda.api, patches, **_HOST_API)
    patch_attributes(cuda.devices, patches, get_context=_HOST_API["current_context"], gpus=_DEVICES)
    facade = _make_array_facade(cuda.devicearray.DeviceNDArray)
    for module in (cuda.devicearray, cuda):
        if "DeviceNDArray" in vars(module):
            patch_attributes(module, patches, DeviceNDArray=facade)
