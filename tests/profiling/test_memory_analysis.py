import sys

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import cluster, ptx, smem
from numba_hopper.errors import DataRace, LaunchError


def get_shared_counts(report):
    return [
        (each.operation, each.requests, each.wavefronts, each.ideal_wavefronts)
        for each in report.shared_accesses
    ]


def get_global_counts(report):
    return [(each.operation, each.requests, each.sectors, each.used_bytes) for each in report.global_accesses]


@pytest.mark.parametrize(("pitch", "wavefronts"), [(32, 32), (33, 1)])
@pytest.mark.parametrize("seed", [0, 1])
def test_padding_removes_the_conflicts_of_a_transpose(pitch, wavefronts, seed):
    @cuda.jit
    def transpose(out, x):
        tile = cuda.shared.array((32, pitch), np.float32)
        block, row, column = cuda.blockIdx.x, cuda.threadIdx.y, cuda.threadIdx.x
        for i in range(row, 32, 4):
            tile[i, column] = x[block, i, column]
        cuda.syncthreads()
        for i in range(row, 32, 4):
            out[block, i, column] = tile[column, i]

    x = np.arange(2048, dtype=np.float32).reshape(2, 32, 32)
    out = np.zeros_like(x)
    report = nh.analyze_memory(nh.simulate(transpose, seed))[2, (32, 4)](out, x)
    np.testing.assert_array_equal(out, x.mT)
    assert get_shared_counts(report) == [("store", 64, 64, 64), ("load", 64, 64 * wavefronts, 64)]
    assert get_global_counts(report) == [("load", 64, 256, 8192), ("store", 64, 256, 8192)]
    assert report.bank_conflicts == 64 * (wavefronts - 1)
    assert report.shared_accesses[1].line.text.endswith("= tile[column, i]")
    assert ("32-way" in str(report)) == (pitch == 32)


@cuda.jit
def fill(out):
    out[cuda.threadIdx.x] = cuda.grid(1)


@pytest.mark.parametrize(
    ("start", "step", "sectors"), [(0, 1, 4), (4, 1, 5), (8, 1, 4), (0, 2, 8), (255, -8, 32)]
)
def test_sectors_do_not_depend_on_where_the_host_allocated(start, step, sectors):
    arrays = [np.zeros(256 + size, np.float32) for size in range(0, 16, 2)]
    for array in arrays:
        (stores,) = nh.analyze_memory(fill)[1, 32](array[start::step]).global_accesses
        assert (stores.sectors, stores.efficiency) == (sectors, 4 / sectors)


def test_lanes_share_a_request_only_in_the_same_iteration_and_call():
    @cuda.jit(device=True)
    def store(out, i):
        out[i] = 1

    @cuda.jit
    def kernel(out):
        t = cuda.threadIdx.x
        for i in range(2):
            j = 0
            while j < 2:
                j += 1
                if t % 4 != 2 * i + j - 1:
                    continue
                out[0, t] = 1  # four requests of eight lanes
        for i in range(t // 8 + 1):
            out[1 + i, t] = 1  # of 32, 24, 16 and 8 lanes
        out[5, t] = 1  # reconverged
        if t % 2:
            store(out[6], t)
        else:
            store(out[6], t)
        out[7:9, t] = 1

    report = nh.analyze_memory(kernel)[1, 32](np.zeros((9, 32), np.int32))
    assert [counts[1:3] for counts in get_global_counts(report)] == [(2, 8), (4, 16), (4, 10), (1, 4), (2, 8)]


@pytest.mark.parametrize(("swizzle", "degree"), [(None, 8), (128, 1)])
def test_a_swizzle_removes_the_conflicts_of_matrix_accesses(swizzle, degree):
    @cuda.jit
    def kernel(out):
        tile = smem.tile((32, 64), np.float16, swizzle=swizzle)
        t = cuda.threadIdx.x
        ptx.stmatrix(tile.pointer(t, 0), (t, t, t, t))
        cuda.syncwarp()
        out[t] = ptx.ldmatrix(tile.pointer(t, 0))

    report = nh.analyze_memory(kernel)[1, 32](np.zeros(32, np.uint32))
    assert get_shared_counts(report) == [("store", 1, 4 * degree, 4), ("load", 1, degree, 1)]


def test_vectors_copies_and_atomics():
    @cuda.jit
    def kernel(out, x):
        cluster.dims(2)
        tile = cuda.shared.array((64, 4), np.float32)
        t = cuda.threadIdx.x
        ptx.cp_async(ptx.ptr(tile, 2 * t), ptx.ptr(x, 4 * t), 16)
        ptx.cp_async_wait_all()
        values = ptx.ld(ptx.ptr(tile, 2 * t), 4)
        cuda.syncwarp()
        cuda.atomic.add(tile, (0, t % 4), 1)
        ptx.red("add", ptx.ptr(out, 4 * t), values)

    out = np.zeros(128, np.float32)
    report = nh.analyze_memory(nh.launcher(kernel))[2, 32](out, np.ones(128, np.float32))
    assert (out == 2).all()
    assert get_shared_counts(report) == [("store", 2, 16, 8), ("load", 2, 16, 8), ("atomic", 2, 16, 2)]
    assert get_global_counts(report) == [("load", 2, 32, 1024), ("atomic", 2, 32, 1024)]


def test_errors_are_raised_as_in_a_simulation():
    tools = list(map(sys.monitoring.get_tool, range(6)))
    with pytest.raises(DataRace):
        nh.analyze_memory(fill)[2, 1](np.zeros(1))
    assert list(map(sys.monitoring.get_tool, range(6))) == tools
    with pytest.raises(LaunchError, match="has no grid"):
        nh.analyze_memory(fill)(np.zeros(1))
