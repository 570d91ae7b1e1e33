"""What a kernel asserts with an option or a launch attribute: scopes, `nc`, `aligned`, PDL and so on."""

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import cluster, ptx, smem, wgmma
from numba_hopper.errors import DataRace, Deadlock, LaunchError, Misuse


def zeros(*shape):
    return np.zeros(shape, np.int32)


@pytest.mark.parametrize(
    ("scopes", "block_count", "cluster_size", "required"),
    [
        (("cta", "cta"), 1, 1, None),
        (("cta", "gpu"), 2, 1, "gpu"),
        (("gpu", "cta"), 2, 2, "cluster"),
        (("cluster", "gpu"), 2, 2, None),
        (("cluster", "cluster"), 4, 2, "gpu"),
        (("gpu", "sys"), 4, 2, None),
    ],
)
def test_the_scopes_of_atomics_must_include_both_threads(
    assert_raises_for_all_seeds, assert_output, scopes, block_count, cluster_size, required
):
    first, second = scopes

    @cuda.jit
    def kernel(out):
        if cuda.blockIdx.x == 0:
            ptx.red("add", out, 1, scope=first)
            cuda.atomic.add(out, 0, 1)  # must not replace the narrower one in the shadow cell
        else:
            ptx.atom("add", out, 2, scope=second)

    launch = kernel, (block_count, 2), zeros(1)
    if required:
        expected_substrings = ("Both are atomic", f'Give both scope="{required}"')
        assert_raises_for_all_seeds(
            DataRace, *launch, cluster=cluster_size, expected_substrings=expected_substrings
        )
    else:
        assert_output(*launch, cluster=cluster_size, expected=4 * block_count)


@pytest.mark.parametrize("scope", ["cta", "cluster"])
def test_a_remote_atomic_races_with_a_local_one_of_cta_scope(
    assert_raises_for_all_seeds, assert_output, scope
):
    @cuda.jit
    def kernel(out):
        cluster.dims(2)
        count = cuda.shared.array(1, np.int32)
        count[0] = 0
        cluster.sync()
        ptx.red("add", count, 1, scope=scope)
        ptx.red("add", ptx.mapa(count, cluster.rank() ^ 1), 1, scope="cluster")
        cluster.sync()
        out[cluster.rank()] = count[0]

    if scope == "cta":
        assert_raises_for_all_seeds(DataRace, kernel, (2, 1), zeros(2), expected_substrings=('scope="cta"',))
    else:
        assert_output(kernel, (2, 1), zeros(2), expected=2)


def test_a_strong_load_has_a_scope_too(assert_raises_for_all_seeds):
    @cuda.jit
    def kernel(out):
        if cuda.blockIdx.x:
            cuda.atomic.add(out, 0, 1)
        else:
            out[1] = ptx.ld(out, sem="relaxed", scope="cta")

    assert_raises_for_all_seeds(DataRace, kernel, (2, 1), zeros(2), expected_substrings=("Both are atomic",))


@pytest.mark.parametrize("written", ["never", "before", "after"])
def test_memory_that_is_loaded_with_nc_is_never_written(assert_raises_for_all_seeds, assert_output, written):
    before, after = written == "before", written == "after"

    @cuda.jit
    def kernel(out, x):
        t = cuda.threadIdx.x
        if before:
            x[t] = 2
        cuda.syncthreads()
        out[t] = ptx.ld(ptx.ptr(x, t), nc=True) + x[t]
        cuda.syncthreads()
        if after:
            x[t] = 2

    launch = kernel, (1, 4), zeros(4), np.ones(4, np.int32)
    if written == "never":
        assert_output(*launch, expected=2)
    else:
        assert_raises_for_all_seeds(Misuse, *launch, expected_substrings=("nc=True", "`x[", "x[t] = 2"))


@pytest.mark.parametrize("barrier", ["named", "cluster"])
def test_aligned_barriers_need_a_converged_warp(assert_raises_for_all_seeds, assert_output, barrier):
    is_named = barrier == "named"

    def make_kernel(aligned):
        @nh.device_function
        def synchronize():
            if is_named:
                ptx.bar_sync(1, 64, aligned=aligned)
            else:
                ptx.barrier_cluster_arrive(aligned=aligned)
                ptx.barrier_cluster_wait(aligned=aligned)

        @cuda.jit
        def kernel(out, split):
            t = cuda.threadIdx.x
            if t < split:
                out[t] = 1
                synchronize()
            else:
                synchronize()
                out[t] = out[0]

        return kernel

    assert_output(make_kernel(True), (1, 64), zeros(64), 32, expected=1)
    assert_output(make_kernel(False), (1, 64), zeros(64), 16, expected=1)
    expected_substrings = ("aligned=True", "lanes 0-15", "lanes 16-31")
    assert_raises_for_all_seeds(
        Misuse, make_kernel(True), (1, 64), zeros(64), 16, expected_substrings=expected_substrings
    )


@pytest.mark.parametrize(
    "array",
    [np.zeros(129, np.uint8)[1:].view(np.float32), np.zeros(32, "f4,u1")["f0"]],
    ids=["address", "stride"],
)
def test_a_misaligned_argument_is_rejected(array):
    @cuda.jit
    def kernel(out):
        out[cuda.threadIdx.x] = 1

    with pytest.raises(LaunchError, match=r"4 bytes|4-byte"):
        nh.simulate(kernel)[1, 32](array)
    assert not array.any()


