"""All-reduce across a warp, a block or a cluster: every thread gets the same result, bit for bit.

A value is a 32-bit or 64-bit scalar, a complex number, or a tuple of them. `op` is "sum", "min" or "max",
applied to each scalar; or a tuple with one of those per scalar; or a device function of two values. That
function must be associative, but need not be commutative: values are combined in thread order. The result has
the value's types.
"""

import numpy as np
from numba import cuda

from numba_hopper import ptx
from numba_hopper.device import cluster as clusters
from numba_hopper.device import warps
from numba_hopper.device.collectives import (
    ReduceOp,
    Words,
    apply_op,
    cast_like,
    check_dtype,
    check_lanes,
    check_op,
    get_block_size,
    load_value,
    shuffle,
    store_words,
    to_words,
)
from numba_hopper.errors import Invalid
from numba_hopper.isa.value_types import Integer, Numbers, Pointer, ScalarType
from numba_hopper.lang import Const, Record, allocate, compile_time, device_function, registers, unroll
from numba_hopper.lang.primitives import unify_type
from numba_hopper.limits import MAX_CLUSTER_SIZE, WARP_SIZE

__all__ = ["BlockReducer", "ClusterReducer", "block", "cluster", "warp"]


@device_function
def _reduce_tree(value: Numbers, op: ReduceOp, count: Integer, lanes: Integer) -> Numbers:
    lane_in_group = warps.lane() & (lanes - 1)
    first = warps.lane() - lane_in_group
    for level in unroll(5):
        if 1 << level < lanes:
            partner = np.int32(lane_in_group + (1 << level))
            other = shuffle(value, first + min(partner, np.int32(count - 1)))
            if partner < count:
                value = cast_like(apply_op(value, other, op), value)
    return shuffle(value, first)


@compile_time
def _is_integer(dtype: ScalarType, max_itemsize: int) -> bool:
    return np.dtype(dtype).kind in "iu" and np.dtype(dtype).itemsize <= max_itemsize


@device_function
def _reduce_scalar(
    value: Numbers, op: Const[ReduceOp], count: Integer, lanes: Integer, dtype: Const[ScalarType]
) -> Numbers:
    if _is_integer(check_dtype(dtype), 4) and lanes == WARP_SIZE:
        if op == "sum":
            return ptx.redux_sync("add", value if warps.lane() < count else type(value)(0))
        return ptx.redux_sync(op, value)
    return _reduce_tree(value, op, count, lanes)


@device_function
def _reduce_elementwise(value: Numbers, op: Const[ReduceOp], count: Integer, lanes: Integer) -> Numbers:
    if not isinstance(value, tuple):
        check_op(op, 0)
        return _reduce_scalar(value, op, count, lanes, type(value))
    check_op(op, len(value))
    if isinstance(op, str):
        return _reduce_elementwise(value, (op,) * len(value), count, lanes)
    if len(value) == 1:
        return (_reduce_elementwise(value[0], op[0], count, lanes),)
    head = _reduce_elementwise(value[0], op[0], count, lanes)
    return (head,) + _reduce_elementwise(value[1:], op[1:], count, lanes)  # noqa: RUF005


@device_function
def _reduce_lanes(value: Numbers, op: ReduceOp, count: Integer, lanes: Integer) -> Numbers:
    """Reduce the first `count` values in each group of `lanes`. The other lanes hold duplicates."""
    if isinstance(op, (str, tuple)):
        return _reduce_elementwise(value, op, count, lanes)
    return _reduce_tree(value, op, count, lanes)


@device_function
def warp(value: Numbers, op: ReduceOp = "sum", lanes: int = WARP_SIZE) -> Numbers:
    """Reduce across the warp, or across each group of `lanes` consecutive lanes. The whole warp calls it.

    `lanes` is a power of two up to 32, and need not be a constant. Any other value traps.
    """
    check_lanes(lanes)
    return _reduce_warp(unify_type(value, "warp"), op, lanes)


@device_function
def _reduce_warp(value: Numbers, op: ReduceOp, lanes: Integer) -> Numbers:
    active_lanes = np.int32(get_block_size() - (warps.thread() & -lanes))  # the last warp may be partial
    return _reduce_lanes(value, op, min(np.int32(lanes), active_lanes), lanes)


class BlockReducer(Record):
    """The shared memory for any number of reductions across a block, made by `reduce.block`."""

    slots: Pointer  # one for each warp, and then one for the result
    words: Const[int]

    def reduce(self, value: Numbers, op: ReduceOp = "sum") -> Numbers:
        """Reduce `value` across the block. All its threads call it, and it synchronizes them."""
        return self._broadcast(self._reduce_to_first_warp(unify_type(value, "block"), op))

    def _reduce_to_first_warp(self, value: Numbers, op: ReduceOp) -> Numbers:
        """Return the block's result in the first warp, and a partial result in the others."""
        total = _reduce_warp(value, op, WARP_SIZE)
        if warps.lane() == 0:
            store_words(self.slots + (warps.thread() >> 5) * self.words, to_words(total), self.words)
        cuda.syncthreads()
        if warps.thread() < WARP_SIZE:
            total = self._reduce_slots(self.slots, (get_block_size() + WARP_SIZE - 1) >> 5, total, op)
        return total

    def _reduce_slots(self, slots: Pointer, count: Integer, example: Numbers, op: ReduceOp) -> Numbers:
        slot = slots + min(np.int32(warps.lane()), np.int32(count - 1)) * self.words
        return _reduce_lanes(load_value(slot, 0, example)[0], op, np.int32(count), WARP_SIZE)

    def _broadcast(self, total: Numbers) -> Numbers:
        slot = self.slots + WARP_SIZE * self.words
        if warps.thread() == 0:
            store_words(slot, to_words(total), self.words)
        cuda.syncthreads()
        return load_value(slot, 0, total)[0]


