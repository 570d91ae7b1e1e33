from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import cluster, pipeline, ptx, smem, tma
from numba_hopper.errors import LaunchError


@cuda.jit
def axpy(a, x, y):
    i = cuda.grid(1)
    if i < y.size:
        y[i] += a * x[i]


@cuda.jit
def ranks(out):
    out[cuda.blockIdx.x] = 100 * cluster.size() + cluster.rank()


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["torch", "cupy", "numba"])
def library(request):
    """Functions to the device and back, and one that makes a stream."""
    if request.param == "numba":
        return cuda.to_device, lambda x: x.copy_to_host(), cuda.stream
    module = pytest.importorskip(request.param)
    if request.param == "cupy":
        return module.asarray, module.asnumpy, module.cuda.Stream
    return lambda x: module.from_numpy(x).cuda(), lambda x: x.cpu().numpy(), module.cuda.Stream


@pytest.mark.gpu
def test_arrays_views_and_streams_of_each_library(library):
    to_device, to_host, make_stream = library
    launch, stream = nh.launcher(axpy), make_stream()
    x, y = to_device(np.arange(200, dtype=np.float32)), to_device(np.zeros(100, np.float32))
    launch[1, 128](2, x[:100], y)
    launch[1, 128](np.float32(0.5), x[::2], y)
    launch[1, 128](1.0, x[:0], y[:0])
    cuda.synchronize()
    launch[[1], [128], stream](True, x[100:], y)
    stream.synchronize()
    np.testing.assert_array_equal(to_host(y), 4 * np.arange(100) + 100)


@pytest.mark.gpu
def test_ready_made_kernels_return_the_same_kind(library):
    to_device, to_host, make_stream = library
    x = np.random.default_rng(0).integers(-3, 4, (72, 72)).astype(np.float16)
    a, stream = to_device(x), make_stream()
    cuda.synchronize()
    results = nh.kernels.matmul(a, a), nh.kernels.matmul(a[:, 1:], a[1:], stream=stream)
    cuda.synchronize()
    assert {type(result) for result in results} == {type(a)}
    np.testing.assert_array_equal(to_host(results[0]), x @ x)
    np.testing.assert_array_equal(to_host(results[1]), x[:, 1:] @ x[1:])


@pytest.mark.gpu
def test_the_default_stream_is_the_current_one_so_graphs_capture_it(torch):
    x, y = torch.ones(64, device="cuda"), torch.zeros(64, device="cuda")
    a = torch.ones(64, 64, device="cuda").half()
    launch, graph = nh.launcher(axpy), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.mul_(2)
        launch[1, 64](1.0, x, y)
        product = nh.kernels.matmul(a, a)
    a.mul_(2)
    for _ in range(3):
        graph.replay()
    assert y.tolist() == [14] * 64
    assert (product == 256).all()


@pytest.mark.gpu
def test_several_threads_share_a_launcher(torch):
    launch, x = nh.launcher(axpy), torch.ones(64, device="cuda")
    ys, matrices = torch.zeros(8, 64, device="cuda"), torch.ones(8, 64, 64, device="cuda").half()

    def work(i):
        for _ in range(300):
            launch[1, 64](i, x, ys[i])
        return nh.kernels.matmul(matrices[i], matrices[i])

    with ThreadPoolExecutor(8) as pool:
        assert all((product == 64).all() for product in pool.map(work, range(8)))
    assert ys[:, -1].tolist() == [300 * i for i in range(8)]


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1, 3, 16])
def test_clusters_sized_at_run_time(size):
    out, launch = cuda.device_array(48, np.int32), nh.launcher(ranks, cluster=size)
    launch[48, 32](out)
    assert out.copy_to_host().tolist() == [100 * size + i % size for i in range(48)]
    sm_count = cuda.get_current_device().MULTIPROCESSOR_COUNT
    assert 0.7 * sm_count < size * launch.max_clusters(32, out, shared=200_000) <= sm_count


class Pair(NamedTuple):
    source: object
    offset: int


