"""A launch waits for its arrays' streams, they wait for it, and no array is reused under it.

Each test delays a stream with a kernel that spins, so that a missing dependency gives a wrong result.
"""

import gc
import time
import weakref

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import ptx
from numba_hopper.runtime import streams

pytestmark = pytest.mark.gpu
SHAPE = (64, 256)


@cuda.jit
def spin():
    start = ptx.globaltimer()
    while ptx.globaltimer() - start < 200_000_000:
        pass


@cuda.jit
def fill(out, value):
    out[cuda.blockIdx.x, cuda.threadIdx.x] = value


@cuda.jit
def add(first, second, out):
    index = cuda.blockIdx.x, cuda.threadIdx.x
    out[index] = first[index] + second[index]


SPIN, FILL, ADD = nh.launcher(spin), nh.launcher(fill), nh.launcher(add)


class ProtocolStream:
    __hash__ = None

    def __init__(self, stream):
        self.stream = stream

    def __cuda_stream__(self):
        return 0, streams.get_handle(self.stream)


class InterfaceArray:
    def __init__(self, array, stream):
        self.array, self.stream_handle = array, stream.ptr

    @property
    def __cuda_array_interface__(self):
        return {**self.array.__cuda_array_interface__, "stream": self.stream_handle}


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def fill_late(array, value, stream):
    SPIN[1, 1, stream]()
    FILL[*SHAPE, stream](array, value)


def test_the_stream_of_the_interface_is_waited_for_and_waits(cupy):
    first, second, explicit = (cupy.cuda.Stream(non_blocking=True) for _ in range(3))
    a, b, out = cupy.zeros((3, *SHAPE), np.float32)
    for value in (1, 2, 3, 4):  # the first calls compile, which takes longer than the delay
        cuda.synchronize()
        fill_late(b, value, second)
        stream = explicit if value % 2 else None
        ADD[*SHAPE, stream](InterfaceArray(a, first), InterfaceArray(b, second), InterfaceArray(out, second))
        assert (out.get(stream=second) == value).all()


def test_a_numba_result_carries_the_stream_that_computed_it():
    first, second = cuda.stream(), cuda.stream()
    x, weight = (
        cuda.device_array(SHAPE, np.float32, stream=first),
        cuda.device_array(SHAPE, np.float32, stream=second),
    )
    for value in (1, 2):
        FILL[SHAPE](x, 1)
        fill_late(weight, value, second)
        result = nh.kernels.rms_norm(x, weight[0].bind(second), eps=0)
        assert result.stream is first
        actual = result.copy_to_host()
        first.synchronize()
        np.testing.assert_allclose(actual, value, rtol=1e-6)
    assert nh.kernels.softmax(x, stream=second).stream is second


def test_arrays_of_two_libraries_on_their_current_streams(torch, cupy):
    a, (b, out) = torch.zeros(SHAPE, device="cuda"), cupy.zeros((2, *SHAPE), np.float32)
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True) as current:
        for value in (1, 2):
            cuda.synchronize()
            fill_late(b, value, current)
            ADD[SHAPE](a, b, out)
            assert (out.get() == value).all()


@pytest.mark.parametrize("library", ["torch", "cupy"])
@pytest.mark.parametrize("stream_kind", ["torch", "protocol"])
@pytest.mark.parametrize("interface", ["kernels", "launcher"])
def test_a_temporary_input_is_not_reused_under_an_explicit_stream(
    torch, cupy, library, stream_kind, interface
):
    def make_full(value):
        if library == "torch":
            return torch.full(SHAPE, value, dtype=torch.float32, device="cuda")
        return cupy.full(SHAPE, value, np.float32)

    stream = (
        torch.cuda.Stream() if stream_kind == "torch" else ProtocolStream(cupy.cuda.Stream(non_blocking=True))
    )
    ones, out = make_full(1), make_full(0)
    for value in (1, 2, 3):
        temporary = make_full(value)
        cuda.synchronize()
        SPIN[1, 1, stream]()
        if interface == "kernels":
            nh.kernels.rms_norm(ones, temporary[0], eps=0, out=out, stream=stream)
        else:
            ADD[*SHAPE, stream](temporary, temporary, out)
        del temporary
        overwrites = [make_full(-1) for _ in range(4)]
        cuda.synchronize()
        del overwrites
        np.testing.assert_allclose(out.tolist(), value * (1 if interface == "kernels" else 2), rtol=1e-6)


def test_a_retained_array_is_released_when_its_work_ends(cupy):
    stream, x = cupy.cuda.Stream(non_blocking=True), cupy.ones(SHAPE, np.float32)
    FILL[*SHAPE, stream](x, 1)
    SPIN[1, 1, stream]()
    FILL[*SHAPE, stream](x, 1)
    reference = weakref.ref(x)
    del x
    gc.collect(0)
    assert reference() is not None
    stream.synchronize()
    deadline = time.monotonic() + 10
    while reference() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    assert reference() is None


def test_a_graph_captures_launches_on_an_explicit_stream(cupy):
    stream, (a, out) = cupy.cuda.Stream(non_blocking=True), cupy.ones((2, *SHAPE), np.float32)
    b = cuda.to_device(np.ones(SHAPE, np.float32), stream=cuda.stream())
    ADD[*SHAPE, stream](a, b, out)
    cuda.synchronize()
    SPIN[1, 1, stream]()
    ADD[*SHAPE, stream](a, b, out)  # its retention is pending during the capture
    stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
    time.sleep(0.3)
    ADD[*SHAPE, stream](out, b, out)
    graph = stream.end_capture()
    graph.launch(stream)
    stream.synchronize()
    assert (out.get() == 3).all()


def test_a_stream_of_cuda_core(cupy):
    from cuda.core import Device

    device, x = Device(), cupy.zeros(SHAPE, np.float32)
    device.set_current()
    stream = device.create_stream()
    cuda.synchronize()
    result = nh.kernels.softmax(x, stream=stream)
    stream.sync()
    assert (result.get() == 1 / SHAPE[1]).all()
