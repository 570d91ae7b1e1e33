"""The simulated kernel's arrays, pointers and tensor maps."""

import itertools
import math
import operator
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from numba_hopper.errors import Invalid
from numba_hopper.isa import hints
from numba_hopper.isa.arguments import Space
from numba_hopper.layout.tensor_maps import NO_SHAPE_MESSAGE, MapLayout
from numba_hopper.sim.core.errors import USER_BUILTINS, Uncompilable, Unmodelled
from numba_hopper.sim.core.numbers import (
    Int32,
    Int64,
    KernelValue,
    Number,
    NumberType,
    Undefined,
    get_dtype_number_type,
    get_number_type,
    unbox,
)
from numba_hopper.sim.core.threads import current
from numba_hopper.sim.memory.buffers import Buffer
from numba_hopper.sim.memory.shared_memory import get_remote_buffer
from numba_hopper.sim.memory.undefined_values import defer_uninitialized_read, store_undefined
from numba_hopper.sim.sanitizer.accesses import READ, WRITE, AccessMode
from numba_hopper.sim.sanitizer.symbolization import MemoryReference, symbolize

type ElementType = Any  # a `NumberType`, or a class of `elements`

_CACHE_MIN_LOADS = 8  # since the last store, before a `SharedArray` caches reads
_CACHE_MAX_ENTRIES = 2**16

_get_frame = sys._getframe


def require_number_type(dtype: KernelValue) -> NumberType:
    """Return the type that a kernel's `dtype` argument names."""
    if isinstance(dtype, type) and issubclass(dtype, Number):
        return dtype
    raise Uncompilable(f"dtype is {dtype!r}, but must be a constant number type, such as np.float32")


class Pointer(MemoryReference):
    """An address in an allocation. `addr` is the address as a Python integer."""

    __slots__ = ("addr", "buffer", "dtype", "space")

    def __init__(self, buffer: Buffer, address: int, dtype: NumberType, space: Space) -> None:
        self.buffer = buffer
        self.addr = address
        self.dtype = dtype
        self.space = space

    @property
    def address(self) -> KernelValue:
        """The byte address within its state space. A remote one has the rank in its high bits."""
        return Int64.box(self.addr | self.buffer.block.rank << 24 if self.space == "remote" else self.addr)

    def view(self, dtype: KernelValue) -> "Pointer":
        """Return the same address, as a pointer to `dtype`."""
        return Pointer(self.buffer, self.addr, require_number_type(dtype), self.space)

    def map_to_rank(self, rank: int) -> "Pointer":
        """Return the corresponding address in the block of the cluster with `rank`, like `mapa`."""
        return Pointer(get_remote_buffer(self.buffer, rank), self.addr, self.dtype, "remote")

    def __add__(self, count: KernelValue) -> "Pointer":
        offset = count if type(count) is int else count.v if type(count) is Int64 else operator.index(count)
        return Pointer(self.buffer, self.addr + offset * self.dtype.itemsize, self.dtype, self.space)

    def __sub__(self, count: KernelValue) -> "Pointer":
        return self + -operator.index(count)

    def __getitem__(self, index: KernelValue) -> KernelValue:
        buffer, size = self.buffer, self.dtype.itemsize
        address = self.addr + size * (index if type(index) is int else operator.index(index))
        if address % size or not buffer.start <= address <= buffer.stop - size:
            buffer.check(address, size, size)
        return buffer.load(address, self.dtype)

    def __setitem__(self, index: KernelValue, value: KernelValue) -> None:
        buffer, number_type = self.buffer, self.dtype
        size = number_type.itemsize
        address = self.addr + size * (index if type(index) is int else operator.index(index))
        if address % size or not buffer.start <= address <= buffer.stop - size:
            buffer.check(address, size, size)
        if type(value) is number_type:
            buffer.write(address, number_type.pack(value.v))
            return
        if type(value) is Undefined:
            store_undefined(buffer, address, size, value)
            return
        if number_type.kind not in "fc" and get_number_type(value).kind == "f":
            raise Uncompilable(
                f"the value is {get_number_type(value)}, but must be an integer ({number_type}); "
                "use int() for its value or ptx.bitcast() for its bits"
            )
        buffer.write(address, number_type.pack(number_type.fit(unbox(value))))

    def read(self, count: int = 1, mode: AccessMode = READ) -> tuple[Any, ...]:
        """Load `count` Python numbers in one access, which must be aligned to its total size."""
        size, unpack = self.dtype.itemsize, self.dtype.unpack
        self.buffer.check(self.addr, count * size, count * size, f"this {count * size}-byte load")
        data = self.buffer.read(self.addr, count * size, mode)
        return tuple([unpack(data, offset)[0] for offset in range(0, count * size, size)])

    def write(self, values: Any, mode: AccessMode = WRITE) -> None:
        """Store a Python number of its type, or a tuple of them, in one aligned access."""
        data = pack_values(self.dtype, values)
        self.buffer.check(self.addr, len(data), len(data), f"this {len(data)}-byte store")
        self.buffer.write(self.addr, data, mode)

    def __repr__(self) -> str:
        return f"<{self.space} pointer to {self.dtype} at {self.addr:#x}>"


