"""`mma_sync` and `wgmma_mma_async` in every input type, dense and sparse, on small integers."""

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import ptx, smem, unroll, wgmma
from numba_hopper.layout import fragments, mma
from numba_hopper.ptx.mma import get_selector_count, get_shapes, parse_shape
from numba_hopper.ptx.mma_common import INPUT_BITS, get_input_type_name

f16, bf16, tf32, f64, e4m3, e5m2, s8, u8 = map(
    np.dtype, ("f2", nh.bfloat16, "f4", "f8", nh.float8_e4m3fn, nh.float8_e5m2, "i1", "u1")
)
# The types of a and b, and of the accumulator's elements.
COMMON = [(f16, f16, "f4"), (f16, f16, "f2"), (bf16, bf16, "f4"), (tf32, tf32, "f4"), (e4m3, e5m2, "f4")]
COMMON += [(e5m2, e5m2, "f2"), (s8, u8, "i4"), ("b1", "b1", "i4")]
MMA = [
    (*types, shape, sparse)
    for types in [*COMMON, (f64, f64, "f8"), ("u4", "s4", "i4")]
    for sparse in (False, True)
    for shape in get_shapes(types[0], sparse)
    if (get_input_type_name(types[0]), shape) != ("f16", "m8n8k4")
    and not (sparse and get_input_type_name(types[0]) == "e5m2")
]


def make_random_values(random, dtype, shape):
    name = get_input_type_name(dtype)
    return random.integers(0 if name[0] == "u" or name == "b1" else -2, 2 if name == "b1" else 3, shape)


def pack_registers(values, dtype):
    """Pack rows of elements into rows of registers."""
    if isinstance(dtype, str):
        bits = values[..., None] >> np.arange(INPUT_BITS[dtype]) & 1
        return np.packbits(bits.reshape(len(values), -1), axis=1, bitorder="little").copy().view(np.uint32)
    return values.astype(dtype, order="C").view(np.float64 if dtype == f64 else np.uint32)


def make_random_metadata(random, dtype, threads):
    legal = (
        (0b0100, 0b1110)
        if get_input_type_name(dtype) == "tf32"
        else (0b0100, 0b1000, 0b1100, 0b1001, 0b1101, 0b1110)
    )
    return pack_registers(random.choice(legal, (threads, 8)), "u4")[:, 0]


def expand_sparse(stored, metadata, selector, bits):
    dense = np.zeros((16, 2 * stored.shape[1]), int)
    np.put_along_axis(dense, mma.get_sparse_columns(metadata, selector, dense.shape[1], bits), stored, 1)
    return dense


def as_registers(d):
    return d.view(np.uint32) if d.dtype == f16 else d


@nh.device_function
def load_tuple(pointer, count):
    if count == 1:
        return (pointer[0],)
    return (pointer[0],) + load_tuple(pointer + 1, count - 1)  # noqa: RUF005


def run_mma(run, a, b, d, metadata=None, selector=0, **options):
    """Run one MMA on registers that are indexed by lane."""
    atype, btype, shape = options["atype"], options.get("btype"), options["shape"]
    op, alayout, blayout = (
        options.get("op", "and"),
        options.get("alayout", "row"),
        options.get("blayout", "col"),
    )
    satfinite, sparse = options.get("satfinite", False), metadata is not None
    left, right, count = a.shape[1], b.shape[1], as_registers(d).shape[1]

    @cuda.jit
    def kernel(a, b, d, metadata):
        t = cuda.threadIdx.x
        acc = nh.registers(count, d.dtype)
        for i in unroll(count):
            acc[i] = d[t, i]
        ptx.mma_sync(
            acc,
            load_tuple(ptx.ptr(a, t), left),
            load_tuple(ptx.ptr(b, t), right),
            atype=atype,
            btype=btype,
            metadata=metadata[t] if sparse else None,
            selector=selector,
            shape=shape,
            satfinite=satfinite,
            op=op,
            alayout=alayout,
            blayout=blayout,
        )
        for i in unroll(count):
            d[t, i] = acc[i]

    run(kernel)[1, 32](a, b, as_registers(d), metadata if sparse else np.zeros(32, np.uint32))
    return d


