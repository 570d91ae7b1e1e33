"""`kernels.matmul` and `grouped_matmul` against PyTorch (cuBLAS), on random data, in bf16 unless stated."""

import itertools
import random
import statistics

import numpy as np
import torch
from suite import Case, Table, format_shape, run_benchmark
from timing import assert_close, compute_relative_error, get_gpu_environment, measure_gpu_times

import numba_hopper as nh
from numba_hopper import ptx
from numba_hopper.kernels import Schedule, grouped_matmul, matmul

SEED = 20270110
LAYOUTS = "a @ b", "a @ b.T"
TOLERANCE = 5e-3
SIZE = 4096  # M = N = K, for the tables that have one shape
COLD_ELEMENT_COUNT = 200_000_000  # 400 MB of weights, eight times the L2 cache


def make_random(*shape):
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def make_operands(m, n, k, layout):
    """A, B, and an output filled with NaN."""
    b = make_random(n, k).T if layout == "a @ b.T" else make_random(k, n)
    return make_random(m, k), b, torch.full((m, n), float("nan"), device="cuda", dtype=b.dtype)


def make_row(m, n, k, ours_us, baseline_us, **fields):
    return {
        "shape": format_shape(m, n, k),
        **fields,
        "ours_us": ours_us,
        "baseline_us": baseline_us,
        "tflops": 2e-6 * m * n * k / ours_us,
        "speedup": baseline_us / ours_us,
    }


def measure_gemm(m, n, k, layout):
    a, b, out = make_operands(m, n, k, layout)
    expected, call_count = torch.empty_like(out), min(max(int(1e12 / (m * n * k)), 4), 20)
    times = measure_gpu_times(
        lambda: matmul(a, b, out=out), lambda: torch.matmul(a, b, out=expected), call_count=call_count
    )
    assert_close(out, expected, TOLERANCE)
    return make_row(m, n, k, *times, layout=layout)


def measure_skinny_gemm(m, n, k, layout):
    """Each call reads different weights, so none come from L2. The bandwidths count only the weights."""
    problems = [make_operands(m, n, k, layout) for _ in range(max(nh.cdiv(COLD_ELEMENT_COUNT, n * k), 2))]

    def cycle_problems(function):
        iterator = itertools.cycle(problems)

        def call_next():
            a, b, out = next(iterator)
            function(a, b, out=out)

        return call_next

    call_count = len(problems) * nh.cdiv(8, len(problems))
    times = measure_gpu_times(cycle_problems(matmul), cycle_problems(torch.matmul), call_count=call_count)
    a, b, _ = problems[0]
    assert_close(matmul(a, b), a @ b, TOLERANCE)
    ours_tb_s, baseline_tb_s = (2e-6 * n * k / time for time in times)
    return make_row(m, n, k, *times, layout=layout, ours_tb_s=ours_tb_s, baseline_tb_s=baseline_tb_s)


def measure_fp8(size):
    """Against `torch._scaled_mm`, with one scale for each operand."""
    a, b, out = make_operands(size, size, size, "a @ b.T")
    a, b, scale = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), torch.full((), 0.5, device="cuda")

    def run_baseline():
        return torch._scaled_mm(a, b, scale, scale, out_dtype=out.dtype)

    times = measure_gpu_times(
        lambda: matmul(a, b, out=out, scale_a=scale, scale_b=scale), run_baseline, round_count=50
    )
    assert_close(out, run_baseline(), TOLERANCE)
    return make_row(size, size, size, *times, dtype="fp8")


def measure_float32(tf32):
    a, b = torch.randn(2, SIZE, SIZE, device="cuda")
    functions = lambda: matmul(a, b.T, tf32=tf32), lambda: a @ b.T
    torch.backends.cuda.matmul.allow_tf32 = tf32
    try:
        times = measure_gpu_times(*functions, call_count=4)
        expected = a.double() @ b.T.double()
        ours_error, baseline_error = (compute_relative_error(function(), expected) for function in functions)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
    assert ours_error < 4 * baseline_error, (
        f"our error is {ours_error:.1e}, and cuBLAS's {baseline_error:.1e}"
    )
    fields = {
        "dtype": "tf32" if tf32 else "float32",
        "ours_error": ours_error,
        "baseline_error": baseline_error,
    }
    return make_row(SIZE, SIZE, SIZE, *times, **fields)


