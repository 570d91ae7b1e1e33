"""`simulate_all`, and the environment variable and pytest option that turn it on for a process."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper.errors import DataRace
from numba_hopper.runtime import simulated_arguments
from numba_hopper.runtime.views import View

ROOT = Path(__file__).parents[2]


@cuda.jit
def add_one(values):
    values[cuda.grid(1)] += 1


@cuda.jit
def accumulate(source, out):
    out[0] += source[cuda.grid(1)]


def test_a_program_with_device_arrays_streams_and_signatures_runs_unchanged():
    with nh.simulate_all():
        assert cuda.is_available() and not nh.has_gpu()
        truncate = cuda.jit("int32(int32)", device=True)(lambda x: x)

        @cuda.jit("void(float32[:], float32[:])")
        def kernel(out, values):
            out[cuda.grid(1)] = truncate(values[cuda.grid(1)])

        stream, start, end = cuda.stream(), cuda.event(), cuda.event()
        values = cuda.to_device(np.arange(64, dtype=np.float32) / 2, stream=stream)
        out = cuda.device_array_like(values, stream=stream)
        start.record(stream)
        kernel[2, cuda.get_current_device().WARP_SIZE, stream](out, values)
        add_one.forall(8, 8)(out[8:])
        end.record(stream)
        assert cuda.event_elapsed_time(start, end) > 0
        assert out.copy_to_host(stream=stream).tolist() == [i // 2 + (8 <= i < 16) for i in range(64)]


def test_races_are_reported_and_everything_is_restored():
    def get_state():
        return cuda.to_device, cuda.is_available(), dict(vars(type(add_one))), nh.has_gpu()

    before = get_state()
    with pytest.raises(DataRace, match=r"out\[0\]"), nh.simulate_all(), nh.simulate_all(seed=1):
        accumulate[1, 2](np.ones(2), np.zeros(1))
    assert get_state() == before


def test_the_environment_accepts_a_race_by_its_line(monkeypatch):
    monkeypatch.setenv(
        "NUMBA_HOPPER_ACCEPT_RACES", f"{Path(__file__).name}:{accumulate.py_func.__code__.co_firstlineno + 2}"
    )
    with nh.simulate_all():
        accumulate[1, 2](np.ones(2), out := np.zeros(1))
    assert out[0] in (1, 2)


def test_a_kernel_writes_to_a_captured_device_array():
    with nh.simulate_all():
        counter = cuda.to_device(np.zeros(1))

        @cuda.jit
        def count():
            cuda.atomic.add(counter, 0, 1)
            counter[0] += 1

        count[1, 1]()
        count[1, 1]()
        assert counter.copy_to_host()[0] == 4


def test_host_arrays_are_copied_as_numba_copies_them():
    values = np.ones(4)
    with nh.simulate_all():
        add_one[1, 4](cuda.In(values) if hasattr(cuda, "In") else values.copy())
        add_one[1, 2](cuda.InOut(values) if hasattr(cuda, "InOut") else values)
        mapped = cuda.mapped_array(2)
        add_one[1, 2](mapped)
    assert values.tolist() == [2, 2, 1, 1] and mapped.tolist() == [1, 1]


@pytest.mark.compiler
def test_numbas_own_reductions_ufuncs_and_typing_errors():
    def add(x, y):
        return x + y

    with nh.simulate_all():
        assert cuda.reduce(add)(np.arange(100.0)) == 4950
        ufunc = cuda.vectorize(["float32(float32, float32)"])(add)
        assert ufunc(np.ones(3, np.float32), np.float32(2)).tolist() == [3, 3, 3]
        with pytest.raises(Exception, match="Failed in cuda mode pipeline"):
            cuda.jit(lambda out: None if out.size else out.missing)[1, 1](np.zeros(1))


@pytest.mark.gpu
def test_arrays_on_the_gpu_are_copied_back_and_declared_kernels_compile_afterwards():
    values = cuda.to_device(np.zeros(64))
    with nh.simulate_all():
        add_one[1, 32](values[32:])
        kernel = cuda.jit("void(float64[::1])")(add_one.py_func)
        with pytest.raises(DataRace):
            accumulate[1, 2](values, values[1:])
    values[:2].copy_to_device(np.zeros(2))
    kernel[1, 64](values)
    nh.simulate(add_one)[1, 1](values)
    assert values.copy_to_host().tolist() == [2] + [1] * 31 + [2] * 32


USERS_TEST = """
import numpy as np, pytest
from numba.cuda import jit, to_device, grid

@jit
def racy(out):
    out[0] += grid(1)

def test_race():
    with pytest.raises(Exception, match="data race"):
        racy[1, 2](to_device(np.zeros(1)))
"""


@pytest.mark.parametrize("switch", ["variable", "option"])
def test_a_process_that_never_imports_the_library_is_simulated(tmp_path, switch):
    (tmp_path / "test_user.py").write_text(USERS_TEST)
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment.pop("NUMBA_ENABLE_CUDASIM", None)  # under which `numba.cuda` has no `grid` to import
    if switch == "variable":
        environment["NUMBA_HOPPER_SIMULATE"] = "1"
        startup = (ROOT / "numba_hopper.pth").read_text()  # which an installed package runs by itself
        command = ["-c", f"{startup}import test_user; test_user.test_race()"]
    else:
        command = ["-m", "pytest", "-q", "-p", "pytest_numba_hopper", "--simulate-kernels"]
    result = subprocess.run(
        [sys.executable, *command], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_overlapping_device_arrays_share_one_host_copy(monkeypatch):
    memory, copies = np.zeros(8), []

    def copy(destination, source, nbytes, device):
        copies.append(nbytes)
        ctypes.memmove(destination, source, nbytes)

    def get_device_view(array):
        return View(array.ctypes.data, array.shape, array.strides, array.dtype, 0, array)

    monkeypatch.setattr(simulated_arguments, "_copy_device_memory", copy)
    with simulated_arguments.HostArguments(
        tuple(map(get_device_view, (memory[:4], memory[3:6]))), False
    ) as args:
        first, second = args.values
        first[3] = 7
        assert second[0] == 7 and memory[3] == 0
    assert memory[3] == 7 and copies == [48, 48]
