"""The order of the persistent attention kernel's work tiles."""

import numpy as np

from numba_hopper.kernels.fmha.tile_scheduler import get_tile_coordinates, get_work_index


def test_every_work_tile_is_scheduled_once():
    rng = np.random.default_rng(7)
    for _ in range(200):
        total_heads, tiles, block_count = rng.integers(1, 40, 3, np.uint32)
        work_count, section = int(total_heads * tiles), rng.integers(1, total_heads + 1, dtype=np.uint32)
        indices = get_work_index(np.arange(work_count)[:, None], np.arange(block_count), int(block_count))
        head, tile = get_tile_coordinates(indices[indices < work_count], total_heads, tiles, section)
        np.testing.assert_array_equal(np.sort(head * int(tiles) + tile), np.arange(work_count))
