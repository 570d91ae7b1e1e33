"""Abstract interpretation of a function's steps, iterated to a fixed point."""

import contextlib
import dis
import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

from numba_hopper.sim.core.numbers import Bool, Undefined, get_number_type, to_runtime_number
from numba_hopper.sim.cuda_api import functions
from numba_hopper.sim.frontend import abstract_values, call_typing
from numba_hopper.sim.frontend.abstract_values import (
    NUMBERS,
    UNKNOWN,
    AbstractPointer,
    AbstractRecord,
    AbstractValue,
)
from numba_hopper.sim.frontend.cast_insertion import RESULT, UNBOX_BOOL, Cast
from numba_hopper.sim.frontend.ir import Step, get_nonlocal_value, get_steps

type Variables = dict[str, AbstractValue]


class _UnresolvedBranch(BaseException):
    """The analysis cannot determine whether the compiler prunes a branch."""


def _find_nonlocal_stores(code: CodeType) -> Iterator[str]:
    for nested in (each for each in code.co_consts if isinstance(each, CodeType)):
        yield from (each.argval for each in dis.get_instructions(nested) if each.opname == "STORE_DEREF")
        yield from _find_nonlocal_stores(nested)


def _find_loop_carried(steps: list[Step]) -> set[str]:
    """Return the variables that are computed from their own earlier values."""
    sources: dict[str, set[str]] = defaultdict(set)
    for step in steps:
        if step.detail is not operator.matmul:
            sources[step.target] |= {source for name in step.inputs for source in (name, *sources[name])}
    return {name for name, found in sources.items() if name in found}


