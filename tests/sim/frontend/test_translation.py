"""Globals, `debug=True`, enums and overloads behave as in a compiled kernel."""

import enum

import numpy as np
import pytest
from numba import cuda, literal_unroll, types
from numba.extending import overload

import numba_hopper as nh
from numba_hopper.errors import CompileError, NotModelled


def test_globals_freeze_at_the_first_launch_with_those_types(run):
    table = np.array([2.0])

    @cuda.jit
    def kernel(out):
        out[0] = table[0]

    results = []
    for dtype in (np.float64, np.float64, np.float32):
        run(kernel)[1, 1](out := np.zeros(1, dtype))
        results.append(out[0])
        table[0] += 1
    assert results == [2, 2, 4]


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_debug_raises_on_a_division_by_zero(run, dtype):
    def divide(out, divisors):
        out[cuda.threadIdx.x] = dtype(6) // divisors[cuda.threadIdx.x]

    out, divisors = np.zeros(32, dtype), np.arange(32, dtype=dtype) - 5
    run(cuda.jit(divide))[1, 32](out, divisors)
    assert out[7] == 3
    with pytest.raises(ZeroDivisionError, match=r"tid=\[5, 0, 0\] ctaid=\[0, 0, 0\]"):
        run(cuda.jit(divide, debug=True, opt=False))[1, 32](out, divisors)


class Level(enum.IntEnum):
    LOW, HIGH = 1, 10


def halve(value):
    raise NotImplementedError


@overload(halve)
def select_halve(value):
    if isinstance(value, types.Integer):
        return lambda value: value >> 1
    return (lambda value: value / 2) if isinstance(value, types.Float) else None


def test_overloads_dispatch_on_each_type_of_an_unrolled_tuple():
    def kernel(out, items, level):
        for item in literal_unroll(items):
            out[cuda.threadIdx.x] += halve(item) * (level.value if level == Level.HIGH else Level.LOW)

    out = np.zeros(32)
    nh.simulate(kernel)[1, 32](out, (5, 5.0), Level.HIGH)
    assert out.tolist() == [45] * 32
    with pytest.raises(CompileError, match="no @overload of halve accepts"):
        nh.simulate(kernel)[1, 1](out, (1j,), Level.LOW)


def test_an_operation_that_python_refuses_is_not_an_internal_error():
    def kernel(out):
        out[0] = (out + 1)[0]

    with pytest.raises(NotModelled, match="may not compile either") as caught:
        nh.simulate(kernel)[1, 1](np.zeros(1))
    assert caught.value.line.text == "out[0] = (out + 1)[0]"
