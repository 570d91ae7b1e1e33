"""Command-line parsing and dispatch."""

import argparse
import importlib
from collections.abc import Sequence

COMMANDS = {
    "demo": "run a cluster exchange and a GEMM, or without a GPU compile and simulate them",
    "doctor": "say what is installed and usable, and how to fix what is not",
    "forms": "list every opcode that the library can emit, with its targets",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = argparse.ArgumentParser(prog="python -m numba_hopper")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary, description=summary)
    commands.choices["forms"].add_argument(
        "name", nargs="?", help="a function of ptx, to show its forms in full"
    )
    options = vars(parser.parse_args(argv))
    return importlib.import_module(f"numba_hopper.cli.{options.pop('command')}").main(**options) or 0
