import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import smem

pytestmark = pytest.mark.compiler


def use_large_tiles(out):
    small, wide = smem.tile(3, np.int8), smem.tiles(2, (256, 64), np.float32, 128)
    array = cuda.shared.array(3, np.int8)
    t = cuda.threadIdx.x
    small[t], array[t], wide[0][0, t], wide[1][255, 61 + t] = 1, 2, 3, 4
    cuda.syncthreads()
    out[t] = small[2 - t] + 10 * array[2 - t] + 100 * wide[0][0, 2 - t] + 1000 * wide[1][255, 63 - t]
    out[t] += wide.base.address % 1024 + nh.ptx.ptr(array).address % 16


@pytest.fixture(params=["installed", "CUDA 12"])
def static_limit(request, monkeypatch):
    if request.param == "CUDA 12":
        monkeypatch.setattr("numba_hopper.lowering.shared_memory.get_static_limit", lambda arch: 48 * 1024)


@pytest.mark.parametrize("lto", [True, False])
def test_the_report_counts_static_and_relocated_tiles(static_limit, lto):
    report = nh.compile_for(cuda.jit(use_large_tiles, lto=lto), (np.zeros(3, np.float32),))
    assert 128 * 1024 < report.shared_bytes <= 131 * 1024


@pytest.mark.gpu
def test_large_tiles_need_no_launch_option(static_limit):
    kernel, out = cuda.jit(use_large_tiles), cuda.to_device(np.zeros((2, 3), np.float32))
    kernel[1, 3](out[0])
    nh.launcher(kernel)[1, 3](out[1])
    assert (out.copy_to_host() == 4321).all()
