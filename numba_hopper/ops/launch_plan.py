"""`Job`: records what the planner of an operation allocates and launches."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from numba_hopper.errors import Invalid
from numba_hopper.isa.launches import as_dim3
from numba_hopper.isa.tuples import rebuild_tuple
from numba_hopper.ops.error_flags import ErrorFlag
from numba_hopper.ops.workspace import Workspace
from numba_hopper.runtime import arrays, devices
from numba_hopper.runtime.arrays.base import Allocate, ArrayLibrary
from numba_hopper.runtime.arrays.native import NUMPY
from numba_hopper.runtime.arrays.placeholders import PlaceholderLibrary
from numba_hopper.runtime.arrays.torch_interop import TORCH
from numba_hopper.runtime.launch_params import LaunchConfig, PackedLaunch, get_numba_type, get_variable_leaves
from numba_hopper.runtime.simulate import simulate
from numba_hopper.runtime.tensor_map import TensorMap
from numba_hopper.runtime.views import HOST, View

_PLACEHOLDER_ADDRESS = 2**40  # of memory that is allocated at each call

type Dims = int | Sequence[int]
type Launch = Callable[[list[int], int], None]
"""Launches one kernel, given the address of each slot and a stream."""


class Slot(NamedTuple):
    """The `owner` of a planner's views: the index of a call's array, and its address during planning."""

    number: int
    address: int


class NoAliasConstraint(NamedTuple):
    """Two slots that must not overlap, and the differences of their addresses at which they could."""

    output: int
    other: int
    overlapping_distances: range
    may_be_identical: bool


class Allocation(NamedTuple):
    """Memory that each call allocates. A host array is staged on the GPU unless it is `is_internal`."""

    allocate: Allocate
    get_address: Callable[[Any], int]
    is_internal: bool = False


@dataclass
class LaunchPlan:
    """What a call does, for one geometry of its arguments. Slots are its arrays, then its allocations."""

    views: list[View]
    context: devices.Context | None  # None for the simulator
    allocations: list[Allocation] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    constraints: list[NoAliasConstraint] = field(default_factory=list)
    error_flags: list[tuple[int, ErrorFlag]] = field(default_factory=list)
    output_slots: list[int] = field(default_factory=list)  # the arguments that it writes
    result_bytes: int = 0  # of the new arrays that it returns


class Job:
    """What a planner works with. It passes views of the job's arrays, and tensor maps of them, to `launch`.

    Attributes:
        device: The limits of the GPU, or of the partition of it, that the launches will run on.
    """

    def __init__(self, plan: LaunchPlan, library: ArrayLibrary, array_device: int) -> None:
        self._plan, self._library, self._array_device = plan, library, array_device
        self._arguments = list(plan.views)
        self._context = plan.context
        self.device = devices.query_limits(plan.context) if plan.context else devices.SIMULATED_DEVICE
        self._compiles_only = isinstance(library, PlaceholderLibrary)
        if isinstance(library, PlaceholderLibrary):
            self.device = library.device

    def allocate_result(self, shape: Sequence[int], dtype: DTypeLike) -> View:
        """Add a row-major result, which each call allocates as an array of the first argument's library."""
        view = self._add_array(self._library, shape, dtype)
        self._plan.result_bytes += view.nbytes
        return view

    def allocate_workspace(self, shape: Sequence[int], dtype: DTypeLike) -> View:
        """Add uninitialized row-major memory that only the call's launches use."""
        if (context := self._context) is None:
            return self._add_array(self._library if self._compiles_only else NUMPY, shape, dtype)
        if self._library is TORCH and self._array_device != HOST:
            return self._add_array(TORCH, shape, dtype)  # torch's allocator is faster, and tracks graphs
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        allocation = Allocation(
            lambda handle, stream: Workspace(nbytes, context, handle), operator.attrgetter("address"), True
        )
        return self._add_allocation(shape, dtype, allocation)

    def _add_array(self, library: ArrayLibrary, shape: Sequence[int], dtype: DTypeLike) -> View:
        allocate = library.make_allocator(tuple(shape), np.dtype(dtype), self._array_device)
        return self._add_allocation(shape, dtype, Allocation(allocate, library.get_address))

    def _add_allocation(self, shape: Sequence[int], dtype: DTypeLike, allocation: Allocation) -> View:
        plan = self._plan
        slot = Slot(len(plan.views), _PLACEHOLDER_ADDRESS)
        device = self._context.device if self._context else HOST
        plan.allocations.append(allocation)
        plan.views.append(
            View.create(slot.address, tuple(shape), np.dtype(dtype), device, slot, "a new array")
        )
        return plan.views[-1]

    def get_output(
        self, out: View | None, shape: Sequence[int], dtype: DTypeLike, *, in_place: Sequence[View] = ()
    ) -> View:
        """Return the checked `out` argument, or a new result if it is None. Launches write no other argument.

        It may overlap no other argument, except that it may be exactly one of `in_place`.
        """
        if out is None:
            return self.allocate_result(shape, dtype)
        name = arrays.get_view("out", out).name
        if out.shape != tuple(shape) or out.dtype != dtype:
            raise Invalid(
                f"{name} is {out.dtype} of shape {out.shape}, but must be {np.dtype(dtype)} "
                f"of shape {tuple(shape)}"
            )
        if out.overlaps_itself():
            raise Invalid(f"{name} has elements that share memory, as in a broadcast; pass a copy")
        out.check_writeable()
        self._plan.output_slots.append(out.owner.number)
        for other in self._arguments:
            if other is not out and out.size and other.size:
                (start, end), (other_start, other_end) = out.get_address_range(), other.get_address_range()
                distance = out.address - other.address
                distances = range(other_start - end + distance + 1, other_end - start + distance)
                may_be_identical = out.has_same_layout(other) and other in in_place
                self._plan.constraints.append(
                    NoAliasConstraint(out.owner.number, other.owner.number, distances, may_be_identical)
                )
        return out

    def launch(
        self,
        kernel: Any,
        grid: Dims,
        block: Dims,
        *args: Any,
        cluster: Dims | None = None,
        shared: int = 0,
        programmatic: bool = False,
    ) -> None:
        """Add a launch. The options are those of `nh.launcher`."""
        cluster_dims = None if cluster is None else as_dim3("cluster", cluster)
        config = LaunchConfig(
            as_dim3("grid", grid), as_dim3("block", block), shared, cluster_dims, programmatic
        )
        bindings = []
        for leaf in get_variable_leaves(args):
            view = leaf.view if isinstance(leaf, TensorMap) else leaf
            if not isinstance(view.owner, Slot):
                raise Invalid(
                    "a launch has a tensor map of an array that is no argument of the operation; pass it"
                )
            bindings.append((view.owner.number, view.address - view.owner.address, leaf))
        if self._context is None:
            config.check()
            if self._compiles_only:
                self._compile_into_cache(kernel, args)
            else:
                self._plan.launches.append(functools.partial(_simulate_launch, kernel, config, args))
            return
        launch_packed = self._pack(kernel, config, args).launch
        encoders = [
            (slot, offset, leaf.get_encoder() if isinstance(leaf, TensorMap) else None)
            for slot, offset, leaf in bindings
        ]

        def launch(addresses: list[int], stream: int) -> None:
            values = []
            for slot, offset, encode in encoders:
                values.append(encode(addresses[slot] + offset) if encode else addresses[slot] + offset)
            launch_packed(stream, values)

        self._plan.launches.append(launch)

    @contextlib.contextmanager
    def repeat(self, count: int) -> Iterator[None]:
        """Run the launches that a `with` block adds `count` times."""
        earlier = self._plan.launches
        body = self._plan.launches = []
        yield

        def launch(addresses: list[int], stream: int) -> None:
            for _ in range(count):
                for each in body:
                    each(addresses, stream)

        self._plan.launches = [*earlier, launch]

    def create_error_flag(self, format_message: Callable[[int], str]) -> View:
        """Add a `uint64` that is 0, for launches to set if they find invalid data.

        The call waits for its stream, and raises with `format_message(value)` unless the value is still 0.
        A CUDA graph cannot do that, so there the flag's address is 0, and the kernel must trap instead.
        """
        flag = ErrorFlag(format_message, self._context)
        view = self._add_allocation((1,), np.uint64, Allocation(flag.allocate, flag.get_address, True))
        self._plan.error_flags.append((view.owner.number, flag))
        return view

    def get_max_active_clusters(
        self, kernel: Any, block: Dims, *args: Any, cluster: Dims | None = None, shared: int = 0
    ) -> int:
        """Return the number of co-resident clusters of such a launch; 0 if none fits."""
        cluster_dims = None if cluster is None else as_dim3("cluster", cluster)
        if self._compiles_only:
            self._compile_into_cache(kernel, args)
        if self._context is None:
            return self.device.cluster_counts[math.prod(cluster_dims or (2,)) - 1]
        config = LaunchConfig(None, as_dim3("block", block), shared, cluster_dims)
        return self._pack(kernel, config, args).get_max_active_clusters()

    def _compile_into_cache(self, kernel: Any, args: Sequence[Any]) -> None:
        from numba_hopper.lowering.offline import compile_into_cache

        compile_into_cache(kernel, tuple(map(get_numba_type, args)), self.device.arch)

    def _pack(self, kernel: Any, config: LaunchConfig, args: Sequence[Any]) -> PackedLaunch:
        from numba_hopper.lowering import disk_cache

        assert self._context is not None
        disk_cache.enable(kernel, stores_ptx=False)
        device, handle, _ = self._context
        return PackedLaunch(kernel, config, args, device, handle, constant_scalars=True)


def _bind_addresses(arg: Any, addresses: list[int]) -> Any:
    """Return a planner's argument with NumPy arrays at this call's addresses in place of views."""
    if isinstance(arg, tuple):
        return rebuild_tuple(arg, (_bind_addresses(item, addresses) for item in arg))
    if isinstance(arg, TensorMap):
        return arg.rebind(_bind_addresses(arg.view, addresses))
    if isinstance(arg, View):
        return replace(arg, address=addresses[arg.owner.number] + arg.address - arg.owner.address).as_numpy()
    return arg


def _simulate_launch(
    kernel: Any, config: LaunchConfig, args: tuple[Any, ...], addresses: list[int], stream: int
) -> None:
    simulator = simulate(kernel, cluster=config.cluster, programmatic=config.programmatic)
    launch = simulator[config.grid, config.block, 0, config.shared]
    launch(*_bind_addresses(args, addresses))