@pytest.mark.gpu
def test_fp8_tensor_maps_named_tuples_and_large_dynamic_memory(torch):
    @cuda.jit
    def kernel(pair, raw, out):
        dynamic = cuda.shared.array(0, np.uint8)
        tile, loaded = smem.tile(32, raw.dtype, at=ptx.ptr(dynamic, 200_000)), pipeline.barrier()
        t = cuda.threadIdx.x
        if t == 0:
            tma.load(tile, pair.source, (pair.offset,), loaded)
            loaded.arrive()
        loaded.wait()
        out[t] = ptx.cvt(tile[t], np.float32) + ptx.cvt(raw[t], np.float32)

    x, out = torch.randn(64, device="cuda").to(torch.float8_e4m3fn), torch.zeros(32, device="cuda")
    nh.launcher(kernel)[1, 32, None, 201_000](Pair(nh.TensorMap(x, 32), 32), x, out)
    assert torch.equal(out, x[:32].float() + x[32:].float())


@cuda.jit
def copy_tile(source, row, target):
    tile, loaded = smem.tile((4, 8), np.float32), pipeline.barrier()
    tma.load(tile, source, (row, 0), loaded)
    loaded.arrive()
    loaded.wait()
    tma.store(target, (0, 0), tile)
    tma.store_wait(0)


COPY_TILE = nh.launcher(copy_tile, tensor_maps=dict.fromkeys(("source", "target"), nh.TensorMapSpec((4, 8))))


@pytest.mark.gpu
def test_arrays_are_passed_for_tensor_maps(library):
    to_device, to_host, _ = library
    values = np.arange(20 * 12, dtype=np.float32).reshape(20, 12)
    source, target = to_device(values), to_device(np.zeros((4, 8), np.float32))
    for start, end, column in ((0, 8, 0), (8, 16, 0), (8, 16, 4), (3, 20, 4)):
        COPY_TILE[1, 1](source[start:end, column : column + 8], 2, target)
        np.testing.assert_array_equal(to_host(target), values[start + 2 : start + 6, column : column + 8])
    with pytest.raises(LaunchError, match="starts 4 bytes past"):
        COPY_TILE[1, 1](source[:8, 1:9], 2, target)


def test_the_simulator_takes_the_same_tensor_maps():
    source, target = np.arange(64, dtype=np.float32).reshape(8, 8), np.zeros((4, 8), np.float32)
    nh.simulate(copy_tile)[1, 1](*COPY_TILE.make_tensor_maps([source, 2, target]))
    np.testing.assert_array_equal(target, source[2:6])


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ({"x": nh.TensorMapSpec(8)}, "parameters are source, row, target"),
        ({"source": (4, 8)}, "nh.TensorMapSpec"),
    ],
)
def test_invalid_tensor_map_specifications(specs, message):
    with pytest.raises(LaunchError, match=message):
        nh.launcher(copy_tile, tensor_maps=specs)


@pytest.mark.gpu
def test_bad_launches_write_nothing(torch):
    out = torch.zeros(9, device="cuda")
    for launch, args, message in (
        (nh.launcher(ranks, 8)[9, 32], (out,), "grid of 9 blocks does not divide into clusters of 8"),
        (nh.launcher(ranks)[9, 32], (out.cpu(),), "argument 1 is in host memory"),
        (nh.launcher(ranks)[9, 32], (out, 1), "takes 1 argument, but"),
        (nh.launcher(ranks)[9, 32, None, 300_000], (out,), "dynamic shared memory"),
        (nh.launcher(axpy)[1, 32], ("2", out, out), "is a str"),
    ):
        with pytest.raises(LaunchError, match=message):
            launch(*args)
    assert not out.any()
    weights = torch.ones(8, 8, device="cuda").half().requires_grad_()
    with pytest.raises(LaunchError, match="b requires a gradient"):
        nh.kernels.matmul(weights.detach(), weights)
    with pytest.raises(LaunchError, match="a on the host, b on GPU 0"):
        nh.kernels.matmul(weights.detach().cpu(), weights.detach())


@pytest.mark.parametrize(
    ("configuration", "message"),
    [
        ((0, 32), "grid is 0"),
        ((1, 2048), "can be at most"),
        (1, r"launcher\[grid, block\]"),
        ((1, 32, "s"), "stream is a str"),
    ],
)
def test_bad_configurations(configuration, message):
    with pytest.raises(LaunchError, match=message):
        nh.launcher(axpy)[configuration]


def test_a_cluster_past_the_limit():
    with pytest.raises(LaunchError, match="32 blocks is too large"):
        nh.launcher(ranks, cluster=(16, 2))
