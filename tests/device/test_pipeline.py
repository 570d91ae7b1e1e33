import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import cluster, pipeline, smem, tma, warps

STAGES = 3


@cuda.jit(device=True)
def consume(pipe, tiles, t):
    value = tiles[pipe.wait()][t // 32, t % 32]
    pipe.release()
    return value


def make_summing_kernel(blocks):
    @cuda.jit
    def kernel(source, steps, out):
        cluster.dims(2)
        tiles = smem.tiles(STAGES, (2, 32), np.int32)
        pipe = pipeline.create(STAGES, consumers=64, blocks=blocks)
        if warps.index() == 2:
            if warps.lane() == 0:
                for step in range(steps):
                    tma.load(tiles[pipe.acquire()], source, (2 * step, 0), pipe, multicast=blocks > 1)
                    pipe.commit()
                pipe.close()
        else:
            total = 0
            for _ in range(steps):
                total = 3 * total + consume(pipe, tiles, cuda.threadIdx.x)
            out[cuda.blockIdx.x, cuda.threadIdx.x] = total

    return kernel


@pytest.mark.parametrize("blocks", [1, 2])
def test_stages_arrive_in_order_for_any_number_of_steps(run, blocks):
    kernel = make_summing_kernel(blocks)
    x = np.random.default_rng(0).integers(0, 100, (20, 32), np.int32)
    for steps in (0, 1, STAGES, STAGES + 1, 10):
        out = np.full((4, 64), -1, np.int64)
        run(kernel)[4, 96](nh.TensorMap(x, (1, 32)), steps, out)
        expected = 3 ** np.arange(steps - 1, -1, -1) @ x.reshape(10, 64)[:steps]
        np.testing.assert_array_equal(out, [expected] * 4)


def test_ordinary_stores_can_fill_a_stage(run):
    @cuda.jit
    def kernel(out):
        tiles = smem.tiles(2, 32, np.int32)
        pipe = pipeline.create(2, consumers=32, producers=32)
        lane, producing = warps.lane(), warps.index() == 0
        for step in range(5):
            if producing:
                tiles[pipe.acquire()][lane] = 100 * step + lane
                pipe.commit()
            else:
                out[step, lane] = tiles[pipe.wait()][31 - lane]
                pipe.release()

    out = np.zeros((5, 32), np.int32)
    run(kernel)[1, (16, 4)](out)
    np.testing.assert_array_equal(out, 100 * np.arange(5)[:, None] + np.arange(31, -1, -1))
