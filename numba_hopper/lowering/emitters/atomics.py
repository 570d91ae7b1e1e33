"""`cuda.atomic` on a remote CTA's 64-bit integers, where Numba's lowering loses updates. See `ptx.atom`."""

import functools
from collections.abc import Sequence

from llvmlite import ir
from numba import cuda
from numba.cuda import types
from numba.cuda.extending import lower_builtin
from numba.cuda.typing.templates import Signature

from numba_hopper import ptx
from numba_hopper.lowering import numba_internals
from numba_hopper.lowering.emitters.instructions import emit_instruction
from numba_hopper.lowering.emitters.values import (
    Emitter,
    LlvmValue,
    TypedValue,
)
from numba_hopper.lowering.numba_internals import (
    NumbaType,
    TargetContext,
)
from numba_hopper.lowering.types import PointerType, StateSpaceArray

_OPERATIONS = {
    "max": "max",
    "nanmax": "max",
    "min": "min",
    "nanmin": "min",
    "and_": "and",
    "or_": "or",
    "xor": "xor",
}


def _lower(
    name: str, context: TargetContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[LlvmValue]
) -> LlvmValue:
    array, *rest = signature.args
    if array.space != "remote" or array.dtype not in (types.int64, types.uint64):
        original = context.get_function(
            getattr(cuda.atomic, name), signature.replace(args=(array.plain, *rest))
        )
        return original(builder, args)

    def update(
        context: TargetContext, builder: ir.IRBuilder, dtype: NumbaType, element: LlvmValue, value: LlvmValue
    ) -> LlvmValue:
        operands = {
            "address": TypedValue(PointerType(dtype, "generic"), element),
            "value": TypedValue(dtype, value),
        }
        emitter = Emitter(context, builder)
        return emit_instruction(emitter, ptx.atom, op=_OPERATIONS[name], scope="gpu", **operands).value

    return numba_internals.wrap_atomic(update)(context, builder, signature, args)


for _name in _OPERATIONS:
    for _index in (types.intp, types.UniTuple, types.Tuple):
        lower_builtin(getattr(cuda.atomic, _name), StateSpaceArray, _index, types.Any)(
            functools.partial(_lower, _name)
        )
