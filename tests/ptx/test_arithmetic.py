import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import ptx

random = np.random.default_rng(0)


@pytest.mark.parametrize("ftz", [False, True])
def test_approximations_are_close(run, ftz):
    @cuda.jit
    def kernel(x, out):
        i = cuda.threadIdx.x
        out[0, i] = ptx.ex2_approx(x[i], ftz=ftz)
        out[1, i] = ptx.lg2_approx(x[i], ftz=ftz)
        out[2, i] = ptx.rcp_approx(x[i], ftz=ftz)
        out[3, i] = ptx.rsqrt_approx(x[i], ftz=ftz)
        out[4, i] = ptx.sqrt_approx(x[i], ftz=ftz)
        out[5, i] = ptx.tanh_approx(x[i])

    x = np.float32([0, -1, np.inf, -np.inf, np.nan, *random.uniform(0.01, 20, 59)])
    out = np.zeros((6, 64), np.float32)
    run(kernel)[1, 64](x, out)
    with np.errstate(all="ignore"):
        expected = [np.exp2(x), np.log2(x), 1 / x, 1 / np.sqrt(x), np.sqrt(x)]
    np.testing.assert_allclose(out[:5], expected, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(out[5], np.tanh(x), rtol=2**-10)


def test_ftz_flushes_inputs_and_results(run):
    @cuda.jit
    def kernel(x, out):
        out[0], out[1] = ptx.ex2_approx(x[0]), ptx.ex2_approx(x[0], ftz=True)
        out[2], out[3] = ptx.lg2_approx(x[1]), ptx.lg2_approx(x[1], ftz=True)
        out[4], out[5] = ptx.add(x[1], x[1]), ptx.add(x[1], x[1], ftz=True)

    out = np.zeros(6, np.float32)
    run(kernel)[1, 1](np.float32([-130, 2.0**-130]), out)
    np.testing.assert_allclose(out, [2.0**-130, 0, -130, -np.inf, 2.0**-129, 0], rtol=1e-5)


def test_max_and_min_nan_propagation(run):
    @cuda.jit
    def kernel(x, y, out):
        i = cuda.threadIdx.x
        out[0, i], out[1, i] = ptx.max(x[i], y[i]), ptx.max(x[i], y[i], nan=True)
        out[2, i], out[3, i] = ptx.min(x[i], y[i]), ptx.min(x[i], y[i], nan=True)

    x, y = np.float32([1, np.nan, 3, np.nan, 0.0, -0.0]), np.float32([2, 5, np.nan, np.nan, -0.0, 0.0])
    out = np.zeros((4, 6), np.float32)
    run(kernel)[1, 6](x, y, out)
    np.testing.assert_array_equal(out, [f(x, y) for f in (np.fmax, np.maximum, np.fmin, np.minimum)])
    assert np.signbit(out[:, 4:]).tolist() == [[False] * 2] * 2 + [[True] * 2] * 2


@pytest.mark.parametrize("dtype", [np.float16, nh.bfloat16])
def test_packed_16_bit_arithmetic(run, dtype):
    @cuda.jit
    def kernel(x, out):
        at = 2 * cuda.threadIdx.x
        p, q = ptx.ptr(x).view(dtype) + at, ptx.ptr(out).view(dtype) + at
        a, b, c = ptx.ld(p, 2), ptx.ld(p + 64, 2), ptx.ld(p + 128, 2)
        ptx.st(q, ptx.add(a, b))
        ptx.st(q + 64, ptx.sub(a, b))
        ptx.st(q + 128, ptx.mul(a, b))
        ptx.st(q + 192, ptx.fma(a, b, c))
        ptx.st(q + 256, ptx.max(a, b))
        ptx.st(q + 320, ptx.min(a, b))
        ptx.st(q + 384, ptx.ex2_approx(a))
        ptx.st(q + 448, ptx.tanh_approx(a))

    x, out = random.standard_normal((3, 64)).astype(dtype), np.zeros((8, 64), dtype)
    run(kernel)[1, 32](x.view(np.uint16), out.view(np.uint16))
    a, b, c = x.astype(np.float64)
    exact = np.array([a + b, a - b, a * b, a * b + c, np.maximum(a, b), np.minimum(a, b)])
    np.testing.assert_array_equal(out[:6], exact.astype(dtype))
    np.testing.assert_allclose(out[6:].astype(float), [np.exp2(a), np.tanh(a)], rtol=2**-6, atol=2**-10)


def test_rounding_modes(run):
    @cuda.jit
    def kernel(x, out):
        i = cuda.threadIdx.x
        a, b = x[i, 0], x[i, 1]
        out[i, 0], out[i, 1] = ptx.add(a, b), ptx.add(a, b, rounding="rz")
        out[i, 2], out[i, 3] = ptx.add(a, b, rounding="rm"), ptx.fma(a, 1.0, b, rounding="rp")

    up, down = np.nextafter(np.float32(1), [np.float32(2), np.float32(0)])
    out = np.zeros((3, 4), np.float32)
    run(kernel)[1, 3](np.float32([[1, 1e-30], [1, -1e-30], [-1, 1e-30]]), out)
    assert out.tolist() == [[1, 1, 1, up], [1, down, down, 1], [-1, -down, -1, -down]]


def test_tf32_rounding(run):
    @cuda.jit
    def kernel(x, out):
        i = cuda.threadIdx.x
        out[0, i], out[1, i] = ptx.cvt_tf32(x[i]), ptx.cvt_tf32(x[i], rounding="rna")
        out[2, i] = ptx.cvt_tf32(x[i], rounding="rz")

    out = np.zeros((3, 4), np.float32)
    run(kernel)[1, 4](np.float32([1024.5, 1025.5, -1024.75, np.inf]), out)
    assert out.tolist() == [
        [1024, 1026, -1025, np.inf],
        [1025, 1026, -1025, np.inf],
        [1024, 1025, -1024, np.inf],
    ]
