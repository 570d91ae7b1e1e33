import importlib
from pathlib import Path

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh


@pytest.fixture
def diff_codegen(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")
    return importlib.import_module("diff_codegen")


def original(x):
    tile = cuda.shared.array(32, np.int32)
    tile[cuda.threadIdx.x] = x[1]
    cuda.syncthreads()
    for i in range(x.size):
        x[i] = tile[i % 32] + 3


def renamed(values):
    staging = cuda.shared.array(32, np.int32)
    staging[cuda.threadIdx.x] = values[1]
    cuda.syncthreads()
    for index in range(values.size):
        values[index] = staging[index % 32] + 3


@pytest.mark.compiler
def test_a_rename_compares_equal_and_a_changed_operand_does_not(diff_codegen):
    old, new = (nh.compile_for(kernel, (np.zeros(2, np.int32),)).ptx for kernel in (original, renamed))
    assert old != new
    assert not list(diff_codegen.diff_kernels([("original", old)], [("renamed", new)]))
    assert list(diff_codegen.diff_kernels([("original", old)], [("renamed", new.replace(", 3;", ", 4;"))]))
    assert list(diff_codegen.diff_kernels([("original", old)], []))


def test_swapped_registers_differ(diff_codegen):
    template = "mov.u32 %r7, 1;\nmov.u32 %r9, 2;\nsub.s32 %r3, {};"
    first, second = (diff_codegen.normalize_ptx(template.format(pair)) for pair in ("%r7, %r9", "%r9, %r7"))
    assert first != second
