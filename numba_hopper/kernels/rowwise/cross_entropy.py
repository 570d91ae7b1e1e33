"""`cross_entropy`: one pass over each row, with no row cache, as only the target's logit is needed later."""

import math

import numpy as np
from numba import cuda

from numba_hopper import reduce
from numba_hopper.errors import Invalid
from numba_hopper.kernels.common import validation
from numba_hopper.kernels.common.aliases import Stream, UserArray
from numba_hopper.kernels.common.tracing import copy_to_output
from numba_hopper.kernels.rowwise import planning
from numba_hopper.kernels.rowwise.rows import RowBatch, RowOperand, enter_row_group
from numba_hopper.kernels.rowwise.softmax import make_normalizer
from numba_hopper.kernels.rowwise.vectors import from_float32, to_float32
from numba_hopper.ops import Job, TorchOperator, View, is_torch_tracing, operation


@cuda.jit(launch_bounds=(planning.MAX_THREADS, 2))
def cross_entropy_kernel(
    batch: RowBatch, logits: RowOperand, targets: RowOperand, out: RowOperand, ignore_index: int
) -> None:
    reducer, normalizer = reduce.cluster(), make_normalizer()
    group = enter_row_group(batch)
    row, target = group.get_row(logits, "-inf"), np.int64(group.get_pointer(targets)[0])
    target_logit = from_float32(np.float32(math.nan), row.dtype)
    if target != ignore_index and 0 <= target < batch.length:
        if group.rank == 0:
            target_logit = row[target]
        row.visit(group.get_slice(row), normalizer)
    maximum, total = normalizer.reduce_row(group, reducer)
    if group.rank == 0 and group.active:
        loss = maximum - to_float32(target_logit, row.dtype) + math.log(total)
        group.get_pointer(out)[0] = from_float32(
            np.float32(0) if target == ignore_index else loss, out.memory.dtype
        )


def cross_entropy(
    logits: UserArray,
    target: UserArray,
    *,
    ignore_index: int = -100,
    out: UserArray = None,
    stream: Stream = None,
) -> UserArray:
    """Compute the loss of each row, `-log(softmax(logits)[target])` over the last axis, in `float32`.

    Args:
        logits: An array of f32, f16 or bf16, with any shape and strides.
        target: An integer class index for each row. One that is out of range makes that row's loss NaN.
        ignore_index: Rows with this target are not read, and their loss is 0.
        out: The output array, of `float32` or of the type of `logits`. By default, a new array of the
            library and type of `logits`.
        stream: By default, the current stream of the arrays' library.
    """
    if stream is None and is_torch_tracing():
        return copy_to_output(
            out, _TORCH_OPERATOR(logits, target, ignore_index, logits.dtype if out is None else out.dtype)
        )
    return _cross_entropy(stream, logits, target, ignore_index, out)


def _make_empty_loss(logits: UserArray, target: UserArray, ignore_index: int, dtype: object) -> UserArray:
    return logits.new_empty(target.shape, dtype=dtype)


def _compute_loss(logits: UserArray, target: UserArray, ignore_index: int, dtype: object) -> UserArray:
    return cross_entropy(
        logits, target, ignore_index=ignore_index, out=_make_empty_loss(logits, target, ignore_index, dtype)
    )


_TORCH_OPERATOR = TorchOperator(
    "numba_hopper::cross_entropy",
    "(Tensor logits, Tensor target, SymInt ignore_index, ScalarType dtype) -> Tensor",
    _compute_loss,
    fake=_make_empty_loss,
)


@operation("nh.kernels.cross_entropy")
def _cross_entropy(job: Job, logits: View, target: View, ignore_index: object, out: View | None) -> View:
    planning.check_float_rows("logits", logits)
    if target.dtype.kind not in "iu" or target.shape != logits.shape[:-1]:
        raise Invalid(
            f"target is {target.dtype} of shape {target.shape}, but must be integers of shape "
            f"{logits.shape[:-1]}: a class for each row along the last axis of logits"
        )
    ignore_index = validation.check_integer("ignore_index", ignore_index, -(2**63), 2**63 - 1, "of 64 bits")
    if target.size and not logits.size:
        raise Invalid(f"logits has shape {logits.shape}, but needs at least one class")
    out = job.get_output(out, target.shape, np.float32 if out and out.dtype == np.float32 else logits.dtype)
    if out.size:
        batch, *operands = planning.flatten_rows(logits, target[..., None], out[..., None])
        config = planning.choose_config(job.device, batch, operands[0])
        config.launch(job, cross_entropy_kernel, batch, *operands, ignore_index)
    return out
