"""Validation of a planner's scalar arguments. A bool is not accepted as a number, nor a number as a bool."""

import math
import numbers

import numpy as np

from numba_hopper import bfloat16
from numba_hopper.errors import Invalid

_MAX_MAGNITUDE = 1e38  # stays finite in float32 after a multiplication by log2(e)


def check_bool(name: str, value: object, hint: str = "") -> bool:
    """Return `value`, which must be True or False. `hint` is appended to the error message."""
    if not isinstance(value, bool | np.bool_):
        raise Invalid(f"{name} is {value!r}, but must be True or False{hint}")
    return bool(value)


def check_integer(name: str, value: object, low: int, high: int, range_text: str) -> int:
    """Return `value`, which must be an integer from `low` to `high`. The error message shows `range_text`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise Invalid(f"{name} is {value!r}, but must be an integer {range_text}")
    return int(value)


def check_real(name: str, value: object, low: float = -math.inf) -> float:
    """Return `value`, which must be a number of at least `low` within the range of `float32`."""
    number = float(value) if isinstance(value, np.integer | np.floating | bfloat16) else value
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise Invalid(f"{name} is {value!r}, but must be a number")
    if not abs(number) < _MAX_MAGNITUDE or float(number) < low:
        bound = "" if low == -math.inf else f", and at least {low}"
        raise Invalid(f"{name} is {value!r}, but must be a finite number within the range of float32{bound}")
    return float(number)
