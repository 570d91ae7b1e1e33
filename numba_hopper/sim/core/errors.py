"""The simulator's internal errors, and finding the user's source line from the call stack.

The driver converts these errors to the public ones. A plain `Invalid` becomes a `Misuse`.
"""

import builtins
import dis
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from numba_hopper.errors import CompileError, Invalid, KernelError, LaunchError, Line, Misuse, NotModelled

type Site = tuple[CodeType, int]  # a bytecode instruction in user code, by its offset

# The builtins of translated user functions. Comparing this identity is the fastest test for a user frame.
USER_BUILTINS: dict[str, Any] = dict(vars(builtins))

DEBUG_FLAG = "<debug>"  # a global of the translated functions that have `debug=True`


class Uncompilable(Invalid):
    """An error that the compiler would also report."""


class Unlaunchable(Invalid):
    """An error in the launch configuration that is detected only while the kernel runs."""


class Unmodelled(Invalid):
    """An operation that may be valid, but that the simulator does not implement."""

    def __init__(self, what: str) -> None:
        super().__init__(f"the simulator does not model {what}")


def get_public_error_class(error: Invalid) -> type[KernelError]:
    """Return the public error class for an internal error."""
    classes = {Uncompilable: CompileError, Unlaunchable: LaunchError, Unmodelled: NotModelled}
    return classes.get(type(error), Misuse)


def get_current_site() -> Site:
    """Return the bytecode instruction that the running thread's innermost user frame is executing."""
    frame: Any = sys._getframe(2)
    while frame.f_builtins is not USER_BUILTINS:
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


def iterate_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield `frame` and its callers."""
    while frame:
        yield frame
        frame = frame.f_back


def iterate_user_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield the frames of user code among `frame` and its callers."""
    return (each for each in iterate_frames(frame) if each.f_builtins is USER_BUILTINS)


def is_debug_function_running() -> bool:
    """Return whether the innermost user frame has `debug=True`, and so Python's error model."""
    frame = next(iterate_user_frames(sys._getframe(1)), None)
    return frame is not None and DEBUG_FLAG in frame.f_globals


def get_building_block_name(frame: FrameType) -> str | None:
    """Return the public name of a frame's function, if it is in `numba_hopper.device`."""
    package, _, module = frame.f_globals.get("__name__", "").rpartition(".")
    name = frame.f_code.co_qualname
    return (name if "." in name else f"{module}.{name}") if package == "numba_hopper.device" else None


def get_source_line(code: CodeType, offset: int) -> Line:
    """Return the source line of a site."""
    numbers = (number for start, stop, number in code.co_lines() if start <= offset < stop)
    return Line(code.co_filename, next(numbers, None) or code.co_firstlineno)


def get_assigned_name(code: CodeType, offset: int) -> str | None:
    """Return the variable to which the statement at a site assigns, if it is a single one."""
    for instruction in dis.get_instructions(code):
        if instruction.offset <= offset:
            continue
        if instruction.opname.startswith(("STORE_FAST", "STORE_DEREF")):
            name = instruction.argval
            return name if isinstance(name, str) else name[0]
        if instruction.opname.startswith(("STORE", "UNPACK", "POP_TOP", "RETURN", "SWAP")):
            break
    return None


class UnmodelledStub:
    """A placeholder for an unmodelled object. Any use of it raises `Unmodelled`."""

    def __init__(self, what: str) -> None:
        self._what = what

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise Unmodelled(self._what)

    __getitem__ = __iter__ = __enter__ = __exit__ = __bool__ = __index__ = __call__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return UnmodelledStub(f"{self._what}.{name}")


def check_launch_rule[*Ts](rule: Callable[[*Ts], None], *args: *Ts) -> None:
    """Call `rule`, a check of the launch configuration, and report its failure as a `LaunchError`."""
    try:
        rule(*args)
    except Invalid as error:
        raise Unlaunchable(str(error)) from None
