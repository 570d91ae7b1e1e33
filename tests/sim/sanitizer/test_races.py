"""Ordinary accesses, atomics and fences."""

import numpy as np
import pytest
from numba import cuda

from numba_hopper import cluster, ptx
from numba_hopper.errors import DataRace, Misuse


def zeros(*shape):
    return np.zeros(shape, np.int32)


def test_missing_barrier_is_reported_even_with_a_correct_result(assert_raises_for_all_seeds):
    @cuda.jit
    def kernel(out):
        buffer = cuda.shared.array(64, np.int32)
        t = cuda.threadIdx.x
        buffer[t] = 0 * t
        out[t] = buffer[63 - t]

    expected_substrings = ("`buffer[", "cuda.syncthreads()")
    assert_raises_for_all_seeds(
        DataRace,
        kernel,
        (1, 64),
        zeros(64),
        expected_substrings=expected_substrings,
        source_lines=("buffer[t] = 0 * t", "= buffer[63 - t]"),
    )


def test_a_write_must_wait_for_every_reader(assert_raises_for_all_seeds):
    @cuda.jit
    def kernel(out):
        cell = cuda.shared.array(1, np.int32)
        t = cuda.threadIdx.x
        if t == 0:
            cell[0] = 1
        cuda.syncthreads()
        out[t] = cell[0]
        if t < 64:
            ptx.bar_sync(1, 64)
        if t == 0:
            cell[0] = 2

    assert_raises_for_all_seeds(
        DataRace,
        kernel,
        (1, 96),
        zeros(96),
        expected_substrings=("`cell`",),
        source_lines=("= cell[0]", "cell[0] = 2"),
    )


@pytest.mark.parametrize("synchronized", [False, True])
def test_lanes_of_a_warp_need_syncwarp_and_a_shuffle_is_not_enough(
    assert_raises_for_all_seeds, assert_output, synchronized
):
    @cuda.jit
    def kernel(out):
        buffer = cuda.shared.array(32, np.int32)
        t = cuda.threadIdx.x
        buffer[t] = t
        other = cuda.shfl_xor_sync(0xFFFFFFFF, t, 1)
        if synchronized:
            cuda.syncwarp()
        out[t] = buffer[other]

    if synchronized:
        assert_output(kernel, (1, 32), zeros(32), expected=np.arange(32) ^ 1)
    else:
        assert_raises_for_all_seeds(
            DataRace, kernel, (1, 32), zeros(32), expected_substrings=("cuda.syncwarp()",)
        )


def test_accesses_of_different_widths_race_only_where_they_overlap(
    assert_raises_for_all_seeds, assert_output
):
    @cuda.jit
    def kernel(out, reach):
        buffer = cuda.shared.array(64, np.int32)
        t = cuda.threadIdx.x
        ptx.st(ptx.ptr(buffer, 4 * t), (0, 0, 0, 0))
        cuda.syncthreads()
        ptx.ptr(buffer).view(np.uint8)[16 * t + reach] = 1
        out[t] = buffer[4 * t + 3]

    assert_output(kernel, (1, 15), zeros(15), 15, expected=2**24)
    assert_raises_for_all_seeds(DataRace, kernel, (1, 15), zeros(15), 28)


def test_blocks_race_on_global_memory(assert_raises_for_all_seeds):
    @cuda.jit
    def kernel(total):
        if cuda.threadIdx.x == 0:
            total[0] += 1

    assert_raises_for_all_seeds(
        DataRace,
        kernel,
        (3, 32),
        zeros(1),
        expected_substrings=("`total`", "First, block ", "Then thread 0 of block ", "Use atomics"),
    )


def test_overlapping_arguments_race(assert_raises_for_all_seeds):
    @cuda.jit
    def shift(target, source):
        target[cuda.threadIdx.x] = source[cuda.threadIdx.x]

    data = np.arange(33, dtype=np.int32)
    assert_raises_for_all_seeds(DataRace, shift, (1, 32), data[:-1], data[1:])


