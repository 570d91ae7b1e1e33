"""Float arithmetic. `.approx` instructions are correctly rounded here, so a GPU's last bits differ."""

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from numba_hopper import ptx
from numba_hopper.isa.forms import Form
from numba_hopper.isa.scalars import f32
from numba_hopper.sim.core.numbers import Float32, UInt32
from numba_hopper.sim.core.threads import Thread
from numba_hopper.sim.models.operands import ValueOperand
from numba_hopper.sim.models.registry import models

APPROXIMATIONS: dict[str, Callable[[Any], Any]] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sqrt": np.sqrt,
    "tanh": np.tanh,
}
OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "fma": lambda a, b, c: a * b + c,
}
MIN_NORMAL = 2.0**-126


def flush_subnormal(x: float) -> float:
    """Return the `float32` value `x`, flushed to zero if it is subnormal."""
    return math.copysign(0, x) if abs(x) < MIN_NORMAL else x


def _apply(form: Form, function: Callable[..., Any], *operands: ValueOperand) -> ValueOperand:
    """Call `function` on numbers, or on each half of pairs, leaving out operands that are None."""
    given = [operand for operand in operands if operand is not None]
    if type(given[0]) is tuple:
        return tuple(_apply(form, function, *halves) for halves in zip(*given, strict=True))
    if ".ftz" in form.opcode:
        return flush_subnormal(Float32.fit(float(function(*map(flush_subnormal, given)))))
    return float(function(*given))


@models(*(getattr(ptx, f"{name}_approx") for name in APPROXIMATIONS), ignoring="ftz")
def _approximate(thread: Thread, form: Form, a: ValueOperand) -> ValueOperand:
    with np.errstate(all="ignore"):
        return _apply(form, APPROXIMATIONS[form.opcode.partition(".")[0]], a)


@models(ptx.max, ptx.min)
def _min_max(
    thread: Thread, form: Form, a: ValueOperand, b: ValueOperand, c: ValueOperand, nan: bool
) -> ValueOperand:
    pick = max if form.opcode.startswith("max") else min

    def extreme(*values: float) -> float:
        numbers = [x for x in values if x == x]
        if nan and len(numbers) < len(values):
            return math.nan
        return pick(numbers, key=lambda x: (x, math.copysign(1, x)), default=math.nan)

    return _apply(form, extreme, a, b, c)


def _round_directed(operation: Callable[..., Any], rounding: str, values: tuple[float, ...]) -> float:
    nearest = np.float32(operation(*values))
    if not all(map(math.isfinite, values)):
        return float(nearest)
    exact = operation(*map(Fraction, values))
    upwards = rounding == "rp" or (rounding == "rz" and exact < 0)
    if float(nearest) < exact if upwards else float(nearest) > exact:
        nearest = np.nextafter(nearest, f32.type(math.inf if upwards else -math.inf))
    return float(nearest)


@models(ptx.add, ptx.sub, ptx.mul, ptx.fma, ignoring="ftz")
def _arithmetic(
    thread: Thread, form: Form, a: ValueOperand, b: ValueOperand, c: ValueOperand, rounding: str
) -> ValueOperand:
    operation = OPERATIONS[form.opcode.partition(".")[0]]
    if rounding == "rn":
        return _apply(form, operation, a, b, c)
    return _apply(form, lambda *values: _round_directed(operation, rounding, values), a, b, c)


@models(ptx.cvt_tf32)
def _cvt_tf32(thread: Thread, value: float, rounding: str) -> Any:
    (bits,) = UInt32.unpack(Float32.pack(value), 0)
    if math.isfinite(value):
        bits += {"rn": 0xFFF + (bits >> 13 & 1), "rna": 0x1000, "rz": 0}[rounding]
    return Float32.unpack(UInt32.pack(bits & ~0x1FFF), 0)[0]
