"""Conversions between `float32` and f16, bf16, fp8 or 8-bit integers, of scalars, pairs or vectors."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from numba_hopper.errors import Invalid
from numba_hopper.isa.declarations import instruction
from numba_hopper.isa.forms import Asm, Operand, asm, result, suffix
from numba_hopper.isa.kinds import Choice, Value
from numba_hopper.isa.scalars import PTX_NAMES, DType, bf16, e4m3, e5m2, f16, f32, f64, s8, s32, u8, u16, u32
from numba_hopper.isa.value_types import Numbers
from numba_hopper.ptx.register_arrays import ValueOrArray

NARROW_FLOATS = (f16, bf16, e4m3, e5m2)

type Source = Annotated[Any, ValueOrArray((f32, f64, *NARROW_FLOATS, s32), counts=(None, 2, 4, 8, 16, 32))]
type TargetType = Annotated[Any, Choice(f32, *NARROW_FLOATS, s8, u8)]


@instruction("7.8")
def cvt(value: Source, dtype: TargetType, *, relu: bool = False, satfinite: bool = False) -> Numbers:
    """Convert to or from f16, bf16 or fp8, or to `int8` or `uint8`, rounding to nearest even.

    `value` is a float or an `int32`, or a tuple or register array of 2, 4, 8, 16 or 32 of them, which are
    converted two per instruction. A narrowed pair is returned packed in a `uint32` (`uint16` for 8-bit
    types), the first element in the low bits; to unpack it, convert `ptx.bitcast(word, narrow_type)` to
    `float32`. A longer vector is returned as a tuple of `dtype`.

    `relu` clamps negative results to 0. `satfinite` saturates to the largest finite value, which conversion
    to an 8-bit type always does. NaN converts to the integer 0.
    """
    if dtype in (s8, u8):
        if relu:
            raise Invalid(f"relu applies only to a float dtype, not {dtype}; use max(value, 0)")
        return _saturate(value if value.dtype == s32 else replace(value, dtype=f32), dtype)
    if dtype != f32:
        return _narrow(replace(value, dtype=f32), dtype, suffix("relu", relu), satfinite)
    if value.dtype not in NARROW_FLOATS:
        raise Invalid(
            f"value is {value.dtype} and dtype is float32, but one of them must be narrow; use np.float32()"
        )
    if relu or satfinite:
        raise Invalid("relu and satfinite apply only when converting from float32")
    return _widen_vector(value) if (value.count or 1) > 2 else _widen(value)


@instruction("7.8")
def cvt_tf32(value: Annotated[Any, Value(f32)], *, rounding: Literal["rn", "rna", "rz"] = "rn") -> Numbers:
    """Round to the 10 mantissa bits of tf32, as a `float32`. Tensor cores truncate an unrounded input."""
    out = result("out", f32)
    text = f"cvt.{rounding}.tf32.f32 bits, {value}"
    return asm(text, out, pure=True, before=".reg .b32 bits;", after=f"mov.b32 {out}, bits;")


def _make_sequence(statements: list[str], opcode: str, out: Operand, value: Operand, isa: str = "") -> Asm:
    """Return the form of several statements, named after the first that starts with `opcode`."""
    index = next(i for i, statement in enumerate(statements) if statement.startswith(opcode))
    before, after = ("".join(f"{s};" for s in part) for part in (statements[:index], statements[index + 1 :]))
    return asm(statements[index], out, pure=True, before=before, after=after, inputs=(value,), isa=isa)


def _narrow(value: Operand, dtype: DType, relu: str, satfinite: bool) -> Asm:
    fp8 = dtype.itemsize == 1
    clamps = ".satfinite" + relu if fp8 else relu + suffix("satfinite", satfinite)
    opcode = f"cvt.rn{clamps}.{PTX_NAMES[dtype]}{'x2' if value.count or fp8 else ''}.f32"
    isa = "8.1" if satfinite else ""
    if value.width <= 2:
        out = result("out", (u16 if fp8 else u32) if value.count else dtype)
        high = f"{value.register(1)}, " if value.count else "0f00000000, " if fp8 else ""
        return asm(f"{opcode} {out}, {high}{value.register(0)}", out, pure=True, inputs=(value,), isa=isa)
    out, statements = result("out", dtype, value.count), [".reg .b16 h0, h1"] * fp8
    for pair in range(value.width // 2):
        target = f"h{pair % 2}" if fp8 else out.register(pair)
        statements.append(f"{opcode} {target}, {value.register(2 * pair + 1)}, {value.register(2 * pair)}")
        if fp8 and pair % 2:
            statements.append(f"mov.b32 {out.register(pair // 2)}, {{h0, h1}}")
    return _make_sequence(statements, opcode, out, value, isa)


def _saturate(value: Operand, dtype: DType) -> Asm:
    rounding = suffix("rni", value.dtype == f32)
    if not value.count:
        out = result("out", dtype)
        return asm(
            f"cvt{rounding}.sat.{out.type}.{value.type} {out}, {value}", out, pure=True, inputs=(value,)
        )
    out = result("out", u16) if value.count == 2 else result("out", dtype, value.count)
    opcode, statements = f"cvt.pack.sat.{PTX_NAMES[dtype]}.s32.b32", [".reg .b32 low, high, word"]
    for index in range(out.width):
        previous = "0"  # `cvt.pack` shifts it left by 16 bits, so the upper pair comes first
        for first in reversed(range(4 * index, min(4 * index + 4, value.count), 2)):
            low, high = value.register(first), value.register(first + 1)
            if rounding:
                statements += [f"cvt.rni.s32.f32 low, {low}", f"cvt.rni.s32.f32 high, {high}"]
                low, high = "low", "high"
            statements.append(f"{opcode} word, {high}, {low}, {previous}")
            previous = "word"
        statements.append(f"{'cvt.u16.u32' if value.count == 2 else 'mov.b32'} {out.register(index)}, word")
    return _make_sequence(statements, opcode, out, value)


def _widen(value: Operand) -> Asm:
    out = result("out", f32, value.count)
    fp8 = value.dtype.itemsize == 1
    if not (fp8 or value.count):
        return asm(f"cvt.f32.{value.type} {out}, {value}", out, pure=True)
    half = "f16" if fp8 else value.type
    halves = "".join(f"cvt.f32.{half} {out.register(i)}, h{i};" for i in range(out.width))
    if fp8:
        after = "mov.b32 {h0, h1}, pair;" + halves
        before = ".reg .b16 h0, h1; .reg .b32 pair;"
        return asm(f"cvt.rn.f16x2.{value.type}x2 pair, {value}", out, pure=True, before=before, after=after)
    before = f".reg .b16 h0, h1; mov.b32 {{h0, h1}}, {value}; cvt.f32.{half} {out.register(0)}, h0;"
    return asm(f"cvt.f32.{half} {out.register(1)}, h1", out, pure=True, before=before)


def _widen_vector(value: Operand) -> Asm:
    out, fp8 = result("out", f32, value.count), value.dtype.itemsize == 1
    statements = [".reg .b16 h0, h1, bytes0, bytes1", ".reg .b32 pair"]
    for pair in range(out.width // 2):
        if fp8:
            statements.append(f"mov.b32 {{bytes0, bytes1}}, {value.register(pair // 2)}")
            statements.append(f"cvt.rn.f16x2.{value.type}x2 pair, bytes{pair % 2}")
        statements.append(f"mov.b32 {{h0, h1}}, {'pair' if fp8 else value.register(pair)}")
        statements += [
            f"cvt.f32.{'f16' if fp8 else value.type} {out.register(2 * pair + i)}, h{i}" for i in (0, 1)
        ]
    return _make_sequence(statements, "cvt", out, value)
