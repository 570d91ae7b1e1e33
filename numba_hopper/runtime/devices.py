"""The limits of the GPU, or of the partition of it, that a launch runs on."""

import functools
from typing import NamedTuple

from numba import cuda

from numba_hopper.isa.targets import Arch
from numba_hopper.limits import H100_SM_COUNT, MAX_CLUSTER_SIZE, MAX_SHARED_BYTES, SHARED_BYTES_PER_SM
from numba_hopper.runtime import driver, streams

_EMPTY_KERNEL = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n\0"


class DeviceLimits(NamedTuple):
    """The resources that a planner may use. A MIG instance or a green context has fewer than its GPU."""

    arch: Arch
    sm_count: int
    cluster_counts: tuple[int, ...]
    """Entry `size - 1` is the number of co-resident clusters of `size` blocks, at one block per SM."""
    max_shared_bytes: int = MAX_SHARED_BYTES
    """Shared memory per block, with opt-in."""
    shared_bytes_per_sm: int = SHARED_BYTES_PER_SM

    @property
    def max_cluster_size(self) -> int:
        """The largest cluster that can be scheduled, at one block per SM."""
        return max(size for size, count in enumerate(self.cluster_counts, 1) if count)


H100 = DeviceLimits(Arch(90, "a"), H100_SM_COUNT, (132, 66, 39, 30, 22, 17, 15, 15, *[7] * 8))
"""An H100 SXM or an H200. The counts of clusters of more than 8 blocks are estimates."""

SIMULATED_DEVICE = DeviceLimits(
    Arch(90, "a"), 4, tuple(max(4 // size, 1) for size in range(1, MAX_CLUSTER_SIZE + 1))
)


class Context(NamedTuple):
    """A CUDA context on the GPU `device`. Its `id` is unique, whereas the driver reuses a `handle`."""

    device: int
    handle: int
    id: int

    @classmethod
    def from_stream(cls, stream: int, device: int) -> "Context":
        """Return the context in which work on `stream` runs."""
        handle = streams.find_context(stream, device)
        return cls(device, handle, int(driver.check_result(driver.import_bindings().cuCtxGetId(handle))))

    @property
    def is_primary(self) -> bool:
        """Whether it is the GPU's primary context, which has all the SMs and is never destroyed."""
        return self.handle == driver.get_primary_context(self.device)


@functools.lru_cache(maxsize=64)
def query_limits(context: Context) -> DeviceLimits:
    """Return the limits of a context, on a GPU of compute capability 9.0 or later."""
    cu, gpu = driver.import_bindings(), cuda.gpus[context.device]
    sm_count, shared_bytes = int(gpu.MULTIPROCESSOR_COUNT), int(gpu.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
    if not context.is_primary:
        resource_type = cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
        sm_count = int(driver.check_result(cu.cuCtxGetDevResource(context.handle, resource_type)).sm.smCount)
    major, minor = gpu.compute_capability
    return DeviceLimits(
        Arch(10 * major + minor, "a"),
        sm_count,
        _query_cluster_counts(context, sm_count, shared_bytes),
        shared_bytes,
        int(gpu.MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
    )


def _query_cluster_counts(context: Context, sm_count: int, shared_bytes: int) -> tuple[int, ...]:
    """Ask the occupancy calculator about a kernel whose shared memory limits it to one block per SM."""
    cu = driver.import_bindings()
    call = functools.partial(driver.call_in_context, context.handle)
    # The module stays loaded: unloading would synchronize the device, which a graph capture forbids.
    function = call(cu.cuModuleGetFunction, call(cu.cuModuleLoadData, _EMPTY_KERNEL), b"empty")
    attributes = cu.CUfunction_attribute
    call(
        cu.cuFuncSetAttribute,
        function,
        attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
        shared_bytes,
    )
    call(cu.cuFuncSetAttribute, function, attributes.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)

    def query_count(size: int) -> driver.DriverResult:
        attribute, launch = cu.CUlaunchAttribute(), cu.CUlaunchConfig()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        attribute.value.clusterDim.x, attribute.value.clusterDim.y, attribute.value.clusterDim.z = size, 1, 1
        launch.gridDimX, launch.gridDimY, launch.gridDimZ = size, 1, 1
        launch.blockDimX, launch.blockDimY, launch.blockDimZ = 32, 1, 1
        launch.sharedMemBytes, launch.attrs, launch.numAttrs = shared_bytes, [attribute], 1
        status, count = cu.cuOccupancyMaxActiveClusters(function, launch)
        is_too_large = status == cu.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE
        return (cu.CUresult.CUDA_SUCCESS, 0) if is_too_large else (status, count)

    sizes = range(2, MAX_CLUSTER_SIZE + 1)
    return sm_count, *(min(int(call(query_count, size)), sm_count // size) for size in sizes)
