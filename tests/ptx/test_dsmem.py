import numpy as np
import pytest
from numba import cuda

from numba_hopper import bfloat16, cluster, device_function, ptx


def test_ring(run):
    @cuda.jit
    def ring(out):
        cluster.dims(4)
        receive_buffer = cuda.shared.array(32, np.float32)
        bar = cuda.shared.array(1, np.uint64)
        t = cuda.threadIdx.x
        if t == 0:
            ptx.mbarrier_init(bar, 1)
            ptx.mbarrier_arrive_expect_tx(bar, 32 * 4)
            ptx.fence_mbarrier_init()
        cluster.sync()
        remote = (cluster.rank() + 1) % cluster.size()
        ptx.st_async(ptx.mapa(ptx.ptr(receive_buffer, t), remote), cluster.rank(), ptx.mapa(bar, remote))
        ptx.mbarrier_wait_parity(bar, 0)
        out[cuda.blockIdx.x, t] = receive_buffer[t]

    out = np.zeros((8, 32), np.float32)
    run(ring)[8, 32](out)
    np.testing.assert_array_equal(out, np.repeat([3, 0, 1, 2] * 2, 32).reshape(8, 32))


@device_function
def init_barrier(nbytes):
    bar = cuda.shared.array(1, np.uint64)
    if cuda.threadIdx.x == 0:
        ptx.mbarrier_init(bar, 1)
        ptx.mbarrier_arrive_expect_tx(bar, nbytes)
        ptx.fence_mbarrier_init()
    cluster.sync()
    return bar


WIDE = [(dtype, count) for dtype in (np.int32, np.uint32, np.float32) for count in (1, 2, 4)]
WIDE += [(dtype, count) for dtype in (np.int64, np.uint64, np.float64) for count in (1, 2)]


@pytest.mark.parametrize(("dtype", "count"), [*WIDE, (bfloat16, 2), (np.float16, 8), (np.int8, 16)])
def test_st_async_in_every_shape(run, dtype, count):
    nbytes = 32 * count * np.dtype(dtype).itemsize
    unsigned = np.dtype(f"u{np.dtype(dtype).itemsize}").type

    @cuda.jit
    def kernel(x, out):
        cluster.dims(2)
        receive_buffer = ptx.ptr(cuda.shared.array(512, unsigned)).view(dtype)
        bar = init_barrier(nbytes)
        at, remote = cuda.threadIdx.x * count, cluster.rank() ^ 1
        value = ptx.ld(ptx.ptr(x, cluster.rank(), at).view(dtype), count)
        ptx.st_async(ptx.mapa(receive_buffer + at, remote), value, ptx.mapa(bar, remote))
        ptx.mbarrier_wait_parity(bar, 0)
        ptx.st(ptx.ptr(out, cluster.rank(), at).view(dtype), ptx.ld(receive_buffer + at, count))

    x = np.random.default_rng(0).integers(0, 256, (2, nbytes), np.uint8).view(unsigned)
    out = np.zeros_like(x)

    run(kernel)[2, 32](x, out)
    np.testing.assert_array_equal(out, x[::-1])


REDUCTIONS = {
    "add": lambda old, new: old + new,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, new: np.where(old >= new, 0, old + 1),
    "dec": lambda old, new: np.where((old == 0) | (old > new), new, old - 1),
}
FORMS = [(op, np.uint32) for op in REDUCTIONS] + [(op, np.int32) for op in list(REDUCTIONS)[:6]]


@pytest.mark.parametrize(("op", "dtype"), [*FORMS, ("add", np.uint64), ("add", np.int64)])
def test_red_async_in_every_form(run, op, dtype):
    nbytes = 32 * np.dtype(dtype).itemsize

    @cuda.jit
    def kernel(old, new, out):
        cluster.dims(2)
        cells = cuda.shared.array(32, dtype)
        t, remote = cuda.threadIdx.x, cluster.rank() ^ 1
        cells[t] = old[t]
        bar = init_barrier(nbytes)
        ptx.red_async(op, ptx.mapa(ptx.ptr(cells, t), remote), new[t], ptx.mapa(bar, remote))
        ptx.mbarrier_wait_parity(bar, 0)
        out[cluster.rank(), t] = cells[t]

    old, new = np.random.default_rng(1).integers(0, 256, (2, nbytes), np.uint8).view(dtype)
    old[:3], new[:3] = (0, 5, 5), (7, 5, 4)
    out = np.zeros((2, 32), dtype)
    run(kernel)[2, 32](old, new, out)
    np.testing.assert_array_equal(out, [REDUCTIONS[op](old, new)] * 2)


def test_values_convert_to_the_destination(run):
    @cuda.jit
    def kernel(out):
        cluster.dims(2)
        receive_buffer = cuda.shared.array(4, np.float32)
        bar = init_barrier(16)
        remote = cluster.rank() ^ 1
        ptx.st_async(
            ptx.mapa(receive_buffer, remote), (remote, 0.1, True, np.uint8(200)), ptx.mapa(bar, remote)
        )
        ptx.mbarrier_wait_parity(bar, 0)
        for i in range(4):
            out[cluster.rank(), i] = receive_buffer[i]

    out = np.zeros((2, 4), np.float32)
    run(kernel)[2, 1](out)
    np.testing.assert_array_equal(out, np.float32([[0, 0.1, 1, 200], [1, 0.1, 1, 200]]))
