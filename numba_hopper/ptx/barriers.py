"""Named barriers of a block, and the barrier of a thread block cluster."""

from typing import Annotated, Any, Literal

from numba_hopper.isa.declarations import instruction
from numba_hopper.isa.forms import asm, result, suffix
from numba_hopper.isa.kinds import Value
from numba_hopper.isa.scalars import pred, s32, u32
from numba_hopper.isa.value_types import Number
from numba_hopper.limits import MAX_THREADS_PER_BLOCK, NAMED_BARRIER_COUNT, WARP_SIZE
from numba_hopper.ptx.operands import Predicate

type BarrierId = Annotated[Any, Value(u32, range(NAMED_BARRIER_COUNT))]
type Threads = Annotated[Any, Value(u32, range(WARP_SIZE, MAX_THREADS_PER_BLOCK + 1, WARP_SIZE))]


@instruction("7.8")
def bar_sync(id: BarrierId, threads: Threads, *, aligned: bool = False) -> None:
    """Arrive at named barrier `id`, and wait until `threads` threads, a multiple of 32, have arrived.

    `cuda.syncthreads` uses barrier 0, and `warps.warpgroup()` 8 to 15. `aligned=True` asserts that the warp
    is converged, and saves an instruction.
    """
    return asm(f"barrier.cta.sync{suffix('aligned', aligned)} {id}, {threads}")


@instruction("7.8")
def bar_arrive(id: BarrierId, threads: Threads, *, aligned: bool = False) -> None:
    """Arrive at named barrier `id`, which has `threads` participants, without waiting."""
    return asm(f"barrier.cta.arrive{suffix('aligned', aligned)} {id}, {threads}")


@instruction("7.8")
def bar_red(
    op: Literal["popc", "and", "or"],
    id: BarrierId,
    threads: Threads,
    vote: Predicate,
    *,
    aligned: bool = False,
) -> Number:
    """As `bar_sync`, and return the count ("popc"), conjunction or disjunction of the threads' `vote`."""
    total = result("total", s32 if op == "popc" else pred)
    opcode = f"barrier.cta.red.{op}{suffix('aligned', aligned)}.{'u32' if op == 'popc' else 'pred'}"
    return asm(f"{opcode} {total}, {id}, {threads}, {vote}", total)


@instruction("8.0")
def barrier_cluster_arrive(*, sem: Literal["release", "relaxed"] = "release", aligned: bool = False) -> None:
    """Arrive at the barrier of all the cluster's threads.

    "release" makes earlier writes visible, at the cost of a full memory barrier. "relaxed" is sufficient to
    signal that the block has started and, after `fence_mbarrier_init`, that its mbarriers are initialized.
    """
    return asm(f"barrier.cluster.arrive.{sem}{suffix('aligned', aligned)}")


@instruction("8.0")
def barrier_cluster_wait(*, aligned: bool = False) -> None:
    """Wait until every thread of the cluster has arrived or exited."""
    return asm(f"barrier.cluster.wait.acquire{suffix('aligned', aligned)}")
