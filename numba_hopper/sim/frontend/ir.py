"""A function as a flat list of steps, converted from Numba's IR. It needs no source, only bytecode."""

import dis
import functools
import inspect
from collections.abc import Sequence
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from numba_hopper.sim.core.errors import USER_BUILTINS
from numba_hopper.sim.numba_internals import FunctionIR, build_untyped_ir, ir

# Instructions that Numba cannot read, and others that do the same to the stack.
_OPCODE_SUBSTITUTES = {
    "IMPORT_NAME": ("BUILD_TUPLE", 2),
    "IMPORT_FROM": ("COPY", 1),
    "FORMAT_WITH_SPEC": ("BUILD_TUPLE", 2),
    "CONVERT_VALUE": ("BUILD_TUPLE", 1),
}


class Step(NamedTuple):
    """`target = action(detail, *inputs)`, on named variables. `offset` is a site on its line."""

    action: str
    detail: Any = None
    inputs: tuple[str, ...] = ()
    target: str = ""
    offset: int = 0

    def split_arguments(self, values: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Split a call's `values` into positional and keyword arguments."""
        split = len(values) - len(self.detail)
        return values[:split], dict(zip(self.detail, values[split:], strict=True))


def get_nonlocal_value(function: FunctionType, step: Step) -> Any:
    """Return the global, builtin or closure value that a "lookup" or a "captured" step reads."""
    if step.action == "captured":
        return (function.__closure__ or ())[step.detail].cell_contents
    names = function.__globals__
    return names[step.detail] if step.detail in names else USER_BUILTINS[step.detail]


def bind_parameters(function: FunctionType, args: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """Return the initial local variables of a call."""
    bound = inspect.signature(function).bind(*args, **keywords)
    bound.apply_defaults()
    return dict(bound.arguments)


def _make_step(action: str, detail: Any = None, *inputs: Any) -> Step:
    return Step(action, detail, tuple(variable.name for variable in inputs))


def _convert_expression(value: Any, target: str) -> Step:
    match value.op:
        case "binop":
            return _make_step("operate", value.fn, value.lhs, value.rhs)
        case "inplace_binop":
            return _make_step("operate", value.immutable_fn, value.lhs, value.rhs)
        case "unary":
            return _make_step("operate", value.fn, value.value)
        case "call" if not (value.vararg or value.varkwarg):
            keywords = dict(value.kws)
            return _make_step("call", tuple(keywords), value.func, *value.args, *keywords.values())
        case "call" if not (value.kws or value.varkwarg):
            return _make_step("spread", None, value.func, *value.args, value.vararg)
        case "getattr":
            return _make_step("attribute", value.attr, value.value)
        case "getitem":
            return _make_step("item", None, value.value, value.index)
        case "static_getitem":
            return _make_step("member", value.index, value.value)
        case "pair_first" | "pair_second":
            return _make_step("member", int(value.op == "pair_second"), value.value)
        case "build_tuple":
            return _make_step("pack", None, *value.items)
        case "exhaust_iter":
            return _make_step("unpack", value.count, value.value)
        case "getiter":
            return _make_step("loop", f"{target} state", value.value)
        case "iternext":
            return _make_step("next", None, value.value)
        case "cast":
            return _make_step("copy", None, value.value)
    return _make_step("unsupported")


def _convert_value(value: Any, target: str, code: CodeType) -> Step:
    match value:
        case ir.Global() if value.name in code.co_names:
            return _make_step("lookup", value.name)
        case ir.Const() | ir.Global():  # such a global is one that Numba brought in, like `slice`
            return _make_step("constant", value.value)
        case ir.FreeVar():
            return _make_step("captured", value.index)
        case ir.Arg():
            return Step("copy", None, (value.name,))
        case ir.Var():
            return _make_step("copy", None, value)
        case ir.Expr():
            return _convert_expression(value, target)
    return _make_step("unsupported")


def _convert_statement(statement: Any, code: CodeType) -> Step:
    match statement:
        case ir.Assign():
            return _convert_value(statement.value, statement.target.name, code)._replace(
                target=statement.target.name
            )
        case ir.SetItem():
            return _make_step("store", None, statement.target, statement.index, statement.value)
        case ir.Del():
            return _make_step("delete", statement.value)
        case ir.Jump():
            return _make_step("jump", (statement.target,))
        case ir.Branch():
            return _make_step("jump", (statement.truebr, statement.falsebr), statement.cond)
        case ir.Return():
            return _make_step("return", None, statement.value)
    return _make_step("raise" if statement.is_terminator else "unsupported")


@functools.lru_cache(256)
def get_numba_ir(code: CodeType) -> FunctionIR | None:
    """Return Numba's untyped IR, or None. Imports and f-strings, used for debugging, become tuples."""
    patched = bytearray(code.co_code)
    for each in dis.get_instructions(code):
        name, count = _OPCODE_SUBSTITUTES.get(each.opname, (None, 0))
        if each.opname == "FORMAT_VALUE" and each.arg:
            name, count = "BUILD_TUPLE", 1 + each.arg // 4
        if name:
            patched[each.offset : each.offset + 2] = dis.opmap[name], count
    cells = tuple(CellType() for _ in code.co_freevars)
    function = FunctionType(code.replace(co_code=bytes(patched)), {}, closure=cells)
    return build_untyped_ir(function)


@functools.lru_cache(256)
def get_steps(code: CodeType) -> list[Step]:
    """Return the steps, ordered so that threads reconverge if the lowest index always runs first.

    For that, all the back edges of a loop go through one jump, placed after the last of them.
    """
    if (function_ir := get_numba_ir(code)) is None:
        return [_make_step("raise")]
    offsets = {line: start for start, _, line in code.co_lines()}
    blocks: dict[tuple[int, int], list[Step]] = {}
    originals = sorted(function_ir.blocks.items())
    ends = {to: label for label, block in originals for to in block.terminator.get_targets() if to <= label}
    for label, block in originals:
        *body, last = (
            _convert_statement(each, code)._replace(offset=offsets.get(each.loc.line, 0))
            for each in block.body
        )
        if last.action == "jump":
            last = last._replace(detail=[(ends[to], to) if to <= label else (to, -1) for to in last.detail])
        blocks[label, -1] = [*body, last]
    blocks |= {(end, start): [_make_step("jump", [(start, -1)])] for start, end in ends.items()}
    steps, indices = list[Step](), {}
    for key in sorted(blocks):
        indices[key] = len(steps)
        steps += blocks[key]
    return [
        step._replace(detail=[indices[to] for to in step.detail]) if step.action == "jump" else step
        for step in steps
    ]
