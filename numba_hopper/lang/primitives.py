"""Primitives that each back end implements, and the checks of their constant arguments."""

from numba_hopper.errors import Invalid
from numba_hopper.isa.declarations import primitive
from numba_hopper.isa.value_types import Array, Number, Pointer, ScalarType
from numba_hopper.limits import MAX_CLUSTER_SIZE, MAX_SHARED_BYTES

SHARED_ARRAY_ALIGNMENT = 16  # the minimum for a `cuda.shared.array` in a kernel that uses this library


@primitive
def unroll(*bounds: int) -> range:
    """Like `range`, for a loop that the compiler must unroll fully: `for i in unroll(n):`.

    The bounds are constants, or derive from the index of an enclosing `unroll`. A local array that is indexed
    only by such indices stays in registers. The index cannot be used as an immediate operand.
    """
    raise NotImplementedError


@primitive
def const[T](value: T) -> T:
    """Evaluate a constant expression at compile time: `cuda.local.array(const(2 * N), ...)`.

    Only Numba's own functions need it. This library's functions fold their arguments without it.
    """
    raise NotImplementedError


@primitive
def static_assert(condition: bool, message: str = "static_assert failed") -> None:
    """Raise a `CompileError` with `message` unless the constant `condition` is true."""


@primitive
def allocate(nbytes: int, alignment: int) -> Pointer:
    """Allocate static shared memory for this call site, and return a `uint8` pointer to it."""


@primitive
def registers(count: int, dtype: ScalarType) -> Array:
    """Allocate an uninitialized, thread-private 1-D array whose length `count` is part of its type.

    It stays in registers as long as every index is a constant or comes from `unroll`.
    """


@primitive
def cluster_dims(x: int, y: int = 1, z: int = 1) -> None:
    """Group the grid into clusters of x by y by z blocks, like `__cluster_dims__` in CUDA C++.

    The grid is still specified in blocks. A cluster has at most 16 blocks; the portable limit is 8.
    """


@primitive
def expect_cluster_size(blocks: int) -> None:
    """Make it an error to compile or launch the kernel with a cluster size other than `blocks`."""


@primitive
def unify_type[T](value: T, among: str) -> T:
    """Return `value` with one type in all threads of the "warp", "block" or "cluster", which all call it.

    It is a no-op in compiled code. In the simulator, a variable's type can depend on its thread's path.
    """
    raise NotImplementedError


@primitive
def as_number(value: Number) -> Number:
    """Return the scalar `value` as a run-time number, whose `type` is a number type even for a constant."""


@primitive
def check_bounds(index: tuple[int, ...], shape: tuple[int, ...]) -> None:
    """Make the simulator report an `index` that is negative or not below `shape` along any axis."""


def check_cluster_dims(dims: tuple[object, ...]) -> tuple[int, int, int]:
    """Validate the three extents of a cluster, and return them."""
    x, y, z = dims
    if not (type(x) is int and type(y) is int and type(z) is int and min(x, y, z) >= 1):
        raise Invalid(f"the cluster is {dims}, but its extents must be positive integers")
    if x * y * z > MAX_CLUSTER_SIZE:
        raise Invalid(f"a cluster of {x * y * z} blocks is too large; the maximum is {MAX_CLUSTER_SIZE}")
    return x, y, z


def check_allocation(nbytes: object, alignment: object) -> None:
    """Check the arguments of `allocate`."""
    if type(nbytes) is not int or not 0 < nbytes <= MAX_SHARED_BYTES:
        raise Invalid(
            f"this asks for {nbytes} bytes of shared memory, but a block has 1 to {MAX_SHARED_BYTES}"
        )
    if alignment not in [1 << bits for bits in range(11)]:
        raise Invalid(f"alignment is {alignment}, but must be a power of two up to 1024")
