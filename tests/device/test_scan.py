import itertools

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import cluster, scan, warps
from numba_hopper.errors import CompileError


def compose(f, g):
    """The map x -> a * x + b that is `f` and then `g`: associative, but not commutative."""
    return f[0] * g[0], f[1] * g[0] + g[1]


@cuda.jit
def scan_in_groups(x, lanes, out):
    t = warps.thread()
    out[0, t] = scan.warp(x[t], "sum", lanes)
    out[1, t], out[2, t] = scan.warp((x[t], np.float32(x[t])), ("min", "max"), lanes, exclusive=True)
    out[3, t] = scan.warp(np.float64(x[t]), "sum", lanes, exclusive=True, initial=5)


@pytest.mark.parametrize("lanes", [1, 4, 32])
def test_lane_groups_with_a_partial_last_warp(run, lanes):
    x = np.random.default_rng(lanes).integers(-99, 99, 42, np.int32)
    out = np.zeros((4, x.size))
    run(scan_in_groups)[1, (7, 6)](x, lanes, out)
    for t in range(x.size):
        earlier = x[t - t % lanes : t].tolist()
        extremes = min(earlier, default=2**31 - 1), max(earlier, default=-np.inf)
        assert out[:, t].tolist() == [sum(earlier) + x[t], *extremes, 5 + sum(earlier)]


def make_scan_kernel(make_scanner, blocks):
    composed = nh.device_function(compose)

    @cuda.jit
    def kernel(x, out):
        cluster.dims(blocks)
        scanner, i = make_scanner(), cuda.grid(1)
        out[0, i], out[1, i] = scanner.scan_with_total(x[i])
        out[2, i] = scanner.scan(x[i], "max", exclusive=True)
        affine = np.int32(1 - 2 * (x[i] & 1)), np.int64(x[i])
        prefix, total = scanner.scan_with_total(affine, composed, exclusive=True, initial=(-1, 7))
        out[3, i], out[4, i] = prefix[1], total[1]

    return kernel


@pytest.mark.parametrize(
    ("make_scanner", "blocks", "threads"),
    [(scan.block, 1, 5), (scan.block, 1, 98), (scan.cluster, 1, 33), (scan.cluster, 3, 70)],
)
def test_consecutive_scans_of_a_block_or_cluster(run, make_scanner, blocks, threads):
    x = np.random.default_rng(threads).integers(-99, 99, blocks * threads, np.int32)
    out = np.zeros((5, x.size), np.int64)
    run(make_scan_kernel(make_scanner, blocks))[blocks, threads](x, out)
    maps = [(1 - 2 * (value & 1), value) for value in x.tolist()]
    *offsets, last_offset = (offset for _, offset in itertools.accumulate(maps, compose, initial=(-1, 7)))
    maxima = [-(2**31), *np.maximum.accumulate(x)[:-1]]
    np.testing.assert_array_equal(out, np.broadcast_arrays(x.cumsum(), x.sum(), maxima, offsets, last_offset))


def test_an_exclusive_scan_with_a_function_needs_an_initial_value():
    composed = nh.device_function(compose)

    @cuda.jit
    def kernel(x):
        x[0] = scan.warp((x[0], x[1]), composed, exclusive=True)[1]

    with pytest.raises(CompileError, match="needs initial="):
        nh.simulate(kernel)[1, 1](np.zeros(2))
