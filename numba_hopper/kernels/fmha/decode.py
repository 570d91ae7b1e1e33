"""`decode_attention`: argument validation, and the choice of how many blocks split a KV cache."""

import numpy as np

from numba_hopper import cdiv
from numba_hopper.errors import Invalid
from numba_hopper.kernels.common import strided
from numba_hopper.kernels.common.aliases import Stream, UserArray
from numba_hopper.kernels.common.planning import check_shared_bytes, floor_power_of_two
from numba_hopper.kernels.common.tracing import copy_to_output, make_empty_like
from numba_hopper.kernels.fmha import common
from numba_hopper.kernels.fmha.decode_kernel import HEADS_PER_MMA, make_decode_kernel
from numba_hopper.ops import DeviceLimits, Job, TorchOperator, View, is_torch_tracing, operation

_L2_BYTES = 40 * 2**20  # the largest KV cache that may be resident in L2
_STAGE_BYTES = 96 * 1024  # two blocks fit on an H100's SM, so the next launch's prologue overlaps this one
_MIN_STAGE_BYTES = 64 * 1024  # two of the largest tiles; the epilogue reuses 33 KB of them
_MERGE_BYTES = 14 * 1024  # the most shared memory that a block needs besides its stages


def decode_attention(
    q: UserArray,
    k: UserArray,
    v: UserArray,
    lengths: UserArray = None,
    scale: float | None = None,
    *,
    out: UserArray = None,
    stream: Stream = None,
) -> UserArray:
    """Compute the attention of one query token per sequence to its KV cache, in one launch with no workspace.

    Args:
        q: (batch, heads, 1, dim) or (batch, heads, dim), in bf16 or f16. `dim` is 64 or 128.
        k: (batch, KV heads, capacity, dim). Consecutive heads of `q` share one KV head (GQA).
        v: Of the shape and type of `k`.
        lengths: The number of tokens in each sequence's KV cache, of any integer type but `uint64`; by
            default, the capacity. It is read on the device, so one CUDA graph serves a growing cache, and is
            clamped to the capacity. Tokens past a length have no effect, and a length of 0 gives zeros.
        scale: By default, `dim ** -0.5`.
        out: The output array, of `q`'s shape and type. By default, a new array of `q`'s library.
        stream: By default, the current stream of the arrays' library.
    """
    if stream is None and is_torch_tracing():
        return copy_to_output(out, _TORCH_OPERATOR(q, k, v, lengths, scale))
    return _decode_attention(stream, q, k, v, lengths, scale, out)


_TORCH_OPERATOR = TorchOperator(
    "numba_hopper::decode_attention",
    "(Tensor q, Tensor k, Tensor v, Tensor? lengths, float? scale) -> Tensor",
    decode_attention,
    fake=make_empty_like,
)


@operation("nh.kernels.decode_attention")
def _decode_attention(
    job: Job, q: View, k: View, v: View, lengths: View | None, scale: object, out: View | None
) -> View:
    query = _add_length_axis(q)
    common.check_operands(query, k, v, (64, 128))
    if query.shape[2] != 1:
        raise Invalid(f"q is {q.shape}, but must hold one token for each sequence; use attention for more")
    if lengths is not None and (lengths.shape != q.shape[:1] or lengths.dtype.kind not in "iu"):
        raise Invalid(
            f"lengths is {lengths.dtype} of shape {lengths.shape}, "
            f"but must be integers of shape {q.shape[:1]}"
        )
    if lengths is not None and lengths.dtype == np.uint64:
        raise Invalid("lengths is uint64, but must fit int64; convert it to that or to int32")
    scales = common.get_scales(scale, k.shape[3])
    out = job.get_output(out, q.shape, q.dtype)
    if q.size and k.size:
        query, k, v = (common.align_input(job, array) for array in (query, k, v))
        with common.align_output(job, _add_length_axis(out)) as target:
            _launch_kernel(job, query, k, v, target, () if lengths is None else (lengths,), scales)
    elif q.size:
        strided.fill(job, out, 0)
    return out


def _add_length_axis(array: View) -> View:
    return array[:, :, None] if array.ndim == 3 else array


def _group_heads(array: View, kv_head_count: int) -> View:
    """Return one token's heads as `uint32` words of shape (batch, KV heads, group size, dim / 2)."""
    grouped = array.reshape(array.shape[0], kv_head_count, -1, array.shape[3])
    assert grouped is not None  # it only splits an axis
    return grouped.view(np.uint32)


def _choose_cluster_size(
    device: DeviceLimits, cluster_count: int, tile_count: int, kv_bytes: int, ragged: bool
) -> int:
    """Return the number of blocks, a power of two, that split the `tile_count` tiles of one KV head."""
    sm_count = device.sm_count
    sms_per_cluster = sm_count // cluster_count
    size = min(sms_per_cluster, 16, tile_count)
    if kv_bytes <= _L2_BYTES:  # half the SMs saturate the bandwidth, and have fewer partial results to merge
        size = min(size, max(9 * sm_count // (10 * cluster_count), 1))
    if size == 16 and 32 * cluster_count > sm_count:  # few clusters of 16 can be resident
        size = 8
    one_full_wave = sms_per_cluster <= 2 and sms_per_cluster * cluster_count > 0.9 * sm_count
    if ragged or (kv_bytes > _L2_BYTES and not one_full_wave):
        # Many short blocks reduce wave quantization. But at lengths far below the capacity they only add
        # overhead, so a ragged batch gets fewer.
        waves = 8 if ragged else 32
        size = max(size, min(waves * sm_count // cluster_count, 8, tile_count // 4))
    return floor_power_of_two(min(size, device.max_cluster_size))


def _launch_kernel(
    job: Job, q: View, k: View, v: View, out: View, lengths: tuple[View, ...], scales: common.Scales
) -> None:
    check_shared_bytes(job.device, _MIN_STAGE_BYTES + _MERGE_BYTES)
    batch_size, kv_head_count, capacity, head_dim = k.shape
    group_size = q.shape[1] // kv_head_count
    head_tiles, warp_count = (1, 8) if group_size <= HEADS_PER_MMA else (2, 4)  # registers limit the warps
    cluster_count = batch_size * kv_head_count * cdiv(group_size, HEADS_PER_MMA * head_tiles)
    tile_n, ragged = 16 * warp_count, bool(lengths) and batch_size > 1
    cluster_size = _choose_cluster_size(job.device, cluster_count, cdiv(capacity, tile_n), 4 * k.size, ragged)
    stage_count = min(_STAGE_BYTES, job.device.max_shared_bytes - _MERGE_BYTES) // (2 * tile_n * head_dim)
    job.launch(
        make_decode_kernel(head_dim, head_tiles, cluster_size, warp_count, stage_count),
        cluster_count * cluster_size,
        32 * (warp_count + 1),
        _group_heads(q, kv_head_count),
        common.make_tensor_map(k, tile_n),
        common.make_tensor_map(v, tile_n),
        _group_heads(out, kv_head_count),
        lengths,
        np.int32(capacity),
        scales[0],
        (common.as_words(k), common.as_words(v)),
        scales[1],
        programmatic=True,
    )
