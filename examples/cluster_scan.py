"""An inclusive scan of each row by one cluster, which reads and writes every element once.

Each warp scans its segment of the row into shared memory. It then sums the totals of the preceding warps,
through distributed shared memory, and writes its segment with coalesced stores.

    python examples/cluster_scan.py
"""

import numpy as np
from numba import cuda

import numba_hopper as nh
from numba_hopper import cluster, reduce, warps

BLOCKS, WARPS = 8, 8
THREADS = 32 * WARPS
MAX_SEGMENT = 512  # elements per warp
CAPACITY = BLOCKS * WARPS * MAX_SEGMENT
FULL_MASK = 0xFFFFFFFF


@cuda.jit
def scan(x, out):
    cluster.dims(BLOCKS)
    sums = cuda.shared.array((WARPS, MAX_SEGMENT), x.dtype)
    totals = cuda.shared.array(WARPS, x.dtype)
    row, length, zero = cluster.index(), x.shape[1], x.dtype.type(0)
    warp, lane = warps.index(), warps.lane()
    cluster_warp = cluster.rank() * WARPS + warp
    segment = 32 * nh.cdiv(length, BLOCKS * THREADS)
    start = cluster_warp * segment

    total = zero
    for i in range(lane, segment, 32):
        running = total + nh.scan.warp(x[row, start + i] if start + i < length else zero)
        sums[warp, i] = running
        total = cuda.shfl_sync(FULL_MASK, running, 31)
    if lane == 0:
        totals[warp] = total
    cluster.sync()

    prefix = zero
    for other in range(lane, cluster_warp, 32):
        prefix += cluster.map(totals, other // WARPS)[other % WARPS]
    cluster.arrive()  # this thread's remote reads are complete
    prefix = reduce.warp(prefix)
    for i in range(lane, min(segment, length - start), 32):
        out[row, start + i] = prefix + sums[warp, i]
    cluster.wait()  # no block exits while another still reads its shared memory


def cumsum(x, run):
    """Return `x.cumsum(1)` for 32-bit or 64-bit signed integers or floats. `run` wraps the kernel."""
    if x.shape[1] > CAPACITY:
        raise ValueError(f"a row has {x.shape[1]} elements, but a cluster holds {CAPACITY}")
    out = np.empty(x.shape, x.dtype)
    if x.size:
        run(scan)[len(x) * BLOCKS, THREADS](x, out)
    return out


def main():
    x = np.random.default_rng(0).integers(-99, 99, (2, 5001), np.int32)
    np.testing.assert_array_equal(cumsum(x, nh.simulate), x.cumsum(1))
    print("simulated: no race, and the sums are correct")
    print(nh.compile_for(scan, (x, x)))


if __name__ == "__main__":
    main()
