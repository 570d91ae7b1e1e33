"""`nh.kernels` and users' operations as custom operators: opcheck, autograd and `torch.compile`."""

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import kernels

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SCHEDULE = kernels.Schedule("single", tile_m=64, tile_n=8)


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def make_inputs(device, rows):
    """Return a matrix, a square one, heads and class labels."""
    torch.manual_seed(rows)
    x, square = (torch.randn(shape, device=device).half() for shape in ((rows, 8), (8, 8)))
    return x, square, torch.randn(1, 1, rows, 64, device=device).half(), torch.arange(rows, device=device)


@nh.device_function
def add_bias(value, row, column, bias, factor):
    return value * factor + np.float32(bias[column])


def call_every_operation(x, square, heads, labels):
    return [
        kernels.softmax(x),
        kernels.rms_norm(x, square[0], 1e-5, out=torch.empty_like(x)),
        kernels.cross_entropy(x, labels, out=x.new_empty(labels.shape, dtype=torch.float32)),
        kernels.topk(x, x.shape[0]).indices,
        kernels.bincount(labels, x.shape[0] + 1),
        kernels.jacobi(x.float(), 1),
        kernels.matmul(x, square, scale_a=2.0, epilogue=add_bias, extras=(square[0], 0.5), schedule=SCHEDULE),
        *kernels.grouped_matmul([x], [square], dtype=torch.float32),
        *kernels.attention(heads, heads, heads, causal=True, return_lse=True),
        kernels.decode_attention(heads[:, :, 0], heads, heads, labels[-1:]),
    ]


def get_operator_arguments(name, device):
    x, square, heads, labels = make_inputs(device, 3)
    return {
        "attention": (heads, heads, heads, True, None),
        "attention_with_lse": (heads, heads, heads, False, 0.5),
        "bincount": (labels, 5),
        "cross_entropy": (x, labels, -100, torch.float32),
        "decode_attention": (heads[:, :, 0], heads, heads, None, None),
        "grouped_matmul": ([x], [square], None, False, ""),
        "jacobi": (x.float(), 1),
        "matmul": (x, square[0], None, False, "", None, None, None, [], []),
        "rms_norm": (x, square[0], None),
        "softmax": (x.T,),
        "topk": (x, 2),
    }[name]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "name", ["attention_with_lse", *(name for name in kernels.__all__ if name.islower())]
)
def test_opcheck(name, device):
    nh.ops.register_torch_operators()
    operator = getattr(torch.ops.numba_hopper, name).default
    # Each check runs the kernel several times, which takes seconds in the simulator.
    options = {"test_utils": "test_faketensor"} if device == "cpu" else {}
    results = torch.library.opcheck(operator, get_operator_arguments(name, device), **options)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("device", "options"),
    [
        ("cpu", {"backend": "aot_eager"}),
        pytest.param("cuda", {}, marks=pytest.mark.gpu),
        pytest.param("cuda", {"mode": "reduce-overhead"}, marks=pytest.mark.gpu),
    ],
)
def test_one_graph_serves_every_size(device, options):
    compiled = torch.compile(call_every_operation, fullgraph=True, dynamic=True, **options)
    compiled(*make_inputs(device, 3))
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (5,) if device == "cpu" else (5, 5, 5, 7):
            inputs = make_inputs(device, rows)
            torch.testing.assert_close(compiled(*inputs), call_every_operation(*inputs), rtol=0, atol=0)


def test_a_compiled_function_tells_closures_apart():
    def make_epilogue(offset):
        return lambda value, row, column: value + offset

    @torch.compile(fullgraph=True, backend="eager")
    def multiply(x, epilogue):
        return kernels.matmul(x, x, epilogue=epilogue, schedule=SCHEDULE)

    assert [multiply(torch.ones(1, 1).half(), make_epilogue(offset)).item() for offset in (1, 2)] == [2, 3]


@cuda.jit
def multiply_kernel(first, second, out):
    out[cuda.threadIdx.x] = first[cuda.threadIdx.x] * second[cuda.threadIdx.x]


@nh.ops.operation("multiply")
def plan_multiply(job, first, second):
    out = job.allocate_result(first.shape, first.dtype)
    job.launch(multiply_kernel, 1, first.size, first, second, out)
    return out


multiply = nh.ops.TorchOperator(
    "numba_hopper_tests::multiply",
    "(Tensor first, Tensor second) -> Tensor",
    lambda first, second: plan_multiply(None, first, second),
    fake=lambda first, second: first.new_empty(first.shape),
    backward=lambda inputs, output, gradient: (multiply(gradient, inputs[1]), multiply(gradient, inputs[0])),
)


@pytest.mark.parametrize("device", DEVICES)
def test_a_users_operator_is_differentiable(device):
    first, second = (torch.randn(3, dtype=torch.float64, device=device, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradcheck(multiply, (first, second))
    assert set(torch.library.opcheck(multiply.register(), (first, second)).values()) == {"SUCCESS"}
    compiled = torch.compile(lambda a, b: multiply(a, b).sum(), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(torch.autograd.grad(compiled(first, second), (first, second)), (second, first))
    assert multiply(np.ones(2), np.full(2, 3.0)).tolist() == [3, 3]


def test_autograd_detects_an_overwritten_input():
    first, second = torch.ones(2, requires_grad=True), torch.ones(2)
    result = multiply(first, second).sum()
    second.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward()
