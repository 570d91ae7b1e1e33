"""A transpose of 16-bit matrices of any size, by persistent blocks that overlap loads and stores.

A producer thread loads tiles into two stages. A warpgroup transposes each into one of two output tiles, while
TMA still stores the other. TMA handles the edges, provided that the rows of both matrices are padded to 16
bytes.

    python examples/tma_transpose.py
"""

import numpy as np
from numba import cuda

import numba_hopper as nh
from numba_hopper import pipeline, ptx, smem, tma, unroll, warps

ROWS, COLUMNS = 64, 128  # of a tile of the source
BOX = (64, 64)  # a box's row is as wide as the swizzle, so a tile is two boxes
THREADS = 128 + 32


@nh.device_function
def get_tile_origin(tile_index, column_tiles):
    i, j = nh.divmod32(tile_index, column_tiles)
    return i * ROWS, j * COLUMNS


@nh.device_function
def transpose_tile(source, target, warp):
    """Move 8 rows of 32 elements at a time: `ldmatrix` transposes four 8 x 8 matrices as it loads."""
    row, matrix = warps.lane() % 8, warps.lane() // 8
    left = 32 * warp + 8 * matrix
    for top in unroll(0, ROWS, 8):
        fragments = ptx.ldmatrix(source.pointer(top + row, left), 4, trans=True)
        ptx.stmatrix(target.pointer(left + row, top), fragments)


@cuda.jit
def transpose_tiles(source, target, row_tiles, column_tiles):
    inputs = smem.tiles(2, (ROWS, COLUMNS), source.dtype, swizzle=128)
    outputs = smem.tiles(2, (COLUMNS, ROWS), source.dtype, swizzle=128)
    pipe = pipeline.create(2, consumers=128)
    group = warps.warpgroup()
    first, tile_count, step = cuda.blockIdx.x, np.int32(row_tiles * column_tiles), cuda.gridDim.x
    if group.index == 1:
        if ptx.elect_sync():
            for tile_index in range(first, tile_count, step):
                tma.load(inputs[pipe.acquire()], source, get_tile_origin(tile_index, column_tiles), pipe)
                pipe.commit()
    else:
        for tile_index in range(first, tile_count, step):
            stage = pipe.wait()
            tma.store_wait(1, group)  # the store before the last has read this stage's output tile
            transpose_tile(inputs[stage], outputs[stage], group.warp)
            pipe.release()
            top, left = get_tile_origin(tile_index, column_tiles)
            tma.store(target, (left, top), outputs[stage], group)
        tma.store_wait(0, group)


def allocate_padded(rows, columns, dtype):
    """Allocate a matrix with at least `columns` columns, whose rows are multiples of 16 bytes."""
    return np.zeros((rows, columns + -columns % 8), dtype)


def make_arguments(x, y):
    """Return the kernel's arguments. `x` is a view of a padded matrix; the padding of `y` is zeroed."""
    maps = nh.TensorMap(x, BOX, swizzle=128), nh.TensorMap(y, BOX, swizzle=128)
    return *maps, nh.cdiv(x.shape[0], ROWS), nh.cdiv(x.shape[1], COLUMNS)


def transpose(x, run, blocks):
    """Return `x.T`, as a view of a new padded matrix. `run` wraps the kernel, as `nh.simulate` does."""
    y = allocate_padded(*x.shape[::-1], x.dtype)
    run(transpose_tiles)[blocks, THREADS](*make_arguments(x, y))
    return y[:, : len(x)]


def main():
    x = allocate_padded(203, 301, nh.bfloat16)[:, :301]
    x[:] = np.random.default_rng(0).standard_normal(x.shape)
    np.testing.assert_array_equal(transpose(x, nh.simulate, blocks=3), x.T)
    print("simulated: no race, and the transpose is correct")
    print(nh.compile_for(transpose_tiles, make_arguments(x, allocate_padded(301, 203, x.dtype))))


if __name__ == "__main__":
    main()
