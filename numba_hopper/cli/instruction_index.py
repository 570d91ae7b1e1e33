"""An index of every declared instruction and its forms, each with an example call.

An example's variables are named after their types: `u32` is a run-time scalar, `shared_f32` an array or a
pointer in that state space, and `map_2d` a tensor map.
"""

import functools
import inspect
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from numba_hopper import ptx
from numba_hopper.isa.arguments import Argument, Constant, Map, Memory, Scalar, Vector
from numba_hopper.isa.declarations import Instruction
from numba_hopper.isa.forms import Form
from numba_hopper.isa.scalars import PTX_NAMES, DType
from numba_hopper.isa.targets import KNOWN_ARCHS, supports


class Example(NamedTuple):
    """A form, and arguments that select it."""

    instruction: Instruction
    arguments: dict[str, Argument]
    form: Form

    @property
    def isa(self) -> str:
        """The PTX ISA version that it needs, which is at least 7.8, the first with `sm_90`."""
        return max(self.form.isa, "7.8")

    @property
    def call(self) -> str:
        """The call as source code, without the arguments that equal their defaults."""
        formatted, positional = [], True
        for name, parameter in self.instruction.signature.parameters.items():
            argument = self.arguments[name]
            if argument == Constant(parameter.default):
                positional = False
                continue
            positional &= parameter.kind is not inspect.Parameter.KEYWORD_ONLY
            formatted.append(
                format_argument(argument) if positional else f"{name}={format_argument(argument)}"
            )
        return f"{self.instruction.title}({', '.join(formatted)})"


def format_argument(argument: Argument) -> str:
    """Return `argument` as source code in an example."""
    match argument:
        case Constant(np.dtype() as dtype):
            return format_dtype(dtype)
        case Constant(str(text)):
            return f'"{text}"'
        case Scalar(dtype):
            return PTX_NAMES[dtype]
        case Vector(items):
            return f"({', '.join(map(format_argument, items))}{',' * (len(items) == 1)})"
        case Memory(dtype, space):
            return f"{space}_{PTX_NAMES[dtype]}"
        case Map(box=box, im2col_rank=rank):
            return f"im2col_{rank}d" if rank else f"map_{len(box)}d"
    return str(argument)


def format_dtype(dtype: DType) -> str:
    """Return the name of `dtype` in a kernel, such as `np.float32`."""
    return f"np.{dtype.name}" if hasattr(np, dtype.name) else f"nh.{dtype.name}"


def get_instructions() -> list[Instruction]:
    """Return the instructions of `ptx`, sorted by family and then by source line."""
    declared = [each for each in vars(ptx).values() if isinstance(each, Instruction)]
    return sorted(declared, key=lambda each: (each.__module__, each.function.__code__.co_firstlineno))


@functools.cache
def get_examples(instruction: Instruction) -> list[Example]:
    """Return an example of each form of `instruction`."""
    return [Example(instruction, *pair) for pair in instruction.forms()]


def select_covering_examples(candidates: Iterable[Example]) -> list[Example]:
    """Return a small subset of `candidates` that covers every qualifier, argument and target set."""
    seen: set[object] = set()
    chosen = []
    for example in candidates:
        form = example.form
        features = {*form.opcode.split("."), *example.arguments.items(), form.targets}
        if not features <= seen:
            seen |= features
            chosen.append(example)
    return chosen


@functools.cache
def get_target_names(targets: str) -> tuple[str, ...]:
    """Return the target set `targets` as the names that `arch=` accepts."""
    return tuple(str(arch) for arch in KNOWN_ARCHS if supports(targets, arch))
