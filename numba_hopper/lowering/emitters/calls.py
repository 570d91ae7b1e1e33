"""Lowering a call that `lowering.calls` has resolved."""

from collections.abc import Sequence

from llvmlite import ir
from numba.cuda import types
from numba.cuda.datamodel import models
from numba.cuda.datamodel.manager import DataModelManager
from numba.cuda.extending import lower_builtin, register_model

from numba_hopper.lowering import kernel_metadata, source_location
from numba_hopper.lowering.calls import CalleeType, CallSignature, ResolvedCall, bind_arguments, get_title
from numba_hopper.lowering.emitters.values import Emitter, LlvmValue, TypedValue
from numba_hopper.lowering.numba_internals import TargetContext


def emit_call(call: ResolvedCall, emitter: Emitter, given: Sequence[TypedValue]) -> LlvmValue:
    """Emit `call`. `given` has the positional arguments, followed by the keyword arguments."""
    kernel_metadata.get_module_metadata(emitter.builder.module)
    arguments = [
        emitter.refine_value(*pair) for pair in zip(given, (*call.args, *call.kwargs.values()), strict=True)
    ]
    kwargs = dict(zip(call.kwargs, arguments[len(call.args) :], strict=True))
    with source_location.attach_source_location(get_title(call.callee)):
        value = call.plan.emit(
            emitter,
            bind_arguments(
                call.callee, arguments[: len(call.args)], kwargs, emitter.pack, emitter.emit_constant
            ),
        )
    return emitter.emit_type_constant(call.plan.result).value if value is None else value


@lower_builtin(CalleeType, types.VarArg(types.Any))
def _lower_call(
    context: TargetContext, builder: ir.IRBuilder, signature: CallSignature, args: Sequence[LlvmValue]
) -> LlvmValue:
    if signature.resolved is None:
        return context.get_constant_null(signature.return_type)
    given = ([signature.recvr] if signature.recvr else []) + list(signature.args)
    return emit_call(
        signature.resolved,
        Emitter(context, builder),
        [TypedValue(*pair) for pair in zip(given, args, strict=True)],
    )


@register_model(CalleeType)
def _callee_model(manager: DataModelManager, callee: CalleeType) -> models.DataModel:
    return manager.lookup(callee.receiver) if callee.receiver else models.OpaqueModel(manager, callee)
