"""The FlashAttention forward kernel: persistent, warp-specialized, with the softmax overlapping the MMAs.

One producer thread loads tiles of K and V by TMA. Each consumer warpgroup owns 64 queries. It issues
`Q @ K.T` for one tile and `P @ V` for the previous one, and computes the softmax of the former while the
tensor cores run the latter, and then the next warpgroup's MMAs.
"""

import functools

import numpy as np
from numba import cuda

from numba_hopper import Const, Record, device_function, pipeline, ptx, smem, tma, unroll, warps, wgmma
from numba_hopper.kernels.common.aliases import (
    Array,
    DType,
    Float32,
    Float64,
    Int,
    Kernel,
    Pointer,
    TensorMapParameter,
)
from numba_hopper.kernels.fmha.common import Stages
from numba_hopper.kernels.fmha.fallback import Fallback, has_nonfinite
from numba_hopper.kernels.fmha.online_softmax import OnlineSoftmax, make_online_softmax
from numba_hopper.kernels.fmha.tile_scheduler import TileSchedulerParams, get_iteration_count, get_work_tile

_TILE_BYTES = 224 * 1024  # the shared memory for tiles of Q, K, V and the output
_VOTE_BARRIER = 4  # the first of one named barrier per consumer
_REGISTER_COUNTS = {2: (24, 240), 3: (32, 160)}  # consumer count: (producer registers, consumer registers)

type OptionalArray = tuple[Array, ...]
"""One array, or none."""


class OrderedBarrier(Record):
    """Named barriers 1 to `count`, which make the consumers issue their MMAs in round-robin order."""

    index: Int
    count: Const[int]

    def wait(self) -> None:
        """Wait until the previous consumer has arrived."""
        if self.count > 1:
            ptx.bar_sync(1 + self.index, 256, aligned=True)

    def arrive(self) -> None:
        """Release the next consumer."""
        if self.count > 1:
            ptx.bar_arrive(1 if self.index == self.count - 1 else self.index + 2, 256, aligned=True)


