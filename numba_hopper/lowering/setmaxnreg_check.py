"""Checking a kernel's `setmaxnreg` register counts, which ptxas accepts even where they deadlock.

The branches that each warp takes are found in the optimized PTX, by evaluating the predicates that depend on
the thread index alone. For any other predicate, both successors count, and the most favorable one is assumed.
"""

import math
import operator
import re
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from numba_hopper.errors import Invalid
from numba_hopper.isa.launches import Dim3
from numba_hopper.limits import WARP_SIZE, WARPGROUP_SIZE

_STATEMENT = re.compile(
    r"(?P<label>[$\w]+):(?!:)|(?:@(?P<guard>!?%?\w+)\s+)?(?P<opcode>[a-z][\w.:]*)\s*(?P<operands>[^;]*);"
)
_TYPE = re.compile(r"\.([sub])(\d+)|\.(pred)")
_COMPARISONS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_OPERATIONS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("mov", "cvt"), lambda a: a),
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "xor", "neg")},
    "mad": lambda a, b, c: a * b + c,
    "div": lambda a, b: int(a / b),
    "rem": lambda a, b: int(math.fmod(a, b)),
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "shl": lambda a, b: a << min(b, 64),
    "shr": operator.rshift,
    "min": min,
    "max": max,
    "bfe": lambda a, start, length: a >> start & (1 << length) - 1,
    "selp": lambda a, b, p: a if p else b,
}


class _Statement(NamedTuple):
    guard: str | None
    opcode: str
    operands: list[str]


class Request(NamedTuple):
    """A `setmaxnreg` instruction. `action` is "inc" or "dec"."""

    action: str
    registers: int


