import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper.errors import LaunchError
from numba_hopper.kernels.histogram import bincount
from numba_hopper.kernels.histogram.kernel import BlockConfig, make_histogram_kernel

INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]


def assert_matches_numpy(x, bins):
    expected = np.bincount(x.astype(np.int64), minlength=bins)
    np.testing.assert_array_equal(nh.kernels.bincount(x, bins), expected, strict=True)


@pytest.fixture
def small_blocks(monkeypatch):
    """Blocks so small that tiny inputs take every path."""
    monkeypatch.setattr(bincount, "BLOCK_CONFIG", BlockConfig(thread_count=32, word_count=16, slot_count=4))
    monkeypatch.setattr(bincount, "_MIN_VALUES_PER_BIN", 0)


def test_a_few_values():
    assert_matches_numpy(np.array([3, 0, 3, 4, 3]), 6)


@pytest.mark.parametrize(
    "bins",
    [16, 20, 45, 96, 120, 128, 150, 1100],
    ids=lambda bins: f"{bins} bins",
)
def test_counter_overflow(small_blocks, bins):
    rng = np.random.default_rng(bins)
    hot_bins = np.arange(5, bins, 16)  # all the counters of one word, so that carries propagate through them
    assert_matches_numpy(
        rng.permutation(np.r_[rng.choice(hot_bins, 900), rng.integers(bins, size=600)]).astype(np.int32), bins
    )


@pytest.mark.parametrize("bins", [60, 128])
def test_runs_of_one_value(small_blocks, bins):
    assert_matches_numpy(np.repeat(np.arange(3, bins, 16, dtype=np.int32), 419)[::-1].copy(), bins)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_every_integer_type_at_any_alignment(small_blocks, dtype):
    x = np.random.default_rng(0).integers(100, size=2100 // dtype.itemsize + 20).astype(dtype)
    assert_matches_numpy(x[1:], 100)


@pytest.mark.parametrize("step", [3, -1, -2])
def test_strides(small_blocks, step):
    x, base = np.random.default_rng(0).integers(40, size=700)[::step], np.full(81, -7)
    nh.kernels.bincount(x, 40, out=base[1::2])
    np.testing.assert_array_equal(base[1::2], np.bincount(x, minlength=40))
    assert (base[::2] == -7).all()


@pytest.mark.parametrize("bins", [0, 3])
def test_no_values(bins):
    assert_matches_numpy(np.zeros(0, np.int32), bins)


@pytest.mark.parametrize("bins", [10, 100, 200, 1100])
@pytest.mark.parametrize(
    ("dtype", "invalid"), [(np.int32, None), (np.int8, -100), (np.int64, 2**32 + 1), (np.int64, -(2**63))]
)
def test_value_out_of_range_raises_and_is_not_counted(small_blocks, bins, dtype, invalid):
    x, base = (np.arange(600) % 10).astype(dtype), np.zeros(bins + 200, np.int64)
    x[[70, -1]] = invalid = bins if invalid is None else invalid
    with pytest.raises(LaunchError, match=f"x holds {invalid}, but with bins={bins}") as caught:
        nh.kernels.bincount(x, bins, out=base[100:-100])
    assert caught.value.line.text.startswith("nh.kernels.bincount(")
    expected = np.bincount(np.delete(x, [70, -1]).astype(np.int64) + 100, minlength=base.size)
    np.testing.assert_array_equal(base, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("bins", [1, 1000, 2**15, 2**15 + 1, 90_000, 2**17, 200_001, 2**18, 700_000, 2**23])
def test_many_values(bins):
    torch = pytest.importorskip("torch")
    uniform = torch.rand(2**24 + 77, device="cuda", dtype=torch.float64)
    for values in (
        uniform * bins,
        bins**uniform - 1,
        uniform.round() * (bins - 1),
        uniform.sort().values * bins,
    ):
        for x in (values.int()[3:], values.long()):
            assert torch.equal(nh.kernels.bincount(x, bins), torch.bincount(x, minlength=bins))


@pytest.mark.gpu
@pytest.mark.parametrize("bins", [3, 2**16])
def test_counts_past_32_bits(bins):
    torch = pytest.importorskip("torch")
    counts = nh.kernels.bincount(torch.ones(2**32 + 9, device="cuda", dtype=torch.uint8), bins)
    assert counts[1] == counts.sum() == 2**32 + 9


@pytest.mark.gpu
def test_torch_cupy_and_numba_arrays():
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    x = np.random.default_rng(0).integers(50_000, size=10**6)
    expected = np.bincount(x, minlength=50_000)
    np.testing.assert_array_equal(nh.kernels.bincount(cupy.asarray(x), 50_000).get(), expected)
    np.testing.assert_array_equal(nh.kernels.bincount(cuda.to_device(x), 50_000).copy_to_host(), expected)
    for array in (torch.tensor(x, device="cuda"), cupy.asarray(x), cuda.to_device(x)):
        torch.cuda.synchronize()
        with pytest.raises(LaunchError, match="x holds 49999"):
            nh.kernels.bincount(array, 49_999, stream=torch.cuda.Stream())


@pytest.mark.gpu
def test_concurrent_calls_have_separate_error_flags():
    def is_rejected(value):
        try:
            return not nh.kernels.bincount(arrays[value], 3).size
        except LaunchError:
            return True

    arrays, values = [cuda.to_device(np.full(10**5, value)) for value in range(6)], [*range(6)] * 20
    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(is_rejected, values)] == [value >= 3 for value in values]


REPLAYS = """
import torch, numba_hopper as nh
x, graph = torch.arange(100, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    counts = nh.kernels.bincount(x, 100)
for value in (7, 100):
    x.fill_(value)
    graph.replay()
    print(counts[7].item(), flush=True)
"""


@pytest.mark.gpu
def test_a_graph_replays_and_a_value_out_of_range_aborts_it():
    pytest.importorskip("torch")
    process = subprocess.run([sys.executable, "-c", REPLAYS], capture_output=True, text=True, timeout=120)
    assert process.stdout == "100\n", process.stderr
    assert "CUDA error" in process.stderr


X = np.zeros(4, np.int64)


@pytest.mark.parametrize(
    ("x", "bins", "out", "message"),
    [
        (X.reshape(2, 2), 4, None, "along one axis"),
        (X.astype(np.float32), 4, None, "x is float32"),
        (X, 0, None, "bins is 0"),
        (X, 2**31, None, "bins is 2147483648"),
        (X, 4.0, None, "bins is 4.0"),
        (X, 4, X.astype(np.int32), r"must be int64 of shape \(4,\)"),
        (X, 4, X, "out overlaps x"),
    ],
)
def test_invalid_arguments_report_the_callers_line(x, bins, out, message):
    with pytest.raises(LaunchError, match=message) as caught:
        nh.kernels.bincount(x, bins, out=out)
    assert caught.value.line.text == "nh.kernels.bincount(x, bins, out=out)"


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("dtype", "counters_per_word", "vector_size"), [("i4", 8, 4), ("i8", 1, 2), ("u2", 0, 8)]
)
def test_kernel_assembles_without_warnings(dtype, counters_per_word, vector_size):
    kernel = make_histogram_kernel(np.dtype(dtype), vector_size, counters_per_word, bincount.BLOCK_CONFIG)
    report = nh.compile_for(kernel, (X, X.view(np.uint64), X.astype(dtype), np.int32(0)))
    assert report.warnings == []
    assert "LDG.E.NA.128" in report.sass
    assert ".local" not in report.ptx
