"""`View`: strided memory of any array library, on the host or on a GPU."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numba_hopper.errors import Invalid
from numba_hopper.layout.tensor_maps import check_memory

HOST = -1  # the `device` of an array in host memory


@dataclass(frozen=True, eq=False)
class View:
    """The geometry of an array, whichever library it came from.

    Attributes:
        address: Of the first element.
        shape: The size of each axis.
        strides: In bytes.
        dtype: The type of the elements.
        device: The index of the GPU that holds it, or -1 for host memory.
        owner: An object that keeps the memory alive.
        name: What error messages call it.
        writeable: False if its library forbids writes to it.
    """

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    device: int
    owner: Any
    name: str = "array"
    writeable: bool = True

    @classmethod
    def create(
        cls,
        address: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        device: int,
        owner: Any,
        name: str = "array",
    ) -> "View":
        """Return a row-major view."""
        strides = tuple(dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(address, shape, strides, dtype, device, owner, name)

    def __repr__(self) -> str:
        return f"an array of {self.dtype} and shape {self.shape}"

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes in its elements."""
        return self.size * self.dtype.itemsize

    @property
    def on_gpu(self) -> bool:
        """Whether it is in GPU memory."""
        return self.device != HOST

    @property
    def order(self) -> str:
        """ "C" or "F" if it is contiguous in that order, else "A"."""
        flags = self.as_numpy().flags
        return "C" if flags.c_contiguous else "F" if flags.f_contiguous else "A"

    @property
    def T(self) -> "View":
        """The view with its axes reversed."""
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def __getitem__(self, index: Any) -> "View":
        """Slice as NumPy does. Only integers, slices, None and ... are allowed."""
        parts = index if isinstance(index, tuple) else (index,)
        return self._derive(lambda array: array[parts if ... in parts else (*parts, ...)])

    def transpose(self, *axes: int) -> "View":
        """The view with its axes in another order."""
        return self._derive(lambda array: array.transpose(axes))

    def broadcast_to(self, shape: tuple[int, ...]) -> "View":
        """The view repeated along new axes, and those of size 1."""
        return self._derive(lambda array: np.broadcast_to(array, shape))

    def view(self, dtype: Any) -> "View":
        """The same bytes as another type."""
        return self._derive(lambda array: array.view(dtype))

    def reshape(self, *shape: int) -> "View | None":
        """The same elements in another shape, or None if that takes a copy."""
        try:
            return self._derive(lambda array: array.reshape(shape, copy=False))
        except ValueError:
            return None

    def _derive(self, change: Callable[[NDArray[Any]], NDArray[Any]]) -> "View":
        before = self.as_numpy()
        after = change(before)
        address = self.address + after.ctypes.data - before.ctypes.data
        return View(
            address,
            after.shape,
            after.strides,
            after.dtype,
            self.device,
            self.owner,
            self.name,
            self.writeable,
        )

    @property
    def is_tma_compatible(self) -> bool:
        """Whether a tensor map can describe it."""
        try:
            check_memory(self.address, self.shape, self.strides, self.dtype)
        except Invalid:
            return False
        return True

    def get_address_range(self) -> tuple[int, int]:
        """Return the lowest address in it, and the one just past its highest element."""
        if 0 in self.shape:
            return self.address, self.address
        extents = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(min(extent, 0) for extent in extents), sum(max(extent, 0) for extent in extents)
        return self.address + low, self.address + high + self.dtype.itemsize

    def as_numpy(self) -> NDArray[Any]:
        """A NumPy array at the same address. For GPU memory it is only good for geometry."""
        interface = {
            "version": 3,
            "data": (self.address or 256, False),  # an empty array may have no address, which NumPy refuses
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.dtype.itemsize}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner)).view(self.dtype)

    def has_same_layout(self, other: "View") -> bool:
        """Whether the two views differ at most in their addresses."""
        return (self.shape, self.strides, self.dtype) == (other.shape, other.strides, other.dtype)

    def check_writeable(self) -> None:
        """Raise `Invalid` if it is read-only."""
        if not self.writeable:
            raise Invalid(f"{self.name} is read-only, but the kernel writes it; pass a writeable array")

    def overlaps(self, other: "View") -> bool:
        """Whether the two views have a byte in common."""
        return bool(np.shares_memory(self.as_numpy(), other.as_numpy()))

    def overlaps_itself(self) -> bool:
        """Whether two of its elements may share memory, as in a broadcast."""
        extent = self.dtype.itemsize
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride < extent:
                return self.size > 0
            extent += (size - 1) * stride
        return False


class StridedView(View):
    """A view that a kernel takes as having any strides, so that one compiled form serves all."""

    @classmethod
    def from_view(cls, view: View) -> "StridedView":
        """Return the same memory as a `StridedView`."""
        return cls(**vars(view))

    @property
    def order(self) -> str:
        """Always "A"."""
        return "A"
