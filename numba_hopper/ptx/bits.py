"""Bit and byte manipulation on 32-bit words."""

from typing import Annotated, Any, Literal

from numba_hopper.isa.declarations import instruction
from numba_hopper.isa.forms import asm, result, suffix
from numba_hopper.isa.kinds import Immediate, Value
from numba_hopper.isa.scalars import s32, u32
from numba_hopper.isa.value_types import Integer, UInt32
from numba_hopper.ptx.operands import INTEGERS, U32, WORDS

type Bytes = Annotated[Any, Value(WORDS)]
type Overflow = Literal["clamp", "wrap"]

_WORD = result("out", u32)


@instruction("2.0")
def prmt(
    a: U32, b: U32, selector: U32, *, mode: Literal[None, "f4e", "b4e", "rc8", "ecl", "ecr", "rc16"] = None
) -> UInt32:
    """Permute bytes: each nibble of `selector` selects a byte of `a` (0 to 3) or `b` (4 to 7).

    A nibble with its top bit set replicates the byte's sign. `mode` is one of PTX's fixed patterns, indexed
    by the selector's two low bits.
    """
    return asm(f"prmt.b32{suffix(mode)} {_WORD}, {a}, {b}, {selector}", _WORD, pure=True)


@instruction("4.3")
def lop3(
    a: U32, b: U32, c: U32, table: Annotated[int, Immediate(range(256), example_values=(0x96,))]
) -> UInt32:
    """Compute any bitwise function of three words. `table` is that function of 0xF0, 0xCC and 0xAA."""
    return asm(f"lop3.b32 {_WORD}, {a}, {b}, {c}, {table}", _WORD, pure=True)


@instruction("3.1")
def shf(
    direction: Literal["l", "r"], low: U32, high: U32, amount: U32, *, mode: Overflow = "clamp"
) -> UInt32:
    """Funnel-shift the 64 bits of `high` and `low`. Return the upper word for "l", and the lower for "r".

    "clamp" limits `amount` to 32, and "wrap" takes it modulo 32.
    """
    return asm(f"shf.{direction}.{mode}.b32 {_WORD}, {low}, {high}, {amount}", _WORD, pure=True)


@instruction("2.0")
def bfind(value: Annotated[Any, Value(INTEGERS)], *, shiftamt: bool = False) -> int:
    """Return the index of the highest non-sign bit, or -1. `shiftamt` counts from the top bit."""
    position = result("position", s32)
    return asm(f"bfind{suffix('shiftamt', shiftamt)}.{value.type} {position}, {value}", position, pure=True)


@instruction("7.6")
def bmsk(start: U32, length: U32, *, mode: Overflow = "clamp") -> UInt32:
    """Return a mask of `length` bits, from bit `start` up. `mode` applies to both, as in `shf`."""
    return asm(f"bmsk.{mode}.b32 {_WORD}, {start}, {length}", _WORD, pure=True)


@instruction("5.0")
def dp4a(a: Bytes, b: Bytes, c: U32) -> Integer:
    """Return `c` plus the dot product of the four bytes of `a` and `b`, which are signed in an `int32`.

    The result is a `uint32` if both `a` and `b` are, else an `int32`.
    """
    total = result("total", u32 if a.dtype == b.dtype == u32 else s32)
    return asm(f"dp4a.{a.type}.{b.type} {total}, {a}, {b}, {c}", total, pure=True)
