"""The vectorized engine (seed 0) gives the same bits and diagnostics as the scalar engine (other seeds)."""

import collections
import itertools
import math
import operator
import sys
import tracemalloc

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper.errors import DataRace, Deadlock, KernelError, Misuse
from numba_hopper.sim import vectorized
from numba_hopper.sim.core.numbers import NUMBER_TYPES
from numba_hopper.sim.cuda_api import functions
from numba_hopper.sim.vectorized import vectors
from tests.sim.test_generated import define_function, make_arithmetic_program


@pytest.fixture
def vectorized_block_counts(monkeypatch):
    """The number of blocks of each launch that the vectorized engine completed."""
    counts, run = [], vectorized.run_blocks
    monkeypatch.setattr(vectorized, "_is_traced", lambda: False)
    monkeypatch.setattr(vectorized, "run_blocks", lambda *args: counts.append(run(*args)) or counts[-1])
    return counts


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(vectorized, "_BARRIER_BATCH_WIDTH", 64)


def run_program(kernel, configuration, args, seed):
    """Return the bytes of the array arguments after a launch, or "fails"."""
    copies = [arg.copy() if isinstance(arg, np.ndarray) else arg for arg in args]
    try:
        nh.simulate(kernel, seed)[configuration](*copies)
    except KernelError:
        return "fails"
    return [arg.tobytes() for arg in copies if isinstance(arg, np.ndarray)]


def make_edge_case_values(dtype, rng):
    """Return special values and random bit patterns; or, half of the time, small positive numbers."""
    if rng.integers(2):
        return rng.uniform(1, 9, 24).astype(dtype)
    values = rng.integers(0, 2 if dtype.kind == "b" else 256, 24 * dtype.itemsize, np.uint8).view(dtype)
    special = [0, 1, -1, 2, 63, 64] + [-0.0, 0.5, np.inf, -np.inf] * (NUMBER_TYPES[dtype].kind == "f")
    values[: len(special)] = np.array(special).astype(dtype)
    return rng.permutation(values)


UNARY = [
    *(f for f in vectors.RULES if f in (operator.pos, operator.neg, operator.invert, operator.not_, abs))
]
UNARY += [*NUMBER_TYPES.values(), *map(functions.BUILTINS.get, ("int", "float", "bool"))]
BINARY = [function for function in vectors.RULES if function not in UNARY and function is not bool]
UNARY += [functions.MATH[name] for name in ("exp", "sqrt", "log", "tanh", "floor", "isnan")]


@pytest.mark.parametrize("dtype", NUMBER_TYPES, ids=str)
@np.errstate(all="ignore")
def test_vector_arithmetic_matches_scalar(dtype):
    rng = np.random.default_rng(0)
    cases = [(function, make_edge_case_values(dtype, rng)) for function in UNARY * 4]
    for function, other in itertools.product(
        [*BINARY, functions.MATH["atan2"]], [*NUMBER_TYPES, 3, -7, 0, 0.1, 2**63]
    ):
        pair = (
            make_edge_case_values(dtype, rng),
            make_edge_case_values(other, rng) if isinstance(other, np.dtype) else other,
        )
        cases.append((function, *pair[:: rng.choice([1, -1])]))
    for function, *values in cases:
        try:
            expected = [function(*(vectors.get_lane_value(value, i) for value in values)) for i in range(24)]
        except nh.errors.Invalid:
            continue
        result = vectors.apply(function, *values)
        assert result.dtype == vectors.get_element_type(expected[0]).dtype
        assert result.tobytes() == b"".join(vectors.broadcast(each, 1).tobytes() for each in expected), (
            function
        )


@pytest.mark.parametrize("seed", range(10))
def test_generated_arithmetic(seed, vectorized_block_counts):
    program = make_arithmetic_program(np.random.default_rng(seed))
    assert run_program(*program, 0) == run_program(*program, 1) != "fails"
    assert vectorized_block_counts == [1]


def generate_branches(rng, depth=3, in_loop=False):
    """Return random statements with divergent control flow, on thread-private variables."""
    lines = []
    for _ in range(rng.integers(1, 4)):
        n, (a, b) = rng.integers(2, 6), rng.choice(["u", "v", "t"], 2)
        test = rng.choice(
            [f"{a} % {n} == 0", f"{a} & 1 and t > {n}", f"not {n} < t <= 40 or f > 1", f"t in (1, {n})"]
        )
        kind = rng.choice(["if", "for", "while", "plain", "leave"]) if depth else "plain"
        inner = (
            [f"    {line}" for line in generate_branches(rng, depth - 1, in_loop or kind != "if")]
            if depth
            else []
        )
        if kind == "if":
            lines += [f"if {test}:", *inner, *["else:", f"    u = np.int32({b} + 1)"] * rng.integers(2)]
        elif kind == "for":
            bounds = rng.choice([f"{a} % {n}", "2", f"{n}, t & 3, -1", "np.int32(t & 3)"])
            lines += [f"for i{depth} in range({bounds}):", f"    v += i{depth}", *inner]
        elif kind == "while":
            lines += [f"w{depth} = {a} & 3", f"while w{depth}:", f"    w{depth} -= 1", *inner]
        elif kind == "leave":
            lines += [f"if {test}:", f"    {rng.choice(['break', 'continue']) if in_loop else 'return'}"]
        else:
            plain = [
                f"u, v = v ^ {a}, {b} * {n} & 255",
                f"f = 0 if {test} else f * x[t]",
                f"f = x[-1 - t] + {a}",
            ]
            lines += [rng.choice(plain), "out[g] += u + v + f"]
    return lines


