"""Every schedule, on small integers, for which the result is exact."""

import itertools

import numpy as np
import pytest

import numba_hopper as nh
from numba_hopper.errors import LaunchError
from numba_hopper.kernels import Schedule
from numba_hopper.kernels.gemm import GemmTraits, OperandLayout, cost_model, heuristics, make_scheduler_params
from numba_hopper.kernels.gemm.cost_model import CostModel, OperandAccess, Workload
from numba_hopper.kernels.gemm.kernel import make_kernel
from numba_hopper.kernels.gemm.tile_scheduler import ProblemShape
from numba_hopper.runtime.devices import SIMULATED_DEVICE

SCHEDULES = [
    Schedule(tile_n=256, cluster_m=2),
    Schedule(tile_n=192, swap_ab=True),
    Schedule(tile_m=256, tile_n=96),
    Schedule(tile_m=256, tile_n=144, cluster_n=2, row_interleave=2),
    Schedule(tile_n=80, stream_k=True, swap_ab=True, row_interleave=8),
    Schedule("single", tile_m=64, tile_n=128, cluster_m=2, cluster_n=2),
    Schedule(loader="cp.async", tile_n=96),
    Schedule(tile_n=32, split_k=3),
    Schedule("pingpong", tile_m=64, tile_n=64, cluster_m=2),
    Schedule("pingpong", "cp.async", tile_m=64, tile_n=64),
    Schedule("single", tile_m=64, tile_n=8, split_k=2, tile_k=128, blocks_per_sm=2, swap_ab=True),
    Schedule("single", tile_m=128, tile_n=32, blocks_per_sm=2),
    Schedule("single", "cp.async", tile_m=64, tile_n=16),
    Schedule("tma", tile_n=64, cluster_m=2),
    Schedule("multistage", "cp.async", tile_n=8),
]


def format_schedule(s):
    return f"{s.kind}-{s.loader}-{s.tile_m}x{s.tile_n}-{s.multicast_size}-{s.split_k}"


def make_integers(rng, shape, dtype, transposed=False):
    values = rng.integers(-2, 3, shape[::-1] if transposed else shape).astype(dtype)
    return values.T if transposed else values


def assert_exact_result(rng, schedule, m, n, k, inputs, **options):
    a, b, out = (
        make_integers(rng, shape, dtype, rng.integers(2))
        for shape, dtype in (((m, k), inputs), ((k, n), inputs), ((m, n), options.get("dtype", inputs)))
    )
    nh.kernels.matmul(a, b, out=out, schedule=schedule, **options)
    np.testing.assert_array_equal(out, (a.astype(np.float32) @ b.astype(np.float32)).astype(out.dtype))


@pytest.mark.parametrize("schedule", SCHEDULES, ids=format_schedule)
def test_several_tiles_including_partial_ones(schedule):
    m, n = schedule.tile_m * schedule.cluster_m + 8, 2 * schedule.tile_n + 8
    m, n = (n, m) if schedule.swap_ab else (m, n)
    assert_exact_result(
        np.random.default_rng(m + n), schedule, m, n, 72 if schedule.split_k == 1 else 200, nh.bfloat16
    )


@pytest.mark.parametrize("kind", ["cooperative", "pingpong", "tma"])
def test_the_pipeline_stages_wrap_around(kind):
    schedule = Schedule(kind, tile_n=8, tile_k=256)
    assert_exact_result(np.random.default_rng(0), schedule, 8, 40, 4 * 256 + 8, np.float16)


@pytest.mark.parametrize(
    ("schedule", "dtype", "shape"),
    [
        (Schedule(tile_n=256), nh.float8_e4m3fn, (40, 136, 272)),
        (Schedule("single", tile_m=64, tile_n=64, split_k=2), nh.float8_e5m2, (40, 72, 272)),
        (Schedule("multistage", "cp.async", tile_n=8), nh.float8_e4m3fn, (72, 8, 144)),
        (Schedule("multistage", "cp.async", tile_n=16), np.float32, (72, 16, 24)),
        (Schedule(tile_n=48, stream_k=True, row_interleave=4), np.float32, (40, 72, 44)),
        (Schedule("tma", tile_n=64, swap_ab=True), np.float32, (40, 72, 40)),
    ],
)
def test_other_types(schedule, dtype, shape):
    assert_exact_result(np.random.default_rng(1), schedule, *shape, dtype, dtype=np.float32, tf32=True)


