"""At a control-flow join, a variable gets the type that Numba infers, and stops being a constant."""

import enum
import math

import numba
import numpy as np
import pytest
from numba import cuda
from numba.extending import overload, register_jitable

import numba_hopper as nh
from numba_hopper.errors import CompileError, Misuse, NotModelled
from tests.sim.test_generated import define_function

MULTIPLIER, INCREMENT, HAS_MORE = 6364136223846793005, 1442695040888963407, False


def run_on_both_engines(kernel, *args, dtype=np.int64):
    """Return the output of 32 threads, after asserting that the vectorized and scalar engines agree."""
    outs = np.zeros((2, 32), dtype)
    for seed in (0, 1):
        nh.simulate(kernel, seed)[1, 32](outs[seed], *args)
    np.testing.assert_array_equal(*outs)
    return outs[0]


def advance_lcg(state):
    for _ in range(5):
        state = state * MULTIPLIER + INCREMENT
    return state % 1000


@pytest.mark.parametrize("kind", [cuda.jit(device=True), nh.device_function, register_jitable])
def test_lcg_seeded_with_a_literal_wraps_around(kind):
    helper = kind(advance_lcg)

    def kernel(out):
        out[cuda.threadIdx.x] = helper(777) if cuda.threadIdx.x else helper(12345)

    assert run_on_both_engines(kernel)[:2].tolist() == [304, 312]


def test_straight_line_arithmetic_on_constants():
    @cuda.jit(device=True)
    def mixed(seed):
        return (seed * MULTIPLIER >> 33) % 1000

    def kernel(out):
        out[cuda.threadIdx.x] = mixed(42)

    def overflowing(out):
        out[0] = MULTIPLIER * INCREMENT % 1000

    assert run_on_both_engines(kernel)[0] == numba.njit(mixed.py_func)(42)
    with pytest.raises(NotModelled, match="an overflow") as caught:
        run_on_both_engines(overflowing)
    assert "MULTIPLIER" in caught.value.line.text


def test_division_by_a_zero_counter_gives_nan():
    def kernel(out):
        total, count = 0.0, 0
        for k in range(4):
            if cuda.threadIdx.x > k:
                total, count = total + k, count + 1
        out[cuda.threadIdx.x] = total / count

    np.testing.assert_array_equal(run_on_both_engines(kernel, dtype=float)[:3], [np.nan, 0, 0.5])


def test_uint64_and_int64_unify_to_float64():
    @cuda.jit(device=True)
    def fetch(x, i):
        if i < x.size:
            return x[i]
        return 0

    def kernel(out, x):
        out[cuda.threadIdx.x] = fetch(x, cuda.threadIdx.x)

    assert run_on_both_engines(kernel, np.uint64([2**60 + 1]))[0] == 2**60
    assert run_on_both_engines(kernel, np.int64([2**60 + 1]))[0] == 2**60 + 1


def test_pruned_branches_are_neither_unified_nor_checked():
    @nh.device_function
    def first(x, is_selected):
        return x[0] if is_selected else 0

    def kernel(out, x, other):
        value, length = 0, 1
        if other is None and x.ndim == 1:
            value, length = first(x, True), 2
        if HAS_MORE:
            value = math.missing(value)
        out[cuda.threadIdx.x] = value + np.uint64(len(cuda.local.array(length, np.int32)))

    assert run_on_both_engines(kernel, np.uint64([2**60 + 1]), None)[0] == 2**60 + 3


def test_constant_condition_selects_a_constant():
    is_large = nh.compile_time(lambda n: n > 2)

    def kernel(out):
        nh.ptx.cp_async_bulk_wait_group(1 if is_large(MULTIPLIER) else 0)
        out[cuda.threadIdx.x] = 1

    assert run_on_both_engines(kernel).all()


def test_constant_survives_an_unresolved_branch():
    @nh.device_function
    def wait(tile):
        pending = 0
        for _ in range(2):
            if len(tile) > 8:
                pending = 1
            nh.ptx.cp_async_bulk_wait_group(pending)
        return 1

    def kernel(out):
        out[cuda.threadIdx.x] = wait(nh.smem.tile(4, np.float32))

    assert run_on_both_engines(kernel).all()


def test_loop_counter_is_not_a_constant():
    def kernel(out):
        n = 0
        while n < 2:
            nh.ptx.cp_async_bulk_wait_group(n)
            n += 1

    with pytest.raises(CompileError, match="n is a run-time int64, but must be a constant"):
        run_on_both_engines(kernel)


def test_undefined_variable_can_be_shuffled_but_not_used():
    def kernel(out, lane):
        if cuda.laneid == 0:
            base = np.int32(7)
        out[cuda.laneid] = cuda.shfl_sync(0xFFFFFFFF, base, lane)

    assert (run_on_both_engines(kernel, 0) == 7).all()
    with pytest.raises(Misuse, match="`base` is not assigned on the path that this thread took"):
        run_on_both_engines(kernel, 1)


def test_specializations_share_their_shared_memory():
    @nh.device_function
    def exchanged(value):
        cells = cuda.shared.array(32, np.int64)
        cells[cuda.threadIdx.x] = value if cuda.threadIdx.x else -1
        cuda.syncthreads()
        return cells[31 - cuda.threadIdx.x]

    def kernel(out):
        out[cuda.threadIdx.x] = exchanged(nh.warps.lane() if cuda.threadIdx.x & 1 else 0)

    assert run_on_both_engines(kernel)[[0, 1, 31]].tolist() == [31, 0, -1]


