"""What lowering records about a kernel, for the checks that need the whole kernel or its launch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from llvmlite import ir
from numba.cuda import cgutils

from numba_hopper.errors import Line
from numba_hopper.isa.forms import Form

type LineFinder = Callable[[], Line | None]


@dataclass
class KernelMetadata:
    """The metadata of one LLVM module, or of all of a kernel's. Each entry has its first source line."""

    cluster: tuple[int, int, int] | None = None
    cluster_sizes: dict[int, Line | None] = field(default_factory=dict)
    target_requirements: dict[tuple[str, str, str], Line | None] = field(
        default_factory=dict
    )  # by feature, targets, ISA
    opcodes: dict[str, Line | None] = field(default_factory=dict)  # setmaxnreg comes with its count
    reads_cluster_size: bool = False

    def find_first_line(self, prefix: str) -> Line | None:
        """Return the source line of the first instruction whose opcode starts with `prefix`."""
        return next((line for opcode, line in self.opcodes.items() if opcode.startswith(prefix)), None)


def get_module_metadata(module: ir.Module) -> KernelMetadata:
    """Return the mutable metadata of `module`. The first call marks the module as using this library."""
    return module.__dict__.setdefault("numba_hopper", KernelMetadata())


def merge_metadata(modules: Iterable[ir.Module]) -> KernelMetadata | None:
    """Return the combined metadata of a kernel's modules, or None if none of them uses this library."""
    parts = [module.numba_hopper for module in modules if hasattr(module, "numba_hopper")]
    if not parts:
        return None
    merged = KernelMetadata(next((part.cluster for part in parts if part.cluster), None))
    for part in parts:
        merged.cluster_sizes |= part.cluster_sizes
        merged.target_requirements |= part.target_requirements
        merged.opcodes |= part.opcodes
        merged.reads_cluster_size |= part.reads_cluster_size
    return merged


def record_target(module: ir.Module, feature: str, targets: str, isa: str, find_line: LineFinder) -> None:
    """Record that `feature` requires one of `targets`, and PTX ISA version `isa`."""
    target_requirements = get_module_metadata(module).target_requirements
    if (feature, targets, isa) not in target_requirements:
        target_requirements[feature, targets, isa] = find_line()


def record_instruction(module: ir.Module, title: str, form: Form, find_line: LineFinder) -> None:
    """Record an instruction's opcode and target requirements."""
    record_target(module, title + form.condition, form.targets, form.isa, find_line)
    get_module_metadata(module).reads_cluster_size |= "%cluster_nctarank" in form.text
    opcodes = get_module_metadata(module).opcodes
    opcode = form.text if form.opcode.startswith("setmaxnreg") else form.opcode
    if opcode not in opcodes:
        opcodes[opcode] = find_line()


def annotate_kernel(function: ir.Function, name: str, value: ir.Value) -> None:
    """Add a property of a kernel to `nvvm.annotations`."""
    module = function.module
    node = module.add_metadata((function, ir.MetaDataString(module, name), value))
    cgutils.get_or_insert_named_metadata(module, "nvvm.annotations").add(node)
