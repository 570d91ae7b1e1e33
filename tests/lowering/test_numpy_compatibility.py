import subprocess
import sys

import pytest

SCRIPT = """
import numpy as np
from numba import cuda
import numba.np.arrayobj

vars(np).pop("row_stack", None)  # as in NumPy 2.5
import numba_hopper as nh

def kernel(x):
    x[0] = nh.cluster.rank()

assert "%cluster_ctarank" in nh.compile_for(kernel, (np.zeros(1, np.int32),)).ptx
assert not hasattr(np, "row_stack")
"""


@pytest.mark.compiler
def test_kernels_compile_without_row_stack_and_numpy_is_left_unchanged():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, timeout=120)
