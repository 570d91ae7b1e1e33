"""Hardware limits from the CUDA programming guide and the PTX ISA, by default of compute capability 9.0."""

WARP_SIZE = 32
WARPGROUP_SIZE = 128
MAX_GRID_DIM = (2**31 - 1, 65535, 65535)
MAX_BLOCK_DIM = (1024, 1024, 64)
MAX_THREADS_PER_BLOCK = 1024
MAX_THREADS_PER_SM = 2048
MAX_BLOCKS_PER_SM = 32
MAX_PORTABLE_CLUSTER_SIZE = 8
MAX_CLUSTER_SIZE = 16
SHARED_BYTES_PER_SM = 228 * 1024
RESERVED_SHARED_BYTES = 1024  # per block, for the system
MAX_SHARED_BYTES = SHARED_BYTES_PER_SM - RESERVED_SHARED_BYTES  # per block; no target has more
REGISTERS_PER_SM = 65536
MAX_ALLOCATED_REGISTERS_PER_THREAD = 256  # 255 are usable; they are allocated in multiples of 8
H100_SM_COUNT = 132  # the SXM variant

NAMED_BARRIER_COUNT = 16
MBARRIER_LIMIT = 2**20  # exclusive bound of an mbarrier's arrival count and transaction count
MBARRIER_V1_LIMIT = 2**9  # exclusive bound of the arrival count with layout v1

TENSOR_MAP_BYTES = 128  # the size of a CUtensorMap, and its alignment in memory
TMA_GLOBAL_ALIGNMENT = 16  # bytes: of global addresses, strides and box rows
TMA_SHARED_ALIGNMENT = 128  # bytes: of an unswizzled box in shared memory
MAX_TMA_BOX_DIM = 256
MAX_TMA_GLOBAL_DIM = 2**31  # coordinates are signed 32-bit integers
MAX_TMA_STRIDE = 2**40  # bytes, exclusive
MAX_IM2COL_PIXELS = 1024

# Tensor memory per block, on compute capability 10.0.
TMEM_LANES = 128
TMEM_COLUMNS = 512

# By target number, where it differs from SHARED_BYTES_PER_SM.
_SHARED_KILOBYTES_PER_SM = {80: 164, 86: 100, 87: 164, 88: 100, 89: 100, 120: 100, 121: 100}


def get_shared_bytes_per_sm(sm_version: int) -> int:
    """Return the shared memory of one SM of a target, such as 90 for `sm_90a`."""
    return 1024 * _SHARED_KILOBYTES_PER_SM.get(sm_version, SHARED_BYTES_PER_SM // 1024)


def get_max_shared_bytes(sm_version: int) -> int:
    """Return the most shared memory, static and dynamic together, that a block can have on a target."""
    return get_shared_bytes_per_sm(sm_version) - RESERVED_SHARED_BYTES
