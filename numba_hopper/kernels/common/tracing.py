"""What the operations share under `torch.compile`, where their arguments are symbolic tensors."""

from numba_hopper.errors import LaunchError
from numba_hopper.kernels.common.aliases import UserArray


def make_empty_like(first: UserArray, *others: object) -> UserArray:
    """Return a row-major tensor with the shape and the type of an operator's first argument."""
    return first.new_empty(first.shape)


def copy_to_output(out: UserArray, result: UserArray) -> UserArray:
    """Return `result`, or `out` with its values. Both are tensors, or both are sequences of them."""
    if out is None:
        return result
    if isinstance(result, (list, tuple)):
        return [copy_to_output(*pair) for pair in zip(out, result, strict=True)]
    if out.shape != result.shape or out.dtype != result.dtype:
        raise LaunchError("out must have the shape and the type of the result")
    return out.copy_(result)
