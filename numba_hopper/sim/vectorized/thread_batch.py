"""A batch of clusters that has the scalar engine's threads, hardware state and race detector.

Only registers and arithmetic are vectors. Every access to shared or global memory, and every instruction that
has an effect, calls the scalar engine's model in each thread.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from numba_hopper import lang, ptx
from numba_hopper.lang.primitives import unify_type
from numba_hopper.limits import WARP_SIZE, WARPGROUP_SIZE
from numba_hopper.ptx.addresses import map_array
from numba_hopper.sim.core.collectives import Collective
from numba_hopper.sim.core.numbers import to_runtime_number
from numba_hopper.sim.core.threads import Cluster, Launch, RestartLaunch, Thread, current
from numba_hopper.sim.cuda_api.cuda_module import CUDA
from numba_hopper.sim.frontend.instruction_calls import get_callable
from numba_hopper.sim.memory.shared_memory import SharedMemory
from numba_hopper.sim.sanitizer.accesses import AccessMode
from numba_hopper.sim.vectorized import instructions, transfers, wgmma
from numba_hopper.sim.vectorized.accesses import unpack_array
from numba_hopper.sim.vectorized.batch import Batch, ConvergenceRequired, Wait, get_block_stride
from numba_hopper.sim.vectorized.lanes import Lanes, Mask, get_lanes, require
from numba_hopper.sim.vectorized.registers import InFlightTable, RegisterFile, call_with_registers
from numba_hopper.sim.vectorized.scheduler import Request, RequestScheduler
from numba_hopper.sim.vectorized.sites import Trampolines
from numba_hopper.sim.vectorized.values import (
    REFERENCE_TYPES,
    VectorReference,
    is_uniform,
    scatter,
    split_reference,
)
from numba_hopper.sim.vectorized.vectors import SCALAR_TYPES, Vector

_IDLE_COUNT_PER_POLL = 50  # for each round of polling, plus a share for each thread

# Calls whose effect and result are those of one thread's call in each block, if the arguments are equal.
_PER_BLOCK = (
    *(lang.allocate, lang.cluster_dims, lang.expect_cluster_size, ptx.mapa, map_array),
    *(ptx.cluster_ctarank, ptx.cluster_nctarank, ptx.cluster_ctaid, ptx.cluster_nctaid),
    *(ptx.clusterid, ptx.nclusterid),
)
# Collectives with no work for each thread: one can arrive for all (see `Thread.companions`).
_PER_WARP = (ptx.bar_sync, ptx.bar_arrive, ptx.bar_red)
_PER_WARPGROUP = (
    *(ptx.wgmma_fence, ptx.wgmma_commit_group, ptx.wgmma_wait_group),
    *(ptx.setmaxnreg_inc, ptx.setmaxnreg_dec),
)
# Waits that do not depend on the other lanes' calls, so that a warp needs only one greenlet.
_SERIAL = (ptx.mbarrier_wait_parity, ptx.mbarrier_wait, ptx.barrier_cluster_wait)


@functools.cache
def _get_declarations() -> dict[Any, Any]:
    """Map the functions that need no call in each thread to a member of the tables above."""
    primitives = (lang.allocate, lang.cluster_dims, lang.expect_cluster_size, ptx.mapa, map_array, unify_type)
    equivalents = {CUDA.shared.array: lang.allocate, CUDA.syncthreads: ptx.bar_sync}
    return {get_callable(primitive): primitive for primitive in primitives} | equivalents


class ThreadBatch(Batch):
    """The resident clusters of `launch`, whose scheduler is a `RequestScheduler`.

    Attributes:
        threads: Each lane's thread, or None for padding.
        idle_since_mma: The lanes whose last request was an MMA, which synchronized their warpgroup.
        in_flight: The marks that `RegisterFile.states` refers to.
    """

    def __init__(self, launch: Launch, exit_thread: Callable[[Thread], None]) -> None:
        clusters: Sequence[Cluster] = launch.clusters
        self._blocks = [block for cluster in clusters for block in cluster.blocks]
        super().__init__(
            launch, [block.position for block in self._blocks], get_block_stride(launch, has_warpgroups=True)
        )
        self.threads = np.full(self.width, None)
        self.threads[self.lanes.selection] = [thread for block in self._blocks for thread in block.threads]
        self.in_flight = InFlightTable(self.threads)
        self._scheduler: RequestScheduler = launch.scheduler  # type: ignore[assignment]
        self._trampolines = launch.get_state(Trampolines)
        self._exit_thread = exit_thread
        self._live = self.lanes.mask
        self._synchronized: Mask = 0  # the warps that have done nothing since `synchronize_warps`
        self.idle_since_mma: Mask = 0
        self._blocked: list[Request] = []
        self._progress = self._progress_at_poll = -1

    def get_buffers(self, base: Any, indices: Any) -> list[Any]:
        """Return the buffer that the reference `base` means in each lane of `indices`."""
        buffer = base.buffer
        require(type(buffer) is not RegisterFile)
        if buffer.block is None:
            return [buffer] * len(indices)
        blocks = self._blocks
        if base.space != "shared":
            blocks = [block.cluster.blocks[buffer.block.rank] for block in blocks]
        buffers = [block.get_state(SharedMemory)[buffer.start] for block in blocks]
        return [buffers[number] for number in self.block_numbers[indices].tolist()]

    def _start_request(self, request: Request, chunk_size: int | None = None) -> None:
        request.trampoline, request.frame = self._trampolines.get(self.frame), self.frame
        self._synchronized &= ~request.lanes.mask
        self.idle_since_mma &= ~request.lanes.mask
        try:
            self._scheduler.start(request, chunk_size)
        except RestartLaunch:
            require(current.thread.block.cluster is self._blocks[0].cluster)
            raise
        self._resume_finished()

    def run_request(self, request: Request, chunk_size: int | None = None) -> Any:
        """Start `request`, and return its result, or a `Wait` if it blocks."""
        self._start_request(request, chunk_size)
        if request.unfinished_count:
            self._blocked.append(request)
            return Wait(self.frame, self.lanes.mask)
        return request.take_results()[1]

    def _resume_finished(self, is_partial: bool = False) -> bool:
        """Resume the requests that have finished: in all their threads, or in any if `is_partial`."""
        current.thread = self.absent_thread
        if self._progress != self._scheduler.progress:
            self._progress, self.idle_count = self._scheduler.progress, 0
        for request in self._blocked:
            if request.unfinished_count < (request.untaken_count if is_partial else 1):
                self.resumed.append((request.frame, *request.take_results()))
        if self.resumed:
            self._blocked = [request for request in self._blocked if request.untaken_count]
        return bool(self.resumed)

    def unblock(self) -> bool:
        """Prefer what keeps groups whole: complete operations and poll before resuming part of a group."""
        scheduler = self._scheduler
        while self._live and not self._resume_finished():
            if scheduler.complete_operation():
                continue
            is_spinning = self._progress_at_poll == scheduler.progress
            if (is_spinning or not scheduler.polling) and self._resume_finished(is_partial=True):
                break
            require(scheduler.polling)
            self._progress_at_poll = scheduler.progress
            self.idle_count += _IDLE_COUNT_PER_POLL + len(scheduler.polling)
            scheduler.resume_polling()
            scheduler.run()
        return bool(self._live)

    def exit_lanes(self) -> None:
        for thread in self.threads[self.lanes.selection].tolist():
            current.thread = thread
            self._exit_thread(thread)
        self._live ^= self.lanes.mask
        self._scheduler.progress += 1
        self._scheduler.run()
        self._resume_finished()

    def _make_request(self, lanes: Lanes, function: Any, *columns: Iterable[Any]) -> Request:
        threads = self.threads[lanes.selection].tolist()
        return Request(function, threads, list(zip(*columns, strict=False)), lanes)

    def _make_access(self, method: str, base: Any, addresses: Any, lanes: Lanes, *columns: Any) -> Request:
        methods = map(operator.attrgetter(method), self.get_buffers(base, lanes.indices))
        return self._make_request(lanes, operator.call, methods, addresses.tolist(), *columns)

    def load(self, base: Any, addresses: Any) -> Any:
        return self.run_request(self._make_access("load", base, addresses, self.lanes, repeat(base.dtype)))

    def store(self, base: Any, addresses: Any, values: Any) -> None:
        self.write(base, addresses, values, self.lanes)

    def read(self, base: Any, addresses: Any, size: int, mode: AccessMode, lanes: Lanes) -> Any:
        """Return a row of `size` bytes for each of `lanes`. Unlike `load`, it never polls."""
        request = self._make_access("read", base, addresses, lanes, repeat(size), repeat(mode))
        self._start_request(request)
        require(not request.unfinished_count)
        return np.frombuffer(b"".join(request.results), np.uint8).reshape(-1, size)

    def write(self, base: Any, addresses: Any, rows: Any, lanes: Lanes) -> None:
        """Store an element or a row of `rows` for each of `lanes`."""
        data, size = rows.tobytes(), rows.nbytes // lanes.count
        items = [data[start : start + size] for start in range(0, len(data), size)]
        request = self._make_access("write", base, addresses, lanes, items)
        self._start_request(request)
        require(not request.unfinished_count)

    def synchronize_warps(self) -> None:
        if changed := self.lanes.mask & ~self._synchronized:
            for first, _ in get_lanes(changed, self.width).split(WARP_SIZE):
                self.make_collective(first, WARP_SIZE).synchronize()
            self._synchronized |= changed

    def make_collective(self, first: int, size: int) -> Collective:
        """Return a collective that the warp or the warpgroup from lane `first` on has reached."""
        thread = self.threads[first]
        group = thread.warp if size == WARP_SIZE else thread.warpgroup
        collective = Collective(group, "a collective", group.full_mask, Collective.synchronize, True)
        collective.threads = self.threads[first : first + size].tolist()
        return collective

    def _covers_live_lanes(self, size: int) -> bool:
        """Return whether the group has all the live lanes of each aligned `size` lanes that it has any of."""
        full = (1 << size) - 1
        return all(self._live >> first & full == mask for first, mask in self.lanes.split(size))

    def require_full_warpgroups(self) -> None:
        """Raise `ConvergenceRequired` unless the group consists of whole warpgroups."""
        require(not self.block_stride % WARPGROUP_SIZE)
        full = (1 << WARPGROUP_SIZE) - 1
        converged = sum(mask << first for first, mask in self.lanes.split(WARPGROUP_SIZE) if mask == full)
        if converged != self.lanes.mask:
            raise ConvergenceRequired(converged)

    def _is_uniform_within(self, size: int, values: Sequence[Any]) -> bool:
        """Return whether each of `values` is equal in the running lanes of each aligned `size` lanes."""
        for value in values:
            if type(value) is Vector:
                active, groups = value[self.lanes.selection], self.lanes.indices // size
                if ((active[1:] != active[:-1]) & (groups[1:] == groups[:-1])).any():
                    return False
            elif not is_uniform(value):
                return False
        return True

    def _call_representatives(self, function: Any, values: tuple[Any, ...], size: int, joins: bool) -> Any:
        """Call `function` in one lane of each `size`. If it `joins` a collective, it arrives for them all."""
        masks = [mask << first for first, mask in self.lanes.split(size)]
        indices = np.array([(mask & -mask).bit_length() - 1 for mask in masks])
        arguments: list[Any] = [(each,) for each in scatter(values, indices, self.get_buffers)]
        if joins:
            flags, threads = self.lanes.flags, self.threads
            for position, index in enumerate(indices.tolist()):
                others = slice(index + 1, index - index % size + size)
                arguments[position] = function, *arguments[position], threads[others][flags[others]].tolist()
            function = _call_with_companions
        return self.run_request(
            Request(function, self.threads[indices].tolist(), arguments, self.lanes, masks)
        )

    def call(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        declaration = getattr(function, "instruction", None) or _get_declarations().get(function)
        if declaration is ptx.wgmma_mma_async:
            return wgmma.execute_mma(self, function, args, keywords)
        if declaration is ptx.clusterlaunchcontrol_try_cancel:  # or a small grid would leave none to cancel
            require(len(self.launch.clusters) == 1)
        if declaration is unify_type and (result := self._unify_type(*args, **keywords)) is not None:
            return result
        values = (*args, *keywords.values())
        if hasattr(function, "get_plan"):
            call = instructions.get_plan(self, function, args, keywords)
            if model := transfers.MODELS.get(declaration):
                operands = instructions.convert_operands(self, function, call.form, args, keywords)
                if (result := model(self, call.form, **operands)) is not NotImplemented:
                    return result
            if any(type(value) in REFERENCE_TYPES and _is_local(value) for value in values):
                names = [*list(function.instruction.signature.parameters)[: len(args)], *keywords]
                return self._call_on_registers(call, dict(zip(names, values, strict=True)))
            if call.form.settings.get("aligned"):  # the model compares call stacks, which a trampoline lacks
                require(self._covers_live_lanes(WARP_SIZE))
                declaration = None if declaration in _SERIAL else declaration
        else:
            call = functools.partial(_call_with_keywords, function, tuple(keywords))
        if declaration in _PER_WARPGROUP:
            self.require_full_warpgroups()
            require(self._is_uniform_within(WARPGROUP_SIZE, values))
            if declaration is ptx.wgmma_fence:
                self.fence_epochs[self.lanes.selection] += 1
            return self._call_representatives(call, values, WARPGROUP_SIZE, joins=True)
        if declaration in _PER_BLOCK and self._is_uniform_within(self.block_stride, values):
            return self._call_representatives(call, values, self.block_stride, joins=False)
        is_warp_collective = declaration in _PER_WARP or (function is CUDA.syncwarp and not values)
        if (
            is_warp_collective
            and self._covers_live_lanes(WARP_SIZE)
            and self._is_uniform_within(WARP_SIZE, values)
        ):
            return self._call_representatives(call, values, WARP_SIZE, joins=True)
        arguments = scatter(values, self.lanes.indices, self.get_buffers)
        is_serial = declaration in _SERIAL and self.lanes.has_full_warps
        return self.run_request(
            self._make_request(self.lanes, call, arguments), WARP_SIZE if is_serial else None
        )

    def _call_on_registers(self, call: Any, arguments: dict[str, Any]) -> Any:
        """Call the plan of an instruction whose operands include register arrays, in each thread."""
        values, operands = list(arguments.values()), {}
        for position, (name, value) in enumerate(arguments.items()):
            if type(value) in REFERENCE_TYPES and _is_local(value):
                operand = call.form.inputs[name]
                require(operand.role != "address" and type(value) is not VectorReference)
                if operand.role == "value":
                    values[position] = unpack_array(self, value)
                else:
                    values[position] = None
                    operands[position] = value, operand.nbytes
        require(len({pointer.buffer for pointer, _ in operands.values()}) == len(operands))
        columns = self.lanes.indices.tolist(), scatter(tuple(values), self.lanes.indices, self.get_buffers)
        function = functools.partial(call_with_registers, self, call, operands)
        return self.run_request(self._make_request(self.lanes, function, *columns))

    def _unify_type(self, value: Any, among: str) -> Any:
        """Return the result of `unify_type` if all its threads are in the group, and so have one type."""
        sizes = {"warp": WARP_SIZE, "block": self.block_stride}
        size = sizes.get(among) or self.block_stride * len(self._blocks[0].cluster.blocks)
        return _to_runtime_numbers(value) if self._covers_live_lanes(size) else None


def _is_local(reference: Any) -> bool:
    return type(split_reference(reference)[0].buffer) is RegisterFile


def _to_runtime_numbers(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_to_runtime_numbers, value))
    require(type(value) is Vector or type(value) in SCALAR_TYPES)
    return value if type(value) is Vector else to_runtime_number(value)


def _call_with_keywords(function: Any, names: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    if not names:
        return function(*values)
    return function(*values[: -len(names)], **dict(zip(names, values[-len(names) :], strict=True)))


def _call_with_companions(function: Any, values: tuple[Any, ...], companions: list[Thread]) -> Any:
    thread = current.thread
    thread.companions = companions
    result = function(values)
    thread.companions = ()
    return result
