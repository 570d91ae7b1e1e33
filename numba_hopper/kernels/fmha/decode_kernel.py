"""The split-KV decoding kernel: one query token against a KV cache that the blocks of a cluster divide.

A cluster serves the query heads that share a KV head (GQA). Its blocks take the KV tiles round-robin, and
each consumer warp takes 16 keys of a tile and keeps its own online softmax. The MMAs are transposed, with
keys along M and heads along N, so that 8 heads fill an `mma_sync`. The warps' partial results are merged in
shared memory, then sent with `st_async` to the block that merges and stores them. So there is no workspace
and no second kernel.
"""

import functools

import numpy as np
from numba import cuda

from numba_hopper import (
    Const,
    Record,
    cluster,
    device_function,
    pipeline,
    ptx,
    registers,
    smem,
    unroll,
    warps,
)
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
from numba_hopper.kernels.common.constants import LOWEST
from numba_hopper.kernels.fmha.common import Stages
from numba_hopper.kernels.fmha.fallback import Fallback, has_nonfinite

HEADS_PER_MMA = 8
_ZERO = np.float32(0)

type Coordinates = tuple[Int, Int, Int]
"""A cluster's batch index, its KV head, and its first query head within that KV head's group."""
type PartialVector = tuple[tuple[Float32, Float32], tuple[Float32, ...]]
"""The maximum score and the sum of weights, and then four elements of the unnormalized output."""


@device_function
def _make_filled_registers(count: Const[int], value: Float32) -> Pointer:
    values = ptx.ptr(registers(count, np.float32))
    for i in unroll(count):
        values[i] = value
    return values


@device_function
def _merge_partials(
    stats: Pointer, values: Pointer, count: Const[int], stats_stride: int, values_stride: int
) -> PartialVector:
    """Merge `count` partial vectors in shared memory."""
    merged_max = LOWEST
    for i in unroll(count):
        merged_max = ptx.max(merged_max, stats[i * stats_stride])
    total = a = b = c = d = _ZERO
    for i in unroll(count):
        maximum, weight = ptx.ld(stats + i * stats_stride, 2)
        e, f, g, h = ptx.ld(values + i * values_stride, 4)
        factor = ptx.ex2_approx(maximum - merged_max, ftz=True)
        total += factor * weight
        a, b, c, d = a + factor * e, b + factor * f, c + factor * g, d + factor * h
    return (merged_max, total), (a, b, c, d)


