import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import cluster, ptx

COMBINE = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}
REMOTE = [
    ("add", "i4"),
    ("add", "u8"),
    ("min", "i4"),
    ("max", "u4"),
    ("and", "u4"),
    ("or", "i4"),
    ("xor", "u4"),
]
REMOTE += [("inc", "u4"), ("dec", "u4")]
GLOBAL = [
    *REMOTE,
    ("add", "f4"),
    ("add", "f2"),
    ("max", "f2"),
    ("add", nh.bfloat16),
    ("min", "i8"),
    ("xor", "u8"),
]


def operands(dtype, shape=(4, 16)):
    return np.random.default_rng(0).integers(-9 * (np.dtype(dtype).kind != "u"), 9, (2, *shape)).astype(dtype)


@pytest.mark.parametrize(("op", "dtype"), [*GLOBAL, ("add", "f8")])
def test_into_global_memory(run, op, dtype):
    element, nbytes = np.dtype(dtype).type, 64 * np.dtype(dtype).itemsize

    @cuda.jit
    def kernel(x, out):
        buffer = nh.smem.tile(64, element).pointer(0)
        t = cuda.threadIdx.x
        buffer[t] = ptx.ptr(x).view(element)[t]
        ptx.fence_proxy_async(space="shared::cta")
        cuda.syncthreads()
        if t == 0:
            ptx.cp_reduce_async_bulk_s2g(op, ptx.ptr(out).view(element), buffer, nbytes)
            ptx.cp_async_bulk_commit_group()
            ptx.cp_async_bulk_wait_group(0)

    x, out = operands(dtype)
    expected = COMBINE[op](out, x)
    run(kernel)[1, 64](x.view(np.uint8), out.view(np.uint8))
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(("op", "dtype"), REMOTE)
def test_into_a_remote_block(run, op, dtype):
    element, nbytes = np.dtype(dtype).type, 64 * np.dtype(dtype).itemsize

    @cuda.jit
    def kernel(x):
        cluster.dims(2)
        buffer, bar = cuda.shared.array(64, element), cuda.shared.array(1, np.uint64)
        t, rank = cuda.threadIdx.x, cluster.rank()
        buffer[t] = x[rank, t]
        if t == 0:
            ptx.mbarrier_init(bar, 1)
            ptx.mbarrier_arrive_expect_tx(bar, nbytes * rank)
            ptx.fence_mbarrier_init()
        ptx.fence_proxy_async()
        cluster.sync()
        if rank == 0 and t == 0:
            ptx.cp_reduce_async_bulk_s2c(op, ptx.mapa(buffer, 1), buffer, nbytes, ptx.mapa(bar, 1))
        if rank == 1:
            ptx.mbarrier_wait_parity(bar, 0)
            x[1, t] = buffer[t]
        cluster.sync()

    x = operands(dtype, (64,))
    expected = COMBINE[op](x[1], x[0])
    run(kernel)[2, 64](x)
    np.testing.assert_array_equal(x[1], expected)


@pytest.mark.parametrize(("op", "dtype"), GLOBAL)
def test_through_a_tensor_map_clipped_at_the_edge(run, op, dtype):
    element = np.dtype(dtype).type

    @cuda.jit
    def kernel(x, target):
        buffer = nh.smem.tile(64, element).pointer(0)
        t = cuda.threadIdx.x
        buffer[t] = ptx.ptr(x).view(element)[t]
        ptx.fence_proxy_async(space="shared::cta")
        cuda.syncthreads()
        if t == 0:
            ptx.cp_async_bulk_prefetch_tensor(target, (1, 0))
            ptx.cp_reduce_async_bulk_tensor(op, target, (1, 0), buffer)
            ptx.cp_async_bulk_commit_group()
            ptx.cp_async_bulk_wait_group(0)

    x, out = operands(dtype)
    expected = np.vstack([out[:1], COMBINE[op](out[1:], x[:3])])
    run(kernel)[1, 64](x.view(np.uint8), nh.TensorMap(out, (4, 16)))
    np.testing.assert_array_equal(out, expected)
