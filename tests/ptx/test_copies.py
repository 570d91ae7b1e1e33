import numpy as np
import pytest
from numba import cuda

from numba_hopper import ptx


@pytest.mark.parametrize(("nbytes", "cache"), [(4, None), (8, None), (16, None), (16, "ca")])
def test_groups_finish_in_order_and_short_copies_fill_with_zeros(run, nbytes, cache):
    @cuda.jit
    def kernel(x, out):
        stages = cuda.shared.array((3, 512), np.uint8)
        t = cuda.threadIdx.x
        at = t * nbytes
        ptx.cp_async(ptx.ptr(stages, 0, at), ptx.ptr(x, 0, at), nbytes, cache=cache, prefetch="L2::128B")
        ptx.cp_async_commit_group()
        ptx.cp_async(ptx.ptr(stages, 1, at), ptx.ptr(x, 1, at), nbytes, t % (nbytes + 1), cache=cache)
        ptx.cp_async_commit_group()
        ptx.cp_async_wait_group(1)
        cuda.syncthreads()
        for i in range(t, 32 * nbytes, 32):
            out[0, i] = stages[0, i]
        policy = ptx.createpolicy("L2::evict_first")
        ptx.cp_async(ptx.ptr(stages, 2, at), ptx.ptr(x, 2, at), nbytes, cache=cache, cache_hint=policy)
        ptx.cp_async_wait_all()
        for i in range(at, at + nbytes):
            out[1, i], out[2, i] = stages[1, i], stages[2, i]

    x = np.random.default_rng(0).integers(1, 256, (3, 32 * nbytes), np.uint8)
    out, expected = np.zeros_like(x), x.copy()
    run(kernel)[1, 32](x, out)
    for t, chunk in enumerate(expected[1].reshape(32, nbytes)):
        chunk[t % (nbytes + 1) :] = 0
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("noinc", [False, True])
def test_a_barrier_waits_for_the_copies(run, noinc):
    @cuda.jit
    def kernel(x, out):
        buffer, bar = cuda.shared.array(32, np.float32), cuda.shared.array(1, np.uint64)
        t = cuda.threadIdx.x
        if t == 0:
            ptx.mbarrier_init(bar, 32)
        cuda.syncthreads()
        if t < 32:
            ptx.cp_async(ptx.ptr(buffer, t), ptx.ptr(x, t), 4)
            ptx.cp_async_mbarrier_arrive(bar, noinc=noinc)
            if not noinc:
                ptx.mbarrier_arrive(bar)
            ptx.cp_async_wait_all()
        else:
            ptx.mbarrier_wait_parity(bar, 0)
            out[t - 32] = buffer[63 - t]

    x, out = np.arange(32, dtype=np.float32), np.zeros(32, np.float32)
    run(kernel)[1, 64](x, out)
    np.testing.assert_array_equal(out, x[::-1])
