import numpy as np
import pytest

import numba_hopper as nh
from numba_hopper import ops
from numba_hopper.kernels.common import strided

CASES = [
    ((), np.float32),
    ((1030,), np.int64),
    ((5, 48), np.uint8),
    ((2, 40, 7), np.float32),
    ((2, 3, 5, 64), np.float16),
    ((2, 3, 2, 1, 8), nh.bfloat16),
    ((3, 0, 8), np.float32),
]


@ops.operation("copy")
def copy(job, target, source):
    strided.copy(job, job.get_output(target, target.shape, target.dtype), source)
    return target


@ops.operation("fill")
def fill(job, target, value):
    strided.fill(job, job.get_output(target, target.shape, target.dtype), value)
    return target


def make_strided(rng, shape, dtype):
    """Return a view with permuted, stepped and offset axes, and its base array of 77s."""
    order, steps = rng.permutation(len(shape)), rng.choice([1, 2, -1], len(shape))
    base = np.full([2 * shape[axis] + 1 for axis in order], 77, dtype)
    view = base[(*(slice(None, None, step) for step in steps), ...)]
    return view[(*(slice(1, shape[axis] + 1) for axis in order), ...)].transpose(np.argsort(order)), base


@pytest.mark.parametrize(("shape", "dtype"), CASES)
def test_copy_and_fill_write_exactly_the_target(shape, dtype):
    rng = np.random.default_rng(0)
    values = rng.integers(1, 50, shape).astype(dtype)[...]
    view, base = make_strided(rng, shape, dtype)
    np.testing.assert_array_equal(copy(None, view, values), values)
    np.testing.assert_array_equal(copy(None, np.zeros(shape, dtype), view), values)
    assert (fill(None, values, 3) == 3).all()
    assert (fill(None, view, 3) == 3).all()
    assert np.count_nonzero(base != 77) == view.size


def test_copy_pads_a_larger_target_with_zeros():
    source = np.arange(2 * 3 * 5, dtype=np.float16).reshape(2, 3, 5)
    actual = copy(None, np.ones((2, 4, 16), np.float16), source)
    np.testing.assert_array_equal(actual, np.pad(source, ((0, 0), (0, 1), (0, 11))))


@pytest.mark.compiler
@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize("is_fill", [False, True])
def test_the_kernel_compiles_without_local_memory(count, is_fill):
    array, one = np.zeros((2, 2, 2, 16), np.uint16)[..., :8], np.uint32(1)
    load, source = (strided._load_scalar, np.uint16(0)) if is_fill else (strided._load_vector, array)
    kernel = strided._make_kernel(load, strided._store_vector, array.dtype, count, False)
    report = nh.compile_for(kernel, (array, source, (one, one), one, one, one, one))
    assert "STL" not in report.sass
    assert ("STG.E.128" in report.sass) == (count == 8)
