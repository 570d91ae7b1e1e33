"""Tiles: aligned arrays in shared memory whose dtype, shape and swizzle are part of their type."""

from typing import Any

import numpy as np

from numba_hopper import ptx
from numba_hopper.errors import Invalid
from numba_hopper.isa.scalars import get_component_dtype
from numba_hopper.isa.value_types import Addressable, Integer, Number, Pointer, ScalarType
from numba_hopper.lang import Const, Record, allocate, compile_time, device_function
from numba_hopper.lang.primitives import check_bounds
from numba_hopper.layout.tiles import TileLayout, apply_swizzle
from numba_hopper.ptx.addresses import as_index, shared_ptr

__all__ = ["Tile", "Tiles", "tile", "tiles"]

type _Index = Any  # an integer, or a tuple of them

_apply_swizzle = device_function(apply_swizzle)
_get_component_dtype = compile_time(get_component_dtype)
_create_layout = compile_time(TileLayout.create)
_get_part_layout = compile_time(TileLayout.part)
_get_left_layout = compile_time(TileLayout.left)
_transpose_layout = compile_time(TileLayout.transpose)


@compile_time
def _check_rank(layout: TileLayout, index_count: int) -> None:
    if index_count != len(layout.shape):
        raise Invalid(f"a tile of {layout.shape} takes {len(layout.shape)} indices, not {index_count}")


@device_function
def _flatten_row_index(shape: Const[tuple[int, ...]], index: _Index) -> Integer:
    if len(index) == 0:
        return 0
    return _flatten_row_index(shape[:-1], index[:-1]) * shape[-1] + as_index(index[-1])


class Tile(Record):
    """An array in shared memory, indexed by logical coordinates: `tile[row, column]`.

    There are no slices, and negative indices do not wrap around. `len(tile)` is the constant `shape[0]`.

    Attributes:
        base: A `uint8` pointer to the tile's memory, for `ptx` functions. Use it only on a whole tile.
    """

    base: Pointer  # to the bytes of the first row, in the first panel
    column_offset: Integer  # in bytes, of a subtile's first column within that panel
    layout: Const[TileLayout]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape, a constant."""
        return self.layout.shape

    @property
    def dtype(self) -> ScalarType:
        """The element type, a constant."""
        return self.layout.dtype

    @property
    def nbytes(self) -> int:
        """The size of the data in bytes, without padding; a constant."""
        return self.layout.nbytes

    @property
    def end(self) -> Pointer:
        """A `uint8` pointer to the first byte after a whole tile, including its padding."""
        return self.base + self.layout.footprint

    @property
    def T(self) -> "Tile":
        """A transposed view of the same memory."""
        return Tile(self.base, self.column_offset, _transpose_layout(self.layout))

    def part(self, shape: Const[tuple[int, int]], i: int = 0, j: int = 0) -> "Tile":
        """Partition the tile into equal subtiles of `shape`, and return the one at row `i`, column `j`."""
        layout = _get_part_layout(self.layout, shape)
        row_block, column_block = (j, i) if layout.transposed else (i, j)
        base = self.base + as_index(row_block) * (layout.rows * layout.pitch)
        byte_column = self.column_offset + as_index(column_block) * layout.row_bytes
        check_bounds((i, j), (self.shape[0] // shape[0], self.shape[1] // shape[1]))
        if layout.swizzle:
            return Tile(base + self._get_panel_offset(byte_column), byte_column & (layout.pitch - 1), layout)
        return Tile(base, byte_column, layout)

    def left(self, columns: Const[int]) -> "Tile":
        """Return a view of the first `columns` columns, which need not divide the tile."""
        return Tile(self.base, self.column_offset, _get_left_layout(self.layout, columns))

    def pointer(self, *index: int) -> Pointer:
        """Return the address of an element. Its row is contiguous up to the next 16-byte boundary.

        For atomics, pass it to `ptx.atom` or `ptx.red`; `cuda.atomic` accepts only arrays.
        """
        layout = self.layout
        _check_rank(layout, len(index))
        stored = (index[1], index[0]) if layout.transposed else index
        row_offset = _flatten_row_index(layout.stored_shape[:-1], stored[:-1]) * layout.pitch
        byte_column = self.column_offset + as_index(stored[-1]) * layout.dtype.itemsize
        if layout.swizzle:
            swizzled_offset = _apply_swizzle(row_offset + (byte_column & (layout.pitch - 1)), layout.swizzle)
            return (self.base + swizzled_offset + self._get_panel_offset(byte_column)).view(layout.dtype)
        return (self.base + row_offset + byte_column).view(layout.dtype)

    def _get_panel_offset(self, byte_column: Integer) -> Integer:
        return (byte_column & -self.layout.pitch) * (self.layout.panel_bytes // self.layout.pitch)

    def _get_checked_pointer(self, index: _Index) -> Pointer:
        if not isinstance(index, tuple):
            return self._get_checked_pointer((index,))
        element = self.pointer(*index)
        check_bounds(index, self.layout.shape)
        return element

    def __len__(self) -> int:
        return self.layout.shape[0]

    def __getitem__(self, index: _Index) -> Number:
        if self.layout.dtype.kind == "c":
            real, imag = ptx.ld(self._get_checked_pointer(index).view(_get_component_dtype(self.dtype)), 2)
            return complex(real, imag)
        return self._get_checked_pointer(index)[0]

    def __setitem__(self, index: _Index, value: Number) -> None:
        if self.layout.dtype.kind == "c":
            number = self.dtype(value)
            address = self._get_checked_pointer(index).view(_get_component_dtype(self.dtype))
            ptx.st(address, (number.real, number.imag))
        else:
            self._get_checked_pointer(index)[0] = value


class Tiles(Record):
    """An array of equal tiles, such as a pipeline's stages. `tiles[i]` is a `Tile`; `len` is a constant."""

    base: Pointer
    count: Const[int]
    layout: Const[TileLayout]

    @property
    def end(self) -> Pointer:
        """A `uint8` pointer to the first byte after the last tile."""
        return self.base + self.count * self.layout.footprint

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, i: int) -> Tile:
        return Tile(self.base + as_index(i) * self.layout.footprint, np.int64(0), self.layout)


