"""Thread block clusters: co-scheduled blocks (CTAs) with distributed shared memory (DSMEM)."""

from typing import Literal

import numpy as np

from numba_hopper import ptx
from numba_hopper.device.smem import Tile, Tiles
from numba_hopper.isa.value_types import Array, Int32
from numba_hopper.lang import Const, cluster_dims, device_function
from numba_hopper.ptx.addresses import map_array

__all__ = ["arrive", "count", "dims", "index", "map", "rank", "size", "sync", "wait"]


@device_function
def dims(x: Const[int], y: Const[int] = 1, z: Const[int] = 1) -> None:
    """Group the grid into clusters of x by y by z blocks, like `__cluster_dims__` in CUDA C++.

    The grid is still specified in blocks, and must be divisible into clusters. A cluster has at most 16
    blocks.
    """
    cluster_dims(x, y, z)


@device_function
def rank() -> int:
    """Return this block's rank in its cluster, from 0 to `size() - 1`, with x varying fastest."""
    return ptx.cluster_ctarank()


@device_function
def size() -> int:
    """Return the number of blocks in a cluster."""
    return ptx.cluster_nctarank()


@device_function
def index() -> Int32:
    """Return this cluster's index in the grid, from 0 to `count() - 1`, with x varying fastest."""
    plane = ptx.clusterid("z") * ptx.nclusterid("y") + ptx.clusterid("y")
    return np.int32(plane * ptx.nclusterid("x") + ptx.clusterid("x"))


@device_function
def count() -> Int32:
    """Return the number of clusters in the grid."""
    return np.int32(ptx.nclusterid("x") * ptx.nclusterid("y") * ptx.nclusterid("z"))


@device_function
def arrive(*, sem: Const[Literal["release", "relaxed"]] = "release") -> None:
    """Arrive at the cluster barrier without waiting: the first half of `sync`.

    `sem="relaxed"` is cheaper, and orders no memory; see `ptx.barrier_cluster_arrive`.
    """
    ptx.barrier_cluster_arrive(sem=sem)


@device_function
def wait() -> None:
    """Wait until every thread of the cluster has arrived: the second half of `sync`."""
    ptx.barrier_cluster_wait()


@device_function
def sync() -> None:
    """Synchronize all threads of the cluster. Their earlier writes become visible to each other."""
    arrive()
    wait()


@device_function
def map(array: Array | Tile | Tiles, rank: int) -> Array:
    """Map a shared array, a `Tile` or `Tiles` to the block `rank`, like `cluster.map_shared_rank`.

    The result has the same type and can be indexed; an array also works with `cuda.atomic`. The remote block
    must have started and must not exit while it is in use, which a `sync()` before and after ensures.
    """
    if isinstance(array, Tile):
        return Tile(ptx.mapa(array.base, rank), array.column_offset, array.layout)
    if isinstance(array, Tiles):
        return Tiles(ptx.mapa(array.base, rank), array.count, array.layout)
    return map_array(array, rank)
