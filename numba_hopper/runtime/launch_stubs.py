"""Generates the function that repeats one launch of `nh.launcher` with new addresses and scalars."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from numba import cuda

from numba_hopper.errors import Invalid
from numba_hopper.isa.tuples import rebuild_tuple
from numba_hopper.limits import TMA_GLOBAL_ALIGNMENT
from numba_hopper.runtime import arrays, driver, streams, write_analysis
from numba_hopper.runtime.arrays import torch_interop
from numba_hopper.runtime.guards import ArgumentGuard, GuardedArray
from numba_hopper.runtime.launch_params import LaunchConfig, PackedLaunch
from numba_hopper.runtime.stream_order import StreamOrder
from numba_hopper.runtime.streams import Stream
from numba_hopper.runtime.tensor_map import TensorMap, TensorMapSpec

_STUB_TEMPLATE = """
def launch(*args, fallback={fallback}):
    if len(args) == {count}:
        [{variables}] = args
        if {condition}:
            stream = {stream}
            {before}
            {acquire}()
            try:
                {pack}(stream, {attributes}, {values})
                if {has_several_devices} or {call}():
                    {call_in_context}({call})
            finally:
                {release}()
            {after}
            return None
    return fallback(*args)
"""


class LaunchStub(Protocol):
    """Launches and returns None; or, for other arguments than it was built for, returns `fallback(*args)`."""

    def __call__(self, *args: object, fallback: Callable[..., Any] = ...) -> Any: ...


class LaunchArguments:
    """The example arguments of a launch, validated, with the guard that accepts arguments like them."""

    def __init__(self, args: Sequence[object], specs: Mapping[int, TensorMapSpec]) -> None:
        self._guard = ArgumentGuard()
        self._value_sources: list[str] = []  # for each leaf of `args`
        self._array_by_leaf: dict[int, GuardedArray] = {}
        self._variables = [f"arg{index}" for index in range(len(args))]
        self.args = [
            self._add(self._variables[index], f"argument {index + 1}", arg, specs.get(index))
            for index, arg in enumerate(args)
        ]
        guarded = self._guard.arrays
        views = [array.view for array in guarded]
        for view in views:
            if not view.on_gpu:
                raise Invalid(
                    f"{view.name} is in host memory; copy it to the GPU first, or use Numba's standard launch"
                )
        self.device = arrays.get_common_device(views) if views else driver.get_current_device()
        self._stream_order = StreamOrder(
            [array.library for array in guarded],
            [array.example for array in guarded],
            [view.nbytes for view in views],
            self.device,
        )

    def _add(self, variable: str, name: str, arg: object, spec: TensorMapSpec | None = None) -> object:
        """Add an argument to the guard. Return it with an array as a view, or as a map for `spec`."""
        if library := arrays.find_library(type(arg)):
            array = self._guard.add_array(variable, name, arg, library, TMA_GLOBAL_ALIGNMENT if spec else 1)
            self._array_by_leaf[len(self._value_sources)] = array
            if spec is None:
                self._value_sources.append(array.address_source)
                return array.view
            tensor_map = spec.make_tensor_map(array.view)
            self._value_sources.append(
                f"{self._guard.bind(tensor_map.get_encoder())}({array.address_source})"
            )
            return tensor_map
        if isinstance(arg, tuple):
            items = zip(self._guard.add_sequence(variable, arg), arg, strict=True)
            return rebuild_tuple(arg, [self._add(item_variable, name, item) for item_variable, item in items])
        if isinstance(arg, TensorMap):
            self._array_by_leaf[len(self._value_sources)] = self._guard.add_tensor_map(variable, name, arg)
            self._value_sources.append(f"{variable}.encoded")
        else:
            self._guard.add_class(variable, arg)
            self._value_sources.append(variable)
        return arg

    def get_default_stream(self) -> int:
        """Return the handle of the stream that a launch uses without an explicit one."""
        return self._stream_order.get_default_stream(
            self._guard.arrays[0].example if self._guard.arrays else None
        )

    def get_max_active_clusters(self, kernel: Any, launch_config: LaunchConfig) -> int:
        """Return the number of co-resident clusters on the arguments' default stream."""
        stream = self.get_default_stream()
        packed = PackedLaunch(
            kernel, launch_config, self.args, self.device, streams.find_context(stream, self.device)
        )
        return packed.get_max_active_clusters(stream)

    def build_stub(
        self, kernel: Any, launch_config: LaunchConfig, stream: Stream | None, fallback: Callable[..., None]
    ) -> LaunchStub:
        """Compile the kernel, and return the function that launches it on `stream`, or the default one."""
        packed = PackedLaunch(
            kernel, launch_config, self.args, self.device, driver.get_primary_context(self.device)
        )
        bind, order = self._guard.bind, self._stream_order
        before, after = "", self._get_write_statements(packed)
        default_stream = self._get_default_stream_source()
        operands = f"[{', '.join(array.source for array in self._guard.arrays)}], stream, {bind(stream)}"
        if order.is_needed_by_default:
            before = f"producers = {bind(order.fork)}({operands})"
            after.insert(0, f"{bind(order.join)}({operands}, producers)")
        elif order.is_needed_for_explicit_stream and stream is not None:
            after.insert(0, f"stream == {default_stream} or {bind(order.join)}({operands}, ())")
        return self._guard.compile(
            _STUB_TEMPLATE,
            "launch",
            fallback=bind(fallback),
            count=len(self._variables),
            variables=", ".join(self._variables),
            stream=default_stream if stream is None else int(streams.get_handle(stream)),
            before=before,
            after="; ".join(after),
            attributes="{}, {}".format(*packed.attributes),
            values=", ".join(self._value_sources),
            has_several_devices=packed.has_several_devices,
            acquire=bind(packed.lock.acquire),
            release=bind(packed.lock.release),
            pack=bind(packed.pack),
            call=bind(packed.call),
            call_in_context=bind(packed.call_in_context),
        )

    def _get_default_stream_source(self) -> str:
        if not self._guard.arrays:
            return str(streams.DEFAULT_STREAM)
        first = self._guard.arrays[0]
        if first.library is torch_interop.TORCH:
            return f"{self._guard.bind(torch_interop.make_current_stream_getter(self.device))}()"
        return f"{self._guard.bind(self._stream_order.get_default_stream)}({first.source})"

    def _get_write_statements(self, packed: PackedLaunch) -> list[str]:
        """Refuse a read-only array that the kernel writes, and return the code that reports the others."""
        candidates = {
            packed.parameter_indices[leaf]: array
            for leaf, array in self._array_by_leaf.items()
            if array.library.tracks_writes or not array.view.writeable
        }
        if not candidates:
            return []
        with cuda.gpus[self.device]:
            written_parameters = write_analysis.get_written_parameters(packed.kernel)
        statements, tensors, bind = [], "", self._guard.bind
        for index in sorted(written_parameters & candidates.keys()):
            array = candidates[index]
            array.view.check_writeable()
            if array.library is torch_interop.TORCH:
                tensors += f"{array.source}, "
            else:
                statements.append(f"{bind(array.library.mark_written)}({array.source}, stream)")
        if tensors:
            statements.append(f"{bind(torch_interop.get_version_incrementer())}(({tensors}))")
        return statements
