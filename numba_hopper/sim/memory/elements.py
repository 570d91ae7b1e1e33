"""Array elements that are not one machine word: complex numbers, structs, strings and times.

Each is loaded and stored as its aligned parts, as compiled code does, so a race is found per field.
"""

import ctypes
import functools
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from numba_hopper.isa.scalars import DType
from numba_hopper.sim.core.errors import Uncompilable, Unmodelled
from numba_hopper.sim.core.numbers import COMPLEX_TYPES, NUMBER_TYPES, KernelValue, Undefined, unbox
from numba_hopper.sim.memory.arrays import Array, ElementType, Pointer
from numba_hopper.sim.sanitizer.symbolization import MemoryReference


class _ElementClass(type):
    def __repr__(cls) -> str:
        return str(getattr(cls, "dtype", cls.__name__))


class Opaque(metaclass=_ElementClass):
    """The base of the types whose values are host objects: `str`, `bytes` and NumPy's times."""

    dtype: ClassVar[DType]
    itemsize: ClassVar[int]
    kind: ClassVar[str]


class Struct(MemoryReference, metaclass=_ElementClass):
    """A reference to an element of a structured array. Each structured dtype has a subclass."""

    __slots__ = ("_pointer",)
    _pointer: Pointer
    _dtype: ClassVar[Any]
    buffer = property(lambda self: self._pointer.buffer)
    addr = property(lambda self: self._pointer.addr)
    space = property(lambda self: self._pointer.space)

    def __init__(self, pointer: Pointer) -> None:
        object.__setattr__(self, "_pointer", pointer)

    def _get_field(self, key: KernelValue) -> Array:
        """Return a field as an array, which has no axes unless the field is itself an array."""
        names = self._dtype.names
        name = key if isinstance(key, str) else names[operator.index(key)]
        return CompositeArray(self._pointer, ()).get_field(name)

    def __getitem__(self, key: KernelValue) -> KernelValue:
        field = self._get_field(key)
        return field if field.extents else field[()]

    def __setitem__(self, key: KernelValue, value: KernelValue) -> None:
        self._get_field(key)[()] = value

    def __getattribute__(self, name: str) -> KernelValue:
        is_field = (
            name in type(self)._dtype.names
        )  # which may be called `name` or `kind`, as class attributes are
        return self[name] if is_field else object.__getattribute__(self, name)

    __setattr__ = __setitem__

    def __len__(self) -> int:
        return len(self._dtype.names)

    def __repr__(self) -> str:
        return repr(CompositeArray(self._pointer, ()).as_numpy()[()])


@functools.cache
def get_element_type(dtype: DType) -> ElementType:
    """Return the simulated type for any dtype that Numba supports."""
    if number_type := NUMBER_TYPES.get(dtype) or COMPLEX_TYPES.get(dtype):
        return number_type
    members = {"dtype": dtype, "itemsize": dtype.itemsize, "kind": dtype.kind, "name": str(dtype)}
    if dtype.names is not None:
        return _ElementClass("Struct", (Struct,), {**members, "_dtype": dtype, "__slots__": ()})
    if dtype.kind in "SUMm" and dtype.isnative:
        return _ElementClass("Opaque", (Opaque,), members)
    raise Unmodelled(f"values of type {dtype}")


def make_array(
    first: Pointer,
    extents: tuple[int, ...],
    byte_strides: tuple[int, ...] | None = None,
    alignment: int | None = None,
) -> Array:
    """Return an `Array` of aligned machine words, or else a `CompositeArray`."""
    size = first.dtype.itemsize
    is_plain = first.dtype.dtype in NUMBER_TYPES and not any(
        offset % size for offset in (first.addr, *(byte_strides or ()))
    )
    return (Array if is_plain else CompositeArray)(first, extents, byte_strides, alignment)


def view_record(record: np.void) -> np.ndarray[Any, Any]:
    """Return an array of one element that shares the memory of `record`."""
    address = np.frombuffer(record, np.uint8).ctypes.data
    return np.frombuffer((ctypes.c_uint8 * record.itemsize).from_address(address), record.dtype)


