"""Prefix scans across a warp, a block or a cluster, in the order of blocks, then threads.

Values and `op` are as in `reduce`. Each thread gets the combination of all values up to its own, or before
its own if `exclusive`. `initial`, which is the same in all threads, is combined before the first value. An
exclusive scan with a device function needs it; for a named `op` it defaults to the identity.
"""

import math

import numpy as np
from numba import cuda

from numba_hopper.device import cluster as clusters
from numba_hopper.device import reduce, warps
from numba_hopper.device.collectives import (
    ReduceOp,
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
from numba_hopper.isa.value_types import Integer, Number, Numbers, Pointer, ScalarType
from numba_hopper.lang import Const, Record, allocate, compile_time, device_function, static_assert, unroll
from numba_hopper.lang.primitives import unify_type
from numba_hopper.limits import WARP_SIZE

__all__ = ["BlockScanner", "ClusterScanner", "block", "cluster", "warp"]


@device_function
def _combine(a: Numbers, b: Numbers, op: ReduceOp) -> Numbers:
    """Return `op` of the earlier value `a` and the later `b`, with the types of `a`."""
    if not isinstance(op, (str, tuple)):
        return cast_like(op(a, b), a)
    if not isinstance(a, tuple):
        check_op(op, 0)
        return cast_like(apply_op(a, b, op), a)
    check_op(op, len(a))
    if isinstance(op, str):
        return _combine(a, b, (op,) * len(a))
    if len(a) == 1:
        return (_combine(a[0], b[0], op[0]),)
    return (_combine(a[0], b[0], op[0]),) + _combine(a[1:], b[1:], op[1:])  # noqa: RUF005


@compile_time
def _get_identity(op: str, dtype: ScalarType) -> float:
    dtype = check_dtype(dtype)
    if op == "sum":
        return 0
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).max if op == "min" else np.iinfo(dtype).min)
    return math.inf if op == "min" else -math.inf


@device_function
def _make_scalar_identity(op: Const[str], dtype: Const[ScalarType]) -> Number:
    return dtype(_get_identity(op, dtype))


@device_function
def _make_identity(example: Numbers, op: ReduceOp) -> Numbers:
    static_assert(isinstance(op, (str, tuple)), "an exclusive scan with a device function needs initial=")
    if not isinstance(example, tuple):
        return _make_scalar_identity(op, type(example))
    if isinstance(op, str):
        return _make_identity(example, (op,) * len(example))
    if len(example) == 1:
        return (_make_identity(example[0], op[0]),)
    return (_make_identity(example[0], op[0]),) + _make_identity(example[1:], op[1:])  # noqa: RUF005


@device_function
def _scan_lanes(value: Numbers, op: ReduceOp, lanes: Integer) -> Numbers:
    """Return the inclusive scan of each group of `lanes`. It reads no later lane, which need not exist."""
    lane = warps.lane()
    for level in unroll(5):
        if 1 << level < lanes:
            has_source = lane & (lanes - 1) >= 1 << level
            earlier = shuffle(value, np.int32(lane - (1 << level)) if has_source else lane)
            if has_source:
                value = _combine(earlier, value, op)
    return value


@device_function
def _select_result(inclusive: Numbers, exclusive: Const[bool]) -> Numbers:
    """Return this lane's inclusive scan, or with `exclusive` the previous lane's; lane 0 gets its own."""
    if exclusive:
        return shuffle(inclusive, max(np.int32(warps.lane() - 1), np.int32(0)))
    return inclusive


@device_function
def _apply_initial(
    prefix: Numbers, op: ReduceOp, initial: Numbers, exclusive: Const[bool], is_first: bool
) -> Numbers:
    """Combine `initial` and `prefix`. In an exclusive scan, the first thread's `prefix` is ignored."""
    if initial is None:
        if exclusive:
            return _make_identity(prefix, op) if is_first else prefix
        return prefix
    if exclusive and is_first:
        return cast_like(initial, prefix)
    return _combine(cast_like(initial, prefix), prefix, op)


@device_function
def warp(
    value: Numbers,
    op: ReduceOp = "sum",
    lanes: int = WARP_SIZE,
    *,
    exclusive: Const[bool] = False,
    initial: Numbers = None,
) -> Numbers:
    """Scan across the warp, or across each group of `lanes` consecutive lanes. The whole warp calls it.

    `lanes` is a power of two up to 32, and need not be a constant. Any other value traps.
    """
    check_lanes(lanes)
    prefix = _select_result(_scan_lanes(unify_type(value, "warp"), op, lanes), exclusive)
    return _apply_initial(prefix, op, initial, exclusive, warps.lane() & (lanes - 1) == 0)


