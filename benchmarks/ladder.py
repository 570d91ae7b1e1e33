"""Each step of the course's GEMM against cuBLAS, and the overhead of recording a timeline of the last step.

The kernels come from the cells of `notebooks/5_gemm.ipynb` that have the tag "ladder".
"""

import functools
import json
from pathlib import Path

import torch
from suite import Case, Table, run_benchmark
from timing import assert_close, get_gpu_environment, measure_gpu_times

import numba_hopper as nh

NOTEBOOK = Path(__file__).parents[1] / "notebooks" / "5_gemm.ipynb"
SIZE = 4096  # M = N = K
TOLERANCE = 1e-3


def execute_cells(make_launcher):
    """The namespace of the tagged cells, in which `run(kernel)` is `make_launcher(kernel)`."""
    cells = json.loads(NOTEBOOK.read_text())["cells"]
    sources = ["".join(cell["source"]) for cell in cells if "ladder" in cell["metadata"].get("tags", ())]
    namespace = {"run": make_launcher, "__name__": "lesson"}
    exec("\n".join(sources), namespace)
    return namespace


STEPS = execute_cells(functools.cache(nh.launcher))["LADDER"]


def make_operands():
    """A, B, and an output filled with NaN."""
    a, b = torch.randn(2, SIZE, SIZE, device="cuda", dtype=torch.float16)
    return a, b, torch.full_like(a, float("nan"))


def measure_step(name, call_count):
    a, b, out = make_operands()
    expected = torch.empty_like(out)
    ours_us, baseline_us = measure_gpu_times(
        lambda: STEPS[name](a, b, out),
        lambda: torch.matmul(a, b.T, out=expected),
        call_count=call_count,
        round_count=6,
    )
    assert_close(out, expected, TOLERANCE)
    return {"step": name, "tflops": 2e-6 * SIZE**3 / ours_us, "speedup": baseline_us / ours_us}


def measure_timeline(name):
    a, b, out = make_operands()
    get_recorder = functools.cache(lambda kernel: nh.record(nh.launcher(kernel)))
    namespace = execute_cells(get_recorder)
    run_recorded = functools.partial(namespace["LADDER"][name], a, b, out)
    run_recorded()  # compiles the instrumented variant
    assert_close(out, a @ b.T, TOLERANCE)
    namespace["run"] = lambda kernel: (
        get_recorder(kernel).launchable
    )  # launches without reading the marks back
    off_us, on_us = measure_gpu_times(lambda: STEPS[name](a, b, out), run_recorded, round_count=30)
    return {"off_us": off_us, "on_us": on_us, "overhead_percent": 100 * (on_us / off_us - 1)}


TABLES = {
    # The first two steps use no tensor cores, and take tens of milliseconds per call.
    "steps": Table([Case(measure_step, name, 1 if index < 2 else 10) for index, name in enumerate(STEPS)]),
    "timeline": Table([Case(measure_timeline, list(STEPS)[-1], at_most={"overhead_percent": 5})]),
}

if __name__ == "__main__":
    run_benchmark(__file__, TABLES, get_gpu_environment)
