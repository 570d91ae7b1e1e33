"""Where the compiler is installed, it decides whether a simulated kernel is invalid."""

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper.errors import CompileError, NotModelled

pytestmark = pytest.mark.compiler


def test_an_unmodelled_call_that_does_not_compile_is_a_compile_error():
    @cuda.jit
    def kernel(out):
        out[0] = np.loadtxt(out)

    with pytest.raises(CompileError, match="does not compile"):
        nh.simulate(kernel)[1, 1](np.zeros(1))


def test_a_refused_operation_that_compiles_is_not_a_compile_error():
    @cuda.jit
    def kernel(out):
        out[0] = (1, 2, 3).index(2) + out.flags.c_contiguous

    with pytest.raises(NotModelled):
        nh.simulate(kernel)[1, 1](np.zeros(1))


def test_python_that_only_simulates_gets_a_warning():
    def undecorated(value):
        return value + 1

    @cuda.jit
    def kernel(out):
        out[0] = undecorated(out[0])

    with pytest.warns(UserWarning, match="(?s)will not compile.*undecorated"):
        nh.simulate(kernel)[1, 1](out := np.zeros(1))
    assert out[0] == 1
