"""An operation for one geometry of its arguments: validates them, plans for each context, and runs a plan."""

import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from numba import cuda

from numba_hopper.errors import Invalid, TargetError
from numba_hopper.isa.tuples import rebuild_tuple
from numba_hopper.ops.launch_plan import Job, LaunchPlan, Slot
from numba_hopper.runtime import arrays, backends, devices, driver, staging, streams
from numba_hopper.runtime.arrays import Array, torch_interop
from numba_hopper.runtime.arrays.native import NUMPY
from numba_hopper.runtime.arrays.placeholders import Placeholder, PlaceholderLibrary
from numba_hopper.runtime.guards import ArgumentGuard
from numba_hopper.runtime.stream_order import StreamOrder
from numba_hopper.runtime.streams import Stream
from numba_hopper.runtime.views import HOST, View

ALIGNMENT = 16  # a planner may rely on a view's address modulo this, and on nothing else about it
MAX_SIMULATED_BYTES = 2**21  # about a minute of simulation
_MIN_COMPUTE_CAPABILITY = (9, 0)
_MAX_CONTEXTS = 16

_MATCH_TEMPLATE = """
def match(args):
    [{variables}] = args
    if {condition}:
        return [{arrays}], [{addresses}]
"""

type Planner = Callable[..., Any]


class _Executable(NamedTuple):
    """A plan, and the function that builds the call's return value from its slots."""

    plan: LaunchPlan
    build_result: Callable[[list[Array]], Any]
    result_slots: list[int]


