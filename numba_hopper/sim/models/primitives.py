"""The primitives of `lang`, and pointers."""

import functools
import operator
from typing import Any

from numba_hopper import lang, ptx
from numba_hopper.errors import Invalid
from numba_hopper.isa.casts import get_bitcast_operands
from numba_hopper.isa.kinds import Address, Immediate, Value
from numba_hopper.isa.launches import check_cluster_size
from numba_hopper.isa.scalars import s64
from numba_hopper.lang.primitives import as_number, check_allocation, check_bounds, check_cluster_dims
from numba_hopper.limits import MAX_CLUSTER_SIZE
from numba_hopper.ptx.addresses import as_index, map_array, shared_ptr
from numba_hopper.ptx.inline import HOST_ONLY_MESSAGE
from numba_hopper.sim.core.errors import Uncompilable, check_launch_rule
from numba_hopper.sim.core.numbers import (
    NUMBER_TYPES,
    Int64,
    KernelValue,
    Number,
    NumberType,
    UInt8,
    Undefined,
    to_runtime_number,
)
from numba_hopper.sim.core.threads import Thread, current
from numba_hopper.sim.memory.allocation import allocate_local, allocate_shared, get_call_path
from numba_hopper.sim.memory.arrays import Array, Pointer, pack_values, require_number_type
from numba_hopper.sim.models.operands import check_compiler_rule, describe_argument, require_constant
from numba_hopper.sim.models.registry import implements, models


def _require_inlined_call_path(reason: str) -> object:
    path, is_cut = get_call_path()
    if is_cut:
        raise Uncompilable(
            f"{reason}; call it from the kernel, or make every helper on the way an @nh.device_function"
        )
    return path


@implements(lang.unroll)
def _unroll(*bounds: KernelValue) -> range:
    for bound in bounds:
        if type(bound) is not int:
            raise Uncompilable(
                "a bound is only known at run time, so the loop cannot be unrolled; use constants, or range"
            )
    return range(*bounds)


@implements(lang.const)
def _const(value: KernelValue) -> KernelValue:
    return require_constant("value", value)


@implements(lang.static_assert)
def _static_assert(condition: KernelValue, message: str = "static_assert failed") -> None:
    if not require_constant("condition", condition):
        raise Uncompilable(message)


@implements(lang.allocate)
def _allocate(nbytes: int, alignment: int) -> Pointer:
    check_compiler_rule(
        check_allocation, require_constant("nbytes", nbytes), require_constant("alignment", alignment)
    )
    path = _require_inlined_call_path(
        "all the callers of a plain device function would get the same shared memory"
    )
    return allocate_shared((path, nbytes), nbytes, alignment, UInt8)


_REGISTER_COUNT = Immediate(range(1, 1025))


def parse_register_arguments(count: int, dtype: KernelValue) -> tuple[tuple[int], NumberType, int]:
    """Return the extents, type and alignment of `nh.registers`."""
    check_compiler_rule(_REGISTER_COUNT.accept, "count", describe_argument(count), {})
    return (count,), require_number_type(dtype), 16


@implements(lang.registers)
def _registers(count: int, dtype: KernelValue) -> Array:
    extents, number_type, alignment = parse_register_arguments(count, dtype)
    return Array(allocate_local(count, number_type), extents, alignment=alignment)


@implements(lang.cluster_dims)
def _cluster_dims(x: int, y: int = 1, z: int = 1) -> None:
    dims = check_compiler_rule(check_cluster_dims, require_constant("a side of the cluster", (x, y, z)))
    _require_inlined_call_path("the cluster's size would be lost in a plain device function")
    current.thread.launch.declare_cluster(dims)


@implements(lang.expect_cluster_size)
def _expect_cluster_size(blocks: int) -> None:
    check_launch_rule(check_cluster_size, blocks, current.thread.launch.cluster)


def _to_pointer(name: str, address: KernelValue, *spaces: Any) -> Pointer:
    if not (isinstance(address, Array | Pointer) and address.space in spaces):
        check_compiler_rule(Address(*spaces).accept, name, describe_argument(address), {})
    return address.base_pointer if isinstance(address, Array) else address


