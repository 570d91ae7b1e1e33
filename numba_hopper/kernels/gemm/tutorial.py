"""A simple `C = A @ B` for Hopper: persistent, warp-specialized, and with B multicast in a cluster of two.

A block computes tiles of 128 rows. One producer thread loads K tiles of A and B into a circular buffer with
TMA. Two consumer warpgroups each multiply 64 of the rows, and store them while the next tile's loads run.
"""

import functools
from typing import Any

import numpy as np
from numba import cuda

import numba_hopper as nh
from numba_hopper import cluster, device_function, pipeline, ptx, smem, timeline, tma, unroll, warps, wgmma

TILE_M, TILE_K = 128, 64
CLUSTER_M = 2  # the blocks of a cluster lie along M, so they share B
THREADS = 384
SUBTILE_N = 64  # the columns that the epilogue stores at a time
RASTER_GROUP_M = 8  # tiles advance this far along M before they advance along N, to reuse A and B in L2


@functools.lru_cache(maxsize=None, typed=True)
def gemm_kernel(columns: int, a_transposed: bool, b_transposed: bool) -> Any:
    """Return the kernel for tiles of 128 x `columns`. A transposed operand is column-major."""
    stage_count = min(192 * 1024 // ((TILE_M + columns) * TILE_K * 2), 8)
    a_shape = (TILE_K, TILE_M) if a_transposed else (TILE_M, TILE_K)
    b_shape = (columns, TILE_K) if b_transposed else (TILE_K, columns)

    @device_function
    def get_tile_origin(tile: int, tiles_m: Any, tiles_n: int) -> tuple[Any, Any]:
        """Return the first row and column of this block's part of the cluster tile with index `tile`."""
        raster_group, index = divmod(np.uint32(tile), np.uint32(RASTER_GROUP_M * tiles_n))
        first_tile_m = np.int32(raster_group) * RASTER_GROUP_M
        j, i = divmod(np.uint32(index), np.uint32(min(RASTER_GROUP_M, tiles_m - first_tile_m)))
        return ((first_tile_m + np.int32(i)) * CLUSTER_M + cluster.rank()) * TILE_M, np.int32(j) * columns

    @device_function
    def produce(
        pipe: Any, a: Any, b: Any, a_map: Any, b_map: Any, tiles_m: int, tiles_n: int, tiles_k: int
    ) -> None:
        for tile in range(cluster.index(), np.int32(tiles_m * tiles_n), cluster.count()):
            m, n = get_tile_origin(tile, tiles_m, tiles_n)
            for k in range(0, tiles_k * TILE_K, TILE_K):
                stage = pipe.acquire()
                timeline.begin("load")
                tma.load(a[stage], a_map, (k, m) if a_transposed else (m, k), pipe)
                tma.load(b[stage], b_map, (n, k) if b_transposed else (k, n), pipe, multicast=True)
                pipe.commit()
                timeline.end()
        pipe.close()

    @device_function
    def multiply(
        acc: wgmma.Accumulator,
        pipe: pipeline.Pipeline,
        a: smem.Tiles,
        b: smem.Tiles,
        consumer: int,
        tiles_k: int,
    ) -> None:
        for k_tile in range(tiles_k):
            stage = pipe.wait()
            timeline.begin("multiply")
            a_tile = a[stage].T if a_transposed else a[stage]
            b_tile = b[stage].T if b_transposed else b[stage]
            wgmma.mma(acc, a_tile.part((64, TILE_K), consumer), b_tile, accumulate=k_tile > 0)
            wgmma.wait(1)  # the previous K tile's wgmmas are complete, so its stage can be released
            timeline.end()
            if k_tile > 0:
                pipe.release(fence=False)
        wgmma.wait(0)
        pipe.release(fence=False)

    @device_function
    def store(
        acc: wgmma.Accumulator, buffers: smem.Tiles, c_map: Any, m: int, n: int, group: Any, consumer: int
    ) -> None:
        """Store the accumulator in subtiles, through a double buffer in shared memory."""
        for j in unroll(columns // SUBTILE_N):
            buffer = buffers[2 * consumer + j % 2]
            if j == 0 and columns // SUBTILE_N % 2:  # the previous tile ended on this buffer
                tma.store_wait(0, group)
            else:
                tma.store_wait(1, group)
            acc.part(SUBTILE_N, j).store(buffer)
            tma.store(c_map, (m + 64 * consumer, n + j * SUBTILE_N), buffer, group)

    @cuda.jit(launch_bounds=(THREADS, 1))
    def gemm(
        a_map: nh.TensorMap,
        b_map: nh.TensorMap,
        c_map: nh.TensorMap,
        tiles_m: int,
        tiles_n: int,
        tiles_k: int,
    ) -> None:
        cluster.dims(CLUSTER_M)
        a = smem.tiles(stage_count, a_shape, a_map.dtype, swizzle=128)
        b = smem.tiles(stage_count, b_shape, b_map.dtype, swizzle=128)
        buffers = smem.tiles(4, (64, SUBTILE_N), c_map.dtype, swizzle=128)
        pipe = pipeline.create(stage_count, consumers=256, blocks=CLUSTER_M)
        group = warps.warpgroup()
        if group.index == 0:
            timeline.role("producer")
            ptx.setmaxnreg_dec(40)
            if group.elect():
                produce(pipe, a, b, a_map, b_map, tiles_m, tiles_n, tiles_k)
        else:
            timeline.role("consumer")
            ptx.setmaxnreg_inc(232)
            acc, consumer = wgmma.accumulator((64, columns)), group.index - 1
            for tile in range(cluster.index(), np.int32(tiles_m * tiles_n), cluster.count()):
                multiply(acc, pipe, a, b, consumer, tiles_k)
                m, n = get_tile_origin(tile, tiles_m, tiles_n)
                timeline.begin("store")
                store(acc, buffers, c_map, m, n, group, consumer)
                timeline.end()
            tma.store_wait(0, group)

    return gemm
