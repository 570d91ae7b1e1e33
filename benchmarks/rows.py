"""`softmax`, `rms_norm` and `cross_entropy` against PyTorch, `torch.compile` and a copy, on random data."""

import functools
import itertools

import torch
import torch.nn.functional as F
from suite import Case, Table, format_shape, run_benchmark
from timing import assert_close, compile_baseline, format_dtype, get_gpu_environment, measure_gpu_times

import numba_hopper as nh

BASELINES = {
    "softmax": lambda x: torch.softmax(x, -1),
    "rms_norm": lambda x, weight: F.rms_norm(x, weight.shape, weight),
    "cross_entropy": lambda x, target: F.cross_entropy(x, target, reduction="none"),
}
DTYPES = torch.float32, torch.bfloat16
INPUT_BYTES = 2**30


def make_arguments(operation, dtype, shape):
    x = torch.randn(shape, device="cuda", dtype=dtype)
    if operation == "cross_entropy":
        return x, torch.randint(shape[1], shape[:1], device="cuda")
    return (x, torch.randn_like(x[0])) if operation == "rms_norm" else (x,)


def measure_operation(operation, dtype, shape, call_count):
    ours, baseline = getattr(nh.kernels, operation), BASELINES[operation]
    x, *others = args = make_arguments(operation, dtype, shape)
    reference_args = (other[-8:] if operation == "cross_entropy" else other.double() for other in others)
    expected = baseline(x[-8:].double(), *reference_args)
    assert_close(ours(*args)[-8:], expected, max(torch.finfo(dtype).eps, 1e-5))
    ours_us, torch_us, compiled_us, copy_us = measure_gpu_times(
        *(functools.partial(function, *args) for function in (ours, baseline, compile_baseline(baseline))),
        x.clone,
        call_count=call_count,
        round_count=5,
    )
    return {
        "operation": operation,
        "dtype": format_dtype(dtype),
        "shape": format_shape(*shape),
        "ours_us": ours_us,
        "torch_us": torch_us,
        "compiled_us": compiled_us,
        "ours_tb_s": 1e-6 * x.nbytes * (1 if operation == "cross_entropy" else 2) / ours_us,
        "copy_tb_s": 2e-6 * x.nbytes / copy_us,
        "speedup_torch": torch_us / ours_us,
        "speedup_compiled": compiled_us / ours_us,
    }


def make_bandwidth_cases():
    for operation, dtype, length in itertools.product(
        BASELINES, DTYPES, (4096, 14336, 50257, 131072, 262144)
    ):
        targets = {"ours_tb_s": 2.8, "speedup_torch": 1, "speedup_compiled": 1}
        if operation != "rms_norm" and length >= 131072:
            targets |= {"speedup_torch": 2, "speedup_compiled": 1.5}
        shape = INPUT_BYTES // dtype.itemsize // length, length
        yield Case(measure_operation, operation, dtype, shape, 5, at_least=targets)


TABLES = {
    "bandwidth": Table([*make_bandwidth_cases()]),
    "latency": Table(
        [
            Case(measure_operation, operation, dtype, (8, 131072), 20, at_least={"speedup_torch": 5})
            for operation, dtype in itertools.product(BASELINES, DTYPES)
        ]
    ),
}

if __name__ == "__main__":
    run_benchmark(__file__, TABLES, get_gpu_environment)
