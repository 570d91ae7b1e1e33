"""NumPy's ufuncs and reductions, and `cmath`, with the result types that Numba selects."""

import cmath
import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from numba_hopper.errors import Invalid
from numba_hopper.sim import numba_internals
from numba_hopper.sim.core.errors import Uncompilable, Unmodelled
from numba_hopper.sim.core.numbers import (
    Complex128,
    KernelValue,
    NumberType,
    Undefined,
    get_dtype_number_type,
    get_number_type,
    to_runtime_number,
    unbox,
)
from numba_hopper.sim.core.operators import get_result_type
from numba_hopper.sim.cuda_api import functions
from numba_hopper.sim.memory.arrays import Array
from numba_hopper.sim.memory.elements import make_array


def _to_numpy(value: KernelValue) -> Any:
    return value if isinstance(value, np.generic) else get_number_type(value).dtype.type(unbox(value))


def _from_numpy(value: Any) -> KernelValue:
    return value if value.dtype.kind in "Mm" else get_dtype_number_type(value.dtype)(value.item())


def _apply_to_scalars(ufunc: np.ufunc, values: tuple[KernelValue, ...]) -> KernelValue:
    for value in values:
        if type(value) is Undefined:
            return value
    scalars = list(map(_to_numpy, values))
    if dtypes := numba_internals.find_ufunc_loop(ufunc, tuple(scalar.dtype for scalar in scalars)):
        scalars = [scalar.astype(dtype) for scalar, dtype in zip(scalars, dtypes, strict=True)]
    results = ufunc(*scalars)
    return tuple(map(_from_numpy, results)) if ufunc.nout > 1 else _from_numpy(results)


def _broadcast(value: KernelValue, extents: tuple[int, ...]) -> Callable[[tuple[int, ...]], KernelValue]:
    """Return a function from an index of an output with `extents` to the element of the input `value`."""
    if not isinstance(value, Array):
        return lambda index: value
    missing = len(extents) - value.ndim
    sizes = (1,) * missing + value.extents
    if missing < 0 or any(size not in (1, extent) for size, extent in zip(sizes, extents, strict=True)):
        raise Invalid(f"an input of shape {value.extents} cannot be broadcast to the output's, {extents}")
    strides = (
        stride * (size > 1) for size, stride in zip(sizes, (0,) * missing + value.byte_strides, strict=True)
    )
    return make_array(value.base_pointer, extents, tuple(strides)).__getitem__


@functools.cache
def get_ufunc(ufunc: np.ufunc) -> Callable[..., KernelValue]:
    """Return a ufunc for scalars, or for arrays with the output given, since a kernel cannot allocate one."""
    name = ufunc.__name__.replace("arc", "a")
    on_floats = functions.MATH[name] if name in functions.REAL_FUNCTIONS else None

    def compute(*values: KernelValue) -> KernelValue:
        if on_floats and all(getattr(value, "kind", None) == "f" or type(value) is float for value in values):
            return on_floats(*values)
        return _apply_to_scalars(ufunc, values)

    def call(*args: KernelValue) -> KernelValue:
        inputs, outputs = args[: ufunc.nin], args[ufunc.nin :]
        if not outputs:
            if any(isinstance(value, Array) for value in inputs):
                raise Uncompilable(
                    f"np.{ufunc.__name__} of an array would allocate its result; pass an output array last"
                )
            return compute(*inputs)
        getters = [_broadcast(value, outputs[0].extents) for value in inputs]
        for index in itertools.product(*map(range, outputs[0].extents)):
            results = compute(*(get(index) for get in getters))
            for output, result in zip(outputs, results if ufunc.nout > 1 else (results,), strict=True):
                output[index] = result
        return outputs[0] if ufunc.nout == 1 else outputs

    if on_floats or name in ("ceil", "floor", "trunc"):
        vars(call)["float_implementation"] = on_floats.float_implementation if on_floats else (ufunc, None)
    return functions.mark_pure(call)


def _iterate_elements(array: Array) -> Iterator[KernelValue]:
    return map(array.__getitem__, itertools.product(*map(range, array.extents)))


