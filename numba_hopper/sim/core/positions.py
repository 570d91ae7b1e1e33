"""Identifying one dynamic instance of an instruction, which the lanes of a warp execute together.

The scalar engine runs the lanes one after another. They would be converged on a GPU if they are at the same
call path, in the same iteration of every enclosing loop. `sys.monitoring` reports the loops' back edges.
"""

import builtins
import contextlib
import dis
import functools
import os
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType

from numba_hopper.errors import Invalid
from numba_hopper.sim.core.errors import iterate_frames
from numba_hopper.sim.core.threads import Thread, current

_SIMULATOR_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_UNRESERVED_TOOL_IDS = (3, 4)


def _is_kernel_frame(frame: FrameType) -> bool:
    return frame.f_builtins is not builtins.__dict__  # translated functions have their own


@functools.lru_cache(maxsize=1024)
def _find_loops(code: CodeType) -> tuple[dict[int, int], dict[int, int]]:
    """Return the first offset of each back edge's loop, and each loop's last offset by its first."""
    line_starts = {line: start for start, _, line in reversed(list(code.co_lines()))}
    headers = {}
    for jump in dis.get_instructions(code):
        if jump.opname.startswith("JUMP_BACKWARD"):
            # Python 3.12 and 3.13 repeat the test of a `while` at its end, and jump from there to its body.
            line = jump.positions.lineno if jump.positions else None
            headers[jump.offset] = min(jump.argval, line_starts[line]) if line else jump.argval
    ends = {header: offset for offset, header in headers.items()}
    for header in sorted(ends, reverse=True):  # an inner loop can follow the outer one's last back edge
        ends[header] = max(end for inner, end in ends.items() if header <= inner <= ends[header])
    return headers, ends


class _Iterations(dict[FrameType, dict[int, int]]):
    """For each frame of a thread, and by the first offset of a loop, the number of back edges taken."""

    def __init__(self, thread: Thread) -> None:
        super().__init__()


@contextlib.contextmanager
def count_loop_iterations() -> Iterator[None]:
    """Track the loops of simulated threads inside a `with` block, for `get_position`."""
    monitoring, launching_thread = sys.monitoring, threading.get_ident()

    def count_jump(code: CodeType, offset: int, target: int) -> object:
        if target > offset or code.co_filename.startswith(_SIMULATOR_DIRECTORY):
            return monitoring.DISABLE
        if _is_kernel_frame(frame := sys._getframe(1)) and threading.get_ident() == launching_thread:
            header = _find_loops(code)[0].get(offset, target)
            counts = current.thread.get_state(_Iterations).setdefault(frame, {})
            for inner in [each for each in counts if each > header]:
                del counts[inner]
            counts[header] = counts.get(header, 0) + 1
        return None

    tool = next((each for each in _UNRESERVED_TOOL_IDS if monitoring.get_tool(each) is None), None)
    if tool is None:
        raise Invalid(f"other tools use the sys.monitoring IDs {_UNRESERVED_TOOL_IDS}; disable one of them")
    monitoring.use_tool_id(tool, "numba_hopper")
    try:
        monitoring.register_callback(tool, monitoring.events.JUMP, count_jump)
        monitoring.set_events(tool, monitoring.events.JUMP)
        yield
    finally:
        monitoring.set_events(tool, 0)
        monitoring.register_callback(tool, monitoring.events.JUMP, None)
        monitoring.free_tool_id(tool)


def get_instruction_offset(code: CodeType, offset: int) -> int:
    """Return the instruction at `offset`. In Python 3.12, a specialized one's `f_lasti` is in its cache."""
    while code.co_code[offset] == dis.opmap["CACHE"]:
        offset -= 2
    return offset


def get_position() -> tuple[object, ...]:
    """Return the running thread's call path, with the iteration of each enclosing loop."""
    iterations = current.thread.get_state(_Iterations)
    position: list[object] = []
    for frame in iterate_frames(sys._getframe(1)):
        if _is_kernel_frame(frame):
            position += id(frame.f_code), get_instruction_offset(frame.f_code, frame.f_lasti)
            if counts := iterations.get(frame):
                ends = _find_loops(frame.f_code)[1]
                position += (item for item in counts.items() if frame.f_lasti <= ends.get(item[0], -1))
    return tuple(position)
