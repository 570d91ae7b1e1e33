"""Which parameters a kernel writes through, as found in its PTX."""

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import pipeline, ptx, smem, tma
from numba_hopper.runtime.write_analysis import find_written_parameters

pytestmark = pytest.mark.compiler
X = np.zeros(64, np.float32)
PARAMETERS_PER_VECTOR, DATA_PARAMETER = 7, 4


def gather(source, indices, out):
    i = cuda.grid(1)
    out[i] = source[np.int64(indices[i])]


def accumulate(source, total, out):
    cuda.atomic.add(total, 0, source[cuda.grid(1)])


def select_target(source, first, second):
    target = first if source[0] > 0 else second
    target[1:][cuda.grid(1)] = 1


def index_tuple(source, first, second):
    for target in (first, second):
        target[0] = source[1]


def use_instructions(source, first, second):
    ptx.st(ptx.ptr(second, 4), ptx.ld(ptx.ptr(source, 0), 4))
    ptx.red("add", ptx.ptr(first, 1), np.float32(1))


@cuda.jit(device=True)
def recursive_copy(source, out, depth):
    if depth == 0:
        return 0
    out[depth] = source[depth]
    return recursive_copy(source, out, depth - 1) * recursive_copy(source, out, depth // 2) + 1


def call_function(source, unused, out):
    recursive_copy(source, out, cuda.grid(1))


def print_value(source, unused, out):
    print(source[0])
    out[0] = 1


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (gather, {2}),
        (accumulate, {1}),
        (select_target, {1, 2}),
        (index_tuple, {1, 2}),
        (use_instructions, {1, 2}),
        (call_function, {2}),
        (print_value, {2}),
    ],
)
@pytest.mark.parametrize("lineinfo", [False, True])
def test_arrays(function, expected, lineinfo):
    report = nh.compile_for(cuda.jit(function, lineinfo=lineinfo), (X, X, X))
    written = find_written_parameters(report.ptx)
    assert {i for i in range(3) if PARAMETERS_PER_VECTOR * i + DATA_PARAMETER in written} == expected


def test_tensor_maps():
    @cuda.jit
    def kernel(source, target, prefetched):
        tile, loaded = smem.tile(64, np.float32), pipeline.barrier()
        ptx.prefetch_tensormap(prefetched)
        tma.load(tile, source, (0,), loaded)
        loaded.arrive()
        loaded.wait()
        tma.store(target, (0,), tile)
        tma.store_wait(0)

    assert find_written_parameters(nh.compile_for(kernel, (nh.TensorMap(X, 64),) * 3).ptx) == {1}
