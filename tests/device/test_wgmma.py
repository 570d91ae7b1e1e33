import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import pipeline, smem, tma, unroll, wgmma


@nh.device_function
def load_tile(shape, source):
    tile, loaded = smem.tile(shape, source.dtype, source.swizzle), pipeline.barrier()
    if cuda.threadIdx.x == 0:
        tma.load(tile, source, (0, 0), loaded)
        loaded.arrive()
    loaded.wait()
    return tile


@nh.device_function
def load_operand(shape, source, transposed):
    if transposed:
        return load_tile(shape[::-1], source).T
    return load_tile(shape, source)


def make_tensor_map(matrix, swizzle, transposed=False):
    stored = np.ascontiguousarray(matrix.T if transposed else matrix)
    return nh.TensorMap(stored, (len(stored), swizzle // stored.itemsize), swizzle)


def make_random_integers(seed, shape, dtype=nh.bfloat16):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


@pytest.mark.parametrize("swizzle", [32, 64, 128])
@pytest.mark.parametrize(
    ("a_transposed", "b_transposed"), [(False, False), (False, True), (True, False), (True, True)]
)
def test_mma_in_every_layout(run, swizzle, a_transposed, b_transposed):
    @cuda.jit
    def kernel(a_map, b_map, out):
        a, b = load_operand((128, 128), a_map, a_transposed), load_operand((128, 128), b_map, b_transposed)
        acc = wgmma.accumulator((64, 128))
        wgmma.mma(acc, a.part((64, 128), 1), b)
        wgmma.mma(acc, a.part((64, 16), 0, 5), b.part((16, 128), 3))
        wgmma.wait()
        for i in unroll(len(acc)):
            out[acc.row(i), acc.column(i)] = acc[i]

    dtype = np.float16 if swizzle == 64 else nh.bfloat16
    a, b, out = (
        make_random_integers(0, (128, 128), dtype),
        make_random_integers(1, (128, 128), dtype),
        np.zeros((64, 128), np.float32),
    )
    run(kernel)[1, 128](
        make_tensor_map(a, swizzle, a_transposed), make_tensor_map(b, swizzle, b_transposed), out
    )
    a, b = a.astype(np.float32), b.astype(np.float32)
    np.testing.assert_array_equal(out, a[64:] @ b + a[:64, 80:96] @ b[48:64])


@pytest.mark.parametrize("dtype", [nh.bfloat16, np.float32])
def test_an_accumulator_is_reduced_fed_back_and_stored(run, dtype):
    @nh.device_function
    def larger(x, y):
        return x if x > y else y

    @cuda.jit
    def kernel(q_map, k_map, out_map):
        q, k = load_tile((64, 64), q_map), load_tile((32, 64), k_map)
        scores, result = wgmma.accumulator((64, 32)), wgmma.accumulator((64, 64))
        result.fill(5)
        wgmma.mma(scores, q, k.T, accumulate=False)
        wgmma.wait()
        upper, lower = scores.reduce_rows(larger)
        for i in unroll(len(scores)):
            scores[i] = scores[i] == (lower if i & 2 else upper)
        wgmma.mma(result, scores.to_fragment(q.dtype), k)
        wgmma.wait()
        out = smem.tile((64, 64), dtype, 128)
        result.store(out)
        tma.store(out_map, (0, 0), out)
        tma.store_wait()

    q, k, out = (
        make_random_integers(2, (64, 64)),
        make_random_integers(3, (32, 64)),
        np.zeros((64, 64), dtype),
    )
    run(kernel)[1, 128](make_tensor_map(q, 128), make_tensor_map(k, 128), make_tensor_map(out, 128))
    scores = q.astype(np.float32) @ k.astype(np.float32).T
    chosen = scores == scores.max(axis=1, keepdims=True)
    np.testing.assert_array_equal(out.astype(np.float32), 5 + chosen @ k.astype(np.float32))


@pytest.mark.parametrize("swizzle", [32, 128])
def test_a_fragment_is_loaded_from_a_tile_and_refilled_in_a_loop(run, swizzle):
    @cuda.jit
    def kernel(a_map, b_map, powers, out):
        a, b = load_tile((128, 64), a_map), load_tile((64, 64), b_map)
        left, acc = wgmma.fragment((64, 64), a.dtype), wgmma.accumulator((64, 64))
        left.load(a.part((64, 64), 1))
        for _ in range(powers):
            wgmma.mma(acc, left, b, accumulate=False)
            wgmma.wait()
            acc.scale_rows(2, -1)
            left.load(acc)
        for i in unroll(len(acc)):
            out[acc.row(i), acc.column(i)] = acc[i]

    a, out = make_random_integers(4, (128, 64)), np.zeros((64, 64), np.float32)
    b = np.random.default_rng(5).permutation(np.eye(64, dtype=np.float32))
    run(kernel)[1, 128](make_tensor_map(a, swizzle), make_tensor_map(b.astype(a.dtype), swizzle), 3, out)
    factors = np.where(np.arange(64) & 8, -1, 8)[:, None]
    np.testing.assert_array_equal(out, factors * (a[64:].astype(np.float32) @ b @ b @ b))


@pytest.mark.parametrize("transposed", [False, True])
def test_a_fragment_moves_from_a_tiles_left_columns_to_another_tile(run, transposed):
    @cuda.jit
    def kernel(source, target):
        fragment, tile = wgmma.fragment((64, 48), np.float16), smem.tile((48, 64), np.float16, 128)
        fragment.load(load_operand((64, 64), source, transposed).left(48))
        fragment.store(tile.T)
        tma.store(target, (0, 0), tile)
        tma.store_wait()

    x, out = np.random.default_rng(0).random((64, 64)).astype(np.float16), np.zeros((48, 64), np.float16)
    run(kernel)[1, 128](nh.TensorMap(x, (64, 64), 128), nh.TensorMap(out, (48, 64), 128))
    np.testing.assert_array_equal(out, (x if transposed else x.T)[:48])


@nh.device_function
def write_matrix(out, matrix):
    for i in unroll(len(matrix)):
        out[matrix.row(i), matrix.column(i)] = matrix[i]


@cuda.jit
def block_scaled_gemm(a_map, b_map, scale_a, scale_b, bias, out):
    a, b = load_tile((64, 256), a_map), load_tile((16, 256), b_map)
    acc, partial = wgmma.accumulator((64, 16)), wgmma.accumulator((64, 16))
    acc.assign(acc.load_per_column(bias, 3))
    for k in range(2):
        wgmma.mma(partial, a.part((64, 128), 0, k), b.part((16, 128), 0, k).T, accumulate=False)
        row_scales = acc.load_per_row(scale_a[:, k])
        wgmma.wait()
        acc.add(partial, row_scales, scale_b[k])
    acc.multiply(0.5)
    write_matrix(out, acc)


def make_block_scaled_arguments():
    a, b = (make_random_integers(rows, (rows, 256), nh.float8_e4m3fn) for rows in (64, 16))
    scale_a, scale_b = make_random_integers(0, (60, 2), np.float32), np.float32([2, 0.25])
    bias, out = make_random_integers(1, 17), np.zeros((64, 16), np.float32)
    return make_tensor_map(a, 128), make_tensor_map(b, 128), scale_a, scale_b, bias, out


def test_row_column_and_scalar_factors(run):
    a_map, b_map, scale_a, scale_b, bias, out = arguments = make_block_scaled_arguments()
    run(block_scaled_gemm)[1, 128](*arguments)
    a = a_map.array.astype(np.float32) * np.pad(scale_a * scale_b, ((0, 4), (0, 0))).repeat(128, 1)
    expected = a @ b_map.array.astype(np.float32).T + np.pad(bias[3:].astype(np.float32), (0, 2))
    np.testing.assert_array_equal(out, expected / 2)


def test_an_int32_accumulator_saturates_into_an_int8_fragment_and_tile(run):
    @cuda.jit
    def kernel(a_map, b_map, exact, out_map):
        a, b = load_tile((64, 64), a_map), load_tile((64, 64), b_map)
        first, second = wgmma.accumulator((64, 64), np.int32), wgmma.accumulator((64, 64), np.int32)
        wgmma.mma(first, a, b.T)
        wgmma.wait()
        first.multiply(3)
        wgmma.mma(second, first.to_fragment(np.int8), b.T)
        wgmma.wait()
        second.add(first)
        write_matrix(exact, second)
        out = smem.tile((64, 64), np.int8, 64)
        second.store(out)
        tma.store(out_map, (0, 0), out)
        tma.store_wait()

    a, b = (make_random_integers(seed, (64, 64), np.int8) for seed in (0, 1))
    exact, out = np.zeros((64, 64), np.int32), np.zeros((64, 64), np.int8)
    run(kernel)[1, 128](make_tensor_map(a, 64), make_tensor_map(b, 64), exact, make_tensor_map(out, 64))
    first = 3 * a.astype(np.int32) @ b.T
    np.testing.assert_array_equal(exact, first.clip(-128, 127) @ b.T + first)
    np.testing.assert_array_equal(out, exact.clip(-128, 127))


@cuda.jit
def int4_gemm(packed, scales, b_map, out):
    b = load_tile((16, 64), b_map)
    a, acc = wgmma.fragment((64, 32), b.dtype), wgmma.accumulator((64, 16))
    for k in range(2):
        for i in unroll(len(a)):
            row, column = a.row(i), 32 * k + a.column(i)
            a[i] = np.float32((packed[row, column >> 1] >> 4 * (column & 1) & 15) - 8) * scales[row, k]
        wgmma.mma(acc, a, b.part((16, 32), 0, k).T)
        wgmma.wait()
    write_matrix(out, acc)


def make_int4_arguments(dtype):
    packed = np.random.default_rng(0).integers(-128, 128, (64, 32), np.int8)
    scales = np.random.default_rng(1).choice(np.float32([0.5, 1]), (64, 2))
    b = make_random_integers(2, (16, 64), dtype)
    return packed, scales, make_tensor_map(b, 64), np.zeros((64, 16), np.float32)


@pytest.mark.parametrize("dtype", [nh.bfloat16, nh.float8_e4m3fn])
def test_a_fragment_is_written_by_element(run, dtype):
    packed, scales, b_map, out = arguments = make_int4_arguments(dtype)
    run(int4_gemm)[1, 128](*arguments)
    a = (np.stack([packed & 15, packed >> 4 & 15], -1).reshape(64, 64) - 8) * scales.repeat(32, 1)
    np.testing.assert_array_equal(out, a @ b_map.array.astype(np.float32).T)


@pytest.mark.parametrize("transposed", [False, True])
def test_an_8_bit_fragment_moves_between_tiles(run, transposed):
    @cuda.jit
    def kernel(source, elements, target):
        fragment, tile = wgmma.fragment((64, 64), np.uint8), smem.tile((64, 64), np.uint8, 64)
        fragment.load(load_operand((64, 64), source, transposed))
        write_matrix(elements, fragment)
        fragment.store(tile if transposed else tile.T)
        tma.store(target, (0, 0), tile)
        tma.store_wait()

    x = np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8)
    elements, out = np.zeros_like(x), np.zeros_like(x)
    run(kernel)[1, 128](make_tensor_map(x, 64), elements, make_tensor_map(out, 64))
    np.testing.assert_array_equal([elements, out], [x.T if transposed else x, x.T])


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("kernel", "arguments"),
    [(block_scaled_gemm, make_block_scaled_arguments()), (int4_gemm, make_int4_arguments(nh.bfloat16))],
    ids=["fp8", "int4"],
)
def test_quantized_main_loops_are_not_serialized_and_use_no_local_memory(kernel, arguments):
    report = nh.compile_for(kernel, arguments)
    assert report.warnings == []
    assert ".local" not in report.ptx


