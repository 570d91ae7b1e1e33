"""Running a launch: its clusters execute one after another, unless one waits for a later one."""

import contextlib
import gc
import math
import threading
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from numba_hopper.errors import Deadlock, Invalid, KernelError, Line
from numba_hopper.isa.launches import check_grid
from numba_hopper.isa.tuples import rebuild_tuple
from numba_hopper.limits import (
    H100_SM_COUNT,
    MAX_BLOCKS_PER_SM,
    MAX_THREADS_PER_SM,
    get_shared_bytes_per_sm,
)
from numba_hopper.sim import numba_internals, vectorized
from numba_hopper.sim.core.errors import USER_BUILTINS, Uncompilable, get_public_error_class
from numba_hopper.sim.core.formatting import format_count
from numba_hopper.sim.core.launch_config import LaunchConfig, TensorMapArgument
from numba_hopper.sim.core.numbers import get_dtype_number_type, to_runtime_number
from numba_hopper.sim.core.signals import propagate_handler_exceptions
from numba_hopper.sim.core.threads import Block, Cluster, Launch, RestartLaunch, Thread, current
from numba_hopper.sim.core.trace import Trace
from numba_hopper.sim.frontend import signatures
from numba_hopper.sim.frontend.exception_mapping import map_exception, prefix_thread_position
from numba_hopper.sim.frontend.translation import get_translator
from numba_hopper.sim.memory.arrays import KernelTensorMap
from numba_hopper.sim.memory.elements import view_record
from numba_hopper.sim.memory.global_memory import GlobalMemory
from numba_hopper.sim.memory.shared_memory import check_block_exit
from numba_hopper.sim.memory.traffic import MemoryTraffic
from numba_hopper.sim.sanitizer import deadlocks

_MAX_IDLE_ROUNDS = 32  # of polling on global memory, before another cluster is made resident

_launch_lock = threading.RLock()  # `current` is global, so one launch runs at a time


def run_launch(
    config: LaunchConfig, args: Sequence[object], trace: Trace | MemoryTraffic | None = None
) -> None:
    """Run a kernel on `args`: NumPy arrays, numbers, `TensorMapArgument`s, and tuples of those."""
    with (
        _launch_lock,
        propagate_handler_exceptions(),
        _disable_gc(),
        deadlocks.detect_infinite_loops(),
        np.errstate(all="ignore"),
    ):
        is_cluster_declared, may_vectorize = False, not isinstance(trace, MemoryTraffic)
        while True:
            driver = _Driver(config, args, trace, is_cluster_declared)
            try:
                driver.run(may_vectorize)
                return
            except RestartLaunch as restart:
                config, is_cluster_declared = replace(config, cluster=restart.cluster), True
            except vectorized.FallbackRequired:
                may_vectorize = False
            driver.global_memory.roll_back()


