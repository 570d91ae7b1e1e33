"""torch's contracts hold in `nh.kernels`, `nh.launcher` and `nh.TensorMap`; and its private names behave."""

import contextlib
import gc
import weakref

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import smem, tma
from numba_hopper.errors import LaunchError
from numba_hopper.runtime.arrays import torch_interop

torch = pytest.importorskip("torch")
forward_ad = torch.autograd.forward_ad
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@cuda.jit
def copy_row(source, out):
    out[0, cuda.threadIdx.x] = source[0, cuda.threadIdx.x]


@cuda.jit
def store_tile(unused, target):
    tile = smem.tile((1, 8), np.float32)
    for i in range(8):
        tile[0, i] = i
    tma.store(target, (0, 0), tile)
    tma.store_wait(0)


@contextlib.contextmanager
def make_unusual_tensor(kind, x):
    """Yield a tensor of the shape and type of `x` whose memory does not hold all of its state."""
    if kind == "dual":
        with forward_ad.dual_level():
            yield forward_ad.make_dual(x, torch.ones_like(x))
    elif kind == "fake":
        yield torch._subclasses.FakeTensorMode().from_tensor(x)
    elif kind == "freed":
        view = torch.zeros(4, 8, device=x.device)[2:3]
        view.untyped_storage().resize_(0)
        yield view
    else:
        yield {
            "meta": lambda: x.to("meta"),
            "negative": lambda: torch._neg_view(x),
            "sparse": x.to_sparse,
            "csr": x.to_sparse_csr,
            "mkldnn": x.cpu().to_mkldnn,
            "nested": lambda: torch.nested.nested_tensor([x[0]]),
            "zero": lambda: torch._efficientzerotensor(x.shape, device=x.device),
        }[kind]()


@pytest.mark.filterwarnings("ignore:.*(nested tensors|Sparse|torch.jit.script)")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("csr", "sparse or nested"),
        ("mkldnn", "sparse or nested"),
        ("dual", "forward-mode tangent"),
        ("fake", "is a FakeTensor"),
        ("freed", "has no memory"),
        ("meta", "meta device"),
        ("negative", "resolve_neg"),
        ("nested", "sparse or nested"),
        ("sparse", "sparse or nested"),
        ("zero", "has no (memory|storage)"),
    ],
)
def test_unusual_tensors_are_refused_after_an_ordinary_one_has_a_plan(device, kind, message):
    x, launcher = torch.ones(1, 8, device=device), nh.launcher(copy_row)
    calls = [nh.kernels.softmax, lambda tensor: nh.TensorMap(tensor, (1, 8))]
    if device == "cuda":
        calls.append(lambda tensor: launcher[1, 8](tensor, torch.empty_like(x)))
    for call in calls:
        call(x)
        with make_unusual_tensor(kind, x) as tensor, pytest.raises(LaunchError, match=message) as caught:
            call(tensor)
        assert caught.value.line.file == __file__


def test_a_conjugate_view_is_refused():
    with pytest.raises(LaunchError, match="resolve_conj"):
        nh.TensorMap(torch.ones(8, dtype=torch.complex64).conj(), 8)


def test_a_distributed_tensor_is_refused():
    from torch.distributed.tensor import DeviceMesh, distribute_tensor

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        tensor = distribute_tensor(torch.ones(1, 8), DeviceMesh("cpu", [0]))
        with pytest.raises(LaunchError, match=r"is a DTensor.*to_local"):
            nh.kernels.softmax(tensor)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("device", DEVICES)
def test_function_transforms_are_refused(device):
    x = torch.ones(1, 8, device=device)
    nh.kernels.softmax(x)
    for transformed in (
        lambda: torch.vmap(nh.kernels.softmax)(x[None]),
        lambda: torch.func.jvp(nh.kernels.softmax, (x,), (x,)),
    ):
        with pytest.raises(LaunchError, match="has no storage"):
            transformed()


@pytest.mark.parametrize("device", DEVICES)
def test_parameters_and_every_grad_mode_work(device):
    weight = torch.nn.Parameter(torch.arange(8.0, device=device))
    expected = weight.detach().softmax(-1)
    for mode in (torch.no_grad, torch.inference_mode, torch.no_grad):
        with mode(), forward_ad.dual_level():
            torch.testing.assert_close(nh.kernels.softmax(weight), expected)
            torch.testing.assert_close(nh.kernels.softmax(weight, out=torch.empty_like(weight)), expected)
    with pytest.raises(LaunchError, match="requires a gradient"):
        nh.kernels.softmax(weight)


@pytest.mark.parametrize("device", DEVICES)
def test_autograd_detects_that_out_overwrote_a_saved_tensor(device):
    x, saved = torch.ones(2, 1, 8, device=device).clone().unbind()
    x, weight = x.clone(), torch.ones(8, device=device, requires_grad=True)
    for _ in range(2):
        intact, overwritten = (weight * x).sum(), (weight * saved).sum()
        nh.kernels.softmax(x, out=saved)
        intact.backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            overwritten.backward()


@pytest.mark.gpu
def test_a_launch_increments_the_versions_of_only_the_tensors_that_it_writes():
    source, out = (torch.ones(1, 8, device="cuda") for _ in range(2))
    maps = nh.TensorMap(source, (1, 8)), nh.TensorMap(out, (1, 8))
    for launch, args in (
        (nh.launcher(copy_row)[1, 8], (source, out)),
        (nh.launcher(store_tile)[1, 1], maps),
        (store_tile[1, 1], maps),
    ):
        for _ in range(2):
            version = out._version
            launch(*args)
            assert (source._version, out._version) == (0, version + 1)
    assert out.tolist() == [list(range(8))]


@pytest.mark.parametrize("device", DEVICES)
def test_a_cached_plan_keeps_no_tensor_alive(device):
    x, launcher = torch.ones(1, 24, device=device), nh.launcher(copy_row)
    nh.kernels.softmax(x, out=x)
    if device == "cuda":
        launcher[1, 8](x, x)
    references = weakref.ref(x), weakref.ref(x.untyped_storage())
    del x
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_the_tensor_guard_checks_geometry_type_and_dispatch_keys():
    x = torch.ones(4, 4)
    accepts = torch_interop.make_tensor_guard([x])
    assert accepts(torch.zeros(4, 4))
    for other in (x.T, x[1:], x.half(), x.to("meta"), torch._neg_view(x), x.clone().requires_grad_(), [x]):
        assert not accepts(other)


def test_the_forward_ad_condition_and_the_version_incrementer():
    condition, names = torch_interop.get_forward_ad_condition()
    assert eval(condition, names)
    with forward_ad.dual_level():
        assert not eval(condition, names)
    x = torch.ones(1)
    torch_interop.get_version_incrementer()((x,))
    assert x._version == 1


@pytest.mark.gpu
def test_the_raw_stream_the_stream_id_and_the_fast_allocation():
    stream, get_current_stream = torch.cuda.Stream(), torch_interop.make_current_stream_getter(0)
    with torch.cuda.stream(stream):
        assert get_current_stream() == stream.cuda_stream
    assert stream.stream_id % 2 == 1
    assert torch.cuda.ExternalStream(stream.cuda_stream).stream_id % 2 == 0
    result = torch_interop.TORCH.make_allocator((2, 3), np.dtype(nh.bfloat16), 0)(0, None)
    assert (result.shape, result.stride(), result.dtype, result.is_cuda) == (
        (2, 3),
        (3, 1),
        torch.bfloat16,
        True,
    )
