"""Allocations, and their bounds, alignment, initialization and race checks."""

import sys
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numba_hopper.errors import Invalid
from numba_hopper.lang import cdiv
from numba_hopper.sim.core.errors import USER_BUILTINS, Site, Uncompilable, get_current_site
from numba_hopper.sim.core.numbers import Number, NumberType, UInt32
from numba_hopper.sim.core.threads import Thread, current
from numba_hopper.sim.core.vector_clocks import FINISHED
from numba_hopper.sim.sanitizer import race_reports
from numba_hopper.sim.sanitizer.accesses import (
    AGENT,
    CODE,
    EPOCH,
    MODE,
    OFFSET,
    READ,
    WRITE,
    Access,
    AccessMode,
)
from numba_hopper.sim.sanitizer.pages import PAGE_BITS, PAGE_MASK, PAGE_SIZE, ShadowPage, add_reads
from numba_hopper.sim.sanitizer.shadow import AccessContext, Conflict, ShadowMemory
from numba_hopper.sim.sanitizer.symbolization import symbolize

_REPEATS_PER_POLL = 64
_NO_CELLS = range(0)

_new = object.__new__
_get_frame = sys._getframe


class Buffer:
    """One allocation: the bytes from address `start` to `stop` of its state space.

    `origin` is an argument's name, or the site of the allocation. This base class is read-only memory.
    """

    space = "generic"
    block: Any = None
    shadow: Any = None

    def __init__(self, data: Any, start: int, origin: str | Site) -> None:
        self.raw = memoryview(data).cast("B")
        self.start = start
        self.stop = start + len(self.raw)
        self.origin = origin

    def bytes(self, address: int, size: int) -> NDArray[np.uint8]:
        """Return an unchecked NumPy view of `size` bytes."""
        return np.frombuffer(self.raw, np.uint8, size, address - self.start)

    def check(self, address: int, size: int, alignment: int = 1, what: str = "this access") -> None:
        """Raise if an access is out of bounds or misaligned."""
        if address < self.start or address + size > self.stop:
            first = address - self.start
            raise Invalid(
                f"{what} is out of bounds: it covers bytes {first} to {first + size - 1} of "
                f"{symbolize(self)}, which has {self.stop - self.start}"
            )
        # NumPy aligns to 16 bytes only, so a global access may also be aligned relative to its array's start.
        if address % alignment and (
            self.space != "global"
            or address % min(alignment, 16)
            or (alignment == 32 and (address - self.start) % 32)
        ):
            raise Invalid(
                f"{what} is misaligned: {symbolize(self, address)} lies {address % alignment} bytes past a "
                f"{alignment}-byte boundary; align the allocation, and keep offsets multiples of {alignment}"
            )

    def record_thread_access(self, address: int, size: int, mode: AccessMode) -> None:
        """Check and record an access by the running thread."""
        if mode.action != "read":
            raise Uncompilable(f"{symbolize(self)} is read-only")

    def read(self, address: int, size: int, mode: AccessMode = READ) -> "memoryview":
        """Read bytes that are known to be within bounds."""
        self.record_thread_access(address, size, mode)
        return self.raw[address - self.start : address - self.start + size]

    def write(self, address: int, data: Any, mode: AccessMode = WRITE) -> None:
        """Write bytes that are known to be within bounds."""
        self.record_thread_access(address, len(data), mode)
        self.raw[address - self.start : address - self.start + len(data)] = data

    def load(self, address: int, number_type: NumberType) -> Number:
        """Read one number."""
        return number_type.box(number_type.unpack(self.read(address, number_type.itemsize), 0)[0])


class InFlight:
    """Marks registers that an asynchronous instruction reads or writes, until `is_complete()`."""

    def __init__(self, access: Access, shape: object) -> None:
        self.access = access
        self.shape = shape

    def is_complete(self) -> bool:
        """Return whether the running thread has waited for the instruction."""
        return current.thread.is_ordered_after(self.access[AGENT], self.access[EPOCH])


