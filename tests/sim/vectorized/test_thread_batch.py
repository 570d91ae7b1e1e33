"""For kernels that use our instructions, the vectorized engine gives the scalar engine's bits and verdict."""

import contextlib
import itertools
import os
import random
import tracemalloc

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import cluster, ptx
from numba_hopper.errors import DataRace
from numba_hopper.sim import vectorized
from numba_hopper.sim.cuda_api import CUDA
from numba_hopper.sim.vectorized import calls
from tests.sim.sanitizer.test_gemm_mutations import REDUNDANT_SITES, SYNCHRONIZATION, run_gemm
from tests.sim.test_generated import define_function, make_conversion_program, make_exchange_program
from tests.sim.vectorized.test_vectorized import generate_branches, make_edge_case_values


def make_library_call(name, rng):
    match name:
        case "matmul":
            return rng.standard_normal((40, 72)).astype("f2"), rng.standard_normal((72, 24)).astype("f2")
        case "attention":
            return tuple(rng.standard_normal((3, 1, 1, 20, 64)).astype("f2"))
        case "softmax":
            return (rng.standard_normal((3, 301)).astype(nh.bfloat16),)
        case "topk":
            return rng.standard_normal((2, 300), np.float32), 5
    return rng.standard_normal((19, 21), np.float32), 2


@pytest.mark.skipif(nh.has_gpu(), reason="with a GPU, nh.kernels does not simulate")
@pytest.mark.parametrize("name", ["matmul", "attention", "softmax", "topk", "jacobi"])
def test_library_kernels_are_vectorized_with_the_same_bits(name, run_in_engine):
    def call():
        result = getattr(nh.kernels, name)(*make_library_call(name, np.random.default_rng(0)))
        return [array.tobytes() for array in (result if isinstance(result, tuple) else (result,))]

    assert run_in_engine("vectorized", call) == run_in_engine("scalar", call) is not None


@pytest.mark.parametrize("generator", [make_exchange_program, make_conversion_program])
def test_generated_programs(generator, compare_engines):
    kernel, configuration, args = generator(np.random.default_rng(2))
    assert compare_engines(kernel, configuration, lambda: [arg.copy() for arg in args])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, nh.bfloat16])
def test_float_instructions_on_edge_cases(dtype, compare_engines):
    expressions = [f"{name}(a, b, nan={nan})" for name in ("max", "min") for nan in (False, True)]
    expressions += ["add(a, b)", "sub(a, b)", "mul(a, b)", "fma(a, b, c)", "ex2_approx(a)", "tanh_approx(a)"]
    if dtype is np.float32:
        expressions += [f"{name}_approx(a, ftz=True)" for name in ("ex2", "lg2", "rcp", "rsqrt", "sqrt")]
        expressions += ["fma(a, b, c, ftz=True)", "mul(a, 0.1)", "add(a, b, rounding='rz')"]
    else:
        expressions += ["fma((a, b), (b, c), (c, a))[1]", "cvt(ptx.cvt((a, b), np.float32)[1], type(a))"]
    lines = ["t = cuda.threadIdx.x", "a, b, c = x[0, t], x[1, t], x[2, t]"]
    lines += [f"out[{row}, t] = ptx.{call}" for row, call in enumerate(expressions)]
    rng = np.random.default_rng(0)
    x = np.array([make_edge_case_values(np.dtype(dtype), rng) for _ in range(18)]).reshape(3, -1)
    special = [0.0, -0.0, np.nan, np.inf, -np.inf, 1e-40, -1e-20]
    x[:2, :49] = np.transpose(list(itertools.product(special, special))).astype(dtype)
    kernel = define_function(["out", "x"], lines)
    assert compare_engines(kernel, (1, 144), lambda: (np.zeros((len(expressions), 144), dtype), x))


