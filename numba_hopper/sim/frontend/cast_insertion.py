"""Inserting casts into a function's bytecode at control-flow joins.

Each cast is `slot @ value`, where `slot` is a global, so one code object serves every specialization.
"""

import dis
import functools
import operator
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

from bytecode import BinaryOp, Bytecode, Instr
from bytecode.instr import CellVar

from numba_hopper.isa.tuples import rebuild_tuple
from numba_hopper.sim import numba_internals
from numba_hopper.sim.core.numbers import Bool, NumberType, Undefined, get_number_type
from numba_hopper.sim.core.operators import unify_types
from numba_hopper.sim.frontend.ir import get_numba_ir

RESULT = "<result>"


class Cast(NamedTuple):
    """The contents of a slot. `to` is a number type, None for no conversion, or a tuple of those."""

    slot: str
    to: Any = None

    def __matmul__(self, value: Any) -> Any:
        to = self.to
        return (
            value
            if to is None or to is type(value)
            else apply_cast(to, value, operator.call, get_number_type)
        )


UNBOX_BOOL: Any = Cast("<is>", bool)  # for the operands of `is`, which compares bools by value in Numba


def apply_cast(
    to: Any, value: Any, apply: Callable[[Any, Any], Any], get_type: Callable[[Any], NumberType]
) -> Any:
    """Return `value` with each number converted by `apply(to, number)`. A cast never narrows."""
    if to is None or type(value) is Undefined:
        return value
    if to is bool:
        return bool(value) if type(value) is Bool else value
    if type(to) is not tuple:
        return apply(to, value) if _widens(get_type(value), to) else value
    items = [apply_cast(each, item, apply, get_type) for each, item in zip(to, value, strict=True)]
    return rebuild_tuple(value, items)


@functools.cache
def _widens(source: NumberType, to: NumberType) -> bool:
    return unify_types(source, to) is to


def make_identity_casts(code: CodeType) -> dict[str, Cast]:
    """Return globals that set each slot of `code` to no conversion."""
    return {name: Cast(name) for name in code.co_names if name.startswith("<")}


def _make_load_and_store(code: CodeType, variable: str) -> tuple[Instr, Instr]:
    """Return the instructions that load and store `variable`."""
    if variable in code.co_cellvars:
        return Instr("LOAD_DEREF", CellVar(variable)), Instr("STORE_DEREF", CellVar(variable))
    return Instr("LOAD_FAST_CHECK", variable), Instr("STORE_FAST", variable)


def _emit_cast(code: CodeType, slot: str, variable: str | None = None) -> list[Instr]:
    fetch, apply = Instr("LOAD_GLOBAL", (False, slot)), Instr("BINARY_OP", BinaryOp.MATRIX_MULTIPLY)
    if variable is None:
        return [fetch, Instr("SWAP", 2), apply]
    load, store = _make_load_and_store(code, variable)
    return [fetch, load, apply, store]


def _iterate_instruction_offsets(code: CodeType) -> Iterator[int]:
    """Yield the offset of each instruction, including its `EXTENDED_ARG` prefixes."""
    prefixed = False
    for instruction in dis.get_instructions(code):
        if not prefixed:
            yield instruction.offset
        prefixed = instruction.opname == "EXTENDED_ARG"


@functools.lru_cache(256)
def insert_casts(code: CodeType, file: str, is_helper: bool) -> CodeType:
    """Return `code` with casts at its joins, and on the arguments and results of a device function.

    `file` is part of the cache key, because code objects from different files can compare equal. A variable
    that may be read before assignment is initialized to `Undefined`, which a shuffle may pass on.
    """
    if (function_ir := get_numba_ir(code)) is None:
        return code
    local_names = {*code.co_varnames, *code.co_cellvars}
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if is_helper else ()
    prologue = [each for name in arguments for each in _emit_cast(code, f"<{name}>", name)]
    for name in sorted(local_names.intersection(numba_internals.find_possibly_undefined(function_ir))):
        value: Any = Undefined(f"`{name}` is not assigned on the path that this thread took")
        prologue += [Instr("LOAD_CONST", value), _make_load_and_store(code, name)[1]]
    added: dict[int, list[Instr]] = {
        each.offset: [] for each in dis.get_instructions(code) if each.is_jump_target
    }
    for offset, variable in dict.fromkeys(numba_internals.find_join_points(function_ir)):
        if offset in added and (variable is None or variable in local_names):  # Numba adds blocks of its own
            added[offset] += _emit_cast(code, f"<{variable} at {offset}>", variable)
    for test in (each for each in dis.get_instructions(code) if each.opname == "IS_OP"):
        for _ in range(2):  # each operand in turn
            unboxing = Instr("SWAP", 2), Instr("LOAD_CONST", UNBOX_BOOL), *_emit_cast(code, "")[1:]
            added.setdefault(test.offset, []).extend(unboxing)
    has_results = is_helper and numba_internals.count_returns(function_ir) > 1
    if not (prologue or any(added.values()) or has_results):
        return code
    bytecode, starts, items = Bytecode.from_code(code), _iterate_instruction_offsets(code), list[Any]()
    for item in bytecode:
        if not isinstance(item, Instr):
            items.append(item)
            continue
        new = [*added.get(next(starts), ()), item, *prologue * (item.name == "RESUME")]
        if has_results and item.name in ("RETURN_VALUE", "RETURN_CONST"):
            constant = [Instr("LOAD_CONST", item.arg)] if item.name == "RETURN_CONST" else []
            new[-1:] = *constant, *_emit_cast(code, RESULT), Instr("RETURN_VALUE")
        for each in new:
            each.location = item.location
        items += new
    bytecode[:] = items
    return bytecode.to_code()
