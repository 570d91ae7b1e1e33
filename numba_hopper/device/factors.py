"""The operands of an accumulator's elementwise operations, indexed like its elements."""

from typing import Any

from numba_hopper.device.conversions import convert
from numba_hopper.isa.value_types import Array, Integer, Number, Pointer, ScalarType
from numba_hopper.lang import Const, Record, device_function, static_assert

type Factor = Any
"""A scalar, an `Accumulator`, or the result of its `load_per_row` or `load_per_column`."""


class PerRow(Record):
    """A value for each row of an accumulator. A thread holds those of its two rows."""

    upper: Number
    lower: Number

    def __getitem__(self, i: int) -> Number:
        return self.lower if i & 2 else self.upper

    def _check_columns(self, columns: Const[int]) -> None:
        pass


class PerColumn(Record):
    """A value for each column of an accumulator. A thread holds those of its `columns / 4` columns."""

    values: Pointer
    columns: Const[int]

    def __getitem__(self, i: int) -> Number:
        return self.values[(i >> 2) * 2 + (i & 1)]

    def _check_columns(self, columns: Const[int]) -> None:
        static_assert(columns == self.columns, "the column factors are for an accumulator of another shape")


@device_function
def load_or_zero(values: Array, index: Integer, dtype: Const[ScalarType]) -> Number:
    """Return `values[index]` as `dtype`, or 0 if `index` is out of bounds."""
    return convert(values[index], dtype) if 0 <= index < len(values) else dtype(0)


@device_function
def get_element(factor: Factor, i: int, columns: Const[int], dtype: Const[ScalarType]) -> Number:
    """Return the value of `factor` at element `i` of an accumulator of `columns` columns, as `dtype`."""
    if isinstance(factor, Record):
        factor._check_columns(columns)  # type: ignore[attr-defined]
        return convert(factor[i], dtype)  # type: ignore[index]
    return convert(factor, dtype)


@device_function
def get_product(factors: tuple[Factor, ...], i: int, columns: Const[int], dtype: Const[ScalarType]) -> Number:
    """Return the product at element `i`. It is taken from the right, so elements share the later factors'."""
    static_assert(len(factors) > 0, "it needs at least one factor")
    if len(factors) == 1:
        return get_element(factors[0], i, columns, dtype)
    return get_element(factors[0], i, columns, dtype) * get_product(factors[1:], i, columns, dtype)
