"""The time to import the library and to compile the course's GEMM, in fresh processes. It needs no GPU."""

import statistics
import subprocess
import sys

from suite import Case, Table, get_cpu_environment, run_benchmark

GEMM_SETUP = """
import numpy as np, numba_hopper as nh
from numba_hopper.kernels.gemm import gemm_kernel
x = np.zeros((256, 256), nh.bfloat16)
maps = [nh.TensorMap(x, box, 128) for box in ((128, 64), (64, 64), (64, 64))]
"""
# For each step, the untimed setup and the timed statement.
STEPS = {
    "import": ("from numba import cuda", "import numba_hopper"),
    "compile": (GEMM_SETUP, "nh.compile_for(gemm_kernel(256, False, False), (*maps, *np.int32([1, 1, 1])))"),
}


def measure_step(step, run_count=6):
    """The best and the worst of `run_count` runs, each of which is the median of three processes."""
    setup, statement = STEPS[step]
    program = f"{setup}\nfrom time import perf_counter\nstart = perf_counter()\n{statement}\n"
    command = [sys.executable, "-c", program + "print(perf_counter() - start)"]
    times = [
        statistics.median(float(subprocess.check_output(command)) for _ in range(3)) for _ in range(run_count)
    ]
    return {"step": step, "best_s": min(times), "worst_s": max(times)}


TABLES = {
    "startup": Table(
        [
            Case(measure_step, "import", at_most={"worst_s": 0.15}),
            Case(measure_step, "compile", at_most={"worst_s": 4}),
        ]
    )
}

if __name__ == "__main__":
    run_benchmark(__file__, TABLES, get_cpu_environment)
