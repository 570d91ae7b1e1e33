"""`@overload`: calling the user's typing function with Numba's types, and simulating its result."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numba_hopper.isa.tuples import rebuild_tuple
from numba_hopper.sim import numba_internals
from numba_hopper.sim.core.errors import Uncompilable, Unmodelled
from numba_hopper.sim.core.numbers import KernelValue, Number
from numba_hopper.sim.frontend.abstract_values import UNKNOWN, AbstractArray, AbstractStruct
from numba_hopper.sim.frontend.specialization import Specialization
from numba_hopper.sim.memory.arrays import Array
from numba_hopper.sim.memory.elements import Struct


def _make_example(value: KernelValue) -> object:
    """Return a host object to which Numba gives the type of `value`."""
    if isinstance(value, tuple):
        return rebuild_tuple(value, map(_make_example, value))
    if isinstance(value, Number | Struct):
        return np.zeros((), type(value).dtype)[()]  # type: ignore[union-attr]
    if isinstance(value, AbstractStruct):
        return np.zeros((), value.element_type.dtype)[()]
    if isinstance(value, Array):
        return value.as_numpy()
    if isinstance(value, AbstractArray):
        return np.zeros((1,) * value.ndim, value.element_type.dtype)
    if isinstance(value, type) and issubclass(value, Number):
        return value.dtype.type
    return value


class Overloads:
    """Resolves a call among the typing functions that are registered for one name."""

    def __init__(self, name: str, templates: Sequence[type], translate: Callable[[Any], Any]) -> None:
        self._name, self._templates, self._translate = name, templates, translate
        self._implementations: dict[object, Callable[..., Any] | None] = {}

    def _resolve(self, args: Sequence[KernelValue], kwargs: dict[str, KernelValue]) -> Callable[..., Any]:
        examples = [_make_example(value) for value in (*args, *kwargs.values())]
        for template in self._templates:
            try:
                attempts = numba_internals.get_overload_argument_types(template, examples)
            except ValueError as error:
                raise Unmodelled(f"this argument of the overloaded {self._name}: {error}") from None
            for types in attempts:
                if (key := (template, types, *kwargs)) not in self._implementations:
                    named = dict(zip(kwargs, types[len(args) :], strict=True))
                    function = numba_internals.call_overload(template, types[: len(args)], named)
                    self._implementations[key] = function and self._translate(function)
                if implementation := self._implementations[key]:
                    return implementation
        raise Uncompilable(f"no @overload of {self._name} accepts the types {attempts[0]}")

    def specialize(self, args: Sequence[KernelValue], kwargs: dict[str, KernelValue]) -> Specialization:
        """Return the specialization of the implementation that these arguments select."""
        implementation: Any = self._resolve(args, kwargs)
        if hasattr(implementation, "specializer"):
            return implementation.specializer.specialize(args, kwargs)
        return Specialization(implementation, UNKNOWN)

    @functools.cached_property
    def dispatcher(self) -> Callable[..., KernelValue]:
        """The function that a kernel calls."""

        def call(*args: KernelValue, **kwargs: KernelValue) -> KernelValue:
            return self._resolve(args, kwargs)(*args, **kwargs)

        call.specializer = self  # type: ignore[attr-defined]
        return call