def make_lone_producer_kernel(producer_warp):
    @cuda.jit
    def kernel(a_map, out):
        stages, pipe = smem.tiles(2, (64, 16), a_map.dtype, 32), pipeline.create(2, consumers=128)
        if nh.warps.index() == producer_warp:
            if nh.ptx.elect_sync():
                for k in range(3):
                    tma.load(stages[pipe.acquire()], a_map, (0, 16 * k), pipe)
                    pipe.commit()
        else:
            acc = wgmma.accumulator((64, 64))
            for _ in range(3):
                a = stages[pipe.wait()]
                wgmma.mma(acc, a, a.T)
                wgmma.wait()
                pipe.release()
            write_matrix(out, acc)

    return kernel


def test_a_lone_producer_warp_follows_a_whole_warpgroup(run):
    a, out = make_random_integers(0, (64, 48)), np.zeros((64, 64), np.float32)
    run(make_lone_producer_kernel(4))[1, 160](make_tensor_map(a, 32), out)
    np.testing.assert_array_equal(out, a.astype(np.float32) @ a.astype(np.float32).T)
    with pytest.raises(nh.errors.LaunchError, match="exclude the last 32"):
        run(make_lone_producer_kernel(0))[1, 160](make_tensor_map(a, 32), out)


@pytest.mark.compiler
def test_the_compiler_finds_which_warps_reach_an_mma():
    arguments = make_tensor_map(make_random_integers(0, (64, 48)), 32), np.zeros((64, 64), np.float32)
    assert nh.compile_for(make_lone_producer_kernel(4), arguments, block=160).warnings == []
    with pytest.raises(nh.errors.CompileError, match="exclude the last 32"):
        nh.compile_for(make_lone_producer_kernel(0), arguments, block=160)
