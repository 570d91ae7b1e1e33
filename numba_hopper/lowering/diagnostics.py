"""Converting Numba's compile errors to short `CompileError`s at the user's line.

numba-cuda has its own copies of Numba's error classes, and adds a source line only to those. For Numba's own,
such as a failed overload resolution, the line and the operands are recovered from the traceback.
"""

import contextlib
import operator
import os
import re
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType

import numba
from numba import cuda
from numba.cuda import types

from numba_hopper.errors import CompileError, Line
from numba_hopper.isa import hints
from numba_hopper.lowering import numba_internals
from numba_hopper.lowering.calls import CalleeType
from numba_hopper.lowering.numba_internals import (
    Dim3Type,
    NumbaType,
)
from numba_hopper.lowering.types import TensorMapType

_NUMBA_DIRECTORIES = tuple(os.path.dirname(module.__file__) + os.sep for module in (numba, cuda))
_FUNCTION_TYPES = (CalleeType, types.Function, types.BoundFunction, types.Dispatcher)


@contextlib.contextmanager
def translate_numba_errors() -> Iterator[None]:
    """Raise a `CompileError` at the user's line from any error that Numba raises about a kernel."""
    try:
        yield
    except (*numba_internals.COMPILE_ERRORS, AttributeError, TypeError, NotImplementedError) as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        for function in numba_internals.find_compiled_functions(reversed(frames)):
            if line := _find_generator_expression(function.__code__):
                raise CompileError(hints.GENERATOR_EXPRESSION, line) from error
        statement_frames = numba_internals.find_statement_frames(reversed(frames))
        if not statement_frames and not isinstance(error, numba_internals.COMPILE_ERRORS):
            raise
        text = re.sub(r"\x1b\[[\d;]*m", "", str(error))
        cited = list(filter(_is_outside_numba, _find_cited_lines(f"{text}\n{getattr(error, 'msg', '')}")))
        line = Line.find_user_line(
            [*cited, *filter(_is_outside_numba, map(numba_internals.get_statement_line, statement_frames))]
        )
        hint = statement_frames and not cited and _get_hint(statement_frames[0])
        raise CompileError(hint or _get_first_cause(text) + _suggest_attribute(error), line) from error


def _find_generator_expression(code: CodeType) -> Line | None:
    """Return the line of the first generator expression in `code` or its nested functions."""
    if code.co_name == "<genexpr>":
        return Line(code.co_filename, code.co_firstlineno)
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return next(filter(None, map(_find_generator_expression, nested)), None)


def _is_outside_numba(line: Line) -> bool:
    return not line.file.startswith(_NUMBA_DIRECTORIES)


def _find_cited_lines(text: str) -> Iterator[Line]:
    """Yield the source lines that an error message cites, innermost first."""
    for match in re.finditer(r'File "(.+)", line (\d+):|Raised from (.+) \((\d+)\)', text):
        file, number = filter(None, match.groups())
        yield Line(os.path.abspath(file) if os.path.exists(file) else file, int(number))


def _get_first_cause(text: str) -> str:
    lines = (line.strip() for line in text.splitlines())
    cause = next((line for line in lines if line and not line.startswith("Failed in ")), "")
    if cause.startswith("No implementation of") and (call := re.search(r">>> (.*)", text)):
        reason = re.search(r"raised a specific error:\s+\w+: (?!No implementation|Failed in)(.*)", text)
        cause = f"Numba cannot compile {call[1]}" + (f": {reason[1]}" if reason else "")
    return re.sub(r"Literal\[\w+\]\((.*?)\)", r"\1", re.sub(r"(\. Raised from|, defined at) .*", "", cause))


def _suggest_attribute(error: BaseException) -> str:
    if not (isinstance(error, AttributeError) and error.name):
        return ""
    return hints.suggest_name(error.name, dir(error.obj))


def _get_hint(frame: FrameType) -> str | None:
    """Return the fix for the call, operator or assignment that failed typing, if it is a common error."""
    function, operands = numba_internals.get_typed_operation(frame) or (None, {})
    if not operands or isinstance(function, CalleeType | types.Dispatcher):
        return None
    keys = sorted(operands, key=lambda key: (isinstance(key, str), key != "shape"))  # a shape= comes first
    return _match_hint(getattr(function, "typing_key", function), [operands[key] for key in keys])


def _match_hint(function: object, operands: list[NumbaType]) -> str | None:
    for numba_type in operands:
        if isinstance(numba_type, _FUNCTION_TYPES):
            return hints.format_uncalled_function(
                numba_type.name if isinstance(numba_type, CalleeType) else "one of these values"
            )
        if isinstance(numba_type, Dim3Type):
            return hints.DIM3_AS_SCALAR
    first = operands[0]
    if isinstance(first, TensorMapType) and function in (operator.getitem, operator.setitem):
        return hints.INDEXED_TENSOR_MAP
    extents = first if isinstance(first, types.BaseTuple) else [first]
    if function in (cuda.shared.array, cuda.local.array) and any(
        type(numba_type) is types.Integer for numba_type in extents
    ):
        return hints.NON_CONSTANT_SHAPE
    return None
