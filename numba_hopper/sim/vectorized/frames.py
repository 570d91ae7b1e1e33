"""Creating the frame of a call, and merging the frames of two groups that reconverge."""

import inspect
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from numba_hopper.sim.core.errors import DEBUG_FLAG
from numba_hopper.sim.vectorized.batch import Frame
from numba_hopper.sim.vectorized.lanes import Mask, get_lanes, require
from numba_hopper.sim.vectorized.program import decode_function
from numba_hopper.sim.vectorized.values import IncompatibleValues, Mixed, coalesce, combine, get_pieces

UNBOUND = object()

_MAX_CALL_DEPTH = 64
_MAX_LAZY_PIECES = 8  # of a variable that merges leave `Mixed` until its next use
_VARIADIC = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS

_signatures = WeakKeyDictionary[FunctionType, inspect.Signature]()


def _bind_arguments(function: FunctionType, args: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
    code = function.__code__
    if len(args) == code.co_argcount and not (
        keywords or code.co_kwonlyargcount or code.co_flags & _VARIADIC
    ):
        return list(args)
    if function not in _signatures:
        _signatures[function] = inspect.signature(function)
    bound = _signatures[function].bind(*args, **keywords)
    bound.apply_defaults()
    return [bound.arguments[name] for name in code.co_varnames[: len(bound.arguments)]]


def make_frame(
    function: FunctionType, args: tuple[Any, ...], keywords: dict[str, Any], caller: Frame | None
) -> Frame:
    """Return the initial frame of a call."""
    frame, code = Frame(), function.__code__
    frame.function, frame.operations, frame.pc, frame.stack = function, decode_function(code), 0, []
    frame.variables = _bind_arguments(function, args, keywords)
    frame.variables += [UNBOUND] * (code.co_nlocals - len(frame.variables))
    frame.caller = caller
    frame.caller_pcs = (*caller.caller_pcs, caller.pc - 1) if caller else ()
    require(len(frame.caller_pcs) < _MAX_CALL_DEPTH and DEBUG_FLAG not in function.__globals__)
    return frame


def merge_frames(one: Frame, mask: Mask, other: Frame, other_mask: Mask, width: int) -> Frame:
    """Return one frame for two groups at the same program counters. Raises `IncompatibleValues`.

    Variables merge lazily, because many are dead, and those may have different types.
    """
    if one is other:
        return one
    if one.function is not other.function:
        raise IncompatibleValues
    lanes = get_lanes(other_mask, width)
    stack = [combine(ours, theirs, lanes) for ours, theirs in zip(one.stack, other.stack, strict=True)]
    caller = one.caller and other.caller and merge_frames(one.caller, mask, other.caller, other_mask, width)
    frame = one.copy()
    frame.stack, frame.caller = stack, caller
    for index, (ours, theirs) in enumerate(zip(one.variables, other.variables, strict=True)):
        if ours is not theirs:
            pieces = get_pieces(ours, mask) + get_pieces(theirs, other_mask)
            frame.variables[index] = (
                coalesce(pieces, width) if len(pieces) > _MAX_LAZY_PIECES else Mixed(pieces)
            )
    return frame