class Specialization:
    """An operation for arguments like `args`.

    Attributes:
        match: For such arguments, returns their arrays and those arrays' addresses; otherwise None.
        successor: The specialization that the dispatcher expects at the next call.
    """

    def __init__(self, planner: Planner, args: Sequence[Any]) -> None:
        self._planner = planner
        self.successor = self
        self._views: list[View] = []
        guard = ArgumentGuard()
        parameters = list(inspect.signature(planner).parameters.values())[1:]
        if len(args) != len(parameters):
            raise TypeError(f"{planner.__name__} takes {len(parameters)} arguments, not {len(args)}")
        variables = [f"arg{index}" for index in range(len(args))]
        self._planner_args = []
        for variable, parameter, arg in zip(variables, parameters, args, strict=True):
            is_array = parameter.annotation is View or (
                parameter.annotation == View | None and arg is not None
            )
            if is_array and not isinstance(arg, Placeholder):
                arrays.get_library(parameter.name, arg)
            self._planner_args.append(self._add_argument(guard, variable, parameter.name, arg))
        self.match = guard.compile(
            _MATCH_TEMPLATE,
            "match",
            variables=", ".join(variables),
            arrays=", ".join(array.source for array in guard.arrays),
            addresses=", ".join(array.address_source for array in guard.arrays),
        )
        self._device = arrays.get_common_device(self._views)
        self._libraries = [array.library for array in guard.arrays]
        if len({isinstance(library, PlaceholderLibrary) for library in self._libraries}) > 1:
            raise Invalid("it got placeholders and real arrays; pass only one kind")
        self._result_library = self._libraries[0] if self._libraries else NUMPY
        self._needs_export = any(library.needs_import for library in self._libraries)
        examples, sizes = [array.example for array in guard.arrays], [view.nbytes for view in self._views]
        self._stream_order = StreamOrder(self._libraries, examples, sizes, self._device)
        self._names_requiring_grad = [
            array.view.name
            for array in guard.arrays
            if array.library is torch_interop.TORCH and array.example.requires_grad
        ]
        self._executables: dict[Hashable, _Executable] = {}
        self._target_problems: dict[int, str] = {}  # by device
        self._primary_executable: _Executable | None = None
        self._primary_context = 0
        self._get_stream_context: Callable[[int], int | None] = int

    def _add_argument(self, guard: ArgumentGuard, variable: str, name: str, arg: Any) -> Any:
        """Add an argument to the guard, and return it as the planner sees it."""
        if isinstance(arg, list | tuple):
            items = [
                self._add_argument(guard, item_variable, f"{name}[{index}]", arg[index])
                for index, item_variable in enumerate(guard.add_sequence(variable, arg))
            ]
            return rebuild_tuple(arg, items) if isinstance(arg, tuple) and hasattr(arg, "_fields") else items
        library = (
            PlaceholderLibrary(arg.device) if isinstance(arg, Placeholder) else arrays.find_library(type(arg))
        )
        if library is None:
            guard.add_constant(variable, arg)
            return arg
        view = guard.add_array(variable, name, arg, library, ALIGNMENT).view
        if view.size and any(offset % view.dtype.itemsize for offset in (view.address, *view.strides)):
            raise Invalid(f"{name} is not aligned to its {view.dtype.itemsize}-byte elements; pass a copy")
        if not view.dtype.isnative:
            raise Invalid(
                f"{name} is {view.dtype}, whose bytes are swapped; use .astype(np.{view.dtype.name})"
            )
        self._views.append(replace(view, owner=Slot(len(self._views), view.address)))
        return self._views[-1]

    def run(self, matched: tuple[list[Array], list[int]], requested: Stream | None) -> Any:
        """Run the operation on what `match` returned, on the stream `requested` or the default one."""
        slots, addresses = matched
        if self._names_requiring_grad and torch_interop.is_grad_enabled():
            raise Invalid(
                f"{self._names_requiring_grad[0]} requires a gradient, which this does not compute; "
                "detach it, or use torch.no_grad()"
            )
        order = self._stream_order
        if requested is None:
            stream = order.get_default_stream(slots[0]) if slots else streams.DEFAULT_STREAM
            needs_ordering, stream_object = order.is_needed_by_default, None
            if needs_ordering:
                stream_object = self._result_library.get_own_stream(slots[0])
        else:
            stream, needs_ordering, stream_object = (
                streams.get_handle(requested),
                order.is_needed_for_explicit_stream,
                requested,
            )
        executable = self._primary_executable
        if executable is None or self._get_stream_context(stream) != self._primary_context:
            executable = self._get_executable(stream)
        plan, build_result, result_slots = executable

        for output, other, overlapping_distances, may_be_identical in plan.constraints:
            distance = addresses[output] - addresses[other]
            if distance in overlapping_distances and not (may_be_identical and distance == 0):
                self._check_no_overlap(output, other, addresses)
        for allocate, get_address, _ in plan.allocations:
            slots.append(array := allocate(stream, stream_object))
            addresses.append(get_address(array))
        if needs_ordering:
            producers = order.fork(slots, stream, requested)
        if self._device == HOST and plan.context:
            _run_staged(plan, addresses, stream, plan.context.device)
        else:
            for launch in plan.launches:
                launch(addresses, stream)
        if needs_ordering:
            order.join(slots, stream, requested, producers)
        for slot in plan.output_slots:
            self._libraries[slot].mark_written(slots[slot], stream)
        for slot, flag in plan.error_flags:
            flag.check(slots[slot], stream)
        if self._needs_export:
            self._export_results(slots, result_slots, stream)
        return build_result(slots)

    def _export_results(self, slots: list[Array], result_slots: list[int], stream: int) -> None:
        for slot in set(result_slots):
            if slot >= len(self._libraries):
                slots[slot] = self._result_library.export_result(slots[slot], stream)
            elif self._libraries[slot].needs_import:
                slots[slot] = slots[slot].source

    def _check_no_overlap(self, output: int, other: int, addresses: list[int]) -> None:
        written, read = (replace(self._views[slot], address=addresses[slot]) for slot in (output, other))
        if written.overlaps(read):
            raise Invalid(
                f"{written.name} overlaps {read.name}, which would be overwritten while it is in use; "
                "pass separate memory"
            )

    def _get_executable(self, stream: int) -> _Executable:
        """Return the plan for the context of `stream`; for host arrays, maybe the simulator's."""
        if isinstance(self._result_library, PlaceholderLibrary):
            if problem := backends.find_compiler_problem():
                raise Invalid(problem)
            return self._build_executable(None)
        if not (problem := backends.find_driver_problem()):
            device = driver.get_current_device() if self._device == HOST else self._device
            if not (problem := self._target_problems.get(device) or _find_capability_problem(device)):
                try:
                    return self._get_gpu_executable(devices.Context.from_stream(stream, device))
                except TargetError as error:
                    problem = self._target_problems[device] = str(error).partition("\n")[0]
        if self._device != HOST:
            raise Invalid(problem)
        if devices.SIMULATED_DEVICE not in self._executables:
            argument_bytes = sum(view.nbytes for view in self._views)
            _check_simulated_size(argument_bytes, problem)
            executable = self._build_executable(None)
            _check_simulated_size(argument_bytes + executable.plan.result_bytes, problem)
            self._executables[devices.SIMULATED_DEVICE] = executable
        return self._executables[devices.SIMULATED_DEVICE]

    def _get_gpu_executable(self, context: devices.Context) -> _Executable:
        if (executable := self._executables.get(context)) is None:
            executable = self._build_executable(context)
            self._executables = dict([*self._executables.items(), (context, executable)][-_MAX_CONTEXTS:])
            if context.is_primary and self._device != HOST:
                self._get_stream_context, self._primary_context = (
                    streams.make_context_getter(),
                    context.handle,
                )
                self._primary_executable = executable
        return executable

    def _build_executable(self, context: devices.Context | None) -> _Executable:
        plan = LaunchPlan(list(self._views), context)
        result = self._planner(Job(plan, self._result_library, self._device), *self._planner_args)
        views = [] if result is None else [result] if isinstance(result, View) else result
        if not isinstance(views, list | tuple) or not all(
            isinstance(view, View) and plan.views[view.owner.number] is view for view in views
        ):
            raise Invalid(
                f"{self._planner.__name__} returned {result!r}, but must return whole arrays of the job, "
                "alone or in a tuple or a list, or None"
            )
        result_slots = [view.owner.number for view in views]
        return _Executable(plan, _make_result_builder(result, result_slots), result_slots)


