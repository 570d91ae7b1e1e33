"""Errors with mbarriers and the copies that signal them, and the correct code next to each."""

import numpy as np
import pytest
from numba import cuda

from numba_hopper import cluster, device_function, ptx
from numba_hopper.errors import CompileError, DataRace, Deadlock, Misuse

DATA = np.arange(256, dtype=np.int32)


def zeros(*shape):
    return np.zeros(shape, np.int32)


@device_function
def make_mbarrier(arrivals):
    bar = cuda.shared.array(1, np.uint64)
    if cuda.threadIdx.x == 0:
        ptx.mbarrier_init(bar, arrivals)
        ptx.fence_mbarrier_init()
    cluster.sync()
    return bar


@cuda.jit
def load_halves(out, source, expected, copies, copy_first):
    tile = cuda.shared.array(64, np.int32)
    full = make_mbarrier(1)
    t = cuda.threadIdx.x
    if t == 0:
        if not copy_first:
            ptx.mbarrier_arrive_expect_tx(full, expected)
        for i in range(copies):
            ptx.cp_async_bulk_g2s(ptx.ptr(tile, 32 * i), ptx.ptr(source, 32 * i), 128, full)
        if copy_first:
            ptx.mbarrier_arrive_expect_tx(full, expected)
    while not ptx.mbarrier_try_wait_parity(full, 0):
        pass
    out[t] = tile[t]


@pytest.mark.parametrize("copy_first", [False, True])
def test_try_wait_loop_and_copy_before_expect_tx_are_valid(assert_output, copy_first):
    assert_output(load_halves, (1, 64), zeros(64), DATA, 256, 2, copy_first, expected=DATA[:64])


def test_transaction_count_too_high(assert_raises_for_all_seeds):
    expected_substrings = (
        "threads 0-63",
        "`full`",
        "expects 256 bytes and received 128",
        "transaction count is stuck at 128 bytes",
    )
    assert_raises_for_all_seeds(
        Deadlock,
        load_halves,
        (1, 64),
        zeros(64),
        DATA,
        256,
        1,
        False,
        expected_substrings=expected_substrings,
        source_lines=("while not",),
    )


def test_transaction_count_too_low(assert_raises_for_all_seeds):
    assert_raises_for_all_seeds(
        Misuse,
        load_halves,
        (1, 64),
        zeros(64),
        DATA,
        128,
        2,
        False,
        expected_substrings=("`full`", "128", "256"),
    )
    assert_raises_for_all_seeds(
        Deadlock,
        load_halves,
        (1, 32),
        zeros(64),
        DATA,
        64,
        1,
        False,
        expected_substrings=("64 bytes were never expected",),
    )


def test_run_time_counts_are_range_checked(assert_raises_for_all_seeds):
    @cuda.jit
    def kernel(count):
        ptx.mbarrier_init(cuda.shared.array(1, np.uint64), count)

    @cuda.jit
    def constant():
        bars = cuda.shared.array(2, np.uint64)
        ptx.mbarrier_init(bars, 1)
        ptx.mbarrier_init(ptx.ptr(bars), 1 - 1)

    assert_raises_for_all_seeds(
        Misuse, kernel, (1, 1), 0, expected_substrings=("ptx.mbarrier_init: count is 0",)
    )
    assert_raises_for_all_seeds(
        Misuse,
        load_halves,
        (1, 1),
        zeros(64),
        DATA,
        2**20,
        1,
        False,
        expected_substrings=("nbytes is 1048576",),
    )
    assert_raises_for_all_seeds(
        CompileError, constant, (1, 1), expected_substrings=("count is 0",), source_lines=("1 - 1",)
    )


def test_missing_and_excess_arrivals(assert_raises_for_all_seeds):
    @cuda.jit
    def kernel(arrivals, each):
        done = make_mbarrier(arrivals)
        if cuda.threadIdx.x < 32:
            ptx.mbarrier_arrive(done, each)
        else:
            ptx.mbarrier_wait_parity(done, 0)

    expected_substrings = (
        "threads 32-63",
        "`done`",
        "32 of 64 arrivals (from threads 0-31)",
        "Already exited: threads 0-31",
    )
    assert_raises_for_all_seeds(Deadlock, kernel, (1, 64), 64, 1, expected_substrings=expected_substrings)
    assert_raises_for_all_seeds(
        Misuse, kernel, (1, 64), 5, 3, expected_substrings=("arrives 3 times", "3 of 5 arrivals")
    )


