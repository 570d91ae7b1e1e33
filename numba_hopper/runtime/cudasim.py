"""Under `NUMBA_ENABLE_CUDASIM=1`, handing the kernels that use this library to its own simulator."""

from typing import Any

from numba_hopper.lang import references
from numba_hopper.runtime.launch_params import flatten_arguments
from numba_hopper.runtime.simulate import simulate
from numba_hopper.runtime.tensor_map import TensorMap


def uses_library(kernel: Any, args: tuple[Any, ...]) -> bool:
    """Whether a kernel, a helper of it or an argument involves this library."""
    values = [kernel, *flatten_arguments(args)]
    return any(isinstance(value, TensorMap) for value in values) or references.uses_library(values)


def install() -> None:
    """Make Numba's simulator hand over the launches for which `uses_library` holds."""
    from numba_hopper.sim.numba_internals import patch_numba_simulator

    patch_numba_simulator(uses_library, simulate)
