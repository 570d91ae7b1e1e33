"""Attaches the user's call site to a rule that host code finds violated."""

import sys
import traceback
from types import FrameType, TracebackType

from numba_hopper.errors import Invalid, KernelError, LaunchError, Line


def find_caller_line(frame: FrameType | None = None) -> Line | None:
    """Return the innermost line outside this package and Numba, from `frame` or the caller outward."""
    return Line.find_user_line(
        Line(each.f_code.co_filename, number)
        for each, number in traceback.walk_stack(frame or sys._getframe(1))
        if not str(each.f_globals.get("__name__")).startswith(("numba.", "functools"))
    )


class error_context:
    """Turn an `Invalid` raised in a `with` block into an error that names `subject` and the user's line."""

    def __init__(self, subject: str, error_class: type[KernelError] = LaunchError) -> None:
        self.subject = subject
        self.error_class = error_class

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, error_type: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if isinstance(error, Invalid):
            line = find_caller_line(trace.tb_frame if trace else None)
            raise self.error_class(f"{self.subject}: {error}", line) from None
