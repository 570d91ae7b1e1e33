"""The abstract result of a call: to a builtin, Numba's API, a primitive, an instruction or a constructor."""

import contextlib
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from numba_hopper import lang, ptx
from numba_hopper.errors import Invalid
from numba_hopper.isa.declarations import Instruction
from numba_hopper.isa.forms import Operand
from numba_hopper.lang.folding import FOLDABLE_FUNCTIONS
from numba_hopper.lang.primitives import as_number
from numba_hopper.ptx.addresses import as_index, map_array, shared_ptr
from numba_hopper.sim.core.numbers import NUMBER_TYPES, Bool, Int32, Int64, Number, UInt8, UInt32
from numba_hopper.sim.cuda_api import cuda_module, functions, get_replacement, warps
from numba_hopper.sim.cuda_api.cuda_module import CUDA
from numba_hopper.sim.cuda_api.vector_types import ShortVector
from numba_hopper.sim.frontend.abstract_values import (
    NUMBERS,
    REPRESENTATIVES,
    UNKNOWN,
    AbstractArray,
    AbstractIterator,
    AbstractPointer,
    AbstractValue,
    get_attribute,
    get_item,
    is_constant,
    make_abstract_record,
    to_runtime,
)
from numba_hopper.sim.frontend.instruction_calls import bind_instruction, get_callable
from numba_hopper.sim.memory.arrays import Array, Pointer
from numba_hopper.sim.memory.buffers import Buffer
from numba_hopper.sim.sanitizer.symbolization import RecordValue

_INT64 = REPRESENTATIVES[Int64]


@functools.cache
def _get_pure_function_ids() -> set[int]:
    """Return the ids of the simulated builtins and `math` functions of numbers."""
    originals: list[object] = [*FOLDABLE_FUNCTIONS, float, round, pow]
    simulated = (get_replacement(each) or each for each in originals)
    return set(map(id, (*simulated, *functions.MATH.values())))


def _are_numbers(value: AbstractValue) -> bool:
    return all(map(_are_numbers, value)) if isinstance(value, tuple) else isinstance(value, NUMBERS)


def evaluate_pure_call(function: Any, args: tuple[AbstractValue, ...]) -> AbstractValue:
    """Return the abstract result of a function that has no effect and needs no constants; else None."""
    if isinstance(function, type) and issubclass(function, Number):
        return REPRESENTATIVES[function]
    if isinstance(function, type) and issubclass(function, ShortVector):
        return function(*[1] * function.length)
    if function is functions.BUILTINS["len"]:
        return len(args[0]) if isinstance(args[0], tuple) else get_attribute(args[0], "shape")[0]
    if function is enumerate or function is zip:
        items = [get_item(each, _INT64) for each in (args if function is zip else args[:1])]
        return AbstractIterator((*[_INT64] * (function is enumerate), *items))
    if function is bool:  # which Numba puts around each condition
        if is_constant(args):
            return bool(*args)
        function = functions.BUILTINS["bool"]
    if function is slice:
        return slice(*args)
    if function is functions.BUILTINS["isinstance"]:
        return (
            function(*args)
            if args[0] is not UNKNOWN and (args[1] is tuple or _are_numbers(args[0]))
            else UNKNOWN
        )
    if function is functions.BUILTINS["range"]:
        return AbstractArray(functions.get_range_type(*args), 1) if _are_numbers(args) else UNKNOWN
    if type(function) is MethodType and isinstance(function.__self__, Number):
        return function(*args)
    if id(function) in _get_pure_function_ids() or getattr(function, "is_pure", None) is True:
        return function(*args) if _are_numbers(args) else UNKNOWN
    return None


def _type_allocation(shape: AbstractValue, dtype: Any, alignment: object = None) -> AbstractValue:
    extents = shape if type(shape) is tuple else (shape,)
    if not (isinstance(dtype, type) and all(type(extent) is int for extent in extents)):
        return UNKNOWN
    return AbstractArray(dtype, len(extents), extents if all(extents) else None)


def _type_element(ary: AbstractValue, *args: object, **keywords: object) -> AbstractValue:
    return REPRESENTATIVES[ary.element_type]


def _type_address(array: AbstractValue, *args: object) -> AbstractValue:
    return AbstractPointer(array.element_type)


def _type_first_argument(value: AbstractValue, *args: object) -> AbstractValue:
    return value


def _type_grid(ndim: int) -> AbstractValue:
    return cuda_module.select_axes(ndim, [_INT64] * 3)


def _type_shuffle(mask: AbstractValue, value: AbstractValue, operand: AbstractValue) -> AbstractValue:
    return to_runtime(value)


def _make_fixed_rule(number_type: Any) -> Callable[..., AbstractValue]:
    return lambda *args, **keywords: REPRESENTATIVES[number_type]