@contextlib.contextmanager
def _disable_gc() -> Iterator[None]:
    """Keep the cyclic garbage collector from repeatedly scanning shadow memory."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Driver:
    """Translates a kernel and its arguments, then starts and retires the clusters of one `Launch`."""

    def __init__(
        self,
        config: LaunchConfig,
        args: Sequence[object],
        trace: Trace | MemoryTraffic | None,
        is_cluster_declared: bool,
    ) -> None:
        self._launch = launch = Launch(config, self._run_thread, is_cluster_declared)
        if trace:
            trace.restart()
            launch.states[type(trace)] = trace
        self.global_memory = launch.get_state(GlobalMemory)
        self._translator = get_translator(launch, args)
        kernel = self._translator.translate_kernel(config.kernel)
        code = kernel.__code__
        if len(args) != code.co_argcount:
            raise Invalid(
                f"the kernel takes {format_count(code.co_argcount, 'argument')}, but got {len(args)}"
            )
        self._args = list(map(self._convert_argument, code.co_varnames, args))
        if declared := numba_internals.get_declared_signatures(config.kernel):
            self._args = signatures.convert_kernel_arguments(declared, self._args)
        self._kernel = self._translator.specialize_kernel(kernel, self._args)
        check_grid(launch.grid, launch.cluster)

    def _convert_argument(self, name: str, arg: object) -> Any:
        if isinstance(arg, tuple):
            items = [self._convert_argument(f"{name}[{i}]", item) for i, item in enumerate(arg)]
            return rebuild_tuple(arg, items)
        if isinstance(arg, TensorMapArgument):
            array = self.global_memory.map_array(name, arg.array)
            tensor_map = KernelTensorMap(array, arg.layout, arg.fill, arg.source)
            tensor_map.layout = self._translator(arg.layout)
            return tensor_map
        if isinstance(arg, np.ndarray):
            return self.global_memory.map_array(name, arg)
        if isinstance(arg, np.void):  # a record, which is passed by reference
            return self.global_memory.map_array(name, view_record(arg))[0]
        if isinstance(arg, np.generic):
            return arg if arg.dtype.kind in "SUMm" else get_dtype_number_type(arg.dtype)(arg.item())
        return to_runtime_number(arg) if type(arg) in (bool, int, float, complex) else self._translator(arg)

    def run(self, may_vectorize: bool) -> None:
        """Run every cluster to completion."""
        try:
            may_vectorize &= not self._translator.has_debug_function
            if may_vectorize and vectorized.is_applicable(self._launch):
                self._run_vectorized()
            self._run_scalar()
        finally:
            self._launch.scheduler.close()
            current.thread = None  # type: ignore[assignment]

    def _run_vectorized(self) -> None:
        """Run the leading blocks if they need only block barriers, and otherwise all the clusters."""
        launch = self._launch
        if block_count := vectorized.run_blocks(launch, self._kernel, self._args):
            launch.skip_pending_clusters(block_count)
            launch.can_restart = False
            self.global_memory.discard_checkpoint()
        else:
            self.global_memory.start_checkpoint()
            vectorized.run_clusters(launch, self._kernel, self._args, _exit_thread, self._retire_clusters)

    def _run_scalar(self) -> None:
        launch, scheduler = self._launch, self._launch.scheduler
        spin_detector = deadlocks.SpinDetector(scheduler)
        while launch.clusters or self._try_start_cluster():
            scheduler.run()
            if self._retire_clusters():
                self.global_memory.discard_checkpoint()
                continue
            is_stuck = spin_detector.count_round()
            is_idle = is_stuck or spin_detector.idle_rounds > _MAX_IDLE_ROUNDS
            if is_idle and self._waits_across_clusters() and self._try_start_cluster():
                spin_detector.reset()
            elif is_stuck:
                raise self._make_deadlock_error()
            else:
                scheduler.resume_polling()

    def _get_max_resident_clusters(self) -> int:
        """Return the occupancy limit of an H100 in clusters, ignoring register usage."""
        launch = self._launch
        blocks_per_sm = min(
            MAX_BLOCKS_PER_SM,
            MAX_THREADS_PER_SM // math.prod(launch.block),
            get_shared_bytes_per_sm(launch.arch.number) // launch.shared_layout.footprint,
        )
        return H100_SM_COUNT * max(blocks_per_sm, 1) // math.prod(launch.cluster)

    def _try_start_cluster(self) -> bool:
        launch = self._launch
        is_full = launch.clusters and len(launch.clusters) >= self._get_max_resident_clusters()
        if is_full or not launch.pending_cluster_count:
            return False
        launch.clusters.append(Cluster(launch, launch.pop_pending_cluster()))
        for block in launch.clusters[-1].blocks:
            launch.scheduler.wake(block.threads)
        return True

    def _retire_clusters(self) -> bool:
        """Free the clusters whose threads have all exited, and return whether there were any."""
        launch = self._launch
        finished = [cluster for cluster in launch.clusters if not cluster.live]
        if not finished:
            return False
        launch.can_restart = False
        launch.clusters = [cluster for cluster in launch.clusters if cluster.live]
        if not (launch.clusters or launch.has_cross_cluster_sync) and launch.pending_cluster_count:
            self.global_memory.shadow.compact()
        while finished:
            finished.pop().release()
        gc.collect(0)
        return True

    def _iterate_blocks(self) -> Iterator[Block]:
        return (block for cluster in self._launch.clusters for block in cluster.blocks)

    def _waits_across_clusters(self) -> bool:
        threads = (thread for block in self._iterate_blocks() for thread in block.threads if thread.greenlet)
        return any(getattr(thread.wait_condition, "crosses_clusters", False) for thread in threads)

    def _make_deadlock_error(self) -> Deadlock:
        launch, note = self._launch, ""
        if launch.pending_cluster_count and self._waits_across_clusters():
            note = (
                f"At most {len(launch.clusters)} of these clusters can be resident on a GPU, so the other "
                f"{launch.pending_cluster_count} never start; launch fewer blocks."
            )
        return deadlocks.make_deadlock_error(self._iterate_blocks(), note)

    def _run_thread(self) -> None:
        """Run the kernel as `current.thread`. This is the body of each greenlet."""
        thread = current.thread
        try:
            if self._kernel(*self._args) is not None:
                raise Uncompilable("a kernel cannot return a value")
            _exit_thread(thread)
        except Invalid as error:
            raise self._make_public_error(error, thread) from None
        except KernelError:
            raise
        except Exception as error:
            if cause := map_exception(error):
                raise self._make_public_error(cause.with_traceback(error.__traceback__), thread) from None
            if self._translator.has_debug_function:
                prefix_thread_position(error, thread)
            error.add_note(f"Raised in {thread} of the simulated kernel.")
            raise

    def _make_public_error(self, error: Invalid, thread: Thread) -> KernelError:
        """Convert an internal error, and attach the innermost line of user code in its traceback."""
        code = self._kernel.__code__
        line = Line(code.co_filename, code.co_firstlineno)
        for frame, line_number in traceback.walk_tb(error.__traceback__):
            if frame.f_builtins is USER_BUILTINS:
                line = Line(frame.f_code.co_filename, line_number)
        suffix = f" (in {thread})" if type(error) is Invalid else ""
        return get_public_error_class(error)(f"{error}{suffix}", line).with_traceback(error.__traceback__)


def _exit_thread(thread: Thread) -> None:
    """Mark `thread` as exited, which may complete the collectives and barriers that were waiting for it."""
    block, warp, warpgroup = thread.block, thread.warp, thread.warpgroup
    thread.wait_condition = None
    block.live -= 1
    warp.live ^= 1 << thread.lane
    warpgroup.live ^= 1 << thread.slot - warpgroup.first_slot
    block.exit_join.add((thread,))
    for collective in list(warp.collectives.values()):
        collective.try_complete()
    for listener in block.on_exit:
        listener(thread)
    if not block.live:
        check_block_exit(block)
