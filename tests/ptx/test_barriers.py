import numpy as np
import pytest
from numba import cuda

from numba_hopper import cluster, ptx


@pytest.mark.parametrize("aligned", [False, True])
def test_half_arrive_and_half_wait_on_a_named_barrier(run, aligned):
    @cuda.jit
    def kernel(out):
        data = cuda.shared.array(128, np.int32)
        t = cuda.threadIdx.x
        if t < 128:
            data[t] = 3 * t
            ptx.bar_arrive(5, 256, aligned=aligned)
        else:
            ptx.bar_sync(5, 256, aligned=aligned)
            out[t - 128] = data[255 - t]

    out = np.zeros(128, np.int32)
    run(kernel)[1, 256](out)
    np.testing.assert_array_equal(out, 3 * np.arange(127, -1, -1))


@pytest.mark.parametrize("how", ["release", "aligned", "fence", "sync_restrict"])
def test_cluster_barriers_publish_writes(run, how):
    aligned = how == "aligned"
    sem = "release" if how in ("release", "aligned") else "relaxed"
    fenced, restricted = how == "fence", how == "sync_restrict"

    @cuda.jit
    def kernel(out):
        cluster.dims(2)
        data = cuda.shared.array(64, np.int32)
        t = cuda.threadIdx.x
        data[t] = 100 * cluster.rank() + t
        if fenced:
            ptx.fence(sem="acq_rel", scope="cluster")
        if restricted:
            ptx.fence_sync_restrict("release")
        ptx.barrier_cluster_arrive(sem=sem, aligned=aligned)
        ptx.barrier_cluster_wait(aligned=aligned)
        if restricted:
            ptx.fence_sync_restrict("acquire")
        out[cluster.rank(), t] = ptx.mapa(data, cluster.rank() ^ 1)[63 - t]
        cluster.sync()

    out = np.zeros((2, 64), np.int32)
    run(kernel)[2, 64](out)
    np.testing.assert_array_equal(out, np.array([[100], [0]]) + np.arange(63, -1, -1))


@pytest.mark.parametrize("scope", ["cta", "cluster", "gpu", "sys"])
@pytest.mark.parametrize(("before", "after"), [("sc", "sc"), ("acq_rel", "acq_rel"), ("release", "acquire")])
def test_message_passing_with_fences(run, scope, before, after):
    @cuda.jit
    def kernel(data, flag):
        if cuda.threadIdx.x == 0:
            data[0] = 42
            ptx.fence(sem=before, scope=scope)
            ptx.fence_proxy_alias()
            cuda.atomic.add(flag, 0, 1)
        elif cuda.threadIdx.x == 32:
            while cuda.atomic.add(flag, 0, 0) == 0:
                pass
            ptx.fence(sem=after, scope=scope)
            data[1] = data[0]

    data = np.zeros(2, np.int32)
    run(kernel)[1, 64](data, np.zeros(1, np.int32))
    assert data.tolist() == [42, 42]
