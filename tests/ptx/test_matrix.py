import numpy as np
import pytest
from numba import cuda

from numba_hopper import ptx


@pytest.mark.parametrize("trans", [False, True])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_ldmatrix_and_stmatrix_round_trip(run, count, trans):
    @cuda.jit
    def kernel(x, fragments, back):
        source, target = cuda.shared.array((32, 8), np.uint16), cuda.shared.array((32, 8), np.uint16)
        lane = cuda.threadIdx.x
        for i in range(8):
            source[lane, i], target[lane, i] = x[lane, i], 0
        cuda.syncwarp()
        value = ptx.ldmatrix(ptx.ptr(source, lane), count, trans=trans)
        ptx.st(ptx.ptr(fragments, lane), value)
        ptx.stmatrix(ptx.ptr(target, lane), value, trans=trans)
        cuda.syncwarp()
        for i in range(8):
            back[lane, i] = target[lane, i]

    x = np.arange(1, 257, dtype=np.uint16).reshape(32, 8)
    fragments, back = np.zeros((32, count), np.uint32), np.zeros_like(x)
    run(kernel)[1, 32](x, fragments, back)
    matrices = x.reshape(4, 8, 8)[:count]
    per_thread = np.ascontiguousarray(matrices.transpose(0, 2, 1) if trans else matrices)
    np.testing.assert_array_equal(fragments.T, per_thread.reshape(count, 64).view(np.uint32))
    np.testing.assert_array_equal(back, np.where(np.arange(32)[:, None] < 8 * count, x, 0))
