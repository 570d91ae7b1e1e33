"""`float32` matmul against float64, with the error bound of a plain `float32` GEMM."""

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper.kernels import Schedule, grouped_matmul, matmul

MAX = float(np.finfo(np.float32).max)
MIN_SUBNORMAL = 2.0**-149
SMALL_TILE = Schedule("single", tile_m=64, tile_n=8)

# The ranges of the binary exponents of A and B.
EXPONENT_RANGES = {
    "ordinary": ((-10, 10), (-10, 10)),
    "subnormal times large": ((-149, -126), (60, 100)),
    "huge times subnormal": ((100, 128), (-149, -126)),
    "tiny times ordinary": ((-126, -105), (0, 10)),
    "subnormal products": ((-75, -65), (-75, -65)),
    "at the fallback threshold": ((36, 42), (36, 42)),
    "near the maximum": ((55, 60), (55, 60)),
    "overflowing": ((55, 70), (55, 70)),
    "whole range": ((-149, 128), (-149, 0)),
}


def make_matrix(rng, shape, exponents):
    values = np.ldexp(rng.uniform(0.5, 0.999, shape), rng.integers(*exponents, shape, endpoint=True))
    return np.asarray(values * rng.choice([-1, 1], shape), np.float32, "CF"[rng.integers(2)])


def assert_matches_float32_gemm(actual, a, b):
    """Check every element whose value does not depend on the order of summation."""
    a, b, k = np.float64(a), np.float64(b), a.shape[-1]
    exact, magnitude = a @ b, abs(a) @ abs(b)
    positive, negative = (magnitude + exact) / 2, (magnitude - exact) / 2
    finite = np.maximum(positive, negative) < 0.999 * MAX
    bound = (8 + k**0.5) * 2.0**-23 * magnitude + max(k, 2) * MIN_SUBNORMAL
    assert (abs(actual - exact) <= bound)[finite].all()
    assert (actual[(exact > 1.001 * MAX) & (negative < 0.999 * MAX)] == np.inf).all()
    assert (actual[(exact < -1.001 * MAX) & (positive < 0.999 * MAX)] == -np.inf).all()
    assert not np.isfinite(actual[abs(exact) > 1.001 * MAX]).any()


@pytest.mark.parametrize("exponents", EXPONENT_RANGES.values(), ids=EXPONENT_RANGES)
@pytest.mark.parametrize(
    ("m", "n", "k", "schedule"),
    [
        (20, 8, 1, SMALL_TILE),
        (20, 7, 11, SMALL_TILE),
        pytest.param(1000, 1100, 300, None, marks=pytest.mark.gpu),
    ],
)
def test_error_bound_holds_over_the_exponent_range(exponents, m, n, k, schedule):
    rng = np.random.default_rng(k)
    a, b = make_matrix(rng, (m, k), exponents[0]), make_matrix(rng, (k, n), exponents[1])
    assert_matches_float32_gemm(matmul(a, b, schedule=schedule), a, b)


@pytest.mark.parametrize("max_exponent", [20, 120])
def test_tiny_elements_count_beside_large_ones_in_a_row(max_exponent):
    rng = np.random.default_rng(0)
    exponents = np.linspace(-120, max_exponent, 12).astype(int)
    a = np.ldexp(make_matrix(rng, (9, 12), (0, 0)), exponents)
    b = np.ldexp(make_matrix(rng, (12, 8), (0, 0)), -exponents[:, None])
    assert_matches_float32_gemm(matmul(a, b, schedule=SMALL_TILE), a, b)


@pytest.mark.parametrize("value", [MIN_SUBNORMAL, 2.0**-126 - MIN_SUBNORMAL, np.pi * 2.0**-120, np.pi, MAX])
def test_the_identity_preserves_every_bit(value):
    a, identity = np.float32([[value, -value]]), np.eye(2, dtype=np.float32)
    np.testing.assert_array_equal(matmul(a, identity, schedule=SMALL_TILE), a)
    np.testing.assert_array_equal(matmul(identity, a.T, schedule=SMALL_TILE), a.T)


def test_products_of_special_values_follow_ieee_754():
    values = np.float32([0, MIN_SUBNORMAL, 1e-30, 1, 1e30, 1.1e30, 1.7e30, MAX, np.inf])
    values = np.concatenate([values, -values, np.float32([np.nan])])
    with np.errstate(all="ignore"):
        expected = np.outer(values, values)
    np.testing.assert_array_equal(matmul(values[:, None], values[None], schedule=SMALL_TILE), expected)


def test_sums_of_special_values_follow_ieee_754():
    a = np.float32([[np.inf, np.inf], [np.inf, -np.inf], [MAX, MAX], [MAX, -MAX], [-np.inf, MAX]])
    actual = matmul(a, np.ones(2, np.float32), schedule=SMALL_TILE)
    np.testing.assert_array_equal(actual, [np.inf, np.nan, np.inf, 0, -np.inf])


def make_operands_with_outliers(rng, m, n, k, batch_shape=()):
    """Return operands whose product is finite, but needs the fallback in one row and one column."""
    a, b = make_matrix(rng, (*batch_shape, m, k), (-2, 2)), make_matrix(rng, (*batch_shape, k, n), (-2, 2))
    a[..., -1, 0], b[..., -1, -1] = 1e33, -1e30
    return a, b


@pytest.mark.parametrize(
    "schedule",
    [
        Schedule("single", tile_m=128, tile_n=64, swap_ab=True),
        Schedule("single", tile_m=64, tile_n=32, split_k=2),
        Schedule("single", tile_m=64, tile_n=8, row_interleave=2),
        Schedule("multistage", "cp.async", tile_n=8),
        pytest.param(Schedule(tile_n=256, cluster_m=2, stream_k=True), marks=pytest.mark.gpu),
        pytest.param(Schedule.named("pingpong"), marks=pytest.mark.gpu),
    ],
    ids=["swap_ab", "split_k", "row_interleave", "multistage", "stream_k", "pingpong"],
)
def test_the_fallback_works_in_each_schedule(schedule):
    a, b = make_operands_with_outliers(
        np.random.default_rng(0), *((700, 900, 2000) if nh.has_gpu() else (36, 20, 16))
    )
    assert_matches_float32_gemm(matmul(a, b, schedule=schedule), a, b)


def test_the_fallback_works_in_batches():
    a, b = make_operands_with_outliers(np.random.default_rng(0), 5, 7, 3, (2,))
    assert_matches_float32_gemm(matmul(a, b, schedule=SMALL_TILE), a, b)


@pytest.mark.parametrize("problem_count", [2, pytest.param(70, marks=pytest.mark.gpu)])
def test_the_fallback_works_in_groups(problem_count):
    rng = np.random.default_rng(0)
    pairs = [make_operands_with_outliers(rng, 3 + i, 4, 2 + i) for i in range(problem_count)]
    results = grouped_matmul(*zip(*pairs, strict=True), schedule=SMALL_TILE)
    for actual, (a, b) in zip(results, pairs, strict=True):
        assert_matches_float32_gemm(actual, a, b)


def accumulate(value, row, column, totals):
    cuda.atomic.add(totals, (row, column), value)
    return value


def test_the_epilogue_sees_each_recomputed_sum_once():
    a, b = make_operands_with_outliers(np.random.default_rng(0), 5, 7, 3)
    totals = np.zeros((5, 7), np.float32)
    matmul(a, b, epilogue=accumulate, extras=(totals,), schedule=SMALL_TILE)
    assert_matches_float32_gemm(totals, a, b)
