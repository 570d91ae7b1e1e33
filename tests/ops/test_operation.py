"""A user's own operation: when it is planned again, and what it refuses."""

import dataclasses
import types
from typing import NamedTuple

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper.errors import LaunchError, TargetError
from numba_hopper.ops import Job, View, specialization
from numba_hopper.runtime import backends, devices, driver


@cuda.jit
def scale_kernel(x, factor, out):
    i = cuda.grid(1)
    if i < x.size:
        out[i] = x[i] * factor


@dataclasses.dataclass(frozen=True)
class Options:
    factor: float = dataclasses.field(compare=False)


class Pair(NamedTuple):
    array: object
    factor: object


@pytest.fixture
def planned():
    return []


@pytest.fixture
def scale(planned):
    @nh.ops.operation("scale")
    def plan_scale(job: Job, x: View, factor, out: View | None):
        planned.append(factor)
        out = job.get_output(out, x.shape, x.dtype, in_place=[x])
        job.launch(scale_kernel, nh.cdiv(x.size, 32), 32, x, getattr(factor, "factor", factor), out)
        return out

    return lambda x, factor, out=None: plan_scale(None, x, factor, out)


def test_alternating_geometries_are_each_planned_once(scale, planned):
    memory = np.arange(64.0)
    for _ in range(3):
        for x in (
            memory[:8],
            memory[2:10],
            memory[:9],
            memory[:16:2],
            memory[1:9],
            memory[:8].astype(np.float32),
        ):
            np.testing.assert_array_equal(scale(x, float("2.5")), 2.5 * x)
    assert len(planned) == 5  # the first two differ by 16 bytes in their addresses, and in nothing else


def test_settings_that_compare_equal_get_their_own_plans(scale, planned):
    x, factors = (
        np.ones(2),
        [
            1,
            1.0,
            True,
            np.float32(1),
            0.0,
            -0.0,
            Options(2.0),
            Options(3.0),
            Pair(None, 0.0),
            Pair(None, -0.0),
        ],
    )
    for factor in factors * 2:
        assert scale(x, factor).tobytes() == (x * getattr(factor, "factor", factor)).tobytes()
    assert len(planned) == len(factors)


def test_a_mutable_setting_is_planned_at_every_call(scale):
    options = types.SimpleNamespace(factor=2.0)
    for options.factor in (2.0, 3.0):
        assert scale(np.ones(1), options) == options.factor


def test_a_named_tuple_keeps_its_fields():
    @nh.ops.operation("scale")
    def scale(job, pair):
        job.launch(
            scale_kernel,
            1,
            32,
            pair.array,
            pair.factor,
            out := job.allocate_result(pair.array.shape, np.float64),
        )
        return Pair(out, out)

    assert scale(None, Pair(np.ones(2), 3.0)).array.tolist() == [3, 3]


def test_a_read_only_memmap_is_refused_after_a_writeable_one(scale, tmp_path):
    x, path = np.ones(8), tmp_path / "out"
    scale(x, 2.0, np.memmap(path, np.float64, "w+", shape=8))
    with pytest.raises(LaunchError, match="out is read-only"):
        scale(x, 2.0, np.memmap(path, np.float64, "r", shape=8))


def test_overlap_is_checked_at_every_call(scale):
    memory = np.ones(32)
    scale(memory[:8], 2.0, memory[16:24])
    scale(memory[:8], 2.0, memory[:8])
    with pytest.raises(LaunchError, match="out overlaps x"):
        scale(memory[:8], 2.0, memory[2:10])
    assert memory.tolist() == [2] * 8 + [1] * 8 + [2] * 8 + [1] * 8


def test_a_planner_returns_whole_arrays():
    @nh.ops.operation("part")
    def get_part(job, x):
        return job.allocate_result(x.shape, x.dtype)[1:]

    with pytest.raises(LaunchError, match="must return whole arrays"):
        get_part(None, np.ones(4))


@pytest.mark.skipif(backends.find_driver_problem() is None, reason="host arrays run on the GPU")
def test_the_limit_of_the_cpu_fallback_counts_outputs():
    column = np.ones((8000, 1), np.float16)
    with pytest.raises(LaunchError, match="2097152 bytes of inputs and outputs"):
        nh.kernels.matmul(column, column.T)


@pytest.mark.parametrize(
    ("capability", "has_instructions", "expected_sm_counts"),
    [((10, 0), True, [148]), ((10, 0), False, [148, 4]), ((8, 0), True, [4])],
)
def test_a_gpu_is_refused_only_for_missing_instructions(
    monkeypatch, capability, has_instructions, expected_sm_counts
):
    sm_counts, context = [], devices.Context(0, 1, 1)
    monkeypatch.setattr(backends, "find_driver_problem", lambda: None)
    monkeypatch.setattr(driver, "get_current_device", lambda: 0)
    monkeypatch.setattr(driver, "get_primary_context", lambda device: 1)
    monkeypatch.setattr(devices.Context, "from_stream", lambda stream, device: context)
    monkeypatch.setattr(
        devices, "query_limits", lambda context: devices.SIMULATED_DEVICE._replace(sm_count=148)
    )
    gpus = [types.SimpleNamespace(compute_capability=capability)]
    monkeypatch.setattr(specialization, "cuda", types.SimpleNamespace(gpus=gpus))

    @nh.ops.operation("probe")
    def probe(job):
        sm_counts.append(job.device.sm_count)
        if job.device.sm_count == 148 and not has_instructions:
            raise TargetError("wgmma needs sm_90a, but the target is sm_100a")

    probe(None)
    probe(None)
    assert sm_counts == expected_sm_counts
