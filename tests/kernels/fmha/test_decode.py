"""`decode_attention`, on NumPy arrays in the simulator or on the GPU."""

import numpy as np
import pytest

import numba_hopper as nh
from numba_hopper.errors import LaunchError
from numba_hopper.kernels.fmha.decode_kernel import make_decode_kernel
from tests.kernels.fmha.helpers import (
    WORDS,
    K,
    Q,
    assert_attention_close,
    make_length_mask,
    make_qkv,
    make_torch_qkv,
)


@pytest.mark.parametrize(
    ("sizes", "lengths", "dtype"),
    [
        ((1, 8, 1, 1, 700, 128), [650], nh.bfloat16),
        ((4, 3, 1, 1, 200, 64), [0, 1, 128, 500], np.float16),
        ((2, 11, 1, 1, 300, 64), [-3, 130], nh.bfloat16),
        ((1, 19, 1, 1, 140, 128), [129], np.float16),
    ],
)
def test_tokens_past_each_length_are_ignored(sizes, lengths, dtype):
    (q, k, v), lengths = make_qkv(1, *sizes, dtype), np.array(lengths, np.int32)
    poisoned = (np.where(make_length_mask(lengths, k).mT, array, dtype(np.nan)) for array in (k, v))
    assert_attention_close(
        nh.kernels.decode_attention(q, *poisoned, lengths), q, k, v, make_length_mask(lengths, k)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_decoding_of_any_size(seed):
    rng = np.random.default_rng(seed)
    batch, kv_heads, group = (
        rng.choice([1, 2, 9]),
        rng.choice([1, 3, 8]),
        rng.choice([1, 4, 7, 8, 16, 21, 71]),
    )
    q, k, v = make_qkv(seed, batch, kv_heads * group, kv_heads, 1, rng.integers(1, 1200), 64 << seed % 2)
    for lengths in (rng.integers(0, k.shape[2] + 1, batch), np.full(batch, k.shape[2])):
        out = nh.kernels.decode_attention(q[:, :, 0], k, v, lengths)
        assert out.shape == q[:, :, 0].shape
        assert_attention_close(out, q, k, v, make_length_mask(lengths, k))


@pytest.mark.compiler
@pytest.mark.parametrize(("head_tiles", "consumers"), [(1, 8), (2, 4)])
def test_kernel_assembles_without_warnings(head_tiles, consumers):
    cache = nh.TensorMap(np.zeros((1, 1, 8, 128), nh.bfloat16), (1, 1, 16 * consumers, 64), 128)
    pairs = np.zeros((1, 1, 8, 64), np.uint32)
    args = (
        pairs,
        cache,
        cache,
        pairs,
        (np.ones(1, np.int32),),
        np.int32(8),
        np.float32(1),
        (WORDS,) * 2,
        np.float64(1),
    )
    report = nh.compile_for(make_decode_kernel(128, head_tiles, 8, consumers, 3 * head_tiles), args)
    # Only the fallback for rows that overflow computes in float64.
    (warning,) = report.warnings
    assert warning.startswith("float64") and all("fallback" in line for line in warning.splitlines()[2::2])
    assert "MEMBAR.ALL.GPU" not in report.sass
    assert "ld.global.nc" not in report.ptx  # which could move above the wait for the previous kernel


@pytest.mark.parametrize(
    ("q", "lengths", "message"),
    [
        (K, None, "one token for each sequence"),
        (Q, np.ones(3, np.int32), r"must be integers of shape \(2,\)"),
        (Q, np.ones(2), "lengths is float64"),
        (Q, np.ones(2, np.uint64), "lengths is uint64"),
        (Q, [1, 2], "lengths is a list"),
    ],
)
def test_invalid_arguments(q, lengths, message):
    with pytest.raises(LaunchError, match=message):
        nh.kernels.decode_attention(q, K, K, lengths)


@pytest.mark.gpu
def test_one_graph_serves_a_growing_cache_and_a_chain_of_calls():
    torch, q, k, v = make_torch_qkv(2, 16, 2, 1, 900, 128)
    lengths = torch.tensor([0, 700], device="cuda")

    def run_chain(synchronize=lambda: None):
        result = q
        for _ in range(4):
            result = nh.kernels.decode_attention(result, k, v, lengths, 3.0)
            synchronize()
        return result

    run_chain()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        lengths += 37
        replayed = run_chain()
    for _ in range(5):
        graph.replay()
        assert torch.equal(replayed, run_chain(torch.cuda.synchronize))
    assert lengths.tolist() == [185, 885]
