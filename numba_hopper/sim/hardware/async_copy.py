"""The logic shared by TMA and the other asynchronous copies.

A copy moves its data, and its accesses are checked, when it is issued. Only its completion is delayed. A
kernel can observe the difference only through a race, which is reported.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numba_hopper.errors import Invalid
from numba_hopper.sim.core.errors import get_current_site
from numba_hopper.sim.core.threads import Thread
from numba_hopper.sim.hardware.async_queues import CommitGroupQueue
from numba_hopper.sim.hardware.mbarriers import get_mbarrier
from numba_hopper.sim.memory.arrays import Pointer
from numba_hopper.sim.memory.buffers import get_access_context
from numba_hopper.sim.sanitizer.accesses import Access, AccessMode, Action


class Region(NamedTuple):
    """Byte ranges, as addresses and sizes, within the bounds of a buffer."""

    buffer: Any  # a `CheckedBuffer`
    ranges: Sequence[tuple[int, int]]

    @classmethod
    def from_pointer(cls, name: str, start: Pointer, nbytes: int, alignment: int = 16) -> "Region":
        """Return the `nbytes` bytes at the operand `name`, after checking bounds and alignment."""
        start.buffer.check(start.addr, nbytes, alignment, name)
        return cls(start.buffer, ((start.addr, nbytes),))

    def record(self, thread: Thread, access: Access, action: Action) -> None:
        """Check and record an asynchronous `action` on the region, issued by `thread`."""
        agent, epoch, mode, code, offset = access
        self.buffer.record(
            self.ranges,
            (agent, epoch, mode._replace(action=action), code, offset),
            get_access_context(thread),
        )


def coalesce_chunks(addresses: NDArray[Any]) -> list[tuple[int, int]]:
    """Merge the 16-byte chunks at `addresses` into maximal ranges."""
    chunks = np.unique(addresses)
    starts = np.flatnonzero(np.diff(chunks, prepend=-17) != 16)
    return list(
        zip(chunks[starts].tolist(), (16 * np.diff(starts, append=len(chunks))).tolist(), strict=True)
    )


def issue_copy_to_shared(
    thread: Thread,
    operation: str,
    dst: Pointer,
    data: Any,
    bar: Pointer,
    source: Region | None = None,
    *,
    multicast: int | None = None,
    alignment: int = 16,
    async_proxy: bool = True,
    combine: Callable[[Any, Any], Any] | None = None,
    paired: bool = False,
) -> None:
    """Issue a copy into shared memory that completes on the transaction count of `bar`, in the same block.

    With `combine`, a function of the old and the new bytes, the copy is a reduction. If `paired`, `bar` may
    be in either block of the destination's CTA pair.
    """
    if dst.buffer.block.rank >> paired != bar.buffer.block.rank >> paired:
        raise Invalid(
            f"dst is in {dst.buffer.block} and bar is in {bar.buffer.block}, but they must be in the same "
            "block; pass both through ptx.mapa with one rank"
        )
    nbytes, mode = len(data), AccessMode("write", operation, thread, async_proxy)
    targets = [(dst, bar)]
    if multicast is not None:
        size = len(thread.block.cluster.blocks)
        if multicast >> size:
            raise Invalid(f"multicast is {multicast:#b}, but the cluster has only ranks 0 to {size - 1}")
        ranks, half = [rank for rank in range(size) if multicast >> rank & 1], bar.buffer.block.rank & 1
        targets = [
            (dst.map_to_rank(rank), bar.map_to_rank(rank & ~1 | half if paired else rank)) for rank in ranks
        ]
        targets.sort(key=lambda target: target[0].buffer.block is not thread.block)
    for number, (target_dst, target_bar) in enumerate(targets):
        region = Region.from_pointer("dst", target_dst, nbytes, alignment)
        access = get_mbarrier(target_bar).start_copy(thread, nbytes, mode)
        if source and number == 0:
            source.record(thread, access, "read")
        region.record(thread, access, "update" if combine else "write")
        memory = target_dst.buffer.bytes(target_dst.addr, nbytes)
        memory[:] = np.frombuffer(combine(memory, data) if combine else data, np.uint8)


class BulkGroups:
    """A thread's bulk async-groups. The reads of their sources complete before the writes of their
    destinations.
    """

    def __init__(self, thread: Thread) -> None:
        commit = "Its issuer calls ptx.cp_async_bulk_commit_group() and then"
        self.reads = CommitGroupQueue(
            thread.block,
            f"{commit} ptx.cp_async_bulk_wait_group(n, read=True), before a barrier; "
            "tma.store_wait does that.",
        )
        self.writes = CommitGroupQueue(
            thread.block, f"{commit} ptx.cp_async_bulk_wait_group(n), without read=True."
        )


def issue_copy_to_global(
    thread: Thread, operation: str, source: Region, target: Region, action: Action = "write"
) -> None:
    """Check and record a copy from shared to global memory, in `thread`'s open bulk async-group."""
    groups, mode, site = (
        thread.get_state(BulkGroups),
        AccessMode("write", operation, thread, async_proxy=True),
        get_current_site(),
    )
    source.record(thread, (groups.reads, groups.reads.open_epoch, mode, *site), "read")
    target.record(thread, (groups.writes, groups.writes.open_epoch, mode, *site), action)
    thread.launch.scheduler.progress += 1
