import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import pipeline, ptx, smem, tma


@pytest.mark.parametrize("through_shared", [False, True])
def test_a_map_is_pointed_at_another_array(run, through_shared):
    @cuda.jit
    def kernel(template, other, maps, out):
        tile = smem.tile((8, 32), np.float32, swizzle=128)
        loaded = pipeline.barrier()
        t = cuda.threadIdx.x
        if through_shared:
            staged_map = cuda.shared.array(128, np.uint8, alignment=128)
            if t == 0:
                retarget(staged_map, template, other)
            cuda.syncwarp()
            ptx.tensormap_cp_fenceproxy(maps, staged_map, scope="gpu")
        elif t == 0:
            retarget(maps, template, other)
            ptx.fence_proxy_tensormap("release", scope="gpu")
        cuda.syncthreads()
        if t == 0:
            changed = ptx.tensormap_at(maps, template)
            ptx.fence_proxy_tensormap("acquire", changed, scope="gpu")
            tma.load(tile, changed, (1, 4), loaded)
            loaded.arrive()
        loaded.wait()
        for row in range(8):
            out[row, t] = tile[row, t]

    other, out = np.arange(6 * 24, dtype=np.float32).reshape(6, 24), np.ones((8, 32), np.float32)
    template = nh.TensorMap(np.zeros((64, 64), np.float32), (8, 32), swizzle=128)
    run(kernel)[1, 32](template, other, np.zeros(128, np.uint8), out)
    np.testing.assert_array_equal(out, np.pad(other[1:, 4:], ((0, 3), (0, 12))))


@nh.device_function
def retarget(address, template, array):
    ptx.tensormap_copy(address, template)
    ptx.tensormap_replace("global_address", address, array)
    ptx.tensormap_replace("global_dim", address, array.shape[0], -2)
    ptx.tensormap_replace("global_dim", address, array.shape[1], -1)
    ptx.tensormap_replace("global_stride", address, array.strides[0], -2)


def test_the_box_the_swizzle_and_the_fill_can_change(run):
    @cuda.jit
    def kernel(template, maps, out):
        buffer, bar = cuda.shared.array(16, np.float32, alignment=128), cuda.shared.array(1, np.uint64)
        ptx.tensormap_copy(maps, template)
        ptx.tensormap_replace("swizzle_mode", maps, 0)
        ptx.tensormap_replace("box_dim", maps, 2, -2)
        ptx.tensormap_replace("box_dim", maps, 8, -1)
        ptx.tensormap_replace("fill_mode", maps, 1)
        ptx.fence_proxy_tensormap("release")
        ptx.fence_proxy_tensormap("acquire", maps)
        ptx.mbarrier_init(bar, 1)
        ptx.mbarrier_arrive_expect_tx(bar, 64)
        ptx.cp_async_bulk_tensor_g2s(buffer, maps, (7, 0), bar)
        ptx.mbarrier_wait_parity(bar, 0)
        for i in range(16):
            out[i] = buffer[i]

    x, out = np.arange(256, dtype=np.float32).reshape(8, 32), np.zeros(16, np.float32)
    run(kernel)[1, 1](nh.TensorMap(x, (8, 32), swizzle=128), np.zeros(128, np.uint8), out)
    np.testing.assert_array_equal(out, [*x[7, :8], *[np.nan] * 8])
