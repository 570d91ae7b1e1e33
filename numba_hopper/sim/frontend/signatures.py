"""Argument and result conversions for the signatures passed to `cuda.jit`."""

from collections.abc import Callable, Sequence
from typing import Any

from numba_hopper.isa.tuples import rebuild_tuple
from numba_hopper.sim.core.errors import Uncompilable, Unmodelled
from numba_hopper.sim.core.numbers import (
    NUMBER_TYPES_BY_NAME,
    KernelValue,
    Number,
    NumberType,
    get_number_type,
)
from numba_hopper.sim.core.operators import unify_types
from numba_hopper.sim.frontend.abstract_values import UNKNOWN, AbstractArray, abstract_value
from numba_hopper.sim.memory.arrays import Array, ElementType
from numba_hopper.sim.memory.elements import get_element_type
from numba_hopper.sim.models.operands import describe_argument
from numba_hopper.sim.numba_internals import NumbaSignature, NumbaType, get_dtype_name, get_numpy_dtype


def get_numba_element_type(numba_type: NumbaType) -> ElementType | None:
    """Return the simulated type for a Numba scalar or record type, or None for any other type."""
    if number_type := NUMBER_TYPES_BY_NAME.get(get_dtype_name(numba_type)):
        return number_type
    return None if (dtype := get_numpy_dtype(numba_type)) is None else get_element_type(dtype)


def get_numba_number_type(numba_type: NumbaType) -> NumberType | None:
    """Return the simulated type for a Numba number type, or None for any other type."""
    element_type = get_numba_element_type(numba_type)
    return element_type if element_type and issubclass(element_type, Number) else None


def _accepts(numba_type: NumbaType, value: KernelValue, exactly: bool) -> bool:
    if isinstance(array := abstract_value(value), AbstractArray):
        return (
            getattr(numba_type, "ndim", None) == array.ndim
            and getattr(get_numba_element_type(numba_type.dtype), "dtype", None) == array.element_type.dtype
        )
    return not hasattr(numba_type, "ndim") and not (
        exactly
        and get_numba_number_type(numba_type)
        and get_numba_number_type(numba_type) is not get_number_type(value)
    )


def _rate_conversions(signature: NumbaSignature, args: Sequence[KernelValue]) -> tuple[int, int, int]:
    """Return the numbers of unsafe conversions, safe ones and promotions, by which Numba ranks signatures."""
    unsafe = safe = promotions = 0
    for numba_type, value in zip(signature.args, args, strict=True):
        if (target := get_numba_number_type(numba_type)) and target is not (source := get_number_type(value)):
            if unify_types(source, target) is not target:
                unsafe += 1
            elif source.kind == target.kind:
                promotions += 1
            else:
                safe += 1
    return unsafe, safe, promotions


def select_signature(signatures: Sequence[NumbaSignature], args: Sequence[KernelValue]) -> NumbaSignature:
    """Return the signature that takes these arguments."""
    for exactly in (True, False):
        found = [
            each
            for each in signatures
            if len(each.args) == len(args) and all(map(_accepts, each.args, args, [exactly] * len(args)))
        ]
        if len(found) == 1:
            return found[0]
    if found:
        return min(found, key=lambda signature: _rate_conversions(signature, args))
    given = "; ".join(str(describe_argument(arg)) for arg in args)
    raise Uncompilable(f"the arguments ({given}) do not fit {' or '.join(map(str, signatures))}")


def convert_kernel_arguments(
    signatures: Sequence[NumbaSignature], args: Sequence[KernelValue]
) -> list[KernelValue]:
    """Return a kernel's arguments converted by the matching signature.

    Numba does not check the arrays of a kernel that has one signature. Of the mismatches that this allows,
    only that of an integer's signedness is accepted here.
    """
    if len(signatures) == 1 and len(signatures[0].args) == len(args):
        args = list(map(_reinterpret_signedness, signatures[0].args, args))
    return list(map(convert_value, select_signature(signatures, args).args, args))


def _reinterpret_signedness(numba_type: NumbaType, value: KernelValue) -> KernelValue:
    declared = (
        isinstance(value, Array) and hasattr(numba_type, "ndim") and get_numba_number_type(numba_type.dtype)
    )
    is_mismatch = (
        declared and {declared.kind, value.dtype.kind} == {"i", "u"} and declared.itemsize == value.itemsize
    )
    return value.view(declared) if is_mismatch else value


def convert_value(numba_type: NumbaType, value: KernelValue) -> KernelValue:
    """Return `value` converted to `numba_type`."""
    if isinstance(value, tuple) and hasattr(numba_type, "types"):
        return rebuild_tuple(value, map(convert_value, numba_type.types, value))
    return kind(value) if (kind := get_numba_number_type(numba_type)) else value


def wrap_with_conversions(
    function: Callable[..., Any], signatures: Sequence[NumbaSignature]
) -> Callable[..., Any]:
    """Wrap a device function to convert its arguments and result by the matching signature."""

    def call(*args: KernelValue, **kwargs: Any) -> KernelValue:
        if kwargs:
            raise Unmodelled("keyword arguments to a function that has a signature")
        signature = select_signature(signatures, args)
        return convert_value(signature.return_type, function(*map(convert_value, signature.args, args)))

    def infer_result(args: Sequence[KernelValue], kwargs: dict[str, Any]) -> KernelValue:
        return_type = select_signature(signatures, args).return_type
        number_type = get_numba_number_type(return_type)
        return number_type(1) if number_type else UNKNOWN

    vars(call)["infer_result"] = infer_result
    return call
