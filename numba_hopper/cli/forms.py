"""`python -m numba_hopper forms`: every opcode that the library can emit."""

import contextlib
import difflib
import sys
from collections.abc import Iterator

from numba_hopper.cli.coverage import get_coverage_level
from numba_hopper.cli.instruction_index import get_examples, get_instructions, get_target_names
from numba_hopper.isa.declarations import Instruction
from numba_hopper.isa.targets import SM_90_UP

_FROM_PRIMITIVES = ("mapa.shared::cluster.u32", "mapa.u64")


def format_opcodes() -> Iterator[str]:
    """Yield each opcode, followed by the targets that have it."""
    targets = {opcode: set(get_target_names(SM_90_UP)) for opcode in _FROM_PRIMITIVES}
    for instruction in get_instructions():
        for example in get_examples(instruction):
            targets.setdefault(example.form.opcode, set()).update(get_target_names(example.form.targets))
    for opcode in sorted(targets):
        yield " ".join([opcode, *(name for name in get_target_names(SM_90_UP) if name in targets[opcode])])


def format_forms(instruction: Instruction) -> Iterator[str]:
    """Yield each form of `instruction`: a call, its PTX, its requirements and its test coverage."""
    for example in get_examples(instruction):
        needs = f"PTX ISA {example.isa}; {' '.join(get_target_names(example.form.targets))}"
        yield f"{example.call}\n    {example.form.syntax}\n    {needs}; {get_coverage_level(example)}"


def main(name: str | None = None) -> int:
    """Print every opcode, or the forms of the function `name`."""
    known = {each.__name__: each for each in get_instructions()}
    name = name and name.removeprefix("ptx.")
    if name and name not in known:
        similar = ", ".join(difflib.get_close_matches(name, known))
        sys.exit(f"ptx has no instruction {name!r}" + f"; try {similar}" * bool(similar))
    with contextlib.suppress(BrokenPipeError):  # as under `| head`
        print("\n".join(format_forms(known[name]) if name else format_opcodes()), flush=True)
    return 0
