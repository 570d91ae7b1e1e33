"""Generate the instruction reference from the declarations in `numba_hopper.ptx`."""

import argparse
import inspect
import itertools
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from numba_hopper import ptx
from numba_hopper.cli import coverage
from numba_hopper.cli.instruction_index import Example, format_argument, get_examples, get_instructions
from numba_hopper.isa.arguments import Constant
from numba_hopper.isa.declarations import Instruction
from numba_hopper.isa.kinds import Choice

_INTRODUCTION = """\
# Instruction reference

Every function of `numba_hopper.ptx`, by family. `python -m numba_hopper forms` lists all their opcodes, and
`python -m numba_hopper forms NAME` every form of one function, with the columns of these pages.

A form is an instruction with its qualifiers chosen. The tests assemble every form with ptxas for each of
its targets. Beyond that, a form is:

- **run** if a passing test has launched its opcode on a GPU ({gpus}). Nothing has run on Blackwell.
- **simulated** if `nh.simulate` models it. It raises `NotModelled` for the others, and for tcgen05 MMAs whose
  descriptors select 6-bit or unpacked 4-bit inputs, 32-byte swizzle atoms, or fewer than 128 rows per block
  together with block scales or an `a` in tensor memory.

A table's row stands for all the forms with its targets and coverage. In an example, `u32` is a run-time
scalar, `shared_f32` an array or a pointer in that state space, and `map_2d` a tensor map. `sm_90+` is that
target and all later ones, and `sm_100f` a [family](../blackwell.md#targets). ISA is the PTX version that the
example needs; CUDA 12.9 has 8.8.

| Family | Functions | Forms | Run | Simulated |
|---|---|---|---|---|
"""
_UPDATING = """
These pages are generated. To update them, optionally with a new record from a GPU:

```sh
NUMBA_HOPPER_RECORD=record.txt uv run --group gpu pytest -m gpu
uv run python tools/generate_reference.py docs/reference --record record.txt
```
"""


def _format_signature(function: Callable[..., Any]) -> str:
    parameters = [
        each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()
    ]
    return f"ptx.{function.__name__}{inspect.Signature(parameters)}".replace("'", '"')


def _format_choices(instruction: Instruction) -> Iterator[str]:
    for name, kind in instruction.kinds.items():
        kind = getattr(kind, "kind", kind)
        if isinstance(kind, Choice) and not isinstance(kind.choices[0], bool):
            words = (
                f"`{format_argument(Constant(choice))}`" for choice in kind.choices if choice is not None
            )
            yield f"- `{name}`: {', '.join(words)}"


def _format_table(instruction: Instruction) -> Iterator[str]:
    rows: dict[tuple[str, str], list[Example]] = defaultdict(list)
    for example in get_examples(instruction):
        rows[coverage.get_coverage_level(example), example.form.targets].append(example)
    yield "| Example | PTX | ISA | Targets | Coverage | Forms |\n|---|---|---|---|---|---|"
    for level, targets in sorted(rows, key=lambda row: coverage.LEVELS.index(row[0])):
        example = min(rows[level, targets], key=lambda each: len(each.call))
        syntax, count = example.form.syntax.replace("|", "\\|"), len(rows[level, targets])
        yield f"| `{example.call}` | `{syntax}` | {example.isa} | {targets} | {level} | {count} |"


def _format_entry(function: Callable[..., Any]) -> str:
    text = inspect.getdoc(function) or ""
    for heading in ("Args:", "Raises:"):
        text = text.replace(f"{heading}\n", f"{heading}\n\n")
    parts = [f"## `{function.__name__}`", f"`{_format_signature(function)}`", text]
    if isinstance(function, Instruction):
        parts += "\n".join(_format_choices(function)), "\n".join(_format_table(function))
    return "\n\n".join(filter(None, parts))


def generate_pages() -> dict[str, str]:
    """Return the text of each page, by file name."""
    others = [getattr(ptx, name) for name in ptx.__all__ if getattr(ptx, name) not in get_instructions()]
    functions = sorted([*others, *get_instructions()], key=lambda each: each.__module__)
    pages, index = {}, _INTRODUCTION.format(gpus=", ".join(coverage.get_gpu_names()))
    for module, group in itertools.groupby(functions, lambda each: each.__module__):
        members, family = list(group), module.rpartition(".")[2]
        summary = inspect.getdoc(sys.modules[module]) or ""
        pages[f"{family}.md"] = "\n\n".join([f"# {family}", summary, *map(_format_entry, members)]) + "\n"
        forms = [
            example for each in members if isinstance(each, Instruction) for example in get_examples(each)
        ]
        words = Counter(word for example in forms for word in coverage.get_coverage_level(example).split())
        names = ", ".join(f"`{each.__name__}`" for each in members)
        index += (
            f"| [{family}]({family}.md) | {names} | {len(forms)} | {words['run']} | {words['simulated']} |\n"
        )
    return {"README.md": index + _UPDATING, **pages}


def main() -> None:
    """Write the pages."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--record", type=Path, help="the NUMBA_HOPPER_RECORD file of a test run on a GPU")
    options = parser.parse_args()
    if options.record:
        known = {
            word
            for each in get_instructions()
            for example in get_examples(each)
            for word in (each.title, example.form.opcode)
        }
        lines = {
            line for line in options.record.read_text().splitlines() if line in known or line.startswith("# ")
        }
        coverage.RECORD_PATH.write_text("".join(f"{line}\n" for line in sorted(lines)))
    options.output_directory.mkdir(parents=True, exist_ok=True)
    for name, text in generate_pages().items():
        (options.output_directory / name).write_text(text)


if __name__ == "__main__":
    main()
