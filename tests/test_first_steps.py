"""What a newcomer writes first: it works, or the error says what to write instead."""

import importlib.util
import os
import subprocess
import sys

import numpy as np
import pytest
from numba import config, cuda

import numba_hopper as nh
from numba_hopper import pipeline, smem, tma
from numba_hopper.errors import CompileError, LaunchError

SOURCE = nh.TensorMap(np.zeros((8, 32), np.float32), (8, 32))


def python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True)


def test_only_pictures_need_matplotlib():
    hidden = "import sys; sys.modules['matplotlib'] = None"
    ran = python(
        f"{hidden}; from numba_hopper import *; print('imported'); from numba_hopper import pictures"
    )
    assert ran.stdout == "imported\n"
    assert "pip install matplotlib" in ran.stderr.splitlines()[-1]


def test_kernels_take_the_device_arrays_and_streams_of_the_stock_simulator():
    code = (
        "import numpy as np, numba_hopper as nh; from numba import cuda\n"
        "x = cuda.to_device(np.ones((1, 2), np.float32))\n"
        "print(nh.kernels.softmax(x, stream=cuda.stream()).copy_to_host().tolist())"
    )
    assert python(code, NUMBA_ENABLE_CUDASIM="1").stdout == "[[0.5, 0.5]]\n"


def shape_of_a_map(source):
    smem.tile(1, np.int64)[0] = source.shape[0]


def swapped_load(source):
    tma.load(source, smem.tile((8, 32), np.float32), (0, 0), pipeline.barrier())


def shared_bfloat16(source):
    cuda.shared.array(8, nh.bfloat16)


def local_float8(source):
    cuda.local.array(8, nh.float8_e5m2)


@pytest.mark.parametrize(
    ("kernel", "advice"),
    [
        (shape_of_a_map, "pass that as another argument"),
        (swapped_load, "destination first"),
        (shared_bfloat16, "use smem.tile"),
        (local_float8, "use nh.registers"),
    ],
)
def test_the_simulator_refuses_what_the_compiler_would(kernel, advice):
    with pytest.raises(CompileError, match=advice) as caught:
        nh.simulate(kernel)[1, 1](SOURCE)
    assert caught.value.line.file == __file__


def test_a_recording_needs_a_grid():
    with pytest.raises(LaunchError, match="has no grid"):
        nh.record(nh.simulate(shape_of_a_map))(SOURCE)


@pytest.mark.compiler
def test_the_dtypes_of_tiles_and_maps_convert_as_an_arrays_does():
    @cuda.jit
    def kernel(source, x):
        tile = smem.tile(1, x.dtype)
        x[0] = x[0] * x.dtype.type(0.1) + x[1] * tile.dtype.type(0.1) + x[2] * source.dtype.type(0.1)

    assert nh.compile_for(kernel, (SOURCE, np.zeros(3, np.float32))).warnings == []


def test_a_kernel_without_a_module_still_runs_in_numbas_simulator():
    code = (
        "import numpy as np, numba_hopper; from numba import cuda\n"
        "names = {'cuda': cuda}; exec('def kernel(out):\\n    out[cuda.grid(1)] = 1', names)\n"
        "cuda.jit(names['kernel'])[1, 2](out := np.zeros(2)); print(out.tolist())"
    )
    assert python(code, NUMBA_ENABLE_CUDASIM="1").stdout == "[1.0, 1.0]\n"


@pytest.mark.skipif(importlib.util.find_spec("numba_cuda") is not None, reason="numba-cuda is installed")
@pytest.mark.skipif(config.ENABLE_CUDASIM, reason="Numba's simulator compiles nothing")
def test_the_first_compile_without_numba_cuda_says_why():
    def kernel(out):
        out[0] = nh.cluster.rank()

    with pytest.raises(CompileError, match="numba-cuda, the compiler") as caught:
        cuda.compile_ptx(kernel, "void(int32[:])")
    assert caught.value.line.file == __file__
