"""The values that a function reads from its globals, builtins and closure, found from its bytecode."""

import builtins
import dis
import functools
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import NamedTuple

from numba_hopper.isa.declarations import Declaration
from numba_hopper.lang.records import RecordClass

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_CELL_LOADS = ("LOAD_DEREF", "LOAD_FROM_DICT_OR_DEREF")


class Reference(NamedTuple):
    """A value that a function reads. `module` is set if it is read as that module's attribute `name`."""

    name: str
    value: object
    module: ModuleType | None = None


def walk_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and the code of every function nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from walk_code(constant)


def get_names(code: CodeType) -> set[str]:
    """Return the global and attribute names in a function and in those nested in it."""
    return {name for nested in walk_code(code) for name in nested.co_names}


@functools.lru_cache(maxsize=4096)
def _find_loads(code: CodeType) -> list[tuple[bool, tuple[str, ...]]]:
    """Return each distinct load as (whether it reads a cell, the dotted name), such as `np.linalg.norm`."""
    loads: list[tuple[bool, list[str]]] = []
    for nested in walk_code(code):
        dotted_name: list[str] = []
        for instruction in dis.get_instructions(nested):
            if instruction.opname in _GLOBAL_LOADS + _CELL_LOADS:
                dotted_name = [instruction.argval]
                loads.append((instruction.opname in _CELL_LOADS, dotted_name))
            elif instruction.opname == "LOAD_ATTR":
                dotted_name.append(instruction.argval)
            elif instruction.opname != "EXTENDED_ARG":
                dotted_name = []
    return list(dict.fromkeys((is_cell, tuple(dotted_name)) for is_cell, dotted_name in loads))


def get_closure(function: FunctionType) -> dict[str, object]:
    """Return the function's free variables that have a value."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if not _is_empty(cell)}


def _is_empty(cell: CellType) -> bool:
    return cell == CellType()


def get_references(function: FunctionType) -> Iterator[Reference]:
    """Yield the current value of each defined name that `function` reads, following attributes of modules."""
    closure = get_closure(function)
    for is_cell, (name, *attributes) in _find_loads(function.__code__):
        scopes = [closure] if is_cell else [function.__globals__, vars(builtins)]
        if scope := next((scope for scope in scopes if name in scope), None):
            reference = Reference(name, scope[name])
            for attribute in attributes:
                if not isinstance(module := reference.value, ModuleType) or not hasattr(module, attribute):
                    break
                reference = Reference(attribute, getattr(module, attribute), module)
            yield reference


def get_package(function: object) -> str:
    """Return the top-level package that defines `function`. `functools.wraps` does not change it."""
    return str(getattr(function, "__globals__", {}).get("__name__", "")).partition(".")[0]


def uses_library(roots: Iterable[object]) -> bool:
    """Whether a declaration or a record class is reachable from any of the kernels or values in `roots`."""
    pending, visited = [(root, frozenset[str]()) for root in roots], {}
    while pending:
        value, names = pending.pop()  # `names` may be looked up on the value, if it is a module
        if isinstance(value, Declaration | RecordClass):
            return True
        if (id(value), names) in visited:
            continue
        visited[id(value), names] = value
        value = getattr(value, "py_func", value) if callable(value) else value
        children: Iterable[object] = ()
        if isinstance(value, FunctionType) and get_package(value) not in ("numba", "numpy"):
            names = frozenset(get_names(value.__code__))
            children = *(reference.value for reference in get_references(value)), *(value.__defaults__ or ())
        elif isinstance(value, ModuleType):
            children = [vars(value)[name] for name in names & vars(value).keys()]
        elif isinstance(value, tuple):
            children = value
        pending += [(child, names) for child in children]
    return False
