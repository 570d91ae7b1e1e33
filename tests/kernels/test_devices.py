"""Every family but GEMM plans within the limits of mocked devices, and assembles for later GPUs."""

import re

import numpy as np
import pytest

import numba_hopper as nh
from numba_hopper.errors import LaunchError
from numba_hopper.isa.targets import Arch

KB = 1024


def make_device(sm_count, max_cluster_size, shared_kb=227, arch="sm_90a"):
    counts = tuple(sm_count // size if size <= max_cluster_size else 0 for size in range(1, 17))
    return nh.ops.DeviceLimits(Arch.parse(arch), sm_count, counts, shared_kb * KB, (shared_kb + 1) * KB)


H100, SM_120 = make_device(132, 16), make_device(170, 8, 99, "sm_120a")
DEVICES = {
    "one SM": make_device(1, 1),
    "no clusters": make_device(16, 1, 99),
    "clusters of 2": make_device(8, 2),
    "clusters of 4": make_device(14, 4, 99),
    "clusters of 7": make_device(14, 7),
    "H20": make_device(78, 8),
    "sm_120": SM_120,
}


def zeros(dtype, *shape):
    return np.zeros(shape, dtype)  # the pages are never touched


def make_decode_args(heads, key_count):
    return zeros(np.float16, 1, heads, 128), *[zeros(np.float16, 1, 1, key_count, 128)] * 2


# Calls that take the largest clusters and the most shared memory.
LARGE_CALLS = {
    "softmax": (zeros(np.float32, 1, 2**21),),
    "rms_norm": (zeros(nh.bfloat16, 1, 2**21), zeros(nh.bfloat16, 2**21)),
    "cross_entropy": (zeros(np.float32, 1, 2**21), zeros(np.int64, 1)),
    "topk": (zeros(np.float32, 1, 2**20), 1024),
    "bincount": (zeros(np.int32, 2**21), 2**17),
    "jacobi": (zeros(np.float32, 512, 1024), 100),
    "decode_attention": make_decode_args(16, 8192),
}


def plan(call_on_device, device, name, *args):
    launches = call_on_device(device, getattr(nh.kernels, name), *args or LARGE_CALLS[name], execute=False)[1]
    assert launches
    return launches


def assert_within_limits(launches, device):
    for launch in launches:
        assert launch.cluster <= device.max_cluster_size
        assert launch.shared <= device.max_shared_bytes


@pytest.mark.parametrize(
    ("name", "grid", "block", "shared"),
    [
        ("softmax", 16, (512, 1), 224 * KB),
        ("rms_norm", 16, (512, 1), 224 * KB),
        ("cross_entropy", 16, (512, 1), 0),
        ("topk", 8, (512, 1), 48 * KB),
        ("bincount", (128, 1), 1024, 128 * KB + 16),
        ("jacobi", 16, (128, 4, 1), 192 * KB),
        ("decode_attention", 16, 160, 0),
    ],
)
def test_plans_of_a_full_h100(call_on_device, name, grid, block, shared):
    launch = plan(call_on_device, H100, name)[-1]
    assert (launch.grid, launch.block, launch.shared) == (grid, block, shared)


@pytest.mark.parametrize("device", DEVICES.values(), ids=DEVICES)
def test_random_plans_stay_within_the_limits(call_on_device, device):
    rng = np.random.default_rng(device.sm_count)
    for _ in range(5):
        count, rows, columns = (int(2 ** rng.uniform(0, limit)) for limit in (4, 10, 11))
        x = zeros(np.float32, count, rows * columns)
        for name, *args in (
            ("softmax", x),
            ("rms_norm", x, x[0]),
            ("cross_entropy", x, zeros(np.int64, count)),
            ("topk", x, min(columns, 1024)),
            ("bincount", x.ravel().view(np.int32), 50 * rows),
            ("jacobi", zeros(rng.choice(["f4", "f8"]), count, rows, columns), int(rng.integers(60))),
        ):
            assert_within_limits(plan(call_on_device, device, name, *args), device)
    (decode,) = plan(call_on_device, device, "decode_attention")
    assert decode.grid <= device.max_cluster_size  # the grid is one cluster


@pytest.mark.compiler
@pytest.mark.parametrize("name", LARGE_CALLS)
@pytest.mark.parametrize("device", [make_device(148, 16, arch="sm_100a"), SM_120], ids=["sm_100a", "sm_120a"])
def test_kernels_assemble_and_fit_on_later_gpus(call_on_device, device, name):
    launch = plan(call_on_device, device, name)[-1]
    report = launch.compile(str(device.arch))
    assert report.shared_bytes + launch.shared <= device.max_shared_bytes


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("topk", LARGE_CALLS["topk"]),
        ("bincount", LARGE_CALLS["bincount"]),
        ("jacobi", LARGE_CALLS["jacobi"]),
        ("decode_attention", LARGE_CALLS["decode_attention"]),
    ],
)
def test_error_names_the_shared_memory_limit(call_on_device, name, args):
    with pytest.raises(LaunchError, match=f"allows .*{16 * KB}"):
        plan(call_on_device, make_device(4, 2, 16), name, *args)


