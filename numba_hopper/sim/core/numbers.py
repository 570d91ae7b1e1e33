"""Scalars with the types, rounding and overflow of a compiled kernel.

A Python `int`, `float` or `bool` is a compile-time constant. A run-time value is an instance of a `Number`
subclass, and the class represents its type: `np.float32` in a kernel is `Float32`. `operators` defines their
arithmetic.
"""

import array
import functools
import math
import operator
import struct
from collections.abc import Callable
from typing import Any, ClassVar

import ml_dtypes
import numpy as np

from numba_hopper.errors import Invalid
from numba_hopper.isa import scalars
from numba_hopper.isa.scalars import DType
from numba_hopper.sim.core.errors import Uncompilable, Unmodelled

type KernelValue = Any  # anything that a kernel variable holds: a constant, a `Number`, an array, a tuple...
type PythonNumber = Any  # an `int`, a `float` or a `bool`, as the context's number type implies
type NumberType = type["Number"]

_new = object.__new__
_single = array.array("f", [0])  # storing a float in it rounds to float32
_INT64_LIMIT = 2**63

NUMBER_TYPES: dict[DType, NumberType] = {}


class _NumberClass(type):
    def __repr__(cls) -> str:
        return str(getattr(cls, "dtype", cls.__name__))


class Number(metaclass=_NumberClass):
    """A run-time number. `v` is its value as a Python number, already rounded to its type."""

    __slots__ = ("v",)
    v: PythonNumber

    dtype: ClassVar[DType]
    itemsize: ClassVar[int]
    name: ClassVar[str]
    kind: ClassVar[str]  # NumPy's letter, with "f" for every float
    fit: ClassVar[
        Callable[[PythonNumber], PythonNumber]
    ]  # converts any Python number to a value of this type
    unpack: ClassVar[Callable[[Any, int], tuple[PythonNumber]]]  # reads a value at an offset of a buffer
    pack: ClassVar[Callable[[PythonNumber], bytes]]

    def __new__(cls, value: Any = 0) -> Any:
        if type(value) is cls or type(value) is Undefined:
            return value
        number = _new(cls)
        number.v = cls.fit(value.v if isinstance(value, Number) else unbox(value))
        return number

    @classmethod
    def box(cls, value: PythonNumber) -> Any:
        """Wrap a Python number that is already of this type."""
        number = _new(cls)
        number.v = value
        return number

    def view(self, number_type: NumberType) -> Any:
        """Return the same bits as another type of the same size."""
        if number_type.itemsize != self.itemsize:
            raise Uncompilable(
                f"a {self.name} cannot be viewed as {number_type.name}, which has another size"
            )
        return number_type.box(number_type.unpack(type(self).pack(self.v), 0)[0])

    @property
    def real(self) -> Any:
        return self

    @property
    def imag(self) -> Any:
        return type(self)(0)

    def conjugate(self) -> Any:
        """Return the complex conjugate."""
        return type(self)(self.v.conjugate())

    def bit_count(self) -> Any:
        """Return the number of set bits in the two's complement representation."""
        return type(self)((operator.index(self) % 256**self.itemsize).bit_count())

    def __bool__(self) -> bool:
        return self.v != 0

    def __int__(self) -> int:
        return int(self.v)

    def __float__(self) -> float:
        return float(self.v)

    def __index__(self) -> int:
        if self.kind in "fc":
            raise Uncompilable(
                f"this is a {self.name}, but must be an integer; `/` gives a float, and so does a "
                "variable that mixes signed and unsigned values"
            )
        return int(self.v)

    __hash__ = object.__hash__  # by identity, for `SharedArray`; small integers are interned

    def __repr__(self) -> str:
        return str(self.dtype.type(self.v))

    def __format__(self, spec: str) -> str:
        return format(self.v, spec) if spec else repr(self)


_CONSTANTS = (int, float, complex)


