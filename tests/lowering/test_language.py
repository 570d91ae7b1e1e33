"""Constants, `unroll`, device functions and records."""

from dataclasses import dataclass

import numba
import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import Const, Record, const, device_function, ptx, unroll
from numba_hopper.runtime import backends

STAGES = 3
SHAPE = (4, 2)


@dataclass(frozen=True)
class Settings:
    mode: str
    width: int


def test_constant_expressions(run):
    extra = 2

    @nh.compile_time
    def digits(n):
        return len(str(n))

    @cuda.jit
    def kernel(out):
        rows, columns = SHAPE
        buffer = cuda.local.array(const(max(rows * columns, STAGES) + extra), np.int32)
        pending = 1 if STAGES > 5 else STAGES - 2
        ptx.cp_async_bulk_wait_group(pending)
        if STAGES > 5:
            ptx.cp_async_bulk_wait_group(STAGES - 5)
        out[0] = buffer.size
        out[1] = len(nh.registers(digits(10**STAGES) * len(buffer), np.int32))

    out = np.zeros(2, np.int64)
    run(kernel)[1, 1](out)
    assert out.tolist() == [10, 40]


@pytest.mark.compiler
def test_cdiv_of_constants_is_a_constant():
    @cuda.jit
    def kernel(out):
        nh.static_assert((nh.cdiv(100, 32), nh.cdiv(-7, STAGES - 1)) == (4, -3))
        values = cuda.local.array(const(nh.cdiv(100, 32)), np.int32)
        for i in unroll(nh.cdiv(10, STAGES)):
            for j in unroll(nh.cdiv(i, 2)):
                values[j] = out[i]
        out[0] = values[1]

    assert "div." not in nh.compile_for(kernel, (np.zeros(4, np.int32),)).ptx


def test_unroll_accepts_the_arguments_of_range(run):
    @cuda.jit
    def kernel(out):
        n = 0
        for i in unroll(9, 2, -3):
            for j in unroll(i // 4, 3):
                if j == 1 and i == 3:
                    continue
                out[n] = 10 * i + j
                n += 1
        for _ in unroll(0):
            out[0] = -1

    out = np.zeros(6, np.int64)
    run(kernel)[1, 1](out)
    assert out.tolist() == [92, 61, 62, 30, 32, 0]


class Counter(Record):
    state: object
    step: Const[int] = 2

    @property
    def value(self):
        return self.state[0]

    def bump(self, times=1):
        self.state[0] += times * self.step


class Span(Record):
    start: float
    length: int

    def __getitem__(self, i):
        return self.start + i


def test_records_carry_state_through_helpers_and_loops(run):
    settings = Settings("twice", 5)

    @device_function
    def counter():
        state = nh.registers(1, np.int32)
        state[0] = 0
        return Counter(state, step=settings.width)

    @device_function
    def bump(c, *others, scale=1.5):
        if settings.mode == "twice":
            c.bump(times=2)
        else:
            c.no_such_method()
        return scale * len(others)

    @cuda.jit(device=True)
    def plain(c):
        c.bump()

    @cuda.jit
    def kernel(out):
        first, second = counter(), counter()
        out[0] = bump(first, 1, 2.0)
        plain(first)
        second.bump()
        span = Span(0, 1)
        for _ in range(3):
            span = Span(span[1] + 0.5, span.length + 1)
        out[1], out[2], out[3], out[4] = first.value, second.value, span.start, span.length

    out = np.zeros(5)
    run(kernel)[1, 1](out)
    assert out.tolist() == [3, 15, 5, 4.5, 4]


def test_inner_functions_and_numbas_own_bf16(run):
    @device_function
    def apply(function, value):
        return function(value)

    @device_function
    def work(tile):
        def twice(value):
            return 2 * value

        return apply(lambda value: value + 1, twice(np.float32(tile[0])))

    @cuda.jit
    def kernel(out):
        tile = nh.smem.tile(1, nh.bfloat16)
        tile[0] = 1.5
        out[0] = work(tile)

    out = np.zeros(1)
    run(kernel)[1, 1](out)
    assert out[0] == 4
    if not backends.find_compiler_problem():
        assert nh.compile_for(kernel, (out,)).spill_bytes == 0


def test_thread_dependent_values_are_not_folded(run):
    @device_function
    def classify():
        if cuda.laneid == 0:
            return -1
        return cuda.threadIdx.x + cuda.warpsize

    @cuda.jit
    def kernel(out):
        out[cuda.threadIdx.x] = classify()

    out = np.zeros(3, np.int64)
    run(kernel)[1, 3](out)
    assert out.tolist() == [-1, 33, 34]


def test_calling_a_declaration_on_the_host_raises():
    with pytest.raises(nh.errors.Misuse, match=r"ptx\.elect_sync can only be called inside a kernel"):
        ptx.elect_sync()


@pytest.mark.compiler
def test_unrolled_indices_keep_an_array_in_registers():
    @cuda.jit
    def kernel(x):
        values = cuda.local.array(200, np.float32)
        for i in unroll(200):
            values[i] = x[i]
        cuda.syncthreads()
        for i in unroll(20):
            for j in unroll(10):
                if x[0] > 0:
                    x[10 * i + j] = values[199 - 10 * i - j]

    assert ".local" not in nh.compile_for(kernel, (np.zeros(200, np.float32),)).ptx


@pytest.mark.compiler
@pytest.mark.parametrize("decorator", ["cuda.jit(device=True)", "nh.device_function"])
def test_a_loop_with_a_long_body_is_unrolled(decorator):
    scope = {"cuda": cuda, "nh": nh, "np": np, "unroll": unroll, "__name__": __name__}
    lines = (
        f"@{decorator}",
        "def body(x):",
        "    values = cuda.local.array(40, np.float32)",
        "    for i in unroll(40):",
        "        values[i] = x[i]",
        "    for i in unroll(40):",
        *(f"        x[{j}] += values[i] * x[{j + 1}]; cuda.syncthreads()" for j in range(20)),
        "@cuda.jit",
        "def kernel(x):",
        "    body(x)",
    )
    exec("\n".join(lines), scope)
    assert "ld.local" not in nh.compile_for(scope["kernel"], (np.zeros(40, np.float32),)).ptx


@pytest.mark.compiler
def test_a_barrier_between_two_equal_tests_is_not_duplicated():
    @cuda.jit
    def kernel(x):
        if cuda.laneid == 0:
            x[0] = 1
        ptx.bar_sync(1, 64)
        if cuda.laneid == 0:
            x[1] = 2

    assert nh.compile_for(kernel, (np.zeros(2, np.int32),)).ptx.count("barrier.cta.sync") == 1


@pytest.mark.compiler
def test_a_remote_array_does_not_convert_to_an_ordinary_one():
    from numba.cuda.descriptor import cuda_target

    from numba_hopper.lowering.types import StateSpaceArray

    plain, convert = numba.int64[::1], cuda_target.typing_context.can_convert
    assert convert(StateSpaceArray(plain, "shared"), numba.int64[:])
    assert convert(StateSpaceArray(plain, "remote"), numba.int64[:]) is None
