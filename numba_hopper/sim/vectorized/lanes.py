"""Sets of lanes. A lane is a thread's index in a batch, and so in every vector."""

import functools
from typing import Any

import numpy as np

from numba_hopper.limits import WARP_SIZE

type Mask = int  # one bit for each lane


class FallbackRequired(Exception):
    """The launch must continue in a more general engine."""


class TooFewLanes(FallbackRequired):
    """The groups are so narrow that the scalar engine is faster than any batch."""


def require(condition: object) -> None:
    """Raise `FallbackRequired` unless `condition` holds."""
    if not condition:
        raise FallbackRequired


def pack_mask(flags: Any) -> Mask:
    """Return the mask of the lanes that are true in the vector `flags`."""
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


class Lanes:
    """The lanes in `mask`, out of `width`, in the forms that NumPy needs.

    Attributes:
        flags: A vector that is true in these lanes.
        indices: The lanes, in increasing order.
        selection: An index that selects them from a vector: `indices`, or a slice if they are consecutive.
    """

    def __init__(self, mask: Mask, width: int) -> None:
        self.mask, self.width, self.count = mask, width, mask.bit_count()
        data = np.frombuffer(mask.to_bytes(width // 8, "little"), np.uint8)
        self.flags = np.unpackbits(data, bitorder="little").view(np.bool_)
        self.indices = self.flags.nonzero()[0]
        self.first, stop = int(self.indices[0]), mask.bit_length()
        self.selection: Any = slice(self.first, stop) if stop - self.first == self.count else self.indices

    def expand(self, values: Any) -> Any:
        """Return a vector that has `values` in these lanes."""
        if self.count == self.width:
            return values
        vector = np.zeros(self.width, values.dtype)
        vector[self.selection] = values
        return vector

    def select(self, value: Any) -> Any:
        """Return the elements of a vector in these lanes, or repeat a Python integer for each."""
        return value[self.selection] if type(value) is np.ndarray else np.full(self.count, value)

    def split(self, size: int) -> list[tuple[int, Mask]]:
        """Return the first lane and the relative mask of each aligned group of `size` that has any lane."""
        full = (1 << size) - 1
        starts = range(self.first - self.first % size, self.mask.bit_length(), size)
        return [(start, mask) for start in starts if (mask := self.mask >> start & full)]

    @functools.cached_property
    def has_full_warps(self) -> bool:
        """Whether each warp has all its 32 lanes in the set, or none."""
        return len(self.split(WARP_SIZE)) * WARP_SIZE == self.count


get_lanes = functools.lru_cache(128)(Lanes)
