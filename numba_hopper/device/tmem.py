"""Blackwell's tensor memory (TMEM) and single-CTA `tcgen05.mma`. It has run only in the simulator.

One thread issues MMAs into a `Matrix`, and signals their completion through a barrier or a pipeline. The
threads of a warpgroup then load one row each. Every function issues the tcgen05 fences that it needs.
"""

from typing import Any

import numpy as np
from numba import cuda

from numba_hopper import lang, ptx
from numba_hopper.device import operands, warps
from numba_hopper.device.pipeline import Barrier, Pipeline
from numba_hopper.device.smem import Tile
from numba_hopper.errors import Invalid
from numba_hopper.isa.kinds import check_legal_value
from numba_hopper.isa.value_types import Array, Integer, ScalarType
from numba_hopper.lang import Const, Record, compile_time, device_function, registers, unroll
from numba_hopper.layout.descriptors import TCGEN05_VERSION
from numba_hopper.layout.instruction_descriptors import (
    InstructionDescriptor,
    get_mma_kind,
    get_ptx_input_name,
)
from numba_hopper.layout.tensor_memory import ALLOCATION_SIZES
from numba_hopper.limits import TMEM_COLUMNS, TMEM_LANES

__all__ = [
    "Matrix",
    "allocate",
    "commit",
    "free",
    "instruction_descriptor",
    "matrix_descriptor",
    "mma",
    "release",
]

_get_mma_kind = compile_time(get_mma_kind)


@compile_time
def instruction_descriptor(
    m: int,
    n: int,
    atype: ScalarType | str,
    btype: ScalarType | str = None,
    *,
    kind: str | None = None,
    cta_group: int = 1,
    ws: bool = False,
    **fields: Any,
) -> int:
    """Return the constant `idesc` of an `m` x `n` MMA, validated for `cta_group`.

    `ws=True` validates it for `tcgen05_mma_ws`. Types are dtypes, or PTX's names such as "e2m1". `kind` is
    needed only for block scaling. `fields` are `dtype` ("f16" for an f16 accumulator), `trans_a`, `trans_b`,
    `negate_a`, `negate_b`, `saturate`, `sparse`, `selector`, `max_shift`, `scale_type`, `scale_a_id` and
    `scale_b_id`.
    """
    kind = kind or get_mma_kind(atype)
    for name in fields.keys() - InstructionDescriptor.__dataclass_fields__:
        raise Invalid(f"an instruction descriptor has no field {name!r}")
    types = get_ptx_input_name(atype), get_ptx_input_name(atype if btype is None else btype)
    descriptor = InstructionDescriptor(
        kind, m, n, *types, **{"dtype": "s32" if kind == "i8" else "f32", **fields}
    )
    descriptor.check(cta_group, ws)
    return descriptor.encode()


@device_function
def matrix_descriptor(tile: Tile, operand: Const[str], k: int = 0) -> Integer:
    """Return the descriptor of `tile` as `operand` "a" or "b", for step `k` of 32 bytes along K."""
    return operands.descriptor(tile, operand, k) + TCGEN05_VERSION


@compile_time
def _check_part(total_columns: int, columns: int) -> None:
    if type(columns) is not int or columns < 1 or total_columns % columns:
        raise Invalid(f"columns is {columns}, but must divide {total_columns}")


class Matrix(Record):
    """128 rows of 32-bit elements in tensor memory. Thread `t` of any warpgroup accesses row `t`."""

    address: Integer
    columns: Const[int]
    dtype: Const[ScalarType]
    allocated: Const[int]  # the columns to free; 0 for a part

    @property
    def shape(self) -> tuple[int, int]:
        """The shape, a constant."""
        return TMEM_LANES, self.columns

    def part(self, columns: Const[int], j: int) -> "Matrix":
        """Partition the matrix into equal column blocks of width `columns`, and return block `j`."""
        _check_part(self.columns, columns)
        return Matrix(self.address + np.int64(j) * columns, columns, self.dtype, 0)

    def load(self) -> Array:
        """Return this thread's row of 1, 2, 4, ... 128 columns, in registers. The whole warp calls it."""
        values = registers(self.columns, self.dtype)
        ptx.tcgen05_fence_after_thread_sync()
        ptx.tcgen05_ld(values, self._get_warp_address())
        ptx.tcgen05_wait_ld()
        ptx.tcgen05_fence_before_thread_sync()
        return values

    def store(self, values: Array) -> None:
        """Write this thread's row from the local array `values`. The whole warp calls it."""
        lang.static_assert(values.dtype == self.dtype, "values must have the matrix's dtype")
        ptx.tcgen05_fence_after_thread_sync()
        ptx.tcgen05_st(self._get_warp_address(), values, num=self.columns)
        ptx.tcgen05_wait_st()
        ptx.tcgen05_fence_before_thread_sync()

    def _get_warp_address(self) -> Integer:
        return self.address + ((warps.thread() & 96) << 16)


