"""Scalar and vector atomics, with a memory ordering and a scope.

The default ordering is relaxed, as in `cuda.atomic`. "release" and "acquire" create a happens-before
relation; both cost a memory barrier that grows with `scope`.
"""

from dataclasses import replace
from typing import Annotated, Any, Literal

from numba_hopper.errors import Invalid
from numba_hopper.isa.arguments import Space
from numba_hopper.isa.declarations import instruction
from numba_hopper.isa.forms import Asm, Operand, asm, result, suffix, trailing
from numba_hopper.isa.kinds import Address, Value
from numba_hopper.isa.scalars import bf16, f16, f32, f64, s16, u16
from numba_hopper.isa.value_types import Numbers
from numba_hopper.ptx.memory import IN_GLOBAL
from numba_hopper.ptx.operands import (
    INTEGERS,
    CachePolicy,
    Reduction,
    Scope,
    get_reduction_type,
    make_reduction_table,
)

_HALVES = (f16, bf16)
_NUMBERS = (*INTEGERS, f32, f64, *_HALVES)
_SCALARS = {**make_reduction_table(_NUMBERS, INTEGERS, INTEGERS), "exch": (*INTEGERS, f32, f64)}
_VECTORS = {
    ("add", f32): (2, 4),
    **{("add", half): (2, 4, 8) for half in _HALVES},
    **{(op, half): (4, 8) for op in ("min", "max") for half in _HALVES},
}
_SPACES: tuple[Space, ...] = ("global", "shared", "remote", "generic")

type AtomicAddress = Annotated[Any, Address(*_SPACES, dtypes=_NUMBERS)]
type Operands = Annotated[Any, Value("address", counts=(None, 2, 4, 8))]
type ScalarOperand = Annotated[Any, Value("address")]
type Ordering = Literal["relaxed", "acquire", "release", "acq_rel"]


def get_float_suffix(value: Operand) -> str:
    """Return the PTX type suffix of a float or of a vector of floats. 16-bit floats are packed in pairs."""
    vector = suffix(f"v{value.width}", value.width > 1)
    return f"{vector}.{value.type}{'x2' if value.count and value.dtype in _HALVES else ''}"


def _get_type_suffix(op: str, address: Operand, value: Operand) -> str:
    if not value.count:
        return "." + get_reduction_type(op, address, _SCALARS)
    if value.count not in _VECTORS.get((op, value.dtype), ()):
        raise Invalid(
            f"value is {value.count} {value.dtype}, but a tuple is up to 16 bytes of f16, bf16 or "
            "float32 for 'add', or 4 or 8 f16 or bf16 for 'min' and 'max'"
        )
    if value.width > 1 and address.space in ("shared", "remote"):
        raise Invalid(f"{value.count} {value.dtype} at once need an address in global memory")
    return get_float_suffix(value)


def _make_atomic(
    op: str, order: str, old: Operand | None, address: Operand, value: Operand, cache_hint: Operand | None
) -> Asm:
    type_suffix = _get_type_suffix(op, address, value)
    if value.width > 1 or cache_hint:
        address = replace(address, space="global")
    needs_cas_if_remote = value.count or (value.nbytes == 8 and op not in ("add", "exch"))
    if needs_cas_if_remote and address.space in ("remote", "generic"):
        return _make_cas_loop(op + type_suffix, order, old, address, value)
    options = suffix("noftz", value.dtype in _HALVES) + suffix("L2::cache_hint", cache_hint)
    opcode = f"{'atom' if old else 'red'}.{order}{address.ss}.{op}{options}{type_suffix}"
    operands = f"{old}, " * bool(old) + f"[{address}], {value}{trailing(cache_hint)}"
    return asm(f"{opcode} {operands}", old, inputs=(address,), isa="8.1" if value.width > 1 else "")


def _make_cas_loop(operation: str, order: str, old: Operand | None, address: Operand, value: Operand) -> Asm:
    """Emulate an atomic that ptxas compiles to a non-atomic load and store in remote shared memory."""
    bits, space = value.bits, address.ss
    before = (
        f".reg {bits} expected, desired, actual; .reg .pred failed;"
        f"ld.volatile{space}{bits} actual, [{address}];"
        f"RETRY: mov{bits} expected, actual; {operation} desired, expected, {value};"
    )
    after = f"setp.ne{bits} failed, actual, expected; @failed bra RETRY;"
    after += f"mov{bits} {old}, actual;" if old else ""
    text = f"atom.{order}{space}.cas{bits} actual, [{address}], expected, desired"
    return asm(text, old, before=before, after=after)


@instruction("7.8")
def atom(
    op: Reduction | Literal["exch"],
    address: AtomicAddress,
    value: Operands,
    *,
    sem: Ordering = "relaxed",
    scope: Scope = "sys",
    cache_hint: Annotated[CachePolicy, IN_GLOBAL] = None,
) -> Numbers:
    """Atomically apply `op` with `value` to `address`, and return the old value.

    A tuple is atomic per element. "add" takes 32-bit and 64-bit integers and floats, "inc" and "dec"
    `uint32`, "exch" any 32-bit or 64-bit type, and the others integers. In global memory, "add" flushes
    subnormal `float32` to zero.
    """
    return _make_atomic(
        op, f"{sem}.{scope}", result("old", value.dtype, value.count), address, value, cache_hint
    )


@instruction("7.8")
def atom_cas(
    address: Annotated[Any, Address(*_SPACES, dtypes=(*_NUMBERS, u16, s16))],
    compare: ScalarOperand,
    value: ScalarOperand,
    *,
    sem: Ordering = "relaxed",
    scope: Scope = "sys",
) -> Numbers:
    """Compare and swap: store `value` if `address` has the bits of `compare`. Return the old value."""
    old = result("old", value.dtype)
    return asm(f"atom.{sem}.{scope}{address.ss}.cas{value.bits} {old}, [{address}], {compare}, {value}", old)


@instruction("7.8")
def red(
    op: Reduction,
    address: AtomicAddress,
    value: Operands,
    *,
    sem: Literal["relaxed", "release"] = "relaxed",
    scope: Scope = "sys",
    cache_hint: Annotated[CachePolicy, IN_GLOBAL] = None,
) -> None:
    """As `atom`, but without a result, so the thread does not wait for it."""
    return _make_atomic(op, f"{sem}.{scope}", None, address, value, cache_hint)