@pytest.mark.parametrize("reader", [0, 63])
def test_atomics_race_with_a_plain_read_but_not_with_each_other(
    assert_raises_for_all_seeds, assert_output, reader
):
    @cuda.jit
    def kernel(out, waits):
        cuda.atomic.add(out, 0, 1)
        if waits:
            cuda.syncthreads()
        if cuda.threadIdx.x == reader:
            out[1] = out[0]

    assert_output(kernel, (1, 64), zeros(2), True, expected=64)
    assert_raises_for_all_seeds(
        DataRace, kernel, (1, 64), zeros(2), False, expected_substrings=("atomically updates",)
    )


@pytest.mark.parametrize("scope", ["gpu", "cta"])
def test_a_block_may_spin_on_a_flag_that_a_later_block_releases(
    assert_raises_for_all_seeds, assert_output, scope
):
    @cuda.jit
    def kernel(out):
        if cuda.blockIdx.x == 2:
            out[1] = 5
            ptx.st(out, 1, sem="release", scope=scope)
        elif cuda.blockIdx.x == 0:
            while ptx.ld(out, sem="acquire", scope=scope) == 0:
                pass
            out[2] = out[1]

    if scope == "gpu":
        assert_output(kernel, (3, 1), zeros(3), expected=[1, 5, 5])
    else:
        assert_raises_for_all_seeds(DataRace, kernel, (3, 1), zeros(3))


def test_spinlock_orders_its_critical_sections(assert_output):
    @cuda.jit
    def kernel(out, lock):
        while cuda.atomic.cas(lock, 0, 0, 1) != 0:
            pass
        cuda.threadfence()
        out[0] += 1
        cuda.threadfence()
        cuda.atomic.exch(lock, 0, 0)

    assert_output(kernel, (2, 40), zeros(1), zeros(1), expected=80)


def test_exited_threads_do_not_block_a_barrier(assert_output):
    @cuda.jit
    def kernel(out):
        buffer = cuda.shared.array(96, np.int32)
        t = cuda.threadIdx.x
        buffer[t] = t
        if t >= 40:
            return
        cuda.syncthreads()
        out[t] = buffer[t + 50]

    assert_output(kernel, (1, 96), zeros(40), expected=np.arange(50, 90))


def test_a_named_barrier_where_half_arrive_and_half_wait(assert_output):
    @cuda.jit
    def kernel(out):
        buffer = cuda.shared.array(128, np.int32)
        t = cuda.threadIdx.x
        if t < 128:
            buffer[t] = t
            ptx.bar_arrive(1, 256)
        else:
            ptx.bar_sync(1, 256)
            out[t - 128] = buffer[255 - t]

    assert_output(kernel, (1, 256), zeros(128), expected=np.arange(128)[::-1])


def make_remote_access_kernel(before, after):
    @cuda.jit
    def kernel(out):
        cluster.dims(2)
        local_cell = cuda.shared.array(1, np.int32)
        if before:
            local_cell[0] = cluster.rank()
            cluster.sync()
            out[cluster.rank()] = cluster.map(local_cell, cluster.rank() ^ 1)[0]
        else:
            cluster.map(local_cell, cluster.rank() ^ 1)[0] = 1
        if after:
            cluster.sync()

    return kernel


def test_remote_access_must_be_within_the_target_ctas_lifetime(assert_raises_for_all_seeds, assert_output):
    assert_output(make_remote_access_kernel(True, True), (2, 1), zeros(2), expected=[1, 0])
    assert_raises_for_all_seeds(
        DataRace,
        make_remote_access_kernel(False, True),
        (2, 1),
        zeros(2),
        expected_substrings=("may not have started", "`local_cell`"),
    )
    assert_raises_for_all_seeds(
        DataRace,
        make_remote_access_kernel(True, False),
        (2, 1),
        zeros(2),
        expected_substrings=("can exit", "`local_cell`", "cluster.sync()"),
    )


