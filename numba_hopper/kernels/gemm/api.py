"""`matmul` and `grouped_matmul`: validating the arguments, and reducing them to 3-D problems."""

import inspect
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from numba_hopper import bfloat16, float8_e4m3fn, float8_e5m2, ops
from numba_hopper.errors import CompileError, Invalid, Line
from numba_hopper.kernels.common import validation
from numba_hopper.kernels.common.tracing import copy_to_output
from numba_hopper.kernels.gemm import float32, operands
from numba_hopper.kernels.gemm.fusion import ElementFunction, Fusion, Scale, get_python_function
from numba_hopper.kernels.gemm.planning import Problem, launch_problems
from numba_hopper.kernels.gemm.schedule import Schedule
from numba_hopper.kernels.gemm.torch_operators import GemmOperators
from numba_hopper.ops import Job, View, is_torch_tracing, operation

MAX_DIMENSION = 2**31 - 2**11  # an out-of-bounds tile still has 32-bit coordinates
_RESULT_TYPES = tuple(map(np.dtype, (bfloat16, np.float16, np.float32)))
_FP8_TYPES = tuple(map(np.dtype, (float8_e4m3fn, float8_e5m2)))


def matmul(
    a: Any,
    b: Any,
    *,
    out: Any = None,
    dtype: Any = None,
    scale_a: Any = None,
    scale_b: Any = None,
    epilogue: ElementFunction | None = None,
    extras: Sequence[Any] = (),
    tf32: bool = False,
    schedule: Schedule | str | None = None,
    stream: Any = None,
) -> Any:
    """Compute `a @ b` with `float32` accumulation. The result is bitwise reproducible.

    Any shapes and strides work, and leading axes broadcast as in NumPy. An operand that TMA or wgmma
    cannot read in place, such as one whose rows do not start on 16-byte boundaries, is repacked first.

    Args:
        a: M x K: a torch, CuPy, Numba or NumPy array of bf16, f16, `float32` or fp8.
        b: K x N, of the same type and on the same device. The two fp8 formats may be mixed.
        out: The M x N result. By default, a new array of `a`'s library.
        dtype: The type of the result: bf16, f16 or `float32`. By default that of the inputs, or bf16 for fp8.
        scale_a: Multiplies the result: a number, or a `float32` array of one element or of shape (M, 1).
        scale_b: The same, of one element or of shape (1, N).
        epilogue: A function `(value, row, column, *extras)` of kernel Python, which is given each scaled
            `float32` sum and returns what to store. Define it once: each new function is compiled.
        extras: Arrays and numbers for `epilogue`. A Python float is passed as `float32`.
        tf32: Truncate `float32` inputs to 10 fraction bits, which is about four times as fast.
        schedule: A `Schedule`, or a name for `Schedule.named`. By default it is chosen from the shapes.
        stream: By default, the current stream of the arrays' library.
    """
    if stream is None and is_torch_tracing():
        result = _TORCH_OPERATORS.call_matmul(a, b, dtype, scale_a, scale_b, epilogue, extras, tf32, schedule)
        return copy_to_output(out, result)
    try:
        return _plan_matmul(stream, a, b, out, dtype, scale_a, scale_b, epilogue, extras, tf32, schedule)
    except CompileError as error:
        if epilogue is None or not error.line or error.line.file != inspect.getfile(Fusion):
            raise
        code = get_python_function(epilogue).__code__
        raise CompileError(
            "nh.kernels.matmul: the epilogue must return one number, the value to store, on every path",
            Line(code.co_filename, code.co_firstlineno),
        ) from error


def grouped_matmul(
    lhs: Sequence[Any],
    rhs: Sequence[Any],
    *,
    out: Sequence[Any] | None = None,
    dtype: Any = None,
    tf32: bool = False,
    schedule: Schedule | str | None = None,
    stream: Any = None,
) -> list[Any]:
    """Compute `[a @ b for a, b in zip(lhs, rhs)]` for matrices of any sizes and one type.

    One launch computes up to 64 problems, or 32 in full `float32`. `out` is a list too. The other
    arguments are those of `matmul`.
    """
    if stream is None and is_torch_tracing():
        return copy_to_output(out, _TORCH_OPERATORS.call_grouped_matmul(lhs, rhs, dtype, tf32, schedule))
    return _plan_grouped_matmul(stream, lhs, rhs, out, dtype, tf32, schedule)