@compile_time
def _get_footprint(count: int, layout: TileLayout) -> int:
    if type(count) is not int or count < 1:
        raise Invalid(f"count is {count}, but must be a positive integer")
    return count * layout.footprint


@compile_time
def _check_reuse(nbytes: int, layout: TileLayout, available: int, reused: TileLayout) -> None:
    if nbytes > available:
        raise Invalid(
            f"this takes {nbytes} bytes, but the memory it reuses has only {available} contiguous bytes"
        )
    if layout.alignment > reused.alignment:
        raise Invalid(
            f"swizzle={layout.swizzle} needs {layout.alignment}-byte alignment, but the memory it reuses has "
            f"{reused.alignment}; allocate the tile with the wider swizzle, and reuse that one"
        )


@device_function
def tiles(
    count: Const[int],
    shape: Const[int | tuple[int, ...]],
    dtype: Const[ScalarType],
    swizzle: Const[int | None] = None,
    *,
    at: Tile | Tiles | Addressable = None,
) -> Tiles:
    """Allocate `count` tiles, each padded and aligned. The other arguments are those of `tile`."""
    layout = _create_layout(shape, dtype, swizzle)
    nbytes = _get_footprint(count, layout)
    if at is None:
        return Tiles(allocate(nbytes, layout.alignment), count, layout)
    if isinstance(at, Tiles):
        _check_reuse(nbytes, layout, at.count * at.layout.footprint, at.layout)
        return Tiles(at.base, count, layout)
    if isinstance(at, Tile):
        _check_reuse(nbytes, layout, at.layout.contiguous_bytes, at.layout)
        return Tiles(at.base, count, layout)
    start = shared_ptr(at).view(np.uint8)
    return Tiles(start + (-start.address & (layout.alignment - 1)), count, layout)


@device_function
def tile(
    shape: Const[int | tuple[int, ...]],
    dtype: Const[ScalarType],
    swizzle: Const[int | None] = None,
    *,
    at: Tile | Tiles | Addressable = None,
) -> Tile:
    """Allocate an uninitialized `Tile` in static shared memory, or place one with `at`.

    Args:
        shape: The shape, a constant.
        dtype: The element type: an integer, a float or a complex number.
        swizzle: None for plain row-major storage, or 32, 64 or 128: a number of bytes that divides a row.
            Tensor cores need a swizzle, and it makes column accesses free of bank conflicts.
        at: Existing memory to use: other tiles, whose size is checked; or a shared array or pointer, such as
            dynamic shared memory or another tile's `end`, whose size is not. From a pointer the tile skips up
            to 8 times `swizzle` bytes (128 with none) to align itself.
    """
    return tiles(1, shape, dtype, swizzle, at=at)[0]
