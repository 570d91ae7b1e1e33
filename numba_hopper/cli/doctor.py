"""`doctor`: what is installed and usable, and how to fix what is not."""

import platform
from collections.abc import Iterator
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

import numba_hopper as nh
from numba_hopper.runtime import backends, driver


class Finding(NamedTuple):
    """One line of the report. `fix` is empty if all is well; `is_broken` means the install needs it."""

    subject: str
    state: str
    fix: str = ""
    is_broken: bool = False


def _get_version(package: str) -> str:
    return next((each.version for each in metadata.distributions(name=package)), "not installed")


def _probe_kernel(out: Any) -> None:
    nh.cluster.dims(2)
    out[cuda.blockIdx.x] = nh.cluster.rank()


def collect_findings() -> Iterator[Finding]:
    """Check each thing that the next one depends on, and stop at the first that is missing."""
    yield Finding("numba_hopper", f"{nh.__version__} on Python {platform.python_version()}")
    for package in ("numpy", "numba", "numba-cuda"):
        yield Finding(package, _get_version(package))
    if problem := backends.find_compiler_problem():
        yield Finding("compiler", "unusable, so kernels can only be simulated", problem, backends.can_lower())
        return
    from cuda.bindings import nvjitlink

    linker = nvjitlink.version()
    try:
        nh.compile_for(_probe_kernel, (np.zeros(2, np.int32),))
    except Exception as error:  # the libraries fail in many ways when their versions do not match
        yield Finding(
            "compiler",
            f"fails: {str(error).splitlines()[0]}",
            f"{backends.INSTALL_HINT} in a fresh environment",
            True,
        )
        return
    yield Finding("compiler", "CUDA {}.{}, compiles for sm_90a".format(*linker))
    if not cuda.is_available():
        yield Finding(
            "GPU",
            "none, or no NVIDIA driver",
            "kernels compile and simulate; to run them, use an H100 or H200",
        )
        return
    major, minor = divmod(driver.get_driver_version() // 10, 100)
    if major < linker[0]:
        yield Finding(
            "driver",
            f"supports CUDA {major}.{minor}, older than the compiler",
            f"upgrade it, or install numba-hopper[cu{major}]",
            True,
        )
        return
    yield Finding("driver", f"supports CUDA {major}.{minor}")
    problem = backends.find_gpu_problem()
    yield Finding(
        "GPU",
        cuda.get_current_device().name,
        f"{problem}; kernels have only been run on the H100 and the H200" if problem else "",
    )


def main() -> int:
    """Print the findings. Fails if the installation is broken, but not for a missing GPU."""
    is_broken = False
    for finding in collect_findings():
        print(
            f"{finding.subject:<14}{finding.state}" + (f"\n{'':<14}-> {finding.fix}" if finding.fix else "")
        )
        is_broken |= finding.is_broken
    return int(is_broken)