_TORCH_OPERATORS = GemmOperators(matmul, grouped_matmul)


@operation("nh.kernels.matmul")
def _plan_matmul(
    job: Job,
    a: View,
    b: View,
    out: View | None,
    dtype: Any,
    scale_a: Any,
    scale_b: Any,
    epilogue: Any,
    extras: Any,
    tf32: Any,
    schedule: Any,
) -> View:
    tf32, schedule = validation.check_bool("tf32", tf32), _check_schedule(schedule)
    a_matrix, b_matrix = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    if not (a.ndim and b.ndim) or a_matrix.shape[-1] != b_matrix.shape[-2]:
        raise Invalid(f"a is {a.shape} and b is {b.shape}, but they must be M x K and K x N")
    try:
        batch = np.broadcast_shapes(a_matrix.shape[:-2], b_matrix.shape[:-2])
    except ValueError:
        raise Invalid(f"a is {a.shape} and b is {b.shape}, whose leading axes do not broadcast") from None
    m, n = a_matrix.shape[-2], b_matrix.shape[-1]
    shape = (*batch, *[m] * (a.ndim > 1), *[n] * (b.ndim > 1))
    out = job.get_output(out, shape, _get_result_type("a", a, "b", b, dtype, out))
    scales = _check_scale("scale_a", scale_a, (m, 1)), _check_scale("scale_b", scale_b, (1, n))
    fusion = Fusion(*scales, epilogue, _check_extras(epilogue, extras))

    out_matrix = out[..., None] if b.ndim == 1 else out
    out_matrix = out_matrix[..., None, :] if a.ndim == 1 else out_matrix
    a_matrix, b_matrix = (each.broadcast_to((*batch, *each.shape[-2:])) for each in (a_matrix, b_matrix))
    if out.size:
        for problem in _flatten_batches(a_matrix, b_matrix, out_matrix):
            folded = _fold_batch_into_m(problem) if fusion.is_identity else problem  # it changes row indices
            launch_problems(job, [_prepare_operands(job, folded, tf32)], schedule, fusion)
    return out


@operation("nh.kernels.grouped_matmul")
def _plan_grouped_matmul(
    job: Job, lhs: Any, rhs: Any, out: Any, dtype: Any, tf32: Any, schedule: Any
) -> list[View]:
    tf32, schedule = validation.check_bool("tf32", tf32), _check_schedule(schedule)
    for name, items in (("lhs", lhs), ("rhs", rhs), ("out", lhs if out is None else out)):
        if not isinstance(items, list):
            raise Invalid(
                f"{name} must be a list or a tuple of matrices; for a batch in one array, use matmul"
            )
        if len(items) != len(lhs):
            raise Invalid(f"lhs has {len(lhs)} matrices, but {name} has {len(items)}")
    results, problems = [], []
    for i in range(len(lhs)):
        a, b = ops.get_view(f"lhs[{i}]", lhs[i]), ops.get_view(f"rhs[{i}]", rhs[i])
        if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
            raise Invalid(
                f"lhs[{i}] is {a.shape} and rhs[{i}] is {b.shape}, but they must be M x K and K x N"
            )
        if (a.dtype, b.dtype) != (lhs[0].dtype, rhs[0].dtype):
            raise Invalid(
                f"problem {i} holds {a.dtype} and {b.dtype}, but must match problem 0, with "
                f"{lhs[0].dtype} and {rhs[0].dtype}"
            )
        out_argument = out and out[i]
        result_type = _get_result_type(f"lhs[{i}]", a, f"rhs[{i}]", b, dtype, out_argument)
        results.append(job.get_output(out_argument, (a.shape[0], b.shape[1]), result_type))
        if results[-1].size:
            problems.append(Problem(a[None], b[None], results[-1][None]))
    if problems:
        launch_problems(job, [_prepare_operands(job, each, tf32) for each in problems], schedule, Fusion())
    return results


