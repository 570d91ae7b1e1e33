"""TMA copies in gather4, scatter4 and im2col mode."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numba_hopper import ptx
from numba_hopper.errors import Invalid
from numba_hopper.layout.im2col import OFFSET_BITS
from numba_hopper.layout.tiles import apply_swizzle, get_swizzle_alignment
from numba_hopper.sim.core.threads import Thread
from numba_hopper.sim.hardware.async_copy import Region, issue_copy_to_global
from numba_hopper.sim.memory.arrays import KernelTensorMap, Pointer
from numba_hopper.sim.models.registry import models
from numba_hopper.sim.models.tensor import Box, issue_tma_load, make_store_box
from numba_hopper.sim.models.tensor_maps import TensorMapOperand, resolve_tensor_map


class _Rows:
    """Single-row boxes that are consecutive in shared memory."""

    def __init__(
        self, tensor_map: KernelTensorMap, corners: Iterable[tuple[int, ...]], box: Any = Box
    ) -> None:
        self.map, map_layout = tensor_map, tensor_map.map_layout
        one_row = (1,) * (len(tensor_map.array.extents) - 1) + map_layout.box[-1:]
        row_map = KernelTensorMap(
            tensor_map.array, replace(map_layout, box=one_row, swizzle=None), tensor_map.fill, None
        )
        self.rows = [box(row_map, corner) for corner in corners]
        self.region = Region(
            row_map.array.buffer, list({run for row in self.rows for run in row.region.ranges})
        )
        self.nbytes = len(self.rows) * row_map.nbytes
        self.order = apply_swizzle(np.arange(0, self.nbytes, 16), map_layout.swizzle) // 16

    def gather_load_bytes(self) -> NDArray[Any]:
        return (
            np.concatenate([row.gather_load_bytes() for row in self.rows]).reshape(-1, 16)[self.order].ravel()
        )

    def store(self, thread: Thread, src: Pointer) -> None:
        source = Region.from_pointer("src", src, self.nbytes, get_swizzle_alignment(self.map.swizzle))
        issue_copy_to_global(thread, "a TMA store", source, self.region)
        data = src.buffer.bytes(src.addr, self.nbytes).reshape(-1, 16)[self.order].reshape(len(self.rows), -1)
        for row, values in zip(self.rows, data, strict=True):
            if row.elements.size:
                row.elements[...] = values.view(row.bits)[row.inside[-1]]


def _get_pixel_coordinates(
    tensor_map: TensorMapOperand, coords: tuple[int, ...], offsets: Any = 0
) -> list[tuple[int, ...]]:
    limit = 2 ** OFFSET_BITS[len(coords) - 2]
    if np.max(offsets) >= limit:
        raise Invalid(f"offsets is {offsets}, but with this many axes each must be below {limit}")
    positions = resolve_tensor_map(tensor_map).source.window.get_positions(coords[:-1], tensor_map.box[0])
    positions[:, 1:] += offsets
    return [(*position, coords[-1]) for position in positions.tolist()]


@models(ptx.cp_async_bulk_tensor_gather4)
def _gather4(
    thread: Thread,
    dst: Pointer,
    tensor_map: TensorMapOperand,
    rows: tuple[int, ...],
    column: int,
    bar: Pointer,
    multicast: int | None,
    cta_group: int | None,
) -> None:
    issue_tma_load(
        thread,
        dst,
        _Rows(resolve_tensor_map(tensor_map), [(row, column) for row in rows]),
        bar,
        multicast,
        cta_group,
    )


@models(ptx.cp_async_bulk_tensor_scatter4)
def _scatter4(
    thread: Thread, tensor_map: TensorMapOperand, rows: tuple[int, ...], column: int, src: Pointer
) -> None:
    _Rows(resolve_tensor_map(tensor_map), [(row, column) for row in rows], make_store_box).store(thread, src)


@models(ptx.cp_async_bulk_tensor_im2col_g2s)
def _im2col_g2s(
    thread: Thread,
    dst: Pointer,
    tensor_map: TensorMapOperand,
    coords: tuple[int, ...],
    offsets: tuple[int, ...],
    bar: Pointer,
    multicast: int | None,
    cta_group: int | None,
) -> None:
    issue_tma_load(
        thread,
        dst,
        _Rows(tensor_map, _get_pixel_coordinates(tensor_map, coords, offsets)),
        bar,
        multicast,
        cta_group,
    )


@models(ptx.cp_async_bulk_tensor_im2col_s2g)
def _im2col_s2g(thread: Thread, tensor_map: TensorMapOperand, coords: tuple[int, ...], src: Pointer) -> None:
    _Rows(tensor_map, _get_pixel_coordinates(tensor_map, coords), make_store_box).store(thread, src)
