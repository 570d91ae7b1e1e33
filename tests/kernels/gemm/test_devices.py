"""Planning for devices with few SMs or small clusters, such as MIG instances and green contexts."""

import itertools
import math

import numpy as np
import pytest

import numba_hopper as nh
from numba_hopper.errors import LaunchError
from numba_hopper.kernels import Schedule
from numba_hopper.kernels.gemm import GemmTraits, OperandLayout, make_scheduler_params
from numba_hopper.kernels.gemm.cost_model import CostModel, OperandAccess, Workload
from numba_hopper.kernels.gemm.heuristics import choose_schedule
from numba_hopper.kernels.gemm.tile_scheduler import ProblemShape
from numba_hopper.ops import MAX_CLUSTER_SIZE
from numba_hopper.runtime import devices


def make_device(sm_count, max_cluster_size):
    """Return a device whose GPCs have `max_cluster_size` SMs, except for a smaller last one."""
    gpc_count, remainder = divmod(sm_count, max_cluster_size)
    sizes = range(1, MAX_CLUSTER_SIZE + 1)
    counts = tuple(gpc_count * (max_cluster_size // size) + remainder // size for size in sizes)
    return devices.SIMULATED_DEVICE._replace(sm_count=sm_count, cluster_counts=counts)


@pytest.fixture
def mock_device(monkeypatch):
    if nh.has_gpu():
        pytest.skip("only the simulated device can be replaced")
    return lambda *limits: monkeypatch.setattr(devices, "SIMULATED_DEVICE", make_device(*limits))


@pytest.mark.parametrize("sm_count", [1, 14, 16, 60, 78, 114, 132])
@pytest.mark.parametrize("max_cluster_size", [1, 2, 4, 8, 16])
def test_the_default_schedule_is_launchable_and_covers_the_problem(sm_count, max_cluster_size):
    device, rng = make_device(sm_count, max_cluster_size), np.random.default_rng(sm_count + max_cluster_size)
    for _ in range(20):
        shape = ProblemShape(1, *(int(2 ** rng.uniform(0, 15)) for _ in range(3)))
        a, b = (OperandAccess(bool(rng.integers(2)), int(rng.choice([16, 32, 64, 128]))) for _ in range(2))
        workload = Workload([shape], a, b, itemsize=2, promoted=bool(rng.integers(2)))
        schedule = choose_schedule(workload, device, math.gcd(shape.m, 8))
        assert schedule.cluster_size <= device.max_cluster_size

        workload = workload.apply_schedule(schedule)
        model = CostModel(schedule, workload, device)
        _, widths, slices = model.optimize()
        assert slices.tile_count * slices.slices_per_tile <= model.resident_clusters
        assert slices.slices_per_tile * slices.k_tiles_per_slice * 64 < shape.k

        params = make_scheduler_params(schedule, workload.shapes[0], widths)
        assert params.batch_count * params.m * params.n == shape.m * shape.n
        cluster_rows, cluster_columns = (
            schedule.cluster_m * schedule.tile_m,
            schedule.cluster_n * schedule.tile_n,
        )
        assert 0 <= params.tiles_m * cluster_rows - params.m < cluster_rows
        narrow_columns = params.narrow_count * params.narrow_width * schedule.cluster_n
        assert 0 <= params.wide_count * cluster_columns + narrow_columns - params.n < cluster_columns


@pytest.mark.parametrize(
    ("dtype", "promoted"),
    [(np.float16, False), (np.float16, True), (nh.float8_e5m2, True), (np.float32, False)],
)
def test_every_skinny_schedule_fits_in_an_sm(dtype, promoted):
    device, dtype = make_device(132, 16), np.dtype(dtype)
    for m, n, k, mn_major in itertools.product(
        (1, 32, 64), (64, 6000, 12000, 40000), (8, 65536), (False, True)
    ):
        k_major = not (mn_major and dtype.itemsize == 2)
        access = OperandAccess(k_major, 128)
        workload = Workload([ProblemShape(1, m, n, k)], access, access, dtype.itemsize, promoted)
        a, b, out = (
            OperandLayout(dtype, not k_major),
            OperandLayout(dtype, True),
            OperandLayout(np.dtype(np.float32)),
        )
        traits = GemmTraits(choose_schedule(workload, device), a, b, out, promoted=promoted)
        traits.check_resources()
        assert traits.stage_count >= 2


@pytest.mark.gpu
def test_a_skinny_float32_gemm_with_a_wide_row_major_b():
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, shape).astype(np.float32) for shape in ((64, 256), (256, 16384)))
    np.testing.assert_array_equal(nh.kernels.matmul(a, b), a @ b)


@pytest.mark.parametrize(
    ("limits", "shape", "schedule"),
    [
        ((14, 2), (8, 8, 3072), None),
        ((1, 1), (72, 72, 16), None),
        ((1, 1), (8, 24, 136), Schedule(tile_n=8, stream_k=True)),
    ],
)
def test_matmul_runs_on_a_small_device(mock_device, limits, shape, schedule):
    mock_device(*limits)
    (m, n, k), rng = shape, np.random.default_rng(0)
    a, b = (rng.integers(-1, 2, size).astype(np.float16) for size in ((m, k), (k, n)))
    np.testing.assert_array_equal(nh.kernels.matmul(a, b, schedule=schedule), a @ b)


@pytest.mark.parametrize("schedule", [Schedule(cluster_m=2, cluster_n=2), Schedule(split_k=4)])
def test_a_cluster_that_the_device_cannot_schedule_is_refused(mock_device, schedule):
    mock_device(14, 2)
    x = np.zeros((8, 8), np.float16)
    with pytest.raises(LaunchError, match=r"clusters of 4 blocks, but the maximum cluster size .* is 2"):
        nh.kernels.matmul(x, x, schedule=schedule)
