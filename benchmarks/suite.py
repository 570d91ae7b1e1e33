"""What all benchmarks share: cases and targets, the command line, and the JSON file of results.

A benchmark is a script with a dictionary `TABLES`. Its JSON file has the layout

    {"tables": {name: {"command": ..., "date": ..., "environment": {...}, "rows": [...], "summary": {...}}},
     "incomplete_tables": {name: [rows]}}

A table replaces its previous version only when all of its cases have passed. Until then, and after a failure
or a timeout, its rows are in `incomplete_tables`, which `tools/generate_figures.py` does not read.
"""

import argparse
import datetime
import functools
import importlib.metadata
import json
import os
import platform
import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

RESULTS_DIRECTORY = Path(__file__).parent / "results"

type Row = dict[str, object]
type Targets = dict[str, float]  # a bound for some fields of a row


class Case:
    """One row of a table: `measure(*args)` checks the answer, and returns the row's fields."""

    def __init__(
        self,
        measure: Callable[..., Row],
        *args,
        at_least: Targets | None = None,
        at_most: Targets | None = None,
    ):
        self.measure = functools.partial(measure, *args)
        self.at_least, self.at_most = at_least or {}, at_most or {}

    def __str__(self):
        return f"{self.measure.func.__name__}{self.measure.args}"


@dataclass
class Table:
    """Cases, and optionally a function that summarizes their rows, with targets for the summary."""

    cases: list[Case]
    summarize: Callable[[list[Row]], Row] | None = None
    at_least: Targets = field(default_factory=dict)


def format_shape(*sizes):
    return " x ".join(map(str, sizes))


def round_row(row):
    """The row with floats rounded to four significant digits."""
    return {key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in row.items()}


def print_row(row, at_least, at_most):
    """Print the fields of a row on one line, each beside its target if it has one."""
    cells = []
    for key, value in round_row(row).items():
        cell = f"{key}={value}"
        if key in at_least:
            cell += f" (target >= {at_least[key]}: {'met' if row[key] >= at_least[key] else 'MISSED'})"
        if key in at_most:
            cell += f" (target <= {at_most[key]}: {'met' if row[key] <= at_most[key] else 'MISSED'})"
        cells.append(cell)
    print(", ".join(cells), flush=True)


def get_versions(pattern):
    """The versions of Python, of the library, and of the installed packages whose names match `pattern`."""
    import numba_hopper

    versions = {"python": platform.python_version(), "numba-hopper": numba_hopper.__version__}
    for distribution in importlib.metadata.distributions():  # in the order of sys.path
        name = (distribution.name or "").lower().replace("_", "-")
        if re.fullmatch(pattern, name):
            versions.setdefault(name, distribution.version)
    return versions


def get_cpu_environment():
    """The processor and the versions, for a benchmark that uses no GPU."""
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return {
        "cpu": model[1] if model else platform.machine(),
        "core_count": os.cpu_count(),
        **get_versions("numpy|numba|numba-cuda|nvidia-nvvm"),
    }


def add_output_argument(parser):
    parser.add_argument(
        "--output-directory", type=Path, default=RESULTS_DIRECTORY, help="default: benchmarks/results"
    )


def write_results(path, results):
    """Replace the file atomically, so that a timeout cannot truncate it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_suffix(".tmp")
    temporary.write_text(json.dumps(results, indent=1) + "\n")
    temporary.replace(path)


def run_benchmark(script, tables, get_environment):
    """Measure the tables named on the command line, or all, and exit with status 1 if a case failed."""
    name = Path(script).stem
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(tables)}; default: all")
    add_output_argument(parser)
    options = parser.parse_args()
    if unknown := set(options.tables) - set(tables):
        parser.error(f"unknown tables {sorted(unknown)}; choose from {list(tables)}")

    # Tables that this run does not finish keep their previous results, with their own date and environment.
    path = options.output_directory / f"{name}.json"
    previous = path if path.exists() else RESULTS_DIRECTORY / path.name
    finished = json.loads(previous.read_text())["tables"] if previous.exists() else {}
    incomplete = {}
    results = {"tables": finished, "incomplete_tables": incomplete}
    environment = get_environment()
    print(environment)
    for table_name in options.tables or tables:
        print(f"\n## {name}: {table_name}", flush=True)
        table = tables[table_name]
        rows = incomplete[table_name] = []
        for case in table.cases:
            try:
                row = case.measure()
            except Exception:
                print(f"FAILED: {case}\n{traceback.format_exc()}", flush=True)
            else:
                print_row(row, case.at_least, case.at_most)
                rows.append(round_row(row))
            write_results(path, results)
        if len(rows) < len(table.cases):
            continue
        finished[table_name] = {
            "command": f"python benchmarks/{name}.py {table_name}",
            "date": datetime.date.today().isoformat(),
            "environment": environment,
            "rows": incomplete.pop(table_name),
        }
        if table.summarize:
            summary = finished[table_name]["summary"] = round_row(table.summarize(rows))
            print_row(summary, table.at_least, {})
        write_results(path, results)
    sys.exit(f"Tables with failed cases: {', '.join(incomplete)}" if incomplete else 0)
