"""`HopperKernel`: a compiled kernel that uses this library, under Numba's standard launch.

A kernel is verified and converted just before its module is first loaded. Other kernels are not changed.
"""

import functools
import math
import warnings
from collections.abc import Sequence

from cuda.bindings import driver as cu

from numba_hopper.errors import Invalid, LaunchError, PerformanceWarning
from numba_hopper.isa.launches import Dim3, check_grid
from numba_hopper.isa.targets import Arch
from numba_hopper.limits import MAX_PORTABLE_CLUSTER_SIZE
from numba_hopper.lowering import kernel_metadata, numba_internals, verifier
from numba_hopper.lowering.emitters import watchdog
from numba_hopper.lowering.numba_internals import Kernel
from numba_hopper.lowering.types import TensorMapType

_Attribute = cu.CUfunction_attribute


class HopperKernel(numba_internals.ByValueKernel):
    """A compiled kernel that validates each launch, and takes tensor maps by value."""

    assembly: verifier.AssembledKernel
    by_value_type = TensorMapType

    @functools.cached_property
    def _checked_launches(self) -> set[object]:
        return set()

    def resolve_cluster(self, requested: Dim3 | None) -> Dim3 | None:
        """Return the cluster dimensions of a launch: the `requested` ones, or those the kernel declares."""
        declared = self.assembly.metadata.cluster
        if declared and requested and declared != requested:
            raise LaunchError(
                f"the launch asks for clusters of {requested}, but the kernel declares {declared}"
            )
        return requested or declared

    def prepare(self, grid: Dim3, block: Dim3, shared: int, cluster: Dim3 | None = None) -> int:
        """Validate a launch on the current device and set its opt-in attributes.

        Returns:
            The bytes of dynamic shared memory to launch with: `shared`, plus the kernel's relocated tiles.
        """
        shared += self.assembly.tile_bytes
        explicit_cluster = self.resolve_cluster(cluster)
        cluster = explicit_cluster or (1, 1, 1)
        try:
            check_grid(grid, cluster)
        except Invalid as violation:
            raise LaunchError(str(violation)) from None
        device = numba_internals.get_current_device()
        if (block, shared, explicit_cluster, device.id) in self._checked_launches:
            return shared
        self.assembly.check_cluster(explicit_cluster, LaunchError)
        self.assembly.check_block(block, LaunchError)
        max_dynamic_bytes = device.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN - self.shared_mem_per_block
        if shared > max_dynamic_bytes:
            raise LaunchError(
                f"the launch asks for {shared} bytes of dynamic shared memory, but the kernel's "
                f"{self.shared_mem_per_block} static bytes leave {max_dynamic_bytes}"
            )
        if shared:
            self.set_attribute(
                _Attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, max_dynamic_bytes, device.id
            )
        if math.prod(cluster) > MAX_PORTABLE_CLUSTER_SIZE:
            self.set_attribute(_Attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1, device.id)
        self._checked_launches.add((block, shared, explicit_cluster, device.id))
        return shared

    def launch(
        self, args: Sequence[object], griddim: Dim3, blockdim: Dim3, stream: object = 0, sharedmem: int = 0
    ) -> None:
        """Validate and launch. Converts the dimensions, because `LaunchConfig` rejects NumPy integers."""
        grid, block = ((int(x), int(y), int(z)) for x, y, z in (griddim, blockdim))
        self.launch_unchecked(args, grid, block, stream, self.prepare(grid, block, int(sharedmem)))


def convert_kernel(kernel: Kernel, assembly: verifier.AssembledKernel) -> None:
    """Convert `kernel` to a `HopperKernel` in place, and warn of the optimizations that ptxas dropped."""
    kernel.__class__, kernel.assembly = HopperKernel, assembly
    if not watchdog.is_enabled():  # the watchdog's own calls cause these warnings
        for message, line in assembly.get_performance_warnings():
            warnings.warn_explicit(message, PerformanceWarning, *(line or (__file__, 0)))


def wrap_kernel(kernel: Kernel) -> HopperKernel:
    """Return `kernel` as a `HopperKernel`. One that does not use this library is copied, not changed."""
    if not isinstance(kernel, HopperKernel):
        original, kernel = kernel, object.__new__(HopperKernel)
        vars(kernel).update(
            vars(original),
            assembly=verifier.AssembledKernel(
                kernel_metadata.KernelMetadata(), "", original.max_threads_per_block, None
            ),
        )
    return kernel


def _verify_and_convert(kernel: Kernel) -> None:
    if type(kernel) is Kernel and numba_internals.get_module(kernel.library) is not None:
        metadata = kernel_metadata.merge_metadata(kernel.library.modules)
        if metadata:
            major, minor, suffix = numba_internals.get_library_target(kernel.library)
            convert_kernel(
                kernel, verifier.assemble_kernel(kernel, metadata, Arch(10 * major + minor, suffix))
            )


numba_internals.call_before_load(_verify_and_convert)
numba_internals.defer_ptx_generation(lambda library: bool(kernel_metadata.merge_metadata(library.modules)))
