"""Errors with bulk and TMA copies, pipelines and wgmma."""

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import cluster, pipeline, ptx, smem, tma, warps, wgmma
from numba_hopper.errors import CompileError, DataRace, Deadlock, LaunchError, Misuse, PerformanceWarning


def zeros(*shape):
    return np.zeros(shape, np.int32)


def make_bulk_store_kernel(fence, waits=True):
    @cuda.jit
    def kernel(out):
        tile = cuda.shared.array(64, np.int32)
        t = cuda.threadIdx.x
        tile[t] = t
        if fence == "writers" or (fence == "issuer, early" and t == 0):
            ptx.fence_proxy_async(space="shared::cta")
        cuda.syncthreads()
        if t == 0:
            if fence == "issuer":
                ptx.fence_proxy_async(space="shared::cta")
            if fence == "global":
                ptx.fence_proxy_async(space="global")
            ptx.cp_async_bulk_s2g(out, tile, 256)
            ptx.cp_async_bulk_commit_group()
            if waits:
                ptx.cp_async_bulk_wait_group(0, read=True)

    return kernel


@pytest.mark.parametrize("fence", ["writers", "issuer"])
def test_the_proxy_fence_may_be_on_either_side_of_the_barrier(assert_output, fence):
    assert_output(make_bulk_store_kernel(fence), (1, 64), zeros(64), expected=np.arange(64))


@pytest.mark.parametrize("fence", ["none", "issuer, early", "global"])
def test_a_store_needs_a_proxy_fence_that_covers_every_writer(assert_raises_for_all_seeds, fence):
    expected_substrings, source_lines = (
        ("`tile[", "ptx.fence_proxy_async"),
        ("tile[t] = t", "cp_async_bulk_s2g"),
    )
    assert_raises_for_all_seeds(
        DataRace,
        make_bulk_store_kernel(fence),
        (1, 64),
        zeros(64),
        expected_substrings=expected_substrings,
        source_lines=source_lines,
    )


def test_exit_while_a_store_still_reads(assert_raises_for_all_seeds):
    expected_substrings = ("can exit", "`tile`", "cp_async_bulk_wait_group")
    assert_raises_for_all_seeds(
        DataRace,
        make_bulk_store_kernel("writers", waits=False),
        (1, 64),
        zeros(64),
        expected_substrings=expected_substrings,
    )


@pytest.mark.parametrize("read", [True, False])
def test_the_result_of_a_store_needs_the_full_wait(assert_raises_for_all_seeds, assert_output, read):
    @cuda.jit
    def kernel(out):
        tile = cuda.shared.array(4, np.int32)
        tile[:] = 3
        ptx.fence_proxy_async()
        ptx.cp_async_bulk_s2g(out, tile, 16)
        ptx.cp_async_bulk_commit_group()
        ptx.cp_async_bulk_wait_group(0, read=read)
        out[4] = out[0]

    if read:
        assert_raises_for_all_seeds(
            DataRace, kernel, (1, 1), zeros(5), expected_substrings=("without read=True",)
        )
    else:
        assert_output(kernel, (1, 1), zeros(5), expected=3)


def test_alignment_of_raw_tensor_copies(assert_raises_for_all_seeds):
    @cuda.jit
    def kernel(source, offset, column):
        memory = cuda.shared.array(4096, np.uint8, alignment=1024)
        bar = pipeline.barrier()
        ptx.cp_async_bulk_tensor_g2s(ptx.ptr(memory, offset), source, (0, column), bar.expect(1024))

    source = nh.TensorMap(np.zeros((8, 256), np.float16), (8, 64), swizzle=128)
    assert_raises_for_all_seeds(
        Misuse, kernel, (1, 1), source, 128, 0, expected_substrings=("128 bytes past a 1024-byte boundary",)
    )
    assert_raises_for_all_seeds(
        Misuse, kernel, (1, 1), source, 0, 130, expected_substrings=("column 130", "such as 128")
    )
    assert_raises_for_all_seeds(
        Misuse, kernel, (1, 1), source, 4096, 0, expected_substrings=("out of bounds", "`memory`")
    )


