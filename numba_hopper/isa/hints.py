"""Hints that the compiler and the simulator both give for common errors."""

import difflib
from collections.abc import Iterable

DIM3_AS_SCALAR = "threadIdx, blockIdx, blockDim and gridDim are not numbers; add .x, .y or .z"
GENERATOR_EXPRESSION = (
    "a kernel cannot use a generator expression; write the tuple out, as in (x[0], x[1]), or fill an "
    "nh.registers array in an nh.unroll loop"
)
INDEXED_TENSOR_MAP = (
    "a tensor map cannot be indexed; move a box with tma.load or tma.store and index the tile, "
    "or pass the array too"
)
NON_CONSTANT_SHAPE = (
    "this array's shape must be a literal or a global; wrap arithmetic on constants in "
    "nh.const(...), as in nh.const(N // 32). It cannot depend on run-time values"
)


def format_uncalled_function(name: str) -> str:
    """Return the message for a function `name` that is used as a value."""
    return f"{name} is a function, but is used as a value; call it, with parentheses"


def suggest_name(name: str, names: Iterable[str], cutoff: float = 0.6) -> str:
    """Return a "did you mean" clause for the closest match in `names`, or an empty string."""
    return "".join(f"; did you mean {match}?" for match in difflib.get_close_matches(name, names, 1, cutoff))