@pytest.mark.parametrize("seed", range(60))
def test_generated_branches(seed, vectorized_block_counts):
    rng = np.random.default_rng(seed)
    start = ["g, t = cuda.grid(1), cuda.threadIdx.x", "u, v, f = g, 1, x[t]"]
    kernel = define_function(
        ["out", "x"], [*start, *generate_branches(rng), *generate_branches(rng), "out[g] -= u * f + v"]
    )
    program = kernel, (3, 50), (np.zeros(150), rng.standard_normal(50, np.float32))
    assert run_program(*program, 0) == run_program(*program, 1) != "fails"
    assert vectorized_block_counts == [3]


@pytest.mark.parametrize("seed", range(8))
def test_generated_accesses_fail_or_agree(seed, vectorized_block_counts, small_batches):
    rng, failures = np.random.default_rng(seed), 0
    indices = ["t", "t", "t", "31 - t", "(t + 1) % 32", "0", "t // 2"]
    for _ in range(40):
        lines = ["g, t, v = cuda.grid(1), cuda.threadIdx.x, 0", "s = cuda.shared.array(32, np.int64)"]
        lines += ["s[t] = g"] * (rng.random() < 0.9)
        for _ in range(4):
            array = rng.choice(["s", "x"])
            index = rng.choice(indices) + rng.choice([" + g - t"] * 5 + ["", " + (g - t + 64) % 128"]) * (
                array == "x"
            )
            read, write = f"v += {array}[{index}]", f"{array}[{index}] = v + g + 1000"
            guard = rng.choice(["", "", "if t == 3: ", "if g >= 64: ", "if g == 5: "])
            lines.append(guard + rng.choice([read, read, write, f"cuda.atomic.add({array}, {index}, g)"]))
            lines += rng.choice([[""], ["cuda.syncthreads()"]], p=[0.3, 0.7]).tolist()
        program = (
            define_function(["out", "x"], [*lines, "out[g] = v"]),
            (4, 32),
            (np.zeros(128, int), np.arange(128)),
        )
        expected = run_program(*program, 1)
        assert run_program(*program, 0) == expected, lines
        assert (vectorized_block_counts.pop() == 4) == (expected != "fails"), lines
        failures += expected == "fails"
    assert 5 < failures < 35


WEIGHTS, TAPS = np.float32([1, 2, 4]), 3


@cuda.jit(device=True)
def clamp(value, low=0.0, high=1.0):
    if value < low:
        return np.float32(low)
    return np.float32(min(value, high))


