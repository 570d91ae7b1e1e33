"""Special registers. The clock registers advance by one at each read by any thread."""

import itertools
from collections.abc import Iterator

from numba_hopper import ptx
from numba_hopper.isa.forms import Form
from numba_hopper.limits import H100_SM_COUNT, MAX_THREADS_PER_SM, WARP_SIZE
from numba_hopper.sim.core.shared_layout import SHARED_BASE
from numba_hopper.sim.core.threads import Launch, Thread
from numba_hopper.sim.models.registry import models

_AXES = {"x": 0, "y": 1, "z": 2}


@models(ptx.cluster_ctarank)
def _cluster_ctarank(thread: Thread) -> int:
    return thread.block.rank


@models(ptx.cluster_nctarank)
def _cluster_nctarank(thread: Thread) -> int:
    return len(thread.block.cluster.blocks)


@models(ptx.cluster_ctaid)
def _cluster_ctaid(thread: Thread, axis: str) -> int:
    return thread.block.position[_AXES[axis]] % thread.launch.cluster[_AXES[axis]]


@models(ptx.cluster_nctaid)
def _cluster_nctaid(thread: Thread, axis: str) -> int:
    return thread.launch.cluster[_AXES[axis]]


@models(ptx.clusterid)
def _clusterid(thread: Thread, axis: str) -> int:
    return thread.block.cluster.position[_AXES[axis]]


@models(ptx.nclusterid)
def _nclusterid(thread: Thread, axis: str) -> int:
    return thread.launch.grid[_AXES[axis]] // thread.launch.cluster[_AXES[axis]]


@models(ptx.is_explicit_cluster)
def _is_explicit_cluster(thread: Thread) -> bool:
    return thread.launch.config.cluster is not None


@models(ptx.smid)
def _smid(thread: Thread) -> int:
    return thread.block.linear_index % H100_SM_COUNT


@models(ptx.nsmid)
def _nsmid(thread: Thread) -> int:
    return H100_SM_COUNT


@models(ptx.warpid)
def _warpid(thread: Thread) -> int:
    return thread.warp.number


@models(ptx.nwarpid)
def _nwarpid(thread: Thread) -> int:
    return MAX_THREADS_PER_SM // WARP_SIZE


@models(ptx.gridid, ptx.current_graph_exec)
def _zero(thread: Thread) -> int:
    return 0


def _make_tick_counter(launch: Launch) -> Iterator[int]:
    return itertools.count()


@models(ptx.clock, ptx.clock_hi, ptx.clock64, ptx.globaltimer, ptx.globaltimer_lo, ptx.globaltimer_hi)
def _clock(thread: Thread, form: Form) -> int:
    thread.launch.scheduler.progress += 1  # a loop that watches the clock can end by itself
    return next(thread.launch.get_state(_make_tick_counter)) >> 32 * form.text.endswith("_hi")


@models(ptx.dynamic_smem_size)
def _dynamic_smem_size(thread: Thread) -> int:
    return thread.launch.shared_layout.dynamic_bytes


@models(ptx.total_smem_size, ptx.aggr_smem_size)
def _smem_size(thread: Thread, form: Form) -> int:
    """Count only the allocations that the kernel has executed so far."""
    return thread.launch.shared_layout.footprint - SHARED_BASE * form.text.endswith("total_smem_size")


@models(ptx.lanemask)
def _lanemask(thread: Thread, relation: str) -> int:
    bit = 1 << thread.lane
    return {"eq": bit, "lt": bit - 1, "le": 2 * bit - 1, "gt": -2 * bit, "ge": -bit}[relation]
