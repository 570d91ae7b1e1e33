"""Bulk and TMA copies that reduce into their destination."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from numba_hopper import ptx
from numba_hopper.errors import Invalid
from numba_hopper.sim.core.threads import Thread
from numba_hopper.sim.hardware.async_copy import Region, issue_copy_to_global, issue_copy_to_shared
from numba_hopper.sim.memory.arrays import Pointer
from numba_hopper.sim.models.registry import models
from numba_hopper.sim.models.tensor import make_store_box
from numba_hopper.sim.models.tensor_maps import TensorMapOperand

_COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "add": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _reduce_bytes(op: str, dtype: Any, old: Any, new: Any) -> Any:
    return _COMBINE[op](old.view(dtype), new.view(dtype)).view(old.dtype)


@models(ptx.cp_reduce_async_bulk_s2g)
def _s2g(thread: Thread, op: str, dst: Pointer, src: Pointer, nbytes: int) -> None:
    issue_copy_to_global(
        thread,
        "a bulk reduction",
        Region.from_pointer("src", src, nbytes),
        Region.from_pointer("dst", dst, nbytes),
        "update",
    )
    memory = dst.buffer.bytes(dst.addr, nbytes)
    memory[:] = _reduce_bytes(op, dst.dtype.dtype, memory, src.buffer.bytes(src.addr, nbytes))


@models(ptx.cp_reduce_async_bulk_s2c)
def _s2c(thread: Thread, op: str, dst: Pointer, src: Pointer, nbytes: int, bar: Pointer) -> None:
    if dst.buffer.block is thread.block:
        raise Invalid("dst is in the caller's own block, but must be in another; use ptx.red there")
    source, data = Region.from_pointer("src", src, nbytes), src.buffer.bytes(src.addr, nbytes)
    combine = functools.partial(_reduce_bytes, op, dst.dtype.dtype)
    issue_copy_to_shared(thread, "a bulk reduction", dst, data, bar, source, combine=combine)


@models(ptx.cp_reduce_async_bulk_tensor)
def _tensor(
    thread: Thread, op: str, tensor_map: TensorMapOperand, coords: tuple[int, ...], src: Pointer
) -> None:
    box = make_store_box(tensor_map, coords)
    values, source = box.gather_store_values(src)
    issue_copy_to_global(thread, "a TMA reduction", source, box.region, "update")
    if values.size:
        box.elements[...] = _reduce_bytes(op, box.map.map_layout.dtype, box.elements, values)
