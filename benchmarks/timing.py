"""Timers and result checks for the GPU benchmarks. All times are in microseconds per call."""

import statistics
import subprocess
import time

import torch
from suite import get_versions

# Set in the processes that only fill the compilation caches: each function is then called once, untimed.
warm_up_only = False


def make_graph_timer(function, call_count):
    """A timer that replays a CUDA graph of `call_count` calls of `function`."""
    function()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(call_count):
            function()

    def time_replay():
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return 1e3 * start.elapsed_time(end) / call_count

    return time_replay


def make_host_timer(function, call_count, synchronize):
    """A timer for `call_count` ordinary calls. With `synchronize`, it includes waiting for the results."""

    def time_calls():
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(call_count):
            function()
        if synchronize:
            torch.cuda.synchronize()
        return 1e6 * (time.perf_counter() - start) / call_count

    return time_calls


def measure_interleaved(functions, make_timer, round_count):
    """The median time of each function. The order rotates in each round, and the first round is discarded."""
    if warm_up_only:
        for function in functions:
            function()
        return [1.0] * len(functions)
    timers = [make_timer(function) for function in functions]
    samples = [[] for _ in timers]
    for round_index in range(round_count + 1):
        for position in range(len(timers)):
            index = (position + round_index) % len(timers)
            samples[index].append(timers[index]())
    return [statistics.median(times[1:]) for times in samples]


def measure_gpu_times(*functions, call_count=10, round_count=10):
    """The GPU time of each function, from replays of CUDA graphs."""
    return measure_interleaved(
        functions, lambda function: make_graph_timer(function, call_count), round_count
    )


def measure_wall_times(*functions):
    """The time from calling each function until its result is ready."""
    return measure_interleaved(functions, lambda function: make_host_timer(function, 3, synchronize=True), 3)


def measure_host_time(function):
    """The time that the host spends in a call, while the launch queue is not full."""
    return measure_interleaved([function], lambda function: make_host_timer(function, 200, False), 15)[0]


def compile_baseline(function, dynamic=False):
    """`torch.compile(function)`, autotuned in this process.

    Autotuning results are not cached, because the parallel warm-up would measure them on a busy GPU.
    """
    torch.compiler.reset()  # after 8 shapes of one function, Dynamo would silently fall back to eager mode
    return torch.compile(function, dynamic=dynamic, options={"autotune_local_cache": False})


def compute_relative_error(actual, expected):
    """The norm of the difference, divided by the norm of `expected`."""
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_close(actual, expected, tolerance):
    error = compute_relative_error(actual, expected)
    assert error < tolerance, f"the relative error is {error:.2e}, but the tolerance is {tolerance:.2e}"


def format_dtype(dtype):
    return str(dtype).removeprefix("torch.")


def get_gpu_environment():
    """The GPU, the driver, and the versions of the compilers and the baselines."""
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    return {
        "gpu": torch.cuda.get_device_name(),
        "driver": subprocess.check_output(query, text=True).split()[0],
        "cuda": torch.version.cuda,
        **get_versions(r"numpy|numba|numba-cuda|torch|triton|cupy.*|nvidia-(cublas|cudnn|nvjitlink|nvvm).*"),
    }
