"""Extreme and non-finite inputs, for which both attention kernels must give the `float64` result."""

import numpy as np
import pytest

import numba_hopper as nh
from numba_hopper.kernels.fmha import decode

DTYPES = [nh.bfloat16, np.float16]


def compute_reference(q, k, v, key_counts, scale):
    """Return the output, the log-sum-exp and the error scale of queries that see `key_counts` keys each."""
    q, k, v = (array[0].astype(np.float64) for array in (q, k, v))
    out, magnitude, lse = np.zeros(q.shape), np.zeros(q.shape), np.zeros(q.shape[:2])
    with np.errstate(all="ignore"):
        for head, query in np.ndindex(q.shape[:2]):
            keys, values = k[0, : key_counts[query]], v[0, : key_counts[query]]
            scores = (keys * q[head, query]).sum(axis=1) * scale
            row_max = scores.max(initial=-1e300)
            weights = np.exp(scores - row_max)[:, None]
            lse[head, query] = row_max + np.log(weights.sum())
            weights /= np.maximum(weights.sum(), 1)
            out[head, query] = (weights * values).sum(axis=0)
            magnitude[head, query] = (weights * abs(values)).sum(axis=0)
    return out[None], lse[None], magnitude[None]


def assert_close(out, expected, magnitude):
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.isfinite(out.astype(np.float64)), finite)
    # float16 weights below 2**-14 are subnormal, as in FlashAttention, so the bound has an absolute part.
    largest = magnitude[finite].max(initial=0)
    bound = (
        2**-7 * magnitude + 1e-30 * largest if out.dtype == nh.bfloat16 else 2**-9 * largest + 0 * expected
    )
    assert (abs(out.astype(np.float64)[finite] - expected[finite]) <= bound[finite]).all()


def check_both_kernels(q, k, v, scale, causal=False):
    """Check all queries with `attention` and the last one with `decode_attention`. Return the former."""
    key_counts = np.minimum(np.arange(q.shape[2]) + 1 if causal else [2**30] * q.shape[2], k.shape[2])
    expected, expected_lse, magnitude = compute_reference(q, k, v, key_counts, scale)
    out, lse = nh.kernels.attention(q, k, v, causal, scale, return_lse=True)
    assert_close(out, expected, magnitude)
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(lse, expected_lse.astype(np.float32), rtol=1e-5, atol=1e-4)
    decoded = nh.kernels.decode_attention(q[:, :, -1:], k, v, key_counts[-1:], scale)
    assert_close(decoded, expected[:, :, -1:], magnitude[:, :, -1:])
    return out


def make_inputs(rng, dtype, query_count=2, key_count=9, dim=64, heads=1):
    """Return small integers in q and k, whose dot products stay exact under scaling by powers of two."""
    q, k = rng.integers(-2, 3, (1, heads, query_count, dim)), rng.integers(-2, 3, (1, 1, key_count, dim))
    return q.astype(dtype), k.astype(dtype), rng.uniform(0.5, 1, k.shape).astype(dtype)


def scale_by(array, exponent):
    return (array.astype(np.float64) * 2.0**exponent).astype(array.dtype)


def check_random_extremes(seed, dtype, **sizes):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(seed)
    q, k, v = make_inputs(rng, dtype, **sizes)
    exponents, max_exponent = ([0, 45, 55, 100], 127) if dtype is nh.bfloat16 else ([0, 7, 14], 15)
    exponent = int(rng.choice(exponents))
    q, k, v = scale_by(q, exponent), scale_by(k, exponent), scale_by(v, int(rng.choice([0, max_exponent])))
    scale = float(rng.choice([0, 1e-44, 1, 9e37, *[0.1 * 4.0**-exponent] * 3]) * rng.choice([1, 1, -1]))
    for array in (k, v):
        if rng.random() < 0.25:
            array[0, 0, rng.integers(k.shape[2]), 3] = rng.choice([np.nan, np.inf, -np.inf])
    causal = bool(rng.integers(2))
    out = check_both_kernels(q, k, v, scale, causal)

    torch_dtype = getattr(torch, np.dtype(dtype).name)
    tensors = [torch.tensor(array.astype(np.float32)).to(torch_dtype) for array in (q, k, v)]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        baseline = torch.nn.functional.scaled_dot_product_attention(
            *tensors, is_causal=causal, scale=scale, enable_gqa=True
        )
    assert np.isfinite(out.astype(np.float32)[baseline.isfinite().numpy()]).all()


