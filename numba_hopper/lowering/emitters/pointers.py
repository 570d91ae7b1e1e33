"""Lowering pointers, and arrays in a remote CTA's shared memory."""

import operator
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.extending import lower_cast

from numba_hopper import ptx
from numba_hopper.errors import CompileError, Invalid
from numba_hopper.isa.casts import get_numeric_dtype
from numba_hopper.isa.declarations import primitive
from numba_hopper.isa.kinds import Address, Value
from numba_hopper.isa.scalars import NUMBERS, c64, c128, s64, u32
from numba_hopper.isa.targets import SM_90_UP
from numba_hopper.lowering import kernel_metadata, numba_internals
from numba_hopper.lowering.calls import Call, Plan, register_planner
from numba_hopper.lowering.emitters.attributes import (
    Attribute,
    Resolver,
    make_constant_attribute,
    make_method,
    register_attributes,
    register_operation,
)
from numba_hopper.lowering.emitters.instructions import convert_number, emit_instruction
from numba_hopper.lowering.emitters.values import I32, I64, Emitter, LlvmValue, TypedValue, Values
from numba_hopper.lowering.numba_internals import (
    NumbaType,
    TargetContext,
    TypingContext,
)
from numba_hopper.lowering.source_location import find_user_line
from numba_hopper.lowering.types import (
    PointerType,
    StateSpaceArray,
    describe_type,
    is_number,
    to_numba_type,
    to_numpy_dtype,
)
from numba_hopper.ptx.addresses import as_index, map_array, shared_ptr

_ANY_ADDRESS = Address("generic", "global", "shared", "remote", "local")
_CLUSTER_ADDRESS = Address("shared", "remote")
_INDEX = Value(s64)
_RANK = Value(u32, range(16))


@register_planner(ptx.ptr)
def _plan_ptr(call: Call) -> Plan:
    array, indices = call.types["array"], call.types["index"]
    space = _ANY_ADDRESS.accept("array", describe_type(array), {}).space
    for index in indices:
        _INDEX.accept("an index", describe_type(index), {})
    ndim = getattr(array, "ndim", 1)
    if len(indices) > ndim:
        raise Invalid(f"the array takes at most {ndim} indices, not {len(indices)}")

    def emit(emitter: Emitter, values: Values) -> LlvmValue:
        given = emitter.unpack(values["index"])
        if isinstance(array, PointerType):
            return _emit_offset(emitter, values["array"], given[0]) if given else values["array"].value
        if not given:
            return emitter.get_pointer(values["array"]).value
        struct = emitter.context.make_array(array)(emitter.context, emitter.builder, values["array"].value)
        coordinates = [emitter.cast(index, types.intp) for index in given] + [I64(0)] * (ndim - len(given))
        wraps = any(getattr(index.type, "signed", False) for index in given)
        element = cgutils.get_item_pointer(
            emitter.context, emitter.builder, array, struct, coordinates, wraparound=wraps
        )
        return emitter.convert_space(TypedValue(PointerType(array.dtype, "generic"), element), space).value

    return Plan(PointerType(array.dtype, space), emit)


@register_planner(as_index)
def _plan_as_index(call: Call) -> Plan:
    _INDEX.accept("an index", describe_type(call.types["index"]), {})
    return Plan(types.int64, lambda emitter, values: emitter.cast(values["index"], types.int64))


@register_planner(shared_ptr)
def _plan_shared_ptr(call: Call) -> Plan:
    Address("shared").accept("address", describe_type(call.types["address"]), {})
    result = PointerType(call.types["address"].dtype, "shared")
    return Plan(
        result,
        lambda emitter, values: emitter.convert_space(emitter.get_pointer(values["address"]), "shared").value,
    )


def _emit_mapa(emitter: Emitter, opcode: str, address: LlvmValue, rank: TypedValue) -> LlvmValue:
    kernel_metadata.record_target(emitter.builder.module, "ptx.mapa", SM_90_UP, "7.8", find_user_line)
    constraint = "r" if address.type == I32 else "l"
    inputs = [address, emitter.cast(rank, types.uint32)]
    return emitter.emit_asm(
        address.type, f"{opcode} $0, $1, $2;", [f"={constraint}", constraint, "r"], inputs, pure=True
    )


@register_planner(ptx.mapa)
def _plan_mapa(call: Call) -> Plan:
    space = _CLUSTER_ADDRESS.accept("address", describe_type(call.types["address"]), {}).space
    _RANK.accept("rank", describe_type(call.types["rank"]), {})

    def emit(emitter: Emitter, values: Values) -> LlvmValue:
        local_address = emitter.convert_space(emitter.get_pointer(values["address"]), space)
        return _emit_mapa(emitter, "mapa.shared::cluster.u32", local_address.value, values["rank"])

    return Plan(PointerType(call.types["address"].dtype, "remote"), emit)