def pack_values(number_type: NumberType, values: Any) -> bytes:
    """Return the bytes of a Python number of type `kind`, or of a tuple of them."""
    return b"".join(map(number_type.pack, values)) if type(values) is tuple else number_type.pack(values)


class Array(MemoryReference):
    """A strided array. Only an entire statically sized array has an `alignment` and a constant shape."""

    __slots__ = ("addr", "alignment", "buffer", "byte_strides", "dtype", "extents", "space")

    def __init__(
        self,
        first: Pointer,
        extents: tuple[int, ...],
        byte_strides: tuple[int, ...] | None = None,
        alignment: int | None = None,
    ) -> None:
        self.buffer, self.addr, self.dtype, self.space = first.buffer, first.addr, first.dtype, first.space
        self.extents = extents
        self.byte_strides = (
            _get_contiguous_strides(extents, first.dtype.itemsize) if byte_strides is None else byte_strides
        )
        self.alignment = alignment

    @property
    def base_pointer(self) -> Pointer:
        """A pointer to its first element."""
        return Pointer(self.buffer, self.addr, self.dtype, self.space)

    def _make_view(self, *geometry: Any) -> "Array":
        return Array(*geometry)

    def _box_extent(self, value: int) -> KernelValue:
        return value if self.alignment else Int64.box(value)

    @property
    def shape(self) -> tuple[KernelValue, ...]:
        return tuple(map(self._box_extent, self.extents))

    @property
    def strides(self) -> tuple[KernelValue, ...]:
        return tuple(map(Int64.box, self.byte_strides))

    @property
    def size(self) -> KernelValue:
        return self._box_extent(math.prod(self.extents))

    @property
    def ndim(self) -> int:
        return len(self.extents)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> KernelValue:
        return self.size * self.itemsize

    @property
    def T(self) -> "Array":
        return self.transpose()

    def transpose(self, *axes: KernelValue) -> "Array":
        """Return the same elements with the axes in another order, by default reversed."""
        order = (axes[0] if isinstance(axes[0], tuple) else axes) if axes else range(self.ndim)[::-1]
        geometry = (tuple(sizes[axis] for axis in order) for sizes in (self.extents, self.byte_strides))
        return self._make_view(self.base_pointer, *geometry)

    @property
    def real(self) -> "Array":
        return self

    @property
    def flat(self) -> "FlatIterator":
        return FlatIterator(self)

    def item(self) -> KernelValue:
        """Return the only element."""
        return self.reshape(1)[0]

    def __len__(self) -> int:
        return self.extents[0]

    def __iter__(self) -> Iterator[KernelValue]:
        for i in range(self.extents[0]):
            yield self[i]

    def _require_contiguous(self, to: str) -> None:
        contiguous = _get_contiguous_strides(self.extents, self.itemsize)
        if any(
            size > 1 and a != b
            for size, a, b in zip(self.extents, self.byte_strides, contiguous, strict=True)
        ):
            raise Uncompilable(f"only a contiguous array can be {to}")

    def view(self, dtype: KernelValue) -> "Array":
        """Return the same bytes as another type, which changes the length of the last axis."""
        first = self.base_pointer.view(dtype)
        size = first.dtype.itemsize
        if first.dtype.kind == "c" and type(self) in (Array, SharedArray):
            raise Unmodelled("a complex view of an array of real numbers")
        if size == self.itemsize:
            return self._make_view(first, self.extents, self.byte_strides)
        self._require_contiguous("viewed as a type of another size")
        length, rest = divmod(self.extents[-1] * self.itemsize, size)
        if rest:
            raise Invalid(f"rows of {self.extents[-1]} {self.dtype} do not make whole elements of {dtype}")
        self.buffer.check(self.addr, 0, size, "this view")
        return self._make_view(first, (*self.extents[:-1], length))

    def reshape(self, *shape: KernelValue) -> "Array":
        """Return the same elements in another shape."""
        self._require_contiguous("reshaped")
        sizes = tuple(map(operator.index, shape[0] if isinstance(shape[0], tuple) else shape))
        total = math.prod(self.extents)
        sizes = tuple(total // max(-math.prod(sizes), 1) if size == -1 else size for size in sizes)
        if math.prod(sizes) != total:
            raise Invalid(f"an array of {self.extents} cannot take the shape {sizes}")
        return self._make_view(self.base_pointer, sizes)

    def ravel(self) -> "Array":
        """Return the same elements along one axis."""
        return self.reshape(-1)

    def fill(self, value: KernelValue) -> None:
        """Set every element."""
        self[...] = value

    def get_element_address(self, index: KernelValue) -> int | None:
        """Return the address of an element, or None if `index` selects more than one."""
        extents = self.extents
        number_type = type(index)
        if number_type is Int64 or number_type is Int32 or number_type is int:
            position = index if number_type is int else index.v
            if len(extents) == 1 and 0 <= position < extents[0]:
                return self.addr + position * self.byte_strides[0]
        elif number_type is tuple and len(index) == 2 == len(extents):
            row, column = index
            if type(row) is Int32 or type(row) is Int64:
                row = row.v
            if type(column) is Int32 or type(column) is Int64:
                column = column.v
            if type(row) is int is type(column) and 0 <= row < extents[0] and 0 <= column < extents[1]:
                row_stride, column_stride = self.byte_strides
                return self.addr + row * row_stride + column * column_stride
        return self._get_general_address(index if isinstance(index, tuple) else (index,))

    def _get_general_address(self, indices: tuple[KernelValue, ...]) -> int | None:
        extents = self.extents
        if len(indices) != len(extents) or not all(
            isinstance(each, Number | int | float) for each in indices
        ):
            return None
        return self.addr + sum(self._get_axis_offset(indices, axis) for axis in range(len(extents)))

    def _get_axis_offset(self, indices: Sequence[KernelValue], axis: int) -> int:
        position, size = operator.index(get_number_type(indices[axis])(indices[axis])), self.extents[axis]
        if not -size <= position < size:
            raise Invalid(
                f"index {indices[0] if len(indices) == 1 else tuple(indices)} is out of bounds for "
                f"{symbolize(self.buffer, value=self)}, whose shape is {self.extents}"
            )
        return position % size * self.byte_strides[axis]

    def pointer(self, indices: Sequence[KernelValue]) -> Pointer:
        """Return the address of an element, which need not exist until it is used."""
        if len(indices) > self.ndim:
            raise Uncompilable(f"the array takes at most {self.ndim} indices, not {len(indices)}")
        address = self.addr
        for index, size, step in zip(
            map(operator.index, indices), self.extents, self.byte_strides, strict=False
        ):
            address += (index + size if index < 0 else index) * step
        return Pointer(self.buffer, address, self.dtype, self.space)

    def _insert_axis(self, indices: list[KernelValue]) -> "Array":
        """Return `self[indices]`, where one of them is None."""
        position = next(position for position, each in enumerate(indices) if each is None)
        axis = position
        if any(each is Ellipsis for each in indices[:position]):
            axis = self.ndim - sum(each is not None for each in indices[position:])
        extents, strides = list(self.extents), list(self.byte_strides)
        extents.insert(axis, 1)
        strides.insert(axis, self.itemsize)
        indices[position] = slice(None)
        return self._make_view(self.base_pointer, tuple(extents), tuple(strides))._slice(tuple(indices))

    def _slice(self, index: KernelValue) -> "Array":
        indices = list(index) if isinstance(index, tuple) else [index]
        if any(isinstance(each, Array) for each in indices):
            raise Unmodelled("indexing with an array")
        if any(each is None for each in indices):
            return self._insert_axis(indices)
        for axis in [axis for axis, each in enumerate(indices) if each is Ellipsis]:
            indices[axis : axis + 1] = [slice(None)] * (self.ndim - len(indices) + 1)
        if len(indices) > self.ndim:
            raise Uncompilable(f"the array takes at most {self.ndim} indices, not {len(indices)}")
        first, extents, byte_strides = self.base_pointer, [], []
        for axis, each in enumerate(indices + [slice(None)] * (self.ndim - len(indices))):
            if isinstance(each, slice):
                chosen = range(*each.indices(self.extents[axis]))
                first.addr += chosen.start * self.byte_strides[axis]
                extents.append(len(chosen))
                byte_strides.append(chosen.step * self.byte_strides[axis])
            else:
                first.addr += self._get_axis_offset(indices, axis)
        return self._make_view(first, tuple(extents), tuple(byte_strides))

    def __getitem__(self, index: KernelValue) -> KernelValue:
        address = self.get_element_address(index)
        if address is None:
            return self._slice(index)
        try:
            return self.buffer.load(address, self.dtype)
        except Invalid as error:
            return defer_uninitialized_read(error)

    def __setitem__(self, index: KernelValue, value: KernelValue) -> None:
        address, number_type = self.get_element_address(index), self.dtype
        if address is None:
            self._assign_slice(index, value)
        elif type(value) is number_type:
            self.buffer.write(address, number_type.pack(value.v))
        elif type(value) is Undefined:
            store_undefined(self.buffer, address, number_type.itemsize, value)
        else:
            self.buffer.write(address, number_type.pack(number_type.fit(unbox(value))))

    def _assign_slice(self, index: KernelValue, value: KernelValue) -> None:
        part = self._slice(index)
        shape = (
            (len(value),) if isinstance(value, tuple) else value.extents if isinstance(value, Array) else ()
        )
        pairs = list(zip(shape[::-1], part.extents[::-1], strict=False))
        if len(shape) > part.ndim or any(size not in (1, extent) for size, extent in pairs):
            raise Invalid(f"values of shape {shape} cannot be assigned to a slice of {part.extents}")
        for position in itertools.product(*map(range, part.extents)):
            source = tuple(map(operator.mod, position[part.ndim - len(shape) :], shape))
            part[position] = (
                value[source] if isinstance(value, Array) else value[source[0]] if shape else value
            )

    def __repr__(self) -> str:
        """Its elements, without counting as an access: for `print` and debuggers."""
        return repr(self.as_numpy())

    def as_numpy(self) -> Any:
        """Return a NumPy view of it, unchecked."""
        offset = self.addr - self.buffer.start if math.prod(self.extents) else 0
        return np.ndarray(self.extents, self.dtype.dtype, self.buffer.raw, offset, self.byte_strides)


class SharedArray(Array):
    """An entire `cuda.shared.array`, shared by all the threads of its block.

    Threads that passed the same barrier share a clock. Once one thread's read of an element has passed the
    race check, the others are only added to its readers, until the next write to the block's shared memory.
    """

    __slots__ = ("_read_cache",)

    def __init__(self, first: Pointer, extents: tuple[int, ...], alignment: int | None) -> None:
        super().__init__(first, extents, None, alignment)
        self._read_cache: dict[Any, tuple[Any, Any, dict[object, Any]]] = {}

    def __getitem__(self, index: KernelValue) -> KernelValue:
        try:
            known = self._read_cache.get(index) if self._read_cache else None
        except TypeError:
            return self._slice(index)
        if known is not None:
            clock, number, readers = known
            thread, frame = current.thread, _get_frame(1)
            if clock is thread.visible and thread not in readers and frame.f_builtins is USER_BUILTINS:
                readers[thread] = thread, thread.epoch, READ, frame.f_code, frame.f_lasti
                return number
        address = self.get_element_address(index)
        if address is None:
            return self._slice(index)
        buffer: Any = self.buffer
        buffer.shadow.loads_since_store += 1
        repeats = current.thread.repeated_read_count  # a repeated read may let other threads run
        try:
            number = buffer.load(address, self.dtype)
        except Invalid as error:
            return defer_uninitialized_read(error)
        if buffer.shadow.loads_since_store < _CACHE_MIN_LOADS:
            return number
        if repeats == current.thread.repeated_read_count and (
            readers := buffer.get_shared_readers(address, self.dtype.itemsize)
        ):
            if len(self._read_cache) > _CACHE_MAX_ENTRIES:
                buffer.shadow.invalidate_read_caches()
            if not self._read_cache:
                buffer.shadow.read_caches.append(self._read_cache)
            self._read_cache[index] = current.thread.visible, number, readers
        return number


class FlatIterator:
    """`array.flat`."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def _unravel(self, index: KernelValue) -> tuple[int, ...]:
        if not 0 <= operator.index(index) < len(self):
            raise Invalid(f"index {index} is out of bounds for the .flat of the shape {self._array.extents}")
        return tuple(map(int, np.unravel_index(operator.index(index), self._array.extents)))

    def __len__(self) -> int:
        return math.prod(self._array.extents)

    def __iter__(self) -> Iterator[KernelValue]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: KernelValue) -> KernelValue:
        return self._array[self._unravel(index)]

    def __setitem__(self, index: KernelValue, value: KernelValue) -> None:
        self._array[self._unravel(index)] = value


def _make_unmodelled_property(name: str) -> property:
    def raise_unmodelled(array: Array) -> NoReturn:
        raise Unmodelled(f"an array's .{name}")

    return property(raise_unmodelled)


# Not through `__getattr__`, which would slow down every other attribute.
for _name in set(dir(np.ndarray)) - set(dir(Array)):
    if not _name.startswith("_"):
        setattr(Array, _name, _make_unmodelled_property(_name))


def _get_contiguous_strides(extents: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(extents[axis + 1 :]) for axis in range(len(extents)))


class KernelTensorMap:
    """An `nh.TensorMap` in a kernel. `layout` is the translation of `map_layout`, and `source` the host
    object.
    """

    layout: Any

    def __init__(self, array: Array, map_layout: MapLayout, fill: str, source: Any) -> None:
        self.source = source
        self.array = array
        self.map_layout = map_layout
        self.fill = fill
        self.dtype = get_dtype_number_type(map_layout.dtype)
        self.box, self.swizzle, self.nbytes = map_layout.box, map_layout.swizzle, map_layout.nbytes

    @property
    def shape(self) -> NoReturn:
        raise Uncompilable(NO_SHAPE_MESSAGE)

    def __getitem__(self, *index_and_value: KernelValue) -> NoReturn:
        raise Uncompilable(hints.INDEXED_TENSOR_MAP)

    size, __setitem__ = shape, __getitem__