@pytest.mark.parametrize(("atype", "btype", "dtype", "shape", "sparse"), MMA, ids=str)
def test_mma_sync(run, atype, btype, dtype, shape, sparse):
    random, (m, n, k), bits = (
        np.random.default_rng(0),
        parse_shape(shape),
        INPUT_BITS[get_input_type_name(atype)],
    )
    a, b, c = (
        make_random_values(random, atype, (m, k >> sparse)),
        make_random_values(random, btype, (k, n)),
        make_random_values(random, s8, (m, n)),
    )
    metadata, selector = (
        (make_random_metadata(random, atype, 32), get_selector_count(k, bits) - 1) if sparse else (None, 0)
    )
    left, right = (
        pack_registers(a[mma.get_a_coordinates(*a.shape, bits)], atype),
        pack_registers(b[mma.get_b_coordinates(k, bits)], btype),
    )
    d = c[mma.get_d_coordinates(m)].astype(dtype)
    run_mma(run, left, right, d, metadata, selector, atype=atype, btype=btype, shape=shape)
    expected = (expand_sparse(a, metadata, selector, bits) if sparse else a) @ b + c
    np.testing.assert_array_equal(d, expected[mma.get_d_coordinates(m)])


@pytest.mark.parametrize(("alayout", "blayout", "dtype"), [("row", "col", "f4"), ("col", "row", "f2")])
def test_m8n8k4_computes_four_mmas(run, alayout, blayout, dtype):
    a, b, c = (
        make_random_values(np.random.default_rng(n), f16, (4, m, n)) for m, n in ((8, 4), (4, 8), (8, 8))
    )
    in_a, in_b, in_d = mma.get_quadpair_coordinates(alayout, blayout, 8 * np.dtype(dtype).itemsize)
    options = {"atype": f16, "shape": "m8n8k4", "alayout": alayout, "blayout": blayout}
    d = run_mma(
        run, pack_registers(a[in_a], f16), pack_registers(b[in_b], f16), c[in_d].astype(dtype), **options
    )
    np.testing.assert_array_equal(d, (a @ b + c)[in_d])


def test_xor_counts_differing_bits_and_satfinite_clamps(run):
    a, b = np.full((32, 1), 0b0111, np.uint32), np.full((32, 1), 0b1100, np.uint32)
    assert (
        run_mma(run, a, b, np.zeros((32, 2), np.int32), atype="b1", shape="m8n8k128", op="xor") == 12
    ).all()
    top = np.full((32, 2), 2**31 - 2, np.int32)
    assert (run_mma(run, a, b, top, atype=s8, shape="m8n8k16", satfinite=True) == 2**31 - 1).all()


