"""One launch, laid out for the driver ahead of time, so that repeating it is one pack and one call."""

import ctypes
import functools
import math
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from numba_hopper.errors import Invalid
from numba_hopper.isa.launches import Dim3
from numba_hopper.limits import MAX_BLOCK_DIM, MAX_GRID_DIM, MAX_THREADS_PER_BLOCK, TENSOR_MAP_BYTES
from numba_hopper.runtime import driver
from numba_hopper.runtime.tensor_map import TensorMap
from numba_hopper.runtime.views import View

# The driver's CUlaunchAttribute and CUlaunchConfig, the latter split where the stream starts.
_ATTRIBUTE = struct.Struct("i4x3I52x")
_COOPERATIVE, _CLUSTER_DIMENSION, _PROGRAMMATIC_SERIALIZATION = 2, 4, 6
_CONFIG_HEAD = struct.Struct("7I4x")
_CONFIG_TAIL = "QQI4x"

_PYTHON_SCALAR_FORMATS = {bool: "?", int: "q", float: "d"}


class LaunchConfig(NamedTuple):
    """All of a launch but its kernel, arguments and stream. Without a grid, it is an occupancy query."""

    grid: Dim3 | None
    block: Dim3
    shared: int = 0
    cluster: Dim3 | None = None
    programmatic: bool = False

    def check(self) -> None:
        """Refuse what no GPU can launch."""
        for name, dims, limits in (
            ("grid", self.grid or (1, 1, 1), MAX_GRID_DIM),
            ("block", self.block, MAX_BLOCK_DIM),
        ):
            if any(size > limit for size, limit in zip(dims, limits, strict=True)):
                raise Invalid(f"the {name} is {dims}, but can be at most {limits}")
        if (thread_count := math.prod(self.block)) > MAX_THREADS_PER_BLOCK:
            raise Invalid(
                f"the block has {thread_count} threads, but can have at most {MAX_THREADS_PER_BLOCK}"
            )
        if not isinstance(self.shared, int | np.integer) or self.shared < 0:
            raise Invalid(f"shared is {self.shared!r}, but must be a number of bytes")


def flatten_arguments(args: Sequence[Any]) -> Iterator[Any]:
    """Yield the leaves of the arguments: every value that is not a tuple, in order."""
    for arg in args:
        yield from flatten_arguments(arg) if isinstance(arg, tuple) else (arg,)


def _get_struct_format(leaf: object) -> str:
    if isinstance(leaf, View | TensorMap):
        return "Q" if isinstance(leaf, View) else f"{TENSOR_MAP_BYTES}s"
    if type(leaf) in _PYTHON_SCALAR_FORMATS:
        return _PYTHON_SCALAR_FORMATS[type(leaf)]
    if isinstance(leaf, np.integer | np.floating | np.bool_):
        return leaf.dtype.char
    raise Invalid(
        f"an argument is a {type(leaf).__name__}, but must be an array, a TensorMap, a real number or a tuple"
    )


def get_numba_type(arg: object) -> Any:
    """Return the Numba type of an argument in which arrays are views."""
    from numba_hopper.lowering import launching

    if isinstance(arg, View):
        return launching.make_array_type(arg.dtype, arg.ndim, arg.order)
    if isinstance(arg, tuple):
        return launching.make_tuple_type([get_numba_type(item) for item in arg], type(arg))
    return launching.get_value_type(arg)


def get_variable_leaves(args: Sequence[Any]) -> list[View | TensorMap]:
    """Return the distinct views and tensor maps among the arguments."""
    leaves = flatten_arguments(args)
    return list({id(leaf): leaf for leaf in leaves if isinstance(leaf, View | TensorMap)}.values())