@functools.cache
def _get_rules() -> dict[int, Callable[..., AbstractValue]]:
    """Return a function from abstract arguments to the abstract result, by the id of a simulated function."""
    by_name: dict[str, Callable[..., AbstractValue]] = {
        "grid": _type_grid,
        "gridsize": _type_grid,
        **dict.fromkeys(("all_sync", "any_sync", "eq_sync"), _make_fixed_rule(Bool)),
        **dict.fromkeys(("activemask", "lanemask_lt"), _make_fixed_rule(UInt32)),
        **dict.fromkeys(("ballot_sync", "match_any_sync"), _make_fixed_rule(Int32)),
        **{f"syncthreads_{name}": _make_fixed_rule(Int32) for name in ("count", "and", "or")},
        "ldca": get_item,
    }
    by_name.update(dict.fromkeys(warps.SHUFFLE_SOURCES, _type_shuffle))
    primitives: dict[object, Callable[..., AbstractValue]] = {
        lang.unroll: lambda *bounds: AbstractArray(Int64, 1),
        lang.const: _type_first_argument,
        lang.allocate: lambda nbytes, alignment: AbstractPointer(UInt8),
        lang.registers: lambda count, dtype: _type_allocation(count, dtype),
        as_index: _make_fixed_rule(Int64),
        map_array: _type_first_argument,
        ptx.bitcast: lambda value, dtype: (
            get_callable(ptx.bitcast)(value, dtype) if _are_numbers(value) else UNKNOWN
        ),
        **dict.fromkeys(
            (as_number, ptx.fence_operand),
            lambda value: to_runtime(value) if _are_numbers(value) else UNKNOWN,
        ),
        **dict.fromkeys((ptx.ptr, ptx.mapa, shared_ptr), _type_address),
    }
    return {
        **{id(getattr(CUDA, name)): rule for name, rule in by_name.items()},
        **{id(get_callable(primitive)): rule for primitive, rule in primitives.items()},
        **dict.fromkeys(map(id, vars(CUDA.atomic).values()), _type_element),
        **dict.fromkeys(map(id, (CUDA.shared.array, CUDA.local.array)), _type_allocation),
        id(CUDA.const.array_like): _type_first_argument,
        id(Pointer.view): lambda pointer, dtype: AbstractPointer(dtype),
        id(Array.view): lambda array, dtype: AbstractArray(dtype, array.ndim),
        id(Array.ravel): lambda array: AbstractArray(array.element_type, 1),
        id(Array.reshape): lambda array, *shape: AbstractArray(
            array.element_type, len(shape[0] if isinstance(shape[0], tuple) else shape)
        ),
    }


def _make_operand(value: AbstractValue, space: Any) -> Any:
    """Return a kernel value that has the abstract value `value`, with any memory in `space`."""
    if isinstance(value, tuple):
        return tuple(_make_operand(item, space) for item in value)
    if not isinstance(value, AbstractArray | AbstractPointer):
        return value
    pointer = Pointer(Buffer(b"", 0, "an example"), 0, value.element_type, space)
    shape = getattr(value, "shape", None)
    return Array(pointer, shape, None, 16) if shape else pointer


def _type_operand(operand: Operand | tuple[Operand, ...]) -> AbstractValue:
    if isinstance(operand, tuple):
        return tuple(map(_type_operand, operand))
    number = REPRESENTATIVES[NUMBER_TYPES[operand.dtype]]
    return number if operand.count is None else (number,) * operand.count


def _type_instruction(
    instruction: Instruction, args: tuple[AbstractValue, ...], keywords: dict[str, AbstractValue]
) -> AbstractValue:
    for space in ("shared", "global", "remote"):  # an abstract address has none, and no result depends on it
        with contextlib.suppress(Invalid):
            named = {name: _make_operand(value, space) for name, value in keywords.items()}
            form = bind_instruction(instruction, _make_operand(args, space), named)[1]
            return UNKNOWN if form.returns is None or form.retry else _type_operand(form.returns)
    return UNKNOWN


def evaluate_intrinsic_call(
    function: Any, args: tuple[AbstractValue, ...], keywords: dict[str, AbstractValue]
) -> AbstractValue:
    """Return the abstract result of any other function that has no Python source in the kernel."""
    if rule := _get_rules().get(id(function)):
        return rule(*args, **keywords)
    if isinstance(function, type) and issubclass(function, RecordValue):
        return make_abstract_record(function(*args, **keywords))
    if isinstance(function, type) and issubclass(function, tuple) and function is not tuple:
        return function(*args, **keywords)
    instruction = getattr(function, "instruction", None)
    return _type_instruction(instruction, args, keywords) if isinstance(instruction, Instruction) else UNKNOWN
