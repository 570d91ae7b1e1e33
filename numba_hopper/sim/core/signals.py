"""Passing an exception from a signal handler, such as a timeout, through the simulator to its caller."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

type _Handler = Callable[[int, FrameType | None], object]

_SIGNALS = tuple(signal.valid_signals())


class _Interrupted(BaseException):
    """Unwinds the simulator, whose `except Exception` clauses are meant for the kernel's own errors."""


@contextlib.contextmanager
def propagate_handler_exceptions() -> Iterator[None]:
    """Make the `with` block raise the first exception that a signal handler raises inside it."""
    errors: list[Exception] = []

    def wrap_handler(handler: _Handler) -> _Handler:
        def call_handler(number: int, frame: FrameType | None) -> None:
            try:
                handler(number, frame)
            except Exception as error:
                errors.append(error)
                raise _Interrupted from None

        return call_handler

    is_main_thread = threading.current_thread() is threading.main_thread()  # no other runs handlers
    handlers = {
        number: (handler, wrap_handler(handler))
        for number in _SIGNALS * is_main_thread
        if callable(handler := signal.getsignal(number)) and handler is not signal.default_int_handler
    }
    try:
        for number, (_, wrapper) in handlers.items():
            signal.signal(number, wrapper)
        yield
    except _Interrupted:
        if not errors:  # it belongs to an enclosing launch
            raise
    finally:
        for number, (handler, wrapper) in handlers.items():
            if signal.getsignal(number) is wrapper:
                signal.signal(number, handler)
    if errors:
        raise errors[0]
