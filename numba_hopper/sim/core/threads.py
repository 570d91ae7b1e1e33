"""The state of a launch: the hierarchy of `Launch`, `Cluster`, `Block`, `Warp` and `Thread`.

This module holds state only. `sim.driver` starts and retires the clusters.
"""

import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from numba_hopper.errors import Invalid
from numba_hopper.isa.launches import Dim3
from numba_hopper.lang import cdiv
from numba_hopper.limits import WARP_SIZE, WARPGROUP_SIZE, get_max_shared_bytes
from numba_hopper.sim.core.errors import Site, Uncompilable, Unlaunchable
from numba_hopper.sim.core.formatting import format_count
from numba_hopper.sim.core.launch_config import LaunchConfig
from numba_hopper.sim.core.numbers import Int32, Number
from numba_hopper.sim.core.scheduler import Current, Scheduler
from numba_hopper.sim.core.shared_layout import SharedLayout
from numba_hopper.sim.core.vector_clocks import EMPTY_CLOCK, Agent, ClockJoin, ClockOwner, ReleaseClock

type Index3 = tuple[Number, ...]  # x, y and z as int32, as in `cuda.threadIdx`

_intern_int32 = functools.cache(Int32)


class WaitCondition(Protocol):
    """What a blocked thread waits for: a barrier, a collective, or a value in memory."""

    def describe_blocker(self, thread: "Thread") -> str:
        """Explain why `thread` cannot proceed, for a deadlock report."""
        ...


class PendingCollective(Protocol):
    """The part of `collectives.Collective` that a thread's exit needs."""

    def try_complete(self) -> None:
        """Complete the collective if no participating thread is missing."""


class StateOwner:
    """A level of the thread hierarchy. Higher layers attach their state to it with `get_state`."""

    __slots__ = ()
    states: dict[object, Any]

    def get_state[T](self, factory: Callable[[Any], T]) -> T:
        """Return this owner's single `factory(self)`, creating it on first use."""
        state = self.states.get(factory)
        if state is None:
            state = self.states[factory] = factory(self)
        return state