class ClusterReducer(BlockReducer):
    """The shared memory and mbarriers for any number of cluster reductions, made by `reduce.cluster`.

    Each block sends its result to every block. The mbarriers and receive buffers are double-buffered: a
    remote block can be one reduction ahead, but not two, because it needs this block's result to complete
    one.
    """

    barriers: Pointer
    receive_buffers: Pointer
    sums: Pointer  # per buffer, the running sum of remote additions; then its value at the previous reduction
    call_count: Pointer

    def reduce(self, value: Numbers, op: ReduceOp = "sum") -> Numbers:
        """Reduce `value` across the cluster. All its threads call it, and may exit right after."""
        total = self._reduce_to_first_warp(unify_type(value, "cluster"), op)
        if warps.thread() < WARP_SIZE and clusters.size() > 1:
            if isinstance(op, str) and not isinstance(value, tuple):
                total = self._exchange_scalar(total, op, type(total))
            else:
                total = self._exchange(total, to_words(total), op)
            self.call_count[0] += 1
        return self._broadcast(total)

    def _exchange(self, total: Numbers, words: Words, op: ReduceOp) -> Numbers:
        return self._reduce_slots(self._all_gather(words), clusters.size(), total, op)

    def _all_gather(self, words: Words) -> Pointer:
        """Return a slot with the `words` of each block. The first warp calls it, then counts the call."""
        buffer_index, remote_rank = self.call_count[0] & 1, warps.lane()
        receive_buffer = self.receive_buffers + buffer_index * MAX_CLUSTER_SIZE * self.words
        if remote_rank < clusters.size():
            slot = ptx.mapa(receive_buffer + clusters.rank() * self.words, remote_rank)
            for i in unroll(len(words)):
                ptx.st_async(slot + i, words[i], ptx.mapa(self.barriers + buffer_index, remote_rank))
        self._wait_for_bytes(4 * len(words) * clusters.size())
        return receive_buffer

    def _exchange_scalar(self, total: Numbers, op: Const[str], dtype: Const[ScalarType]) -> Numbers:
        """As `_exchange`. Integer sums use `red.async` into running totals, which need no clearing."""
        if not (op == "sum" and _is_integer(dtype, 8)):
            return self._exchange(total, to_words(total), op)
        buffer_index, remote_rank = self.call_count[0] & 1, warps.lane()
        if remote_rank < clusters.size() and remote_rank != clusters.rank():
            remote_sum = ptx.mapa(self.sums + buffer_index, remote_rank)
            ptx.red_async(
                "add", remote_sum, np.int64(total), ptx.mapa(self.barriers + buffer_index, remote_rank)
            )
        self._wait_for_bytes(8 * (clusters.size() - 1))
        if remote_rank != 0:
            return total
        added = self.sums[buffer_index] - self.sums[2 + buffer_index]
        self.sums[2 + buffer_index] = self.sums[buffer_index]
        return cast_like(np.int64(total) + added, total)

    def _wait_for_bytes(self, nbytes: Integer) -> None:
        bar = self.barriers + (self.call_count[0] & 1)
        if warps.lane() == 0:
            ptx.mbarrier_arrive_expect_tx(bar, nbytes)
        ptx.mbarrier_wait_parity(bar, self.call_count[0] >> 1 & 1)


@compile_time
def _count_words(nbytes: int) -> int:
    if nbytes not in range(4, 129, 4):
        raise Invalid(f"nbytes is {nbytes}, but must be a multiple of 4 up to 128")
    return nbytes // 4


@device_function
def block(nbytes: Const[int] = 16) -> BlockReducer:
    """Create a `BlockReducer` for values of up to `nbytes`, a multiple of 4 up to 128."""
    words = _count_words(nbytes)
    return BlockReducer(allocate((WARP_SIZE + 1) * nbytes, 16).view(np.int32), words)


@device_function
def cluster(nbytes: Const[int] = 16) -> ClusterReducer:
    """Create a `ClusterReducer` for values of up to `nbytes`. The whole cluster calls it.

    It waits for every block to start, so issue long copies first. The cluster size may be set at the launch,
    from 1 up to the number of threads in a block; a larger cluster traps.
    """
    local = block(nbytes)
    barriers, sums = allocate(16, 8).view(np.uint64), allocate(32, 8).view(np.int64)
    receive_buffers = allocate(2 * MAX_CLUSTER_SIZE * nbytes, 16).view(np.int32)
    call_count = ptx.ptr(registers(1, np.int32))
    call_count[0] = 0
    if clusters.size() > 1:
        if clusters.size() > get_block_size():
            ptx.trap()
        if warps.thread() == 0:
            for buffer_index in unroll(2):
                ptx.mbarrier_init(barriers + buffer_index, 1)
                sums[buffer_index] = sums[2 + buffer_index] = 0
            ptx.fence_mbarrier_init()
            ptx.fence_sync_restrict("release")
        clusters.arrive(sem="relaxed")
        clusters.wait()
    return ClusterReducer(local.slots, local.words, barriers, receive_buffers, sums, call_count)
