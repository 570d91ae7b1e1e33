"""Recognizes arguments for which a launch has already been prepared.

The test is generated as straight-line Python, which is a microsecond faster than a loop with a call for
each argument. Only numbers and our own names are ever formatted into it; all else goes through its scope.
"""

import dataclasses
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numba_hopper.errors import Invalid
from numba_hopper.runtime.arrays import Array, ArrayLibrary, find_library, torch_interop
from numba_hopper.runtime.arrays.placeholders import Placeholder
from numba_hopper.runtime.tensor_map import TensorMap
from numba_hopper.runtime.views import View

_MIN_GPU_ADDRESS = 2**32  # torch adds a view's offset to the null pointer of a freed storage
_MAX_ENTRIES_PER_KEY = 32


class GuardedArray(NamedTuple):
    """An array among the example arguments. `source` is the expression for it once the guard has passed."""

    library: ArrayLibrary
    example: Array
    view: View
    source: str
    address_source: str


class ArgumentGuard:
    """Builds an expression that is true for arguments like the examples that are added to it."""

    def __init__(self) -> None:
        self.arrays: list[GuardedArray] = []
        self._scope: dict[str, Any] = {}
        self._conditions: list[str] = []
        self._tensors: dict[str, Array] = {}
        self._tensor_conditions: list[str] = []

    def bind(self, value: object) -> str:
        """Return a name under which generated code sees `value`."""
        name = f"constant{len(self._scope)}"
        self._scope[name] = value
        return name

    def add_class(self, variable: str, example: object) -> None:
        """Require a value of the example's class."""
        self._conditions.append(f"type({variable}) is {self.bind(type(example))}")

    def add_sequence(self, variable: str, example: Sequence[object]) -> list[str]:
        """Require a list or a tuple of the example's class and length. Return the variables of its items."""
        self.add_class(variable, example)
        self._conditions.append(f"len({variable}) == {len(example)}")
        items = [f"{variable}_{index}" for index in range(len(example))]
        self._conditions += [f"({item} := {variable}[{index}]) is {item}" for index, item in enumerate(items)]
        return items

    def add_constant(self, variable: str, example: object) -> None:
        """Require the example's value."""
        name = self.bind(example)
        if example is None or type(example) is bool:
            self._conditions.append(f"{variable} is {name}")
        else:
            self._conditions.append(
                f"({variable} is {name} or {self.bind(_is_same_value)}({variable}, {name}))"
            )

    def add_array(
        self, variable: str, name: str, example: Array, library: ArrayLibrary, alignment: int = 1
    ) -> GuardedArray:
        """Require an array like the example, at any address that is congruent modulo `alignment`."""
        imported = library.import_array(name, example)
        view, address = library.get_view(name, imported), f"{variable}_address"
        source = variable
        self.add_class(variable, example)
        if library is torch_interop.TORCH:
            self._tensors[variable] = example
            self._conditions.append(f"not {variable}.is_nested")
            conditions, address_value = self._tensor_conditions, f"{variable}.data_ptr()"
            if not view.on_gpu:
                conditions.append(f"not {self.bind(torch_interop.find_tensor_problem)}({variable})")
        else:
            source = self._add_import(variable, variable, library)
            properties = self.bind(library.inspect(imported)[0])
            conditions, address_value = self._conditions, f"{variable}_inspected[1]"
            conditions.append(
                f"({variable}_inspected := {self.bind(library.inspect)}({source}))[0] == {properties}"
            )
        lowest = min(view.address, _MIN_GPU_ADDRESS) if view.on_gpu and view.size else 0
        conditions.append(f"({address} := {address_value}) >= {lowest}")
        if alignment > 1:
            conditions.append(f"{address} % {alignment} == {view.address % alignment}")
        self.arrays.append(GuardedArray(library, imported, view, source, address))
        return self.arrays[-1]

    def add_tensor_map(self, variable: str, name: str, example: TensorMap) -> GuardedArray:
        """Require a tensor map of the example's type, over any array of the same library and device."""
        self.add_class(variable, example)
        self._conditions.append(f"{variable}.launch_key == {self.bind(example.launch_key)}")
        library, view = example.library, dataclasses.replace(example.view, name=name)
        source = self._add_import(variable, f"{variable}.array", library)
        self.arrays.append(GuardedArray(library, library.import_array(name, example.array), view, source, ""))
        return self.arrays[-1]

    def _add_import(self, variable: str, source: str, library: ArrayLibrary) -> str:
        if not library.needs_import:
            return source
        self._conditions.append(
            f"({variable}_imported := {self.bind(_try_import)}({self.bind(library)}, {source}))"
        )
        return f"{variable}_imported"

    def compile(self, template: str, name: str, **fields: object) -> Callable[..., Any]:
        """Return the function `name` that `template` defines, with the guard as its `{condition}`."""
        conditions = [*self._conditions, *self._get_tensor_conditions(), *self._tensor_conditions]
        scope = dict(self._scope)
        exec(template.format(condition=" and ".join(conditions) or "True", **fields), scope)
        return scope[name]

    def _get_tensor_conditions(self) -> list[str]:
        if not self._tensors:
            return []
        variables, tensors = ", ".join(self._tensors), list(self._tensors.values())
        separately = " and ".join(  # the joint guard refuses a tensor that is passed twice
            f"{self.bind(torch_interop.make_tensor_guard([tensor]))}({variable})"
            for variable, tensor in self._tensors.items()
        )
        has_no_tangents, names = torch_interop.get_forward_ad_condition()
        self._scope |= names
        find_problem = self.bind(torch_interop.find_tensor_problem)
        return [
            f"({self.bind(torch_interop.make_tensor_guard(tensors))}({variables}) or {separately})",
            f"({has_no_tangents} or not any(map({find_problem}, [{variables}])))",
        ]


