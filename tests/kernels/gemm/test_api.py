import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import ptx
from numba_hopper.errors import CompileError, LaunchError
from numba_hopper.kernels import Schedule

TOLERANCE = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 2**-23}  # one rounding of the result


def assert_matches_float64(out, a, b):
    expected = a.astype(np.float64) @ b.astype(np.float64)
    np.testing.assert_allclose(out.astype(np.float64), expected, TOLERANCE[out.dtype.name], 1e-3)


def make_strided_matrix(rng, shape, dtype):
    """Return a base array, and a random view of it that may be transposed, padded, offset or strided."""
    transposed, padding, start, step = (
        rng.integers(2),
        rng.choice([0, 8, 3]),
        rng.choice([0, 0, 1]),
        rng.choice([1, 1, 1, 2]),
    )
    rows, columns = shape[::-1] if transposed else shape
    base = rng.standard_normal((rows, start + columns * step + padding)).astype(dtype)
    matrix = base[:, start : start + columns * step : step]
    return base, matrix.T if transposed else matrix


@pytest.mark.parametrize(
    ("seed", "sizes"),
    [(seed, [1, 7, 24, 70]) for seed in range(5)]
    + [pytest.param(seed, [1, 7, 64, 200, 264, 1000, 2056], marks=pytest.mark.gpu) for seed in range(5, 17)],
)
def test_any_shape_and_layout(seed, sizes):
    rng = np.random.default_rng(seed)
    m, n, k = (int(rng.choice(sizes)) for _ in range(3))
    dtype = nh.bfloat16 if seed % 2 else np.float16
    a, b, (base, out) = (
        make_strided_matrix(rng, (m, k), dtype)[1],
        make_strided_matrix(rng, (k, n), dtype)[1],
        make_strided_matrix(rng, (m, n), dtype),
    )
    out[...] = 0
    base_before = base.copy()
    assert nh.kernels.matmul(a, b, out=out) is out
    assert_matches_float64(out, a, b)
    out[...] = 0
    np.testing.assert_array_equal(base, base_before)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(4096, 4096, 320), (3000, 3000, 72), (8448, 1152, 200), (16896, 640, 64), (20000, 64, 64)],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_persistent_clusters_process_several_tiles(m, n, k, transposed):
    torch = pytest.importorskip("torch")
    torch.manual_seed(m)
    a, b = (torch.randint(-2, 3, shape, device="cuda").bfloat16() for shape in ((m, k), (k, n)))
    a, b = (a.T.contiguous().T, b.T.contiguous().T) if transposed else (a, b)
    assert torch.equal(nh.kernels.matmul(a, b), (a.float() @ b.float()).bfloat16())


@pytest.mark.gpu
def test_more_than_two_billion_elements():
    torch = pytest.importorskip("torch")
    a, b = (torch.randint(-2, 3, shape, device="cuda").half() for shape in ((2**17 + 3, 24), (24, 2**14 + 1)))
    out = nh.kernels.matmul(a, b)
    assert torch.equal(out[-300:], a[-300:] @ b)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 8), (8, 0, 8), (5, 7, 0)])
def test_empty_dimensions(m, n, k):
    out = np.ones((m, n), np.float16)
    nh.kernels.matmul(np.ones((m, k), np.float16), np.ones((k, n), np.float16), out=out)
    assert not out.any()


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((3, 9, 16), (3, 16, 8)),
        ((3, 9, 16), (16, 8)),
        ((9, 15), (2, 15, 8)),
        ((2, 1, 9, 16), (2, 16, 8)),
        ((16,), (2, 16, 8)),
        ((9, 16), (16,)),
        ((16,), (16,)),
        ((0, 9, 16), (16, 8)),
    ],
)
def test_batches_and_vectors_broadcast_as_in_numpy(a, b):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, shape).astype(np.float16) for shape in (a, b))
    np.testing.assert_array_equal(nh.kernels.matmul(a, b), a @ b, strict=True)


@pytest.mark.parametrize("order", "CF")
def test_float32_has_full_precision_unless_tf32_is_set(order):
    rng = np.random.default_rng(0)
    a, b = (np.asarray(rng.standard_normal(shape), np.float32, order) for shape in ((34, 37), (37, 12)))
    exact = a.astype(np.float64) @ b
    errors = [np.linalg.norm(nh.kernels.matmul(a, b, tf32=tf32) - exact) for tf32 in (False, True)]
    assert errors[0] < 3e-7 * np.linalg.norm(exact) < 1e-2 * errors[1] < 2e-5 * np.linalg.norm(exact)


