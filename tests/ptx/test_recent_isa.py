"""The instructions and targets of PTX 8.7 and later, in the simulator. `test_forms.py` assembles them."""

import ml_dtypes
import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import pipeline, ptx, smem, tmem, unroll
from numba_hopper.errors import CompileError, LaunchError, Misuse
from numba_hopper.isa.targets import KNOWN_ARCHS, supports
from numba_hopper.layout import mma

FP4 = ml_dtypes.float4_e2m1fn


def test_a_family_has_the_later_minor_versions_with_either_suffix():
    assert [str(arch) for arch in KNOWN_ARCHS if supports("sm_103f sm_120a", arch)] == [
        *("sm_103a", "sm_103f", "sm_107a", "sm_107f", "sm_120a")
    ]


def use_100_kilobytes(out):
    tile = smem.tile(25 * 1024, np.float32)
    tile[cuda.threadIdx.x] = out[0]
    out[1] = tile[int(out[2])]


def test_the_simulator_has_each_targets_shared_memory():
    nh.simulate(use_100_kilobytes, arch="sm_100f")[1, 1](np.zeros(3))
    with pytest.raises(CompileError, match=r"102400 bytes .* a block has 101376"):
        nh.simulate(use_100_kilobytes, arch="sm_120a")[1, 1](np.zeros(3))
    with pytest.raises(LaunchError, match="a block has 101376"):
        nh.simulate(use_100_kilobytes, arch="sm_121f")[1, 1, 0, 101377]


@pytest.mark.compiler
def test_the_compiler_has_each_targets_shared_memory():
    assert nh.compile_for(use_100_kilobytes, (np.zeros(3),), "sm_100f").shared_bytes >= 102400
    with pytest.raises(CompileError, match=r"102400 bytes .* a block has 101376"):
        nh.compile_for(use_100_kilobytes, (np.zeros(3),), "sm_120a")


def test_256_bit_accesses_need_sm_100_and_32_byte_alignment():
    def copy(source, out, offset):
        ptx.st(ptx.ptr(out), ptx.ld(ptx.ptr(source, offset), 8))

    memory = np.arange(32, dtype=np.float32)
    source, out = memory[-memory.ctypes.data % 32 // 4 :], np.zeros(8, np.float32)
    nh.simulate(copy, arch="sm_100a")[1, 1](source, out, 8)
    assert (out == source[8:16]).all()
    with pytest.raises(Misuse, match="32-byte load is misaligned"):
        nh.simulate(copy, arch="sm_100a")[1, 1](source, out, 4)
    with pytest.raises(CompileError, match="more than 16 bytes needs sm_100 or later"):
        nh.simulate(copy)[1, 1](source, out, 8)


def test_ignore_oob_copies_an_array_with_unaligned_ends():
    def copy(source, out, left):
        tile, loaded = cuda.shared.array(32, np.uint8, alignment=16), pipeline.barrier()
        ptx.cp_async_bulk_g2s(tile, ptx.ptr(source) - 3, 32, loaded.expect(32), ignore_oob=(left, 9))
        loaded.arrive()
        loaded.wait()
        for i in range(20):
            out[i] = tile[3 + i]

    source, out = np.arange(32, dtype=np.uint8)[3:23], np.zeros(20, np.uint8)
    nh.simulate(copy)[1, 1](source, out, 3)
    assert (out == source).all()
    for left, message in ((2, "out of bounds"), (16, "from 0 to 15")):
        with pytest.raises(Misuse, match=message):
            nh.simulate(copy)[1, 1](source, out, left)


def test_mbarrier_layouts_and_phase_types():
    def kernel(out, count):
        bar = cuda.shared.array(1, np.uint64)
        ptx.mbarrier_init(bar, count, layout="v1")
        out[0], out[1] = ptx.mbarrier_check_layout(bar, "v0"), ptx.mbarrier_check_layout(bar, "v1")
        out[2] = ptx.mbarrier_test_wait_parity(bar, 0, phase_type="primary")
        ptx.mbarrier_arrive(bar, count)
        out[3] = ptx.mbarrier_try_wait_parity(bar, 0, phase_type="conditional")

    out = np.zeros(4, np.int32)
    nh.simulate(kernel)[1, 1](out, 511)
    assert out.tolist() == [0, 1, 0, 1]
    with pytest.raises(Misuse, match="from 1 to 511"):
        nh.simulate(kernel)[1, 1](out, 512)


def test_fp4_rounds_to_even_and_saturates():
    def kernel(x, words, back):
        words[0] = ptx.cvt_to_fp4((x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7]))
        words[1] = ptx.cvt_to_fp4((x[3], x[1]), relu=True)
        values = ptx.cvt_from_fp4(words[0])
        for i in unroll(8):
            back[i] = values[i]

    x = np.array([0.25, 0.75, 2.5, -1.4, 5, 100, -np.inf, np.nan], np.float32)
    words, back = np.zeros(2, np.uint32), np.zeros(8, np.float32)
    nh.simulate(kernel, arch="sm_120f")[1, 1](x, words, back)
    assert back.tolist() == [0, 1, 2, -1.5, 4, 6, -6, 6]
    assert words.tolist() == [0x7F76B420, 0x20]


