"""`kernels.jacobi` against a plain Numba kernel that a CUDA graph launches once per step.

The baseline is compiled for its shape, loads a strip of rows before it stores any, and gets the best of
several batch sizes. The smaller ones take a few grids through all the steps, so that they stay in L2.
"""

import functools

import numpy as np
import torch
from numba import cuda
from suite import Case, Table, format_shape, run_benchmark
from timing import compile_baseline, format_dtype, get_gpu_environment, measure_gpu_times

import numba_hopper as nh

STRIP_ROWS, BLOCK_SIZE = 8, 128
BATCH_BYTES = 8 << 20, 12 << 20, 16 << 20  # of the grids in a batch; double buffering needs twice as much L2


@functools.cache
def make_baseline_launcher(row_count, column_count, scalar_type):
    @cuda.jit
    def sweep(new, old):
        column, top = cuda.grid(1), cuda.blockIdx.y * STRIP_ROWS + 1
        if not 0 < column < column_count - 1:
            return
        first = (cuda.blockIdx.z * row_count + min(top, row_count - 1 - STRIP_ROWS)) * column_count + column
        means = cuda.local.array(STRIP_ROWS, scalar_type)
        for i in range(STRIP_ROWS):
            index = first + i * column_count
            north_west = old[np.uint64(index - column_count)] + old[np.uint64(index - 1)]
            south_east = old[np.uint64(index + column_count)] + old[np.uint64(index + 1)]
            means[i] = (north_west + south_east) * scalar_type(0.25)
        for i in range(STRIP_ROWS):
            new[np.uint64(first + i * column_count)] = means[i]

    return nh.launcher(sweep)


def run_baseline(grids, steps, batch_size):
    """Sweep between two copies of `grids`, `batch_size` grids at a time."""
    grid_count, row_count, column_count = grids.shape
    scalar_type = np.float32 if grids.dtype == torch.float32 else np.float64
    launcher = make_baseline_launcher(row_count, column_count, scalar_type)
    buffers = grids.clone(), grids.clone()
    blocks = nh.cdiv(column_count, BLOCK_SIZE), nh.cdiv(row_count - 2, STRIP_ROWS)
    for first in range(0, grid_count, batch_size):
        views = [buffer[first : first + batch_size].view(-1) for buffer in buffers]
        launch = launcher[(*blocks, min(batch_size, grid_count - first)), BLOCK_SIZE]
        for step in range(steps):
            launch(views[~step & 1], views[step & 1])
    return buffers[steps & 1]


def sweep_in_torch(u):
    inner = ((u[:, :-2, 1:-1] + u[:, 1:-1, :-2]) + (u[:, 2:, 1:-1] + u[:, 1:-1, 2:])) * 0.25
    return u.slice_scatter(u[:, 1:-1].slice_scatter(inner, 2, 1, -1), 1, 1, -1)


def measure_jacobi(shape, steps, dtype, with_compiled=False):
    grids = torch.randn(shape, device="cuda", dtype=dtype)
    out, grid_bytes = torch.full_like(grids, float("nan")), grids[0].nbytes
    batch_sizes = [
        len(grids),
        *{size // grid_bytes for size in BATCH_BYTES if grid_bytes <= size < grids.nbytes},
    ]
    ours_us, *baseline_us = measure_gpu_times(
        lambda: nh.kernels.jacobi(grids, steps, out=out),
        *(functools.partial(run_baseline, grids, steps, batch_size) for batch_size in batch_sizes),
        call_count=1,
        round_count=3,
    )
    assert torch.equal(out, run_baseline(grids, steps, batch_sizes[-1]))
    row = {
        "shape": format_shape(*shape),
        "steps": steps,
        "dtype": format_dtype(dtype),
        "ours_ms": ours_us / 1e3,
        "unbatched_ms": baseline_us[0] / 1e3,
        "baseline_ms": min(baseline_us) / 1e3,
        "copy_tb_s": 2e-6 * grids.nbytes / measure_gpu_times(grids.clone, round_count=2)[0],
        "speedup": min(baseline_us) / ours_us,
    }
    if with_compiled:
        compiled = compile_baseline(sweep_in_torch)
        row["compiled_ms"] = measure_gpu_times(lambda: compiled(grids), round_count=3)[0] * steps / 1e3
    return row


def make_cases():
    for dtype in (torch.float32, torch.float64):
        yield Case(measure_jacobi, (64, 512, 512), 1000, dtype, True, at_least={"speedup": 5})
    for shape in ((1, 512, 512), (40, 513, 513), (4000, 50, 70), (1, 2000, 3000), (1, 10_000, 10_000)):
        yield Case(measure_jacobi, shape, 500, torch.float32)
    yield Case(measure_jacobi, (1, 2000, 3000), 500, torch.float64)
    yield Case(measure_jacobi, (64, 512, 512), 10, torch.float32)


TABLES = {"jacobi": Table([*make_cases()])}

if __name__ == "__main__":
    run_benchmark(__file__, TABLES, get_gpu_environment)
