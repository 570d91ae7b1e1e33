"""Lowering records: construction, fields, properties and methods."""

import functools
import inspect
import operator
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.cuda import types
from numba.cuda.datamodel import models
from numba.cuda.datamodel.manager import DataModelManager
from numba.cuda.extending import lower_cast, lower_setattr_generic, register_model
from numba.cuda.typing.templates import Signature

from numba_hopper.errors import Invalid
from numba_hopper.lang.functions import DeviceFunction
from numba_hopper.lang.records import RecordClass, is_const
from numba_hopper.lowering.calls import Call, Plan, register_planner, resolve_call
from numba_hopper.lowering.constants import is_foldable
from numba_hopper.lowering.emitters.attributes import (
    Attribute,
    Resolver,
    make_constant_attribute,
    make_method,
    register_attributes,
    register_operation,
)
from numba_hopper.lowering.emitters.calls import emit_call
from numba_hopper.lowering.emitters.values import (
    Emitter,
    LlvmValue,
    TypedValue,
    Values,
)
from numba_hopper.lowering.numba_internals import (
    NumbaType,
    TargetContext,
    TypingContext,
)
from numba_hopper.lowering.source_location import attach_source_location
from numba_hopper.lowering.types import RecordType


def _extract_field(emitter: Emitter, record: RecordType, value: LlvmValue, name: str) -> TypedValue:
    return TypedValue(
        record.fields[name], emitter.builder.extract_value(value, list(record.fields).index(name))
    )


def _build_record(record: RecordType, emitter: Emitter, values: Values) -> LlvmValue:
    value = emitter.context.get_constant_undef(record)
    for index, (name, field_type) in enumerate(record.fields.items()):
        value = emitter.builder.insert_value(value, emitter.cast(values[name], field_type), index)
    return value


@register_model(RecordType)
class _RecordModel(models.StructModel):
    def __init__(self, manager: DataModelManager, record: RecordType) -> None:
        super().__init__(manager, record, list(record.fields.items()))


@register_planner(RecordClass)
def _plan_constructor(call: Call) -> Plan:
    parameters = call.callee.signature.parameters
    constants = {
        name: call.get_constant_argument(name) for name in parameters if is_const(parameters[name].annotation)
    }
    fields = {
        name: types.unliteral(numba_type) for name, numba_type in call.types.items() if name not in constants
    }
    record = RecordType(call.callee, constants, fields)
    return Plan(record, functools.partial(_build_record, record))


@lower_cast(RecordType, RecordType)
def _cast_record(
    context: TargetContext, builder: ir.IRBuilder, source: RecordType, target: RecordType, value: LlvmValue
) -> LlvmValue:
    emitter = Emitter(context, builder)
    return _build_record(
        target, emitter, {name: _extract_field(emitter, source, value, name) for name in source.fields}
    )


def _invoke(context: TypingContext, function: Any, *arguments: NumbaType) -> Attribute:
    resolved = resolve_call(context, function, arguments, {})
    return Attribute(resolved.plan.result, lambda emitter, *values: emit_call(resolved, emitter, values))


@register_attributes(RecordType)
def _resolve_attribute(context: TypingContext, record: RecordType, name: str) -> Attribute | None:
    if name in record.constants:
        return make_constant_attribute(record.constants[name])
    if name in record.fields:
        return Attribute(
            record.fields[name],
            lambda emitter, owner: _extract_field(emitter, record, owner.value, name).value,
        )
    member = inspect.getattr_static(record.record_class, name, record)
    if isinstance(member, property):
        return _invoke(context, member.fget, record)
    if isinstance(member, DeviceFunction):
        return make_method(member, record)
    return make_constant_attribute(member) if not name.startswith("__") and is_foldable(member) else None


@lower_setattr_generic(RecordType)
def _reject_assignment(
    context: TargetContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[LlvmValue], name: str
) -> None:
    with attach_source_location():
        raise Invalid(
            f"a {signature.args[0].record_class.__name__} cannot change; keep state in a "
            "field made by registers()"
        )


def _make_special_method_resolver(name: str) -> Resolver:
    def resolver(context: TypingContext, record: RecordType, *arguments: NumbaType) -> Attribute:
        if not isinstance(function := getattr(record.record_class, name, None), DeviceFunction):
            raise Invalid(f"a {record.record_class.__name__} has no {name}")
        return _invoke(context, function, record, *arguments)

    return resolver


register_operation(len, RecordType, 1)(_make_special_method_resolver("__len__"))
register_operation(operator.getitem, RecordType, 2)(_make_special_method_resolver("__getitem__"))
register_operation(operator.setitem, RecordType, 3)(_make_special_method_resolver("__setitem__"))
