import numpy as np
import pytest
from numba import cuda
from numpy.lib.stride_tricks import sliding_window_view

import numba_hopper as nh
from numba_hopper import ptx

PIXELS, CHANNELS = 24, 4


@pytest.mark.parametrize(
    ("size", "taps", "padding", "stride", "tap"),
    [
        ((7,), (3,), (1,), (1,), (2,)),
        ((4, 5), (3, 2), (1, 0), (1, 1), (0, 1)),
        ((5, 8), (2, 3), (0, 1), (2, 3), (1, 2)),
        ((2, 3, 4), (1, 2, 3), (0, 1, 1), (1, 1, 2), (0, 1, 2)),
    ],
)
def test_im2col_gives_one_tap_of_a_convolution(run, size, taps, padding, stride, tap):
    lower = tuple(-p for p in padding)
    upper = tuple(p - (r - 1) for p, r in zip(padding, taps, strict=True))
    start = (0, *lower[:-1], lower[-1] + stride[-1], CHANNELS)

    @cuda.jit
    def kernel(images, out):
        buffer = cuda.shared.array((PIXELS, CHANNELS), np.float32, alignment=128)
        bar = cuda.shared.array(1, np.uint64)
        ptx.mbarrier_init(bar, 1)
        ptx.mbarrier_arrive_expect_tx(bar, images.nbytes)
        ptx.cp_async_bulk_prefetch_tensor_im2col(images, start, tap)
        ptx.cp_async_bulk_tensor_im2col_g2s(buffer, images, start, tap, bar)
        ptx.mbarrier_wait_parity(bar, 0)
        for i in range(PIXELS):
            ptx.st(ptx.ptr(out, i), ptx.ld(ptx.ptr(buffer, i), CHANNELS))

    x = np.random.default_rng(0).random((3, *size, 2 * CHANNELS), np.float32)
    out = np.ones((PIXELS, CHANNELS), np.float32)
    run(kernel)[1, 1](nh.Im2colMap(x, out.shape, lower=lower, upper=upper, stride=stride), out)
    padded = np.pad(x, [(0, 2), *((p, p) for p in padding), (0, 0)])
    windows = sliding_window_view(padded, taps, tuple(range(1, len(size) + 1)))
    seen = windows[:, *(slice(None, None, step) for step in stride), CHANNELS:, *tap]
    np.testing.assert_array_equal(out, seen.reshape(-1, CHANNELS)[1 : 1 + PIXELS])


def test_im2col_stores_consecutive_pixels(run):
    @cuda.jit
    def kernel(x, images):
        buffer = cuda.shared.array((PIXELS, CHANNELS), np.float32, alignment=128)
        for i in range(PIXELS):
            ptx.st(ptx.ptr(buffer, i), ptx.ld(ptx.ptr(x, i), CHANNELS))
        ptx.fence_proxy_async(space="shared::cta")
        ptx.cp_async_bulk_tensor_im2col_s2g(images, (0, 2, 1, 0), buffer)
        ptx.cp_async_bulk_commit_group()
        ptx.cp_async_bulk_wait_group(0)

    x, out = (
        np.random.default_rng(0).random((PIXELS, CHANNELS), np.float32),
        np.zeros((2, 3, 5, 8), np.float32),
    )
    run(kernel)[1, 1](x, nh.Im2colMap(out, x.shape))
    np.testing.assert_array_equal(out.reshape(30, 8), np.pad(x[:19], ((11, 0), (0, 4))))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4, 8), {}, "1 to 3 spatial axes"),
        ((1, 4, 4, 8), {"lower": -129}, "from -128 to 127"),
        ((1, 4, 4, 8), {"stride": (1, 1, 1)}, "or 2 of them"),
        ((1, 4, 8), {"upper": -4}, "leave no position"),
    ],
)
def test_an_invalid_im2col_map_is_rejected(shape, options, message):
    with pytest.raises(nh.errors.LaunchError, match=message):
        nh.Im2colMap(np.zeros(shape, np.float32), (8, 4), **options)
