"""Describing a simulated kernel's values to the operand checks that the compiler uses."""

from collections.abc import Callable
from typing import Any

from numba_hopper.errors import Invalid
from numba_hopper.isa.arguments import Argument, Constant, Map, Memory, Other, Scalar, Vector
from numba_hopper.isa.tuples import rebuild_tuple
from numba_hopper.sim.core.errors import Uncompilable
from numba_hopper.sim.core.numbers import KernelValue, Number, Undefined, unbox
from numba_hopper.sim.memory.arrays import Array, KernelTensorMap, Pointer

type ValueOperand = Any  # what a model receives or returns for a value: a Python number, or a tuple of them


def to_host_value(value: KernelValue) -> KernelValue:
    """Return the host object for a translated constant."""
    if isinstance(value, type) and issubclass(value, Number):
        return value.dtype
    if isinstance(value, tuple):
        return rebuild_tuple(value, map(to_host_value, value))
    return value.__dict__.get("__wrapped__", value) if hasattr(value, "__dict__") else value


def describe_argument(value: KernelValue) -> Argument:
    """Return the compile-time description of an argument, for an instruction's operand checks."""
    if type(value) is Undefined:
        unbox(value)
    if isinstance(value, Number):
        return Scalar(value.dtype)
    if isinstance(value, tuple):
        return Vector(tuple(map(describe_argument, value)))
    if isinstance(value, Array) and value.alignment:
        return Memory(value.dtype.dtype, value.space, value.size, value.alignment)
    if isinstance(value, Array | Pointer):
        return Memory(value.dtype.dtype, value.space)
    if isinstance(value, KernelTensorMap):
        return Map(**vars(value.map_layout))
    if value is None or isinstance(value, int | float | str | type):
        return Constant(to_host_value(value))
    return Other(f"a {type(value).__name__}")


def check_compiler_rule(rule: Callable[..., Any], *args: Any) -> Any:
    """Call `rule`, a check shared with the compiler, and report its failure as a `CompileError`."""
    try:
        return rule(*args)
    except Invalid as error:
        raise Uncompilable(str(error)) from None


def require_constant(name: str, value: KernelValue) -> KernelValue:
    """Return `value`, or raise if it is known only at run time."""
    for item in value if isinstance(value, tuple) else (value,):
        if isinstance(item, Number | Array | Pointer):
            raise Uncompilable(
                f"{name} is {describe_argument(item)}, but must be a constant: a literal, a global, "
                "a closure value, or arithmetic on those"
            )
    return value
