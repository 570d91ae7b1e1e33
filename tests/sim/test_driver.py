"""`nh.simulate` itself: the kernels and launches that it accepts and rejects."""

import collections
import math
import os
import subprocess
import sys
import tracemalloc

import numba
import numpy as np
import pytest
from numba import cuda
from numba.cuda import libdevice

import numba_hopper as nh
from numba_hopper import cluster, ptx, sim
from numba_hopper.errors import CompileError, LaunchError, NotModelled

TABLE = np.arange(8, dtype=np.int32) * 10
Pair = collections.namedtuple("Pair", "low high")


def zeros(*shape):
    return np.zeros(shape, np.int32)


@cuda.jit(device=True)
def apply_twice(function, x):
    return function(function(x))


def test_helpers_closures_and_captured_arrays(run):
    @cuda.jit(device=True)
    def step(x):
        cuda.syncthreads()
        return x + cuda.threadIdx.x

    @cuda.jit
    def kernel(out, pair):
        t = cuda.threadIdx.x
        out[t] = apply_twice(step, TABLE[t]) + numba.int8(pair.high * 100) + pair.low[-1]

    out = zeros(8)
    run(kernel)[1, 8](out, Pair(np.arange(3), 2))
    assert (out == 12 * np.arange(8) - 56 + 2).all()


@pytest.mark.skipif(numba.config.ENABLE_CUDASIM, reason="Numba's simulator has no such names to import")
def test_names_imported_from_numba(run):
    from numba.cuda import grid, libdevice, syncthreads_count

    @cuda.jit
    def kernel(out):
        t = grid(1)
        out[t] = round(syncthreads_count(t & 1) + libdevice.exp2f(t))

    out = zeros(4)
    run(kernel)[1, 4](out)
    assert out.tolist() == [3, 4, 6, 10]


def test_arithmetic_has_numbas_types(run):
    @cuda.jit
    def kernel(out, byte, substring, single):
        out[0], out[1], out[2] = substring[0] - 1, byte[0] + byte[1], single[0] * 0.1
        out[3], out[4], out[5] = single[0] * single[0], single[0] / substring[0], math.sqrt(-single[0])
        out[6], out[7] = ~(byte[0] > 0), (np.int64(byte[0]) << 60) >> 60

    out = np.zeros(8)
    run(kernel)[1, 1](out, np.uint8([200, 100]), np.uint32([0]), np.float32([1.1]))
    single = np.float32(1.1)
    np.testing.assert_array_equal(out, [-1, 300, float(single) * 0.1, single * single, np.inf, np.nan, 0, -8])


def test_views_of_arrays_inside_and_outside_a_kernel():
    @cuda.jit
    def kernel(out, source):
        tile = cuda.shared.array(12, np.int32).reshape(3, 4)
        tile[:, :] = 0
        tile[1:, ::2] = source.T[:2, -2:]
        out[::-1] = tile.ravel()

    whole, source = zeros(24), np.arange(40, dtype=np.int32).reshape(5, 8)[::-1, 1::3]
    nh.simulate(kernel)[1, 1](whole[::2], source)
    assert whole[::2].tolist() == [0, 4, 0, 12, 0, 1, 0, 9, 0, 0, 0, 0]
    assert not whole[1::2].any()


def test_an_index_above_2_to_the_31():
    @cuda.jit
    def kernel(out, huge):
        out[0] = huge[huge.size - 1] + huge.size // 2**31

    out = zeros(1)
    nh.simulate(kernel)[1, 1](out, np.broadcast_to(np.int8(4), 2**33))
    assert out[0] == 8


def test_writes_before_cluster_dims_are_rolled_back(run):
    @cuda.jit
    def kernel(out):
        cuda.atomic.add(out, 0, 1)
        cluster.dims(2)
        out[1 + cuda.blockIdx.x] = cluster.size()

    out = zeros(5)
    run(kernel)[4, 1](out)
    assert out.tolist() == [4, 2, 2, 2, 2]


