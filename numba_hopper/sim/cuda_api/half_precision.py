"""`numba.cuda.fp16` and `numba.cuda.bf16`. Their approximate functions are exact here."""

import math
import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from numba_hopper.sim.core.errors import UnmodelledStub
from numba_hopper.sim.core.numbers import NUMBER_TYPES_BY_NAME, Bool, Int32, NumberType
from numba_hopper.sim.cuda_api import functions, rounding

_CONVERSION = re.compile(r"([a-z]+\d+)_(to|as)_([a-z]+\d+)(?:_(r[nzdu]))?")
_ARITHMETIC = re.compile(r"(add|sub|mul|div|fma)(?:_(rn|sat|relu))?")
_COMPARISON = re.compile(r"(eq|ne|ge|gt|le|lt)(u?)")

_CLAMPS: dict[str | None, Callable[[float], float]] = {
    "sat": lambda x: min(max(x, 0.0), 1.0) if x == x else 0.0,
    "relu": lambda x: 0.0 if x < 0 else x,
}
_UNARY: dict[str, Callable[[Any], Any]] = {
    **{name: getattr(np, name) for name in ("abs", "ceil", "cos", "exp", "exp2", "floor", "log", "log10")},
    **{name: getattr(np, name) for name in ("log2", "rint", "sin", "sqrt", "tanh", "trunc")},
    "exp10": lambda x: np.power(10.0, x),
    "neg": operator.neg,
    "rcp": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "tanh_approx": np.tanh,
}
_BINARY = {"max": np.fmax, "min": np.fmin, "max_nan": np.maximum, "min_nan": np.minimum}


def _make_conversion(source_name: str, verb: str, target_name: str, mode: str | None) -> Callable[..., Any]:
    source, target = NUMBER_TYPES_BY_NAME[source_name], NUMBER_TYPES_BY_NAME[target_name]

    def convert(value: Any) -> Any:
        return (
            source(value).view(target).v
            if verb == "as"
            else rounding.round_exactly(value, target, mode or "rn")
        )

    return functions.make_typed_function(convert, [source], [target])


def _make_function(name: str, half: NumberType) -> Callable[..., Any] | None:
    if match := _CONVERSION.fullmatch(name):
        return _make_conversion(*match.groups())
    stem, typed = name.removeprefix("h"), functions.make_typed_function
    if match := _ARITHMETIC.fullmatch(stem):
        compute, clamp = rounding.make_rounded_operation(match[1], half, "rn"), _CLAMPS.get(match[2], float)
        return typed(lambda *values: clamp(compute(*values)), [half] * (2 + (match[1] == "fma")), [half])
    if match := _COMPARISON.fullmatch(stem):
        compare, if_unordered = getattr(operator, match[1]), bool(match[2])
        return typed(lambda x, y: compare(x, y) if x == x and y == y else if_unordered, [half] * 2, [Bool])
    if function := _UNARY.get(stem) or _BINARY.get(stem):
        return typed(lambda *values: float(function(*values)), [half] * (1 + (stem in _BINARY)), [half])
    if stem == "isinf":
        return typed(lambda x: math.isinf(x) * (-1 if x < 0 else 1), [half], [Int32])
    return typed(math.isnan, [half], [Bool]) if stem == "isnan" else None


class HalfPrecisionModule:
    """The module `cuda.<name>`, for the type `half`. Its functions are made on first use."""

    def __init__(self, name: str, half: NumberType) -> None:
        self._name, self._half = name, half
        setattr(self, half.name, half)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        function = _make_function(name, self._half)
        setattr(self, name, UnmodelledStub(f"cuda.{self._name}.{name}") if function is None else function)
        return vars(self)[name]