def measure_group(description, lhs, rhs, outs, *grouped_mm):
    def run_loop():
        return [a @ b for a, b in zip(lhs, rhs, strict=True)]

    ours_us, loop_us, *grouped_mm_us = measure_gpu_times(
        lambda: grouped_matmul(lhs, rhs, out=outs), run_loop, *grouped_mm, call_count=5
    )
    for out, expected in zip(outs, run_loop(), strict=True):
        if out.numel():
            assert_close(out, expected, TOLERANCE)
    row = {"problems": description, "ours_us": ours_us, "baseline_us": loop_us, "speedup": loop_us / ours_us}
    return row | ({"grouped_mm_us": grouped_mm_us[0]} if grouped_mm else {})


def measure_random_group(max_size, shapes):
    lists = zip(*(make_operands(*shape, "a @ b.T") for shape in shapes), strict=True)
    return measure_group(f"M, N and K from 64 to {max_size}", *lists)


def measure_expert_group(n, k, token_counts):
    """A mixture-of-experts layer. It has one N and one K, which `torch._grouped_mm` requires."""
    tokens, weights = make_random(sum(token_counts), k), make_random(len(token_counts), n, k).mT
    offsets = torch.tensor(token_counts, device="cuda").cumsum(0).int()
    lists = tokens.split(token_counts), weights.unbind(), make_random(len(tokens), n).split(token_counts)
    return measure_group(
        f"M up to 512, N = {n}, K = {k}", *lists, lambda: torch._grouped_mm(tokens, weights, offsets)
    )


def apply_bias_gelu(value, row, column, bias):
    x = value + ptx.cvt(bias[column], np.float32)
    half = np.float32(0.5) * x
    return half + half * ptx.tanh_approx(x * (np.float32(0.7978846) + np.float32(0.03567741) * x * x))


def measure_epilogue():
    (a, b, out), bias = make_operands(SIZE, SIZE, SIZE, "a @ b.T"), make_random(SIZE)
    a /= 64
    plain_us, ours_us, baseline_us = measure_gpu_times(
        lambda: matmul(a, b, out=out),
        lambda: matmul(a, b, out=out, epilogue=apply_bias_gelu, extras=(bias,)),
        lambda: torch._addmm_activation(bias, a, b, use_gelu=True),
        round_count=50,
    )
    expected = torch.nn.functional.gelu(torch.addmm(bias, a, b).float(), approximate="tanh")
    assert_close(matmul(a, b, epilogue=apply_bias_gelu, extras=(bias,)), expected, TOLERANCE)
    return make_row(SIZE, SIZE, SIZE, ours_us, baseline_us, overhead_percent=100 * (ours_us / plain_us - 1))


def measure_schedule(name, loader):
    a, b, out = make_operands(SIZE, SIZE, SIZE, "a @ b.T")
    schedule = Schedule.named(f"{name}/{loader}")
    times = measure_gpu_times(lambda: matmul(a, b, out=out, schedule=schedule), lambda: torch.matmul(a, b))
    assert_close(out, a @ b, TOLERANCE)
    return make_row(SIZE, SIZE, SIZE, *times, schedule=name, loader=loader)


def summarize_sweep(rows):
    """The range of each measurement over a set of shapes, and the geometric mean of the speedups."""
    summary = {"count": len(rows), "mean_speedup": statistics.geometric_mean(row["speedup"] for row in rows)}
    for key in ("speedup", "tflops", "ours_tb_s", "baseline_tb_s"):
        if values := [row[key] for row in rows if key in row]:
            summary |= {f"min_{key}": min(values), f"max_{key}": max(values)}
    return summary