def make_model(schedule, m, n, k):
    """Return the cost model for aligned operands on the simulator's four SMs."""
    access = OperandAccess(k_major=True, alignment=128)
    return CostModel(
        schedule, Workload([ProblemShape(1, m, n, k)], access, access, 2, False), SIMULATED_DEVICE
    )


def test_narrow_tiles_fill_the_last_wave():
    schedule, shape = Schedule("single", tile_m=64, tile_n=128), (56, 760, 64)
    assert make_model(schedule, *shape).optimize().widths == (4, 4, 64)
    assert_exact_result(np.random.default_rng(0), schedule, *shape, nh.bfloat16)


@pytest.mark.parametrize(
    ("options", "shape", "slices"),
    [
        ({"tile_n": 8}, (24, 40, 584), (1, 3, 2)),
        ({"tile_n": 8}, (24, 24, 584), (3, 1, 2)),
        ({"tile_n": 96, "cluster_m": 2}, (72, 200, 200), (1, 1, 1)),
    ],
    ids=["three slices of one tile", "three tiles for one contributor", "overlapped epilogue"],
)
def test_stream_k_slices_the_last_wave(monkeypatch, options, shape, slices):
    for cost in (
        "FIXUP_STORE_CYCLES",
        "FIXUP_LOAD_CYCLES",
        "FIXUP_SYNC_CYCLES",
    ):  # so that tiny GEMMs are sliced
        monkeypatch.setattr(cost_model, cost, 1e-6)
    model = make_model(schedule := Schedule(**options, stream_k=True), *shape)
    assert model.optimize().slices == slices
    assert_exact_result(np.random.default_rng(0), schedule, *shape, np.float16)


@pytest.mark.parametrize(
    ("m", "k", "swap_ab"), [(24, 136, False), (40, 56, True), (18, 80, False), (9, 72, False)]
)
def test_row_interleave_reads_nothing_before_k_0(m, k, swap_ab):
    rng, memory = np.random.default_rng(m), np.full((m, k + 16), np.nan, np.float16)
    a, b = memory[:, 8 : k + 8], make_integers(rng, (k, 16), np.float16, swap_ab)
    a[...] = make_integers(rng, a.shape, np.float16)
    schedule = Schedule("single", tile_m=64, tile_n=16, row_interleave=8, swap_ab=swap_ab)
    np.testing.assert_array_equal(nh.kernels.matmul(a, b, schedule=schedule), a @ b)


@pytest.mark.parametrize(
    ("inputs", "promoted"), [(np.float16, False), (np.float16, True), (np.float32, False)]
)
def test_every_applicable_candidate_fits_in_an_sm(inputs, promoted):
    for schedule, k_major, out in itertools.product(
        heuristics.get_candidates(np.dtype(inputs).itemsize), (False, True), (np.float16, np.float32)
    ):
        access = OperandAccess(k_major or inputs == np.float32, 128)
        if heuristics.is_applicable(
            schedule, Workload([ProblemShape(1, 4096, 4096, 4096)], access, access, 2, promoted)
        ):
            a, b = OperandLayout(np.dtype(inputs)), OperandLayout(np.dtype(inputs), access.k_major)
            traits = GemmTraits(schedule, a, b, OperandLayout(np.dtype(out)), promoted=promoted)
            traits.check_resources()
            assert traits.stage_count >= 3, traits


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "stream-k"}, "kind is 'stream-k'"),
        ({"tile_n": 100}, "tile_n is 100"),
        ({"kind": "multistage"}, "loader is 'tma'"),
        ({"tile_m": 256, "tile_n": 256}, "does not fit the consumers' registers"),
        ({"cluster_m": 2, "split_k": 2}, "split_k=1"),
        ({"kind": "single", "tile_n": 80}, "tile_n is 80"),
        ({"kind": "pingpong", "stream_k": True}, "stream_k requires kind='cooperative'"),
        ({"cluster_n": 4}, "cluster_n is 4"),
        ({"cluster_m": True}, "cluster_m is True"),
        ({"tile_k": 48}, "tile_k is 48"),
        ({"kind": "pingpong", "split_k": 2}, "split_k > 1 is incompatible with kind='pingpong'"),
        ({"loader": "cp.async", "row_interleave": 2}, "row_interleave is 2"),
    ],
)
def test_invalid_schedules(options, message):
    with pytest.raises(LaunchError, match=message):
        Schedule(**options)


