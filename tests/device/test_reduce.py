import functools

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import cluster, reduce, warps
from numba_hopper.errors import CompileError


def compose(f, g):
    """The map x -> a * x + b that is `f` and then `g`: associative, but not commutative."""
    return f[0] * g[0], f[1] * g[0] + g[1]


@cuda.jit
def reduce_in_groups(x, lanes, out):
    t = warps.thread()
    out[0, t] = reduce.warp(x[t], "sum", lanes)
    out[1, t], out[2, t] = reduce.warp((np.float32(x[t]), np.float64(x[t])), ("min", "max"), lanes)
    out[3, t] = reduce.warp(x[t], "max")


@pytest.mark.parametrize("lanes", [1, 4, 32])
def test_lane_groups_with_a_partial_last_warp(run, lanes):
    x = np.random.default_rng(lanes).integers(-99, 99, 42, np.int32)
    out = np.zeros((4, x.size))
    run(reduce_in_groups)[1, (7, 6)](x, lanes, out)
    for actual, op, width in zip(
        out, (np.sum, np.min, np.max, np.max), (lanes, lanes, lanes, 32), strict=True
    ):
        np.testing.assert_array_equal(actual, [op(x[t - t % width :][:width]) for t in range(x.size)])


def make_reduction_kernel(make, blocks):
    composed = nh.device_function(compose)

    @cuda.jit
    def kernel(x, sums, maxima, maps):
        cluster.dims(blocks)
        reducer, t = make(), cuda.grid(1)
        for i in range(x.shape[0]):
            sums[i, t] = reducer.reduce(x[i, t])
            maxima[i, t] = reducer.reduce(np.float32(np.nan if x[i, t] == 0 else x[i, t]), "max")
            maps[i, t] = reducer.reduce((np.int32(2 * x[i, t] + 1), np.int64(t)), composed)[1]

    return kernel


@pytest.mark.parametrize(
    ("make", "blocks", "threads"),
    [(reduce.block, 1, 97), (reduce.cluster, 1, 64), (reduce.cluster, 3, 65), (reduce.cluster, 8, 32)],
)
def test_a_reducer_is_reusable(run, make, blocks, threads):
    size = blocks * threads
    x = np.random.default_rng(size).choice(np.int32([-1, -1, 2**30, 3 << 28]), (3, 2 * size))
    x[1, 5] = 0
    sums, maxima, maps = (np.zeros(x.shape, dtype) for dtype in (np.int32, np.float32, np.int64))
    ones = np.where(x < 0, -1, 0).astype(np.int32)  # as slopes, these never overflow
    kernel = run(make_reduction_kernel(make, blocks))[2 * blocks, threads]
    kernel(x, sums, maxima, maps)
    groups = x.reshape(3, 2, size)
    np.testing.assert_array_equal(sums, groups.sum(2, np.int32).repeat(size, 1))
    np.testing.assert_array_equal(maxima, np.where(groups == 0, np.nan, groups).max(2).repeat(size, 1))
    kernel(ones[:1], sums, maxima, maps)
    pairs = [(2 * int(value) + 1, t) for t, value in enumerate(ones[0])]
    expected = [functools.reduce(compose, pairs[first : first + size])[1] for first in (0, size)]
    np.testing.assert_array_equal(maps[0], np.repeat(expected, size))


@pytest.mark.compiler
def test_cluster_exchange_is_asynchronous_without_a_full_memory_barrier():
    x = np.zeros((1, 1), np.int32)
    report = nh.compile_for(make_reduction_kernel(reduce.cluster, 4), (x, x, x.astype("f4"), x.astype("i8")))
    assert all(opcode in report.sass for opcode in ("STAS", "REDAS", "REDUX"))
    assert "MEMBAR.ALL.GPU" not in report.sass
    assert "STL" not in report.sass


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("dtype", "op", "message"),
    [
        (np.float32, "add", "op is 'add', but must be"),
        (np.float32, ("min", "max"), "op has 2 items and the value has 3"),
        (np.int8, "sum", "cannot reduce int8"),
        (np.float64, "sum", "make the reducer with nbytes=24"),
    ],
)
def test_invalid_arguments_are_compile_errors(dtype, op, message):
    @cuda.jit
    def kernel(x):
        x[0] = reduce.block().reduce((x[0], x[1], x[2]), op)[0]

    with pytest.raises(CompileError, match=message):
        nh.compile_for(kernel, (np.zeros(3, dtype),))


@pytest.mark.parametrize("length", [5, 70])
def test_threads_that_skip_a_loop_have_the_type_of_those_that_ran_it(run, length):
    @cuda.jit
    def kernel(x, out):
        cluster.dims(2)
        in_block, in_cluster, t = reduce.block(), reduce.cluster(), cuda.grid(1)
        total, seen = 0, np.int32(0)
        for i in range(t, len(x), 128):
            total += x[i]
            seen += 1
        out[0, t] = reduce.warp(total) + reduce.warp(seen)
        both = in_block.reduce((total, seen))
        out[1, t] = both[0] + both[1]
        out[2, t] = in_cluster.reduce(total) + in_cluster.reduce(seen)

    x, out = np.arange(length, dtype=np.float32) / 4, np.zeros((3, 128))
    run(kernel)[2, 64](x, out)
    each = np.pad(x + 1, (0, 128 - length))
    for actual, width in zip(out, (32, 64, 128), strict=True):
        np.testing.assert_array_equal(actual, each.reshape(-1, width).sum(1).repeat(width))


def test_a_reduction_that_some_threads_miss_is_a_deadlock():
    @cuda.jit
    def kernel(out):
        reducer = reduce.block()
        if cuda.threadIdx.x < 32:
            out[0] = reducer.reduce(1)
        cuda.syncthreads()

    with pytest.raises(
        nh.errors.Deadlock, match="every thread of the block, but 32 threads never reached it"
    ):
        nh.simulate(kernel)[1, 64](np.zeros(1))


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_sums_and_scans(run, dtype):
    @cuda.jit
    def kernel(x, out):
        cluster.dims(2)
        i = cuda.grid(1)
        out[0, i] = reduce.cluster().reduce(x[i])
        out[1, i] = nh.scan.warp(x[i], exclusive=True)

    x = np.random.default_rng(0).integers(-9, 9, (64, 2)).dot([1, 1j]).astype(dtype)
    out = np.zeros((2, 64), dtype)
    run(kernel)[2, 32](x, out)
    np.testing.assert_array_equal(out[0], x.sum())
    np.testing.assert_array_equal(out[1], x.reshape(2, 32).cumsum(1).ravel() - x)
