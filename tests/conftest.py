"""With `NUMBA_HOPPER_RECORD=file`, a run on a GPU appends what its passing tests launched to that file."""

import os
import sys

import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper.runtime import backends

RECORD_PATH = os.environ.get("NUMBA_HOPPER_RECORD")
launched = set()


def pytest_configure():
    if not RECORD_PATH:
        return
    from numba_hopper.lowering.kernel import HopperKernel

    prepare = HopperKernel.prepare

    def record_and_prepare(kernel, *args, **kwargs):
        metadata = kernel.assembly.metadata
        launched.update(opcode.split()[0] for opcode in metadata.opcodes)
        launched.update(name for name, *_ in metadata.target_requirements)
        launched.add(f"# {cuda.get_current_device().name}")
        return prepare(kernel, *args, **kwargs)

    HopperKernel.prepare = record_and_prepare


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    launched.clear()
    yield
    if launched:
        with open(RECORD_PATH, "a") as record:
            record.write("".join(f"{entry}\n" for entry in launched))


@pytest.fixture(autouse=True)
def free_gpu_memory():
    """Workers share the GPU, so none keeps the memory of its largest test."""
    yield
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()


@pytest.fixture
def blackwell(run):
    """`run`, which also assembles each kernel for sm_100a. Mark the test with `target("sm_100a")`."""

    def launch(kernel, grid, block, *args):
        run(kernel)[grid, block](*args)
        if not backends.find_compiler_problem():
            assert nh.compile_for(kernel, args, "sm_100a", block).spill_bytes == 0

    return launch
