"""The behavior that `attention` and `decode_attention` share."""

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper.errors import LaunchError
from tests.kernels.fmha.helpers import (
    K,
    Q,
    assert_attention_close,
    make_qkv,
    make_torch_qkv,
)


def copy_to_layout(array, layout):
    """Return a larger array of NaN, and a view of it in `layout` that holds `array`."""
    b, h, n, d = array.shape
    shape, view = {
        "tokens first": ((b, n, h, d), lambda base: base.swapaxes(1, 2)),
        "packed": ((b, n + 2, 3, h, d), lambda base: base[:, 1:-1, 1].swapaxes(1, 2)),
        "misaligned": ((b, h, n, d + 3), lambda base: base[..., 1:-2]),
        "dim first": ((b, h, d, n), lambda base: base.mT),
        "reversed": ((b, h, n, d), lambda base: base[:, ::-1, ::-1]),
    }[layout]
    base = np.full(shape, np.nan, array.dtype)
    view(base)[...] = array
    return base, view(base)


both_functions = pytest.mark.parametrize(
    ("function", "queries"),
    [(nh.kernels.attention, 5), (nh.kernels.decode_attention, 1)],
    ids=["forward", "decode"],
)


@both_functions
@pytest.mark.parametrize("scale", [0, -0.2, 1e12])
def test_any_scale(function, queries, scale):
    q, k, v = make_qkv(2, 1, 1, 1, queries, 200, 128, np.float16)
    assert_attention_close(function(q, k, v, scale=scale), q, k, v, scale=scale)


@both_functions
@pytest.mark.parametrize(
    "layout",
    [
        "packed",
        "misaligned",
        *(pytest.param(each, marks=pytest.mark.gpu) for each in ("tokens first", "dim first", "reversed")),
    ],
)
def test_any_layout(function, queries, layout):
    q, k, v = make_qkv(3, 1, 2, 2, queries, 9, 64)
    base, out = copy_to_layout(np.zeros_like(q), layout)
    assert function(*(copy_to_layout(array, layout)[1] for array in (q, k, v)), out=out) is out
    assert_attention_close(out, q, k, v)
    assert np.isnan(base).sum() == base.size - out.size


@both_functions
def test_broadcast_kv_cache(function, queries):
    q, k, v = make_qkv(4, 2, 1, 1, queries, 9, 64)
    k, v = (np.broadcast_to(array[:1], array.shape) for array in (k, v))
    assert_attention_close(function(q, k, v), q, k, v)


@both_functions
def test_empty_arrays(function, queries):
    q, k, v = make_qkv(5, 1, 2, 1, queries, 0, 64)
    assert not function(q, k, v, out=np.ones_like(q)).any()
    assert function(q[:0], k[:0], v[:0]).shape == (0, 2, queries, 64)


@pytest.mark.parametrize("function", [nh.kernels.attention, nh.kernels.decode_attention])
@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((Q, K[0], K[0]), {}, r"must be \(batch, heads, length, dim\)"),
        ((Q, K, K[:, :, :4]), {}, "k and v must have one shape"),
        ((Q[:1], K, K), {}, "with the batch and the dim of q"),
        ((Q[:, :3], K, K), {}, "3 heads, which is not a multiple of the 2"),
        ((Q[..., :48], K[..., :48], K[..., :48]), {}, "head dimension is 48"),
        ((Q.astype(np.float32), K, K), {}, "q is float32, k is float16"),
        ((Q, K, K), {"scale": np.nan}, "scale is nan"),
        ((Q, K, K), {"out": Q}, "out overlaps q"),
        ((Q, K, K), {"out": K.copy()}, r"must be float16 of shape \(2, 4, 1, 64\)"),
    ],
)
def test_invalid_arguments_report_the_callers_line(function, args, options, message):
    with pytest.raises(LaunchError, match=message) as caught:
        function(*args, **options)
    assert caught.value.line.text == "function(*args, **options)"


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("queries", "dim", "causal"),
    [
        (1, 64, False),
        (1, 128, False),
        (1500, 64, True),
        (1500, 128, False),
        (1500, 128, True),
        (1500, 256, True),
    ],
)
def test_at_most_twice_the_error_of_pytorch(queries, dim, causal, dtype):
    torch, q, k, v = make_torch_qkv(3, 16, 2, queries, 1500, dim, dtype)
    baseline = torch.nn.functional.scaled_dot_product_attention
    for factor in (1, 4, 30, 1000):
        large = q * factor
        exact = baseline(large.double(), k.double(), v.double(), is_causal=causal, enable_gqa=True)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
            baseline_error = baseline(large, k, v, is_causal=causal, enable_gqa=True) - exact
        result = (
            nh.kernels.attention(large, k, v, causal)
            if queries > 1
            else nh.kernels.decode_attention(large, k, v)
        )
        assert (result - exact).abs().max() <= 2 * baseline_error.abs().max()
        assert (result - exact).norm() <= 2 * baseline_error.norm()


@pytest.mark.gpu
@both_functions
def test_a_cache_of_more_than_two_billion_elements(function, queries):
    torch, q, k, v = make_torch_qkv(130, 8, 8, queries, 2**14, 128)
    expected = torch.nn.functional.scaled_dot_product_attention(
        q[-1:].float(), k[-1:].float(), v[-1:].float()
    )
    torch.testing.assert_close(function(q, k, v)[-1:].float(), expected, atol=5e-4, rtol=0)


@pytest.mark.gpu
@both_functions
def test_tensor_that_requires_grad_is_rejected(function, queries):
    torch, q, k, v = make_torch_qkv(1, 2, 2, queries, 9, 64)
    with pytest.raises(LaunchError, match="v requires a gradient"):
        function(q, k, v.requires_grad_())
    with torch.no_grad():
        assert torch.equal(function(q, k, v), function(q, k, v.detach()))


@pytest.mark.gpu
@both_functions
@pytest.mark.parametrize("library", ["cupy", "numba"])
def test_other_libraries(function, queries, library):
    upload = cuda.to_device if library == "numba" else pytest.importorskip("cupy").asarray
    inputs = make_qkv(9, 2, 4, 2, queries, 90, 64, np.float16)
    out = function(*map(upload, inputs))
    assert type(out) is type(upload(inputs[0]))
    assert_attention_close(out.copy_to_host() if library == "numba" else out.get(), *inputs)