@pytest.mark.parametrize("seed", range(8))
def test_random_extremes(seed):
    check_random_extremes(seed, DTYPES[seed % 4 == 3])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "query_count", "key_count", "dim"),
    [(3, 70, 300, 64), (34, 400, 150, 128), (3, 2, 2100, 128)],
    ids=str,
)
def test_random_extremes_across_tiles_and_blocks(heads, query_count, key_count, dim, dtype):
    for seed in range(8):
        check_random_extremes(seed, dtype, heads=heads, query_count=query_count, key_count=key_count, dim=dim)


@pytest.mark.parametrize(
    ("dtype", "value"), [(nh.bfloat16, 1e37), (nh.bfloat16, 3.389e38), (np.float16, 65504)]
)
def test_mean_of_huge_values_is_finite(dtype, value):
    q, k, v = make_inputs(np.random.default_rng(0), dtype, query_count=1, key_count=130)
    check_both_kernels(q, k, np.full_like(v, value), 0.01)


@pytest.mark.parametrize("sign", [1, -1])
def test_scale_that_overflows_the_scores(sign):
    check_both_kernels(*make_inputs(np.random.default_rng(1), np.float16), sign * 9e37)


def test_tiny_scale_with_one_overflowing_dot_product():
    q, k, v = make_inputs(np.random.default_rng(2), nh.bfloat16, query_count=1, key_count=2)
    q[...], k[...], k[0, 0, 1], v[0, 0, 1] = 2.0**62, 0, -(2.0**62), 9
    check_both_kernels(q, k, v, 2.0**-130)


def test_maximum_in_a_later_tile_of_scores_that_overflow_downwards():
    q, k, v = make_inputs(np.random.default_rng(3), nh.bfloat16, query_count=16, key_count=113)
    q[...], k[...], k[0, 0, 0] = 2.0**50, -(2.0**50), -(2.0**49)  # the main loop visits key 0 last
    check_both_kernels(q, k, v, 1e12)


def test_row_of_negative_infinite_scores_gives_zeros():
    q, k, v = make_inputs(np.random.default_rng(4), np.float16)
    q[..., 0], k[..., 0] = 1, -np.inf
    assert not check_both_kernels(q, k, v, 0.1).any()


@pytest.mark.parametrize("first_nan", [5, 3], ids=["seen by no query", "seen by later queries"])
def test_causal_queries_ignore_later_keys(first_nan):
    q, k, v = make_inputs(np.random.default_rng(5), np.float16, query_count=5, key_count=32)
    k[:, :, first_nan:] = v[:, :, first_nan:] = np.nan
    assert np.isfinite(check_both_kernels(q, k, v, 0.1, causal=True)[:, :, :first_nan]).all()


def test_decode_row_that_is_split_between_two_blocks(monkeypatch):
    monkeypatch.setattr(decode, "_choose_cluster_size", lambda *args: 16)
    q, k, v = make_inputs(np.random.default_rng(7), nh.bfloat16, query_count=1, key_count=7, dim=128, heads=3)
    v[..., 70:] = 3e38  # only the second block of each row needs the fallback
    expected, _, magnitude = compute_reference(q, k, v, [7], 0.01)
    assert_close(nh.kernels.decode_attention(q, k, v, scale=0.01), expected, magnitude)


def test_head_dimension_256_with_several_consumers():
    q, k, v = make_inputs(np.random.default_rng(6), nh.bfloat16, query_count=260, key_count=3, dim=256)
    q[0, 0, [70, 259]] *= nh.bfloat16(2.0**125)
    expected, _, magnitude = compute_reference(q, k, v, [3] * 260, 0.1)
    assert_close(nh.kernels.attention(q, k, v, scale=0.1), expected, magnitude)