def test_a_seed_reproduces_its_schedule():
    @cuda.jit
    def kernel(order, ticket):
        for turn in range(3):
            order[turn, cuda.threadIdx.x] = cuda.atomic.add(ticket, 0, 1)
            cuda.syncwarp()

    def schedule(seed):
        order = zeros(3, 128)
        nh.simulate(kernel, seed)[1, 128](order, zeros(1))
        return order.tobytes()

    assert schedule(5) == schedule(5)
    assert len({schedule(seed) for seed in range(4)}) == 4


def test_print_and_breakpoint(capsys, monkeypatch):
    @cuda.jit
    def kernel(x):
        value = x[cuda.threadIdx.x]
        print("thread", cuda.threadIdx.x, value)
        breakpoint()

    seen = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: seen.append(repr(sys._getframe(1).f_locals["value"])))
    nh.simulate(kernel)[1, 2](np.float32([0.5, 0.1]))
    assert capsys.readouterr().out == "thread 0 0.500000\nthread 1 0.100000\n"
    assert seen == ["0.5", "0.1"]


def test_assertion_error_names_the_thread():
    @cuda.jit
    def kernel():
        assert cuda.threadIdx.x != 7

    with pytest.raises(AssertionError) as caught:
        nh.simulate(kernel)[1, 32]()
    assert "thread 7 of block 0" in caught.value.__notes__[0]


@cuda.jit(launch_bounds=64)
def cluster_kernel(out):
    cluster.dims(2)
    out[0] = 1


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        (lambda out: nh.simulate(cluster_kernel)[3, 1](out), "make it 4"),
        (lambda out: nh.simulate(cluster_kernel, cluster=4)[4, 1](out), r"the kernel declares \(2, 1, 1\)"),
        (lambda out: nh.simulate(cluster_kernel)[2, 65](out), "launch_bounds allows 64"),
        (lambda out: nh.simulate(cluster_kernel)[0, 1](out), "grid is 0"),
        (lambda out: nh.simulate(cluster_kernel)[2, 1, 0, 2**18](out), "bytes of shared memory"),
        (lambda out: nh.simulate(cluster_kernel)[2, 1](out, out), "takes 1 argument"),
        (lambda out: nh.simulate(cluster_kernel)[2, 1]([0]), "argument 1 is a list"),
        (lambda out: nh.simulate(cluster_kernel)(out), "no grid"),
        (lambda out: nh.simulate(cluster_kernel, arch="hopper"), "sm_90a"),
        (lambda out: nh.simulate(out), "must be a @cuda.jit function"),
    ],
)
def test_invalid_launches_write_nothing(launch, message):
    out = zeros(1)
    with pytest.raises(LaunchError, match=message) as caught:
        launch(out)
    assert caught.value.line.file == __file__
    assert not out.any()


def test_compile_errors(assert_raises_for_all_seeds):
    @cuda.jit(device=True)
    def scratch():
        return cuda.shared.array(4, np.int32)

    @cuda.jit(device=True)
    def declare():
        cluster.dims(2)

    @cuda.jit
    def kernel(out, case):
        if case == 0:
            scratch()[0] = 1
            scratch()[0] = 2
        elif case == 1:
            declare()
        elif case == 2:
            ptx.wgmma_wait_group(case)
        elif case == 3:
            out[case / 3] = 0
        elif case == 4:
            nh.tma.load(out, out, (0,), out)
        else:
            ptx.wgmma_fence()

    expected = [
        "called twice",
        "would be lost",
        "must be a constant",
        "must be an integer",
        "has no .",
        "sm_90a",
    ]
    for case, substring in enumerate(expected):
        assert_raises_for_all_seeds(
            CompileError,
            kernel,
            (2, 1),
            zeros(2),
            case,
            expected_substrings=(substring,),
            arch="sm_100a" if case == 5 else "sm_90a",
        )


