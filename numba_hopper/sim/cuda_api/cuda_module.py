"""`numba.cuda`, as a simulated kernel sees it."""

import math
import operator
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from numba_hopper.errors import Invalid
from numba_hopper.isa import hints
from numba_hopper.isa.kinds import format_alternatives
from numba_hopper.isa.scalars import f16, f32, f64
from numba_hopper.lang.primitives import SHARED_ARRAY_ALIGNMENT
from numba_hopper.limits import WARP_SIZE
from numba_hopper.sim import numba_internals
from numba_hopper.sim.core.errors import Uncompilable, UnmodelledStub
from numba_hopper.sim.core.numbers import (
    NUMBER_TYPES,
    NUMBER_TYPES_BY_NAME,
    BFloat16,
    Float16,
    Int32,
    Int64,
    KernelValue,
    NumberType,
    UInt8,
    unbox,
)
from numba_hopper.sim.core.threads import Block, Launch, current
from numba_hopper.sim.cuda_api import functions, warps
from numba_hopper.sim.cuda_api.half_precision import HalfPrecisionModule
from numba_hopper.sim.cuda_api.libdevice import Libdevice
from numba_hopper.sim.cuda_api.vector_types import get_vector_type
from numba_hopper.sim.hardware import atomics
from numba_hopper.sim.hardware.barriers import GridBarrier, sync_named_barrier
from numba_hopper.sim.memory.allocation import allocate_local, allocate_shared, get_call_path
from numba_hopper.sim.memory.arrays import Array, Pointer, SharedArray, require_number_type
from numba_hopper.sim.memory.elements import Opaque, Struct, get_element_type, make_array
from numba_hopper.sim.models.operands import require_constant

_LANES = [Int32(lane) for lane in range(WARP_SIZE)]


class _Dim3:
    x: Any
    y: Any
    z: Any

    def __str__(self) -> str:
        return f"({self.x}, {self.y}, {self.z})"


class _ThreadIdx(_Dim3):
    x = property(lambda self: current.thread.index[0])
    y = property(lambda self: current.thread.index[1])
    z = property(lambda self: current.thread.index[2])


class _BlockIdx(_Dim3):
    x = property(lambda self: current.thread.block.index[0])
    y = property(lambda self: current.thread.block.index[1])
    z = property(lambda self: current.thread.block.index[2])


class _BlockDim(_Dim3):
    x = property(lambda self: current.thread.launch.block_size[0])
    y = property(lambda self: current.thread.launch.block_size[1])
    z = property(lambda self: current.thread.launch.block_size[2])


class _GridDim(_Dim3):
    x = property(lambda self: current.thread.launch.grid_size[0])
    y = property(lambda self: current.thread.launch.grid_size[1])
    z = property(lambda self: current.thread.launch.grid_size[2])


def select_axes(ndim: KernelValue, values: list[Any]) -> KernelValue:
    """Return the first of `values` if `ndim` is 1, otherwise a tuple of the first `ndim`."""
    if require_constant("ndim", ndim) not in (1, 2, 3):
        raise Uncompilable(f"ndim is {ndim}, but must be 1, 2 or 3")
    return values[0] if ndim == 1 else tuple(values[:ndim])


def _grid(ndim: int) -> KernelValue:
    thread = current.thread
    sides = zip(thread.index, thread.block.position, thread.launch.block, strict=True)
    return select_axes(ndim, [Int64.box(index.v + block * size) for index, block, size in sides])


def get_grid_size(launch: Launch, ndim: int) -> KernelValue:
    """Implement `cuda.gridsize`."""
    return select_axes(ndim, list(map(Int64.box, map(operator.mul, launch.grid, launch.block))))


def parse_array_arguments(
    shape: KernelValue, dtype: KernelValue, alignment: KernelValue, space: str
) -> tuple[tuple[int, ...], NumberType, int]:
    """Return the extents, type and alignment of a `cuda.shared.array` or a `cuda.local.array`."""
    extents = shape if isinstance(shape, tuple) else (shape,)
    if isinstance(dtype, str):
        dtype = NUMBER_TYPES_BY_NAME.get(dtype) or get_element_type(np.dtype(dtype))
    is_composite = isinstance(dtype, type) and issubclass(dtype, Struct | Opaque)
    number_type = dtype if is_composite else require_number_type(dtype)
    if not all(isinstance(extent, int) for extent in extents):
        raise Uncompilable(hints.NON_CONSTANT_SHAPE)
    if number_type.kind == "f" and number_type.dtype not in (f16, f32, f64):
        instead = "smem.tile" if space == "shared" else "nh.registers"
        raise Uncompilable(f"Numba's own arrays cannot hold {number_type}; use {instead}")
    return extents, number_type, max(require_constant("alignment", alignment) or 0, SHARED_ARRAY_ALIGNMENT)


