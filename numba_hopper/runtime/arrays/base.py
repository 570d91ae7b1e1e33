"""The interface that hides the differences between array libraries."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from numba_hopper.isa.scalars import DType
from numba_hopper.runtime.streams import DEFAULT_STREAM, Stream
from numba_hopper.runtime.views import View

type Array = Any
"""An array of torch, CuPy, Numba, JAX or NumPy, or any object with DLPack or the CUDA Array Interface."""

type Allocate = Callable[[int, Stream | None], Array]
"""Makes an array for work on a stream. It gets the handle, and the stream unless it is the current one."""


class ArrayLibrary:
    """An adapter for one class of arrays. All methods but `import_array` take what that one returned."""

    needs_import = False
    """Whether `import_array` returns another object."""

    tracks_writes = False
    """Whether `mark_written` does anything."""

    def import_array(self, name: str, array: Array) -> Array:
        """Return the array in the form that this adapter works with, once for each call."""
        return array

    def export_result(self, array: Array, stream: int) -> Array:
        """Return the object that the user receives for a new result, which is being written on `stream`."""
        return array

    def inspect(self, array: Array) -> tuple[Hashable, int]:
        """Return every property of the array that a plan depends on, and its address."""
        raise NotImplementedError

    def get_address(self, array: Array) -> int:
        """Return the address of the first element."""
        return self.inspect(array)[1]

    def get_view(self, name: str, array: Array) -> View:
        """Return the array's memory. Raises `Invalid` if that memory does not hold the array's values."""
        raise NotImplementedError

    def make_allocator(self, shape: tuple[int, ...], dtype: DType, device: int) -> Allocate:
        """Return a function that allocates a row-major array of this library."""
        raise NotImplementedError

    def make_stream_getter(self, device: int) -> Callable[[Array], int]:
        """Return a function from an array on `device` to the stream on which its library would use it."""
        return lambda array: DEFAULT_STREAM

    def get_own_stream(self, array: Array) -> Stream | None:
        """Return the stream that the array itself names, which a consumer must wait for, or None."""
        return None

    def prevent_reuse(
        self, arrays: Sequence[Array], stream: int, requested: Stream | None, device: int
    ) -> bool:
        """Keep the allocator from reusing the arrays' memory under the work now on `stream`.

        Return False if the library cannot, so that the caller must keep the arrays alive. `requested` is
        the user's `stream=`. Without one, the arrays' own streams already wait for that work.
        """
        return True

    def mark_written(self, array: Array, stream: int) -> None:
        """Tell the library that work on `stream` modifies the array."""
