"""Validation of tensor maps, and the partition of a tile into TMA boxes. Axes are in NumPy order."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from numba_hopper.errors import Invalid
from numba_hopper.layout.tiles import TileLayout, as_shape, check_swizzle
from numba_hopper.limits import MAX_TMA_BOX_DIM, MAX_TMA_GLOBAL_DIM, MAX_TMA_STRIDE, TMA_GLOBAL_ALIGNMENT

_ALIGNMENT = TMA_GLOBAL_ALIGNMENT
MAX_COMPLEX128_COLUMNS = 2**29  # TMA sees two `float64` for each, so a 32-bit coordinate is doubled

NO_SHAPE_MESSAGE = "in a kernel, a tensor map does not know its array's size; pass that as another argument"


@dataclass(frozen=True)
class MapLayout:
    """The compile-time properties of a tensor map.

    `ragged` is true if a row does not end on a 16-byte boundary. A TMA store writes whole 16-byte units, so
    it would overwrite the bytes after each row. An im2col map has its array's rank as `im2col_rank`, and
    (pixels, channels) as its box. The hardware has no `empty` array, so such a map is encoded with a
    placeholder of 16 bytes, and its copies are compiled with coordinates that are out of bounds.
    """

    dtype: np.dtype[Any]
    box: tuple[int, ...]
    swizzle: int | None
    ragged: bool
    im2col_rank: int = 0
    empty: bool = False

    @classmethod
    def create(
        cls, shape: tuple[int, ...], dtype: np.dtype[Any], box: object, swizzle: int | None
    ) -> "MapLayout":
        """Validate `box` and `swizzle` for an array of `shape` and `dtype`."""
        sizes = as_shape("box", box)
        check_swizzle(swizzle)
        if not 1 <= len(shape) <= 5:
            raise Invalid(f"the array has {len(shape)} axes, but a tensor map takes 1 to 5")
        if len(sizes) != len(shape):
            raise Invalid(f"box is {sizes}, but needs one size for each of the array's {len(shape)} axes")
        if dtype.itemsize not in (1, 2, 4, 8) and dtype != np.complex128:
            raise Invalid(
                f"the array holds {dtype}, but elements must have 1, 2, 4 or 8 bytes, or be complex128"
            )
        if dtype == np.complex128 and (
            sizes[-1] > MAX_TMA_BOX_DIM // 2 or shape[-1] > MAX_COMPLEX128_COLUMNS
        ):
            raise Invalid(
                f"box is {sizes} and the array is {shape}, but rows of {dtype} are limited to "
                f"{MAX_TMA_BOX_DIM // 2} and 2**29 elements; narrow the box or reshape the array"
            )
        if max(sizes) > MAX_TMA_BOX_DIM:
            raise Invalid(
                f"box is {sizes}, but no extent may exceed {MAX_TMA_BOX_DIM}; a tile can span several boxes"
            )
        row_bytes = sizes[-1] * dtype.itemsize
        if swizzle and row_bytes != swizzle:
            raise Invalid(
                f"a box row of {sizes[-1]} {dtype} is {row_bytes} bytes, but swizzle={swizzle} needs "
                f"exactly {swizzle}; make it {swizzle // dtype.itemsize} elements (a tile can "
                "span several boxes)"
            )
        if row_bytes % TMA_GLOBAL_ALIGNMENT:
            raise Invalid(
                f"a box row of {sizes[-1]} {dtype} is {row_bytes} bytes, but must be a multiple of "
                f"{_ALIGNMENT}; make it {pad_to_tma_alignment(sizes[-1], dtype)} elements"
            )
        if 0 in shape:
            return cls(dtype, sizes, swizzle, ragged=False, empty=True)
        return cls(dtype, sizes, swizzle, bool(shape[-1] * dtype.itemsize % TMA_GLOBAL_ALIGNMENT))

    @property
    def nbytes(self) -> int:
        """The size of a box, in bytes."""
        return math.prod(self.box) * self.dtype.itemsize


def pad_to_tma_alignment(count: int, dtype: np.dtype[Any]) -> int:
    """Round `count` elements of `dtype` up to a multiple of 16 bytes."""
    return count + -count % (TMA_GLOBAL_ALIGNMENT // dtype.itemsize)


def check_memory(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]
) -> None:
    """Raise `Invalid` for an array that TMA cannot address. `strides` are in bytes."""
    if 0 in shape:
        raise Invalid(f"the array is empty, with shape {shape}; this map needs at least one element")
    if max(shape) > MAX_TMA_GLOBAL_DIM:
        raise Invalid(f"the array has shape {shape}, but no axis may exceed 2**31; reshape it")
    if shape[-1] > 1 and strides[-1] != dtype.itemsize:
        raise Invalid(
            f"the last axis has a stride of {strides[-1]} bytes, but must be contiguous; "
            "map the array before it is transposed or strided, and transpose the tile"
        )
    for axis, (size, stride) in enumerate(zip(shape[:-1], strides, strict=False)):
        if size > 1 and not 0 <= stride < MAX_TMA_STRIDE:
            raise Invalid(
                f"axis {axis} has a stride of {stride} bytes, but must be from 0 to 2**40; copy the array"
            )
        if size > 1 and stride % TMA_GLOBAL_ALIGNMENT:
            raise Invalid(
                f"axis {axis} has a stride of {stride} bytes, but must have a multiple of {_ALIGNMENT}; "
                f"pad it to {pad_to_tma_alignment(math.ceil(stride / dtype.itemsize), dtype)} elements "
                "and map a view"
            )
    if address % TMA_GLOBAL_ALIGNMENT:
        raise Invalid(
            f"the array starts {address % _ALIGNMENT} bytes past a {_ALIGNMENT}-byte boundary; "
            f"start the view at a multiple of {_ALIGNMENT // dtype.itemsize} elements"
        )


@dataclass(frozen=True)
class BoxPartition:
    """A tile as `row_count` x `column_count` boxes of `box_rows` rows. `axis` is the map's axis for rows."""

    row_count: int
    column_count: int
    box_rows: int
    axis: int

    @property
    def count(self) -> int:
        """The total number of boxes."""
        return self.row_count * self.column_count