# Each program is mutated after its header. Numbers in braces are the parameters that a mutation may change.
WGMMA_PIPELINE = """
t, full, empty = cuda.threadIdx.x, cuda.shared.array(2, np.uint64), cuda.shared.array(2, np.uint64)
tiles, d = nh.smem.tiles(2, (8, 16), np.float16, 32), cuda.local.array(4, np.float32)
a, staging = nh.registers(4, np.uint32), cuda.shared.array(128, np.float32)
describe, dtype = nh.wgmma.descriptor, np.float16
if t < 2: ptx.mbarrier_init(ptx.ptr(full, t), {1}); ptx.mbarrier_init(ptx.ptr(empty, t), {4})
cuda.syncthreads()
if t == 128:
    for k in range({3}):
        ptx.mbarrier_wait_parity(ptx.ptr(empty, k & 1), k >> 1 & 1 ^ {1})
        ptx.mbarrier_arrive_expect_tx(ptx.ptr(full, k & 1), 128 * {2})
        ptx.cp_async_bulk_tensor_g2s(tiles[k & {1}].base, source, (8 * k, 0), ptx.ptr(full, k & 1))
if t < 128:
    for i in nh.unroll({4}): d[i] = 0
    for k in range({3}):
        ptx.mbarrier_wait_parity(ptx.ptr(full, k & 1), k >> 1 & {1})
        for i in nh.unroll({4}): a[i] = 0x3C004000 + (t + k + i << 6)
        ptx.wgmma_fence()
        ptx.wgmma_mma_async(d, (a[0], a[1], a[2], a[3]), describe(tiles[k & {1}].T, "b", 0), n=8, atype=dtype)
        ptx.wgmma_commit_group()
        ptx.wgmma_wait_group({0})
        a[{1}] = 0
        d[0] += 1
        if t & 31 == 0: ptx.mbarrier_arrive(ptx.ptr(empty, k & {1}))
    staging[t] = d[0] + d[3]
    ptx.fence_proxy_async()
    ptx.bar_sync(1, 32 * {4})
    if t == 0:
        ptx.cp_async_bulk_s2g(out, staging, 512)
        ptx.cp_async_bulk_commit_group()
        ptx.cp_async_bulk_wait_group({0})
"""
CLUSTER_EXCHANGE = """
cluster.dims(2)
t, other = cuda.threadIdx.x, cluster.rank() ^ 1
box, inbox = cuda.shared.array(256, np.int32), cuda.shared.array(256, np.int32)
bar, v, w = cuda.shared.array(1, np.uint64), np.int32(0), (np.int32(0),) * 4
if t == 0: ptx.mbarrier_init(bar, {1}); ptx.fence_mbarrier_init()
ptx.cp_async(ptx.ptr(box, 4 * t), ptx.ptr(source, {4} * t), 16)
ptx.cp_async_commit_group()
ptx.cp_async_wait_group({0})
cluster.sync()
w = ptx.ld(ptx.ptr(box, 4 * (t ^ {33})), 4)
v = ptx.mapa(box, other)[t + {192}]
ptx.st_async(ptx.mapa(ptx.ptr(inbox, t * {1}), other), v, ptx.mapa(bar, other))
if t == 0: ptx.mbarrier_arrive_expect_tx(bar, 4 * {64})
ptx.mbarrier_wait_parity(bar, {0})
v = np.int32(v + inbox[{63} - t])
cluster.sync()
ptx.st(ptx.ptr(box, {4} * t), (w[1], v, w[2], v))
cuda.syncwarp()
v = np.int32(ptx.ldmatrix(ptx.ptr(box, 4 * (t ^ {31})), 4)[2])
ptx.stmatrix(ptx.ptr(inbox, 4 * (t & {63})), (v, v, v, v), trans=True)
cuda.syncthreads()
ptx.red("add", ptx.ptr(inbox, t & {3}), v, scope="cta")
cuda.syncthreads()
v = cuda.shfl_xor_sync(0xFFFFFFFF, inbox[t & 7], {1})
out[cuda.grid(1) * {1}] = v
"""
_HEADER_LINE_COUNT = 4
_MUTANT_COUNT = int(os.environ.get("NUMBA_HOPPER_MUTANTS", 12))  # there are about 80 of each program


