"""Recognizing a race in which a flag passes between the threads, but a memory fence is missing."""

from typing import Any

from numba_hopper.sim.core.errors import get_source_line
from numba_hopper.sim.core.threads import Thread, current
from numba_hopper.sim.core.vector_clocks import SCOPE_LEVELS
from numba_hopper.sim.sanitizer.accesses import AGENT, EPOCH, MODE, Access, get_access_line, get_common_scope
from numba_hopper.sim.sanitizer.pages import PAGE_BITS, PAGE_MASK, iterate_accesses
from numba_hopper.sim.sanitizer.shadow import Conflict


def _find_signal(flag_buffer: Any, flag_address: int, earlier: Access, reader: Thread) -> Access | None:
    """Return an atomic update of a flag that may have come after `earlier`, in the same block."""
    if flag_buffer.shadow is None:
        return None
    page = flag_buffer.shadow[flag_address >> PAGE_BITS]
    updates = page.updates and page.updates[(flag_address & PAGE_MASK) // page.granularity]
    candidates = (
        update
        for update in iterate_accesses(updates or None)
        if update[AGENT] is not reader and update[AGENT].block is earlier[AGENT].block
    )
    return max(candidates, key=lambda update: update[AGENT] is earlier[AGENT], default=None)


def get_fence_hint(buffer: Any, conflict: Conflict, access: Access) -> str | None:
    """Return where a fence would order `access` after the earlier one, or None if no flag links them."""
    earlier, thread = conflict.earlier, current.thread
    if earlier is None or earlier[MODE].operation:
        return None
    is_block_scope = get_common_scope(earlier, access) == SCOPE_LEVELS["cta"]
    fence = "cuda.threadfence_block()" if is_block_scope else "cuda.threadfence()"
    for reader in (thread, *thread.block.threads):
        if not reader.last_atomic_read or not (reader is thread or thread.order.covers(reader, 1)):
            continue
        flag_buffer, flag_address, site = reader.last_atomic_read
        if flag_buffer.space == buffer.space and flag_address == conflict.address:
            continue
        read_line = get_source_line(*site).number
        released = reader.observed.get((flag_buffer, flag_address), ())
        if any(clock.visible.covers(earlier[AGENT], earlier[EPOCH]) for clock in released):
            return (
                f"The first is released through the flag that line {read_line} reads, but nothing acquires "
                f"it at a scope that includes both threads. Call {fence} after line {read_line}."
            )
        if signal := _find_signal(flag_buffer, flag_address, earlier, reader):
            return (
                f"There is no happens-before relation between them. If the atomic on line "
                f"{get_access_line(signal).number} signals that the first is done, a fence is missing: call "
                f"{fence} between the first access and that atomic, and again after line {read_line} has "
                "observed it. Otherwise make both accesses atomic, or put "
                f"{'cuda.syncthreads()' if is_block_scope else 'a second launch'} between them."
            )
    return None
