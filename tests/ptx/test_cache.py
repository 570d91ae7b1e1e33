import numpy as np
from numba import cuda

from numba_hopper import ptx


def test_cache_options_and_prefetches_do_not_change_results(run):
    @cuda.jit
    def kernel(x, out):
        at = 4 * cuda.threadIdx.x
        p, q = ptx.ptr(x, at), ptx.ptr(out) + at
        stream = ptx.createpolicy("L2::evict_first")
        some = ptx.createpolicy("L2::evict_last", 0.5, secondary="L2::evict_first")
        start = ptx.createpolicy_range("L2::evict_normal", x, 256, 512)
        ptx.prefetch(p)
        ptx.prefetch(p, "L1")
        ptx.prefetch(p, "L2::evict_last")
        ptx.cp_async_bulk_prefetch(x, 512, cache_hint=stream)
        ptx.st(q, ptx.ld(p, 4, nc=True, cache="L1::no_allocate", prefetch="L2::256B"), cache="cs")
        ptx.st(q + 128, ptx.ld(p, 4, cache="cg", cache_hint=some), cache_hint=stream)
        ptx.st(q + 256, ptx.ld(p, 4, cache_hint=start), cache="L1::evict_last")
        ptx.st(q + 384, ptx.ld(p, 4, sem="volatile"), sem="volatile")
        ptx.st(q + 512, ptx.ld(p, 4, sem="relaxed", scope="gpu"), sem="relaxed", scope="cta")

    x, out = np.arange(128, dtype=np.float32), np.zeros((5, 128), np.float32)
    run(kernel)[1, 32](x, out)
    np.testing.assert_array_equal(out, [x] * 5)
