"""Lowering calls of `@device_function`s, which are inlined, and of `@compile_time` functions."""

from types import SimpleNamespace

from numba.cuda import cgutils

from numba_hopper.errors import Invalid
from numba_hopper.lang.functions import CompileTime, DeviceFunction, HostDeviceFunction
from numba_hopper.lowering import numba_internals
from numba_hopper.lowering.calls import Call, Plan, register_planner
from numba_hopper.lowering.emitters.values import Emitter, LlvmValue, TypedValue, Values
from numba_hopper.lowering.loop_carried import check_not_overwritten
from numba_hopper.lowering.numba_internals import numba_ir
from numba_hopper.lowering.specialization import BoxedConstant, specialize_function
from numba_hopper.lowering.types import NotConstant, make_constant_type


@register_planner(CompileTime)
def _plan_compile_time(call: Call) -> Plan:
    """Plan a call in a `@cuda.jit` function. In a `@device_function`, the call is already folded."""
    assert call.constants and call.site
    try:
        value = call.constants.get_constant_value(SimpleNamespace(name=call.site.target))
    except NotConstant:
        raise Invalid("it runs while the kernel compiles, so every argument must be a constant") from None
    return Plan(make_constant_type(value), lambda emitter, values: emitter.emit_constant(value).value)


@register_planner(DeviceFunction)
@register_planner(HostDeviceFunction)
def _plan(call: Call) -> Plan:
    function = specialize_function(call)
    if getattr(call.callee, "allocates_result", False) and call.constants and call.site:
        check_not_overwritten(call.constants.blocks, call.site.target)

    def emit(emitter: Emitter, values: Values) -> LlvmValue:
        with numba_internals.memoize_lookups():
            return _Expansion(function, [argument.value for argument in values.values()]).expand()

    return Plan(function.restype, emit)


class _Expansion(numba_internals.InlineLower):
    """Emits a device function's body at a call site."""

    def expand(self) -> LlvmValue:
        """Emit the body, position the builder after it, and return the result."""
        builder = self.builder
        position = builder.debug_metadata
        self._result = cgutils.alloca_once(builder, self.context.get_value_type(self.fndesc.restype))
        self.blkmap = {label: builder.append_basic_block() for label in self.blocks}
        self._exit = builder.append_basic_block()
        builder.branch(self.blkmap[self.firstblk])
        for label, block in self.blocks.items():
            builder.position_at_end(self.blkmap[label])
            self.lower_block(block)
        builder.position_at_end(self._exit)
        builder.debug_metadata = position
        return builder.load(self._result)

    def lower_inst(self, inst: numba_ir.Stmt) -> None:
        if self.loc.filename == self.root.func_ir.loc.filename:  # other files count as the caller's line
            self.root.debuginfo.mark_location(self.builder, self.loc.line)
        if isinstance(inst, numba_ir.Return):
            value = TypedValue(self.typeof(inst.value.name), self.loadvar(inst.value.name))
            self.builder.store(
                Emitter(self.context, self.builder).refine_value(value, self.fndesc.restype).value,
                self._result,
            )
            self.builder.branch(self._exit)
        elif (
            isinstance(inst, numba_ir.Assign)
            and isinstance(inst.value, numba_ir.Global)
            and isinstance(inst.value.value, BoxedConstant)
        ):
            emitter, name = Emitter(self.context, self.builder), inst.target.name
            self.storevar(
                emitter.cast(
                    emitter.emit_constant(inst.value.value._numba_hopper_constant_), self.typeof(name)
                ),
                name,
            )
        else:
            super().lower_inst(inst)
