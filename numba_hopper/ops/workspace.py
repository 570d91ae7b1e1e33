"""Workspace that is allocated and freed in stream order: quickly, and inside a CUDA graph too."""

import functools
from typing import Any

from numba_hopper.runtime import driver
from numba_hopper.runtime.devices import Context

_POOL_RELEASE_THRESHOLD = 256 * 2**20  # bytes that stay in the pool between calls


@functools.cache
def _get_pool(device: int) -> Any:
    cu = driver.import_bindings()
    properties = cu.CUmemPoolProps()
    properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = device
    pool = driver.check_result(cu.cuMemPoolCreate(properties))
    attribute = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    driver.check_result(cu.cuMemPoolSetAttribute(pool, attribute, cu.cuuint64_t(_POOL_RELEASE_THRESHOLD)))
    return pool


class Workspace:
    """Memory at `address` for the work that is enqueued on `stream` while this object lives."""

    address = 0

    def __init__(self, nbytes: int, context: Context, stream: int) -> None:
        self._context, self._stream = context.handle, stream
        allocate, pool = driver.import_bindings().cuMemAllocFromPoolAsync, _get_pool(context.device)
        self.address = int(driver.call_in_context(context.handle, allocate, max(nbytes, 1), pool, stream))

    def __del__(self) -> None:
        if self.address:
            driver.call_in_context(
                self._context, driver.import_bindings().cuMemFreeAsync, self.address, self._stream
            )
