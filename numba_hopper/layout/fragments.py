"""The register layouts of wgmma: which matrix element each register of a warpgroup holds.

These functions take integers or NumPy arrays of them, and also compile as device functions.
"""

from typing import Any

type Indices = Any  # an integer, or a NumPy array of integers


def get_accumulator_row(thread: Indices, index: Indices) -> Indices:
    """Return the row of accumulator element `index` in `thread`, which is from 0 to 127."""
    return (thread >> 5) * 16 + (thread >> 2 & 7) + (index >> 1 & 1) * 8


def get_accumulator_column(thread: Indices, index: Indices) -> Indices:
    """Return the column of accumulator element `index` in `thread`."""
    return (index >> 2) * 8 + (thread & 3) * 2 + (index & 1)


def get_operand_row(thread: Indices, word: Indices) -> Indices:
    """Return the row of 32-bit register `word` of the A operand in `thread`, which is from 0 to 127."""
    return (thread >> 5) * 16 + (thread >> 2 & 7) + (word & 1) * 8


def get_operand_column(thread: Indices, word: Indices) -> Indices:
    """Return the column of 32-bit register `word` of the A operand in `thread`, in units of 4 bytes."""
    return (word >> 1) * 4 + (thread & 3)