def _try_import(library: ArrayLibrary, array: Array) -> Array | None:
    try:
        return library.import_array("array", array)
    except Invalid:  # preparing the launch raises it again, with the argument's name
        return None


def _is_same_value(first: Any, second: Any) -> bool:
    """Equality that also tells 1 from 1.0 and True, and 0.0 from -0.0, at any depth."""
    if type(first) is not type(second):
        return False
    if isinstance(first, float | np.floating):
        return bool(first == second and (first or math.copysign(1, first) == math.copysign(1, second)))
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(_is_same_value, first, second))
    if hasattr(type(first), "__dataclass_fields__"):
        for name in first.__dataclass_fields__:
            left, right = getattr(first, name), getattr(second, name)
            if left is not right and not _is_same_value(left, right):
                return False
        return True
    return bool(first == second)


class GuardedCache[Entry]:
    """Entries with guards, indexed by a cheap summary of their arguments. The oldest are evicted first.

    Args:
        capacity: The number of distinct summaries.
        include_values: Whether arguments that are not arrays count by value, and not only by class.
    """

    def __init__(self, capacity: int, *, include_values: bool) -> None:
        self._capacity, self._include_values = capacity, include_values
        self._entries: dict[Hashable, tuple[Entry, ...]] = {}
        self._is_array: dict[type, bool] = {}
        self._lock = threading.Lock()

    def _summarize(self, args: Sequence[Any]) -> tuple[Any, ...]:
        summary = []
        for arg in args:
            arg_class = type(arg)
            if (is_array := self._is_array.get(arg_class)) is None:
                is_array = self._is_array[arg_class] = (
                    arg_class is Placeholder or find_library(arg_class) is not None
                )
            if is_array:
                summary.append(getattr(arg, "shape", None))
            elif isinstance(arg, list | tuple):
                summary.append(self._summarize(arg))
            else:
                summary.append(arg if self._include_values else arg_class)
        return tuple(summary)

    def get_candidates(self, args: Sequence[Any]) -> tuple[Entry, ...]:
        """Return the entries whose guards may accept `args`."""
        try:
            return self._entries.get(self._summarize(args), ())
        except (RuntimeError, TypeError):  # a tensor without a shape, or an unhashable value
            return ()

    def add(self, args: Sequence[Any], entry: Entry) -> bool:
        """Store the entry that was made for `args`. Return False if one of them is mutable."""
        summary = self._summarize(args)
        with self._lock:
            try:
                self._entries[summary] = (entry, *self._entries.get(summary, ()))[:_MAX_ENTRIES_PER_KEY]
            except TypeError:
                return False
            if len(self._entries) > self._capacity:
                del self._entries[next(iter(self._entries))]
        return True
