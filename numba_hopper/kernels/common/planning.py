"""Helpers that fit a launch configuration to a device."""

import math

from numba_hopper.errors import Invalid
from numba_hopper.ops import DeviceLimits


def ceil_power_of_two(value: float) -> int:
    """Return the smallest power of two that is at least `value` and at least 1."""
    return 1 << max(math.ceil(value) - 1, 0).bit_length()


def floor_power_of_two(value: int) -> int:
    """Return the largest power of two that is at most `value`, or 1 if there is none."""
    return 1 << max(value, 1).bit_length() - 1


def check_shared_bytes(device: DeviceLimits, required_bytes: int) -> None:
    """Raise `Invalid` unless a block on `device` can have `required_bytes` of shared memory."""
    if required_bytes > device.max_shared_bytes:
        raise Invalid(
            f"the kernel needs {required_bytes} bytes of shared memory per block, "
            f"but the device allows {device.max_shared_bytes}"
        )
