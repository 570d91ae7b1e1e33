"""Assembling a kernel, and the checks that need the whole kernel or the ptxas log."""

import contextlib
import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType

from llvmlite import ir

from numba_hopper.errors import CompileError, Invalid, KernelError, Line, TargetError
from numba_hopper.isa.launches import Dim3, check_cluster_size, check_warpgroups
from numba_hopper.isa.targets import Arch, check_target
from numba_hopper.limits import WARPGROUP_SIZE, get_max_shared_bytes
from numba_hopper.lowering import numba_internals, setmaxnreg_check, shared_memory
from numba_hopper.lowering.kernel_metadata import KernelMetadata, merge_metadata
from numba_hopper.lowering.numba_internals import (
    ComputeCapability,
    Kernel,
)

# By ptxas message (its codes vary between versions): the opcode whose line is reported, and the fix.
_PERFORMANCE_HINTS = {
    "'setmaxnreg' ignored": (
        "setmaxnreg",
        "Compile with launch_bounds=(threads, 1), the 1 included, with LTO, and without debug=True or print.",
    ),
    "wgmma.mma_async instructions are serialized": (
        "wgmma.mma_async",
        "Between a wgmma and its wait, call only inlined functions and do not access its registers.",
    ),
}
# A log line is `tool [file, line;] severity : [(code)] text`. Only the text can hold a user's name.
_LINE_START = r"(?m)^(?:[\w ]*: )?(?:\w+ +(?:.*?, line \d+; )?)?"
_NOTE = re.compile(
    _LINE_START + r"(?:warning *: |info *: (?=\(C\d+\)|Potential Performance))(?:\(C\d+\) )?(.*)"
)


@dataclass
class AssembledKernel:
    """An assembled kernel's resource usage, and the data that validates its launches."""

    metadata: KernelMetadata
    log: str
    max_threads: int | None
    control_flow: setmaxnreg_check.ControlFlow | None  # only if setmaxnreg takes effect
    tile_bytes: int = 0  # of dynamic shared memory that each launch must add, before CUDA 13
    wgmma_ptx: str = ""  # the PTX, if it has a wgmma; analyzed only for a block with a partial warpgroup

    def _find_counts(self, pattern: str) -> list[int]:
        return [0, *map(int, re.findall(pattern, self.log))]

    @functools.cached_property
    def registers(self) -> int:
        """Registers per thread, at entry."""
        return max(self._find_counts(r"[Uu]sed (\d+) registers"))

    @functools.cached_property
    def spill_bytes(self) -> int:
        """Bytes per thread of register spill stores."""
        return sum(self._find_counts(r"(\d+) bytes spill stores"))

    @functools.cached_property
    def stack_bytes(self) -> int:
        """Bytes per thread of stack frames in local memory, which include the spilled registers."""
        return max(self._find_counts(r"(\d+) bytes stack frame"))

    @functools.cached_property
    def shared_bytes(self) -> int:
        """Bytes of static shared memory per block, including relocated tiles."""
        return max(self._find_counts(r"(\d+) bytes smem")) + self.tile_bytes

    def get_ptxas_messages(self) -> list[str]:
        """Return the warnings and performance notes in the ptxas log."""
        messages = (re.sub(r" (in|for) (the )?function '.*", "", text) for text in _NOTE.findall(self.log))
        return list(dict.fromkeys(messages))

    def get_performance_warnings(self) -> list[tuple[str, Line | None]]:
        """Return the ptxas messages about a dropped optimization, each with its fix and a source line."""
        return [
            (f"{message.rstrip('.')}. {hint}", self.metadata.find_first_line(opcode))
            for message in self.get_ptxas_messages()
            for pattern, (opcode, hint) in _PERFORMANCE_HINTS.items()
            if pattern in message
        ]

    def check_cluster(self, declared: Dim3 | None, error: type[KernelError]) -> None:
        """Raise `error` unless the kernel can run with the `declared` cluster dimensions, if any."""
        cluster = declared or (1, 1, 1)
        for expected, line in self.metadata.cluster_sizes.items():
            with _raise_as(error, line):
                check_cluster_size(expected, cluster)
        for opcode, line in self.metadata.opcodes.items():
            if "cta_group::2" in opcode and math.prod(cluster) % 2:
                raise error(
                    "cta_group=2 needs clusters made of pairs of blocks; declare cluster.dims(2)", line
                )
        line = self.metadata.find_first_line("st.async") or self.metadata.find_first_line("red.async")
        checks_size = declared and self.metadata.reads_cluster_size  # a single block can then skip them
        if line and math.prod(cluster) == 1 and not checks_size:
            raise error(
                "st.async and red.async need a cluster of two blocks or more; declare it with cluster.dims",
                line,
            )

    def check_block(self, block: Dim3, error: type[KernelError]) -> None:
        """Raise `error` unless the kernel can run with these block dimensions."""
        if self.max_threads and math.prod(block) > self.max_threads:
            raise error(
                f"the block has {math.prod(block)} threads, but launch_bounds allows {self.max_threads}"
            )
        if (
            self.wgmma_ptx
            and math.prod(block) % WARPGROUP_SIZE
            and setmaxnreg_check.may_reach_wgmma(self.wgmma_ptx, block)
        ):
            with _raise_as(error, self.metadata.find_first_line("wgmma")):
                check_warpgroups("wgmma", block)
        if line := self.metadata.find_first_line("setmaxnreg"):
            with _raise_as(error, line):
                check_warpgroups("setmaxnreg", block)
        if self.control_flow:
            with _raise_as(error, self.metadata.find_first_line("setmaxnreg.inc") or line):
                setmaxnreg_check.check_budget(self.control_flow, self.registers, block)


