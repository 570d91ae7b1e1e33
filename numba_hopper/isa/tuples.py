"""Helpers for plain and named tuples."""

from collections.abc import Iterable
from typing import Any


def rebuild_tuple(example: tuple[Any, ...], items: Iterable[Any]) -> Any:
    """Return a tuple of `items` that has the field names of `example`, if any."""
    return getattr(type(example), "_make", tuple)(items)
