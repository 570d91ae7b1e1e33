"""`launcher`: the fast launch."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numba_hopper.errors import Invalid
from numba_hopper.isa.launches import as_dim3
from numba_hopper.lang.primitives import check_cluster_dims
from numba_hopper.runtime import backends, streams
from numba_hopper.runtime.error_context import error_context
from numba_hopper.runtime.guards import GuardedCache
from numba_hopper.runtime.launch_params import LaunchConfig
from numba_hopper.runtime.launch_stubs import LaunchArguments, LaunchStub
from numba_hopper.runtime.simulate import simulate
from numba_hopper.runtime.streams import Stream
from numba_hopper.runtime.tensor_map import TensorMap, TensorMapSpec

_MAX_CACHE_ENTRIES = 256  # configurations per launcher, and sets of array shapes per configuration


def _store_bounded[Key, Value](cache: dict[Key, Value], key: Key, value: Value) -> Value:
    """Store an entry, and evict the oldest one of a full cache."""
    cache[key] = value
    if len(cache) > _MAX_CACHE_ENTRIES:
        cache.pop(next(iter(cache.copy())), None)
    return value


def _reject(*args: object) -> bool:
    return True


def _index_specs(kernel: Any, specs: Mapping[str, TensorMapSpec]) -> dict[int, TensorMapSpec]:
    """Return the specifications by the position of their parameter."""
    if not specs:
        return {}
    names = list(inspect.signature(getattr(kernel, "py_func", kernel)).parameters)
    for name, spec in specs.items():
        if name not in names:
            raise Invalid(f"tensor_maps names {name!r}, but the kernel's parameters are {', '.join(names)}")
        if not isinstance(spec, TensorMapSpec):
            raise Invalid(f"tensor_maps[{name!r}] is {spec!r}, but must be an nh.TensorMapSpec")
    return {names.index(name): spec for name, spec in specs.items()}


class Launcher:
    """A kernel with launch options: `launcher[grid, block, stream, shared](*args)`. See `nh.launcher`."""

    def __init__(
        self,
        kernel: Any,
        cluster: int | Sequence[int] | None,
        programmatic: bool,
        tensor_maps: Mapping[str, TensorMapSpec],
    ) -> None:
        self.kernel = kernel
        self.cluster = None if cluster is None else check_cluster_dims(as_dim3("cluster", cluster))
        self.programmatic = bool(programmatic)
        self.tensor_maps = dict(tensor_maps)
        self._specs = _index_specs(kernel, self.tensor_maps)
        self._latest_stubs: dict[object, Callable[..., None]] = {}
        self._dispatchers: dict[tuple[LaunchConfig, int | None], Callable[..., None]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Launcher, (self.kernel, self.cluster, self.programmatic, self.tensor_maps)

    def __getitem__(self, subscript: Any) -> Callable[..., None]:
        try:
            return self._latest_stubs[subscript]
        except KeyError:
            is_hashable = True
        except TypeError:
            is_hashable = False
        with error_context("nh.launcher"):
            if not isinstance(subscript, tuple) or not 2 <= len(subscript) <= 4:
                raise Invalid("write launcher[grid, block], with a stream and shared bytes if needed")
            grid, block, stream, shared = subscript + (None, 0)[len(subscript) - 2 :]
            launch_config = LaunchConfig(
                as_dim3("grid", grid), as_dim3("block", block), shared, self.cluster, self.programmatic
            )
            launch_config.check()
            key = launch_config, None if stream is None else streams.get_handle(stream)
            if backends.is_simulating():
                simulator = simulate(
                    self.kernel,
                    *backends.simulation or (),
                    cluster=self.cluster,
                    programmatic=self.programmatic,
                )
                launch = simulator[grid, block, 0, shared]
                return lambda *args: launch(*self.make_tensor_maps(args))
        if is_hashable:
            return _store_bounded(
                self._latest_stubs, subscript, self._make_dispatcher(launch_config, stream, subscript)
            )
        return self._dispatchers.get(key) or _store_bounded(
            self._dispatchers, key, self._make_dispatcher(launch_config, stream, None)
        )

    def _make_dispatcher(
        self, launch_config: LaunchConfig, stream: Stream | None, subscript: object
    ) -> Callable[..., None]:
        """Return a function that finds or builds the stub for its arguments, and calls it."""
        stubs = GuardedCache[LaunchStub](_MAX_CACHE_ENTRIES, include_values=False)

        def dispatch(*args: object) -> None:
            for stub in stubs.get_candidates(args):
                if not stub(*args, fallback=_reject):
                    break
            else:
                with error_context("nh.launcher"):
                    stub = self.inspect_arguments(args).build_stub(
                        self.kernel, launch_config, stream, dispatch
                    )
                    stubs.add(args, stub)
                    if stub(*args, fallback=_reject):
                        raise Invalid("an array's shape, type or device changed during the launch")
            if subscript in self._latest_stubs:
                self._latest_stubs[subscript] = stub  # the next call most likely has the same arguments

        return dispatch

    def make_tensor_maps(self, args: Sequence[object]) -> list[object]:
        """Return the arguments with a map for each array in `tensor_maps`, as `nh.simulate` takes them."""
        return [
            spec.make_tensor_map(arg)
            if (spec := self._specs.get(index)) and not isinstance(arg, TensorMap)
            else arg
            for index, arg in enumerate(args)
        ]

    def inspect_arguments(self, args: Sequence[object]) -> LaunchArguments:
        """Validate the arguments of a launch."""
        if problem := backends.find_driver_problem():
            raise Invalid(f"{problem}; nh.simulate runs kernels without one")
        return LaunchArguments(args, self._specs)

    def max_clusters(self, block: int | Sequence[int], *args: Any, shared: int = 0) -> int:
        """Return the number of co-resident clusters, for blocks of this size and these arguments.

        It is that of the first array's current stream, so it holds under a green context too.
        """
        with error_context("nh.launcher"):
            launch_config = LaunchConfig(None, as_dim3("block", block), shared, self.cluster)
            return self.inspect_arguments(args).get_max_active_clusters(self.kernel, launch_config)


def launcher(
    kernel: Any,
    cluster: int | Sequence[int] | None = None,
    *,
    programmatic: bool = False,
    tensor_maps: Mapping[str, TensorMapSpec] | None = None,
) -> Launcher:
    """A fast way to launch any `@cuda.jit` kernel: `launcher(kernel)[grid, block, stream, shared](*args)`.

    Arrays are torch, CuPy, Numba or DLPack arrays on one GPU, on which the kernel then runs; fp8 tensors
    work. If the stream is left out or None, it is the current one of the first array's library. A launch
    can be captured in a CUDA graph, and made from several threads. Keep the launcher: it caches what it
    has prepared.

    Args:
        kernel: The kernel.
        cluster: The size of a cluster, up to 16 blocks, for a kernel that does not fix it with
            `cluster.dims`.
        programmatic: Use programmatic dependent launch (PDL): the kernel may start before the one ahead
            of it on the stream has ended. It must call `ptx.griddepcontrol_wait()` before it touches
            memory that the other one uses.
        tensor_maps: By parameter name, the tensor map that the kernel gets for an array argument.
    """
    with error_context("nh.launcher"):
        return Launcher(kernel, cluster, programmatic, tensor_maps or {})
