"""libdevice, half precision, vector types and NumPy's functions in a simulated kernel."""

import math

import numpy as np
import pytest
from numba import cuda
from numba.cuda import libdevice, libdevicefuncs

import numba_hopper as nh
from numba_hopper.sim.core.errors import UnmodelledStub
from numba_hopper.sim.core.numbers import Float16, Float32, Float64
from numba_hopper.sim.cuda_api import rounding
from numba_hopper.sim.cuda_api.cuda_module import CUDA

VALUES = np.float32([-2.5, -1.5, -0.3, 0.3, 0.5, 1.5, 2.5, 7.75] * 4)


def test_every_libdevice_function_but_the_listed_ones_runs():
    unmodelled = set()
    for symbol, (_, parameters) in libdevicefuncs.functions.items():
        function = getattr(CUDA.libdevice, name := symbol.removeprefix("__nv_"))
        if isinstance(function, UnmodelledStub):
            unmodelled.add(name.removesuffix("f"))
        else:
            with np.errstate(all="ignore"):
                assert function(*[1] * sum(not each.is_ptr for each in parameters)) is not None
    assert unmodelled == {"erfcx", "j0", "j1", "jn", "y0", "y1", "yn"}


def test_libdevice(run):
    @cuda.jit
    def kernel(out, values):
        t = cuda.threadIdx.x
        x = values[t]
        out[0, t], out[1, t] = libdevice.float2int_rd(x), libdevice.roundf(x)
        out[2, t], out[3, t] = libdevice.sincosf(x)
        out[4, t] = libdevice.erfinv(math.erf(np.float64(x) / 4)) * 4
        out[5, t] = libdevice.umulhi(np.int32(-1), np.int32(t))
        out[6, t] = libdevice.float_as_int(x)

    out = np.zeros((7, 32))
    run(kernel)[1, 32](out, VALUES)
    assert out[:2, :8].tolist() == [[-3, -2, -1, 0, 0, 1, 2, 7], [-3, -2, 0, 0, 1, 2, 3, 8]]
    np.testing.assert_allclose(out[2:5], [np.sin(VALUES), np.cos(VALUES), VALUES], rtol=1e-6)
    assert out[5:].tolist() == [[0, *range(31)], VALUES.view(np.int32).tolist()]


@pytest.mark.parametrize("number_type", [Float16, Float32, Float64])
@pytest.mark.parametrize(("name", "ufunc"), [("add", np.add), ("mul", np.multiply), ("div", np.divide)])
def test_directed_rounding_brackets_numpys_result(number_type, name, ufunc):
    operations = [
        rounding.make_rounded_operation(name, number_type, mode) for mode in ("rd", "rn", "ru", "rz")
    ]
    bits = np.random.default_rng(0).integers(256, size=(60, 2 * number_type.itemsize), dtype=np.uint8)
    with np.errstate(all="ignore"):
        for x, y in bits.view(number_type.dtype):
            if np.isfinite([x, y]).all():
                down, nearest, up, truncated = (compute(float(x), float(y)) for compute in operations)
                assert down <= nearest == ufunc(x, y) <= up and truncated == min(down, up, key=abs)
                assert up in (down, np.nextafter(number_type.dtype.type(down), np.inf))


def test_half_precision_and_vector_types(run):
    @cuda.jit
    def kernel(out, values):
        t = cuda.threadIdx.x
        x = values[t]
        pair = cuda.float32x2(cuda.fp16.hfma(x, x, x), cuda.fp16.hmax(x, cuda.fp16.hneg(x)))
        triple = cuda.float32x3(np.float32(cuda.fp16.hlt(x, values[3])), pair)
        out[0, t], out[1, t], out[2, t] = triple.x, triple.y, triple.z

    halves, out = VALUES.astype(np.float16), np.zeros((3, 32), np.float32)
    run(kernel)[1, 32](out, halves)
    exact = halves.astype(np.float64)
    np.testing.assert_array_equal(out, [halves < halves[3], np.float16(exact * exact + exact), abs(halves)])


def test_ufuncs_write_their_output_and_reductions_read_every_element(run):
    @cuda.jit
    def kernel(out, values):
        t = cuda.threadIdx.x
        np.maximum(values[t], np.float32(0), out[t])
        np.sqrt(out[t], out[t])
        out[t, 0] = values[t].sum() + np.max(values[t])

    values, out = VALUES.reshape(4, 8), np.zeros((4, 8), np.float32)
    run(kernel)[1, 4](out, values)
    np.testing.assert_allclose(out[:, 1:], np.sqrt(np.maximum(values, 0))[:, 1:], rtol=1e-6)
    np.testing.assert_allclose(out[:, 0], values.sum(1) + values.max(1), rtol=1e-6)


def test_a_ufunc_is_checked_for_races():
    def kernel(values):
        np.negative(values, values)

    with pytest.raises(nh.errors.DataRace):
        nh.simulate(kernel)[1, 32](np.ones(4))
