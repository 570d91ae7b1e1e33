"""Import numba-cuda's array module on NumPy 2.5, which removed the `np.row_stack` that it overloads."""

import importlib

import numpy as np


def import_array_module() -> None:
    """Import `numba.cuda.np.arrayobj`. `np.row_stack` is defined only for the duration of that import."""
    if hasattr(np, "row_stack"):
        return
    vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
    try:
        importlib.import_module("numba.cuda.np.arrayobj")
    finally:
        del vars(np)["row_stack"]


import_array_module()