@cuda.jit
def copy_after_wait(out, x, waiter_count, synchronized):
    if cuda.threadIdx.x < waiter_count:
        ptx.griddepcontrol_wait()
    if synchronized:
        cuda.syncthreads()
    out[cuda.grid(1)] = x[cuda.threadIdx.x]


@pytest.mark.parametrize(("waiter_count", "synchronized"), [(32, False), (1, True), (1, False), (0, True)])
def test_a_programmatic_launch_waits_before_it_uses_global_memory(
    assert_raises_for_all_seeds, assert_output, waiter_count, synchronized
):
    launch = copy_after_wait, (3, 32), zeros(96), np.ones(32, np.int32), waiter_count, synchronized
    assert_output(*launch, expected=1)
    if waiter_count == 32 or (waiter_count and synchronized):
        assert_output(*launch, expected=1, programmatic=True)
    else:
        assert_raises_for_all_seeds(
            DataRace, *launch, programmatic=True, expected_substrings=("`x[", "ptx.griddepcontrol_wait()")
        )


def test_a_programmatic_launch_of_a_plain_kernel_is_checked_too():
    @cuda.jit
    def kernel(out):
        out[cuda.grid(1)] = 1

    with pytest.raises(DataRace, match="preceding kernel"):
        nh.simulate(kernel, programmatic=True)[2, 64](zeros(128))


def test_memory_that_the_preceding_kernel_does_not_use_can_be_accepted(assert_output):
    @cuda.jit
    def kernel(out, weights):
        weight = weights[0]  # nh: accept-race
        ptx.griddepcontrol_wait()
        out[cuda.grid(1)] = weight

    assert_output(kernel, (2, 4), zeros(8), np.ones(1, np.int32), expected=1, programmatic=True)


@pytest.mark.parametrize("use", ["reload", "reload after the wait", "store"])
def test_a_fragment_is_not_rewritten_while_an_mma_reads_it(assert_raises_for_all_seeds, assert_output, use):
    reloads, waits = use != "store", use == "reload after the wait"

    @cuda.jit
    def kernel(out):
        b, copy = smem.tile((8, 16), np.float16, swizzle=32), smem.tile((64, 16), np.float16, swizzle=32)
        b[cuda.threadIdx.x // 16, cuda.threadIdx.x % 16] = 1
        ptx.fence_proxy_async()
        cuda.syncthreads()
        source, product = wgmma.accumulator((64, 16)), wgmma.accumulator((64, 8))
        source.fill(1)
        fragment = source.to_fragment(np.float16)
        wgmma.mma(product, fragment, b.T)
        wgmma.mma(product, fragment, b.T)
        wgmma.wait(0 if waits else 1)
        if reloads:
            fragment.load(source)
        else:
            fragment.store(copy)
        wgmma.wait()
        out[cuda.threadIdx.x] = product[0]

    if use == "reload":
        expected_substrings = ("`fragment.words[0]`", "a wgmma", "fragment.load(source)", "wgmma.wait")
        assert_raises_for_all_seeds(
            DataRace, kernel, (1, 128), zeros(128), expected_substrings=expected_substrings
        )
    else:
        assert_output(kernel, (1, 128), zeros(128), expected=32)


@cuda.jit
def reverse_across_grid(out, scratch, start, stop):
    i = cuda.grid(1)
    scratch[i] = i
    if not start <= i < stop:
        return
    for _ in range(2):
        cuda.cg.this_grid().sync()
        out[i] = scratch[95 - i]


@pytest.mark.parametrize("stop", [96, 65])
def test_threads_may_exit_before_a_grid_barrier(run, stop):
    out = zeros(96)
    run(reverse_across_grid)[3, 32](out, zeros(96), 0, stop)
    assert out[:stop].tolist() == list(range(95, 95 - stop, -1))


@pytest.mark.parametrize(("start", "stop"), [(1, 96), (0, 64)])
def test_thread_0_of_each_block_must_reach_a_grid_barrier(assert_raises_for_all_seeds, start, stop):
    args = zeros(96), zeros(96), start, stop
    expected_substrings = ("needs thread 0 of every block", "exited in 1 block")
    assert_raises_for_all_seeds(
        Deadlock, reverse_across_grid, (3, 32), *args, expected_substrings=expected_substrings
    )


def test_seeds_reorder_clusters():
    @cuda.jit
    def kernel(order, count):
        order[cuda.blockIdx.z, cuda.blockIdx.y, cuda.blockIdx.x] = cuda.atomic.add(count, 0, 1)

    def get_order(seed, cluster):
        order = np.full((2, 3, 4), -1, np.int32)
        nh.simulate(kernel, seed, cluster=cluster)[(4, 3, 2), 1](order, zeros(1))
        assert sorted(order.flat) == list(range(24))
        return tuple(order.flat)

    for cluster_size in (None, 2):
        assert get_order(1, cluster_size) == get_order(1, cluster_size)
        assert len({get_order(seed, cluster_size)[0] // 2 for seed in range(8)}) > 2
