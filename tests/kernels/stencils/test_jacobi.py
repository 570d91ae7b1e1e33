import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper.errors import LaunchError
from numba_hopper.kernels.stencils import jacobi, kernel, tiling


def compute_reference(grids, steps):
    """Compute the same sums in the same order, for NumPy arrays or tensors."""
    u = grids.copy() if isinstance(grids, np.ndarray) else grids.clone()
    for _ in range(steps):
        north, west, south, east = u[..., :-2, 1:-1], u[..., 1:-1, :-2], u[..., 2:, 1:-1], u[..., 1:-1, 2:]
        u[..., 1:-1, 1:-1] = ((north + west) + (south + east)) * 0.25
    return u


def make_grids(shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def limit_block_size(monkeypatch, thread_count):
    """Make blocks so small that tiny grids need clusters, tiles and passes."""
    monkeypatch.setattr(tiling, "get_max_block_height", lambda width, *args: thread_count // width)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("shape", "steps"),
    [
        ((19, 21), 5),
        ((3, 9, 8), 2),
        ((2, 16, 24), 9),
        ((2, 2, 3, 3), 1),
        ((1, 5), 2),
        ((7, 2), 2),
        ((10, 10), 0),
        ((0, 4, 4), 1),
    ],
)
def test_small_grids(shape, steps, dtype):
    grids = make_grids(shape, dtype)
    np.testing.assert_array_equal(
        nh.kernels.jacobi(grids, steps), compute_reference(grids, steps), strict=True
    )


@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 45, 11), np.float32), ((24, 20), np.float64), ((32, 16), np.float32)]
)
def test_halo_exchange_between_blocks(monkeypatch, shape, dtype):
    limit_block_size(monkeypatch, 4)
    grids = make_grids(shape, dtype)
    expected = compute_reference(grids, 6)
    assert nh.kernels.jacobi(grids, 6, out=grids) is grids
    np.testing.assert_array_equal(grids, expected)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("shape", "steps", "workspace_size"),
    [((21, 27), 2, 600), ((3, 17, 18), 5, 700), ((29, 18), 9, 250), ((10, 40), 3, 120)],
    ids=["one pass", "two grids at a time", "bands", "bands of columns"],
)
def test_grids_that_exceed_a_cluster(monkeypatch, shape, steps, workspace_size, in_place):
    monkeypatch.setattr(nh.ops.DeviceLimits, "max_cluster_size", 2)
    monkeypatch.setattr(tiling, "_MAX_BLOCK_WIDTHS", (2,))
    monkeypatch.setattr(jacobi, "MAX_HALO", 2)
    monkeypatch.setattr(jacobi, "WORKSPACE_BYTES", 4 * workspace_size)
    limit_block_size(monkeypatch, 2)
    grids = make_grids(shape)
    expected = compute_reference(grids, steps)
    np.testing.assert_array_equal(nh.kernels.jacobi(grids, steps, out=grids if in_place else None), expected)


def test_out_may_be_another_view_of_the_same_grids():
    grids = np.random.default_rng(0).random((2, 9, 9), np.float32)
    expected = nh.kernels.jacobi(grids[0], 3)
    nh.kernels.jacobi(grids[0], 3, out=grids[0])
    np.testing.assert_array_equal(grids[0], expected)
    nh.kernels.jacobi(grids[0], 3, out=grids[1])
    with pytest.raises(LaunchError, match="out overlaps grids"):
        nh.kernels.jacobi(grids[0], 3, out=grids[0].T)


def test_strided_out_leaves_adjacent_memory_unchanged():
    grids, base = make_grids((3, 3, 24, 11))[:, :2, ::-2].transpose(0, 1, 3, 2), make_grids((2, 3, 13, 15))
    expected = base.copy()
    out, expected_view = (each[:, :, 1:-1, 2:-1].transpose(1, 0, 2, 3) for each in (base, expected))
    expected_view[...] = compute_reference(grids, 3)
    nh.kernels.jacobi(grids, 3, out=out)
    np.testing.assert_array_equal(base, expected)


