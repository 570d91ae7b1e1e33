"""The operators of `numbers`, with the result types that Numba gives them. Importing it installs them."""

import array
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from numba_hopper.sim.core.errors import Uncompilable, is_debug_function_running
from numba_hopper.sim.core.numbers import (
    FALSE,
    INTERNED_INTEGERS,
    NUMBER_TYPES,
    TRUE,
    BFloat16,
    Bool,
    Complex64,
    Complex128,
    Float16,
    Float32,
    Float64,
    Int32,
    Int64,
    KernelValue,
    Number,
    NumberType,
    UInt64,
    Undefined,
    get_number_type,
    unbox,
)

type BinaryOperator = Callable[[Any, Any], Any]

_new = object.__new__
_single = array.array("f", [0])  # storing a float in it rounds to float32
_INT64_LIMIT = 2**63
_OPERANDS = (Number, int, float, complex)

# The narrow floats that an integer converts to without loss, as Numba sees it. Others need float64.
_LOSSLESS_FLOATS = {"bool": (Float16,), "int8": (Float16, BFloat16), "uint8": (BFloat16,), "int16": ()}
_BITWISE = (operator.and_, operator.or_, operator.xor)
_SHIFTS = (operator.lshift, operator.rshift)
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)


def _widen_type(number_type: NumberType) -> NumberType:
    return number_type if number_type.kind in "fc" else UInt64 if number_type.kind == "u" else Int64


def get_common_float_type(left: NumberType, right: NumberType) -> NumberType:
    """Return the type of `left + right`, where at least one is a float type."""
    if left is right:
        return left
    if left.kind != "f":
        left, right = right, left
    if left is Float64 or right is Float64 or (right.kind != "f" and right.name not in _LOSSLESS_FLOATS):
        return Float64
    return left if left in _LOSSLESS_FLOATS.get(right.name, ()) else Float32


def _get_common_complex_type(left: NumberType, right: NumberType) -> NumberType:
    components = (getattr(number_type, "component", number_type) for number_type in (left, right))
    return Complex128 if get_common_float_type(*components) is Float64 else Complex64


def unify_types(left: NumberType, right: NumberType) -> NumberType:
    """Return the type that Numba gives a variable that may have either type."""
    if "c" in (left.kind, right.kind):
        return _get_common_complex_type(left, right)
    if "f" in (left.kind, right.kind):
        return get_common_float_type(left, right)
    return NUMBER_TYPES[np.promote_types(left.dtype, right.dtype)]


def get_result_type(operation: BinaryOperator, left: NumberType, right: NumberType) -> NumberType:
    """Return the type that Numba gives the result of an operator."""
    if "c" in (left.kind, right.kind):
        if operation not in (operator.add, operator.sub, operator.mul, operator.truediv, operator.pow):
            raise Uncompilable(f"{left.name} and {right.name} have no {operation.__name__.strip('_')}")
        return _get_common_complex_type(left, right)
    floats = [number_type for number_type in (left, right) if number_type.kind == "f"]
    if floats and (
        operation in _BITWISE + _SHIFTS or any(number_type.itemsize == 1 for number_type in floats)
    ):
        raise Uncompilable(f"{left.name} and {right.name} have no {operation.__name__.strip('_')}")
    if floats:
        number_type = get_common_float_type(left, right)
        if operation is operator.pow and floats == [left] and left is not Float64:
            return Float32
        narrow = number_type.itemsize == 2 and operation in (operator.floordiv, operator.mod, operator.pow)
        return Float32 if narrow else number_type
    if operation is operator.truediv:
        return Float64
    if operation in _SHIFTS:
        return _widen_type(left)
    if operation in _BITWISE and left is right is Bool:
        return Bool
    return UInt64 if left.kind == right.kind == "u" else Int64


def _shift_left(value: int, amount: int) -> int:
    return value << amount if 0 <= amount < 64 else 0


def _power(base: int, exponent: int) -> int:
    return pow(base, abs(exponent), 2**64) if exponent >= 0 or abs(base) == 1 else 0


# Where Python would raise, or take too long.
_INTEGER_OPERATORS: dict[BinaryOperator, BinaryOperator] = {
    operator.floordiv: lambda x, y: x // y if y else 0,
    operator.mod: lambda x, y: x % y if y else 0,
    operator.lshift: _shift_left,
    operator.rshift: lambda x, y: x >> (y if y >= 0 else 64),
    operator.pow: _power,
}


def _make_float_operator(operation: BinaryOperator) -> BinaryOperator:
    def compute(x: float, y: float) -> float:
        try:
            return float(operation(x, y))
        except (ArithmeticError, TypeError):
            with np.errstate(all="ignore"):
                return float(operation(np.float64(x), np.float64(y)))

    return compute


def _make_complex_operator(operation: BinaryOperator) -> BinaryOperator:
    def compute(x: complex, y: complex) -> complex:
        try:
            return operation(complex(x), complex(y))
        except ArithmeticError:
            return complex(math.nan, math.nan) if y == 0 else complex(operation(np.complex128(x), y))

    return compute


@functools.cache
def _resolve_operator(
    operation: BinaryOperator, left: NumberType, right: NumberType
) -> tuple[NumberType, BinaryOperator]:
    number_type = get_result_type(operation, left, right)
    if number_type.kind == "c":
        return number_type, _make_complex_operator(operation)
    return number_type, _make_float_operator(
        operation
    ) if number_type.kind == "f" else _INTEGER_OPERATORS.get(operation, operation)


