"""The fragment layouts of `mma.sync`, and the decoding of sparsity metadata.

Each `get_*_coordinates` function returns arrays indexed by (lane, element).
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Coordinates = tuple[NDArray[Any], ...]


def _make_lane_indices(count: int) -> Coordinates:
    lane, i = np.indices((32, count))
    return lane >> 2, lane & 3, i


def get_a_coordinates(m: int, k: int, bits: int) -> Coordinates:
    """Return the rows and the columns of an `m` x `k` matrix of `bits`-bit elements."""
    group, thread_in_group, i = _make_lane_indices(m * k // 32)
    packed = max(32 // bits, 1)
    k_block, m_block = np.divmod(i // packed, m // 8)
    return group + 8 * m_block, (4 * k_block + thread_in_group) * packed + i % packed


def get_b_coordinates(k: int, bits: int) -> Coordinates:
    """Return the rows and the columns of a `k` x 8 matrix of `bits`-bit elements."""
    return get_a_coordinates(8, k, bits)[::-1]


def get_d_coordinates(m: int) -> Coordinates:
    """Return the rows and the columns of an `m` x 8 accumulator."""
    group, thread_in_group, i = _make_lane_indices(m // 4)
    return group + 8 * (i >> 1), 2 * thread_in_group + (i & 1)


def get_quadpair_coordinates(alayout: str, blayout: str, d_bits: int) -> tuple[Coordinates, ...]:
    """Return (quadpair, row, column) of a, b and d in f16 "m8n8k4", where each quadpair computes one MMA."""
    group, thread_in_group, i = _make_lane_indices(8)
    quadpair, high = group & 3, group & 4
    contiguous, strided = (quadpair, thread_in_group + high, i), (quadpair, i + high, thread_in_group)
    a = contiguous if alayout == "row" else strided
    b = contiguous if blayout == "col" else strided
    d = (
        contiguous
        if d_bits == 16
        else (quadpair, (thread_in_group & 1) + (i & 2) + high, (i & 5) + (thread_in_group & 2))
    )
    return tuple(each[:, :4] for each in a), tuple(b[axis][:, :4] for axis in (0, 2, 1)), d


def get_sparse_columns(metadata: NDArray[Any], selector: int, k: int, bits: int) -> NDArray[Any]:
    """Return the column in a 16 x `k` matrix of each stored element, given every lane's `metadata`.

    Four bits select two of every four units. A unit is an element, half a tf32, or two 4-bit integers.
    """
    unit = min(max(bits, 8), 16)
    row, stored_unit = np.indices((16, k * bits // unit // 2))
    if unit == 16:  # a lane has 8 units of both its rows
        thread_in_group, shift = (
            stored_unit // 8 + selector * (stored_unit.shape[1] // 8),
            stored_unit % 8 * 2 + row // 8 * 16,
        )
    else:  # a lane has 16 units of one row
        thread_in_group, shift = (stored_unit // 16 + selector) * 2 + row // 8, stored_unit % 16 * 2
    units = stored_unit // 2 * 4 + (metadata.astype(np.int64)[row % 8 * 4 + thread_in_group] >> shift & 3)
    if bits == 4:
        return (2 * units[..., None] + np.arange(2)).reshape(16, -1)
    return units[:, ::2] // 2 if bits == 32 else units
