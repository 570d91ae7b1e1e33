"""Static checks for errors that the compiler reports, but that Python would run silently."""

import operator
from collections import Counter
from collections.abc import Callable
from types import FunctionType
from typing import Any

from numba_hopper.errors import CompileError, Invalid
from numba_hopper.isa import hints
from numba_hopper.sim.core.errors import get_source_line
from numba_hopper.sim.core.numbers import KernelValue
from numba_hopper.sim.cuda_api.cuda_module import CUDA, DIM3_VARIABLES
from numba_hopper.sim.frontend.dataflow import DataflowAnalysis
from numba_hopper.sim.frontend.ir import Step, get_steps

_COMPUTED = object()


def check_function(
    function: FunctionType, analysis: DataflowAnalysis, is_module: Callable[[Any], bool], folds: bool
) -> None:
    """Check the steps of a translated function that `analysis` reached."""
    steps = get_steps(function.__code__)
    assignments = Counter(step.target for step in steps)
    known: dict[str, Any] = {}
    members: dict[str, str] = {}  # the variables that hold a member of a module, and its name
    for step in (steps[number] for number in sorted(analysis.reached)):
        values = [known.get(name) for name in step.inputs]
        try:
            _check_operands(step, values, members)
            if step.action == "call" and not folds:
                _check_shape(step, values)
            is_member = step.action == "attribute" and is_module(values[0]) and step.detail != "laneid"
            value = (
                _get_module_member(values[0], step.detail, analysis.is_conservative)
                if is_member
                else _evaluate_step(function, step, values)
            )
        except Invalid as error:
            raise CompileError(str(error), get_source_line(function.__code__, step.offset)) from None
        if assignments[step.target] == 1:
            known[step.target] = value
            if is_member or (step.action == "copy" and step.inputs[0] in members):
                members[step.target] = step.detail if is_member else members[step.inputs[0]]


def _get_module_member(module: KernelValue, name: str, may_be_dropped: bool) -> KernelValue:
    try:
        return getattr(module, name)
    except AttributeError as error:
        if may_be_dropped:
            return None
        raise Invalid(f"{error}{hints.suggest_name(name, dir(error.obj))}") from None


def _evaluate_step(function: FunctionType, step: Step, values: list[Any]) -> KernelValue:
    match step.action:
        case "operate":
            return None if step.detail is operator.matmul else _COMPUTED
        case "lookup":
            return function.__globals__.get(step.detail, bool if step.detail == "bool" else None)
        case "constant":
            return step.detail
        case "copy":
            return values[0]
        case "pack":
            return tuple(values)
    return None


def _check_operands(step: Step, values: list[Any], members: dict[str, str]) -> None:
    is_condition = step.action == "call" and values[0] is bool
    if step.detail is operator.matmul or not (is_condition or step.action in ("operate", "item", "store")):
        return
    is_test = step.detail in (operator.eq, operator.ne, operator.is_, operator.is_not)
    if is_test and not any(isinstance(value, int | float) for value in values):
        return  # it may be asking which function a kernel was made with
    for name, value in zip(step.inputs, values, strict=True):
        if any(value is triple for triple in DIM3_VARIABLES):
            raise Invalid(hints.DIM3_AS_SCALAR)
        if name in members and isinstance(value, FunctionType):
            raise Invalid(hints.format_uncalled_function(members[name]))


def _check_shape(step: Step, values: list[Any]) -> None:
    function, *arguments = values
    if function is CUDA.shared.array or function is CUDA.local.array:
        sides = (side for each in arguments for side in (each if type(each) is tuple else (each,)))
        if any(side is _COMPUTED for side in sides):
            raise Invalid(hints.NON_CONSTANT_SHAPE)
