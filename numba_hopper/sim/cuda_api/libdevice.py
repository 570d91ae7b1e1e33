"""`numba.cuda.libdevice`. Numba's own table gives each function's types. The fast ones are exact here."""

import math
import operator
import re
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from numba_hopper.sim import numba_internals
from numba_hopper.sim.core.errors import UnmodelledStub
from numba_hopper.sim.core.numbers import (
    NUMBER_TYPES_BY_NAME,
    Float16,
    Float64,
    Int32,
    KernelValue,
    NumberType,
    UInt32,
    UInt64,
)
from numba_hopper.sim.cuda_api import functions, rounding

_NORMAL = statistics.NormalDist()
_UNSIGNED_NAME = re.compile(r"u(?:int|ll|m|s|h|r)")  # Numba declares their integers as signed


def _round_half_away(x: float) -> float:
    return math.copysign(math.floor(abs(x)) + (abs(x) % 1 >= 0.5), x) if math.isfinite(x) else x


def _sinpi(x: float) -> float:
    x = math.remainder(x, 2)
    return math.sin(math.pi * (x if abs(x) <= 0.5 else math.copysign(1, x) - x))


def _cospi(x: float) -> float:
    return _sinpi(0.5 - abs(math.remainder(x, 2)))


def _invert_normal_cdf(p: float) -> float:
    return _NORMAL.inv_cdf(p) if 0 < p < 1 else {0: -math.inf, 1: math.inf}.get(p, math.nan)  # type: ignore[call-overload]


def _invert_erf(y: float) -> float:
    x = -_invert_normal_cdf((1 - abs(y)) / 2) / math.sqrt(2)
    if abs(y) < 0.5:  # a Newton step recovers the bits that `1 - y` lost
        x -= (math.erf(x) - abs(y)) * math.sqrt(math.pi) / 2 * math.exp(x * x)
    return math.copysign(x, y)


def _remquo(x: float, y: float) -> tuple[float, int]:
    rest = math.remainder(x, y)
    quotient = round((x - rest) / y)
    return rest, int(math.copysign(abs(quotient) % 8, quotient))


def _permute_bytes(x: int, y: int, selector: int) -> int:
    source = (y % 2**32) << 32 | x % 2**32
    return sum((source >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i for i in range(4))


def _extend_24_bits(x: int) -> int:
    return (x + 2**23) % 2**24 - 2**23


def _reinterpret(source: NumberType, target: NumberType) -> Callable[[Any], Any]:
    return lambda value: source(value).view(target).v


_get_double_bits = _reinterpret(Float64, UInt64)
_UInt16 = NUMBER_TYPES_BY_NAME["uint16"]

_FLOAT_FUNCTIONS: dict[str, tuple[Any, Any]] = {
    **{name: (getattr(math, name), getattr(np, name, None)) for name in (*functions.REAL_FUNCTIONS, "cbrt")},
    **{name: (getattr(np, name), None) for name in ("ceil", "floor", "trunc", "rint", "fmax", "fmin")},
    "cospi": (_cospi, None),
    "erfcinv": (lambda y: -_invert_normal_cdf(y / 2) / math.sqrt(2), None),
    "erfinv": (_invert_erf, None),
    "exp10": (lambda x: np.power(10.0, x), None),
    "fdim": (lambda x, y: 0.0 if x <= y else x - y, None),
    "fdivide": (np.divide, None),
    "fma": (functions.compute_fma, lambda x, y, z: x * y + z),
    "logb": (lambda x: math.frexp(x)[1] - 1 if x and math.isfinite(x) else np.log(abs(x)), None),
    "nearbyint": (np.rint, None),
    "normcdf": (lambda x: math.erfc(-x / math.sqrt(2)) / 2, None),
    "normcdfinv": (_invert_normal_cdf, None),
    "pow": (np.power, None),
    "rcbrt": (lambda x: 1 / np.cbrt(x), None),
    "remainder": (math.remainder, None),
    "round": (_round_half_away, None),
    "rsqrt": (lambda x: 1 / np.sqrt(np.float64(x)), None),
    "saturate": (lambda x: min(max(x, 0.0), 1.0) if x == x else 0.0, None),
    "sinpi": (_sinpi, None),
    "tgamma": (math.gamma, None),
}

# Functions of Python numbers. A trailing `f`, `d` or `ll`, and a leading `u` or `ll`, only select the types.
_OTHER_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "byte_perm": _permute_bytes,
    "double2hiint": lambda x: _get_double_bits(x) >> 32,
    "double2loint": _get_double_bits,
    "finite": math.isfinite,
    "float2half_rn": _reinterpret(Float16, _UInt16),
    "frexp": math.frexp,
    "hadd": lambda x, y: x + y >> 1,
    "half2float": _reinterpret(_UInt16, Float16),
    "hiloint2double": lambda high, low: _reinterpret(UInt64, Float64)(high << 32 | low % 2**32),
    "ilogb": lambda x: math.frexp(x)[1] - 1 if x and math.isfinite(x) else 2**31 - math.isinf(x),
    **{name: getattr(math, name) for name in ("isfinite", "isinf", "isnan", "modf")},
    **dict.fromkeys(("ldexp", "scalbn"), lambda x, n: float(np.ldexp(x, n))),
    "llrint": lambda x: float(np.rint(x)),
    "llround": _round_half_away,
    "max": max,
    "min": min,
    "mul24": lambda x, y: _extend_24_bits(x) * _extend_24_bits(y),
    "mul64hi": lambda x, y: x * y >> 64,
    "mulhi": lambda x, y: x * y >> 32,
    "powi": lambda x, n: float(np.power(x, float(n))),
    "remquo": _remquo,
    "rhadd": lambda x, y: x + y + 1 >> 1,
    "sad": lambda x, y, z: abs(x - y) + z,
    "signbit": lambda x: math.copysign(1, x) < 0,
    "sincos": lambda x: (float(np.sin(x)), float(np.cos(x))),
    "sincospi": lambda x: (_sinpi(x), _cospi(x)),
    "umul24": lambda x, y: x % 2**24 * (y % 2**24),
}


