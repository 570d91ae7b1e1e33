import numpy as np
import pytest
from numba import cuda

from numba_hopper import cluster, ptx

EVICT_FIRST = 0x12F0000000000000


@pytest.mark.parametrize("hint", [None, EVICT_FIRST])
@pytest.mark.parametrize("space", [None, "shared::cta"])
def test_copy_in_change_and_copy_out(run, hint, space):
    @cuda.jit
    def kernel(x, out):
        data = cuda.shared.array(64, np.float32)
        bar = cuda.shared.array(1, np.uint64)
        t = cuda.threadIdx.x
        if t == 0:
            ptx.mbarrier_init(bar, 1)
            ptx.cp_async_bulk_g2s(data, ptx.ptr(x, cuda.blockIdx.x), 256, bar, cache_hint=hint)
            ptx.mbarrier_arrive_expect_tx(bar, 256)
        cuda.syncthreads()
        ptx.mbarrier_wait_parity(bar, 0)
        data[t] += 1
        cuda.syncthreads()
        if t == 0:
            ptx.fence_proxy_async(space=space)
            ptx.cp_async_bulk_s2g(out[cuda.blockIdx.x], data, 256, cache_hint=hint)
            ptx.cp_async_bulk_commit_group()
            ptx.cp_async_bulk_wait_group(0, read=True)

    x = np.arange(192, dtype=np.float32).reshape(3, 64)
    out = np.zeros_like(x)
    run(kernel)[3, 64](x, out)
    np.testing.assert_array_equal(out, x + 1)


@pytest.mark.parametrize(
    "route", ["multicast", "global to remote", "shared to remote", "shared to remote, restricted fence"]
)
def test_copies_to_remote_blocks(run, route):
    multicast, direct, restricted = route == "multicast", route == "global to remote", "restricted" in route

    @cuda.jit
    def kernel(x, out):
        cluster.dims(2)
        local_buffer, receive_buffer = cuda.shared.array(32, np.int32), cuda.shared.array(32, np.int32)
        bar = cuda.shared.array(1, np.uint64)
        t, rank = cuda.threadIdx.x, cluster.rank()
        local_buffer[t] = x[rank, t]
        if t == 0:
            ptx.mbarrier_init(bar, 1)
            ptx.mbarrier_arrive_expect_tx(bar, 128)
            ptx.fence_mbarrier_init()
        if restricted:
            ptx.fence_proxy_async_sync_restrict("release")
        else:
            ptx.fence_proxy_async(space="shared::cluster")
        cluster.sync()
        if t == 0:
            remote_buffer, remote_bar = ptx.mapa(receive_buffer, rank ^ 1), ptx.mapa(bar, rank ^ 1)
            if restricted:
                ptx.fence_proxy_async_sync_restrict("acquire")
            if multicast:
                ptx.cp_async_bulk_g2s(receive_buffer, x[rank], 128, bar, multicast=2 >> rank)
            elif direct:
                ptx.cp_async_bulk_g2s(remote_buffer, x[rank], 128, remote_bar)
            else:
                ptx.cp_async_bulk_s2c(remote_buffer, local_buffer, 128, remote_bar)
        ptx.mbarrier_wait_parity(bar, 0)
        out[rank, t] = receive_buffer[t]
        cluster.sync()

    x = np.arange(64, dtype=np.int32).reshape(2, 32)
    out = np.zeros_like(x)
    run(kernel)[2, 32](x, out)
    np.testing.assert_array_equal(out, x[::-1])


def test_global_writes_round_trip_through_bulk_copies(run):
    @cuda.jit
    def kernel(x, y):
        data = cuda.shared.array(4, np.int32)
        bar = cuda.shared.array(1, np.uint64)
        x[2] = 77
        ptx.mbarrier_init(bar, 1)
        ptx.fence_proxy_async(space="global")
        ptx.mbarrier_arrive_expect_tx(bar, 16)
        ptx.cp_async_bulk_g2s(data, x, 16, bar)
        ptx.mbarrier_wait_parity(bar, 0)
        ptx.cp_async_bulk_s2g(y, data, 16)
        ptx.cp_async_bulk_commit_group()
        ptx.cp_async_bulk_wait_group(0)
        y[0] = y[2] + 1

    x, y = np.arange(4, dtype=np.int32), np.zeros(4, np.int32)
    run(kernel)[1, 1](x, y)
    assert y.tolist() == [78, 1, 77, 3]
