"""Copy and fill for arrays of any rank and strides.

One kernel does both. It tiles the last two axes and treats the others as a batch. Each thread loads vectors
of consecutive elements of a row into registers, and passes them to a store function.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from numba_hopper import Const, cdiv, device_function, ptx, registers, unroll
from numba_hopper.ops import Job, StridedView, View

THREADS = 256
VECTORS_PER_THREAD = 2
VECTOR_BYTES = 16

type VectorFunction = Callable[..., None]
"""A device function `(operand, index, values, count)` that loads or stores `count` registers at `index`."""


def copy(job: Job, target: View, source: View) -> None:
    """Copy `source` to `target`, which has the same element size.

    The shapes are equal, except that `target` may be larger in the last two axes. Zeros fill the excess.
    """
    target, source = _as_unsigned(target), _as_unsigned(source)
    launch_transform(job, _store_vector, target, source, target.shape, _get_vector_size(target))


def fill(job: Job, target: View, value: float) -> None:
    """Set every element of `target` to `value`."""
    unsigned = _as_unsigned(target)
    bits = target.dtype.type(value).view(unsigned.dtype)
    launch_transform(job, _store_vector, unsigned, bits, unsigned.shape, _get_vector_size(unsigned))


def launch_transform(
    job: Job,
    store: VectorFunction,
    target: View | tuple[Any, ...],
    source: View | np.generic,
    shape: tuple[int, ...],
    vector_size: int,
) -> None:
    """Call `store(target, index, values, vector_size)` for each vector of `shape`, of rank 3 or more.

    `source` is a scalar, or an array that reads as 0 past the ends of its last two axes. The last axis of
    `shape` is a multiple of `vector_size`.
    """
    *batch_shape, rows, columns = shape
    if not math.prod(shape):
        return
    load = _load_vector if isinstance(source, View) else _load_scalar
    transposed = isinstance(source, View) and abs(source.strides[-2]) < abs(source.strides[-1]) and rows >= 32
    row_vectors = columns // vector_size
    max_width = 8 if transposed else 64 if rows > 1 else THREADS
    width = min(2 ** math.ceil(math.log2(row_vectors)), max_width)
    height = THREADS // width
    tiles_m, tiles_n = cdiv(rows, height * VECTORS_PER_THREAD), cdiv(row_vectors, width)
    job.launch(
        _make_kernel(load, store, source.dtype, vector_size, transposed),
        math.prod(batch_shape) * tiles_m * tiles_n,
        (height, width) if transposed else (width, height),
        *(StridedView.from_view(each) if isinstance(each, View) else each for each in (target, source)),
        tuple(map(np.uint32, batch_shape)),
        *map(np.uint32, (rows, columns, tiles_m, tiles_n)),
        programmatic=True,
    )


def _as_unsigned(array: View) -> View:
    """Return the array as unsigned integers with at least three axes, so that types share their kernels."""
    return array.view(f"u{array.dtype.itemsize}")[(None,) * (3 - array.ndim)]


def _get_vector_size(target: View) -> int:
    """Return the elements per store: 16 bytes if every row consists of aligned vectors, otherwise 1."""
    itemsize = target.dtype.itemsize
    strides = [stride for size, stride in zip(target.shape[:-1], target.strides, strict=False) if size > 1]
    is_aligned = math.gcd(target.address, target.shape[-1] * itemsize, *strides) % VECTOR_BYTES == 0
    return VECTOR_BYTES // itemsize if is_aligned and target.strides[-1] == itemsize else 1


@functools.cache
def _make_kernel(
    load: VectorFunction, store: VectorFunction, dtype: np.dtype[Any], count: int, transposed: bool
) -> Any:
    """Consecutive lanes take consecutive vectors of a row or, to coalesce a `transposed` source, rows."""

    @cuda.jit
    def strided_transform(
        target: Any, source: Any, batch_shape: Any, rows: int, columns: int, tiles_m: int, tiles_n: int
    ) -> None:
        y, x, height, width = cuda.threadIdx.y, cuda.threadIdx.x, cuda.blockDim.y, cuda.blockDim.x
        if transposed:
            y, x, height, width = x, y, width, height
        rest, tile_n = divmod(np.uint32(cuda.blockIdx.x), tiles_n)
        flat_batch, tile_m = divmod(np.uint32(rest), tiles_m)
        batch = _unravel_index(flat_batch, batch_shape, len(batch_shape) - 1)
        first_row = np.uint32(np.int64(tile_m) * height * VECTORS_PER_THREAD + y)
        column = np.uint32((np.int64(tile_n) * width + x) * count)
        ptx.griddepcontrol_wait()
        ptx.griddepcontrol_launch_dependents()
        values = ptx.ptr(registers(VECTORS_PER_THREAD * count, dtype))
        for i in unroll(VECTORS_PER_THREAD):
            load(source, (*batch, np.uint32(first_row + i * height), column), values + i * count, count)
        for i in unroll(VECTORS_PER_THREAD):
            row = np.uint32(first_row + i * height)
            if row < rows and column < columns:
                store(target, (*batch, row, column), values + i * count, count)

    return strided_transform


@device_function
def _unravel_index(index: Any, shape: Any, axis: Const[int]) -> Any:
    """Return the coordinates in axes 0 to `axis` of `shape` of a row-major `index`."""
    if axis == 0:
        return (np.uint32(index),)
    outer, inner = divmod(np.uint32(index), shape[axis])
    return (*_unravel_index(outer, shape, axis - 1), np.uint32(inner))


@device_function
def to_tuple(values: Any, count: Const[int]) -> Any:
    """Return the first `count` registers of `values` as a tuple."""
    return () if count == 0 else (*to_tuple(values, count - 1), values[count - 1])


@device_function
def _load_vector(source: Any, index: Any, values: Any, count: Const[int]) -> None:
    first, stride = ptx.ptr(source, *index).view(np.uint8), source.strides[-1]
    is_valid_row = index[-2] < source.shape[-2]
    valid_count = np.int32(source.shape[-1] - np.int64(index[-1])) if is_valid_row else np.int32(0)
    if valid_count >= count and stride == source.dtype.itemsize:
        for i in unroll(count):
            values[i] = first.view(source.dtype)[i]
    else:
        for i in unroll(count):
            values[i] = 0
            if i < valid_count:
                values[i] = (first + i * stride).view(source.dtype)[0]


@device_function
def _load_scalar(value: Any, index: Any, values: Any, count: Const[int]) -> None:
    for i in unroll(count):
        values[i] = value


@device_function
def _store_vector(target: Any, index: Any, values: Any, count: Const[int]) -> None:
    if count == 1:
        target[index] = values[0]
    else:
        ptx.st(ptx.ptr(target, *index), to_tuple(values, count))