def _to_unsigned(number_type: NumberType) -> NumberType:
    return number_type if number_type.kind == "f" else UInt32 if number_type is Int32 else UInt64


def _find_implementation(
    name: str, inputs: list[NumberType], result: NumberType
) -> Callable[..., Any] | None:
    """Return a function of Python numbers, for a name that is not in `_FLOAT_FUNCTIONS`."""
    stems = name, name.removesuffix("ll"), name[:-1], re.sub("^u?(ll)?", "", name)
    if function := next((_OTHER_FUNCTIONS[stem] for stem in stems if stem in _OTHER_FUNCTIONS), None):
        return function
    if "_as_" in name:
        return _reinterpret(inputs[0], result)
    if stems[1] in ("brev", "clz", "ffs", "popc", "nextafter", "nextafterf"):
        typed = getattr(functions, stems[1], None) or functions.MATH["nextafter"]
        return lambda *values: typed(*map(operator.call, inputs, values)).v
    operation, _, mode = name.rpartition("_")
    if mode not in rounding.ROUNDING_MODES:
        return None
    if "2" in operation:
        target = _to_unsigned(result) if "2u" in operation else result
        return lambda value: rounding.round_exactly(value, target, mode)
    return rounding.make_rounded_operation("fma" if "fma" in operation else operation[1:], result, mode)


def _make_function(name: str) -> Callable[..., KernelValue]:
    input_names, result_names = numba_internals.get_libdevice_signature(name)
    inputs, results = (
        [NUMBER_TYPES_BY_NAME[each] for each in names] for names in (input_names, result_names)
    )
    base = name.removeprefix("fast_")
    for stem in (base, base.removesuffix("f")):
        if stem in _FLOAT_FUNCTIONS:
            return functions.make_float_function(*_FLOAT_FUNCTIONS[stem], number_type=results[0])
    if _UNSIGNED_NAME.match(name):
        inputs = list(map(_to_unsigned, inputs))
    function = _find_implementation(base, inputs, results[0])
    return (
        functions.make_typed_function(function, inputs, results)
        if function
        else UnmodelledStub(f"libdevice.{name}")
    )


class Libdevice:
    """The module. Its functions are made on first use."""

    def __getattr__(self, name: str) -> Any:
        try:
            function = _make_function(name)
        except KeyError:
            raise AttributeError(
                f"module 'numba.cuda.libdevice' has no attribute {name!r}", obj=self
            ) from None
        setattr(self, name, function)
        return function
