"""The pytest plugin: fixtures and markers for testing kernels, with or without a GPU.

pytest loads it in every project of an environment. It is therefore outside the package, whose import
extends Numba, and it imports the package only for a test session that already uses it.
"""

import functools
import os
import sys
from collections.abc import Callable, Generator
from typing import Any

import pytest

_MARKERS = (
    "gpu(arch='sm_90a'): skip unless a GPU of this target is present",
    "compiler: skip unless kernels can be compiled",
    "simulator: give the `run` fixture only the simulator, for kernels that must not reach a GPU",
    "target(arch): the target that the `run` fixture simulates, and requires of a GPU; sm_90a by default",
)
_BACKEND_PARAMETER = "numba_hopper_backend"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("numba_hopper")
    group.addoption(
        "--simulate-kernels",
        action="store_true",
        help="run every Numba CUDA launch on the CPU, with race checks, as NUMBA_HOPPER_SIMULATE=1 does",
    )
    group.addoption(
        "--accept-race",
        action="append",
        metavar="FILE:LINE",
        help="with --simulate-kernels, do not report the races at this line, or of this kind",
    )
    group.addoption("--sim-seed", type=int, default=0, help="the schedule with which kernels are simulated")
    parser.addini(
        "sim_skip_not_modelled",
        "skip, instead of failing, a simulated `run` test that raises NotModelled",
        type="bool",
        default=True,
    )


def _enable_simulation(options: Any) -> None:
    if getattr(options, "simulate_kernels", False):
        import _numba_hopper_startup

        os.environ.update(NUMBA_HOPPER_SIMULATE="1", NUMBA_HOPPER_SEED=str(options.sim_seed))
        if options.accept_race:
            os.environ["NUMBA_HOPPER_ACCEPT_RACES"] = ",".join(options.accept_race)
        _numba_hopper_startup.install()


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    _enable_simulation(early_config.known_args_namespace)  # a conftest.py may already use the GPU


def pytest_configure(config: pytest.Config) -> None:
    _enable_simulation(config.option)
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)


def _get_arch(item: pytest.Item) -> str:
    for marker in (*item.iter_markers("gpu"), *item.iter_markers("target")):
        if arguments := (*marker.args, *marker.kwargs.values()):
            return str(arguments[0])
    return "sm_90a"


def pytest_runtest_setup(item: pytest.Item) -> None:
    # Other projects have their own `gpu` and `compiler` markers.
    if "numba_hopper" not in sys.modules and _BACKEND_PARAMETER not in getattr(item, "fixturenames", ()):
        return
    from numba_hopper.isa.targets import Arch
    from numba_hopper.runtime import backends

    if item.get_closest_marker("compiler") and (problem := backends.find_compiler_problem()):
        pytest.skip(problem)
    if item.get_closest_marker("gpu") and (problem := backends.find_gpu_problem(Arch.parse(_get_arch(item)))):
        pytest.skip(problem)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    """Skip the simulated variant of a `run` test whose kernel the simulator cannot run."""
    if (
        pyfuncitem.funcargs.get(_BACKEND_PARAMETER) != "sim"
        or pyfuncitem.get_closest_marker("simulator")
        or not pyfuncitem.config.getini("sim_skip_not_modelled")
    ):
        return (yield)
    from numba_hopper.errors import NotModelled

    try:
        return (yield)
    except NotModelled as error:
        pytest.skip(str(error).partition("\n")[0])


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if _BACKEND_PARAMETER in metafunc.fixturenames:
        backends = [pytest.param("sim")]
        if not metafunc.definition.get_closest_marker("simulator"):
            backends.append(pytest.param("gpu", marks=pytest.mark.gpu))
        metafunc.parametrize(_BACKEND_PARAMETER, backends)


@pytest.fixture
def run(request: pytest.FixtureRequest, numba_hopper_backend: str) -> Callable[[Any], Any]:
    """`run(kernel)[grid, block](*args)` launches on NumPy arrays, in the simulator and on any GPU."""
    if numba_hopper_backend == "gpu":
        return lambda kernel: kernel
    from numba_hopper import simulate

    seed = request.config.getoption("--sim-seed")
    return functools.partial(simulate, seed=seed, arch=_get_arch(request.node))