def test_initialization(assert_raises_for_all_seeds):
    @cuda.jit
    def kernel(case):
        bars = cuda.shared.array(2, np.uint64)
        if cuda.threadIdx.x == 0 or case == 2:
            ptx.mbarrier_init(bars, 64)
        if case != 1:
            cuda.syncthreads()
        if case == 3:
            bars[0] = 0
        ptx.mbarrier_arrive(ptx.ptr(bars, 1 if case == 0 else 0))

    assert_raises_for_all_seeds(
        Misuse, kernel, (1, 64), 0, expected_substrings=("`bars[1]` has not been initialized",)
    )
    assert_raises_for_all_seeds(
        (Misuse, DataRace), kernel, (1, 64), 1, expected_substrings=("`bars[0]`", "cuda.syncthreads()")
    )
    assert_raises_for_all_seeds(Misuse, kernel, (1, 64), 2, expected_substrings=("already initialized",))
    assert_raises_for_all_seeds(Misuse, kernel, (1, 64), 3, expected_substrings=("mbarrier_inval",))


@pytest.mark.parametrize("fenced", [False, True])
def test_a_relaxed_cluster_barrier_needs_the_init_fence(assert_raises_for_all_seeds, assert_output, fenced):
    @cuda.jit
    def kernel(out):
        cluster.dims(2)
        bar = cuda.shared.array(1, np.uint64)
        ptx.mbarrier_init(bar, 1)
        if fenced:
            ptx.fence_mbarrier_init()
        cluster.arrive(sem="relaxed")
        cluster.wait()
        ptx.mbarrier_arrive(ptx.mapa(bar, cluster.rank() ^ 1))
        ptx.mbarrier_wait_parity(bar, 0)
        out[cluster.rank()] = 1

    if fenced:
        assert_output(kernel, (2, 1), zeros(2), expected=1)
    else:
        assert_raises_for_all_seeds(
            DataRace, kernel, (2, 1), zeros(2), expected_substrings=("fence_mbarrier_init",)
        )


