"""`compile_for`: the code that a launch would run, with no GPU."""

import functools
from collections.abc import Sequence
from typing import Any

from numba_hopper.errors import CompileError, Invalid
from numba_hopper.isa.launches import as_dim3
from numba_hopper.isa.targets import Arch
from numba_hopper.runtime import slow_code
from numba_hopper.runtime.backends import find_compiler_problem
from numba_hopper.runtime.error_context import error_context
from numba_hopper.runtime.launch_params import LaunchConfig

_MAX_REPORTED_LINES = 3


class Report:
    """The code and the resource usage of a compiled kernel. `print` it for a summary."""

    def __init__(self, name: str, arch: Arch, compiled: Any) -> None:
        self.name = name
        self.arch = str(arch)
        self._compiled = compiled
        self.registers: int = compiled.assembly.registers
        """Registers per thread, at entry."""
        self.spill_bytes: int = compiled.assembly.spill_bytes
        """Bytes of registers that each thread spills to local memory."""
        self.shared_bytes: int = compiled.assembly.shared_bytes
        """Static shared memory per block."""

    @functools.cached_property
    def ptx(self) -> str:
        """The PTX that ptxas was given."""
        return str(self._compiled.get_ptx())

    @functools.cached_property
    def sass(self) -> str:
        """The machine code."""
        return str(self._compiled.get_sass())

    @functools.cached_property
    def cubin(self) -> bytes:
        """The ELF image that a launch would load, for tools such as `cuobjdump` and `nvdisasm`."""
        return bytes(self._compiled.get_cubin())

    @functools.cached_property
    def local_bytes(self) -> int:
        """Bytes of arrays and tuples that each thread keeps in local memory, apart from spills."""
        stack_bytes: int = self._compiled.assembly.stack_bytes  # 0 if ptxas promoted them to registers
        return stack_bytes and min(stack_bytes, slow_code.count_local_bytes(self.ptx))

    @functools.cached_property
    def warnings(self) -> list[str]:
        """The messages of ptxas, spills, local memory, device-wide fences in loops, and slow arithmetic."""
        assembly = self._compiled.assembly
        warnings = [
            f"{message}\n{line}" if line else message for message, line in assembly.get_performance_warnings()
        ]
        warnings += [
            message
            for message in assembly.get_ptxas_messages()
            if not any(message.rstrip(".") in warning for warning in warnings)
        ]
        if self.spill_bytes:
            warnings.append(
                f"{self.spill_bytes} bytes of registers spill to local memory; hold fewer "
                "values or allow more registers"
            )
        checks = [slow_code.LOCAL_ACCESS] if self.local_bytes else []
        checks += [slow_code.FENCE_IN_LOOP]
        checks += [] if self._compiled.has_float64_array() else [slow_code.FLOAT64]
        for check in (*checks, slow_code.DIVISION):
            if check is slow_code.LOCAL_ACCESS or check.find_offsets(self.ptx):
                lines = self._compiled.find_source_lines(check.find_offsets, check.source_pattern)
                warnings.append("\n".join([check.message, *map(str, lines[:_MAX_REPORTED_LINES])]))
        return warnings

    def __repr__(self) -> str:
        summary = (
            f"{self.name} for {self.arch}: {self.registers} registers, {self.spill_bytes} bytes spilled, "
            f"{self.shared_bytes} bytes of shared memory"
        )
        return "\n".join([summary, *(f"warning: {warning}" for warning in self.warnings)])


def compile_for(
    kernel: Any, args: Sequence[Any], arch: str = "sm_90a", block: int | Sequence[int] | None = None
) -> Report:
    """Compile a kernel as a launch would, with no GPU.

    Args:
        kernel: A `@cuda.jit` kernel. Its options apply.
        args: A tuple of example arguments or Numba types.
        arch: The target: "sm_90a" for Hopper, "sm_100a" for Blackwell, or a family such as "sm_120f".
        block: The block that it will be launched with, for the checks that depend on it, such as the
            `setmaxnreg` budget. By default, the threads in `launch_bounds`.

    Raises:
        CompileError: The kernel has an error, or does not suit `arch` or `block`.
    """
    with error_context("nh.compile_for", CompileError):
        target = Arch.parse(arch)
        if not isinstance(args, tuple | list):
            raise Invalid(
                f"args is a {type(args).__name__}, but must be a tuple with one entry per parameter"
            )
        block_dims = None if block is None else as_dim3("block", block)
        if block_dims:
            LaunchConfig(None, block_dims).check()
        if problem := find_compiler_problem():
            raise Invalid(problem)
        from numba_hopper.lowering.offline import compile_kernel

        compiled = compile_kernel(kernel, args, target)
    assembly = compiled.assembly
    if block_dims or assembly.max_threads:
        assembly.check_block(block_dims or as_dim3("launch_bounds", assembly.max_threads), CompileError)
    return Report(kernel.__name__, target, compiled)
