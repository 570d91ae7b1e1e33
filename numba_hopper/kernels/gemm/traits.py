"""`GemmTraits`: a kernel's compile-time configuration, and the sizes that derive from it."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from numba_hopper import cdiv
from numba_hopper.errors import Invalid
from numba_hopper.kernels.gemm.schedule import SWIZZLE_BYTES, Schedule
from numba_hopper.ops import SHARED_BYTES_PER_SM

_MAX_STAGES = 12
_MAX_EPILOGUE_STAGES = 8
_RESERVED_SHARED_BYTES = 2048  # per block, for the driver, mbarriers and padding


def requires_k_major_b(schedule: Schedule, promoted: bool) -> bool:
    """Whether even a 16-bit B must be K-major, because an N-major tile would not fill its swizzle atoms."""
    can_pad = schedule.tile_n > 64 and not promoted and schedule.kind != "multistage"
    return schedule.tile_n % 64 != 0 and not can_pad


@dataclass(frozen=True)
class OperandLayout:
    """The element type and the major axis of A (M x K), B (K x N) or the result (M x N).

    A row-major A and a column-major B are K-major.
    """

    dtype: np.dtype[Any]
    column_major: bool = False

    def get_storage_shape(self, rows: int, columns: int) -> tuple[int, int]:
        """Return a shape with the contiguous axis last."""
        return (columns, rows) if self.column_major else (rows, columns)


class _SharedBytes(NamedTuple):
    available: int
    mainloop_stage: int
    epilogue_stage: int  # one subtile for each consumer


@dataclass(frozen=True)
class GemmTraits:
    """Everything that a kernel knows at compile time. Each component takes it as `traits`.

    Attributes:
        schedule: `swap_ab` and `row_interleave` have no effect here; the planner applies them to the arrays.
        a: The layout of A. wgmma requires K-major unless the type has 16 bits.
        b: The layout of B, with the same requirement.
        out: The layout of the result.
        tma_store: Whether the result is passed as a tensor map rather than as an array.
        promoted: Whether the tensor cores, which round toward zero, only compute short partial sums, which
            are then accumulated with `float32` additions.
        partial_scale: The factor of each partial sum, if `promoted`.
    """

    schedule: Schedule
    a: OperandLayout
    b: OperandLayout
    out: OperandLayout
    tma_store: bool = True
    promoted: bool = False
    partial_scale: float = 1.0

    def check_resources(self) -> None:
        """Raise `Invalid` if the kernel would exceed the shared memory or the registers."""
        schedule = self.schedule
        if self.stage_count < 2:
            raise Invalid("the schedule leaves shared memory for fewer than 2 stages; use a smaller tile")
        if not self._reduction_buffer_fits():
            raise Invalid(
                f"the reduction buffer for split_k={schedule.split_k} does not fit in shared memory; "
                "use a smaller split_k or a smaller tile"
            )
        columns = schedule.mma_m_iterations * (schedule.tile_n + self.partial_n) * schedule.blocks_per_sm
        if self.promoted and schedule.kind != "multistage" and columns > 384:
            raise Invalid("the schedule leaves no registers for this type's partial sums; reduce tile_m")

    @property
    def tile_k(self) -> int:
        """The elements of a stage along K."""
        return self._tile_k_bytes // self.a.dtype.itemsize

    @property
    def partial_n(self) -> int:
        """The columns of the partial accumulator, if `promoted`."""
        return 128 if self.schedule.tile_n == 256 else self.schedule.tile_n

    @property
    def width_granularity(self) -> int:
        """The step between tile widths. If it is less than `tile_n`, one kernel has several widths."""
        schedule = self.schedule
        has_narrow_tiles = schedule.loader == "tma" and not self.promoted and schedule.tile_n % 64 == 0
        return 64 if has_narrow_tiles else schedule.tile_n

    @property
    def stage_n(self) -> int:
        """The columns of B in a stage."""
        return self._pad_b_columns(self.schedule.tile_n)

    @property
    def load_n(self) -> int:
        """The columns of B in one `tma.load`."""
        return self._pad_b_columns(self.width_granularity)

    @property
    def subtile_n(self) -> int:
        """The columns of an epilogue subtile, which has 64 rows."""
        tile_n = self.schedule.tile_n
        if self.schedule.split_k > 1:  # narrow, so that many blocks share the reduction
            return 32 if tile_n > 64 else min(tile_n, 16)
        return math.gcd(tile_n, SWIZZLE_BYTES // self.out.dtype.itemsize)

    @property
    def subtile_swizzle(self) -> int | None:
        """The swizzle of a subtile in shared memory, and of the result's tensor map."""
        nbytes = self.out.get_storage_shape(64, self.subtile_n)[1] * self.out.dtype.itemsize
        return min(nbytes, SWIZZLE_BYTES) if nbytes > 16 else None

    @property
    def overlaps_epilogue(self) -> bool:
        """Whether a finished tile stays in registers, and is stored during the next tile's mainloop."""
        schedule = self.schedule
        fits = self.out.dtype.itemsize == 2 and schedule.mma_m_iterations == 1 and not self.promoted
        return fits and schedule.has_full_register_budget and schedule.tile_n > 64

    @property
    def boxes(self) -> tuple[tuple[int, int], ...]:
        """The boxes of the tensor maps of A, B and the result, with the contiguous axis last."""
        schedule, row_length = self.schedule, SWIZZLE_BYTES // self.a.dtype.itemsize
        a_rows = self.a.get_storage_shape(64 * schedule.mma_m_iterations, self.tile_k)[0]
        b_rows = self.b.get_storage_shape(self.tile_k, self.width_granularity)[0]
        out_rows = self.out.get_storage_shape(64, self.subtile_n)[0]
        return (
            (a_rows // schedule.cluster_n, row_length),
            (b_rows // schedule.cluster_m, row_length),
            (out_rows, (self.subtile_swizzle or 16) // self.out.dtype.itemsize),
        )

    @property
    def stage_count(self) -> int:
        """The number of mainloop stages: as many as fit beside two epilogue stages."""
        nbytes = self._shared_bytes
        return min((nbytes.available - 2 * nbytes.epilogue_stage) // nbytes.mainloop_stage, _MAX_STAGES)

    @property
    def epilogue_stage_count(self) -> int:
        """The number of subtile buffers per consumer: as many as fit, up to the subtiles that it stores."""
        nbytes, schedule = self._shared_bytes, self.schedule
        subtile_count = schedule.mma_m_iterations * schedule.tile_n // self.subtile_n // schedule.split_k
        free_bytes = nbytes.available - self.stage_count * nbytes.mainloop_stage
        return max(min(free_bytes // nbytes.epilogue_stage, subtile_count, _MAX_EPILOGUE_STAGES), 2)

    @property
    def _tile_k_bytes(self) -> int:
        return self.schedule.get_tile_k_bytes(self.a.dtype.itemsize)

    @property
    def _shared_bytes(self) -> _SharedBytes:
        schedule = self.schedule
        return _SharedBytes(
            SHARED_BYTES_PER_SM // schedule.blocks_per_sm - _RESERVED_SHARED_BYTES,
            (schedule.tile_m + self.stage_n) * self._tile_k_bytes,
            schedule.consumer_count * 64 * self.subtile_n * self.out.dtype.itemsize,
        )

    def _pad_b_columns(self, columns: int) -> int:
        """An N-major B is loaded in whole swizzle atoms of 64 columns."""
        return columns if self.b.column_major else columns + -columns % 64

    def _reduction_buffer_fits(self) -> bool:
        """Whether the split-K partial sums that a block receives fit in the larger operand's stages."""
        schedule = self.schedule
        owned_subtiles = cdiv(schedule.tile_m // 64 * (schedule.tile_n // self.subtile_n), schedule.split_k)
        capacity = self.stage_count * max(schedule.tile_m, schedule.tile_n) * self._tile_k_bytes
        return owned_subtiles * (schedule.split_k - 1) * 64 * self.subtile_n * 4 <= capacity
