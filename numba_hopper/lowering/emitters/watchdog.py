"""With `NUMBA_HOPPER_DEBUG=1`, an mbarrier wait that times out on the GPU prints its line and traps."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

from llvmlite import ir
from numba.cuda import cgutils, types

from numba_hopper.errors import Line
from numba_hopper.isa.forms import Form
from numba_hopper.lowering.emitters.values import I8, I32, I64, Emitter, LlvmValue, TypedValue
from numba_hopper.lowering.numba_internals import (
    nvvmutils,
)
from numba_hopper.lowering.source_location import find_user_line

REPORT_AFTER_NS = 2 * 10**9
TRAP_AFTER_NS = 3 * 10**9  # later, so that the other blocked lines report first

_REPORT = (
    "numba_hopper: block (%d, %d, %d), thread (%d, %d, %d) is stuck on the mbarrier at shared "
    "address 0x%x, waiting for phase %d\n%s\n"
)


def is_enabled() -> bool:
    """Whether kernels that are compiled now get the timeout."""
    return os.environ.get("NUMBA_HOPPER_DEBUG", "0") not in ("", "0")


def emit_guarded_wait(
    emitter: Emitter, form: Form, given: Mapping[str, TypedValue], attempt: Callable[[], LlvmValue]
) -> LlvmValue:
    """Emit a loop that repeats `attempt` until it succeeds or times out."""
    builder = emitter.builder
    line = find_user_line() or Line("?", 0)
    start = _read_timer(emitter)
    retry, waiting, done = (builder.append_basic_block(name) for name in ("retry", "waiting", "done"))
    builder.branch(retry)
    builder.position_at_end(retry)
    builder.cbranch(attempt(), done, waiting)
    builder.position_at_end(waiting)
    elapsed = builder.sub(_read_timer(emitter), start)
    with builder.if_then(builder.icmp_signed(">", elapsed, I64(REPORT_AFTER_NS))):
        _report_once(emitter, line, *(given[name] for name in form.inputs))
    with builder.if_then(builder.icmp_signed(">", elapsed, I64(TRAP_AFTER_NS))):
        _trap_once(emitter, line)
    builder.branch(retry)
    builder.position_at_end(done)
    return emitter.context.get_dummy_value()


def _read_timer(emitter: Emitter) -> LlvmValue:
    return emitter.emit_asm(I64, "mov.u64 $0, %globaltimer;", ["=l"], [])


def _if_first_thread(emitter: Emitter) -> AbstractContextManager[None]:
    """Return a context for code that only the first thread to reach it executes."""
    builder = emitter.builder
    taken = emitter.add_global(I32, "stuck")
    taken.initializer, taken.linkage = I32(0), "internal"
    return builder.if_then(
        builder.icmp_signed("==", builder.atomic_rmw("xchg", taken, I32(1), "monotonic"), I32(0))
    )


def _emit_string(emitter: Emitter, text: str) -> LlvmValue:
    return emitter.context.insert_string_const_addrspace(emitter.builder, text)


def _report_once(emitter: Emitter, line: Line, bar: TypedValue, phase: TypedValue) -> None:
    builder = emitter.builder
    with _if_first_thread(emitter):
        coordinates = [
            nvvmutils.call_sreg(builder, f"{register}.{axis}")
            for register in ("ctaid", "tid")
            for axis in "xyz"
        ]
        address = builder.and_(emitter.convert_space(emitter.get_pointer(bar), "shared").value, I32(0xFFFFFF))
        values = [*coordinates, address, emitter.cast(phase, types.int32), _emit_string(emitter, str(line))]
        buffer = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, values))
        builder.call(
            nvvmutils.declare_vprint(builder.module),
            [_emit_string(emitter, _REPORT), builder.bitcast(buffer, I8.as_pointer())],
        )


def _trap_once(emitter: Emitter, line: Line) -> None:
    """Fail an assertion: unlike a bare trap, it flushes what the kernel printed."""
    text = I8.as_pointer()
    signature = ir.FunctionType(ir.VoidType(), [text, text, I32, text, I64])
    fail = cgutils.get_or_insert_function(emitter.builder.module, signature, "__assertfail")
    with _if_first_thread(emitter):
        emitter.builder.call(
            fail,
            [
                _emit_string(emitter, "the wait ends"),
                _emit_string(emitter, line.file),
                I32(line.number),
                _emit_string(emitter, line.text),
                I64(1),
            ],
        )
    emitter.emit_asm(ir.VoidType(), "nanosleep.u32 1000000;", [], [])