class WarpState(Record):
    """A warp's online softmax and output, in tiles of 8 heads. A lane has a part of two heads per tile."""

    q: Pointer  # the B fragments of `K @ Q.T`
    maxima: Pointer
    sums: Pointer
    out: Pointer  # the accumulators of a head_dim x 8 matrix
    head_dim: Const[int]

    def get_head_tile(self, j: int) -> "WarpState":
        """Return the state of the heads from `8 * j` on."""
        dim = self.head_dim
        return WarpState(
            self.q + j * (dim // 8), self.maxima + 2 * j, self.sums + 2 * j, self.out + j * (dim // 4), dim
        )

    def update_softmax(self, scores: Pointer, dtype: Const[DType]) -> tuple[Int, Int]:
        """Add the scores of 16 keys, and return their weights as the B fragment of `V.T @ P.T`."""
        for head in unroll(2):
            maximum = ptx.max(scores[head], scores[head + 2])
            for bit in unroll(2, 5):
                maximum = ptx.max(maximum, cuda.shfl_xor_sync(warps.FULL_MASK, maximum, 1 << bit))
            maximum = ptx.max(maximum, self.maxima[head])
            factor = ptx.ex2_approx(self.maxima[head] - maximum, ftz=True)
            self.maxima[head] = maximum
            for i in unroll(head, 4, 2):
                scores[i] = ptx.ex2_approx(scores[i] - maximum, ftz=True)
            self.sums[head] = self.sums[head] * factor + (scores[head] + scores[head + 2])
            for i in unroll(head, self.head_dim // 4, 2):
                self.out[i] *= factor
        upper, lower = ptx.cvt((scores[0], scores[1]), dtype), ptx.cvt((scores[2], scores[3]), dtype)
        return ptx.movmatrix(upper), ptx.movmatrix(lower)

    def store(self, rows: Pointer, pitch: int) -> None:
        """Store a row for each head: its unnormalized output, its maximum and its sum of weights."""
        lane = warps.lane()
        for head in unroll(2):
            row, total = rows + (2 * (lane & 3) + head) * pitch, self.sums[head]
            for bit in unroll(2, 5):
                total += cuda.shfl_xor_sync(warps.FULL_MASK, total, 1 << bit)
            for i in unroll(self.head_dim // 8):
                row[8 * i + (lane >> 2)] = self.out[2 * i + head]
            if lane < 4:
                ptx.st(row + self.head_dim, (self.maxima[head], total))


@functools.cache
def make_decode_kernel(
    head_dim: int, head_tiles: int, cluster_size: int, warp_count: int, stage_count: int
) -> Kernel:
    """Return the kernel whose clusters serve `8 * head_tiles` heads, with `warp_count` consumer warps."""
    tile_n, head_count, thread_count = 16 * warp_count, HEADS_PER_MMA * head_tiles, 32 * warp_count
    pitch = head_dim + 4  # of a row that `WarpState.store` writes
    vectors_per_head = head_dim // 4  # the epilogue works on vectors of 4 elements
    vector_count = head_count * vectors_per_head
    vectors_per_block = vector_count // cluster_size

    @device_function
    def get_first_key(start: Int, length: Int) -> Int:
        """Shift the last tile back to end at `length`, so that no later token is read."""
        return min(np.int32(start), np.int32(length - tile_n))

    @device_function
    def produce(
        stages: Stages,
        k_map: TensorMapParameter,
        v_map: TensorMapParameter,
        batch: Int,
        kv_head: Int,
        length: Int,
    ) -> None:
        start = np.int32(cluster.rank() * tile_n)
        while start < length:
            stages.load(k_map, (batch, kv_head, get_first_key(start, length), 0))
            stages.load(v_map, (batch, kv_head, get_first_key(start, length), 0))
            start = np.int32(start + cluster_size * tile_n)

    @device_function
    def make_warp_state(q: Array, batch: Int, kv_head: Int, first_head: Int) -> WarpState:
        """Load the queries from `first_head` on. The last head of the group pads the tile."""
        words, lane = ptx.ptr(registers(head_tiles * head_dim // 8, np.uint32)), warps.lane()
        for j in unroll(head_tiles):
            head = min(first_head + HEADS_PER_MMA * j + (lane >> 2), q.shape[2] - 1)
            row = ptx.ptr(q, batch, kv_head, head, lane & 3)
            for i in unroll(head_dim // 8):
                words[j * (head_dim // 8) + i] = row[4 * i]
        maxima, sums = (
            _make_filled_registers(2 * head_tiles, LOWEST),
            _make_filled_registers(2 * head_tiles, 0),
        )
        return WarpState(words, maxima, sums, _make_filled_registers(head_tiles * head_dim // 4, 0), head_dim)

    @device_function
    def compute_scores(state: WarpState, k: smem.Tile, scale: Float32, masked_count: Int) -> Pointer:
        """Return the scaled scores of 16 keys, with -inf for the first `masked_count`."""
        lane = warps.lane()
        scores = _make_filled_registers(8 * head_tiles, 0)  # two independent accumulators per head tile
        for i in unroll(head_dim // 16):
            a = ptx.ldmatrix(k.pointer(lane & 15, 16 * i + (lane >> 4) * 8), 4)
            for j in unroll(head_tiles):
                b = state.get_head_tile(j).q + 2 * i
                ptx.mma_sync(scores + 4 * (j + i % 2 * head_tiles), a, (b[0], b[1]), atype=k.dtype)
        for i in unroll(4 * head_tiles):
            score = ptx.mul(scores[i] + scores[i + 4 * head_tiles], scale)
            scores[i] = score if np.int32((lane >> 2) + (i & 2) * 4) >= masked_count else np.float32(-np.inf)
        return scores

    @device_function
    def consume(state: WarpState, stages: Stages, warp: int, scale: Float32, length: Int) -> None:
        lane, weights = warps.lane(), ptx.ptr(registers(2 * head_tiles, np.uint32))
        start = np.int32(cluster.rank() * tile_n)
        while start < length:
            k = stages.wait().part((16, head_dim), warp)
            scores = compute_scores(
                state, k, scale, np.int32(start - get_first_key(start, length) - 16 * warp)
            )
            stages.pipe.release()
            for j in unroll(head_tiles):
                weights[2 * j], weights[2 * j + 1] = state.get_head_tile(j).update_softmax(
                    scores + 4 * j, k.dtype
                )

            v = stages.wait().part((16, head_dim), warp)
            for i in unroll(head_dim // 16):
                a = ptx.ldmatrix(v.pointer((lane & 7) + (lane >> 4) * 8, 16 * i + (lane & 8)), 4, trans=True)
                for j in unroll(head_tiles):
                    b = weights[2 * j], weights[2 * j + 1]
                    ptx.mma_sync(state.get_head_tile(j).out + 4 * i, a, b, atype=v.dtype)
            stages.pipe.release()
            start = np.int32(start + cluster_size * tile_n)

    @device_function
    def store_vector(
        out: Array, coords: Coordinates, vector: int, merged: PartialVector, dtype: Const[DType]
    ) -> bool:
        """Normalize and store a vector, unless its head is padding. Return whether it is not finite."""
        batch, kv_head, first_head = coords
        head, total = first_head + vector // vectors_per_head, merged[0][1]
        if head >= out.shape[2]:
            return False
        factor = ptx.rcp_approx(total, ftz=True)  # with no keys this gives NaN, and the fallback stores zeros
        a, b, c, d = merged[1]
        words = ptx.cvt((a * factor, b * factor), dtype), ptx.cvt((c * factor, d * factor), dtype)
        ptx.st(ptx.ptr(out, batch, kv_head, head, 2 * (vector % vectors_per_head)), words)
        return has_nonfinite(words, 2, dtype)

    @device_function
    def run_epilogue(
        state: WarpState, stages: Stages, barrier: Pointer, warp: int, out: Array, coords: Coordinates
    ) -> bool:
        """Merge the warps' partial results, and then reduce-scatter the vectors across the cluster.

        Return whether any output of this block is not finite.
        """
        rows = smem.tile((warp_count * head_count, pitch), np.float32, at=stages.tiles).pointer(0, 0)
        thread, rank, dtype = cuda.threadIdx.x, cluster.rank(), stages.tiles[0].dtype
        ptx.bar_sync(1, thread_count, aligned=True)  # for the last reads of the stages, which `rows` aliases
        for j in unroll(head_tiles):
            state.get_head_tile(j).store(rows + (warp * head_count + HEADS_PER_MMA * j) * pitch, pitch)
        ptx.bar_sync(1, thread_count, aligned=True)
        if cluster_size > 1:
            values = smem.tile(4 * vector_count, np.float32).pointer(0)
            stats = smem.tile(2 * vector_count, np.float32).pointer(0)
            if thread == 0:
                ptx.mbarrier_arrive_expect_tx(barrier, (4 + 2) * 4 * vector_count)
            cluster.wait()  # for the initialization of every block's `barrier`

        nonfinite = False
        for i in unroll(0, vector_count, thread_count):
            vector = i + thread
            if vector_count >= thread_count or vector < vector_count:
                row, stride = rows + vector // vectors_per_head * pitch, head_count * pitch
                merged = _merge_partials(
                    row + head_dim, row + 4 * (vector % vectors_per_head), warp_count, stride, stride
                )
                if cluster_size == 1:
                    nonfinite |= store_vector(out, coords, vector, merged, dtype)
                else:
                    owner = vector // vectors_per_block
                    slot, remote_barrier = (
                        vector + (rank - owner) * vectors_per_block,
                        ptx.mapa(barrier, owner),
                    )
                    ptx.st_async(ptx.mapa(stats + 2 * slot, owner), merged[0], remote_barrier)
                    ptx.st_async(ptx.mapa(values + 4 * slot, owner), merged[1], remote_barrier)
        if cluster_size > 1:
            for i in unroll(0, vectors_per_block, thread_count):
                slot = i + thread
                if slot < vectors_per_block:
                    ptx.mbarrier_wait_parity(barrier, 0, scope="cta")
                    merged = _merge_partials(
                        stats + 2 * slot,
                        values + 4 * slot,
                        cluster_size,
                        2 * vectors_per_block,
                        4 * vectors_per_block,
                    )
                    nonfinite |= store_vector(out, coords, rank * vectors_per_block + slot, merged, dtype)
        return ptx.bar_red("or", 2, thread_count, nonfinite, aligned=True)

    @device_function
    def recompute_rows(
        fallback: Fallback, q: Array, out: Array, coords: Coordinates, warp: int, length: Int
    ) -> None:
        """Pass the non-finite parts of rows that this block stored to the fallback, one for each warp."""
        batch, kv_head, first_head = coords
        for row in range(warp, np.int32(min(head_count, q.shape[2] - first_head)), np.int32(warp_count)):
            start = 2 * (cluster.rank() * vectors_per_block - row * vectors_per_head)
            q_row = ptx.ptr(q, batch, kv_head, first_head + row, 0)
            out_row = ptx.ptr(out, batch, kv_head, first_head + row, 0)
            if fallback.is_required(out_row, start, start + 2 * vectors_per_block):
                fallback.recompute_row(q_row, length, out_row, start, start + 2 * vectors_per_block)

    @device_function
    def run_block(
        q: Array,
        k_map: TensorMapParameter,
        v_map: TensorMapParameter,
        out: Array,
        lengths: tuple[Array, ...],
        capacity: Int,
        scale: Float32,
        kv: tuple[Array, Array],
        fallback_scale: Float64,
    ) -> None:
        """The kernel's body. In a device function, an `if` on a constant compiles only the branch taken."""
        clusters_per_kv_head = np.uint32((q.shape[2] + head_count - 1) // head_count)
        flat_kv_head, part = divmod(np.uint32(cuda.blockIdx.x // cluster_size), clusters_per_kv_head)
        batch, kv_head = divmod(flat_kv_head, np.uint32(q.shape[1]))
        warp, barrier = warps.index(), smem.tile(1, np.uint64).pointer(0)
        if warp == warp_count and ptx.elect_sync():
            ptx.prefetch_tensormap(k_map)
            ptx.prefetch_tensormap(v_map)
            ptx.mbarrier_init(barrier, 1)
            ptx.fence_mbarrier_init()
        tiles = smem.tiles(stage_count, (tile_n, head_dim), k_map.dtype, 128)
        stages = Stages(tiles, pipeline.create(stage_count, thread_count))
        if cluster_size > 1:
            cluster.dims(cluster_size)
            cluster.arrive(sem="relaxed")

        ptx.griddepcontrol_wait()
        ptx.griddepcontrol_launch_dependents()
        length = np.int32(max(min(np.int64(lengths[0][batch]), capacity), 0)) if len(lengths) else capacity
        if warp == warp_count:
            if ptx.elect_sync():
                produce(stages, k_map, v_map, batch, kv_head, length)
            if cluster_size > 1:
                cuda.syncwarp()
                cluster.wait()
        else:
            coords = batch, kv_head, np.int32(part) * head_count
            state = make_warp_state(q, batch, kv_head, coords[2])
            consume(state, stages, warp, scale, length)
            if run_epilogue(state, stages, barrier, warp, out, coords):
                k, v = kv[0][batch, kv_head], kv[1][batch, kv_head]
                recompute_rows(
                    Fallback(k, v, fallback_scale, head_dim, k_map.dtype), q, out, coords, warp, length
                )

    @cuda.jit(launch_bounds=(thread_count + 32, 2))
    def fmha_decode(
        q: Array,
        k_map: TensorMapParameter,
        v_map: TensorMapParameter,
        out: Array,
        lengths: tuple[Array, ...],
        capacity: Int,
        scale: Float32,
        kv: tuple[Array, Array],
        fallback_scale: Float64,
    ) -> None:
        """`q`, `out` and `kv` hold pairs of elements as `uint32`. `lengths` is one array, or none."""
        run_block(q, k_map, v_map, out, lengths, capacity, scale, kv, fallback_scale)

    return fmha_decode