def test_row_that_exceeds_the_shared_memory_of_one_block(call_on_device):
    x = np.random.default_rng(0).standard_normal(5001, np.float32)
    result, launches = call_on_device(device := make_device(2, 1, 12), nh.kernels.softmax, x)
    assert_within_limits(launches, device)
    np.testing.assert_allclose(result, np.exp(x) / np.exp(x).sum(), rtol=1e-5)


def test_topk_with_fewer_threads_than_k(call_on_device):
    x = np.random.default_rng(0).standard_normal(2500, np.float32)
    result, (launch,) = call_on_device(make_device(2, 1), nh.kernels.topk, x, 600)
    assert (launch.grid, launch.block) == (1, (512, 1))
    np.testing.assert_array_equal(result.indices, np.argsort(-x)[:600])


def test_bincount_without_clusters(call_on_device):
    x = np.random.default_rng(0).integers(1500, size=12001)
    result, launches = call_on_device(device := make_device(2, 1, 21), nh.kernels.bincount, x, 1500)
    assert_within_limits(launches, device)
    np.testing.assert_array_equal(result, np.bincount(x, minlength=1500))


def test_jacobi_with_tiles_smaller_than_two_halos(call_on_device):
    expected = np.random.default_rng(0).standard_normal((42, 72))
    grid, device = expected.copy(), make_device(2, 1, 33)
    result, launches = call_on_device(device, nh.kernels.jacobi, grid, 2, out=grid)
    assert_within_limits(launches, device)
    for _ in range(2):
        u = expected
        u[1:-1, 1:-1] = ((u[:-2, 1:-1] + u[1:-1, :-2]) + (u[2:, 1:-1] + u[1:-1, 2:])) * 0.25
    np.testing.assert_array_equal(result, expected)


def test_jacobi_skips_clusters_with_zero_occupancy(call_on_device, monkeypatch):
    monkeypatch.setattr(
        nh.ops.Job, "get_max_active_clusters", lambda *args, cluster, shared: 8 * (cluster <= 2)
    )
    assert max(launch.cluster for launch in plan(call_on_device, H100, "jacobi")) <= 2


def test_decode_with_two_stages(call_on_device):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal(array.shape).astype(np.float16) for array in make_decode_args(2, 520))
    result, (launch,) = call_on_device(make_device(8, 2, 99), nh.kernels.decode_attention, q, k, v)
    assert launch.grid == 2
    weights = np.exp(q[0].astype(float) @ k[0, 0].T.astype(float) / 128**0.5)
    np.testing.assert_allclose(result[0], weights @ v[0, 0] / weights.sum(1, keepdims=True), atol=1e-3)


_GLOBAL_ACCESS = r"\b(ld|st|atom|red)\.(?!param|shared|local|async)|\bcp\.async"


@pytest.mark.compiler
@pytest.mark.parametrize("name", [*(name for name in LARGE_CALLS if name != "jacobi"), "attention"])
def test_pdl_kernels_wait_before_they_trigger_dependents_or_access_memory(call_on_device, name):
    args = [zeros(np.float16, 1, 1, 8, 64)] * 3 if name == "attention" else ()
    for launch in plan(call_on_device, H100, name, *args):
        if launch.programmatic:
            before, after = launch.compile().ptx.split("griddepcontrol.wait")
            assert "griddepcontrol.launch_dependents" in after
            assert "griddepcontrol" not in before
            assert not re.search(_GLOBAL_ACCESS, before)
