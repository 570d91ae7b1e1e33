"""Helpers that kernels call: a `@device_function` runs on the GPU, and `@compile_time` in the compiler."""

import functools
import types
import typing
from collections.abc import Callable
from typing import Any

from numba_hopper.isa.declarations import Declaration


class DeviceFunction(Declaration):
    """Kernel Python that is inlined at each call site."""

    @functools.cached_property
    def record_parameters(self) -> dict[str, type]:
        """The parameters that are annotated with a record class, and so accept only its instances."""
        annotations = {
            name: parameter.annotation
            for name, parameter in self.signature.parameters.items()
            if parameter.default is parameter.empty
        }
        return {
            name: annotation_type
            for name, annotation_type in annotations.items()
            if isinstance(annotation_type, type) and hasattr(annotation_type, "signature")
        }

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


class HostDeviceFunction(DeviceFunction):
    """A device function that host code can call too, like `__host__ __device__` in CUDA C++."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class CompileTime(Declaration):
    """Plain Python that is evaluated on constants during compilation."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def device_function[F: Callable[..., Any]](function: F) -> F:
    """Make `function` a helper for kernels that is specialized and inlined at each call site.

    Unlike in a `@cuda.jit(device=True)` function, constant arguments remain constants, so they can be passed
    on as sizes and immediates, and an `if` on them compiles only the branch taken. Each call gets its own
    shared memory and registers, which it may return. Recursion must terminate on constants.
    """
    return typing.cast(F, DeviceFunction(function))


def compile_time[F: Callable[..., Any]](function: F) -> F:
    """Let kernels call the plain Python `function` on constants, during compilation.

    The result is a constant too, and must be hashable. To reject its arguments, the function raises
    `errors.Invalid`, which becomes a `CompileError` at the caller's line.
    """
    return typing.cast(F, CompileTime(function))
