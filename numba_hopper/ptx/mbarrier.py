"""mbarriers: barriers in shared memory with an arrival count and a transaction count (tx-count).

An mbarrier is one `uint64`. A phase completes when its pending arrivals and its transaction count, in bytes,
are both zero. The parity then flips and the next phase starts.

`phase_type="conditional"` waits for a phase that advances only when no operation of the primary phase has
reported a failure. With `layout="v0"`, or this library's copies, which report nothing, the two are equal.
"""

from typing import Annotated, Any, Literal

from numba_hopper.isa.declarations import instruction
from numba_hopper.isa.forms import Asm, Operand, asm, result, suffix, trailing
from numba_hopper.isa.kinds import Value, check_legal_value
from numba_hopper.isa.scalars import pred, s32, u32, u64
from numba_hopper.isa.value_types import Integer
from numba_hopper.limits import MBARRIER_LIMIT, MBARRIER_V1_LIMIT
from numba_hopper.ptx.operands import U32, U64, AnyBarrier, Barrier

type Count = Annotated[Any, Value(u32, range(1, MBARRIER_LIMIT))]
type Bytes = Annotated[Any, Value(u32, range(MBARRIER_LIMIT))]
type Parity = Annotated[Any, Value(u32, range(2))]
type Release = Literal["release", "relaxed"]
type Acquire = Literal["acquire", "relaxed"]
type Scope = Literal["cta", "cluster"]
type Layout = Literal["v0", "v1"]
type PhaseType = Literal[None, "primary", "conditional"]
type ArriveScope = Literal[None, "cta", "cluster"]


def _get_isa(sem: str) -> str:
    return "8.6" if sem == "relaxed" else ""


def _make_arrive(name: str, bar: Operand, amount: Operand | None, sem: str, scope: str | None) -> Asm:
    state = None if bar.space == "remote" else result("state", u64)
    scope = scope or ("cta" if state else "cluster")
    text = f"mbarrier.{name}.{sem}.{scope}{bar.ss}.b64 {state or '_'}, [{bar}]{trailing(amount)}"
    return asm(text, state, isa=_get_isa(sem))


def _make_wait(
    name: str,
    bar: Operand,
    phase: Operand,
    sem: str,
    scope: str,
    hint: Operand | None = None,
    retry: bool = False,
    phase_type: str | None = None,
) -> Asm:
    done = result("done", pred)
    name += suffix(f"phase_type::{phase_type}", phase_type)
    text = f"mbarrier.{name}.{sem}.{scope}.shared::cta.b64 {done}, [{bar}], {phase}{trailing(hint)}"
    return asm(text, done, retry=retry, isa="9.3" if phase_type else _get_isa(sem))


@instruction("7.8")
def mbarrier_init(bar: Barrier, count: Count, *, layout: Literal[None] | Layout = None) -> None:
    """Initialize an mbarrier whose phases each expect `count` arrivals.

    Before other threads use it, synchronize the block. For remote blocks, call `fence_mbarrier_init` and then
    synchronize the cluster. The default `layout` is "v0"; "v1" has room for reports, and a `count` up to 511.
    """
    if layout == "v1" and count.constant:
        check_legal_value("count", count.constant, range(1, MBARRIER_V1_LIMIT))
    opcode = f"mbarrier.init{suffix(f'layout::{layout}', layout)}.shared::cta.b64"
    return asm(f"{opcode} [{bar}], {count}", isa="9.3" if layout else "")


@instruction("9.3")
def mbarrier_check_layout(bar: Barrier, layout: Layout) -> bool:
    """Return whether an mbarrier was initialized with `layout`."""
    matches = result("matches", pred)
    return asm(f"mbarrier.check_layout.layout::{layout}.shared::cta.b64 {matches}, [{bar}]", matches)


@instruction("7.8")
def mbarrier_inval(bar: Barrier) -> None:
    """Invalidate an mbarrier, so that its memory can be reused or initialized again."""
    return asm(f"mbarrier.inval.shared::cta.b64 [{bar}]")


@instruction("8.0")
def mbarrier_arrive(
    bar: AnyBarrier, count: Count = 1, *, sem: Release = "release", scope: ArriveScope = None
) -> Integer:
    """Arrive `count` times. Return the state token for a local mbarrier, and nothing for a remote one.

    The default scope is "cta" for a local mbarrier and "cluster" for a remote one. Cluster scope makes
    earlier writes visible to the remote block, at the cost of a full memory barrier. `scope="cta"` is
    sufficient to signal to a remote block that reads have completed.
    """
    return _make_arrive("arrive", bar, None if count.constant == 1 else count, sem, scope)


@instruction("8.0")
def mbarrier_arrive_expect_tx(
    bar: AnyBarrier, nbytes: Bytes, *, sem: Release = "release", scope: ArriveScope = None
) -> Integer:
    """Add `nbytes` to the transaction count, and arrive once. Otherwise as `mbarrier_arrive`."""
    return _make_arrive("arrive.expect_tx", bar, nbytes, sem, scope)


