"""Names for values that have no Python class. Numba infers the types of those inside a kernel."""

from typing import Any

type Int = Any
"""A run-time integer. Numba widens `int32` arithmetic to 64 bits, so results are cast with `np.int32`."""
type Bool = Any
type Float32 = Any
type Float64 = Any
type Scalar = Any
"""A number whose type depends on the kernel's arguments."""
type DType = Any
"""A constant element type, such as `np.float32` or `tile.dtype`."""
type Pointer = Any
"""From `ptx.ptr`. A record is immutable, so its mutable state is a pointer to `registers`."""
type Array = Any
"""A Numba array in global memory, shared memory or registers. A planner passes a `View` for it."""
type TensorMapParameter = Any
"""An `nh.TensorMap` as a kernel receives it."""

type Kernel = Any
"""A `@cuda.jit` kernel."""
type UserArray = Any
"""An array of any library that `nh.kernels` accept."""
type Stream = Any
"""A stream of any of those libraries, or None for the current one."""