def partition_into_boxes(tile: TileLayout, tensor_map: MapLayout) -> BoxPartition:
    """Return the partition of `tile` into boxes of `tensor_map`."""
    box = tensor_map.box
    if tile.dtype != tensor_map.dtype:
        raise Invalid(f"the tile holds {tile.dtype}, but the tensor map holds {tensor_map.dtype}")
    if tile.swizzle != tensor_map.swizzle:
        raise Invalid(
            f"the tile has swizzle={tile.swizzle}, but the tensor map has swizzle={tensor_map.swizzle}; "
            "give both the same"
        )
    if tile.transposed:
        raise Invalid("TMA cannot transpose; copy the tile itself and use its .T afterwards")
    outer_axes = [axis for axis, size in enumerate(box[:-1]) if size > 1]
    box_rows, box_bytes = math.prod(box[:-1]), box[-1] * tile.dtype.itemsize
    row_count, column_count = tile.rows // box_rows, tile.row_bytes // box_bytes
    fits = box_bytes == tile.pitch and row_count * column_count * tensor_map.nbytes == tile.nbytes
    if len(outer_axes) > 1 or len(box) == 1 or len(tile.shape) > 2:
        outer_extents = [size for size in box[:-1] if size > 1]
        has_box_shape = len(tile.shape) <= 2 or outer_extents == [
            size for size in tile.shape[:-1] if size > 1
        ]
        fits = fits and row_count == 1 and has_box_shape
    if not fits:
        requirement = (
            "a multiple of the box" if tile.swizzle else "as wide as the box and a multiple of its height"
        )
        raise Invalid(f"boxes of {box} do not fill a tile of {tile.shape}; make the tile {requirement}")
    if row_count > 1 and tensor_map.nbytes % tile.alignment:
        raise Invalid(
            f"a box of {tensor_map.nbytes} bytes would leave the next one misaligned; "
            f"make it a multiple of {tile.alignment} bytes, or as tall as the tile"
        )
    return BoxPartition(
        row_count, column_count, box_rows, outer_axes[0] if outer_axes else max(len(box) - 2, 0)
    )
