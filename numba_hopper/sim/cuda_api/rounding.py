"""Conversions and arithmetic with an explicit rounding mode: `_rn`, `_rz`, `_rd` or `_ru`."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from numba_hopper.sim.core.numbers import NumberType, PythonNumber, get_float_limits

ROUNDING_MODES: dict[str, Callable[[Any], int]] = {
    "rn": round,
    "rz": math.trunc,
    "rd": math.floor,
    "ru": math.ceil,
}


def round_exactly(value: Fraction | PythonNumber, number_type: NumberType, mode: str) -> PythonNumber:
    """Return `value` rounded once to `number_type`. An integer saturates, as in PTX's `cvt`."""
    to_integer = ROUNDING_MODES[mode]
    is_special = isinstance(value, float) and not (math.isfinite(value) and value)
    if number_type.kind != "f":
        bounds = np.iinfo(number_type.dtype)
        return number_type.fit(value) if is_special else min(max(to_integer(value), bounds.min), bounds.max)
    if is_special or not value:
        return float(value)
    limits, exact = get_float_limits(number_type.dtype), Fraction(value)
    exponent = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, limits.minexp) - limits.nmant)
    magnitude, sign = abs(to_integer(exact / unit) * unit), -1 if exact < 0 else 1
    if magnitude > float(limits.max):
        is_toward_zero = mode in ("rz", "ru" if sign < 0 else "rd")
        return sign * (float(limits.max) if is_toward_zero else math.inf)
    return sign * float(magnitude)


def _get_square_root(value: Fraction) -> Fraction:
    """Return the square root, with more bits than any rounding inspects, and a sticky bit."""
    scaled = value * 4**1200
    root = math.isqrt(math.floor(scaled))
    return Fraction(2 * root + (root * root != scaled), 2**1201)


_OPERATIONS: dict[str, tuple[Callable[..., Any], Callable[..., Any] | None]] = {
    "add": (lambda x, y: x + y, None),
    "sub": (lambda x, y: x - y, None),
    "mul": (lambda x, y: x * y, None),
    "div": (lambda x, y: x / y, None),
    "fma": (lambda x, y, z: x * y + z, None),
    "rcp": (lambda x: 1 / x, None),
    "sqrt": (_get_square_root, np.sqrt),
    "rsqrt": (lambda x: _get_square_root(1 / x), lambda x: 1 / np.sqrt(x)),
}


def make_rounded_operation(name: str, number_type: NumberType, mode: str) -> Callable[..., float]:
    """Return the IEEE 754 operation `name` on Python floats."""
    exact, on_floats = _OPERATIONS[name]

    def compute(*values: float) -> float:
        try:
            if result := exact(*map(Fraction, values)):
                return round_exactly(result, number_type, mode)
        except (ArithmeticError, ValueError):  # an infinity, a NaN, a division by 0 or a negative root
            pass
        if mode == "rd" and name in ("add", "sub", "fma"):  # an exact cancellation gives -0
            x, y, *z = values
            return -float(exact(-x, y, -z[0]) if z else exact(-x, -y))
        return float((on_floats or exact)(*map(np.float64, values)))

    return compute
