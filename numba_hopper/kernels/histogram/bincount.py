"""`bincount`: argument validation, and the choice of counter width and grid."""

import numpy as np

from numba_hopper import cdiv
from numba_hopper.errors import Invalid
from numba_hopper.kernels.common import strided, validation
from numba_hopper.kernels.common.aliases import Stream, UserArray
from numba_hopper.kernels.common.planning import check_shared_bytes, floor_power_of_two
from numba_hopper.kernels.common.tracing import copy_to_output
from numba_hopper.kernels.histogram.kernel import LOADS_IN_FLIGHT, BlockConfig, make_histogram_kernel
from numba_hopper.ops import DeviceLimits, Job, TorchOperator, View, is_torch_tracing, operation

MAX_BINS = 2**31 - 1
BLOCK_CONFIG = BlockConfig(thread_count=1024, word_count=2**15, slot_count=2**11)
MAX_COUNTERS_PER_WORD = 8
MAX_PARTITIONS = 8  # each partition of the bins reads all the values; beyond this, global atomics are faster
CLUSTER_SIZE = 2  # a larger cluster would issue fewer global atomics, but leave some SMs idle
_MIN_VALUES_PER_BIN = 8  # amortizes the initialization and the flush of packed counters


def bincount(x: UserArray, bins: int, *, out: UserArray = None, stream: Stream = None) -> UserArray:
    """Count the occurrences in `x` of each integer from 0 to `bins - 1`, as `int64`.

    The call synchronizes its stream, to learn whether every value was in range. During CUDA graph capture
    it cannot; a value out of range then aborts the replay, like PyTorch's device-side assertions.

    Args:
        x: A 1-D array of any integer type, with any stride.
        bins: The number of counts.
        out: The output array. By default, a new array of `x`'s library.
        stream: By default, the current stream of the arrays' library.

    Raises:
        LaunchError: A value is negative, or at least `bins`. `out` then has the counts of the other values.
    """
    if stream is None and is_torch_tracing():
        return copy_to_output(out, _TORCH_OPERATOR(x, bins))
    return _bincount(stream, x, bins, out)


_TORCH_OPERATOR = TorchOperator(
    "numba_hopper::bincount",
    "(Tensor x, SymInt bins) -> Tensor",
    bincount,
    fake=lambda x, bins: x.new_empty(bins).long(),
)


@operation("nh.kernels.bincount")
def _bincount(job: Job, x: View, bins: object, out: View | None) -> View:
    if x.ndim != 1 or x.dtype.kind not in "iu":
        raise Invalid(f"x is {x.dtype} of shape {x.shape}, but must be integers along one axis")
    bins = validation.check_integer("bins", bins, min(x.size, 1), MAX_BINS, "from 1 to 2**31 - 1")
    out = job.get_output(out, (bins,), np.int64)
    if out.size:
        strided.fill(job, out, 0)
    if x.size:
        _launch_kernel(job, x[::-1] if x.strides[0] < 0 else x, out)
    return out


def _choose_block_config(device: DeviceLimits) -> BlockConfig:
    """Return `BLOCK_CONFIG` with as many words of counters as the device's shared memory holds."""
    overhead_bytes = 8 * BLOCK_CONFIG.slot_count + 16  # the hot-bin cache, and a word for values out of range
    check_shared_bytes(device, overhead_bytes + 4 * BLOCK_CONFIG.thread_count)
    max_word_count = floor_power_of_two((device.max_shared_bytes - overhead_bytes) // 4)
    return BLOCK_CONFIG._replace(word_count=min(BLOCK_CONFIG.word_count, max_word_count))


def _launch_kernel(job: Job, x: View, out: View) -> None:
    def format_error(bits: int) -> str:
        value = np.uint64(bits).astype(x.dtype)
        return f"x holds {value}, but with bins={out.size} every value must be from 0 to {out.size - 1}"

    error_flag = job.create_error_flag(format_error)
    config = _choose_block_config(job.device)
    partition_count = cdiv(out.size, MAX_COUNTERS_PER_WORD * config.word_count)
    counters_per_word = cdiv(out.size, partition_count * config.word_count)
    is_sparse = counters_per_word > 1 and x.size < _MIN_VALUES_PER_BIN * out.size
    if partition_count > MAX_PARTITIONS or is_sparse:
        partition_count, counters_per_word = 1, 0
    vector_size = 16 // x.dtype.itemsize if x.order == "C" else 1
    first_aligned = min(-x.address // x.dtype.itemsize % vector_size, x.size)

    kernel = make_histogram_kernel(x.dtype, vector_size, counters_per_word, config)
    args = out, error_flag, x, np.int32(first_aligned)
    cluster_size = min(CLUSTER_SIZE, job.device.max_cluster_size) if counters_per_word else 1
    block, shared = config.thread_count, config.get_shared_bytes(counters_per_word)
    resident_count = job.get_max_active_clusters(kernel, block, *args, cluster=cluster_size, shared=shared)
    useful_count = cdiv(x.size, cluster_size * block * LOADS_IN_FLIGHT * vector_size)
    min_count = cdiv(x.size, 2**31)  # a block counts in 32 bits
    cluster_count = max(min(resident_count // partition_count, useful_count), min_count)
    grid = cluster_count * cluster_size, partition_count
    job.launch(kernel, grid, block, *args, cluster=cluster_size, shared=shared)