def make_multicast_kernel(*, fence=True, blocks=2, closes=True, early=False):
    """Rows go by multicast to both blocks of a cluster, whose second warps add them up."""

    @cuda.jit
    def kernel(out, rows, steps):
        cluster.dims(2)
        stages = smem.tiles(2, (2, 32), np.int32)
        pipe = pipeline.create(2, consumers=32, blocks=blocks)
        cluster.sync()
        if cuda.threadIdx.x == 0:
            for step in range(steps):
                half = stages[pipe.acquire()].part((1, 32), cluster.rank())
                row = 2 * step + cluster.rank()
                ptx.cp_async_bulk_tensor_g2s(half.base, rows, (row, 0), pipe.expect(256), multicast=3)
                pipe.commit()
            if closes:
                pipe.close()
        elif cuda.threadIdx.x >= 32:
            for _ in range(steps):
                tile = stages[pipe.wait()]
                if early:
                    pipe.release()
                out[cluster.rank(), warps.lane()] += tile[0, warps.lane()] + tile[1, warps.lane()]
                if not early:
                    pipe.release(fence=fence)

    return kernel


ROWS = np.arange(12 * 32, dtype=np.int32).reshape(12, 32)


@pytest.mark.parametrize("steps", [0, 1, 2, 3, 6])
def test_a_multicast_pipeline_runs_any_number_of_steps(assert_output, steps):
    rows = nh.TensorMap(ROWS, (1, 32))
    assert_output(
        make_multicast_kernel(), (2, 64), zeros(2, 32), rows, steps, expected=ROWS[: 2 * steps].sum(0)
    )


@pytest.mark.parametrize(
    ("fault", "expected_substrings"),
    [
        ({"early": True}, ("a TMA load", "+= tile[0")),
        ({"fence": False}, ()),
        ({"blocks": 1}, ()),
        ({"closes": False}, ("can exit", "close()")),
    ],
)
def test_multicast_pipeline_errors(assert_raises_for_all_seeds, fault, expected_substrings):
    rows = nh.TensorMap(ROWS, (1, 32))
    assert_raises_for_all_seeds(
        (DataRace, Misuse),
        make_multicast_kernel(**fault),
        (2, 64),
        zeros(2, 32),
        rows,
        6,
        expected_substrings=expected_substrings,
    )


def test_deadlocked_pipeline_is_symbolized(assert_raises_for_all_seeds):
    @cuda.jit
    def kernel():
        pipe = pipeline.create(2, consumers=32)
        if cuda.threadIdx.x == 0:
            for _ in range(3):
                pipe.acquire()
                pipe.commit()
        elif cuda.threadIdx.x >= 32:
            for _ in range(3):
                pipe.wait()

    expected_substrings = (
        "thread 0 of block 0",
        "`pipe.empty[0]`",
        "threads 32-63 of block 0",
        "`pipe.full[0]`",
    )
    assert_raises_for_all_seeds(
        Deadlock,
        kernel,
        (1, 64),
        expected_substrings=expected_substrings,
        source_lines=("pipe.acquire()", "pipe.wait()"),
    )


