"""Checks of a launch configuration against a kernel's requirements."""

import math
import numbers
from typing import Any

from numba_hopper.errors import Invalid
from numba_hopper.limits import WARPGROUP_SIZE

type Dim3 = tuple[int, int, int]


def as_dim3(name: str, dims: object) -> Dim3:
    """Convert an integer or a sequence of up to three to (x, y, z), padded with 1."""
    extents: tuple[Any, ...] = tuple(dims) if isinstance(dims, tuple | list) else (dims,)
    if not 1 <= len(extents) <= 3 or not all(
        isinstance(extent, numbers.Integral) and int(extent) > 0 for extent in extents
    ):
        raise Invalid(f"{name} is {dims!r}, but must be a positive integer or a tuple of up to three")
    x, y, z = (*map(int, extents), 1, 1)[:3]
    return x, y, z


def check_grid(grid: Dim3, cluster: Dim3) -> None:
    """Raise `Invalid` unless each extent of `grid` is a multiple of that of `cluster`."""
    if grid[0] % cluster[0] or grid[1] % cluster[1] or grid[2] % cluster[2]:
        rounded_up = tuple(blocks + -blocks % extent for blocks, extent in zip(grid, cluster, strict=True))
        raise Invalid(
            f"a grid of {_format_dim3(grid)} blocks does not divide into clusters of "
            f"{_format_dim3(cluster)}; the grid counts blocks, so make it {_format_dim3(rounded_up)}"
        )


def check_cluster_size(expected: int, cluster: Dim3) -> None:
    """Raise `Invalid` unless `cluster` has the `expected` number of blocks."""
    if expected == 1 and math.prod(cluster) > 1:
        raise Invalid(
            "multicast needs a pipeline whose stages all the blocks release; create it with "
            f"blocks={math.prod(cluster)}"
        )
    if math.prod(cluster) != expected:
        raise Invalid(
            f"this requires clusters of {expected} blocks, but they have {math.prod(cluster)}; "
            f"declare cluster.dims({expected})"
        )


def check_warpgroups(feature: str, block: Dim3) -> None:
    """Raise `Invalid` unless the size of `block` is a multiple of the warpgroup size."""
    thread_count = math.prod(block)
    if thread_count % WARPGROUP_SIZE:
        branch = f", or exclude the last {thread_count % WARPGROUP_SIZE} with a branch on the thread index"
        raise Invalid(
            f"{feature} needs whole warpgroups of {WARPGROUP_SIZE} threads, but the block has "
            f"{thread_count}; launch {thread_count + -thread_count % WARPGROUP_SIZE}"
            + branch
            * (feature == "wgmma" and thread_count > WARPGROUP_SIZE)
        )


def _format_dim3(dims: tuple[int, ...]) -> str:
    return str(dims[0] if dims[1:] == (1, 1) else dims)
