"""Decoding a function's bytecode into operations that are the same in every Python version.

An operation is named after the `Interpreter` method that executes it. Bytecode that has no equivalent, such
as exception handling or a nested function, becomes "unsupported", which matters only if a thread reaches it.
"""

import dis
import functools
import operator
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

NULL = object()  # CPython's placeholder on the stack

_BINARY = {
    "+": "add",
    "-": "sub",
    "*": "mul",
    "/": "truediv",
    "//": "floordiv",
    "%": "mod",
    "**": "pow",
    "&": "and_",
    "|": "or_",
    "^": "xor",
    "<<": "lshift",
    ">>": "rshift",
    "@": "matmul",
}
_COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
_IGNORED = ("NOP", "RESUME", "NOT_TAKEN", "EXTENDED_ARG", "COPY_FREE_VARS", "KW_NAMES")
_FIXED: dict[str, list[tuple[str, Any]]] = {
    "PUSH_NULL": [("push", NULL)],
    "UNARY_NEGATIVE": [("unary", operator.neg)],
    "UNARY_INVERT": [("unary", operator.invert)],
    "UNARY_NOT": [("test", True)],
    "BINARY_SUBSCR": [("get_item", None)],
    "STORE_SUBSCR": [("set_item", None), ("pop", 1)],
    "BINARY_SLICE": [("slice", 2), ("get_item", None)],
    "STORE_SLICE": [("slice", 2), ("set_item", None), ("pop", 1)],
    "RETURN_VALUE": [("return", None)],
}
_WITH_ARGUMENT = {
    "COPY": "copy",
    "SWAP": "swap",
    "BUILD_TUPLE": "tuple",
    "BUILD_SLICE": "slice",
    "IS_OP": "is",
    "CONTAINS_OP": "contains",
    "UNPACK_SEQUENCE": "unpack",
    "BUILD_LIST": "list",
}
_JUMPS = ("jump", "branch", "next")


class Operation(NamedTuple):
    """`offset` is that of the bytecode instruction. A jump's `argument` starts with its target's index."""

    name: str
    argument: Any
    offset: int


def _decode_locals(code: CodeType, instruction: dis.Instruction) -> Iterator[tuple[str, Any]]:
    actions = [word.lower() for word in instruction.opname.split("_") if word in ("LOAD", "STORE")]
    names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    for action, name in zip(actions, names, strict=True):
        yield action, code.co_varnames.index(name)


def _decode(code: CodeType, instruction: dis.Instruction, following: str) -> list[tuple[str, Any]]:
    name, argument, value = instruction.opname, instruction.arg or 0, instruction.argval
    stack_effect = dis.stack_effect(instruction.opcode, instruction.arg)
    if name in _IGNORED:
        return []
    if name in _FIXED:
        return _FIXED[name]
    if name in _WITH_ARGUMENT:
        return [(_WITH_ARGUMENT[name], argument)]
    if (
        name.startswith(("LOAD_FAST", "STORE_FAST"))
        and name != "LOAD_FAST_AND_CLEAR"
        and not code.co_cellvars
    ):
        return list(_decode_locals(code, instruction))
    match name:
        case "LOAD_CONST" | "LOAD_SMALL_INT":
            return [("push", value)]
        case "LOAD_COMMON_CONSTANT":
            return [("push", dis._common_constants[argument])]  # type: ignore[attr-defined]
        case "RETURN_CONST":
            return [("push", value), ("return", None)]
        case "LOAD_GLOBAL":
            operations = [("global", value), *[("push", NULL)] * (argument & 1)]
            return operations if sys.version_info >= (3, 13) else operations[::-1]
        case "LOAD_DEREF" if value in code.co_freevars:
            return [("free", code.co_freevars.index(value))]
        case "LOAD_ATTR":
            return [("attribute", value), *[("push", NULL)] * (argument & 1)]
        case "POP_TOP" | "POP_ITER" | "END_FOR":
            return [("pop", -stack_effect)]
        case "BINARY_OP" if instruction.argrepr == "[]":
            return [("get_item", None)]
        case "BINARY_OP":
            return [("binary", getattr(operator, _BINARY[instruction.argrepr.rstrip("=")]))]
        case "COMPARE_OP":
            is_tested = instruction.argrepr.startswith("bool") and not following.startswith("POP_JUMP")
            return [("binary", getattr(operator, _COMPARISONS[value])), *[("test", False)] * is_tested]
        case "TO_BOOL":
            return [] if following.startswith(("POP_JUMP", "UNARY_NOT")) else [("test", False)]
        case "CALL_INTRINSIC_1" if instruction.argrepr == "INTRINSIC_UNARY_POSITIVE":
            return [("unary", operator.pos)]
        case "CALL_INTRINSIC_1" if instruction.argrepr == "INTRINSIC_LIST_TO_TUPLE":
            return [("list_to_tuple", None)]
        case "LIST_APPEND" | "LIST_EXTEND" if argument == 1:
            return [*[("tuple", 1)] * (name == "LIST_APPEND"), ("extend", None)]
        case "JUMP_FORWARD" | "JUMP_BACKWARD" | "JUMP_BACKWARD_NO_INTERRUPT":
            return [("jump", (value,))]
        case "POP_JUMP_IF_TRUE" | "POP_JUMP_IF_FALSE":
            return [("branch", (value, name.endswith("TRUE")))]
        case "POP_JUMP_IF_NONE" | "POP_JUMP_IF_NOT_NONE":
            return [("push", None), ("is", "NOT" in name), ("branch", (value, True))]
        case "GET_ITER":
            return [("iterate", stack_effect)]
        case "FOR_ITER":
            return [("next", (value,))]
        case "CALL" | "CALL_KW":
            return [("call", (argument, name == "CALL_KW"))]
        case "CALL_FUNCTION_EX":
            return [("call_unpacked", stack_effect == -3)]
    return [("unsupported", None)]


@functools.lru_cache(1024)
def decode_function(code: CodeType) -> list[Operation]:
    """Return the operations, ordered so that threads reconverge if the lowest index always runs first.

    For that, all the back edges of a loop go through the last one, which is named "loop".
    """
    instructions = list(dis.get_instructions(code))
    names = [each.opname for each in instructions]
    operations: list[Operation] = []
    indices = {}
    for position, instruction in enumerate(instructions):
        indices[instruction.offset] = len(operations)
        following = next((name for name in names[position + 1 : position + 5] if name != "EXTENDED_ARG"), "")
        decoded = _decode(code, instruction, following)
        if position and instruction.opname == "CALL" and names[position - 1] == "KW_NAMES":  # Python 3.12
            keywords = code.co_consts[instructions[position - 1].arg or 0]
            decoded = [("push", keywords), ("call", (instruction.arg, True))]
        operations += [Operation(name, argument, instruction.offset) for name, argument in decoded]
    targets = {
        index: indices[each.argument[0]] for index, each in enumerate(operations) if each.name in _JUMPS
    }
    loop_ends = {target: index for index, target in targets.items() if target <= index}
    for index, target in targets.items():
        name, (_, *rest), offset = operations[index]
        if loop_ends.get(target) == index:
            name, rest = "loop", [operations[target].name != "next"]
        elif target <= index:
            target = loop_ends[target]
        operations[index] = Operation(name, (target, *rest), offset)
    return operations
