"""`softmax`, `rms_norm` and `cross_entropy`, and through them the layer that they share."""

import numpy as np
import pytest

import numba_hopper as nh
from numba_hopper.errors import LaunchError
from numba_hopper.kernels.rowwise import planning
from numba_hopper.kernels.rowwise.rms_norm import rms_norm_kernel
from numba_hopper.kernels.rowwise.softmax import softmax_kernel

DTYPES = [np.float32, np.float16, nh.bfloat16]
TOLERANCE = {"float32": 1e-5, "float16": 1.02 * 2**-11, "bfloat16": 1.01 * 2**-8}  # 16-bit types round once


def compute_log_softmax(x):
    with np.errstate(invalid="ignore", divide="ignore"):
        x = x.astype(np.float64)
        x -= x.max(-1, keepdims=True)
        return x - np.log(np.exp(x).sum(-1, keepdims=True))


def compute_rms_norm(x, weight, eps):
    with np.errstate(invalid="ignore"):
        x = x.astype(np.float64)
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * np.asarray(weight, np.float64)


def compute_cross_entropy(x, target):
    target_logit = np.take_along_axis(compute_log_softmax(x), np.maximum(target, 0)[..., None], -1)[..., 0]
    return np.where(target == -100, 0, -target_logit)


def assert_close(result, expected, atol=0.0):
    atol += 2**-24 if result.dtype == np.float16 else 1e-37
    np.testing.assert_allclose(result.astype(np.float64), expected, TOLERANCE[result.dtype.name], atol)


def check_all_operations(
    rng, shape, dtype, make_view=lambda rng, values: (values, values), weight_dtype=None
):
    x = make_view(rng, (3 * rng.standard_normal(shape, np.float32)).astype(dtype))[0]
    weight = make_view(rng, rng.standard_normal(shape[-1]).astype(weight_dtype or dtype))[0]
    target = np.where(rng.random(shape[:-1]) < 0.2, -100, rng.integers(shape[-1], size=shape[:-1]))
    for function, args, expected, atol in (
        (nh.kernels.softmax, (), np.exp(compute_log_softmax(x)), 0),
        (nh.kernels.rms_norm, (weight, 1e-3), compute_rms_norm(x, weight, 1e-3), 0),
        (nh.kernels.cross_entropy, (target,), compute_cross_entropy(x, target), 1e-6),
    ):
        out = np.full(expected.shape, 77, dtype)
        out, base = make_view(rng, out) if out.ndim else (out, out)
        assert function(x, *args, out=out) is out
        assert_close(out, expected, atol)
        out[...] = 77
        assert (base == 77).all()


