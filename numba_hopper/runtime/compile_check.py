"""Asking the compiler, where it is installed, whether a simulated kernel compiles."""

import contextlib
import dis
import warnings
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any

from numba_hopper.errors import CompileError, NotModelled
from numba_hopper.isa.targets import Arch
from numba_hopper.lang import references
from numba_hopper.lang.functions import DeviceFunction
from numba_hopper.runtime import backends

_PYTHON_OPCODES = ("BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP", "BUILD_SET", "YIELD_VALUE")
_TRUSTED_PACKAGES = ("numba", "numba_hopper", "numpy")
_FRONTEND_ERRORS = ("TypingError", "UnsupportedError", "UnsupportedBytecodeError", "UnsupportedRewriteError")


def can_check(kernel: Any) -> bool:
    """Return whether `kernel` belongs to numba-cuda's compiler, and that is installed."""
    return type(kernel).__module__.startswith("numba.") and not backends.find_compiler_problem()


def _is_user_function(value: object) -> bool:
    return isinstance(value, FunctionType) and references.get_package(value) not in _TRUSTED_PACKAGES


def _walk_user_functions(kernel: Any) -> Iterator[tuple[FunctionType, list[object]]]:
    """Yield the kernel's function and each of the user's that it reaches, with the globals that it reads."""
    pending, visited = [kernel.py_func], {kernel.py_func}
    while pending:
        function = pending.pop()
        values = [reference.value for reference in references.get_references(function)]
        yield function, values
        for value in values:
            helper = value.function if isinstance(value, DeviceFunction) else getattr(value, "py_func", value)
            if _is_user_function(helper) and helper not in visited:
                visited.add(helper)
                pending.append(helper)


def _captures_device_array(kernel: Any) -> bool:
    """Return whether a global is a simulated device array, which the compiler takes for a constant."""
    return any(
        type(value).__name__ == "FakeCUDAArray"
        for _, values in _walk_user_functions(kernel)
        for value in values
    )


def _get_argument_type(arg: Any) -> Any:
    from numba_hopper.lowering import launching
    from numba_hopper.sim.core.launch_config import TensorMapArgument

    if isinstance(arg, tuple):
        return launching.make_tuple_type(list(map(_get_argument_type, arg)), type(arg))
    return launching.get_value_type(arg.source if isinstance(arg, TensorMapArgument) else arg)


def _find_compile_error(kernel: Any, args: Sequence[object], arch: Arch) -> Exception | None:
    """Return the error that compiling `kernel` for `args` raises, or None. Success is cached."""
    from numba_hopper.lowering import numba_internals, verifier
    from numba_hopper.sim.numba_internals import get_declared_signatures

    compiled = vars(kernel).setdefault("_numba_hopper_checked", set())
    options = {**kernel.targetoptions, "link": list(kernel.targetoptions.get("link") or ())}
    try:
        declared = [signature.args for signature in get_declared_signatures(kernel)]
        for argument_types in declared or [tuple(map(_get_argument_type, args))]:
            if (arch, argument_types) not in compiled:
                target = verifier.get_compute_capability(arch)
                with numba_internals.override_target(target), warnings.catch_warnings(action="ignore"):
                    numba_internals.Kernel(kernel.py_func, argument_types, **options)
                compiled.add((arch, argument_types))
    except Exception as error:
        return None if _captures_device_array(kernel) else error
    return None


def _is_rejection(error: Exception | None) -> bool:
    """Return whether `error` is about the kernel, not about what only a GPU has, such as device addresses."""
    return isinstance(error, CompileError) or type(error).__name__ in _FRONTEND_ERRORS


def require_compilable(kernel: Any, args: Sequence[object], arch: Arch) -> None:
    """Raise the error with which the compiler rejects `kernel`, as a launch on a GPU would."""
    if (error := _find_compile_error(kernel, args, arch)) and _is_rejection(error):
        raise error


@contextlib.contextmanager
def classify_errors(kernel: Any, args: Sequence[object], arch: Arch) -> Iterator[None]:
    """Let the compiler decide whether what the simulator refuses is a `CompileError` or `NotModelled`."""
    try:
        yield
    except (CompileError, NotModelled) as error:
        # The simulator checks this library's rules with the compiler's own code.
        if not can_check(kernel) or (isinstance(error, CompileError) and references.uses_library([kernel])):
            raise
        verdict = _find_compile_error(kernel, args, arch)
        if isinstance(error, NotModelled) and _is_rejection(verdict):
            raise CompileError(f"this kernel does not compile: {verdict}", error.line) from None
        if isinstance(error, CompileError) and verdict is None:
            reason = str(error).partition("\n")[0]
            raise NotModelled(
                f"this compiles, but the simulator does not model it: {reason}", error.line
            ) from None
        raise


def _uses_python_features(kernel: Any) -> bool:
    """Return whether user code builds a container or calls an undecorated function, as only Python can."""
    for function, values in _walk_user_functions(kernel):
        codes = references.walk_code(function.__code__)
        opcodes = {each.opname for code in codes for each in dis.get_instructions(code)}
        if opcodes.intersection(_PYTHON_OPCODES) or any(map(_is_user_function, values)):
            return True
    return False


def warn_if_uncompilable(kernel: Any, args: Sequence[object], arch: Arch) -> None:
    """Warn once if a kernel uses features of Python, such as debugging aids, that the compiler rejects."""
    if not isinstance(getattr(kernel, "py_func", None), FunctionType) or "_numba_hopper_scanned" in vars(
        kernel
    ):
        return
    vars(kernel)["_numba_hopper_scanned"] = True
    if references.get_package(kernel.py_func) in _TRUSTED_PACKAGES or not _uses_python_features(kernel):
        return
    if can_check(kernel) and _is_rejection(error := _find_compile_error(kernel, args, arch)):
        warnings.warn(f"{kernel.__name__} ran in the simulator, but will not compile: {error}", stacklevel=3)
