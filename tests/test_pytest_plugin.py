import os
import subprocess
import sys
from pathlib import Path

import pytest

USERS_TESTS = """
import numpy as np, pytest
from numba import cuda
from numba_hopper import errors, ptx

@cuda.jit
def hopper_only(out):
    ptx.wgmma_fence()
    out[0] = 1

def test_everywhere(run):
    out = np.zeros(1)
    run(hopper_only)[1, 128](out)
    assert out[0] == 1

@pytest.mark.simulator
@pytest.mark.target("sm_100a")
def test_other_target(run):
    assert run(hopper_only).seed == 7
    with pytest.raises(errors.CompileError):
        run(hopper_only)[1, 128](np.zeros(1))

def test_unmodelled(run):
    raise errors.NotModelled("no model")

@pytest.mark.gpu("sm_10")
def test_needs_another_gpu():
    assert False
"""


UNRELATED_TESTS = """
import sys, pytest

@pytest.mark.gpu("any")
@pytest.mark.compiler
def test_own_markers():
    assert not {"numba", "numba_hopper"} & sys.modules.keys()
"""


def run_pytest(directory, source, *options, **environment):
    (directory / "test_user.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "pytest_numba_hopper", "-v"]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1]), **environment}
    return subprocess.run(
        [*command, "--strict-markers", *options],
        cwd=directory,
        env=environment,
        capture_output=True,
        text=True,
    ).stdout


def test_fixture_markers_and_seed(tmp_path):
    output = run_pytest(tmp_path, USERS_TESTS, "--sim-seed=7", "-k", "not gpu or another")
    assert "test_everywhere[sim] PASSED" in output, output
    assert "test_other_target[sim] PASSED" in output
    assert "test_unmodelled[sim] SKIPPED" in output
    assert "2 passed, 2 skipped, 2 deselected" in output


def test_not_modelled_can_be_a_failure(tmp_path):
    output = run_pytest(
        tmp_path, USERS_TESTS, "-o", "sim_skip_not_modelled=false", "-k", "unmodelled and sim"
    )
    assert "test_unmodelled[sim] FAILED" in output, output


@pytest.mark.parametrize("cudasim", ["0", "1"])
def test_an_unrelated_project_is_unaffected(tmp_path, cudasim):
    output = run_pytest(tmp_path, UNRELATED_TESTS, NUMBA_ENABLE_CUDASIM=cudasim)
    assert "test_own_markers PASSED" in output, output
