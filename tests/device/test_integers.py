import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh


@cuda.jit
def divide(a, b, out):
    i = cuda.threadIdx.x
    out[0, i], out[1, i] = nh.divmod32(a[i], b[i])


def test_divmod32_matches_python(run):
    random = np.random.default_rng(0)
    a = np.array([-(2**31), 2**31 - 1, -(2**31), 0, -6, 6, *random.integers(-(2**31), 2**31, 122)])
    b = np.array(
        [1, -1, -(2**31), -5, 3, -3, *random.integers(-(2**31), 2**31, 122) >> np.arange(122) % 30 | 1]
    )
    out = np.zeros((2, 128), np.int64)
    run(divide)[1, 128](a, b, out)
    np.testing.assert_array_equal(out, np.divmod(a, b))


@pytest.mark.compiler
def test_divmod32_divides_once_in_32_bits():
    report = nh.compile_for(divide, (np.zeros(1, int), np.zeros(1, int), np.zeros((2, 1), int)))
    assert report.ptx.count("div.u32") == 1
    assert not report.warnings
