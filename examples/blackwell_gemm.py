"""`C = A @ B` on Blackwell: a persistent, warp-specialized GEMM with its accumulators in tensor memory.

A producer thread loads K-slices of A and B into a pipeline with TMA. A second thread issues the MMAs into one
of two accumulators, while a warpgroup runs the epilogue on the other.

This kernel has been assembled for `sm_100a` and checked in the simulator. It has not run on a GPU.

    python examples/blackwell_gemm.py
"""

import numpy as np
from numba import cuda

import numba_hopper as nh
from numba_hopper import pipeline, ptx, smem, tma, tmem, unroll, warps

TILE_M, TILE_N, TILE_K = 128, 256, 64
STAGES = 4
SUBTILE_N = 64  # the columns of one TMA store
PRODUCER_WARP, MMA_WARP = 4, 5  # warps 0 to 3 are the epilogue warpgroup
THREADS = 192


@nh.device_function
def get_tile_origin(tile, m_tiles):
    j, i = nh.divmod32(tile, m_tiles)
    return i * TILE_M, j * TILE_N


@nh.device_function
def load_operands(ab_pipe, a, b, a_map, b_map, m, n, k_tiles):
    for k in range(0, k_tiles * TILE_K, TILE_K):
        stage = ab_pipe.acquire()
        tma.load(a[stage], a_map, (m, k), ab_pipe)
        tma.load(b[stage], b_map, (k, n), ab_pipe)
        ab_pipe.commit()


@nh.device_function
def run_mainloop(ab_pipe, a, b, acc_pipe, accumulators, k_tiles):
    acc = accumulators.part(TILE_N, acc_pipe.acquire())
    for step in range(k_tiles):
        stage = ab_pipe.wait()
        tmem.mma(acc, a[stage], b[stage], accumulate=step > 0)
        tmem.release(ab_pipe)
    tmem.commit(acc_pipe)


@nh.device_function
def run_epilogue(acc_pipe, accumulators, buffers, c_map, m, n, group):
    """Convert the accumulator one subtile at a time, a row per thread, and store it double-buffered."""
    acc = accumulators.part(TILE_N, acc_pipe.wait())
    for j in unroll(TILE_N // SUBTILE_N):
        row = acc.part(SUBTILE_N, j).load()
        if j == TILE_N // SUBTILE_N - 1:
            acc_pipe.release(fence=False)
        buffer = buffers[j % 2]
        tma.store_wait(1, group)
        for i in unroll(0, SUBTILE_N, 8):
            words = (
                ptx.cvt((row[i], row[i + 1]), c_map.dtype),
                ptx.cvt((row[i + 2], row[i + 3]), c_map.dtype),
                ptx.cvt((row[i + 4], row[i + 5]), c_map.dtype),
                ptx.cvt((row[i + 6], row[i + 7]), c_map.dtype),
            )
            ptx.st(buffer.pointer(group.rank, i).view(np.uint32), words)
        tma.store(c_map, (m, n + j * SUBTILE_N), buffer, group)


@cuda.jit
def gemm(a_map, b_map, c_map, m_tiles, n_tiles, k_tiles):
    a = smem.tiles(STAGES, (TILE_M, TILE_K), a_map.dtype, swizzle=128)
    b = smem.tiles(STAGES, (TILE_K, TILE_N), b_map.dtype, swizzle=128)
    buffers = smem.tiles(2, (TILE_M, SUBTILE_N), c_map.dtype, swizzle=128)
    ab_pipe = pipeline.create(STAGES, consumers=32)
    acc_pipe = pipeline.create(2, consumers=128)
    accumulators = tmem.allocate(2 * TILE_N)
    first, tiles, blocks = cuda.blockIdx.x, np.int32(m_tiles * n_tiles), cuda.gridDim.x
    warp = warps.index()
    if warp == PRODUCER_WARP:
        if ptx.elect_sync():
            for tile in range(first, tiles, blocks):
                m, n = get_tile_origin(tile, m_tiles)
                load_operands(ab_pipe, a, b, a_map, b_map, m, n, k_tiles)
    elif warp == MMA_WARP:
        if ptx.elect_sync():
            for _ in range(first, tiles, blocks):
                run_mainloop(ab_pipe, a, b, acc_pipe, accumulators, k_tiles)
    else:
        group = warps.warpgroup()
        for tile in range(first, tiles, blocks):
            m, n = get_tile_origin(tile, m_tiles)
            run_epilogue(acc_pipe, accumulators, buffers, c_map, m, n, group)
        tma.store_wait(0, group)
    tmem.free(accumulators)


def make_arguments(a, b, c):
    """Return the kernel's arguments for row-major f16 or bf16 matrices with rows aligned to 16 bytes."""
    (m, k), n = a.shape, b.shape[1]
    return (
        nh.TensorMap(a, (TILE_M, TILE_K), swizzle=128),
        nh.TensorMap(b, (TILE_K, 64), swizzle=128),
        nh.TensorMap(c, (TILE_M, SUBTILE_N), swizzle=128),
        nh.cdiv(m, TILE_M),
        nh.cdiv(n, TILE_N),
        nh.cdiv(k, TILE_K),
    )


def main():
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape).astype(nh.bfloat16) for shape in ((300, 200), (200, 520)))
    c = np.zeros((300, 520), nh.bfloat16)
    nh.simulate(gemm, arch="sm_100a")[2, THREADS](*make_arguments(a, b, c))
    expected = a.astype(np.float32) @ b.astype(np.float32)
    np.testing.assert_allclose(c.astype(np.float32), expected, rtol=2**-7, atol=1e-3)
    print("simulated: no race, and the result is correct")
    print(nh.compile_for(gemm, make_arguments(a, b, c), arch="sm_100a"))


if __name__ == "__main__":
    main()