def test_unmodelled_operations_are_named(assert_raises_for_all_seeds):
    unmodelled_asm = ptx.asm("vmin.u32.u32.u32 %0, %1, %1;", np.uint32, (np.uint32,))

    @cuda.jit
    def kernel(out, case):
        if case == 0:
            out[0] = unmodelled_asm(1)
        else:
            out[0] = libdevice.j0(1.0)

    for case, substring in enumerate(["vmin", "libdevice.j0"]):
        assert_raises_for_all_seeds(
            NotModelled, kernel, (1, 1), zeros(1), case, expected_substrings=(substring,)
        )
    assert not sim.is_modelled(unmodelled_asm, next(unmodelled_asm.forms())[1])
    assert all(sim.is_modelled(ptx.mbarrier_arrive, form) for _, form in ptx.mbarrier_arrive.forms())


@pytest.mark.parametrize(("seed", "blocks"), [(0, 16), (1, 3)])
def test_memory_stays_flat_as_the_grid_grows(seed, blocks):
    @cuda.jit
    def kernel(out):
        out[cuda.grid(1)] += 1

    def peak(blocks):
        out = zeros(blocks * 256)
        tracemalloc.start()
        nh.simulate(kernel, seed)[blocks, 256](out)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak(2)
    assert peak(10 * blocks) < 1.3 * peak(blocks)


CUDASIM_SCRIPT = """
import threading
import numpy as np
from numba import cuda
import numba_hopper as nh

@cuda.jit(device=True, forceinline=True)
def rank():
    return nh.cluster.rank() + 10 * nh.cluster.size()

@cuda.jit(launch_bounds=(32, 1), lineinfo=True, lto=True)
def ours(out):
    out[cuda.blockIdx.x] = rank()

@cuda.jit
def plain(out):
    out[0] = threading.current_thread() is not threading.main_thread()

out = cuda.to_device(np.zeros(2, np.int32))
ours[2, 1](out)
print(out.copy_to_host())
plain[1, 1](out)
print(out.copy_to_host())
"""


def test_cudasim_redirects_only_kernels_that_use_the_library():
    environment = {**os.environ, "NUMBA_ENABLE_CUDASIM": "1"}
    result = subprocess.run(
        [sys.executable, "-c", CUDASIM_SCRIPT], env=environment, capture_output=True, text=True
    )
    assert result.stdout == "[10 10]\n[ 1 10]\n", result.stderr


SIGNATURES_SCRIPT = """
import numpy as np
from numba import cuda, float32, int8, void
import numba_hopper as nh

@cuda.jit(["int8(int32)", "float32(float32)"], device=True)
def tripled(x):
    return 3 * x

@cuda.jit(void(float32[:], int8))
def kernel(out, n):
    out[0], out[1], out[2] = n, tripled(np.int32(100)), tripled(float32(100))
    out[3] = nh.warps.index() + cuda.blockDim.x

out = np.zeros(4, np.float32)
kernel.forall(20, 32)(out, 257)
print(out)
try:
    kernel[1, 32](np.zeros(4), 1)
except nh.errors.KernelError as error:
    print(error)
"""


def test_signatures_convert_arguments_and_results():
    environment = {**os.environ, "NUMBA_ENABLE_CUDASIM": "1"}
    result = subprocess.run(
        [sys.executable, "-c", SIGNATURES_SCRIPT], env=environment, capture_output=True, text=True
    )
    assert result.stdout.startswith("[  1.  44. 300.  32.]\n"), result.stderr
    assert "float64 in global memory; a run-time int64) do not fit" in result.stdout


@pytest.mark.parametrize(("tasks", "block", "expected"), [(70, 32, 96), (70, 0, 64 * 2), (0, 0, 0)])
def test_forall(tasks, block, expected):
    @cuda.jit(launch_bounds=64)
    def kernel(count):
        cuda.atomic.add(count, 0, 1)

    count = zeros(1)
    nh.simulate(kernel).forall(tasks, block)(count)
    assert count[0] == expected
