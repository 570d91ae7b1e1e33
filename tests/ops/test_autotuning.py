import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper.errors import LaunchError
from numba_hopper.ops import autotuning, kernel_timing
from numba_hopper.runtime import backends

pytestmark = pytest.mark.compiler


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_HOPPER_CACHE_DIR", str(tmp_path))


def make_kernel(config):
    count = 200 if config == "spills" else 1
    is_valid, is_slow = config != "invalid", config == "slow"

    @cuda.jit(launch_bounds=(1024, 1))
    def increment(x, alias):
        nh.static_assert(is_valid, "this configuration is invalid")
        values = nh.registers(count, np.float32)
        for i in nh.unroll(count):
            values[i] = x[i]
        cuda.syncthreads()
        if is_slow:
            cuda.nanosleep(500_000)
        for i in nh.unroll(count):
            alias[i] = values[i] + np.float32(1)

    return increment


def autotune(configs):
    return nh.autotune(
        make_kernel, configs, dims=lambda config, *args: (1, 2048 if config == "too large" else 1)
    )


def make_array():
    return cuda.to_device(np.zeros(200, np.float32)) if nh.has_gpu() else np.zeros(200, np.float32)


def test_the_error_gives_the_reason_for_each_configuration():
    x = make_array()
    with pytest.raises(LaunchError, match=r"(?s)'invalid': .*is invalid.*'spills': it spills") as caught:
        autotune(["invalid", "spills"])(x, x)
    assert caught.value.line.file == __file__


def test_a_valid_configuration_runs_once_for_each_call():
    x, tuned = make_array(), autotune(["invalid", "too large", "fast"])
    for _ in range(2):
        tuned(x, x)
    assert (x[0], tuned.get_best_config(x, x)) == (2, "fast")


def test_host_arrays_are_simulated_beside_an_older_gpu(monkeypatch):
    monkeypatch.setattr(backends, "find_driver_problem", lambda: None)
    monkeypatch.setattr(backends, "has_gpu", lambda: False)
    x = np.zeros(200, np.float32)
    autotune(["fast"])(x, x)
    assert x[0] == 1


def test_worker_processes_report_an_invalid_configuration():
    x, configs, problems = np.zeros(200, np.float32), ["invalid", "fast"], {}
    types = [(autotuning._get_host_argument_type(x),) * 2] * len(configs)
    assert autotune(configs)._compile_candidates(types, nh.ops.H100.arch, problems) == [1]
    assert "is invalid" in problems[0]


@pytest.mark.gpu
def test_the_fastest_configuration_wins_and_is_remembered_on_disk(monkeypatch):
    x, configs = make_array(), ["slow", "too large", "fast", "spills"]
    assert autotune(configs).get_best_config(x, x) == "fast"
    assert not x.copy_to_host().any()
    monkeypatch.delattr(kernel_timing, "KernelTimer")
    assert autotune(configs).get_best_config(x, x) == "fast"


@pytest.mark.parametrize("seed", range(10))
def test_merged_ranges_are_disjoint_and_keep_each_array_whole(seed):
    pairs = np.sort(np.random.default_rng(seed).integers(0, 60, (4, 2))).tolist()
    merged = kernel_timing.merge_ranges(pairs)
    assert [address for each in merged for address in each] == sorted(
        {a for pair in pairs for a in range(*pair)}
    )
    assert all(
        any(start in each and end - 1 in each for each in merged) for start, end in pairs if start < end
    )
