"""Lowering plain assignments and casts of bf16 and fp8 values."""

import operator
from collections.abc import Sequence

from llvmlite import ir
from numba.cuda import types
from numba.cuda.typing.templates import AbstractTemplate, Signature, infer_global, signature

from numba_hopper.isa.scalars import PTX_NAMES, bf16, f16, f32, f64, s16, s32, s64, u16, u32, u64
from numba_hopper.lang import references
from numba_hopper.lowering import numba_internals
from numba_hopper.lowering.emitters.instructions import get_register_class
from numba_hopper.lowering.emitters.values import I16, Emitter, LlvmValue
from numba_hopper.lowering.numba_internals import NumbaType, TargetContext
from numba_hopper.lowering.types import Float8Type, is_number, to_numba_type

_BFLOAT16 = to_numba_type(bf16)
_BFLOAT16_CASTS = {
    (_BFLOAT16, types.float32): "cvt.f32.bf16",
    **{
        (to_numba_type(dtype), _BFLOAT16): f"cvt.rn.bf16.{PTX_NAMES[dtype]}"
        for dtype in (f16, f32, f64, s16, s32, s64, u16, u32, u64)
    },
}


@infer_global(operator.setitem)
class _Float8Assignment(AbstractTemplate):
    """Types `array[index] = value` between fp8 and other numbers. An implicit conversion would allow more."""

    def generic(self, args: Sequence[NumbaType], kws: object) -> Signature | None:
        array, index, value = args
        if not (isinstance(array, types.Array) and is_number(array.dtype) and is_number(value)):
            return None
        if array.dtype == value or Float8Type not in (type(array.dtype), type(value)):
            return None
        exact = self.context.resolve_function_type(operator.setitem, (array, index, array.dtype), {})
        return exact and signature(types.none, *exact.args[:2], types.unliteral(value))


def _cast_bfloat16(
    context: TargetContext, builder: ir.IRBuilder, value: LlvmValue, source: NumbaType, target: NumbaType
) -> LlvmValue | None:
    """Emit the instruction that Numba's own cast compiles to, without the C++ that prevents caching."""
    opcode = _BFLOAT16_CASTS.get((types.unliteral(source), target))
    if opcode is None or numba_internals.get_compile_flags().compute_capability[0] < 9:
        return None
    if not references.uses_library(numba_internals.find_compiled_functions(numba_internals.iterate_frames())):
        return None  # other kernels compile as if this library were not imported
    returns, output = (I16, "=h") if target == _BFLOAT16 else (ir.FloatType(), "=f")
    constraints = [output, get_register_class(value.type)[1]]
    return Emitter(context, builder).emit_asm(returns, f"{opcode} $0, $1;", constraints, [value], pure=True)


numba_internals.override_casts(_cast_bfloat16)
