import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import const, ptx, unroll
from numba_hopper.layout.descriptors import Descriptor
from numba_hopper.layout.fragments import get_accumulator_column, get_accumulator_row


def pack_core_matrices(matrix, transposed):
    """An (M or N) x 16 matrix as 8x8 blocks with no swizzle, K fastest."""
    blocks = matrix.reshape(-1, 8, 2, 8).transpose((0, 2, 3, 1) if transposed else (0, 2, 1, 3))
    return np.ascontiguousarray(blocks).ravel().view(np.uint32)


CASES = [(nh.bfloat16, n, "f32", "shared", False, False) for n in (8, 24, 136, 256)]
CASES += [
    (np.float16, 64, d, a, False, b)
    for d in ("f32", "f16")
    for a in ("shared", "registers")
    for b in (False, True)
]
CASES += [(nh.bfloat16, 32, "f32", "shared", True, True), (nh.bfloat16, 32, "f32", "registers", False, False)]


@pytest.mark.parametrize(("dtype", "n", "result", "source", "trans_a", "trans_b"), CASES)
def test_mma_from_unswizzled_descriptors(run, dtype, n, result, source, trans_a, trans_b):
    bits = Descriptor(0, leading_offset=128, stride_offset=256, swizzle=None).encode()
    register, count = (np.float32, n // 2) if result == "f32" else (np.uint32, n // 4)
    in_registers = source == "registers"

    @nh.device_function
    def left(a, fragments):
        if in_registers:
            return ptx.ld(ptx.ptr(fragments, cuda.threadIdx.x), 4)
        return bits + ((ptx.ptr(a).address & 0x3FFFF) >> 4)

    @cuda.jit
    def kernel(a_words, fragments, b_words, out):
        a = cuda.shared.array(512, np.uint32, alignment=128)
        b = cuda.shared.array(const(8 * n), np.uint32, alignment=128)
        t = cuda.threadIdx.x
        for i in range(t, 512, 128):
            a[i] = a_words[i]
        for i in range(t, 8 * n, 128):
            b[i] = b_words[i]
        ptx.fence_proxy_async()
        cuda.syncthreads()
        d = cuda.local.array(count, register)
        for i in unroll(count):
            d[i] = 1
        x, y = left(a, fragments), bits + ((ptx.ptr(b).address & 0x3FFFF) >> 4)
        ptx.fence_operand(d)
        ptx.wgmma_fence()
        ptx.wgmma_mma_async(d, x, y, False, n=n, atype=dtype, trans_a=trans_a, trans_b=trans_b, scale_a=-1)
        ptx.wgmma_mma_async(d, x, y, n=n, atype=dtype, trans_a=trans_a, trans_b=trans_b, scale_b=-1)
        ptx.wgmma_commit_group()
        ptx.wgmma_wait_group(0)
        ptx.fence_operand(d)
        for i in unroll(count):
            out[t, i] = d[i]

    rng = np.random.default_rng(n)
    a, b = rng.integers(-3, 4, (64, 16)).astype(dtype), rng.integers(-3, 4, (n, 16)).astype(dtype)
    thread, index = np.arange(128)[:, None], np.arange(n // 2)
    fragments = a[
        get_accumulator_row(thread, np.arange(8)), get_accumulator_column(thread, np.arange(8))
    ].view(np.uint32)
    out = np.zeros((128, count), register)
    run(kernel)[1, 128](pack_core_matrices(a, trans_a), fragments, pack_core_matrices(b, trans_b), out)
    expected = -2 * a.astype(np.float32) @ b.astype(np.float32).T
    per_thread = out if result == "f32" else out.view(np.float16)
    np.testing.assert_array_equal(
        per_thread, expected[get_accumulator_row(thread, index), get_accumulator_column(thread, index)]
    )
