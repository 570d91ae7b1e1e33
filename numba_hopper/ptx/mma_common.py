"""The element types that `mma_sync` and `wgmma_mma_async` share."""

from typing import Annotated, Any

from numba_hopper.errors import Invalid
from numba_hopper.isa.arguments import Argument
from numba_hopper.isa.forms import Operand
from numba_hopper.isa.kinds import Bound, Choice, DependentKind, Requires
from numba_hopper.isa.scalars import PTX_NAMES, DType, e4m3, e5m2, f32, f64, s8, s32, u8, u32

INPUT_BITS = {
    "f64": 64,
    "tf32": 32,
    **dict.fromkeys(("f16", "bf16"), 16),
    **dict.fromkeys(("e4m3", "e5m2", "s8", "u8"), 8),
    **dict.fromkeys(("s4", "u4"), 4),
    "b1": 1,
}

_ACCUMULATORS = {
    "f64": (f64,),
    **dict.fromkeys(("tf32", "bf16"), (f32,)),
    **dict.fromkeys(("f16", "e4m3", "e5m2"), (f32, u32)),
    **dict.fromkeys(("s8", "u8", "s4", "u4", "b1"), (s32,)),
}
_MIXABLE_TYPES = ((e4m3, e5m2), (s8, u8), ("s4", "u4"))


def get_input_type_name(dtype: DType | str) -> str:
    """Return the PTX name of an input type. `float32` is multiplied as tf32."""
    return dtype if isinstance(dtype, str) else "tf32" if dtype == f32 else PTX_NAMES[dtype]


def get_accumulator_type_name(d: Operand) -> str:
    """Return the PTX name of the type in which `d` accumulates. Each `uint32` holds two f16."""
    return "f16" if d.dtype == u32 else d.type


class InputTypes(Choice):
    """The type of `a`, which must be compatible with the accumulator `d`."""

    def accept(self, name: str, argument: Argument, bound: Bound) -> Any:
        atype, d = super().accept(name, argument, bound), bound["d"]
        legal = _ACCUMULATORS[get_input_type_name(atype)]
        if d.dtype not in legal:
            description = "packed f16" if d.dtype == u32 else d.dtype
            raise Invalid(f"d holds {description}, which {atype} cannot accumulate in; make it {legal[0]}")
        return atype


def _get_btype_choices(bound: Bound) -> Choice:
    a_type = get_input_type_name(bound["atype"])
    return Choice(
        *next(
            (group for group in _MIXABLE_TYPES if a_type in map(get_input_type_name, group)), [bound["atype"]]
        )
    )


type BType = Annotated[Any, DependentKind(_get_btype_choices)]
type Saturating = Annotated[
    bool, Requires("integer inputs", lambda bound: get_input_type_name(bound["atype"])[0] in "su")
]
SPARSE = Requires("metadata", lambda bound: bound["metadata"])