@functools.cache
def make_forward_kernel(
    head_dim: int, consumer_count: int, tile_n: int, causal: bool, positive_scale: bool
) -> Kernel:
    """Return the kernel for `consumer_count` consumer warpgroups and KV tiles of `tile_n` keys."""
    tile_m, subtile_n = (
        64 * consumer_count,
        min(head_dim, 128),
    )  # the epilogue stores `subtile_n` columns at once
    stage_count = min((_TILE_BYTES - 2 * tile_m * (head_dim + subtile_n)) // (2 * tile_n * head_dim), 8)
    producer_registers, consumer_registers = _REGISTER_COUNTS.get(consumer_count, (0, 0))
    q_in_registers = head_dim <= 128  # leaves the shared memory bandwidth to K and V
    mask_every_tile = causal and tile_n % tile_m != 0  # the diagonal can cross several KV tiles

    @device_function
    def get_last_tile_start(tile: int, key_count: Int) -> Int:
        """Return the first key of a query tile's last KV tile. The main loop starts there, at the mask."""
        visible: Int = min(key_count, np.int32((tile + 1) * tile_m)) if causal else key_count
        return np.int32(np.uint32(visible - 1) // np.uint32(tile_n) * np.uint32(tile_n))

    @device_function
    def produce(
        q_stages: Stages,
        kv_stages: Stages,
        q_map: TensorMapParameter,
        k_map: TensorMapParameter,
        v_map: TensorMapParameter,
        params: TileSchedulerParams,
    ) -> None:
        for iteration in range(get_iteration_count(params)):
            batch, head, tile = get_work_tile(iteration, params)
            kv_head, first_key = (
                head // params.group_size,
                get_last_tile_start(tile, np.int32(params.key_count)),
            )
            kv_stages.load(k_map, (batch, kv_head, first_key, 0))
            q_stages.load(q_map, (batch, head, tile * tile_m, 0))
            while first_key > 0:
                first_key = np.int32(first_key - tile_n)
                kv_stages.load(k_map, (batch, kv_head, first_key, 0))
                kv_stages.load(v_map, (batch, kv_head, first_key + tile_n, 0))
            kv_stages.load(v_map, (batch, kv_head, 0, 0))

    @device_function
    def scale_and_mask(
        scores: wgmma.Accumulator,
        scale: Float32,
        first_query: Int,
        first_key: Int,
        key_count: Int,
        masked: Const[bool],
    ) -> None:
        """If `masked`, set the scores of keys past the end, or above the causal diagonal, to -inf."""
        if not positive_scale:  # the softmax can only apply a scale that preserves the order of the scores
            scores.scale_rows(scale, scale)
        if masked and first_key + tile_n > (min(first_query + 1, key_count) if causal else key_count):
            for i in unroll(len(scores)):
                end = min(np.int32(first_query + scores.row(i & 2) + 1), key_count) if causal else key_count
                if scores.column(i) - scores.column(0) >= np.int32(end - first_key - scores.column(0)):
                    scores[i] = -np.inf

    @device_function
    def run_mainloop(
        out: wgmma.Accumulator,
        softmax: OnlineSoftmax,
        q_stages: Stages,
        kv_stages: Stages,
        order: OrderedBarrier,
        tile: int,
        scale: Float32,
        key_count: Int,
    ) -> None:
        """Accumulate the unnormalized `P @ V` of one work tile in `out`."""
        q_tile = q_stages.wait().part((64, head_dim), order.index)
        q: wgmma.Fragment | smem.Tile
        if q_in_registers:
            q = wgmma.fragment((64, head_dim), q_tile.dtype)
            q.load(q_tile)
            q_stages.pipe.release()
        else:
            q = q_tile
        scores, weights = wgmma.accumulator((64, tile_n)), wgmma.fragment((64, tile_n), q_tile.dtype)
        first_query, first_key = (
            np.int32(tile * tile_m + 64 * order.index),
            get_last_tile_start(tile, key_count),
        )

        wgmma.mma(scores, q, kv_stages.wait().T, accumulate=False)
        wgmma.wait()
        kv_stages.pipe.release(fence=False)
        scale_and_mask(scores, scale, first_query, first_key, key_count, True)
        softmax.start(scores)
        weights.load(scores)
        out.fill(0)
        next_tile = kv_stages.wait()  # of K, or after the last iteration of V

        while first_key > 0:
            first_key = np.int32(first_key - tile_n)
            order.wait()
            wgmma.mma(scores, q, next_tile.T, accumulate=False)
            wgmma.mma(out, weights, kv_stages.wait())
            order.arrive()

            wgmma.wait(1)  # for `scores`
            kv_stages.pipe.release(fence=False)
            scale_and_mask(scores, scale, first_query, first_key, key_count, mask_every_tile)
            rescaled, upper, lower = softmax.update(scores)
            next_tile = kv_stages.wait()  # its branch also keeps ptxas from hoisting the next wait

            wgmma.wait(0)  # for `out`, and for the last read of `weights`
            kv_stages.pipe.release(fence=False)
            weights.load(scores)
            if rescaled:
                out.scale_rows(upper, lower)

        if not q_in_registers:
            q_stages.pipe.release(fence=False)
        wgmma.mma(out, weights, next_tile)
        wgmma.wait()
        kv_stages.pipe.release(fence=False)

    @device_function
    def run_epilogue(
        out: wgmma.Accumulator,
        softmax: OnlineSoftmax,
        buffer: smem.Tile,
        out_map: TensorMapParameter,
        lse: OptionalArray,
        coords: tuple[Int, Int, Int],
        group: warps.Warpgroup,
        nonfinite: Pointer,
    ) -> None:
        """Normalize and store `out`, and set `nonfinite[0]` if this thread's part is not finite."""
        batch, head, first_query = coords
        totals = softmax.reduce_sum(0), softmax.reduce_sum(1)
        out.scale_rows(ptx.rcp_approx(totals[0], ftz=True), ptx.rcp_approx(totals[1], ftz=True))
        for j in unroll(head_dim // subtile_n):
            tma.store_wait(0, group)
            rounded = out.part(subtile_n, j).to_fragment(buffer.dtype)
            rounded.store(buffer)
            tma.store(out_map, (batch, head, first_query, j * subtile_n), buffer, group)
            nonfinite[0] |= has_nonfinite(rounded.words, subtile_n // 4, buffer.dtype)
        if len(lse) > 0:
            for row in unroll(2):
                query = first_query + out.row(2 * row)
                if out.column(0) == 0 and query < lse[0].shape[2]:
                    lse[0][batch, head, query] = softmax.get_lse(row, totals[row])

    @device_function
    def consume(
        q_stages: Stages,
        kv_stages: Stages,
        out_map: TensorMapParameter,
        lse: OptionalArray,
        params: TileSchedulerParams,
        scale: Float32,
        group: warps.Warpgroup,
    ) -> bool:
        """Compute this warpgroup's work tiles, and return whether any of its outputs is not finite."""
        out, order = wgmma.accumulator((64, head_dim)), OrderedBarrier(group.index - 1, consumer_count)
        buffer = smem.tiles(consumer_count, (64, subtile_n), out_map.dtype, swizzle=128)[order.index]
        softmax = make_online_softmax(scale if positive_scale else np.float32(1))
        nonfinite = smem.tile(2 * tile_m, np.uint8).pointer(cuda.threadIdx.x - 128)  # saves a register
        nonfinite[0] = 0
        if order.index == consumer_count - 1:
            order.arrive()
        for iteration in range(get_iteration_count(params)):
            batch, head, tile = get_work_tile(iteration, params)
            run_mainloop(out, softmax, q_stages, kv_stages, order, tile, scale, np.int32(params.key_count))
            coords = batch, head, tile * tile_m + 64 * order.index
            run_epilogue(out, softmax, buffer, out_map, lse, coords, group, nonfinite)
        if order.index == 0:
            order.wait()
        tma.store_wait(0, group)
        return warps.uniform(ptx.bar_red("or", _VOTE_BARRIER + order.index, 128, nonfinite[0] != 0))

    @device_function
    def recompute_rows(
        arrays: tuple[Array, ...],
        lse: OptionalArray,
        params: TileSchedulerParams,
        scale: Float64,
        group: warps.Warpgroup,
        dtype: Const[DType],
    ) -> None:
        """Pass the non-finite rows of all this warpgroup's tiles to the fallback, 16 rows for each warp."""
        q, k, v, out = arrays
        if group.elect():
            ptx.cp_async_bulk_wait_group(0)  # for the writes; `store_wait` covers only the reads of `buffer`
        group.sync()
        for iteration in range(get_iteration_count(params)):
            batch, head, tile = get_work_tile(iteration, params)
            kv_head = head // params.group_size
            fallback = Fallback(k[batch, kv_head], v[batch, kv_head], scale, head_dim, dtype)
            first_query = tile * tile_m + 64 * (group.index - 1) + 16 * group.warp
            for query in range(first_query, min(first_query + 16, q.shape[2])):
                q_row, out_row = ptx.ptr(q, batch, head, query, 0), ptx.ptr(out, batch, head, query, 0)
                if fallback.is_required(out_row, 0, head_dim // 2):
                    key_count = min(query + 1, k.shape[2]) if causal else k.shape[2]
                    row_lse = fallback.recompute_row(q_row, key_count, out_row, 0, head_dim // 2)
                    if len(lse) > 0 and warps.lane() == 0:
                        lse[0][batch, head, query] = row_lse

    @device_function
    def reallocate_registers(producer: Const[bool]) -> None:
        if consumer_count > 1:
            if producer:
                ptx.setmaxnreg_dec(producer_registers)
            else:
                ptx.setmaxnreg_inc(consumer_registers)

    @cuda.jit(launch_bounds=(128 * (consumer_count + 1), 1))
    def fmha_forward(
        q_map: TensorMapParameter,
        k_map: TensorMapParameter,
        v_map: TensorMapParameter,
        out_map: TensorMapParameter,
        lse: OptionalArray,
        params: TileSchedulerParams,
        scale: Float32,
        arrays: tuple[Array, ...],
        fallback_scale: Float64,
    ) -> None:
        """`arrays` are q, k, v and out again, for the fallback. Both scales include the factor log2(e)."""
        group = warps.warpgroup()
        if group.index == 0 and group.elect():
            ptx.prefetch_tensormap(k_map)
            ptx.prefetch_tensormap(q_map)
            ptx.prefetch_tensormap(v_map)
            ptx.prefetch_tensormap(out_map)
        q_stages = Stages(smem.tiles(1, (tile_m, head_dim), q_map.dtype, 128), pipeline.create(1, 2 * tile_m))
        kv_tiles = smem.tiles(stage_count, (tile_n, head_dim), k_map.dtype, 128)
        kv_stages = Stages(kv_tiles, pipeline.create(stage_count, 2 * tile_m))
        ptx.griddepcontrol_wait()
        ptx.griddepcontrol_launch_dependents()
        if group.index == 0:
            reallocate_registers(producer=True)
            if group.elect():
                produce(q_stages, kv_stages, q_map, k_map, v_map, params)
        else:
            reallocate_registers(producer=False)
            if consume(q_stages, kv_stages, out_map, lse, params, scale, group):
                recompute_rows(arrays, lse, params, fallback_scale, group, out_map.dtype)

    return fmha_forward