@contextlib.contextmanager
def _raise_as(error: type[KernelError], line: Line | None) -> Iterator[None]:
    try:
        yield
    except Invalid as violation:
        raise error(str(violation), line) from None


def assemble_kernel(kernel: Kernel, metadata: KernelMetadata, arch: Arch) -> AssembledKernel:
    """Verify `kernel` and assemble it for `arch`. Numba later loads the cubin that this stores."""
    library, target = kernel.library, get_compute_capability(arch)
    _check_shared_aliasing(kernel)
    tile_bytes = shared_memory.lay_out_shared_memory(library, kernel.target_context.target_data, arch)
    _check_requirements(
        metadata, kernel.py_func, lambda feature, targets, isa: check_target(feature, targets, arch)
    )
    generate_ptx = functools.partial(numba_internals.generate_ptx, library, target)  # slow, so only on demand
    try:
        with _translate_linker_errors(kernel.py_func, arch):
            log = numba_internals.link_library(library, target)
    except CompileError:
        with _translate_linker_errors(kernel.py_func, arch):
            version = re.findall(r"\.version (\S+)", generate_ptx())[0]
        _check_requirements(
            metadata, kernel.py_func, lambda feature, targets, isa: _check_isa(feature, isa, version)
        )
        raise
    bounds = kernel.launch_bounds
    threads = bounds if isinstance(bounds, int | None) else bounds[0]
    assembly = AssembledKernel(metadata, log, threads, None, tile_bytes)
    if metadata.find_first_line("setmaxnreg") and "'setmaxnreg' ignored" not in log:
        assembly.control_flow = setmaxnreg_check.ControlFlow(generate_ptx())
    if metadata.find_first_line("wgmma"):
        assembly.wgmma_ptx = generate_ptx()
    if metadata.cluster:
        assembly.check_cluster(metadata.cluster, CompileError)
    return assembly


def get_compute_capability(arch: Arch) -> ComputeCapability:
    """Return `arch` in numba-cuda's representation."""
    return *divmod(arch.number, 10), arch.suffix


def _get_definition_line(function: FunctionType) -> Line:
    return Line(function.__code__.co_filename, function.__code__.co_firstlineno)


def _check_requirements(
    metadata: KernelMetadata, function: FunctionType, check: Callable[[str, str, str], None]
) -> None:
    """Call `check(feature, targets, isa)` on each requirement, and raise its error at the user's line."""
    for requirement, line in sorted(metadata.target_requirements.items(), key=lambda need: not need[1]):
        with _raise_as(TargetError, line or _get_definition_line(function)):
            check(*requirement)


def _check_isa(feature: str, isa: str, version: str) -> None:
    if float(isa) > float(version):
        raise Invalid(
            f"{feature} needs PTX {isa} in this form, but the installed CUDA has {version}; upgrade it"
        )


def _check_shared_aliasing(kernel: Kernel) -> None:
    """Reject two calls of a plain helper that allocates a shared array, and returns it or uses PTX."""
    library = kernel.library
    modules = set(library.modules)
    functions = {
        function.name: function
        for module in modules
        for function in module.functions
        if not function.is_declaration
    }

    def count_calls(caller: ir.Function, path: frozenset[str]) -> Counter[str]:
        calls: Counter[str] = Counter()
        for block in caller.blocks:
            for instruction in block.instructions:
                name = getattr(getattr(instruction, "callee", None), "name", "")
                if name in functions and name not in path:
                    calls += Counter([name]) + count_calls(functions[name], path | {name})
        return calls

    for helper in numba_internals.get_callee_libraries(library):
        helper_module = numba_internals.get_module(helper)
        if not any(array.initializer for array in shared_memory.get_shared_variables(helper_module)):
            continue
        calls = count_calls(functions[kernel.entry_name], frozenset())
        for function in helper_module.functions:
            if calls[function.name] < 2 or function.is_declaration:
                continue
            returns_array = "*" in str(function.args[0].type.pointee).removeprefix("i8*")
            if returns_array or merge_metadata([helper_module]):
                raise CompileError(
                    f"{helper.name} allocates shared memory and is called {calls[function.name]} times, "
                    "but all calls of a plain device function get the same memory; "
                    "make it an @nh.device_function",
                    _get_definition_line(kernel.py_func),
                )


@contextlib.contextmanager
def _translate_linker_errors(function: FunctionType, arch: Arch) -> Iterator[None]:
    try:
        yield
    except Exception as failure:
        errors = re.findall(r"\b(?:error|fatal)\s*: (.*)", str(failure))
        if not errors:
            raise
        raise CompileError(_format_ptxas_errors(errors, arch), _get_definition_line(function)) from None


def _format_ptxas_errors(errors: list[str], arch: Arch) -> str:
    text = "\n".join(
        dict.fromkeys(re.sub(r" '_Z\w+'", "", line) for line in errors if "Ptx assembly aborted" not in line)
    )
    if match := re.search(r"too much shared data \((0x\w+) bytes", text):
        nbytes = int(match[1], 16)
        if nbytes > (max_bytes := get_max_shared_bytes(arch.number)):
            reason = f"a block has {max_bytes}; use smaller tiles or fewer stages"
        else:
            reason = (
                "ptxas allows 48 KB of static arrays, and of tiles beside dynamic memory; "
                'use CUDA 13, and a target with the suffix "a"'
            )
        return f"the kernel allocates {nbytes} bytes of shared memory, but {reason}"
    if re.search(r"[Rr]egister allocation failed|[Ii]nsufficient registers", text):
        return (
            "the kernel needs more registers than launch_bounds or setmaxnreg leaves it; "
            f"ptxas reports: {text}"
        )
    return f"ptxas failed: {text}"
