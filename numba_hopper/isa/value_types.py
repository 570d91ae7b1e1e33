"""Names for the values that exist only inside a kernel.

Numba infers their types at compile time and has no type hints for them, so to mypy each is `Any`.
"""

from typing import Any

type Number = Any
"""A scalar of any Numba or `ml_dtypes` type."""

type Numbers = Any
"""A `Number`, or a tuple of them."""

type Integer = Any
"""An integer of any width, constant or computed at run time."""

type Int32 = Any
"""An `int32`."""

type UInt32 = Any
"""A `uint32`."""

type Float32 = Any
"""A `float32`."""

type ScalarType = Any
"""A constant element type: a NumPy scalar type such as `np.float32`, or a dtype such as `tile.dtype`."""

type Pointer = Any
"""A typed pointer, as `ptx.ptr` and `ptx.mapa` return."""

type Array = Any
"""A Numba array in global, shared or local memory."""

type Addressable = Any
"""A `Pointer`, or an `Array`, which stands for its first element."""

type TensorMapParameter = Any
"""An `nh.TensorMap` as a kernel receives it."""
