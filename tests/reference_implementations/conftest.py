import shutil
import subprocess

import pytest

PRELUDE = "#include <cuda/ptx>\nusing namespace cuda::ptx;\n"


@pytest.fixture
def nvcc(tmp_path):
    """`nvcc(source, *options)` compiles CUDA C++ that may use `cuda::ptx`, and gives the output's path."""
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")

    def nvcc(source, *options, prelude=PRELUDE):
        (tmp_path / "source.cu").write_text(prelude + source)
        subprocess.run(
            ["nvcc", "-std=c++17", "-w", *options, "source.cu", "-o", "output"], cwd=tmp_path, check=True
        )
        return tmp_path / "output"

    return nvcc
