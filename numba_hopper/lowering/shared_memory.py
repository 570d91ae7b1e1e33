"""Laying out a kernel's shared memory, after all of its modules are lowered."""

import math

from cuda.bindings import nvjitlink
from llvmlite import binding, ir

from numba_hopper.isa.targets import Arch
from numba_hopper.lang.primitives import SHARED_ARRAY_ALIGNMENT
from numba_hopper.limits import get_max_shared_bytes
from numba_hopper.lowering import numba_internals
from numba_hopper.lowering.emitters.values import SHARED
from numba_hopper.lowering.numba_internals import (
    CodeLibrary,
)

TILE_PREFIX = "tile"  # of the names of the variables that `lang.allocate` creates


def get_static_limit(arch: Arch) -> int:
    """Return the maximum bytes of static shared memory that the installed ptxas accepts for `arch`."""
    return (
        get_max_shared_bytes(arch.number)
        if arch.suffix == "a" and nvjitlink.version() >= (13, 0)
        else 48 * 1024
    )


def get_shared_variables(module: ir.Module) -> list[ir.GlobalVariable]:
    """Return a module's shared arrays and tiles. A dynamic array has no initializer."""
    return [
        variable
        for variable in module.globals.values()
        if isinstance(variable, ir.GlobalVariable) and variable.addrspace == SHARED
    ]


def lay_out_shared_memory(library: CodeLibrary, target_data: binding.TargetData, arch: Arch) -> int:
    """Align the shared arrays. If they exceed the static limit, move the tiles to dynamic shared memory.

    Returns:
        The bytes of dynamic shared memory that the tiles take.
    """
    arrays = [variable for module in set(library.modules) for variable in get_shared_variables(module)]
    tiles = [variable for variable in arrays if variable.name.startswith(TILE_PREFIX)]
    for array in arrays:
        if array.align < SHARED_ARRAY_ALIGNMENT and not array.name.startswith(TILE_PREFIX):
            numba_internals.set_alignment(library, array, SHARED_ARRAY_ALIGNMENT)
    static_bytes = sum(
        math.ceil(variable.value_type.get_abi_size(target_data) / variable.align) * variable.align
        for variable in arrays
    )
    if not get_static_limit(arch) < static_bytes <= get_max_shared_bytes(arch.number) or not all(
        variable.initializer for variable in arrays
    ):
        return 0
    arena, offset = f'[0 x i8] addrspace({SHARED})* @"tiles"', 0
    text = library.llvm_strs[0] + f'\n@"tiles" = external addrspace({SHARED}) global [0 x i8], align 1024\n'
    for tile in sorted(tiles, key=lambda tile: -tile.align):
        offset += -offset % tile.align
        use = f"ptrtoint {tile.type} {tile.get_reference()} to i64"
        text = text.replace(f"{tile}\n", "").replace(use, f"add i64 ptrtoint ({arena} to i64), {offset}")
        offset += tile.value_type.count
    numba_internals.replace_llvm_text(library, text)
    return offset
