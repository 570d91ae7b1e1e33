"""CUDA streams: their handles, their contexts, and dependencies between them."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import config, cuda

from numba_hopper.errors import Invalid
from numba_hopper.runtime import driver

type Stream = Any
"""A stream of torch, CuPy or Numba, any object with `__cuda_stream__`, or a handle."""

DEFAULT_STREAM = 0
LEGACY_STREAM = 1  # the explicit handle of the default stream, which DLPack requires


class ExternalStream(NamedTuple):
    """A handle under the `__cuda_stream__` protocol."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def get_handle(stream: Stream) -> int:
    """Return the `CUstream` of a stream."""
    if isinstance(stream, int):
        return stream
    if hasattr(stream, "cuda_stream"):  # torch; its `__cuda_stream__` is recent, and slower
        return int(stream.cuda_stream)
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if hasattr(stream, "ptr"):  # CuPy before version 14
        return int(stream.ptr)
    if config.ENABLE_CUDASIM and isinstance(stream, cuda.stream):
        return DEFAULT_STREAM
    raise Invalid(
        f"stream is a {type(stream).__name__}, but must be a torch, CuPy or Numba stream, "
        "or have __cuda_stream__"
    )


@functools.cache
def make_context_getter() -> Callable[[int], int | None]:
    """Return a function from a stream to its context; None for the default stream of a new thread."""
    get_context, pointer, byref = driver.get_entry_point("cuStreamGetCtx"), ctypes.c_void_p, ctypes.byref

    def get_stream_context(stream: int) -> int | None:
        context = pointer()
        get_context(pointer(stream) if stream else None, byref(context))
        return context.value

    return get_stream_context


def find_context(stream: int, device: int) -> int:
    """Return the context in which work on `stream` runs. The default stream is that of `device`."""
    context, primary = make_context_getter()(stream), driver.get_primary_context(device)
    if context is None or context == primary:
        return primary
    context_device = driver.call_in_context(context, driver.import_bindings().cuCtxGetDevice)
    return context if int(context_device) == device else primary


def is_capturing(stream: int) -> bool:
    """Whether work on `stream` is being captured into a CUDA graph. The legacy stream cannot be."""
    if stream <= LEGACY_STREAM:
        return False
    status, capture_status = driver.import_bindings().cuStreamIsCapturing(stream)
    return bool(capture_status and not status)


def is_same_stream(first: int, second: int) -> bool:
    """Whether two handles name one stream."""
    return (first or LEGACY_STREAM) == (second or LEGACY_STREAM)


def add_dependency(producer: int, consumer: int, device: int) -> None:
    """Make later work on the stream `consumer` wait for the work now on the stream `producer`."""
    if is_same_stream(producer, consumer):
        return
    cu, context = driver.import_bindings(), find_context(producer, device)
    event = driver.call_in_context(context, cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
    driver.call_in_context(context, cu.cuEventRecord, event, producer)
    driver.call_in_context(find_context(consumer, device), cu.cuStreamWaitEvent, consumer, event, 0)
    driver.check_result(cu.cuEventDestroy(event))


def synchronize(stream: int, device: int) -> None:
    """Wait until the work on `stream` is complete."""
    driver.call_in_context(find_context(stream, device), driver.import_bindings().cuStreamSynchronize, stream)
