"""The elementwise operation that is fused into the epilogue: the scales, then the user's function."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple, Protocol

import numpy as np

from numba_hopper import Record, device_function, unroll, wgmma
from numba_hopper.kernels.common.aliases import Array, Float32, Int
from numba_hopper.kernels.gemm.tile_scheduler import WorkTile

type ElementFunction = Callable[..., Float32]
type Scale = tuple[Any, ...]
"""`()`, `(number,)` or `(1, array)`. A kernel tells the three apart by their length, which is a constant."""


class AccumulatorOp(Protocol):
    """The interface of the operation that an epilogue applies before it stores."""

    def apply(self, acc: wgmma.Accumulator, work: WorkTile, row: Int, column_offset: Int = 0) -> None:
        """Update `acc` in place. It starts at `row` of the result, and at `column_offset` within the tile."""


class EpilogueOp(Record):
    """An `AccumulatorOp` that calls `function(value, row, column, extras)` once per element of the result."""

    function: ElementFunction | None
    extras: Any

    def apply(self, acc: wgmma.Accumulator, work: WorkTile, row: Int, column_offset: Int = 0) -> None:
        """Update `acc` in place. It starts at `row` of the result, and at `column_offset` within the tile."""
        if self.function is not None:
            # The casts through uint32 remove Numba's handling of negative indices from `function`.
            first_row = np.int64(np.uint32(row + acc.row(0)))
            first_column = np.int64(np.uint32(work.column + column_offset + acc.column(0)))
            if row + 64 <= work.m and column_offset + acc.columns <= work.width:
                for i in unroll(len(acc)):
                    acc[i] = self._call(
                        acc[i], first_row + (i & 2) * 4, first_column + (i >> 2) * 8 + (i & 1)
                    )
            else:
                valid_rows = np.int32(work.m - first_row)
                valid_columns = np.int32(work.width - column_offset - acc.column(0))
                if valid_rows > 0 and valid_columns > 0:
                    # Element 0 is peeled, so that the predicated elements can reuse its loads.
                    acc[0] = self._call(acc[0], first_row, first_column)
                    for i in unroll(1, len(acc)):
                        di, dj = (i & 2) * 4, (i >> 2) * 8 + (i & 1)
                        if (di < valid_rows) & (dj < valid_columns):
                            acc[i] = self._call(acc[i], first_row + di, first_column + dj)

    def _call(self, value: Float32, row: Int, column: Int) -> Float32:
        if self.function is None:
            return value
        return np.float32(self.function(value, row, column, self.extras))


class Fusion(NamedTuple):
    """The host-side description of an `EpilogueOp`."""

    row_scale: Scale = ()
    column_scale: Scale = ()
    user_function: ElementFunction | None = None
    user_extras: tuple[Any, ...] = ()

    @property
    def is_identity(self) -> bool:
        """Whether the accumulator is stored unchanged."""
        return not (self.user_function or self.row_scale or self.column_scale)

    @property
    def extras(self) -> tuple[Any, ...]:
        """The `extras` of the `EpilogueOp`."""
        return self.row_scale, self.column_scale, self.user_extras

    def get_function(self, swap_ab: bool) -> ElementFunction | None:
        """Return the `function` of the `EpilogueOp`."""
        return None if self.is_identity else _make_function(self.user_function, swap_ab)


@functools.lru_cache(maxsize=1024)
def _make_function(user_function: ElementFunction | None, swap_ab: bool) -> ElementFunction:
    user = (
        device_function(user_function)
        if isinstance(user_function, FunctionType)
        else user_function or _identity
    )

    @device_function
    def scale_and_call(value: Float32, kernel_row: Int, kernel_column: Int, extras: Any) -> Float32:
        row, column = (kernel_column, kernel_row) if swap_ab else (kernel_row, kernel_column)
        scaled = _apply_scale(_apply_scale(value, extras[0], row), extras[1], column)
        return user(scaled, row, column, *extras[2])

    return scale_and_call


@device_function
def _apply_scale(value: Float32, scale: Scale, index: Int) -> Float32:
    if len(scale) == 0:
        return value
    if len(scale) == 1:
        return value * scale[0]
    return value * _load_scale(scale[1], index)


@device_function
def _load_scale(array: Array, index: Int) -> Float32:
    return array[()] if array.ndim == 0 else array[index]


@device_function
def _identity(value: Float32, row: Int, column: Int) -> Float32:
    return value


def get_python_function(epilogue: Any) -> Any:
    """Return the Python function of an `nh.device_function` or of a Numba device function."""
    return getattr(epilogue, "py_func", None) or getattr(epilogue, "function", epilogue)
