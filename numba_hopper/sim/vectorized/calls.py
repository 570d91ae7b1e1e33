"""Calls by a group of lanes: the vector implementations of builtins, of Numba's API and of the primitives.

Any other function of the simulator runs once if it does not depend on the thread, or else in each thread.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from numba_hopper import lang, ptx
from numba_hopper.errors import Invalid
from numba_hopper.lang.primitives import as_number, check_bounds
from numba_hopper.limits import WARP_SIZE
from numba_hopper.ptx.addresses import as_index, shared_ptr
from numba_hopper.sim.core.numbers import Bool, Int64, Number, NumberType, to_runtime_number
from numba_hopper.sim.cuda_api import cuda_module, functions, warps
from numba_hopper.sim.cuda_api.cuda_module import CUDA
from numba_hopper.sim.frontend.instruction_calls import get_callable
from numba_hopper.sim.memory.arrays import Array, Pointer
from numba_hopper.sim.models.primitives import parse_register_arguments
from numba_hopper.sim.sanitizer.symbolization import RecordValue
from numba_hopper.sim.vectorized import instructions
from numba_hopper.sim.vectorized.accesses import Invocation, apply_operator, offset_pointer, to_index_vector
from numba_hopper.sim.vectorized.batch import Batch, ThreadRequired
from numba_hopper.sim.vectorized.lanes import FallbackRequired, require
from numba_hopper.sim.vectorized.registers import RegisterFile
from numba_hopper.sim.vectorized.values import (
    Range,
    get_example,
    has_reference,
    is_uniform,
    make_reference,
    split_reference,
)
from numba_hopper.sim.vectorized.vectors import (
    ELEMENT_TYPES,
    RULES,
    SCALAR_TYPES,
    Vector,
    apply,
    broadcast,
    get_element_type,
)

# A model receives the batch, the scalar function and the call's arguments. It returns `NotImplemented` for a
# call that must run in each thread.
type _Model = Callable[..., Any]

_SIMULATOR = "numba_hopper.sim."
_CALLABLE_PACKAGES = tuple(_SIMULATOR + name for name in ("models.", "cuda_api.", "memory.", "core."))


def _range(batch: Batch, function: Any, *bounds: Any) -> Range:
    examples = get_example(bounds, batch.lanes.first)
    function(*examples)
    number_type = int if function is not functions.BUILTINS["range"] else functions.get_range_type(*examples)
    whole: list[Any] = [
        to_index_vector(batch, each) if type(each) is Vector else operator.index(each) for each in bounds
    ]
    start, stop, step = [0, *whole, 1] if len(whole) == 1 else [*whole, 1][:3]
    require(np.all(batch.lanes.select(step)) if type(step) is Vector else step)
    return Range(number_type, start, stop, step)


def _len(batch: Batch, function: Any, value: Any) -> Any:
    if isinstance(value, RecordValue):
        return Invocation(type(value).__len__, (value,), {})  # type: ignore[attr-defined]
    return len(value) if isinstance(value, tuple) else function(get_example(value, batch.lanes.first))


def _call_on_types(batch: Batch, function: Any, value: Any, *rest: Any) -> Any:
    """Call a function that depends only on the type of `value`."""
    require(is_uniform(rest))
    return function(get_example(value, batch.lanes.first), *rest)


def _call_on_base(batch: Batch, function: Any, reference: Any, *rest: Any) -> Any:
    """Call a function that returns another reference to the same address."""
    base, offsets = split_reference(reference)
    if not is_uniform(rest) or (function is Array.view and base is not reference):
        return NotImplemented
    return make_reference(function(base, *rest), offsets)


def _grid(batch: Batch, function: Any, ndim: int) -> Any:
    axes = list(zip(batch.thread_index, batch.block_index, batch.launch.block, strict=True))[:ndim]
    values = [apply(operator.add, index, apply(operator.mul, block, size)) for index, block, size in axes]
    return cuda_module.select_axes(ndim, values)


def _allocate_local(batch: Batch, extents: tuple[int, ...], number_type: NumberType, alignment: int) -> Array:
    require(number_type in ELEMENT_TYPES)
    file = RegisterFile(math.prod(extents), number_type.itemsize, batch.width)
    return Array(Pointer(file, 0, number_type, "local"), extents, None, alignment)


def _local_array(batch: Batch, function: Any, shape: Any, dtype: Any, alignment: int | None = None) -> Array:
    require(is_uniform((shape, alignment)))
    return _allocate_local(batch, *cuda_module.parse_array_arguments(shape, dtype, alignment, "local"))


def _registers(batch: Batch, function: Any, count: Any, dtype: Any) -> Array:
    require(is_uniform(count))
    return _allocate_local(batch, *parse_register_arguments(count, dtype))


def _is_full_warp_call(batch: Batch, mask: Any) -> bool:
    is_full_mask = type(mask) in SCALAR_TYPES and operator.index(mask) & warps.FULL_MASK == warps.FULL_MASK
    return is_full_mask and batch.lanes.has_full_warps


def _is_number(value: Any) -> bool:
    return type(value) is Vector or type(value) in SCALAR_TYPES


def _shuffle(name: str, batch: Batch, function: Any, mask: Any, value: Any, operand: Any) -> Any:
    if not (_is_full_warp_call(batch, mask) and _is_number(value)):
        return NotImplemented
    require(get_element_type(value) in warps.SHUFFLE_TYPES and get_element_type(operand).kind in "iu")
    batch.synchronize_warps()
    if type(value) is not Vector:
        return to_runtime_number(value)
    lane = batch.lane_index
    source = warps.SHUFFLE_SOURCES[name](lane, broadcast(apply(Int64, operand), batch.width) & WARP_SIZE - 1)
    distances = np.where((source >= 0) & (source < WARP_SIZE), source - lane, 0)
    return value[np.arange(batch.width) + distances]


def _vote(reduce: Callable[[Any], Any], batch: Batch, function: Any, mask: Any, predicate: Any) -> Any:
    if not (_is_full_warp_call(batch, mask) and _is_number(predicate)):
        return NotImplemented
    batch.synchronize_warps()
    votes = broadcast(apply(Bool, predicate, lanes=batch.lanes), batch.width).reshape(-1, WARP_SIZE)
    return reduce(votes).repeat(WARP_SIZE)


_VOTES: dict[str, Callable[[Any], Any]] = {
    "all_sync": lambda votes: votes.all(1),
    "any_sync": lambda votes: votes.any(1),
    "ballot_sync": lambda votes: np.packbits(votes, bitorder="little").view(np.int32),
}


def _ptr(batch: Batch, function: Any, array: Any, *index: Any) -> Any:
    base, offsets = split_reference(array)
    pointer = function(base, *[0 if type(each) is Vector else each for each in index])
    if type(base) is Pointer:
        return offset_pointer(batch, array, *index) if index else array
    for each, size, stride in zip(index, base.extents, base.byte_strides, strict=False):
        if type(each) is Vector:
            each = to_index_vector(batch, each)
            offsets = offsets + np.where(each < 0, each + size, each) * stride
    return make_reference(pointer, offsets)


def _as_index(batch: Batch, function: Any, index: Any) -> Any:
    result = function(get_example(index, batch.lanes.first))
    return apply(Int64, index, lanes=batch.lanes) if type(index) is Vector else result


def _check_bounds(batch: Batch, function: Any, index: tuple[Any, ...], shape: tuple[int, ...]) -> None:
    for pick in (np.min, np.max):
        extremes = [
            int(pick(to_index_vector(batch, each)[batch.lanes.selection])) if type(each) is Vector else each
            for each in index
        ]
        function(tuple(extremes), shape)


def _bitcast(batch: Batch, function: Any, value: Any, dtype: Any) -> Any:
    if is_uniform(value):
        return function(value, dtype)
    example = function(get_example(value, batch.lanes.first), dtype)
    require(dtype in ELEMENT_TYPES and dtype is not Bool)
    if type(value) is Vector and type(example) is not tuple:
        return value.view(dtype.dtype)
    items = [broadcast(item, batch.width) for item in (value if type(value) is tuple else (value,))]
    columns = np.stack(items, axis=1, casting="no").view(dtype.dtype).T.copy()
    return tuple(columns) if type(example) is tuple else columns[0]


def _keep_vector(batch: Batch, function: Any, value: Any) -> Any:
    return value if type(value) is Vector else function(get_example(value, batch.lanes.first))


def _divmod(batch: Batch, function: Any, left: Any, right: Any) -> Any:
    if is_uniform((left, right)):
        return function(left, right)
    return tuple(apply_operator(batch, each, left, right) for each in (operator.floordiv, operator.mod))


@functools.cache
def _get_models() -> dict[Any, _Model]:
    primitives: dict[object, _Model] = {
        lang.unroll: _range,
        lang.registers: _registers,
        ptx.ptr: _ptr,
        ptx.bitcast: _bitcast,
        ptx.fence_operand: _keep_vector,
        as_number: _keep_vector,
        as_index: _as_index,
        check_bounds: _check_bounds,
        shared_ptr: _call_on_base,
    }
    return {
        **{get_callable(primitive): model for primitive, model in primitives.items()},
        **dict.fromkeys((Pointer.view, Array.view, Array.reshape, Array.ravel), _call_on_base),
        **dict.fromkeys((type, functions.BUILTINS["isinstance"]), _call_on_types),
        **{getattr(CUDA, name): functools.partial(_shuffle, name) for name in warps.SHUFFLE_SOURCES},
        **{getattr(CUDA, name): functools.partial(_vote, reduce) for name, reduce in _VOTES.items()},
        functions.BUILTINS["range"]: _range,
        functions.BUILTINS["len"]: _len,
        divmod: _divmod,
        slice: lambda batch, function, *bounds: slice(*bounds),
        Number.view: _bitcast,
        CUDA.grid: _grid,
        CUDA.local.array: _local_array,
        CUDA.const.array_like: lambda batch, function, array: array,
    }


@functools.cache
def _get_pure_functions() -> set[Any]:
    """Return the pure functions of numbers that have no `is_pure` attribute."""
    return {*RULES, *functions.MATH.values(), functions.BUILTINS["round"], pow}


def is_kernel_function(function: Any) -> bool:
    """Return whether `function` is a translated device function, which the interpreter executes."""
    is_function = type(function) is FunctionType
    return is_function and (hasattr(function, "specializer") or function.__builtins__["range"] is not range)


def specialize(batch: Batch, dispatcher: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Return the specialization of a device function for the types of a call."""
    lane = batch.lanes.first
    examples = {name: get_example(value, lane) for name, value in keywords.items()}
    return dispatcher.specializer.specialize(get_example(args, lane), examples).function


