import math

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import cluster, ptx
from numba_hopper.layout.tiles import apply_swizzle

EVICT_LAST = 0x14F0000000000000


def slice_padded(array, coords, box, fill=0):
    padded = np.pad(array, 16, constant_values=fill)
    return padded[
        tuple(slice(16 + start, 16 + start + size) for start, size in zip(coords, box, strict=True))
    ]


def make_load_kernel(words, multicast=None, hint=None):
    @cuda.jit
    def kernel(source, coords, out):
        cluster.dims(2)
        data = cuda.shared.array(words, np.uint32, alignment=1024)
        bar = cuda.shared.array(1, np.uint64)
        t = cuda.threadIdx.x
        if t == 0:
            ptx.prefetch_tensormap(source)
            ptx.mbarrier_init(bar, 1)
            ptx.mbarrier_arrive_expect_tx(bar, source.nbytes)
            ptx.fence_mbarrier_init()
        cluster.sync()
        if t == 0 and cluster.rank() == 0:
            ptx.cp_async_bulk_tensor_g2s(data, source, coords, bar, multicast=multicast, cache_hint=hint)
            if multicast is None:
                ptx.cp_async_bulk_tensor_g2s(ptx.mapa(data, 1), source, coords, ptx.mapa(bar, 1))
        ptx.mbarrier_wait_parity(bar, 0)
        for i in range(t, words, 32):
            out[cluster.rank(), i] = data[i]
        cluster.sync()

    return kernel


@pytest.mark.parametrize(("multicast", "hint"), [(None, None), (3, None), (3, EVICT_LAST)])
@pytest.mark.parametrize("rank", range(1, 6))
def test_loads_clip_at_both_edges(run, rank, multicast, hint):
    shape, box, coords = (3, 2, 4, 3, 12)[-rank:], (2, 2, 3, 2, 8)[-rank:], (2, 0, -1, 1, 8)[-rank:]
    x = np.arange(1, 1 + math.prod(shape), dtype=np.uint32).reshape(shape)
    out = np.zeros((2, math.prod(box)), np.uint32)
    run(make_load_kernel(math.prod(box), multicast, hint))[2, 32](nh.TensorMap(x, box), coords, out)
    inside = tuple(slice(max(c, 0), c + size) for c, size in zip(coords, box, strict=True))
    expected = np.zeros(box, np.uint32)
    expected[
        tuple(slice(max(-c, 0), max(-c, 0) + n) for c, n in zip(coords, x[inside].shape, strict=True))
    ] = x[inside]
    np.testing.assert_array_equal(out, [expected.ravel()] * 2)


@pytest.mark.parametrize("swizzle", [32, 64, 128])
def test_swizzles_follow_the_address(run, swizzle):
    x = np.arange(16 * 64, dtype=np.uint32).reshape(16, 64)
    box = (16, swizzle // 4)
    out = np.zeros((2, math.prod(box)), np.uint32)
    run(make_load_kernel(math.prod(box)))[2, 32](nh.TensorMap(x, box, swizzle), (0, 32), out)
    offsets = apply_swizzle(4 * np.arange(math.prod(box)), swizzle) // 4
    np.testing.assert_array_equal(out[0, offsets], slice_padded(x, (0, 32), box).ravel())


def test_nan_fill_of_a_view_with_ragged_rows(run):
    x = np.arange(64, dtype=np.float32).reshape(4, 16)[::2, :7]
    out = np.zeros((2, 32), np.uint32)
    run(make_load_kernel(32))[2, 32](nh.TensorMap(x, (4, 8), fill="nan"), (0, 0), out)
    np.testing.assert_array_equal(out[0].view(np.float32), slice_padded(x, (0, 0), (4, 8), np.nan).ravel())


@pytest.mark.parametrize("hint", [None, EVICT_LAST])
@pytest.mark.parametrize("rank", range(1, 6))
def test_stores_skip_out_of_bounds_elements(run, rank, hint):
    shape, box, coords = (3, 2, 4, 3, 12)[-rank:], (2, 2, 3, 2, 8)[-rank:], (2, 0, 2, 1, 8)[-rank:]
    words = math.prod(box)

    @cuda.jit
    def kernel(target):
        data = cuda.shared.array(words, np.int32, alignment=128)
        for i in range(cuda.threadIdx.x, words, 32):
            data[i] = i + 1
        ptx.fence_proxy_async(space="shared::cta")
        cuda.syncthreads()
        if ptx.elect_sync():
            ptx.cp_async_bulk_tensor_s2g(target, coords, data, cache_hint=hint)
            ptx.cp_async_bulk_commit_group()
            ptx.cp_async_bulk_wait_group(0)

    whole, expected = np.zeros((2, *shape[:-1], 20), np.int32)
    run(kernel)[1, 32](nh.TensorMap(whole[..., :12], box))
    inside = expected[..., :12][tuple(slice(c, c + size) for c, size in zip(coords, box, strict=True))]
    inside[...] = np.arange(1, words + 1).reshape(box)[tuple(map(slice, inside.shape))]
    np.testing.assert_array_equal(whole, expected)
