"""`simulate`: running a kernel on the CPU."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from numba_hopper.errors import Invalid
from numba_hopper.isa.launches import Dim3, as_dim3
from numba_hopper.isa.targets import Arch
from numba_hopper.lang import cdiv
from numba_hopper.lang.primitives import check_cluster_dims
from numba_hopper.limits import MAX_THREADS_PER_BLOCK, get_max_shared_bytes
from numba_hopper.runtime import compile_check
from numba_hopper.runtime.accepted_races import ambient_rules, parse_rules
from numba_hopper.runtime.error_context import error_context
from numba_hopper.runtime.launch_params import LaunchConfig
from numba_hopper.runtime.simulated_arguments import HostArguments


@contextlib.contextmanager
def _apply_extensions(kernel: Any, args: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """Yield `args` as the kernel's `extensions=` convert them, then run the callbacks that those add."""
    callbacks: list[Callable[[], None]] = []
    for extension in reversed(getattr(kernel, "extensions", None) or ()):
        args = tuple(extension.prepare_args(None, arg, stream=0, retr=callbacks)[1] for arg in args)
    yield args
    for callback in callbacks:
        callback()


class Simulator:
    """A kernel that launches on the CPU. `simulate` makes one.

    With `is_drop_in` it replaces Numba's launch, so it also compiles the kernel and copies host arrays.
    """

    def __init__(
        self,
        kernel: Any,
        seed: int,
        arch: str,
        cluster: int | Sequence[int] | None,
        programmatic: bool = False,
        accept_races: str | Iterable[str] = (),
        is_drop_in: bool = False,
    ) -> None:
        if not hasattr(getattr(kernel, "py_func", kernel), "__code__"):
            raise Invalid(f"kernel is {kernel!r}, but must be a @cuda.jit function")
        if not isinstance(seed, int | np.integer):
            raise Invalid(f"seed is {seed!r}, but must be an integer")
        self.kernel = kernel
        self._is_drop_in = is_drop_in
        self.seed = int(seed)
        self.programmatic = bool(programmatic)
        self.accepted_races = parse_rules(accept_races)
        self.arch = Arch.parse(arch)
        self.cluster = None if cluster is None else check_cluster_dims(as_dim3("cluster", cluster))

    def __getitem__(self, configuration: Any) -> Callable[..., None]:
        return self.configure(configuration)

    def configure(self, configuration: Any, trace: Any = None) -> Callable[..., None]:
        """`self[configuration]`, with the run noted in `trace`."""
        with error_context("nh.simulate"):
            if not isinstance(configuration, tuple) or not 2 <= len(configuration) <= 4:
                raise Invalid(
                    "write the launch as [grid, block], [grid, block, stream] or with shared bytes last"
                )
            grid, block = as_dim3("grid", configuration[0]), as_dim3("block", configuration[1])
            shared = operator.index(configuration[3]) if configuration[3:] else 0
            LaunchConfig(grid, block, shared, self.cluster).check()
            if not 0 <= shared <= (max_bytes := get_max_shared_bytes(self.arch.number)):
                raise Invalid(f"this asks for {shared} bytes of shared memory, but a block has {max_bytes}")
            if (most := self._most_threads) and math.prod(block) > most:
                raise Invalid(f"the block has {math.prod(block)} threads, but launch_bounds allows {most}")

        return functools.partial(self._launch, grid, block, shared, trace)

    def _launch(self, grid: Dim3, block: Dim3, shared: int, trace: Any, *args: Any) -> None:
        from numba_hopper.sim.core.launch_config import LaunchConfig
        from numba_hopper.sim.driver import run_launch  # on first use, to keep the import quick

        rules = self.accepted_races | ambient_rules.get()
        config = LaunchConfig(
            self.kernel, grid, block, shared, self.cluster, self.arch, self.seed, self.programmatic, rules
        )
        with (
            error_context("nh.simulate"),
            _apply_extensions(self.kernel, args) as prepared,
            HostArguments(prepared, self._is_drop_in) as arguments,
        ):
            if self._is_drop_in and compile_check.can_check(self.kernel):
                compile_check.require_compilable(self.kernel, arguments.values, self.arch)
            with compile_check.classify_errors(self.kernel, arguments.values, self.arch):
                run_launch(config, arguments.values, trace)
            compile_check.warn_if_uncompilable(self.kernel, arguments.values, self.arch)

    def forall(self, ntasks: int, tpb: int = 0, stream: Any = 0, sharedmem: int = 0) -> Callable[..., None]:
        """A launch of at least `ntasks` threads, as in Numba. By default a block is as large as it may be."""
        if ntasks == 0:
            return lambda *args: None
        block = tpb or self._most_threads or MAX_THREADS_PER_BLOCK
        return self[cdiv(ntasks, block), block, stream, sharedmem]

    @property
    def _most_threads(self) -> int | None:
        bounds = getattr(self.kernel, "targetoptions", {}).get("launch_bounds")
        return bounds[0] if isinstance(bounds, tuple) else bounds

    def __call__(self, *args: Any) -> None:
        with error_context("nh.simulate"):
            raise Invalid("the launch has no grid; write nh.simulate(kernel)[grid, block](*args)")


def simulate(
    kernel: Any,
    seed: int = 0,
    arch: str = "sm_90a",
    *,
    cluster: int | Sequence[int] | None = None,
    programmatic: bool = False,
    accept_races: str | Iterable[str] = (),
) -> Simulator:
    """Run a kernel on the CPU, with checks: `simulate(kernel)[grid, block, stream, shared](*args)`.

    Arrays are changed in place; those on a GPU are copied to the host and back. A mistake raises
    `Deadlock`, `DataRace` or `Misuse` with the line that made it; what the simulator cannot run
    raises `NotModelled`.

    Args:
        kernel: Any `@cuda.jit` kernel.
        seed: Picks the schedule, and reproduces it exactly. With 0, many threads execute each
            operation together, which is far quicker.
        arch: The GPU whose instructions are allowed.
        cluster: The size of a cluster, for a kernel that does not fix it with `cluster.dims`.
        programmatic: Simulate a programmatic dependent launch (PDL), in which an access to global memory
            before `ptx.griddepcontrol_wait()` races with the preceding kernel.
        accept_races: The known races not to report, as for `nh.accept_races`.
    """
    with error_context("nh.simulate"):
        return Simulator(kernel, seed, arch, cluster, programmatic, accept_races)
