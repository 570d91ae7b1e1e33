"""How Hopper's tensor cores accumulate fp8 products.

A tensor core adds a row of exact products and the accumulator in one fused step. It aligns all the terms to
the largest exponent among them, truncates each to a fixed number of fraction bits, and adds them exactly. A
product's exponent is the sum of its factors', so it is not normalized. `wgmma` keeps only 13 fraction bits
for fp8, which is why long sums must be promoted to `float32`.

The parameters are those that Xie et al. published in "MMA-Sim: Bit-Accurate Reference Model of Tensor Cores
and Matrix Cores" (2025).
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from numba_hopper.isa.scalars import DType, f16, f32

type Matrix = NDArray[Any]

MIN_EXPONENTS = {"e4m3": -6, "e5m2": -14}
"""The exponent of each fp8 type's subnormal values."""

_F16_MIN_EXPONENT, _F32_MIN_EXPONENT = -14, -126
_F32_FRACTION_BITS = 23
_FP8_FRACTION_BITS, _F16_FRACTION_BITS = 13, 25  # that the adder keeps, by the type of the factors
_ZERO_FACTOR_EXPONENT = -64  # below every product's, even if added to the largest; two of them fit an int8
_MIN_PRODUCT_EXPONENT = 2 * _F16_MIN_EXPONENT
_ZERO_EXPONENTS = {f16: -21, f32: -133}  # of a term that is zero, by the accumulator's type


def _get_exponents(values: Matrix, minimum: int, of_zero: int) -> Matrix:
    return np.where(values == 0, of_zero, np.maximum(np.frexp(values)[1] - 1, minimum))


def _add_products(
    a: Matrix, b: Matrix, c: Matrix, min_exponents: tuple[int, int], fraction_bits: int, result_bits: int
) -> Matrix:
    """Return `a @ b.T + c` in one fused step, as `c`'s type. `float32` keeps `result_bits` fraction bits."""
    left, right = (
        np.ascontiguousarray(_get_exponents(x.T, minimum, _ZERO_FACTOR_EXPONENT), np.int8)
        for x, minimum in zip((a, b), min_exponents, strict=True)
    )
    largest = (left[:, :, None] + right[:, None, :]).max(0).astype(np.int32)
    of_zero, c_minimum = _ZERO_EXPONENTS[c.dtype], _F16_MIN_EXPONENT if c.dtype == f16 else _F32_MIN_EXPONENT
    largest[largest < _MIN_PRODUCT_EXPONENT] = of_zero
    shift = fraction_bits - np.maximum(largest, _get_exponents(c, c_minimum, of_zero))

    exact: Any = np.float32 if fraction_bits <= _FP8_FRACTION_BITS else np.float64  # holds the terms' sum
    terms = np.ascontiguousarray(a.T, exact)[:, :, None] * np.ascontiguousarray(b.T, exact)[:, None, :]
    terms *= np.ldexp(exact(1), np.minimum(shift, fraction_bits - _MIN_PRODUCT_EXPONENT))
    aligned_sum = np.trunc(terms, out=terms).sum(0) + np.trunc(np.ldexp(c.astype(np.float64), shift))
    total: Matrix = np.ldexp(aligned_sum, -shift)
    if c.dtype == f32:  # rounds toward zero, whereas f16 rounds to nearest
        shift = result_bits - _get_exponents(total, _F32_MIN_EXPONENT, 0)
        total = np.ldexp(np.trunc(np.ldexp(total, shift)), -shift)
    return total.astype(c.dtype) + 0  # never -0


def accumulate_wgmma(a: Matrix, b: Matrix, c: Matrix, atype: str, btype: str) -> Matrix:
    """Return `a @ b.T + c` as one fp8 `wgmma` computes it."""
    min_exponents = MIN_EXPONENTS[atype], MIN_EXPONENTS[btype]
    return _add_products(a, b, c, min_exponents, _FP8_FRACTION_BITS, _FP8_FRACTION_BITS)


def accumulate_mma_sync(a: Matrix, b: Matrix, c: Matrix, dtype: DType, is_sparse: bool) -> Matrix:
    """Return `a @ b.T + c` as one fp8 `mma.sync` with an accumulator of `dtype` computes it.

    Hopper has no such instruction. ptxas converts the low and the high half of each register to f16, chains
    two f16 MMAs from zero, and adds `c` with an ordinary addition.
    """
    is_high_half = (np.arange(a.shape[1]) >> (1 + is_sparse) & 1).astype(bool)
    total, min_exponents = np.zeros(c.shape, dtype), (_F16_MIN_EXPONENT, _F16_MIN_EXPONENT)
    for half in (~is_high_half, is_high_half):
        total = _add_products(
            a[:, half], b[:, half], total, min_exponents, _F16_FRACTION_BITS, _F32_FRACTION_BITS
        )
    return total + c.astype(dtype)
