"""Grid control: programmatic dependent launch and cluster launch control."""

from typing import Any

from numba_hopper import ptx
from numba_hopper.errors import Invalid
from numba_hopper.sim.core.numbers import UInt32, Undefined
from numba_hopper.sim.core.threads import Thread
from numba_hopper.sim.hardware.async_copy import issue_copy_to_shared
from numba_hopper.sim.memory.arrays import Pointer, pack_values
from numba_hopper.sim.models.registry import models
from numba_hopper.sim.sanitizer.global_shadow import PrecedingKernel


@models(ptx.griddepcontrol_launch_dependents)
def _launch_dependents(thread: Thread) -> None:
    """Do nothing: the dependent kernel's own wait orders it after this whole launch."""


@models(ptx.griddepcontrol_wait)
def _wait_for_preceding_kernel(thread: Thread) -> None:
    if thread.launch.config.programmatic:
        thread.launch.get_state(PrecedingKernel).completion.apply_to(thread)


@models(ptx.trap)
def _trap(thread: Thread) -> None:
    raise Invalid("the kernel aborts")


class _CancelState:
    """Whether a thread has observed a failed `try_cancel`."""

    def __init__(self, thread: Thread) -> None:
        self.has_failed = False


@models(ptx.clusterlaunchcontrol_try_cancel)
def _try_cancel(thread: Thread, response: Pointer, bar: Pointer, multicast: bool) -> None:
    if thread.get_state(_CancelState).has_failed:
        raise Invalid("an earlier try_cancel failed, so issuing another is undefined")
    launch, first_block = thread.launch, None
    if launch.pending_cluster_count:
        first_block = launch.get_first_block_position(launch.pop_pending_cluster())
    data = pack_values(UInt32, (*(first_block or (0, 0, 0)), first_block is not None))
    all_ranks = 2 ** len(thread.block.cluster.blocks) - 1 if multicast else None
    issue_copy_to_shared(thread, "a request to cancel a cluster", response, data, bar, multicast=all_ranks)


@models(ptx.clusterlaunchcontrol_query_cancel_is_canceled)
def _is_canceled(thread: Thread, response: tuple[int, int]) -> bool:
    canceled = bool(response[1] >> 32)
    thread.get_state(_CancelState).has_failed |= not canceled
    return canceled


@models(ptx.clusterlaunchcontrol_query_cancel_get_first_ctaid)
def _first_ctaid(thread: Thread, response: tuple[int, int], axis: str | None) -> Any:
    (y, x), (canceled, z) = (divmod(half, 2**32) for half in response)
    index = (
        (x, y, z)
        if canceled
        else (Undefined("the try_cancel request failed, so the response has no cluster index"),) * 3
    )
    return index["xyz".index(axis)] if axis else index
