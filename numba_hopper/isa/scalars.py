"""The scalar types of PTX, as NumPy dtypes."""

from typing import Any

import ml_dtypes
import numpy as np

type DType = np.dtype[Any]

pred = np.dtype(np.bool_)
u8, u16, u32, u64 = (np.dtype(f"u{size}") for size in (1, 2, 4, 8))
s8, s16, s32, s64 = (np.dtype(f"i{size}") for size in (1, 2, 4, 8))
f16, f32, f64 = (np.dtype(f"f{size}") for size in (2, 4, 8))
c64, c128 = np.dtype("c8"), np.dtype("c16")  # not PTX types: pairs of `f32` or `f64`
bf16 = np.dtype(ml_dtypes.bfloat16)
e4m3 = np.dtype(ml_dtypes.float8_e4m3fn)
e5m2 = np.dtype(ml_dtypes.float8_e5m2)

PTX_NAMES: dict[DType, str] = {
    pred: "pred",
    **{dtype: f"u{8 * dtype.itemsize}" for dtype in (u8, u16, u32, u64)},
    **{dtype: f"s{8 * dtype.itemsize}" for dtype in (s8, s16, s32, s64)},
    **{dtype: f"f{8 * dtype.itemsize}" for dtype in (f16, f32, f64)},
    bf16: "bf16",
    e4m3: "e4m3",
    e5m2: "e5m2",
}

NUMBERS = tuple(dtype for dtype in PTX_NAMES if dtype != pred)


def is_float(dtype: DType) -> bool:
    """Return whether `dtype` is a floating-point type, including bf16 and fp8, whose `kind` is not "f"."""
    return dtype in (f16, f32, f64, bf16, e4m3, e5m2)


def get_component_dtype(dtype: DType) -> DType:
    """Return the type of the real part of the complex `dtype`."""
    return np.dtype(f"f{np.dtype(dtype).itemsize // 2}")


def get_unsigned_dtype(nbytes: int) -> DType:
    """Return the unsigned integer type of `nbytes` bytes."""
    return np.dtype(f"u{nbytes}")
