"""Dispatching an instruction call: its declaration checks the arguments, and its model executes it."""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from numba_hopper.errors import Invalid
from numba_hopper.isa import kinds
from numba_hopper.isa.declarations import Declaration, Instruction
from numba_hopper.isa.forms import Form, Operand
from numba_hopper.isa.targets import Arch, check_target
from numba_hopper.sim.core.errors import Uncompilable, Unmodelled, UnmodelledStub
from numba_hopper.sim.core.numbers import NUMBER_TYPES, KernelValue, Number, Undefined, unbox
from numba_hopper.sim.core.threads import Thread, current
from numba_hopper.sim.memory.arrays import Array, KernelTensorMap, Pointer
from numba_hopper.sim.models.operands import check_compiler_rule, describe_argument
from numba_hopper.sim.models.registry import MODELS, PRIMITIVES, Model


@functools.cache
def _load_models() -> None:
    package = importlib.import_module("numba_hopper.sim.models")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")


def _find_model(instruction: Instruction, form: Form) -> Model | None:
    _load_models()
    if user_model := getattr(instruction, "simulate", None):
        return _make_user_model(instruction, user_model)
    return next((model for model in MODELS.get(instruction, ()) if model.covers(instruction, form)), None)


def _make_user_model(instruction: Instruction, function: Callable[..., Any]) -> Model:
    """Return the model that a user gave to `ptx.asm`."""

    def model(thread: Thread, *operands: Any) -> Any:
        return function(*operands)

    model.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            inspect.Parameter("thread", inspect.Parameter.POSITIONAL_ONLY),
            *instruction.signature.parameters.values(),
        ]
    )
    return Model(model, None, ())


def is_modelled(instruction: Any, form: Form) -> bool:
    """Return whether the simulator can run one of an instruction's forms."""
    return _find_model(instruction, form) is not None


def _get_value_key(value: KernelValue) -> object:
    if type(value) is Array:
        return _get_operand_key(value)
    return tuple(map(type, value)) if type(value) is tuple else type(value)


def _get_operand_key(value: KernelValue) -> object:
    kind = type(value)
    if kind is Pointer:
        return value.dtype, value.space
    if isinstance(value, Array):
        return value.dtype, value.space, value.alignment and (value.alignment, value.extents)
    if kind is KernelTensorMap:
        return value.map_layout
    return _get_value_key(value) if isinstance(value, Number | tuple) else (kind, value)


def _takes_value(kind: kinds.Kind) -> bool:
    if isinstance(kind, kinds.OneOf):
        return _takes_value(kind.vector) and _takes_value(kind.other)
    return _takes_value(kind.kind) if isinstance(kind, kinds.OptionalKind) else isinstance(kind, kinds.Value)


def _get_legal_values(kind: Any, bound: Mapping[str, Any]) -> Any:
    if isinstance(kind, kinds.OptionalKind | kinds.DependentKind):
        return _get_legal_values(
            kind.kind if isinstance(kind, kinds.OptionalKind) else kind.pick(bound), bound
        )
    return getattr(kind, "legal", None)


def _make_converter(operand: Operand, example: KernelValue, legal: Any) -> Callable[[Any], Any]:
    """Return a function that converts an argument like `example` to the model's operand."""
    if operand.role != "value":
        return (lambda array: array.base_pointer) if isinstance(example, Array) else lambda same: same
    kind = NUMBER_TYPES[operand.dtype]

    def convert(item: KernelValue) -> Any:
        if legal is None and type(item) is kind:
            return item.v
        value = item if type(item) is int else unbox(item)
        if legal is not None and value not in legal:
            kinds.check_legal_value(operand.name, int(value), legal)
        return kind.fit(value)

    return convert if operand.count is None else lambda items: tuple(map(convert, items))


def _make_boxer(returns: Operand | tuple[Operand, ...]) -> Callable[[Any], Any]:
    if isinstance(returns, tuple):
        boxers = list(map(_make_boxer, returns))
        return lambda values: tuple(box(value) for box, value in zip(boxers, values, strict=True))
    kind = NUMBER_TYPES[returns.dtype]

    def box(value: KernelValue) -> KernelValue:
        return value if type(value) is Undefined else kind.box(kind.fit(value))

    return box if returns.count is None else lambda values: tuple(map(box, values))


