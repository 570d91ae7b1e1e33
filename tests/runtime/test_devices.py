"""Plans follow the real limits of the device, or of the green context, that a stream belongs to."""

import contextlib

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import ptx
from numba_hopper.runtime import devices, driver

pytestmark = pytest.mark.gpu


@cuda.jit
def record_sm(out):
    out[cuda.blockIdx.x] = ptx.smid()


@contextlib.contextmanager
def create_green_stream(sm_count):
    """Yield the handles of a stream and of its green context, which has at least `sm_count` SMs."""
    cu, check = driver.import_bindings(), driver.check_result
    device = check(cu.cuDeviceGet(0))
    resource = check(cu.cuDeviceGetDevResource(device, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    groups = check(cu.cuDevSmResourceSplitByCount(1, resource, 0, sm_count))
    descriptor = check(cu.cuDevResourceGenerateDesc(groups[:1], 1))
    green = check(
        cu.cuGreenCtxCreate(descriptor, device, cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM)
    )
    stream = check(cu.cuGreenCtxStreamCreate(green, cu.CUstream_flags.CU_STREAM_NON_BLOCKING, 0))
    yield int(stream), int(check(cu.cuCtxFromGreenCtx(green)))
    check(cu.cuStreamSynchronize(stream))


def test_the_limits_of_the_whole_device():
    gpu, limits = cuda.get_current_device(), devices.query_limits(devices.Context.from_stream(0, 0))
    assert (limits.sm_count, limits.max_shared_bytes) == (gpu.MULTIPROCESSOR_COUNT, nh.ops.MAX_SHARED_BYTES)
    assert limits.cluster_counts[:2] == (limits.sm_count, limits.sm_count // 2)
    out = cuda.device_array(1, np.int32)
    for size in (3, 8, 16):
        expected = nh.launcher(record_sm, cluster=size).max_clusters(32, out, shared=200_000)
        assert limits.cluster_counts[size - 1] == expected


@pytest.mark.parametrize("sm_count", [8, 16, 72, pytest.param(None, id="whole")])
def test_every_operation_on_a_partition_of_the_device(sm_count):
    torch = pytest.importorskip("torch")
    functional, kernels = torch.nn.functional, nh.kernels
    torch.manual_seed(0)
    rows, grids = torch.randn(3, 300_000, device="cuda"), torch.randn(2, 500, 700, device="cuda")
    a, b = torch.randint(-1, 2, (2, 1500, 4096), device="cuda").bfloat16()
    q, k, v = torch.randn(3, 1, 2, 5000, 128, device="cuda").bfloat16()
    labels = torch.randint(0, 200_000, (3_000_000,), device="cuda")
    cases = [
        (lambda: kernels.softmax(rows), rows.softmax(-1)),
        (lambda: kernels.rms_norm(rows), functional.rms_norm(rows, rows.shape[1:])),
        (
            lambda: kernels.cross_entropy(rows, labels[:3]),
            functional.cross_entropy(rows, labels[:3], reduction="none"),
        ),
        (lambda: kernels.topk(rows, 50)[0], rows.topk(50)[0]),
        (lambda: kernels.bincount(labels, 200_000), labels.bincount(minlength=200_000)),
        (lambda: kernels.jacobi(grids, 30), kernels.jacobi(grids, 30)),
        (lambda: kernels.matmul(a, b.T), a @ b.T),
        (lambda: kernels.matmul(a[:8], b.T), a[:8] @ b.T),
        (lambda: kernels.matmul(a[:300], b[:400].T), a[:300] @ b[:400].T),
        (
            lambda: kernels.attention(q, k, v, causal=True),
            functional.scaled_dot_product_attention(q, k, v, is_causal=True),
        ),
        (
            lambda: kernels.decode_attention(q[:, :, :1], k, v),
            functional.scaled_dot_product_attention(q[:, :, :1], k, v),
        ),
    ]
    kernels.softmax(rows)  # a plan for the whole device exists first
    torch.cuda.synchronize()
    with contextlib.ExitStack() as stack:
        if sm_count:
            stream, _ = stack.enter_context(create_green_stream(sm_count))
            stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(stream)))
            assert devices.query_limits(devices.Context.from_stream(stream, 0)).sm_count == sm_count
        for call, expected in cases:
            tolerance = {"atol": 2e-2, "rtol": 2e-2} if expected.dtype == torch.bfloat16 else {}
            torch.testing.assert_close(call(), expected, **tolerance)


@pytest.mark.parametrize("is_current", [False, True])
def test_a_launch_stays_inside_its_green_context(is_current):
    torch, cu = pytest.importorskip("torch"), driver.import_bindings()
    out, x = torch.zeros(4096, dtype=torch.int32, device="cuda"), torch.zeros(2, 300_000, device="cuda")
    result = torch.empty_like(x)
    torch.cuda.synchronize()
    with create_green_stream(16) as (stream, context), contextlib.ExitStack() as stack:
        if is_current:
            driver.check_result(cu.cuCtxPushCurrent(context))
            stack.callback(cu.cuCtxPopCurrent)
        else:
            stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(stream)))
        nh.launcher(record_sm)[len(out), 1024](out)
        assert nh.launcher(record_sm, cluster=2).max_clusters(32, out, shared=200_000) == 8
        nh.kernels.softmax(x, out=result)
        driver.check_result(cu.cuStreamSynchronize(0 if is_current else stream))
    assert len(out.unique()) == 16
    torch.testing.assert_close(result, x.softmax(-1))
