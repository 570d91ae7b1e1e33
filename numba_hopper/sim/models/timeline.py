"""Timeline marks."""

from numba_hopper.lang import timeline
from numba_hopper.sim.core.threads import current
from numba_hopper.sim.core.trace import get_trace
from numba_hopper.sim.models.operands import check_compiler_rule
from numba_hopper.sim.models.registry import implements


def _mark(action: str, name: object = "") -> None:
    thread = current.thread
    text = check_compiler_rule(timeline.check_name, name)
    if trace := get_trace(thread.launch):
        trace.mark(thread, action, text)


implements(timeline.role)(lambda name: _mark("role", name))
implements(timeline.begin)(lambda name: _mark("begin", name))
implements(timeline.end)(lambda: _mark("end"))
