import ml_dtypes
import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import cluster, pipeline, ptx, smem, tmem, unroll
from numba_hopper.layout import descriptors, tensor_memory

pytestmark = pytest.mark.target("sm_100a")

random = np.random.default_rng(0)


@nh.device_function
def make_filled_tile(array, swizzle, shape):
    """A tile with the contents of `array`, which tensor cores may read."""
    tile = smem.tile(shape, array.dtype, swizzle)
    for row in range(cuda.threadIdx.x, shape[0], 128):
        for column in range(shape[1]):
            tile[row, column] = array[row, column]
    ptx.fence_proxy_async(space="shared::cta")
    cuda.syncthreads()
    return tile


@nh.device_function
def allocate_zeroed(columns):
    matrix, zeros = tmem.allocate(128), nh.registers(columns, np.float32)
    for i in unroll(columns):
        zeros[i] = 0
    matrix.part(columns, 0).store(zeros)
    cuda.syncthreads()
    ptx.tcgen05_fence_after_thread_sync()
    return matrix


@nh.device_function
def copy_to_global(matrix, columns, out):
    row = matrix.part(columns, 0).load()
    for i in unroll(columns):
        out[cuda.threadIdx.x, i] = row[i]


@pytest.mark.parametrize(
    ("shape", "pack"), [*((shape, False) for shape in tensor_memory.REGISTERS), ("16x128b", True)]
)
def test_each_shape_stores_and_loads_its_own_cells(blackwell, shape, pack):
    offset = 6 if shape == "16x32bx2" else None

    @cuda.jit
    def kernel(x, cells, back):
        matrix, values, t = allocate_zeroed(16), nh.registers(4, np.uint32), cuda.threadIdx.x
        at = matrix.address + ((t & 96) << 16)
        for i in unroll(4):
            values[i] = x[t, i]
        ptx.tcgen05_st(at, values, shape=shape, half_offset=offset, unpack=pack)
        ptx.tcgen05_wait_st()
        copy_to_global(matrix, 16, cells)
        ptx.tcgen05_ld(values, at, shape=shape, half_offset=offset, pack=pack)
        ptx.tcgen05_wait_ld()
        for i in unroll(4):
            back[t, i] = values[i]
        tmem.free(matrix)

    x, cells = random.integers(0, 2**30, (128, 4), np.uint32), np.zeros((128, 16), np.float32)
    back, expected = np.zeros_like(x), np.zeros((4, 32, 16), np.uint32)
    blackwell(kernel, 1, 128, x, cells, back)
    lane, column = tensor_memory.get_ldst_cells(shape, 4)
    column, words = column + (offset or 0) * (np.arange(32)[:, None] // 16), x.reshape(4, 32, 4)
    expected[:, lane, column << pack] = words & 0xFFFF if pack else words
    if pack:
        expected[:, lane, 2 * column + 1] = words >> 16
    np.testing.assert_array_equal(cells.view(np.uint32), expected.reshape(128, 16))
    np.testing.assert_array_equal(back, x)


def make_random_f16(*shape):
    return random.integers(-3, 4, shape).astype(np.float16)


@pytest.mark.parametrize(("m", "ws"), [(64, False), (32, True), (64, True)])
def test_accumulators_with_fewer_than_128_rows(blackwell, m, ws):
    idesc = tmem.instruction_descriptor(m, 64, np.float16, ws=ws, negate_b=True)

    @cuda.jit
    def kernel(x, y, out):
        a, b, done, acc = (
            make_filled_tile(x, 32, (m, 16)),
            make_filled_tile(y, 32, (64, 16)),
            pipeline.barrier(),
            allocate_zeroed(64),
        )
        if cuda.threadIdx.x == 0:
            left, right = tmem.matrix_descriptor(a, "a"), tmem.matrix_descriptor(b.T, "b")
            if ws:
                ptx.tcgen05_mma_ws(acc.address, left, right, idesc, kind="f16", collector="b0::fill")
            else:
                ptx.tcgen05_mma(acc.address, left, right, idesc, kind="f16")
            tmem.commit(done)
        done.wait()
        copy_to_global(acc, 64, out)
        tmem.free(acc)

    a, b, out, expected = (
        make_random_f16(m, 16),
        make_random_f16(64, 16),
        np.ones((128, 64), np.float32),
        np.zeros((128, 64)),
    )
    blackwell(kernel, 1, 128, a, b, out)
    expected[tensor_memory.get_accumulator_cells(m, 64, 1, ws)] = -a @ b.T
    np.testing.assert_array_equal(out, expected)


def test_a_from_tensor_memory_with_lanes_disabled_and_the_input_scaled(blackwell):
    idesc = tmem.instruction_descriptor(128, 8, np.float16)

    @cuda.jit
    def kernel(x, y, out):
        a, b, done, acc = (
            make_filled_tile(x, 32, (128, 16)),
            make_filled_tile(y, 32, (8, 16)),
            pipeline.barrier(),
            allocate_zeroed(8),
        )
        if cuda.threadIdx.x == 0:
            d, left, right = acc.address, acc.address + 32, tmem.matrix_descriptor(b.T, "b")
            ptx.tcgen05_cp(left, tmem.matrix_descriptor(a, "a"), shape="128x256b")
            ptx.tcgen05_mma(d, left, right, idesc, False, kind="f16", a_in_tmem=True)
            ptx.tcgen05_mma(
                d,
                left,
                right,
                idesc,
                kind="f16",
                a_in_tmem=True,
                disable_output_lane=(0, 1, 0, 0),
                scale_input_d=2,
            )
            tmem.commit(done)
        done.wait()
        copy_to_global(acc, 8, out)
        tmem.free(acc)

    a, b, out = make_random_f16(128, 16), make_random_f16(8, 16), np.ones((128, 8), np.float32)
    blackwell(kernel, 1, 128, a, b, out)
    np.testing.assert_array_equal(out, np.where(np.arange(128)[:, None] == 32, 1, 1.25) * (a @ b.T))


def test_a_cta_pair_computes_one_mma(blackwell):
    idesc = tmem.instruction_descriptor(256, 32, np.float16, cta_group=2)

    @cuda.jit
    def kernel(a_map, b_map, out):
        cluster.dims(2)
        a, b = smem.tile((128, 16), np.float16, 32), smem.tile((16, 16), np.float16, 32)
        bars, slot = cuda.shared.array(2, np.uint64), cuda.shared.array(1, np.uint32)
        t, rank, loaded, done = cuda.threadIdx.x, cluster.rank(), ptx.ptr(bars, 0), ptx.ptr(bars, 1)
        if t == 0:
            ptx.mbarrier_init(loaded, 1)
            ptx.mbarrier_init(done, 1)
            ptx.fence_mbarrier_init()
        cluster.sync()
        if t < 32:
            ptx.tcgen05_alloc(slot, 32, cta_group=2)
        cluster.sync()
        if t == 0:
            ptx.cp_async_bulk_tensor_g2s(a.base, a_map, (128 * rank, 0), ptx.mapa(loaded, 0), cta_group=2)
            ptx.cp_async_bulk_tensor_g2s(b.base, b_map, (16 * rank, 0), ptx.mapa(loaded, 0), cta_group=2)
        if t == 0 and rank == 0:
            ptx.mbarrier_arrive_expect_tx(loaded, 2 * (a.nbytes + b.nbytes))
            ptx.mbarrier_wait_parity(loaded, 0)
            left, right = tmem.matrix_descriptor(a, "a"), tmem.matrix_descriptor(b.T, "b")
            ptx.tcgen05_mma(slot[0], left, right, idesc, False, kind="f16", cta_group=2)
            ptx.tcgen05_commit(done, multicast=3, cta_group=2)
        ptx.mbarrier_wait_parity(done, 0)
        copy_to_global(tmem.Matrix(np.int64(slot[0]), 32, np.float32, 0), 32, out[128 * rank :])
        cluster.sync()
        if t < 32:
            ptx.tcgen05_dealloc(slot[0], 32, cta_group=2)

    a, b, out = make_random_f16(256, 16), make_random_f16(32, 16), np.ones((256, 32), np.float32)
    blackwell(kernel, 2, 128, nh.TensorMap(a, (128, 16), 32), nh.TensorMap(b, (16, 16), 32), out)
    np.testing.assert_array_equal(out, a @ b.T)


@pytest.mark.parametrize(
    ("kind", "block", "name", "dtype", "scale_name", "scale_type", "first"),
    [
        ("mxf8f6f4", "block32", "e4m3", nh.float8_e4m3fn, "ue8m0", ml_dtypes.float8_e8m0fnu, 3),
        ("mxf4nvf4", "scale_vec::4X", "e2m1", ml_dtypes.float4_e2m1fn, "ue4m3", nh.float8_e4m3fn, 0),
    ],
)
def test_block_scales(blackwell, kind, block, name, dtype, scale_name, scale_type, first):
    idesc = tmem.instruction_descriptor(
        128, 64, name, kind=kind, scale_type=scale_name, scale_a_id=first, scale_b_id=first
    )
    plain_rows = descriptors.Descriptor(0, 16, 128, None).encode() + descriptors.TCGEN05_VERSION

    @cuda.jit
    def kernel(x, y, scales, out):
        a, b, table = (
            make_filled_tile(x, 32, (128, 32)),
            make_filled_tile(y, 32, (64, 32)),
            make_filled_tile(scales, None, (64, 16)),
        )
        done, acc = pipeline.barrier(), allocate_zeroed(64)
        if cuda.threadIdx.x == 0:
            d, source = acc.address, plain_rows + ((table.base.address & 0x3FFFF) >> 4)
            ptx.tcgen05_cp(d + 64, source, shape="32x128b")
            ptx.tcgen05_cp(d + 68, source + 32, shape="32x128b")
            left, right = tmem.matrix_descriptor(a, "a"), tmem.matrix_descriptor(b.T, "b")
            ptx.tcgen05_mma_block_scale(d, left, right, idesc, d + 64, d + 68, kind=kind, block=block)
            tmem.commit(done)
        done.wait()
        copy_to_global(acc, 64, out)
        tmem.free(acc)

    k, count = (64, 4) if name == "e2m1" else (32, 1)
    a, b, scales = make_random_f16(128, k), make_random_f16(64, k), 2.0 ** random.integers(-2, 3, (2, 128, 4))
    bits = [x.astype(dtype).view(np.uint8) for x in (a, b)]
    stored = [x[:, ::2] | x[:, 1::2] << 4 for x in bits] if name == "e2m1" else bits
    table = scales.reshape(2, 4, 32, 4).swapaxes(1, 2).reshape(64, 16).astype(scale_type).view(np.uint8)
    out = np.ones((128, 64), np.float32)
    blackwell(kernel, 1, 128, *stored, table, out)
    a_scales, b_scales = np.repeat(scales[..., first : first + count], k // count, -1)
    np.testing.assert_array_equal(out, (a * a_scales) @ (b * b_scales[:64]).T)