@pytest.mark.parametrize("in_registers", [False, True])
@pytest.mark.parametrize(
    ("atype", "btype", "dtype", "sparse"),
    [
        (*types, sparse)
        for types in COMMON
        for sparse in (False, True)
        if not sparse or get_input_type_name(types[0]) != "b1"
    ],
    ids=str,
)
def test_wgmma(run, atype, btype, dtype, sparse, in_registers):
    bits, n = INPUT_BITS[get_input_type_name(atype)], 16
    count, selector = n // (4 if dtype == "f2" else 2), int(sparse and bits > 8)
    sign, satfinite = (
        -1 if in_registers and dtype != "i4" else 1,
        in_registers and bits == 8 and dtype == "i4",
    )

    @cuda.jit
    def kernel(a_rows, b_rows, a_words, metadata, d):
        t = cuda.threadIdx.x
        a, b = smem.tile((64, 8), np.uint32, swizzle=32), smem.tile((n, 16), np.uint32, swizzle=64)
        for j in range(a_rows.shape[1]):
            if t < 64:
                a[t, j] = a_rows[t, j]
        for j in range(b_rows.shape[1]):
            if t < n:
                b[t, j] = b_rows[t, j]
        ptx.fence_proxy_async(space="shared::cta")
        cuda.syncthreads()
        acc = nh.registers(count, d.dtype)
        left = ptx.ld(ptx.ptr(a_words, t), 4) if in_registers else wgmma.descriptor(a, "a")
        thread_metadata = metadata[t] if sparse else None
        for i in unroll(count):
            acc[i] = d[t, i]
        ptx.fence_operand(acc)
        ptx.wgmma_fence()
        right = wgmma.descriptor(b.T, "b")
        ptx.wgmma_mma_async(
            acc,
            left,
            right,
            n=n,
            atype=atype,
            btype=btype,
            scale_b=sign,
            satfinite=satfinite,
            metadata=thread_metadata,
            selector=selector,
        )
        ptx.wgmma_commit_group()
        ptx.wgmma_wait_group(0)
        ptx.fence_operand(acc)
        for i in unroll(count):
            d[t, i] = acc[i]

    random, k = np.random.default_rng(0), 256 // bits
    a, b, c = (
        make_random_values(random, atype, (64, k)),
        make_random_values(random, btype, (n, k << sparse)),
        make_random_values(random, s8, (64, n)),
    )
    metadata, warps = make_random_metadata(random, atype, 128), np.split(a, 4)
    words = np.vstack([pack_registers(rows[mma.get_a_coordinates(16, k, bits)], atype) for rows in warps])
    per_thread = tuple(
        where(*np.indices((128, n // 2)))
        for where in (fragments.get_accumulator_row, fragments.get_accumulator_column)
    )
    d = c[per_thread].astype(dtype)
    run(kernel)[1, 128](pack_registers(a, atype), pack_registers(b, btype), words, metadata, as_registers(d))
    if sparse:
        a = np.vstack(
            [expand_sparse(*pair, selector, bits) for pair in zip(warps, np.split(metadata, 4), strict=True)]
        )
    np.testing.assert_array_equal(d, (sign * a @ b.T + c)[per_thread])


def test_sparse_wgmma_on_transposed_tiles(run):
    @cuda.jit
    def kernel(x, y, metadata, out):
        t = cuda.threadIdx.x
        a, b = smem.tile((16, 64), np.float16, swizzle=128), smem.tile((32, 64), np.float16, swizzle=64)
        for k in range(t >> 6, 32, 2):
            b[k, t & 63] = y[k, t & 63]
            if k < 16:
                a[k, t & 63] = x[t & 63, k]
        ptx.fence_proxy_async(space="shared::cta")
        cuda.syncthreads()
        acc, thread_metadata = wgmma.accumulator((64, 64)), metadata[t]
        left, right = wgmma.descriptor(a.T, "a"), wgmma.descriptor(b, "b")
        ptx.wgmma_fence()
        ptx.wgmma_mma_async(
            acc.values, left, right, n=64, atype=f16, trans_a=True, trans_b=True, metadata=thread_metadata
        )
        ptx.wgmma_commit_group()
        wgmma.wait()
        for i in unroll(len(acc)):
            out[acc.row(i), acc.column(i)] = acc[i]

    random, out = np.random.default_rng(0), np.zeros((64, 64), np.float32)
    a, b, metadata = (
        make_random_values(random, f16, (64, 16)),
        make_random_values(random, f16, (32, 64)),
        make_random_metadata(random, f16, 128),
    )
    run(kernel)[1, 128](a.astype(f16), b.astype(f16), metadata, out)
    whole = np.vstack(
        [expand_sparse(*pair, 0, 16) for pair in zip(np.split(a, 4), np.split(metadata, 4), strict=True)]
    )
    np.testing.assert_array_equal(out, whole @ b)


@pytest.mark.parametrize(("atype", "btype"), [(tf32, tf32), (e4m3, e5m2)], ids=str)
def test_the_building_block_takes_fp8_and_tf32(run, atype, btype):
    @cuda.jit
    def kernel(a_map, b_map, out):
        a, b = smem.tile((64, 128), a_map.dtype, swizzle=128), smem.tile((24, 128), b_map.dtype, swizzle=128)
        loaded = nh.pipeline.barrier()
        if cuda.threadIdx.x == 0:
            nh.tma.load(a, a_map, (0, 0), loaded)
            nh.tma.load(b, b_map, (0, 0), loaded)
            loaded.arrive()
        loaded.wait()
        acc = wgmma.accumulator((64, 24))
        wgmma.mma(acc, a, b.T)
        wgmma.wait()
        for i in unroll(len(acc)):
            out[acc.row(i), acc.column(i)] = acc[i]

    random, out = np.random.default_rng(0), np.zeros((64, 24), np.float32)
    a, b = make_random_values(random, atype, (64, 128)), make_random_values(random, btype, (24, 128))
    dropped = 2**-12 * (atype == tf32)  # below the bits that tf32 keeps
    maps = (
        nh.TensorMap((x * (1 + dropped)).astype(dtype), (len(x), 128 // dtype.itemsize), swizzle=128)
        for x, dtype in ((a, atype), (b, btype))
    )
    run(kernel)[1, 128](*maps, out)
    np.testing.assert_array_equal(out, a @ b.T)


def test_movmatrix_transposes(run):
    @cuda.jit
    def kernel(words):
        words[cuda.threadIdx.x] = ptx.movmatrix(words[cuda.threadIdx.x])

    x = np.arange(64, dtype=np.uint16).reshape(8, 8)
    expected = x.T.copy()
    run(kernel)[1, 32](x.view(np.uint32).ravel())
    np.testing.assert_array_equal(x, expected)