@instruction("8.0")
def mbarrier_arrive_no_complete(bar: Barrier, count: Count = 1) -> Integer:
    """Arrive `count` times without completing the phase. Return a token for `mbarrier_pending_count`."""
    return _make_arrive("arrive.noComplete", bar, count, "release", "cta")


@instruction("8.0")
def mbarrier_arrive_drop(
    bar: AnyBarrier, count: Count = 1, *, sem: Release = "release", scope: ArriveScope = None
) -> Integer:
    """As `mbarrier_arrive`, and reduce the expected arrivals of every later phase by `count`."""
    return _make_arrive("arrive_drop", bar, None if count.constant == 1 else count, sem, scope)


@instruction("8.0")
def mbarrier_arrive_drop_expect_tx(
    bar: AnyBarrier, nbytes: Bytes, *, sem: Release = "release", scope: ArriveScope = None
) -> Integer:
    """As `mbarrier_arrive_expect_tx`, and reduce the expected arrivals of every later phase by one."""
    return _make_arrive("arrive_drop.expect_tx", bar, nbytes, sem, scope)


@instruction("8.0")
def mbarrier_arrive_drop_no_complete(bar: Barrier, count: Count = 1) -> Integer:
    """As `mbarrier_arrive_no_complete`, and reduce the expected arrivals of later phases by `count`."""
    return _make_arrive("arrive_drop.noComplete", bar, count, "release", "cta")


@instruction("8.0")
def mbarrier_expect_tx(bar: AnyBarrier, nbytes: Bytes, *, scope: Scope = "cluster") -> None:
    """Add `nbytes` to the transaction count, without arriving."""
    return asm(f"mbarrier.expect_tx.relaxed.{scope}{bar.ss}.b64 [{bar}], {nbytes}")


@instruction("8.0")
def mbarrier_complete_tx(bar: AnyBarrier, nbytes: Bytes, *, scope: Scope = "cluster") -> None:
    """Subtract `nbytes` from the transaction count, as a completed copy does. It orders no memory."""
    return asm(f"mbarrier.complete_tx.relaxed.{scope}{bar.ss}.b64 [{bar}], {nbytes}")


@instruction("7.0")
def mbarrier_pending_count(state: U64) -> int:
    """Return the pending arrival count just before the `no_complete` arrival that returned `state`."""
    count = result("count", s32)
    return asm(f"mbarrier.pending_count.b64 {count}, {state}", count, pure=True)


@instruction("8.0")
def mbarrier_test_wait(
    bar: Barrier, state: U64, *, sem: Acquire = "acquire", scope: Scope = "cluster"
) -> bool:
    """Return whether the phase in which an arrival returned `state` has completed. It does not block."""
    return _make_wait("test_wait", bar, state, sem, scope)


@instruction("8.0")
def mbarrier_test_wait_parity(
    bar: Barrier,
    parity: Parity,
    *,
    sem: Acquire = "acquire",
    scope: Scope = "cluster",
    phase_type: PhaseType = None,
) -> bool:
    """Return whether the phase with `parity` has completed. It does not block."""
    return _make_wait("test_wait.parity", bar, parity, sem, scope, phase_type=phase_type)


@instruction("8.0")
def mbarrier_try_wait(
    bar: Barrier, state: U64, suspend_ns: U32 = None, *, sem: Acquire = "acquire", scope: Scope = "cluster"
) -> bool:
    """As `mbarrier_test_wait`, but may suspend the thread up to a timeout, which `suspend_ns` hints."""
    return _make_wait("try_wait", bar, state, sem, scope, suspend_ns)


@instruction("8.0")
def mbarrier_try_wait_parity(
    bar: Barrier,
    parity: Parity,
    suspend_ns: U32 = None,
    *,
    sem: Acquire = "acquire",
    scope: Scope = "cluster",
    phase_type: PhaseType = None,
) -> bool:
    """As `mbarrier_test_wait_parity`, but may suspend the thread up to a timeout, as `mbarrier_try_wait`."""
    return _make_wait("try_wait.parity", bar, parity, sem, scope, suspend_ns, phase_type=phase_type)


@instruction("8.0")
def mbarrier_wait(bar: Barrier, state: U64, *, sem: Acquire = "acquire", scope: Scope = "cluster") -> None:
    """Block until the phase in which an arrival returned `state` has completed."""
    return _make_wait("try_wait", bar, state, sem, scope, retry=True)


@instruction("8.0")
def mbarrier_wait_parity(
    bar: Barrier,
    parity: Parity,
    *,
    sem: Acquire = "acquire",
    scope: Scope = "cluster",
    phase_type: PhaseType = None,
) -> None:
    """Block until the phase with `parity` has completed: 0 for the first, 1 for the second, and so on.

    On a newly initialized mbarrier, a wait for parity 1 returns immediately. Cluster scope also acquires what
    remote blocks wrote before they arrived, and invalidates the L1 cache; `scope="cta"` is sufficient for
    copies and local arrivals.
    """
    return _make_wait("try_wait.parity", bar, parity, sem, scope, retry=True, phase_type=phase_type)
