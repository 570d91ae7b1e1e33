"""Operand checks for `ptx.bitcast`."""

from collections.abc import Sequence

from numba_hopper.errors import Invalid
from numba_hopper.isa.arguments import Argument, Constant, Vector
from numba_hopper.isa.forms import Operand, result
from numba_hopper.isa.kinds import Value
from numba_hopper.isa.scalars import NUMBERS, DType

_BITS = Value(NUMBERS, counts=(None, *range(1, 33)))


def get_numeric_dtype(name: str, argument: Argument, legal: Sequence[DType] = NUMBERS) -> DType:
    """Return the dtype that the constant `argument` names. `name` is the parameter, for the error."""
    for dtype in legal:
        if argument == Constant(dtype):
            return dtype
    raise Invalid(f"{name} is {argument}, but must be a constant number type, such as np.float32")


def get_bitcast_operands(value: Argument, dtype: Argument) -> tuple[Operand, Operand]:
    """Return the source and the result operand. The result is a tuple if it has several elements."""
    source = _BITS.accept("value", value, {})
    if isinstance(value, Vector) and any(
        _BITS.accept("value", item, {}).dtype != source.dtype for item in value.items
    ):
        raise Invalid("value mixes types; convert its elements to one type first")
    target = get_numeric_dtype("dtype", dtype)
    count, remainder = divmod(source.nbytes, target.itemsize)
    if remainder:
        raise Invalid(f"value has {source.nbytes} bytes, which is not a multiple of the size of {target}")
    return source, result("result", target, count if count > 1 else None)