def test_relaxed_cluster_barrier_does_not_make_writes_visible(assert_raises_for_all_seeds):
    @cuda.jit
    def kernel(out):
        cluster.dims(2)
        local_cell = cuda.shared.array(1, np.int32)
        local_cell[0] = 1
        cluster.arrive(sem="relaxed")
        cluster.wait()
        out[cluster.rank()] = ptx.mapa(local_cell, cluster.rank() ^ 1)[0]
        cluster.sync()

    assert_raises_for_all_seeds(
        DataRace, kernel, (2, 1), zeros(2), expected_substrings=("does not make writes visible",)
    )


def test_uninitialized_reads(assert_raises_for_all_seeds):
    @cuda.jit
    def kernel(out, local):
        table = cuda.shared.array((4, 8), np.int32)
        own = cuda.local.array(4, np.int32)
        own[0] = table[0, 0] = 1
        out[0] = own[2] if local else table[2, 5]

    assert_raises_for_all_seeds(
        Misuse, kernel, (1, 1), zeros(1), False, expected_substrings=("`table[2, 5]`", "uninitialized")
    )
    assert_raises_for_all_seeds(
        Misuse, kernel, (1, 1), zeros(1), True, expected_substrings=("`own[2]`", "uninitialized")
    )


def test_bounds_and_alignment(assert_raises_for_all_seeds):
    @cuda.jit
    def kernel(grid, case):
        row = cuda.shared.array(8, np.int32)
        if case == 0:
            grid[1, cuda.threadIdx.x] = 0
        elif case == 1:
            ptx.ptr(row, 4)[4] = 0
        else:
            ptx.st(ptx.ptr(row, 2), (0, 0, 0, 0))

    assert_raises_for_all_seeds(
        Misuse, kernel, (1, 6), zeros(2, 5), 0, expected_substrings=("(1, 5)", "`grid`", "(2, 5)", "thread 5")
    )
    assert_raises_for_all_seeds(
        Misuse, kernel, (1, 1), zeros(2, 5), 1, expected_substrings=("bytes 32 to 35 of `row`",)
    )
    assert_raises_for_all_seeds(
        Misuse,
        kernel,
        (1, 1),
        zeros(2, 5),
        2,
        expected_substrings=("`row[2]`", "8 bytes past a 16-byte boundary"),
    )


def test_shuffle_from_an_inactive_lane_is_an_error_only_on_use(assert_raises_for_all_seeds, assert_output):
    @cuda.jit
    def kernel(out, lane):
        total = np.int32(1)
        for distance in (8, 4, 2, 1):
            total = np.int32(total + cuda.shfl_down_sync(0xFFFF, total, distance))
        if cuda.laneid == lane:
            out[0] = total

    assert_output(kernel, (1, 16), zeros(1), 0, expected=16)
    assert_raises_for_all_seeds(
        Misuse, kernel, (1, 16), zeros(1), 15, expected_substrings=("undefined value", "did not participate")
    )


@pytest.mark.parametrize("barrier", [False, True])
def test_cached_shared_reads_are_still_checked(assert_raises_for_all_seeds, assert_output, barrier):
    @cuda.jit
    def kernel(out):
        cell = cuda.shared.array(1, np.int32)
        t = cuda.threadIdx.x
        for iteration in range(3):
            if t == 0:
                cell[0] = iteration
            cuda.syncthreads()
            out[t] += cell[0]
            if barrier:
                cuda.syncthreads()
            elif t < 32:
                cuda.syncwarp()

    if barrier:
        assert_output(kernel, (1, 64), zeros(64), expected=3)
    else:
        assert_raises_for_all_seeds(
            DataRace, kernel, (1, 64), zeros(64), source_lines=("cell[0] = iteration", "+= cell[0]")
        )
