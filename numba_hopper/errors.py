"""The exceptions and warnings of the library."""

import linecache
import os
from collections.abc import Iterable
from typing import Literal, NamedTuple

_PACKAGE_DIRECTORY = os.path.dirname(__file__) + os.sep
_KERNELS_DIRECTORY = _PACKAGE_DIRECTORY + "kernels" + os.sep


class Line(NamedTuple):
    """A source location: a file name and a 1-based line number."""

    file: str
    number: int

    @classmethod
    def find_user_line(cls, stack: Iterable["Line"]) -> "Line | None":
        """Return the line to report from a call stack, given innermost frame first.

        That is the innermost line outside this package, else the innermost in `nh.kernels`, else the
        outermost.
        """
        lines = list(stack)
        in_user_code = (line for line in lines if not line.file.startswith(_PACKAGE_DIRECTORY))
        in_library_kernel = (line for line in lines if line.file.startswith(_KERNELS_DIRECTORY))
        return next(in_user_code, None) or next(in_library_kernel, None) or (lines[-1] if lines else None)

    @property
    def text(self) -> str:
        """The stripped source text, or an empty string if the file cannot be read."""
        return linecache.getline(self.file, self.number).strip()

    def __str__(self) -> str:
        location = f'  File "{self.file}", line {self.number}'
        return f"{location}\n    {self.text}" if self.text else location


class KernelError(Exception):
    """The base class of every error that the library raises about a kernel.

    Attributes:
        line: The source line that caused the error, or None.
    """

    def __init__(self, message: str, line: Line | None = None) -> None:
        super().__init__(f"{message}\n{line}" if line else message)
        self.line = line


class CompileError(KernelError):
    """A kernel has an error that can be detected without running it."""


class TargetError(CompileError):
    """A kernel uses an instruction that the target GPU does not have."""


class LaunchError(KernelError, ValueError):
    """The arguments, the launch configuration or the GPU are invalid for a kernel."""


class Deadlock(KernelError):
    """Threads are blocked on a condition that can never become true."""


type RaceKind = Literal["read-write", "write-write", "mixed-atomic", "atomic-scope"]


class DataRace(KernelError):
    """Two accesses to the same memory, at least one of them a write, have no happens-before order.

    Attributes:
        kind: For a race between two threads' own accesses, the kind that `nh.accept_races` takes.
    """

    kind: RaceKind | None = None


class Misuse(KernelError):
    """A running kernel executed an operation whose behaviour PTX leaves undefined."""


class NotModelled(KernelError, NotImplementedError):
    """A kernel uses a feature that the simulator does not implement. It may be correct on a GPU."""


class Invalid(ValueError):
    """A validation error that has no source location yet.

    Operand checks and `@compile_time` functions raise it. The compiler or the simulator catches it, adds the
    user's line and raises a `KernelError`.
    """


class PerformanceWarning(UserWarning):
    """A kernel is correct, but ptxas dropped a `setmaxnreg` or serialized its wgmma instructions."""