def _make_shared_array_table(block: Block) -> dict[object, Array]:
    return {}


def _shared_array(shape: KernelValue, dtype: KernelValue, alignment: int | None = None) -> Array:
    declared, key = (
        current.thread.block.get_state(_make_shared_array_table),
        (get_call_path()[0], shape, dtype),
    )
    if key not in declared:
        extents, number_type, alignment = parse_array_arguments(shape, dtype, alignment, "shared")
        if extents == (0,):
            extents = (current.thread.launch.shared_layout.dynamic_bytes // number_type.itemsize,)
            first, static_alignment = allocate_shared("dynamic", None, alignment, number_type), None
        else:
            first = allocate_shared(key, math.prod(extents) * number_type.itemsize, alignment, number_type)
            static_alignment = alignment
        declared[key] = (
            SharedArray(first, extents, static_alignment)
            if number_type.dtype in NUMBER_TYPES
            else make_array(first, extents, None, static_alignment)
        )
    return declared[key]


def _local_array(shape: KernelValue, dtype: KernelValue, alignment: int | None = None) -> Array:
    extents, number_type, alignment = parse_array_arguments(shape, dtype, alignment, "local")
    if number_type.dtype in NUMBER_TYPES:
        return Array(allocate_local(math.prod(extents), number_type), extents, None, alignment)
    first = allocate_local(math.prod(extents) * number_type.itemsize, UInt8)
    first.dtype = number_type
    return make_array(first, extents, None, alignment)


def get_atomic_target(name: str, array: KernelValue, index: KernelValue, dtypes: str) -> Pointer:
    """Return a pointer to the element that `cuda.atomic.<name>` updates, after checking its type."""
    address = array.get_element_address(index) if isinstance(array, Array) else None
    if address is None:
        raise Uncompilable(f"cuda.atomic.{name} takes an array and one index for each of its axes")
    if array.dtype.kind not in dtypes or array.dtype.itemsize < 4:
        legal = [
            dtype
            for dtype, number_type in NUMBER_TYPES.items()
            if number_type.kind in dtypes and number_type.itemsize >= 4
        ]
        raise Uncompilable(f"cuda.atomic.{name} takes {format_alternatives(legal)}, not {array.dtype}")
    if array.space == "local":
        raise Invalid(f"cuda.atomic.{name} needs global or shared memory, but this is a local array")
    return Pointer(array.buffer, address, array.dtype, array.space)


def _make_atomic(
    name: str, dtypes: str, combine: Callable[[Any, Any], Any]
) -> Callable[[Any, Any, Any], Any]:
    def update(ary: KernelValue, idx: KernelValue, val: KernelValue) -> KernelValue:
        target = get_atomic_target(name, ary, idx, dtypes)
        value = target.dtype.fit(unbox(val))
        return target.dtype.box(
            atomics.update_atomically(current.thread, target, lambda old: combine(old, value))
        )

    return update


def _cas(ary: KernelValue, idx: KernelValue, old: KernelValue, val: KernelValue) -> KernelValue:
    target = get_atomic_target("cas", ary, idx, "iu")
    expected, value = target.dtype.fit(unbox(old)), unbox(val)
    return target.dtype.box(
        atomics.update_atomically(current.thread, target, lambda seen: value if seen == expected else seen)
    )


ATOMICS = {
    "add": ("iuf", operator.add),
    "sub": ("iuf", operator.sub),
    "max": ("iuf", lambda old, value: value if old < value else old),
    "min": ("iuf", lambda old, value: value if old > value else old),
    "nanmax": ("iuf", atomics.REDUCTIONS["max"]),
    "nanmin": ("iuf", atomics.REDUCTIONS["min"]),
    "and_": ("iu", operator.and_),
    "or_": ("iu", operator.or_),
    "xor": ("iu", operator.xor),
    "inc": ("u", atomics.REDUCTIONS["inc"]),
    "dec": ("u", atomics.REDUCTIONS["dec"]),
    "exch": ("iu", atomics.REDUCTIONS["exch"]),
}


def _syncthreads() -> None:
    sync_named_barrier(current.thread, 0, None)


def _make_barrier_reduction(count: Callable[[list[bool]], Any]) -> Callable[[Any], Any]:
    return lambda predicate: Int32(count(sync_named_barrier(current.thread, 0, None, vote=bool(predicate))))


def _grid_sync() -> None:
    barrier = current.thread.launch.get_state(GridBarrier)
    barrier.arrive(current.thread, release=True)
    barrier.wait(current.thread)


def _make_threadfence(scope: str) -> Callable[[], None]:
    return lambda: atomics.execute_fence(current.thread, "sc", scope)


def get_member_vector_type(member: object) -> type | None:
    """Return the simulated vector type for a member of a real `cuda` module, if it is one."""
    name = getattr(member, "__name__", None) or getattr(member, "name", None)
    return get_vector_type(name) if isinstance(name, str) else None


class _Cuda:
    """The simulated `numba.cuda` module. Any other attribute is the `translate`d one of the real module."""

    translate: Callable[[Any], Any]

    def __init__(self, members: dict[str, Any]) -> None:
        self.__dict__.update(members)
        self.IMPORTABLE = tuple(name for name in members if name != "warpsize")

    @property
    def laneid(self) -> KernelValue:
        return _LANES[current.thread.lane]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        for module in filter(None, map(sys.modules.get, ("numba.cuda", "numba_cuda_mlir.cuda"))):
            if (member := getattr(module, name, None)) is not None:
                is_constant = numba_internals.is_numba_type(member) or name in ("random", "types")
                value = self.translate(member) if is_constant else get_member_vector_type(member)
                return UnmodelledStub(f"cuda.{name}") if value is None else value
        if hint := hints.suggest_name(name, [*self.__dict__, "laneid"], 0.85):
            raise Uncompilable(f"module 'numba.cuda' has no attribute {name!r}{hint}")
        return UnmodelledStub(f"cuda.{name}")


_WARP_FUNCTIONS = (
    *("syncwarp", "activemask", "lanemask_lt", *warps.SHUFFLE_SOURCES),
    *("all_sync", "any_sync", "eq_sync", "ballot_sync", "match_any_sync", "match_all_sync"),
)

CUDA: Any = _Cuda(
    {
        "threadIdx": _ThreadIdx(),
        "blockIdx": _BlockIdx(),
        "blockDim": _BlockDim(),
        "gridDim": _GridDim(),
        "warpsize": Int32(WARP_SIZE),
        "grid": _grid,
        "gridsize": lambda ndim: get_grid_size(current.thread.launch, ndim),
        "shared": SimpleNamespace(array=_shared_array),
        "local": SimpleNamespace(array=_local_array),
        "const": SimpleNamespace(array_like=lambda array: array),
        "atomic": SimpleNamespace(
            **{name: _make_atomic(name, *rule) for name, rule in ATOMICS.items()},
            cas=_cas,
            compare_and_swap=lambda ary, old, val: _cas(ary, 0, old, val),
        ),
        "syncthreads": _syncthreads,
        "syncthreads_count": _make_barrier_reduction(sum),
        "syncthreads_and": _make_barrier_reduction(all),
        "syncthreads_or": _make_barrier_reduction(any),
        "cg": SimpleNamespace(this_grid=lambda: SimpleNamespace(sync=_grid_sync)),
        "threadfence_block": _make_threadfence("cta"),
        "threadfence": _make_threadfence("gpu"),
        "threadfence_system": _make_threadfence("sys"),
        "nanosleep": lambda ns: None,
        "libdevice": Libdevice(),
        "fp16": HalfPrecisionModule("fp16", Float16),
        "bf16": HalfPrecisionModule("bf16", BFloat16),
        "shared_array": _shared_array,
        "local_array": _local_array,
        "fma": functions.fma,
        "literal_unroll": lambda items: items,
        **NUMBER_TYPES_BY_NAME,
        **{name: getattr(functions, name) for name in ("brev", "cbrt", "clz", "ffs", "popc", "selp")},
        **{name: getattr(warps, name) for name in _WARP_FUNCTIONS},
        **dict.fromkeys(("ldca", "ldcg", "ldcs", "ldlu", "ldcv"), operator.getitem),
        **dict.fromkeys(("stcg", "stcs", "stwb", "stwt"), operator.setitem),
    }
)
DIM3_VARIABLES = (CUDA.threadIdx, CUDA.blockIdx, CUDA.blockDim, CUDA.gridDim)
