"""Converting the arguments of a simulated launch to host memory, and copying results back."""

import contextlib
import enum
import numbers
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numba_hopper.isa.tuples import rebuild_tuple
from numba_hopper.runtime import arrays, driver
from numba_hopper.runtime.tensor_map import TensorMap
from numba_hopper.runtime.views import HOST, View

_ALLOCATION_ALIGNMENT = 256


def _get_hint_name(arg: object) -> str | None:
    """Return "In", "Out" or "InOut" for an argument hint. Each of Numba's targets has its own classes."""
    names = [base.__name__ for base in type(arg).__mro__]
    is_hint = "ArgHint" in names
    return next((name for name in names if name in ("In", "Out", "InOut")), "InOut") if is_hint else None


def _allocate_aligned(nbytes: int, offset: int = 0) -> NDArray[np.uint8]:
    """Return zeroed bytes that start `offset` past a boundary of the alignment of a device allocation."""
    memory = np.zeros(nbytes + _ALLOCATION_ALIGNMENT, np.uint8)
    start = (offset - memory.ctypes.data) % _ALLOCATION_ALIGNMENT
    return memory[start : start + nbytes]


def _copy_device_memory(destination: int, source: int, nbytes: int, device: int) -> None:
    """Copy between the host and a GPU, after all earlier work on that GPU and before all later work."""
    cu = driver.import_bindings()
    context = driver.check_result(cu.cuDevicePrimaryCtxRetain(device))
    try:
        driver.call_in_context(context, cu.cuCtxSynchronize)
        driver.call_in_context(context, cu.cuMemcpy, destination, source, nbytes)
        driver.call_in_context(context, cu.cuCtxSynchronize)
    finally:
        cu.cuDevicePrimaryCtxRelease(device)


class HostArguments(contextlib.ExitStack):
    """The arguments of one launch as `values` for `run_launch`. Leaving the context copies results back.

    With `copies_host_arrays`, each NumPy array is copied as Numba's launch copies it, so none alias.
    """

    def __init__(self, args: tuple[Any, ...], copies_host_arrays: bool) -> None:
        super().__init__()
        self._copies_host_arrays = copies_host_arrays
        self._device_views: list[View] = []
        self._copies: list[tuple[NDArray[Any], NDArray[Any]]] = []
        prepared = [self._prepare(f"argument {number}", arg) for number, arg in enumerate(args, 1)]
        self._mirrors = self._mirror_device_memory()
        self.values = list(map(self._resolve, prepared))
        for original, copy in reversed(self._copies):  # the callbacks run in the order of the arguments
            self.callback(np.copyto, original, copy)

    def _prepare(self, name: str, arg: Any) -> Any:
        """Return `arg` with a `View` for each array."""
        if isinstance(arg, tuple):
            return rebuild_tuple(arg, (self._prepare(name, item) for item in arg))
        if isinstance(arg, TensorMap):
            self._prepare(name, arg.view)
            return arg
        if hint := _get_hint_name(arg):
            is_input = hint == "In" and isinstance(arg.value, np.ndarray | np.void)
            return self._prepare(name, arg.value.copy("K") if is_input else arg.value)
        if isinstance(record := getattr(arg, "_ary", arg), np.void):  # or a record of Numba's simulator
            return record
        if (
            arg is None
            or callable(arg)
            or isinstance(arg, numbers.Complex | np.generic | np.dtype | enum.Enum)
        ):
            return arg
        is_host_array = isinstance(arg, np.ndarray) and not hasattr(arg, "copy_to_host")  # nor mapped memory
        if self._copies_host_arrays and is_host_array and 0 not in arg.strides:
            arg = self._copy_host_array(np.asarray(arg))
        view = arrays.get_view(name, arg)
        if view.on_gpu and view.size:
            self._device_views.append(view)
        return view

    def _copy_host_array(self, array: NDArray[Any]) -> NDArray[Any]:
        order: Any = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
        copy = np.ndarray(array.shape, array.dtype, _allocate_aligned(array.nbytes), order=order)
        copy[...] = array
        copy.flags.writeable = array.flags.writeable
        if array.flags.writeable:
            self._copies.append((array, copy))
        return copy

    def _mirror_device_memory(self) -> dict[range, NDArray[np.uint8]]:
        """Copy the device arrays to the host, with one allocation for those that overlap."""
        spans: list[tuple[int, int, int]] = []
        for start, stop, device in sorted(
            (*view.get_address_range(), view.device) for view in self._device_views
        ):
            if spans and start < spans[-1][1]:
                start, previous_stop, _ = spans.pop()
                stop = max(stop, previous_stop)
            spans.append((start, stop, device))
        mirrors = {}
        for start, stop, device in spans:
            mirror = mirrors[range(start, stop)] = _allocate_aligned(stop - start, start)
            _copy_device_memory(mirror.ctypes.data, start, mirror.size, device)
            self.callback(_copy_device_memory, start, mirror.ctypes.data, mirror.size, device)
        return mirrors

    def _resolve(self, arg: Any) -> Any:
        """Return a prepared argument with a NumPy array for each `View`."""
        from numba_hopper.sim.core.launch_config import TensorMapArgument

        if isinstance(arg, tuple):
            return rebuild_tuple(arg, map(self._resolve, arg))
        if isinstance(arg, TensorMap):
            return TensorMapArgument(self._resolve(arg.view), arg.layout, arg.fill, arg)
        if not isinstance(arg, View):
            return arg
        for span, mirror in self._mirrors.items():
            if arg.on_gpu and arg.address in span:
                address = mirror.ctypes.data + arg.address - span.start
                arg = replace(arg, address=address, device=HOST, owner=mirror)
        host = arg.as_numpy()
        host.flags.writeable = arg.writeable
        return host
