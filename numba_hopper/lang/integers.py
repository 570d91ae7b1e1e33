"""Integer arithmetic that is callable both in a kernel and on the host."""

from numba_hopper.isa.value_types import Integer
from numba_hopper.lang.functions import HostDeviceFunction


@HostDeviceFunction
def cdiv(a: Integer, b: Integer) -> Integer:
    """Return `a / b` rounded toward positive infinity, for integers of either sign."""
    return a // b + (a % b != 0)  # negating an unsigned `a` would wrap
