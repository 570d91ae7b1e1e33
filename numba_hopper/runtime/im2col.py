"""`Im2colMap`: the description of a batch of images that TMA reads for a convolution."""

from typing import Any, Literal

from numba_hopper.layout.im2col import Window, make_im2col_layout
from numba_hopper.runtime import arrays
from numba_hopper.runtime.error_context import error_context
from numba_hopper.runtime.tensor_map import TensorMap


class Im2colMap(TensorMap):
    """Images with their channels last, for `ptx.cp_async_bulk_tensor_im2col_g2s` and its relatives.

    A filter's first tap visits the positions from `lower` to `size - 1 + upper` of each spatial axis, the
    last axis fastest, and then those of the next image. For a filter of `r` taps and padding `p`, `lower`
    is `-p` and `upper` is `p - (r - 1)`.

    Args:
        array: As for `TensorMap`: the images, 1 to 3 spatial axes, and the channels.
        box: The positions and the channels that one copy moves, up to 1024 and 256.
        swizzle: As for `TensorMap`.
        lower: A number, or one for each spatial axis; so are `upper` and `stride`.
        upper: How far the last position lies beyond the last pixel.
        stride: The step between positions, up to 8.
        fill: As for `TensorMap`.
    """

    def __init__(
        self,
        array: Any,
        box: tuple[int, int],
        swizzle: int | None = None,
        *,
        lower: int | tuple[int, ...] = 0,
        upper: int | tuple[int, ...] = 0,
        stride: int | tuple[int, ...] = 1,
        fill: Literal["zero", "nan"] = "zero",
    ) -> None:
        with error_context("nh.Im2colMap"):
            view = arrays.get_view("array", array)
            self._initialize(array, view, make_im2col_layout(view.shape, view.dtype, box, swizzle), fill)
            self.__dict__.update(window=Window.create(view.shape[1:-1], lower, upper, stride))
