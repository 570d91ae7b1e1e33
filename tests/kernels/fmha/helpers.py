"""Inputs and a reference implementation for the attention tests."""

import numpy as np
import pytest

import numba_hopper as nh

WORDS = np.zeros((2, 2, 2, 128), np.uint32)[..., :64]


ROUNDING = {"bfloat16": 2**-8, "float16": 2**-11}


def compute_reference(q, k, v, visible=True, scale=None):
    """Return the result, the log-sum-exp, and the weighted magnitudes that bound the rounding error."""
    q, k, v = (array.astype(np.float64) for array in (q, k, v))
    k, v = (array.repeat(q.shape[1] // array.shape[1], axis=1) for array in (k, v))
    scores = np.where(visible, q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale), -np.inf)
    largest = scores.max(axis=3, keepdims=True, initial=-1e300)
    weights = np.exp(scores - largest)
    total = np.maximum(weights.sum(axis=3, keepdims=True), 1)
    return weights @ v / total, (largest + np.log(total))[..., 0], weights @ abs(v) / total


def assert_attention_close(out, q, k, v, visible=True, scale=None):
    expected, lse, magnitudes = compute_reference(q, k, v, visible, scale)
    bound = ROUNDING[q.dtype.name] * (magnitudes + abs(expected)) + 1e-5
    assert (abs(out.astype(np.float64).reshape(q.shape) - expected) <= bound).all()
    return lse


def make_causal_mask(q, k):
    return np.tri(q.shape[2], k.shape[2], dtype=bool)


def make_length_mask(lengths, k):
    return np.arange(k.shape[2]) < lengths[:, None, None, None]


def make_qkv(seed, batch, heads, kv_heads, queries, keys, dim, dtype=nh.bfloat16):
    rng = np.random.default_rng(seed)
    shapes = (batch, heads, queries, dim), *[(batch, kv_heads, keys, dim)] * 2
    return [rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]


Q, K, _ = make_qkv(8, 2, 4, 2, 1, 8, 64, np.float16)


def make_torch_qkv(batch, heads, kv_heads, queries, keys, dim, dtype="bfloat16"):
    torch = pytest.importorskip("torch")
    torch.manual_seed(keys)
    shapes = (batch, queries, heads, dim), *[(batch, keys, kv_heads, dim)] * 2
    return torch, *(
        torch.randn(shape, device="cuda", dtype=getattr(torch, dtype)).transpose(1, 2) for shape in shapes
    )
