"""`matmul` and `grouped_matmul` as torch operators, whose schemas have no functions and no mixed lists."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from numba_hopper.kernels.common.aliases import UserArray
from numba_hopper.kernels.gemm.fusion import get_python_function
from numba_hopper.kernels.gemm.schedule import Schedule
from numba_hopper.ops import TorchOperator, load_function, store_function

_MATMUL_SCHEMA = (
    "(Tensor a, Tensor b, ScalarType? dtype, bool tf32, str schedule, Tensor? scale_a, Tensor? scale_b, "
    "str? epilogue, Tensor?[] extra_arrays, Scalar[] extra_numbers) -> Tensor"
)
_GROUPED_SCHEMA = "(Tensor[] lhs, Tensor[] rhs, ScalarType? dtype, bool tf32, str schedule) -> Tensor[]"
_SCHEDULE_FIELDS = tuple(field.name for field in dataclasses.fields(Schedule))


def _make_empty_result(a: UserArray, b: UserArray, dtype: object, *options: object) -> UserArray:
    result = a.new_empty((a.float() @ b.float()).shape, dtype=dtype)  # the operands have no data
    return result.bfloat16() if result.element_size() == 1 else result


def _make_empty_results(lhs: list[UserArray], rhs: list[UserArray], *options: object) -> list[UserArray]:
    return [_make_empty_result(a, b, *options) for a, b in zip(lhs, rhs, strict=True)]


def _encode_schedule(schedule: Any) -> str:
    """Return a schedule's name, or its fields separated by spaces."""
    if schedule is None or isinstance(schedule, str):
        return schedule or ""
    return " ".join([f"{getattr(schedule, name)}" for name in _SCHEDULE_FIELDS])


@functools.cache
def _decode_schedule(encoded: str) -> Schedule | str | None:
    if " " not in encoded:
        return encoded or None
    keywords = {"True": True, "False": False, "None": None}
    values: list[Any] = [
        int(word) if word.isdigit() else keywords.get(word, word) for word in encoded.split()
    ]
    return Schedule(**dict(zip(_SCHEDULE_FIELDS, values, strict=True)))


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float))


class GemmOperators:
    """Converts between the arguments of the two functions and those of their operators."""

    def __init__(
        self, matmul: Callable[..., UserArray], grouped_matmul: Callable[..., list[UserArray]]
    ) -> None:
        def run_matmul(
            a: UserArray, b: UserArray, dtype: object, tf32: bool, schedule: str, *fusion: Any
        ) -> UserArray:
            scale_a, scale_b, epilogue, extra_arrays, extra_numbers = fusion
            numbers = iter(extra_numbers)
            return matmul(
                a,
                b,
                dtype=dtype,
                scale_a=scale_a,
                scale_b=scale_b,
                epilogue=epilogue and load_function(epilogue),
                extras=[next(numbers) if array is None else array for array in extra_arrays],
                tf32=tf32,
                schedule=_decode_schedule(schedule),
            )

        def run_grouped_matmul(
            lhs: list[UserArray], rhs: list[UserArray], dtype: object, tf32: bool, schedule: str
        ) -> list[UserArray]:
            return grouped_matmul(lhs, rhs, dtype=dtype, tf32=tf32, schedule=_decode_schedule(schedule))

        self._matmul = TorchOperator(
            "numba_hopper::matmul", _MATMUL_SCHEMA, run_matmul, fake=_make_empty_result
        )
        self._grouped_matmul = TorchOperator(
            "numba_hopper::grouped_matmul", _GROUPED_SCHEMA, run_grouped_matmul, fake=_make_empty_results
        )

    def call_matmul(
        self,
        a: UserArray,
        b: UserArray,
        dtype: object,
        scale_a: object,
        scale_b: object,
        epilogue: object,
        extras: Sequence[object],
        tf32: bool,
        schedule: object,
    ) -> UserArray:
        """Call the operator with the arguments of `matmul`."""
        scales = [
            a.new_empty(()).float().fill_(scale) if _is_number(scale) else scale
            for scale in (scale_a, scale_b)
        ]
        arrays = [None if _is_number(extra) else extra for extra in extras]
        numbers = [extra for extra in extras if _is_number(extra)]
        return self._matmul(
            a,
            b,
            dtype,
            tf32,
            _encode_schedule(schedule),
            *scales,
            None if epilogue is None else store_function(get_python_function(epilogue)),
            arrays,
            numbers,
        )

    def call_grouped_matmul(
        self, lhs: Sequence[UserArray], rhs: Sequence[UserArray], dtype: object, tf32: bool, schedule: object
    ) -> list[UserArray]:
        """Call the operator with the arguments of `grouped_matmul`."""
        return self._grouped_matmul(list(lhs), list(rhs), dtype, tf32, _encode_schedule(schedule))
