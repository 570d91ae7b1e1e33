"""The cost of one warp's memory request: wavefronts in shared memory, and sectors in global memory."""

from collections import Counter
from collections.abc import Mapping

BANK_COUNT, BANK_BYTES = 32, 4
SECTOR_BYTES = 32

type Request = Mapping[int, tuple[int, int]]
"""The address and the size in bytes that each active lane accesses."""


def _are_lanes_paired(request: Request) -> bool:
    """Return whether lanes `i` and `i ^ 1` always have the same address, or lanes `i` and `i ^ 2`."""
    return any(
        all(request.get(lane ^ distance, access) == access for lane, access in request.items())
        for distance in (1, 2)
    )


def count_wavefronts(request: Request, operation: str) -> tuple[int, int]:
    """Return the wavefronts of a "load", "store" or "atomic", and the number without bank conflicts.

    A wavefront accesses one word of each bank. So 8-byte accesses are served by half-warp, and 16-byte ones
    by quarter-warp, and only the lanes of one such phase can conflict. A load whose lanes are paired needs
    half as many phases. Lanes share a word without conflict, except in an atomic.
    """
    width = max(BANK_BYTES, *(size for _, size in request.values()))
    phase_size = BANK_COUNT * BANK_BYTES // width << (operation == "load" and _are_lanes_paired(request))
    phases: dict[int, list[int]] = {}
    for lane, (address, size) in request.items():
        words = range(address // BANK_BYTES, (address + size - 1) // BANK_BYTES + 1)
        phases.setdefault(lane // phase_size, []).extend(words)
    depths = (
        max(Counter(word % BANK_COUNT for word in (words if operation == "atomic" else set(words))).values())
        for words in phases.values()
    )
    return sum(depths), len(phases)


def count_sectors(request: Request) -> tuple[int, int]:
    """Return the number of sectors that a request touches, and the number of distinct bytes that it uses."""
    used = {byte for address, size in set(request.values()) for byte in range(address, address + size)}
    return len({byte // SECTOR_BYTES for byte in used}), len(used)