class LocalBuffer(Buffer):
    """A thread's registers or local memory.

    `register_states` has an entry for each `granularity` bytes: None if they are uninitialized, an
    `InFlight`, or the thread's `wgmma_fence_count` at their last access.
    """

    space = "local"

    def __init__(self, nbytes: int, granularity: int) -> None:
        super().__init__(bytearray(nbytes), 0, get_current_site())
        self.granularity = granularity
        self.register_states: list[Any] = [None] * (nbytes // granularity)

    def get_cells(self, address: int, size: int) -> slice:
        """Return the slice of `register_states` for `size` bytes at `address`."""
        return slice(address // self.granularity, cdiv(address + size, self.granularity))

    def record_thread_access(self, address: int, size: int, mode: AccessMode) -> None:
        cells = self.get_cells(address, size)
        for cell, state in enumerate(self.register_states[cells], cells.start):
            if state is None and mode.action != "write":
                raise Invalid(f"this reads {symbolize(self, address)}, which is uninitialized")
            if type(state) is not InFlight or state.is_complete():
                self.register_states[cell] = current.thread.wgmma_fence_count
            elif not mode.action == state.access[MODE].action == "read":
                raise race_reports.make_in_flight_error(self, address, state.access, mode)

    def load(self, address: int, number_type: NumberType) -> Number:
        cell = address // self.granularity
        state = self.register_states[cell]
        if number_type.itemsize == self.granularity and (
            type(state) is int or (state is not None and state.is_complete())
        ):
            self.register_states[cell] = current.thread.wgmma_fence_count
        else:
            self.record_thread_access(address, number_type.itemsize, READ)
        number = _new(number_type)
        (number.v,) = number_type.unpack(self.raw, address)
        if number_type is UInt32:
            current.thread.get_state(LoadedWords).append((self, address, number.v))
        return number

    def write(self, address: int, data: Any, mode: AccessMode = WRITE) -> None:
        size = len(data)
        if size == self.granularity and type(self.register_states[address // size]) is not InFlight:
            self.register_states[address // size] = current.thread.wgmma_fence_count
        else:
            self.record_thread_access(address, size, mode)
        self.raw[address : address + size] = data


class LoadedWords(deque[tuple[LocalBuffer, int, int]]):
    """The buffer, address and value of a thread's last four `uint32` loads from its registers.

    An MMA receives its `a` fragment by value, and finds here which registers hold it.
    """

    def __init__(self, thread: Thread) -> None:
        super().__init__(maxlen=4)


class CheckedBuffer(Buffer):
    """Memory that is checked for races: shared memory if it has a `block`, otherwise global memory."""

    def __init__(self, data: Any, start: int, origin: str | Site, shadow: ShadowMemory) -> None:
        super().__init__(data, start, origin)
        self.shadow = shadow
        self.block = shadow.block
        self.space = "shared" if self.block else "global"

    def record(
        self,
        ranges: Sequence[tuple[int, int]],
        access: Access,
        context: AccessContext,
        is_unchanged: bool = False,
    ) -> None:
        """Check `access` for races and record it, for `ranges` that are within bounds."""
        if self.raw.readonly and access[MODE].action != "read":
            raise Uncompilable(f"{symbolize(self)} is read-only")
        if self.block and (access[AGENT].block is not self.block or access[MODE].operation):
            record_external_access(self, access)
        if self.shadow.traffic and self.block in (None, current.thread.block):
            self.shadow.traffic.record(self.space, self.start, ranges, access)
        try:
            self.shadow.record(ranges, access, context, is_unchanged)
        except Conflict as conflict:
            error = race_reports.make_conflict_error(self, conflict, access)
            if conflict.earlier is None:  # an uninitialized read: prefer to report a racing write
                current.thread.launch.scheduler.defer_fault()
            raise error from None

    def record_thread_access(self, address: int, size: int, mode: AccessMode) -> None:
        thread = current.thread
        access = thread, thread.epoch, mode, *get_current_site()
        if mode is READ:
            self.record_read(thread, address, size, access)
        else:
            self.record(((address, size),), access, get_access_context(thread))

    def record_read(self, thread: Thread, address: int, size: int, access: Access) -> None:
        """As `record`, for a weak, coherent read through the generic proxy that `thread` makes or issues."""
        page, cells = self._find_ordered_cells(thread, address, size)
        if cells and (
            self.block is None or (access[AGENT] is thread and all(page.writes[cells.start : cells.stop]))
        ):
            add_reads(page.reads, cells, access)
        else:
            self.record(((address, size),), access, get_access_context(thread))

    def record_write(self, thread: Thread, address: int, size: int, access: Access) -> None:
        """As `record_read`, for an asynchronous write that need not complete before its block exits."""
        self.shadow.invalidate_read_caches()
        if not self._try_fast_store(thread, address, size, access, True):
            self.record(((address, size),), access, get_access_context(thread))

    def _find_ordered_cells(self, thread: Thread, address: int, size: int) -> tuple[ShadowPage, range]:
        """Return the cells of an access if a fast path applies, and `thread` sees all their last writes."""
        page, start = self.shadow[address >> PAGE_BITS], address & PAGE_MASK
        granularity, last = page.granularity, None
        if (
            page.updates is not None
            or (start | size) % granularity
            or start + size > PAGE_SIZE
            or (self.block is not thread.block and self.block is not None)
        ):
            return page, _NO_CELLS
        cells = range(start // granularity, (start + size) // granularity)
        try:
            for write in page.writes[cells.start : cells.stop]:
                if write is not last and write and (writer := write[AGENT]) is not thread:
                    if thread.visible[writer.block].item(writer.slot) < write[EPOCH]:
                        return page, _NO_CELLS
                    last = write
        except LookupError:
            return page, _NO_CELLS
        return page, cells

    def load(self, address: int, number_type: NumberType) -> Number:
        # The common race-free case of `record_thread_access`, inlined because it dominates the profile.
        thread, size = current.thread, number_type.itemsize
        page = self.shadow[address >> PAGE_BITS]
        is_fast_path = page.granularity == size and page.updates is None
        if is_fast_path:
            cell = (address & PAGE_MASK) // size
            write = page.writes[cell]
            if write is None:
                is_fast_path = self.block is None
            elif self.block is not thread.block and self.block is not None:
                is_fast_path = False
            elif (writer := write[AGENT]) is not thread:
                try:
                    is_fast_path = thread.visible[writer.block].item(writer.slot) >= write[EPOCH]
                except LookupError:
                    is_fast_path = False
        if is_fast_path:
            frame: Any = _get_frame(2)
            while frame.f_builtins is not USER_BUILTINS:
                frame = frame.f_back
            access = thread, thread.epoch, READ, frame.f_code, frame.f_lasti
            reads = page.reads[cell]
            if type(reads) is dict:
                last = reads.get(thread)
                reads[thread] = access
            elif reads is None or reads[AGENT] is thread:
                last, page.reads[cell] = reads, access
            else:
                last, page.reads[cell] = None, {reads[AGENT]: reads, thread: access}
            is_repeated = last is not None and last[EPOCH] == thread.epoch
        else:
            self.record_thread_access(address, size, READ)
            is_repeated = True
        number = _new(number_type)
        (number.v,) = number_type.unpack(self.raw, address - self.start)
        if is_repeated:
            thread.repeated_read_count += 1
            if not thread.repeated_read_count % _REPEATS_PER_POLL:
                thread.launch.scheduler.poll(SpinWait(self, address))
        return number

    def write(self, address: int, data: Any, mode: AccessMode = WRITE) -> None:
        thread, size, offset = current.thread, len(data), address - self.start
        code, site = get_current_site()
        access = thread, thread.epoch, mode, code, site
        self.shadow.loads_since_store = 0
        if self.shadow.read_caches:
            self.shadow.invalidate_read_caches()
        changes = self.raw[offset : offset + size] != data
        if not (mode is WRITE and self._try_fast_store(thread, address, size, access, changes)):
            self.record(((address, size),), access, get_access_context(thread), not changes and mode is WRITE)
        if changes:
            self.raw[offset : offset + size] = data
            thread.launch.scheduler.progress += 1

    def _try_fast_store(self, thread: Thread, address: int, size: int, access: Access, changes: bool) -> bool:
        """Record a store as `record` would in the common race-free case; return False in any other."""
        page, cells = self._find_ordered_cells(thread, address, size)
        if not cells or self.raw.readonly:
            return False
        if page.equal_stores and any(page.equal_stores[cells.start : cells.stop]):
            return False
        try:
            for reads in page.reads[cells.start : cells.stop]:
                if type(reads) is dict:
                    block = thread.block
                    finished = thread.order[block][FINISHED].data
                    for reader, epoch, _, _, _ in reads.values():
                        if reader is not thread and (
                            reader.block is not block or finished[reader.slot] < epoch
                        ):
                            return False
                elif reads and not thread.is_ordered_after(reads[AGENT], reads[EPOCH]):
                    return False
        except LookupError:
            return False
        for cell in cells:
            write, reads = page.writes[cell], page.reads[cell]
            if reads or (
                write and (changes or write[OFFSET] != access[OFFSET] or write[CODE] is not access[CODE])
            ):
                page.superseded[cell] = write, reads
            page.writes[cell], page.reads[cell] = access, None
        return True

    def get_shared_readers(self, address: int, size: int) -> dict[object, Access] | None:
        """Return an element's reader table, if any thread with the running thread's `visible` clock may read
        it.
        """
        page = self.shadow[address >> PAGE_BITS]
        cell = (address & PAGE_MASK) // page.granularity
        write, reads = page.writes[cell], page.reads[cell]
        if type(reads) is not dict or len(reads) < 3 or page.granularity != size or page.updates is not None:
            return None
        return reads if current.thread.visible.covers(write[AGENT], write[EPOCH]) else None


class SpinWait:
    """The wait condition of a thread that repeatedly reads the same address."""

    def __init__(self, buffer: Buffer, address: int) -> None:
        self.buffer = buffer
        self.address = address
        self.crosses_clusters = buffer.space == "global"

    def describe_blocker(self, thread: Thread) -> str:
        return f"they spin on {symbolize(self.buffer, self.address, thread)}, which no running thread changes"


def get_access_context(thread: Thread) -> AccessContext:
    """Return what happens before `thread`'s next access, or an asynchronous operation that it issues now."""
    return AccessContext(thread.order, thread.visible, thread)


def record_external_access(buffer: Buffer, access: Access) -> None:
    """Record a remote or asynchronous access to shared memory, which must be within its block's lifetime."""
    block, thread = buffer.block, current.thread
    if block is not thread.block:
        if not block.live:
            raise race_reports.make_exited_block_error(buffer, access)
        if block not in thread.order:
            raise race_reports.make_unstarted_block_error(buffer, access)
    block.external_accesses[access[AGENT]] = buffer, access