def _is_simulator_function(function: Any) -> bool:
    """Return whether `function` is known to have no effect outside the launch, so that it can run again."""
    if hasattr(function, "is_compile_time") or function in (operator.getitem, operator.setitem):
        return True
    module = getattr(function, "__globals__", {}).get("__name__", "")
    return module.startswith(_CALLABLE_PACKAGES) and function is not functions.BUILTINS["print"]


def call_function(batch: Batch, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Return the result of a call in the running lanes, or an `Invocation` or a `Wait`."""
    if type(function) is MethodType:
        function, args = function.__func__, (function.__self__, *args)
    elif isinstance(function, RecordValue):
        function, args = type(function).__call__, (function, *args)
    if type(function) is not FunctionType:
        if function in ELEMENT_TYPES and len(args) == 1 and _is_number(args[0]):
            return apply(function, args[0], lanes=batch.lanes)
    elif is_kernel_function(function):
        return Invocation(function, args, keywords)
    if model := _get_models().get(function):
        if (result := model(batch, function, *args, **keywords)) is not NotImplemented:
            return result
        return batch.call(function, args, keywords)
    if isinstance(function, type) and issubclass(function, tuple | RecordValue) and function is not tuple:
        return function(*args, **keywords)
    is_pure = function in _get_pure_functions() or hasattr(function, "is_pure")
    if is_pure and not keywords and all(map(_is_number, args)):
        with contextlib.suppress(FallbackRequired, Invalid):  # if the result is not one number
            return apply(function, *args, lanes=batch.lanes)
    if hasattr(function, "get_plan"):
        if (result := instructions.execute_pure(batch, function, args, keywords)) is not NotImplemented:
            return result
        return batch.call(function, args, keywords)
    require(is_pure or _is_simulator_function(function))
    values = (*args, *keywords.values())
    if is_uniform(values) and not has_reference(values):
        try:
            return function(*args, **keywords)
        except ThreadRequired:
            pass
    return batch.call(function, args, keywords)
