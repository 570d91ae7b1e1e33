"""Keeps arrays alive until the work that uses them is complete.

A caching allocator reuses a freed array at once, in the order of its own stream. A kernel on another
stream would then read or write memory that has a new owner.
"""

import functools
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from numba_hopper.runtime import driver, streams

MAX_RETAINED_BYTES = 2**30  # per stream; beyond it, the caller waits instead of running further ahead
_BATCH_SECONDS = 0.005


@dataclass
class _Batch:
    """Arrays by `id`, and an event that follows their last use."""

    event: Any
    arrays: dict[int, object] = field(default_factory=dict)
    nbytes: int = 0

    def release(self) -> None:
        cu = driver.import_bindings()
        cu.cuEventSynchronize(self.event)  # an error is sticky, and the user's next call reports it
        cu.cuEventDestroy(self.event)
        self.arrays.clear()


_lock = threading.Lock()
_has_batches = threading.Event()
_batches: dict[tuple[int, int, int], _Batch] = {}


def retain_until_complete(arrays: Iterable[tuple[object, int]], stream: int, device: int) -> None:
    """Hold references to `arrays`, given with their sizes in bytes, until the work now on `stream` ends."""
    cu, key = driver.import_bindings(), (stream, device, threading.get_ident())
    with _lock:
        batch = _batches.get(key)
        if batch is None or cu.cuEventRecord(batch.event, stream)[0]:  # the thread may have no context
            context = streams.find_context(stream, device)
            if batch is None:
                flags = cu.CUevent_flags.CU_EVENT_DISABLE_TIMING | cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC
                batch = _batches[key] = _Batch(driver.call_in_context(context, cu.cuEventCreate, flags))
                _start_release_thread()
                _has_batches.set()
            driver.call_in_context(context, cu.cuEventRecord, batch.event, stream)
        for array, nbytes in arrays:
            if id(array) not in batch.arrays:
                batch.arrays[id(array)] = array
                batch.nbytes += nbytes
        if batch.nbytes <= MAX_RETAINED_BYTES:
            return
        del _batches[key]
    batch.release()


@functools.cache
def _start_release_thread() -> None:
    threading.Thread(target=_release_batches, name="numba_hopper.retention", daemon=True).start()


def _release_batches() -> None:
    cu = driver.import_bindings()
    # In the default mode, a wait on this thread would invalidate another thread's graph capture.
    cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    while _has_batches.wait():
        time.sleep(_BATCH_SECONDS)
        with _lock:
            batches = list(_batches.values())
            _batches.clear()
            _has_batches.clear()
        for batch in batches:
            batch.release()
