"""`kernels.bincount` against PyTorch and CuPy. All three synchronize, so the times are of whole calls."""

import cupy
import torch
from suite import Case, Table, run_benchmark
from timing import compile_baseline, format_dtype, get_gpu_environment, measure_gpu_times, measure_wall_times

import numba_hopper as nh

# Each maps uniform samples in [0, 1) to values in [0, bins).
DISTRIBUTIONS = {
    "uniform": lambda samples, bins: samples * bins,
    "Zipf": lambda samples, bins: torch.randperm(bins, device="cuda")[(bins**samples).long() - 1],
    "normal": lambda samples, bins: torch.randn_like(samples).mul(bins / 32).add(bins / 2).clamp(0, bins - 1),
    "half in one bin": lambda samples, bins: (2 * samples - 1).clamp(min=0) * bins,
    "sorted": lambda samples, bins: torch.arange(len(samples), device="cuda") * bins // len(samples),
}


def count_with_index_add(counts, x):
    """A histogram that `torch.compile` can compile. Given `torch.bincount`, it only calls it."""
    return torch.zeros_like(counts).index_add(0, x, counts.new_ones(1).expand(len(x)))


def measure_bincount(log2_count, bins, distribution, dtype, with_compiled=False):
    samples = torch.rand(2**log2_count, device="cuda", dtype=torch.float64)
    x = DISTRIBUTIONS[distribution](samples, bins).to(dtype)
    del samples
    counts, cupy_x = nh.kernels.bincount(x, bins), cupy.asarray(x)
    assert torch.equal(counts, torch.bincount(x, minlength=bins))
    functions = {
        "ours_us": lambda: nh.kernels.bincount(x, bins),
        "torch_us": lambda: torch.bincount(x, minlength=bins),
        "cupy_us": lambda: cupy.bincount(cupy_x, minlength=bins),
    }
    if with_compiled:
        compiled = compile_baseline(count_with_index_add, dynamic=True)
        functions["compiled_us"] = lambda: compiled(counts, x)
    times = dict(zip(functions, measure_wall_times(*functions.values()), strict=True))
    graph_us, copy_us = measure_gpu_times(functions["ours_us"], x.clone, call_count=4, round_count=3)
    cupy.get_default_memory_pool().free_all_blocks()
    return {
        "value_count": f"2^{log2_count}",
        "dtype": format_dtype(dtype),
        "bins": bins,
        "distribution": distribution,
        **times,
        "graph_tb_s": 1e-6 * x.nbytes / graph_us,
        "copy_tb_s": 2e-6 * x.nbytes / copy_us,
        "speedup": min(times["torch_us"], times["cupy_us"]) / times["ours_us"],
    }


def make_cases():
    targets = {"speedup": 3}
    for dtype in (torch.int32, torch.int64):
        for distribution in ("uniform", "Zipf"):
            for bins in (2**16, 2**17, 2**18):
                with_compiled = distribution == "uniform"  # on skewed values, it takes seconds per call
                yield Case(measure_bincount, 27, bins, distribution, dtype, with_compiled, at_least=targets)
    for distribution in ("normal", "half in one bin", "sorted"):
        yield Case(measure_bincount, 27, 200_000, distribution, torch.int32, at_least=targets)
    for log2_count, bins in ((27, 256), (27, 10**6), (27, 10**7), (22, 50_257), (14, 1000)):
        yield Case(measure_bincount, log2_count, bins, "uniform", torch.int32)


TABLES = {"bincount": Table([*make_cases()])}

if __name__ == "__main__":
    run_benchmark(__file__, TABLES, get_gpu_environment)