def test_float32_preserves_every_bit_and_special_values():
    a = np.diag(np.float32([np.pi, 3.4028235e38, -1e-30, np.inf, np.nan]))
    b = np.float32([[1, 2, 0], [1, -0.5, 0], [1, 4, 0], [1, -1 - 2**-20, 0], [1, 1, 0]])
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(nh.kernels.matmul(a, b), np.diag(a)[:, None] * b)


def test_fp8_with_each_kind_of_scale():
    rng = np.random.default_rng(0)
    a, b = (
        rng.integers(-3, 4, (20, 48)).astype(nh.float8_e4m3fn),
        rng.integers(-3, 4, (48, 40)).astype(nh.float8_e5m2),
    )
    rows, columns = (np.float32(2.0 ** rng.integers(-3, 3, shape)) for shape in ((20, 1), (1, 40)))
    product = a.astype(np.float32) @ b.astype(np.float32)
    for scale_a, scale_b in ((rows, columns), (0.5, np.float32([4]))):
        out = nh.kernels.matmul(a, b, scale_a=scale_a, scale_b=scale_b)
        np.testing.assert_array_equal(out, (product * scale_a * scale_b).astype(nh.bfloat16), strict=True)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 4096])
def test_long_fp8_sums_are_promoted(size):
    torch = pytest.importorskip("torch")
    a, b = (torch.rand(size, 16384, device="cuda").to(torch.float8_e4m3fn) for _ in range(2))
    out, exact = nh.kernels.matmul(a, b.T, dtype=torch.float32), a.double() @ b.double().T
    assert ((out - exact) / exact).abs().max() < 2e-3


def count_visits(value, row, column, bias, visits, slope):
    cuda.atomic.add(visits, (row, column), 1)
    x = value + ptx.cvt(bias[column], np.float32) + np.float32(row)
    return x if x > 0 else slope * x


@pytest.mark.parametrize(
    "schedule",
    [
        Schedule(tile_n=192),
        Schedule("single", tile_m=64, tile_n=16, split_k=2, swap_ab=True),
        Schedule("single", tile_n=8),
    ],
    ids=["overlapped", "split_k", "two m blocks"],
)
def test_the_epilogue_sees_each_element_once(schedule):
    rng = np.random.default_rng(0)
    n = schedule.tile_n + 8
    a, b, bias = (rng.integers(-3, 4, shape).astype(np.float16) for shape in ((70, 72), (72, n), n))
    visits = np.zeros((70, n), np.int32)
    out = nh.kernels.matmul(a, b, epilogue=count_visits, extras=(bias, visits, 0.5), schedule=schedule)
    x = a @ b + bias + np.arange(70)[:, None]
    np.testing.assert_array_equal(out, np.where(x > 0, x, x / 2))
    assert (visits == 1).all()


@cuda.jit(device=True)
def add_coordinates(value, row, column):
    return value + 10 * row + column


def test_the_epilogue_may_be_a_numba_device_function_and_runs_when_k_is_0():
    out = nh.kernels.matmul(
        np.ones((3, 0), np.float16), np.ones((0, 5), np.float16), epilogue=add_coordinates
    )
    np.testing.assert_array_equal(out, 10 * np.arange(3)[:, None] + np.arange(5))


@pytest.mark.parametrize(
    "shapes",
    [
        [],
        [(70, 8, 72), (0, 8, 8), (5, 0, 8), (8, 16, 0), (9, 72, 8)],
        [(3, 5, 7), (8, 8, 8)],
        pytest.param(np.random.default_rng(0).integers(0, 40, (70, 3)) * 8, marks=pytest.mark.gpu),
    ],
)
def test_grouped_problems(shapes):
    rng = np.random.default_rng(0)
    lhs = [rng.integers(-2, 3, (m, k)).astype(np.float16) for m, _, k in shapes]
    rhs = [
        np.asarray(rng.integers(-2, 3, (k, n)), np.float16, "CF"[i % 2]) for i, (_, n, k) in enumerate(shapes)
    ]
    for out, a, b in zip(nh.kernels.grouped_matmul(lhs, rhs), lhs, rhs, strict=True):
        np.testing.assert_array_equal(out, np.float16(np.float32(a) @ np.float32(b)), strict=True)


@pytest.mark.gpu
def test_the_result_has_the_array_type_of_the_inputs():
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    a = np.random.default_rng(0).integers(-2, 3, (72, 72)).astype(np.float16)
    for to_device, to_host in (
        (lambda x: torch.tensor(x).cuda(), torch.Tensor.cpu),
        (cupy.asarray, cupy.asnumpy),
        (cuda.to_device, lambda x: x.copy_to_host()),
    ):
        x = to_device(a)
        out = nh.kernels.matmul(x, x)
        assert type(out) is type(x)
        np.testing.assert_array_equal(to_host(out), a @ a)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [16, 1024])