def make_mma_kernel(fault):
    @cuda.jit
    def kernel(out):
        a, b = smem.tile((64, 16), np.float16, swizzle=32), smem.tile((16, 16), np.float16, swizzle=32)
        t = cuda.threadIdx.x
        for i in range(t, 64 * 16, 128):
            a[i // 16, i % 16] = 1
            if i < 256:
                b[i // 16, i % 16] = 2
        if fault != "no proxy fence":
            ptx.fence_proxy_async(space="shared::cta")
        if fault != "no barrier":
            cuda.syncthreads()
        acc = wgmma.accumulator((64, 16))
        if fault != "one warp short" or t >= 32:
            wgmma.mma(acc, a, b)
        if fault == "overwrites an operand":
            a[t // 2, t % 2] = 0
        wgmma.wait(1 if fault == "reads in flight" else 0)
        out[t] = acc[0]

    return kernel


def test_wgmma(assert_output):
    assert_output(make_mma_kernel(None), (1, 128), np.zeros(128), expected=32)


@pytest.mark.parametrize(
    ("fault", "error", "expected_substrings"),
    [
        ("no proxy fence", DataRace, ("`a`", "fence_proxy_async", "a wgmma")),
        ("no barrier", DataRace, ("cuda.syncthreads()",)),
        ("overwrites an operand", DataRace, ("wgmma.mma(acc, a, b)", "a[t // 2, t % 2] = 0", "wgmma.wait")),
        ("reads in flight", DataRace, ("`acc", "wgmma.mma(acc, a, b)", "= acc[0]", "at most 0 pending")),
        ("one warp short", Deadlock, ("every thread of the warpgroup", "threads 0-31")),
    ],
)
def test_wgmma_errors(assert_raises_for_all_seeds, fault, error, expected_substrings):
    assert_raises_for_all_seeds(
        error, make_mma_kernel(fault), (1, 128), np.zeros(128), expected_substrings=expected_substrings
    )


def test_wgmma_requires_whole_warpgroups(assert_raises_for_all_seeds):
    @cuda.jit
    def kernel():
        ptx.wgmma_fence()

    assert_raises_for_all_seeds(LaunchError, kernel, (1, 160), expected_substrings=("launch 256",))


def test_wgmma_requires_a_fence_after_register_writes(assert_raises_for_all_seeds):
    @cuda.jit
    def kernel():
        d = cuda.local.array(4, np.float32)
        ptx.wgmma_fence()
        d[:] = 0
        ptx.wgmma_mma_async(d, 0, 0, n=8, atype=np.float16)

    assert_raises_for_all_seeds(Misuse, kernel, (1, 128), expected_substrings=("ptx.wgmma_fence()", "`d`"))


def test_layouts_are_checked_as_the_compiler_does(assert_raises_for_all_seeds):
    @cuda.jit
    def kernel(source):
        tma.load(smem.tile((8, 64), np.float16, swizzle=64), source, (0, 0), pipeline.barrier())

    source = nh.TensorMap(np.zeros((8, 64), np.float16), (8, 64), swizzle=128)
    assert_raises_for_all_seeds(
        CompileError,
        kernel,
        (1, 1),
        source,
        expected_substrings=("swizzle=64", "swizzle=128"),
        source_lines=("tma.load(",),
    )


def make_setmaxnreg_kernel(producer, consumers, bounds=(512, 1)):
    @cuda.jit(launch_bounds=bounds)
    def kernel(out):
        if warps.warpgroup_index() > 0:
            ptx.setmaxnreg_inc(consumers)
        elif producer:
            ptx.setmaxnreg_dec(producer)
        cuda.syncthreads()
        out[cuda.threadIdx.x] = 1

    return kernel


def test_register_budgets(assert_raises_for_all_seeds, assert_output):
    assert_output(make_setmaxnreg_kernel(24, 160), (1, 512), zeros(512), expected=1)
    assert_raises_for_all_seeds(
        Deadlock,
        make_setmaxnreg_kernel(24, 240),
        (1, 512),
        zeros(512),
        expected_substrings=("24 + 240 + 240 + 240 = 744", "4 x 128"),
    )
    assert_raises_for_all_seeds(
        Deadlock,
        make_setmaxnreg_kernel(0, 136),
        (1, 512),
        zeros(512),
        expected_substrings=("setmaxnreg_dec",),
    )
    assert_output(make_setmaxnreg_kernel(40, 232, bounds=(256, 1)), (1, 256), zeros(256), expected=1)
    assert_raises_for_all_seeds(
        Misuse,
        make_setmaxnreg_kernel(112, 64),
        (1, 512),
        zeros(512),
        expected_substrings=("(64) starts from 112", "use setmaxnreg_dec"),
    )
    assert_raises_for_all_seeds(
        Misuse,
        make_setmaxnreg_kernel(136, 136),
        (1, 512),
        zeros(512),
        expected_substrings=("from 128", "use setmaxnreg_inc"),
    )
    assert_raises_for_all_seeds(
        CompileError,
        make_setmaxnreg_kernel(24, 100),
        (1, 512),
        zeros(512),
        expected_substrings=("multiple of 8",),
    )
    with pytest.warns(PerformanceWarning, match="launch_bounds"):
        assert_output(make_setmaxnreg_kernel(24, 160, bounds=512), (1, 512), zeros(512), expected=1)