class Undefined(Number):
    """A value that the hardware leaves undefined. Arithmetic propagates it; any other use raises."""

    __slots__ = ("reason",)
    reason: str
    kind = "?"

    def __new__(cls, reason: str) -> Any:
        number = _new(cls)
        number.reason = reason
        return number

    @property
    def v(self) -> Any:
        raise Invalid(f"this uses an undefined value: {self.reason}")

    def __getitem__(self, *index_and_value: Any) -> Any:
        return self.v

    __setitem__ = __len__ = __getitem__
    real = imag = property(lambda self: self)

    def __repr__(self) -> str:
        return "undefined"


class _NaN(float):
    """A NaN that keeps its payload, so that a load and a store preserve its bits."""

    bits: bytes
    dtype: DType


def unbox(value: KernelValue) -> PythonNumber:
    """Return a constant or a `Number` as a Python number."""
    if isinstance(value, Number):
        return value.v
    if isinstance(value, _CONSTANTS):
        return value
    if isinstance(value, np.bool_):  # from a comparison of NumPy's times
        return bool(value)
    raise Uncompilable(f"this is {value!r}, but must be a number")


def get_number_type(value: KernelValue) -> NumberType:
    """Return the type that Numba gives a number."""
    if isinstance(value, Number):
        return type(value)
    if isinstance(value := unbox(value), float | complex):
        return Float64 if isinstance(value, float) else Complex128
    return Bool if type(value) is bool else UInt64 if value >= _INT64_LIMIT else Int64


def _make_integer_methods(dtype: DType) -> dict[str, Any]:
    low, span = int(np.iinfo(dtype).min), 1 << 8 * dtype.itemsize
    limits = np.iinfo(np.dtype(f"{dtype.kind}{max(dtype.itemsize, 2)}"))  # there is no conversion to 8 bits
    minimum, maximum = int(limits.min), int(limits.max)

    def fit(value: Any) -> int:
        if isinstance(value, float):
            value = (
                int(min(max(value, minimum), maximum)) if value == value else _INT64_LIMIT * (span > 2**32)
            )
        return (value - low) % span + low

    layout = struct.Struct(dtype.char)
    return {"fit": fit, "unpack": layout.unpack_from, "pack": layout.pack}


@functools.cache
def get_float_limits(dtype: DType) -> Any:
    """Return `np.finfo`, extended to bf16 and fp8."""
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def _to_single(value: Any) -> float:
    _single[0] = value
    return _single[0] if value == value else value


