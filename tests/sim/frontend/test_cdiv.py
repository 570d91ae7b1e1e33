"""`nh.cdiv` in a simulated kernel, on run-time values and on constants."""

import math
from fractions import Fraction

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper.errors import CompileError

ELEMENT_COUNT = 100


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint8, np.uint32])
def test_run_time_operands(run, dtype):
    @cuda.jit
    def kernel(out, a, b):
        t = cuda.threadIdx.x
        out[t] = nh.cdiv(a[t], b[t])

    rng = np.random.default_rng(0)
    a, b = rng.integers(-99, 99, 64).astype(dtype), rng.choice([-7, -1, 1, 2, 32], 64).astype(dtype)
    out = np.zeros(64, np.int64)
    run(kernel)[1, 64](out, a, b)
    assert out.tolist() == nh.cdiv(a, b).tolist()
    assert out.tolist() == [math.ceil(Fraction(x, y)) for x, y in zip(a.tolist(), b.tolist(), strict=True)]


def test_constant_operands_give_a_constant(run):
    @nh.device_function
    def make_registers(count):
        return nh.registers(nh.cdiv(count, 32), np.int32)

    @cuda.jit
    def kernel(out):
        nh.static_assert(nh.cdiv(ELEMENT_COUNT, 32) == 4)
        nh.ptx.cp_async_bulk_wait_group(nh.cdiv(3, 2))
        values, tile = make_registers(ELEMENT_COUNT), nh.smem.tile(nh.cdiv(ELEMENT_COUNT, 8), np.int32)
        for i in nh.unroll(nh.cdiv(ELEMENT_COUNT, 32)):
            values[i] = i
        out[0], out[1], out[2] = len(values), values[3], len(tile)

    out = np.zeros(3, np.int32)
    run(kernel)[1, 1](out)
    assert out.tolist() == [4, 3, 13]


def test_run_time_operands_do_not_give_a_constant():
    def kernel(x):
        nh.registers(nh.cdiv(x.size, 32), np.int32)

    with pytest.raises(CompileError, match="must be a constant") as caught:
        nh.simulate(kernel)[1, 1](np.zeros(64))
    assert "nh.registers" in caught.value.line.text


@pytest.mark.parametrize("seed", [0, 1])
def test_result_type_is_unified_at_a_join(seed):
    def kernel(out, x):
        out[cuda.threadIdx.x] = nh.cdiv(x[0], 1) if cuda.threadIdx.x else 0.5

    out = np.zeros(32, np.int64)
    nh.simulate(kernel, seed)[1, 32](out, np.int64([2**60 + 1]))
    assert out[1] == 2**60  # rounded to float64
