"""The constructs of kernel Python that are not instructions."""

from numba_hopper.lang.functions import compile_time, device_function
from numba_hopper.lang.integers import cdiv
from numba_hopper.lang.primitives import (
    allocate,
    cluster_dims,
    const,
    expect_cluster_size,
    registers,
    static_assert,
    unroll,
)
from numba_hopper.lang.records import Const, Record

__all__ = [
    "Const",
    "Record",
    "allocate",
    "cdiv",
    "cluster_dims",
    "compile_time",
    "const",
    "device_function",
    "expect_cluster_size",
    "registers",
    "static_assert",
    "unroll",
]
