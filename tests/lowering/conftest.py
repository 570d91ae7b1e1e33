from types import SimpleNamespace

import pytest


@pytest.fixture
def offline_target(monkeypatch):
    """Let `Dispatcher.compile` run for sm_90a with no GPU: everything happens but the module load."""
    from numba.cuda import codegen

    from numba_hopper.lowering import numba_internals

    monkeypatch.setattr(numba_internals.Kernel, "initialize_once", lambda kernel, module: None)
    monkeypatch.setattr(
        codegen.CUDACodeLibrary, "get_cufunc", lambda library: SimpleNamespace(module=library.get_cubin())
    )
    monkeypatch.setattr(codegen.JITCUDACodegen, "magic_tuple", lambda codegen: ())
    with numba_internals.override_target((9, 0, "a")):
        yield
