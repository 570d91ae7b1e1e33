"""Array interop: finding the adapter for an array, and viewing its memory."""

import functools
from collections.abc import Callable, Sequence

from numba_hopper.errors import Invalid
from numba_hopper.runtime.arrays.base import Array, ArrayLibrary
from numba_hopper.runtime.arrays.native import NUMBA, NUMPY, CudasimLibrary, CuPyLibrary
from numba_hopper.runtime.arrays.protocols import CudaArrayInterfaceLibrary, DLPackLibrary, JaxLibrary
from numba_hopper.runtime.arrays.torch_interop import TORCH
from numba_hopper.runtime.views import HOST, View

__all__ = [
    "Array",
    "ArrayLibrary",
    "find_library",
    "get_common_device",
    "get_library",
    "get_view",
    "is_same_view",
]

_JAX, _CUDA_ARRAY_INTERFACE, _DLPACK = JaxLibrary(), CudaArrayInterfaceLibrary(), DLPackLibrary()
_LIBRARIES = {  # by top-level module and class name, so that none of them has to be imported
    ("torch", "Tensor"): TORCH,
    ("cupy", "ndarray"): CuPyLibrary(),
    ("numpy", "ndarray"): NUMPY,
    ("numba", "DeviceNDArray"): NUMBA,
    ("numba", "FakeCUDAArray"): CudasimLibrary(),
    ("jax", "Array"): _JAX,
    ("jax", "Tracer"): _JAX,
}


def _find_library(array_class: type) -> ArrayLibrary | None:
    """Return the adapter for a class of arrays; None for any other class."""
    for base in array_class.__mro__:
        if library := _LIBRARIES.get((str(base.__module__).partition(".")[0], base.__name__)):
            return library
    if hasattr(array_class, "__cuda_array_interface__"):
        return _CUDA_ARRAY_INTERFACE
    return _DLPACK if hasattr(array_class, "__dlpack__") else None


find_library: Callable[[type], ArrayLibrary | None] = functools.lru_cache(maxsize=1024)(_find_library)


def get_library(name: str, array: Array) -> ArrayLibrary:
    """Return the adapter for an argument that must be an array. Error messages call it `name`."""
    if library := find_library(type(array)):
        return library
    raise Invalid(
        f"{name} is a {type(array).__name__}, but must be a torch, CuPy, Numba, JAX or NumPy array, "
        "or support DLPack"
    )


def get_view(name: str, array: Array) -> View:
    """Return the memory of an argument that must be an array. Error messages call it `name`."""
    if isinstance(array, View):
        return array
    library = get_library(name, array)
    return library.get_view(name, library.import_array(name, array))


def is_same_view(first: object, second: object) -> bool:
    """Whether two arguments are arrays with the same elements at the same addresses."""
    library, other_library = find_library(type(first)), find_library(type(second))
    if library is None or other_library is None:
        return False
    try:
        if library is other_library and not library.needs_import:
            return library.inspect(first) == library.inspect(second)
        first_view, second_view = get_view("first", first), get_view("second", second)
    except (Invalid, RuntimeError):  # the operation that gets such an array says what is wrong with it
        return False
    return first_view.address == second_view.address and first_view.has_same_layout(second_view)


def get_common_device(views: Sequence[View]) -> int:
    """Return the one device that all `views` are on; `HOST` if there are none."""
    if len({view.device for view in views}) > 1:
        locations = ", ".join(
            f"{view.name} on {f'GPU {view.device}' if view.on_gpu else 'the host'}" for view in views
        )
        raise Invalid(f"the arrays must be on one device, but it got {locations}; move them together")
    return views[0].device if views else HOST
