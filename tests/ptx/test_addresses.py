import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import bfloat16, cluster, ptx
from tests.sim.test_generated import define_function


def test_pointers_index_move_and_change_type(run):
    @cuda.jit
    def kernel(x, out):
        shared = cuda.shared.array((2, 4), np.int32)
        local = cuda.local.array(2, np.int32)
        p = ptx.ptr(shared, 1)
        for i in range(4):
            p[0] = ptx.ptr(x, i, -1)[0]
            p += 1
        (p - 8).view(np.int64)[0] = (7 << 32) + 6
        ptx.ptr(local)[1] = 9
        out[0], out[1], out[2], out[3] = shared[1, 0], shared[1, 3], shared[0, 0], shared[0, 1]
        out[4] = p.address - ptx.ptr(shared).address
        out[5] = local[1]
        out[6] = (ptx.ptr(x, 2) - 1)[0]

    x, out = np.arange(12, dtype=np.int32).reshape(4, 3), np.zeros(7, np.int64)
    run(kernel)[1, 1](x, out)
    assert out.tolist() == [2, 11, 6, 7, 32, 9, 5]


def test_a_variable_may_point_into_either_space(run):
    @cuda.jit
    def kernel(x):
        shared = cuda.shared.array(2, np.int32)
        t = cuda.threadIdx.x
        shared[t] = 50
        p = ptx.ptr(shared, t) if t else ptx.ptr(x)
        x[t] = p[0] + 1

    x = np.array([5, 0], np.int32)
    run(kernel)[1, 2](x)
    assert x.tolist() == [6, 51]


def test_remote_pointers_and_arrays(run):
    @cuda.jit
    def kernel(out):
        cluster.dims(4)
        cells = cuda.shared.array((3, 32), np.int32)
        t, remote = cuda.threadIdx.x, (cluster.rank() + 1) % 4
        cells[0, t] = 0
        cluster.sync()
        cuda.atomic.add(cluster.map(cells, 0), (0, t), cluster.rank() + 1)
        (ptx.mapa(cells, remote) + 32)[t] = cluster.rank()
        ptx.st(ptx.ptr(cluster.map(cells, remote), 2, t), ptx.getctarank(ptx.mapa(cells, remote)))
        cluster.sync()
        out[cluster.rank(), 0, t] = cluster.map(cells, 0)[0][t]
        out[cluster.rank(), 1, t] = cells[1, t]
        out[cluster.rank(), 2, t] = cells[2, t] + 10 * ptx.getctarank(cells)
        cluster.sync()

    out = np.zeros((4, 3, 32), np.int32)
    run(kernel)[4, 32](out)
    assert (out == np.array([[10, 3, 0], [10, 0, 11], [10, 1, 22], [10, 2, 33]])[..., None]).all()


def test_bitcast_splits_and_joins(run):
    @cuda.jit
    def kernel(x, out):
        out[0] = ptx.bitcast(x[0], np.uint32)
        low, high = ptx.bitcast(x[0], np.uint16)
        out[1], out[2] = low, high
        out[3] = ptx.bitcast((x[0], x[1]), np.uint64)
        out[4] = ptx.bitcast(ptx.bitcast(x[1], bfloat16)[1], np.uint16)
        out[5] = ptx.bitcast(1.0, np.uint64)

    x, out = np.float32([np.pi, -2.5]), np.zeros(6, np.uint64)
    run(kernel)[1, 1](x, out)
    make_random_f16 = x.view(np.uint16)
    assert out.tolist() == [
        x.view(np.uint32)[0],
        *make_random_f16[:2],
        x.view(np.uint64)[0],
        make_random_f16[3],
        0x3FF << 52,
    ]


@pytest.mark.compiler
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("values", "message"),
    [
        (("cluster.map(local_buffer, 1)", "local_buffer"), "on both"),
        (("cluster.map(local_buffer, 1)", "x"), "on both"),
        (("ptx.mapa(local_buffer, 1)", "ptx.ptr(x)"), "Cannot unify"),
    ],
)
def test_a_variable_cannot_mix_remote_and_other_addresses(values, message, order):
    choice = " if x[0] else ".join(values[::order])
    kernel = define_function(
        ["x"], ["local_buffer = cuda.shared.array(4, np.int32)", f"x[1] = ptx.ld({choice})"]
    )
    with pytest.raises(nh.errors.CompileError, match=message):
        nh.compile_for(kernel, (np.zeros(2, np.int32),))
