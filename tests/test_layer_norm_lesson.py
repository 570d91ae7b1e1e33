"""The kernels of the layer norm lesson, on more shapes and types than the notebook shows."""

import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import numba_hopper as nh

NOTEBOOK_PATH = Path(__file__).parents[1] / "notebooks" / "8_layer_norm.ipynb"


def read_cells(tag):
    cells = json.loads(NOTEBOOK_PATH.read_text())["cells"]
    return "\n".join("".join(cell["source"]) for cell in cells if tag in cell["metadata"].get("tags", ()))


@pytest.fixture(scope="module")
def lesson(tmp_path_factory):
    path = tmp_path_factory.mktemp("lesson") / "layer_norm.py"
    path.write_text(read_cells("definitions"))
    return runpy.run_path(str(path))


def assert_matches_float64(lesson, run, shape, dtype, count):
    rng = np.random.default_rng(0)
    x, out_grad = (rng.standard_normal(shape) + 10).astype(dtype), rng.standard_normal(shape).astype(dtype)
    weight, bias = rng.standard_normal((2, shape[1])).astype(dtype)
    out, statistics = np.empty_like(x), np.empty((len(x), 2), np.float32)
    forward = run(lesson["make_forward_kernel"](count))[len(x), lesson["get_thread_count"](shape[1], count)]
    forward(x, weight, bias, 1e-5, out, statistics)
    results = [out, *lesson["plan_backward"](None, out_grad, x, weight, bias, statistics)]

    x, out_grad, weight, bias = (array.astype(np.float64) for array in (x, out_grad, weight, bias))
    scale = 1 / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    n, g = (x - x.mean(1, keepdims=True)) * scale, out_grad * weight
    x_grad = scale * (g - g.mean(1, keepdims=True) - n * (g * n).mean(1, keepdims=True))
    expected = [n * weight + bias, x_grad, (out_grad * n).sum(0), out_grad.sum(0)]
    for result, reference in zip(results, expected, strict=True):
        tolerance = 1e-4 if dtype is np.float32 else 2**-8
        np.testing.assert_allclose(result.astype(np.float64), reference, tolerance, 1e-4 * len(x) ** 0.5)


@pytest.mark.parametrize(("shape", "dtype", "count"), [((5, 1101), nh.bfloat16, 32), ((2, 1), np.float32, 8)])
def test_results_are_correct_and_race_free(lesson, run, shape, dtype, count):
    assert_matches_float64(lesson, run, shape, dtype, count)


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "dtype"), [((300, 8192), np.float16), ((300, 8001), np.float32)])
def test_long_rows(lesson, shape, dtype):
    assert_matches_float64(lesson, lambda kernel: kernel, shape, dtype, 16)


@pytest.mark.compiler
def test_forward_kernel_is_vectorized_and_uses_no_local_memory(lesson):
    x, statistics = np.zeros((1, 8), nh.bfloat16), np.zeros((1, 2), np.float32)
    report = nh.compile_for(lesson["make_forward_kernel"](32, 3), (x, x[0], x[0], 1e-5, x, statistics))
    assert (report.sass.count("LDG.E.128"), report.sass.count("STG.E.128"), report.warnings) == (12, 4, [])
    assert not re.search(r"\b(LDL|STL)\b", report.sass)


def test_forward_kernel_and_its_helpers_have_at_most_30_lines():
    assert 0 < sum(bool(line.strip()) for line in read_cells("forward").splitlines()) <= 30
