"""Seeded random programs, which must give the same bits under every schedule and on the GPU."""

import math

import numba
import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import cluster, ptx
from numba_hopper.layout.descriptors import Descriptor

INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
FLOATS = ("float32", "float64")


def define_function(parameters, lines):
    scope = {"np": np, "math": math, "cuda": cuda, "cluster": cluster, "ptx": ptx, "nh": nh}
    exec("\n    ".join([f"def program({', '.join(parameters)}):", *lines]), scope)
    return scope["program"]


def make_arithmetic_program(rng, thread="cuda.threadIdx.x"):
    """Chains of integer operations, and single float operations, on every mix of types."""
    inputs = {
        name: rng.integers(0, 256, 32 * np.dtype(name).itemsize, np.uint8).view(name) for name in INTEGERS
    }
    inputs["int32"][:4] = inputs["uint8"][:4] = 0, 1, 2, 3
    inputs |= {name: (rng.standard_normal(32) * 100).astype(name) for name in FLOATS}
    whole = [f"{name}[t]" for name in INTEGERS] + ["(int16[t] > 0)"]
    real = [f"{name}[t]" for name in FLOATS] * 3 + ["0.1"]
    lines = [f"t = {thread}"]
    for i in range(40):
        a, b = rng.choice(whole), rng.choice([*whole, "3", "(-7)", "0x9E3779B1"])
        small = f"np.{rng.choice(INTEGERS[:3] + INTEGERS[4:7])}"
        choices = [f"{a} {op} {b}" for op in "&|^"] + [f"{small}({a}) {op} {small}({b})" for op in "+-*"]
        choices += [f"{a} {op} np.int32({b} & -4 | 1)" for op in ("//", "%")]
        choices += [f"{a} {op} ({b} & 31)" for op in ("<<", ">>")] + [f"np.uint64({a}) * np.uint64({b})"]
        choices += [
            f"~{a}",
            f"-{small}({a})",
            f"{small}({a}) < np.int32({b})",
            f"max({small}({a}), np.int16({b}))",
        ]
        lines += [f"v{i} = {rng.choice(choices)}", f"exact[{i}, t] = v{i}"]
        whole.append(f"v{i}")
        x, y = rng.permutation([rng.choice(real), rng.choice([*real[:2], *whole[:3], *whole[4:7], "2"])])
        choices = [f"{x} {op} {y}" for op in "+-*"] + [f"{x} / {rng.choice(real[:2])}", f"min({x}, {y})"]
        choices += [f"np.float32({x})", f"int({rng.choice(real)})", f"math.sqrt(abs({rng.choice(real)}))"]
        lines.append(f"rounded[{i}, t] = {rng.choice(choices)}")
    args = np.zeros((40, 32), np.int64), np.zeros((40, 32)), *inputs.values()
    return define_function(["exact", "rounded", *inputs], lines), (1, 32), args


_STEPS = (
    "v = cuda.shfl_sync(FULL, v, v >> {n})",
    "v = cuda.shfl_up_sync(FULL, v, {n}) + cuda.shfl_down_sync(FULL, v, {m})",
    "v = v + cuda.shfl_xor_sync(FULL, v, {n})",
    "v = v ^ cuda.ballot_sync(FULL, v & {n} == 0)",
    "v = v + cuda.any_sync(FULL, v & 63 == {n}) + 2 * cuda.all_sync(FULL, v & 63 != {m})",
    "v = v ^ cuda.match_any_sync(FULL, np.int32(v & {n}))",
    "v = v + cuda.popc(v) + cuda.clz(v) + cuda.ffs(v) + cuda.brev(np.uint32(v))",
    "v = v + cuda.syncthreads_count(v & {n})",
    "cuda.atomic.add(box, v & 63, v); cuda.syncthreads(); v = box[t]",
    "cuda.atomic.max(cluster.map(box, other), v & 63, v); cluster.sync(); v = v + box[t]",
    "v = v + ptx.mapa(box, other)[(t + {n}) & 63]",
    "w = ptx.ld(ptx.ptr(box, 4 * (v & 15)), 4); v = w[0] - w[1] + (w[2] ^ w[3])",
    "w = ptx.ldmatrix(ptx.ptr(box, 4 * (v & 15)), 2, trans={flag}); v = w[0] ^ w[1]",
    "ptx.stmatrix(ptx.ptr(inbox, (t & 32) + 4 * (t + {n} & 7)), v, trans={flag}); "
    "cuda.syncwarp(); v = inbox[t]",
    "ptx.st_async(ptx.mapa(ptx.ptr(inbox, t ^ {n}), other), v, ptx.mapa(bar, other)); RECEIVE",
    "ptx.red_async('xor', ptx.mapa(ptx.ptr(inbox, v & 63), other), v, ptx.mapa(bar, other)); RECEIVE",
    "ptx.cp_async_bulk_s2c(ptx.mapa(ptx.ptr(inbox, 4 * t), other), ptx.ptr(box, 60 - 4 * t), 16, "
    "ptx.mapa(bar, other)) if t < 16 else None; RECEIVE",
)
_RECEIVE = "ptx.mbarrier_arrive_expect_tx(bar, 4); ptx.mbarrier_wait_parity(bar, {parity}); v = v + inbox[t]"


