"""`attention`, on NumPy arrays in the simulator or on the GPU."""

import numpy as np
import pytest

import numba_hopper as nh
from numba_hopper.kernels.fmha.forward_kernel import make_forward_kernel
from numba_hopper.kernels.fmha.tile_scheduler import TileSchedulerParams
from tests.kernels.fmha.helpers import (
    WORDS,
    assert_attention_close,
    make_causal_mask,
    make_qkv,
)


@pytest.mark.parametrize(
    ("sizes", "causal", "dtype"),
    [
        ((1, 1, 1, 60, 400, 128), False, nh.bfloat16),
        ((1, 1, 1, 260, 200, 128), True, np.float16),
        ((1, 1, 1, 260, 150, 64), True, nh.bfloat16),
        ((1, 1, 1, 100, 90, 256), True, nh.bfloat16),
        ((3, 2, 1, 1, 3, 64), False, np.float16),
    ],
)
def test_attention(sizes, causal, dtype):
    q, k, v = make_qkv(0, *sizes, dtype)
    out, lse = nh.kernels.attention(q, k, v, causal, return_lse=True)
    np.testing.assert_allclose(
        lse, assert_attention_close(out, q, k, v, make_causal_mask(q, k) if causal else True), atol=1e-4
    )


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_attention_of_any_size(dim, causal):
    rng = np.random.default_rng(dim + causal)
    for seed in range(12):
        batch, kv_heads, group = rng.integers(1, 4, 3)
        queries, keys = rng.choice([1, 17, 64, 128, 129, 191, 384, 700], 2)
        q, k, v = make_qkv(seed, batch, kv_heads * group, kv_heads, queries, keys, dim)
        out, lse = nh.kernels.attention(q, k, v, causal, return_lse=True)
        np.testing.assert_allclose(
            lse, assert_attention_close(out, q, k, v, make_causal_mask(q, k) if causal else True), atol=1e-4
        )


def test_lse_of_no_keys():
    _, lse = nh.kernels.attention(*make_qkv(6, 1, 2, 1, 3, 0, 64), return_lse=True)
    np.testing.assert_array_equal(lse, np.full((1, 2, 3), -np.inf))


def test_monotonic_scores():
    q, k, v = make_qkv(10, 1, 1, 1, 64, 640, 64, np.float16)
    q[..., 0], k[..., 0] = np.linspace(-40, 40, 64), np.linspace(-8, 8, 640)
    assert_attention_close(nh.kernels.attention(q, k, v), q, k, v)


@pytest.mark.compiler
def test_softmax_overlaps_an_mma():
    maps = [
        nh.TensorMap(np.zeros((1, 1, 8, 128), nh.bfloat16), (1, 1, n, 64), 128) for n in (128, 128, 128, 64)
    ]
    args = *maps, (), TileSchedulerParams(*np.ones(6, np.uint32)), np.float32(1), (WORDS,) * 4, np.float64(1)
    report = nh.compile_for(make_forward_kernel(128, 2, 128, True, True), args)
    assert [warning.partition(",")[0] for warning in report.warnings] == [
        "float64 arithmetic"
    ]  # the fallback
    overlapped = report.sass.split("WARPGROUP.DEPBAR.LE gsb0, 0x1")[1].split("WARPGROUP.DEPBAR")[0]
    assert overlapped.count("MUFU.EX2") > 32  # of a thread's 64