class ControlFlow:
    """The control flow of a kernel's PTX."""

    def __init__(self, ptx: str) -> None:
        entry = re.sub(
            r"//.*|^\s*\.(loc|reg|pragma|local|shared|param)\b[^;\n]*;?",
            "",
            ptx[ptx.index(".entry") :],
            flags=re.M,
        )
        self.statements: list[_Statement] = []
        self.labels: dict[str, int] = {}
        self.definitions = defaultdict(list)
        for match in _STATEMENT.finditer(entry, entry.index("{")):
            if match["label"]:
                self.labels[match["label"]] = len(self.statements)
                continue
            statement = _Statement(
                match["guard"], match["opcode"], [operand.strip() for operand in match["operands"].split(",")]
            )
            self.statements.append(statement)
            self.definitions[statement.operands[0].partition("|")[0]].append(statement)

    def find_requests(self, thread: int, block: Dim3, first_only: bool) -> set[Request]:
        """Return the `setmaxnreg`s that the warp of `thread` can reach, or reach first if `first_only`."""
        statements = self.find_reachable("setmaxnreg", thread, block, first_only)
        return {Request(each.opcode.split(".")[1], int(each.operands[0])) for each in statements}

    def find_reachable(self, family: str, thread: int, block: Dim3, first_only: bool) -> list[_Statement]:
        """As `find_requests`, for the instructions of `family`, such as "wgmma"."""
        index = (thread % block[0], thread // block[0] % block[1], thread // (block[0] * block[1]))
        known: dict[str, int | None] = {"%laneid": 0}
        for axis, position, size in zip("xyz", index, block, strict=True):
            known |= {f"%tid.{axis}": position, f"%ntid.{axis}": size}
        found, seen, pending = [], set(), [0]
        while pending:
            pc = pending.pop()
            if pc in seen or pc >= len(self.statements):
                continue
            seen.add(pc)
            guard, opcode, operands = self.statements[pc]
            name = opcode.partition(".")[0]
            if name not in ("bra", "ret", "exit", "trap", family):
                pending.append(pc + 1)
                continue
            taken = self._get_value(guard, known) if guard else 1
            if taken != 0 and name == family:
                found.append(self.statements[pc])
            if taken != 0 and name == "bra" and operands[0].startswith("$"):
                pending.append(self.labels[operands[0]])
            if not taken or (name == family and not first_only):
                pending.append(pc + 1)
        return found

    def _get_value(self, name: str, known: dict[str, int | None]) -> int | None:
        if name.startswith("!"):
            value = self._get_value(name[1:], known)
            return None if value is None else int(not value)
        if re.fullmatch(r"-?\d+|0x[\dA-Fa-f]+", name):
            return int(name, 0)
        if name not in known:
            known[name] = None
            if name.startswith("%") and len(self.definitions.get(name, ())) == 1:
                known[name] = self._evaluate(self.definitions[name][0], known)
        return known[name]

    def _evaluate(self, statement: _Statement, known: dict[str, int | None]) -> int | None:
        name, *qualifiers = statement.opcode.split(".")
        ptx_types = _TYPE.findall(statement.opcode)
        if statement.guard or not ptx_types or {"f32", "f64", "hi"} & set(qualifiers[name == "setp" :]):
            return None
        if name == "shfl":  # a broadcast from lane 0, which is the lane being evaluated
            return (
                self._get_value(statement.operands[1], known)
                if "idx" in qualifiers and self._get_value(statement.operands[2], known) == 0
                else None
            )
        if name != "setp" and name not in _OPERATIONS:
            return None
        values = [self._get_value(operand, known) for operand in statement.operands[1:]]
        inputs = [_wrap_integer(value, ptx_types[-1]) for value in values if value is not None]
        if len(inputs) < len(values) or (name in ("div", "rem") and inputs[1] == 0):
            return None
        if name == "setp":
            return (
                int(getattr(operator, _COMPARISONS.get(qualifiers[0], qualifiers[0]))(*inputs))
                if len(inputs) == 2
                else None
            )
        result = _OPERATIONS[name](*inputs)
        return result if "wide" in qualifiers else _wrap_integer(result, ptx_types[0])


def _wrap_integer(value: int, ptx_type: tuple[str, str, str]) -> int:
    bits = int(ptx_type[1] or 1)
    value &= (1 << bits) - 1
    return value - (value >> bits - 1 << bits) if ptx_type[0] == "s" else value


def may_reach_wgmma(ptx: str, block: Dim3) -> bool:
    """Return whether a warp of the partial warpgroup at the end of `block` can reach a wgmma instruction."""
    control_flow, thread_count = ControlFlow(ptx), math.prod(block)
    is_in_callee = any(
        "wgmma." in part for part in re.split(r"\.(?=(?:func|entry)\b)", ptx) if part[:4] == "func"
    )
    return any(
        control_flow.find_reachable(family, thread, block, first_only=True)
        for thread in range(thread_count - thread_count % WARPGROUP_SIZE, thread_count, WARP_SIZE)
        for family in (("wgmma", "call") if is_in_callee else ("wgmma",))
    )


def check_budget(control_flow: ControlFlow, entry_registers: int, block: Dim3) -> None:
    """Raise `Invalid` if the requests cannot all be granted, from `entry_registers` per thread at launch."""
    register_counts = []
    for first_thread in range(0, math.prod(block), WARPGROUP_SIZE):
        warps = [
            control_flow.find_requests(thread, block, first_only=True)
            for thread in range(first_thread, first_thread + WARPGROUP_SIZE, WARP_SIZE)
        ]
        if any(warps) and not all(warps):
            raise Invalid(
                f"only some warps of warpgroup {first_thread // WARPGROUP_SIZE} reach setmaxnreg, "
                "but all four must"
            )
        if warps[0] and all(
            count > entry_registers if action == "dec" else count < entry_registers
            for action, count in warps[0]
        ):
            action, count = min(warps[0])
            other = "inc" if action == "dec" else "dec"
            raise Invalid(
                f"setmaxnreg_{action}({count}) starts from the kernel's {entry_registers} registers at "
                f"entry; use setmaxnreg_{other}"
            )
        decreases = any(action == "dec" for action, _ in warps[0])
        reached = control_flow.find_requests(first_thread, block, first_only=False) if decreases else warps[0]
        register_counts.append(min((count for _, count in reached), default=entry_registers))
    requested, available = sum(register_counts), entry_registers * len(register_counts)
    if requested > available:
        raise Invalid(
            "the warpgroups would hang in setmaxnreg: they hold "
            f"{' + '.join(map(str, register_counts))} = {requested} registers per thread, but the block was "
            f"launched with {len(register_counts)} x {entry_registers} = {available}; "
            f"request {requested - available} fewer in total, or release more with setmaxnreg_dec"
        )
