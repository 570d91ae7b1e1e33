import re

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import ptx, smem
from numba_hopper.errors import CompileError

E4M3 = nh.float8_e4m3fn


def make_copy_kernel(count, dtype):
    @cuda.jit
    def kernel(x, starts, valid_counts, padded, out):
        t = cuda.threadIdx.x
        values = nh.load_vector(ptx.ptr(x, starts[t]), count, dtype, valid_counts[t])
        nh.store_vector(ptx.ptr(padded, t, 0), values)
        nh.store_vector(ptx.ptr(out, t, starts[t]), values, valid_counts[t])

    return kernel


@pytest.mark.parametrize(
    ("source", "count", "dtype", "target"),
    [
        (nh.bfloat16, 16, np.float32, nh.bfloat16),
        (np.float16, 6, np.float32, E4M3),
        (E4M3, 8, np.float32, np.int8),
        (np.int8, 3, None, np.float16),
        (np.float64, 2, None, np.float32),
        (np.int16, 4, np.int32, np.int8),
    ],
)
def test_every_alignment_and_valid_count(run, source, count, dtype, target):
    rng = np.random.default_rng(count)
    x = rng.integers(-8, 9, 16 + count).astype(source)
    starts = np.arange(48) % 17
    valid_counts = np.where(np.arange(48) < 17, count, rng.integers(-1, count + 2, 48))
    padded, out = np.ones((48, count), target), np.full((48, 32), 9, target)
    run(make_copy_kernel(count, dtype))[1, 48](x, starts, valid_counts, padded, out)
    expected_padded, expected_out = np.zeros(padded.shape), np.full(out.shape, 9.0)
    for t, (start, valid) in enumerate(zip(starts, valid_counts.clip(0, count), strict=True)):
        expected_padded[t, :valid] = expected_out[t, start : start + valid] = x[start : start + valid]
    np.testing.assert_array_equal(padded.astype(np.float64), expected_padded)
    np.testing.assert_array_equal(out.astype(np.float64), expected_out)


@pytest.mark.parametrize("source", [np.float32, np.int64])
def test_a_store_to_int8_saturates_through_shared_memory(run, source):
    @cuda.jit
    def kernel(x, out):
        tile = smem.tile(16, np.int8)
        nh.store_vector(tile.pointer(0), nh.load_vector(x, 8))
        nh.store_vector(tile.pointer(9), (x[0], x[1], x[2], x[3]))
        nh.store_vector(out, nh.load_vector(tile.pointer(0), 8))
        nh.store_vector(out[8:], nh.load_vector(tile.pointer(9), 4))
        nh.store_vector(out[12:], (1, 300))

    x, out = np.array([-1e9, 2.5, 3.5, 300, -128.5, 127, -0.75, 7]).astype(source), np.zeros(14, np.int8)
    run(kernel)[1, 1](x, out)
    expected = np.rint(x).clip(-128, 127)
    np.testing.assert_array_equal(out, [*expected, *expected[:4], 1, 127])


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("source", "target", "store_count"), [(nh.bfloat16, nh.bfloat16, 2), (E4M3, np.int8, 1)]
)
def test_accesses_are_16_bytes_wide_and_use_no_local_memory(source, target, store_count):
    @cuda.jit
    def kernel(x, valid_count, out):
        values = nh.load_vector(x, 16, np.float32, valid_count)
        for i in nh.unroll(len(values)):
            values[i] *= np.float32(3)
        nh.store_vector(out, values, valid_count)

    report = nh.compile_for(kernel, (np.zeros(16, source), 16, np.zeros(16, target)))
    assert report.sass.count("LDG.E.128") == np.dtype(source).itemsize
    assert report.sass.count("STG.E.128") == store_count
    assert not re.search(r"\b(LDL|STL)\b", report.sass)
    assert report.warnings == []


def test_a_float_is_not_stored_to_a_wide_integer():
    @cuda.jit
    def kernel(x, out):
        nh.store_vector(out, nh.load_vector(x, 4))

    with pytest.raises(CompileError, match="float32, but must be an integer"):
        nh.simulate(kernel)[1, 1](np.zeros(4, np.float32), np.zeros(4, np.int32))


@pytest.mark.parametrize("stride", [16, 13])
def test_strided_segments_at_every_valid_count(run, stride):
    @cuda.jit
    def kernel(x, stride, packed, out):
        t = cuda.threadIdx.x
        values = nh.load_vector(x, 12, None, t - 1, segment=4, stride=stride)
        nh.store_vector(packed[t], values)
        nh.store_vector(out[t], values, t - 1, segment=4, stride=stride)

    x, packed, out = (
        np.arange(1, 41, dtype=np.int32),
        np.ones((40, 12), np.int32),
        np.full((40, 40), -1, np.int32),
    )
    run(kernel)[1, 40](x, stride, packed, out)
    offsets = np.arange(12) // 4 * stride + np.arange(12) % 4
    is_valid = np.isin(np.arange(40), offsets) & (np.arange(40) < np.arange(40)[:, None] - 1)
    np.testing.assert_array_equal(packed, (x * is_valid)[:, offsets])
    np.testing.assert_array_equal(out, np.where(is_valid, x, -1))


@pytest.mark.compiler
def test_a_loop_cannot_keep_the_array_that_it_overwrites():
    def read_after_prefetch(x):
        current = nh.load_vector(x, 2)
        for start in range(2, len(x), 2):
            following = nh.load_vector(x[start:], 2)
            x[0] += current[1]
            current = following

    def read_before_reload(x):
        current = nh.load_vector(x, 2)
        for start in range(2, len(x), 2):
            x[0] += current[1]
            current = nh.load_vector(x[start:], 2)

    with pytest.raises(CompileError, match="which `current` still refers to"):
        nh.compile_for(read_after_prefetch, (np.zeros(8),))
    assert "ld.global.v2.b64" in nh.compile_for(read_before_reload, (np.zeros(8),)).ptx


def test_a_tuple_of_mixed_types_is_rejected(run):
    @cuda.jit
    def kernel(x):
        nh.store_vector(x, (x[1], 0.0))

    with pytest.raises(CompileError, match="mixes types"):
        run(kernel)[1, 1](np.zeros(2, np.float32))
