"""`accept_races`: the known data races that the simulator does not report."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import get_args

from numba_hopper.errors import Invalid, Line, RaceKind
from numba_hopper.runtime.error_context import error_context

type RaceRules = frozenset[str | Line]

_KINDS = get_args(RaceKind.__value__)

ambient_rules: ContextVar[RaceRules] = ContextVar("ambient_rules", default=frozenset())
"""The rules of the enclosing `accept_races` blocks."""


def _parse_rule(rule: object) -> str | Line:
    if isinstance(rule, str) and rule in _KINDS:
        return rule
    if isinstance(rule, str) and (match := re.fullmatch(r"(.+):([0-9]+)", rule)):
        return Line(os.path.normpath(match[1]), int(match[2]))
    raise Invalid(f'an accepted race is {rule!r}, but must be "file.py:line" or one of the kinds {_KINDS}')


def parse_rules(rules: str | Iterable[str]) -> RaceRules:
    """Return the kinds and the source lines that `rules` names."""
    is_collection = isinstance(rules, Iterable) and not isinstance(rules, str)
    return frozenset(map(_parse_rule, rules if is_collection else [rules]))


@contextlib.contextmanager
def accept_races(*rules: str) -> Iterator[None]:
    """Accept known data races in every launch that is simulated inside a `with` block.

    All other races are still reported, including those on the same memory.

    Args:
        rules: Each is a source line, such as `"solver/kernels.py:120"`, which accepts the races in which it
            makes either access; or a kind: `"read-write"`, `"write-write"`, `"mixed-atomic"` (an atomic and a
            plain access) or `"atomic-scope"` (atomics of too narrow a scope).
    """
    with error_context("nh.accept_races"):
        token = ambient_rules.set(ambient_rules.get() | parse_rules(rules))
    try:
        yield
    finally:
        ambient_rules.reset(token)
