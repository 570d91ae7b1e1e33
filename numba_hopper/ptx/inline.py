"""User-defined inline PTX, as a typed function."""

import inspect
import re
import typing
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any, get_args

import numpy as np

from numba_hopper.errors import CompileError, Invalid
from numba_hopper.isa import forms
from numba_hopper.isa.arguments import Argument, Space
from numba_hopper.isa.declarations import Declaration, Instruction
from numba_hopper.isa.kinds import Address, Bound, Immediate, Kind, Value
from numba_hopper.isa.scalars import PTX_NAMES, DType
from numba_hopper.isa.targets import SM_90_UP

HOST_ONLY_MESSAGE = "call it outside the kernel, and call the function that it returns in here"

_SPACES: tuple[Space, ...] = get_args(Space.__value__)
_REFERENCE = re.compile(r"%(%|\d+)")


class InlinePtx(Instruction):
    """The function that `asm` returns. The simulator calls `simulate` in its place."""

    def __init__(
        self,
        template: str,
        results: Any,
        operands: Sequence[Any],
        pure: bool,
        simulate: Callable[..., Any] | None,
    ) -> None:
        self._definition = template, results, operands, pure, simulate
        self.simulate = simulate
        returns_tuple = isinstance(results, tuple | list)
        dtypes = results if returns_tuple else [] if results is None else [results]
        outputs = tuple(
            forms.result(f"out{i}", _parse_dtype("a result", each)) for i, each in enumerate(dtypes)
        )
        _check_template(template, len(outputs) + len(operands))

        def asm(**bound: Any) -> Any:
            all_operands = [*outputs, *bound.values()]
            text = _REFERENCE.sub(
                lambda match: "%" if match[1] == "%" else f"{all_operands[int(match[1])]}", template
            )
            returns = outputs if returns_tuple and outputs else next(iter(outputs), None)
            # A private scope lets it declare names, and keeps results from sharing registers with inputs.
            return forms.asm(text.strip() + "\n", returns, pure=pure, before=" ")

        asm.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [
                inspect.Parameter(
                    f"operand{i}",
                    inspect.Parameter.POSITIONAL_ONLY,
                    annotation=Annotated[Any, _parse_kind(each)],
                )
                for i, each in enumerate(operands, len(outputs))
            ]
        )
        super().__init__(asm, "1.0", SM_90_UP)

    def __reduce__(self) -> tuple[Any, ...]:
        return InlinePtx, self._definition


def _parse_dtype(role: str, annotation: Any) -> DType:
    name = getattr(annotation, "name", annotation)  # Numba's number types have NumPy's names
    for dtype in PTX_NAMES:
        if annotation is dtype.type or name == dtype.name or (annotation is bool and dtype == np.bool_):
            return dtype
    raise Invalid(f"{role} is {annotation!r}, but must be a sized number type, such as np.uint32, or bool")


def _parse_kind(annotation: Any) -> Kind:
    if annotation is int:
        return Immediate(range(-(2**63), 2**64))
    for space in _SPACES:
        if isinstance(annotation, str) and annotation == space != "local":
            return _Generic(*_SPACES) if space == "generic" else Address(space)
    return Value(_parse_dtype("an operand", annotation))


class _Generic(Address):
    def accept(self, name: str, argument: Argument, bound: Bound) -> forms.Operand:
        return replace(super().accept(name, argument, bound), space="generic")


def _check_template(template: object, count: int) -> None:
    if not isinstance(template, str) or not template.strip():
        raise Invalid(f"template is {template!r}, but must be a string of PTX")
    if forms.HOLE.search(template):
        raise Invalid("template has a ${...}, which is not PTX; refer to operands as %0, %1 and so on")
    for number in _REFERENCE.findall(template):
        if number != "%" and int(number) >= count:
            raise Invalid(f"template has %{number}, but there are only {count} results and operands")


class _HostOnly(Declaration):
    """Plain Python. It is a declaration so that the back ends can report a call from a kernel."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def _host_only[F: Callable[..., Any]](function: F) -> F:
    return typing.cast(F, _HostOnly(function))


@_host_only
def asm(
    template: str,
    results: Any = None,
    operands: Sequence[Any] = (),
    *,
    pure: bool = False,
    simulate: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Define a function from PTX text. Call `asm` on the host, and the function that it returns in a kernel.

    Args:
        template: Statements, each with its semicolon. `%0`, `%1`, ... are the results and then the
            operands, as in CUDA C++. Registers and labels that it declares are private to each call.
        results: A number type or `bool` (a predicate), a tuple of those, or None.
        operands: For each argument, the type that it is converted to; or `int` for an immediate that is
            inserted into the text; or "global", "shared", "remote" or "generic" for an address in that space.
        pure: The results depend on the operands alone, so the compiler may move or eliminate a call.
            Otherwise a call is not reordered with memory accesses and barriers.
        simulate: A Python function of the same arguments, which the simulator calls instead.

    Raises:
        CompileError: A type or an operand number is invalid. PTX that ptxas rejects is a `CompileError`
            too, when a kernel is compiled.
    """
    try:
        if not isinstance(operands, tuple | list):
            raise Invalid(f"operands is {operands!r}, but must be a tuple with a type for each argument")
        if pure and results is None:
            raise Invalid("pure=True with no results would be dropped; leave it out")
        return InlinePtx(template, results, operands, pure, simulate)
    except Invalid as error:
        raise CompileError(f"ptx.asm: {error}") from None