def _get_accumulator_type(element_type: NumberType) -> NumberType:
    return (
        element_type
        if element_type.kind in "fc"
        else get_result_type(operator.add, element_type, element_type)
    )


def _make_reduction(name: str) -> Callable[..., KernelValue]:
    function = getattr(np, name)

    def reduce(array: KernelValue, *args: object, **kwargs: object) -> KernelValue:
        if args or kwargs:
            raise Unmodelled(f"np.{name} with more than one argument")
        if not isinstance(array, Array):
            return _from_numpy(function(_to_numpy(array)))
        elements = _iterate_elements(array)
        if name in ("sum", "prod"):  # in order, as Numba does; NumPy sums pairwise
            first = _get_accumulator_type(array.dtype)(name == "prod")
            return functools.reduce(operator.add if name == "sum" else operator.mul, elements, first)
        values = np.array(list(map(_to_numpy, elements)), array.dtype.dtype)
        if not values.size and name.removeprefix("nan").removeprefix("arg") in ("min", "max"):
            raise Invalid(f"np.{name} takes at least one element, but the array is empty")
        return _from_numpy(np.asarray(function(values))[()])

    return reduce


_METHODS = ("all", "any", "argmax", "argmin", "max", "mean", "min", "prod", "std", "sum", "var")
_NAN_REDUCTIONS = ("nanmax", "nanmean", "nanmin", "nanprod", "nanstd", "nansum", "nanvar")
_REDUCTIONS = {name: _make_reduction(name) for name in _METHODS + _NAN_REDUCTIONS}
for _name in _METHODS:
    setattr(Array, _name, _REDUCTIONS[_name])

NUMPY: dict[Any, Callable[..., KernelValue]] = {
    **{getattr(np, name): function for name, function in _REDUCTIONS.items()},
    np.amax: _REDUCTIONS["max"],
    np.amin: _REDUCTIONS["min"],
    **{
        getattr(np, name): functions.mark_pure(lambda value, name=name: getattr(value, name))
        for name in ("imag", "ndim", "real", "shape", "size")
    },
    np.reshape: Array.reshape,
    np.ravel: Array.ravel,
    np.transpose: Array.transpose,
}


def _get_complex_type(value: KernelValue) -> Any:
    number_type = get_number_type(value)
    return number_type if number_type.kind == "c" else Complex128


def _make_complex_function(name: str) -> Callable[..., KernelValue]:
    function, fallback = getattr(cmath, name), getattr(np, f"arc{name[1:]}" if name[0] == "a" else name)

    def call(value: KernelValue, *base: KernelValue) -> KernelValue:
        if base:
            return call(value) / call(*base)
        try:
            return _get_complex_type(value)(function(unbox(value)))
        except (ArithmeticError, ValueError):
            return _get_complex_type(value)(complex(fallback(complex(unbox(value)))))

    return call


def _phase(value: KernelValue) -> KernelValue:
    return _get_complex_type(value).component(float(np.angle(unbox(value))))


def _rect(radius: KernelValue, angle: KernelValue) -> KernelValue:
    try:
        result = cmath.rect(unbox(radius), unbox(angle))
    except ValueError:  # an infinite angle
        result = complex(abs(unbox(radius)) if cmath.isinf(unbox(radius)) else cmath.nan, cmath.nan)
    return type(functions.BUILTINS["complex"](to_runtime_number(radius), angle))(result)


_COMPLEX_FUNCTIONS = ("acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "exp", "log", "log10")
CMATH: dict[str, Callable[..., KernelValue]] = {
    **{
        name: _make_complex_function(name)
        for name in (*_COMPLEX_FUNCTIONS, "sin", "sinh", "sqrt", "tan", "tanh")
    },
    **{name: functions.make_predicate(getattr(cmath, name)) for name in ("isfinite", "isinf", "isnan")},
    "phase": _phase,
    "polar": lambda value: (abs(_get_complex_type(value)(value)), _phase(value)),
    "rect": _rect,
}
for _function in CMATH.values():
    functions.mark_pure(_function)
