"""Instruction forms: PTX text with the qualifiers chosen, and placeholders for the operands."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from numba_hopper.isa.arguments import Argument, Space
from numba_hopper.isa.scalars import PTX_NAMES, DType, get_unsigned_dtype
from numba_hopper.isa.targets import SM_90_UP

# The placeholder for register `index` of operand `name` is `${name.index}`.
HOLE = re.compile(r"\$\{(\w+)\.(\d+)\}")

type Asm = Any
"""The `Form` that `asm` returns. It is `Any`, as a declaration is annotated with what a kernel gets."""

_SPACE_SUFFIXES = {"shared": ".shared::cta", "remote": ".shared::cluster", "global": ".global"}


@dataclass(frozen=True)
class Operand:
    """A validated argument or a result. In an f-string it formats as its register placeholders.

    With role `value` it is `count` numbers (one if None) of `dtype`, to which the argument is converted. With
    role `address` it points at `dtype` in `space`. With `read`, `write` or `update` it is the first `count`
    elements of a local array, in registers.
    """

    name: str
    dtype: DType
    count: int | None = None
    role: Literal["value", "address", "read", "write", "update"] = "value"
    space: Space = "generic"
    argument: Argument | None = None

    @property
    def nbytes(self) -> int:
        """The total size of its elements, in bytes."""
        return self.dtype.itemsize * (self.count or 1)

    @property
    def register_dtype(self) -> DType:
        """The type of its registers. Sub-word elements are packed, the first in the low bits."""
        if self.role == "address":
            return get_unsigned_dtype(4 if self.space in ("shared", "remote") else 8)
        if (self.count or 1) > 1 and self.dtype.itemsize < 4:
            return get_unsigned_dtype(min(self.nbytes, 4))
        return self.dtype

    @property
    def width(self) -> int:
        """The number of registers that it occupies."""
        return 1 if self.role == "address" else self.nbytes // self.register_dtype.itemsize

    @property
    def type(self) -> str:
        """Its element type in PTX, such as `s32`."""
        return PTX_NAMES[self.dtype]

    @property
    def bits(self) -> str:
        """Its shape as an untyped PTX suffix, such as `.v4.b32`."""
        vector = f".v{self.width}" if self.width > 1 else ""
        return f"{vector}.b{8 * self.register_dtype.itemsize}"

    @property
    def ss(self) -> str:
        """Its state space as a PTX suffix, such as `.shared::cta`; empty if generic."""
        return _SPACE_SUFFIXES.get(self.space, "")

    @property
    def constant(self) -> Any:
        """The argument's value if it is known at compile time, else None."""
        return getattr(self.argument, "value", None)

    def register(self, index: int) -> str:
        """Return the placeholder for its register `index`."""
        return f"${{{self.name}.{index}}}"

    def __format__(self, spec: str) -> str:
        """`{x:v}` always gives a vector in braces, and `{x:r}` a vector in reverse order."""
        placeholders = [self.register(index) for index in range(self.width)]
        if len(placeholders) == 1 and not spec:
            return placeholders[0]
        return "{" + ", ".join(reversed(placeholders) if spec == "r" else placeholders) + "}"


@dataclass(frozen=True, eq=False)
class Form:
    """Everything that a back end needs to emit a call. See `asm` for the fields."""

    text: str
    returns: Operand | tuple[Operand, ...] | None = None
    pure: bool = False
    retry: bool = False
    before: str = ""
    after: str = ""
    isa: str = ""
    targets: str = SM_90_UP
    inputs: Mapping[str, Operand] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)  # qualifiers and immediates
    condition: str = ""

    @property
    def results(self) -> tuple[Operand, ...]:
        """`returns`, always as a tuple."""
        if self.returns is None:
            return ()
        return self.returns if isinstance(self.returns, tuple) else (self.returns,)

    @property
    def opcode(self) -> str:
        """The instruction with its qualifiers, without operands."""
        return self.text.partition(" ")[0]

    @property
    def statements(self) -> str:
        """Its complete PTX, with `before` and `after`."""
        end = "" if self.text.endswith("\n") else ";"
        return self.before + self.text + end + self.after

    @property
    def syntax(self) -> str:
        """The instruction with operands by name, for the reference pages."""
        text = re.sub(r"\{\$\{(\w+)\.\d+\}(, \$\{\1\.\d+\})+\}", r"{\1...}", self.text)
        return HOLE.sub(r"\1", text) + ";"


def result(name: str, dtype: DType, count: int | None = None) -> Operand:
    """Declare a result of an instruction: a scalar, or a tuple of `count` elements."""
    return Operand(name, dtype, count)


def asm(
    text: str,
    returns: Operand | tuple[Operand, ...] | None = None,
    *,
    pure: bool = False,
    retry: bool = False,
    before: str = "",
    after: str = "",
    isa: str = "",
    targets: str = "",
    inputs: tuple[Operand, ...] = (),
    condition: str = "",
) -> Asm:
    """Build the form that a declaration returns.

    Args:
        text: One instruction, without its semicolon; or complete statements that end in a newline.
        returns: The operands that the call returns.
        pure: The results depend on the operands alone, so the call may be moved or eliminated.
        retry: Repeat the instruction until its predicate result is true, and return nothing.
        before: Statements to emit before `text`, such as `.reg` declarations, in a private scope.
        after: Statements to emit after `text`.
        isa: The PTX ISA version, if this form needs a later one than its declaration.
        targets: The targets, if they differ from those of its declaration.
        inputs: Operands that the body changed with `dataclasses.replace`.
        condition: What selects `targets`, for the error on another target. It follows the function's name.
    """
    replaced = {operand.name: operand for operand in inputs}
    return Form(text, returns, pure, retry, before, after, isa, targets, replaced, condition=condition)


def suffix(qualifier: str | None, present: object = True) -> str:
    """Return `.qualifier` if `qualifier` and `present` are both true, else an empty string."""
    return f".{qualifier}" if qualifier and present else ""


def trailing(*operands: Operand | int | None) -> str:
    """Return `, operand` for each optional operand that is not None."""
    return "".join(f", {operand}" for operand in operands if operand is not None)