@cuda.jit(device=True)
def block_sum(partial, value):
    for offset in range(5):
        value += cuda.shfl_xor_sync(0xFFFFFFFF, value, 1 << offset)
    if cuda.laneid == 0:
        partial[cuda.threadIdx.x // 32] = value
    cuda.syncthreads()
    return partial[0] + partial[1]


@cuda.jit
def normalize(out, x):
    partial = cuda.shared.array(0, np.float32)
    row, total = x[cuda.blockIdx.x], np.float32(0)
    for i in range(cuda.threadIdx.x, len(row), cuda.blockDim.x):
        total += math.exp(clamp(row[i], high=2.0))
    total = block_sum(partial, total)
    for i in range(cuda.threadIdx.x, row.size, cuda.blockDim.x):
        out.T[i, cuda.blockIdx.x] = row[i] / total


@cuda.jit
def blur(out, x):
    column, row, layer = cuda.grid(3)
    if row >= out.shape[0] or column >= out.shape[1] or layer:
        return
    window = cuda.local.array(nh.const(TAPS + 1), np.float32)
    for k in nh.unroll(3):
        window[k] = x[:, ::-1][row, (column + k) % cuda.gridsize(1) % x.shape[1]] * WEIGHTS[k]
    out[row, column] = window[row % 3] + window[0]


@cuda.jit
def histogram(out, x):
    counts = cuda.shared.array(8, np.int32)
    if cuda.threadIdx.x < 8:
        counts[cuda.threadIdx.x] = 0
    cuda.syncthreads()
    cuda.atomic.add(counts, int(abs(x[cuda.blockIdx.x, cuda.threadIdx.x]) * 9) % 8, 1)
    cuda.syncthreads()
    if cuda.threadIdx.x < 8:
        cuda.atomic.add(out, (0, cuda.threadIdx.x), counts[cuda.threadIdx.x])
        cuda.atomic.max(out, (1, 0), cuda.gridDim.x * counts[cuda.threadIdx.x])


@pytest.mark.parametrize("order", ["C", "F", "reversed"])
@pytest.mark.parametrize(
    ("kernel", "configuration"),
    [(normalize, (5, 64, 0, 8)), (blur, ((9, 2, 2), (8, 3, 2))), (histogram, (5, 40))],
    ids=["normalize", "blur", "histogram"],
)
def test_typical_kernels(kernel, configuration, order, vectorized_block_counts, small_batches):
    x = np.random.default_rng(0).standard_normal((5, 70), np.float32)
    x = x[::-1, ::-1] if order == "reversed" else np.asarray(x, order=order)
    outs = np.zeros((2, 5, 140), np.float32)
    for seed in (0, 1):
        nh.simulate(kernel, seed)[configuration](outs[seed, :, ::2], x)
    assert outs[0].any() and (outs[0] == outs[1]).all() and not outs[..., 1::2].any()
    assert vectorized_block_counts == [np.prod(configuration[0])]


Point = collections.namedtuple("Point", "x y")


@cuda.jit(device=True)
def norm(point):
    squares = cuda.local.array(2, "float32")
    squares[0], squares[1] = point.x * point.x, point.y * point.y
    return squares[0] + squares[1]


def test_per_thread_views_and_nans_stay_vectorized(vectorized_block_counts):
    def farthest(out, points):
        t, best = cuda.grid(1), points[0]
        for k in range(8):
            row, sign = divmod(t * k, 2)
            x, y = points[row % len(points)]
            if norm(Point(x, y)) > best[0]:
                best = points[row % len(points)]
            out[t] += best[1] * (1.0, -1.0)[sign]

    points = np.random.default_rng(0).random((50, 2), np.float32)
    points[7, 1] = np.nan
    program = farthest, (4, 128), (np.zeros(512, np.float32), points)
    assert run_program(*program, 0) == run_program(*program, 1) != "fails"
    assert vectorized_block_counts == [4]


def test_a_local_array_in_a_loop_is_freed(vectorized_block_counts):
    def kernel(out, steps):
        for _ in range(steps):
            cells = cuda.local.array(16, np.float32)
            cells[0] = 1
            out[cuda.grid(1)] += cells[0]

    def peak(steps):
        tracemalloc.start()
        nh.simulate(kernel)[4, 256](np.zeros(1024), steps)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak(1)
    assert peak(40) < 1.3 * peak(4) and vectorized_block_counts == [4] * 3


def test_atomics_give_each_thread_its_own_old_value(vectorized_block_counts):
    def tickets(out, counter):
        out[cuda.grid(1)] = cuda.atomic.add(counter, 0, 1)

    out = np.zeros(5000, np.int32)
    nh.simulate(tickets)[50, 100](out, np.zeros(1, np.int32))
    assert sorted(out) == list(range(5000)) and vectorized_block_counts == [50]


def test_scalar_engine_continues_after_fallback(vectorized_block_counts, small_batches, capsys):
    def kernel(x):
        x[cuda.grid(1)] += 1
        if cuda.grid(1) == 170:
            print("here")

    x = np.zeros(256)
    nh.simulate(kernel)[8, 32](x)
    assert (x == 1).all() and capsys.readouterr().out == "here\n" and vectorized_block_counts == [4]


def test_a_race_with_a_finished_batch_shows_both_lines(vectorized_block_counts, small_batches):
    def kernel(x):
        x[cuda.grid(1)] = 1
        if cuda.grid(1) == 200:
            x[200] = x[3]

    with pytest.raises(
        DataRace, match=r"(?s)`x\[3\]`.*earlier block writes.*\)\] = 1.*block 6 reads.*= x\[3\]"
    ):
        nh.simulate(kernel)[8, 32](np.zeros(256))
    assert vectorized_block_counts == [6]


def test_overlapping_arguments_alias():
    def shift(out, x):
        out[cuda.grid(1)] = x[cuda.grid(1)] + 1

    x = np.zeros(65)
    nh.simulate(shift)[1, 64](x, x)
    assert x.sum() == 64
    with pytest.raises(DataRace):
        nh.simulate(shift)[1, 64](x[1:], x)


def test_each_axis_is_bounds_checked():
    def kernel(x):
        x[0, cuda.threadIdx.x] = 1

    with pytest.raises(Misuse, match="out of bounds"):
        nh.simulate(kernel)[1, 33](np.zeros((2, 32)))


def test_infinite_loop_falls_back_to_the_scalar_engine():
    def kernel(flag):
        while flag[0] == 0:
            pass

    with pytest.raises(Deadlock, match="spin on `flag`"):
        nh.simulate(kernel)[1, 64](np.zeros(1))


def test_tracing_disables_vectorization():
    def kernel(x):
        x[cuda.threadIdx.x] = 1

    calls, before = [], sys.gettrace()
    sys.settrace(lambda frame, *_: calls.append(frame.f_code))
    try:
        nh.simulate(kernel)[1, 64](np.zeros(64))
    finally:
        sys.settrace(before)
    assert calls.count(kernel.__code__) == 64