def make_exchange_program(rng):
    """Threads pass one value around through warp collectives, shared memory and the cluster."""
    blocks, phases = int(rng.choice([2, 3, 4])), 0
    lines = [
        f"cluster.dims({blocks})",
        "box = cuda.shared.array(64, np.int32)",
        "inbox = cuda.shared.array(64, np.int32)",
        "bar = cuda.shared.array(1, np.uint64)",
        f"t, other, FULL = cuda.threadIdx.x, (cluster.rank() + 1) % {blocks}, 0xFFFFFFFF",
        "if t == 0: ptx.mbarrier_init(bar, 64); ptx.fence_mbarrier_init()",
        "v = out[0, cuda.grid(1)]",
    ]
    for i, step in enumerate(rng.choice(_STEPS, 12)):
        lines += ["box[t] = inbox[t] = v", "ptx.fence_proxy_async()", "cluster.sync()"]
        text = step.replace("RECEIVE", _RECEIVE)
        n, m = rng.integers(1, 32, 2)
        lines += [text.format(n=n, m=m, flag=bool(n & 1), parity=phases & 1), "v = np.int32(v)"]
        lines += [f"out[{i}, cuda.grid(1)] = v", "cluster.sync()"]
        phases += "RECEIVE" in step
    out = rng.integers(-(2**31), 2**31, (12, 2 * blocks * 64), np.int32)
    return define_function(["out"], lines), (2 * blocks, 64), (out,)