class PackedLaunch:
    """A kernel compiled for `args`, in which arrays are `View`s. It keeps none of them alive.

    `launch` takes a value for each leaf: an address for an array, 128 bytes for a tensor map, and a scalar
    as it is. With `constant_scalars`, it takes one only for each of `get_variable_leaves(args)`.
    """

    def __init__(
        self,
        kernel: Any,
        config: LaunchConfig,
        args: Sequence[Any],
        device: int,
        context: int,
        *,
        constant_scalars: bool = False,
    ) -> None:
        from numba_hopper.lowering import launching

        config.check()
        leaves = list(flatten_arguments(args))
        variable_leaves = get_variable_leaves(args) if constant_scalars else leaves
        formats = [_get_struct_format(leaf) for leaf in variable_leaves]
        with cuda.gpus[device]:
            self.kernel = launching.compile_for_launch(kernel, [get_numba_type(arg) for arg in args])
            cluster = self.kernel.resolve_cluster(config.cluster)
            grid = config.grid or cluster or (1, 1, 1)
            shared = self.kernel.prepare(grid, config.block, config.shared, cluster)
            handle = self.kernel.get_handle()
        self._context = context
        function = driver.call_in_context(context, driver.import_bindings().cuKernelGetFunction, handle)
        self._function = ctypes.c_void_p.from_param(int(function))

        cluster = None if cluster == (1, 1, 1) else cluster  # single blocks need no cluster scheduling
        cluster = cluster if config.grid else grid  # the occupancy query needs a size, even if it is 1
        attributes = [_ATTRIBUTE.pack(_CLUSTER_DIMENSION, *cluster)] if cluster else []
        attributes += [_ATTRIBUTE.pack(_PROGRAMMATIC_SERIALIZATION, 1, 0, 0)] * config.programmatic
        attributes += [_ATTRIBUTE.pack(_COOPERATIVE, 1, 0, 0)] * self.kernel.cooperative
        self._attribute_memory = ctypes.create_string_buffer(b"".join(attributes))
        self.attributes = ctypes.addressof(self._attribute_memory), len(attributes)

        variable_part = struct.Struct(_CONFIG_TAIL + "".join(formats))
        self._memory = ctypes.create_string_buffer(_CONFIG_HEAD.size + variable_part.size)
        _CONFIG_HEAD.pack_into(self._memory, 0, *grid, *config.block, shared)
        self.pack = functools.partial(variable_part.pack_into, self._memory, _CONFIG_HEAD.size)
        start = ctypes.addressof(self._memory) + _CONFIG_HEAD.size
        slots: Sequence[int | None] = [
            start + struct.calcsize(_CONFIG_TAIL + "".join(formats[: index + 1])) - struct.calcsize(code)
            for index, code in enumerate(formats)
        ]
        if constant_scalars:
            slot_by_id = dict(zip(map(id, variable_leaves), slots, strict=True))
            slots = [slot_by_id.get(id(leaf)) for leaf in leaves]
        self.parameter_indices: list[int] = []
        """For each leaf, the index of the kernel parameter that holds its value or its address."""
        self._constants: list[ctypes.Array[ctypes.c_char]] = []
        self._parameters = self._build_parameter_pointers(leaves, slots)
        self.call = functools.partial(
            driver.get_entry_point("cuLaunchKernelEx"),
            ctypes.byref(self._memory),
            self._function,
            ctypes.byref(self._parameters),
            None,
        )
        self.lock = threading.Lock()
        self.has_several_devices = driver.get_device_count() > 1

    def _store_constant(self, value: Any) -> int:
        packed = struct.pack(_get_struct_format(value), np.array(value).item())
        self._constants.append(ctypes.create_string_buffer(packed))
        return ctypes.addressof(self._constants[-1])

    def _build_parameter_pointers(self, leaves: list[Any], slots: Sequence[int | None]) -> Any:
        """Numba passes an array as meminfo, parent, size, itemsize, data, shape and strides."""
        pointers: list[int] = []
        for leaf, slot in zip(leaves, slots, strict=True):
            if isinstance(leaf, View):
                pointers += map(self._store_constant, (0, 0, int(leaf.size), leaf.dtype.itemsize))
            self.parameter_indices.append(len(pointers))
            pointers.append(self._store_constant(leaf) if slot is None else slot)
            if isinstance(leaf, View):
                pointers += (self._store_constant(int(size)) for size in leaf.shape + leaf.strides)
        return (ctypes.c_void_p * len(pointers))(*pointers)

    def launch(self, stream: int, values: Sequence[Any]) -> None:
        """Launch on `stream`."""
        attributes, attribute_count = self.attributes
        with self.lock:
            self.pack(stream, attributes, attribute_count, *values)
            if self.has_several_devices or self.call():  # a new thread has no context yet
                self.call_in_context(self.call)

    def call_in_context(self, call: Callable[[], int]) -> None:
        """Make a driver call with the kernel's context current, and raise if it fails."""
        driver.call_in_context(self._context, lambda: (driver.import_bindings().CUresult(call()),))

    def get_max_active_clusters(self, stream: int = 0) -> int:
        """Return the number of co-resident clusters of this launch."""
        count = ctypes.c_int()
        query = driver.get_entry_point("cuOccupancyMaxActiveClusters")
        with self.lock:
            struct.pack_into(_CONFIG_TAIL, self._memory, _CONFIG_HEAD.size, stream, *self.attributes)
            self.call_in_context(lambda: query(ctypes.byref(count), self._function, self._memory))
        return count.value