@pytest.mark.parametrize("seed", range(18))
def test_any_shape_and_layout(copy_to_random_layout, seed):
    rng = np.random.default_rng(seed)
    leading = [(), (3,), (2, 1, 3)][seed // 3 % 3]
    length = int(rng.choice([1, 2, 7, 8, 9, 64, 100, 301, 777]))
    check_all_operations(
        rng, (*leading, length), DTYPES[seed % 3], copy_to_random_layout, DTYPES[(seed + (seed > 14)) % 3]
    )


@pytest.mark.parametrize(
    ("config", "dtype"), [((32, 2, 8), np.float32), ((64, 4, 1), nh.bfloat16), ((8, 1, 0, 4), np.float16)]
)
def test_clusters_and_partially_cached_rows(monkeypatch, config, dtype):
    monkeypatch.setattr(planning, "choose_config", lambda *args, **kwargs: planning.RowLaunchConfig(*config))
    check_all_operations(np.random.default_rng(0), (2, 1001 * config[1]), dtype)


@pytest.mark.parametrize(("capacity", "dtype"), [(7, np.float32), (11, nh.bfloat16)], ids=["all", "some"])
def test_weights_cached_in_shared_memory(monkeypatch, capacity, dtype):
    monkeypatch.setattr(planning, "choose_config", lambda *args: planning.RowLaunchConfig(32, 2, capacity))
    values = np.random.default_rng(capacity).standard_normal(
        (3, (64 * capacity - 5) * 16 // np.dtype(dtype).itemsize)
    )
    x, weight = values[:2].astype(dtype), values[2].astype(dtype)
    assert_close(nh.kernels.rms_norm(x, weight, 0), compute_rms_norm(x, weight, 0))


@pytest.mark.gpu
def test_a_transpose_with_many_rows():
    check_all_operations(
        np.random.default_rng(0), (4300, 261), np.float32, lambda rng, values: (values.T.copy().T,) * 2
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape",
    [(70001, 3), (9000, 128), (300, 4096), (20, 50257), (99, 131072), (3, 262144), (1, 2500001)],
    ids=str,
)
def test_large_inputs(copy_to_random_layout, shape, dtype):
    rng = np.random.default_rng(shape)
    check_all_operations(rng, shape, dtype)
    check_all_operations(rng, shape, dtype, copy_to_random_layout)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("length", [5, pytest.param(70001, marks=pytest.mark.gpu)])
def test_infinities_and_nans_behave_as_in_pytorch(dtype, length):
    x = np.ones((8, length), dtype)
    largest = {np.float16: 65504.0}.get(dtype, 3e38)
    x[0], x[1, 1:], x[2, -1], x[3, 0], x[4], x[5, :-1], x[6] = (
        -np.inf,
        -np.inf,
        np.inf,
        np.nan,
        -largest,
        -np.inf,
        0,
    )
    x[7, 0] = np.nan
    target = np.int32([0, 0, 1, 1, 2, 2, 3, -100])
    assert_close(nh.kernels.softmax(x), np.exp(compute_log_softmax(x)))
    assert_close(nh.kernels.cross_entropy(x, target), compute_cross_entropy(x, target), 1e-6)
    x[4] = 1e-3
    assert_close(nh.kernels.rms_norm(x), compute_rms_norm(x, 1, 2**-23))


@pytest.mark.parametrize("dtype", [np.float32, nh.bfloat16])
def test_subnormal_probabilities_are_not_flushed(dtype):
    x = np.array([0, -88, -90, -92], dtype)
    result = nh.kernels.softmax(x).astype(np.float64)
    assert result.all()
    np.testing.assert_allclose(
        result, np.exp(compute_log_softmax(x)), 1e-4, 2.0**-133 if dtype is nh.bfloat16 else 0
    )


@pytest.mark.parametrize(("magnitude", "eps"), [(1e18, 1e-6), (1e20, 1e-6), (1e-20, 0), (1e-30, 0)])
def test_rms_norm_at_the_ends_of_the_float32_range_matches_pytorch(magnitude, eps):
    torch = pytest.importorskip("torch")
    x = np.float32([1, -2, 3, 4]) * np.float32(magnitude)
    expected = torch.nn.functional.rms_norm(torch.tensor(x), (4,), eps=eps)
    np.testing.assert_allclose(nh.kernels.rms_norm(x, eps=eps), expected, rtol=1e-5)


def test_a_target_out_of_range_gives_nan_and_an_ignored_one_zero():
    x, out = np.zeros((5, 4), np.float16), np.ones(5, np.float32)
    nh.kernels.cross_entropy(x, np.array([-100, 4, 2**40, 1, 2]), ignore_index=2, out=out)
    assert_close(out, [np.nan, np.nan, np.nan, np.log(4), 0])


def test_in_place_and_broadcast():
    x = np.random.default_rng(0).standard_normal((3, 37), np.float32)
    expected = np.exp(compute_log_softmax(x))
    assert_close(nh.kernels.softmax(np.broadcast_to(x[1], (2, 37))), [expected[1]] * 2)
    assert_close(nh.kernels.softmax(x, out=x), expected)
    assert_close(nh.kernels.rms_norm(x, out=x), compute_rms_norm(expected, 1, 2**-23))


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (2, 0, 3)])
def test_empty_inputs(shape):
    x = np.zeros(shape, np.float32)
    assert nh.kernels.softmax(x).shape == nh.kernels.rms_norm(x).shape == shape
    if shape[-1]:
        assert nh.kernels.cross_entropy(x, np.zeros(shape[:-1], int)).shape == shape[:-1]


