"""Numerical constants."""

import math

import numpy as np

LOG2_E = math.log2(math.e)
LOWEST = np.finfo(np.float32).min
"""The initial value of a running maximum. It is finite, so subtracting it from -inf does not give NaN."""