def test_a_chain_of_programmatic_dependent_launches(rows):
    torch = pytest.importorskip("torch")
    shuffle = torch.randperm(4096, device="cuda")
    b, x = (
        torch.eye(4096, device="cuda").bfloat16()[shuffle].T,
        torch.randn(rows, 4096, device="cuda").bfloat16(),
    )
    y, expected = torch.empty_like(x), x[:, shuffle][:, shuffle]
    for _ in range(49):
        expected = expected[:, shuffle][:, shuffle]
    nh.kernels.matmul(x, b, out=y)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(50):
            nh.kernels.matmul(x, b, out=y)
            nh.kernels.matmul(y, b, out=x)
    graph.replay()
    assert torch.equal(x, expected)


X = np.zeros((16, 16), np.float16)


@pytest.mark.parametrize(
    ("a", "b", "out", "message"),
    [
        (X, X[:8], None, r"a is \(16, 16\) and b is \(8, 16\)"),
        (X[0, 0, ...], X, None, "must be M x K and K x N"),
        (np.stack([X] * 2), np.stack([X] * 3), None, "do not broadcast"),
        (np.float64(X), np.float64(X), None, "a is float64"),
        (X, X.astype(nh.bfloat16), None, "a is float16 and b is bfloat16"),
        (X, [[1.0]], None, "b is a list"),
        (X, X, np.zeros((16, 8), np.float16), r"must be float16 of shape \(16, 16\)"),
        (X, X.copy(), X, "out overlaps a"),
        (X, X, np.broadcast_to(X[0].copy(), (16, 16)), "share memory"),
    ],
)
def test_invalid_arguments_name_the_callers_line(a, b, out, message):
    with pytest.raises(LaunchError, match=message) as caught:
        nh.kernels.matmul(a, b, out=out)
    assert caught.value.line.text == "nh.kernels.matmul(a, b, out=out)"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": np.int32}, "dtype is int32"),
        ({"out": np.float32(X)}, "out is float32, but the result is float16 by default; pass dtype="),
        ({"scale_a": np.ones(16, np.float32)}, r"of one element or of shape \(16, 1\)"),
        ({"extras": (X,)}, "no epilogue"),
        ({"epilogue": count_visits, "extras": X}, r"write extras=\(array,\)"),
        ({"epilogue": count_visits, "extras": (X,)}, "value, row, column and the 1 extras"),
        ({"epilogue": "gelu"}, "must be a function"),
        ({"epilogue": max}, "must be a function written with def or lambda"),
        ({"epilogue": count_visits, "extras": ([1, 2], X, 1)}, r"extras\[0\] is a list"),
        ({"epilogue": count_visits, "extras": (X, X, {})}, r"extras\[2\] is a dict"),
        ({"schedule": Schedule(tile_k=32)}, r"tile_k is 32, but must be one of \(64, 128, 256\)"),
        ({"schedule": "fastest"}, "schedule is 'fastest'"),
        ({"schedule": Schedule(tile_n=256, tile_k=256)}, "fewer than 2 stages"),
    ],
)
def test_invalid_options(options, message):
    with pytest.raises(LaunchError, match=message):
        nh.kernels.matmul(X, X, **options)


def return_nothing(value, row, column):
    value += 1


def return_pair(value, row, column):
    return value, value


@pytest.mark.parametrize("function", [return_nothing, return_pair])
@pytest.mark.parametrize("decorator", [lambda function: function, nh.device_function, cuda.jit(device=True)])
def test_an_epilogue_that_returns_no_number_is_reported_at_its_definition(function, decorator):
    with pytest.raises(CompileError, match="the epilogue must return one number") as caught:
        nh.kernels.matmul(X, X, epilogue=decorator(function))
    assert caught.value.line.text.startswith(f"def {function.__name__}")


@pytest.mark.parametrize(
    ("lhs", "rhs", "out", "message"),
    [
        (X, X, None, "lhs must be a list"),
        ([X, X], [X], None, "lhs has 2 matrices, but rhs has 1"),
        ([X, X], [X, X[:8]], None, r"lhs\[1\] is \(16, 16\) and rhs\[1\] is \(8, 16\)"),
        ([X, np.float32(X)], [X, np.float32(X)], None, "must match problem 0"),
        ([X], [X], [np.float32(X)], r"out\[0\] is float32.*pass dtype="),
        ([X, X], [X, X], [X.copy()] * 2, r"out\[0\] overlaps out\[1\]"),
    ],
)
def test_invalid_groups(lhs, rhs, out, message):
    with pytest.raises(LaunchError, match=message):
        nh.kernels.grouped_matmul(lhs, rhs, out=out)
