"""`Schedule`: the tile shape, the cluster shape and the warpgroup roles of a GEMM kernel."""

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from numba_hopper.errors import Invalid
from numba_hopper.ops import error_context


class _Kind(NamedTuple):
    consumers_per_tile: int
    pingpong_consumers: int
    is_warp_specialized: bool


KINDS = {
    "cooperative": _Kind(2, 1, True),
    "pingpong": _Kind(1, 2, True),
    "single": _Kind(1, 1, True),
    "tma": _Kind(2, 1, False),
    "multistage": _Kind(2, 1, False),
}
LOADERS = ("tma", "cp.async")
SWIZZLE_BYTES = 128  # the row length of a swizzled tile in shared memory, and of a cache line
MAX_SPLIT_K = 8
_TILE_N_VALUES = (8, 16, *range(32, 257, 32))
_FINE_TILE_N_VALUES = tuple(range(48, 256, 32))
_TILE_K_BYTES = (SWIZZLE_BYTES, 2 * SWIZZLE_BYTES, 4 * SWIZZLE_BYTES)


@dataclass(frozen=True)
class Schedule:
    """The configuration of a GEMM kernel.

    Attributes:
        kind: The warpgroup roles. "cooperative": a producer, and two consumers that share each tile.
            "pingpong": a producer, and two consumers that alternate tiles. "single": a producer and one
            consumer. "tma": two warpgroups that both load and multiply. "multistage": the same, with
            `cp.async` and `mma.sync`.
        loader: "tma" or "cp.async".
        tile_m: The rows of a block's tile: 64, 128 or 256.
        tile_n: The columns of a block's tile: 8, 16, or a multiple of 32 up to 256; with
            `has_full_register_budget`, a multiple of 16. Unless it is a multiple of 64, an N-major B may be
            repacked.
        tile_k: The elements of a stage along K, which must be 128, 256 or 512 bytes. By default, 128 bytes.
        cluster_m: The blocks of a cluster along M, which share B by TMA multicast: 1 or 2.
        cluster_n: The blocks of a cluster along N, which share A by TMA multicast: 1 or 2.
        split_k: The blocks of a cluster that share one tile, each taking a slice of K: 1 to 8.
        stream_k: Clusters that would idle in the last wave take K slices of its tiles. Groups ignore it.
        swap_ab: Compute `(b.T @ a.T).T`, so that `tile_m` runs along N and `tile_n` along M.
        blocks_per_sm: The occupancy that shared memory and registers are budgeted for: 1 or 2.
        evict_first: TMA loads the operand along `tile_m` with the L2 policy `evict_first`.
        row_interleave: Treat every 2nd, 4th or 8th row of A as a separate GEMM, whose K is shifted to align
            its loads. It applies to a single problem with no scales or epilogue, as far as it divides M.
    """

    kind: str = "cooperative"
    loader: str = "tma"
    tile_m: int = 128
    tile_n: int = 128
    _: KW_ONLY
    tile_k: int | None = None
    cluster_m: int = 1
    cluster_n: int = 1
    split_k: int = 1
    stream_k: bool = False
    swap_ab: bool = False
    blocks_per_sm: int = 1
    evict_first: bool = False
    row_interleave: int = 1

    def __post_init__(self) -> None:
        with error_context("Schedule"):
            self._check_fields()
            self._check_combination()

    @classmethod
    def named(cls, name: object) -> "Schedule":
        """Return the schedule for large GEMMs of a kind, such as "pingpong" or "pingpong/cp.async"."""
        kind, _, loader = str(name).partition("/")
        if not isinstance(name, str) or kind not in KINDS:
            raise Invalid(f"schedule is {name!r}, but must be a Schedule or one of {tuple(KINDS)}")
        loader = loader or ("cp.async" if kind == "multistage" else "tma")
        tile_m, tile_n = (256, 128) if kind == "multistage" else (64 * KINDS[kind].consumers_per_tile, 256)
        return cls(kind, loader, tile_m, tile_n, cluster_m=2 if loader == "tma" else 1)

    def _check_fields(self) -> None:
        for name, allowed in (
            ("kind", tuple(KINDS)),
            ("loader", {"tma": ("tma",), "multistage": ("cp.async",)}.get(self.kind, LOADERS)),
            ("tile_m", (64, 128) if self.kind in ("pingpong", "single") else (128, 256)),
            ("tile_n", _TILE_N_VALUES + _FINE_TILE_N_VALUES * self.has_full_register_budget),
            ("tile_k", (32, 64, 128, 256, 512)),
            ("cluster_m", (1, 2)),
            ("cluster_n", (1, 2)),
            ("split_k", range(1, MAX_SPLIT_K + 1)),
            ("stream_k", (False, True)),
            ("swap_ab", (False, True)),
            ("blocks_per_sm", (1,) if self.kind in ("cooperative", "pingpong") else (1, 2)),
            ("evict_first", (False, True)),
            ("row_interleave", (1, 2, 4, 8) if self.loader == "tma" else (1,)),
        ):
            if (value := getattr(self, name)) is None and name == "tile_k":
                continue
            if type(value) is not type(allowed[0]) or value not in allowed:
                raise Invalid(f"{name} is {value!r}, but must be one of {tuple(sorted(allowed))}")

    def _check_combination(self) -> None:
        accumulator_columns = self.mma_m_iterations * self.tile_n * self.blocks_per_sm
        if accumulator_columns > (384 if self.has_full_register_budget else 256):
            raise Invalid(f"a tile of {self.tile_m} x {self.tile_n} does not fit the consumers' registers")
        if self.multicast_size > 1 and (self.loader != "tma" or self.split_k > 1 or self.tile_n < 64):
            raise Invalid("cluster_m > 1 and cluster_n > 1 require loader='tma', tile_n >= 64 and split_k=1")
        if self.split_k > 1 and self.kind == "pingpong":
            raise Invalid("split_k > 1 is incompatible with kind='pingpong'; use kind='single'")
        if self.stream_k and not self.has_full_register_budget:
            raise Invalid("stream_k requires kind='cooperative', loader='tma' and split_k=1")

    def get_tile_k_bytes(self, itemsize: int) -> int:
        """Return the bytes of a stage along K, for MMA operands of `itemsize` bytes."""
        if self.tile_k is None:
            return SWIZZLE_BYTES
        if self.tile_k * itemsize not in _TILE_K_BYTES:
            allowed = tuple(nbytes // itemsize for nbytes in _TILE_K_BYTES)
            raise Invalid(
                f"tile_k is {self.tile_k}, but must be one of {allowed} for {itemsize}-byte MMA operands"
            )
        return self.tile_k * itemsize

    @property
    def has_full_register_budget(self) -> bool:
        """Whether the consumers have nearly all of an SM's registers for the accumulator."""
        return (self.kind, self.loader, self.split_k) == ("cooperative", "tma", 1)

    @property
    def consumers_per_tile(self) -> int:
        """The number of warpgroups that share a tile."""
        return KINDS[self.kind].consumers_per_tile

    @property
    def pingpong_consumers(self) -> int:
        """The number of warpgroups that alternate tiles."""
        return KINDS[self.kind].pingpong_consumers

    @property
    def consumer_count(self) -> int:
        """The number of warpgroups that issue MMAs."""
        return self.consumers_per_tile * self.pingpong_consumers

    @property
    def is_warp_specialized(self) -> bool:
        """Whether the block's first warpgroup only loads."""
        return KINDS[self.kind].is_warp_specialized

    @property
    def thread_count(self) -> int:
        """The number of threads in a block."""
        return 128 * (self.consumer_count + self.is_warp_specialized)

    @property
    def producer_thread_count(self) -> int:
        """The number of threads that issue loads."""
        return 1 if self.loader == "tma" else 128 if self.is_warp_specialized else self.thread_count

    @property
    def mma_m_iterations(self) -> int:
        """The number of 64-row MMAs that cover one consumer's rows of a tile."""
        return self.tile_m // self.consumers_per_tile // 64

    @property
    def multicast_size(self) -> int:
        """The number of blocks that share loads by TMA multicast."""
        return self.cluster_m * self.cluster_n

    @property
    def cluster_size(self) -> int:
        """The number of blocks in a cluster."""
        return self.multicast_size * self.split_k
