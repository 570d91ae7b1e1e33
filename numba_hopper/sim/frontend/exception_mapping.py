"""Mapping the exceptions that Python raises in a kernel to the simulator's errors."""

import dis
import traceback
from types import TracebackType
from typing import Any

from numba_hopper.errors import Invalid
from numba_hopper.sim.core.errors import (
    DEBUG_FLAG,
    USER_BUILTINS,
    Uncompilable,
    Unmodelled,
    get_building_block_name,
)
from numba_hopper.sim.core.numbers import Number, Undefined
from numba_hopper.sim.core.threads import Thread
from numba_hopper.sim.frontend.specialization import UNSUPPORTED_SEMANTICS_MESSAGE
from numba_hopper.sim.memory.arrays import Array, KernelTensorMap, Pointer

_TYPE_DESCRIPTIONS = {
    Array: "an array",
    Pointer: "a pointer",
    Number: "a number",
    KernelTensorMap: "a tensor map",
    tuple: "a tuple",
}


def map_exception(error: Exception) -> Invalid | None:
    """Return the simulator's error for `error`, or None if it has no equivalent."""
    if isinstance(error, ZeroDivisionError | OverflowError):
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        is_between_constants = frame.f_builtins is USER_BUILTINS and not _is_explicit_raise(error)
        return (
            Unmodelled(UNSUPPORTED_SEMANTICS_MESSAGE)
            if is_between_constants and DEBUG_FLAG not in frame.f_globals
            else None
        )
    if not isinstance(error, AttributeError):
        return _map_unexpected(error)
    if type(error.obj) is Undefined:
        return Invalid(f"this uses an undefined value: {error.obj.reason}")
    for kind, noun in _TYPE_DESCRIPTIONS.items():
        if isinstance(error.obj, kind):
            question = "is a tile, a tensor map or a pipeline meant here?"
            return Uncompilable(
                f"{noun} has no .{error.name}; {question}{_describe_parameters(error.__traceback__)}"
            )
    return _map_unexpected(error)


def prefix_thread_position(error: Exception, thread: Thread) -> None:
    """Start the message with the thread's and the block's indices, as a kernel with `debug=True` does."""
    prefix = f"tid={list(map(int, thread.index))} ctaid={list(thread.block.position)}"
    has_message = error.args and isinstance(error.args[0], str)
    error.args = (f"{prefix}: {error.args[0]}", *error.args[1:]) if has_message else (prefix, *error.args)


def _is_explicit_raise(error: Exception) -> bool:
    """Return whether a `raise` or an `assert` outside the simulator raised `error`."""
    trace: Any = error.__traceback__
    while trace.tb_next:
        trace = trace.tb_next
    opcode = trace.tb_frame.f_code.co_code[trace.tb_lasti]
    is_simulator = trace.tb_frame.f_globals.get("__name__", "").startswith("numba_hopper.sim.")
    return dis.opname[opcode] == "RAISE_VARARGS" and not is_simulator


def _map_unexpected(error: Exception) -> Invalid | None:
    """Return the error for an operation that Python refused. Numba may accept it, so the compiler decides."""
    if not isinstance(error, TypeError | AttributeError | NameError | KeyError) or _is_explicit_raise(error):
        return None
    if isinstance(error, NameError):
        return Uncompilable(str(error))
    return Unmodelled(f"this operation, which may not compile either ({type(error).__name__}: {error})")


def _describe_parameters(trace: TracebackType | None) -> str:
    """Return a sentence with the parameter list of the building block in a traceback, if any."""
    for frame, _ in traceback.walk_tb(trace):
        if name := get_building_block_name(frame):
            names = frame.f_code.co_varnames[: frame.f_code.co_argcount]
            return f" The order is {name}({', '.join(each for each in names if each != 'self')})"
    return ""
