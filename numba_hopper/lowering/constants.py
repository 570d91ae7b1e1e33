"""Constant folding on a function's Numba IR.

Numba's literal types are not sufficient: `2 * N` is not a literal, and a loop variable is typed as one until
its second assignment has been typed. This module follows definitions instead.
"""

import dataclasses
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
from numba import cuda
from numba.cuda import types

from numba_hopper import lang
from numba_hopper.errors import Line
from numba_hopper.isa.arguments import Space
from numba_hopper.lang.folding import FOLDABLE_FUNCTIONS
from numba_hopper.lang.functions import CompileTime
from numba_hopper.lang.primitives import SHARED_ARRAY_ALIGNMENT
from numba_hopper.lowering import numba_internals
from numba_hopper.lowering.numba_internals import (
    NumbaType,
    TypingContext,
    numba_ir,
)
from numba_hopper.lowering.source_location import attach_source_location
from numba_hopper.lowering.types import (
    LibraryType,
    NotConstant,
    StateSpaceArray,
    get_constant,
    make_constant_type,
    normalize_constant,
    to_numpy_dtype,
)

type _Allocation = tuple[Space, tuple[int, ...], int]  # state space, shape, alignment
type ConstantValue = Any  # any Python object that is known at compile time

_ARRAY_SPACES: dict[object, Space] = {cuda.shared.array: "shared", cuda.local.array: "local"}
_PURE_FUNCTIONS = (*FOLDABLE_FUNCTIONS, lang.cdiv, lang.const)


def is_foldable(value: object) -> bool:
    """Whether Python's operators on `value` give the same results as a kernel's."""
    if isinstance(value, tuple):
        return all(map(is_foldable, value))
    if type(value) is int:
        return -(2**63) <= value < 2**64
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value).__hash__ is not None
    return value is None or type(value) in (bool, float, str, slice) or isinstance(value, np.dtype)


