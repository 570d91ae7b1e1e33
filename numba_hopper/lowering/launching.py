"""The compiler's interface to `nh.launcher`: argument types, and compiled kernels."""

from collections.abc import Sequence

from numba.cuda import types

from numba_hopper.errors import Invalid
from numba_hopper.isa.scalars import DType
from numba_hopper.lowering import numba_internals
from numba_hopper.lowering.diagnostics import translate_numba_errors
from numba_hopper.lowering.kernel import HopperKernel, wrap_kernel
from numba_hopper.lowering.numba_internals import (
    Dispatcher,
    NumbaType,
    typeof,
)
from numba_hopper.lowering.types import to_numba_type


def make_array_type(dtype: DType, ndim: int, order: str) -> NumbaType:
    """Return the Numba type of an array. `order` is "C", "F" or "A"."""
    return types.Array(to_numba_type(dtype), ndim, order)


def make_tuple_type(items: Sequence[NumbaType], tuple_class: type) -> NumbaType:
    """Return the Numba type of a tuple or a named tuple."""
    return types.BaseTuple.from_types(items, tuple_class)


def get_value_type(value: object) -> NumbaType:
    """Return the Numba type of a scalar or a tensor map."""
    return types.int64 if type(value) is int else typeof(value)


def check_kernel(kernel: Dispatcher, argument_count: int) -> None:
    """Raise `Invalid` unless `kernel` is a `@cuda.jit` kernel with `argument_count` parameters."""
    if not isinstance(kernel, Dispatcher) or kernel.targetoptions.get("device"):
        name = getattr(kernel, "__name__", f"a {type(kernel).__name__}")
        raise Invalid(f"{name} is not a kernel; pass a function that is decorated with @cuda.jit")
    if argument_count != (expected := kernel.py_func.__code__.co_argcount):
        raise Invalid(
            f"{kernel.__name__} takes {expected} argument{'s' * (expected != 1)}, but got {argument_count}"
        )


def compile_for_launch(kernel: Dispatcher, argument_types: Sequence[NumbaType]) -> HopperKernel:
    """Compile any `@cuda.jit` kernel for `argument_types` and the current device."""
    check_kernel(kernel, len(argument_types))
    if kernel.targetoptions.get("debug") or kernel.extensions:
        raise Invalid("debug=True and extensions= need Numba's standard launch")
    if numba_internals.can_compile(kernel):
        with translate_numba_errors():
            return wrap_kernel(kernel.compile(tuple(argument_types)))
    signature = kernel.typingctx.resolve_overload(kernel, kernel.nopython_signatures, argument_types, {})
    pairs = zip(argument_types, signature.args, strict=True) if signature else ()
    if not signature or any(
        actual != declared and not isinstance(actual, types.Array) for actual, declared in pairs
    ):
        raise Invalid(
            f"{kernel.__name__} was compiled for {kernel.signatures}, but got {tuple(argument_types)}"
        )
    return wrap_kernel(kernel.overloads[signature.args])


def clone_dispatcher(kernel: Dispatcher) -> Dispatcher:
    """Return a copy of `kernel` with no compiled overloads and no disk cache."""
    return Dispatcher(kernel.py_func, dict(kernel.targetoptions))
