"""A block's shared memory, and distributed shared memory across a cluster."""

from numba_hopper.errors import Invalid
from numba_hopper.sim.core.threads import Block
from numba_hopper.sim.memory.buffers import Buffer, CheckedBuffer
from numba_hopper.sim.memory.traffic import MemoryTraffic
from numba_hopper.sim.sanitizer import race_reports
from numba_hopper.sim.sanitizer.accepted_races import AcceptedRaces
from numba_hopper.sim.sanitizer.accesses import AGENT, EPOCH
from numba_hopper.sim.sanitizer.shadow import ShadowMemory


class SharedMemory(dict[int, CheckedBuffer]):
    """A block's allocations, by their first address."""

    def __init__(self, block: Block) -> None:
        self.layout = block.launch.shared_layout
        self.shadow = ShadowMemory(block, block.launch.get_state(AcceptedRaces))
        self.shadow.traffic = block.launch.states.get(MemoryTraffic)

    def __missing__(self, start: int) -> CheckedBuffer:
        size, site = self.layout.extents[start]
        buffer = self[start] = CheckedBuffer(bytearray(size), start, site, self.shadow)
        return buffer

    def find_buffer(self, address: int, what: str) -> CheckedBuffer:
        """Return the allocation that contains a raw `address`, such as a matrix descriptor's."""
        for start, (size, _) in self.layout.extents.items():
            if start <= address < start + size:
                return self[start]
        raise Invalid(f"{what} points at address {address}, where no shared memory is allocated")


def get_remote_buffer(buffer: Buffer, rank: int) -> CheckedBuffer:
    """Return the corresponding allocation in the block of the cluster with `rank`."""
    memory: SharedMemory = buffer.block.cluster.get_block(rank).get_state(SharedMemory)
    return memory[buffer.start]


def check_block_exit(block: Block) -> None:
    """Check that every remote or asynchronous access to a block's shared memory happens before its exit."""
    if block.external_accesses:
        exit_clock = block.exit_join.to_release_clock().order
        for buffer, access in block.external_accesses.values():
            if not exit_clock.covers(access[AGENT], access[EPOCH]):
                raise race_reports.make_exited_block_error(buffer, access)
