"""Arithmetic on vectors: NumPy arrays with one number for each lane of a batch.

A uniform value stays what a single thread would hold. The elements of inactive lanes are arbitrary. Vectors
are never modified.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from numba_hopper.isa.scalars import PTX_NAMES
from numba_hopper.sim.core.numbers import (
    NUMBER_TYPES,
    Bool,
    Float32,
    Float64,
    NumberType,
    get_number_type,
    unbox,
)
from numba_hopper.sim.cuda_api.functions import BUILTINS
from numba_hopper.sim.vectorized.lanes import FallbackRequired, Lanes, require

Vector = np.ndarray

ELEMENT_TYPES = frozenset(NUMBER_TYPES[dtype] for dtype in PTX_NAMES)
"""The number types that a vector can have."""

SCALAR_TYPES = ELEMENT_TYPES | {int, float, bool}
_RULE_ERRORS = (FallbackRequired, ArithmeticError, TypeError, ValueError)
_EXACT_IN_FLOAT32 = (operator.add, operator.sub, operator.mul, operator.truediv)


def get_lane_value(value: Any, lane: int = 0) -> Any:
    """Return one thread's value of a vector or a uniform number."""
    if type(value) is not Vector:
        return value
    number_type = NUMBER_TYPES[value.dtype]
    return number_type.box(number_type.unpack(value[lane : lane + 1].tobytes(), 0)[0])


def get_element_type(value: Any) -> NumberType:
    """Return the type of a number or of a vector's numbers."""
    return NUMBER_TYPES[value.dtype] if type(value) is Vector else get_number_type(value)


def broadcast(value: Any, count: int) -> Any:
    """Return `value` as a vector of `count` elements."""
    return value if type(value) is Vector else _to_vector([value]).repeat(count)


def _to_vector(numbers: list[Any]) -> Any:
    (number_type,) = set(map(get_number_type, numbers))
    require(number_type in ELEMENT_TYPES)
    return np.frombuffer(b"".join([number_type.pack(unbox(number)) for number in numbers]), number_type.dtype)


def _convert(value: Any, number_type: NumberType) -> Any:
    """Convert `value` to `number_type` with NumPy, or fall back where NumPy would not saturate."""
    if type(value) is not Vector:
        return number_type.dtype.type(number_type.fit(unbox(value)))
    if value.dtype == number_type.dtype:
        return value
    if number_type.kind == "f":
        require(number_type.itemsize > 1)
        value = value.astype(np.float64, copy=False)
        value = value if number_type is Float64 else value.astype(np.float32)
    elif number_type is not Bool and NUMBER_TYPES[value.dtype].kind == "f":
        value, limits = value.astype(np.float64), np.iinfo(number_type.dtype)
        require(limits.min <= value.min() and value.max() < limits.max)
    return value.astype(number_type.dtype, copy=False)


def _make_arithmetic_rule(operation: Callable[..., Any]) -> Callable[..., Any]:
    def compute(number_type: NumberType, *values: Any) -> Any:
        is_exact = number_type is Float32 and operation in _EXACT_IN_FLOAT32
        operand_type = Float64 if number_type.kind == "f" and not is_exact else number_type
        return operation(*[_convert(value, operand_type) for value in values])

    return compute


def _make_comparison_rule(operation: Callable[..., Any]) -> Callable[..., Any]:
    def compare(number_type: NumberType, *values: Any) -> Any:
        floats = any(get_element_type(value).kind == "f" for value in values)
        return operation(
            *(_convert(value, Float64 if floats else get_element_type(value)) for value in values)
        )

    return compare


def _make_min_max_rule(compare: Callable[..., Any]) -> Callable[..., Any]:
    def pick(best: Any, other: Any) -> Any:
        return np.where(compare(other, best) | (best != best), other, best)

    return _make_arithmetic_rule(lambda *values: functools.reduce(pick, values))


def _make_elementwise_rule(function: Callable[..., float], inputs: NumberType | None) -> Callable[..., Any]:
    """Apply Python's own float function per element, since NumPy's can differ in the last bit."""

    def compute(number_type: NumberType, *values: Any) -> Any:
        require(number_type.kind == "f")
        columns = np.broadcast_arrays(*(_convert(value, inputs or Float64) for value in values))
        return np.fromiter(map(function, *(column.tolist() for column in columns)), np.float64)

    return compute


