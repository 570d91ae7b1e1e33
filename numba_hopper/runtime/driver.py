"""The calls into the CUDA driver that Numba has no public name for."""

import ctypes
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from numba import cuda

from numba_hopper.errors import LaunchError

type DriverResult = tuple[Any, ...]
"""What a function of `cuda.bindings` returns: a `CUresult`, then its output parameters."""


@functools.cache
def import_bindings() -> ModuleType:
    """Return the driver API. It is imported on first use, because the simulator runs without it."""
    from cuda.bindings import driver

    return driver


def check_result(result: DriverResult) -> Any:
    """Return the first output of a driver call, or raise if it failed."""
    if result[0]:
        reason = import_bindings().cuGetErrorString(result[0])[1].decode()
        raise LaunchError(f"the CUDA driver reports {result[0].name}: {reason}")
    return result[1] if len(result) > 1 else None


@functools.cache
def get_entry_point(name: str) -> Callable[..., int]:
    """Return a driver function to call through ctypes, which has less overhead than the bindings."""
    cu = import_bindings()
    flags = cu.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_DEFAULT
    return ctypes.CFUNCTYPE(ctypes.c_int)(int(check_result(cu.cuGetProcAddress(name.encode(), 12000, flags))))


@functools.cache
def get_primary_context(device: int) -> int:
    """Return the handle of a GPU's primary context."""
    with cuda.gpus[device]:
        return int(check_result(import_bindings().cuCtxGetCurrent()))


def call_in_context(context: int, function: Callable[..., DriverResult], *args: object) -> Any:
    """Return the output of a driver call that is made with `context` current."""
    cu = import_bindings()
    check_result(cu.cuCtxPushCurrent(context))
    try:
        return check_result(function(*args))
    finally:
        cu.cuCtxPopCurrent()


@functools.cache
def get_device_count() -> int:
    """Return the number of GPUs."""
    return len(cuda.gpus)


def get_current_device() -> int:
    """Return the index of the GPU whose context is current, or 0. Numba refuses a green context."""
    status, device = import_bindings().cuCtxGetDevice()
    return 0 if status else int(device)


def get_pointer_device(address: int) -> int:
    """Return the index of the GPU that holds an address."""
    if get_device_count() == 1:
        return 0
    if not address:
        return get_current_device()
    cu = import_bindings()
    attribute = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(check_result(cu.cuPointerGetAttribute(attribute, address)))


@functools.cache
def get_driver_version() -> int:
    """Return the CUDA version that the driver supports, as 1000 * major + 10 * minor."""
    return int(check_result(import_bindings().cuDriverGetVersion()))
