"""`autotune`: picks the fastest configuration of a kernel by timing it on the GPU."""

import hashlib
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from numba import cuda

from numba_hopper.errors import CompileError, Invalid, LaunchError
from numba_hopper.isa.launches import as_dim3
from numba_hopper.isa.targets import Arch
from numba_hopper.isa.tuples import rebuild_tuple
from numba_hopper.ops import kernel_timing
from numba_hopper.runtime import arrays, backends, devices, driver, streams
from numba_hopper.runtime.error_context import error_context
from numba_hopper.runtime.launch_params import LaunchConfig, flatten_arguments, get_numba_type
from numba_hopper.runtime.launch_stubs import LaunchArguments
from numba_hopper.runtime.launcher import Launcher, launcher
from numba_hopper.runtime.simulate import simulate
from numba_hopper.runtime.streams import Stream
from numba_hopper.runtime.tensor_map import TensorMap
from numba_hopper.runtime.views import View

type LaunchDims = tuple[Any, ...]
"""`(grid, block)` or `(grid, block, shared_bytes)`."""


def _get_leaves(args: Sequence[object]) -> list[Any]:
    return [leaf.view if isinstance(leaf, TensorMap) else leaf for leaf in flatten_arguments(args)]


def get_default_key(*args: object) -> Hashable:
    """Return the shapes of the arrays and tensor maps among a kernel's arguments."""
    return tuple(tuple(getattr(leaf, "shape", ())) for leaf in _get_leaves(args))


def _get_element_types(args: Sequence[object]) -> tuple[object, ...]:
    return tuple(getattr(leaf, "dtype", type(leaf)) for leaf in flatten_arguments(args))


def _compile_candidate(
    kernel: Any, argument_types: tuple[Any, ...], arch: Arch, directory: str | None = None
) -> str | None:
    """Compile into the disk cache. Return why the kernel is no candidate, or None."""
    from numba_hopper.lowering.offline import compile_into_cache

    try:
        spill_bytes = compile_into_cache(kernel, argument_types, arch, directory).spill_bytes
    except CompileError as error:
        return str(error).partition("\n")[0]
    return f"it spills {spill_bytes} bytes of registers" if spill_bytes else None


