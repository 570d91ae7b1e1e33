import numpy as np
import pytest

import numba_hopper as nh
from numba_hopper.kernels.gemm import gemm_kernel


@pytest.mark.compiler
@pytest.mark.parametrize(("columns", "transposed"), [(256, False), (192, True)])
def test_the_kernel_compiles_without_spills_or_gpu_fences(columns, transposed):
    x = np.zeros((256, 256), nh.bfloat16)
    maps = [nh.TensorMap(x, box, 128) for box in ((64, 64), (32, 64), (64, 64))]
    report = nh.compile_for(gemm_kernel(columns, transposed, transposed), (*maps, *np.int32([1, 1, 1])))
    assert report.warnings == []
    assert f"HGMMA.64x{columns}x16" in report.sass
    assert "USETMAXREG" in report.sass
    assert "MEMBAR.ALL.GPU" not in report.sass
    assert "STL" not in report.sass
