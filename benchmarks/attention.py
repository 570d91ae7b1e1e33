"""`kernels.attention` and `kernels.decode_attention` against `scaled_dot_product_attention`, in bf16."""

import functools
import itertools

import torch
from suite import Case, Table, run_benchmark
from timing import assert_close, get_gpu_environment, measure_gpu_times
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import numba_hopper as nh

COLD_BYTES = 160 * 2**20  # over three times the L2 cache


def make_inputs(batch, heads, kv_heads, query_count, key_count, dim):
    shapes = (batch, heads, query_count, dim), *[(batch, kv_heads, key_count, dim)] * 2
    return [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]


def measure_backends(ours, input_sets, call_count, causal=False, before_call=lambda: None):
    """The times of ours, FlashAttention and cuDNN, each of which cycles through `input_sets`."""

    def run_backend(backend, *arrays):
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(*arrays, is_causal=causal, enable_gqa=True)

    def cycle_inputs(function):
        iterator = itertools.cycle(input_sets)
        return lambda: (before_call(), function(*next(iterator)))

    flash = functools.partial(run_backend, SDPBackend.FLASH_ATTENTION)
    cudnn = functools.partial(run_backend, SDPBackend.CUDNN_ATTENTION)
    assert_close(ours(*input_sets[0]), flash(*input_sets[0]), 6e-3)
    return measure_gpu_times(*map(cycle_inputs, (ours, flash, cudnn)), call_count=call_count)


def make_row(shape, times, **fields):
    return {
        "shape": "{} x {}/{} x {} x {}".format(*shape),
        **fields,
        "speedup_flash": times[1] / times[0],
        "speedup_cudnn": times[2] / times[0],
    }


def measure_forward(shape, causal):
    batch, heads, kv_heads, length, dim = shape
    inputs = make_inputs(batch, heads, kv_heads, length, length, dim)
    times = measure_backends(lambda *arrays: nh.kernels.attention(*arrays, causal), [inputs], 5, causal)
    megaflops = 4e-6 * batch * heads * length**2 * dim / (1 + causal)
    ours, flash, cudnn = (megaflops / time for time in times)
    return make_row(shape, times, causal=causal, ours_tflops=ours, flash_tflops=flash, cudnn_tflops=cudnn)


def measure_decode(shape, cache):
    batch, heads, kv_heads, length, dim = shape
    cache_bytes = 4 * batch * kv_heads * length * dim
    set_count = nh.cdiv(COLD_BYTES, cache_bytes) if cache == "cold" else 1
    input_sets = [make_inputs(batch, heads, kv_heads, 1, length, dim) for _ in range(set_count)]
    lengths = torch.full((batch,), length, device="cuda") if "lengths" in cache else None
    counter = torch.zeros(1, device="cuda")
    ours, flash, cudnn = times = measure_backends(
        lambda *arrays: nh.kernels.decode_attention(*arrays, lengths),
        input_sets,
        set_count * nh.cdiv(20, set_count),
        before_call=lambda: "kernel" in cache and counter.add_(1),
    )
    bandwidth = 1e-6 * cache_bytes / ours
    return make_row(
        shape, times, cache=cache, ours_us=ours, flash_us=flash, cudnn_us=cudnn, ours_tb_s=bandwidth
    )


def make_decode_cases():
    for length, targets in (
        (1024, {"speedup_flash": 2.0, "speedup_cudnn": 1.3}),
        (8192, {"speedup_cudnn": 1.2}),
    ):
        yield Case(measure_decode, (1, 64, 8, length, 128), "in L2", at_least=targets)
        for cache in ("in L2, with lengths", "in L2, plus another kernel", "cold"):
            yield Case(measure_decode, (1, 64, 8, length, 128), cache)
    yield Case(measure_decode, (2, 64, 8, 4096, 128), "in L2")
    yield Case(measure_decode, (4, 64, 8, 4096, 128), "cold")
    for batch in (8, 16, 32, 64):
        yield Case(measure_decode, (batch, 64, 8, 4096, 128), "cold", at_least={"speedup_cudnn": 1.0})
    for shape in (
        (3, 28, 4, 3000, 128),
        (20, 32, 32, 700, 64),
        (5, 48, 1, 20000, 128),
        (1, 32, 8, 100000, 128),
    ):
        yield Case(measure_decode, shape, "cold")


FORWARD_TARGETS = {
    (2, 16, 16, 8192, 128): {"speedup_flash": 2.0, "speedup_cudnn": 1.0},
    (1, 32, 8, 16384, 128): None,
    (3, 28, 4, 3000, 128): None,
    (16, 16, 16, 1024, 128): None,
    (1, 8, 8, 512, 128): None,
    (2, 32, 32, 8192, 64): None,
    (2, 8, 8, 8192, 256): None,
}
TABLES = {
    "decode": Table([*make_decode_cases()]),
    "forward": Table(
        [
            Case(measure_forward, shape, causal, at_least=targets)
            for shape, targets in FORWARD_TARGETS.items()
            for causal in (False, True)
        ]
    ),
}

if __name__ == "__main__":
    run_benchmark(__file__, TABLES, get_gpu_environment)