@pytest.mark.parametrize("waits", [True, False])
def test_tcgen05_ld_red_reduces_each_threads_row(waits):
    def kernel(x, out):
        matrix, t = tmem.allocate(32), cuda.threadIdx.x
        values, reduced = nh.registers(4, np.float32), nh.registers(1, np.float32)
        for i in unroll(4):
            values[i] = x[t, i]
        ptx.tcgen05_st(matrix.address, values)
        ptx.tcgen05_wait_st()
        ptx.tcgen05_ld_red("max", values, reduced, matrix.address, abs=True)
        if waits:
            ptx.tcgen05_wait_ld()
        out[t] = reduced[0]
        tmem.free(matrix)

    x, out = np.random.default_rng(0).standard_normal((32, 4), np.float32), np.zeros(32, np.float32)
    x[5, 2] = np.nan
    launch = nh.simulate(kernel, arch="sm_107a")[1, 32]
    if waits:
        launch(x, out)
        assert (out == np.nanmax(abs(x), axis=1)).all()
    else:
        with pytest.raises(nh.errors.DataRace, match="tcgen05_wait_ld"):
            launch(x, out)


@pytest.mark.parametrize(
    ("kind", "k", "count", "byte_id"), [("mxf8f6f4", 32, 1, 3), ("mxf4", 64, 2, 2), ("mxf4nvf4", 64, 4, 0)]
)
def test_block_scaled_mma(kind, k, count, byte_id):
    def kernel(a, b, scales, out):
        t, d = cuda.threadIdx.x, nh.registers(4, np.float32)
        for i in unroll(4):
            d[i] = 1
        x, y = (a[t, 0], a[t, 1], a[t, 2], a[t, 3]), (b[t, 0], b[t, 1])
        ptx.mma_sync_block_scale(
            d, x, y, scales[0, t], scales[1, t], kind=kind, byte_id_a=byte_id, thread_id_a=1, thread_id_b=3
        )
        for i in unroll(4):
            out[t, i] = d[i]

    def pack(fragments):
        data = fragments.view(np.uint8)
        return np.ascontiguousarray(data << 2 if k == 32 else data[:, ::2] | data[:, 1::2] << 4).view(
            np.uint32
        )

    random = np.random.default_rng(0)
    a, b = (random.integers(0, 16, shape, np.uint8).view(FP4) for shape in ((16, k), (k, 8)))
    factors = 2.0 ** random.integers(-2, 3, (2, 8, 4, 4))  # by operand, quad, thread and byte
    scales = factors.astype(ml_dtypes.float8_e4m3fn if count == 4 else ml_dtypes.float8_e8m0fnu)
    fragments = pack(a[mma.get_a_coordinates(16, k, 256 // k)]), pack(b[mma.get_b_coordinates(k, 256 // k)])
    out = np.zeros((32, 4), np.float32)
    nh.simulate(kernel, arch="sm_120a")[1, 32](*fragments, scales.view(np.uint32).reshape(2, 32), out)
    scale_a = np.vstack([factors[0, :, 2], factors[0, :, 3]])[:, byte_id : byte_id + count]
    scale_b = factors[1, :, 3, :count].T
    expected = (a.astype(float) * scale_a.repeat(k // count, 1)) @ (
        b.astype(float) * scale_b.repeat(k // count, 0)
    )
    assert (out == 1 + expected[mma.get_d_coordinates(16)]).all()
