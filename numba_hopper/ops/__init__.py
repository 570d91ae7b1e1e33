"""Turn kernels into a function on arrays. `nh.kernels` are written with this package."""

from numba_hopper.layout.tensor_maps import pad_to_tma_alignment
from numba_hopper.limits import H100_SM_COUNT, MAX_CLUSTER_SIZE, MAX_SHARED_BYTES, SHARED_BYTES_PER_SM
from numba_hopper.ops.dispatch import operation
from numba_hopper.ops.launch_plan import Job
from numba_hopper.ops.torch_operators import (
    TorchOperator,
    is_torch_tracing,
    load_function,
    register_torch_operators,
    store_function,
)
from numba_hopper.runtime.arrays import get_view, is_same_view
from numba_hopper.runtime.arrays.placeholders import Placeholder
from numba_hopper.runtime.devices import H100, DeviceLimits
from numba_hopper.runtime.error_context import error_context
from numba_hopper.runtime.views import StridedView, View

__all__ = [
    "H100",
    "H100_SM_COUNT",
    "MAX_CLUSTER_SIZE",
    "MAX_SHARED_BYTES",
    "SHARED_BYTES_PER_SM",
    "DeviceLimits",
    "Job",
    "Placeholder",
    "StridedView",
    "TorchOperator",
    "View",
    "error_context",
    "get_view",
    "is_same_view",
    "is_torch_tracing",
    "load_function",
    "operation",
    "pad_to_tma_alignment",
    "register_torch_operators",
    "store_function",
]
