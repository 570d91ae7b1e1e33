"""Host time of a kernel launch with three arrays, and of each of `nh.kernels` against PyTorch.

It uses only released public names, so `PYTHONPATH` can select an older version to compare with.
"""

import functools
import warnings

import cupy
import numpy as np
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from numba import cuda
from suite import Case, Table, run_benchmark
from timing import get_gpu_environment, measure_host_time

import numba_hopper as nh

warnings.filterwarnings("ignore", ".*Grid size")

# For each array library, the functions that copy a NumPy array to the GPU and back.
TRANSFERS = {
    "torch": (lambda array: torch.tensor(array, device="cuda"), lambda array: array.cpu().numpy()),
    "CuPy": (cupy.asarray, cupy.asnumpy),
    "Numba": (cuda.to_device, lambda array: array.copy_to_host()),
}
SDPA = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)
BASELINES = {
    "matmul": torch.matmul,
    "grouped_matmul": lambda lhs, rhs: [*map(torch.matmul, lhs, rhs)],
    "attention": SDPA,
    "decode_attention": SDPA,
    "softmax": lambda x: torch.softmax(x, -1),
    "rms_norm": lambda x, weight: F.rms_norm(x, (128,), weight),
    "cross_entropy": functools.partial(F.cross_entropy, reduction="none"),
    "topk": torch.topk,
    "bincount": lambda x, bins: torch.bincount(x, minlength=bins),
    "jacobi": None,
}


@cuda.jit
def add(a, b, out):
    i = cuda.grid(1)
    out[i] = a[i] + b[i]


@triton.jit
def add_in_triton(a, b, out):
    i = tl.arange(0, 128)
    tl.store(out + i, tl.load(a + i) + tl.load(b + i))


def measure_launch(method, library):
    to_device, to_host = TRANSFERS[library]
    host_arrays = np.random.default_rng(0).standard_normal((3, 128), np.float32)
    a, b, out = map(to_device, host_arrays)
    launcher = nh.launcher(add)
    launch = {
        "nh.launcher": lambda: launcher[1, 128](a, b, out),
        "Numba's standard launch": lambda: add[1, 128](a, b, out),
        "Triton": lambda: add_in_triton[(1,)](a, b, out),
    }[method]
    host_us = measure_host_time(launch)
    np.testing.assert_array_equal(to_host(out), host_arrays[0] + host_arrays[1])
    return {"launch": method, "arrays": library, "host_us": host_us}


def measure_operation(operation):
    """On small torch tensors, with a new output at each call."""
    x, y = torch.randn(2, 128, 128, device="cuda", dtype=torch.bfloat16)
    q, (k, v) = x[None, :8, None], y.view(2, 1, 1, 64, 128)
    labels = torch.arange(128, device="cuda")
    args = {
        "matmul": (x, y),
        "grouped_matmul": ([x] * 4, [y] * 4),
        "attention": (q, k, v),
        "decode_attention": (q, k, v),
        "softmax": (x,),
        "rms_norm": (x, y[0]),
        "cross_entropy": (x, labels),
        "topk": (x, 5),
        "bincount": (labels, 128),
        "jacobi": (x.float(), 1),
    }[operation]
    host_us = measure_host_time(functools.partial(getattr(nh.kernels, operation), *args))
    row = {"operation": operation, "arrays": "torch", "host_us": host_us}
    if baseline := BASELINES[operation]:
        row["baseline_us"] = measure_host_time(functools.partial(baseline, *args))
    return row


def measure_softmax(library):
    """On a small `float32` array of another library, with a new output at each call and with `out=`."""
    to_device, to_host = TRANSFERS[library]
    logits = np.random.default_rng(0).standard_normal((128, 128), np.float32)
    x, out = to_device(logits), to_device(np.zeros_like(logits))
    host_us = measure_host_time(functools.partial(nh.kernels.softmax, x))
    with_out_us = measure_host_time(functools.partial(nh.kernels.softmax, x, out=out))
    expected = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    for result in (nh.kernels.softmax(x), out):
        np.testing.assert_allclose(to_host(result), expected, rtol=1e-4)
    return {"operation": "softmax", "arrays": library, "host_us": host_us, "with_out_us": with_out_us}


TABLES = {
    "launches": Table(
        [
            *(Case(measure_launch, "nh.launcher", library, at_most={"host_us": 6}) for library in TRANSFERS),
            Case(measure_launch, "Numba's standard launch", "torch"),
            Case(measure_launch, "Numba's standard launch", "Numba"),
            Case(measure_launch, "Triton", "torch"),
        ]
    ),
    "operations": Table(
        [
            *(Case(measure_operation, operation, at_most={"host_us": 15}) for operation in BASELINES),
            *(Case(measure_softmax, library, at_most={"host_us": 15}) for library in ("CuPy", "Numba")),
        ]
    ),
}

if __name__ == "__main__":
    run_benchmark(__file__, TABLES, get_gpu_environment)
