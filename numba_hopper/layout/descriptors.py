"""The 64-bit matrix descriptors through which tensor cores read shared memory."""

from dataclasses import dataclass

from numba_hopper.errors import Invalid
from numba_hopper.layout.tiles import TileLayout, check_swizzle

MMA_K_BYTES = 32  # the extent along K of one dense MMA instruction
ADDRESS_MASK = 0x3FFFF
TCGEN05_VERSION = 1 << 46  # the version bit: all that distinguishes a tcgen05 descriptor from a wgmma one

_SWIZZLE_CODES = (None, 128, 64, 32)


@dataclass(frozen=True)
class Descriptor:
    """A descriptor's fields, in bytes. The PTX ISA defines them under "Matrix Descriptor Format"."""

    address: int
    leading_offset: int
    stride_offset: int
    swizzle: int | None
    base_offset: int = 0

    def encode(self) -> int:
        """Return the bits as a signed integer, because Numba unifies `int64` and `uint64` to `float64`."""
        check_swizzle(self.swizzle)
        fields = {"address": 0, "leading_offset": 16, "stride_offset": 32}
        bits = self.base_offset << 49 | _SWIZZLE_CODES.index(self.swizzle) << 62
        for name, shift in fields.items():
            value: int = getattr(self, name)
            if value % 16 or not 0 <= value <= ADDRESS_MASK:
                raise Invalid(f"{name} is {value}, but must be a multiple of 16 below 2**18")
            bits |= value >> 4 << shift
        return bits - (bits >> 63 << 64)

    @classmethod
    def decode(cls, bits: int) -> "Descriptor":
        """Return the descriptor that `bits` encodes."""
        address, leading, stride = (bits >> shift << 4 & ADDRESS_MASK for shift in (0, 16, 32))
        return cls(address, leading, stride, _SWIZZLE_CODES[bits >> 62 & 3], bits >> 49 & 7)


def make_descriptor(name: str, tile: TileLayout, k_major: bool) -> Descriptor:
    """Return the descriptor of `tile` at address 0. It is K-major if `k_major`, and MN-major otherwise."""
    if not tile.swizzle:
        raise Invalid(
            f"{name} has no swizzle, which tensor cores need; allocate and load it with swizzle=128"
        )
    if not k_major and tile.dtype.itemsize != 2:
        raise Invalid(
            f"{name} holds {tile.dtype} and is MN-major, which only 16-bit types allow; "
            "store it K-major, with K as the last axis"
        )
    if not k_major and tile.row_bytes < tile.swizzle:
        raise Invalid(
            f"{name} is MN-major, so its stored rows must be at least as wide as its swizzle, "
            f"{tile.swizzle // 2} elements, not {tile.stored_shape[-1]}"
        )
    return Descriptor(0, 16 if k_major else tile.panel_bytes, 8 * tile.swizzle, tile.swizzle)
