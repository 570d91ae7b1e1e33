"""Builtins and mathematical functions, with the types that Numba gives them."""

import functools
import math
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from numba_hopper.sim.core.errors import Uncompilable, Unmodelled
from numba_hopper.sim.core.numbers import (
    INTERNED_INTEGERS,
    Bool,
    Complex64,
    Complex128,
    Float32,
    Float64,
    Int32,
    Int64,
    KernelValue,
    Number,
    NumberType,
    UInt32,
    UInt64,
    Undefined,
    get_number_type,
    to_runtime_number,
    unbox,
)
from numba_hopper.sim.core.operators import get_common_float_type, unify_types
from numba_hopper.sim.memory.arrays import Array


def mark_pure[F](function: F) -> F:
    """Mark a function of numbers, which type inference may call on examples to find the result's type."""
    vars(function)["is_pure"] = True
    return function


def make_typed_function(
    function: Callable[..., Any], inputs: Sequence[NumberType], results: Sequence[NumberType]
) -> Callable[..., KernelValue]:
    """Wrap a function of Python numbers that has one signature."""

    def call(*values: KernelValue) -> KernelValue:
        if len(values) != len(inputs):
            raise Uncompilable(f"the function takes {len(inputs)} arguments, but got {len(values)}")
        outcome = function(*(each.fit(unbox(value)) for each, value in zip(inputs, values, strict=True)))
        return results[0](outcome) if len(results) == 1 else tuple(map(operator.call, results, outcome))

    return mark_pure(call)


def get_range_type(*bounds: KernelValue) -> NumberType:
    """Return the type of a `range`'s numbers."""
    number_types = set(map(type, bounds))
    return Int32 if number_types == {Int32} else UInt64 if number_types <= {UInt32, UInt64} else Int64


def _range(*bounds: KernelValue) -> Iterable[KernelValue]:
    indices, number_type = range(*bounds), get_range_type(*bounds)
    if number_type is not Int64:
        return map(number_type.box, indices)
    small = min(indices.start, indices.stop) >= 0 and max(indices.start, indices.stop) < len(
        INTERNED_INTEGERS
    )
    return map(INTERNED_INTEGERS.__getitem__ if small else Int64.box, indices)


def _make_min_max(compare: Callable[[Any, Any], bool]) -> Callable[..., Any]:
    def pick(best: KernelValue, other: KernelValue) -> KernelValue:
        if type(best) is Undefined or type(other) is Undefined:
            return best + other
        x, y = unbox(best), unbox(other)
        chosen = other if compare(y, x) or x != x else best
        if type(best) is type(other) or not (isinstance(best, Number) or isinstance(other, Number)):
            return chosen
        return unify_types(get_number_type(best), get_number_type(other))(chosen)

    return lambda *values: functools.reduce(pick, values if len(values) > 1 else values[0])


def _int(value: KernelValue = 0) -> KernelValue:
    if not isinstance(value, Number):
        return int(value)
    return value if value.kind in "iu" else Int64(value)


def _float(value: KernelValue = 0.0) -> KernelValue:
    if not isinstance(value, Number):
        return float(value)
    return value if value.kind == "f" else Float64(value)


def _round(value: KernelValue, digits: KernelValue = None) -> KernelValue:
    if digits is None:
        return Int64(float(np.rint(unbox(value))))
    return get_number_type(value)(round(unbox(value), operator.index(digits)))


@mark_pure
def _complex(real: KernelValue = 0.0, imag: KernelValue = None) -> KernelValue:
    parts = (real,) if imag is None else (real, imag)
    if not any(isinstance(part, Number) for part in parts):
        return complex(*parts)
    is_single = all(type(part) in (Float32, Complex64) for part in parts)
    return (Complex64 if is_single else Complex128)(*parts)


def _isinstance(value: KernelValue, classes: Any) -> bool:
    """Compare as Numba does, for which `int` means int64 alone."""
    python_types = {_int: Int64, _float: Float64, _complex: Complex128, BUILTINS["bool"]: Bool}
    expected: Any = tuple(
        python_types.get(each, each) for each in (classes if isinstance(classes, tuple) else (classes,))
    )
    if not all(isinstance(each, type) for each in expected):
        raise Unmodelled(f"isinstance with {classes}")
    return isinstance(
        to_runtime_number(value) if isinstance(value, int | float | complex) else value, expected
    )


def _len(value: KernelValue) -> KernelValue:
    if isinstance(value, Iterator):
        raise Unmodelled("len of a range")
    return value.shape[0] if isinstance(value, Array) else len(value)


def _print(*values: Any) -> None:
    """Print as a GPU does, a line at a time."""
    words = (f"{unbox(each):f}" if getattr(each, "kind", "") == "f" else str(each) for each in values)
    sys.stdout.write(" ".join(words) + "\n")


BUILTINS: dict[str, Any] = {
    "bool": lambda value=False: Bool(value) if isinstance(value, Number) else bool(value),
    "complex": _complex,
    "float": _float,
    "int": _int,
    "isinstance": _isinstance,
    "len": _len,
    "max": _make_min_max(operator.gt),
    "min": _make_min_max(operator.lt),
    "print": _print,
    "range": _range,
    "round": _round,
}


