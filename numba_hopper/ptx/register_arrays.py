"""Operand kinds that accept register arrays: `nh.registers`, or a `cuda.local.array`."""

from collections.abc import Iterable

from numba_hopper.errors import Invalid
from numba_hopper.isa.arguments import Argument, Memory, Scalar, Vector
from numba_hopper.isa.forms import Operand
from numba_hopper.isa.kinds import Bound, Registers, Value
from numba_hopper.isa.scalars import NUMBERS


class ValueOrArray(Value):
    """A `Value`, for which a whole register array stands for the tuple of its elements."""

    def accept(self, name: str, argument: Argument, bound: Bound) -> Operand:
        if isinstance(argument, Memory) and argument.space == "local" and argument.count:
            if argument.count not in self.counts:
                raise Invalid(
                    f"{name} is a register array of {argument.count}, but must be {self._describe_shapes()}"
                )
            argument = Vector((Scalar(argument.dtype),) * argument.count)
        return super().accept(name, argument, bound)


class OutputArray(Registers):
    """A register array that receives the results of an instruction. It selects no form of its own."""

    def __init__(self) -> None:
        super().__init__("write", NUMBERS)

    def examples(self, bound: Bound) -> Iterable[Argument]:
        return ()