class ConstantFolder:
    """Evaluates the variables of one function at compile time, for given argument types."""

    def __init__(
        self,
        context: TypingContext,
        func_ir: numba_ir.FunctionIR,
        argument_types: Sequence[NumbaType],
        inferred: Callable[[str], NumbaType | None] | None = None,
    ) -> None:
        self.context = context
        self.blocks = func_ir.blocks
        self.argument_types = argument_types
        self._inferred: Callable[[str], NumbaType | None] = lambda name: None
        self._values: dict[str, ConstantValue] = {}
        self.live = set(self.blocks)
        self._find_live_blocks()
        if inferred:
            self._inferred = inferred
            self._values = {name: value for name, value in self._values.items() if value is not NotConstant}

    def _find_live_blocks(self) -> None:
        """Remove the branches that constants exclude, until that makes no further variable constant."""
        while True:
            self._definitions = defaultdict(list)
            for label in self.live:
                for assignment in self.blocks[label].find_insts(numba_ir.Assign):
                    self._definitions[assignment.target.name].append(assignment.value)
            self._values.clear()
            reached, pending = set(), [min(self.blocks)]
            while pending:
                label = pending.pop()
                if label not in reached:
                    reached.add(label)
                    pending += self.get_successors(self.blocks[label].terminator)
            if reached == self.live:
                return
            self.live = reached

    def get_successors(self, terminator: numba_ir.Terminator) -> list[int]:
        """Return the labels of the blocks that can follow `terminator`."""
        if isinstance(terminator, numba_ir.Branch):
            try:
                return [terminator.truebr if self.get_constant_value(terminator.cond) else terminator.falsebr]
            except NotConstant:
                pass
        return list(terminator.get_targets())

    def get_definition(self, var: numba_ir.Var) -> numba_ir.Inst | None:
        """Return the only expression that defines `var`, following copies, or None if there are several."""
        for _ in range(len(self._definitions) + 1):
            found = self._definitions.get(var.name, ())
            if len(found) != 1:
                return None
            source = found[0]
            if isinstance(source, numba_ir.Expr) and source.op == "phi":
                pairs = zip(source.incoming_blocks, source.incoming_values, strict=True)
                live = [value for label, value in pairs if label in self.live]
                source = live[0] if len(live) == 1 else source
            elif isinstance(source, numba_ir.Expr) and source.op in ("cast", "exhaust_iter"):
                source = source.value
            elif (
                isinstance(source, numba_ir.Expr)
                and source.op == "static_getitem"
                and type(source.index) is int
            ):
                items = self.get_tuple_items(source.value)
                source = items[source.index] if items and -len(items) <= source.index < len(items) else source
            if not isinstance(source, numba_ir.Var):
                return source
            var = source
        return None

    def get_tuple_items(self, var: numba_ir.Var) -> list[numba_ir.Var] | None:
        """Return the elements of the tuple display that defines `var`, or None."""
        source = self.get_definition(var)
        return source.items if isinstance(source, numba_ir.Expr) and source.op == "build_tuple" else None

    def get_constant_value(self, var: numba_ir.Var) -> ConstantValue:
        """Return the constant value of `var`. Raises `NotConstant`."""
        value = self.get_object(var)
        if isinstance(value, np.int64 | np.float64 | np.bool_):
            return value.item()
        if not (is_foldable(value) or self._is_static(var)):
            raise NotConstant
        return value

    def _is_static(self, var: numba_ir.Var) -> bool:
        source = self.get_definition(var)
        return (
            isinstance(source, numba_ir.Expr)
            and source.op == "call"
            and isinstance(self.get_callee(source), CompileTime)
        )

    def get_object(self, var: numba_ir.Var) -> ConstantValue:
        """Like `get_constant_value`, but also returns modules, functions and classes."""
        if var.name not in self._values:
            self._values[var.name] = NotConstant
            self._values[var.name] = normalize_constant(self._evaluate(var))
        if self._values[var.name] is NotConstant:
            raise NotConstant
        return self._values[var.name]

    def get_callee(self, call: numba_ir.Expr) -> ConstantValue:
        """Return the Python object that `call` calls, or None if it is not constant."""
        try:
            return self.get_object(call.func)
        except NotConstant:
            return None

    def get_type(self, var: numba_ir.Var) -> NumbaType | None:
        """Return the type of `var`, or None. Before inference, only arguments and their fields have one."""
        source = self.get_definition(var)
        if isinstance(source, numba_ir.Arg):
            return self.argument_types[source.index]
        if isinstance(source, numba_ir.Expr) and source.op == "getattr":
            owner = self.get_type(source.value)
            if isinstance(owner, LibraryType):
                return self.context.resolve_getattr(owner, source.attr)
        return self._inferred(var.name)

    def _evaluate(self, var: numba_ir.Var) -> ConstantValue:
        source = self.get_definition(var)
        if isinstance(source, numba_ir.Const | numba_ir.Global | numba_ir.FreeVar):
            return getattr(source.value, "_numba_hopper_constant_", source.value)
        if isinstance(source, numba_ir.Arg):
            return get_constant(self.argument_types[source.index])
        if not isinstance(source, numba_ir.Expr):
            raise NotConstant
        if source.op == "getattr":
            return self._evaluate_attribute(var, source)
        if source.op == "call":
            return self._evaluate_call(var, source)
        if source.op == "build_tuple":
            return tuple(self.get_object(item) for item in source.items)
        if source.op == "unary":
            return self._try_apply(source.fn, self.get_constant_value(source.value))
        if source.op in ("binop", "inplace_binop"):
            return self._evaluate_binary(
                source.immutable_fn if source.fn in numba_internals.INPLACE_OPERATORS else source.fn,
                source.lhs,
                source.rhs,
            )
        if source.op in ("getitem", "static_getitem"):
            index = source.index if source.op == "static_getitem" else self.get_constant_value(source.index)
            base_type = self.get_type(source.value)
            if isinstance(base_type, types.BaseTuple) and type(index) is int and self._is_exact(source.value):
                return get_constant(
                    self._try_apply(operator.getitem, base_type.types, index, require_foldable=False)
                )
            return self._try_apply(operator.getitem, self.get_constant_value(source.value), index)
        raise NotConstant

    def _is_exact(self, var: numba_ir.Var) -> bool:
        """Whether literals in the type of `var` are final, because this library or the caller set it."""
        source = self.get_definition(var)
        if isinstance(source, numba_ir.Expr) and source.op in ("getattr", "call"):
            return isinstance(
                self.get_type(source.value if source.op == "getattr" else source.func), LibraryType
            )
        return isinstance(source, numba_ir.Arg)

    def _try_apply(
        self, function: Callable[..., object], *args: object, require_foldable: bool = True
    ) -> ConstantValue:
        try:
            value = function(*args)
        except (ArithmeticError, LookupError, TypeError, ValueError):
            raise NotConstant from None  # Numba compiles the run-time behavior
        if (require_foldable and not is_foldable(value)) or (
            type(value) is int and value >= 2**63 > max(a for a in (*args, 0) if type(a) is int)
        ):
            raise NotConstant
        return value

    def _evaluate_binary(
        self, function: Callable[..., object], left: numba_ir.Var, right: numba_ir.Var
    ) -> ConstantValue:
        if function in (operator.is_, operator.is_not):
            for operand, other in ((left, right), (right, left)):
                known_type = self.get_type(operand)
                if (
                    known_type
                    and not isinstance(known_type, types.Optional)
                    and self._is_exact(operand)
                    and self.get_constant_value(other) is None
                ):
                    return (known_type == types.none) == (function is operator.is_)
        return self._try_apply(function, self.get_constant_value(left), self.get_constant_value(right))

    def _evaluate_attribute(self, var: numba_ir.Var, source: numba_ir.Expr) -> ConstantValue:
        owner = self.get_type(source.value)
        if isinstance(owner, types.Array) and source.attr in ("dtype", "ndim"):
            return to_numpy_dtype(owner.dtype) if source.attr == "dtype" else owner.ndim
        if source.attr in ("size", "shape") and (static := self._get_static_array(source.value)):
            return static[1] if source.attr == "shape" else math.prod(static[1])
        if isinstance(owner, LibraryType):
            return get_constant(self.get_type(var))
        value = self.get_object(source.value)
        if (is_foldable(value) or isinstance(value, ModuleType | type)) and hasattr(value, source.attr):
            return getattr(value, source.attr)
        raise NotConstant

    def _evaluate_call(self, var: numba_ir.Var, call: numba_ir.Expr) -> ConstantValue:
        callee = self.get_callee(call)
        if call.vararg is None and isinstance(callee, CompileTime):
            args = [self.get_constant_value(arg) for arg in call.args]
            kwargs = {name: self.get_constant_value(arg) for name, arg in call.kws}
            with attach_source_location(inner=Line(call.loc.filename, call.loc.line)):
                return callee(*args, **kwargs)
        if (
            callee is isinstance
            and (known_type := self.get_type(call.args[0]))
            and self._is_exact(call.args[0])
        ):
            return _is_instance(known_type, self.get_object(call.args[1]))
        if callee is len and (length := self._get_length(call.args[0])) is not None:
            return length
        if any(callee is pure for pure in _PURE_FUNCTIONS) and not (call.kws or call.vararg):
            function = (lambda value: value) if callee is lang.const else callee
            return self._try_apply(function, *(self._get_pure_argument(arg) for arg in call.args))
        if self._is_exact(var):
            return get_constant(self.get_type(var))
        raise NotConstant

    def _get_pure_argument(self, var: numba_ir.Var) -> ConstantValue:
        value = self.get_object(var)
        return int(value) if isinstance(value, np.integer) else self.get_constant_value(var)

    def _get_length(self, var: numba_ir.Var) -> int | None:
        known_type = self.get_type(var)
        if isinstance(known_type, types.BaseTuple):
            return len(known_type)
        if isinstance(known_type, LibraryType):
            return get_constant(self.context.resolve_function_type(len, (known_type,), {}).return_type)
        static = self._get_static_array(var)
        return static[1][0] if static else None

    def _get_static_array(self, var: numba_ir.Var) -> _Allocation | None:
        """Return the state space, shape and alignment of an array of constant size, or None."""
        known_type = self.get_type(var)
        if isinstance(known_type, StateSpaceArray) and known_type.count and known_type.ndim == 1:
            return known_type.space, (known_type.count,), known_type.alignment or 0
        allocation = self._get_allocation(var)
        return allocation if allocation and 0 not in allocation[1] else None

    def _get_allocation(self, var: numba_ir.Var) -> _Allocation | None:
        call = self.get_definition(var)
        if not (isinstance(call, numba_ir.Expr) and call.op == "call"):
            return None
        space = next((space for stub, space in _ARRAY_SPACES.items() if stub is self.get_callee(call)), None)
        if space is None:
            return None
        arguments = {**dict(zip(("shape", "dtype", "alignment"), call.args, strict=False)), **dict(call.kws)}
        shape = self.get_constant_value(arguments["shape"])
        alignment = self.get_constant_value(arguments["alignment"]) if "alignment" in arguments else None
        return (
            space,
            shape if isinstance(shape, tuple) else (shape,),
            max(alignment or 0, SHARED_ARRAY_ALIGNMENT),
        )

    def refine(self, var: numba_ir.Var, inferred: NumbaType, in_kernel: bool) -> NumbaType:
        """Return the `inferred` type of `var`, with its constant value or its array's state space added."""
        try:
            value = self.get_constant_value(var)
            if not isinstance(inferred, types.BaseNamedTuple):
                return make_constant_type(value)
        except NotConstant:
            pass
        if isinstance(inferred, types.BaseAnonymousTuple) and (items := self.get_tuple_items(var)):
            return types.Tuple([self.refine(item, self._inferred(item.name), in_kernel) for item in items])
        if type(inferred) is types.Array:
            return self._infer_space(var, inferred, in_kernel)
        return inferred if self._is_exact(var) else types.unliteral(inferred)

    def _infer_space(self, var: numba_ir.Var, array: types.Array, in_kernel: bool) -> NumbaType:
        source = self.get_definition(var)
        if allocation := self._get_allocation(var):
            space, shape, alignment = allocation
            return StateSpaceArray(array, space, math.prod(shape) or None, alignment)
        if isinstance(source, numba_ir.Arg) and in_kernel:
            return StateSpaceArray(array, "global")
        if isinstance(source, numba_ir.Expr) and source.op in ("getitem", "static_getitem"):
            base_type = self._inferred(source.value.name)
            if type(base_type) is types.Array and isinstance(
                base_type := self._infer_space(source.value, base_type, in_kernel), StateSpaceArray
            ):
                return StateSpaceArray(array, base_type.space)
        return array

    def is_constant_after_unrolling(self, var: numba_ir.Var) -> bool:
        """Whether `var` depends only on constants and on the indices of `unroll` loops."""
        try:
            self.get_constant_value(var)
            return True
        except NotConstant:
            source = self.get_definition(var)
        if not isinstance(source, numba_ir.Expr):
            return False
        if source.op == "call":
            return self.get_callee(source) is lang.unroll or (
                any(self.get_callee(source) is pure for pure in _PURE_FUNCTIONS)
                and all(map(self.is_constant_after_unrolling, source.args))
            )
        operations = ("binop", "unary", "pair_first", "iternext", "getiter")
        return source.op in operations and all(map(self.is_constant_after_unrolling, source.list_vars()))


def _is_instance(known_type: NumbaType, expected: object) -> bool:
    if isinstance(expected, tuple):
        return any(_is_instance(known_type, candidate) for candidate in expected)
    if expected is tuple:
        return isinstance(known_type, types.BaseTuple)
    if expected is str:
        return isinstance(known_type, types.StringLiteral | types.UnicodeType)
    if isinstance(expected, type) and issubclass(expected, lang.Record):
        return issubclass(getattr(known_type, "record_class", object), expected)
    raise NotConstant
