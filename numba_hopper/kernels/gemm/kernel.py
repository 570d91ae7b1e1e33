"""The GEMM kernel: its entry point, and the loop that each warpgroup role runs."""

import functools
from typing import Any

import numpy as np
from numba import cuda

from numba_hopper import Const, device_function, ptx, warps
from numba_hopper.kernels.common.aliases import Int
from numba_hopper.kernels.gemm.aliases import GlobalMatrix, PerProblem
from numba_hopper.kernels.gemm.consumers import Consumer, make_consumer
from numba_hopper.kernels.gemm.epilogue import Epilogue, make_epilogue
from numba_hopper.kernels.gemm.float32 import FallbackOp
from numba_hopper.kernels.gemm.fusion import AccumulatorOp, ElementFunction, EpilogueOp
from numba_hopper.kernels.gemm.loaders import Stages, make_loader, make_stages
from numba_hopper.kernels.gemm.stream_k import StreamKScheduler, make_stream_k_fixup
from numba_hopper.kernels.gemm.tile_scheduler import (
    Scheduler,
    TileScheduler,
    TileSchedulerParams,
    select_problem,
)
from numba_hopper.kernels.gemm.traits import GemmTraits

type Matrices = PerProblem[GlobalMatrix]

_ORDER_BARRIER = 1  # the first of the two named barriers that order the ping-pong consumers' mainloops


@functools.lru_cache(maxsize=1024)
def make_kernel(traits: GemmTraits, function: ElementFunction | None = None) -> Any:
    """Return the kernel for `traits` and the `function` of an `EpilogueOp`.

    Its arguments are those of `run_gemm`, the `extras` of the `EpilogueOp`, and the `a` and `b` of a
    `FallbackOp`. `stream_k_params` and `float32_operands` are `()` where they do not apply.
    """
    launch_bounds = traits.schedule.thread_count, traits.schedule.blocks_per_sm

    @device_function  # only a device function can refer to `traits`
    def body(
        a: Matrices,
        b: Matrices,
        out: Matrices,
        params: Any,
        extras: Any,
        stream_k_params: Any,
        float32_operands: Any,
    ) -> None:
        fused = EpilogueOp(function, extras)
        op = FallbackOp(fused, *float32_operands) if len(float32_operands) > 0 else fused
        run_gemm(traits, a, b, out, params, op, stream_k_params)

    @cuda.jit(launch_bounds=launch_bounds)
    def matmul(
        a: Matrices,
        b: Matrices,
        out: Matrices,
        params: Any,
        extras: Any,
        stream_k_params: Any,
        float32_operands: Any,
    ) -> None:
        body(a, b, out, params, extras, stream_k_params, float32_operands)

    return matmul


@device_function
def run_gemm(
    traits: Const[GemmTraits],
    a: Matrices,
    b: Matrices,
    out: Matrices,
    params: PerProblem[TileSchedulerParams],
    op: AccumulatorOp,
    stream_k_params: Any = None,
) -> None:
    """The body of a whole kernel. `stream_k_params` is a `StreamKParams` if `schedule.stream_k`."""
    schedule, warpgroup, data_parallel = traits.schedule, warps.warpgroup(), TileScheduler(params, traits)
    scheduler: Any = (
        StreamKScheduler(data_parallel, stream_k_params, traits) if schedule.stream_k else data_parallel
    )
    if warps.thread() == 0 and len(a) == 1:
        if schedule.loader == "tma":
            ptx.prefetch_tensormap(a[0])
            ptx.prefetch_tensormap(b[0])
        if traits.tma_store:
            ptx.prefetch_tensormap(out[0])
    stages = make_stages(traits)
    inner = make_epilogue(stages, out, op, warpgroup)
    epilogue = make_stream_k_fixup(scheduler, inner) if schedule.stream_k else inner

    # With programmatic dependent launch, each role must wait before its first access to global memory.
    if not schedule.is_warp_specialized:
        wait_for_prerequisite_grid()
        load_and_consume(scheduler, a, b, make_consumer(stages, warpgroup.index), epilogue)
    elif warpgroup.index == 0:
        if schedule.thread_count > 256:
            ptx.setmaxnreg_dec(40 if schedule.loader == "tma" else 56)
        if schedule.loader != "tma" or warpgroup.elect():
            produce(scheduler, stages, a, b)
    else:
        if schedule.thread_count > 256:
            ptx.setmaxnreg_inc(232 if schedule.loader == "tma" else 224)
        ptx.griddepcontrol_wait()
        if schedule.kind == "pingpong":
            consume_pingpong(scheduler, make_consumer(stages, 0), epilogue, warpgroup.index - 1)
        else:
            consume(scheduler, make_consumer(stages, warpgroup.index - 1), epilogue)


