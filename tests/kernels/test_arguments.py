"""Argument validation that all the ready-made kernels share."""

import numpy as np
import pytest

import numba_hopper as nh
from numba_hopper.errors import LaunchError

X, Q = np.zeros((0, 8), np.float32), np.zeros((0, 1, 1, 64), np.float16)  # empty, so that nothing runs
SQUARE, CLASSES = np.zeros((8, 8), np.float32), np.zeros(0, np.int64)
ARGUMENTS = {
    "attention": (Q, Q, Q),
    "bincount": (CLASSES,),
    "cross_entropy": (X, CLASSES),
    "decode_attention": (Q, Q, Q),
    "grouped_matmul": ([X], [SQUARE]),
    "jacobi": (X,),
    "matmul": (X, SQUARE),
    "rms_norm": (X,),
    "topk": (X,),
}
ALWAYS_INVALID = ["1", np.ones(2), np.array(1), {}, [1], 1j]
FLAG = [True, np.False_], [1, 0, 1.0, 0.125, None]
INTEGER = [1, np.uint8(1)], [True, np.True_, 1.0, 2**70, None]
REAL = [1, 1.0, np.int64(1), np.float16(1), nh.bfloat16(1)], [True, np.True_, np.nan, np.inf, 1e39, 10**400]


@pytest.mark.parametrize(
    ("function", "name", "values"),
    [
        ("attention", "causal", FLAG),
        ("attention", "return_lse", FLAG),
        ("attention", "scale", REAL),
        ("bincount", "bins", INTEGER),
        ("cross_entropy", "ignore_index", INTEGER),
        ("decode_attention", "scale", REAL),
        ("grouped_matmul", "tf32", FLAG),
        ("jacobi", "steps", INTEGER),
        ("matmul", "scale_a", REAL),
        ("matmul", "scale_b", REAL),
        ("matmul", "tf32", FLAG),
        ("rms_norm", "eps", REAL),
        ("topk", "k", INTEGER),
    ],
)
def test_scalar_of_another_type_is_rejected_although_an_equal_value_has_a_plan(function, name, values):
    def call(value):
        getattr(nh.kernels, function)(*ARGUMENTS[function], **{name: value})

    valid, invalid = values
    for value in valid:
        call(value)
    for value in invalid + ALWAYS_INVALID:
        with pytest.raises(LaunchError, match=f"{name} is .*, but must be") as caught:
            call(value)
        assert caught.value.line.file == __file__
        assert "View" not in str(caught.value)


@pytest.mark.parametrize("function", ARGUMENTS)
@pytest.mark.parametrize(
    ("convert", "message"),
    [(np.ma.array, "is a masked array"), (lambda x: x.astype(x.dtype.newbyteorder()), "bytes are swapped")],
)
def test_masked_and_byte_swapped_arrays_are_rejected(function, convert, message):
    *others, last = ARGUMENTS[function]
    last = [convert(last[0])] if isinstance(last, list) else convert(last)
    with pytest.raises(LaunchError, match=message):
        getattr(nh.kernels, function)(*others, last, *[1] * (function in ("bincount", "jacobi", "topk")))


def test_latest_plan_is_reused_only_if_all_arguments_match():
    torch = pytest.importorskip("torch")
    device, rng = "cuda" if nh.has_gpu() else "cpu", np.random.default_rng(0)
    memory = torch.tensor(rng.integers(-2, 3, 400), dtype=torch.float16, device=device)
    x, y, shifted = (memory[start : start + 64].view(8, 8) for start in (0, 64, 129))
    lhs = [x, x]
    for change in ([x, x], [x, y], [y, x], [y, shifted], [y, x], [y, x.T], [y, x[:3]], [y], [y, x, x], []):
        lhs[:] = change
        results = nh.kernels.grouped_matmul(lhs, [y] * len(lhs))
        assert all(torch.equal(c, a @ y) for c, a in zip(results, lhs, strict=True))
    nh.kernels.grouped_matmul([x], [y])
    for invalid, message in ((x.clone().requires_grad_(), "requires a gradient"), ([x], "is a list")):
        with pytest.raises(LaunchError, match=message):
            nh.kernels.grouped_matmul([invalid], [y])


def test_the_package_lists_what_it_imports_on_first_use(monkeypatch):
    monkeypatch.delattr(nh, "kernels", raising=False)
    assert "kernels" in dir(nh)
