"""What both attention kernels share. Their arrays have the axes (batch, heads, length, dim)."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from numba_hopper import Record, TensorMap, bfloat16, pipeline, smem, tma
from numba_hopper.errors import Invalid
from numba_hopper.kernels.common import strided, validation
from numba_hopper.kernels.common.aliases import Int, TensorMapParameter
from numba_hopper.kernels.common.constants import LOG2_E
from numba_hopper.ops import Job, StridedView, View

MAX_LENGTH = 2**30
_MIN_SCALE = 2.0**-100

type Scales = tuple[np.float32, np.float64]
"""`scale * log2(e)` for the main loop, and for the fallback."""


class Stages(Record):
    """A circular buffer of tiles, and the pipeline that passes them from the producer to the consumers."""

    tiles: smem.Tiles
    pipe: pipeline.Pipeline

    def load(self, source: TensorMapParameter, coords: tuple[Int, ...]) -> None:
        """Acquire the next stage, and start a TMA load into it."""
        tma.load(self.tiles[self.pipe.acquire()], source, coords, self.pipe)
        self.pipe.commit()

    def wait(self) -> smem.Tile:
        """Wait until the next stage is full, and return its tile."""
        return self.tiles[self.pipe.wait()]


def check_operands(q: View, k: View, v: View, head_dims: tuple[int, ...]) -> None:
    """Raise `Invalid` if the arrays are incompatible, or their head dimension is not in `head_dims`."""
    shapes = f"q is {q.shape}, k is {k.shape} and v is {v.shape}"
    if not q.ndim == k.ndim == v.ndim == 4:
        raise Invalid(f"{shapes}, but their axes must be (batch, heads, length, dim)")
    if k.shape != v.shape or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        raise Invalid(f"{shapes}, but k and v must have one shape, with the batch and the dim of q")
    if q.shape[1] % k.shape[1] if k.shape[1] else q.shape[1]:
        raise Invalid(
            f"q has {q.shape[1]} heads, which is not a multiple of the {k.shape[1]} heads of k and v; "
            "the axes are (batch, heads, length, dim)"
        )
    if q.shape[3] not in head_dims:
        raise Invalid(f"the head dimension is {q.shape[3]}, but must be one of {head_dims}")
    if not q.dtype == k.dtype == v.dtype or q.dtype not in (bfloat16, np.float16):
        raise Invalid(
            f"q is {q.dtype}, k is {k.dtype} and v is {v.dtype}, but all must be bfloat16, or all float16"
        )
    if max(math.prod(q.shape[:3]), k.shape[2]) > MAX_LENGTH:
        raise Invalid(f"{shapes}, but the limits are 2**30 queries in total, and 2**30 keys per query")


def get_scales(scale: object, head_dim: int) -> Scales:
    """Validate the `scale` argument, and convert it to base 2.

    Below `_MIN_SCALE`, a dot product that overflows to -inf can have a true weight above 0, and the output
    would not show the error. The main loop then gets NaN, which sends every row to the fallback.
    """
    scale = head_dim**-0.5 if scale is None else validation.check_real("scale", scale)
    scale_log2 = np.float64(scale * LOG2_E)
    return np.float32(np.nan if 0 < abs(scale) < _MIN_SCALE else scale_log2), scale_log2


def make_tensor_map(array: View, token_count: int) -> TensorMap:
    """Return a tensor map whose box holds `token_count` tokens of one head."""
    return TensorMap(array, (1, 1, token_count, 64), swizzle=128)


def as_words(array: View) -> View:
    """Return the array as pairs of elements in `uint32` words, typed so that any strides share a kernel."""
    return StridedView.from_view(array.view(np.uint32))


def align_input(job: Job, array: View) -> View:
    """Return the array, or a contiguous copy if TMA cannot address it."""
    if array.is_tma_compatible:
        return array
    aligned = job.allocate_workspace(array.shape, array.dtype)
    strided.copy(job, aligned, array)
    return aligned


@contextmanager
def align_output(job: Job, array: View) -> Iterator[View]:
    """Yield the array, or if TMA cannot address it, a workspace that is copied to it afterwards."""
    if array.is_tma_compatible:
        yield array
    else:
        yield (aligned := job.allocate_workspace(array.shape, array.dtype))
        strided.copy(job, array, aligned)
