"""Compare `nh.analyze_memory` with the hardware counters of Nsight Compute (ncu), on small kernels.

    python tools/validate_memory_analysis.py collect counters.csv    # needs a GPU and ncu
    python tools/validate_memory_analysis.py compare counters.csv    # needs neither

The exit status of `compare` is 1 if a counter differs.
"""

import argparse
import csv
import subprocess
import sys
from pathlib import Path

from memory_analysis_cases import CASES

import numba_hopper as nh

_SHARED = "l1tex__data_pipe_lsu_wavefronts_mem_shared"
_CONFLICTS = "l1tex__data_bank_conflicts_pipe_lsu_mem_shared"
METRICS = [
    *(
        f"{name}{suffix}.sum"
        for name in (_SHARED, _CONFLICTS)
        for suffix in ("", "_op_ld", "_op_st", "_op_atom")
    ),
    *(
        f"l1tex__t_{name}_pipe_lsu_mem_global_op_{operation}.sum"
        for name in ("requests", "sectors")
        for operation in ("ld", "st", "atom", "red")
    ),
    # These come from instrumenting the machine code, and are what ncu's source view shows.
    "memory_l1_wavefronts_shared",
    "memory_l1_wavefronts_shared_ideal",
    "memory_l2_theoretical_sectors_global",
    "memory_l2_theoretical_sectors_global_ideal",
]


def launch_cases():
    for case in CASES:
        case.kernel[1, case.thread_count](*case.make_arguments())


def collect_counters(path):
    options = ["--clock-control=none", "--cache-control=none", "--csv", "--page=raw", "--print-units=base"]
    options += [f"--metrics={','.join(METRICS)}", f"--log-file={path}"]
    subprocess.run(["ncu", *options, sys.executable, __file__, "launch"], check=True)


def predict_counters(case):
    """Return the values that `nh.analyze_memory` predicts for a case, by the name of ncu's metric."""
    report = nh.analyze_memory(case.kernel)[1, case.thread_count](*case.make_arguments())
    return {
        "memory_l1_wavefronts_shared": sum(each.wavefronts for each in report.shared_accesses),
        "memory_l1_wavefronts_shared_ideal": sum(each.ideal_wavefronts for each in report.shared_accesses),
        "memory_l2_theoretical_sectors_global": sum(each.sectors for each in report.global_accesses),
        **{
            f"l1tex__t_{name}_pipe_lsu_mem_global_op_{suffix}.sum": sum(
                getattr(each, name) for each in report.global_accesses if each.operation == operation
            )
            for name in ("requests", "sectors")
            for operation, suffix in (("load", "ld"), ("store", "st"), ("atomic", "atom"))
        },
    }


def compare_counters(path):
    """Print the counters that differ from their prediction, and return their number."""
    lines = [line for line in path.read_text().splitlines() if line.startswith('"')]
    _units, *rows = csv.DictReader(lines)
    difference_count = 0
    for case, row in zip(CASES, rows, strict=True):
        for metric, predicted in predict_counters(case).items():
            if (measured := float(row[metric].replace(",", ""))) != predicted:
                print(f"{case.name}: {metric} is {measured:g}, but the prediction is {predicted}")
                difference_count += 1
    print(f"{len(CASES)} launches, {difference_count} differences")
    return difference_count


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["collect", "compare", "launch"])
    parser.add_argument("path", type=Path, nargs="?", default=Path("counters.csv"))
    arguments = parser.parse_args()
    if arguments.command == "launch":
        launch_cases()
    elif arguments.command == "collect":
        collect_counters(arguments.path)
    elif compare_counters(arguments.path):
        sys.exit(1)


if __name__ == "__main__":
    main()
