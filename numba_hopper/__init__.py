"""Clusters, TMA, warp specialization and tensor cores for plain `@cuda.jit` kernels."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2
from numba import config

from numba_hopper import _sources, errors, ops, ptx  # noqa: F401  (`_sources` records the files first)
from numba_hopper.device import cluster, pipeline, reduce, scan, smem, tma, tmem, warps, wgmma
from numba_hopper.device.integers import divmod32
from numba_hopper.device.vectors import load_vector, store_vector
from numba_hopper.lang import (
    Const,
    Record,
    cdiv,
    compile_time,
    const,
    device_function,
    registers,
    static_assert,
    timeline,
    unroll,
)
from numba_hopper.ops.autotuning import autotune
from numba_hopper.profiling.memory_analysis import analyze_memory
from numba_hopper.profiling.record import record
from numba_hopper.runtime import backends, cudasim, drop_in, missing_compiler
from numba_hopper.runtime.accepted_races import accept_races
from numba_hopper.runtime.backends import has_gpu
from numba_hopper.runtime.drop_in import simulate_all
from numba_hopper.runtime.im2col import Im2colMap
from numba_hopper.runtime.launcher import launcher
from numba_hopper.runtime.report import compile_for
from numba_hopper.runtime.simulate import simulate
from numba_hopper.runtime.tensor_map import TensorMap, TensorMapSpec

if TYPE_CHECKING:
    from numba_hopper import kernels
    from numba_hopper.profiling import plotting as pictures  # noqa: F401  (not in `__all__`: it needs matplotlib)

__version__ = "0.1.0"

__all__ = [
    "Const",
    "Im2colMap",
    "Record",
    "TensorMap",
    "TensorMapSpec",
    "accept_races",
    "analyze_memory",
    "autotune",
    "bfloat16",
    "cdiv",
    "cluster",
    "compile_for",
    "compile_time",
    "const",
    "device_function",
    "divmod32",
    "errors",
    "float8_e4m3fn",
    "float8_e5m2",
    "has_gpu",
    "kernels",
    "launcher",
    "load_vector",
    "ops",
    "pipeline",
    "ptx",
    "record",
    "reduce",
    "registers",
    "scan",
    "simulate",
    "simulate_all",
    "smem",
    "static_assert",
    "store_vector",
    "timeline",
    "tma",
    "tmem",
    "unroll",
    "warps",
    "wgmma",
]

if backends.can_lower():
    importlib.import_module("numba_hopper.lowering")
elif config.ENABLE_CUDASIM:
    cudasim.install()
else:
    missing_compiler.install()
drop_in.enable_from_environment()


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> ModuleType:
    on_first_use = {"kernels": "kernels", "pictures": "profiling.plotting"}  # to keep the import quick
    if name in on_first_use:
        return importlib.import_module(f"numba_hopper.{on_first_use[name]}")
    raise AttributeError(f"module 'numba_hopper' has no attribute {name!r}")
