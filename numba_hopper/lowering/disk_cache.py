"""The disk cache of compiled kernels, for `nh.ops` and for `cache=True` kernels that use this library.

Numba's own cache misses a change in a helper, a global or this library, and its index can be corrupted by
concurrent processes. Here each kernel is one file, keyed by a hash of everything that the compiler reads.
A kernel for which that is not known is compiled and not cached.
"""

import contextlib
import logging
import os
import pickle
import sys
import weakref
from pathlib import Path

import llvmlite
import ml_dtypes
import numba
import numba_cuda
import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib

from numba_hopper._sources import get_source_digest
from numba_hopper.lang import references
from numba_hopper.lowering import cache_files, numba_internals
from numba_hopper.lowering.emitters import timeline, watchdog
from numba_hopper.lowering.fingerprint import Uncacheable, compute_fingerprint, fingerprint_extensions
from numba_hopper.lowering.kernel import HopperKernel, convert_kernel
from numba_hopper.lowering.numba_internals import (
    Dispatcher,
    Kernel,
    NumbaType,
    TargetContext,
    user_cache_dir,
)

_logger = logging.getLogger(__name__)

# Numba's configuration variables that affect generated code.
_CODEGEN_SETTINGS = (
    *(
        "BOUNDSCHECK",
        "CUDA_DEBUGINFO_DEFAULT",
    ),
    *("DEBUG_JIT", "DEBUG_NRT", "EXTEND_VARIABLE_LIFETIMES", "FORCE_CUDA_CC", "JIT_COVERAGE", "OPT"),
)
_NRT_SETTINGS = ("CUDA_ENABLE_NRT", "CUDA_NRT_STATS")

# For each plain device function, the fingerprint that it had when Numba compiled each of its overloads.
_overload_fingerprints = weakref.WeakKeyDictionary[Dispatcher, dict[tuple[NumbaType, ...], str]]()


def get_cache_directory() -> Path:
    """Return the directory of the kernels that `nh.ops` launches."""
    return Path(os.environ.get("NUMBA_HOPPER_CACHE_DIR") or user_cache_dir("numba_hopper", appauthor=False))


def _get_settings() -> str:
    numba.config.reload_config()  # as each compile does
    # numba-cuda defines its NRT variables only during the first compile, from the environment.
    nrt = [
        bool(getattr(numba.config, name, os.environ.get(f"NUMBA_{name}", "0") != "0"))
        for name in _NRT_SETTINGS
    ]
    return repr([watchdog.is_enabled(), nrt, *(getattr(numba.config, name) for name in _CODEGEN_SETTINGS)])


def _get_toolchain() -> str:
    """Identify the compilers. NVVM reports only its IR version, so the libraries' sizes stand for theirs."""
    versions = [package.__version__ for package in (numba, numba_cuda, llvmlite, np, ml_dtypes)]
    sizes = [os.path.getsize(load_nvidia_dynamic_lib(name).abs_path) for name in ("nvvm", "nvJitLink")]
    return repr((sys.version, sys.flags.optimize, versions, sizes))


def _fingerprint_device_function(function: Dispatcher) -> str:
    return compute_fingerprint((function, _get_settings()))[0]


def _record_device_function(function: Dispatcher, argument_types: tuple[NumbaType, ...]) -> None:
    """Record what an overload is compiled from. Numba reuses it even after a global has changed."""
    if references.get_package(function.py_func) != "numba":
        fingerprints = _overload_fingerprints.setdefault(function, {})
        fingerprints.pop(argument_types, None)
        with contextlib.suppress(Uncacheable):
            fingerprints[argument_types] = _fingerprint_device_function(function)


def _check_overloads(function: Dispatcher) -> None:
    """Raise `Uncacheable` if Numba holds an overload of `function` that a new compile would not give."""
    recorded = _overload_fingerprints.get(function, {})
    fingerprints = {
        recorded.get(argument_types)
        for argument_types, overload in function.overloads.items()
        if not isinstance(overload, Kernel)
    }
    if fingerprints and fingerprints != {_fingerprint_device_function(function)}:
        raise Uncacheable(f"{function.__name__} may have been compiled before a value that it reads changed")


