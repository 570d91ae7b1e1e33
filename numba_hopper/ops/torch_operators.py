"""Registers functions on arrays with `torch.library`, for autograd and `torch.compile`."""

import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from numba_hopper.runtime.arrays import Array, torch_interop

_lock = threading.Lock()
_operators: dict[str, "TorchOperator"] = {}
_functions: dict[str, Callable[..., Any]] = {}


def is_torch_tracing() -> bool:
    """Whether `torch.compile` is tracing the caller. It does not import torch."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


class TorchOperator:
    """A function on arrays as a custom operator of torch. It is registered when it is first needed.

    A call goes through torch's dispatcher only under `torch.compile`, or if it needs a gradient. Otherwise
    it calls `function` directly, so arrays of other libraries work too.

    Args:
        name: `"namespace::name"`.
        schema: The parameters and results, as in `"(Tensor x, float eps) -> (Tensor, Tensor)"`.
        function: Computes the results. They must be new arrays, and it must not write its arguments.
        fake: Takes the same arguments, and returns empty tensors like the results, as with `x.new_empty`.
            Its sizes can be symbolic.
        backward: `backward(inputs, output, *output_gradients)` returns a gradient or None for each input.
            Under `torch.compile` it is traced, so it launches kernels only through other `TorchOperator`s.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        function: Callable[..., Any],
        *,
        fake: Callable[..., Any],
        backward: Callable[..., Sequence[Array | None]] | None = None,
    ) -> None:
        self.name, self._schema = name, schema
        self._function, self._fake, self._backward = function, fake, backward
        self._namespace, _, self._operator_name = name.partition("::")
        self._definition: Any = None
        _operators[name] = self

    def __call__(self, *args: Any) -> Any:
        """Call the operator, with positional arguments."""
        torch = sys.modules.get("torch")
        if torch is None:
            return self._function(*args)
        if torch.compiler.is_dynamo_compiling():
            _register_by_name(self.name)
            return getattr(getattr(torch.ops, self._namespace), self._operator_name).default(*args)
        if torch_interop.needs_dispatcher(args):
            return self.register()(*args)
        return self._function(*args)

    def register(self) -> Any:
        """Register it with torch, which must be imported, and return its `torch.ops` overload."""
        torch = sys.modules["torch"]
        with _lock:
            if self._definition is None:
                definition = torch.library.custom_op(
                    self.name, self._function, mutates_args=(), schema=self._schema
                )
                definition.register_fake(self._fake)
                if self._backward:
                    definition.register_autograd(self._run_backward, setup_context=_save_for_backward)
                self._definition = definition
        return getattr(getattr(torch.ops, self._namespace), self._operator_name).default

    def _run_backward(self, context: Any, *output_gradients: Array) -> tuple[Array | None, ...]:
        assert self._backward is not None
        saved = iter(context.saved_tensors)
        inputs, output = _map_tensors(context.structure, _SavedTensor, lambda placeholder: next(saved))
        return tuple(self._backward(inputs, output, *output_gradients))


class _SavedTensor:
    """The position of a tensor that autograd holds, so that it checks the tensor's version."""


def _map_tensors(value: Any, leaf_class: type, replace: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_map_tensors(item, leaf_class, replace) for item in value)
    return replace(value) if isinstance(value, leaf_class) else value


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    tensors: list[Array] = []

    def save(tensor: Array) -> _SavedTensor:
        tensors.append(tensor)
        return _SavedTensor()

    ctx.structure = _map_tensors((inputs, output), sys.modules["torch"].Tensor, save)
    ctx.save_for_backward(*tensors)


@torch_interop.run_at_trace_time
def _register_by_name(name: str) -> bool:
    _operators[name].register()
    return True


def register_torch_operators() -> None:
    """Register every `TorchOperator` that is defined, so that `torch.ops` has it. Import torch first."""
    for operator in list(_operators.values()):
        operator.register()


def store_function(function: Any) -> str:
    """Return a key that stands for a Python function in an operator's arguments, within this process.

    The function is kept alive. `torch.compile` traces the caller again for another function.
    """
    _assign_key(function)
    return function.numba_hopper_key  # torch.compile guards on an attribute, but not on the identity


@torch_interop.run_at_trace_time
def _assign_key(function: Any) -> bool:
    function.numba_hopper_key = f"{function.__qualname__}@{id(function):x}"
    _functions[function.numba_hopper_key] = function
    return True


def load_function(key: str) -> Callable[..., Any]:
    """Return the function for which `store_function` gave `key`."""
    return _functions[key]
