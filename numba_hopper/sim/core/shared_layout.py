"""Assigning addresses to shared memory allocations."""

from typing import NoReturn

from numba_hopper.limits import RESERVED_SHARED_BYTES
from numba_hopper.sim.core.errors import Site, Uncompilable, Unlaunchable, get_current_site

SHARED_BASE = RESERVED_SHARED_BYTES  # the first address that a kernel can use


class SharedLayout:
    """The address and size of each shared memory allocation, equal in all the blocks of a launch."""

    def __init__(self, dynamic_bytes: int, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.dynamic_bytes = dynamic_bytes
        self.addresses: dict[object, int] = {}
        self.extents: dict[int, tuple[int, Site]] = {}
        self._end = SHARED_BASE
        self._static_bytes = 0

    @property
    def footprint(self) -> int:
        """The bytes of an SM's shared memory that one block occupies."""
        return SHARED_BASE + self._static_bytes + self.dynamic_bytes

    def allocate(self, key: object, nbytes: int | None, alignment: int) -> int:
        """Return the address of the allocation `key`. `nbytes=None` means dynamic shared memory."""
        if key not in self.addresses:
            self._static_bytes += nbytes or 0
            if self._static_bytes + self.dynamic_bytes > self.max_bytes:
                self._raise_overflow()
            start = self.addresses[key] = self._end + -self._end % alignment
            size = self.dynamic_bytes if nbytes is None else nbytes
            self.extents[start] = size, get_current_site()
            self._end = start + max(size, 1)
        return self.addresses[key]

    def _raise_overflow(self) -> NoReturn:
        if self._static_bytes > self.max_bytes:
            raise Uncompilable(
                f"the kernel allocates {self._static_bytes} bytes of shared memory, but a block has "
                f"{self.max_bytes}; use smaller tiles or fewer stages"
            )
        raise Unlaunchable(
            f"the launch asks for {self.dynamic_bytes} bytes of dynamic shared memory, but the kernel's "
            f"{self._static_bytes} static bytes leave {self.max_bytes - self._static_bytes}"
        )
