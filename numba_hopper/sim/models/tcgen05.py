"""Tensor memory allocation, loads, stores, copies and their synchronization."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from numba_hopper import ptx
from numba_hopper.errors import Invalid
from numba_hopper.isa.forms import Form
from numba_hopper.layout import tensor_memory
from numba_hopper.layout.descriptors import TCGEN05_VERSION, Descriptor
from numba_hopper.limits import MAX_CLUSTER_SIZE
from numba_hopper.sim.core.collectives import Collective, join_collective
from numba_hopper.sim.core.errors import Unmodelled, get_current_site
from numba_hopper.sim.core.numbers import UInt32
from numba_hopper.sim.core.threads import Block, Thread
from numba_hopper.sim.hardware.async_queues import arrive_on_completion
from numba_hopper.sim.hardware.tensor_memory import (
    FenceState,
    TensorMemory,
    get_cta_group,
    make_load_queue,
    make_mma_queue,
    make_store_queue,
)
from numba_hopper.sim.memory.arrays import Pointer
from numba_hopper.sim.memory.buffers import InFlight, get_access_context
from numba_hopper.sim.models.registry import models
from numba_hopper.sim.models.wgmma import get_matrix_chunks, read_matrix
from numba_hopper.sim.sanitizer.accesses import AGENT, CODE, EPOCH, MODE, Access, AccessMode, Action


def _check_uniform_and_sync(collective: Collective) -> None:
    collective.get_uniform_operand("every operand")
    collective.synchronize(memory=True)


@models(ptx.tcgen05_alloc)
def _alloc(thread: Thread, slot: Pointer, columns: int, cta_group: int) -> None:
    get_cta_group(thread, cta_group)
    join_collective(
        thread,
        thread.warp,
        "ptx.tcgen05_alloc",
        (slot.addr, columns),
        _check_uniform_and_sync,
        requires_all=True,
    )
    if thread.lane == 0:
        slot.view(UInt32).write(thread.block.get_state(TensorMemory).allocate(thread, columns))
    join_collective(
        thread, thread.warp, "ptx.tcgen05_alloc", None, _check_uniform_and_sync, requires_all=True
    )


@models(ptx.tcgen05_dealloc)
def _dealloc(thread: Thread, taddr: int, columns: int, cta_group: int) -> None:
    get_cta_group(thread, cta_group)
    join_collective(
        thread,
        thread.warp,
        "ptx.tcgen05_dealloc",
        (taddr, columns),
        _check_uniform_and_sync,
        requires_all=True,
    )
    if thread.lane == 0:
        thread.block.get_state(TensorMemory).free(thread, taddr, columns)
    join_collective(
        thread, thread.warp, "ptx.tcgen05_dealloc", None, _check_uniform_and_sync, requires_all=True
    )


@models(ptx.tcgen05_relinquish_alloc_permit)
def _relinquish(thread: Thread, cta_group: int) -> None:
    get_cta_group(thread, cta_group)
    join_collective(thread, thread.warp, "ptx.tcgen05_relinquish_alloc_permit", requires_all=True)
    thread.block.get_state(TensorMemory).max_columns = 0


def _record_transfer(collective: Collective, action: Action) -> tuple[TensorMemory, tuple[Any, Any], Access]:
    """Check and record a warp's load or store. The index's last axis selects a packed register's halves."""
    taddr, count, shape, half_offset, packed = collective.get_uniform_operand(
        "every operand but the registers", lambda value: value[0]
    )
    warp, thread = collective.group, collective.threads[0]
    lanes, columns = (each[..., None] for each in tensor_memory.get_ldst_cells(shape, count))
    columns = (
        (columns << packed)
        + np.arange(1 + packed)
        + (half_offset or 0) * (np.arange(32) // 16)[:, None, None]
    )
    first_lane, first = warp.number % 4 * 32, taddr >> 16
    if first % 16 or not first_lane <= first <= first_lane + 31 - lanes.max():
        raise Invalid(
            f"this reaches lanes {first} to {first + lanes.max()}, but {warp} can only reach "
            f"{first_lane} to {first_lane + 31}; "
            f"add {first_lane} << 16 to the allocation's address"
        )
    queue = warp.get_state(make_load_queue if action == "read" else make_store_queue)
    access = (
        queue,
        queue.epoch,
        AccessMode(action, collective.name, f"{warp} of {warp.block}"),
        *get_current_site(),
    )
    memory = warp.block.get_state(TensorMemory)
    return memory, memory.record_access(thread, access, taddr, lanes, columns), access


def _complete_load(collective: Collective) -> tuple[Any, Any, InFlight]:
    memory, index, access = _record_transfer(collective, "read")
    cells = memory.cells[index]
    words = cells.astype(np.uint16) if cells.shape[-1] == 2 else cells
    return (
        words,
        memory.written[index].all(-1),
        InFlight((access[AGENT], access[EPOCH], access[MODE]._replace(action="write"), *access[CODE:]), None),
    )


def _load_registers(
    thread: Thread, form: Form, values: Pointer, taddr: int, shape: str, half_offset: int | None, pack: bool
) -> tuple[NDArray[Any], InFlight | None]:
    """Start a load. Return this thread's words, and their state if none of them is uninitialized."""
    registers = form.inputs["values"]
    buffer: Any = values.buffer
    buffer.check(values.addr, registers.nbytes, 4, "values")
    operands = taddr, registers.count, shape, half_offset, pack
    words, written, mark = join_collective(
        thread, thread.warp, "ptx.tcgen05_ld", (operands,), _complete_load, requires_all=True
    ).result
    buffer.write(values.addr, words[thread.lane].tobytes())
    marks = [mark if each else None for each in np.repeat(written[thread.lane], 4 // buffer.granularity)]
    buffer.register_states[buffer.get_cells(values.addr, registers.nbytes)] = marks
    return words[thread.lane], mark if all(marks) else None


@models(ptx.tcgen05_ld, ignoring="num")
def _ld(
    thread: Thread, form: Form, values: Pointer, taddr: int, shape: str, half_offset: int | None, pack: bool
) -> None:
    _load_registers(thread, form, values, taddr, shape, half_offset, pack)


@models(ptx.tcgen05_ld_red, ignoring="num op abs nan")
def _ld_red(
    thread: Thread,
    form: Form,
    values: Pointer,
    reduced: Pointer,
    taddr: int,
    shape: str,
    half_offset: int | None,
) -> None:
    buffer: Any = reduced.buffer
    buffer.check(reduced.addr, 4, 4, "reduced")
    words, state = _load_registers(thread, form, values, taddr, shape, half_offset, pack=False)
    numbers, settings = words.ravel().view(form.inputs["values"].dtype), form.settings
    ufunc: np.ufunc = getattr(np, f"{settings['op']}imum" if settings["nan"] else f"f{settings['op']}")
    buffer.write(reduced.addr, ufunc.reduce(abs(numbers) if settings["abs"] else numbers).tobytes())
    buffer.register_states[buffer.get_cells(reduced.addr, 4)] = [state] * (4 // buffer.granularity)


def _complete_store(collective: Collective) -> None:
    memory, index, _ = _record_transfer(collective, "write")
    data = b"".join(collective.values[lane][1] for lane in range(32))
    shape = index[1].shape
    memory.write(index, np.frombuffer(data, np.uint16 if shape[-1] == 2 else np.uint32).reshape(shape))


@models(ptx.tcgen05_st, ignoring="num")
def _st(
    thread: Thread, form: Form, taddr: int, values: Pointer, shape: str, half_offset: int | None, unpack: bool
) -> None:
    registers = form.inputs["values"]
    values.buffer.check(values.addr, registers.nbytes, 4, "values")
    data = bytes(values.buffer.read(values.addr, registers.nbytes))
    operands = taddr, registers.count, shape, half_offset, unpack
    join_collective(
        thread, thread.warp, "ptx.tcgen05_st", (operands, data), _complete_store, requires_all=True
    )


@models(ptx.tcgen05_wait_ld, ptx.tcgen05_wait_st)
def _wait(thread: Thread, form: Form) -> None:
    queue = thread.warp.get_state(make_load_queue if "::ld" in form.opcode else make_store_queue)
    join_collective(
        thread,
        thread.warp,
        form.opcode,
        None,
        lambda collective: queue.wait(collective.threads),
        requires_all=True,
    )


@models(ptx.tcgen05_fence_before_thread_sync)
def _fence_before(thread: Thread) -> None:
    for kind in (make_load_queue, make_store_queue):
        if queue := thread.warp.states.get(kind):
            queue.fenced.apply_to(thread)


@models(ptx.tcgen05_fence_after_thread_sync)
def _fence_after(thread: Thread) -> None:
    thread.get_state(FenceState).order = thread.order


@models(ptx.tcgen05_commit)
def _commit(thread: Thread, bar: Pointer, multicast: int | None, cta_group: int) -> None:
    get_cta_group(thread, cta_group)
    queue = thread.get_state(make_mma_queue)
    epoch = queue.close_batch()
    ranks = [rank for rank in range(MAX_CLUSTER_SIZE) if (multicast or 0) >> rank & 1]
    for target in [bar.map_to_rank(rank) for rank in ranks] or [bar]:
        arrive_on_completion(thread, target, queue, epoch, "a tcgen05_commit")


def make_async_access(thread: Thread, action: Action, operation: str) -> Access:
    """Return the access for a `tcgen05_mma` or a `tcgen05_cp` that `thread` issues."""
    queue = thread.get_state(make_mma_queue)
    return queue, queue.epoch, AccessMode(action, operation, thread, async_proxy=True), *get_current_site()


def read_shared_matrix(
    thread: Thread,
    operation: str,
    name: str,
    block: Block,
    bits: int,
    shape: tuple[int, int],
    transposed_size: int = 0,
) -> NDArray[Any]:
    """Return the rows of bytes of a matrix descriptor. For an MN-major matrix, `transposed_size` is the
    element size.
    """
    if bits >> 46 & 7 != TCGEN05_VERSION >> 46:
        raise Invalid(
            f"the descriptor of {name} lacks bit 46, as one for wgmma does; use tmem.matrix_descriptor"
        )
    if bits >> 61 & 1 or bits >> 52 & 1:
        raise Unmodelled("a matrix descriptor with 32-byte swizzle atoms or an absolute leading address")
    size, transposed = transposed_size or 1, bool(transposed_size)
    chunks = get_matrix_chunks(Descriptor.decode(bits), *shape, transposed, size)
    access = make_async_access(thread, "read", operation)
    matrix = read_matrix(
        name, block, chunks, np.dtype(f"u{size}"), transposed, access, get_access_context(thread)
    )
    return np.ascontiguousarray(matrix).view(np.uint8)


@models(ptx.tcgen05_cp, where=lambda form: form.settings["shape"] != "4x256b")
def _cp(
    thread: Thread, taddr: int, descriptor: int, shape: str, multicast: str | None, cta_group: int
) -> None:
    rows, bits = map(int, shape.removesuffix("b").split("x"))
    sources, operation = (
        tensor_memory.get_cp_source_rows("warpx4" if rows == 32 else multicast),
        "a tcgen05_cp",
    )
    for block in get_cta_group(thread, cta_group):
        words = read_shared_matrix(
            thread, operation, "the source", block, descriptor, (rows, bits // 8)
        ).view(np.uint32)[sources]
        memory = block.get_state(TensorMemory)
        memory.write(
            memory.record_access(
                thread, make_async_access(thread, "write", operation), taddr, *np.indices(words.shape)
            ),
            words,
        )
