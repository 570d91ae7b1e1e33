"""The layout of a tile in shared memory."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from numba_hopper.errors import Invalid
from numba_hopper.layout.fragments import Indices
from numba_hopper.limits import TMA_SHARED_ALIGNMENT

SWIZZLES = (None, 32, 64, 128)


def check_swizzle(swizzle: object) -> None:
    """Raise `Invalid` unless `swizzle` is one of `SWIZZLES`."""
    if swizzle not in SWIZZLES:
        raise Invalid(f"swizzle is {swizzle!r}, but must be None, 32, 64 or 128 (bytes)")


def get_swizzle_alignment(swizzle: int | None) -> int:
    """Return the period of `swizzle` in bytes, which is the alignment of a tile that uses it."""
    return 8 * swizzle if swizzle else TMA_SHARED_ALIGNMENT


def apply_swizzle(address: Indices, swizzle: int | None) -> Indices:
    """Return the swizzled location of a shared-memory byte address, or of an array of them.

    Bits 7 and up of the address are XORed into the bits that select a 16-byte chunk within the row.
    """
    return address ^ ((address >> 3) & (swizzle - 16)) if swizzle else address


def as_shape(name: str, shape: object) -> tuple[int, ...]:
    """Convert an integer or a sequence of integers to a tuple of positive integers."""
    sizes = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    if not sizes or not all(isinstance(size, int | np.integer) and size > 0 for size in sizes):
        raise Invalid(f"{name} is {shape!r}, but must be made of positive integers")
    return tuple(int(size) for size in sizes)


@dataclass(frozen=True)
class TileLayout:
    """A row-major array whose columns are partitioned into panels, each as wide as the swizzle.

    A panel stores its segment of every row consecutively, `pitch` bytes each. An unswizzled tile has one
    panel. All axes but the last are flattened into rows. A subtile keeps its parent's `pitch` and
    `panel_bytes`.
    """

    dtype: np.dtype[Any]
    stored_shape: tuple[int, ...]
    swizzle: int | None
    pitch: int
    panel_bytes: int
    transposed: bool = False

    @classmethod
    def create(cls, shape: object, dtype: DTypeLike, swizzle: int | None) -> "TileLayout":
        """Return the layout of a newly allocated tile."""
        try:
            sizes, dtype = as_shape("shape", shape), np.dtype(dtype)
        except TypeError:
            raise Invalid(f"dtype is {dtype!r}, but must be a number type, such as np.float32") from None
        check_swizzle(swizzle)
        rows, row_bytes = math.prod(sizes[:-1]), sizes[-1] * dtype.itemsize
        if swizzle and row_bytes % swizzle:
            unit = swizzle // dtype.itemsize
            raise Invalid(
                f"a row of {sizes[-1]} {dtype} is {row_bytes} bytes, which is not a multiple of "
                f"swizzle={swizzle}; make the last axis {math.ceil(sizes[-1] / unit) * unit}"
            )
        pitch = swizzle or row_bytes
        return cls(dtype, sizes, swizzle, pitch, _round_up(rows * pitch, get_swizzle_alignment(swizzle)))

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical shape, after any transpose."""
        return self.stored_shape[::-1] if self.transposed else self.stored_shape

    @property
    def rows(self) -> int:
        """The number of stored rows."""
        return math.prod(self.stored_shape[:-1])

    @property
    def row_bytes(self) -> int:
        """The size of a stored row over all panels, in bytes."""
        return self.stored_shape[-1] * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The size of the data without padding, in bytes."""
        return self.rows * self.row_bytes

    @property
    def alignment(self) -> int:
        """The alignment of the tile's base address, in bytes."""
        return get_swizzle_alignment(self.swizzle)

    @property
    def footprint(self) -> int:
        """The size with padding, in bytes: the stride of an array of such tiles."""
        return math.ceil(self.row_bytes / self.pitch) * self.panel_bytes

    @property
    def contiguous_bytes(self) -> int:
        """The length of the byte range at its base that belongs to this tile alone."""
        if self.row_bytes < self.pitch:
            return 0
        whole_panels = _round_up(self.rows * self.pitch, self.alignment) == self.panel_bytes
        return self.footprint if whole_panels else self.rows * self.pitch

    def offset(self, row: int, column: int) -> int:
        """Return the byte offset of a stored element from the base, before swizzling."""
        panel, panel_offset = divmod(column * self.dtype.itemsize, self.pitch)
        return panel * self.panel_bytes + row * self.pitch + panel_offset

    def transpose(self) -> "TileLayout":
        """Return the layout of the same memory with its two axes swapped."""
        self._check_2d("be transposed")
        return replace(self, transposed=not self.transposed)

    def part(self, shape: object) -> "TileLayout":
        """Return the layout of each subtile of `shape`, which must divide the tile."""
        self._check_2d("be partitioned")
        sizes = as_shape("shape", shape)
        if len(sizes) != 2 or any(extent % size for extent, size in zip(self.shape, sizes, strict=True)):
            raise Invalid(f"parts of {sizes} do not divide a tile of {self.shape}")
        part = replace(self, stored_shape=sizes[::-1] if self.transposed else sizes)
        if part.rows != self.rows and part.rows * self.pitch % self.alignment:
            unit = self.alignment // math.gcd(self.alignment, self.pitch)
            raise Invalid(f"a part of {part.rows} rows would be misaligned; use a multiple of {unit}")
        if part.row_bytes % self.pitch and self.pitch % part.row_bytes:
            raise Invalid(
                f"a part with rows of {part.row_bytes} bytes would straddle the tile's panels of "
                f"{self.pitch} bytes; use a multiple or a divisor of "
                f"{self.pitch // self.dtype.itemsize} elements"
            )
        return part

    def left(self, columns: object) -> "TileLayout":
        """Return the layout of the tile's first `columns` columns."""
        self._check_2d("be narrowed")
        if type(columns) is not int or not 1 <= columns <= self.shape[1]:
            raise Invalid(f"columns is {columns}, but must be from 1 to the tile's {self.shape[1]}")
        sizes = self.shape[0], columns
        return replace(self, stored_shape=sizes[::-1] if self.transposed else sizes)

    def _check_2d(self, operation: str) -> None:
        if len(self.stored_shape) != 2:
            raise Invalid(f"only a 2-D tile can {operation}, and this one is {self.shape}")


def _round_up(size: int, unit: int) -> int:
    return size + -size % unit
