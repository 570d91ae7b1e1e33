"""`TensorMap`: the description of an array that TMA reads, a `CUtensorMap`."""

import ctypes
import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, Literal, NamedTuple, NoReturn, Self

import numpy as np

from numba_hopper.errors import Invalid, LaunchError
from numba_hopper.layout.im2col import Window
from numba_hopper.layout.tensor_maps import MapLayout, check_memory
from numba_hopper.runtime import (
    arrays,
    backends,
    driver,
    missing_compiler,
    retention,
    staging,
    streams,
    write_analysis,
)
from numba_hopper.runtime.arrays import Array, ArrayLibrary
from numba_hopper.runtime.error_context import error_context
from numba_hopper.runtime.tensor_map_encoding import FLOAT_TYPES, make_encoder
from numba_hopper.runtime.views import View


class TensorMapSpec(NamedTuple):
    """The arguments of a `TensorMap` other than its array, for `nh.launcher(kernel, tensor_maps=...)`."""

    box: int | tuple[int, ...]
    swizzle: int | None = None
    fill: Literal["zero", "nan"] = "zero"

    def make_tensor_map(self, array: Array) -> "TensorMap":
        """Return such a map of `array`."""
        return TensorMap(array, self.box, self.swizzle, fill=self.fill)


class TensorMap:
    """An array cut into boxes, for `tma.load` and `tma.store`. Pass it to a kernel as an argument.

    It is immutable, keeps its array alive, and needs no driver until a GPU launch. In a kernel it has
    the constants `dtype`, `box`, `swizzle` and `nbytes` (of a box).

    Args:
        array: A torch, CuPy, Numba, DLPack or NumPy array of 1 to 5 axes. Its last axis is contiguous; its
            start and its other strides are multiples of 16 bytes. A host array is copied to the GPU
            and back at each launch. If it is empty, loads give `fill` and stores do nothing.
        box: The shape that one copy moves, up to 256 a side. A row is a multiple of 16 bytes.
        swizzle: None, or 32, 64 or 128: the bytes in a box's row, and the swizzle of the tiles it fills.
        fill: What a load gives for elements outside the array: "zero", or "nan" for floats.
    """

    array: Array
    """The array that it maps."""
    view: View
    layout: MapLayout
    fill: Literal["zero", "nan"]
    window: Window | None = None  # of an im2col map

    def __init__(
        self,
        array: Array,
        box: int | tuple[int, ...],
        swizzle: int | None = None,
        *,
        fill: Literal["zero", "nan"] = "zero",
    ) -> None:
        with error_context("nh.TensorMap"):
            view = arrays.get_view("array", array)
            self._initialize(array, view, MapLayout.create(view.shape, view.dtype, box, swizzle), fill)

    def _initialize(self, array: Array, view: View, layout: MapLayout, fill: str) -> None:
        if not layout.empty or layout.im2col_rank:
            check_memory(view.address, view.shape, view.strides, view.dtype)
        if fill != "zero" and (fill != "nan" or view.dtype.name not in FLOAT_TYPES):
            raise Invalid(f"fill is {fill!r}, but must be 'zero', or 'nan' for floats of 16 bits or more")
        self.__dict__.update(array=array, view=view, layout=layout, fill=fill)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the array's elements."""
        return self.layout.dtype

    @property
    def box(self) -> tuple[int, ...]:
        """The shape that one copy moves."""
        return self.layout.box

    @property
    def swizzle(self) -> int | None:
        """The swizzle of the tiles that it fills."""
        return self.layout.swizzle

    @property
    def nbytes(self) -> int:
        """The bytes in a box."""
        return self.layout.nbytes

    def as_load_only(self) -> Self:
        """Return the same map, typed as if its rows did not end on 16-byte boundaries.

        A kernel cannot store to it, and compiles once for arrays of any row length.
        """
        load_only = self.rebind(self.array)
        vars(load_only).update(layout=replace(self.layout, ragged=True))
        return load_only

    def __repr__(self) -> str:
        array = f"{self.dtype}{list(self.view.shape)}"
        return f"{type(self).__name__}({array}, box={self.box}, swizzle={self.swizzle})"

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a TensorMap cannot change; make a new one")

    def __reduce__(self) -> NoReturn:
        raise LaunchError(
            "a TensorMap holds an address, so it cannot go to another process; send the "
            "array and map it there"
        )

    @property
    def _numba_type_(self) -> Any:
        return _get_numba_type(self.layout)

    @property
    def library(self) -> ArrayLibrary:
        """The adapter for its array."""
        return arrays.get_library("array", self.array)

    @functools.cached_property
    def launch_key(self) -> Hashable:
        """Every property of the map that a prepared launch depends on."""
        library, view = self.library, self.view
        has_own_stream = library.get_own_stream(library.import_array("array", self.array)) is not None
        return _get_numba_type(self.layout), library, view.device, view.writeable, has_own_stream

    @functools.cached_property
    def encoded(self) -> bytes:
        """The `CUtensorMap` of an array on the GPU."""
        return self.get_encoder()(self.view.address)

    def get_encoder(self) -> Callable[[int], bytes]:
        """Return a function from an address to the `CUtensorMap` of such an array there."""
        return make_encoder(self.view.shape, self.view.strides, self.layout, self.fill, self.window)

    def rebind(self, array: Array) -> Self:
        """Return the same map over `array`, which has this array's geometry."""
        rebound = object.__new__(type(self))
        vars(rebound).update(
            array=array,
            view=arrays.get_view("array", array),
            layout=self.layout,
            fill=self.fill,
            window=self.window,
        )
        return rebound

    def prepare_parameter(
        self, kernel: Any, parameter_index: int, stream: int, callbacks: list[Callable[[], None]]
    ) -> ctypes.Array[ctypes.c_char]:
        """Return what Numba's standard launch passes. What must follow the launch goes in `callbacks`."""
        if self.layout.empty:
            return ctypes.create_string_buffer(self.encoded)
        view, library = self.view, self.library
        is_written = (library.tracks_writes or not view.writeable) and (
            parameter_index in write_analysis.get_written_parameters(kernel)
        )
        with error_context("nh.TensorMap"):
            array = library.import_array("array", self.array)
            if is_written:
                view.check_writeable()
        if not view.on_gpu:
            view, copy_back = staging.copy_to_gpu(view, stream, driver.get_current_device())
            callbacks.append(copy_back)
        elif not streams.is_capturing(stream):
            streams.add_dependency(library.make_stream_getter(view.device)(array), stream, view.device)
            callbacks.append(functools.partial(self._protect_array, array, stream))
        if is_written:
            callbacks.append(functools.partial(library.mark_written, array, stream))
        return ctypes.create_string_buffer(self.get_encoder()(view.address))

    def _protect_array(self, array: Array, stream: int) -> None:
        """After a launch on `stream`, keep the array's own stream and its allocator from overtaking it."""
        library, device = self.library, self.view.device
        if (own_stream := library.get_own_stream(array)) is not None:
            streams.add_dependency(stream, streams.get_handle(own_stream), device)
        if not library.prevent_reuse([array], stream, stream, device):
            retention.retain_until_complete([(self.view.owner, self.view.nbytes)], stream, device)


@functools.cache
def _get_numba_type(layout: MapLayout) -> Any:
    if not backends.can_lower():
        missing_compiler.refuse_compilation()
    from numba_hopper.lowering.types import TensorMapType

    return TensorMapType(layout)