def make_tma_program(rng):
    """A box with any swizzle is loaded across an edge, dumped as raw bytes, and stored across another."""
    dtype = np.dtype(rng.choice([np.uint8, np.float16, nh.bfloat16, np.float32, np.float64]))
    swizzle, unit = rng.choice([None, 32, 64, 128]), 16 // dtype.itemsize
    outer = [int(side) for side in rng.integers(1, 5, rng.integers(0, 4))]
    box = (*outer, (swizzle or 16 * int(rng.integers(1, 5))) // dtype.itemsize)
    shape = (*(side + 2 for side in outer), box[-1] + 2 * unit)
    source, target = rng.integers(0, 256, (2, math.prod(shape) * dtype.itemsize), np.uint8).view(dtype)
    start = (*(int(rng.integers(-2, 5)) for _ in outer), int(rng.integers(-1, 5)) * unit)
    nbytes, fill = math.prod(box) * dtype.itemsize, "nan" if dtype != np.uint8 and rng.integers(2) else "zero"
    size = nbytes + -nbytes % 1024

    def program(dump, source_map, target_map):
        tile = cuda.shared.array(size, np.uint8, alignment=1024)
        bar = cuda.shared.array(1, np.uint64)
        tile[:] = 0
        ptx.mbarrier_init(bar, 1)
        ptx.fence_proxy_async()
        ptx.mbarrier_arrive_expect_tx(bar, nbytes)
        ptx.cp_async_bulk_tensor_g2s(tile, source_map, start, bar)
        ptx.mbarrier_wait_parity(bar, 0)
        for i in range(size):
            dump[i] = tile[i]
        ptx.cp_async_bulk_tensor_s2g(target_map, end, tile)
        ptx.cp_async_bulk_commit_group()
        ptx.cp_async_bulk_wait_group(0)

    end = tuple(map(abs, start))
    maps = (nh.TensorMap(array.reshape(shape), box, swizzle, fill=fill) for array in (source, target))
    return program, (1, 1), (np.zeros(size, np.uint8), *maps)


def make_wgmma_program(rng):
    """An MMA of small integers, from descriptors with any swizzle, offsets and transposition."""
    n, atype = int(rng.choice([8, 16, 40, 64])), rng.choice([np.float16, nh.bfloat16])
    trans_a, trans_b = map(bool, rng.integers(2, size=2))
    count = n // 2

    def descriptor():
        swizzle = rng.choice([None, 32, 64, 128])
        leading, stride = (int(each) * 8 * (swizzle or 2) for each in rng.integers(1, 3, 2))
        return Descriptor(1024 * int(rng.integers(2)), leading, stride, swizzle).encode()

    a, b = descriptor(), descriptor()

    def program(out, data):
        memory = cuda.shared.array(1152 * 4, np.uint32, alignment=1024)
        d = cuda.local.array(count, np.float32)
        t = cuda.threadIdx.x
        for i in range(4 * t, memory.size, 512):
            ptx.st(ptx.ptr(memory, i), ptx.ld(ptx.ptr(data, i), 4))
        ptx.fence_proxy_async()
        cuda.syncthreads()
        base = ptx.ptr(memory).address >> 4
        ptx.wgmma_fence()
        ptx.wgmma_mma_async(d, a + base, b + base, False, n=n, atype=atype, trans_a=trans_a, trans_b=trans_b)
        ptx.wgmma_commit_group()
        ptx.wgmma_wait_group(0)
        for i in nh.unroll(count):
            out[t, i] = d[i] + 0

    data = rng.integers(-4, 5, 1152 * 8).astype(atype).view(np.uint32)
    return program, (1, 128), (np.zeros((128, count), np.float32), data)


def make_conversion_program(rng):
    """Any float32, ties and extremes among them, to each narrow type; and floats to integers."""
    bits = rng.integers(0, 2**32, 256, np.uint32)
    bits[:192] = bits[:192] & 0x87FFFFFF | rng.choice(np.uint32([0x30000000, 0x38000000, 0x40000000]), 192)
    bits[:96] &= rng.choice(np.uint32([0xFFFFF000, 0xFFFF8000, 0xFFF80000]), 96)
    x = bits.view(np.float32)
    x[-8:] = 0, -0.0, np.inf, -np.inf, np.nan, 65520, 464, 3.4e38
    lines = ["t = cuda.threadIdx.x", "moved[t] = x[t]"]
    for i, dtype in enumerate(["np.float16", "nh.bfloat16", "nh.float8_e4m3fn", "nh.float8_e5m2"] * 2):
        relu, satfinite = map(bool, rng.integers(2, size=2))
        lines.append(f"out[{i}, t] = ptx.cvt((x[t], x[t ^ 1]), {dtype}, relu={relu}, satfinite={satfinite})")
    lines.append("if abs(x[t]) < 2e9: out[8, t] = np.int32(x[t]); out[9, t] = round(x[t])")
    return (
        define_function(["out", "moved", "x"], lines),
        (1, 256),
        (np.zeros((10, 256), np.int64), np.zeros_like(x), x),
    )


GENERATORS = (
    make_arithmetic_program,
    make_exchange_program,
    make_tma_program,
    make_wgmma_program,
    make_conversion_program,
)


def run_program(generator, number, launcher):
    function, configuration, args = generator(np.random.default_rng(number))
    launcher(cuda.jit(function))[configuration](*args)
    arrays = [arg.array if isinstance(arg, nh.TensorMap) else arg for arg in args]
    return [array.view(f"u{array.itemsize}") for array in arrays]


def assert_same_bits(one, other):
    for position, (left, right) in enumerate(zip(one, other, strict=True)):
        np.testing.assert_array_equal(left, right, f"argument {position}")


@pytest.mark.parametrize("number", range(2))
@pytest.mark.parametrize("generator", GENERATORS)
def test_results_are_independent_of_the_schedule(generator, number):
    first, second = (
        run_program(generator, number, lambda k, seed=seed: nh.simulate(k, seed)) for seed in (0, 1)
    )
    assert_same_bits(first, second)
    assert first[0].any() or generator is make_tma_program


@pytest.mark.parametrize("number", range(2))
def test_arithmetic_agrees_with_numba_on_the_cpu(number):
    function, _, args = make_arithmetic_program(np.random.default_rng(number), thread="int(rounded[0, 31])")
    compiled = numba.njit(function, error_model="numpy")
    for thread in range(32):
        args[1][0, 31] = thread
        compiled(*args)
    assert_same_bits(
        run_program(make_arithmetic_program, number, nh.simulate)[:2],
        [arg.view(np.uint64) for arg in args[:2]],
    )


@pytest.mark.gpu
@pytest.mark.parametrize("number", range(24))
@pytest.mark.parametrize("generator", GENERATORS)
def test_gpu_matches_simulator(generator, number):
    assert_same_bits(
        run_program(generator, number, nh.simulate), run_program(generator, number, lambda kernel: kernel)
    )
