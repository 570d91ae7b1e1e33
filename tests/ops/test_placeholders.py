"""An operation on placeholders fills the disk cache without a GPU."""

import os
import subprocess
import sys

import numpy as np
import pytest

import numba_hopper as nh
from numba_hopper.errors import LaunchError
from numba_hopper.ops import Placeholder


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_HOPPER_CACHE_DIR", str(tmp_path))
    return tmp_path


def get_entries(directory):
    return {path.name: path.stat().st_ino for path in directory.iterdir()}


@pytest.mark.compiler
def test_a_kernel_is_compiled_once_for_arrays_of_any_size(cache_directory):
    x = Placeholder((2**20, 2**15), np.float32)
    result = nh.kernels.rms_norm(x, out=Placeholder(x.shape, x.dtype))
    entries = get_entries(cache_directory)
    assert (result.shape, len(entries)) == (x.shape, 1)
    assert nh.kernels.rms_norm(result[:5]).shape == (5, 2**15)
    assert get_entries(cache_directory) == entries


@pytest.mark.gpu
def test_a_launch_finds_what_was_compiled_ahead(cache_directory):
    nh.kernels.softmax(nh.kernels.matmul(*(Placeholder((512, 512), np.float16) for _ in range(2))))
    entries = get_entries(cache_directory)
    code = (
        "import numpy as np, numba_hopper as nh; from numba import cuda\n"
        "x = cuda.to_device(np.ones((512, 512), np.float16))\n"
        "assert (nh.kernels.softmax(nh.kernels.matmul(x, x)).copy_to_host() == 1 / 512).all()"
    )
    status = subprocess.run([sys.executable, "-c", code], env=os.environ).returncode
    assert (get_entries(cache_directory), status) == (entries, 0)


def test_a_placeholder_is_no_array_for_anything_else():
    x = Placeholder((8, 8), np.float32)
    for call in (
        lambda: nh.kernels.softmax(x, out=np.zeros((8, 8), np.float32)),
        lambda: nh.TensorMap(x, (8, 8)),
    ):
        with pytest.raises(LaunchError, match="laceholder"):
            call()
