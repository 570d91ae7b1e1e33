"""The line of the user's source that is being compiled, for error messages."""

import contextlib
from collections.abc import Iterator

from numba_hopper.errors import CompileError, Invalid, Line
from numba_hopper.lowering import numba_internals


def find_user_line(inner: Line | None = None) -> Line | None:
    """Return the user's line for the current statement. `inner` is a line deeper than the stack shows."""
    frames = numba_internals.find_statement_frames(numba_internals.iterate_frames())
    return Line.find_user_line(
        [*([inner] if inner else []), *map(numba_internals.get_statement_line, frames)]
    )


@contextlib.contextmanager
def attach_source_location(prefix: str = "", inner: Line | None = None) -> Iterator[None]:
    """Convert `Invalid` to a `CompileError` at the user's line, with `prefix` before its message."""
    try:
        yield
    except Invalid as error:
        raise CompileError(f"{prefix}: {error}" if prefix else str(error), find_user_line(inner)) from None
