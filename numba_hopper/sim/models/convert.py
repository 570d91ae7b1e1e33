"""Conversions to and from the narrow floats, and to 8-bit integers."""

import math

import numpy as np

from numba_hopper import ptx
from numba_hopper.isa.scalars import DType
from numba_hopper.sim.core.numbers import NUMBER_TYPES, Float32, PythonNumber, get_float_limits
from numba_hopper.sim.core.threads import Thread
from numba_hopper.sim.models.operands import ValueOperand
from numba_hopper.sim.models.registry import models


@models(ptx.cvt)
def _cvt(thread: Thread, value: ValueOperand, dtype: DType, relu: bool, satfinite: bool) -> ValueOperand:
    number_type = NUMBER_TYPES[dtype]
    if number_type is Float32:
        return value

    def narrowed(x: float) -> PythonNumber:
        if number_type.kind != "f":
            limits = np.iinfo(dtype)
            return round(min(max(x, int(limits.min)), int(limits.max))) if x == x else 0
        if x != x:
            return math.nan
        if satfinite:
            x = math.copysign(min(abs(x), float(get_float_limits(dtype).max)), x)
        return number_type.fit(0.0 if relu and x <= 0 else x)

    if type(value) is not tuple:
        return narrowed(value)
    if len(value) > 2:
        return tuple(map(narrowed, value))
    return int.from_bytes(
        number_type.pack(narrowed(value[0])) + number_type.pack(narrowed(value[1])), "little"
    )
