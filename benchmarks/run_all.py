"""Run benchmarks, each in its own process with a timeout, and continue after a failure.

Most of a cold run is compilation. So a warm-up phase first runs every case once, in parallel and untimed,
to fill the disk caches of `nh.kernels` and `torch.compile`. The benchmarks are then timed one at a time.
"""

import argparse
import importlib
import math
import multiprocessing
import os
import random
import subprocess
import sys
import time
import traceback
from pathlib import Path

from suite import add_output_argument

# The timeout of each benchmark, in seconds.
GPU_TIMEOUTS = {
    "matmul": 120,
    "attention": 90,
    "launch": 60,
    "rows": 120,
    "topk": 40,
    "jacobi": 70,
    "bincount": 60,
    "ladder": 70,
}
TIMEOUTS = GPU_TIMEOUTS | {"simulator": 900, "startup": 600}
CACHEABLE = set(GPU_TIMEOUTS) - {"ladder"}  # the course's kernels are not cached on disk
WARM_UP_TIMEOUT = 150
MAX_WORKER_COUNT = 16  # a worker needs up to about 5 GB of GPU memory


def run_warm_up_worker(names, next_index):
    """Run cases once each, taking their indices from the shared counter `next_index`."""
    import timing
    import torch

    timing.warm_up_only = True
    cases = []
    for name in names:
        try:
            cases += [case for table in importlib.import_module(name).TABLES.values() for case in table.cases]
        except Exception as error:  # the timed run prints the traceback
            print(f"Warm-up skips {name}: {error!r}", flush=True)
    # The same order in every worker. Cases that share a kernel, or that need much memory, rarely coincide.
    random.Random(0).shuffle(cases)
    while True:
        with next_index.get_lock():
            index = next_index.value
            next_index.value += 1
        if index >= len(cases):
            return
        try:
            cases[index].measure()
        except Exception:
            print(f"Warm-up of {cases[index]} failed:\n{traceback.format_exc(limit=-2)}", flush=True)
        torch.cuda.synchronize()  # ends this worker if its CUDA context is lost
        torch.cuda.empty_cache()


def warm_caches(names, worker_count, timeout):
    """Run the warm-up phase, and return its status."""
    context = multiprocessing.get_context("spawn")
    next_index = context.Value("i", 0)
    workers = [
        context.Process(target=run_warm_up_worker, args=(names, next_index)) for _ in range(worker_count)
    ]
    deadline = time.monotonic() + timeout
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(max(deadline - time.monotonic(), 0))
    exit_codes = [worker.exitcode for worker in workers]
    for worker in workers:
        worker.kill()
        worker.join()
    return "timeout" if None in exit_codes else "failed" if any(exit_codes) else "ok"


def run_script(name, output_directory, timeout):
    """Run one benchmark, and return its status."""
    if timeout <= 0:
        return "skipped"
    command = [sys.executable, Path(__file__).with_name(f"{name}.py"), "--output-directory", output_directory]
    try:
        return "failed" if subprocess.run(command, timeout=timeout).returncode else "ok"
    except subprocess.TimeoutExpired:
        return "timeout"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"any of {', '.join(TIMEOUTS)}; default: all that use the GPU"
    )
    add_output_argument(parser)
    parser.add_argument(
        "--workers",
        type=int,
        default=min(os.cpu_count(), MAX_WORKER_COUNT),
        help="warm-up processes; 0 skips the warm-up, for caches that are already warm",
    )
    parser.add_argument("--total-timeout", type=float, default=math.inf, help="in seconds, for the whole run")
    options = parser.parse_args()
    if unknown := set(options.names) - set(TIMEOUTS):
        parser.error(f"unknown benchmarks {sorted(unknown)}; choose from {list(TIMEOUTS)}")
    names = options.names or list(GPU_TIMEOUTS)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # otherwise each process starts its own compiler pool
    deadline = time.monotonic() + options.total_timeout
    statuses = {}

    def run_step(label, timeout, function, *args):
        start = time.monotonic()
        statuses[label] = function(*args, min(timeout, deadline - start)), time.monotonic() - start

    if options.workers and (cacheable := [name for name in names if name in CACHEABLE]):
        run_step("warm-up", WARM_UP_TIMEOUT, warm_caches, cacheable, options.workers)
    for name in names:
        run_step(name, TIMEOUTS[name], run_script, name, options.output_directory)
    print()
    for label, (status, seconds) in statuses.items():
        print(f"{label:10} {status:8} {seconds:4.0f} s")
    sys.exit(any(statuses[name][0] != "ok" for name in names))


if __name__ == "__main__":
    main()
