import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import cluster, pipeline, ptx, smem, tma


@pytest.mark.parametrize("swizzle", [None, 32, 64, 128])
def test_indices_parts_and_transposes_agree_with_tma(run, swizzle):
    @cuda.jit
    def kernel(source, whole, parts):
        tile = smem.tile((32, 64), np.int32, swizzle)
        loaded = pipeline.barrier()
        t = cuda.threadIdx.x
        if t == 0:
            tma.load(tile, source, (0, 0), loaded)
            loaded.arrive()
        loaded.wait()
        for row in range(32):
            whole[row, t] = tile[row, t]
        for i in range(4):
            for j in range(2):
                part = tile.T.part((16, 16), i, j).part((4, 16), 3)
                parts[i, j, t // 16, t % 16] = part[t // 16, t % 16]

    x = np.arange(32 * 64, dtype=np.int32).reshape(32, 64)
    whole, parts = np.zeros_like(x), np.zeros((4, 2, 4, 16), np.int32)
    run(kernel)[1, 64](nh.TensorMap(x, (16, (swizzle or 256) // 4), swizzle), whole, parts)
    np.testing.assert_array_equal(whole, x)
    np.testing.assert_array_equal(parts, x.T.reshape(4, 16, 2, 16).transpose(0, 2, 1, 3)[:, :, 12:])


def test_small_stages_are_padded(run):
    @cuda.jit
    def kernel(source, out):
        stages = smem.tiles(3, 32, np.float16)
        loaded = pipeline.barrier()
        if cuda.threadIdx.x == 0:
            for i in range(len(stages)):
                tma.load(stages[i], source, (32 * i,), loaded)
            loaded.arrive()
        loaded.wait()
        for i in range(3):
            out[i, cuda.threadIdx.x] = stages[i][cuda.threadIdx.x]

    x, out = np.arange(96, dtype=np.float16), np.zeros((3, 32), np.float16)
    run(kernel)[1, 32](nh.TensorMap(x, 32), out)
    np.testing.assert_array_equal(out.ravel(), x)


def test_each_call_allocates_unless_at_is_given(run):
    @nh.device_function
    def make_filled_tile(value):
        tile = smem.tile((2, 4, 4), np.int32)
        tile[1, 2, 3] = value
        return tile

    @cuda.jit
    def kernel(out):
        first, second = make_filled_tile(1), make_filled_tile(2)
        flat = smem.tile(32, np.int32, at=second)
        out[0], out[1], out[2] = first[1, 2, 3], second[1, 2, 3], flat[27]

    out = np.zeros(3, np.int32)
    run(kernel)[1, 1](out)
    assert out.tolist() == [1, 2, 2]


def test_tiles_in_dynamic_memory_are_aligned(run):
    @cuda.jit
    def kernel(source, target, addresses):
        dynamic = cuda.shared.array(0, np.uint8)
        first = smem.tile((256, 64), np.float32, 128, at=ptx.ptr(dynamic, 16))
        second = smem.tiles(2, (8, 8), np.float32, at=first.end)
        loaded = pipeline.barrier()
        if cuda.threadIdx.x == 0:
            addresses[0], addresses[1] = (
                first.base.address % 1024,
                second[1].base.address - first.base.address,
            )
            tma.load(first, source, (0, 0), loaded)
            loaded.arrive()
        loaded.wait()
        tma.store(target, (0, 0), first)
        tma.store_wait()

    x = np.random.default_rng(0).random((256, 64), np.float32)
    out, addresses = np.zeros_like(x), np.ones(2, np.int64)
    maps = nh.TensorMap(x, (128, 32), 128), nh.TensorMap(out, (64, 32), 128)
    run(kernel)[1, 32, 0, 68 * 1024](*maps, addresses)
    np.testing.assert_array_equal(out, x)
    assert addresses.tolist() == [0, 65536 + 256]


@pytest.mark.parametrize(("row", "column", "part"), [(1, -1, 0), (0, 4, 0), (8, 0, 0), (0, 0, 2), (1, 0, -1)])
def test_bounds_are_checked_per_axis(row, column, part):
    @cuda.jit
    def kernel(row, column, part):
        smem.tile((16, 8), np.int32).part((8, 4), 0, part)[row, column] = 1

    with pytest.raises(nh.errors.Misuse, match="out of bounds for the shape") as caught:
        nh.simulate(kernel)[1, 1](row, column, part)
    assert caught.value.line.file == __file__


@pytest.mark.parametrize("dtype", [np.float16, np.int32])
def test_remote_tiles(run, dtype):
    @cuda.jit
    def kernel(x, out):
        cluster.dims(2)
        tiles = smem.tiles(2, (8, 64), x.dtype, swizzle=128)
        rank, t = cluster.rank(), cuda.threadIdx.x
        cluster.sync()
        for row in range(len(tiles[1])):
            cluster.map(tiles, 1 - rank)[1][row, t] = x[rank, row, t]
        cluster.sync()
        for row in range(8):
            out[0, rank, row, t] = tiles[1][row, t]
            out[1, rank, row, t] = cluster.map(tiles[1].T, 1 - rank)[t, row]
        cluster.sync()

    x, out = np.arange(1024, dtype=dtype).reshape(2, 8, 64), np.zeros((2, 2, 8, 64), dtype)
    run(kernel)[2, 64](x, out)
    np.testing.assert_array_equal(out, [x[::-1], x])