def make_large_cases():
    """M, N and K from 4096 to 12288, in multiples of 8."""
    rng = random.Random(SEED)
    for _ in range(8):
        shape = [8 * rng.randrange(512, 1536) for _ in range(3)]
        yield Case(measure_gemm, *shape, rng.choice(LAYOUTS), at_least={"speedup": 0.98})


def make_mixed_cases():
    """M, N and K from 512 to 16384, log-uniform, in multiples of 8."""
    rng = random.Random(SEED + 1)
    shapes = [[8 * round(64 * 32 ** rng.random()) for _ in range(3)] for _ in range(30)]
    return [Case(measure_gemm, *shape, rng.choice(LAYOUTS), at_least={"speedup": 0.95}) for shape in shapes]


def make_small_cases():
    """M and N from 80 to 1600, and K from 512 to 24576, log-uniform, in multiples of 8."""
    rng = random.Random(SEED + 4)
    ranges = (10, 20), (10, 20), (64, 48)
    shapes = [[8 * round(low * factor ** rng.random()) for low, factor in ranges] for _ in range(20)]
    return [Case(measure_gemm, *shape, rng.choice(LAYOUTS)) for shape in shapes]


def make_skinny_cases():
    """M from 1 to 64, N from 2048 to 16384, and K from 4096 to 32768."""
    rng = random.Random(SEED + 5)
    for m in (1, 4, 8, 16, 24, 32, 48, 64) * 2:
        n, k = 256 * round(8 * 8 ** rng.random()), 256 * round(16 * 8 ** rng.random())
        yield Case(measure_skinny_gemm, m, n, k, rng.choice(LAYOUTS))


def make_grouped_cases():
    """32 problems in each case."""
    rng, targets = random.Random(SEED + 3), {"speedup": 2}
    for max_size in (512, 1024, 2048):
        shapes = [[8 * rng.randrange(8, max_size // 8) for _ in range(3)] for _ in range(32)]
        yield Case(measure_random_group, max_size, shapes, at_least=targets)
    yield Case(measure_expert_group, 1536, 2048, [rng.randrange(512) for _ in range(32)], at_least=targets)


SCHEDULES = [
    *itertools.product(("cooperative", "pingpong", "single"), ("tma", "cp.async")),
    ("tma", "tma"),
    ("multistage", "cp.async"),
]
TABLES = {
    "square": Table(
        [
            Case(measure_gemm, size, size, size, layout, at_least={"speedup": 1.0} if size >= 4096 else None)
            for size in (512, 1024, 2048, 4096, 8192)
            for layout in LAYOUTS
        ]
    ),
    "large": Table([*make_large_cases()], summarize_sweep),
    "mixed": Table(make_mixed_cases(), summarize_sweep, at_least={"mean_speedup": 1.05}),
    "small": Table(make_small_cases(), summarize_sweep),
    "skinny": Table([*make_skinny_cases()], summarize_sweep, at_least={"mean_speedup": 1.2}),
    "unaligned": Table(
        [
            Case(measure_gemm, *shape, layout, at_least={"speedup": 3})
            for shape in ((4096, 4096, 4095), (4095, 4095, 4095), (2049, 5001, 3003))
            for layout in LAYOUTS
        ],
        summarize_sweep,
    ),
    "fp8": Table([Case(measure_fp8, 4096), Case(measure_fp8, 8192, at_least={"speedup": 1.05})]),
    "float32": Table([Case(measure_float32, tf32) for tf32 in (False, True)]),
    "grouped": Table([*make_grouped_cases()]),
    "epilogue": Table([Case(measure_epilogue, at_most={"overhead_percent": 5})]),
    "schedules": Table([Case(measure_schedule, *schedule) for schedule in SCHEDULES]),
}

if __name__ == "__main__":
    run_benchmark(__file__, TABLES, get_gpu_environment)
