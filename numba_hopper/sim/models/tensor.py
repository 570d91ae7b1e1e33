"""TMA copies in tiled mode."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numba_hopper import ptx
from numba_hopper.errors import Invalid
from numba_hopper.isa.arguments import Constant, Map
from numba_hopper.isa.scalars import c128, get_unsigned_dtype
from numba_hopper.layout.tiles import apply_swizzle, get_swizzle_alignment
from numba_hopper.ptx.tensor import check_column, check_coords
from numba_hopper.sim.core.threads import Thread
from numba_hopper.sim.hardware.async_copy import (
    Region,
    coalesce_chunks,
    issue_copy_to_global,
    issue_copy_to_shared,
)
from numba_hopper.sim.memory.arrays import Pointer
from numba_hopper.sim.models.registry import models
from numba_hopper.sim.models.tensor_maps import TensorMapOperand, resolve_tensor_map

_NAN_FILL = 0x7FF77FF77FF77FF7  # what an H100 writes, whatever the element's size


class Box:
    """The intersection of a box with its tensor map's array.

    Attributes:
        inside: The in-bounds slices of the box.
        elements: The corresponding elements of the array, as unsigned integers.
        region: Their byte ranges in global memory.
    """

    def __init__(self, tensor_map: TensorMapOperand, coords: tuple[int, ...]) -> None:
        tensor_map = resolve_tensor_map(tensor_map)
        check_column(Map(**vars(tensor_map.map_layout)), Constant(coords[-1]))
        array, self.map = tensor_map.array, tensor_map
        self.bits = c128 if array.itemsize == c128.itemsize else get_unsigned_dtype(array.itemsize)
        spans = [
            (min(max(start, 0), extent), min(max(start + side, 0), extent))
            for start, side, extent in zip(coords, tensor_map.box, array.extents, strict=True)
        ]
        self.elements = array.as_numpy().view(self.bits)[tuple(slice(*span) for span in spans)]
        self.inside = tuple(
            slice(low - start, high - start) if high > low else slice(0)
            for (low, high), start in zip(spans, coords, strict=True)
        )
        rows = [array.addr + spans[-1][0] * array.itemsize]
        for span, step in zip(spans[:-1], array.byte_strides, strict=False):
            rows = [row + position * step for row in rows for position in range(*span)]
        row_bytes = self.elements.shape[-1] * array.itemsize
        self.region = Region(array.buffer, [(row, row_bytes) for row in dict.fromkeys(rows)])

    def get_chunk_offsets(self) -> NDArray[Any]:
        """Return the offset in shared memory of each 16-byte chunk of the box, in row-major order."""
        return apply_swizzle(np.arange(0, self.map.nbytes, 16), self.map.swizzle)

    def gather_load_bytes(self) -> NDArray[Any]:
        """Return the bytes that a load puts in shared memory."""
        fill = _NAN_FILL % 256**self.bits.itemsize if self.map.fill == "nan" else 0
        box = np.full(self.map.box, fill, self.bits)
        box[self.inside] = self.elements
        return box.view(np.uint8).reshape(-1, 16)[self.get_chunk_offsets() // 16].ravel()

    def gather_store_values(self, src: Pointer) -> tuple[Any, Region]:
        """Return the values that a store writes to `elements`, and their region of shared memory."""
        src.buffer.check(src.addr, self.map.nbytes, get_swizzle_alignment(self.map.swizzle), "src")
        offsets = self.get_chunk_offsets()
        chunks = src.buffer.bytes(src.addr, self.map.nbytes).reshape(-1, 16)[offsets // 16]
        used = np.zeros(self.map.box, bool)
        used[self.inside] = True
        ranges = coalesce_chunks(src.addr + offsets[used.reshape(len(offsets), -1).any(axis=1)])
        return chunks.view(self.bits).reshape(self.map.box)[self.inside], Region(src.buffer, ranges)


def make_store_box(tensor_map: TensorMapOperand, coords: tuple[int, ...]) -> Box:
    """Return the box of a store or a reduction."""
    if min(coords) < 0:
        raise Invalid(f"coords is {coords}, but only loads allow a negative entry")
    box = Box(tensor_map, coords)
    if box.map.map_layout.ragged:  # possible only after a modification on the device
        raise Invalid(
            "the tensor map's rows do not end on a 16-byte boundary, so a store would overwrite what follows"
        )
    return box


def issue_tma_load(
    thread: Thread, dst: Pointer, box: Any, bar: Pointer, multicast: int | None, cta_group: int | None
) -> None:
    """Issue a TMA load of `box`, or of any object with its `map`, `region` and `gather_load_bytes`."""
    data, alignment, paired = box.gather_load_bytes(), get_swizzle_alignment(box.map.swizzle), cta_group == 2
    issue_copy_to_shared(
        thread,
        "a TMA load",
        dst,
        data,
        bar,
        box.region,
        multicast=multicast,
        alignment=alignment,
        paired=paired,
    )


@models(ptx.cp_async_bulk_tensor_g2s)
def _g2s(
    thread: Thread,
    dst: Pointer,
    tensor_map: TensorMapOperand,
    coords: tuple[int, ...],
    bar: Pointer,
    multicast: int | None,
    cta_group: int | None,
) -> None:
    issue_tma_load(thread, dst, Box(tensor_map, coords), bar, multicast, cta_group)


@models(ptx.cp_async_bulk_tensor_s2g)
def _s2g(thread: Thread, tensor_map: TensorMapOperand, coords: tuple[int, ...], src: Pointer) -> None:
    box = make_store_box(tensor_map, coords)
    values, source = box.gather_store_values(src)
    issue_copy_to_global(thread, "a TMA store", source, box.region)
    if math.prod(values.shape):
        box.elements[...] = values


@models(check_coords, ptx.prefetch_tensormap, ignoring="tensor_map coords store")
def _no_op(thread: Thread) -> None:
    """Do nothing: binding the call has made all the checks."""
