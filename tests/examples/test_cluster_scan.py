import runpy
from pathlib import Path

import numpy as np
import pytest

import numba_hopper as nh

example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "cluster_scan.py"))


def assert_matches_numpy(run, shape, dtype):
    x = np.random.default_rng(0).integers(-99, 99, shape).astype(dtype)
    np.testing.assert_array_equal(example["cumsum"](x, run), x.cumsum(1))


@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 33), np.float64), ((1, 2049), np.int32), ((3, 0), np.int32)]
)
def test_result_is_correct_and_race_free(run, shape, dtype):
    assert_matches_numpy(run, shape, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_many_rows_that_fill_a_cluster(dtype):
    assert_matches_numpy(lambda kernel: kernel, (100, example["CAPACITY"]), dtype)


def test_a_longer_row_is_rejected():
    with pytest.raises(ValueError, match="a cluster holds"):
        example["cumsum"](np.zeros((1, example["CAPACITY"] + 1)), nh.simulate)


@pytest.mark.compiler
def test_kernel_compiles_with_no_warnings():
    assert nh.compile_for(example["scan"], (np.zeros((1, 1), np.float32),) * 2).warnings == []
