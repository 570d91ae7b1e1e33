"""Bulk copies of contiguous bytes."""

import numpy as np

from numba_hopper import ptx
from numba_hopper.errors import Invalid
from numba_hopper.sim.core.threads import Thread
from numba_hopper.sim.hardware.async_copy import (
    BulkGroups,
    Region,
    issue_copy_to_global,
    issue_copy_to_shared,
)
from numba_hopper.sim.memory.arrays import Pointer
from numba_hopper.sim.models.registry import models


@models(ptx.cp_async_bulk_g2s)
def _g2s(
    thread: Thread, dst: Pointer, src: Pointer, nbytes: int, bar: Pointer, multicast: int | None
) -> None:
    source = Region.from_pointer("src", src, nbytes)
    data = src.buffer.bytes(src.addr, nbytes)
    issue_copy_to_shared(thread, "a bulk load", dst, data, bar, source, multicast=multicast)


@models(ptx.cp_async_bulk_g2s, where=lambda form: "ignore_oob" in form.inputs)
def _g2s_ignoring_edges(
    thread: Thread, dst: Pointer, src: Pointer, nbytes: int, bar: Pointer, ignore_oob: tuple[int, int]
) -> None:
    left, right = ignore_oob
    if src.addr % 16:
        raise Invalid(f"src lies {src.addr % 16} bytes past a 16-byte boundary; round it down")
    first, size = src.addr + left, max(nbytes - left - right, 0)
    src.buffer.check(first, size, 1, "src, less the bytes of ignore_oob,")
    data = np.full(nbytes, 0xFF, np.uint8)  # indeterminate bytes read as NaN
    data[left : left + size] = src.buffer.bytes(first, size)
    issue_copy_to_shared(thread, "a bulk load", dst, data, bar, Region(src.buffer, ((first, size),)))


@models(ptx.cp_async_bulk_s2c)
def _s2c(thread: Thread, dst: Pointer, src: Pointer, nbytes: int, bar: Pointer) -> None:
    if dst.buffer.block is thread.block:
        raise Invalid(
            "dst is in the caller's own block, but must be in another; copy it with ordinary stores"
        )
    source = Region.from_pointer("src", src, nbytes)
    issue_copy_to_shared(
        thread, "a bulk copy to a remote CTA", dst, src.buffer.bytes(src.addr, nbytes), bar, source
    )


@models(ptx.cp_async_bulk_s2g)
def _s2g(thread: Thread, dst: Pointer, src: Pointer, nbytes: int) -> None:
    issue_copy_to_global(
        thread,
        "a bulk store",
        Region.from_pointer("src", src, nbytes),
        Region.from_pointer("dst", dst, nbytes),
    )
    dst.buffer.bytes(dst.addr, nbytes)[:] = src.buffer.bytes(src.addr, nbytes)


@models(ptx.cp_async_bulk_commit_group)
def _commit_group(thread: Thread) -> None:
    groups = thread.get_state(BulkGroups)
    groups.reads.committed += 1
    groups.writes.committed += 1


@models(ptx.cp_async_bulk_wait_group)
def _wait_group(thread: Thread, n: int, read: bool) -> None:
    groups = thread.get_state(BulkGroups)
    groups.reads.wait((thread,), n)
    if not read:
        groups.writes.wait((thread,), n)