def test_boundary_stays_fixed_next_to_nonfinite_cells():
    grids = make_grids((2, 11, 12))
    grids[0, 1, 1], grids[0, -2, -2], grids[1, 0, 0] = np.nan, np.inf, np.nan
    np.testing.assert_array_equal(nh.kernels.jacobi(grids, 3), compute_reference(grids, 3))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_any_size(seed):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(seed)
    for _ in range(4):
        rows, columns = (int(rng.choice([3, 33, 100, 257, 512, 514, 700, 1500, 2049])) for _ in range(2))
        count, steps = int(rng.choice([1, 2, 19])), int(rng.choice([1, 7, 24, 25, 49, 130]))
        grids = torch.randn(
            count, rows, columns, device="cuda", dtype=[torch.float32, torch.float64][seed % 2]
        )
        expected = compute_reference(grids, steps)
        assert torch.equal(nh.kernels.jacobi(grids, steps, out=grids if seed % 3 == 0 else None), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(6000, 5001), (40, 2**20), (2**20, 40)])
def test_workspace_is_bounded(shape):
    torch = pytest.importorskip("torch")
    grids = torch.randn(shape, device="cuda")
    expected = compute_reference(grids, 110)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    nh.kernels.jacobi(grids, 110, out=grids)
    assert torch.cuda.max_memory_allocated() - before <= jacobi.WORKSPACE_BYTES + 2**21
    assert torch.equal(grids, expected)


@pytest.mark.gpu
def test_more_than_two_billion_cells():
    torch = pytest.importorskip("torch")
    grids = torch.randn(2**16 + 5, 2**15, device="cuda")
    assert torch.equal(nh.kernels.jacobi(grids, 3)[-100:], compute_reference(grids[-200:], 3)[-100:])


@pytest.mark.gpu
def test_cupy_and_numba_arrays():
    cupy, grids = pytest.importorskip("cupy"), make_grids((3, 300, 400), np.float64)
    np.testing.assert_array_equal(
        nh.kernels.jacobi(cupy.asarray(grids), 30).get(), compute_reference(grids, 30)
    )
    result = nh.kernels.jacobi(cuda.to_device(grids), 30)
    np.testing.assert_array_equal(result.copy_to_host(), compute_reference(grids, 30))


X = np.zeros((2, 8, 8), np.float32)


@pytest.mark.parametrize(
    ("grids", "steps", "out", "message"),
    [
        (X[0, 0], 1, None, "at least two axes"),
        (X.astype(np.float16), 1, None, "grids is float16"),
        (X, -1, None, "steps is -1"),
        (X, 2.0, None, "steps is 2.0"),
        (X, 1, X[::-1], "out overlaps grids"),
        (X, 1, X.astype(np.float64), "must be float32"),
    ],
)
def test_invalid_arguments_report_the_callers_line(grids, steps, out, message):
    with pytest.raises(LaunchError, match=message) as caught:
        nh.kernels.jacobi(grids, steps, out=out)
    assert caught.value.line.text == "nh.kernels.jacobi(grids, steps, out=out)"


@pytest.mark.compiler
@pytest.mark.parametrize(("dtype", "add"), [(np.float32, "FADD"), (np.float64, "DADD")])
def test_tiles_stay_in_registers_and_share_their_sums(dtype, add):
    grids = kernel.SplitGrids(*[np.zeros((2, 8, 8), dtype)[..., ::2]] * 2)
    args = grids, grids, kernel.TilingParams(*np.ones(7, np.int32)), np.int32(1)
    report = nh.compile_for(kernel.make_jacobi_kernel(np.dtype(dtype), True, True), args)
    assert report.spill_bytes < 100
    assert ".local" not in report.ptx
    assert report.sass.count(add) < 3 * kernel.SIDE**2
    assert "STAS.128" in report.sass
