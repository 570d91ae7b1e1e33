"""Python frames that stand for an interpreted call stack, because models find the user's line in frames."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from numba_hopper.sim.core.errors import USER_BUILTINS, get_source_line
from numba_hopper.sim.core.threads import Launch
from numba_hopper.sim.vectorized.batch import Frame

_TEMPLATE = (lambda function, argument: function(argument)).__code__


def _call_non_inlined(function: Callable[..., None], *args: Any) -> None:
    """Stand for a non-inlined device function, at which `get_call_path` stops."""
    function(*args)


class Trampolines:
    """A launch's trampolines: functions on a user's line that call their first argument with their second.

    Each call path has its own code object, so `get_call_path` tells allocations apart. The code objects of
    one site are equal, so `get_current_site` gives equal sites.
    """

    def __init__(self, launch: Launch) -> None:
        self._non_inlined_code_ids = launch.non_inlined_code_ids
        self._non_inlined_code_ids.add(id(_call_non_inlined.__code__))
        self._by_path: dict[tuple[object, ...], Callable[..., None]] = {}

    def get(self, innermost: Frame) -> Callable[..., None]:
        """Return the trampoline for the operation that the frame `innermost` is executing."""
        path, user_frame, is_cut = [], None, False
        frame: Any = innermost
        while frame and not (is_cut and user_frame):
            code_id = id(frame.function.__code__)
            path.append((code_id, frame.pc))
            is_cut = is_cut or code_id in self._non_inlined_code_ids
            if user_frame is None and frame.function.__builtins__ is USER_BUILTINS:
                user_frame = frame
            frame = frame.caller
        if (key := tuple(path)) not in self._by_path:
            self._by_path[key] = self._make_trampoline(user_frame, is_cut)
        return self._by_path[key]

    def _make_trampoline(self, frame: Any, is_cut: bool) -> Callable[..., None]:
        line = get_source_line(frame.function.__code__, frame.offset)
        name = f"{frame.function.__name__}+{frame.offset}"
        code = _TEMPLATE.replace(co_filename=line.file, co_firstlineno=line.number, co_name=name)
        trampoline = FunctionType(code, {"__builtins__": USER_BUILTINS, "__name__": __name__})
        return functools.partial(_call_non_inlined, trampoline) if is_cut else trampoline
