"""Errors that Python would run, but the compiler rejects. The simulator gives the same message and line."""

import math

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import smem, tma, warps
from numba_hopper.errors import CompileError, Deadlock, NotModelled
from tests.lowering.test_compile_errors import ARGS, CASES

COMPILER_CASES = """
comparing_a_function function_as_a_condition_in_a_helper storing_a_numba_function comparing_three_indices
indexing_with_three_indices arithmetic_in_an_array_shape run_time_array_shape reading_a_map writing_a_map
misspelt_attribute
"""
N = 64


@pytest.mark.parametrize("name", COMPILER_CASES.split())
def test_message_matches_the_compiler(name):
    function, message, _ = CASES[name]
    with pytest.raises(CompileError, match=message.removeprefix("cluster.").removeprefix("ptx.")) as caught:
        nh.simulate(function)[1, 32](*ARGS)
    assert caught.value.line.text.endswith("# here")


def test_errors_are_found_through_variables_and_in_untaken_branches():
    def kernel(x):
        rank = nh.cluster.rank
        if x[0]:
            x[0] = rank + 1

    def misspelt(x):
        if x[0]:
            nh.ptx.elect_synch()

    with pytest.raises(CompileError, match="rank is a function"):
        nh.simulate(kernel)[1, 1](np.zeros(1))
    with pytest.raises(CompileError, match=r"did you mean elect_sync\?"):
        nh.simulate(misspelt)[1, 1](np.zeros(1))


def test_no_false_positives(run):
    @nh.device_function
    def scratch():
        return cuda.shared.array(N // 32, np.float32)

    @cuda.jit
    def kernel(x):
        one, other, root = scratch(), cuda.local.array(nh.const(N // 32), np.float32), math.sqrt
        one[0] = other[0] = 4
        x[0] = root(one[0]) + other[0] + cuda.laneid

    x = np.zeros(1)
    run(kernel)[1, 1](x)
    assert x[0] == 6


def test_unmodelled_object_as_a_condition():
    def kernel(x):
        if cuda.to_device:
            x[0] = 1

    with pytest.raises(NotModelled, match=r"cuda\.to_device"):
        nh.simulate(kernel)[1, 1](np.zeros(1))


def test_swapped_arguments_show_the_parameter_order():
    def kernel(x, tiles, ragged):
        tma.store(smem.tile((64, 64), np.float16, 128), tiles, (0, 0))

    with pytest.raises(CompileError, match=r"tma\.store\(tensor_map, coords, tile"):
        nh.simulate(kernel)[1, 32](*ARGS)


def test_a_deadlock_names_the_building_block_that_waits():
    def kernel(x):
        if cuda.threadIdx.x == 0:
            x[0] = warps.index()
        cuda.syncthreads()

    with pytest.raises(Deadlock, match=r"Cause: in warps\.index, .* needs every thread of the warp"):
        nh.simulate(kernel)[1, 32](np.zeros(1))
