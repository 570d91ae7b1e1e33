"""Integer arithmetic that stays in 32 bits, where Numba's operators widen to 64."""

import numpy as np

from numba_hopper.isa.value_types import Int32
from numba_hopper.lang import device_function


@device_function
def divmod32(a: int, b: int) -> tuple[Int32, Int32]:
    """Return `divmod(a, b)` for values that fit an `int32`, with one 32-bit division.

    For a run-time `b`, that takes a fraction of the instructions of Numba's 64-bit division.
    """
    dividend, divisor = np.int64(np.int32(a)), np.int64(np.int32(b))
    flipped = -dividend if divisor < 0 else dividend
    sign = flipped >> 63  # for x < 0 and d > 0, x // d == ~(~x // d)
    quotient = np.int64(np.uint32(flipped ^ sign) // np.uint32(abs(divisor))) ^ sign
    return np.int32(quotient), np.int32(dividend - quotient * divisor)