def _make_float_methods(dtype: DType) -> dict[str, Any]:
    size, limits = dtype.itemsize, get_float_limits(dtype)
    largest, digits, min_exponent = float(limits.max), limits.nmant + 1, limits.minexp + 1
    word = struct.Struct(scalars.get_unsigned_dtype(size).char)

    def round_narrow(value: Any) -> float:
        value = _to_single(value)
        if not math.isfinite(value):
            return math.copysign(largest, value) if size == 1 and value == value else value
        shift = digits - max(math.frexp(value)[1], min_exponent)
        rounded = math.ldexp(round(math.ldexp(abs(value), shift)), -shift)
        return math.copysign(rounded if rounded <= largest else largest if size == 1 else math.inf, value)

    def make_nan(buffer: Any, offset: int) -> tuple[float]:
        nan = _NaN("nan")
        nan.bits, nan.dtype = bytes(buffer[offset : offset + size]), dtype
        return (nan,)

    @functools.cache
    def decode(bits: int) -> tuple[float]:
        value = float(np.frombuffer(word.pack(bits), dtype)[0])
        return (value,) if value == value else make_nan(word.pack(bits), 0)

    def unpack_narrow(buffer: Any, offset: int) -> tuple[float]:
        return decode(word.unpack_from(buffer, offset)[0])

    single = struct.Struct("f")

    def unpack_single(buffer: Any, offset: int) -> tuple[float]:
        values: Any = single.unpack_from(buffer, offset)
        return values if values[0] == values[0] else make_nan(buffer, offset)

    encoders: dict[DType, Callable[[float], bytes]] = {
        scalars.f32: single.pack,
        scalars.f16: struct.Struct("e").pack,
        scalars.bf16: lambda value: single.pack(value)[2:],
    }
    encode = encoders.get(dtype, lambda value: np.array(value, dtype).tobytes())

    def pack(value: float) -> bytes:
        if value == value:
            return encode(value)
        return value.bits if type(value) is _NaN and value.dtype == dtype else word.pack(256**size // 2 - 1)

    if size == 4:
        return {"fit": _to_single, "unpack": unpack_single, "pack": pack}
    return {"fit": round_narrow, "unpack": unpack_narrow, "pack": pack}


def _define_number_type(dtype: DType) -> NumberType:
    if dtype in (scalars.pred, scalars.f64):
        layout = struct.Struct(dtype.char)
        fit = bool if dtype == scalars.pred else float
        members: dict[str, Any] = {"fit": fit, "unpack": layout.unpack_from, "pack": layout.pack}
    else:
        members = _make_float_methods(dtype) if scalars.is_float(dtype) else _make_integer_methods(dtype)
    attributes = {"dtype": dtype, "itemsize": dtype.itemsize, "name": dtype.name, "__slots__": ()}
    attributes["kind"] = "f" if scalars.is_float(dtype) else dtype.kind
    functions = {name: staticmethod(member) for name, member in members.items()}
    number_type: Any = _NumberClass(dtype.name, (Number,), {**attributes, **functions})
    NUMBER_TYPES[dtype] = number_type.type = number_type
    return number_type


for _dtype in scalars.PTX_NAMES:
    _define_number_type(_dtype)

NUMBER_TYPES_BY_NAME = {number_type.name: number_type for number_type in NUMBER_TYPES.values()}
Bool, UInt8 = NUMBER_TYPES[scalars.pred], NUMBER_TYPES[scalars.u8]
Int32, Int64, UInt32, UInt64 = (
    NUMBER_TYPES[each] for each in (scalars.s32, scalars.s64, scalars.u32, scalars.u64)
)
Float16, BFloat16, Float32, Float64 = (
    NUMBER_TYPES[each] for each in (scalars.f16, scalars.bf16, scalars.f32, scalars.f64)
)
TRUE, FALSE = Bool(True), Bool(False)
INTERNED_INTEGERS = [Int64.box(value) for value in range(4096)]


class Complex(Number):
    """A complex number. It is in memory as two numbers of the type `component`."""

    __slots__ = ()
    component: ClassVar[NumberType]
    kind = "c"

    def __new__(cls, value: Any = 0, imag: Any = None) -> Any:
        return super().__new__(cls, value if imag is None else complex(unbox(value), unbox(imag)))

    @property
    def real(self) -> Any:
        return self.component.box(self.v.real)

    @property
    def imag(self) -> Any:
        return self.component.box(self.v.imag)

    def __abs__(self) -> Any:
        return self.component(math.hypot(self.v.real, self.v.imag))


def _define_complex_type(component: NumberType) -> type[Complex]:
    dtype, fit = np.dtype(f"c{2 * component.itemsize}"), component.fit
    members = {"dtype": dtype, "itemsize": dtype.itemsize, "name": dtype.name, "component": component}
    members |= {"fit": staticmethod(lambda value: complex(fit(value.real), fit(value.imag))), "__slots__": ()}

    def unpack(buffer: Any, offset: int) -> tuple[complex]:
        return (
            complex(
                *component.unpack(buffer, offset), *component.unpack(buffer, offset + component.itemsize)
            ),
        )

    members["unpack"] = staticmethod(unpack)
    members["pack"] = staticmethod(lambda value: component.pack(value.real) + component.pack(value.imag))
    complex_type: Any = _NumberClass(dtype.name, (Complex,), members)
    complex_type.type = complex_type
    return complex_type


Complex64, Complex128 = map(_define_complex_type, (Float32, Float64))
COMPLEX_TYPES = {complex_type.dtype: complex_type for complex_type in (Complex64, Complex128)}


def to_runtime_number(value: KernelValue) -> KernelValue:
    """Return `value` as a `Number`, boxing it if it is a constant."""
    return value if isinstance(value, Number) else get_number_type(value)(value)


def get_dtype_number_type(dtype: np.dtype[Any]) -> NumberType:
    """Return the simulated type of a NumPy dtype."""
    if number_type := NUMBER_TYPES.get(dtype) or COMPLEX_TYPES.get(dtype):
        return number_type
    raise Unmodelled(f"values of type {dtype}")