def _identity(number_type: NumberType, value: Any) -> Any:
    return value


def _make_operator_rules(names: str, rule: Callable[[Any], Any]) -> dict[Any, Callable[..., Any]]:
    return {getattr(operator, name): rule(getattr(operator, name)) for name in names.split()}


# Each takes the type of the result and the arguments, and gives numbers that are still to be converted.
RULES: dict[Any, Callable[..., Any]] = {
    **_make_operator_rules(
        "add sub mul truediv floordiv mod and_ or_ xor lshift rshift", _make_arithmetic_rule
    ),
    **_make_operator_rules("lt le gt ge eq ne", _make_comparison_rule),
    **_make_operator_rules("pos neg invert", lambda operation: lambda number_type, value: operation(value)),
    **dict.fromkeys((bool, *map(BUILTINS.get, ("bool", "float", "int")), *ELEMENT_TYPES), _identity),
    operator.not_: lambda number_type, value: ~_convert(value, Bool),
    operator.pow: _make_elementwise_rule(math.pow, None),
    abs: lambda number_type, value: abs(value),
    BUILTINS["max"]: _make_min_max_rule(operator.gt),
    BUILTINS["min"]: _make_min_max_rule(operator.lt),
}


_RESOLVED: dict[tuple[Any, ...], tuple[NumberType, Callable[..., Any] | None, bool]] = {}


def _resolve_rule(function: Any, values: tuple[Any, ...], lane: int) -> tuple[NumberType, Any, bool]:
    """Return the result type, the rule if any, and whether it is cheap enough to run on inactive lanes."""
    key = (
        function,
        *[
            value.dtype if type(value) is Vector else type(value) if type(value) is not int else value < 2**63
            for value in values
        ],
    )
    if resolved := _RESOLVED.get(key):
        return resolved
    require(all(type(value) is Vector or type(value) in SCALAR_TYPES for value in values))
    number_type = get_number_type(function(*[get_lane_value(value, lane) for value in values]))
    require(number_type in ELEMENT_TYPES)
    if number_type.kind == "f" and number_type.itemsize == 1:  # fp8 saturates
        return number_type, None, False
    if hasattr(function, "float_implementation"):
        return number_type, _make_elementwise_rule(*function.float_implementation), False
    if function not in RULES:
        return number_type, None, False
    resolved = number_type, RULES[function], function is not operator.pow
    if len(values) <= 2:  # the type of `max(1, 2.0, x)` depends on the constants
        _RESOLVED[key] = resolved
    return resolved


def apply(function: Any, *values: Any, lanes: Lanes | None = None) -> Any:
    """Apply a pure function in `lanes`, or in all. Result types come from the scalar engine's arithmetic.

    NaN results, and functions without a rule, are computed per lane.
    """
    if Vector not in map(type, values):
        return function(*values)
    number_type, rule, is_cheap = _resolve_rule(function, values, lanes.first if lanes else 0)
    if rule is _identity and values[0].dtype == number_type.dtype:
        return values[0]
    if is_cheap:
        try:
            result = _convert(rule(number_type, *values), number_type)
            if number_type.kind != "f" or not np.count_nonzero(np.isnan(result)):
                return result
        except _RULE_ERRORS:
            pass
    if lanes is None:
        return _apply_to_all(function, values, number_type, rule)
    active = tuple(value[lanes.selection] if type(value) is Vector else value for value in values)
    return lanes.expand(_apply_to_all(function, active, number_type, rule))


def _apply_to_all(function: Any, values: tuple[Any, ...], number_type: NumberType, rule: Any) -> Any:
    def apply_per_lane(lanes: Iterable[int]) -> Any:
        return _to_vector([function(*[get_lane_value(value, lane) for value in values]) for lane in lanes])

    if rule:
        with contextlib.suppress(*_RULE_ERRORS):
            result = _convert(rule(number_type, *values), number_type)
            if number_type.kind == "f" and (nans := np.isnan(result).nonzero()[0].tolist()):
                result = result.copy()
                result[nans] = apply_per_lane(nans)
            return result
    return apply_per_lane(range(max(len(value) for value in values if type(value) is Vector)))
