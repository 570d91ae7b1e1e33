"""Blackwell's instructions other than tcgen05."""

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import cluster, pipeline, ptx, smem

pytestmark = pytest.mark.target("sm_100a")


def test_pairs_three_inputs_and_float_reductions(blackwell):
    @cuda.jit
    def kernel(x, out):
        t = cuda.threadIdx.x
        a, b = ptx.ld(ptx.ptr(x, t, 0), 2), ptx.ld(ptx.ptr(x, t, 2), 2)
        out[t, 0], out[t, 1] = ptx.fma(a, b, ptx.sub(ptx.mul(a, a), ptx.add(b, b)))
        out[t, 2] = ptx.max(a[0], a[1], b[0])
        out[t, 3] = ptx.redux_sync("max", b[1], abs=True)

    x, out = (
        np.random.default_rng(0).integers(-99, 9, (32, 4)).astype(np.float32),
        np.zeros((32, 4), np.float32),
    )
    blackwell(kernel, 1, 32, x, out)
    a, b = x[:, :2], x[:, 2:]
    np.testing.assert_array_equal(
        out, np.c_[a * b + a * a - 2 * b, x[:, :3].max(1), np.full(32, abs(x[:, 3]).max())]
    )


def test_rows_are_gathered_cleared_and_scattered(blackwell):
    @cuda.jit
    def kernel(source, target):
        tile, loaded = smem.tile((4, 32), np.float32, swizzle=128), pipeline.barrier()
        ptx.cp_async_bulk_prefetch_tensor_gather4(source, (5, 0, 9, 2), 4)
        ptx.cp_async_bulk_tensor_gather4(tile.base, source, (5, 0, 9, 2), 4, loaded.expect(tile.nbytes))
        loaded.arrive()
        loaded.wait()
        ptx.st_bulk(tile.pointer(1, 8), 16)
        ptx.fence_proxy_async(space="shared::cta")
        ptx.cp_async_bulk_tensor_scatter4(target, (3, 2, 1, 0), 0, tile.base)
        ptx.cp_async_bulk_commit_group()
        ptx.cp_async_bulk_wait_group(0)

    x, out = np.arange(1, 193, dtype=np.float32).reshape(6, 32), np.ones((4, 32), np.float32)
    blackwell(kernel, 1, 1, nh.TensorMap(x, (1, 32), 128), nh.TensorMap(out, (1, 32), 128))
    expected = np.pad(x, ((0, 4), (0, 4)))[[2, 9, 0, 5], 4:]
    expected[2, 8:12] = 0
    np.testing.assert_array_equal(out, expected)


def test_cluster_launch_control_visits_every_block_once(blackwell):
    @cuda.jit
    def kernel(visits):
        cluster.dims(2)
        response_buffer, loaded = cuda.shared.array(2, np.uint64), pipeline.barrier()
        x, y = cuda.blockIdx.x, cuda.blockIdx.y
        while True:
            visits[y, x] += 1
            bar = loaded.expect(16)
            loaded.arrive()
            ptx.fence_proxy_async(space="shared::cluster")
            cluster.sync()
            if cluster.rank() == 0:
                ptx.clusterlaunchcontrol_try_cancel(response_buffer, bar, multicast=True)
            loaded.wait()
            response = ptx.ld(response_buffer, 2)
            if not ptx.clusterlaunchcontrol_query_cancel_is_canceled(response):
                break
            x = ptx.clusterlaunchcontrol_query_cancel_get_first_ctaid(response, "x") + cluster.rank()
            _, y, _ = ptx.clusterlaunchcontrol_query_cancel_get_first_ctaid(response)
        cluster.sync()

    visits = np.zeros((3, 4), np.int32)
    blackwell(kernel, (4, 3), 1, visits)
    assert (visits == 1).all()
