import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import cluster, ptx
from numba_hopper.errors import DataRace, Deadlock, Misuse


def zeros(*shape):
    return np.zeros(shape, np.int32)


def test_blocked_threads_are_grouped_by_source_line(assert_raises_for_all_seeds):
    @cuda.jit
    def kernel():
        if cuda.threadIdx.x < 64:
            ptx.bar_sync(1, 96)
        else:
            cuda.syncthreads()

    expected_substrings = (
        "128 threads",
        "threads 0-63",
        "needs 96 threads and has 64",
        "threads 64-127",
        "warps 0-1 never",
    )
    assert_raises_for_all_seeds(
        Deadlock,
        kernel,
        (1, 128),
        expected_substrings=expected_substrings,
        source_lines=("ptx.bar_sync(1, 96)", "cuda.syncthreads()"),
    )


def test_divergent_collective(assert_raises_for_all_seeds):
    @cuda.jit
    def shuffles():
        if cuda.laneid < 20:
            cuda.shfl_sync(0xFFFFFFFF, cuda.laneid, 0)
        cuda.syncthreads()

    @cuda.jit
    def loads():
        rows = cuda.shared.array(8, np.uint16)
        if cuda.laneid > 15:
            ptx.ldmatrix(rows)

    @cuda.jit
    def elects():
        if cuda.laneid < 8:
            ptx.elect_sync()

    @cuda.jit
    def excludes_caller():
        cuda.syncwarp(0xFFFF)

    assert_raises_for_all_seeds(
        Deadlock, shuffles, (1, 32), expected_substrings=("cuda.shfl_sync", "lanes 20-31")
    )
    assert_raises_for_all_seeds(
        Deadlock, loads, (1, 32), expected_substrings=("ptx.ldmatrix", "lanes 0-15", "exited")
    )
    assert_raises_for_all_seeds(
        Deadlock, elects, (1, 32), expected_substrings=("ptx.elect_sync", "lanes 8-31", "exited")
    )
    assert_raises_for_all_seeds(
        Misuse, excludes_caller, (1, 32), expected_substrings=("0x0000ffff", "excludes")
    )


def test_named_barrier_with_mismatched_thread_counts(assert_raises_for_all_seeds):
    @cuda.jit
    def kernel():
        ptx.bar_sync(3, 64 if cuda.threadIdx.x < 32 else 96)

    assert_raises_for_all_seeds(Misuse, kernel, (1, 64), expected_substrings=("barrier 3", "64", "96"))


def test_cluster_barrier_with_a_missing_block(assert_raises_for_all_seeds):
    @cuda.jit
    def kernel():
        cluster.dims(2)
        if cluster.rank() == 0:
            cluster.sync()
        else:
            ptx.bar_sync(1, 64)

    assert_raises_for_all_seeds(
        Deadlock, kernel, (2, 32), expected_substrings=("threads 0-31 of block 1 (rank 1) never arrived",)
    )


def test_infinite_spin_loops(assert_raises_for_all_seeds):
    @cuda.jit
    def atomic(flag):
        while cuda.atomic.add(flag, 0, 0) == 0:
            pass

    @cuda.jit
    def plain(flag):
        while flag[0] == 0:
            pass

    @cuda.jit
    def racing(flag):
        while cuda.threadIdx.x == 0 and flag[0] == 0:
            pass
        flag[0] = cuda.threadIdx.x

    assert_raises_for_all_seeds(
        Deadlock,
        atomic,
        (2, 32),
        zeros(1),
        expected_substrings=("spin on `flag`",),
        source_lines=("while cuda.atomic.add",),
    )
    assert_raises_for_all_seeds(
        Deadlock,
        plain,
        (2, 32),
        zeros(1),
        expected_substrings=("spin on `flag`",),
        source_lines=("while flag[0] == 0",),
    )
    assert_raises_for_all_seeds(DataRace, racing, (1, 2), zeros(1))


def test_bounded_polling_is_not_a_deadlock(assert_output):
    @cuda.jit
    def kernel(out, ones):
        bar = cuda.shared.array(1, np.uint64)
        ptx.mbarrier_init(bar, 1)
        tries = total = 0
        while tries < 500 and not ptx.mbarrier_test_wait_parity(bar, 0):
            tries += 1
        for _ in range(5000):
            total += ones[0]
        out[cuda.blockIdx.x] = tries + total

    assert_output(kernel, (2, 1), zeros(2), np.ones(1, np.int32), expected=5500)


def test_infinite_loop_without_memory_accesses():
    @cuda.jit
    def kernel():
        i = 0
        while i < 10:
            pass

    with pytest.raises(Deadlock, match="thread 0 of block 0 is in an infinite loop"):
        nh.simulate(kernel)[1, 32]()
