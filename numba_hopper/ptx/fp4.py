"""Conversions between `float32` and packed fp4 (e2m1), whose magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6.

The first element is in the low four bits.
"""

from typing import Annotated, Any

from numba_hopper.isa.declarations import instruction
from numba_hopper.isa.forms import asm, result, suffix
from numba_hopper.isa.kinds import Value
from numba_hopper.isa.scalars import f32, get_unsigned_dtype, u8, u16, u32
from numba_hopper.isa.targets import BLACKWELL
from numba_hopper.isa.value_types import Integer, Numbers
from numba_hopper.ptx.register_arrays import ValueOrArray

_BYTES = "{b0, b1, b2, b3}"


@instruction("8.6", BLACKWELL)
def cvt_to_fp4(values: Annotated[Any, ValueOrArray(f32, counts=(2, 4, 8))], *, relu: bool = False) -> Integer:
    """Round 2, 4 or 8 floats to nearest even, and return them packed in a `uint8`, `uint16` or `uint32`.

    Magnitudes saturate at 6, and NaN converts to 6. `relu` clamps negative results to 0.
    """
    out = result("out", get_unsigned_dtype(values.width // 2))
    opcode = f"cvt.rn.satfinite{suffix('relu', relu)}.e2m1x2.f32"
    first, *others = (
        f"{opcode} b{i}, {values.register(2 * i + 1)}, {values.register(2 * i)}" for i in range(out.nbytes)
    )
    pack = {1: f"cvt.u16.u8 {out}, b0", 2: f"mov.b16 {out}, {{b0, b1}}", 4: f"mov.b32 {out}, {_BYTES}"}
    after = "".join(f"{statement};" for statement in (*others, pack[out.nbytes]))
    return asm(first, out, pure=True, before=".reg .b8 b<4>;", after=after)


@instruction("8.6", BLACKWELL)
def cvt_from_fp4(packed: Annotated[Any, Value((u8, u16, u32))]) -> Numbers:
    """Return the 2, 4 or 8 elements of a `uint8`, `uint16` or `uint32`, as a tuple of `float32`."""
    out = result("out", f32, 2 * packed.nbytes)
    unpack = {1: "cvt.u8.u16 b0", 2: "mov.b16 {b0, b1}", 4: f"mov.b32 {_BYTES}"}
    before = f".reg .b8 b<4>; .reg .b16 h0, h1; .reg .b32 pair; {unpack[packed.nbytes]}, {packed};"
    statements = []
    for i in range(packed.nbytes):
        statements += [f"cvt.rn.f16x2.e2m1x2 pair, b{i}", "mov.b32 {h0, h1}, pair"]
        statements += [f"cvt.f32.f16 {out.register(2 * i + half)}, h{half}" for half in (0, 1)]
    after = "".join(f"{statement};" for statement in statements[1:])
    return asm(statements[0], out, pure=True, before=before, after=after)
