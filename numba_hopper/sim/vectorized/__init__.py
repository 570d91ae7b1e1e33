"""The vectorized engine: an interpreter that executes each operation for a group of threads at once.

It can only confirm that a launch is correct. On an error, or anything unsupported, it raises
`FallbackRequired`, and the scalar engine runs the kernel again and produces the diagnostics.

`interpreter` has the control flow, `accesses` and `calls` the operations, and `vectors` the arithmetic.
Memory and synchronization belong to a `batch`, of which there are two kinds: `thread_batch` supports our
instructions through the scalar engine's models, and `barrier_batch` is faster for kernels that need none.
"""

import math
import sys
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from numba_hopper.limits import WARP_SIZE
from numba_hopper.sim.core.threads import Cluster, Launch, Thread
from numba_hopper.sim.core.trace import get_trace
from numba_hopper.sim.memory.global_memory import GlobalMemory
from numba_hopper.sim.vectorized.barrier_batch import BarrierBatch
from numba_hopper.sim.vectorized.batch import get_block_stride
from numba_hopper.sim.vectorized.interpreter import Interpreter
from numba_hopper.sim.vectorized.lanes import FallbackRequired, TooFewLanes
from numba_hopper.sim.vectorized.scheduler import RequestScheduler
from numba_hopper.sim.vectorized.stamps import Arguments
from numba_hopper.sim.vectorized.thread_batch import ThreadBatch

__all__ = ["FallbackRequired", "is_applicable", "run_blocks", "run_clusters"]

_BARRIER_BATCH_WIDTH = 4096
_THREAD_BATCH_WIDTH = 2048  # at most 64 blocks, which are all resident on a GPU too
_MIN_THREAD_BATCH_WIDTH = 2 * WARP_SIZE  # for a single warp, the scalar engine is faster


def _is_traced() -> bool:
    """Return whether a debugger or a coverage tool expects to see the kernel's own lines run."""
    return bool(sys.gettrace() or any(map(sys.monitoring.get_tool, range(6))))


def is_applicable(launch: Launch) -> bool:
    """Return whether the engine may run `launch`."""
    thread_count = math.prod(launch.grid) * math.prod(launch.block)
    return thread_count >= WARP_SIZE and not (launch.config.seed or get_trace(launch) or _is_traced())


def run_blocks(launch: Launch, kernel: FunctionType, args: Sequence[Any]) -> int:
    """Run the blocks in order, in `BarrierBatch`es, until one fails. Return how many completed."""
    if launch.config.cluster or launch.config.programmatic:
        return 0
    block_count, done, arguments = math.prod(launch.grid), 0, Arguments()
    while done < block_count:
        count = min(
            _BARRIER_BATCH_WIDTH // get_block_stride(launch, has_warpgroups=False), block_count - done
        )
        try:
            Interpreter(BarrierBatch(launch, arguments, done, count)).run(kernel, args)
        except Exception as error:  # for an error in the kernel, the scalar engine raises it again
            if type(error) is TooFewLanes and not done:
                raise
            arguments.export_history(launch.get_state(GlobalMemory).shadow)
            break
        arguments.commit()
        done += count
    return done


def run_clusters(
    launch: Launch,
    kernel: FunctionType,
    args: Sequence[Any],
    exit_thread: Callable[[Thread], None],
    retire_clusters: Callable[[], object],
) -> None:
    """Run all the clusters in `ThreadBatch`es, or none if the grid is tiny.

    After `FallbackRequired`, the caller must roll back global memory.
    """
    if math.prod(launch.grid) * math.prod(launch.block) < _MIN_THREAD_BATCH_WIDTH:
        return
    launch.scheduler = RequestScheduler()
    cluster_width = get_block_stride(launch, has_warpgroups=True) * math.prod(launch.cluster)
    count = max(_THREAD_BATCH_WIDTH // cluster_width, 1)
    try:
        while launch.pending_cluster_count:
            for _ in range(min(count, launch.pending_cluster_count)):
                launch.clusters.append(Cluster(launch, launch.pop_pending_cluster()))
            Interpreter(ThreadBatch(launch, exit_thread)).run(kernel, args)
            retire_clusters()
    except Exception as error:
        raise FallbackRequired from error
