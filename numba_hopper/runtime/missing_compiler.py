"""Without numba-cuda, makes Numba's built-in CUDA target say why it cannot compile this library's calls."""

from typing import NoReturn

from numba.extending import typeof_impl

from numba_hopper.errors import CompileError
from numba_hopper.isa.declarations import Declaration
from numba_hopper.lang.records import RecordClass
from numba_hopper.runtime import backends
from numba_hopper.runtime.error_context import find_caller_line


def refuse_compilation(*args: object) -> NoReturn:
    """Raise the reason why there is no compiler."""
    raise CompileError(
        f"the kernel cannot be compiled: {backends.find_compiler_problem()}. nh.simulate runs it without one",
        find_caller_line(),
    )


def install() -> None:
    """Refuse a kernel as soon as Numba types one of this library's functions in it."""
    typeof_impl.register(Declaration, refuse_compilation)
    typeof_impl.register(RecordClass, refuse_compilation)
