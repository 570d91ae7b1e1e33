"""Fast approximations, and packed arithmetic on pairs of floats.

An operand is a float, or a tuple of two that one instruction processes. The result has the type of the first
operand, except that `float64`, the type of a Python float, is converted to `float32`. `ftz` flushes subnormal
`float32` inputs and results to zero, which saves the approximations a few instructions.
"""

from dataclasses import replace
from typing import Annotated, Any, Literal

from numba_hopper.errors import Invalid
from numba_hopper.isa.arguments import Argument
from numba_hopper.isa.declarations import instruction
from numba_hopper.isa.forms import Asm, Operand, asm, result, suffix, trailing
from numba_hopper.isa.kinds import Bound, DependentKind, Requires, Value
from numba_hopper.isa.scalars import bf16, f16, f32, f64
from numba_hopper.isa.targets import SM_100_UP
from numba_hopper.isa.value_types import Numbers


class _Float(Value):
    def accept(self, name: str, argument: Argument, bound: Bound) -> Operand:
        operand = super().accept(name, argument, bound)
        return replace(operand, dtype=f32) if operand.dtype == f64 else operand


_REQUIRES_F32 = Requires("float32 operands", lambda bound: bound["a"].dtype == f32)

type F32 = Annotated[Any, Value(f32)]
type FloatOrPair = Annotated[Any, _Float((f32, f64, f16, bf16), counts=(None, 2))]
type SameAsA = Annotated[Any, DependentKind(lambda bound: Value("a", counts=(bound["a"].count,)))]
type Ftz = Annotated[bool, _REQUIRES_F32]
type Rounding = Annotated[Literal["rn", "rz", "rm", "rp"], _REQUIRES_F32]


def _make_float_op(name: str, a: Operand, *rest: Operand | None, **requirements: Any) -> Asm:
    if a.count and a.dtype == f32:
        raise Invalid("a is a pair of float32, which only add, sub, mul and fma take; make two calls")
    out = result("out", a.dtype, a.count)
    return asm(
        f"{name}.{a.type}{'x2' if a.count else ''} {out}, {a}{trailing(*rest)}",
        out,
        pure=True,
        **requirements,
    )


def _make_rounded_op(name: str, rounding: str, ftz: bool, a: Operand, *rest: Operand) -> Asm:
    name = f"{name}.{rounding}{suffix('ftz', ftz)}"
    if not (a.count and a.dtype == f32):
        return _make_float_op(name, a, *rest)
    out, names = result("out", f32, 2), ", ".join(["out", "a", *(each.name for each in rest)])
    before = f".reg .b64 {names};" + "".join(f"mov.b64 {each.name}, {each};" for each in (a, *rest))
    after = f"mov.b64 {out}, out;"
    return asm(
        f"{name}.f32x2 {names}", out, pure=True, before=before, after=after, isa="8.6", targets=SM_100_UP
    )


def _make_min_max(name: str, a: Operand, b: Operand, c: Operand | None, nan: bool) -> Asm:
    requirements = {"isa": "8.8", "targets": SM_100_UP} if c else {}
    return _make_float_op(name + suffix("NaN", nan), a, b, c, **requirements)


@instruction("7.8")
def ex2_approx(a: FloatOrPair, *, ftz: Ftz = False) -> Numbers:
    """Return `2 ** a`, within 2 ulp. bf16 always flushes subnormals."""
    return _make_float_op(f"ex2.approx{suffix('ftz', ftz or a.dtype == bf16)}", a)


@instruction("7.8")
def tanh_approx(a: FloatOrPair) -> Numbers:
    """Return `tanh(a)`, with a relative error of 2**-11 in `float32`."""
    return _make_float_op("tanh.approx", a)


@instruction("7.8")
def lg2_approx(a: F32, *, ftz: bool = False) -> Numbers:
    """Return `log2(a)`, with an error of 2**-22: absolute from 0.5 to 2, and relative elsewhere."""
    return _make_float_op(f"lg2.approx{suffix('ftz', ftz)}", a)


@instruction("7.8")
def rcp_approx(a: F32, *, ftz: bool = False) -> Numbers:
    """Return `1 / a`, within 1 ulp."""
    return _make_float_op(f"rcp.approx{suffix('ftz', ftz)}", a)


@instruction("7.8")
def rsqrt_approx(a: F32, *, ftz: bool = False) -> Numbers:
    """Return `1 / sqrt(a)`, with a relative error of 2**-22.9."""
    return _make_float_op(f"rsqrt.approx{suffix('ftz', ftz)}", a)


@instruction("7.8")
def sqrt_approx(a: F32, *, ftz: bool = False) -> Numbers:
    """Return `sqrt(a)`, with a relative error of 2**-23."""
    return _make_float_op(f"sqrt.approx{suffix('ftz', ftz)}", a)


@instruction("7.8")
def max(
    a: FloatOrPair, b: SameAsA, c: Annotated[SameAsA, _REQUIRES_F32] = None, *, nan: bool = False
) -> Numbers:
    """Return the maximum, in one instruction. NaN propagates only if `nan`. `c` needs Blackwell."""
    return _make_min_max("max", a, b, c, nan)


@instruction("7.8")
def min(
    a: FloatOrPair, b: SameAsA, c: Annotated[SameAsA, _REQUIRES_F32] = None, *, nan: bool = False
) -> Numbers:
    """Return the minimum, in one instruction. NaN propagates only if `nan`. `c` needs Blackwell."""
    return _make_min_max("min", a, b, c, nan)


@instruction("7.8")
def add(a: FloatOrPair, b: SameAsA, *, rounding: Rounding = "rn", ftz: Ftz = False) -> Numbers:
    """Return `a + b`, never contracted into an FMA. Pairs of `float32` need Blackwell."""
    return _make_rounded_op("add", rounding, ftz, a, b)


@instruction("7.8")
def sub(a: FloatOrPair, b: SameAsA, *, rounding: Rounding = "rn", ftz: Ftz = False) -> Numbers:
    """Return `a - b`. Otherwise as `add`."""
    return _make_rounded_op("sub", rounding, ftz, a, b)


@instruction("7.8")
def mul(a: FloatOrPair, b: SameAsA, *, rounding: Rounding = "rn", ftz: Ftz = False) -> Numbers:
    """Return `a * b`. Otherwise as `add`."""
    return _make_rounded_op("mul", rounding, ftz, a, b)


@instruction("7.8")
def fma(a: FloatOrPair, b: SameAsA, c: SameAsA, *, rounding: Rounding = "rn", ftz: Ftz = False) -> Numbers:
    """Return `a * b + c`, rounded once. Pairs of `float32` need Blackwell."""
    return _make_rounded_op("fma", rounding, ftz, a, b, c)
