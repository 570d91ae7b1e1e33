import collections
import math

import numba
import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import cluster, pipeline, ptx, smem, unroll, wgmma
from numba_hopper.errors import CompileError

pytestmark = pytest.mark.compiler

FLOATS = np.zeros(256, np.float32)


def test_a_report_on_a_kernel_with_a_helper_and_numba_types():
    @cuda.jit(device=True)
    def twice(x):
        return x + x

    @cuda.jit(lineinfo=True)
    def kernel(x):
        tile = smem.tile(256, np.float32)
        tile[cuda.threadIdx.x] = twice(x[cuda.threadIdx.x])
        cuda.syncthreads()
        x[cuda.threadIdx.x] = tile[255 - cuda.threadIdx.x]

    for arch in ("sm_90a", "sm_100a"):
        report = nh.compile_for(kernel, (numba.float32[::1],), arch)
        assert f".target {arch}" in report.ptx
        assert "STS" in report.sass
        assert f'"{__file__}", line {kernel.py_func.__code__.co_firstlineno + 3}' in report.sass
        assert (report.shared_bytes, report.spill_bytes, report.warnings) == (1024, 0, [])
        assert 0 < report.registers < 32
        assert report.cubin.startswith(b"\x7fELF")


def test_slow_arithmetic_and_spills_are_named():
    @cuda.jit(launch_bounds=(1024, 2))
    def kernel(x, n):
        values = cuda.local.array(64, np.float32)
        for i in unroll(64):
            values[i] = ptx.ld(ptx.ptr(x, i))
        cuda.syncthreads()
        for i in unroll(64):
            x[i + x.size // n] = values[i] * 0.1

    report = nh.compile_for(kernel, (FLOATS, 3))
    assert report.spill_bytes > 0
    assert [
        any(word in warning for warning in report.warnings)
        for word in ("spill", "float64", "64-bit division")
    ] == [True] * 3


@pytest.mark.parametrize("options", [{}, {"lineinfo": True}, {"debug": True, "opt": False}])
def test_slow_arithmetic_is_traced_to_its_lines(options):
    @nh.device_function
    def tenth(value):
        return value * 0.1

    def kernel(x, n):
        x[0] = x[1] * np.float32(0.3)
        x[1] = x[2] * 0.3
        x[x.size // n] = 1
        x[2] = tenth(x[3])
        x[5 % n] = 1

    report = nh.compile_for(cuda.jit(kernel, **options), (FLOATS, 3))
    assert list(map(get_cited_lines, report.warnings[-2:])) == [
        ["return value * 0.1", "x[1] = x[2] * 0.3"],
        ["x[x.size // n] = 1", "x[5 % n] = 1"],
    ]
    assert (".loc\t" in report.ptx) == bool(options)


def get_cited_lines(warning):
    return [line.strip() for line in warning.splitlines()[2::2]]


def test_float64_is_expected_only_with_a_float64_array():
    def kernel(x, parameters):
        x[0] *= parameters[0]

    parameters = collections.namedtuple("float64_parameters", "scale")(0.1)
    (warning,) = nh.compile_for(kernel, (FLOATS, parameters)).warnings
    assert warning.startswith("float64") and get_cited_lines(warning) == ["x[0] *= parameters[0]"]
    assert not nh.compile_for(kernel, (np.zeros(1), parameters)).warnings


def test_local_memory_that_is_not_a_spill_is_reported():
    def indexed(x, n):
        values = cuda.local.array(64, np.float32)
        for i in range(n):
            values[np.int32(x[i])] = i
        x[0] = values[n]

    def trigonometry(x):
        x[0] = math.sin(x[0]) + math.cos(x[2])

    report = nh.compile_for(indexed, (FLOATS, 3))
    assert (report.local_bytes, report.spill_bytes) == (256, 0)
    (warning,) = report.warnings
    assert "local memory" in warning and get_cited_lines(warning) == ["x[0] = values[n]"]
    assert not nh.compile_for(trigonometry, (FLOATS,)).warnings
    assert not nh.compile_for(lambda x: print(x[0]), (FLOATS,)).warnings


def test_only_device_wide_fences_in_loops_are_reported():
    @cuda.jit(lineinfo=True)
    def kernel(x, n):
        ptx.fence(scope="gpu")
        for i in range(n):
            x[i] = 1
            ptx.fence(scope="cta")
            ptx.fence_proxy_async(space="shared::cta")
            ptx.fence_proxy_async()
            if x[0]:
                cuda.threadfence()
            ptx.st(ptx.ptr(x), 1, sem="release", scope="gpu")
        cuda.threadfence_system()

    (warning,) = nh.compile_for(kernel, (FLOATS, 3)).warnings
    assert get_cited_lines(warning) == [
        "ptx.fence_proxy_async()",
        "cuda.threadfence()",
        'ptx.st(ptx.ptr(x), 1, sem="release", scope="gpu")',
    ]


def test_the_default_release_of_a_multicast_pipeline_has_no_device_wide_fence():
    def kernel(out, step_count):
        cluster.dims(2)
        tiles, pipe = smem.tiles(2, 32, np.float32), pipeline.create(2, consumers=32, blocks=2)
        for _ in range(step_count):
            out[cuda.threadIdx.x] += tiles[pipe.wait()][cuda.threadIdx.x]
            pipe.release()

    report = nh.compile_for(kernel, (FLOATS, 3))
    assert "FENCE.VIEW.ASYNC" in report.sass and "MEMBAR.ALL.GPU" not in report.sass
    assert not report.warnings


def test_a_users_names_are_not_read_as_ptxas_messages_or_opcodes():
    from numba_hopper.runtime.write_analysis import find_written_parameters

    scope, name = {}, "run_float64_warning_Performance_error_retval0"
    exec(compile(f"def {name}(x): x[0] = 1", "add.f64 div.s64 .entry warning : .py", "exec"), scope)
    report = nh.compile_for(cuda.jit(scope[name], lineinfo=True), (FLOATS,))
    assert not report.warnings
    assert find_written_parameters(report.ptx) == {4}  # the array's data pointer


def read_first(x):
    values = tuple(x[i] for i in range(4))
    return values[0]


@pytest.mark.parametrize("wrap", [None, nh.device_function, cuda.jit(device=True)])
def test_a_generator_expression_names_its_line(wrap):
    helper = wrap and wrap(read_first)

    def kernel(x):
        x[0] = helper(x)

    with pytest.raises(CompileError, match=r"(?s)generator expression.*values = tuple\(x\[i\] for i"):
        nh.compile_for(kernel if wrap else read_first, (FLOATS,))


def test_a_line_of_another_file_is_not_taken_for_the_kernels():
    scope = {}
    exec(compile("def tenth(value):\n    return value * 0.1", "other.py", "exec"), scope)
    inlined, called = (cuda.jit(scope["tenth"], device=True, inline=how) for how in ("always", "never"))

    def kernel(x):
        x[0] = inlined(x[1])
        x[2] = called(x[3])

    (warning,) = nh.compile_for(kernel, (FLOATS,)).warnings
    assert get_cited_lines(warning) == ["x[2] = called(x[3])"]


@pytest.mark.parametrize(
    "options", [{}, {"launch_bounds": 384}, {"launch_bounds": (384, 1), "debug": True, "opt": False}]
)
def test_a_dropped_setmaxnreg_is_named(options):
    def kernel(x):
        ptx.setmaxnreg_dec(40)
        x[0] = 1

    warning = nh.compile_for(cuda.jit(kernel, **options), (FLOATS,)).warnings[0]
    assert "'setmaxnreg' ignored" in warning
    assert warning.endswith("ptx.setmaxnreg_dec(40)")


def test_serialized_products_are_named():
    @cuda.jit
    def kernel(x):
        a, acc = smem.tile((64, 64), np.float16, 128), wgmma.accumulator((64, 64))
        wgmma.mma(acc, a, a)
        print(x[0])
        wgmma.mma(acc, a, a)
        wgmma.wait()
        x[0] = acc[0]

    assert "serialized" in nh.compile_for(kernel, (FLOATS,)).warnings[0]


def test_the_budget_follows_the_block():
    @cuda.jit(launch_bounds=(384, 1))
    def kernel(x):
        if cuda.threadIdx.x < 256:
            ptx.setmaxnreg_inc(232)
        else:
            ptx.setmaxnreg_dec(40)

    assert nh.compile_for(kernel, (FLOATS,)).registers == 168
    with pytest.raises(CompileError, match="would hang"):
        nh.compile_for(kernel, (FLOATS,), block=256)


def test_the_watchdog_costs_nothing_unless_asked_for(monkeypatch):
    def kernel(x):
        ptx.mbarrier_wait_parity(cuda.shared.array(1, np.uint64), 0)

    assert "globaltimer" not in nh.compile_for(kernel, (FLOATS,)).ptx
    monkeypatch.setenv("NUMBA_HOPPER_DEBUG", "1")
    assert "globaltimer" in nh.compile_for(kernel, (FLOATS,)).ptx


@pytest.mark.parametrize(
    ("args", "arch", "message"),
    [
        ((FLOATS,), "hopper", "write it as 'sm_90a'"),
        (FLOATS, "sm_90a", "must be a tuple"),
        ((), "sm_90a", "takes 1 argument, but got 0"),
        (([1.0],), "sm_90a", "argument 1 is a list"),
        ((np.float32,), "sm_90a", "must be an example"),
        ((object(),), "sm_90a", "must be an example"),
    ],
)
def test_bad_requests(args, arch, message):
    with pytest.raises(CompileError, match=message):
        nh.compile_for(lambda x: None, args, arch)


@pytest.mark.parametrize("wrap", [nh.simulate, nh.device_function, cuda.jit(device=True)])
def test_only_kernels_are_compiled(wrap):
    with pytest.raises(CompileError, match="is not a kernel"):
        nh.compile_for(wrap(lambda x: None), (FLOATS,))


def test_an_impossible_block_is_refused():
    with pytest.raises(CompileError, match="at most"):
        nh.compile_for(lambda x: None, (FLOATS,), block=2048)
