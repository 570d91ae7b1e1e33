import runpy
from pathlib import Path

import numpy as np
import pytest

import numba_hopper as nh

example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "stencil_3d.py"))


def assert_matches_numpy(run, depth, height, width):
    padded = np.random.default_rng(0).integers(-9, 9, (depth, height, width + -width % 4))
    x = padded.astype(np.float32)[:, :, :width]
    np.testing.assert_array_equal(
        example["apply_stencil"](x, -6, 0.5, run), example["compute_reference"](x, -6, 0.5)
    )


@pytest.mark.parametrize("shape", [(6, 9, 35), (1, 1, 1)])
def test_result_is_correct_and_race_free(run, shape):
    assert_matches_numpy(run, *shape)


@pytest.mark.gpu
def test_a_large_grid():
    assert_matches_numpy(lambda kernel: kernel, 101, 203, 301)


@pytest.mark.compiler
def test_kernel_compiles_with_no_warnings():
    x = np.zeros((4, 4, 4), np.float32)
    assert nh.compile_for(example["stencil"], example["make_arguments"](x, x, 1, 1)).warnings == []
