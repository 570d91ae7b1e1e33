"""Attributes and operators of this library's types. One resolver function types and lowers each."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba.cuda import types
from numba.cuda.extending import infer_getattr, lower_builtin, lower_getattr, lower_getattr_generic
from numba.cuda.typing.templates import (
    AbstractTemplate,
    AttributeTemplate,
    Signature,
    infer_global,
    signature,
)

from numba_hopper.lowering.calls import CalleeType
from numba_hopper.lowering.emitters.values import (
    Emitter,
    LlvmValue,
    TypedValue,
)
from numba_hopper.lowering.numba_internals import (
    NumbaType,
    TargetContext,
    TypingContext,
)
from numba_hopper.lowering.source_location import attach_source_location
from numba_hopper.lowering.types import StaticType, make_constant_type, normalize_constant

type Resolver = Callable[..., Any]  # from a typing context and operand types to an `Attribute`, or None


class Attribute(NamedTuple):
    """The result type of an attribute or operation, and a function that emits it from its operands."""

    result: NumbaType
    emit: Callable[..., LlvmValue | None]


def make_constant_attribute(value: object) -> Attribute:
    """Return an attribute whose value is known at compile time."""
    return Attribute(
        make_constant_type(normalize_constant(value)), lambda emitter, *_: emitter.emit_constant(value).value
    )


def make_method(function: Any, receiver: NumbaType) -> Attribute:
    """Return an attribute that is `function` bound to its owner, of type `receiver`."""
    return Attribute(CalleeType(function, receiver), lambda emitter, owner: owner.value)


def register_attributes(owner: type) -> Callable[[Resolver], Resolver]:
    """Register `resolver(context, type, name)`, which gives an `Attribute` or None, for a class of types."""

    def register(resolver: Resolver) -> Resolver:
        @infer_getattr
        class Attributes(AttributeTemplate):
            key = owner

            def generic_resolve(self, numba_type: NumbaType, name: str) -> NumbaType | None:
                attribute = resolver(self.context, numba_type, name)
                return attribute and attribute.result

        @lower_getattr_generic(owner)
        def lower(
            context: TargetContext, builder: ir.IRBuilder, numba_type: NumbaType, value: LlvmValue, name: str
        ) -> LlvmValue:
            return resolver(context.typing_context, numba_type, name).emit(
                Emitter(context, builder), TypedValue(numba_type, value)
            )

        return resolver

    return register


def register_operation(function: object, owner: type, arity: int) -> Callable[[Resolver], Resolver]:
    """Register `resolver(context, *types)` for a built-in or an operator that acts on an `owner`."""

    def register(resolver: Resolver) -> Resolver:
        class Operation(AbstractTemplate):
            key = function

            def generic(self, args: Sequence[NumbaType], kws: object) -> Signature | None:
                if len(args) != arity or not isinstance(args[0], owner):
                    return None
                operand_types = [types.unliteral(arg) for arg in args]
                with attach_source_location():
                    attribute = resolver(self.context, *operand_types)
                return attribute and signature(attribute.result, *operand_types)

        infer_global(function, types.Function(Operation))

        @lower_builtin(function, owner, *[types.Any] * (arity - 1))
        def lower(
            context: TargetContext, builder: ir.IRBuilder, sig: Signature, args: Sequence[LlvmValue]
        ) -> LlvmValue:
            operands = [TypedValue(*pair) for pair in zip(sig.args, args, strict=True)]
            value = resolver(context.typing_context, *sig.args).emit(Emitter(context, builder), *operands)
            return context.get_dummy_value() if value is None else value

        return resolver

    return register


@register_attributes(StaticType)
def _static_attribute(context: TypingContext, static: StaticType, name: str) -> Attribute | None:
    return (
        make_constant_attribute(getattr(static.value, name))
        if not name.startswith("__") and hasattr(static.value, name)
        else None
    )


@infer_getattr
class _DTypeAttributes(AttributeTemplate):
    """Gives `tile.dtype`, which is already callable, the `.type` attribute of an array's dtype."""

    key = types.NumberClass

    def resolve_type(self, dtype: NumbaType) -> NumbaType:
        return dtype


@lower_getattr(types.NumberClass, "type")
def _dtype_type(
    context: TargetContext, builder: ir.IRBuilder, dtype: NumbaType, value: LlvmValue
) -> LlvmValue:
    return value
