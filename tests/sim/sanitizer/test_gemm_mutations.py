"""Mutation test: remove each wait and fence of the GEMM in turn. Every unsafe removal must be reported."""

import contextlib
import sys

import numpy as np

import numba_hopper as nh
from numba_hopper import ptx
from numba_hopper.errors import DataRace, Deadlock, Misuse
from numba_hopper.kernels.gemm.tutorial import CLUSTER_M, THREADS, gemm_kernel
from numba_hopper.sim import cuda_api
from numba_hopper.sim.core.errors import iterate_frames
from numba_hopper.sim.frontend import translation

SYNCHRONIZATION = (
    *(ptx.bar_sync, ptx.barrier_cluster_arrive, ptx.barrier_cluster_wait),
    *(ptx.fence_mbarrier_init, ptx.fence_proxy_async),
    *(ptx.mbarrier_arrive, ptx.mbarrier_arrive_expect_tx, ptx.mbarrier_wait_parity),
    *(ptx.cp_async_bulk_commit_group, ptx.cp_async_bulk_wait_group),
    *(ptx.wgmma_fence, ptx.wgmma_commit_group, ptx.wgmma_wait_group),
)

REDUNDANT_SITES = {
    ("syncthreads", "_sync_after_init", "create", "gemm"),  # the cluster's barrier follows at once
    ("bar_sync", "sync", "store_wait", "gemm"),  # at the very end, only the issuing thread need wait
}


def run_gemm():
    """One cluster takes two tiles, so the pipeline's stage index wraps and the output buffers are reused."""
    a, b = np.ones((256, 256), np.float16), np.ones((256, 256), np.float16)
    c = np.zeros((256, 256), np.float16)
    maps = nh.TensorMap(a, (128, 64), 128), nh.TensorMap(b, (64, 64), 128), nh.TensorMap(c, (64, 64), 128)
    nh.simulate(gemm_kernel(128, False, False))[CLUSTER_M, THREADS](*maps, *np.int32([1, 2, 4]))
    assert (c == 256).all()


def test_removing_any_synchronization_is_detected(monkeypatch, request):
    gemm_kernel.cache_clear()  # a kernel keeps the functions that its first launch saw
    request.addfinalizer(gemm_kernel.cache_clear)
    sites, removed = {}, []

    def make_removable(name, function):
        def call(*args, **kwargs):
            stack = list(iterate_frames(sys._getframe(1)))[:-2]
            site = (name, 0), *((frame.f_code.co_name, frame.f_lasti) for frame in stack)
            sites[site] = None
            return None if site in removed else function(*args, **kwargs)

        return call

    def get_callable(declaration, real=translation.get_callable):
        function = real(declaration)
        return make_removable(declaration.__name__, function) if declaration in SYNCHRONIZATION else function

    monkeypatch.setattr(translation, "get_callable", get_callable)
    monkeypatch.setattr(
        cuda_api.CUDA, "syncthreads", make_removable("syncthreads", cuda_api.CUDA.syncthreads)
    )
    run_gemm()
    assert len(sites) >= 15
    undetected = set()
    for site in list(sites):
        removed[:] = [site]
        with contextlib.suppress(DataRace, Deadlock, Misuse):
            run_gemm()
            undetected.add(tuple(name for name, _ in site))
    assert undetected <= REDUNDANT_SITES
