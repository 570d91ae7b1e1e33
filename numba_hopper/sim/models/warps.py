"""`elect.sync`, `redux.sync` and `setmaxnreg`."""

import functools
import math
import sys
import warnings
from typing import Any

from numba_hopper import ptx
from numba_hopper.errors import Invalid, PerformanceWarning
from numba_hopper.isa.forms import Form
from numba_hopper.isa.launches import check_warpgroups
from numba_hopper.limits import MAX_ALLOCATED_REGISTERS_PER_THREAD, REGISTERS_PER_SM, WARPGROUP_SIZE
from numba_hopper.sim.core.collectives import Collective, join_collective
from numba_hopper.sim.core.errors import check_launch_rule, iterate_user_frames
from numba_hopper.sim.core.threads import Block, Thread, ThreadGroup
from numba_hopper.sim.hardware.atomics import REDUCTIONS
from numba_hopper.sim.models.operands import ValueOperand
from numba_hopper.sim.models.registry import models
from numba_hopper.sim.numba_internals import get_jit_options


def _elect(collective: Collective) -> int:
    collective.synchronize()
    return min(collective.values)


@models(ptx.elect_sync)
def _elect_sync(thread: Thread, mask: int) -> bool:
    mask &= (
        1 << thread.block.size - thread.warp.first_slot
    ) - 1  # unlike a shuffle, it waits for exited lanes
    collective = join_collective(
        thread, thread.warp, "ptx.elect_sync", None, _elect, mask=mask, requires_all=True
    )
    return bool(collective.result == thread.lane)


@models(ptx.redux_sync)
def _redux_sync(
    thread: Thread, op: str, value: ValueOperand, mask: int, abs: bool, nan: bool
) -> ValueOperand:
    def reduce(collective: Collective) -> Any:
        collective.synchronize()
        values = collective.values.values()
        return math.nan if nan and any(map(math.isnan, values)) else functools.reduce(REDUCTIONS[op], values)

    return join_collective(
        thread, thread.warp, "ptx.redux_sync", math.fabs(value) if abs else value, reduce, mask=mask
    ).result


def _get_register_limit(block: Block) -> int | None:
    options = get_jit_options(block.launch.config.kernel)
    bounds = options.get("launch_bounds")
    if isinstance(bounds, tuple) and len(bounds) > 1:
        threads = bounds[0] + -bounds[0] % WARPGROUP_SIZE
        return int(
            min(REGISTERS_PER_SM // (threads * bounds[1]) // 8 * 8, MAX_ALLOCATED_REGISTERS_PER_THREAD)
        )
    max_registers = options.get("max_registers")
    return max_registers and int(max_registers + -max_registers % 8)


class _RegisterPool:
    """A block's per-thread register count for each warpgroup, and its pending `setmaxnreg` requests.

    ptxas sets the entry count to the smaller of the launch bounds' limit and the largest requested count. The
    simulator therefore infers the entry count as the requests execute.
    """

    def __init__(self, block: Block) -> None:
        self.block = block
        self.limit = _get_register_limit(block) or 0
        self.at_entry = 0
        self.changed: dict[ThreadGroup, int] = {}
        self.requests: dict[ThreadGroup, tuple[int, Collective]] = {}
        self.first_increases: list[int] = []
        if not self.limit:
            frame = next(iterate_user_frames(sys._getframe()))
            message = (
                "'setmaxnreg' ignored on a GPU. Compile with launch_bounds=(threads, 1), the 1 included."
            )
            warnings.warn_explicit(message, PerformanceWarning, frame.f_code.co_filename, frame.f_lineno)

    @property
    def current_counts(self) -> dict[ThreadGroup, int]:
        return {group: self.changed.get(group, self.at_entry) for group in self.block.warpgroups}

    def _check_direction(self, group: ThreadGroup, action: str, n: int) -> None:
        current_count = self.current_counts[group]
        if action == "inc" and group not in self.changed:
            self.first_increases.append(n)
        if (minimum := min(self.first_increases, default=self.at_entry)) < self.at_entry:
            action, n, current_count = "inc", minimum, self.at_entry
        if n < current_count if action == "inc" else n > current_count:
            other = "dec" if action == "inc" else "inc"
            raise Invalid(
                f"setmaxnreg_{action}({n}) starts from {current_count} registers; use setmaxnreg_{other}"
            )

    def request_registers(self, collective: Collective) -> None:
        """Complete a `setmaxnreg` collective, and grant the requests that fit in the pool."""
        action, n = collective.get_uniform_operand("the count")
        self.at_entry = max(self.at_entry, min(n, self.limit))
        self._check_direction(collective.group, action, n)
        collective.defers_wake = True
        self.requests = {collective.group: (n, collective), **self.requests}
        for thread in collective.threads:
            thread.wait_condition = self
        for group, (requested, waiting) in list(self.requests.items()):
            held = self.current_counts
            if sum(held.values()) - held[group] + requested <= self.at_entry * len(held):
                self.changed[group] = requested
                del self.requests[group]
                self.block.launch.scheduler.wake(waiting.threads)

    def describe_blocker(self, thread: Thread) -> str:
        counts = [
            self.requests[group][0] if group in self.requests else held
            for group, held in self.current_counts.items()
        ]
        total = self.at_entry * len(counts)
        return (
            f"setmaxnreg waits for registers: the warpgroups would hold {' + '.join(map(str, counts))} = "
            f"{sum(counts)} per thread, but the block got {len(counts)} x {self.at_entry} = "
            f"{total} at launch; ask "
            f"for {sum(counts) - total} fewer in total, or release more with setmaxnreg_dec"
        )


@models(ptx.setmaxnreg_inc, ptx.setmaxnreg_dec)
def _setmaxnreg(thread: Thread, form: Form, n: int) -> None:
    check_launch_rule(check_warpgroups, "setmaxnreg", thread.launch.block)
    pool = thread.block.get_state(_RegisterPool)
    if pool.limit:
        join_collective(
            thread,
            thread.warpgroup,
            "setmaxnreg",
            (form.opcode.split(".")[1], n),
            pool.request_registers,
            requires_all=True,
        )
