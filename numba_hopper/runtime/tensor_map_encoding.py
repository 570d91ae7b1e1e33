"""Encodes a `CUtensorMap` through the driver."""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import replace

from numba_hopper.isa.scalars import c128, f64
from numba_hopper.layout.im2col import Window
from numba_hopper.layout.tensor_maps import MapLayout
from numba_hopper.limits import TENSOR_MAP_BYTES, TMA_GLOBAL_ALIGNMENT
from numba_hopper.runtime import driver

FLOAT_TYPES = ("float16", "bfloat16", "float32", "float64")
_SIGNED_TYPES = ("int32", "int64")
_PLACEHOLDER_ADDRESS = 2**20  # of an empty array. Every box is out of bounds, so it is never accessed.

# Drivers up to CUDA 13.1 set bit 85 for every tensor. On Blackwell, TMA then generates out-of-bounds
# addresses for one that spans less than 128 KiB. Hopper ignores the bit.
_LAST_AFFECTED_DRIVER = 13010
_LARGE_TENSOR_BYTES = 128 * 1024
_LARGE_TENSOR_BIT = 85


def correct_small_tensor(encoded: bytes, span_bytes: int, driver_version: int) -> bytes:
    """Return an encoded map with the correction that CUTLASS and Triton apply for small tensors."""
    if driver_version > _LAST_AFFECTED_DRIVER or span_bytes >= _LARGE_TENSOR_BYTES:
        return encoded
    corrected = bytearray(encoded)
    corrected[_LARGE_TENSOR_BIT // 8] &= ~(1 << _LARGE_TENSOR_BIT % 8)
    return bytes(corrected)


@functools.lru_cache(maxsize=1024)
def make_encoder(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    layout: MapLayout,
    fill: str,
    window: Window | None = None,
) -> Callable[[int], bytes]:
    """Return a function from an array's address to its encoded map."""
    if layout.empty:
        shape = (*(1 for _ in shape[1:]), TMA_GLOBAL_ALIGNMENT // layout.dtype.itemsize)
        strides = (layout.dtype.itemsize,) * len(shape)
    if layout.dtype == c128:  # TMA has no 16-byte type
        layout = replace(layout, dtype=f64, box=(*layout.box[:-1], 2 * layout.box[-1]))
        shape, strides = (*shape[:-1], 2 * shape[-1]), (*strides[:-1], f64.itemsize)
    cu, dtype = driver.import_bindings(), layout.dtype
    type_name = (
        dtype.name.upper() if dtype.name in FLOAT_TYPES + _SIGNED_TYPES else f"UINT{8 * dtype.itemsize}"
    )
    data_type = getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{type_name}")
    outer_strides = [
        stride if size > 1 else TMA_GLOBAL_ALIGNMENT
        for size, stride in zip(shape[:-1], strides, strict=False)
    ]
    span_bytes = dtype.itemsize + sum(
        (size - 1) * stride for size, stride in zip(shape, strides, strict=True)
    )
    swizzle = f"{layout.swizzle}B" if layout.swizzle else "NONE"
    # The driver lists axes from last to first.
    box: list[object]
    if window:
        encode_in_driver = cu.cuTensorMapEncodeIm2col
        box = [window.lower[::-1], window.upper[::-1], *layout.box[::-1]]
    else:
        encode_in_driver = cu.cuTensorMapEncodeTiled
        box = [[cu.cuuint32_t(size) for size in reversed(layout.box)]]
    element_strides = (1, *window.stride, 1) if window else (1,) * len(shape)
    geometry = (
        [cu.cuuint64_t(size) for size in reversed(shape)],
        [cu.cuuint64_t(stride) for stride in reversed(outer_strides or [TMA_GLOBAL_ALIGNMENT])],
        *box,
        [cu.cuuint32_t(stride) for stride in reversed(element_strides)],
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill(int(fill == "nan")),
    )
    driver_version = driver.get_driver_version()

    @functools.lru_cache(maxsize=256)
    def encode(address: int) -> bytes:
        address = _PLACEHOLDER_ADDRESS if layout.empty else address
        result = encode_in_driver(data_type, len(shape), address, *geometry)
        if result[0] == cu.CUresult.CUDA_ERROR_INVALID_CONTEXT:  # a new thread has none yet
            device = driver.get_current_device() if layout.empty else driver.get_pointer_device(address)
            context = driver.get_primary_context(device)
            tensor_map = driver.call_in_context(
                context, encode_in_driver, data_type, len(shape), address, *geometry
            )
        else:
            tensor_map = driver.check_result(result)
        encoded = ctypes.string_at(tensor_map.getPtr(), TENSOR_MAP_BYTES)
        return correct_small_tensor(encoded, span_bytes, driver_version)

    return encode
