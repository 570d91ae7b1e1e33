"""Vector implementations of the most frequent pure instructions. The others run in each thread."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numba_hopper import ptx
from numba_hopper.isa.forms import Form
from numba_hopper.isa.scalars import DType, f32, f64, get_unsigned_dtype
from numba_hopper.sim.core.numbers import NUMBER_TYPES, get_float_limits
from numba_hopper.sim.models import arithmetic
from numba_hopper.sim.vectorized.accesses import unpack_array
from numba_hopper.sim.vectorized.batch import Batch
from numba_hopper.sim.vectorized.values import REFERENCE_TYPES, get_example, has_reference, is_uniform
from numba_hopper.sim.vectorized.vectors import apply, broadcast


def _flush_subnormals(values: Any) -> Any:
    return np.where(abs(values) < arithmetic.MIN_NORMAL, np.copysign(0, values), values)


def _round(values: Any, dtype: DType) -> Any:
    """Return floats rounded to `dtype`, with the canonical NaN."""
    result = values.astype(f32).astype(dtype, copy=False)
    if np.count_nonzero(nans := np.isnan(result)):
        result[nans] = np.frombuffer(NUMBER_TYPES[dtype].pack(math.nan), dtype)
    return result


def _apply_to_floats(form: Form, function: Callable[..., Any], *operands: Any) -> Any:
    """The vector form of `arithmetic._apply`."""
    given = [operand for operand in operands if operand is not None]
    if type(given[0]) is tuple:
        return tuple(_apply_to_floats(form, function, *halves) for halves in zip(*given, strict=True))
    inputs, dtype = [operand.astype(f64) for operand in given], form.inputs["a"].dtype
    if ".ftz" in form.opcode:
        return _round(_flush_subnormals(function(*map(_flush_subnormals, inputs)).astype(f32)), dtype)
    return _round(function(*inputs), dtype)


def _approximate(form: Form, a: Any) -> Any:
    return _apply_to_floats(form, arithmetic.APPROXIMATIONS[form.opcode.partition(".")[0]], a)


def _arithmetic(form: Form, a: Any, b: Any, c: Any = None) -> Any:
    if form.settings["rounding"] != "rn":
        return NotImplemented
    return _apply_to_floats(form, arithmetic.OPERATIONS[form.opcode.partition(".")[0]], a, b, c)


def _min_max(form: Form, a: Any, b: Any, c: Any = None) -> Any:
    is_max, propagates_nan = form.opcode.startswith("max"), form.settings["nan"]

    def pick(one: Any, other: Any) -> Any:
        is_better = (other > one if is_max else other < one) | (other == one) & (np.signbit(one) == is_max)
        return np.where(is_better | np.isnan(other if propagates_nan else one), other, one)

    return _apply_to_floats(form, lambda *values: functools.reduce(pick, values), a, b, c)


def _cvt(form: Form, value: Any) -> Any:
    dtype = np.dtype(form.settings["dtype"])
    if NUMBER_TYPES[dtype].kind != "f":
        return NotImplemented

    def convert(values: Any) -> Any:
        values = values.astype(f32, copy=False)
        if form.settings["satfinite"] or dtype.itemsize == 1:
            largest = np.float32(get_float_limits(dtype).max)
            values = values.clip(-largest, largest)
        return _round(
            np.where(values <= 0, np.float32(0), values) if form.settings["relu"] else values, dtype
        )

    if type(value) is not tuple:
        return convert(value)
    pair = tuple(map(convert, value))
    if len(pair) != 2:
        return pair
    return pair if dtype == f32 else np.stack(pair, axis=1).view(get_unsigned_dtype(2 * dtype.itemsize))[:, 0]


_MODELS: dict[object, Callable[..., Any]] = {
    **{getattr(ptx, f"{name}_approx"): _approximate for name in arithmetic.APPROXIMATIONS},
    **{getattr(ptx, name): _arithmetic for name in arithmetic.OPERATIONS},
    ptx.max: _min_max,
    ptx.min: _min_max,
    ptx.cvt: _cvt,
}


def get_plan(batch: Batch, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Check a call of the instruction `function`, and return its plan (see `instruction_calls`)."""
    lane = batch.lanes.first
    return function.get_plan(get_example(args, lane), {k: get_example(v, lane) for k, v in keywords.items()})


def convert_operands(
    batch: Batch, function: Any, form: Form, args: tuple[Any, ...], keywords: dict[str, Any]
) -> dict[str, Any]:
    """Return the call's operands by name. Values become vectors, or tuples of them, of the operand's type."""
    parameters = function.instruction.signature.parameters
    arguments = dict(zip(parameters, args, strict=False)) | keywords

    def convert(value: Any, dtype: DType) -> Any:
        value = unpack_array(batch, value) if type(value) in REFERENCE_TYPES else value
        if isinstance(value, tuple):
            return tuple(convert(item, dtype) for item in value)
        return broadcast(apply(NUMBER_TYPES[dtype], value, lanes=batch.lanes), batch.width)

    operands = {name: arguments.get(name, parameters[name].default) for name in form.inputs}
    for name, operand in form.inputs.items():
        if operand.role == "value":
            operands[name] = convert(operands[name], operand.dtype)
    return operands


def execute_pure(batch: Batch, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Return the result of an instruction that has a vector implementation, or `NotImplemented`."""
    model = _MODELS.get(function.instruction)
    if model is None:
        return NotImplemented
    values = (*args, *keywords.values())
    if is_uniform(values) and not has_reference(values):
        return function(*args, **keywords)
    form = get_plan(batch, function, args, keywords).form
    return model(form, **convert_operands(batch, function, form, args, keywords))
