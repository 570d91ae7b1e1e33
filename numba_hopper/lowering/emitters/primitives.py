"""Lowering the primitives of `lang`, and those of `ptx` that are not instructions."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.datamodel import models
from numba.cuda.datamodel.manager import DataModelManager
from numba.cuda.extending import lower_builtin, register_model
from numba.cuda.typing.templates import Signature

from numba_hopper import lang, ptx
from numba_hopper.errors import Invalid
from numba_hopper.isa.casts import get_bitcast_operands, get_numeric_dtype
from numba_hopper.isa.kinds import Immediate, Registers, Value
from numba_hopper.isa.scalars import NUMBERS, s64
from numba_hopper.isa.targets import SM_90_UP
from numba_hopper.lang.primitives import (
    as_number,
    check_allocation,
    check_bounds,
    check_cluster_dims,
    unify_type,
)
from numba_hopper.lowering import kernel_metadata, numba_internals
from numba_hopper.lowering.calls import Call, Plan, register_planner
from numba_hopper.lowering.emitters.instructions import get_operand_type, get_register_class, repack_bits
from numba_hopper.lowering.emitters.values import I8, I32, I64, SHARED, Emitter, LlvmValue, Values
from numba_hopper.lowering.numba_internals import (
    RefType,
    TargetContext,
    is_compiling_kernel,
    iternext_impl,
)
from numba_hopper.lowering.shared_memory import TILE_PREFIX
from numba_hopper.lowering.source_location import find_user_line
from numba_hopper.lowering.types import PointerType, StateSpaceArray, describe_type, to_numba_type


@register_planner(lang.const)
def _plan_const(call: Call) -> Plan:
    if call.types["value"] == types.float64:
        return Plan(types.float64, lambda emitter, values: values["value"].value)
    call.get_constant_argument("value")
    return Plan(call.types["value"])


@register_planner(lang.static_assert)
def _plan_static_assert(call: Call) -> Plan:
    if not call.get_constant_argument("condition"):
        raise Invalid(str(call.get_constant_argument("message")))
    return Plan(types.none)


@register_planner(unify_type)
def _plan_unify_type(call: Call) -> Plan:
    return Plan(call.types["value"], lambda emitter, values: values["value"].value)


@register_planner(as_number)
def _plan_as_number(call: Call) -> Plan:
    result = types.unliteral(call.types["value"])
    if not isinstance(result, types.Number | types.Boolean):
        raise Invalid(f"the value is {describe_type(result)}, but must be a number")
    return Plan(result, lambda emitter, values: emitter.cast(values["value"], result))


@register_planner(check_bounds)
def _plan_check_bounds(call: Call) -> Plan:
    return Plan(types.none)


def _require_kernel(reason: str) -> None:
    if not is_compiling_kernel():
        raise Invalid(
            f"{reason}; call it from the kernel, or make every helper on the way an @nh.device_function"
        )


@register_planner(lang.allocate)
def _plan_allocate(call: Call) -> Plan:
    nbytes, alignment = call.get_constant_argument("nbytes"), call.get_constant_argument("alignment")
    check_allocation(nbytes, alignment)

    def emit(emitter: Emitter, values: Values) -> LlvmValue:
        _require_kernel("all the callers of a plain device function would get the same shared memory")
        memory = emitter.add_global(ir.ArrayType(I8, nbytes), TILE_PREFIX, SHARED)
        memory.align, memory.initializer = alignment, ir.Constant(memory.value_type, ir.Undefined)
        return emitter.builder.trunc(emitter.builder.ptrtoint(memory, I64), I32)

    return Plan(PointerType(types.uint8, "shared"), emit)


@register_planner(lang.registers)
def _plan_registers(call: Call) -> Plan:
    count = Immediate(range(1, 1025)).accept("count", describe_type(call.types["count"]), {})
    dtype = get_numeric_dtype("dtype", describe_type(call.types["dtype"]))
    result = StateSpaceArray(types.Array(to_numba_type(dtype), 1, "C"), "local", count)

    def emit(emitter: Emitter, values: Values) -> LlvmValue:
        context, builder = emitter
        memory = cgutils.alloca_once(builder, ir.ArrayType(context.get_data_type(result.dtype), count))
        array = context.make_array(result)(context, builder)
        size = I64(dtype.itemsize)
        data = builder.gep(memory, [I32(0), I32(0)])
        context.populate_array(
            array, data=data, shape=[I64(count)], strides=[size], itemsize=size, meminfo=None
        )
        return numba_internals.get_struct_value(array)

    return Plan(result, emit)


@register_planner(lang.cluster_dims)
def _plan_cluster_dims(call: Call) -> Plan:
    dims = check_cluster_dims(tuple(call.get_constant_argument(axis) for axis in "xyz"))

    def emit(emitter: Emitter, values: Values) -> None:
        _require_kernel("the cluster's size would be lost in a plain device function")
        metadata = kernel_metadata.get_module_metadata(emitter.builder.module)
        if metadata.cluster is None:
            metadata.cluster = dims
            for axis, size in zip("xyz", dims, strict=True):
                kernel_metadata.annotate_kernel(emitter.builder.function, f"cluster_dim_{axis}", I32(size))
        elif metadata.cluster != dims:
            raise Invalid(f"the cluster is {dims} here, but was already declared as {metadata.cluster}")
        kernel_metadata.record_target(emitter.builder.module, "cluster.dims", SM_90_UP, "7.8", find_user_line)

    return Plan(types.none, emit)


@register_planner(lang.expect_cluster_size)
def _plan_expect_cluster_size(call: Call) -> Plan:
    blocks = check_cluster_dims((call.get_constant_argument("blocks"), 1, 1))[0]

    def emit(emitter: Emitter, values: Values) -> None:
        kernel_metadata.get_module_metadata(emitter.builder.module).cluster_sizes[blocks] = find_user_line()

    return Plan(types.none, emit)


@register_planner(ptx.bitcast)
def _plan_bitcast(call: Call) -> Plan:
    _, result = get_bitcast_operands(describe_type(call.types["value"]), describe_type(call.types["dtype"]))

    def emit(emitter: Emitter, values: Values) -> LlvmValue:
        elements = repack_bits(
            emitter, [item.value for item in emitter.unpack(values["value"])], result.dtype
        )
        return (
            emitter.context.make_tuple(emitter.builder, get_operand_type(result), elements)
            if result.count
            else elements[0]
        )

    return Plan(get_operand_type(result), emit)


def _emit_register_fence(emitter: Emitter, value: LlvmValue) -> LlvmValue:
    register, constraint = get_register_class(value.type)
    if register != value.type:
        return value
    code = ir.InlineAsm(ir.FunctionType(register, [register]), "", f"={constraint},0", side_effect=True)
    return emitter.builder.call(code, [value])


@register_planner(ptx.fence_operand)
def _plan_fence_operand(call: Call) -> Plan:
    numba_type = call.types["value"]
    if not isinstance(numba_type, types.Array | PointerType):
        Value(NUMBERS).accept("value", describe_type(numba_type), {})
        return Plan(
            types.unliteral(numba_type),
            lambda emitter, values: _emit_register_fence(emitter, values["value"].value),
        )
    count = Registers("update", NUMBERS).accept("value", describe_type(numba_type), {}).count
    if count is None:
        raise Invalid(
            "the length of value is not known here; pass the local array itself, in the "
            "function that makes it"
        )

    def emit(emitter: Emitter, values: Values) -> None:
        first = emitter.get_pointer(values["value"]).value
        for element in [emitter.builder.gep(first, [I32(i)]) for i in range(count)]:
            emitter.builder.store(_emit_register_fence(emitter, emitter.builder.load(element)), element)

    return Plan(types.none, emit)


class _UnrollIterator(types.SimpleIteratorType):
    def __init__(self) -> None:
        super().__init__("unroll", types.int64)


@register_model(_UnrollIterator)
class _UnrollIteratorModel(models.StructModel):
    def __init__(self, manager: DataModelManager, numba_type: _UnrollIterator) -> None:
        index = types.EphemeralPointer(types.int64)
        super().__init__(
            manager, numba_type, [("index", index), ("stop", types.int64), ("step", types.int64)]
        )


@register_planner(lang.unroll)
def _plan_unroll(call: Call) -> Plan:
    bounds = call.types["bounds"]
    if not 1 <= len(bounds) <= 3:
        raise Invalid(f"it takes 1 to 3 arguments, as range does, not {len(bounds)}")
    for bound in bounds:
        Value(s64).accept("a bound", describe_type(bound), {})
    if (
        call.constants
        and call.site
        and not all(map(call.constants.is_constant_after_unrolling, call.site.args))
    ):
        raise Invalid(
            "a bound is only known at run time, so the loop cannot be unrolled; use constants, or range"
        )
    if len(bounds) == 3 and getattr(bounds[2], "literal_value", None) == 0:
        raise Invalid("the step must not be zero")

    def emit(emitter: Emitter, values: Values) -> LlvmValue:
        given = [emitter.cast(bound, types.int64) for bound in emitter.unpack(values["bounds"])]
        start, stop, step = (*([I64(0)] if len(given) == 1 else []), *given, I64(1))[:3]
        loop = cgutils.create_struct_proxy(_UnrollIterator())(*emitter)
        loop.index, loop.stop, loop.step = cgutils.alloca_once_value(emitter.builder, start), stop, step
        return numba_internals.get_struct_value(loop)

    return Plan(_UnrollIterator(), emit)


@lower_builtin("getiter", _UnrollIterator)
def _getiter(
    context: TargetContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[LlvmValue]
) -> LlvmValue:
    return args[0]


@lower_builtin("iternext", _UnrollIterator)
@iternext_impl(RefType.UNTRACKED)
def _iternext(
    context: TargetContext,
    builder: ir.IRBuilder,
    signature: Signature,
    args: Sequence[LlvmValue],
    result: Any,
) -> None:
    loop = cgutils.create_struct_proxy(_UnrollIterator())(context, builder, value=args[0])
    index = builder.load(loop.index)
    before, after = (builder.icmp_signed(order, index, loop.stop) for order in "<>")
    result.set_valid(builder.select(builder.icmp_signed(">", loop.step, I64(0)), before, after))
    result.yield_(index)
    builder.store(builder.add(index, loop.step), loop.index)
    _mark_back_edges(builder)


def _mark_back_edges(builder: ir.IRBuilder) -> None:
    """Request full unrolling on every branch to the current block that is emitted from now on."""
    module = builder.module
    if not hasattr(builder, "unrolled_loops"):
        builder.unrolled_loops = {}

        def mark_terminator(terminator: ir.Instruction) -> None:
            for target in terminator.operands:
                if isinstance(target, ir.Block) and target in builder.unrolled_loops:
                    terminator.set_metadata("llvm.loop", builder.unrolled_loops[target])

        numba_internals.call_before_terminator(builder, mark_terminator)
    request = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.full")])
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = (loop, request)  # a loop's node must refer to itself
    builder.unrolled_loops[builder.block] = loop
    # From Python 3.12, a long loop jumps back to an EXTENDED_ARG, for which Numba makes an empty block.
    for block in builder.function.blocks:
        if block.instructions == [block.terminator] and block.terminator.operands == [builder.block]:
            builder.unrolled_loops[block] = loop
