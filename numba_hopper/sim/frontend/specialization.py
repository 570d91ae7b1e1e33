"""Specializing a user's function for its argument types, to reproduce Numba's type inference.

At a control-flow join, Numba unifies a variable's types, and the variable stops being a constant.
`cast_insertion` puts a cast at each join. For each tuple of argument types, `dataflow` propagates
`abstract_values` to find the target types, and `static_checks` checks the reachable steps.
"""

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from numba_hopper.errors import NotModelled
from numba_hopper.sim.core.errors import get_source_line
from numba_hopper.sim.frontend import abstract_values, static_checks
from numba_hopper.sim.frontend.dataflow import DataflowAnalysis
from numba_hopper.sim.frontend.ir import bind_parameters

UNSUPPORTED_SEMANTICS_MESSAGE = (
    "an operation whose result differs in Python: an overflow or a division by 0 between constants. "
    "Convert a constant, as with np.int64(...)"
)


class Specialization(NamedTuple):
    """A function specialized for some argument types, and the abstract value of its result."""

    function: Any
    result: Any


class Specializer:
    """Creates and caches a function's specializations. They share one code object, so sites are comparable.

    `folds` is whether the compiler folds constant arithmetic and conditions in the function.
    """

    def __init__(self, function: FunctionType, folds: bool, is_module: Callable[[Any], bool]) -> None:
        self._function, self._folds, self._is_module = function, folds, is_module
        self._specializations: dict[object, Specialization] = {}
        self._is_analyzing = False

    def make_dispatcher(self) -> Any:
        """Return a function that calls the right specialization, and has this object as `.specializer`."""

        def call(*args: Any, **kwargs: Any) -> Any:
            return self.specialize(args, kwargs).function(*args, **kwargs)

        call.specializer = self  # type: ignore[attr-defined]
        return call

    def specialize(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Specialization:
        """Return the specialization for a call."""
        key = *map(abstract_values.get_cache_key, (*args, *kwargs.values())), *kwargs
        if key not in self._specializations:
            if self._is_analyzing:  # a recursive call
                return Specialization(self._function, abstract_values.UNKNOWN)
            given = bind_parameters(self._function, args, kwargs)
            self._is_analyzing = True
            try:
                self._specializations[key] = self._build_specialization(
                    {name: abstract_values.abstract_argument(v) for name, v in given.items()}
                )
            finally:
                self._is_analyzing = False
        return self._specializations[key]

    def _analyze(self, arguments: dict[str, Any]) -> DataflowAnalysis:
        """Analyze with constant arguments as run-time values, unless the compiler folds or a callee needs
        constants.
        """
        analysis = DataflowAnalysis(self._function, arguments, self._folds)
        if self._folds or not any(abstract_values.flag_constant_numbers(tuple(arguments.values()))):
            return analysis
        other = DataflowAnalysis(
            self._function, {name: abstract_values.to_runtime(v) for name, v in arguments.items()}, False
        )
        return (
            other
            if all(other.constants.get(step) == each for step, each in analysis.constants.items())
            else analysis
        )

    def _build_specialization(self, arguments: dict[str, Any]) -> Specialization:
        old, analysis = self._function, self._analyze(arguments)
        static_checks.check_function(old, analysis, self._is_module, self._folds)
        for step in analysis.mismatched_steps:
            raise NotModelled(
                f"the simulator does not model {UNSUPPORTED_SEMANTICS_MESSAGE}",
                get_source_line(old.__code__, step.offset),
            )
        names = old.__globals__ | analysis.casts
        new = FunctionType(old.__code__, names, old.__name__, old.__defaults__, old.__closure__)
        new.__kwdefaults__ = old.__kwdefaults__
        return Specialization(new, analysis.result)


class ResultInference:
    """Infers the results of one of the library's device functions, which run without casts."""

    def __init__(self, function: FunctionType) -> None:
        self._function = function
        self._results: dict[object, Any] = {}

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        key = *map(abstract_values.get_cache_key, (*args, *kwargs.values())), *kwargs
        if key not in self._results:
            self._results[key] = abstract_values.UNKNOWN  # for a recursive call with the same arguments
            given = bind_parameters(self._function, args, kwargs)
            arguments = {name: abstract_values.abstract_argument(value) for name, value in given.items()}
            self._results[key] = DataflowAnalysis(self._function, arguments, True).result
        return self._results[key]
