"""Registering the models of instructions and primitives.

A model is a function of the running thread and of the declaration's parameters, matched by name.
`@models(ptx.mbarrier_init)` decorates `def _init(thread, bar, count)`, for example.

It receives addresses and registers as `Pointer`s, a tensor map as a `KernelTensorMap`, values as Python
numbers (or tuples) of the operand's type, and qualifiers unchanged. A parameter named `form` receives the
`Form`. It returns Python numbers. A form that sets an option which the model does not name is not modelled.
To reject a call, it raises `Invalid`; the instruction's name and the user's line are added.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from numba_hopper.isa.declarations import Declaration, Instruction
from numba_hopper.isa.forms import Form

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Model:
    """An instruction's implementation, and the forms that it covers."""

    function: Callable[..., Any]
    where: Callable[[Form], object] | None
    ignoring: tuple[str, ...]

    @functools.cached_property
    def parameters(self) -> list[str]:
        return list(inspect.signature(self.function).parameters)[1:]

    def covers(self, instruction: Instruction, form: Form) -> bool:
        known = {*self.parameters, *self.ignoring, "cache_hint"}
        for name, parameter in instruction.signature.parameters.items():
            if name not in known and (name in form.inputs or form.settings[name] != parameter.default):
                return False
        return self.where is None or bool(self.where(form))


MODELS: dict[Declaration, list[Model]] = {}
PRIMITIVES: dict[Declaration, Callable[..., Any]] = {}


def models(
    *instructions: Any, where: Callable[[Form], object] | None = None, ignoring: str = ""
) -> Callable[[F], F]:
    """Register a model of `instructions`, or of their forms that satisfy `where`.

    `ignoring` names the parameters that do not affect the model; `cache_hint` never does.
    """

    def register(function: F) -> F:
        for instruction in instructions:
            MODELS.setdefault(instruction, []).append(Model(function, where, tuple(ignoring.split())))
        return function

    return register


def implements(primitive: Any) -> Callable[[F], F]:
    """Register the implementation of `primitive`. Unlike a model, it receives the kernel's values
    unconverted.
    """

    def register(function: F) -> F:
        PRIMITIVES[primitive] = function
        return function

    return register
