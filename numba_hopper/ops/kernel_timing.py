"""Times launches on copies of their arrays, so that the originals are never written."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from numba_hopper.ops.workspace import Workspace
from numba_hopper.runtime import driver
from numba_hopper.runtime.devices import Context
from numba_hopper.runtime.launch_params import LaunchConfig, PackedLaunch, get_variable_leaves
from numba_hopper.runtime.tensor_map import TensorMap
from numba_hopper.runtime.views import View

_ROUND_COUNT = 15
_ALIGNMENT = 256  # a copy's address is congruent to the original's modulo this
_CACHE_FLUSH_BYTES = 2**27  # more than L2 holds; the write also covers the host's launch latency


def _get_view(leaf: View | TensorMap) -> View:
    return leaf.view if isinstance(leaf, TensorMap) else leaf


def merge_ranges(ranges: Sequence[tuple[int, int]]) -> list[range]:
    """Return disjoint ranges that cover the non-empty `(start, end)` pairs, so that aliases stay aliases."""
    merged: list[range] = []
    for start, end in sorted(pair for pair in ranges if pair[0] < pair[1]):
        if merged and start < merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, end))
        else:
            merged.append(range(start, end))
    return merged


class KernelTimer:
    """Holds a copy of each array in `args`, in which arrays are views, for work on `stream`."""

    def __init__(self, args: Sequence[Any], context: Context, stream: int) -> None:
        self._context, self._stream = context, stream
        self._call = functools.partial(driver.call_in_context, context.handle)
        originals = merge_ranges([_get_view(leaf).get_address_range() for leaf in get_variable_leaves(args)])
        self._copies = {each: Workspace(len(each) + _ALIGNMENT, context, stream) for each in originals}
        self._flush_buffer = Workspace(_CACHE_FLUSH_BYTES, context, stream)

    def _translate(self, address: int) -> int:
        for original, copy in self._copies.items():
            if address in original:
                return copy.address + (original.start - copy.address) % _ALIGNMENT + address - original.start
        return self._flush_buffer.address  # of an empty array

    def prepare_launch(self, kernel: Any, config: LaunchConfig, args: Sequence[Any]) -> Callable[[], None]:
        """Return a function that launches on the copies. It is called once, so that a refusal shows."""
        device, context, _ = self._context
        packed = PackedLaunch(kernel, config, args, device, context, constant_scalars=True)
        values: list[object] = []
        for leaf in get_variable_leaves(args):
            address = self._translate(_get_view(leaf).address)
            values.append(leaf.get_encoder()(address) if isinstance(leaf, TensorMap) else address)
        launch = functools.partial(packed.launch, self._stream, values)
        self._restore_copies()
        launch()
        return launch

    def _restore_copies(self) -> None:
        copy = driver.import_bindings().cuMemcpyDtoDAsync
        for original in self._copies:
            self._call(copy, self._translate(original.start), original.start, len(original), self._stream)

    def measure(self, launches: Sequence[Callable[[], None]]) -> list[float]:
        """Return the median milliseconds of each launch, with a cold L2. The launches are interleaved."""
        cu, call, stream = driver.import_bindings(), self._call, self._stream
        start, end = (call(cu.cuEventCreate, 0) for _ in range(2))
        times: list[list[float]] = [[] for _ in launches]
        for _ in range(_ROUND_COUNT):
            for launch, samples in zip(launches, times, strict=True):
                self._restore_copies()
                call(cu.cuMemsetD8Async, self._flush_buffer.address, 0, _CACHE_FLUSH_BYTES, stream)
                call(cu.cuEventRecord, start, stream)
                launch()
                call(cu.cuEventRecord, end, stream)
                call(cu.cuEventSynchronize, end)
                samples.append(call(cu.cuEventElapsedTime, start, end))
        for event in (start, end):
            call(cu.cuEventDestroy, event)
        return [statistics.median(samples) for samples in times]
