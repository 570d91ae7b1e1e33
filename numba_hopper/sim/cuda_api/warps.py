"""Numba's warp collectives."""

import operator
from collections.abc import Callable
from typing import Any

from numba_hopper.limits import WARP_SIZE
from numba_hopper.sim.core.collectives import Collective, join_collective
from numba_hopper.sim.core.errors import Uncompilable, get_current_site, get_source_line
from numba_hopper.sim.core.numbers import (
    Bool,
    Float32,
    Float64,
    Int32,
    Int64,
    KernelValue,
    UInt32,
    Undefined,
    to_runtime_number,
)
from numba_hopper.sim.core.threads import Warp, current

FULL_MASK = 0xFFFFFFFF


def _exchange(name: str, mask: KernelValue, value: KernelValue) -> dict[int, Any]:
    thread = current.thread
    return join_collective(thread, thread.warp, name, value, mask=operator.index(mask) & FULL_MASK).values


def _synchronize_memory(collective: Collective) -> None:
    collective.synchronize(memory=True)


def syncwarp(mask: KernelValue = FULL_MASK) -> None:
    join_collective(
        current.thread,
        current.thread.warp,
        "cuda.syncwarp",
        None,
        _synchronize_memory,
        mask=operator.index(mask) & FULL_MASK,
    )


SHUFFLE_TYPES = (Float32, Int32, Int64, Float64)
SHUFFLE_SOURCES: dict[str, Callable[[Any, Any], Any]] = {
    "shfl_sync": lambda lane, source: source,
    "shfl_up_sync": operator.sub,
    "shfl_down_sync": operator.add,
    "shfl_xor_sync": operator.xor,
}
"""The lane that each shuffle reads, from the caller's lane and the operand."""


def _make_shuffle(function: str) -> Callable[[Any, Any, Any], Any]:
    name, source = f"cuda.{function}", SHUFFLE_SOURCES[function]

    def shuffle(mask: KernelValue, value: KernelValue, operand: KernelValue) -> KernelValue:
        value = to_runtime_number(value)
        if type(value) not in SHUFFLE_TYPES and type(value) is not Undefined:
            raise Uncompilable(
                f"{name} takes int32, int64, float32 or float64, not {type(value)}; convert it"
            )
        lane = source(current.thread.lane, operator.index(operand) & 31)
        values = _exchange(name, mask, value)
        if lane in values:
            return values[lane]
        if not 0 <= lane < WARP_SIZE:
            return value
        return Undefined(
            f"{name} on line {get_source_line(*get_current_site()).number} read lane {lane}, "
            "which did not participate"
        )

    return shuffle


shfl_sync, shfl_up_sync, shfl_down_sync, shfl_xor_sync = map(_make_shuffle, SHUFFLE_SOURCES)


def all_sync(mask: KernelValue, predicate: KernelValue) -> KernelValue:
    return Bool(all(_exchange("cuda.all_sync", mask, bool(predicate)).values()))


def any_sync(mask: KernelValue, predicate: KernelValue) -> KernelValue:
    return Bool(any(_exchange("cuda.any_sync", mask, bool(predicate)).values()))


def eq_sync(mask: KernelValue, predicate: KernelValue) -> KernelValue:
    return Bool(len(set(_exchange("cuda.eq_sync", mask, bool(predicate)).values())) == 1)


def _get_matching_lanes(values: dict[int, Any], expected: KernelValue) -> int:
    return sum(1 << lane for lane, value in values.items() if value == expected)


def ballot_sync(mask: KernelValue, predicate: KernelValue) -> KernelValue:
    return Int32(_get_matching_lanes(_exchange("cuda.ballot_sync", mask, bool(predicate)), True))


def _get_bits(value: KernelValue) -> bytes:
    return bytes(type(to_runtime_number(value)).pack(to_runtime_number(value).v))


def match_any_sync(mask: KernelValue, value: KernelValue) -> KernelValue:
    return Int32(
        _get_matching_lanes(_exchange("cuda.match_any_sync", mask, _get_bits(value)), _get_bits(value))
    )


def match_all_sync(mask: KernelValue, value: KernelValue) -> tuple[KernelValue, KernelValue]:
    values = _exchange("cuda.match_all_sync", mask, _get_bits(value))
    same = len(set(values.values())) == 1
    return Int32(_get_matching_lanes(values, _get_bits(value)) if same else 0), Bool(same)


def _make_convergence_table(warp: Warp) -> dict[object, list[int]]:
    return {}


def activemask() -> KernelValue:
    """Return the mask of the lanes that reach this call before the warp next blocks."""
    thread, (code, offset) = current.thread, get_current_site()
    waiting = thread.warp.get_state(_make_convergence_table)
    lanes = waiting.setdefault((id(code), offset), [])
    lanes.append(thread.lane)
    thread.launch.scheduler.yield_to_warp()
    if waiting.get((id(code), offset)) is lanes:
        del waiting[id(code), offset]
    return UInt32(sum(1 << lane for lane in lanes))


def lanemask_lt() -> KernelValue:
    return UInt32((1 << current.thread.lane) - 1)
