"""Omit each step of the tensor memory protocol in turn."""

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import pipeline, ptx, smem, tmem
from numba_hopper.errors import DataRace, Deadlock, Misuse, NotModelled

IDESC = tmem.instruction_descriptor(128, 8, np.float16)


def run_tmem_kernel(fault, seed=0):
    """Store ones, add an MMA result to them twice with a load between, and free the memory."""

    @cuda.jit
    def kernel(out):
        tile, slot = smem.tile((128, 8), np.uint32, swizzle=32), cuda.shared.array(1, np.uint32)
        t, done, row = cuda.threadIdx.x, pipeline.barrier(), nh.registers(8, np.float32)
        for i in range(8):
            tile[t, i], row[i] = 0x3C003C00, 1
        if fault != "proxy fence":
            ptx.fence_proxy_async(space="shared::cta")
        if t < 32 and fault != "alloc":
            if fault == "permit":
                ptx.tcgen05_relinquish_alloc_permit()
            ptx.tcgen05_alloc(slot, 512 if fault == "room" else 32)
            if fault in ("room", "growth"):
                ptx.tcgen05_alloc(slot, 64)
        cuda.syncthreads()
        d = 0 if fault == "alloc" else slot[0]
        mine = d if fault == "lanes" else d + ((t & 96) << 16)
        if fault != "st":
            ptx.tcgen05_st(mine, row)
        if fault != "wait::st":
            ptx.tcgen05_wait_st()
        for _ in range(2):
            if fault != "fence::before":
                ptx.tcgen05_fence_before_thread_sync()
            cuda.syncthreads()
            if t == 0:
                ptx.tcgen05_fence_after_thread_sync()
                matrix = nh.wgmma.descriptor(tile, "a") + (0 if fault == "descriptor" else 1 << 46)
                ptx.tcgen05_mma(d, matrix, matrix, IDESC + (fault == "idesc") * 2**24, kind="f16")
                if fault == "shift":
                    ptx.tcgen05_shift(d)
                if fault == "reuse":
                    tile[0, 0] = 0
                if fault == "commit":
                    done.arrive()
                else:
                    tmem.commit(done)
            done.wait()
            if fault != "fence::after":
                ptx.tcgen05_fence_after_thread_sync()
            ptx.tcgen05_ld(row, mine)
            if fault != "wait::ld":
                ptx.tcgen05_wait_ld()
            out[t] = row[0]
        if fault != "last barrier":
            cuda.syncthreads()
        if t < 32 and fault != "dealloc":
            ptx.tcgen05_dealloc(d, 64 if fault == "size" else 32)

    out = np.zeros(128, np.float32)
    nh.simulate(kernel, seed, "sm_100a")[1, 128](out)
    return out


@pytest.mark.parametrize("seed", range(3))
def test_complete_protocol(seed):
    assert (run_tmem_kernel(None, seed) == 33).all()


@pytest.mark.parametrize(
    ("fault", "error", "expected_message"),
    [
        ("alloc", Misuse, "has not fully allocated"),
        ("permit", Misuse, "relinquished its allocation permit"),
        ("growth", Misuse, "64 columns after 32"),
        ("room", Deadlock, "holds 512 of the 512 columns"),
        ("dealloc", Misuse, "exits without freeing these 32 columns"),
        ("size", Misuse, "the allocation there has 32"),
        ("lanes", Misuse, "warp 1 can only reach 32 to 63"),
        ("st", Misuse, "uninitialized tensor memory"),
        ("descriptor", Misuse, "use tmem.matrix_descriptor"),
        ("idesc", Misuse, "in idesc, m is 144"),
        ("wait::st", DataRace, "tcgen05_wait_st"),
        ("wait::ld", DataRace, "tcgen05_wait_ld"),
        ("fence::before", DataRace, "tcgen05_fence_before_thread_sync"),
        ("fence::after", DataRace, "tcgen05_fence_after_thread_sync"),
        ("proxy fence", DataRace, "fence_proxy_async"),
        ("commit", DataRace, "ptx.tcgen05_commit"),
        ("reuse", DataRace, "data race on `tile`"),
        ("last barrier", DataRace, "frees it"),
        ("shift", NotModelled, "does not model tcgen05.shift"),
    ],
)
def test_missing_step_is_reported(fault, error, expected_message):
    with pytest.raises(error, match=expected_message) as caught:
        run_tmem_kernel(fault)
    assert caught.value.line.file == __file__
