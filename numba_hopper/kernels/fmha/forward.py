"""`attention`: argument validation, and the choice of tile shape and tile order."""

import functools

import numpy as np

from numba_hopper import cdiv
from numba_hopper.kernels.common import strided, validation
from numba_hopper.kernels.common.aliases import Stream, UserArray
from numba_hopper.kernels.common.tracing import copy_to_output, make_empty_like
from numba_hopper.kernels.fmha import common
from numba_hopper.kernels.fmha.forward_kernel import make_forward_kernel
from numba_hopper.kernels.fmha.tile_scheduler import TileSchedulerParams, balance_causal_tiles
from numba_hopper.ops import Job, TorchOperator, View, is_torch_tracing, operation

_TILE_CONFIGS = {64: (3, 112), 128: (2, 128), 256: (2, 80)}  # head dimension: (consumer warpgroups, tile_n)


def attention(
    q: UserArray,
    k: UserArray,
    v: UserArray,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    *,
    out: UserArray = None,
    stream: Stream = None,
) -> UserArray:
    """Compute `softmax(scale * q @ k.T) @ v` per head, as `scaled_dot_product_attention` with `enable_gqa`.

    Any lengths and strides work. An array whose rows are not contiguous and 16-byte aligned is copied first.

    Args:
        q: (batch, heads, queries, dim), in bf16 or f16. `dim` is 64, 128 or 256.
        k: (batch, KV heads, keys, dim). Consecutive heads of `q` share one KV head (GQA).
        v: Of the shape and type of `k`.
        causal: Query `i` attends only to keys 0 to `i`.
        scale: By default, `dim ** -0.5`.
        return_lse: Also return the log-sum-exp of each query's scaled scores, as (batch, heads, queries)
            in `float32`.
        out: The output array, of `q`'s shape and type. By default, a new array of `q`'s library.
        stream: By default, the current stream of the arrays' library.
    """
    if stream is None and is_torch_tracing():
        return _trace_attention(q, k, v, causal, scale, return_lse, out)
    return _attention(stream, q, k, v, causal, scale, return_lse, out)


def _trace_attention(
    q: UserArray,
    k: UserArray,
    v: UserArray,
    causal: bool,
    scale: float | None,
    return_lse: bool,
    out: UserArray,
) -> UserArray:
    if not return_lse:
        return copy_to_output(out, _TORCH_OPERATOR(q, k, v, causal, scale))
    result, lse = _TORCH_OPERATOR_WITH_LSE(q, k, v, causal, scale)
    return copy_to_output(out, result), lse


_TORCH_PARAMETERS = "(Tensor q, Tensor k, Tensor v, bool causal, float? scale)"
_TORCH_OPERATOR = TorchOperator(
    "numba_hopper::attention", f"{_TORCH_PARAMETERS} -> Tensor", attention, fake=make_empty_like
)
_TORCH_OPERATOR_WITH_LSE = TorchOperator(
    "numba_hopper::attention_with_lse",
    f"{_TORCH_PARAMETERS} -> (Tensor, Tensor)",
    functools.partial(attention, return_lse=True),
    fake=lambda q, *others: (make_empty_like(q), q.new_empty(q.shape[:3]).float()),
)


@operation("nh.kernels.attention")
def _attention(
    job: Job, q: View, k: View, v: View, causal: object, scale: object, return_lse: object, out: View | None
) -> View | tuple[View, ...]:
    common.check_operands(q, k, v, tuple(_TILE_CONFIGS))
    hint = "; there is no mask argument, and a scale goes in scale="
    causal = validation.check_bool("causal", causal, hint)
    return_lse = validation.check_bool("return_lse", return_lse)
    scales = common.get_scales(scale, q.shape[3])
    out = job.get_output(out, q.shape, q.dtype)
    lse = (job.allocate_result(q.shape[:3], np.float32),) if return_lse else ()
    if causal:  # no query attends to the later keys, so TMA replaces them by zeros
        k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    if q.size and k.size:
        q, k, v = (common.align_input(job, array) for array in (q, k, v))
        with common.align_output(job, out) as target:
            _launch_kernel(job, (q, k, v, target), lse, causal, scales)
    elif q.size:
        strided.fill(job, out, 0)
        for array in lse:
            strided.fill(job, array, -np.inf)
    return (out, *lse) if return_lse else out


def _launch_kernel(
    job: Job, arrays: tuple[View, ...], lse: tuple[View, ...], causal: bool, scales: common.Scales
) -> None:
    """Launch one persistent block per SM. `arrays` are q, k, v and out."""
    batch_size, head_count, query_count, head_dim = arrays[0].shape
    _, kv_head_count, key_count, _ = arrays[1].shape
    total_heads, group_size = batch_size * head_count, head_count // kv_head_count
    consumer_count, tile_n = _TILE_CONFIGS[head_dim]
    if query_count <= 64 or total_heads * cdiv(query_count, 64) <= job.device.sm_count:
        consumer_count = 1
    tile_m = 64 * consumer_count
    tiles_per_head = cdiv(query_count, tile_m)
    block_count = min(job.device.sm_count, total_heads * tiles_per_head)
    sizes = total_heads, head_count, group_size, tiles_per_head, key_count, 1
    params = TileSchedulerParams(*np.array(sizes, np.uint32))
    if causal:
        params = balance_causal_tiles(params, block_count, tile_m, tile_n, head_dim)
    maps = map(common.make_tensor_map, arrays, (tile_m, tile_n, tile_n, 64))
    kernel = make_forward_kernel(head_dim, consumer_count, tile_n, causal, bool(scales[0] > 0))
    args = *maps, lse, params, scales[0], tuple(map(common.as_words, arrays)), scales[1]
    job.launch(kernel, block_count, 128 * (consumer_count + 1), *args, programmatic=True)
