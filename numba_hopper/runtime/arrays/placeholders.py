"""Arrays without memory, with which an operation compiles for a GPU that is not present."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from numba_hopper.isa.scalars import DType
from numba_hopper.runtime.arrays.base import Allocate, ArrayLibrary
from numba_hopper.runtime.devices import H100, DeviceLimits
from numba_hopper.runtime.views import HOST, View

_addresses = itertools.count(2**48, 2**44)  # disjoint, so that no two arrays overlap


class Placeholder:
    """A row-major array without memory. An operation on it only compiles its kernels into the disk cache.

    Index it, or use `T`, for a view with other strides.

    Args:
        shape: The size of each axis.
        dtype: The type of the elements.
        device: The GPU to plan and compile for.
    """

    def __init__(self, shape: Sequence[int], dtype: DTypeLike, device: DeviceLimits = H100) -> None:
        self.view = View.create(next(_addresses), tuple(shape), np.dtype(dtype), HOST, None)
        self.device = device

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return self.view.shape

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self.view.dtype

    @property
    def T(self) -> "Placeholder":
        """The view with its axes reversed."""
        return self._with_view(self.view.T)

    def transpose(self, *axes: int) -> "Placeholder":
        """Return the view with its axes in another order."""
        return self._with_view(self.view.transpose(*axes))

    def __getitem__(self, index: object) -> "Placeholder":
        return self._with_view(self.view[index])

    def _with_view(self, view: View) -> "Placeholder":
        derived = object.__new__(Placeholder)
        derived.view, derived.device = view, self.device
        return derived


class PlaceholderLibrary(ArrayLibrary):
    """Only `nh.ops` knows this adapter's arrays: anything else would access their addresses."""

    def __init__(self, device: DeviceLimits) -> None:
        self.device = device

    def inspect(self, array: Placeholder) -> tuple[Hashable, int]:
        view = array.view
        return (view.dtype, view.shape, view.strides, array.device), view.address

    def get_view(self, name: str, array: Placeholder) -> View:
        return replace(array.view, name=name)

    def make_allocator(self, shape: tuple[int, ...], dtype: DType, device: int) -> Allocate:
        return lambda handle, stream: Placeholder(shape, dtype, self.device)