@device_function
def wait_for_prerequisite_grid() -> None:
    """Wait until the stream's previous kernel has completed, then let the next one start its prologue."""
    ptx.griddepcontrol_wait()
    ptx.griddepcontrol_launch_dependents()


@device_function
def produce(scheduler: Scheduler, stages: Stages, a: Matrices, b: Matrices) -> None:
    """Load every K tile of this block's tiles."""
    first, end, stride = scheduler.get_tile_range()
    for tile in range(first, end, stride):
        work = scheduler.get_work_tile(tile)
        loader = make_loader(stages, select_problem(a, work.problem), select_problem(b, work.problem))
        if tile == first:
            wait_for_prerequisite_grid()
        for k_tile in range(work.k_tile_count):
            loader.load(work, k_tile)
    stages.load_tail()


@device_function
def consume(scheduler: Scheduler, consumer: Consumer, epilogue: Epilogue) -> None:
    """Multiply and store this warpgroup's rows of every tile."""
    tile, end, stride = scheduler.get_tile_range()
    next_work = scheduler.get_work_tile(tile)
    while tile < end:
        work, tile = next_work, np.int32(tile + stride)
        for k_tile in range(work.k_tile_count):
            consumer.mma(work, k_tile)
            epilogue.store_deferred()
        if scheduler.traits.schedule.split_k == 1 and tile < end:
            next_work = scheduler.get_work_tile(tile)  # overlaps the last MMAs
        consumer.mma_tail(work)
        epilogue.store_tile(consumer.acc, work, work.row + 64 * consumer.first_m_block)
    epilogue.store_tail()


@device_function
def consume_pingpong(
    scheduler: Scheduler, consumer: Consumer, epilogue: Epilogue, consumer_index: Int
) -> None:
    """Process every other tile, so that one consumer's mainloop overlaps the other's epilogue."""
    (first, end, stride), is_own_tile = scheduler.get_tile_range(), consumer_index == 0
    for tile in range(first, end, stride):
        work = scheduler.get_work_tile(tile)
        if is_own_tile:
            if tile > first:
                ptx.bar_sync(_ORDER_BARRIER + consumer_index, 256)
            for k_tile in range(work.k_tile_count):
                consumer.mma(work, k_tile)
            if tile + stride < end:
                ptx.bar_arrive(_ORDER_BARRIER + 1 - consumer_index, 256)
            consumer.mma_tail(work)
            epilogue.store_tile(consumer.acc, work, work.row)
        else:
            consumer.stages.pipe.skip(work.k_tile_count)
        is_own_tile = not is_own_tile
    epilogue.store_tail()


@device_function
def load_and_consume(
    scheduler: Scheduler, a: Matrices, b: Matrices, consumer: Consumer, epilogue: Epilogue
) -> None:
    """Load and multiply in the same warps, with the loads `stage_count - 1` K tiles ahead."""
    (first, end, stride), prefetch_distance = scheduler.get_tile_range(), scheduler.traits.stage_count - 1
    is_producer = warps.thread() < scheduler.traits.schedule.producer_thread_count
    for tile in range(first, end, stride):
        work = scheduler.get_work_tile(tile)
        loader = make_loader(
            consumer.stages, select_problem(a, work.problem), select_problem(b, work.problem)
        )
        for k_tile in range(-prefetch_distance, work.k_tile_count):
            if k_tile >= 0:
                consumer.mma(work, k_tile)
            if is_producer and k_tile + prefetch_distance < work.k_tile_count:
                loader.load(work, k_tile + prefetch_distance)
            cuda.syncwarp()
        consumer.mma_tail(work)
        epilogue.store_tile(consumer.acc, work, work.row + 64 * consumer.first_m_block)
    if is_producer:
        consumer.stages.load_tail()
    cuda.syncwarp()
    epilogue.store_tail()
