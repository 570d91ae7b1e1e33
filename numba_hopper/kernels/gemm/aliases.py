"""Names for the GEMM's kernel-side values that have no Python class."""

from typing import Any

type GlobalMatrix = Any
"""A batch of matrices in global memory: a 3-D tensor map, or a 3-D array."""
type PerProblem[T] = tuple[T, ...]
"""One entry for each problem of a grouped GEMM. A plain GEMM has one problem."""