def _get_float_type(values: Iterable[Any], keeps_half: bool) -> NumberType:
    number_types = [get_number_type(value) for value in values]
    number_type = functools.reduce(
        get_common_float_type, [each if each.kind == "f" else Float64 for each in number_types]
    )
    return (
        number_type if number_type.itemsize > 2 or (keeps_half and number_type.name == "float16") else Float32
    )


def make_float_function(
    function: Any, fallback: Any = None, keeps_half: bool = False, number_type: NumberType | None = None
) -> Any:
    """Wrap a function of floats. Where Python's raises, NumPy's `fallback` returns infinity or NaN."""

    def call(*values: Any) -> KernelValue:
        for value in values:
            if type(value) is Undefined:
                return value
        result = number_type or (
            Float32
            if values[1:] == () and type(values[0]) is Float32
            else _get_float_type(values, keeps_half)
        )
        inputs = [
            float(unbox(value)) if number_type is None else number_type.fit(unbox(value)) for value in values
        ]
        try:
            outcome = function(*inputs)
        except (ArithmeticError, ValueError):
            outcome = fallback(*map(np.float64, inputs)) if fallback else math.nan
        return result.box(result.fit(float(outcome)))

    call.float_implementation = function, number_type  # type: ignore[attr-defined]  # for `vectorized`
    return mark_pure(call)


def _make_rounding_function(name: str) -> Callable[[Any], Any]:
    on_floats = make_float_function(getattr(np, name), keeps_half=True)
    return lambda value: on_floats(value) if isinstance(value, Number) else getattr(math, name)(value)


def _pow(base: KernelValue, exponent: KernelValue) -> KernelValue:
    return make_float_function(np.power)(base, Float32(exponent) if type(exponent) is Int32 else exponent)


def _frexp(value: KernelValue) -> tuple[KernelValue, KernelValue]:
    fraction, exponent = math.frexp(unbox(value))
    return _get_float_type((value,), False)(fraction), Int32(exponent)


def _modf(value: KernelValue) -> tuple[KernelValue, ...]:
    return tuple(map(_get_float_type((value,), False), math.modf(unbox(value))))


def _nextafter(x: KernelValue, y: KernelValue) -> KernelValue:
    number_type = _get_float_type((x, y), False)
    return number_type(
        float(np.nextafter(number_type.dtype.type(unbox(x)), number_type.dtype.type(unbox(y))))
    )


def make_predicate(function: Callable[[Any], bool]) -> Callable[[Any], Any]:
    return lambda value: Bool(function(unbox(value)))


_KEEP_HALF = ("sin", "cos", "sqrt", "log", "log2", "log10", "exp", "exp2", "fabs")
_WIDEN_HALF = (
    *(
        "acos",
        "acosh",
        "asin",
        "asinh",
        "atan",
        "atan2",
        "atanh",
        "cosh",
        "sinh",
        "tan",
        "tanh",
        "expm1",
        "log1p",
    ),
    *("copysign", "degrees", "radians", "fmod", "hypot", "erf", "erfc", "gamma", "lgamma"),
)
REAL_FUNCTIONS = _KEEP_HALF + _WIDEN_HALF

MATH: dict[str, Any] = {
    **{
        name: make_float_function(getattr(math, name), getattr(np, name, None), name in _KEEP_HALF)
        for name in REAL_FUNCTIONS
    },
    **{name: _make_rounding_function(name) for name in ("ceil", "floor", "trunc")},
    **{name: make_predicate(getattr(math, name)) for name in ("isfinite", "isinf", "isnan")},
    "frexp": _frexp,
    "ldexp": lambda x, n: _get_float_type((x,), False)(float(np.ldexp(float(unbox(x)), operator.index(n)))),
    "modf": _modf,
    "nextafter": _nextafter,
    "pow": _pow,
    "prod": math.prod,
    "remainder": make_float_function(math.remainder),
}


@mark_pure
def fma(a: KernelValue, b: KernelValue, c: KernelValue) -> KernelValue:
    """Return `a * b + c`, rounded once."""
    return make_float_function(compute_fma, lambda x, y, z: x * y + z)(a, b, c)


def compute_fma(a: float, b: float, c: float) -> float:
    (p, q), (r, s), (t, u) = a.as_integer_ratio(), b.as_integer_ratio(), c.as_integer_ratio()
    return (p * r * u + t * q * s) / (q * s * u) or a * b + c


cbrt = make_float_function(math.cbrt)


def _get_bits(value: KernelValue) -> tuple[int, int]:
    width = 8 * get_number_type(value).itemsize
    return operator.index(value) % 2**width, width


@mark_pure
def popc(value: KernelValue) -> KernelValue:
    return get_number_type(value)(_get_bits(value)[0].bit_count())


@mark_pure
def clz(value: KernelValue) -> KernelValue:
    bits, width = _get_bits(value)
    return get_number_type(value)(width - bits.bit_length())


@mark_pure
def brev(value: KernelValue) -> KernelValue:
    bits, width = _get_bits(value)
    return _get_unsigned_type(width)(int(f"{bits:0{width}b}"[::-1], 2))


@mark_pure
def ffs(value: KernelValue) -> KernelValue:
    bits, _ = _get_bits(value)
    return _get_unsigned_type(32)((bits & -bits).bit_length())


def _get_unsigned_type(width: int) -> NumberType:
    return UInt64 if width == 64 else UInt32


@mark_pure
def selp(test: KernelValue, a: KernelValue, b: KernelValue) -> KernelValue:
    return to_runtime_number(a if test else b)