def apply_binary(operation: BinaryOperator, left: KernelValue, right: KernelValue) -> KernelValue:
    """Apply an operator to any two numbers."""
    if not (isinstance(left, _OPERANDS) and isinstance(right, _OPERANDS)):
        return NotImplemented
    if type(left) is Undefined or type(right) is Undefined:
        return left if type(left) is Undefined else right
    number_type, compute = _resolve_operator(operation, get_number_type(left), get_number_type(right))
    x, y = unbox(left), unbox(right)
    if not y and operation in _DIVISIONS and is_debug_function_running():
        raise ZeroDivisionError("division by zero")
    if number_type is Int64:
        x, y = number_type.fit(x), number_type.fit(y)
    elif number_type.kind == "f":
        x, y = float(x), float(y)
    return number_type.box(number_type.fit(compute(x, y)))


def _make_generic_methods(operation: BinaryOperator) -> tuple[BinaryOperator, BinaryOperator]:
    return (lambda a, b: apply_binary(operation, a, b)), (lambda b, a: apply_binary(operation, a, b))


def _make_signed_methods(operation: BinaryOperator) -> tuple[BinaryOperator, BinaryOperator]:
    """Return fast paths for the most common case: a signed integer with another, or with a constant."""
    compute = _shift_left if operation is operator.lshift else operation

    def forward(a: KernelValue, b: KernelValue) -> KernelValue:
        number_type = type(b)
        try:
            if number_type is int and b < _INT64_LIMIT:
                value = compute(a.v, b)
            elif number_type is Int64 or number_type is Int32:
                value = compute(a.v, b.v)
            else:
                return apply_binary(operation, a, b)
        except (ArithmeticError, ValueError):
            return apply_binary(operation, a, b)
        if 0 <= value < 4096:
            return INTERNED_INTEGERS[value]
        number = _new(Int64)
        number.v = value if -_INT64_LIMIT <= value < _INT64_LIMIT else Int64.fit(value)
        return number

    def reflected(b: KernelValue, a: KernelValue) -> KernelValue:
        if type(a) is int and 0 <= a < 4096:
            return forward(INTERNED_INTEGERS[a], b)
        return apply_binary(operation, a, b)

    commutes = operation in (operator.add, operator.mul, *_BITWISE)
    return forward, forward if commutes else reflected


def _make_float_methods(operation: BinaryOperator) -> tuple[BinaryOperator, BinaryOperator]:
    """Return fast paths for float32 and float64."""

    def forward(a: KernelValue, b: KernelValue) -> KernelValue:
        number_type = type(b)
        try:
            if number_type is Float32 and type(a) is Float32:
                _single[0] = operation(a.v, b.v)
                number = _new(Float32)
                number.v = _single[0]
            elif number_type is Float32 or number_type is Float64 or number_type is float:
                number = _new(Float64)
                number.v = operation(a.v, b if number_type is float else b.v)
            else:
                return apply_binary(operation, a, b)
        except ArithmeticError:
            return apply_binary(operation, a, b)
        return number

    return forward, forward if operation in (operator.add, operator.mul) else _make_generic_methods(
        operation
    )[1]


def _negate(number: KernelValue) -> KernelValue:
    number_type = Int64 if number.kind == "b" else type(number)
    return _widen_type(number_type)(number_type(-number.v))  # Numba widens only the result


def _invert(number: KernelValue) -> KernelValue:
    number_type = type(number)
    return (
        Bool(not number.v)
        if number_type is Bool
        else _widen_type(number_type)(number_type(~operator.index(number)))
    )


def _divmod(left: KernelValue, right: KernelValue) -> tuple[KernelValue, KernelValue]:
    return apply_binary(operator.floordiv, left, right), apply_binary(operator.mod, left, right)


def _make_comparison(operation: BinaryOperator) -> BinaryOperator:
    def compare(a: KernelValue, b: KernelValue) -> KernelValue:
        x, y = a.v, b if type(b) is int else unbox(b)
        if type(x) is not type(y) and (isinstance(x, float) or isinstance(y, float)):
            x, y = x + 0.0, y + 0.0  # Python would compare a large integer exactly
        return TRUE if operation(x, y) else FALSE

    return compare


def _install(
    names: str,
    methods: Callable[[BinaryOperator], tuple[BinaryOperator, BinaryOperator]],
    *number_types: NumberType,
) -> None:
    for name in names.split():
        forward, reflected = methods(getattr(operator, f"__{name}__"))
        for number_type in number_types:
            setattr(number_type, f"__{name}__", forward)
            setattr(number_type, f"__r{name}__", reflected)


_install("add sub mul floordiv mod and or xor lshift rshift truediv pow", _make_generic_methods, Number)
_install("add sub mul floordiv mod and or xor lshift rshift", _make_signed_methods, Int32, Int64)
_install("add sub mul truediv", _make_float_methods, Float32, Float64)
_METHODS: dict[str, Callable[..., Any]] = {
    **{name: _make_comparison(getattr(operator, name)) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    "neg": _negate,
    "pos": lambda number: _widen_type(type(number))(number.v),
    "abs": lambda number: type(number)(abs(number.v)),
    "invert": _invert,
    "divmod": _divmod,
    "rdivmod": lambda right, left: _divmod(left, right),
}
for _name, _method in _METHODS.items():
    setattr(Number, f"__{_name}__", _method)
for _name in ("neg", "pos", "abs", "invert"):
    setattr(Undefined, f"__{_name}__", lambda number: number)
