"""Bulk asynchronous copies (1-D TMA) of contiguous bytes. Sizes and addresses are multiples of 16."""

from typing import Annotated, Any

from numba_hopper.errors import Invalid
from numba_hopper.isa.arguments import Memory
from numba_hopper.isa.declarations import instruction
from numba_hopper.isa.forms import Operand, asm, suffix, trailing
from numba_hopper.isa.kinds import Address, Value
from numba_hopper.isa.scalars import bf16, f16, f32, f64, u16, u32
from numba_hopper.isa.targets import SM_100_UP
from numba_hopper.limits import MBARRIER_LIMIT
from numba_hopper.ptx.dsmem import REMOTE_REDUCTIONS
from numba_hopper.ptx.operands import (
    INTEGERS,
    AnyBarrier,
    BlockMask,
    CachePolicy,
    PendingGroups,
    Reduction,
    get_reduction_type,
    make_reduction_table,
)

type Global = Annotated[Any, Address("global", alignment=16)]
type Shared = Annotated[Any, Address("shared", alignment=16)]
type AnyShared = Annotated[Any, Address("shared", "remote", alignment=16)]
type Remote = Annotated[Any, Address("remote", alignment=16)]
type BulkBytes = Annotated[Any, Value(u32, range(0, MBARRIER_LIMIT, 16))]
type ByteMask = Annotated[Any, Value(u16, range(2**16))]

GLOBAL_REDUCTIONS = make_reduction_table((*INTEGERS, f16, bf16, f32, f64), (*INTEGERS, f16, bf16), INTEGERS)
_NUMBERS = GLOBAL_REDUCTIONS["add"]

type GlobalNumbers = Annotated[Any, Address("global", dtypes=_NUMBERS, alignment=16)]
type RemoteIntegers = Annotated[Any, Address("remote", dtypes=INTEGERS, alignment=16)]
type ReductionSource = Annotated[Any, Address("shared", dtypes=_NUMBERS, alignment=16)]

COMPLETE_TX = "mbarrier::complete_tx::bytes"


def check_fits(nbytes: int | None, *operands: Operand) -> None:
    """Raise `Invalid` if a copy of constant size `nbytes` overruns a static array."""
    for operand in operands:
        array = operand.argument
        if (
            nbytes
            and isinstance(array, Memory)
            and array.count
            and nbytes > array.count * array.dtype.itemsize
        ):
            raise Invalid(
                f"the copy moves {nbytes} bytes, but {operand.name} has only "
                f"{array.count * array.dtype.itemsize}"
            )


def check_same_block(dst: Operand, bar: Operand) -> None:
    """Raise `Invalid` if only one of `dst` and `bar` is a remote address."""
    if dst.space != bar.space:
        raise Invalid("dst and bar must be in the same block; pass both through ptx.mapa with one rank")


def format_copy_options(
    multicast: Operand | None, cache_hint: Operand | None, cta_group: int | None = None
) -> tuple[str, str]:
    """Return the qualifiers and the trailing operands that a copy's options add."""
    qualifiers = suffix("multicast::cluster", multicast) + suffix(f"cta_group::{cta_group}", cta_group)
    qualifiers += suffix("L2::cache_hint", cache_hint)
    return qualifiers, trailing(multicast, cache_hint)


@instruction("8.0")
def cp_async_bulk_g2s(
    dst: AnyShared,
    src: Global,
    nbytes: BulkBytes,
    bar: AnyBarrier,
    *,
    multicast: BlockMask = None,
    cache_hint: CachePolicy = None,
    ignore_oob: Annotated[Any, Value(u32, range(16), counts=(2,))] = None,
) -> None:
    """Start a copy from global to shared memory that completes `nbytes` on `bar`, in `dst`'s block.

    `multicast` has a bit per cluster rank: each selected block receives the data, and the complete-tx, at the
    same offsets in its own shared memory.

    `ignore_oob=(left, right)` leaves up to 15 bytes at each end of the source unread, so they may lie outside
    its array. They count in `nbytes`, and their bytes in `dst` are indeterminate.
    """
    check_fits(nbytes.constant, dst)
    check_same_block(dst, bar)
    qualifiers, extra = format_copy_options(multicast, cache_hint)
    if ignore_oob:
        if multicast or dst.space != "shared":
            raise Invalid("ignore_oob needs a dst in this block's shared memory, and no multicast")
        opcode = f"cp.async.bulk.shared::cta.global.{COMPLETE_TX}{qualifiers}.ignore_oob"
        sizes = f"{nbytes}, {ignore_oob.register(0)}, {ignore_oob.register(1)}"
        return asm(f"{opcode} [{dst}], [{src}], {sizes}, [{bar}]{extra}", isa="9.2")
    space = ".shared::cluster" if multicast else dst.ss
    text = f"cp.async.bulk{space}.global.{COMPLETE_TX}{qualifiers} [{dst}], [{src}], {nbytes}, [{bar}]{extra}"
    return asm(text, isa="8.6" if space == ".shared::cta" else "")


