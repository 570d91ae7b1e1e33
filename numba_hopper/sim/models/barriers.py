"""The hardware barriers of a block and of a cluster."""

import sys
from typing import Any

from numba_hopper import ptx
from numba_hopper.errors import Invalid, Line
from numba_hopper.sim.core.collectives import Collective, join_collective
from numba_hopper.sim.core.errors import iterate_user_frames
from numba_hopper.sim.core.formatting import format_ranges
from numba_hopper.sim.core.threads import Thread
from numba_hopper.sim.hardware.barriers import ClusterBarrier, sync_named_barrier
from numba_hopper.sim.models.registry import models


def _check_same_call_path(collective: Collective) -> None:
    lanes: dict[tuple[Line, ...], list[int]] = {}
    for lane, path in sorted(collective.values.items()):
        lanes.setdefault(path, []).append(lane)
    if len(lanes) > 1:
        (path, first), (other_path, second), *_ = lanes.items()
        line, other = next(pair for pair in zip(path, other_path, strict=False) if pair[0] != pair[1])
        raise Invalid(
            f"aligned=True asserts that the whole warp executes the same instruction, but it is reached from "
            f"line {line.number} in {format_ranges('lane', first)}, and from line {other.number} in "
            f"{format_ranges('lane', second)}; move it out of the divergent branch, or drop aligned=True"
        )


def _check_convergence(thread: Thread, aligned: bool) -> None:
    """If `aligned`, check that every lane that has not exited gets here through the same lines."""
    if aligned:
        frames = iterate_user_frames(sys._getframe())
        path = tuple(Line(frame.f_code.co_filename, frame.f_lineno) for frame in frames)
        join_collective(thread, thread.warp, "a barrier with aligned=True", path, _check_same_call_path)


@models(ptx.bar_sync)
def _sync(thread: Thread, id: int, threads: int, aligned: bool) -> None:
    _check_convergence(thread, aligned)
    sync_named_barrier(thread, id, threads)


@models(ptx.bar_arrive)
def _arrive(thread: Thread, id: int, threads: int, aligned: bool) -> None:
    _check_convergence(thread, aligned)
    sync_named_barrier(thread, id, threads, waits=False)


@models(ptx.bar_red)
def _reduce(thread: Thread, op: str, id: int, threads: int, vote: bool, aligned: bool) -> Any:
    _check_convergence(thread, aligned)
    votes = sync_named_barrier(thread, id, threads, vote=vote)
    return sum(votes) if op == "popc" else all(votes) if op == "and" else any(votes)


@models(ptx.barrier_cluster_arrive)
def _cluster_arrive(thread: Thread, sem: str, aligned: bool) -> None:
    _check_convergence(thread, aligned)
    thread.block.cluster.get_state(ClusterBarrier).arrive(thread, sem == "release")


@models(ptx.barrier_cluster_wait)
def _cluster_wait(thread: Thread, aligned: bool) -> None:
    _check_convergence(thread, aligned)
    thread.block.cluster.get_state(ClusterBarrier).wait(thread)