def bind_instruction(instruction: Instruction, args: Any, kwargs: Any) -> tuple[dict[str, Any], Form]:
    """Return the arguments of a call by name, and the form that they select."""
    try:
        bound = instruction.signature.bind(*args, **kwargs)
    except TypeError as mismatch:
        raise Uncompilable(str(mismatch)) from None
    bound.apply_defaults()
    described = {name: describe_argument(value) for name, value in bound.arguments.items()}
    return bound.arguments, check_compiler_rule(instruction.bind, described)


def _build_call_plan(instruction: Instruction, arch: Arch, args: Any, kwargs: Any) -> Callable[[Any], Any]:
    """Return a function of a call's arguments, valid for every call with the same types and constants."""
    arguments, form = bind_instruction(instruction, args, kwargs)
    check_compiler_rule(
        check_target, f"a call{form.condition}" if form.condition else "it", form.targets, arch
    )
    model = _find_model(instruction, form)
    if model is None:
        hint = "; give ptx.asm a simulate= function" * hasattr(instruction, "simulate")
        raise Unmodelled(f"{form.opcode.strip()}{hint}")
    order = [*list(arguments)[: len(args)], *kwargs]
    template, slots = [], []
    for position, name in enumerate(model.parameters, 1):
        template.append(form if name == "form" else form.settings.get(name))
        if name in form.inputs:
            legal = _get_legal_values(instruction.kinds[name], {**form.settings, **form.inputs})
            convert = _make_converter(form.inputs[name], arguments[name], legal)
            if name in order:
                slots.append((position, order.index(name), convert))
            else:
                template[-1] = convert(arguments[name])
    function, box = model.function, None if form.returns is None or form.retry else _make_boxer(form.returns)

    def call(values: Any) -> KernelValue:
        operands = [current.thread, *template]
        for position, source, convert in slots:
            operands[position] = convert(values[source])
        result = function(*operands)
        return box(result) if box else None

    call.form = form  # type: ignore[attr-defined]  # for `vectorized`
    return call


def _make_instruction_callable(instruction: Instruction) -> Callable[..., Any]:
    key_functions = {
        name: _get_value_key if _takes_value(kind) else _get_operand_key
        for name, kind in instruction.kinds.items()
    }
    positional = list(key_functions.values())
    plans: dict[object, Callable[[Any], Any]] = {}

    def get_plan(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[Any], Any]:
        arch = current.thread.launch.arch
        key = [get_key(arg) for get_key, arg in zip(positional, args, strict=False)]
        key += arch, len(args)
        for name, arg in kwargs.items():
            key += name, key_functions.get(name, type)(arg)
        plan = plans.get(frozen := tuple(key))
        if plan is None:
            plan = plans[frozen] = _build_call_plan(instruction, arch, args, kwargs)
        return plan

    def call(*args: Any, **kwargs: Any) -> KernelValue:
        try:
            return get_plan(args, kwargs)((*args, *kwargs.values()) if kwargs else args)
        except Invalid as error:
            raise _add_instruction_name(instruction, error, args, kwargs) from None

    vars(call).update(instruction=instruction, get_plan=get_plan)  # for `vectorized`
    return call


def _add_instruction_name(instruction: Instruction, error: Invalid, args: Any, kwargs: Any) -> Invalid:
    if type(error) is Invalid:
        try:  # plans are shared between constants, and the compiler may reject this one
            bind_instruction(instruction, args, kwargs)
        except Invalid as compile_error:
            error = compile_error
    if not str(error).startswith(instruction.title):
        error.args = (f"{instruction.title}: {error}",)
    return error


_CALLABLES: dict[Declaration, Callable[..., Any]] = {}


def get_callable(declaration: Any) -> Callable[..., Any]:
    """Return the function that a simulated kernel calls for an instruction or a primitive."""
    _load_models()
    if declaration in MODELS:
        return _CALLABLES.setdefault(declaration, _make_instruction_callable(declaration))
    if isinstance(declaration, Instruction):
        return _make_instruction_callable(declaration)
    return PRIMITIVES.get(declaration) or UnmodelledStub(declaration.title)