def make_mutants(source):
    """Yield the program's lines, and then each deletion, exchange of neighbors and change of a parameter."""
    lines = source.strip().splitlines()
    yield lines
    for index, line in enumerate(lines):
        if index < _HEADER_LINE_COUNT:
            continue
        before, after, indent = lines[:index], lines[index + 1 :], len(line) - len(line.lstrip())
        if not line.endswith(":"):
            yield [*before, " " * indent + "pass", *after]
            if after and not after[0].endswith(":") and len(after[0]) - len(after[0].lstrip()) == indent:
                yield [*before, after[0], line, *after[1:]]
        for start in (position for position, character in enumerate(line) if character == "{"):
            value = int(line[start + 1 : line.index("}", start)])
            for new in {abs(value - 1), value + 1}:
                yield [*before, f"{line[:start]}{new}{line[line.index('}', start) :]}", *after]


def make_pipeline_arguments():
    source = np.random.default_rng(0).integers(-3, 4, (40, 16)).astype(np.float16)
    return np.zeros(128, np.float32), nh.TensorMap(source, (8, 16), 32)


def make_exchange_arguments():
    return np.zeros(256, np.int32), np.random.default_rng(0).integers(0, 2**31, 512, np.int32)


@pytest.mark.parametrize(
    ("source", "configuration", "make_arguments"),
    [
        (WGMMA_PIPELINE, (1, 256), make_pipeline_arguments),
        (CLUSTER_EXCHANGE, (2, 64), make_exchange_arguments),
    ],
    ids=["wgmma_pipeline", "cluster_exchange"],
)
def test_mutants_get_the_same_verdict(source, configuration, make_arguments, compare_engines):
    original, *mutants = make_mutants(source)
    verdicts = []
    for lines in (original, *random.Random(0).sample(mutants, min(_MUTANT_COUNT, len(mutants)))):
        lines = [line.replace("{", "").replace("}", "") for line in lines]
        kernel = define_function(["out", "source"], lines)
        verdicts.append(compare_engines(kernel, configuration, make_arguments, "\n".join(lines)))
    assert verdicts[0] and verdicts.count(False) > len(verdicts) / 4


