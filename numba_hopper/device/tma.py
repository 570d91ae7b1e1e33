"""The Tensor Memory Accelerator (TMA): copies between a tile and the array of an `nh.TensorMap`.

A copy takes its destination first. `coords` is the index in the array of the tile's first element, in NumPy
order; the last coordinate must be on a 16-byte boundary.

A tile may span several of the map's boxes along its rows and, if swizzled, along its columns. Axes along
which the box has extent 1 are dropped, so a 4-D map can fill a 2-D tile. A tile of three or more axes has the
shape of the box.
"""

from typing import Any

import numpy as np

from numba_hopper import ptx
from numba_hopper.device import cluster, warps
from numba_hopper.device.pipeline import Barrier, Pipeline
from numba_hopper.device.smem import Tile
from numba_hopper.errors import Invalid
from numba_hopper.isa.value_types import Integer, Pointer, TensorMapParameter
from numba_hopper.lang import Const, compile_time, device_function, expect_cluster_size, unroll
from numba_hopper.layout.tensor_maps import BoxPartition, MapLayout, partition_into_boxes
from numba_hopper.layout.tiles import TileLayout
from numba_hopper.ptx.operands import Reduction
from numba_hopper.ptx.tensor import check_coords

__all__ = ["load", "store", "store_wait"]

type Coordinates = Any
"""A tuple with an integer for each axis of the tensor map."""


@compile_time
def _get_multicast_group(multicast: bool | tuple[int, int], blocks: int) -> tuple[int, int, int]:
    """Return the size of a multicast group, the stride of its ranks, and the first group's rank mask."""
    count, rank_stride = multicast if isinstance(multicast, tuple) else (blocks if multicast else 1, 1)
    if min(count, rank_stride) < 1 or blocks % (count * rank_stride):
        raise Invalid(
            f"multicast is {multicast}, but count * rank_stride must divide the pipeline's {blocks} blocks"
        )
    return count, rank_stride, sum(1 << i * rank_stride for i in range(count))


@compile_time
def _partition(tile: TileLayout, tensor_map: MapLayout, block_count: int = 1) -> BoxPartition:
    if isinstance(tile, MapLayout):
        raise Invalid("the tile and the tensor map are swapped; a copy names its destination first")
    boxes = partition_into_boxes(tile, tensor_map)
    if boxes.count % block_count:
        raise Invalid(
            f"{block_count} blocks cannot split the load of {boxes.count} boxes of {tensor_map.box}; "
            f"shrink the box until the tile holds a multiple of {block_count}"
        )
    return boxes


@device_function
def _locate_box(
    tile: Tile, tensor_map: TensorMapParameter, coords: Coordinates, boxes: Const[BoxPartition], i: Integer
) -> tuple[Pointer, Coordinates]:
    """Return the shared address and the coordinates of the tile's box `i`."""
    box_column = np.int64(np.uint32(i) // np.uint32(boxes.row_count))
    row = (i - box_column * boxes.row_count) * boxes.box_rows
    address = tile.base + box_column * tile.layout.panel_bytes + row * tile.layout.pitch
    column = np.int64(coords[-1]) + box_column * tensor_map.box[-1]
    if len(coords) == 1:
        return address, (column,)
    axis = boxes.axis
    row_coord, column_coord = (np.int64(coords[axis]) + row,), (column,)
    return address, coords[:axis] + row_coord + coords[axis + 1 : -1] + column_coord


@device_function
def load(
    tile: Tile,
    tensor_map: TensorMapParameter,
    coords: Coordinates,
    into: Barrier | Pipeline,
    *,
    multicast: Const[bool | tuple[int, int]] = False,
    cache_hint: Integer = None,
) -> None:
    """Start a TMA load into `tile`. One thread calls it. Out-of-bounds elements get the map's fill value.

    Args:
        tile: The destination.
        tensor_map: The source.
        coords: The index of the first element.
        into: The pipeline whose acquired stage, or the barrier whose phase, waits for the copy. Follow the
            loads with its `commit()` or `arrive()`, which sets the transaction count.
        multicast: If true, every block of the cluster makes this same call, loads its part of the boxes and
            multicasts it to all. A pair `(count, rank_stride)` does that within each group of `count` blocks
            whose ranks differ by `rank_stride`: in a 2 x 2 cluster, (2, 1) and (2, 2). It needs a pipeline
            that was created with `blocks=` the cluster size, which may be 1.
        cache_hint: An L2 cache policy from `ptx.createpolicy`.
    """
    count, rank_stride, mask = _get_multicast_group(multicast, into.blocks)
    boxes = _partition(tile.layout, tensor_map.layout, count)
    check_coords(tensor_map, coords)
    bar = into.expect(tile.nbytes)
    boxes_per_block = boxes.count // count
    if multicast and into.blocks == 1:
        expect_cluster_size(1)  # in a larger cluster, the other blocks would not release the stage
    if not multicast or into.blocks == 1:
        first, multicast_mask = 0, None
    elif count == into.blocks:
        first, multicast_mask = cluster.rank() * boxes_per_block, mask
    else:
        index_in_group = cluster.rank() // rank_stride % count
        first, multicast_mask = (
            index_in_group * boxes_per_block,
            mask << (cluster.rank() - index_in_group * rank_stride),
        )
    for i in unroll(boxes_per_block):
        address, box_coords = _locate_box(tile, tensor_map, coords, boxes, first + i)
        ptx.cp_async_bulk_tensor_g2s(
            address, tensor_map, box_coords, bar, multicast=multicast_mask, cache_hint=cache_hint
        )


@device_function
def store(
    tensor_map: TensorMapParameter,
    coords: Coordinates,
    tile: Tile,
    group: warps.Block | warps.Warpgroup | None = None,
    *,
    op: Const[Reduction | None] = None,
    cache_hint: Integer = None,
) -> None:
    """Start a TMA store of `tile`. Out-of-bounds elements are skipped.

    All the threads that wrote the tile call it: the whole block, or `group`, such as `warps.warpgroup()`. It
    issues the proxy fence and synchronizes them, and one of them issues the copy. Call `store_wait` before
    modifying the tile, and before the block exits.

    With `op`, each element is atomically reduced into the array, so several blocks may store the same box.
    "add" takes f16, bf16, `float32`, `int32`, `uint32` and `uint64`; "min" and "max" take f16, bf16 and
    32-bit or 64-bit integers; "and", "or" and "xor" take those integers; "inc" and "dec" take `uint32`.
    """
    boxes = _partition(tile.layout, tensor_map.layout)
    check_coords(tensor_map, coords, store=True)
    threads = warps.block() if group is None else group
    ptx.fence_proxy_async(space="shared::cta")
    threads.sync()
    if threads.elect():
        for i in unroll(boxes.count):
            address, box_coords = _locate_box(tile, tensor_map, coords, boxes, i)
            if op is None:
                ptx.cp_async_bulk_tensor_s2g(tensor_map, box_coords, address, cache_hint=cache_hint)
            else:
                ptx.cp_reduce_async_bulk_tensor(op, tensor_map, box_coords, address, cache_hint=cache_hint)
        ptx.cp_async_bulk_commit_group()


@device_function
def store_wait(pending: Const[int] = 0, group: warps.Block | warps.Warpgroup | None = None) -> None:
    """Wait until all but the last `pending` stores have read their tiles.

    The threads that called `store` call it, with the same `group`.
    """
    threads = warps.block() if group is None else group
    if threads.elect():
        ptx.cp_async_bulk_wait_group(pending, read=True)
    threads.sync()
