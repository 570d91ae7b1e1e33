"""`simulate_all`: sending every launch in the process to the simulator.

`host_api` replaces the memory, stream and device functions of a `cuda` module, and `dispatchers` the launch
methods of its kernels. `_numba_hopper_startup` turns it on for `NUMBA_HOPPER_SIMULATE=1`.
"""

import contextlib
import os
import sys
from collections.abc import Iterator

from numba_hopper.errors import Invalid
from numba_hopper.isa.targets import Arch
from numba_hopper.runtime import backends, driver
from numba_hopper.runtime.error_context import error_context

_CUDA_MODULES = ("numba.cuda", "numba_cuda_mlir.cuda")

_patches = contextlib.ExitStack()
_patched_modules: set[str] = set()


def patch_imported_modules() -> None:
    """Patch each `cuda` module that is imported and not yet patched."""
    from numba_hopper.runtime.drop_in import dispatchers, host_api  # on first use, to keep the import quick

    for name in _CUDA_MODULES:
        if (module := sys.modules.get(name)) and hasattr(module, "jit") and name not in _patched_modules:
            _patched_modules.add(name)
            dispatchers.patch_dispatchers(module, _patches)
            host_api.patch_host_api(module, _patches)


@contextlib.contextmanager
def simulate_all(seed: int = 0, arch: str = "sm_90a") -> Iterator[None]:
    """Within this context, every `kernel[grid, block](...)` in the process runs in the simulator.

    `cuda.is_available()` is true, and device arrays, streams and events are simulated in host memory, with
    or without a GPU. `NUMBA_HOPPER_SIMULATE=1` and `pytest --simulate-kernels` do the same for a
    whole process.

    Args:
        seed: Selects the schedule, as for `simulate`.
        arch: The simulated GPU, as for `simulate`.
    """
    with error_context("nh.simulate_all"):
        if not isinstance(seed, int):
            raise Invalid(f"seed is {seed!r}, but must be an integer")
        Arch.parse(arch)
    outer, backends.simulation = backends.simulation, backends.Simulation(seed, arch)
    try:
        patch_imported_modules()
        yield
    finally:
        backends.simulation = outer
        if outer is None:
            _patched_modules.clear()
            driver.get_device_count.cache_clear()
            _patches.close()


def enable_from_environment() -> None:
    """Simulate every launch from now on, if `NUMBA_HOPPER_SIMULATE` is set to anything but 0."""
    if os.environ.get("NUMBA_HOPPER_SIMULATE", "0") in ("", "0"):
        return
    if backends.simulation is None:
        backends.simulation = backends.Simulation(int(os.environ.get("NUMBA_HOPPER_SEED", "0")), "sm_90a")
    patch_imported_modules()
