"""Ready-made operations on torch, CuPy, Numba and NumPy arrays, written on the public API."""

from numba_hopper.kernels.fmha.decode import decode_attention
from numba_hopper.kernels.fmha.forward import attention
from numba_hopper.kernels.gemm.api import grouped_matmul, matmul
from numba_hopper.kernels.gemm.schedule import Schedule
from numba_hopper.kernels.histogram.bincount import bincount
from numba_hopper.kernels.rowwise.cross_entropy import cross_entropy
from numba_hopper.kernels.rowwise.rms_norm import rms_norm
from numba_hopper.kernels.rowwise.softmax import softmax
from numba_hopper.kernels.selection.topk import topk
from numba_hopper.kernels.stencils.jacobi import jacobi

__all__ = [
    "Schedule",
    "attention",
    "bincount",
    "cross_entropy",
    "decode_attention",
    "grouped_matmul",
    "jacobi",
    "matmul",
    "rms_norm",
    "softmax",
    "topk",
]
