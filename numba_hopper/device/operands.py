"""Tiles as MMA operands: the matrix descriptors that Hopper and Blackwell share."""

from dataclasses import dataclass

from numba_hopper.device.smem import Tile
from numba_hopper.errors import Invalid
from numba_hopper.isa.scalars import DType
from numba_hopper.isa.value_types import Integer
from numba_hopper.lang import Const, compile_time, device_function
from numba_hopper.layout import descriptors
from numba_hopper.layout.tiles import TileLayout
from numba_hopper.ptx.addresses import shared_ptr


@dataclass(frozen=True)
class DescriptorStrides:
    """A descriptor's `bits` at address 0, and how its address advances along K.

    It takes `steps_per_panel` steps of `step_bytes` within a panel, and panels are `panel_stride` bytes
    apart. `transposed` is true for an MN-major operand.
    """

    bits: int
    transposed: bool
    step_bytes: int
    steps_per_panel: int
    panel_stride: int


@compile_time
def get_descriptor_strides(operand: str, tile: TileLayout) -> DescriptorStrides:
    """Return the strides of `tile` as `operand` "a", which is M x K, or "b", which is K x N."""
    if operand not in ("a", "b"):
        raise Invalid(f'operand is {operand!r}, but must be "a" or "b"')
    k_major = (operand == "a") != tile.transposed
    bits = descriptors.make_descriptor(operand, tile, k_major).encode()
    if k_major:
        return DescriptorStrides(
            bits, False, descriptors.MMA_K_BYTES, tile.pitch // descriptors.MMA_K_BYTES, tile.panel_bytes
        )
    return DescriptorStrides(bits, True, 0, 1, 16 * tile.pitch)


@compile_time
def count_k_steps(
    acc: tuple[int, int], a: tuple[int, ...], b: tuple[int, ...], a_type: DType, b_type: DType
) -> int:
    """Validate the shapes and types of `acc += a @ b`, and return its number of MMA instructions."""
    if len(a) != 2 or len(b) != 2 or a[1] != b[0] or (a[0], b[1]) != acc:
        raise Invalid(f"{a} @ {b} does not give the accumulator's {acc}; use .T or .part() on the tiles")
    if a_type != b_type and not a_type.itemsize == b_type.itemsize == 1:
        raise Invalid(f"a holds {a_type} and b holds {b_type}, but they must match")
    k_per_step = descriptors.MMA_K_BYTES // a_type.itemsize
    if a[1] % k_per_step:
        raise Invalid(f"the inner dimension is {a[1]}, but must be a multiple of {k_per_step}")
    return int(a[1] // k_per_step)


@device_function
def descriptor(tile: Tile, operand: Const[str], k: int = 0) -> Integer:
    """Return the matrix descriptor of `tile` as `operand` "a" or "b", for `ptx.wgmma_mma_async`.

    `k` selects the step of 32 bytes along K.
    """
    strides = get_descriptor_strides(operand, tile.layout)
    start = strides.bits + (
        (shared_ptr(tile.base + tile.column_offset).address & descriptors.ADDRESS_MASK) >> 4
    )
    return start + (
        (
            k // strides.steps_per_panel * strides.panel_stride
            + k % strides.steps_per_panel * strides.step_bytes
        )
        >> 4
    )
