import numpy as np
import pytest
from numba import cuda

from numba_hopper import cluster, ptx

ARRIVALS = [("release", "cta"), ("release", "cluster"), ("relaxed", "cta"), ("relaxed", "cluster")]


@pytest.mark.parametrize("scope", ["cta", "cluster"])
def test_phases_order_writes_between_warps(run, scope):
    @cuda.jit
    def kernel(out):
        bar = cuda.shared.array(1, np.uint64)
        data = cuda.shared.array((2, 64), np.int32)
        t = cuda.threadIdx.x
        if t == 0:
            ptx.mbarrier_init(bar, 64)
        cuda.syncthreads()
        for phase in range(4):
            data[phase % 2, t] = 100 * phase + t
            state = ptx.mbarrier_arrive(bar, scope=scope)
            if phase == 0:
                ptx.mbarrier_wait_parity(bar, 0, scope=scope)
            elif phase == 1:
                ptx.mbarrier_wait(bar, state, scope=scope)
            elif phase == 2:
                while not ptx.mbarrier_try_wait_parity(bar, 0, 1000, scope=scope):
                    pass
            else:
                while not ptx.mbarrier_try_wait(bar, state, scope=scope):
                    pass
            out[phase, t] = data[phase % 2, 63 - t]

    out = np.zeros((4, 64), np.int32)
    run(kernel)[1, 64](out)
    np.testing.assert_array_equal(out, 100 * np.arange(4)[:, None] + np.arange(63, -1, -1))


@pytest.mark.parametrize(("sem", "scope"), ARRIVALS)
def test_a_phase_needs_all_its_arrivals_and_bytes(run, sem, scope):
    seen = "acquire" if sem == "release" else sem

    @cuda.jit
    def kernel(out):
        bar = cuda.shared.array(1, np.uint64)
        ptx.mbarrier_init(bar, 4)
        out[0] = ptx.mbarrier_test_wait_parity(bar, 1, sem=seen, scope=scope)
        state = ptx.mbarrier_arrive(bar, 3, sem=sem, scope=scope)
        out[1] = ptx.mbarrier_test_wait(bar, state, sem=seen, scope=scope)
        ptx.mbarrier_expect_tx(bar, 16, scope=scope)
        ptx.mbarrier_arrive_expect_tx(bar, 32, sem=sem, scope=scope)
        ptx.mbarrier_complete_tx(bar, 40, scope=scope)
        out[2] = ptx.mbarrier_test_wait_parity(bar, 0, sem=seen, scope=scope)
        out[3] = ptx.mbarrier_try_wait(bar, state, 100, sem=seen, scope=scope)
        ptx.mbarrier_complete_tx(bar, 8, scope=scope)
        out[4] = ptx.mbarrier_test_wait(bar, state, sem=seen, scope=scope)
        out[5] = ptx.mbarrier_try_wait_parity(bar, 0, sem=seen, scope=scope)

    out = np.full(6, -1, np.int32)
    run(kernel)[1, 1](out)
    assert out.tolist() == [1, 0, 0, 0, 1, 1]


def test_arrive_drop_and_pending_count(run):
    @cuda.jit
    def kernel(out):
        bar = cuda.shared.array(1, np.uint64)
        ptx.mbarrier_init(bar, 10)
        out[0] = ptx.mbarrier_pending_count(ptx.mbarrier_arrive_no_complete(bar, 2))
        out[1] = ptx.mbarrier_pending_count(ptx.mbarrier_arrive_drop_no_complete(bar, 3))
        ptx.mbarrier_arrive_drop_expect_tx(bar, 4)
        ptx.mbarrier_complete_tx(bar, 4)
        ptx.mbarrier_arrive_drop(bar, 3)
        ptx.mbarrier_arrive(bar)
        out[2] = ptx.mbarrier_test_wait_parity(bar, 0)
        out[3] = ptx.mbarrier_pending_count(ptx.mbarrier_arrive_no_complete(bar))
        ptx.mbarrier_inval(bar)
        ptx.mbarrier_init(bar, 7)
        out[4] = ptx.mbarrier_pending_count(ptx.mbarrier_arrive_no_complete(bar))

    out = np.zeros(5, np.int32)
    run(kernel)[1, 1](out)
    assert out.tolist() == [10, 8, 1, 3, 7]


def test_every_remote_operation_updates_the_remote_barrier(run):
    @cuda.jit
    def kernel(out):
        cluster.dims(2)
        bar = cuda.shared.array(1, np.uint64)
        data = cuda.shared.array(1, np.int32)
        ptx.mbarrier_init(bar, 7)
        ptx.fence_mbarrier_init()
        cluster.sync()
        remote = ptx.mapa(bar, cluster.rank() ^ 1)
        ptx.mapa(data, cluster.rank() ^ 1)[0] = 10 + cluster.rank()
        ptx.mbarrier_expect_tx(remote, 8)
        ptx.mbarrier_arrive_expect_tx(remote, 8)
        ptx.mbarrier_arrive_drop_expect_tx(remote, 8)
        ptx.mbarrier_arrive_drop(remote)
        ptx.mbarrier_arrive(remote, 2, sem="relaxed")
        ptx.mbarrier_arrive(remote, scope="cta")
        ptx.mbarrier_complete_tx(remote, 24)
        ptx.mbarrier_arrive(remote)
        ptx.mbarrier_wait_parity(bar, 0)
        out[cuda.blockIdx.x] = data[0]
        cluster.sync()

    out = np.zeros(2, np.int32)
    run(kernel)[2, 1](out)
    assert out.tolist() == [11, 10]