def test_an_overload_is_not_mistaken_for_its_stub():
    def stub(x):
        return x

    overload(stub)(lambda x: lambda x: x + 1)

    def kernel(out):
        out[cuda.threadIdx.x] = stub(1)

    assert run_on_both_engines(kernel)[0] == 2


class Mode(enum.Enum):
    ROUGH, FINE = 1, 2


@cuda.jit(device=True)
def select_by_mode(mode, x):
    value = 0
    if mode is Mode.FINE:
        value = x[0]
    return value


def with_an_enum(out, x):
    out[cuda.laneid] = select_by_mode(Mode.FINE, x)


def with_a_nonlocal(out, x):
    total = 0

    def add():
        nonlocal total
        total += x[0]

    add()
    out[cuda.laneid] = total if cuda.laneid < 32 else -1


def with_a_call_that_reassigns(out, x):
    best = 0
    for i in range(cuda.laneid):
        best = max(best, x[i & 0])
    out[cuda.laneid] = min(1 / best, x[0]) if cuda.laneid == 0 else best


def with_a_captured_variable(out, x):
    state = 3
    for _ in range(64):
        state *= 2
    out[cuda.laneid] = (lambda: state + x[0])()


def with_debugging_lines(out, x):
    from os import path

    state = 3
    for _ in range(64):
        state *= 2
    print(f"{x[0]:.2f} {path!r}")
    out[cuda.laneid] = state + x[0]


@nh.device_function
def double_repeatedly(tile):
    state = 1
    for i in range(64):
        if tile[i & 0] > 0:
            state *= 2
    return state


def with_a_condition_on_a_tile(out, x):
    tile = nh.smem.tile(1, np.float64)
    tile[0] = 1
    cuda.syncthreads()
    out[cuda.laneid] = double_repeatedly(tile) + x[0]


@cuda.jit(device=True)
def sum_recursively(x, i):
    return 0.0 if i >= len(x) else x[i] + sum_recursively(x, i + 1)


def with_recursion(out, x):
    out[cuda.laneid] = sum_recursively(x, 0)


@cuda.jit(device=True)
def hash_seed(seed, i):
    cuda.syncwarp()
    return seed * MULTIPLIER * i


def with_a_constant_seed(out, x):
    out[cuda.laneid] = hash_seed(42, np.int32(0)) + x[0]


@pytest.mark.parametrize("kernel", [each for name, each in globals().items() if name.startswith("with_")])
def test_other_control_flow_joins(kernel):
    assert (run_on_both_engines(kernel, np.array([3.9]), dtype=float) == 3.9).all()


@pytest.mark.parametrize("use", ["rows[0]", "rows.shape[0]", "len(rows)"])
def test_unassigned_array_variable(use):
    kernel = define_function(["out"], ["if cuda.laneid: rows = out", f"out[cuda.laneid] = {use}"])
    with pytest.raises(Misuse, match="`rows` is not assigned"):
        run_on_both_engines(kernel)


def test_is_compares_bools_by_value():
    line = "out[cuda.laneid] = ((cuda.laneid > 0) is True) + 2 * ((cuda.laneid > 1) is not (cuda.laneid > 2))"
    assert run_on_both_engines(define_function(["out"], [line]))[:4].tolist() == [0, 1, 3, 1]


def test_python_only_semantics_are_not_modelled():
    with pytest.raises(NotModelled, match="result differs in Python"):
        run_on_both_engines(define_function(["out"], ["out[0] = (lambda n: 1 / n)(0)"]))


def generate_statements(rng, depth, in_loop=False):
    values = ["0", "True", "0.1", "t", "u[t]", "f[t]", "w[t]", "np.int8(t)", "a", "b", "a", "b", "pair[1]"]
    for _ in range(rng.integers(1, 4)):
        one, other, third = rng.choice(values, 3)
        test = rng.choice([f"t & {rng.integers(1, 8)}", "t > 9 and u[t] & 1", "0 < t < 20"])
        choice = f"({one} if {test} else {other})"
        value = rng.choice([one, f"f[t] * {one}", choice, f"{choice} + ({third} if t & 2 else 3)"])
        head = depth and rng.choice(["", f"if {test}:", "for i in range(t & 3):"])
        if head:
            yield head
            yield from (
                f"    {line}" for line in generate_statements(rng, depth - 1, in_loop or "for" in head)
            )
        yield rng.choice([f"a = {value}", f"b = {value}", f"pair = 1, {value}", f"if {test}: return {value}"])
        yield from [f"if {test}: {rng.choice(['break', 'continue'])}"] * (in_loop and rng.random() < 0.3)


@pytest.mark.parametrize("seed", range(20))
def test_generated_functions_agree_with_numba(seed):
    """On the CPU Numba infers types in the same way. The inputs lose bits in any type but their own."""
    rng = np.random.default_rng(seed)
    body = [
        "a, b, pair = 1, f[t], (1, u[t])",
        *generate_statements(rng, 2),
        "return a * f[t] + b * f[t] + pair[1] % 7",
    ]
    function = define_function(["t", "u", "w", "f"], body)
    args = rng.integers(0, 2**32, 32, np.uint32), rng.integers(0, 2**62, 32, np.uint64), rng.random(32, "f4")
    helper, compiled = cuda.jit(device=True)(function), numba.njit(function)

    def kernel(out, u, w, f):
        out[cuda.threadIdx.x] = helper(cuda.grid(1), u, w, f)

    expected = [float(compiled(t, *args)) for t in range(32)]
    assert run_on_both_engines(kernel, *args, dtype=float).tolist() == expected, "\n".join(body)
