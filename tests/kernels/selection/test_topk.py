import numpy as np
import pytest

import numba_hopper as nh
from numba_hopper.errors import LaunchError
from numba_hopper.kernels.selection import topk

DTYPES = [np.float32, np.float16, nh.bfloat16]
PATTERNS = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "ascending": lambda rng, shape: np.sort(rng.standard_normal(shape)),
    "equal": lambda rng, shape: np.full(shape, -1.5),
    "few values": lambda rng, shape: rng.choice([-2, -0.0, 0.0], shape),
    "masked": lambda rng, shape: np.where(rng.random(shape) < 9 / shape[-1], rng.random(shape), -np.inf),
    "special": lambda rng, shape: np.where(
        rng.random(shape) < 20 / shape[-1], rng.choice([np.nan, -np.nan, np.inf], shape), rng.random(shape)
    ),
    "periodic": lambda rng, shape: rng.random(shape) + (np.arange(shape[-1]) % 4096 < 16),
    "subnormal": lambda rng, shape: rng.integers(-99, 99, shape) * 1e-40,
}


def assert_matches_stable_sort(x, k, values, indices):
    x_float64 = x.astype(np.float64)
    expected = np.lexsort(
        (-np.nan_to_num(x_float64, nan=0, posinf=np.inf, neginf=-np.inf), ~np.isnan(x_float64))
    )[..., :k]
    np.testing.assert_array_equal(indices, expected)
    assert (indices.dtype, values.dtype) == (np.int64, x.dtype)
    assert values.tobytes() == np.take_along_axis(x, expected, -1).tobytes()


@pytest.mark.parametrize(("seed", "pattern"), list(enumerate(PATTERNS)))
def test_result_matches_a_stable_sort(seed, pattern):
    x = PATTERNS[pattern](np.random.default_rng(seed), (1, 1203)).astype(DTYPES[(seed + 2) % 3])
    assert_matches_stable_sort(x, 20, *nh.kernels.topk(x, 20))


def test_cluster_gathers_its_maxima_in_one_block():
    x = np.random.default_rng(0).standard_normal(4001, np.float32)
    assert_matches_stable_sort(x, 50, *nh.kernels.topk(x, 50))


def test_chunks_of_a_row_are_merged_in_order(monkeypatch):
    monkeypatch.setattr(topk, "_choose_chunk_count", lambda *args: 3)
    x = np.random.default_rng(0).integers(-50, 0, (2, 2 * 401)).astype(np.float16)[:, ::2]
    assert_matches_stable_sort(x, 30, *nh.kernels.topk(x, 30))


@pytest.mark.parametrize("seed", range(6))
def test_any_shape_and_layout(copy_to_random_layout, seed):
    rng = np.random.default_rng(seed)
    length, k = [(1, 1), (7, 7), (9, 2), (150, 150), (301, 100), (64, 1)][seed]
    shape = (*[(), (2,), (2, 1, 2)][seed % 3], length)
    x = copy_to_random_layout(rng, (rng.standard_normal(shape) - 2).astype(DTYPES[seed % 3]))[0]
    out, bases = zip(
        *(copy_to_random_layout(rng, np.zeros((*shape[:-1], k), t)) for t in (x.dtype, np.int64)), strict=True
    )
    assert nh.kernels.topk(x, k, out=out).indices is out[1]
    assert_matches_stable_sort(x, k, *out)
    out[0][...] = out[1][...] = 77
    assert all((memory == 77).all() for memory in bases)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_long_rows(pattern, dtype):
    for shape in ((3, 1024), (150, 3001), (3, 50257), (1, 2**21 + 5))[: 4 if dtype is nh.bfloat16 else 3]:
        x = PATTERNS[pattern](np.random.default_rng(shape), shape).astype(dtype)
        values, indices = nh.kernels.topk(x, 1024)
        assert_matches_stable_sort(x, 1024, values, indices)
        for k in (1, 50, 333):
            np.testing.assert_array_equal(nh.kernels.topk(x, k).indices, indices[:, :k])


@pytest.mark.gpu
def test_each_librarys_arrays(transfers):
    to_device, to_host = transfers
    x = np.random.default_rng(0).standard_normal((3, 50304), np.float32)
    assert_matches_stable_sort(x[:, 1:], 40, *map(to_host, nh.kernels.topk(to_device(x)[:, 1:], 40)))


@pytest.mark.gpu
def test_the_longest_rows():
    torch = pytest.importorskip("torch")
    x = torch.zeros((2, 2**31 - 17), device="cuda", dtype=torch.bfloat16)
    x[:, -1] = 1
    assert nh.kernels.topk(x, 3).indices.tolist() == [[2**31 - 18, 0, 1]] * 2


@pytest.mark.parametrize(("shape", "k"), [((0, 5), 2), ((3, 5), 0), ((3, 0), 0)])
def test_empty_results(shape, k):
    values, indices = nh.kernels.topk(np.zeros(shape, np.float32), k)
    assert values.shape == indices.shape == (shape[0], k)


X = np.zeros((2, 2000), np.float32)


@pytest.mark.parametrize(
    ("x", "k", "out", "message"),
    [
        (X, 1025, None, "k is 1025, but must be an integer from 0 to 1024"),
        (X[:, :5], 6, None, "at most a row's length, 5"),
        (X, 2.0, None, "k is 2.0"),
        (X.astype(int), 2, None, "x is int64"),
        (X, 2, X[:, :2].copy(), "out must be a pair"),
        (X, 2, (X[:, :2].copy(), np.zeros((2, 2), np.int32)), r"out\[1\] is int32"),
        (X, 2, (X[:, :2], np.zeros((2, 2), np.int64)), r"out\[0\] overlaps x"),
    ],
)
def test_invalid_arguments_report_the_callers_line(x, k, out, message):
    with pytest.raises(LaunchError, match=message) as caught:
        nh.kernels.topk(x, k, out=out)
    assert caught.value.line.text == "nh.kernels.topk(x, k, out=out)"
