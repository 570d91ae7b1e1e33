"""Accesses to a multimem address, which maps to the same offset in the memory of several GPUs.

The driver's `cuMulticast` functions create such an address. A float access moves 4, 8 or 16 bytes.
"""

from typing import Annotated, Any, Literal

from numba_hopper.errors import Invalid
from numba_hopper.isa.declarations import instruction
from numba_hopper.isa.forms import Operand, asm, result, suffix
from numba_hopper.isa.kinds import Address, Immediate, Requires, Value
from numba_hopper.isa.scalars import bf16, f16, f32, f64, is_float
from numba_hopper.isa.value_types import Numbers
from numba_hopper.ptx.atomics import get_float_suffix
from numba_hopper.ptx.memory import ORDERED, format_ordering
from numba_hopper.ptx.operands import INTEGERS, Scope, get_reduction_type, make_reduction_table

_NUMBERS = (*INTEGERS, f16, bf16, f32, f64)
_LOADS = make_reduction_table(_NUMBERS, (*INTEGERS, f16, bf16), INTEGERS)
_UPDATES = make_reduction_table(_NUMBERS, INTEGERS, INTEGERS)
_HALF_SUM = Requires(
    '"add" of f16 or bf16', lambda bound: bound["op"] == "add" and bound["address"].dtype in (f16, bf16)
)

type Multicast = Annotated[Any, Address("global", dtypes=_NUMBERS)]
type Operands = Annotated[Any, Value("address", counts=(None, 2, 4, 8))]
type Operation = Literal["add", "min", "max", "and", "or", "xor"]


def _get_type_suffix(value: Operand, integer: str) -> str:
    if value.count and value.dtype not in (f16, bf16, f32):
        raise Invalid(f"{value.dtype} has no vector form, but {value.count} elements were given")
    if not 4 <= value.nbytes <= 16:
        raise Invalid(f"this moves {value.nbytes} bytes of {value.dtype}, but must move 4, 8 or 16")
    return get_float_suffix(value) if is_float(value.dtype) else f".{integer}"


@instruction("8.1")
def multimem_ld_reduce(
    op: Operation,
    address: Multicast,
    count: Annotated[int, Immediate((1, 2, 4, 8), example_values=(1, 2, 4, 8))] = 1,
    *,
    sem: Literal["weak", "relaxed", "acquire"] = "weak",
    scope: Annotated[Scope, ORDERED] = "sys",
    acc_f32: Annotated[bool, _HALF_SUM] = False,
) -> Numbers:
    """Load and reduce `count` elements over all the GPUs. `acc_f32` sums f16 or bf16 in `float32`."""
    value = result("value", address.dtype, count if count > 1 else None)
    type_suffix = suffix("acc::f32", acc_f32) + _get_type_suffix(
        value, get_reduction_type(op, address, _LOADS)
    )
    opcode = f"multimem.ld_reduce{format_ordering(sem, scope) or '.weak'}.global.{op}{type_suffix}"
    return asm(f"{opcode} {value}, [{address}]", value, isa="8.2" if acc_f32 else "")


@instruction("8.1")
def multimem_st(
    address: Multicast,
    value: Operands,
    *,
    sem: Literal["weak", "relaxed", "release"] = "weak",
    scope: Annotated[Scope, ORDERED] = "sys",
) -> None:
    """Store a scalar, or a tuple of floats, on all the GPUs."""
    type_suffix = _get_type_suffix(value, value.bits[1:])
    return asm(
        f"multimem.st{format_ordering(sem, scope) or '.weak'}.global{type_suffix} [{address}], {value}"
    )


@instruction("8.1")
def multimem_red(
    op: Operation,
    address: Multicast,
    value: Operands,
    *,
    sem: Literal["relaxed", "release"] = "relaxed",
    scope: Scope = "sys",
) -> None:
    """Atomically reduce `value` into the memory of all the GPUs. Floats support only "add"."""
    type_suffix = _get_type_suffix(value, get_reduction_type(op, address, _UPDATES))
    return asm(f"multimem.red.{sem}.{scope}.global.{op}{type_suffix} [{address}], {value}")
