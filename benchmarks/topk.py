"""`kernels.topk` against `torch.topk`, and a copy of the input."""

import torch
from suite import Case, Table, format_shape, run_benchmark
from timing import format_dtype, get_gpu_environment, measure_gpu_times

import numba_hopper as nh

DISTRIBUTIONS = {
    "normal": lambda x: x,
    "sorted": lambda x: x.sort().values,
    "all equal": torch.ones_like,
}


def measure_topk(row_count, length, k, dtype=torch.float32, distribution="normal"):
    x = DISTRIBUTIONS[distribution](torch.randn(row_count, length, device="cuda", dtype=dtype))
    destination = torch.empty_like(x)
    values, indices = nh.kernels.topk(x, k)
    assert torch.equal(values, torch.topk(x, k).values)
    assert torch.equal(values, x.gather(1, indices))
    ours_us, baseline_us, copy_us = measure_gpu_times(
        lambda: nh.kernels.topk(x, k), lambda: torch.topk(x, k), lambda: destination.copy_(x), round_count=5
    )
    return {
        "shape": format_shape(row_count, length),
        "k": k,
        "dtype": format_dtype(dtype),
        "distribution": distribution,
        "ours_us": ours_us,
        "baseline_us": baseline_us,
        "copy_us": copy_us,
        "speedup": baseline_us / ours_us,
    }


def make_cases():
    for dtype in (torch.float32, torch.bfloat16):
        for row_count in (1, 8, 32, 64):
            yield Case(measure_topk, row_count, 131072, 50, dtype, at_least={"speedup": 4})
    for distribution in ("sorted", "all equal"):
        yield Case(measure_topk, 8, 131072, 50, torch.float32, distribution)
    for arguments in ((8, 131072, 1024), (2000, 50257, 40), (20, 200019, 256), (16384, 256, 8)):
        yield Case(measure_topk, *arguments)
    for k in (50, 1024):
        yield Case(measure_topk, 1, 10**7, k)


TABLES = {"topk": Table([*make_cases()])}

if __name__ == "__main__":
    run_benchmark(__file__, TABLES, get_gpu_environment)