def _find_capability_problem(device: int) -> str | None:
    if (capability := tuple(cuda.gpus[device].compute_capability)) >= _MIN_COMPUTE_CAPABILITY:
        return None
    return "the GPU has compute capability {}.{}, but 9.0 or later is required".format(*capability)


def _check_simulated_size(nbytes: int, gpu_problem: str) -> None:
    if nbytes > MAX_SIMULATED_BYTES:
        raise Invalid(
            f"{gpu_problem}; the CPU fallback is limited to {MAX_SIMULATED_BYTES} bytes of inputs and "
            f"outputs, and this call has at least {nbytes}"
        )


def _make_result_builder(result: object, result_slots: list[int]) -> Callable[[list[Array]], Any]:
    if result is None:
        return lambda slots: None
    if isinstance(result, View):
        return operator.itemgetter(*result_slots)
    build = functools.partial(tuple.__new__, type(result)) if isinstance(result, tuple) else list
    return lambda slots: build(map(slots.__getitem__, result_slots))


def _run_staged(plan: LaunchPlan, addresses: list[int], stream: int, device: int) -> None:
    """Run a plan on copies of the host arrays, and copy back those that changed."""
    argument_count = len(plan.views) - len(plan.allocations)
    copies = []
    for slot, view in enumerate(plan.views):
        if slot < argument_count or not plan.allocations[slot - argument_count].is_internal:
            copies.append(staging.copy_to_gpu(replace(view, address=addresses[slot]), stream, device))
            addresses[slot] = copies[-1][0].address
    for launch in plan.launches:
        launch(addresses, stream)
    for _, copy_back in copies:
        copy_back()
