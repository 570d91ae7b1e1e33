"""mbarrier instructions."""

from typing import Any

from numba_hopper import ptx
from numba_hopper.errors import Invalid
from numba_hopper.isa.forms import Form
from numba_hopper.isa.kinds import check_legal_value
from numba_hopper.limits import MBARRIER_V1_LIMIT
from numba_hopper.sim.core.errors import get_current_site
from numba_hopper.sim.core.threads import Thread
from numba_hopper.sim.hardware.mbarriers import MBarrier, MBarrierTable, get_mbarrier
from numba_hopper.sim.memory.arrays import Pointer
from numba_hopper.sim.memory.buffers import record_external_access
from numba_hopper.sim.models.registry import models
from numba_hopper.sim.sanitizer import race_reports
from numba_hopper.sim.sanitizer.accesses import AGENT, EPOCH, MBARRIER_OBJECT, WRITE, get_access_line
from numba_hopper.sim.sanitizer.global_shadow import ExitedBlock


@models(ptx.mbarrier_init)
def _init(thread: Thread, bar: Pointer, count: int, layout: str | None) -> None:
    if layout == "v1":
        check_legal_value("count", count, range(1, MBARRIER_V1_LIMIT))
    barriers, site = thread.block.get_state(MBarrierTable), get_current_site()
    if old := barriers.get(bar.addr):
        raise Invalid(
            f"{old.get_name()} was already initialized, by {old.init[AGENT]} on line "
            f"{get_access_line(old.init).number}; "
            "initialize it in one thread only, and call ptx.mbarrier_inval before doing so again"
        )
    bar.write(0)
    barriers[bar.addr] = MBarrier(bar, count, (thread, thread.epoch, WRITE, *site))
    barriers[bar.addr].layout = layout or "v0"
    bar.buffer.shadow.overwrite(bar.addr, 8, (ExitedBlock("an mbarrier"), 1, MBARRIER_OBJECT, *site))


@models(ptx.mbarrier_inval)
def _inval(thread: Thread, bar: Pointer) -> None:
    barrier = get_mbarrier(bar)
    access = barrier.record_use(thread)
    for use in filter(None, (*barrier.users.values(), barrier.last.last_copy, barrier.phase.last_copy)):
        if not thread.is_ordered_after(use[AGENT], use[EPOCH]):
            hint = "Order every use before the invalidation, with cuda.syncthreads() or cluster.sync()."
            raise race_reports.make_race_error(
                f"data race on {barrier.get_name()}", use, "uses it", access, "invalidates it", hint
            )
    del thread.block.get_state(MBarrierTable)[bar.addr]
    bar.buffer.shadow.overwrite(bar.addr, 8, access)


def _use_mbarrier(thread: Thread, bar: Pointer) -> MBarrier:
    barrier = get_mbarrier(bar)
    barrier.record_use(thread)
    return barrier


@models(ptx.mbarrier_check_layout)
def _check_layout(thread: Thread, bar: Pointer, layout: str) -> bool:
    return _use_mbarrier(thread, bar).layout == layout


def _arrive_on(thread: Thread, barrier: MBarrier, form: Form, count: int, sem: str, scope: str | None) -> int:
    if "arrive_drop" in form.opcode:
        barrier.arrivals -= count
    return barrier.arrive(thread, count, sem, scope or ("cta" if form.returns else "cluster"))


@models(ptx.mbarrier_arrive, ptx.mbarrier_arrive_drop)
def _arrive(thread: Thread, form: Form, bar: Pointer, count: int, sem: str, scope: str | None) -> int:
    return _arrive_on(thread, _use_mbarrier(thread, bar), form, count, sem, scope)


@models(ptx.mbarrier_arrive_expect_tx, ptx.mbarrier_arrive_drop_expect_tx)
def _arrive_expect_tx(
    thread: Thread, form: Form, bar: Pointer, nbytes: int, sem: str, scope: str | None
) -> int:
    barrier = _use_mbarrier(thread, bar)
    if barrier.phase.pending:
        barrier.expect_tx(nbytes)
    return _arrive_on(thread, barrier, form, 1, sem, scope)


@models(ptx.mbarrier_arrive_no_complete, ptx.mbarrier_arrive_drop_no_complete)
def _arrive_no_complete(thread: Thread, form: Form, bar: Pointer, count: int) -> int:
    barrier = _use_mbarrier(thread, bar)
    if barrier.phase.pending == count and barrier.phase.expected_bytes == barrier.phase.completed_bytes:
        raise Invalid(
            f"this would complete a phase of {barrier.get_name()}: {barrier.describe_phase()}; "
            "use ptx.mbarrier_arrive"
        )
    return _arrive_on(thread, barrier, form, count, "release", "cta")


def _begin_transaction_update(thread: Thread, bar: Pointer) -> MBarrier:
    barrier = _use_mbarrier(thread, bar)
    if barrier.block is not thread.block:
        record_external_access(barrier.buffer, barrier.users[thread])
    barrier.phase.cta_join.add((thread,), release=False)
    thread.launch.scheduler.progress += 1
    return barrier


@models(ptx.mbarrier_expect_tx, ignoring="scope")
def _expect_tx(thread: Thread, bar: Pointer, nbytes: int) -> None:
    _begin_transaction_update(thread, bar).expect_tx(nbytes)


@models(ptx.mbarrier_complete_tx, ignoring="scope")
def _complete_tx(thread: Thread, bar: Pointer, nbytes: int) -> None:
    _begin_transaction_update(thread, bar).complete_tx(nbytes)


@models(ptx.mbarrier_pending_count)
def _pending_count(thread: Thread, state: int) -> int:
    return state & 0xFFFFFFFF


@models(
    ptx.mbarrier_test_wait_parity,
    ptx.mbarrier_try_wait_parity,
    ptx.mbarrier_wait_parity,
    ignoring="suspend_ns phase_type",  # no modelled operation reports, so both phase types are equal
)
def _wait_parity(thread: Thread, form: Form, bar: Pointer, parity: int, sem: str, scope: str) -> Any:
    return _wait(thread, form, get_mbarrier(bar), parity, sem, scope, by_parity=True)


@models(ptx.mbarrier_test_wait, ptx.mbarrier_try_wait, ptx.mbarrier_wait, ignoring="suspend_ns")
def _wait_state(thread: Thread, form: Form, bar: Pointer, state: int, sem: str, scope: str) -> Any:
    barrier, number = get_mbarrier(bar), state >> 32
    if not 0 <= barrier.phase.number - number <= 1:
        raise Invalid(
            f"the state is from phase {number}, but {barrier.get_name()} is in phase {barrier.phase.number}; "
            "only the current phase and the one before can be waited for"
        )
    return _wait(thread, form, barrier, number & 1, sem, scope, by_parity=False)


def _wait(
    thread: Thread, form: Form, barrier: MBarrier, parity: int, sem: str, scope: str, by_parity: bool
) -> bool:
    access = barrier.record_use(thread)
    is_blocking = "try_wait" in form.text
    if barrier.is_phase_complete(parity):
        before, phase = barrier.second_last, barrier.last
        if is_blocking:
            if thread in phase.waits:
                phase.repeated[thread] = access
            phase.waits[thread] = access
    elif form.retry:
        before, phase = barrier.wait_for_phase(thread, access)
    else:
        thread.launch.scheduler.poll(barrier)
        return False
    if is_blocking and by_parity:
        barrier.check_unambiguous(thread, before, access)
    barrier.acquire_phase(thread, phase, sem, scope)
    return True
