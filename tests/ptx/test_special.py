"""Special registers, and the collectives and queries that go with them."""

import subprocess
import sys

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import cluster, ptx


def test_clocks_are_monotonic_and_ids_are_in_range(run):
    @cuda.jit
    def kernel(out):
        cycles, time = ptx.clock64(), ptx.globaltimer()
        low, nanoseconds = ptx.clock(), ptx.globaltimer_lo()
        out[0] = ptx.clock_hi() >= cycles >> 32 and np.int32(low - cycles) >= 0 and ptx.clock64() > cycles
        out[1] = ptx.globaltimer_hi() >= time >> 32 and np.int32(nanoseconds - time) >= 0
        out[2] = 0 <= ptx.smid() < ptx.nsmid() and 0 <= ptx.warpid() < ptx.nwarpid()
        out[3] = ptx.aggr_smem_size() >= ptx.total_smem_size() >= ptx.dynamic_smem_size() == 1000
        out[4] = ptx.current_graph_exec() == 0 and ptx.gridid() >= 0

    out = np.zeros(5, bool)
    run(kernel)[1, 1, 0, 1000](out)
    assert out.tolist() == [True] * 5


def test_lane_masks(run):
    @cuda.jit
    def kernel(out):
        t = cuda.threadIdx.x
        out[t, 0], out[t, 1], out[t, 2] = ptx.lanemask("eq"), ptx.lanemask("lt"), ptx.lanemask("le")
        out[t, 3], out[t, 4] = ptx.lanemask("gt"), ptx.lanemask("ge")

    out = np.zeros((64, 5), np.int64)
    run(kernel)[1, 64](out)
    bit = 1 << np.arange(64) % 32
    np.testing.assert_array_equal(out.T, [bit, bit - 1, 2 * bit - 1, 2**32 - 2 * bit, 2**32 - bit])


@pytest.mark.parametrize("dtype", ["i4", "u4"])
def test_redux_sync_reduces_over_its_mask(run, dtype):
    @cuda.jit
    def kernel(x, out):
        t = cuda.threadIdx.x
        out[0, t], out[1, t] = ptx.redux_sync("add", x[t]), ptx.redux_sync("min", x[t])
        out[2, t] = ptx.redux_sync("max", x[t])
        if t < 3:
            out[3, t], out[4, t] = ptx.redux_sync("and", x[t], 7), ptx.redux_sync("or", x[t], 7)
            out[5, t] = ptx.redux_sync("xor", x[t], 7)

    x, out = np.random.default_rng(0).integers(0, 2**32, 32).astype(dtype), np.zeros((6, 32), dtype)
    run(kernel)[1, 32](x, out)
    a, b, c = x[:3]
    assert ([x.sum(dtype=dtype), x.min(), x.max(), a & b & c, a | b | c, a ^ b ^ c] == out[:, :3].T).all()
    assert (out[:3] == out[:3, :1]).all()


def test_bar_red_counts_the_votes_of_its_own_threads(run):
    @cuda.jit
    def kernel(out):
        t = cuda.threadIdx.x
        barrier = 1 + t // 64
        out[t, 0] = ptx.bar_red("popc", barrier, 64, t < 70)
        out[t, 1] = ptx.bar_red("and", barrier, 64, t < 70)
        out[t, 2] = ptx.bar_red("or", barrier, 64, t == 99, aligned=True)

    out = np.zeros((128, 3), np.int32)
    run(kernel)[1, 128](out)
    assert out.tolist() == [[64, 1, 0]] * 64 + [[6, 0, 1]] * 64


def test_isspacep(run):
    @cuda.jit
    def kernel(out):
        cluster.dims(2)
        local_buffer = cuda.shared.array(1, np.int32)
        remote = ptx.mapa(local_buffer, cluster.rank() ^ 1)
        if cluster.rank() == 0:
            out[0], out[1] = ptx.isspacep(out, "global"), ptx.isspacep(local_buffer, "global")
            out[2], out[3] = ptx.isspacep(local_buffer, "shared::cta"), ptx.isspacep(remote, "shared::cta")
            out[4], out[5] = ptx.isspacep(remote, "shared::cluster"), ptx.isspacep(out, "local")

    out = np.zeros(6, bool)
    run(kernel)[2, 1](out)
    assert out.tolist() == [True, False] * 3


def test_griddepcontrol_passes_in_an_ordinary_launch(run):
    @cuda.jit
    def kernel(x):
        ptx.griddepcontrol_launch_dependents()
        ptx.griddepcontrol_wait()
        x[cuda.grid(1)] += 1

    x = np.zeros(64, np.int32)
    for _ in range(2):
        run(kernel)[2, 32](x)
    assert (x == 2).all()


def test_a_trap_in_the_simulator_is_an_error():
    @cuda.jit
    def kernel():
        ptx.trap()

    with pytest.raises(nh.errors.Misuse, match="the kernel aborts"):
        nh.simulate(kernel)[1, 1]()


@pytest.mark.gpu
def test_a_trap_fails_the_launch():
    """A trap destroys the CUDA context, so the kernel runs in a subprocess."""
    script = "from numba import cuda; from numba_hopper import ptx\n"
    script += "cuda.jit(lambda: ptx.trap())[1, 1](); cuda.synchronize()"
    assert (
        "LAUNCH_FAILED"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )
