"""Stores of one value from one source location do not race with each other, and hide no other race."""

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper.errors import DataRace


def zeros(*shape):
    return np.zeros(shape, np.int32)


def test_threads_may_all_store_the_same_value_from_one_line(assert_raises_for_all_seeds, assert_output):
    @cuda.jit
    def kernel(out, step):
        cell = cuda.shared.array(1, np.int32)
        cell[0] = 7 + step * cuda.threadIdx.x
        out[0] = cell[0]

    assert_output(kernel, (2, 64), zeros(1), 0, expected=7)
    assert_raises_for_all_seeds(DataRace, kernel, (2, 64), zeros(1), 1)


def test_threads_may_store_the_same_value_repeatedly(assert_output):
    @cuda.jit
    def kernel(out):
        for _ in range(3):
            out[0] = 1
            cuda.syncwarp()
        cuda.syncthreads()
        out[1 + cuda.grid(1)] = out[0]

    assert_output(kernel, (1, 64), zeros(65), expected=1)


@cuda.jit
def access_then_store(flag, previous, action, first, stride):
    i = cuda.grid(1)
    if i == first:
        if action == 0:
            previous[0] = flag[0]
        elif action == 1:
            flag[0] = 2
        elif action == 2:
            cuda.atomic.add(flag, 0, 1)
    if i % stride == 0:
        flag[0] = 1


@pytest.mark.parametrize("configuration", [(2, 1), (1, 64)])
@pytest.mark.parametrize(("action", "line"), [(0, "= flag[0]"), (1, "flag[0] = 2"), (2, "atomic.add")])
def test_an_equal_store_races_with_what_preceded_the_first(
    assert_raises_for_all_seeds, configuration, action, line
):
    args = zeros(1), zeros(1), action, 0, 1
    assert_raises_for_all_seeds(
        DataRace, access_then_store, configuration, *args, source_lines=(line, "flag[0] = 1")
    )


@pytest.mark.parametrize("action", range(4))
def test_the_same_holds_between_vectorized_batches(action):
    launch, flag = nh.simulate(access_then_store)[17, 256], zeros(1)
    if action == 3:
        launch(flag, zeros(1), action, 0, 4096)
        assert flag[0] == 1
    else:
        with pytest.raises(DataRace):
            launch(flag, zeros(1), action, 0, 4096)


@pytest.mark.parametrize("synchronized", [False, True])
def test_an_unchanged_value_does_not_hide_a_missing_barrier_in_a_loop(
    assert_raises_for_all_seeds, assert_output, synchronized
):
    @cuda.jit
    def kernel(out, values):
        cell = cuda.shared.array(1, np.int32)
        for value in values:
            cell[0] = value
            cuda.syncthreads()
            out[cuda.threadIdx.x] += cell[0]
            if synchronized:
                cuda.syncthreads()

    values = np.array([1, 1, 1, 2] if synchronized else [1, 1], np.int32)
    if synchronized:
        assert_output(kernel, (1, 64), zeros(64), values, expected=5)
    else:
        assert_raises_for_all_seeds(DataRace, kernel, (1, 64), zeros(64), values)


def test_a_different_value_must_follow_every_equal_store(assert_raises_for_all_seeds):
    @cuda.jit
    def kernel(out):
        out[0] = 1
        cuda.syncwarp()
        if cuda.threadIdx.x == 0:
            out[0] = 2

    assert_raises_for_all_seeds(DataRace, kernel, (1, 64), zeros(1), source_lines=("out[0] = 2",))