@implements(ptx.asm)
def _reject_asm(*args: Any, **kwargs: Any) -> None:
    raise Uncompilable(f"ptx.asm: {HOST_ONLY_MESSAGE}")


@implements(ptx.ptr)
def _ptr(array: KernelValue, *index: KernelValue) -> Pointer:
    if isinstance(array, Array):
        return array.pointer(index)
    pointer = _to_pointer("array", array, "generic", "global", "shared", "remote", "local")
    if len(index) > 1:
        raise Uncompilable(f"the array takes at most 1 indices, not {len(index)}")
    return pointer + index[0] if index else pointer


@implements(as_index)
def _as_index(index: KernelValue) -> KernelValue:
    if type(index) is not int and type(index) is not Int64:
        check_compiler_rule(Value(s64).accept, "an index", describe_argument(index), {})
    return Int64(index)


implements(as_number)(to_runtime_number)


@implements(check_bounds)
def _check_bounds(index: tuple[KernelValue, ...], shape: tuple[int, ...]) -> None:
    for position, size in zip(index, shape, strict=True):
        if not 0 <= operator.index(position) < size:
            raise Invalid(
                f"index {tuple(map(int, index))} is out of bounds for the shape {shape}; "
                "a tile's indices do not wrap around"
            )


@implements(shared_ptr)
def _shared_ptr(address: KernelValue) -> Pointer:
    return _to_pointer("address", address, "shared")


@implements(ptx.mapa)
def _mapa(address: KernelValue, rank: KernelValue) -> Pointer:
    if type(rank) is int and not 0 <= rank < MAX_CLUSTER_SIZE:
        raise Uncompilable(f"rank is {rank}, but must be from 0 to {MAX_CLUSTER_SIZE - 1}")
    return _to_pointer("address", address, "shared", "remote").map_to_rank(operator.index(rank))


@implements(map_array)
def _map_array(array: KernelValue, rank: KernelValue) -> Array:
    if not isinstance(array, Array):
        raise Uncompilable(
            f"array is {describe_argument(array)}, but must be a shared array; for a pointer use ptx.mapa"
        )
    return Array(_mapa(array, rank), array.extents, array.byte_strides, array.alignment)


@models(ptx.getctarank)
def _getctarank(thread: Thread, address: Pointer) -> KernelValue:
    return address.buffer.block.rank


@functools.cache
def _get_bitcast_count(number_types: Any, target: NumberType) -> int | None:
    example = (
        tuple(number_type() for number_type in number_types)
        if type(number_types) is tuple
        else number_types()
    )
    return check_compiler_rule(get_bitcast_operands, describe_argument(example), describe_argument(target))[
        1
    ].count


@implements(ptx.bitcast)
def _bitcast(value: KernelValue, dtype: KernelValue) -> KernelValue:
    if type(value) is Undefined:
        return value
    target = require_number_type(dtype)
    number_types: Any = type(value)
    if isinstance(value, Number) and _get_bitcast_count(number_types, target) is None:
        return target.box(target.unpack(number_types.pack(value.v), 0)[0])
    items = tuple(map(to_runtime_number, value)) if type(value) is tuple else (to_runtime_number(value),)
    values = tuple([item.v for item in items])
    number_types = tuple(map(type, items)) if type(value) is tuple else type(items[0])
    count = _get_bitcast_count(number_types, target)
    data = pack_values(NUMBER_TYPES[items[0].dtype], values)
    results = [target.box(target.unpack(data, offset)[0]) for offset in range(0, len(data), target.itemsize)]
    return tuple(results) if count else results[0]


@implements(ptx.fence_operand)
def _fence_operand(value: KernelValue) -> KernelValue:
    if isinstance(value, Number):
        return value
    if not isinstance(value, Array | Pointer):
        return to_runtime_number(value)
    if not (isinstance(value, Array) and value.space == "local" and value.alignment):
        raise Uncompilable(
            "the length of value is not known here; pass the local array itself, in the "
            "function that makes it"
        )
    return None
