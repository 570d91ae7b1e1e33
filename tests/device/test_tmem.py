import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import cluster, pipeline, smem, tma, tmem, unroll

pytestmark = pytest.mark.target("sm_100a")


def test_one_warpgroup_loads_what_another_stored(blackwell):
    @cuda.jit
    def kernel(x, out):
        matrix, t = tmem.allocate(48), cuda.threadIdx.x
        if t < 128:
            row = nh.registers(16, np.float32)
            for i in unroll(16):
                row[i] = x[t, i]
            matrix.part(16, 2).store(row)
        cuda.syncthreads()
        if t >= 128:
            half = matrix.part(8, 5).load()
            for i in unroll(8):
                out[t - 128, i] = half[i]
        tmem.free(matrix)

    x, out = np.random.default_rng(0).random((128, 16), np.float32), np.zeros((128, 8), np.float32)
    blackwell(kernel, 1, 256, x, out)
    np.testing.assert_array_equal(out, x[:, 8:])


@pytest.mark.parametrize(
    ("atype", "btype", "swizzle", "transposed"),
    [
        (np.float16, np.float16, 128, True),
        (nh.bfloat16, nh.bfloat16, 64, False),
        (np.float32, np.float32, 128, False),
        (nh.float8_e4m3fn, nh.float8_e5m2, 32, False),
        (np.int8, np.uint8, 64, False),
    ],
)
def test_mmas_accumulate(blackwell, atype, btype, swizzle, transposed):
    random = np.random.default_rng(0)
    a, b = random.integers(-3, 4, (128, 64)), random.integers(0, 4, (64, 64))
    stored = [
        x.astype(dtype, order="C")
        for x, dtype in ((a.T if transposed else a, atype), (b if transposed else b.T, btype))
    ]
    a_shape, out = stored[0].shape, np.zeros((128, 64), np.int32 if atype is np.int8 else np.float32)

    @cuda.jit
    def kernel(a_map, b_map, out):
        a, b = smem.tile(a_shape, a_map.dtype, swizzle), smem.tile((64, 64), b_map.dtype, swizzle)
        loaded, done, acc = pipeline.barrier(), pipeline.barrier(), tmem.allocate(64, out.dtype)
        if cuda.threadIdx.x == 0:
            tma.load(a, a_map, (0, 0), loaded)
            tma.load(b, b_map, (0, 0), loaded)
            loaded.arrive()
            loaded.wait()
            for step in range(2):
                tmem.mma(acc, a.T if transposed else a, b if transposed else b.T, accumulate=step > 0)
            tmem.commit(done)
        done.wait()
        row = acc.load()
        for i in unroll(64):
            out[cuda.threadIdx.x, i] = row[i]
        tmem.free(acc)

    blackwell(
        kernel, 1, 128, *(nh.TensorMap(x, (len(x), swizzle // x.itemsize), swizzle) for x in stored), out
    )
    np.testing.assert_array_equal(out, 2 * a @ b)


def test_a_multicast_stage_is_released_to_every_block(blackwell):
    @cuda.jit
    def kernel(x_map, out):
        cluster.dims(2)
        tiles, pipe = smem.tiles(1, (128, 16), np.float16, 32), pipeline.create(1, consumers=32, blocks=2)
        done, acc = pipeline.barrier(), tmem.allocate(128)
        if cuda.threadIdx.x == 0:
            for step in range(3):
                tma.load(tiles[pipe.acquire()], x_map, (0, 16 * step), pipe, multicast=True)
                pipe.commit()
                tile = tiles[pipe.wait()]
                tmem.mma(acc, tile, tile.T, accumulate=step > 0)
                tmem.release(pipe)
            pipe.close()
            tmem.commit(done)
        done.wait()
        out[cluster.rank(), cuda.threadIdx.x] = acc.part(1, 5).load()[0]
        tmem.free(acc)

    x, out = np.random.default_rng(0).integers(-3, 4, (128, 48)).astype(np.float16), np.zeros((2, 128))
    blackwell(kernel, 2, 128, nh.TensorMap(x, (64, 16), 32), out)
    np.testing.assert_array_equal(out, [x @ x[5]] * 2)
