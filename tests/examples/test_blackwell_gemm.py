import runpy
from pathlib import Path

import numpy as np
import pytest

import numba_hopper as nh

example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "blackwell_gemm.py"))


def make_matrices(m, n, k):
    random = np.random.default_rng(0)
    return [random.integers(-2, 3, shape).astype(np.float16) for shape in ((m, k), (k, n), (m, n))]


@pytest.mark.parametrize(("shape", "blocks", "seed"), [((260, 72, 136), 1, 1), ((8, 264, 8), 3, 0)])
def test_result_is_correct_and_race_free(shape, blocks, seed):
    a, b, c = make_matrices(*shape)
    nh.simulate(example["gemm"], seed, "sm_100a")[blocks, example["THREADS"]](
        *example["make_arguments"](a, b, c)
    )
    np.testing.assert_array_equal(c, a @ b)


@pytest.mark.compiler
def test_kernel_assembles_with_no_spills():
    report = nh.compile_for(example["gemm"], example["make_arguments"](*make_matrices(8, 8, 8)), "sm_100a")
    assert (report.spill_bytes, report.warnings) == (0, [])
    assert "UTCHMMA" in report.sass