class Thread(ClockOwner, StateOwner):
    """A CUDA thread.

    Attributes:
        slot: Its linear index in the block, which is also its index in vector clocks.
        epoch: Its own logical time, incremented at each release.
        order: The vector clock of what happens before its next access (see `vector_clocks`).
        visible: The vector clock of the writes that it may read.
        released: By scope level, what its latest release fence covers.
        observed: For each flag or mbarrier that it has read without acquiring, and by scope level, what an
            acquire fence would acquire.
        last_atomic_read: The buffer, address and site of its latest atomic or strong load, for race reports.
        wgmma_fence_count: The number of `wgmma_fence`s that it has executed.
        repeated_read_count: The number of reads that repeated an earlier one, for spin-loop detection.
        companions: In the vectorized engine, the threads that join its next collectives with it, with the
            same operands.
    """

    __slots__ = (
        "companions",
        "greenlet",
        "index",
        "lane",
        "last_atomic_read",
        "launch",
        "observed",
        "released",
        "repeated_read_count",
        "states",
        "wait_condition",
        "warp",
        "wgmma_fence_count",
    )
    block: "Block"

    def __init__(self, block: "Block", warp: "Warp", index: Index3) -> None:
        super().__init__(block)
        self.launch: Launch = block.launch
        self.warp = warp
        self.lane = self.slot % WARP_SIZE
        self.index = index
        self.released: tuple[ReleaseClock, ...] = ()
        self.observed: dict[object, tuple[ReleaseClock, ...]] = {}
        self.states = {}
        self.last_atomic_read: tuple[Any, int, Site] | None = None
        self.wgmma_fence_count = 0
        self.repeated_read_count = 0
        self.companions: Sequence[Thread] = ()
        self.greenlet: Any = None
        self.wait_condition: WaitCondition | None = None

    @property
    def warpgroup(self) -> "ThreadGroup":
        """The warpgroup that contains this thread."""
        return self.block.warpgroups[self.slot // WARPGROUP_SIZE]

    def is_ordered_after(self, agent: Agent, epoch: int) -> bool:
        """Return whether what `agent` did at `epoch` happens before this thread's next operation."""
        return agent is self or self.order.covers(agent, epoch)

    def __str__(self) -> str:
        return f"thread {self.slot} of {self.block}"


current = Current[Thread]()
"""`current.thread` is the running thread."""


class ThreadGroup(StateOwner):
    """A warpgroup, and the base of `Warp`. `live` has one bit for each thread that has not exited."""

    size, noun, member = WARPGROUP_SIZE, "warpgroup", "thread"

    def __init__(self, block: "Block", number: int) -> None:
        self.block = block
        self.number = number
        self.first_slot = number * self.size
        self.full_mask = (1 << self.size) - 1
        self.live = (1 << min(self.size, block.size - self.first_slot)) - 1
        self.collectives: dict[tuple[str, int], PendingCollective] = {}  # by instruction name and mask
        self.states = {}

    def __str__(self) -> str:
        return f"{self.noun} {self.number}"


class Warp(ThreadGroup):
    """A warp. The scheduler runs its `ready` threads consecutively."""

    size, noun, member = WARP_SIZE, "warp", "lane"

    def __init__(self, block: "Block", number: int) -> None:
        super().__init__(block, number)
        self.ready: list[Thread] = []


class Block(StateOwner):
    """A thread block (CTA).

    Attributes:
        live: The number of threads that have not exited.
        slot_count: The number of agents (threads, mbarriers and queues) that have a vector clock slot.
        exit_join: The clocks of the threads that have exited.
        external_accesses: For each remote CTA's thread and each asynchronous agent, the buffer and the
            `Access` of its latest use of this block's shared memory. Each must happen before the block exits.
    """

    def __init__(self, cluster: "Cluster", rank: int, position: Dim3) -> None:
        self.launch: Launch = cluster.launch
        self.cluster = cluster
        self.rank = rank
        self.position = position
        self.index: Index3 = tuple(map(Int32, position))
        self.size: int = len(self.launch.thread_indices)
        self.live = self.size
        self.slot_count = 0
        self.states = {}
        self.warps = [Warp(self, number) for number in range(cdiv(self.size, WARP_SIZE))]
        self.warpgroups = [ThreadGroup(self, number) for number in range(cdiv(self.size, WARPGROUP_SIZE))]
        self.threads = [
            Thread(self, self.warps[slot // WARP_SIZE], index)
            for slot, index in enumerate(self.launch.thread_indices)
        ]
        self.exit_join = ClockJoin()
        self.external_accesses: dict[Agent, tuple[Any, Any]] = {}
        self.on_exit: list[Callable[[Thread], None]] = []

    @property
    def linear_index(self) -> int:
        """The block's index in the grid, with x varying fastest."""
        (x, y, z), (width, height, _) = self.position, self.launch.grid
        return (z * height + y) * width + x

    def __str__(self) -> str:
        name = f"block {self.position[0] if self.launch.grid[1:] == (1, 1) else self.position}"
        return name if math.prod(self.launch.cluster) == 1 else f"{name} (rank {self.rank})"


class Cluster(StateOwner):
    """A thread block cluster: blocks that are scheduled together."""

    def __init__(self, launch: "Launch", position: Dim3) -> None:
        self.launch = launch
        self.position = position
        self.states = {}
        origin = launch.get_first_block_position(position)
        self.blocks = [
            Block(self, rank, (origin[0] + x, origin[1] + y, origin[2] + z))
            for rank, (x, y, z) in enumerate(iterate_positions(launch.cluster))
        ]

    @property
    def live(self) -> int:
        """The number of threads that have not exited."""
        return sum(block.live for block in self.blocks)

    def release(self) -> None:
        """Free the state of a finished cluster. Shadow memory may still refer to its threads."""
        for block in self.blocks:
            for owner in (block, *block.warps, *block.warpgroups, *block.threads):
                owner.states.clear()
            for thread in block.threads:
                thread.order = thread.visible = EMPTY_CLOCK
                thread.released, thread.observed, thread.last_atomic_read = (), {}, None
            block.threads, block.warps, block.warpgroups, block.on_exit = [], [], [], []
            block.exit_join, block.external_accesses = ClockJoin(), {}
        self.blocks = []
        self.states.clear()

    def get_block(self, rank: int) -> Block:
        """Return the block with a `rank` that the kernel computed, and so may be out of range."""
        if not 0 <= rank < len(self.blocks):
            fix = "; declare cluster.dims" if len(self.blocks) == 1 else ""
            raise Invalid(
                f"the rank is {rank}, but the cluster has {format_count(len(self.blocks), 'block')}{fix}"
            )
        return self.blocks[rank]


class RestartLaunch(BaseException):
    """The kernel executed `cluster.dims`, so the driver must roll back and launch with these dimensions."""

    def __init__(self, cluster: Dim3) -> None:
        self.cluster = cluster


class Launch(StateOwner):
    """The state that all the threads of a grid share.

    Attributes:
        cluster: The cluster dimensions, in blocks.
        clusters: The resident clusters: started, and not yet retired.
        pending_cluster_count: The number of clusters that have not started.
        has_cross_cluster_sync: Whether any happens-before edge can cross clusters.
        non_inlined_code_ids: The ids of the code objects of the device functions that Numba compiles once
            for all their callers.
        can_restart: Whether the driver can still roll back global memory, for `declare_cluster`.
    """

    def __init__(
        self, config: LaunchConfig, run_thread: Callable[[], None], is_cluster_declared: bool
    ) -> None:
        self.config = config
        self.grid, self.block, self.arch = config.grid, config.block, config.arch
        self.cluster: Dim3 = config.cluster or (1, 1, 1)
        self.grid_size: Index3 = tuple(map(Int32, self.grid))
        self.block_size: Index3 = tuple(map(Int32, self.block))
        self.thread_indices: list[Index3] = [
            tuple(map(_intern_int32, index)) for index in iterate_positions(self.block)
        ]
        self.states = {}
        self.shared_layout = SharedLayout(
            config.dynamic_shared_bytes, get_max_shared_bytes(config.arch.number)
        )
        self.scheduler = Scheduler(config.seed, current, run_thread)
        self.clusters: list[Cluster] = []
        x, y, z = (blocks // side for blocks, side in zip(self.grid, self.cluster, strict=True))
        self._pending_clusters = iterate_positions((x, y, z))
        if config.seed:  # CUDA guarantees no order among clusters
            shuffled = random.Random(config.seed).sample(range(x * y * z), x * y * z)
            self._pending_clusters = ((index % x, index // x % y, index // (x * y)) for index in shuffled)
        self.pending_cluster_count = x * y * z
        self.has_cross_cluster_sync = False
        self.non_inlined_code_ids: set[int] = set()
        self.can_restart = config.cluster is None
        self._is_cluster_declared = is_cluster_declared

    def pop_pending_cluster(self) -> Dim3:
        """Remove the next cluster from those that have not started, and return its position."""
        self.pending_cluster_count -= 1
        return next(self._pending_clusters)

    def skip_pending_clusters(self, count: int) -> None:
        """Remove the next `count` clusters from those that have not started."""
        self.pending_cluster_count -= count
        self._pending_clusters = itertools.islice(self._pending_clusters, count, None)

    def get_first_block_position(self, cluster_position: Dim3) -> tuple[int, ...]:
        """Return the grid position of the block with rank 0 in a cluster."""
        return tuple(index * side for index, side in zip(cluster_position, self.cluster, strict=True))

    def declare_cluster(self, cluster: Dim3) -> None:
        """Apply `cluster.dims`. The simulator sees it only at run time, so this may raise `RestartLaunch`."""
        if self.config.cluster == cluster:
            self._is_cluster_declared = True
        elif self._is_cluster_declared:
            raise Uncompilable(f"the cluster is {cluster} here, but was already declared as {self.cluster}")
        elif self.config.cluster:
            raise Unlaunchable(
                f"the launch asks for clusters of {self.cluster}, but the kernel declares {cluster}"
            )
        elif not self.can_restart:
            raise Invalid(
                "the first block exited without reaching cluster.dims; call it at the top of the kernel"
            )
        else:
            raise RestartLaunch(cluster)


def iterate_positions(dims: Dim3) -> Iterator[Dim3]:
    """Yield every (x, y, z) within `dims`, with x varying fastest."""
    return ((x, y, z) for z in range(dims[2]) for y in range(dims[1]) for x in range(dims[0]))
