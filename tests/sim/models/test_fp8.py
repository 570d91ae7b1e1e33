"""fp8 MMAs accumulate with the hardware's precision. On a GPU, the simulator is compared bit for bit."""

import ml_dtypes
import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import ptx, smem, unroll, wgmma
from numba_hopper.layout import fragments, mma

e4m3, e5m2, f16, f32 = map(np.dtype, (nh.float8_e4m3fn, nh.float8_e5m2, np.float16, np.float32))
N = 8
KEEP_FIRST_TWO = 0x44444444  # sparse metadata: of every four columns


def as_words(array):
    return np.ascontiguousarray(array).view(np.uint32)


def make_wgmma_kernel(atype, btype, count, register, sparse):
    @cuda.jit
    def kernel(a_rows, b_rows, d):
        t, case = cuda.threadIdx.x, cuda.blockIdx.x
        a, b = smem.tile((64, 8), np.uint32, swizzle=32), smem.tile((N, 16), np.uint32, swizzle=64)
        for j in range(a_rows.shape[2]):
            if t < 64:
                a[t, j] = a_rows[case, t, j]
        for j in range(b_rows.shape[2]):
            if t < N:
                b[t, j] = b_rows[case, t, j]
        ptx.fence_proxy_async(space="shared::cta")
        cuda.syncthreads()
        acc = nh.registers(count, register)
        for i in unroll(count):
            acc[i] = d[case, t, i]
        left, right = wgmma.descriptor(a, "a"), wgmma.descriptor(b.T, "b")
        metadata = np.uint32(KEEP_FIRST_TWO) if sparse else None
        ptx.fence_operand(acc)
        ptx.wgmma_fence()
        ptx.wgmma_mma_async(acc, left, right, n=N, atype=atype, btype=btype, metadata=metadata)
        ptx.wgmma_commit_group()
        ptx.wgmma_wait_group(0)
        ptx.fence_operand(acc)
        for i in unroll(count):
            d[case, t, i] = acc[i]

    return kernel


def make_mma_sync_kernel(atype, btype, count, register, sparse):
    b_count = 2 << sparse

    @cuda.jit
    def kernel(a, b, d):
        t, case = cuda.threadIdx.x, cuda.blockIdx.x
        acc = nh.registers(count, register)
        for i in unroll(count):
            acc[i] = d[case, t, i]
        metadata = np.uint32(KEEP_FIRST_TWO) if sparse else None
        left, right = ptx.ld(ptx.ptr(a, case, t), 4), ptx.ld(ptx.ptr(b, case, t), b_count)
        ptx.mma_sync(acc, left, right, atype=atype, btype=btype, metadata=metadata)
        for i in unroll(count):
            d[case, t, i] = acc[i]

    return kernel


def multiply_add(run, a, b, c):
    """Return `a[i] @ b[i].T + c[i]`: by `wgmma` for 64 rows, and by `mma.sync` for 16."""
    count, register = (4, np.float32) if c.dtype == f32 else (2, np.uint32)
    row_count, k = a.shape[1], b.shape[2]
    if row_count == 64:
        make_kernel, (thread, index) = make_wgmma_kernel, np.ogrid[:128, :4]
        in_d = fragments.get_accumulator_row(thread, index), fragments.get_accumulator_column(thread, index)
        left, right = a, b
    else:
        make_kernel, in_d = make_mma_sync_kernel, mma.get_d_coordinates(16)
        left, right = a[:, *mma.get_a_coordinates(16, 32, 8)], b.mT[:, *mma.get_b_coordinates(k, 8)]
    kernel = make_kernel(a.dtype, b.dtype, count, register, k == 64)
    registers, d = np.ascontiguousarray(c[:, *in_d]), np.empty_like(c)
    run(kernel)[len(a), 2 * row_count](as_words(left), as_words(right), registers.view(register))
    d[:, *in_d] = registers
    return d


@pytest.mark.parametrize("instruction", ["wgmma", "mma_sync"])
def test_only_wgmma_truncates_to_13_fraction_bits(run, instruction):
    # The first factors, which are all multiplied by 1, the accumulator, and wgmma's result.
    rows = [
        ([1] * 32, 2**13, 2**13 + 32),
        ([1] * 32, 2**14, 2**14),  # every product is below the last bit, so a longer sum stops growing
        ([-1] * 32, 2**14, 2**14),  # toward zero
        ([256, 2**-5], 0, 256 + 2**-5),
        ([256, -256, 2**-6], 0, 0),  # the alignment precedes the cancellation
        ([256, 256, 2**-5], 0, 512),  # the result is truncated as well
        ([], 1 + 2**-14, 1),
    ]
    row_count = 64 if instruction == "wgmma" else 16
    a, b, c = np.zeros((1, row_count, 32), e4m3), np.ones((1, N, 32), e4m3), np.zeros((1, row_count, N), f32)
    for i, (factors, accumulator, _) in enumerate(rows):
        a[0, i, : len(factors)], c[0, i] = factors, accumulator
    expected = [result if instruction == "wgmma" else sum(factors) + old for factors, old, result in rows]
    assert multiply_add(run, a, b, c)[0, : len(rows), 0].tolist() == expected


def make_random_factors(rng, dtype, shape):
    """Return three matrices: of similar magnitudes, of very different ones, and of subnormal values."""
    scales = np.ones(shape), 2.0 ** rng.integers(-7, 6, shape), float(ml_dtypes.finfo(dtype).smallest_normal)
    return np.stack([rng.normal(size=shape) * scale for scale in scales]).astype(f32).astype(dtype)


FORMS = [(e4m3, e4m3, f32, 32), (e5m2, e4m3, f32, 32), (e4m3, e5m2, f16, 32), (e4m3, e4m3, f32, 64)]


@pytest.mark.parametrize("row_count", [64, 16], ids=["wgmma", "mma_sync"])
@pytest.mark.parametrize(("atype", "btype", "dtype", "k"), FORMS, ids=str)
def test_random_sums_are_close_to_exact_and_equal_to_the_simulated(run, row_count, atype, btype, dtype, k):
    rng = np.random.default_rng(0)
    a, b = make_random_factors(rng, atype, (row_count, 32)), make_random_factors(rng, btype, (N, k))
    left, right = a.astype(float), b.astype(float)[..., np.arange(k) % 4 < (4 if k == 32 else 2)]
    magnitude = abs(left) @ abs(right).mT
    c = (magnitude * rng.normal(size=magnitude.shape) * 2.0 ** rng.integers(-12, 1, magnitude.shape)).astype(
        dtype
    )
    d = multiply_add(run, a, b, c)
    tolerance = 2**-7 * (magnitude + abs(c)) + 2**-20
    assert (abs(d - (left @ right.mT + c)) <= tolerance).all()
    np.testing.assert_array_equal(d, multiply_add(nh.simulate, a, b, c))
