"""The launch methods of `@cuda.jit` kernels, redirected to the simulator."""

import contextlib
import math
import os
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from numba.cuda.errors import normalize_kernel_dimensions

from numba_hopper import limits
from numba_hopper.runtime import backends
from numba_hopper.runtime.drop_in.patching import patch_attributes
from numba_hopper.runtime.simulate import Simulator
from numba_hopper.sim import numba_internals

type Dispatcher = Any


class _DeclaredOverload:
    """What a dispatcher stores for a signature in place of its compiled code."""

    objectmode = False
    entry_point = None

    def __init__(self, signature: numba_internals.NumbaSignature) -> None:
        self.signature = signature

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"a simulated kernel has no compiled code, and so no {name}; nh.compile_for gives its PTX"
        )

    def max_cooperative_grid_blocks(self, blockdim: int | tuple[int, ...], dynsmemsize: int = 0) -> int:
        """Return how many blocks can be resident on an H100, ignoring registers and static shared memory."""
        threads = math.prod(blockdim) if isinstance(blockdim, tuple) else blockdim
        by_memory = limits.SHARED_BYTES_PER_SM // (dynsmemsize + 1024)
        return limits.H100_SM_COUNT * min(
            limits.MAX_BLOCKS_PER_SM, limits.MAX_THREADS_PER_SM // threads, by_memory
        )


def _make_simulator(kernel: Dispatcher) -> Simulator:
    settings = backends.simulation or backends.Simulation(0, "sm_90a")
    rules = filter(None, os.environ.get("NUMBA_HOPPER_ACCEPT_RACES", "").split(","))
    return Simulator(kernel, settings.seed, settings.arch, None, accept_races=rules, is_drop_in=True)


def _configure(kernel: Dispatcher, griddim: Any, blockdim: Any, stream: Any = 0, sharedmem: int = 0) -> Any:
    return _make_simulator(kernel)[*normalize_kernel_dimensions(griddim, blockdim), stream, sharedmem]


def _subscript(kernel: Dispatcher, configuration: tuple[Any, ...]) -> Any:
    if not 2 <= len(configuration) <= 4:
        raise ValueError("must specify at least the griddim and blockdim")  # Numba's message
    return _configure(kernel, *configuration)


def _forall(kernel: Dispatcher, ntasks: int, tpb: int = 0, stream: Any = 0, sharedmem: int = 0) -> Any:
    if ntasks < 0:
        raise ValueError(f"Can't create ForAll with negative task count: {ntasks}")  # Numba's message
    return _make_simulator(kernel).forall(ntasks, tpb, stream, sharedmem)


def _compile_declared(cuda: ModuleType, dispatchers: "weakref.WeakSet[Dispatcher]") -> None:
    """Compile the signatures that were declared during the simulation, if a GPU can now run them."""
    if not (dispatchers and cuda.is_available()):
        return
    for dispatcher in sorted(dispatchers, key=lambda each: not each.targetoptions.get("device")):
        numba_internals.recompile_signatures(dispatcher)


def patch_dispatchers(cuda: ModuleType, patches: contextlib.ExitStack) -> None:
    """Make the kernels of `cuda` launch in the simulator, and be declared without a GPU."""
    dispatcher_class = type(cuda.jit(lambda: None))
    declared = weakref.WeakSet[Dispatcher]()
    patches.callback(_compile_declared, cuda, declared)
    patch_attributes(dispatcher_class, patches, __getitem__=_subscript, configure=_configure, forall=_forall)
    if not hasattr(dispatcher_class, "compile"):  # under NUMBA_ENABLE_CUDASIM=1
        return

    def declare(dispatcher: Dispatcher, signature: Any, return_type: Any = None) -> _DeclaredOverload:
        parsed = numba_internals.parse_signature(signature, return_type)
        declared.add(dispatcher)
        return dispatcher.overloads.setdefault(parsed.args, _DeclaredOverload(parsed))

    replacements: dict[str, Callable[..., Any]] = {"compile": declare, "specialize": lambda self, *args: self}
    if cuda.__name__ != "numba.cuda" or backends.find_compiler_problem():
        replacements["compile_device"] = declare
    patch_attributes(dispatcher_class, patches, **replacements)
