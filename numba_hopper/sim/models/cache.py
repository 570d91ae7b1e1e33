"""Prefetches and cache policies, which change no result."""

from numba_hopper import ptx
from numba_hopper.sim.core.threads import Thread
from numba_hopper.sim.hardware.async_copy import Region
from numba_hopper.sim.memory.arrays import Pointer
from numba_hopper.sim.models.registry import models


@models(ptx.createpolicy, ignoring="primary fraction secondary")
@models(ptx.createpolicy_range, ignoring="primary address primary_bytes total_bytes secondary")
def _createpolicy(thread: Thread) -> int:
    return 0


@models(ptx.prefetch, ignoring="address level")
@models(
    ptx.cp_async_bulk_prefetch_tensor,
    ptx.cp_async_bulk_prefetch_tensor_im2col,
    ignoring="tensor_map coords offsets",
)
@models(ptx.cp_async_bulk_prefetch_tensor_gather4, ignoring="tensor_map rows column")
def _prefetch(thread: Thread) -> None:
    """Do nothing. The address need not be valid."""


@models(ptx.cp_async_bulk_prefetch)
def _prefetch_bulk(thread: Thread, src: Pointer, nbytes: int) -> None:
    Region.from_pointer("src", src, nbytes)
