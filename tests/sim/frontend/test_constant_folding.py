"""Whatever the compiler folds is a constant in the simulator too."""

import math

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper.lang.folding import FOLDABLE_FUNCTIONS
from tests.sim.test_generated import define_function

EXPRESSIONS = {
    abs: "abs(-3)",
    bool: "2 + bool(5)",
    divmod: "divmod(7, 4)[1]",
    int: "int(3.5)",
    len: "len((0, 0, 0))",
    max: "max(1, 3)",
    min: "min(3, 9)",
    slice: "(1, 3)[1:][0]",
    sum: "sum((1, 2))",
    math.ceil: "math.ceil(2.5)",
    math.floor: "math.floor(3.5)",
    math.prod: "math.prod((1, 3))",
}


@pytest.mark.parametrize("function", FOLDABLE_FUNCTIONS, ids=lambda function: function.__name__)
def test_foldable_function_gives_a_constant(run, function):
    helper = define_function([], [f"return len(nh.registers({EXPRESSIONS[function]}, np.int32))"])
    helper.__module__ = __name__
    get_length = nh.device_function(helper)

    @cuda.jit
    def kernel(out):
        out[0] = get_length()

    out = np.zeros(1, np.int32)
    run(kernel)[1, 1](out)
    assert out[0] == 3
