import functools

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import cluster, ptx

REDUCTIONS = {"add": np.add, "min": np.minimum, "max": np.maximum}
REDUCTIONS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
CASES = [
    ("add", "i4"),
    ("add", "i8"),
    ("add", "f4"),
    ("add", "f8"),
    ("add", "f2"),
    ("min", "i4"),
    ("min", "i8"),
    ("and", "u8"),
    ("max", "u8"),
]
CASES += [("and", "u4"), ("or", "i8"), ("xor", "i4")]


@pytest.mark.parametrize(("op", "dtype"), CASES)
def test_every_space_gets_every_update(run, op, dtype):
    element = np.dtype(dtype).type

    @cuda.jit
    def kernel(x, out):
        cluster.dims(2)
        totals = cuda.shared.array(2, element)
        t, rank = cuda.threadIdx.x, cluster.rank()
        if t < 2:
            totals[t] = out[2, 1]
        cluster.sync()
        ptx.red(op, ptx.ptr(out, 2), x[rank, t], scope="gpu")
        ptx.atom(op, totals, x[rank, t], scope="cta")
        ptx.red(op, ptx.mapa(totals, rank ^ 1) + 1, x[rank, t], scope="cluster")
        cluster.sync()
        if t < 2:
            out[rank, t] = totals[t]

    x, out = np.random.default_rng(0).integers(-9, 9, (2, 4)).astype(dtype), np.full((3, 2), 7, dtype)
    run(kernel)[2, 4](x, out)
    first, second, both = (functools.reduce(REDUCTIONS[op], each.ravel(), element(7)) for each in (*x, x))
    assert out.tolist() == [[first, second], [second, first], [both, 7]]


def test_each_thread_gets_the_value_before_its_own_update(run):
    @cuda.jit
    def kernel(cells, old):
        i = cuda.grid(1)
        old[0, i] = ptx.atom("add", cells, 1)
        old[1, i] = ptx.atom("inc", ptx.ptr(cells, 1), 15)
        old[2, i] = ptx.atom("dec", ptx.ptr(cells, 2), 15)
        old[3, i] = ptx.atom("exch", ptx.ptr(cells, 3), i + 1, sem="acq_rel", scope="gpu")
        old[4, i] = ptx.atom_cas(ptx.ptr(cells, 4), 0, i + 1)

    cells, old = np.zeros(5, np.uint32), np.zeros((5, 64), np.uint32)
    run(kernel)[2, 32](cells, old)
    assert cells[:3].tolist() == [64, 0, 0]
    assert sorted(old[0]) == list(range(64))
    assert sorted(old[1]) == sorted(old[2]) == sorted([*range(16)] * 4)
    assert sorted([*old[3], cells[3]]) == list(range(65))
    assert old[4].tolist() == [0 if i + 1 == cells[4] else cells[4] for i in range(64)]


@pytest.mark.parametrize(
    ("op", "dtype", "count"),
    [("add", np.float32, 4), ("add", np.float16, 2), ("add", nh.bfloat16, 8), ("max", np.float16, 4)],
)
def test_vectors(run, op, dtype, count):
    @cuda.jit
    def kernel(x, out):
        value = ptx.ld(ptx.ptr(x, cuda.threadIdx.x).view(dtype), count)
        ptx.red(op, ptx.ptr(out, 0).view(dtype), value)
        ptx.atom(op, ptx.ptr(out, 1).view(dtype), value, cache_hint=ptx.createpolicy("L2::evict_last"))

    x, out = np.random.default_rng(0).integers(0, 8, (32, count)).astype(dtype), np.zeros((2, count), dtype)
    run(kernel)[1, 32](x.view(np.uint8), out.view(np.uint8))
    np.testing.assert_array_equal(out.astype(float), [REDUCTIONS[op].reduce(x.astype(float))] * 2)


def test_message_passing_with_release_and_acquire(run):
    @cuda.jit
    def kernel(data, flags, out):
        cluster.dims(2)
        if cluster.rank() == 0:
            data[0] = 42
            ptx.st(flags, 1, sem="release", scope="gpu")
            data[1] = 43
            ptx.red("add", ptx.ptr(flags, 1), 1, sem="release", scope="cluster")
        else:
            while ptx.ld(flags, sem="acquire", scope="gpu") == 0:
                pass
            out[0] = data[0]
            while ptx.ld(ptx.ptr(flags, 1), sem="relaxed") == 0:
                pass
            ptx.fence(sem="acq_rel", scope="gpu")
            out[1] = data[1]

    out = np.zeros(2, np.int32)
    run(kernel)[2, 1](np.zeros(2, np.int32), np.zeros(2, np.int32), out)
    assert out.tolist() == [42, 43]


@pytest.mark.parametrize("half", [np.float16, nh.bfloat16])
def test_wide_and_packed_remote_updates_are_atomic(run, half):
    @cuda.jit
    def kernel(out):
        cluster.dims(2)
        cells = cuda.shared.array(4, np.uint64)
        t, remote = cuda.threadIdx.x, ptx.mapa(cells, cluster.rank() ^ 1)
        if t < 4:
            cells[t] = 0
        cluster.sync()
        ptx.red("xor", remote, 1 << t)
        ptx.red("add", (remote + 1).view(half), (1, 2))
        ptx.atom("add", (remote + 1).view(half) + 3, 1)
        swapped = ptx.atom_cas(remote + 2, 0, t + 1) == 0
        first = ptx.atom("or", remote + 3, 1 << t) == 0
        ptx.red("add", ptx.ptr(out, 2), int(swapped) + 1000 * int(first))
        cluster.sync()
        if t < 2 and cluster.rank() == 0:
            out[t] = cells[t]

    out = np.zeros(3, np.uint64)
    run(kernel)[2, 64](out)
    assert (out[0], out[1:2].view(half).tolist(), out[2]) == (2**64 - 1, [64, 128, 0, 64], 2002)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_numba_atomics_on_a_remote_array_are_atomic(run, dtype):
    @cuda.jit
    def kernel(x, out):
        cluster.dims(2)
        cells = cuda.shared.array((2, 3), dtype)
        t, remote = cuda.threadIdx.x, cluster.map(cells, cluster.rank() ^ 1)
        if t < 3:
            cells[1, t] = 0
        cluster.sync()
        cuda.atomic.max(remote, (1, 0), x[t])
        cuda.atomic.min(remote[1], 1, x[t])
        cuda.atomic.xor(remote, (1, 2), x[t])
        cluster.sync()
        if t < 3:
            out[cluster.rank(), t] = cells[1, t]

    x, out = np.random.default_rng(0).integers(-999, 999, 64).astype(dtype), np.zeros((2, 3), dtype)
    run(kernel)[2, 64](x, out)
    assert out.tolist() == [[x.max(), x.min(), np.bitwise_xor.reduce(x)]] * 2