@compile_time
def _get_allocation_size(columns: int, dtype: ScalarType) -> int:
    check_legal_value("columns", columns, range(1, TMEM_COLUMNS + 1))
    if dtype not in (np.float32, np.int32, np.uint32):
        raise Invalid(f"dtype is {dtype}, but must be float32, int32 or uint32")
    return next(size for size in ALLOCATION_SIZES if size >= columns)


@device_function
def allocate(columns: Const[int], dtype: Const[ScalarType] = np.float32) -> Matrix:
    """Allocate the block's tensor memory, up to 512 `columns`. The whole block calls it, once.

    `dtype` is `float32`, `int32` or `uint32`. The allocation is rounded up to a power of two, and is not
    initialized. Partition it with `Matrix.part`, and call `free` before the block exits.
    """
    size = _get_allocation_size(columns, dtype)
    slot = lang.allocate(4, 4).view(np.uint32)
    if warps.index() == 0:
        ptx.tcgen05_alloc(slot, size)
        ptx.tcgen05_relinquish_alloc_permit()
    _sync_block()
    return Matrix(np.int64(slot[0]), columns, dtype, size)


@device_function
def free(matrix: Matrix) -> None:
    """Free the result of `allocate`, after waiting for all its MMAs. The whole block calls it."""
    lang.static_assert(matrix.allocated > 0, "free takes the matrix that allocate returned, not a part of it")
    _sync_block()
    if warps.index() == 0:
        ptx.tcgen05_dealloc(matrix.address, matrix.allocated)


@device_function
def _sync_block() -> None:
    ptx.tcgen05_fence_before_thread_sync()
    cuda.syncthreads()
    ptx.tcgen05_fence_after_thread_sync()


@compile_time
def _check_accumulator(dtype: ScalarType, kind: str) -> None:
    expected = np.dtype(np.int32 if kind == "i8" else np.float32)
    if dtype != expected:
        raise Invalid(f"the accumulator holds {dtype}, but these tiles need {expected}")


@device_function
def mma(acc: Matrix, a: Tile, b: Tile, accumulate: bool = True) -> None:
    """Start `acc += a @ b`, or `acc = a @ b` if `accumulate` is false. One thread calls it.

    The tiles are as for `wgmma.mma`, with 128 rows in `a`; 8-bit integers accumulate in an `int32` matrix.
    Nothing may write the tiles or load `acc` until a `commit` or a `release` has signalled completion.
    """
    steps, kind = (
        operands.count_k_steps(acc.shape, a.shape, b.shape, a.dtype, b.dtype),
        _get_mma_kind(a.dtype),
    )
    _check_accumulator(acc.dtype, kind)
    trans_a, trans_b = (
        operands.get_descriptor_strides("a", a.layout).transposed,
        operands.get_descriptor_strides("b", b.layout).transposed,
    )
    idesc = instruction_descriptor(
        TMEM_LANES, acc.columns, a.dtype, b.dtype, trans_a=trans_a, trans_b=trans_b
    )
    ptx.tcgen05_fence_after_thread_sync()
    for k in unroll(steps):
        a_descriptor, b_descriptor = matrix_descriptor(a, "a", k), matrix_descriptor(b, "b", k)
        ptx.tcgen05_mma(
            acc.address, a_descriptor, b_descriptor, idesc, (k != 0) | bool(accumulate), kind=kind
        )


@device_function
def commit(into: Barrier | Pipeline) -> None:
    """When this thread's MMAs complete, arrive on a barrier or commit a pipeline's acquired stage."""
    if isinstance(into, Barrier):
        ptx.tcgen05_commit(into.address)
    else:
        ptx.tcgen05_commit(into.full + into.producer_state.stage)
        into.producer_state.advance()


@device_function
def release(pipe: Pipeline) -> None:
    """When this thread's MMAs complete, release the oldest stage that it holds.

    The thread counts as one warp of the pipeline's `consumers`.
    """
    multicast_mask = 2**pipe.blocks - 1 if pipe.blocks > 1 else None
    ptx.tcgen05_commit(pipe.empty + pipe.release_state.stage, multicast=multicast_mask)
    pipe.release_state.advance()
