"""Operand kinds that several instruction families share."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from numba_hopper.errors import Invalid
from numba_hopper.isa.forms import Operand
from numba_hopper.isa.kinds import Address, Immediate, Value, format_alternatives
from numba_hopper.isa.scalars import DType, pred, s32, s64, u16, u32, u64

WORDS = (u32, s32)
INTEGERS = (*WORDS, u64, s64)

type Barrier = Annotated[Any, Address("shared", dtypes=(u64, s64), example_values=(u64,))]
type AnyBarrier = Annotated[Any, Address("shared", "remote", dtypes=(u64, s64), example_values=(u64,))]

type Predicate = Annotated[Any, Value(pred)]
type U32 = Annotated[Any, Value(u32)]
type U64 = Annotated[Any, Value(u64)]
type BlockMask = Annotated[Any, Value(u16, range(1, 2**16))]
type CachePolicy = U64
type PendingGroups = Annotated[int, Immediate(range(64))]

type Scope = Literal["cta", "cluster", "gpu", "sys"]
type Reduction = Literal["add", "min", "max", "inc", "dec", "and", "or", "xor"]
type CtaGroup = Literal[1, 2]
type Axis = Literal["x", "y", "z"]


def get_reduction_type(op: str, target: Operand, legal: Mapping[str, Sequence[DType]]) -> str:
    """Return the PTX type with which `op` acts on `target`. `legal` maps each operation to its dtypes."""
    if target.dtype not in legal[op]:
        raise Invalid(
            f"{target.name} holds {target.dtype}, but {op!r} takes {format_alternatives(legal[op])}"
        )
    if op in ("and", "or", "xor", "exch"):
        return f"b{8 * target.dtype.itemsize}"
    if op == "add" and target.dtype == s64:
        return "u64"
    return target.type


def make_reduction_table(
    add: Sequence[DType], min_max: Sequence[DType], bitwise: Sequence[DType]
) -> dict[str, Sequence[DType]]:
    """Return the dtypes of each reduction operation, for `get_reduction_type`."""
    return {
        "add": add,
        **dict.fromkeys(("min", "max"), min_max),
        **dict.fromkeys(("and", "or", "xor"), bitwise),
        **dict.fromkeys(("inc", "dec"), (u32,)),
    }
