"""Lowering tensor maps: `__grid_constant__` parameters, their attributes, and maps in global memory."""

from llvmlite import ir
from numba.cuda.datamodel import models
from numba.cuda.datamodel.manager import DataModelManager
from numba.cuda.extending import register_model

from numba_hopper import ptx
from numba_hopper.errors import CompileError
from numba_hopper.isa.targets import SM_90_UP
from numba_hopper.layout.tensor_maps import NO_SHAPE_MESSAGE
from numba_hopper.lowering import kernel_metadata, numba_internals
from numba_hopper.lowering.calls import Call, Plan, register_planner
from numba_hopper.lowering.emitters.attributes import Attribute, make_constant_attribute, register_attributes
from numba_hopper.lowering.emitters.values import I8, I32, Emitter, LlvmValue, Values
from numba_hopper.lowering.numba_internals import (
    TypingContext,
    is_compiling_kernel,
)
from numba_hopper.lowering.source_location import find_user_line
from numba_hopper.lowering.types import (
    TensorMapType,
    describe_type,
)
from numba_hopper.ptx.tensor_maps import check_map_at


@register_planner(ptx.tensormap_at)
def _plan_tensormap_at(call: Call) -> Plan:
    like = call.types["like"]
    check_map_at(describe_type(call.types["address"]), describe_type(like))

    def emit(emitter: Emitter, values: Values) -> LlvmValue:
        return emitter.builder.bitcast(
            emitter.get_pointer(values["address"]).value, emitter.context.get_value_type(like)
        )

    return Plan(like, emit)


@register_attributes(TensorMapType)
def _resolve_attribute(context: TypingContext, tensor_map: TensorMapType, name: str) -> Attribute | None:
    if name in ("shape", "size"):
        raise CompileError(NO_SHAPE_MESSAGE, find_user_line())
    if name == "layout":
        return make_constant_attribute(tensor_map.layout)
    return (
        make_constant_attribute(getattr(tensor_map.layout, name))
        if name in ("dtype", "box", "swizzle", "nbytes")
        else None
    )


@register_model(TensorMapType)
class _TensorMapModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, tensor_map: TensorMapType) -> None:
        super().__init__(manager, tensor_map, ir.ArrayType(I8, 128).as_pointer())

    def from_argument(self, builder: ir.IRBuilder, value: LlvmValue) -> LlvmValue:
        """Make a kernel's parameter `__grid_constant__`. A device function receives only its address."""
        if isinstance(value, ir.Argument) and is_compiling_kernel():
            # NVVM reads an older dialect of LLVM before Blackwell, and llvmlite can write neither.
            has_typed_byval = numba_internals.get_compile_flags().compute_capability[0] >= 10
            numba_internals.set_argument_attributes(
                value, ["byval([128 x i8])" if has_typed_byval else "byval", "align 64"]
            )
            index = builder.function.args.index(value)  # counts from 1 once the result's slot is gone
            module = builder.module
            if not hasattr(module, "grid_constants"):  # NVVM reads one list, and ignores any other
                module.grid_constants = ir.MDValue(module, [], name=str(len(module.metadata)))
                kernel_metadata.annotate_kernel(builder.function, "grid_constant", module.grid_constants)
            module.grid_constants.operands += (I32(index),)
            kernel_metadata.record_target(builder.module, "nh.TensorMap", SM_90_UP, "8.0", find_user_line)
        return value
