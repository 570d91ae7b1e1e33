"""The simulator, with all checks on: plain kernels against Numba's simulator, and `nh.kernels` on their own.

It needs no GPU, and each measurement gets a fresh process. It uses only released public names, so
`PYTHONPATH` can select an older version to compare with.
"""

import multiprocessing
import os
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from numba import cuda, float32
from suite import Case, Table, get_cpu_environment, run_benchmark

import numba_hopper as nh

BLOCK_SIZE, TILE = 256, 16


@cuda.jit
def reduce_blocks(out, x):
    partial = cuda.shared.array(BLOCK_SIZE, float32)
    t = cuda.threadIdx.x
    partial[t] = x[cuda.grid(1)]
    cuda.syncthreads()
    stride = BLOCK_SIZE // 2
    while stride:
        if t < stride:
            partial[t] += partial[t + stride]
        cuda.syncthreads()
        stride //= 2
    if t == 0:
        out[cuda.blockIdx.x] = partial[0]


@cuda.jit
def scan_blocks(out, x):
    sums = cuda.shared.array((2, BLOCK_SIZE), float32)
    t = cuda.threadIdx.x
    sums[0, t] = x[cuda.grid(1)]
    cuda.syncthreads()
    buffer, distance = 0, 1
    while distance < BLOCK_SIZE:
        sums[1 - buffer, t] = (
            sums[buffer, t] + sums[buffer, t - distance] if t >= distance else sums[buffer, t]
        )
        cuda.syncthreads()
        buffer, distance = 1 - buffer, 2 * distance
    out[cuda.grid(1)] = sums[buffer, t]


@cuda.jit
def multiply_tiles(c, a, b):
    a_tile = cuda.shared.array((TILE, TILE), float32)
    b_tile = cuda.shared.array((TILE, TILE), float32)
    column, row = cuda.grid(2)
    x, y = cuda.threadIdx.x, cuda.threadIdx.y
    total = float32(0)
    for start in range(0, a.shape[1], TILE):
        a_tile[y, x], b_tile[y, x] = a[row, start + x], b[start + y, column]
        cuda.syncthreads()
        for k in range(TILE):
            total += a_tile[y, k] * b_tile[k, x]
        cuda.syncthreads()
    c[row, column] = total


def make_plain_problem(name, block_count):
    """A kernel, its launch configuration, its arguments with the output first, and the expected output."""
    rng = np.random.default_rng(0)
    x, configuration = rng.standard_normal((block_count, BLOCK_SIZE), np.float32), (block_count, BLOCK_SIZE)
    if name == "reduction":
        return reduce_blocks, configuration, (np.zeros(block_count, np.float32), x.ravel()), x.sum(1)
    if name == "scan":
        return scan_blocks, configuration, (np.zeros(x.size, np.float32), x.ravel()), x.cumsum(1).ravel()
    a = rng.standard_normal((block_count // 4 * TILE, 64), np.float32)
    b = rng.standard_normal((64, 64), np.float32)
    return multiply_tiles, ((4, block_count // 4), (TILE, TILE)), (np.zeros_like(a), a, b), a @ b


def time_plain_kernel(name, block_count, seed, trace_memory=False):
    """Wall time of the first launch and the best of three, and peak MB. With `seed=None`, one of Numba's."""
    kernel, configuration, args, expected = make_plain_problem(name, block_count)
    launch = (kernel if seed is None else nh.simulate(kernel, seed))[configuration]
    times = []
    for _ in range(1 if seed is None else 3):
        start = time.perf_counter()
        launch(*args)
        times.append(time.perf_counter() - start)
    np.testing.assert_allclose(args[0], expected, atol=1e-3)
    if trace_memory:
        tracemalloc.start()
        launch(*args)
    return times[0], min(times), tracemalloc.get_traced_memory()[1] / 1e6


def compute_softmax(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def make_library_problem(operation):
    """A description, the arguments, the expected result and the absolute tolerance."""
    rng = np.random.default_rng(0)
    match operation:
        case "matmul":
            a, b = rng.integers(-2, 3, (2, 256, 256)).astype(np.float16)
            return "256 x 256 x 256, f16", (a, b), np.float32(a) @ np.float32(b), 0
        case "attention":
            args = rng.standard_normal((3, 1, 1, 128, 64)).astype(np.float16)
            q, k, v = np.float64(args)
            return "one head of 128 x 64, f16", args, compute_softmax(q @ k.mT / 8) @ v, 2e-3
        case "softmax":
            x = rng.standard_normal((8, 4096), np.float32)
            return "8 x 4096, float32", (x,), compute_softmax(np.float64(x)), 1e-7
        case "topk":
            x = rng.standard_normal((2, 8192), np.float32)
            indices = np.argsort(-x, kind="stable")[:, :50]
            return "50 of 2 x 8192, float32", (x, 50), (np.take_along_axis(x, indices, 1), indices), 0
        case "jacobi":
            grid = rng.standard_normal((128, 128), np.float32)
            u = grid.copy()
            for _ in range(4):
                u[1:-1, 1:-1] = ((u[:-2, 1:-1] + u[1:-1, :-2]) + (u[2:, 1:-1] + u[1:-1, 2:])) * 0.25
            return "128 x 128, 4 steps, float32", (grid, 4), u, 0


def time_library_kernel(operation):
    """CPU time of the first and the second call on NumPy arrays, which are simulated when there is no GPU."""
    assert not nh.has_gpu()
    description, args, expected, tolerance = make_library_problem(operation)
    function, row = getattr(nh.kernels, operation), {"operation": operation, "problem": description}
    for key in ("first_cpu_s", "second_cpu_s"):
        start = time.process_time()
        result = function(*args)
        row[key] = time.process_time() - start
        np.testing.assert_allclose(np.float64(result), expected, rtol=0, atol=tolerance)
    return row


def run_in_new_process(function, *args, numba_simulator=False):
    # With one BLAS thread, CPU time does not count the spinning of idle ones.
    os.environ.update(
        NUMBA_ENABLE_CUDASIM=str(int(numba_simulator)), CUDA_VISIBLE_DEVICES="", OPENBLAS_NUM_THREADS="1"
    )
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def measure_against_numba(name):
    numba_s, _, _ = run_in_new_process(time_plain_kernel, name, 16, None, numba_simulator=True)
    first_s, later_s, _ = run_in_new_process(time_plain_kernel, name, 16, 0)
    _, seed_1_s, _ = run_in_new_process(time_plain_kernel, name, 16, 1)
    times = {"numba_s": numba_s, "first_s": first_s, "later_s": later_s, "seed_1_s": seed_1_s}
    return {"kernel": name, **times, "speedup": numba_s / first_s}


def measure_scaling(name, seed):
    row = {"kernel": name, "seed": seed}
    for block_count in (16, 160):
        _, seconds, peak_mb = run_in_new_process(time_plain_kernel, name, block_count, seed, True)
        row |= {f"blocks_{block_count}_s": seconds, f"blocks_{block_count}_mb": peak_mb}
    return row


PLAIN_KERNELS = "reduction", "scan", "tiled matmul"
OPERATIONS = "matmul", "attention", "softmax", "topk", "jacobi"
TABLES = {
    "library": Table([Case(run_in_new_process, time_library_kernel, operation) for operation in OPERATIONS]),
    "plain": Table([Case(measure_against_numba, name, at_least={"speedup": 20}) for name in PLAIN_KERNELS]),
    "scaling": Table([Case(measure_scaling, name, seed) for seed in (0, 1) for name in PLAIN_KERNELS]),
}

if __name__ == "__main__":
    run_benchmark(__file__, TABLES, get_cpu_environment)
