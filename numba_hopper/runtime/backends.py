"""What this process can do: compile kernels, and launch them on a GPU."""

import importlib.util
import sys
from typing import NamedTuple

from numba import config, cuda

from numba_hopper.isa.targets import Arch
from numba_hopper.runtime import driver

INSTALL_HINT = "install numba-hopper[cu13], or [cu12] for a driver older than 580"
_NEWEST_COMPILER_PYTHON = (3, 14)  # the environment markers of the extras in pyproject.toml agree
_HOPPER = Arch(90, "a")


class Simulation(NamedTuple):
    """The settings of `simulate_all`."""

    seed: int
    arch: str


simulation: Simulation | None = None  # set while every launch is simulated


def is_simulating() -> bool:
    """Whether plain launches run on the CPU, under `simulate_all` or `NUMBA_ENABLE_CUDASIM=1`."""
    return bool(simulation or config.ENABLE_CUDASIM)


def can_lower() -> bool:
    """Whether numba-cuda's compiler can be imported."""
    return not config.ENABLE_CUDASIM and importlib.util.find_spec("numba_cuda") is not None


def _explain_missing_numba_cuda() -> str:
    if sys.platform == "darwin":
        return "numba-cuda, the compiler, has no build for macOS; compile on Linux"
    if sys.version_info[:2] > _NEWEST_COMPILER_PYTHON:
        current, newest = (
            "{}.{}".format(*version) for version in (sys.version_info, _NEWEST_COMPILER_PYTHON)
        )
        return (
            f"numba-cuda, the compiler, has no wheel for Python {current}; create an environment with "
            f"`uv venv --python {newest}` and there {INSTALL_HINT}"
        )
    return f"numba-cuda, the compiler, is not installed; {INSTALL_HINT}"


def find_compiler_problem() -> str | None:
    """Return why kernels cannot be compiled here, with the fix; None if they can."""
    if config.ENABLE_CUDASIM:
        return "NUMBA_ENABLE_CUDASIM=1 turns the compiler off; unset it"
    if not can_lower():
        return _explain_missing_numba_cuda()
    from numba_hopper.lowering.numba_internals import has_compiler

    return None if has_compiler() else f"NVIDIA's compiler library, NVVM, is not installed; {INSTALL_HINT}"


def find_driver_problem() -> str | None:
    """Return why no GPU can run a kernel here; None if one can."""
    if problem := find_compiler_problem():
        return problem
    if simulation:
        return "every launch is simulated; leave nh.simulate_all, or unset NUMBA_HOPPER_SIMULATE"
    return None if cuda.is_available() else "there is no NVIDIA GPU, or no driver for it"


def find_gpu_problem(arch: Arch = _HOPPER) -> str | None:
    """Return why kernels for `arch` cannot run on the current GPU; None if they can."""
    if problem := find_driver_problem():
        return problem
    actual, required = cuda.gpus[driver.get_current_device()].compute_capability, divmod(arch.number, 10)
    if actual != required:
        return "the GPU has compute capability {}.{}, but {}.{} is required".format(*actual, *required)
    return None


def has_gpu() -> bool:
    """Whether this process can compile kernels and run them on a Hopper GPU."""
    return find_gpu_problem() is None
