"""Asynchronous stores and reductions to distributed shared memory (DSMEM), which signal an mbarrier."""

from typing import Annotated, Any

from numba_hopper.errors import Invalid
from numba_hopper.isa.declarations import instruction
from numba_hopper.isa.forms import asm
from numba_hopper.isa.kinds import Address, Data, Value
from numba_hopper.isa.scalars import s64, u64
from numba_hopper.ptx.operands import (
    INTEGERS,
    WORDS,
    AnyBarrier,
    Reduction,
    get_reduction_type,
    make_reduction_table,
)

type Destination = Annotated[Any, Data("remote", "shared")]
type StoreValue = Annotated[Any, Value("dst", counts=(None, 1, 2, 4, 8, 16))]
type RemoteInteger = Annotated[Any, Address("remote", dtypes=INTEGERS)]
type RemoteBarrier = Annotated[Any, Address("remote", dtypes=(u64, s64), example_values=(u64,))]

REMOTE_REDUCTIONS = make_reduction_table(INTEGERS, WORDS, WORDS)
_COMPLETE_TX = "shared::cluster.mbarrier::complete_tx::bytes"


@instruction("8.1")
def st_async(dst: Destination, value: StoreValue, bar: AnyBarrier) -> None:
    """Store 4, 8 or 16 bytes to a block of the cluster, and complete them on that block's `bar`.

    `value` is a scalar or a tuple, and `dst` is aligned to its total size. The receiver adds the bytes to the
    transaction count and waits; no fence is needed. The cluster must have more than one block.
    """
    if value.nbytes not in (4, 8, 16):
        raise Invalid(
            f"value is {value.nbytes} bytes of {value.dtype}, but must be 4, 8 or 16; change "
            "the tuple's length"
        )
    if dst.space != bar.space:
        raise Invalid("dst and bar must be in the same block; pass both through ptx.mapa with one rank")
    return asm(f"st.async.weak.{_COMPLETE_TX}{value.bits} [{dst}], {value}, [{bar}]")


@instruction("8.1")
def red_async(
    op: Reduction, dst: RemoteInteger, value: Annotated[Any, Value("dst")], bar: RemoteBarrier
) -> None:
    """Atomically reduce `value` into a remote block's integer, and complete its bytes on that block's `bar`.

    "add" takes 32 and 64 bits, "inc" and "dec" `uint32`, and the others 32 bits. The behaviour is undefined
    if `dst` is in the caller's own block.
    """
    kind = get_reduction_type(op, dst, REMOTE_REDUCTIONS)
    return asm(f"red.async.relaxed.cluster.{_COMPLETE_TX}.{op}.{kind} [{dst}], {value}, [{bar}]")
