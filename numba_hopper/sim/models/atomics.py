"""Atomics. A multimem address refers to the memory of the single simulated GPU."""

import functools
from typing import Any

from numba_hopper import ptx
from numba_hopper.sim.core.numbers import Float32, PythonNumber
from numba_hopper.sim.core.threads import Thread
from numba_hopper.sim.hardware import atomics
from numba_hopper.sim.memory.arrays import Pointer
from numba_hopper.sim.models import memory
from numba_hopper.sim.models.arithmetic import flush_subnormal
from numba_hopper.sim.models.operands import ValueOperand
from numba_hopper.sim.models.registry import models


@models(ptx.atom, ptx.red, ptx.multimem_red)
def _update(
    thread: Thread, op: str, address: Pointer, value: ValueOperand, sem: str, scope: str
) -> ValueOperand:
    def combine(item: PythonNumber, old: Any) -> Any:
        if op == "add" and address.dtype is Float32 and address.space == "global":
            return flush_subnormal(flush_subnormal(old) + flush_subnormal(item))
        return atomics.REDUCTIONS[op](old, item)

    items = value if type(value) is tuple else (value,)
    size = len(items) * address.dtype.itemsize
    address.buffer.check(address.addr, size, size, "this atomic access")
    olds = tuple(
        atomics.update_atomically(thread, address + i, functools.partial(combine, item), sem, scope)
        for i, item in enumerate(items)
    )
    return olds if type(value) is tuple else olds[0]


@models(ptx.atom_cas)
def _cas(
    thread: Thread, address: Pointer, compare: ValueOperand, value: ValueOperand, sem: str, scope: str
) -> ValueOperand:
    bits = address.dtype.pack
    return atomics.update_atomically(
        thread, address, lambda old: value if bits(old) == bits(compare) else old, sem, scope
    )


models(ptx.multimem_ld_reduce, ignoring="op acc_f32")(memory.load)
models(ptx.multimem_st)(memory.store)