@register_planner(map_array)
def _plan_map_array(call: Call) -> Plan:
    array = call.types["array"]
    if not isinstance(array, types.Array):
        raise Invalid(
            f"array is {describe_type(array)}, but must be a shared array; for a pointer use ptx.mapa"
        )
    _CLUSTER_ADDRESS.accept("array", describe_type(array), {})
    _RANK.accept("rank", describe_type(call.types["rank"]), {})

    def emit(emitter: Emitter, values: Values) -> LlvmValue:
        struct = emitter.context.make_array(array)(emitter.context, emitter.builder, values["array"].value)
        remote_address = _emit_mapa(
            emitter, "mapa.u64", emitter.builder.ptrtoint(struct.data, I64), values["rank"]
        )
        struct.data = emitter.builder.inttoptr(remote_address, struct.data.type)
        return numba_internals.get_struct_value(struct)

    return Plan(
        StateSpaceArray(array, "remote", getattr(array, "count", None), getattr(array, "alignment", None)),
        emit,
    )


def _emit_offset(emitter: Emitter, pointer: TypedValue, count: TypedValue, sign: int = 1) -> LlvmValue:
    builder, elements = emitter.builder, emitter.cast(count, types.int64)
    if not pointer.type.is_32_bit:
        return builder.gep(pointer.value, [builder.mul(elements, I64(sign))])
    size = to_numpy_dtype(pointer.type.dtype).itemsize
    return builder.add(pointer.value, builder.mul(builder.trunc(elements, I32), I32(sign * size)))


def _plan_offset(sign: int) -> Resolver:
    def plan(context: TypingContext, pointer: PointerType, count: NumbaType) -> Attribute:
        _INDEX.accept("the offset of a pointer", describe_type(count), {})
        return Attribute(pointer, lambda emitter, base, count: _emit_offset(emitter, base, count, sign))

    return plan


for _operator, _sign in ((operator.add, 1), (operator.iadd, 1), (operator.sub, -1), (operator.isub, -1)):
    register_operation(_operator, PointerType, 2)(_plan_offset(_sign))


@register_operation(operator.getitem, PointerType, 2)
def _resolve_load(context: TypingContext, pointer: PointerType, index: NumbaType) -> Attribute:
    _INDEX.accept("the index of a pointer", describe_type(index), {})

    def emit(emitter: Emitter, base: TypedValue, i: TypedValue) -> LlvmValue:
        element = TypedValue(pointer, _emit_offset(emitter, base, i))
        if pointer.space == "remote":
            return emit_instruction(emitter, ptx.ld, address=element).value
        return emitter.context.unpack_value(emitter.builder, pointer.dtype, emitter.to_llvm_pointer(element))

    return Attribute(pointer.dtype, emit)


@register_operation(operator.setitem, PointerType, 3)
def _resolve_store(
    context: TypingContext, pointer: PointerType, index: NumbaType, value: NumbaType
) -> Attribute:
    _INDEX.accept("the index of a pointer", describe_type(index), {})
    dtype = to_numpy_dtype(pointer.dtype)
    if is_number(pointer.dtype):
        Value(dtype).accept("the value", describe_type(value), {})

    def emit(emitter: Emitter, base: TypedValue, i: TypedValue, new: TypedValue) -> None:
        element = TypedValue(pointer, _emit_offset(emitter, base, i))
        if pointer.space == "remote":
            emit_instruction(emitter, ptx.st, address=element, value=new)
        else:
            converted = (
                convert_number(emitter, new, dtype)
                if is_number(pointer.dtype)
                else emitter.cast(new, pointer.dtype)
            )
            emitter.context.pack_value(
                emitter.builder, pointer.dtype, converted, emitter.to_llvm_pointer(element)
            )

    return Attribute(types.none, emit)


@primitive
def view(pointer: Any, dtype: Any) -> Any:
    """Return the same address as a pointer to `dtype`."""


@register_planner(view)
def _plan_view(call: Call) -> Plan:
    result = PointerType(
        to_numba_type(get_numeric_dtype("dtype", describe_type(call.types["dtype"]), (*NUMBERS, c64, c128))),
        call.types["pointer"].space,
    )
    return Plan(
        result,
        lambda emitter, values: emitter.builder.bitcast(
            values["pointer"].value, emitter.context.get_value_type(result)
        ),
    )


@register_attributes(PointerType)
def _resolve_attribute(context: TypingContext, pointer: PointerType, name: str) -> Attribute | None:
    if name == "address":
        return Attribute(
            types.int64, lambda emitter, value: emitter.builder.zext(emitter.get_address(value), I64)
        )
    if name == "dtype":
        return make_constant_attribute(to_numpy_dtype(pointer.dtype))
    return make_method(view, pointer) if name == "view" else None


@lower_cast(PointerType, PointerType)
def _cast_pointer(
    context: TargetContext, builder: ir.IRBuilder, source: PointerType, target: PointerType, value: LlvmValue
) -> LlvmValue:
    return Emitter(context, builder).convert_space(TypedValue(source, value), target.space).value


@lower_cast(types.Array, StateSpaceArray)
@lower_cast(StateSpaceArray, types.Array)
@lower_cast(StateSpaceArray, StateSpaceArray)
def _cast_array(
    context: TargetContext, builder: ir.IRBuilder, source: types.Array, target: types.Array, value: LlvmValue
) -> LlvmValue:
    if (getattr(source, "space", None) == "remote") != (getattr(target, "space", None) == "remote"):
        raise CompileError(
            "a variable holds a remote block's array on one path and an ordinary array on another; "
            "use cluster.map on both, which also takes this block's own rank",
            find_user_line(),
        )
    return value
