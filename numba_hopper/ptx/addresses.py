"""Pointers, state spaces and bit casts."""

from dataclasses import replace
from typing import Annotated, Any, Literal, SupportsIndex

from numba_hopper.isa.declarations import instruction, primitive
from numba_hopper.isa.forms import asm, result
from numba_hopper.isa.kinds import Address
from numba_hopper.isa.scalars import pred, s32
from numba_hopper.isa.value_types import Addressable, Array, Integer, Numbers, Pointer, ScalarType


@primitive
def ptr(array: Addressable, *index: SupportsIndex) -> Pointer:
    """Return a pointer to `array[index]`, or to the first element if there is no index.

    A pointer `p` supports `p + n` and `p - n` (in elements), `p[i]`, `p.view(dtype)`, `p.dtype`, and
    `p.address`, the byte address within its state space as an integer.
    """


@primitive
def as_index(index: Integer) -> Integer:
    """Convert an integer of any type to `int64`. Any other argument is a compile error."""


@primitive
def shared_ptr(address: Addressable) -> Pointer:
    """Return `ptr(address)`, for an address that must be in this block's shared memory."""


@primitive
def mapa(address: Addressable, rank: int) -> Pointer:
    """Map a shared-memory address to the same offset in the cluster's block `rank`, as a remote pointer.

    It supports the operations of `ptr`. The remote block must have started and must not exit while the
    pointer is in use, which a `cluster.sync()` before and after ensures.
    """


@primitive
def map_array(array: Array, rank: int) -> Array:
    """Map a shared array to the cluster's block `rank`. The result supports indexing and `cuda.atomic`."""


@primitive
def bitcast(value: Numbers, dtype: ScalarType) -> Numbers:
    """Reinterpret the bits of a scalar, or of a tuple of scalars, as `dtype`.

    The result is a tuple if it has several elements. The first element has the low bits.
    """


vars(as_index)["title"] = "smem"  # error messages name the public module that calls it


@instruction("7.8")
def getctarank(address: Annotated[Any, Address("remote", "shared")]) -> int:
    """Return the rank of the block whose shared memory contains `address`."""
    rank = result("rank", s32)
    return asm(f"getctarank.shared::cluster.u32 {rank}, {address}", rank, pure=True)


@instruction("7.8")
def isspacep(
    address: Annotated[Any, Address("generic", "global", "shared", "remote", "local")],
    space: Literal["global", "shared::cta", "shared::cluster", "local"],
) -> bool:
    """Return whether `address` is in the state space `space`."""
    address, inside = replace(address, space="generic"), result("inside", pred)
    return asm(f"isspacep.{space} {inside}, {address}", inside, pure=True, inputs=(address,))
