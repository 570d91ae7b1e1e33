import gc

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import pipeline, smem, tma


@nh.device_function
def load_tile(shape, source, coords):
    tile = smem.tile(shape, source.dtype, source.swizzle)
    loaded = pipeline.barrier()
    if cuda.threadIdx.x == 0:
        tma.load(tile, source, coords, loaded)
        loaded.arrive()
    loaded.wait()
    return tile


@pytest.mark.parametrize("dtype", [nh.bfloat16, nh.float8_e4m3fn, np.int8, np.float64])
def test_a_four_dimensional_map_fills_a_wide_tile(run, dtype):
    @cuda.jit
    def kernel(source, target):
        tma.store(target, (0, 0), load_tile((32, 128), source, (1, 8, 2, 0)))
        tma.store_wait()

    x = np.random.default_rng(0).integers(1, 8, (2, 30, 3, 128)).astype(dtype)
    out, columns = np.ones((32, 128), dtype), 64 // x.itemsize
    run(kernel)[1, 32](nh.TensorMap(x, (1, 16, 1, columns), 64), nh.TensorMap(out, (32, columns), 64))
    np.testing.assert_array_equal(out[:22], x[1, 8:, 2])
    assert not out[22:].view(np.uint8).any()


def test_a_three_dimensional_tile_and_a_broadcast_array(run):
    @cuda.jit
    def kernel(source, out):
        tile = load_tile((3, 4, 8), source, (0, -1, 4))
        for i in range(3):
            out[i, cuda.threadIdx.x // 8, cuda.threadIdx.x % 8] = tile[
                i, cuda.threadIdx.x // 8, cuda.threadIdx.x % 8
            ]

    x = np.broadcast_to(np.arange(1, 49, dtype=np.float32).reshape(3, 1, 16), (3, 5, 16))
    out = np.ones((3, 4, 8), np.float32)
    run(kernel)[1, 32](nh.TensorMap(x, (3, 4, 8)), out)
    np.testing.assert_array_equal(out, np.pad(x[:, :3, 4:12], ((0, 0), (1, 0), (0, 0))))


def test_a_map_keeps_its_array_alive_and_can_be_passed_to_a_device_function(run):
    @cuda.jit(device=True)
    def start(tile, source, loaded):
        tma.load(tile, source, (0,), loaded)
        loaded.arrive()

    @cuda.jit
    def kernel(source, out):
        tile, loaded = smem.tile(32, np.int32), pipeline.barrier()
        if cuda.threadIdx.x == 0:
            start(tile, source, loaded)
        loaded.wait()
        out[cuda.threadIdx.x] = tile[cuda.threadIdx.x]

    source, out = nh.TensorMap(np.arange(32, dtype=np.int32), 32), np.zeros(32, np.int32)
    gc.collect()
    run(kernel)[1, 32](source, out)
    np.testing.assert_array_equal(out, np.arange(32))


@pytest.mark.parametrize(("op", "dtype", "reduce"), [("add", np.float32, np.sum), ("max", np.int32, np.max)])
def test_several_blocks_reduce_into_one_array(run, op, dtype, reduce):
    @cuda.jit
    def kernel(source, target):
        tma.store(target, (0, 0), load_tile((8, 64), source, (cuda.blockIdx.x + 1, 0, 0)), op=op)
        tma.store_wait()

    x = np.random.default_rng(0).integers(-99, 99, (4, 7, 64)).astype(dtype)
    out = x[0].copy()
    run(kernel)[3, 32](nh.TensorMap(x, (1, 8, 32), 128), nh.TensorMap(out, (8, 32), 128))
    np.testing.assert_array_equal(out, reduce(x, 0))


def make_multicast_kernel(cluster_size):
    @cuda.jit
    def kernel(source, out):
        nh.cluster.dims(cluster_size)
        tile, pipe = smem.tile(32, np.int32), pipeline.create(1, 32, blocks=1)
        if cuda.threadIdx.x == 0:
            pipe.acquire()
            tma.load(tile, source, (0,), pipe, multicast=True)
            pipe.commit()
        pipe.wait()
        out[cuda.threadIdx.x] = tile[cuda.threadIdx.x]

    return kernel


def test_multicast_in_a_cluster_of_one(run):
    source, out = nh.TensorMap(np.arange(32, dtype=np.int32), 32), np.zeros(32, np.int32)
    run(make_multicast_kernel(1))[1, 32](source, out)
    np.testing.assert_array_equal(out, source.array)
    with pytest.raises(nh.errors.KernelError, match="create it with blocks=2"):
        run(make_multicast_kernel(2))[2, 32](source, out)


@pytest.mark.parametrize(("shape", "fill"), [((0, 7), "zero"), ((5, 0), "nan")])
def test_an_empty_array_gives_the_fill_value_and_ignores_stores(run, shape, fill):
    @cuda.jit
    def kernel(empty, source, out):
        tma.store(empty, (0, 0), load_tile((4, 8), source, (0, 0)))
        tma.store(out, (0, 0), load_tile((4, 8), empty, (-1, 0)))
        tma.store_wait()

    memory, out = np.ones((5, 8), np.float32), np.ones((4, 8), np.float32)
    empty = nh.TensorMap(memory[: shape[0], : shape[1]], (4, 8), fill=fill)
    run(kernel)[1, 32](empty, nh.TensorMap(2 * out, (4, 8)), nh.TensorMap(out, (4, 8)))
    np.testing.assert_array_equal(out, 0 if fill == "zero" else np.nan)
    np.testing.assert_array_equal(memory, 1)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_tiles_and_maps(run, dtype):
    @cuda.jit
    def kernel(source, target):
        tile = load_tile((8, 16), source, (1, 6))
        row, column = cuda.threadIdx.x >> 4, cuda.threadIdx.x & 15
        tile[row, column] = tile[row, column] * 1j + 2
        if column == 0:
            tile[row, 0] = 5
            tile.pointer(row, 0)[0] += 3j
        tma.store(target, (0, 2), tile)
        tma.store_wait()

    x = np.random.default_rng(0).integers(-9, 9, (9, 20, 2)).dot([1, 1j]).astype(dtype)
    out, box = np.zeros((8, 18), dtype), (8, 128 // x.itemsize)
    run(kernel)[1, 128](nh.TensorMap(x, box, 128), nh.TensorMap(out, box, 128))
    expected = np.pad(x[1:, 6:], ((0, 0), (0, 2))) * 1j + 2
    expected[:, 0] = 5 + 3j
    np.testing.assert_array_equal(out, np.pad(expected, ((0, 0), (2, 0))))