def compute_key(kernel: Dispatcher, argument_types: tuple[NumbaType, ...]) -> str:
    """Return the cache key of a compile of `kernel` for the current device.

    Raises:
        Uncacheable: The key would not determine the code.
    """
    if (source_digest := get_source_digest()) is None:
        raise Uncacheable("numba_hopper's source files changed after it was imported")
    if timeline.is_recording():
        raise Uncacheable("timeline marks are being recorded")
    environment = source_digest, _get_toolchain(), _get_settings(), numba_internals.get_compute_capability()
    embeds_paths = watchdog.is_enabled() or any(map(kernel.targetoptions.get, ("lineinfo", "debug")))
    key, functions = compute_fingerprint(
        (kernel, argument_types, environment, fingerprint_extensions()), embeds_paths
    )
    for function in functions:
        _check_overloads(function)
    return key


class DiskCache(numba_internals.NullCache):
    """A replacement for a dispatcher's cache. Without a `directory`, it uses `get_cache_directory()`.

    With `stores_ptx`, an entry has the PTX that a launch analyzes for written arguments.
    """

    def __init__(self, kernel: Dispatcher, directory: Path | None = None, stores_ptx: bool = True) -> None:
        self._stores_ptx = stores_ptx
        self._kernel = kernel
        self._directory = directory
        self._key_before_compile: str | None = None  # Numba holds its compiler lock from a load to its save

    @property
    def cache_path(self) -> str:
        """The directory of the entries."""
        return str(self._directory or get_cache_directory())

    def _find_key(self, signature: object) -> str | None:
        try:
            return compute_key(self._kernel, numba_internals.get_argument_types(signature))
        except Uncacheable as reason:
            _logger.info("%s is not cached on disk: %s", self._kernel.__name__, reason)
            return None

    def load_overload(self, signature: object, target_context: TargetContext) -> Kernel | None:
        """Return the cached kernel, or None on a miss."""
        key = self._key_before_compile = self._find_key(signature)
        if not (payload := key and cache_files.read_entry(Path(self.cache_path), key)):
            return None
        try:
            state, assembly = pickle.loads(payload)
            kernel = numba_internals.rebuild_kernel(state)
        except Exception as error:  # such as an argument's class that this process cannot import
            _logger.info("the cache entry of %s cannot be loaded: %r", self._kernel.__name__, error)
            return None
        if assembly:
            convert_kernel(kernel, assembly)
        return kernel

    def save_overload(self, signature: object, kernel: Kernel) -> None:
        """Store a kernel, unless something that it reads changed while it was being compiled."""
        key = self._key_before_compile
        if key and key == self._find_key(signature):
            assembly = kernel.assembly if isinstance(kernel, HopperKernel) else None
            if assembly and self._stores_ptx:
                numba_internals.generate_ptx(
                    kernel.library, numba_internals.get_library_target(kernel.library)
                )
            if payload := numba_internals.serialize_kernel(kernel, assembly):
                cache_files.write_entry(Path(self.cache_path), key, payload)


def enable(kernel: Dispatcher, stores_ptx: bool = True) -> None:
    """Cache a kernel's compiled overloads on disk, if it has no cache yet."""
    if type(numba_internals.get_cache(kernel)) is numba_internals.NullCache:
        numba_internals.set_cache(kernel, DiskCache(kernel, stores_ptx=stores_ptx))


def _replace_numba_cache(kernel: Dispatcher) -> None:
    """Give a `cache=True` kernel that uses this library a `DiskCache`, in the directory that Numba chose."""
    cache = numba_internals.get_cache(kernel)
    if type(cache) is numba_internals.NumbaCache and references.uses_library([kernel]):
        numba_internals.set_cache(kernel, DiskCache(kernel, Path(cache.cache_path)))


numba_internals.call_before_kernel_compile(_replace_numba_cache)
numba_internals.call_before_device_function_compile(_record_device_function)
numba_internals.exclude_from_numba_cache(HopperKernel)
