"""Compiling a kernel as a launch would, for a target GPU that need not be present."""

import contextlib
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FunctionType
from typing import NamedTuple

import numpy as np
from numba import cuda
from numba.cuda import types

from numba_hopper.errors import Invalid, Line
from numba_hopper.isa.targets import Arch
from numba_hopper.lowering import kernel_metadata, numba_internals, verifier
from numba_hopper.lowering.diagnostics import translate_numba_errors
from numba_hopper.lowering.disk_cache import DiskCache
from numba_hopper.lowering.kernel import HopperKernel, convert_kernel
from numba_hopper.lowering.launching import check_kernel
from numba_hopper.lowering.numba_internals import (
    TYPING_ERRORS,
    CodeLibrary,
    ComputeCapability,
    Dispatcher,
    Kernel,
    NumbaType,
    typeof,
)
from numba_hopper.lowering.types import TensorMapType


class OfflineKernel(NamedTuple):
    """A kernel compiled for one target."""

    assembly: verifier.AssembledKernel
    library: CodeLibrary
    target: ComputeCapability
    argument_types: tuple[NumbaType, ...]
    kernel: Dispatcher
    arch: Arch
    inlined_lines: frozenset[int]  # of other files, which line information attributes to the kernel's

    def get_ptx(self) -> str:
        """Return the PTX that ptxas assembled: after link-time optimization, if that is enabled."""
        return numba_internals.get_linked_ptx(self.library, self.target)

    def get_sass(self) -> str:
        """Return the disassembled machine code."""
        return numba_internals.disassemble(self.library, self.target)

    def get_cubin(self) -> bytes:
        """Return the assembled and linked code."""
        return bytes(self.library.get_cubin(self.target).code)

    def has_float64_array(self) -> bool:
        """Whether an argument is or contains an array or a tensor map of `float64` or `complex128`."""
        return any(map(_has_float64_array, self.argument_types))

    def find_source_lines(self, find_offsets: Callable[[str], list[int]], operators: str) -> list[Line]:
        """Return the source lines of the instructions at the offsets that `find_offsets(ptx)` returns.

        This compiles a copy with `lineinfo` if the kernel has none. For an instruction whose line the
        optimizer dropped, it returns the lines of the neighbors whose source text matches `operators`.
        """
        if not any(map(self.kernel.targetoptions.get, ("lineinfo", "debug"))):
            copy = cuda.jit(self.kernel.py_func)
            copy.targetoptions = {**self.kernel.targetoptions, "lineinfo": True}
            with warnings.catch_warnings(action="ignore"):
                return compile_kernel(copy, self.argument_types, self.arch).find_source_lines(
                    find_offsets, operators
                )
        ptx = self.get_ptx()
        offsets, runs = find_offsets(ptx), _split_by_line(ptx)
        found: list[Line] = []
        for i, (line, span) in enumerate(runs):
            if any(offset in span for offset in offsets):
                neighbors = (
                    neighbor
                    for neighbor, _ in runs[max(i - 1, 0) : i + 2]
                    if re.search(operators, neighbor.text)
                )
                found += [line] if line.number else neighbors
        own_lines = (line for line in found if line.number not in self.inlined_lines)
        return sorted({line for line in own_lines if line.text and not line.text.startswith("def ")})


def _split_by_line(ptx: str) -> list[tuple[Line, range]]:
    """Return each source line with the offsets of its instructions in `ptx`. Line number 0 means unknown."""
    files = dict(re.findall(r'^\s*\.file\s+(\d+) "(.*?)"', ptx, re.MULTILINE))
    runs = re.finditer(
        r"(?ms)^[ \t]*\.loc\s+(\d+) (\d+).*?(?=^[ \t]*\.loc\s|^[.\w ]*\.(func|entry)\b|\Z)", ptx
    )
    return [(Line(files[run[1]], int(run[2])), range(*run.span())) for run in runs]


def _has_float64_array(numba_type: NumbaType) -> bool:
    if isinstance(numba_type, types.BaseTuple):
        return any(map(_has_float64_array, numba_type))
    if isinstance(numba_type, TensorMapType):
        return numba_type.layout.dtype in (np.float64, np.complex128)
    element = numba_type.dtype if isinstance(numba_type, types.Array | types.CPointer) else numba_type
    if isinstance(element, types.Record):
        return any(
            field in (types.float64, types.complex128) or _has_float64_array(field)
            for _, field in element.members
        )
    return element is not numba_type and element in (types.float64, types.complex128)


def _get_argument_type(number: int, arg: object) -> NumbaType:
    if isinstance(arg, types.Type):
        return arg
    with contextlib.suppress(ValueError, *TYPING_ERRORS):
        if not isinstance(arg, list | set | dict | str | type | np.dtype):
            return typeof(arg)
    given = f"the type {arg}" if isinstance(arg, type | np.dtype) else f"a {type(arg).__name__}"
    raise Invalid(
        f"argument {number} is {given}, but must be an example, such as an array or np.float32(0), "
        "or a Numba type"
    )


def _compile_and_assemble(
    kernel: Dispatcher, argument_types: tuple[NumbaType, ...], arch: Arch
) -> tuple[Kernel, verifier.AssembledKernel]:
    if not numba_internals.has_target(verifier.get_compute_capability(arch)):
        raise Invalid(
            f"the installed CUDA has no target {arch}; check the name, or upgrade CUDA and its NVRTC"
        )
    options = {**kernel.targetoptions, "link": list(kernel.targetoptions.get("link") or ())}
    with translate_numba_errors():
        compiled = Kernel(kernel.py_func, argument_types, **options)
    metadata = kernel_metadata.merge_metadata(compiled.library.modules) or kernel_metadata.KernelMetadata()
    assembly = verifier.assemble_kernel(compiled, metadata, arch)
    return compiled, assembly


def compile_into_cache(
    kernel: Dispatcher, argument_types: tuple[NumbaType, ...], arch: Arch, directory: str | None = None
) -> verifier.AssembledKernel:
    """Put into the disk cache what a launch on a GPU of `arch` would, unless it is there."""
    check_kernel(kernel, len(argument_types))
    cache = DiskCache(kernel, Path(directory) if directory else None)
    with numba_internals.override_target(verifier.get_compute_capability(arch)):
        if isinstance(cached := cache.load_overload(argument_types, kernel.targetctx), HopperKernel):
            return cached.assembly
        compiled, assembly = _compile_and_assemble(kernel, argument_types, arch)
        convert_kernel(compiled, assembly)
        cache.save_overload(argument_types, compiled)
    return assembly


def compile_kernel(kernel: Dispatcher | FunctionType, args: Sequence[object], arch: Arch) -> OfflineKernel:
    """Compile a `@cuda.jit` kernel, or a plain function as one, for example arguments or Numba types."""
    if isinstance(kernel, FunctionType):
        kernel = cuda.jit(kernel)
    check_kernel(kernel, len(args))
    argument_types = tuple(_get_argument_type(number, arg) for number, arg in enumerate(args, 1))
    target = verifier.get_compute_capability(arch)
    with numba_internals.override_target(target):
        compiled, assembly = _compile_and_assemble(kernel, argument_types, arch)
    lines = numba_internals.get_statement_lines(compiled)
    inlined_lines = frozenset(
        line.number for line in lines if line.file != kernel.py_func.__code__.co_filename
    )
    return OfflineKernel(assembly, compiled.library, target, argument_types, kernel, arch, inlined_lines)
