"""Unifying a variable's type across the threads that reduce it, as the compiler does.

A simulated variable can have the type of its latest value. After `total = 0` and a loop that adds floats to
it, the threads that skipped the loop still hold an integer.
"""

import functools
from typing import Any

from numba_hopper.lang.primitives import unify_type
from numba_hopper.sim.core.collectives import join_collective
from numba_hopper.sim.core.formatting import format_count
from numba_hopper.sim.core.numbers import Number, Undefined, get_number_type
from numba_hopper.sim.core.operators import unify_types
from numba_hopper.sim.core.threads import Block, Cluster, Thread, current
from numba_hopper.sim.models.registry import implements


def _get_type(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_get_type, value))
    return (
        get_number_type(value)
        if isinstance(value, Number | int | float) and type(value) is not Undefined
        else None
    )


def _unify_pair(left: Any, right: Any) -> Any:
    if left == right or right is None or left is None:
        return left or right
    return tuple(map(_unify_pair, left, right)) if type(left) is tuple else unify_types(left, right)


def _unify_all(types: Any) -> Any:
    return functools.reduce(_unify_pair, dict.fromkeys(types))


def _convert(value: Any, to: Any) -> Any:
    if type(to) is tuple:
        return tuple(map(_convert, value, to))
    return to(value) if to else value


class _TypeExchange:
    """Collects a type from each thread of a block or a cluster. It adds no happens-before edge."""

    def __init__(self, owner: Block | Cluster) -> None:
        self._owner = owner
        self._types: dict[Thread, Any] = {}
        self._result: Any = None

    def exchange(self, thread: Thread, own_type: Any) -> Any:
        self._types[thread], thread.wait_condition = own_type, self
        if len(self._types) == self._owner.live:
            self._result = _unify_all(self._types.values())
            thread.launch.scheduler.wake(self._types)
            self._types = {}
        thread.launch.scheduler.suspend()
        return self._result

    def describe_blocker(self, thread: Thread) -> str:
        absent = self._owner.live - len(self._types)
        reason = f"{format_count(absent, 'thread')} never reached it" if absent else "some exited"
        return f"this needs every thread of the {type(self._owner).__name__.lower()}, but {reason}"


@implements(unify_type)
def _commonly_typed(value: Any, among: str) -> Any:
    thread, own_type = current.thread, _get_type(value)
    if among == "warp":
        common = join_collective(
            thread, thread.warp, "this", own_type, lambda collective: _unify_all(collective.values.values())
        ).result
    else:
        common = (
            (thread.block if among == "block" else thread.block.cluster)
            .get_state(_TypeExchange)
            .exchange(thread, own_type)
        )
    return _convert(value, common)