def _read_bytes(pointer: Pointer) -> bytes:
    addresses = range(pointer.addr, pointer.addr + pointer.dtype.itemsize)
    return b"".join([bytes(pointer.buffer.read(address, 1)) for address in addresses])


def _write_bytes(pointer: Pointer, data: bytes) -> None:
    for offset in range(len(data)):
        pointer.buffer.write(pointer.addr + offset, data[offset : offset + 1])


def _get_components(pointer: Pointer) -> Array:
    return make_array(Pointer(pointer.buffer, pointer.addr, pointer.dtype.component, pointer.space), (2,))  # type: ignore[attr-defined]


def _load(pointer: Pointer) -> KernelValue:
    element_type: Any = pointer.dtype
    if issubclass(element_type, Struct):
        return element_type(pointer)
    if issubclass(element_type, Opaque):
        value = np.frombuffer(_read_bytes(pointer), element_type.dtype)[0]
        return value.item() if element_type.kind in "SU" else value
    if element_type.kind != "c":  # a field of a packed struct
        return element_type.box(element_type.unpack(_read_bytes(pointer), 0)[0])
    real, imag = _get_components(pointer)
    return real + imag if Undefined in (type(real), type(imag)) else element_type.box(complex(real.v, imag.v))


def _store(pointer: Pointer, value: KernelValue) -> None:
    element_type: Any = pointer.dtype
    if issubclass(element_type, Struct):
        if not isinstance(value, Struct):
            raise Uncompilable(f"the value is {value!r}, but must be a record of {element_type}")
        for name in element_type.dtype.names:
            element_type(pointer)[name] = value[name]
    elif issubclass(element_type, Opaque):
        _write_bytes(pointer, np.array(value, element_type.dtype).tobytes())
    elif element_type.kind != "c":
        _write_bytes(pointer, element_type.pack(element_type.fit(unbox(value))))
    else:
        number, components = element_type(value), _get_components(pointer)
        components[0], components[1] = number.real, number.imag


class CompositeArray(Array):
    """An array whose elements are not aligned machine words. The fields of a struct are attributes."""

    __slots__ = ()

    def _make_view(self, *geometry: Any) -> Array:
        return make_array(*geometry)

    def get_field(self, name: str) -> Array:
        """Return one field of every element."""
        fields: Any = self.dtype.dtype.fields or {}
        if name not in fields:
            raise Uncompilable(f"a record of {self.dtype} has no field {name!r}")
        dtype, offset = fields[name][:2]
        first = Pointer(self.buffer, self.addr + offset, get_element_type(dtype.base), self.space)
        inner = Array(first, dtype.shape)
        return make_array(first, self.extents + inner.extents, self.byte_strides + inner.byte_strides)

    def _get_component(self, index: int) -> Array:
        first = _get_components(self.base_pointer).base_pointer + index
        return make_array(first, self.extents, self.byte_strides)

    def __getattribute__(self, name: str) -> Any:
        get: Callable[[str], Any] = super().__getattribute__
        if name in _ARRAY_STATE:
            return get(name)
        if name in (get("dtype").dtype.names or ()):
            return get("get_field")(name)
        if name in ("real", "imag") and get("dtype").kind == "c":
            return get("_get_component")(int(name == "imag"))
        return get(name)

    def __getitem__(self, index: KernelValue) -> KernelValue:
        if isinstance(index, str):
            return self.get_field(index)
        if (address := self.get_element_address(index)) is None:
            return self._slice(index)
        return _load(Pointer(self.buffer, address, self.dtype, self.space))

    def __setitem__(self, index: KernelValue, value: KernelValue) -> None:
        if isinstance(index, str):
            self.get_field(index)[...] = value
        elif (address := self.get_element_address(index)) is None:
            self._assign_slice(index, value)
        else:
            _store(Pointer(self.buffer, address, self.dtype, self.space), value)


_ARRAY_STATE = frozenset((*Array.__slots__, "shape", "size", "ndim", "itemsize", "strides"))
