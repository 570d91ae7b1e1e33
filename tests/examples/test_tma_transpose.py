import runpy
from pathlib import Path

import numpy as np
import pytest

import numba_hopper as nh

example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tma_transpose.py"))


def assert_matches_numpy(run, rows, columns, dtype, blocks):
    x = example["allocate_padded"](rows, columns, dtype)[:, :columns]
    x.view(np.uint16)[:] = np.random.default_rng(0).integers(0, 2**16, x.shape)
    y = example["transpose"](x, run, blocks)
    np.testing.assert_array_equal(y.view(np.uint16), x.view(np.uint16).T)


@pytest.mark.parametrize(
    ("rows", "columns", "dtype", "blocks"),
    [(131, 201, nh.bfloat16, 1), (65, 257, np.float16, 4), (1, 3, np.int16, 2)],
)
def test_result_is_correct_and_race_free(run, rows, columns, dtype, blocks):
    assert_matches_numpy(run, rows, columns, dtype, blocks)


@pytest.mark.gpu
def test_a_large_matrix():
    assert_matches_numpy(lambda kernel: kernel, 4099, 3001, np.float16, 132)


@pytest.mark.compiler
def test_kernel_compiles_with_no_warnings():
    x = np.zeros((8, 8), nh.bfloat16)
    assert nh.compile_for(example["transpose_tiles"], example["make_arguments"](x, x)).warnings == []
