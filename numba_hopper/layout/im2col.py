"""Validation of im2col tensor maps, and the pixels that a copy traverses. Axes are in NumPy order."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numba_hopper.errors import Invalid
from numba_hopper.layout.tensor_maps import MapLayout
from numba_hopper.layout.tiles import as_shape
from numba_hopper.limits import MAX_IM2COL_PIXELS

OFFSET_BITS = {1: 16, 2: 8, 3: 5}  # of a corner or a filter offset, by the number of spatial axes


def make_im2col_layout(
    shape: tuple[int, ...], dtype: np.dtype[Any], box: object, swizzle: int | None
) -> MapLayout:
    """Validate a (pixels, channels) `box` and a `swizzle` for a batch of images of `shape`."""
    sizes = as_shape("box", box)
    if len(shape) - 2 not in OFFSET_BITS:
        raise Invalid(f"the array has {len(shape)} axes, but needs images, 1 to 3 spatial axes, and channels")
    if len(sizes) != 2 or sizes[0] > MAX_IM2COL_PIXELS:
        raise Invalid(f"box is {sizes}, but must be up to {MAX_IM2COL_PIXELS} pixels by a number of channels")
    return replace(MapLayout.create(shape[-1:], dtype, sizes[1], swizzle), box=sizes, im2col_rank=len(shape))


def _broadcast_to_axes(name: str, value: object, axis_count: int, legal: range) -> tuple[int, ...]:
    values: tuple[Any, ...] = tuple(value) if isinstance(value, tuple | list) else (value,) * axis_count
    if len(values) != axis_count or not all(
        isinstance(each, int | np.integer) and each in legal for each in values
    ):
        raise Invalid(
            f"{name} is {value!r}, but must be an integer from {legal[0]} to {legal[-1]}, "
            f"or {axis_count} of them"
        )
    return tuple(map(int, values))


@dataclass(frozen=True)
class Window:
    """The bounding box and the traversal stride of a filter in images of `size`."""

    size: tuple[int, ...]
    lower: tuple[int, ...]
    upper: tuple[int, ...]
    stride: tuple[int, ...]

    @classmethod
    def create(cls, size: tuple[int, ...], lower: object, upper: object, stride: object) -> "Window":
        """Validate the corners and the stride, each an integer or one per spatial axis."""
        axis_count, corner_limit = len(size), 2 ** (OFFSET_BITS[len(size)] - 1)
        corners = (
            _broadcast_to_axes(*pair, axis_count, range(-corner_limit, corner_limit))
            for pair in (("lower", lower), ("upper", upper))
        )
        window = cls(
            size, next(corners), next(corners), _broadcast_to_axes("stride", stride, axis_count, range(1, 9))
        )
        if any(
            extent + high <= low for extent, low, high in zip(size, window.lower, window.upper, strict=True)
        ):
            raise Invalid(f"lower={lower} and upper={upper} leave no position in images of {size}")
        return window

    def get_positions(self, start: tuple[int, ...], count: int) -> NDArray[np.int64]:
        """Return `count` rows of (image index, *spatial position), beginning with `start`."""
        ends = [extent + high for extent, high in zip(self.size, self.upper, strict=True)]
        if not all(
            low <= coordinate < end for low, coordinate, end in zip(self.lower, start[1:], ends, strict=True)
        ):
            raise Invalid(
                f"the copy starts at {start[1:]}, but positions go from {self.lower} to before {tuple(ends)}"
            )
        rows, position = [], list(start)
        for _ in range(count):
            rows.append(tuple(position))
            for axis in reversed(range(len(ends))):
                position[axis + 1] += self.stride[axis]
                if position[axis + 1] < ends[axis]:
                    break
                position[axis + 1] = self.lower[axis]
            else:
                position[0] += 1
        return np.array(rows)