class Autotuner[Config]:
    """A kernel with several configurations: `tuned(*args, stream=None)`. See `nh.autotune`."""

    def __init__(
        self,
        make_kernel: Callable[[Config], Any],
        configs: Iterable[Config],
        dims: Callable[..., LaunchDims],
        key: Callable[..., Hashable],
    ) -> None:
        self._configs, self._get_dims, self._get_key = list(configs), dims, key
        if not self._configs:
            raise Invalid("configs is empty, but needs at least one configuration")
        kernels = map(make_kernel, self._configs)
        self._launchers = [kernel if isinstance(kernel, Launcher) else launcher(kernel) for kernel in kernels]
        self._winners: dict[Hashable, tuple[int, bool]] = {}

    def __call__(self, *args: Any, stream: Stream | None = None) -> None:
        """Launch the fastest configuration for these arguments. The first call for a key finds it."""
        index, is_simulated = self._find_winner(args, stream)
        chosen = self._launchers[index]
        if is_simulated:
            self._configure_simulator(index, args)(*chosen.make_tensor_maps(args))
        else:
            grid, block, *shared = self._get_dims(self._configs[index], *args)
            chosen[grid, block, stream, *shared](*args)

    def get_best_config(self, *args: Any) -> Config:
        """Return the configuration that a call with these arguments launches. It does not launch it."""
        return self._configs[self._find_winner(args, None)[0]]

    def _find_winner(self, args: Sequence[Any], stream: Stream | None) -> tuple[int, bool]:
        """Return the index of the configuration, and whether it runs in the simulator."""
        key = self._get_key(*args), _get_element_types(args)
        if (winner := self._winners.get(key)) is None:
            with error_context("nh.autotune"):
                is_simulated = _needs_simulator(args)
                index = self._find_first_valid(args) if is_simulated else self._tune(args, stream, key)
                winner = self._winners[key] = index, is_simulated
        return winner

    def _tune(self, args: Sequence[Any], requested: Stream | None, key: Hashable) -> int:
        from numba_hopper.lowering import cache_files, disk_cache

        inspected = [each.inspect_arguments(args) for each in self._launchers]
        stream = inspected[0].get_default_stream() if requested is None else streams.get_handle(requested)
        context = devices.Context.from_stream(stream, inspected[0].device)
        limits = devices.query_limits(context)
        types = [tuple(map(get_numba_type, arguments.args)) for arguments in inspected]
        for each in self._launchers:
            disk_cache.enable(each.kernel)
        with cuda.gpus[context.device]:
            disk_key = self._compute_disk_key(types, (key, cuda.gpus[context.device].name, limits))
        directory = disk_cache.get_cache_directory()
        if disk_key and (stored := cache_files.read_entry(directory, disk_key)):
            return int(stored)
        if streams.is_capturing(stream):
            raise Invalid(
                "these arguments are not tuned yet, and a graph is being captured; call it once before"
            )
        winner = self._time_candidates(args, inspected, types, context, stream)
        if disk_key:
            cache_files.write_entry(directory, disk_key, str(winner).encode())
        return winner

    def _configure_simulator(self, index: int, args: Sequence[Any]) -> Callable[..., None]:
        chosen = self._launchers[index]
        grid, block, *shared = self._get_dims(self._configs[index], *args)
        simulator = simulate(chosen.kernel, cluster=chosen.cluster, programmatic=chosen.programmatic)
        return simulator[grid, block, 0, *shared]

    def _find_first_valid(self, args: Sequence[Any]) -> int:
        """Return the first configuration that can be launched and, given a compiler, does not spill."""
        problems: dict[int, str] = {}
        for index, chosen in enumerate(self._launchers):
            try:
                self._configure_simulator(index, args)
            except (Invalid, LaunchError) as error:
                problems[index] = str(error).partition("\n")[0]
                continue
            if backends.find_compiler_problem():
                return index
            types = tuple(map(_get_host_argument_type, chosen.make_tensor_maps(args)))
            if not (problem := _compile_candidate(chosen.kernel, types, devices.H100.arch)):
                return index
            problems[index] = problem
        raise self._make_no_valid_config_error(problems)

    def _compute_disk_key(self, types: list[tuple[Any, ...]], environment: object) -> str | None:
        """Hash the candidates' code with `environment`; None if some code cannot be hashed."""
        from numba_hopper.lowering.disk_cache import compute_key
        from numba_hopper.lowering.fingerprint import Uncacheable, compute_fingerprint

        try:
            kernel_keys = [
                compute_key(each.kernel, types[index]) for index, each in enumerate(self._launchers)
            ]
            options = [(each.cluster, each.programmatic) for each in self._launchers]
            settings = compute_fingerprint((self._configs, self._get_dims, options))[0]
        except Uncacheable:
            return None
        return hashlib.sha256(repr((kernel_keys, settings, environment)).encode()).hexdigest()

    def _compile_candidates(
        self, types: list[tuple[Any, ...]], arch: Arch, problems: dict[int, str]
    ) -> list[int]:
        """Return the configurations that compile without spills, and add the others to `problems`."""
        import loky

        from numba_hopper.lowering.disk_cache import get_cache_directory

        kernels, count = [each.kernel for each in self._launchers], len(self._launchers)
        # Numba compiles under one lock, so it takes processes. Those of loky do not import `__main__` again.
        with loky.ProcessPoolExecutor(min(count, loky.cpu_count())) as pool:
            directory = os.fspath(get_cache_directory())
            results = pool.map(_compile_candidate, kernels, types, [arch] * count, [directory] * count)
            problems.update({index: problem for index, problem in enumerate(results) if problem})
        self._check_any_valid(problems)
        return [index for index in range(count) if index not in problems]

    def _check_any_valid(self, problems: dict[int, str]) -> None:
        if len(problems) == len(self._configs):
            raise self._make_no_valid_config_error(problems)

    def _make_no_valid_config_error(self, problems: dict[int, str]) -> Invalid:
        reasons = "".join(f"\n  {self._configs[index]!r}: {problems[index]}" for index in sorted(problems))
        return Invalid(f"no configuration is valid:{reasons}")

    def _time_candidates(
        self,
        args: Sequence[Any],
        inspected: list[LaunchArguments],
        types: list[tuple[Any, ...]],
        context: devices.Context,
        stream: int,
    ) -> int:
        problems: dict[int, str] = {}
        candidates = self._compile_candidates(types, devices.query_limits(context).arch, problems)
        # The arguments may still be written on any stream.
        driver.call_in_context(
            driver.get_primary_context(context.device), driver.import_bindings().cuCtxSynchronize
        )
        timer, launches = kernel_timing.KernelTimer(inspected[0].args, context, stream), {}
        for index in candidates:
            chosen = self._launchers[index]
            try:
                grid, block, *shared = self._get_dims(self._configs[index], *args)
                launch_config = LaunchConfig(
                    as_dim3("grid", grid),
                    as_dim3("block", block),
                    sum(shared),
                    chosen.cluster,
                    chosen.programmatic,
                )
                launches[index] = timer.prepare_launch(chosen.kernel, launch_config, inspected[index].args)
            except (Invalid, LaunchError) as error:
                problems[index] = str(error).partition("\n")[0]
        self._check_any_valid(problems)
        times = dict(zip(launches, timer.measure(list(launches.values())), strict=True))
        return min(times, key=times.__getitem__)


def _needs_simulator(args: Sequence[object]) -> bool:
    """Whether there is no GPU, or the arrays are on the host and the GPU is not a Hopper."""
    if backends.find_driver_problem():
        return True
    return not backends.has_gpu() and not any(
        arrays.get_view("array", leaf).on_gpu
        for leaf in _get_leaves(args)
        if isinstance(leaf, View) or arrays.find_library(type(leaf))
    )


def _get_host_argument_type(arg: Any) -> Any:
    def view_arrays(value: Any) -> Any:
        if isinstance(value, tuple):
            return rebuild_tuple(value, map(view_arrays, value))
        return arrays.get_view("array", value) if arrays.find_library(type(value)) else value

    return get_numba_type(view_arrays(arg))


def autotune[Config](
    make_kernel: Callable[[Config], Any],
    configs: Iterable[Config],
    *,
    dims: Callable[..., LaunchDims],
    key: Callable[..., Hashable] = get_default_key,
) -> Autotuner[Config]:
    """Return a function `tuned(*args, stream=None)` that launches the fastest configuration of a kernel.

    The first call for a key compiles every configuration in parallel, and drops those that do not compile,
    spill registers or cannot be launched. It times the others on copies of the arrays, and stores the
    winner in the disk cache for this GPU model. Without a GPU, the first valid one runs in the simulator.

    Args:
        make_kernel: From a configuration to a `@cuda.jit` kernel, or to an `nh.launcher` of one.
        configs: The configurations. Each must give the same results.
        dims: `dims(config, *args)` returns `(grid, block)` or `(grid, block, shared_bytes)`.
        key: `key(*args)` returns what the best configuration depends on, besides the element types. By
            default it is the arrays' shapes.
    """
    with error_context("nh.autotune"):
        return Autotuner(make_kernel, configs, dims, key)
