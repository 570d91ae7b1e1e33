"""The static tile scheduler of the persistent attention kernel. A work tile is `tile_m` queries of one head.

The order is fixed, so it needs no atomic counter. Its arithmetic runs in the kernel, and also on the host on
arrays of work indices, to find the order that best balances causal attention.
"""

from typing import NamedTuple

import numpy as np
from numba import cuda

from numba_hopper import cdiv, device_function
from numba_hopper.kernels.common.aliases import Int

_L2_BYTES = 24 * 2**20  # the size of K and V that stays in L2 while many blocks read it
_SECTION_CANDIDATE_COUNT = 12


class TileSchedulerParams(NamedTuple):
    """The problem's sizes, as `uint32`."""

    total_heads: Int  # query heads over the whole batch
    head_count: Int  # query heads of one sequence
    group_size: Int  # query heads per KV head
    tiles_per_head: Int
    key_count: Int
    section_size: Int  # query heads that are processed concurrently


def get_work_index(iteration: Int, block: Int, block_count: Int) -> Int:
    """Assign work tiles to blocks in alternating direction, which balances their lengths."""
    return iteration * block_count + block + (iteration & 1) * (block_count - 1 - 2 * block)


def get_tile_coordinates(
    work_index: Int, total_heads: Int, tiles_per_head: Int, section_size: Int
) -> tuple[Int, Int]:
    """Return the head, counted over the whole batch, and the query tile of a work tile.

    A section is a few heads whose K and V fit in L2. Consecutive sections visit their query tiles in opposite
    directions, so that the length of causal work tiles changes gradually and the shortest come last.
    """
    section, offset = divmod(np.uint32(work_index), np.uint32(section_size * tiles_per_head))
    later_sections = np.uint32(total_heads - np.uint32(1)) // section_size - section
    width = np.uint32(
        section_size + np.uint32(later_sections == 0) * (total_heads - section_size * section - section_size)
    )
    step, head = divmod(np.uint32(offset), width)
    ascending, descending = np.int32(step), np.int32(tiles_per_head) - 1 - np.int32(step)
    return np.uint32(section * section_size + head), np.int32(
        descending + (np.int32(later_sections) & 1) * (ascending - descending)
    )


_get_work_index = device_function(get_work_index)
_get_tile_coordinates = device_function(get_tile_coordinates)


@device_function
def get_iteration_count(params: TileSchedulerParams) -> Int:
    """Return the number of work tiles of this block."""
    work_count = np.uint32(params.total_heads * params.tiles_per_head)
    waves = np.int32(work_count // np.uint32(cuda.gridDim.x))
    return np.int32(waves + (_get_work_index(waves, cuda.blockIdx.x, cuda.gridDim.x) < np.int32(work_count)))


@device_function
def get_work_tile(iteration: int, params: TileSchedulerParams) -> tuple[Int, Int, Int]:
    """Return the batch index, the head and the query tile that this block processes in `iteration`."""
    index = _get_work_index(iteration, cuda.blockIdx.x, cuda.gridDim.x)
    flat_head, tile = _get_tile_coordinates(
        index, params.total_heads, params.tiles_per_head, params.section_size
    )
    batch, head = divmod(flat_head, params.head_count)
    return batch, head, tile


def balance_causal_tiles(
    params: TileSchedulerParams, block_count: int, tile_m: int, tile_n: int, head_dim: int
) -> TileSchedulerParams:
    """Return `params` with the `section_size` that minimizes the work of the most loaded block."""
    work_count = int(params.total_heads * params.tiles_per_head)
    iterations = np.arange(cdiv(work_count, block_count))[:, None]
    indices = get_work_index(iterations, np.arange(block_count), block_count)

    def get_makespan(section_size: np.uint32) -> float:
        clamped = np.minimum(indices, work_count - 1)
        _, tile = get_tile_coordinates(clamped, params.total_heads, params.tiles_per_head, section_size)
        steps = np.ceil(np.minimum((tile + 1) * tile_m, params.key_count) / tile_n) + 1  # 1 for the epilogue
        return float(steps.sum(axis=0, where=indices < work_count).max())

    heads_in_l2 = _L2_BYTES // (4 * head_dim * int(params.key_count)) * int(params.group_size)
    heads_in_two_waves = cdiv(2 * block_count, int(params.tiles_per_head))
    max_size = min(max(heads_in_l2, heads_in_two_waves), int(params.total_heads))
    candidates = np.unique(np.linspace(1, max_size, _SECTION_CANDIDATE_COUNT).astype(np.uint32))
    return params._replace(section_size=min(candidates, key=get_makespan))