class DataflowAnalysis:
    """The types in one call of a function. A value whose type is unknown is not cast.

    Attributes:
        casts: The cast for each slot.
        reached: The indices of the steps that constant conditions do not prune.
        is_conservative: Whether the compiler may prune more steps. Then only loop-carried variables are cast.
        constants: For each call that may need constants, which of its numeric arguments are constant.
        mismatched_steps: The steps whose Python semantics differ from the compiled code's.
    """

    def __init__(self, function: FunctionType, arguments: Variables, folds: bool) -> None:
        self._function, self._folds, self._steps = function, folds, get_steps(function.__code__)
        self._used = {name for step in self._steps for name in step.inputs}
        self._nonlocals = set(_find_nonlocal_stores(function.__code__))
        arguments = arguments | dict.fromkeys(self._nonlocals, UNKNOWN)
        self.is_conservative = False
        try:
            self._run_to_fixed_point(arguments)
        except _UnresolvedBranch:
            self.is_conservative, self._loop_carried = True, _find_loop_carried(self._steps)
            self._run_to_fixed_point(arguments)

    def _run_to_fixed_point(self, arguments: Variables) -> None:
        self.casts: dict[str, Cast] = {}
        self.reached: set[int] = set()
        self.constants: dict[Step, list[bool]] = {}
        self.mismatched_steps: set[Step] = set()
        self._entries = {0: arguments}  # the variables at the start of each basic block
        self._predecessors: dict[int, dict[int, Variables]] = defaultdict(dict)  # by block, then jump
        worklist, results = {0}, dict[int, Any]()
        while worklist:
            worklist.remove(start := min(worklist))
            self._in_header = start > 0 and self._is_loop(start)
            variables = dict(self._entries[start])
            pc = self._evaluate_block(start, variables)
            step = self._steps[pc]
            value = variables.get(step.inputs[0], UNKNOWN) if step.inputs else True
            if step.action == "return":
                results[pc] = value
            elif step.action == "jump":
                if value is UNKNOWN and self._folds:
                    self._mark_unresolved_branch()
                targets = [step.detail[not value]] if type(value) is bool else step.detail
                worklist.update([to for to in targets if self._merge_into(pc, to, dict(variables))])
        is_known = results and not self.is_conservative
        self.result = functools.reduce(abstract_values.join, results.values()) if is_known else UNKNOWN
        self.casts[RESULT] = Cast(RESULT, abstract_values.get_cast_target(self.result))

    def _mark_unresolved_branch(self) -> None:
        if not self.is_conservative:
            raise _UnresolvedBranch

    def _is_loop(self, start: int) -> bool:
        return max(self._predecessors[start]) >= start

    def _join_branches(self, one: AbstractValue, other: AbstractValue) -> AbstractValue:
        is_widened = not abstract_values.are_equal(
            abstract_values.to_runtime(one), abstract_values.to_runtime(other)
        )
        return UNKNOWN if self.is_conservative and is_widened else abstract_values.join(one, other)

    def _evaluate_block(self, start: int, variables: Variables) -> int:
        """Evaluate the basic block at `start`, and return the index of its terminator."""
        for pc in itertools.count(start):
            step = self._steps[pc]
            self.reached.add(pc)
            if step.action in ("jump", "return", "raise"):
                break
            if step.action == "delete":
                variables.pop(step.detail, None)
            elif step.target:
                values, result = [variables.get(name, UNKNOWN) for name in step.inputs], UNKNOWN
                with contextlib.suppress(Exception):  # a thread that executes the step reports the error
                    result = abstract_values.abstract_value(self._evaluate_step(step, *values))
                variables[step.target] = (
                    UNKNOWN if step.target.partition(".")[0] in self._nonlocals else result
                )
        return pc

    def _merge_into(self, jump: int, to: int, variables: Variables) -> bool:
        """Merge `variables` into the entry state of step `to`, and return whether that state changed."""
        predecessors, before = self._predecessors[to], self._entries.get(to)
        predecessors[jump] = variables
        is_loop = self._is_loop(to)
        merged = dict(before) if is_loop and before else {}
        for name, value in itertools.chain.from_iterable(each.items() for each in predecessors.values()):
            merged[name] = (abstract_values.join if is_loop else self._join_branches)(
                merged.get(name, value), value
            )
        self._entries[to] = merged
        return before is None or not all(
            abstract_values.are_equal(before.get(name), merged[name]) for name in merged
        )

    def _evaluate_step(self, step: Step, *values: AbstractValue) -> AbstractValue:
        match step.action:
            case "constant":
                return step.detail
            case "lookup" | "captured":
                return get_nonlocal_value(self._function, step)
            case "copy" | "unpack" | "loop":
                return values[0]
            case "pack":
                return values
            case "next":
                return abstract_values.get_item(values[0], Bool(1)), Bool(1)
            case "member":
                return self._evaluate_subscript(values[0], step.detail)
            case "item":
                return self._evaluate_subscript(*values)
            case "attribute":
                member = abstract_values.get_attribute(values[0], step.detail)
                return self._infer_result(member.fget, values, {}) if type(member) is property else member
            case "spread":
                return self._evaluate_call(step._replace(detail=()), *values[:-1], *values[-1])
            case "operate":
                return self._evaluate_operator(step, *values)
            case "call":
                return self._evaluate_call(step, *values)
        return UNKNOWN

    def _evaluate_operator(self, step: Step, *values: AbstractValue) -> AbstractValue:
        operation = step.detail
        if type(values[0]) is Cast and values[0].slot == UNBOX_BOOL.slot:
            return values[1]
        if type(values[0]) is Cast:
            is_certain = not self.is_conservative or (
                self._in_header and step.inputs[1] in self._loop_carried
            )
            to = abstract_values.get_cast_target(values[1]) if is_certain else None
            self.casts[values[0].slot] = values[0]._replace(to=to)
            return values[1]
        self.mismatched_steps.discard(step)
        if operation in (operator.is_, operator.is_not):
            return self._evaluate_identity(step, *values)
        if type(values[0]) is AbstractPointer and operation in (operator.add, operator.sub):
            return values[0]
        if operation is operator.add and all(type(value) is tuple for value in values):
            return operation(*values)
        if not all(isinstance(value, NUMBERS) and type(value) is not Undefined for value in values):
            return operation(*values) if abstract_values.is_constant(values) else UNKNOWN
        typed = to_runtime_number(operation(*map(to_runtime_number, values)))
        if not abstract_values.is_constant(values):
            return typed
        with contextlib.suppress(ArithmeticError):
            exact = operation(*values)
            if get_number_type(exact) is type(typed) and (exact == typed.v or exact != exact):
                return exact
            if type(exact) is int and exact - typed.v in (0, 2**64):  # the same bits
                return typed
        if not self._folds:
            self.mismatched_steps.add(step)
        return typed

    def _evaluate_identity(self, step: Step, *values: AbstractValue) -> AbstractValue:
        with_none = any(each is None for each in values) and not any(each is UNKNOWN for each in values)
        if with_none or abstract_values.is_constant(values):
            return step.detail(*values)
        if all(type(each) in (Bool, bool) for each in values):
            return Bool(1)
        self._mark_unresolved_branch()
        return UNKNOWN

    def _evaluate_subscript(self, owner: AbstractValue, index: AbstractValue) -> AbstractValue:
        if type(owner) is AbstractRecord:
            return self._infer_result(owner.record_class.__getitem__, (owner, index), {})
        return abstract_values.get_item(owner, index)

    def _evaluate_call(self, step: Step, function: Any, *values: AbstractValue) -> AbstractValue:
        args, keywords = step.split_arguments(values)
        if function is functions.BUILTINS["len"] and type(args[0]) is AbstractRecord:
            return self._infer_result(args[0].record_class.__len__, args, {})
        if (result := call_typing.evaluate_pure_call(function, args)) is not None:
            return result
        self.constants[step] = list(abstract_values.flag_constant_numbers(values))
        if type(function) is MethodType:
            function, args = function.__func__, (function.__self__, *args)
        if getattr(function, "is_compile_time", None) is True:
            is_known = abstract_values.is_constant(values) and not self.is_conservative
            return function(*args, **keywords) if is_known and step.target in self._used else UNKNOWN
        if step.target not in self._used and "specializer" not in getattr(function, "__dict__", ()):
            return UNKNOWN
        return self._infer_result(function, args, keywords)

    def _infer_result(
        self, function: Any, args: tuple[AbstractValue, ...], keywords: Variables
    ) -> AbstractValue:
        members = vars(function) if type(function) is FunctionType else {}
        if "specializer" in members:
            return function.specializer.specialize(args, keywords).result
        if "infer_result" in members:
            return function.infer_result(args, keywords)
        return call_typing.evaluate_intrinsic_call(function, args, keywords)
