import numpy as np
import pytest
from numba import cuda

from numba_hopper import cluster, ptx

SHAPES = [(dtype, count) for dtype in ["u1", "f2", "f4", "i8"] for count in (1, 2, 4, 8, 16)]


@pytest.mark.parametrize(("dtype", "count"), [(d, n) for d, n in SHAPES if np.dtype(d).itemsize * n <= 16])
def test_vectors_pass_through_every_space(run, dtype, count):
    element = np.dtype(dtype).type

    @cuda.jit(device=True)
    def move(target, source, at):
        ptx.st(ptx.ptr(target, at), ptx.ld(ptx.ptr(source, at), count))

    @cuda.jit
    def kernel(x, out):
        cluster.dims(2)
        first, second, third = (
            cuda.shared.array(512, element),
            cuda.shared.array(512, element),
            cuda.shared.array(512, element),
        )
        at, rank = cuda.threadIdx.x * count, cluster.rank()
        ptx.st(ptx.ptr(first, at), ptx.ld(ptx.ptr(x, rank, at), count))
        cluster.sync()
        ptx.st(ptx.mapa(second, rank ^ 1) + at, ptx.ld(ptx.mapa(first, rank) + at, count))
        cluster.sync()
        move(third, second, at)
        ptx.st(ptx.ptr(out, rank, at), ptx.ld(ptx.ptr(third, at), count))

    x = np.random.default_rng(0).integers(0, 200, (2, 32 * count)).astype(dtype)
    out = np.zeros_like(x)
    run(kernel)[2, 32](x, out)
    np.testing.assert_array_equal(out, x[::-1])


def test_the_elements_of_a_vector_are_in_memory_order(run):
    @cuda.jit
    def kernel(x, out):
        a, b, c, d = ptx.ld(x, 4)
        ptx.st(out, (d, c, b, a + 1))

    x, out = np.int16([1, -2, 3, -4]), np.zeros(4, np.float32)
    run(kernel)[1, 1](x, out)
    assert out.tolist() == [-4, 3, -2, 2]
