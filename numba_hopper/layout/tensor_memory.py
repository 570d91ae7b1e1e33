"""Layouts in Blackwell's tensor memory (TMEM). A cell is 32 bits, addressed by lane and column."""

import numpy as np
from numpy.typing import NDArray

from numba_hopper.limits import TMEM_LANES

ALLOCATION_SIZES = (32, 64, 128, 256, 512)

# Registers per thread in one repetition of each `tcgen05.ld` shape.
REGISTERS = {"32x32b": 1, "16x64b": 1, "16x128b": 2, "16x256b": 4, "16x32bx2": 1}


def get_ldst_cells(shape: str, count: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the lane and column offsets of `count` registers in each thread of a warp.

    With "16x32bx2", threads 16 to 31 add the instruction's offset to their columns.
    """
    thread, i = np.ogrid[:32, :count]
    lane, column = {
        "32x32b": (thread, i),
        "16x64b": (thread // 4 + thread % 2 * 8, 2 * i + thread // 2 % 2),
        "16x128b": (thread // 4 + i % 2 * 8, i // 2 * 4 + thread % 4),
        "16x256b": (thread // 4 + i // 2 % 2 * 8, i // 4 * 8 + thread % 4 * 2 + i % 2),
        "16x32bx2": (thread % 16, i),
    }[shape]
    return np.broadcast_to(lane, (32, count)), np.broadcast_to(column, (32, count))


def get_accumulator_cells(rows: int, n: int, cta_group: int, ws: bool) -> tuple[NDArray[np.int64], ...]:
    """Return the lane and the column of each element in one block's `rows` x `n` part of an accumulator."""
    row, column = np.indices((rows, n))
    if rows == 64 and cta_group == 1 and not ws:  # 16 lanes of each warp
        return row // 16 * 32 + row % 16, column
    column_block, column = np.divmod(column, n * rows // TMEM_LANES)
    return row + column_block * rows, column


def get_scale_cells(count: int) -> tuple[NDArray[np.int64], ...]:
    """Return the cells of the scale factors of `count` rows of a or columns of b, replicated per warp."""
    warp, i = np.indices((4, count))
    return 32 * warp + i % 32, i // 32


def get_cp_source_rows(multicast: str | None) -> NDArray[np.int64]:
    """Return the shared-memory row that `tcgen05.cp` copies to each lane."""
    lane = np.arange(TMEM_LANES)
    rows = {
        None: lane,
        "warpx4": lane % 32,
        "warpx2::02_13": lane % 64,
        "warpx2::01_23": lane // 64 * 32 + lane % 32,
    }
    return rows[multicast]
