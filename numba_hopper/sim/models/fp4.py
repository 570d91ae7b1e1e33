"""Conversions to and from packed fp4."""

import math

import ml_dtypes
import numpy as np

from numba_hopper import ptx
from numba_hopper.isa.forms import Form
from numba_hopper.sim.core.threads import Thread
from numba_hopper.sim.models.mma import unpack_elements
from numba_hopper.sim.models.registry import models

_MAX_MAGNITUDE = 6.0


@models(ptx.cvt_to_fp4)
def _cvt_to_fp4(thread: Thread, values: tuple[float, ...], relu: bool) -> int:
    numbers = np.array([_MAX_MAGNITUDE if math.isnan(x) else 0.0 if relu and x <= 0 else x for x in values])
    nibbles = numbers.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    return sum(nibble << 4 * i for i, nibble in enumerate(nibbles.tolist()))


@models(ptx.cvt_from_fp4)
def _cvt_from_fp4(thread: Thread, form: Form, packed: int) -> tuple[float, ...]:
    return tuple(unpack_elements(np.array([[packed]], form.inputs["packed"].dtype), "e2m1")[0].tolist())
