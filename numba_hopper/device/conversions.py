"""Numeric conversions of scalars, and between elements and the words that they are packed in."""

from typing import Literal

import numpy as np

from numba_hopper import ptx
from numba_hopper.errors import Invalid
from numba_hopper.isa.scalars import NUMBERS, DType, bf16, f32, is_float, s8, s32, u8
from numba_hopper.isa.value_types import Array, Integer, Number, Numbers, Pointer, ScalarType
from numba_hopper.lang import Const, compile_time, device_function, unroll
from numba_hopper.lang.primitives import as_number
from numba_hopper.ptx.convert import NARROW_FLOATS

type _Method = Literal["copy", "shift", "widen", "cvt", "cvt_from_float32", "clamp", "cast"]


@compile_time
def _choose_method(source_type: ScalarType, target_type: ScalarType) -> _Method:
    """Return the first step of the conversion from `source_type` to `target_type`."""
    source, target = np.dtype(source_type), np.dtype(target_type)
    if source == target:
        return "copy"
    if source.kind == "c" != target.kind:
        raise Invalid(f"the value is {source}, which cannot convert to {target}; use .real or .imag")
    if is_float(source) and target in NUMBERS and not is_float(target) and target.itemsize > 1:
        raise Invalid(f"the value is {source}, but must be an integer ({target}); convert it with int()")
    if source in NARROW_FLOATS:
        return "shift" if source == bf16 else "widen"
    if target in (s8, u8) and source != s32 and source.kind != "f":
        return "cast" if source.kind == "b" else "clamp"
    if target in (*NARROW_FLOATS, s8, u8):
        return "cvt" if source in (f32, s32) else "cvt_from_float32"
    return "cast"


@compile_time
def _get_common_range(source: ScalarType, target: ScalarType) -> tuple[int, int]:
    limits = np.iinfo(source), np.iinfo(target)
    return max(int(each.min) for each in limits), min(int(each.max) for each in limits)


@device_function
def _convert_from(value: Number, source: Const[ScalarType], dtype: Const[ScalarType]) -> Number:
    method = _choose_method(source, dtype)
    if method == "copy":
        return value
    if method == "shift":  # one instruction for either half of a word, unlike `cvt`
        return convert(ptx.bitcast(np.uint32(ptx.bitcast(value, np.uint16) << 16), np.float32), dtype)
    if method == "widen":
        return convert(ptx.cvt(value, np.float32), dtype)
    if method == "cvt":
        return ptx.cvt(value, dtype)
    if method == "cvt_from_float32":
        return ptx.cvt(np.float32(value), dtype)
    if method == "clamp":
        low, high = _get_common_range(source, dtype)
        return dtype(min(max(value, source(low)), source(high)))
    return dtype(value)


@device_function
def convert(value: Number, dtype: Const[ScalarType]) -> Number:
    """Convert `value` to `dtype`, rounding to nearest even. Conversion to an 8-bit type saturates.

    A float converts to no wider integer type: that is a compile error.
    """
    number = as_number(value)
    return _convert_from(number, type(number), dtype)


@compile_time
def count_per_word(word: DType, element: DType) -> int:
    """Return the number of `element`s that are packed in a `word`."""
    return word.itemsize // element.itemsize


@compile_time
def _has_vector_cvt(source: ScalarType, target: ScalarType) -> bool:
    return _choose_method(source, target) == "cvt"


@compile_time
def _has_vector_widening(source: DType, target: DType) -> bool:
    return _choose_method(source, target) == "widen"


@device_function
def unpack_word(word: Integer, source: Const[ScalarType], values: Pointer) -> None:
    """Convert the `source` elements that are packed in `word`, and write them to `values`."""
    _convert_unpacked(ptx.bitcast(word, source), source, values)


@device_function
def _convert_unpacked(elements: Numbers, source: Const[ScalarType], values: Pointer) -> None:
    if not isinstance(elements, tuple):
        values[0] = convert(elements, values.dtype)
    elif _has_vector_widening(source, values.dtype):
        _convert_all(ptx.cvt(elements, np.float32), values)
    else:
        _convert_all(elements, values)


@device_function
def _convert_all(elements: Numbers, values: Pointer) -> None:
    for i in unroll(len(elements)):
        values[i] = convert(elements[i], values.dtype)


@device_function
def _gather(values: Array | Numbers, first: int, count: Const[int], dtype: Const[ScalarType]) -> Numbers:
    if count == 1:
        return (convert(values[first], dtype),)
    return _gather(values, first, count // 2, dtype) + _gather(values, first + count // 2, count // 2, dtype)


@device_function
def pack_word(
    values: Array | Numbers,
    first: int,
    source: Const[ScalarType],
    dtype: Const[ScalarType],
    word: Const[ScalarType],
) -> Integer:
    """Convert the `source` elements from `values[first]` on to `dtype`, and pack them in one `word`."""
    count = count_per_word(word, dtype)
    if count > 1 and _has_vector_cvt(source, dtype):
        return ptx.bitcast(ptx.cvt(_gather(values, first, count, source), dtype), word)
    return ptx.bitcast(_gather(values, first, count, dtype), word)
