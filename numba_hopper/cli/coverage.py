"""The test coverage of each form. `launched.txt` lists what the test suite has run on a GPU."""

import functools
from pathlib import Path

from numba_hopper import sim
from numba_hopper.cli.instruction_index import Example, get_target_names

RECORD_PATH = Path(__file__).with_name("launched.txt")
LEVELS = ("run and simulated", "run", "simulated", "only assembled")


@functools.cache
def _read_record() -> frozenset[str]:
    return frozenset(RECORD_PATH.read_text().splitlines())


def get_gpu_names() -> list[str]:
    """Return the names of the GPUs on which the record was made."""
    return sorted(line.removeprefix("# ") for line in _read_record() if line.startswith("# "))


def get_coverage_level(example: Example) -> str:
    """Return one of `LEVELS`. A form counts as run if its function and its opcode ran on Hopper."""
    instruction, _, form = example
    run = {instruction.title, form.opcode} <= _read_record() and "sm_90a" in get_target_names(form.targets)
    return LEVELS[2 * (not run) + (not sim.is_modelled(instruction, form))]
