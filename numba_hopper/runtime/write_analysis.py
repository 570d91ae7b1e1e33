"""Finds the parameters of a kernel through which it may write memory, from its PTX.

A launch needs them to refuse a read-only array and to increment a tensor's version counter. The analysis
is a flow-insensitive data-flow graph over pointers, so a store counts whether or not it is executed.
"""

import re
import weakref
from collections import defaultdict
from typing import Any

_MEMORY = "memory"  # one node for every pointer that is stored and loaded again
_WRITTEN = "written"
_WRITE_OPCODE = re.compile(r"(st|atom|red|discard|wmma\.store|multimem\.(st|red)|cp)\b(?!.*prefetch)")
_STATEMENT = re.compile(r"(?:[\s{}]|[$\w]+:(?!:)|@!?[%\w]+)*([a-z][\w.:]*)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,\s]+")
_NAME = re.compile(r"(?<![\w.])[%$A-Za-z_][\w$]*")
_RETURN_VALUE = re.compile(r"\[(func_)?retval\d")

_results: weakref.WeakKeyDictionary[Any, frozenset[int]] = weakref.WeakKeyDictionary()


def get_written_parameters(kernel: Any) -> frozenset[int]:
    """Return `find_written_parameters` for a compiled kernel."""
    if kernel not in _results:
        _results[kernel] = find_written_parameters(kernel.inspect_asm(None))
    return _results[kernel]


def find_written_parameters(ptx: str) -> frozenset[int]:
    """Return the indices of the entry's parameters that are, or lead to, the address of a write."""
    ptx = re.sub(r"//.*|^\s*\.(loc|file)\s.*", "", ptx, flags=re.MULTILINE)
    sources: defaultdict[str, set[str]] = defaultdict(set)
    functions = re.split(r"\.(?=(?:func|entry)\b)", ptx)[1:]
    defined = {
        name for function in functions for name in re.findall(r"ld\.param\S*[^;]*\[(\S+)_param_\d", function)
    }
    for index, function in enumerate(functions):
        _add_edges(function, f"{index}:", defined, sources)
    reached, pending = set(), [_WRITTEN]
    while pending:
        if (node := pending.pop()) not in reached:
            reached.add(node)
            pending += sources[node]
    entry = re.findall(r"\.entry\s+([\w$]+)", ptx)[0]
    return frozenset(int(node.rpartition("_")[2]) for node in reached if node.startswith(f"{entry}_param_"))


def _add_edges(function: str, prefix: str, defined: set[str], sources: defaultdict[str, set[str]]) -> None:
    """Add to `sources[node]` each node that a pointer in `node` can come from."""

    def get_nodes(*operands: str) -> list[str]:
        names = (name for operand in operands for name in _NAME.findall(operand))
        return [name if "_param_" in name else prefix + name for name in names]

    arguments: dict[str, list[str]] = {}
    for statement in function.split(";"):
        if not (match := _STATEMENT.match(statement)) or not (operands := _OPERAND.findall(match[2])):
            continue
        opcode, *modifiers = match[1].split(".")
        is_wide = match[1].endswith("64")
        if opcode == "call":
            callee = next(operand for operand in operands if not operand.startswith("("))
            for position, nodes in enumerate(arguments.values()):
                sources[f"{callee}_param_{position}" if callee in defined else _WRITTEN].update(nodes)
            arguments.clear()
        elif opcode == "st" and "param" in modifiers and not _RETURN_VALUE.match(operands[0]):
            arguments.setdefault(get_nodes(operands[0])[0], []).extend(get_nodes(operands[1]))
        elif _WRITE_OPCODE.match(match[1]):
            if address := next((operand for operand in operands if operand.startswith("[")), None):
                sources[_WRITTEN].update(get_nodes(address)[:1])
            if opcode == "st" and is_wide:
                sources[_MEMORY].update(get_nodes(operands[1]))
        else:
            if opcode == "ld" and "param" in modifiers and not _RETURN_VALUE.match(operands[1]):
                inputs = get_nodes(operands[1])
            elif opcode == "ld":
                inputs = [_MEMORY] if is_wide and "global" not in modifiers else []
            else:
                inputs = get_nodes(*_get_pointer_operands(opcode, operands[1:]))
            for node in get_nodes(operands[0]):
                sources[node].update(inputs)


def _get_pointer_operands(opcode: str, inputs: list[str]) -> list[str]:
    """The inputs of an arithmetic instruction for which a pointer gives a pointer into the same array."""
    if opcode in ("mov", "cvta", "add", "or", "selp", "min", "max"):
        return inputs
    if opcode == "and":  # a small mask gives an alignment offset
        return [] if any(operand.isdigit() and int(operand) < 2**32 for operand in inputs) else inputs
    return {"sub": inputs[:1], "shfl": inputs[:1], "mad": inputs[2:]}.get(opcode, [])
