"""Rejecting a register array that is read after the next iteration of a loop has overwritten it.

A call site allocates one array. In `current = following`, where `following` is the result of a call in the
loop, both names then refer to the array that the next iteration fills.
"""

from numba_hopper.errors import Invalid
from numba_hopper.lowering import numba_internals
from numba_hopper.lowering.numba_internals import numba_ir

type _Blocks = dict[int, numba_ir.Block]


def _is_phi(statement: numba_ir.Stmt) -> bool:
    return isinstance(statement, numba_ir.Assign) and getattr(statement.value, "op", None) == "phi"


def _find_carried_names(blocks: _Blocks, result: str) -> set[str]:
    """Return the SSA variables that can hold the value of `result` from an earlier iteration."""
    copies: list[tuple[str, str, int | None, int]] = []  # source, target, the phi's incoming block, its block
    for label, block in blocks.items():
        for assignment in block.find_insts(numba_ir.Assign):
            value, target = assignment.value, assignment.target.name
            if isinstance(value, numba_ir.Var):
                copies.append((value.name, target, None, label))
            elif _is_phi(assignment):
                pairs = zip(value.incoming_values, value.incoming_blocks, strict=True)
                copies += [(getattr(var, "name", ""), target, incoming, label) for var, incoming in pairs]
    reached, pending = set(), [(result, False)]
    while pending:
        if (state := pending.pop()) not in reached:
            reached.add(state)
            pending += [
                (target, state[1] or (incoming is not None and _is_back_edge(blocks, incoming, label)))
                for source, target, incoming, label in copies
                if source == state[0]
            ]
    return {name for name, is_carried in reached if is_carried}


def _is_back_edge(blocks: _Blocks, source: int, target: int) -> bool:
    return target in numba_internals.get_dominators(blocks)[source]


def _is_read_after(blocks: _Blocks, result: str, carried: str) -> bool:
    """Return whether a path from the assignment of `result` reads `carried` before it is assigned again."""
    pending = [
        (label, index + 1)
        for label, block in blocks.items()
        for index, statement in enumerate(block.body)
        if isinstance(statement, numba_ir.Assign) and statement.target.name == result
    ]
    visited: set[int] = set()
    while pending:
        label, start = pending.pop()
        for statement in blocks[label].body[start:]:
            is_definition = isinstance(statement, numba_ir.Assign) and statement.target.name == carried
            if is_definition:
                break
            if not _is_phi(statement) and any(var.name == carried for var in statement.list_vars()):
                return True
        else:
            successors = set(blocks[label].terminator.get_targets()) - visited
            visited |= successors
            pending += [(successor, 0) for successor in successors]
    return False


def check_not_overwritten(blocks: _Blocks, result: str) -> None:
    """Raise `Invalid` if the array that a call allocates for `result` is read from an earlier iteration."""
    for name in sorted(_find_carried_names(blocks, result)):
        if _is_read_after(blocks, result, name):
            variable = name.partition(".")[0]
            raise Invalid(
                f"this overwrites its register array of the previous iteration, which `{variable}` still "
                "refers to; copy the elements in an unroll loop instead of assigning the array"
            )
