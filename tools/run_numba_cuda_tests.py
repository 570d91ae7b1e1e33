"""Run numba-cuda's installed tests in the simulator, and compare the failures with the committed list.

    python tools/run_numba_cuda_tests.py [MODULE ...]

`NUMBA_ENABLE_CUDASIM=1` applies the tests' own skip markers and problem sizes for a simulator, and
`NUMBA_HOPPER_SIMULATE=1` sends their launches to this one. A kernel test is one that is not skipped and that
launches a kernel; any test that fails counts too. The exit status is 1 if an unlisted test fails or a listed
one passes.
"""

import argparse
import collections
import contextlib
import importlib
import importlib.util
import inspect
import io
import multiprocessing
import os
import signal
import sys
import time
import tomllib
import unittest
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import pytest

EXPECTED_FAILURES = Path(__file__).with_name("numba_cuda_failures.toml")
DIRECTORIES = ("cudapy", "cudadrv", "doc_examples")
PACKAGE = "numba.cuda.tests"
TIMEOUT_SECONDS = 30  # of CPU time, for one test


class Outcome(NamedTuple):
    """The result of a kernel test. `error` is the traceback of its first failure, or empty."""

    name: str
    error: str
    seconds: float


def list_modules() -> list[str]:
    root = Path(importlib.util.find_spec("numba_cuda").origin).parent / "numba/cuda/tests"
    paths = (path for directory in DIRECTORIES for path in sorted((root / directory).glob("test_*.py")))
    return [f"{path.parent.name}.{path.stem}" for path in paths]


def iterate_tests(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for item in suite:
        yield from iterate_tests(item) if isinstance(item, unittest.TestSuite) else [item]


@contextlib.contextmanager
def count_launches() -> Iterator[list[object]]:
    """Yield a list that receives each kernel that is launched in the simulator."""
    from numba_hopper.runtime.simulate import Simulator

    kernels, original = [], Simulator._launch

    def launch(simulator, *args):
        kernels.append(simulator.kernel)
        return original(simulator, *args)

    Simulator._launch = launch
    try:
        yield kernels
    finally:
        Simulator._launch = original


def load_tests(module: ModuleType) -> Iterator[tuple[str, unittest.TestCase]]:
    """Yield the name and the test of each method, and of each test function that needs no fixture."""
    yield from (
        (test.id(), test) for test in iterate_tests(unittest.defaultTestLoader.loadTestsFromModule(module))
    )
    for name, function in vars(module).items():
        if (
            name.startswith("test_")
            and inspect.isfunction(function)
            and not inspect.signature(function).parameters
        ):
            marks = getattr(function, "pytestmark", ())
            if not any(mark.name == "skipif" and mark.args[0] for mark in marks):
                yield f"{module.__name__}.{name}", unittest.FunctionTestCase(function)


def raise_timeout(*args: object) -> None:
    raise TimeoutError(f"the test took more than {TIMEOUT_SECONDS} s of CPU time")


def run_module(module: str) -> list[Outcome]:
    """Return the outcomes of one module's kernel tests."""
    importlib.import_module("numba_hopper")
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGPROF, raise_timeout)
    outcomes = []
    try:
        tests = list(load_tests(importlib.import_module(f"{PACKAGE}.{module}")))
    except (unittest.SkipTest, pytest.skip.Exception):
        return []
    except Exception as error:
        return [Outcome(module, f"the import failed: {error!r}", 0)]
    for test_id, test in tests:
        result, start = unittest.TestResult(), time.process_time()
        with count_launches() as kernels, contextlib.redirect_stdout(io.StringIO()):
            signal.setitimer(signal.ITIMER_PROF, TIMEOUT_SECONDS)
            with contextlib.suppress(pytest.skip.Exception):
                unittest.TestSuite([test]).run(result)
            signal.setitimer(signal.ITIMER_PROF, 0)
        errors = [text for _, text in result.errors + result.failures]
        if errors or (kernels and not result.skipped):
            name = test_id.removeprefix(f"{PACKAGE}.")
            outcomes.append(Outcome(name, errors[0] if errors else "", time.process_time() - start))
    return outcomes


def load_expected_failures() -> dict[str, str]:
    """Return the category of each listed test."""
    categories = tomllib.loads(EXPECTED_FAILURES.read_text())
    return {
        name: category
        for category, groups in categories.items()
        for group in groups
        for name in group["tests"]
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("modules", nargs="*", help="such as cudapy.test_atomics; by default all")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="the number of processes")
    parser.add_argument(
        "--compiler",
        action="store_true",
        help="without NUMBA_ENABLE_CUDASIM: compile too, and skip fewer tests",
    )
    options = parser.parse_args()
    os.environ.update(NUMBA_HOPPER_SIMULATE="1", NUMBA_ENABLE_CUDASIM=str(int(not options.compiler)))
    modules, expected = options.modules or list_modules(), load_expected_failures()
    outcomes, mismatch_count = [], 0
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for outcome in (each for batch in pool.map(run_module, modules) for each in batch):
            outcomes.append(outcome)
            if bool(outcome.error) != (outcome.name in expected):
                mismatch_count += 1
                print(
                    f"UNEXPECTED {outcome.name}\n{outcome.error or 'It passes, but is listed.'}", flush=True
                )
    if not options.modules:
        for name in expected.keys() - {outcome.name for outcome in outcomes}:
            mismatch_count += 1
            print(f"UNEXPECTED {name}\nIt is listed, but did not run.")
    slowest = sorted(outcomes, key=lambda outcome: -outcome.seconds)[:8]
    print("Slowest:", *(f"{outcome.seconds:5.1f} s {outcome.name}" for outcome in slowest), sep="\n")
    failures = collections.Counter(expected.get(each.name, "unlisted") for each in outcomes if each.error)
    passed = len(outcomes) - failures.total()
    print(f"{passed} of {len(outcomes)} kernel tests pass ({passed / max(len(outcomes), 1):.1%}).")
    print("Failures:", ", ".join(f"{count} {category}" for category, count in failures.items()) or "none")
    return int(mismatch_count > 0)


if __name__ == "__main__":
    sys.exit(main())