def make_streaming_kernel(period, fence=True, barrier=True):
    @cuda.jit
    def kernel(out, source):
        tile = cuda.shared.array(32, np.int32)
        full = make_mbarrier(1)
        t = cuda.threadIdx.x
        for k in range(8):
            if t == 0:
                ptx.mbarrier_arrive_expect_tx(full, 128)
                ptx.cp_async_bulk_g2s(tile, ptx.ptr(source, 32 * k), 128, full)
            ptx.mbarrier_wait_parity(full, (k // period) % 2)
            out[t] += tile[t % 32]
            if fence:
                ptx.fence_proxy_async(space="shared::cta")
            if barrier:
                cuda.syncthreads()

    return kernel


def test_buffer_reuse_requires_parity_flip_and_proxy_fence(assert_raises_for_all_seeds, assert_output):
    launch = (1, 64), zeros(64), DATA
    assert_output(make_streaming_kernel(1), *launch, expected=np.tile(DATA.reshape(8, 32).sum(0), 2))
    assert_raises_for_all_seeds(
        DataRace,
        make_streaming_kernel(3),
        *launch,
        expected_substrings=("`tile[", "phase 0 of `full` again; the parity must flip"),
    )
    source_lines = ("+= tile[", "cp_async_bulk_g2s(")
    assert_raises_for_all_seeds(
        DataRace,
        make_streaming_kernel(1, fence=False),
        *launch,
        expected_substrings=('fence_proxy_async(space="shared::cta")',),
        source_lines=source_lines,
    )
    assert_raises_for_all_seeds((DataRace, Misuse), make_streaming_kernel(1, barrier=False), *launch)


def test_phase_overrun(assert_raises_for_all_seeds):
    @cuda.jit
    def kernel():
        bar = make_mbarrier(1)
        for k in range(2):
            if cuda.threadIdx.x == 32:
                ptx.mbarrier_arrive(bar)
            ptx.mbarrier_wait_parity(bar, k)

    assert_raises_for_all_seeds((DataRace, Deadlock), kernel, (1, 64), expected_substrings=("`bar`",))


def test_a_wait_that_skips_phases(assert_raises_for_all_seeds):
    @cuda.jit
    def kernel():
        bar = make_mbarrier(1)
        if cuda.threadIdx.x == 0:
            for k in range(2):
                ptx.mbarrier_arrive(bar)
                ptx.mbarrier_wait_parity(bar, k)
        elif cuda.threadIdx.x == 32:
            ptx.mbarrier_wait_parity(bar, 1)

    assert_raises_for_all_seeds(
        (DataRace, Deadlock), kernel, (1, 64), expected_substrings=("`bar`", "parity 1")
    )


def test_parity_1_of_a_new_mbarrier_returns_immediately(assert_output):
    @cuda.jit
    def kernel(out):
        ptx.mbarrier_wait_parity(make_mbarrier(1), 1)
        out[cuda.threadIdx.x] = 1

    assert_output(kernel, (1, 32), zeros(32), expected=1)


def make_handoff_kernel(arrive, wait):
    @cuda.jit
    def kernel(out):
        cluster.dims(2)
        message = cuda.shared.array(1, np.int32)
        bar = make_mbarrier(1)
        if cluster.rank() == 0:
            ptx.mapa(message, 1)[0] = 42
            ptx.mbarrier_arrive(ptx.mapa(bar, 1), scope=arrive)
        else:
            ptx.mbarrier_wait_parity(bar, 0, scope=wait)
            out[0] = message[0]

    return kernel


def test_writes_are_visible_to_a_remote_cta_only_at_cluster_scope(assert_raises_for_all_seeds, assert_output):
    assert_output(make_handoff_kernel("cluster", "cluster"), (2, 1), zeros(1), expected=42)
    for scopes in (("cta", "cluster"), ("cluster", "cta")):
        assert_raises_for_all_seeds(
            DataRace,
            make_handoff_kernel(*scopes),
            (2, 1),
            zeros(1),
            expected_substrings=("`message`", 'scope="cluster"'),
        )


def test_relaxed_operations_between_fences_synchronize(assert_output):
    @cuda.jit
    def kernel(out):
        cluster.dims(2)
        message = cuda.shared.array(1, np.int32)
        bar = make_mbarrier(1)
        message[0] = 5 + cluster.rank()
        ptx.fence_sync_restrict("release")
        ptx.mbarrier_arrive(ptx.mapa(bar, cluster.rank() ^ 1), sem="relaxed")
        ptx.mbarrier_wait_parity(bar, 0, sem="relaxed")
        ptx.fence_sync_restrict("acquire")
        out[cluster.rank()] = ptx.mapa(message, cluster.rank() ^ 1)[0]
        cluster.sync()

    assert_output(kernel, (2, 1), zeros(2), expected=[6, 5])


@cuda.jit
def send_async(out, data_rank, bar_rank, waits):
    inbox = cuda.shared.array(1, np.int32)
    bar = make_mbarrier(1)
    if cluster.rank() == 0:
        ptx.st_async(ptx.mapa(inbox, data_rank), 9, ptx.mapa(bar, bar_rank))
    elif waits:
        ptx.mbarrier_arrive_expect_tx(bar, 4)
        ptx.mbarrier_wait_parity(bar, 0)
        out[0] = inbox[0]


def test_the_sender_of_st_async_may_exit_but_not_the_receiver(assert_raises_for_all_seeds, assert_output):
    assert_output(send_async, (2, 1), zeros(1), 1, 1, True, expected=9, cluster=2)
    assert_raises_for_all_seeds(
        DataRace,
        send_async,
        (2, 1),
        zeros(1),
        1,
        1,
        False,
        expected_substrings=("block 1 (rank 1) can exit",),
        cluster=2,
    )


def test_remote_barriers(assert_raises_for_all_seeds):
    @cuda.jit
    def reduce_locally():
        total = cuda.shared.array(1, np.int32)
        bar = make_mbarrier(1)
        ptx.red_async("add", ptx.mapa(total, cluster.rank()), 1, ptx.mapa(bar, cluster.rank()))

    @cuda.jit
    def wait_remotely():
        ptx.mbarrier_wait_parity(ptx.mapa(make_mbarrier(1), 1), 0)

    assert_raises_for_all_seeds(
        Misuse,
        send_async,
        (2, 1),
        zeros(1),
        1,
        0,
        True,
        expected_substrings=("must be in the same block",),
        cluster=2,
    )
    assert_raises_for_all_seeds(
        Misuse, send_async, (1, 1), zeros(1), 0, 0, True, expected_substrings=("two blocks or more",)
    )
    assert_raises_for_all_seeds(
        Misuse,
        send_async,
        (2, 1),
        zeros(1),
        2,
        2,
        True,
        expected_substrings=("rank is 2", "has 2 blocks"),
        cluster=2,
    )
    assert_raises_for_all_seeds(Misuse, reduce_locally, (2, 1), expected_substrings=("own block",), cluster=2)
    assert_raises_for_all_seeds(
        CompileError,
        wait_remotely,
        (2, 1),
        expected_substrings=("a remote block's shared memory",),
        cluster=2,
    )
