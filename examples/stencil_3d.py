"""A 7-point stencil on a 3-D grid, with a producer warp that streams planes through a pipeline.

A block iterates along the first axis, with one thread per point. TMA loads each plane with its halo, and
zero-fills outside the grid. The neighbours in the previous and the next plane stay in registers.

    python examples/stencil_3d.py
"""

import numpy as np
from numba import cuda

import numba_hopper as nh
from numba_hopper import pipeline, ptx, smem, tma, warps

HEIGHT, WIDTH = 8, 32  # a block's points in each plane: a row for each consumer warp
HALO_X = 4  # the stencil needs 1, but a box must start on a 16-byte boundary
PLANE = (HEIGHT + 2, WIDTH + 2 * HALO_X)
STAGES = 4
THREADS = 32 * (HEIGHT + 1)


@nh.device_function
def produce(pipe, planes, source, depth, top, left):
    for z in range(depth):
        tma.load(planes[pipe.acquire()], source, (z, top - 1, left - HALO_X), pipe)
        pipe.commit()


@nh.device_function
def read_next_plane(pipe, planes, y, x):
    """Return a point of the next plane, and the sum of its four neighbours in that plane."""
    plane = planes[pipe.wait()]
    point, in_plane_sum = plane[y, x], plane[y - 1, x] + plane[y + 1, x] + plane[y, x - 1] + plane[y, x + 1]
    pipe.release()
    return point, in_plane_sum


@nh.device_function
def consume(pipe, planes, out, centre_weight, neighbour_weight, top, left):
    depth, height, width = out.shape
    y, x = warps.index(), warps.lane()
    zero = previous = np.float32(0)
    current, in_plane_sum = read_next_plane(pipe, planes, y + 1, x + HALO_X)
    for z in range(depth):
        following, following_sum = (
            read_next_plane(pipe, planes, y + 1, x + HALO_X) if z + 1 < depth else (zero, zero)
        )
        if top + y < height and left + x < width:
            out[z, top + y, left + x] = centre_weight * current + neighbour_weight * (
                previous + in_plane_sum + following
            )
        previous, current, in_plane_sum = current, following, following_sum


@cuda.jit
def stencil(source, out, centre_weight, neighbour_weight):
    planes = smem.tiles(STAGES, PLANE, np.float32)
    pipe = pipeline.create(STAGES, consumers=32 * HEIGHT)
    top, left = HEIGHT * cuda.blockIdx.y, WIDTH * cuda.blockIdx.x
    if warps.index() < HEIGHT:
        consume(pipe, planes, out, centre_weight, neighbour_weight, top, left)
    elif ptx.elect_sync():
        produce(pipe, planes, source, len(out), top, left)


def make_arguments(x, out, centre_weight, neighbour_weight):
    """Return the kernel's arguments, for a float32 grid whose rows are aligned to 16 bytes."""
    return nh.TensorMap(x, (1, *PLANE)), out, np.float32(centre_weight), np.float32(neighbour_weight)


def apply_stencil(x, centre_weight, neighbour_weight, run):
    """Return the weighted sum of each point and its six neighbours. `run` wraps the kernel."""
    out = np.empty(x.shape, np.float32)
    grid = nh.cdiv(x.shape[2], WIDTH), nh.cdiv(x.shape[1], HEIGHT)
    run(stencil)[grid, THREADS](*make_arguments(x, out, centre_weight, neighbour_weight))
    return out


def compute_reference(x, centre_weight, neighbour_weight):
    """Compute the same stencil in NumPy."""
    padded = np.pad(x, 1)
    neighbours = sum(np.roll(padded, step, axis) for axis in range(3) for step in (-1, 1))
    return centre_weight * x + neighbour_weight * neighbours[1:-1, 1:-1, 1:-1]


def main():
    x = np.random.default_rng(0).random((10, 19, 44), np.float32)
    np.testing.assert_allclose(apply_stencil(x, -6, 1, nh.simulate), compute_reference(x, -6, 1), atol=1e-5)
    print("simulated: no race, and the Laplacian is correct")
    print(nh.compile_for(stencil, make_arguments(x, x, -6, 1)))


if __name__ == "__main__":
    main()
