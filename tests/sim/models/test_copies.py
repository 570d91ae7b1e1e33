"""Errors with `cp.async`, and with tensor maps that change on the device."""

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import pipeline, ptx, smem, tma
from numba_hopper.errors import DataRace, Misuse


@pytest.mark.parametrize("fault", ["commit", "count", "barrier"])
def test_cp_async_requires_a_wait(fault):
    @cuda.jit
    def kernel(x):
        buffer, t = cuda.shared.array(64, np.float32), cuda.threadIdx.x
        ptx.cp_async(ptx.ptr(buffer, t), ptx.ptr(x, 0, t), 4)
        if fault != "commit":
            ptx.cp_async_commit_group()
        ptx.cp_async_wait_group(1 if fault == "count" else 0)
        if fault != "barrier":
            cuda.syncthreads()
        x[1, t] = buffer[t // 2]

    with pytest.raises(DataRace, match="cp_async_wait_group"):
        nh.simulate(kernel)[1, 64](np.zeros((2, 64), np.float32))


def test_mbarrier_arrival_covers_only_earlier_copies():
    @cuda.jit
    def kernel(x, which):
        buffer, full = cuda.shared.array(2, np.float32), pipeline.barrier()
        ptx.cp_async(buffer, x, 4)
        ptx.cp_async_mbarrier_arrive(full.address, noinc=True)
        ptx.cp_async(ptx.ptr(buffer, 1), x, 4)
        full.wait()
        x[1] = buffer[which]

    x = np.float32([7, 0])
    nh.simulate(kernel)[1, 1](x, 0)
    assert x[1] == 7
    with pytest.raises(DataRace):
        nh.simulate(kernel)[1, 1](x, 1)


@pytest.mark.parametrize(
    ("fault", "expected_message"),
    [
        ("copy", "holds no tensor map"),
        ("release", "changed and not released"),
        ("acquire", "has not acquired"),
        ("rows", "out of bounds"),
        ("columns", "do not end on a 16-byte boundary"),
    ],
)
def test_modified_tensor_map_is_validated(fault, expected_message):
    @cuda.jit
    def kernel(template, maps):
        tile, changed = smem.tile((1, 4), np.float32), ptx.tensormap_at(maps, template)
        ptx.st(tile.pointer(0, 0), (1, 2, 3, 4))
        if fault != "copy":
            ptx.tensormap_copy(maps, template)
        ptx.tensormap_replace("global_dim", maps, 5 if fault == "rows" else 2, -2)
        ptx.tensormap_replace("global_dim", maps, 3 if fault == "columns" else 4, -1)
        if fault != "release":
            ptx.fence_proxy_tensormap("release")
        if fault != "acquire":
            ptx.fence_proxy_tensormap("acquire", changed)
        tma.store(changed, (0, 0), tile)

    with pytest.raises(Misuse, match=expected_message):
        nh.simulate(kernel)[1, 1](nh.TensorMap(np.zeros((4, 4), np.float32), (1, 4)), np.zeros(128, np.uint8))


def test_multimem_accesses_the_single_simulated_gpu():
    @cuda.jit
    def kernel(x):
        ptx.multimem_red("add", x, (1, 2), scope="gpu")
        ptx.multimem_st(ptx.ptr(x, 2), ptx.multimem_ld_reduce("add", x, 2))

    x = np.ones(4, np.float32)
    nh.simulate(kernel)[1, 1](x)
    assert x.tolist() == [2, 3, 2, 3]
