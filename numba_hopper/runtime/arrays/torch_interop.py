"""The adapter for torch tensors. Every private name of torch that this package uses is in this module.

They are the ones that `torch.compile` and Triton use, because the public ones cost microseconds a call.
"""

import functools
import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from types import ModuleType

import numpy as np

from numba_hopper.errors import Invalid
from numba_hopper.isa.scalars import DType
from numba_hopper.runtime.arrays.base import Allocate, Array, ArrayLibrary
from numba_hopper.runtime.streams import Stream
from numba_hopper.runtime.views import HOST, View


def _get_torch() -> ModuleType:
    return sys.modules["torch"]


def make_tensor_guard(tensors: Sequence[Array]) -> Callable[..., bool]:
    """Return a test for distinct tensors with the class, dispatch keys, type and geometry of `tensors`.

    It aborts the process for a nested tensor, so that must be ruled out first.
    """
    guards = _get_torch()._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def make_current_stream_getter(device: int) -> Callable[[], int]:
    """Return a function that gives the handle of torch's current stream on `device`."""
    return functools.partial(_get_torch()._C._cuda_getCurrentRawStream, device)


def get_version_incrementer() -> Callable[[Sequence[Array]], None]:
    """Return the function behind `torch.autograd.graph.increment_version`."""
    return _get_torch()._C._increment_version


def get_forward_ad_condition() -> tuple[str, dict[str, object]]:
    """Return an expression that is true where no tensor can have a tangent, and the names that it uses."""
    return "forward_ad._current_level < 0", {"forward_ad": _get_torch().autograd.forward_ad}


def is_grad_enabled() -> bool:
    """Whether autograd records operations."""
    return _get_torch().is_grad_enabled()


def run_at_trace_time[Function](function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without importing torch."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def needs_dispatcher(args: Sequence[object]) -> bool:
    """Whether autograd, or a tensor subclass such as the fake tensors of a trace, must see a call."""
    torch = _get_torch()
    for arg in args:
        if isinstance(arg, torch.Tensor):
            if (arg.requires_grad and torch.is_grad_enabled()) or _is_wrapper_subclass(arg):
                return True
        elif isinstance(arg, list | tuple) and needs_dispatcher(arg):
            return True
    return False


def _is_wrapper_subclass(tensor: Array) -> bool:
    return type(tensor).__torch_dispatch__ is not _get_torch().Tensor.__torch_dispatch__


def find_tensor_problem(tensor: Array) -> str | None:
    """Return why a tensor's memory does not hold its values, with the fix; None if it does."""
    torch = _get_torch()
    if _is_wrapper_subclass(tensor):
        fix = "pass its .to_local()" if hasattr(tensor, "to_local") else "pass a plain tensor"
        return f"is a {type(tensor).__name__}, which has no memory of its own; {fix}"
    if tensor.device.type not in ("cpu", "cuda"):
        return f"is on the {tensor.device.type} device, but must be on a CUDA device or the CPU"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "is a sparse or nested tensor, but must be dense; convert it with .to_dense() or pad it"
    if tensor.is_neg() or tensor.is_conj():
        bit, method = ("negative", "resolve_neg") if tensor.is_neg() else ("conjugate", "resolve_conj")
        return f"has its {bit} bit set, so its memory holds other values; pass its .{method}()"
    try:
        has_memory = tensor.untyped_storage().data_ptr() != 0
    except RuntimeError:
        return "has no storage, as inside vmap, grad or jvp of torch.func; call this outside the transform"
    if tensor.numel() and not has_memory:
        return "has no memory: its storage was freed or never allocated; pass a materialized tensor"
    if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        return "has a forward-mode tangent, which a kernel would drop; pass its .detach()"
    return None


class TorchLibrary(ArrayLibrary):
    tracks_writes = True

    def inspect(self, array: Array) -> tuple[Hashable, int]:
        return (array.dtype, array.shape, array.stride(), array.get_device()), array.data_ptr()

    get_address = operator.methodcaller("data_ptr")  # type: ignore[assignment]

    def get_view(self, name: str, array: Array) -> View:
        if problem := find_tensor_problem(array):
            raise Invalid(f"{name} {problem}")
        try:
            dtype = np.dtype(str(array.dtype).removeprefix("torch."))
        except TypeError:
            raise Invalid(f"{name} is {array.dtype}, which is not supported") from None
        strides = tuple(stride * dtype.itemsize for stride in array.stride())
        storage = array.untyped_storage()  # which outlives an assignment to `array.data`
        return View(array.data_ptr(), tuple(array.shape), strides, dtype, array.get_device(), storage, name)

    def make_allocator(self, shape: tuple[int, ...], dtype: DType, device: int) -> Allocate:
        torch = _get_torch()
        empty = functools.partial(torch.empty, shape, dtype=getattr(torch, dtype.name))
        if device == HOST:
            return lambda handle, stream: empty(device="cpu")
        torch_device, example = torch.device("cuda", device), empty(device="meta")
        get_current_device = torch._C._cuda_getDevice
        empty_on_current_device = functools.partial(
            torch._C._dynamo.guards._empty_strided_cuda, tuple(example.shape), example.stride(), example.dtype
        )

        def allocate(handle: int, stream: Stream | None) -> Array:
            if stream is None:
                return (
                    empty_on_current_device()
                    if get_current_device() == device
                    else empty(device=torch_device)
                )
            if not isinstance(stream, torch.cuda.Stream):
                stream = (
                    torch.cuda.ExternalStream(handle, torch_device)
                    if handle
                    else torch.cuda.default_stream(torch_device)
                )
            with torch.cuda.stream(stream):
                return empty(device=torch_device)

        return allocate

    def make_stream_getter(self, device: int) -> Callable[[Array], int]:
        if device == HOST:
            return super().make_stream_getter(device)
        get_current_stream = make_current_stream_getter(device)
        return lambda array: get_current_stream()

    def prevent_reuse(
        self, arrays: Sequence[Array], stream: int, requested: Stream | None, device: int
    ) -> bool:
        torch = _get_torch()
        if requested is None or stream == torch._C._cuda_getCurrentRawStream(device):
            return True
        # A stream from torch's pool has an odd id, and is never destroyed. An external one may be gone by
        # the time that the allocator records an event on it.
        if type(requested) is torch.cuda.Stream and requested.stream_id % 2:
            for array in arrays:
                array.record_stream(requested)
            return True
        return False

    def mark_written(self, array: Array, stream: int) -> None:
        _get_torch()._C._increment_version((array,))


TORCH = TorchLibrary()
