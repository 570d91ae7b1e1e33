"""`demo`: an exchange through distributed shared memory, and the GEMM."""

import textwrap
from collections.abc import Callable

import numpy as np
from numba import cuda

import numba_hopper as nh
from numba_hopper import cluster, ptx
from numba_hopper.kernels.gemm import gemm_kernel
from numba_hopper.runtime import backends
from numba_hopper.runtime.arrays import Array

BLOCKS, THREADS = 4, 128


@cuda.jit
def ring(out: Array) -> None:
    """Each thread sends its number to the next block of its cluster."""
    cluster.dims(BLOCKS)
    received = cuda.shared.array(THREADS, np.int32)
    bar = cuda.shared.array(1, np.uint64)
    t, next_rank = cuda.threadIdx.x, (cluster.rank() + 1) % BLOCKS
    if t == 0:
        ptx.mbarrier_init(bar, 1)
        ptx.mbarrier_arrive_expect_tx(bar, 4 * THREADS)
        ptx.fence_mbarrier_init()
    cluster.sync()
    ptx.st_async(ptx.mapa(ptx.ptr(received, t), next_rank), cuda.grid(1), ptx.mapa(bar, next_rank))
    ptx.mbarrier_wait_parity(bar, 0)
    out[cuda.blockIdx.x, t] = received[t]


def _check_ring(out: Array) -> None:
    sent = np.arange(out.size).reshape(-1, BLOCKS, THREADS)
    np.testing.assert_array_equal(out, np.roll(sent, 1, axis=1).reshape(out.shape))


def _make_matrices(size: int) -> Array:
    return np.random.default_rng(0).standard_normal((2, size, size), np.float32).astype(np.float16)


def _check_gemm(out: Array, a: Array, b: Array) -> None:
    rows = slice(None, None, max(len(a) // 256, 1) | 1)
    expected = a[rows].astype(np.float32) @ b.astype(np.float32)
    np.testing.assert_allclose(out[rows].astype(np.float32), expected, rtol=2e-3, atol=2e-2)


def _measure_microseconds(launch: Callable[[], object], call_count: int = 50) -> float:
    start, end = cuda.event(), cuda.event()
    launch()
    start.record()
    for _ in range(call_count):
        launch()
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end) / call_count


def _run_on_gpu() -> None:
    print(f"Running on {cuda.get_current_device().name}.\n")
    out, launch = cuda.device_array((128, THREADS), np.int32), nh.launcher(ring)[128, THREADS]
    time = _measure_microseconds(lambda: launch(out))
    _check_ring(out.copy_to_host())
    print(
        f"ring: {len(out)} blocks in clusters of {BLOCKS} exchanged values, {time:.1f} us a launch. Correct."
    )
    size = 4096
    a, b = _make_matrices(size)
    device_a, device_b, out = cuda.to_device(a), cuda.to_device(b), cuda.device_array_like(a)
    time = _measure_microseconds(lambda: nh.kernels.matmul(device_a, device_b, out=out))
    _check_gemm(out.copy_to_host(), a, b)
    print(
        f"gemm: M = N = K = {size} in f16 took {time:.0f} us, {2e-6 * size**3 / time:.0f} TFLOP/s. Correct."
    )


def _compile_kernels() -> None:
    print("\nCompiled for an H100:")
    maps = [nh.TensorMap(_make_matrices(256)[0], box, swizzle=128) for box in ((128, 64), (64, 64), (64, 64))]
    for kernel, args in (
        (ring, (np.zeros((BLOCKS, THREADS), np.int32),)),
        (gemm_kernel(256, False, False), (*maps, *np.ones(3, np.int32))),
    ):
        print(f"  {nh.compile_for(kernel, args)}")


@cuda.jit
def kernel_with_missing_sync(out: Array) -> None:
    """A data race: no barrier orders the read of the remote block's memory after its write."""
    cluster.dims(2)
    value = cuda.shared.array(1, np.int32)
    value[0] = -1
    cluster.sync()
    value[0] = cluster.rank()
    out[cluster.rank()] = cluster.map(value, 1 - cluster.rank())[0]
    cluster.sync()


def _simulate_kernels() -> None:
    print("\nIn the simulator, with every check on:")
    out = np.zeros((2 * BLOCKS, THREADS), np.int32)
    nh.simulate(ring)[len(out), THREADS](out)
    _check_ring(out)
    print(f"  ring: {len(out)} blocks in clusters of {BLOCKS} exchanged values. Correct.")
    a, b = _make_matrices(256)
    _check_gemm(nh.kernels.matmul(a, b), a, b)
    print(f"  gemm: M = N = K = {len(a)} in f16. Correct.")
    print("\nAnd a kernel with a data race:")
    try:
        nh.simulate(kernel_with_missing_sync)[2, 1](np.zeros(2, np.int32))
    except nh.errors.KernelError as error:
        print(textwrap.indent(f"{type(error).__name__}: {error}", "  "))


def main() -> None:
    """Run on the GPU if there is one; otherwise compile, if possible, and simulate."""
    if not (problem := backends.find_gpu_problem()):
        _run_on_gpu()
        return
    print(f"Not running on a GPU: {problem}.")
    if not backends.find_compiler_problem():
        _compile_kernels()
    _simulate_kernels()
