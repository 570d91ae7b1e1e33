"""Hopper's warpgroup MMA (`wgmma`)."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numba_hopper import ptx
from numba_hopper.errors import Invalid
from numba_hopper.isa.forms import Form
from numba_hopper.isa.launches import check_warpgroups
from numba_hopper.isa.scalars import DType, f16, u16, u32
from numba_hopper.layout import fragments
from numba_hopper.layout.descriptors import MMA_K_BYTES, Descriptor
from numba_hopper.layout.tiles import apply_swizzle
from numba_hopper.limits import WARPGROUP_SIZE
from numba_hopper.ptx.mma_common import get_input_type_name
from numba_hopper.sim.core.collectives import Collective, join_collective
from numba_hopper.sim.core.errors import Unmodelled, check_launch_rule, get_current_site
from numba_hopper.sim.core.threads import Block, Thread, ThreadGroup
from numba_hopper.sim.core.vector_clocks import intersect_clocks
from numba_hopper.sim.hardware.async_copy import coalesce_chunks
from numba_hopper.sim.hardware.async_queues import CommitGroupQueue
from numba_hopper.sim.memory.arrays import Pointer
from numba_hopper.sim.memory.buffers import InFlight, LoadedWords
from numba_hopper.sim.memory.shared_memory import SharedMemory
from numba_hopper.sim.models import fp8
from numba_hopper.sim.models.mma import expand_sparse, round_to_accumulator, unpack_elements
from numba_hopper.sim.models.registry import models
from numba_hopper.sim.sanitizer import race_reports
from numba_hopper.sim.sanitizer.accesses import AGENT, CODE, EPOCH, MODE, WRITE, Access, AccessMode
from numba_hopper.sim.sanitizer.pages import IndexedRanges
from numba_hopper.sim.sanitizer.shadow import AccessContext
from numba_hopper.sim.sanitizer.symbolization import symbolize

ROWS = 64


def _make_wgmma_queue(group: ThreadGroup) -> CommitGroupQueue:
    hint = "The warpgroup calls wgmma.wait, or ptx.wgmma_commit_group and ptx.wgmma_wait_group, first."
    return CommitGroupQueue(group.block, hint)


@functools.lru_cache(maxsize=1024)
def get_matrix_chunks(
    descriptor: Descriptor, rows: int, k_bytes: int, transposed: bool, itemsize: int
) -> NDArray[Any]:
    """Return the addresses of a matrix's 16-byte chunks: `rows` by K, or K by `rows` if `transposed`."""
    if descriptor.base_offset:
        raise Unmodelled("a matrix descriptor with a base offset")
    leading, stride, swizzle = descriptor.leading_offset, descriptor.stride_offset, descriptor.swizzle
    lines, line_bytes = (k_bytes // itemsize, rows * itemsize) if transposed else (rows, k_bytes)
    line, byte = np.ogrid[:lines, :line_bytes:16]
    width = swizzle or 16
    across, down = (stride, leading) if transposed and not swizzle else (leading, stride)
    if swizzle and not transposed:
        across = width
    offsets = line // 8 * down + line % 8 * width + byte // width * across + byte % width
    return apply_swizzle(descriptor.address + offsets, swizzle)


@functools.lru_cache(maxsize=1024)
def _index_chunks(addresses: bytes) -> tuple[IndexedRanges, int, int, NDArray[Any]]:
    """Return the ranges of some chunks, their lowest and end addresses, and their indices from the lowest."""
    chunks = np.frombuffer(addresses, np.int64)
    low = int(chunks.min())
    return IndexedRanges(coalesce_chunks(chunks)), low, int(chunks.max()) + 16, (chunks - low) // 16


def read_matrix(
    name: str,
    block: Block,
    chunks: NDArray[Any],
    dtype: DType,
    transposed: bool,
    access: Access,
    context: AccessContext,
) -> NDArray[Any]:
    """Return the matrix at `chunks` of a block's shared memory, with K as its last axis."""
    ranges, low, high, indices = _index_chunks(chunks.astype(np.int64).tobytes())
    buffer = block.get_state(SharedMemory).find_buffer(low, f"the descriptor of {name}")
    buffer.check(low, high - low, 16, f"the matrix {name}")
    buffer.record(ranges, access, context)
    data = buffer.bytes(low, high - low).reshape(-1, 16).take(indices, axis=0)
    matrix = data.reshape(len(chunks), -1).view(dtype)
    return matrix.T if transposed else matrix


class MmaOperands(NamedTuple):
    """The operands of one `wgmma` that must be uniform across the warpgroup."""

    a: int | None
    b: int
    scale_d: bool
    n: int
    atype: str
    btype: str
    trans_a: bool
    trans_b: bool
    sign: int
    satfinite: bool
    selector: int | None  # None if it is dense


@functools.cache
def _get_accumulator_permutations(n: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the flat indices that take the threads' registers from the 64 x `n` matrix, and the inverse."""
    thread, index = np.ogrid[:WARPGROUP_SIZE, : n // 2]
    positions = fragments.get_accumulator_row(thread, index) * n + fragments.get_accumulator_column(
        thread, index
    )
    return positions, positions.argsort(axis=None).reshape(ROWS, n)


def _gather_a_fragment(words: Any) -> NDArray[Any]:
    """Return the A matrix from the four 32-bit registers of each thread."""
    thread, index = np.ogrid[:WARPGROUP_SIZE, :4]
    matrix = np.empty((ROWS, MMA_K_BYTES // 4), u32)
    matrix[fragments.get_operand_row(thread, index), fragments.get_operand_column(thread, index)] = words
    return matrix


def make_mma_operands(form: Form, a: int | None, b: int, scale_d: bool) -> MmaOperands:
    """Return the uniform operands of a call. `a` is None if that matrix is in registers."""
    settings = form.settings
    atype, btype = settings["atype"], settings["btype"]
    return MmaOperands(
        a,
        b,
        scale_d,
        settings["n"],
        get_input_type_name(atype),
        get_input_type_name(atype if btype is None else btype),
        settings["trans_a"],
        settings["trans_b"],
        settings["scale_a"] * settings["scale_b"],
        settings["satfinite"],
        settings["selector"] if "metadata" in form.inputs else None,
    )


def multiply(
    collective: Collective, mma: MmaOperands, dtype: DType, old: NDArray[np.uint8], words: Any, metadata: Any
) -> tuple[NDArray[np.uint8], Access]:
    """Execute an MMA for a warpgroup, and return the new accumulators and its access to its inputs.

    `old` has each thread's accumulator of `dtype` as a row of bytes. `words` and `metadata` have each
    thread's `a` fragment and sparsity metadata, if the MMA uses them.
    """
    group, threads = collective.group, collective.threads
    queue = group.get_state(_make_wgmma_queue)
    access = (
        queue,
        queue.open_epoch,
        AccessMode("read", "a wgmma", f"{group} of {group.block}", async_proxy=True),
        *get_current_site(),
    )
    context = AccessContext(
        intersect_clocks(each.order for each in threads),
        intersect_clocks(each.visible for each in threads),
        None,
    )

    def matrix(name: str, bits: int, rows: int, k_bytes: int, transposed: bool) -> Any:
        chunks = get_matrix_chunks(Descriptor.decode(bits), rows, k_bytes, transposed, 2)
        return read_matrix(name, group.block, chunks, u16, transposed, access, context)

    a = _gather_a_fragment(words) if mma.a is None else matrix("a", mma.a, ROWS, MMA_K_BYTES, mma.trans_a)
    a = unpack_elements(a, mma.atype)
    if mma.selector is not None:
        a = expand_sparse(a, metadata, mma.selector, mma.atype)
    k_bytes = MMA_K_BYTES if mma.selector is None else 2 * MMA_K_BYTES
    b = unpack_elements(matrix("b", mma.b, mma.n, k_bytes, mma.trans_b), mma.btype)

    dtype = f16 if dtype == u32 else dtype
    to_registers, to_matrix = _get_accumulator_permutations(mma.n)
    c = old.view(dtype).take(to_matrix) if mma.scale_d else np.zeros((ROWS, mma.n), dtype)
    if mma.atype in fp8.MIN_EXPONENTS:
        total = fp8.accumulate_wgmma(mma.sign * a, b, c, mma.atype, mma.btype)
    else:
        total = round_to_accumulator(mma.sign * a @ b.T + c, dtype, mma.satfinite)
    return total.take(to_registers).view(np.uint8), access


def make_marks(access: Access, address: int, size: int) -> tuple[InFlight, InFlight]:
    """Return the marks for the registers of `a`, and for an accumulator of `size` bytes at `address`."""
    write = access[AGENT], access[EPOCH], access[MODE]._replace(action="write"), *access[CODE:]
    return InFlight(access, None), InFlight(write, (address, size))


def _complete_mma(collective: Collective) -> tuple[InFlight, InFlight]:
    mma: MmaOperands = collective.get_uniform_operand(
        "every operand but the registers", lambda value: value[0]
    )
    _, pointers, words, metadata = zip(*map(collective.values.get, range(WARPGROUP_SIZE)), strict=True)
    dtype = pointers[0].dtype.dtype
    size = mma.n // 2 * (f16 if dtype == u32 else dtype).itemsize
    registers = [d.buffer.raw[d.addr : d.addr + size] for d in pointers]
    old = np.frombuffer(b"".join(registers), np.uint8).reshape(WARPGROUP_SIZE, size)
    new, access = multiply(collective, mma, dtype, old, words, metadata)
    collective.synchronize()
    for target, row in zip(registers, new, strict=True):
        target[:] = row.data
    return make_marks(access, pointers[0].addr, size)


def _join_warpgroup(thread: Thread, name: str, value: Any, on_complete: Callable[[Collective], Any]) -> Any:
    if thread.warpgroup.first_slot + WARPGROUP_SIZE > thread.block.size:
        check_launch_rule(check_warpgroups, "wgmma", thread.launch.block)
    return join_collective(thread, thread.warpgroup, name, value, on_complete, requires_all=True).result


def _check_accumulator(thread: Thread, d: Any, size: int, accumulates: bool) -> None:
    d.buffer.check(d.addr, size, 4, "d")
    marks = set(d.buffer.register_states[d.buffer.get_cells(d.addr, size)])
    if None in marks and accumulates:
        raise Invalid(
            f"this adds to {symbolize(d.buffer)}, which is partly uninitialized; zero it, or "
            "pass scale_d=False"
        )
    for mark in marks:
        if type(mark) is InFlight and mark.shape != (d.addr, size) and not mark.is_complete():
            raise race_reports.make_in_flight_error(d.buffer, d.addr, mark.access, WRITE)
    if thread.wgmma_fence_count in marks or not thread.wgmma_fence_count:
        raise Invalid(
            f"no ptx.wgmma_fence() lies between the last ordinary use of {symbolize(d.buffer)} "
            "and this MMA; "
            "call it first, as wgmma.mma does"
        )


def _mark_a_registers(thread: Thread, words: tuple[int, ...], mark: InFlight) -> None:
    """Mark the registers from which `words` were just loaded, so that a write before the wait is a race."""
    loaded = thread.get_state(LoadedWords)
    if tuple(value for _, _, value in loaded) == words:
        for buffer, address, _ in loaded:
            cells = buffer.get_cells(address, 4)
            buffer.register_states[cells] = [mark] * (cells.stop - cells.start)
    loaded.clear()


@models(ptx.wgmma_mma_async, ignoring="n atype btype trans_a trans_b scale_a scale_b satfinite selector")
def _mma_async(
    thread: Thread, form: Form, d: Pointer, a: Any, b: int, scale_d: bool, metadata: int | None
) -> None:
    size = form.inputs["d"].nbytes
    _check_accumulator(thread, d, size, scale_d)
    words, bits = (a, None) if type(a) is tuple else (None, a)
    mma = make_mma_operands(form, bits, b, scale_d)
    a_mark, mark = _join_warpgroup(thread, "ptx.wgmma_mma_async", (mma, d, words, metadata), _complete_mma)
    buffer: Any = d.buffer
    buffer.register_states[buffer.get_cells(d.addr, size)] = [mark] * (size // buffer.granularity)
    if words:
        _mark_a_registers(thread, words, a_mark)


@models(ptx.wgmma_fence)
def _fence(thread: Thread) -> None:
    _join_warpgroup(thread, "ptx.wgmma_fence", None, lambda collective: None)
    thread.wgmma_fence_count += 1


def _commit(collective: Collective) -> None:
    collective.group.get_state(_make_wgmma_queue).committed += 1


@models(ptx.wgmma_commit_group)
def _commit_group(thread: Thread) -> None:
    _join_warpgroup(thread, "ptx.wgmma_commit_group", None, _commit)


def _wait(collective: Collective) -> None:
    collective.group.get_state(_make_wgmma_queue).wait(
        collective.threads, collective.get_uniform_operand("n")
    )


@models(ptx.wgmma_wait_group)
def _wait_group(thread: Thread, n: int) -> None:
    _join_warpgroup(thread, "ptx.wgmma_wait_group", n, _wait)