def _get_result_type(a_name: str, a: View, b_name: str, b: View, dtype: Any, out: Any) -> np.dtype[Any]:
    if not (
        (a.dtype == b.dtype and a.dtype in _RESULT_TYPES) or (a.dtype in _FP8_TYPES and b.dtype in _FP8_TYPES)
    ):
        raise Invalid(
            f"{a_name} is {a.dtype} and {b_name} is {b.dtype}, but both must be bfloat16, both float16, "
            "both float32 or both fp8"
        )
    if dtype is None:
        default = _RESULT_TYPES[0] if a.dtype in _FP8_TYPES else a.dtype
        if isinstance(out, View) and out.dtype != default and out.dtype in _RESULT_TYPES:
            raise Invalid(
                f"{out.name} is {out.dtype}, but the result is {default} by default; pass dtype= too"
            )
        return default
    name = getattr(dtype, "__name__", str(dtype).removeprefix("torch."))
    if name not in [each.name for each in _RESULT_TYPES]:
        raise Invalid(f"dtype is {name}, but must be bfloat16, float16 or float32")
    return np.dtype(name)


def _check_scale(name: str, scale: Any, shape: tuple[int, int]) -> Scale:
    if scale is None:
        return ()
    if not isinstance(scale, View):
        return (np.float32(validation.check_real(name, scale)),)
    if scale.dtype != np.float32 or (scale.size != 1 and scale.shape != shape):
        raise Invalid(
            f"{name} is {scale.dtype} of shape {scale.shape}, but must be float32, of one element "
            f"or of shape {shape}"
        )
    return 1, scale.reshape() if scale.size == 1 else scale.reshape(-1)


def _check_extras(epilogue: Any, extras: Any) -> tuple[Any, ...]:
    if not isinstance(extras, list):
        raise Invalid("extras must be a tuple; write extras=(array,)")
    if epilogue is None and extras:
        raise Invalid("there are extras, but no epilogue to pass them to")
    if epilogue is not None:
        if not inspect.isfunction(function := get_python_function(epilogue)):
            raise Invalid(f"epilogue is {epilogue!r}, but must be a function written with def or lambda")
        try:
            inspect.signature(function).bind(0.0, 0, 0, *extras)
        except TypeError:
            raise Invalid(
                f"epilogue must be a function of value, row, column and the {len(extras)} extras"
            ) from None
    for i, each in enumerate(extras):
        if not isinstance(each, View | int | float | np.integer | np.floating | np.bool_):
            type_name = "list or a tuple" if isinstance(each, list) else type(each).__name__
            raise Invalid(f"extras[{i}] is a {type_name}, but must be an array or a real number")
    return tuple(np.float32(each) if type(each) is float else each for each in extras)


def _flatten_batches(a: View, b: View, out: View) -> Iterator[Problem]:
    """Yield problems with one batch axis, as few as the strides allow."""
    batch_shape = out.shape[:-2]
    flat_a, flat_b, flat_out = (
        view.reshape(math.prod(batch_shape), *view.shape[-2:]) for view in (a, b, out)
    )
    if flat_a and flat_b and flat_out:
        yield Problem(flat_a, flat_b, flat_out)
    else:
        axis = int(np.argmin(batch_shape))
        for i in range(batch_shape[axis]):
            yield from _flatten_batches(*(view[(slice(None),) * axis + (i,)] for view in (a, b, out)))


def _fold_batch_into_m(problem: Problem) -> Problem:
    """Return a batch with a broadcast B as a single GEMM, if the strides allow."""
    batch_count, m, n, k = problem.shape
    a, out = problem.a.reshape(1, batch_count * m, k), problem.out.reshape(1, batch_count * m, n)
    if problem.b.strides[0] == 0 and a and out and batch_count * m <= MAX_DIMENSION:
        return Problem(a, problem.b[:1], out)
    return problem


def _prepare_operands(job: Job, problem: Problem, tf32: bool) -> Problem:
    """Return a problem with the same result, whose operands are non-empty and of a tensor core type."""
    a, b, out = problem.a, problem.b, problem.out
    needs_split = a.dtype == np.float32 and not tf32
    kernel_k = float32.get_split_length(a.shape[2]) if needs_split else a.shape[2]
    if max(*out.shape, kernel_k) > MAX_DIMENSION:
        raise Invalid(
            f"the operands are {a.shape} and {b.shape}, but no dimension may exceed {MAX_DIMENSION}, "
            "or a sixth of that for float32's K"
        )
    if not a.size:
        a, b = operands.make_zero_operands(job, a, b)
    if needs_split:
        return Problem(*float32.split_operands(job, a, b), out, float32_operands=(a, b))
    return Problem(a, b, out)


def _check_schedule(schedule: object) -> Schedule | None:
    return schedule if isinstance(schedule, Schedule | None) else Schedule.named(schedule)
