"""Instrumentation marks for `nh.record`. In any other launch they compile to nothing.

A mark is executed by a whole warp, or by one of its threads while the others execute none. Names are
constants.
"""

from numba_hopper.errors import Invalid
from numba_hopper.isa.declarations import primitive

__all__ = ["begin", "end", "role"]


@primitive
def role(name: str) -> None:
    """Name this warp's role, such as "producer". Warps of a warpgroup with the same role share a row."""


@primitive
def begin(name: str) -> None:
    """Begin a span called `name` on this warp's row. Spans may nest."""


@primitive
def end() -> None:
    """End this warp's innermost open span."""


def check_name(name: object) -> str:
    """Validate the name of a role or a span, and return it."""
    if not isinstance(name, str):
        raise Invalid(f"name is {name!r}, but must be a string")
    return name