@pytest.mark.gpu
def test_each_librarys_arrays(transfers):
    to_device, to_host = transfers
    x, target = np.random.default_rng(0).standard_normal((3, 50304), np.float32), np.array([5, -100, 50256])
    device_x, x = to_device(x)[:, :50257], x[:, :50257]
    assert_close(to_host(nh.kernels.softmax(device_x)), np.exp(compute_log_softmax(x)))
    assert_close(to_host(nh.kernels.rms_norm(device_x, to_device(x[0]), 0.1)), compute_rms_norm(x, x[0], 0.1))
    assert_close(
        to_host(nh.kernels.cross_entropy(device_x, to_device(target))), compute_cross_entropy(x, target)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2**15 + 9, 2**16 + 1), (1, 2**31 + 77)], ids=str)
def test_more_than_two_billion_elements(shape):
    torch = pytest.importorskip("torch")
    x = torch.full(shape, -torch.inf, device="cuda", dtype=torch.bfloat16)
    x[:, -4:] = 1
    target = torch.full(shape[:1], shape[1] - 1, device="cuda")
    assert torch.equal(nh.kernels.cross_entropy(x, target), torch.full_like(target, 4).log().bfloat16())
    nh.kernels.softmax(x, out=x)
    assert (x[:, -4:] == 0.25).all()
    assert x[:, :-4].amax() == x[:, :-4].amin() == 0


X, TARGET = np.zeros((4, 8), np.float32), np.zeros(4, int)
PACKED = np.zeros(4, [("tag", "u1"), ("x", "f4")])["x"]


@pytest.mark.parametrize(
    ("name", "args", "options", "message"),
    [
        ("softmax", (X.astype(float),), {}, "x is float64, but must be float32"),
        ("softmax", (X[0, 0, ...],), {}, "x has no axes"),
        ("softmax", (PACKED,), {}, "align"),
        ("softmax", (X[:, 1:],), {"out": X[:, :-1]}, "out overlaps x"),
        ("rms_norm", (X, X[0, :4]), {}, r"weight has shape \(4,\), but must be \(8,\)"),
        ("rms_norm", (X, X[0]), {"out": X}, "out overlaps weight"),
        ("rms_norm", (X, None, -1.0), {}, "eps is -1.0"),
        ("cross_entropy", (X, X), {}, r"must be integers of shape \(4,\)"),
        ("cross_entropy", (X[:, :0], TARGET), {}, "at least one class"),
        ("cross_entropy", (X, TARGET), {"ignore_index": None}, "ignore_index is None"),
    ],
)
def test_invalid_arguments_report_the_callers_line(name, args, options, message):
    with pytest.raises(LaunchError, match=message) as caught:
        getattr(nh.kernels, name)(*args, **options)
    assert "getattr(nh.kernels, name)" in caught.value.line.text


@pytest.mark.compiler
def test_kernels_assemble_without_warnings():
    x = np.zeros(64, nh.bfloat16)
    batch, operand = planning.flatten_rows(nh.ops.get_view("x", x))
    operand = operand._replace(memory=x)
    report = nh.compile_for(softmax_kernel, (batch, operand, operand, np.int32(1)))
    assert report.warnings == []
    capacities = np.int32(1), np.int32(1)
    assert nh.compile_for(rms_norm_kernel, (batch, (operand,) * 3, np.float32(0), capacities)).warnings == []
    assert all(opcode in report.sass for opcode in ("LDGSTS.E.BYPASS.LTC256B.128", "STAS", "STG.E.128"))
    assert "MEMBAR.ALL.GPU" not in report.sass
