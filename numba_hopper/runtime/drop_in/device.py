"""The simulated device, and its context, streams and events. All work completes before its call returns."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numba_hopper import limits
from numba_hopper.isa.targets import Arch
from numba_hopper.runtime import backends

_MEMORY_BYTES = 80 * 2**30


class MemoryInfo(NamedTuple):
    """The result of `get_memory_info`."""

    free: int
    total: int


class Device:
    """The one device, with the attributes of an H100. It is also its own entry in `cuda.gpus`."""

    id = PCI_BUS_ID = PCI_DEVICE_ID = KERNEL_EXEC_TIMEOUT = 0
    name = "numba_hopper simulator"
    uuid = "GPU-00000000-0000-0000-0000-000000000000"
    supports_float16 = supports_bfloat16 = supports_fp8 = True
    COOPERATIVE_LAUNCH = CONCURRENT_KERNELS = MANAGED_MEMORY = UNIFIED_ADDRESSING = CAN_MAP_HOST_MEMORY = 1
    WARP_SIZE = limits.WARP_SIZE
    MULTIPROCESSOR_COUNT = limits.H100_SM_COUNT
    MAX_THREADS_PER_BLOCK = limits.MAX_THREADS_PER_BLOCK
    MAX_THREADS_PER_MULTI_PROCESSOR = MAX_THREADS_PER_MULTIPROCESSOR = limits.MAX_THREADS_PER_SM
    MAX_BLOCKS_PER_MULTIPROCESSOR = limits.MAX_BLOCKS_PER_SM
    MAX_BLOCK_DIM_X, MAX_BLOCK_DIM_Y, MAX_BLOCK_DIM_Z = limits.MAX_BLOCK_DIM
    MAX_GRID_DIM_X, MAX_GRID_DIM_Y, MAX_GRID_DIM_Z = limits.MAX_GRID_DIM
    MAX_REGISTERS_PER_BLOCK = MAX_REGISTERS_PER_MULTIPROCESSOR = limits.REGISTERS_PER_SM
    MAX_SHARED_MEMORY_PER_BLOCK = 48 * 1024
    MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = limits.MAX_SHARED_BYTES
    MAX_SHARED_MEMORY_PER_MULTIPROCESSOR = limits.SHARED_BYTES_PER_SM
    TOTAL_CONSTANT_MEMORY = 64 * 1024

    @property
    def compute_capability(self) -> tuple[int, int]:
        return divmod(Arch.parse(backends.simulation.arch if backends.simulation else "sm_90a").number, 10)

    def reset(self) -> None:
        """Do nothing."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        pass


DEVICE = Device()


class DeviceList(tuple[Device, ...]):
    """`cuda.gpus`."""

    current = DEVICE
    lst = (DEVICE,)


class Stream:
    """A stream. Its handle is that of the default stream."""

    handle = 0

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def __int__(self) -> int:
        return self.handle

    def synchronize(self) -> None:
        """Do nothing."""

    @contextlib.contextmanager
    def auto_synchronize(self) -> Iterator["Stream"]:
        """Yield this stream."""
        yield self

    def add_callback(self, callback: Callable[["Stream", int, Any], None], arg: object = None) -> None:
        """Call `callback` at once, with the status of success."""
        callback(self, 0, arg)

    def async_done(self) -> "asyncio.Future[Stream]":
        """Return a completed future."""
        future: asyncio.Future[Stream] = asyncio.get_running_loop().create_future()
        future.set_result(self)
        return future


class Event:
    """An event that records the host's time, so an elapsed time is that of the simulation."""

    def __init__(self, timing: bool = True) -> None:
        self._seconds = 0.0

    def record(self, stream: object = 0) -> None:
        """Store the current time."""
        self._seconds = time.perf_counter()

    def query(self) -> bool:
        """Return True, since all work is complete."""
        return True

    def wait(self, stream: object = 0) -> None:
        """Do nothing."""

    synchronize = wait

    def elapsed_time(self, evtend: "Event") -> float:
        """Return the milliseconds from this event to `evtend`."""
        return 1000 * (evtend._seconds - self._seconds)


class Context:
    """`cuda.current_context()`."""

    device = DEVICE
    create_stream = get_default_stream = Stream
    create_event = Event
    defer_cleanup = contextlib.nullcontext

    def __init__(self) -> None:
        self.deallocations: list[object] = []

    def get_memory_info(self) -> MemoryInfo:
        """Return the capacity of an H100, all of it free."""
        return MemoryInfo(_MEMORY_BYTES, _MEMORY_BYTES)

    def memalloc(self, bytesize: int, **options: bool) -> NDArray[np.uint8]:
        """Return host memory."""
        return np.zeros(bytesize, np.uint8)

    memhostalloc = memalloc

    def synchronize(self) -> None:
        """Do nothing."""

    reset = synchronize