def test_removing_any_synchronization_from_the_gemm_is_rejected(monkeypatch, run_in_engine):
    sites, removed = {}, []

    def call_function(batch, function, *arguments, real=calls.call_function):
        declaration = getattr(function, "instruction", None)
        if declaration not in SYNCHRONIZATION and function is not CUDA.syncthreads:
            return real(batch, function, *arguments)
        names, frame = [declaration.__name__ if declaration else "syncthreads"], batch.frame
        site = frame.caller_pcs, frame.pc
        while frame:
            names.append(frame.function.__name__)
            frame = frame.caller
        sites[site] = tuple(names)
        return None if site in removed else real(batch, function, *arguments)

    def is_accepted(*site):
        removed[:] = site
        with contextlib.suppress(AssertionError):  # a wrong result counts as undetected
            if run_in_engine("threads", lambda: run_gemm() or True) is None:
                return False
        return True

    monkeypatch.setattr(calls, "call_function", call_function)
    assert is_accepted() and len(sites) >= 15
    sample = random.Random(0).sample(sorted(sites), min(_MUTANT_COUNT // 2, len(sites)))
    assert {sites[site] for site in sample if is_accepted(site)} <= REDUNDANT_SITES


@pytest.mark.parametrize("seed", range(100, 100 + _MUTANT_COUNT // 2))
def test_divergent_code_with_registers_and_instructions(seed, compare_engines):
    rng = np.random.default_rng(seed)
    statements = [
        "r[u & 3] = v; v = r[t & 3] + r[1]",
        "p = ptx.ptr(x, v & 31); f = ptx.fma(np.float32(f), p[0], p[1])",
        "s[t] = u; u = ptx.prmt(u, ptx.ld(ptx.ptr(s, t)), 0x4321)",
        "v = (u, t, 3)[v % 3] + (not u & 1)",
        "ptx.red('add', ptx.ptr(out, 150), 1.0)",
    ]
    lines = ["g, t = cuda.grid(1), cuda.threadIdx.x", "u, v, f = g, 1, x[t]"]
    lines += [
        "r, s = nh.registers(4, np.int32), cuda.shared.array(50, np.int32)",
        "for i in nh.unroll(4): r[i] = i",
    ]
    for line in (*generate_branches(rng), *generate_branches(rng), "out[g] -= u * f + v"):
        if not line.lstrip().startswith("else") and rng.integers(2):
            lines.append(line[: len(line) - len(line.lstrip())] + rng.choice(statements))
        lines.append(line)
    x, kernel = rng.standard_normal(50, np.float32), define_function(["out", "x"], lines)
    assert compare_engines(kernel, (3, 50), lambda: (np.zeros(151), x), "\n".join(lines))


def test_shared_memory_that_two_calls_return_is_rejected(compare_engines):
    @cuda.jit(device=True)
    def allocate():
        return cuda.shared.array(32, np.int32)

    def kernel(out):
        first, second = allocate(), allocate()
        first[cuda.threadIdx.x], second[cuda.threadIdx.x] = 1, 2
        out[cuda.threadIdx.x] = first[cuda.threadIdx.x]

    assert not compare_engines(kernel, (1, 32), lambda: (np.zeros(32),))


def test_fallback_in_a_later_batch_repeats_no_effect(monkeypatch, capsys):
    def kernel(x):
        cluster.dims(2)
        x[cuda.grid(1)] += 1
        if cuda.grid(1) == 250:
            print("here")

    monkeypatch.setattr(vectorized, "_THREAD_BATCH_WIDTH", 64)
    x = np.zeros(256)
    nh.simulate(kernel)[8, 32](x)
    assert (x == 1).all() and capsys.readouterr().out == "here\n"


def test_a_race_between_batches_is_reported(monkeypatch):
    def kernel(x):
        ptx.st(ptx.ptr(x, cuda.grid(1) % 200), cuda.grid(1))

    monkeypatch.setattr(vectorized, "_THREAD_BATCH_WIDTH", 64)
    with pytest.raises(DataRace, match=r"`x\[0\]`"):
        nh.simulate(kernel)[8, 32](np.zeros(256, np.int64))


def test_a_lock_within_a_warp_is_vectorized(compare_engines):
    def kernel(total, lock):
        while cuda.atomic.cas(lock, 0, 0, 1) != 0:
            pass
        cuda.threadfence()
        total[0] += cuda.grid(1)
        cuda.threadfence()
        cuda.atomic.exch(lock, 0, 0)

    assert compare_engines(kernel, (1, 32), lambda: (np.zeros(1, np.int64), np.zeros(1, np.int32)))


def test_memory_is_flat_in_the_grid_size(monkeypatch, run_in_engine):
    def kernel(x):
        tile = cuda.shared.array(64, np.float32)
        tile[cuda.threadIdx.x] = cuda.blockIdx.x
        cluster.sync()
        if cuda.threadIdx.x == 0:
            x[cuda.blockIdx.x] = tile[63]

    def measure_peak(block_count):
        tracemalloc.start()
        nh.simulate(kernel)[block_count, 64](np.zeros(block_count, np.float32))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    monkeypatch.setattr(vectorized, "_THREAD_BATCH_WIDTH", 256)
    _, small, large = run_in_engine("threads", lambda: [measure_peak(count) for count in (4, 4, 40)])
    assert large < 1.5 * small
