"""The kernels and access patterns that validate_memory_analysis.py measures.

Each kernel takes its pattern as an array, `indices[thread]`, so that one compilation serves many cases.
A negative index makes the thread inactive.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import cuda

from numba_hopper import ptx

SIZE = 4096  # elements
SHARED_SIZE = 1024


@cuda.jit
def access_shared(indices, x, out):
    tile = cuda.shared.array(SIZE, x.dtype, alignment=128)
    t = cuda.threadIdx.x
    i = indices[t]
    if i >= 0:
        tile[i] = x[0]
    cuda.syncthreads()
    if i >= 0:
        out[t] = tile[i]


@cuda.jit
def access_shared_vectors(indices, x, out):
    tile = cuda.shared.array((SHARED_SIZE, 4), x.dtype, alignment=128)
    t = cuda.threadIdx.x
    i = indices[t]
    if i >= 0:
        ptx.st(ptx.ptr(tile, i), ptx.ld(x, 4))
    cuda.syncthreads()
    if i >= 0:
        ptx.st(ptx.ptr(out, 4 * t), ptx.ld(ptx.ptr(tile, i), 4))


@cuda.jit
def access_matrices(indices, x, out):
    tile = cuda.shared.array((SHARED_SIZE, 4), np.uint32, alignment=128)
    t = cuda.threadIdx.x
    row = ptx.ptr(tile, indices[t])
    ptx.stmatrix(row, ptx.ld(ptx.ptr(x, 4 * t), 4))
    cuda.syncthreads()
    ptx.st(ptx.ptr(out, 4 * t), ptx.ldmatrix(row, 4, trans=True))
    out[1024 + t] = ptx.ldmatrix(row, 1)


@cuda.jit
def copy_to_shared(indices, x, out):
    tile = cuda.shared.array((SHARED_SIZE, 4), np.uint32, alignment=128)
    t = cuda.threadIdx.x
    ptx.cp_async(ptx.ptr(tile, indices[t]), ptx.ptr(x, 4 * t), 16)
    ptx.cp_async_wait_all()


@cuda.jit
def copy_from_global(indices, x, out):
    tile = cuda.shared.array(SIZE, np.uint32, alignment=128)
    t = cuda.threadIdx.x
    ptx.cp_async(ptx.ptr(tile, t), ptx.ptr(x, indices[t]), 4)
    ptx.cp_async_wait_all()


@cuda.jit
def update_atomically(indices, x, out):
    tile = cuda.shared.array(SIZE, np.uint32, alignment=128)
    t = cuda.threadIdx.x
    i = indices[t]
    tile[i] = 0
    cuda.syncthreads()
    old = cuda.atomic.add(tile, i, x[t])
    out[t] = cuda.atomic.add(x, 1024 + i, old)


@cuda.jit
def access_global(indices, x, out):
    i = indices[cuda.threadIdx.x]
    if i >= 0:
        out[i] = x[i]


@cuda.jit
def access_global_vectors(indices, x, out):
    i = 4 * indices[cuda.threadIdx.x]
    if i >= 0:
        ptx.st(ptx.ptr(out, i), ptx.ld(ptx.ptr(x, i), 4))


@cuda.jit
def transpose(indices, x, out):
    tile = cuda.shared.array(SIZE, np.uint32, alignment=128)
    row, column, pitch = cuda.threadIdx.x // 32, cuda.threadIdx.x % 32, indices[0]
    for i in range(row, 32, 4):
        tile[i * pitch + column] = x[i * 32 + column]
    cuda.syncthreads()
    for i in range(row, 32, 4):
        out[i * 32 + column] = tile[column * pitch + i]


@cuda.jit
def sum_ragged_rows(indices, x, out):
    t = cuda.threadIdx.x
    total = np.uint32(0)
    for i in range(4):
        if (indices[t] >> i) & 1:
            total = np.uint32(total + x[128 * i + t])
    out[t] = total


class Case(NamedTuple):
    name: str
    kernel: Callable
    dtype: type
    indices: np.ndarray

    @property
    def thread_count(self):
        return len(self.indices)

    def make_arguments(self):
        return self.indices.astype(np.int32), np.ones(SIZE, self.dtype), np.zeros(SIZE, self.dtype)


_LANE = np.arange(32)
_RANDOM = np.random.default_rng(0)
PATTERNS = {
    "contiguous": _LANE,
    "stride 2": 2 * _LANE,
    "stride 32": 32 * _LANE,
    "permuted": _RANDOM.permutation(256)[:32],
    "offset 1": _LANE + 1,
    "broadcast": 0 * _LANE,
    "pairs": _LANE // 2,
    "alternating pairs": _LANE // 4 * 2 + _LANE % 2,
    "strided pairs": _LANE // 2 * 2,
    "repeated halves": _LANE % 16,
    "repeated quarters": _LANE % 8,
    "8 lanes": np.where(_LANE < 8, _LANE, -1),
    "even lanes": np.where(_LANE % 2, -1, _LANE // 2),
    "random": _RANDOM.integers(0, 64, 32),
}
_DISTINCT = list(PATTERNS)[:4]


def _make_cases(kernel, dtype, names):
    return [
        Case(f"{kernel.__name__} {dtype.__name__} {name}", kernel, dtype, PATTERNS[name]) for name in names
    ]


CASES = [
    *_make_cases(access_shared, np.uint16, _DISTINCT),
    *_make_cases(access_shared, np.uint32, [*_DISTINCT, "broadcast", "random"]),
    *_make_cases(access_shared, np.uint64, PATTERNS),
    *_make_cases(access_shared_vectors, np.uint32, PATTERNS),
    *_make_cases(access_matrices, np.uint32, _DISTINCT),
    *_make_cases(copy_to_shared, np.uint32, _DISTINCT),
    *_make_cases(copy_from_global, np.uint32, ["contiguous", "stride 2", "permuted"]),
    *_make_cases(update_atomically, np.uint32, ["contiguous", "stride 2", "broadcast", "random"]),
    *_make_cases(access_global, np.uint32, ["contiguous", "offset 1", "stride 32", "broadcast", "random"]),
    *_make_cases(access_global, np.uint64, ["contiguous", "repeated halves", "permuted"]),
    *_make_cases(access_global_vectors, np.uint32, ["contiguous", "stride 2", "broadcast", "even lanes"]),
    *(Case(f"transpose pitch {pitch}", transpose, np.uint32, np.full(128, pitch)) for pitch in (32, 33)),
    Case("sum_ragged_rows", sum_ragged_rows, np.uint32, _RANDOM.integers(0, 16, 128)),
]
