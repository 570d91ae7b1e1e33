"""Typing `@device_function`s: each is constant-folded and typed once per tuple of refined argument types."""

import contextlib
from collections.abc import Iterator

from numba.cuda import types

from numba_hopper.errors import Invalid
from numba_hopper.lang.functions import DeviceFunction
from numba_hopper.lowering import numba_internals
from numba_hopper.lowering.calls import Call, CalleeType
from numba_hopper.lowering.constants import ConstantFolder
from numba_hopper.lowering.fingerprint import is_immutable
from numba_hopper.lowering.numba_internals import (
    TYPING_ERRORS,
    NumbaType,
    TypedFunction,
    TypingContext,
    numba_ir,
)
from numba_hopper.lowering.types import NotConstant, describe_type, make_constant_type

MAX_DEPTH = 24


type _Key = tuple[DeviceFunction, tuple[NumbaType, ...]]


class _InstanceCache:
    """Typed device functions. One that can reach a user's globals is kept for a single compile only."""

    def __init__(self) -> None:
        self._compile_flags: object = None
        self._target = ""
        self._current: dict[_Key, TypedFunction] = {}
        self._immutable: dict[tuple[_Key, str], TypedFunction] = {}

    def find(self, key: _Key) -> TypedFunction | None:
        """Return the instance for `key`, if there is one that is valid in the current compile."""
        if (flags := numba_internals.get_compile_flags(outermost=True)) is not self._compile_flags:
            self._compile_flags, self._current = flags, {}
            self._target = repr((flags.fastmath, flags.compute_capability))
        return self._current.get(key) or self._immutable.get((key, self._target))

    def add(self, key: _Key, instance: TypedFunction) -> TypedFunction:
        """Store and return `instance`."""
        if is_immutable(key):
            self._immutable[key, self._target] = instance
        else:
            self._current[key] = instance
        return instance


_instances = _InstanceCache()
_being_typed: list[_Key] = []


def specialize_function(call: Call) -> TypedFunction:
    """Return the callee of `call`, folded and typed for its arguments."""
    key = call.callee, tuple(call.types.values())
    if not (instance := _instances.find(key)):
        if key in _being_typed or len(_being_typed) >= MAX_DEPTH:
            raise Invalid(
                f"it calls itself on run-time values, or its recursion exceeds MAX_DEPTH={MAX_DEPTH}; "
                "write a loop"
            )
        for name, expected in call.callee.record_parameters.items():
            if not issubclass(getattr(call.types[name], "record_class", object), expected):
                raise Invalid(
                    f"{name} is {describe_type(call.types[name])}, but must be a {expected.__name__}"
                )
        _being_typed.append(key)
        try:
            with numba_internals.memoize_lookups():
                instance = _instances.add(key, _instantiate(call.context, *key))
        except TYPING_ERRORS:
            _raise_argument_error(call)
            raise
        finally:
            _being_typed.pop()
    return instance


def _raise_argument_error(call: Call) -> None:
    """Report a typing error in `device/` as a wrong argument, unless a function was passed to it."""
    functions = (CalleeType, types.Dispatcher)
    if str(call.callee.__module__).startswith("numba_hopper.device.") and not any(
        isinstance(numba_type, functions) for numba_type in call.types.values()
    ):
        given = ", ".join(
            f"{name} is {describe_type(numba_type)}"
            for name, numba_type in call.types.items()
            if name != "self" and numba_type != types.none
        )
        raise Invalid(f"it cannot take these arguments: {given}") from None


def _instantiate(
    context: TypingContext, function: DeviceFunction, arguments: tuple[NumbaType, ...]
) -> TypedFunction:
    func_ir = numba_internals.translate_bytecode(function.function)
    if func_ir.func_id.is_generator or any(
        any(block.find_insts(numba_ir.EnterWith)) for block in func_ir.blocks.values()
    ):
        raise Invalid("a device function cannot use `yield` or `with`")
    if any(any(block.find_exprs("make_function")) for block in func_ir.blocks.values()):
        numba_internals.inline_closures(func_ir)
    _fold_constants(func_ir, ConstantFolder(context, func_ir, arguments))
    func_ir, typemap, restype, calltypes = numba_internals.infer_types(context, func_ir, arguments)
    constants = ConstantFolder(context, func_ir, arguments, typemap.get)
    returned = [
        block.terminator.value
        for block in func_ir.blocks.values()
        if isinstance(block.terminator, numba_ir.Return)
    ]
    if len(returned) == 1:
        restype = constants.refine(returned[0], restype, in_kernel=False)
    return TypedFunction(numba_internals.strip_phis(func_ir), typemap, restype, calltypes)


class BoxedConstant:
    """A constant that Numba cannot type by itself, or not precisely enough."""

    def __init__(self, value: object) -> None:
        self._numba_hopper_constant_ = value
        self._numba_type_ = make_constant_type(value)

    def __iter__(self) -> Iterator[object]:
        """Numba searches a global tuple for literals. It finds none here, and keeps `_numba_type_`."""
        yield self


def _fold_constants(func_ir: numba_ir.FunctionIR, constants: ConstantFolder) -> None:
    """Remove the branches that constants exclude, and replace constant expressions by their values."""
    blocks = {label: block for label, block in func_ir.blocks.items() if label in constants.live}
    folded = []
    for block in blocks.values():
        for assignment in block.find_insts(numba_ir.Assign):
            with contextlib.suppress(NotConstant):
                if not isinstance(assignment.value, numba_ir.Arg):
                    folded.append((assignment, constants.get_constant_value(assignment.target)))
        if len(targets := constants.get_successors(block.terminator)) == 1:
            block.body[-1] = numba_ir.Jump(targets[0], block.terminator.loc)
    for assignment, value in folded:
        is_literal = (
            isinstance(value, int | float | str | slice | None) or hasattr(value, "_fields") or value == ()
        )
        assignment.value = (
            numba_ir.Const(value, assignment.loc)
            if is_literal
            else numba_ir.Global("constant", BoxedConstant(value), assignment.loc)
        )
    func_ir.blocks = blocks
    _remove_unused_lookups(blocks, constants)


def _remove_unused_lookups(blocks: dict[int, numba_ir.Block], constants: ConstantFolder) -> None:
    """Remove the lookups that only folded expressions needed: Numba may have no type for them."""

    def is_lookup(statement: numba_ir.Stmt) -> bool:
        if not isinstance(statement, numba_ir.Assign) or isinstance(statement.value, numba_ir.Arg):
            return False
        try:
            constants.get_object(statement.target)
        except NotConstant:
            return False
        return True

    used: set[str] = set()
    statements = [statement for block in blocks.values() for statement in block.body]
    optional = {statement.target.name: statement for statement in statements if is_lookup(statement)}
    pending = [statement for statement in statements if not is_lookup(statement)]
    while pending:
        for var in pending.pop().list_vars():
            if var.name not in used:
                used.add(var.name)
                pending += [optional[var.name]] if var.name in optional else []
    for block in blocks.values():
        block.body = [
            statement
            for statement in block.body
            if not (is_lookup(statement) and statement.target.name not in used)
        ]
