import numpy as np

from numba_hopper.cli.main import main
from numba_hopper.runtime import backends


def test_the_demo_does_what_this_machine_can(capsys):
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    if not backends.find_gpu_problem():
        assert "TFLOP/s. Correct." in output
        return
    assert "gemm: M = N = K = 256 in f16. Correct." in output
    assert "cluster.map(value, 1 - cluster.rank())[0]" in output
    if not backends.find_compiler_problem():
        assert "gemm for sm_90a: 168 registers, 0 bytes spilled" in output
    else:
        assert backends.find_compiler_problem() in output


def test_the_doctor_accepts_this_install(capsys):
    assert main(["doctor"]) == 0
    assert np.__version__ in capsys.readouterr().out
