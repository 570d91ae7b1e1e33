"""The simulated `numba.cuda`, `math`, `cmath`, NumPy and Python builtins."""

import builtins
import cmath
import functools
import math
import operator
import sys
from collections.abc import Iterator
from typing import Any

import numba
import numpy as np

from numba_hopper.sim.cuda_api import functions, numpy_functions
from numba_hopper.sim.cuda_api.cuda_module import CUDA, get_member_vector_type

BUILTINS = functions.BUILTINS

_PACKAGES = ("numba.cuda", "numba_cuda_mlir.cuda", "numba_cuda_mlir.numba_cuda")
_SUBMODULES = ("", ".libdevice", ".fp16", ".bf16")
_MODULE_NAMES = tuple(package + submodule for package in _PACKAGES for submodule in _SUBMODULES)


def _iterate_cuda_replacements(module_name: str) -> Iterator[tuple[object, object]]:
    members = vars(module := sys.modules[module_name])
    if module_name not in _PACKAGES:
        simulated = getattr(CUDA, module_name.rpartition(".")[2])
        yield module, simulated
        for name, member in members.items():
            if callable(member) and name[0] != "_" and hasattr(simulated, name):
                yield member, getattr(simulated, name)
        return
    yield module, CUDA
    for name, member in members.items():
        if name in CUDA.IMPORTABLE and member is not None:
            yield member, getattr(CUDA, name)
            if name in ("atomic", "cg", "const", "local", "shared"):
                simulated_members = vars(getattr(CUDA, name)).items()
                yield from (
                    (getattr(member, key), new) for key, new in simulated_members if hasattr(member, key)
                )
        elif vector_type := get_member_vector_type(member):
            yield member, vector_type


@functools.cache
def _get_replacements(module_names: tuple[str, ...]) -> dict[int, tuple[object, Any]]:
    """Return each original and its replacement, by the original's id."""
    pairs: list[tuple[object, object]] = [
        pair for name in reversed(module_names) for pair in _iterate_cuda_replacements(name)
    ]
    pairs += [
        (operator, operator),
        (numba.literal_unroll, CUDA.literal_unroll),
        (numba.prange, BUILTINS["range"]),
    ]
    pairs += [
        (each, each)
        for each in (*vars(operator).values(), abs, divmod, pow, enumerate, zip)
        if callable(each)
    ]
    pairs += [(getattr(builtins, name), new) for name, new in BUILTINS.items()]
    pairs += [(getattr(math, name), new) for name, new in functions.MATH.items()]
    pairs += [(getattr(cmath, name), new) for name, new in numpy_functions.CMATH.items()]
    pairs += numpy_functions.NUMPY.items()
    return {id(old): (old, new) for old, new in pairs}


def get_replacement(value: object) -> Any:
    """Return the simulated equivalent of one of those modules or functions, or None."""
    if isinstance(value, np.ufunc):
        return numpy_functions.get_ufunc(value)
    replacements = _get_replacements(tuple(filter(sys.modules.__contains__, _MODULE_NAMES)))
    return replacements.get(id(value), (None, None))[1]
