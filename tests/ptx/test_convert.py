import ml_dtypes
import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import ptx

NARROW = [np.float16, nh.bfloat16, nh.float8_e4m3fn, nh.float8_e5m2]


@pytest.mark.parametrize(("relu", "satfinite"), [(False, False), (True, False), (False, True), (True, True)])
@pytest.mark.parametrize("dtype", NARROW)
def test_narrowing_and_widening(run, dtype, relu, satfinite):
    @cuda.jit
    def kernel(x, out):
        t = cuda.threadIdx.x
        pair = ptx.cvt((x[t, 0], x[t, 1]), dtype, relu=relu, satfinite=satfinite)
        out[0, t, 0], out[0, t, 1] = ptx.cvt(ptx.bitcast(pair, dtype), np.float32)
        for i in range(2):
            out[1, t, i] = ptx.cvt(ptx.cvt(x[t, i], dtype, relu=relu, satfinite=satfinite), np.float32)

    rng = np.random.default_rng(0)
    x = (rng.standard_normal((64, 2)) * 10.0 ** rng.integers(-6, 6, (64, 2))).astype(np.float32)
    x[:2] = [[np.inf, -np.inf], [np.nan, 1 + 2.0**-8]]
    out = np.zeros((2, 64, 2), np.float32)
    run(kernel)[1, 64](x, out)
    limit = float(ml_dtypes.finfo(dtype).max) if satfinite or np.dtype(dtype).itemsize == 1 else np.inf
    with np.errstate(over="ignore"):
        expected = np.clip(x, 0 if relu else -limit, limit).astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(out, [expected] * 2)


@pytest.mark.parametrize("dtype", [nh.bfloat16, nh.float8_e4m3fn])
def test_register_arrays_are_loaded_converted_and_stored(run, dtype):
    @cuda.jit
    def kernel(x, narrow, out):
        wide, loaded = nh.registers(8, np.float32), nh.registers(8, dtype)
        for i in nh.unroll(0, 8, 4):
            ptx.ld(ptx.ptr(x, i), 4, out=ptx.ptr(wide, i))
        ptx.st(narrow, ptx.cvt(wide, dtype))
        ptx.ld(narrow, out=loaded)
        ptx.st(ptx.ptr(narrow, 8), loaded)
        widened = ptx.cvt(loaded, np.float32)
        for i in nh.unroll(8):
            out[i] = widened[i]

    x = np.random.default_rng(0).standard_normal(8, np.float32)
    narrow, out = np.zeros(16, dtype), np.zeros(8, np.float32)
    run(kernel)[1, 1](x, narrow, out)
    np.testing.assert_array_equal(out, x.astype(dtype).astype(np.float32))
    np.testing.assert_array_equal(narrow.astype(np.float32), np.tile(out, 2))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("source", [np.float32, np.int32])
def test_conversion_to_8_bit_integers_saturates(run, source, dtype):
    @cuda.jit
    def kernel(x, out):
        t = cuda.threadIdx.x
        ptx.st(ptx.ptr(out, 0, t), ptx.cvt(ptx.ld(ptx.ptr(x, t), 4), dtype))
        for i in range(0, 4, 2):
            ptx.st(ptx.ptr(out, 1, t, i).view(np.uint16), ptx.cvt((x[t, i], x[t, i + 1]), dtype))
        for i in range(4):
            out[2, t, i] = ptx.cvt(x[t, i], dtype)

    x = (np.random.default_rng(0).integers(-700, 700, (32, 4)) / 2).astype(source)
    if source is np.float32:
        x[0] = np.nan, np.inf, -np.inf, 1e20
    out = np.zeros((3, 32, 4), dtype)
    run(kernel)[1, 32](x, out)
    expected = np.rint(np.nan_to_num(x)).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    np.testing.assert_array_equal(out, [expected] * 3)


def assign_narrow(x, half, quarter, out):
    for i in range(len(x)):
        half[i] = x[i]
        quarter[i] = half[i]
        out[i] = quarter[i]
    half[0] = 1
    quarter[:1] = 0.5
    out[0] = np.float32(half[0]) + np.float32(quarter[0])


@pytest.mark.parametrize("dtype", [nh.float8_e4m3fn, nh.float8_e5m2])
def test_plain_assignment_converts(run, dtype):
    x = np.random.default_rng(0).standard_normal(16, np.float32)
    out = np.zeros_like(x)
    run(cuda.jit(assign_narrow))[1, 1](x, np.zeros(16, nh.bfloat16), np.zeros(16, dtype), out)
    np.testing.assert_array_equal(out, [1.5, *x[1:].astype(nh.bfloat16).astype(np.float32).astype(dtype)])


@pytest.mark.compiler
def test_plain_assignment_links_no_cpp_in_a_kernel_that_uses_the_library():
    from numba.cuda import types

    def assign(x, half):
        half[0], half[1], x[0] = x[1], 0, half[nh.cluster.rank()]

    def assign_without_library(x, half):
        half[0] = x[1]

    signature = types.float32[:], types.bfloat16[:]
    assert ".extern" in cuda.compile_ptx(assign_without_library, signature, cc=(9, 0))[0]
    text, _ = cuda.compile_ptx(assign, signature, cc=(9, 0))
    assert "cvt.rn.bf16.f32" in text
    assert ".extern" not in text
