"""Stores and reductions into distributed shared memory."""

from typing import Any

from numba_hopper import ptx
from numba_hopper.errors import Invalid
from numba_hopper.sim.core.threads import Thread
from numba_hopper.sim.hardware.async_copy import issue_copy_to_shared
from numba_hopper.sim.hardware.atomics import REDUCTIONS
from numba_hopper.sim.memory.arrays import Pointer, pack_values
from numba_hopper.sim.models.operands import ValueOperand
from numba_hopper.sim.models.registry import models


def _check_cluster(thread: Thread) -> None:
    if len(thread.block.cluster.blocks) == 1:
        raise Invalid("it needs a cluster of two blocks or more; declare it with cluster.dims")


@models(ptx.st_async)
def _st_async(thread: Thread, dst: Pointer, value: ValueOperand, bar: Pointer) -> None:
    _check_cluster(thread)
    data = pack_values(dst.dtype, value)
    issue_copy_to_shared(thread, "ptx.st_async", dst, data, bar, alignment=len(data), async_proxy=False)


@models(ptx.red_async)
def _red_async(thread: Thread, op: str, dst: Pointer, value: int, bar: Pointer) -> None:
    _check_cluster(thread)
    if dst.buffer.block is thread.block:
        raise Invalid(
            "dst is in the caller's own block, for which PTX leaves it undefined; use cuda.atomic there"
        )
    number_type = dst.dtype

    def combine(old: Any, data: bytes) -> bytes:
        return number_type.pack(number_type.fit(REDUCTIONS[op](number_type.unpack(old, 0)[0], value)))

    issue_copy_to_shared(
        thread,
        "ptx.red_async",
        dst,
        number_type.pack(value),
        bar,
        alignment=number_type.itemsize,
        async_proxy=False,
        combine=combine,
    )