@instruction("8.0")
def cp_async_bulk_s2c(dst: Remote, src: Shared, nbytes: BulkBytes, bar: AnyBarrier) -> None:
    """Start a copy from this block's shared memory to a remote block's, which completes on its `bar`."""
    check_fits(nbytes.constant, src)
    check_same_block(dst, bar)
    return asm(f"cp.async.bulk.shared::cluster.shared::cta.{COMPLETE_TX} [{dst}], [{src}], {nbytes}, [{bar}]")


@instruction("8.0")
def cp_async_bulk_s2g(
    dst: Global, src: Shared, nbytes: BulkBytes, *, cache_hint: CachePolicy = None, cp_mask: ByteMask = None
) -> None:
    """Start a copy from shared to global memory, in this thread's next bulk async-group.

    On Blackwell, `cp_mask` selects which bytes of each 16 are written.
    """
    check_fits(nbytes.constant, src)
    qualifiers, extra = format_copy_options(None, cache_hint)
    opcode = f"cp.async.bulk.global.shared::cta.bulk_group{qualifiers}{suffix('cp_mask', cp_mask)}"
    text = f"{opcode} [{dst}], [{src}], {nbytes}{extra}{trailing(cp_mask)}"
    return asm(text, isa="8.6", targets=SM_100_UP) if cp_mask else asm(text)


def _check_same_type(dst: Operand, src: Operand) -> None:
    if dst.dtype != src.dtype:
        raise Invalid(f"dst holds {dst.dtype} and src holds {src.dtype}, but they must match")


@instruction("8.0")
def cp_reduce_async_bulk_s2g(
    op: Reduction,
    dst: GlobalNumbers,
    src: ReductionSource,
    nbytes: BulkBytes,
    *,
    cache_hint: CachePolicy = None,
) -> None:
    """Start an elementwise atomic reduction from shared to global memory, in the next bulk async-group.

    "add" takes integers and floats of 16 bits or more, "min" and "max" all those but `float32` and `float64`,
    the bitwise operations integers, and "inc" and "dec" `uint32`.
    """
    check_fits(nbytes.constant, src)
    _check_same_type(dst, src)
    kind = get_reduction_type(op, dst, GLOBAL_REDUCTIONS)
    qualifiers, extra = format_copy_options(None, cache_hint)
    operation = f"{op}{suffix('noftz', op == 'add' and dst.dtype in (f16, bf16))}.{kind}"
    opcode = f"cp.reduce.async.bulk.global.shared::cta.bulk_group{qualifiers}.{operation}"
    return asm(f"{opcode} [{dst}], [{src}], {nbytes}{extra}")


@instruction("8.0")
def cp_reduce_async_bulk_s2c(
    op: Reduction, dst: RemoteIntegers, src: ReductionSource, nbytes: BulkBytes, bar: AnyBarrier
) -> None:
    """As `cp_async_bulk_s2c`, but reduces into the remote integers, with the types of `red_async`."""
    check_fits(nbytes.constant, src)
    check_same_block(dst, bar)
    _check_same_type(dst, src)
    operation = f"{op}.{get_reduction_type(op, dst, REMOTE_REDUCTIONS)}"
    opcode = f"cp.reduce.async.bulk.shared::cluster.shared::cta.{COMPLETE_TX}.{operation}"
    return asm(f"{opcode} [{dst}], [{src}], {nbytes}, [{bar}]")


@instruction("8.0")
def cp_async_bulk_prefetch(src: Global, nbytes: BulkBytes, *, cache_hint: CachePolicy = None) -> None:
    """Start prefetching `nbytes` of global memory into the L2 cache."""
    qualifiers, extra = format_copy_options(None, cache_hint)
    return asm(f"cp.async.bulk.prefetch.L2.global{qualifiers} [{src}], {nbytes}{extra}")


@instruction("8.0")
def cp_async_bulk_commit_group() -> None:
    """Commit this thread's uncommitted bulk stores as an async-group, for `cp_async_bulk_wait_group`."""
    return asm("cp.async.bulk.commit_group")


@instruction("8.0")
def cp_async_bulk_wait_group(n: PendingGroups, read: bool = False) -> None:
    """Wait until at most `n` of this thread's bulk async-groups are pending.

    With `read=True`, a group counts as complete once its source has been read and may be reused.
    """
    return asm(f"cp.async.bulk.wait_group{suffix('read', read)} {n}")
