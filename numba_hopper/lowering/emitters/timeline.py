"""Lowering timeline marks: to a store of `%globaltimer` while recording, and otherwise to nothing."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from numba.cuda import cgutils, types

from numba_hopper.errors import Invalid
from numba_hopper.lang import timeline
from numba_hopper.lowering.calls import Call, Plan, register_planner
from numba_hopper.lowering.emitters.values import I32, I64, Emitter, LlvmValue, Values
from numba_hopper.lowering.numba_internals import (
    is_compiling_kernel,
    nvvmutils,
)

MAX_WARPS = 32  # per block

# The active lanes first take the maximum of their mark counts, which differ after divergent marks.
_MARK_PTX = """{
.reg .b32 lanes, count; .reg .b64 now, slot; .reg .pred fits;
activemask.b32 lanes; redux.sync.max.u32 count, $1, lanes;
mov.u64 now, %globaltimer;
mad.wide.u32 slot, count, 16, $2; setp.lt.u32 fits, count, $3;
@fits st.global.v2.b64 [slot], {$4, now};
add.u32 $0, count, 1;
}""".replace("\n", " ")


class TraceBuffer(NamedTuple):
    """Zeroed GPU memory of `blocks` x 32 warps x `capacity` pairs of uint64: a mark's number and time.

    Mark number `n` is `marks[n - 1]`: the primitive's name and the mark's name. Compiling appends to `marks`.
    """

    address: int
    blocks: int
    capacity: int
    marks: list[tuple[str, str]]


_TRACE_BUFFER: ContextVar[TraceBuffer | None] = ContextVar("trace_buffer", default=None)


@contextlib.contextmanager
def record_marks(buffer: TraceBuffer) -> Iterator[None]:
    """Make the kernels that are compiled in this context write their marks to `buffer`."""
    token = _TRACE_BUFFER.set(buffer)
    try:
        yield
    finally:
        _TRACE_BUFFER.reset(token)


def is_recording() -> bool:
    """Whether a kernel that compiles now writes its marks."""
    return _TRACE_BUFFER.get() is not None


def _plan(call: Call) -> Plan:
    mark = call.callee.__name__, timeline.check_name(call.get_constant_argument("name")) if call.types else ""

    def emit(emitter: Emitter, values: Values) -> None:
        if not is_compiling_kernel():
            raise Invalid(
                "a plain device function cannot contain timeline marks; make it an @nh.device_function"
            )
        if buffer := _TRACE_BUFFER.get():
            buffer.marks.append(mark)
            _emit_mark(emitter, buffer)

    return Plan(types.none, emit)


for _primitive in (timeline.role, timeline.begin, timeline.end):
    register_planner(_primitive)(_plan)


def _emit_linear_index(emitter: Emitter, index: str, size: str) -> LlvmValue:
    linear_index = I64(0)
    for axis in "zyx":
        coordinate, extent = (
            emitter.builder.zext(nvvmutils.call_sreg(emitter.builder, f"{name}.{axis}"), I64)
            for name in (index, size)
        )
        linear_index = emitter.builder.add(emitter.builder.mul(linear_index, extent), coordinate)
    return linear_index


def _emit_mark(emitter: Emitter, buffer: TraceBuffer) -> None:
    builder = emitter.builder
    if not hasattr(builder, "mark_count"):
        builder.mark_count = cgutils.alloca_once(builder, I32)  # zero at the kernel's entry
    block, warp = (
        _emit_linear_index(emitter, "ctaid", "nctaid"),
        builder.lshr(_emit_linear_index(emitter, "tid", "ntid"), I64(5)),
    )
    track = builder.add(builder.mul(block, I64(MAX_WARPS)), warp)
    track_address = builder.add(builder.mul(track, I64(16 * buffer.capacity)), I64(buffer.address))
    capacity = builder.select(
        builder.icmp_unsigned("<", block, I64(buffer.blocks)), I32(buffer.capacity), I32(0)
    )
    inputs = [builder.load(builder.mark_count), track_address, capacity, I64(len(buffer.marks))]
    builder.store(emitter.emit_asm(I32, _MARK_PTX, ["=r", "r", "l", "r", "l"], inputs), builder.mark_count)