class BlockScanner(Record):
    """The shared memory for any number of scans across a block, made by `scan.block`."""

    reducer: reduce.BlockReducer  # its slots hold each warp's total, and then the total of all
    prefixes: Pointer  # a slot for each warp, with the combination of all values before that warp's

    def scan(
        self, value: Numbers, op: ReduceOp = "sum", *, exclusive: Const[bool] = False, initial: Numbers = None
    ) -> Numbers:
        """Return this thread's prefix. All the threads call it, and it synchronizes each block."""
        return self.scan_with_total(value, op, exclusive=exclusive, initial=initial)[0]

    def scan_with_total(
        self, value: Numbers, op: ReduceOp = "sum", *, exclusive: Const[bool] = False, initial: Numbers = None
    ) -> tuple[Numbers, Numbers]:
        """As `scan`, and also return the combination of `initial` and all the values."""
        slots, words, thread, lane = self.reducer.slots, self.reducer.words, warps.thread(), warps.lane()
        inclusive = _scan_lanes(self._unify_type(value), op, WARP_SIZE)
        if lane == WARP_SIZE - 1 or thread == get_block_size() - 1:
            store_words(slots + (thread >> 5) * words, to_words(inclusive), words)
        cuda.syncthreads()
        if thread < WARP_SIZE:
            self._scan_warp_totals(inclusive, op)
        cuda.syncthreads()

        prefix, index = _select_result(inclusive, exclusive), self._get_rank() * get_block_size() + thread
        if index - lane > 0:
            earlier = load_value(self.prefixes + (thread >> 5) * words, 0, prefix)[0]
            prefix = earlier if exclusive and lane == 0 else _combine(earlier, prefix, op)
        total = load_value(slots + WARP_SIZE * words, 0, prefix)[0]
        return (
            _apply_initial(prefix, op, initial, exclusive, index == 0),
            _apply_initial(total, op, initial, False, False),
        )

    def _scan_warp_totals(self, example: Numbers, op: ReduceOp) -> None:
        """Fill `prefixes` and the total's slot. The first warp calls it."""
        slots, words, lane = self.reducer.slots, self.reducer.words, warps.lane()
        last_warp = np.int32((get_block_size() - 1) >> 5)
        inclusive = _scan_lanes(
            load_value(slots + min(lane, last_warp) * words, 0, example)[0], op, WARP_SIZE
        )
        earlier, total = self._scan_blocks(shuffle(inclusive, last_warp), op)
        if self._get_rank() > 0:
            inclusive = _combine(earlier, inclusive, op)
        if lane < last_warp:
            store_words(self.prefixes + (lane + 1) * words, to_words(inclusive), words)
        if lane == 0:
            store_words(self.prefixes, to_words(earlier), words)
            store_words(slots + WARP_SIZE * words, to_words(total), words)

    def _scan_blocks(self, total: Numbers, op: ReduceOp) -> tuple[Numbers, Numbers]:
        """Return the combination of the earlier blocks' `total`, if there are any, and of all blocks'."""
        return total, total

    def _unify_type(self, value: Numbers) -> Numbers:
        return unify_type(value, "block")

    def _get_rank(self) -> Integer:
        return 0


class ClusterScanner(BlockScanner):
    """The shared memory and mbarriers for any number of scans across a cluster, made by `scan.cluster`."""

    def _scan_blocks(self, total: Numbers, op: ReduceOp) -> tuple[Numbers, Numbers]:
        if clusters.size() == 1:
            return total, total
        totals, last_rank = self.reducer._all_gather(to_words(total)), np.int32(clusters.size() - 1)  # type: ignore[attr-defined]
        self.reducer.call_count[0] += 1  # type: ignore[attr-defined]
        slot = totals + min(warps.lane(), last_rank) * self.reducer.words
        inclusive = _scan_lanes(load_value(slot, 0, total)[0], op, WARP_SIZE)
        return shuffle(inclusive, max(np.int32(clusters.rank() - 1), np.int32(0))), shuffle(
            inclusive, last_rank
        )

    def _unify_type(self, value: Numbers) -> Numbers:
        return unify_type(value, "cluster")

    def _get_rank(self) -> Integer:
        return clusters.rank()


@device_function
def block(nbytes: Const[int] = 16) -> BlockScanner:
    """Create a `BlockScanner` for values of up to `nbytes`, a multiple of 4 up to 128."""
    return BlockScanner(reduce.block(nbytes), allocate(WARP_SIZE * nbytes, 16).view(np.int32))


@device_function
def cluster(nbytes: Const[int] = 16) -> ClusterScanner:
    """Create a `ClusterScanner` for values of up to `nbytes`, with the rules of `reduce.cluster`."""
    return ClusterScanner(reduce.cluster(nbytes), allocate(WARP_SIZE * nbytes, 16).view(np.int32))