@pytest.mark.compiler
def test_the_largest_tile_compiles_without_spills_or_gpu_fences():
    x, matrix = np.zeros((1, 256, 256), nh.bfloat16), OperandLayout(np.dtype(nh.bfloat16))
    traits = GemmTraits(Schedule.named("cooperative"), matrix, matrix, matrix)
    maps = [(nh.TensorMap(x, (1, *box), 128),) for box in traits.boxes]
    report = nh.compile_for(
        make_kernel(traits),
        (*maps, (make_scheduler_params(traits.schedule, (1, 256, 256, 256)),), (), (), ()),
    )
    assert report.warnings == []
    assert all(f"HGMMA.64x{columns}x16" in report.sass for columns in (64, 128, 192, 256))
    assert "STL" not in report.sass
    assert "MEMBAR.ALL.GPU" not in report.sass


@pytest.mark.gpu
@pytest.mark.parametrize(
    "schedule", [Schedule(split_k=2), Schedule(split_k=5), Schedule(stream_k=True)], ids=format_schedule
)
def test_splitting_k_is_bitwise_reproducible(schedule):
    a, b = np.random.default_rng(0).standard_normal((2, 256, 4096)).astype(np.float16)
    runs = [nh.kernels.matmul(a, b.T, dtype=np.float32, schedule=schedule) for _ in range(10)]
    assert all(np.array_equal(run, runs[0]) for run in runs)
    np.testing.assert_allclose(runs[0], np.float64(a) @ np.float64(b.T), atol=2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", SCHEDULES, ids=format_schedule)
def test_random_shapes(schedule):
    for m, n, k in np.random.default_rng(5).integers(8, 200, (5, 3)):
        assert_exact_result(np.random.default_rng(schedule.tile_n), schedule, 8 * m, 8 * n, 8 * k, np.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(16))
def test_the_default_choice_on_random_problems(seed):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(seed)
    dtype = [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float32][seed % 4]
    m, n, k = (int(rng.choice([1, 8, 8]) * round(2 ** rng.uniform(7, 10))) for _ in range(3))
    a, b = (torch.randint(-1, 2, shape, device="cuda").half().to(dtype) for shape in ((m, k), (k, n)))
    a, b = (each.T.contiguous().T if rng.integers(2) else each for each in (a, b))
    result = [torch.float16, torch.float32][rng.integers(2)]
    product = nh.kernels.matmul(a, b, dtype=result, tf32=seed > 8, scale_a=[None, 1.0][rng.integers(2)])
    assert torch.equal(product, (a.half() @ b.half()).to(result))


STREAM_K = Schedule(tile_n=256, cluster_m=2, stream_k=True)


@pytest.mark.gpu
def test_stream_k_on_concurrent_streams():
    torch = pytest.importorskip("torch")
    streams, rng = [torch.cuda.Stream() for _ in range(3)], np.random.default_rng(0)
    shapes = [(8 * m, 8 * n, 64 * k) for m, n, k in rng.integers(40, 400, (12, 3))]
    pairs = [
        [torch.randint(-1, 2, shape, device="cuda").half() for shape in ((m, k), (k, n))]
        for m, n, k in shapes
    ]
    torch.cuda.synchronize()
    products = [
        nh.kernels.matmul(a, b, schedule=STREAM_K, stream=streams[i % 3])
        for i, (a, b) in enumerate(3 * pairs)
    ]
    torch.cuda.synchronize()
    assert all(torch.equal(c, a @ b) for c, (a, b) in zip(products, 3 * pairs, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("k", [8192, 8191], ids=["partial sums", "repacked operands too"])
def test_a_cupy_graph_owns_its_workspace(k):
    cupy, rng = pytest.importorskip("cupy"), np.random.default_rng(0)
    a, b = (make_integers(rng, shape, np.float16) for shape in ((512, k), (k, 512)))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        left, right, out = cupy.asarray(a), cupy.asarray(b), cupy.zeros((512, 512), np.float16)
        nh.kernels.matmul(left, right, out=out, schedule=STREAM_K)
        stream.begin_capture()
        nh.kernels.matmul(left, right, out=out, schedule=STREAM_K)
        graph, others = stream.end_capture(), [cupy.ones(2**22, np.float32) for _ in range(3)]
        for _ in range(2):
            out.fill(0)
            graph.launch(stream)
            np.testing.assert_array_equal(out.get(), a.astype(np.float32) @ b.astype(np.float32))
        assert all((other == 1).all() for other in others)
