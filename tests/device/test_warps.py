import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import warps


@pytest.mark.parametrize("threads", [8, 32, 48, 96])
def test_one_thread_of_each_group_is_elected(run, threads):
    @cuda.jit
    def kernel(out):
        out[warps.thread()] = warps.elect(threads)

    out = np.zeros(192, np.int32)
    run(kernel)[1, (16, 12)](out)
    assert (out.reshape(-1, threads).sum(1) == 1).all()


@cuda.jit
def broadcast_lane_0(x, out):
    out[cuda.threadIdx.x] = warps.uniform(x[cuda.threadIdx.x])


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint16, np.uint32, np.uint64, np.int64, np.float32])
def test_uniform_keeps_every_bit(run, dtype):
    x, out = np.arange(-32, 32).astype(dtype), np.zeros(64, dtype)
    run(broadcast_lane_0)[1, 64](x, out)
    np.testing.assert_array_equal(out, x[::32].repeat(32))


@pytest.mark.compiler
@pytest.mark.parametrize("dtype", [np.bool_, np.uint32, np.uint64])
def test_uniform_compiles_for_types_that_numba_shuffles_reject(dtype):
    assert "SHFL" in nh.compile_for(broadcast_lane_0, (np.zeros(1, dtype),) * 2).sass
