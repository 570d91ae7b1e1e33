"""Every private name of Numba that the simulator uses, and its patch of Numba's own simulator.

tests/sim/test_numba_internals.py checks each assumption, so run it first after upgrading Numba.
"""

import functools
import importlib
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import numpy as np
from numba import cuda
from numba.core import ir as ir
from numba.core import sigutils
from numba.core.compiler import run_frontend
from numba.core.errors import NumbaError, UnsupportedBytecodeError
from numba.core.typing import Signature
from numba.np import numpy_support

type FunctionIR = Any  # numba.core.ir.FunctionIR
type NumbaSignature = Any
type NumbaType = Any

_LABEL_OFFSET = 2  # Numba labels a basic block with its bytecode offset plus this
_NUMBA_PACKAGES = ("numba.", "numba_cuda_mlir.")
_GPU_TARGETS = ("cuda", "gpu", "generic")
_TEMPLATE_REGISTRIES = (
    ("numba.cuda.typing.templates", "builtin_registry"),
    ("numba.core.typing.templates", "builtin_registry"),
    ("numba_cuda_mlir.numba_cuda.typing.templates", "builtin_registry"),
    ("numba_cuda_mlir.extending", "typing_registry"),
)
_COMPILER_ONLY_OPTIONS = ("launch_bounds", "max_registers", "lineinfo", "forceinline", "lto", "extensions")


def get_jit_options(dispatcher: object) -> dict[str, Any]:
    """Return the options that were passed to `cuda.jit`."""
    return getattr(
        dispatcher, "targetoptions", {"debug": True} if getattr(dispatcher, "_debug", False) else {}
    )


def get_declared_signatures(dispatcher: Any) -> list[NumbaSignature]:
    """Return the signatures that were passed to `cuda.jit`; a lazily compiled function has none."""
    if getattr(dispatcher, "_can_compile", True):
        return []
    return vars(dispatcher).get("nopython_signatures") or [
        overload.signature for overload in dispatcher.overloads.values()
    ]


def is_numba_type(value: object) -> bool:
    """Return whether `value` is a type object of Numba or of numba-cuda, which has its own copies."""
    module = getattr(value, "__module__", None) or type(value).__module__
    return module.startswith(_NUMBA_PACKAGES) and (".types" in module or ".type_defs" in module)


def get_dtype_name(numba_type: NumbaType) -> str:
    """Return the name of a Numba type, spelled as NumPy and ml_dtypes spell it."""
    name = getattr(numba_type, "name", "")
    return "bfloat16" if name == "__nv_bfloat16" else name


def get_numpy_dtype(numba_type: NumbaType) -> np.dtype[Any] | None:
    """Return the dtype of a Numba scalar or record type, or None for any other type."""
    if type(numba_type).__name__ == "Record":
        return numba_type.dtype
    if type(numba_type).__name__ in ("CharSeq", "UnicodeCharSeq"):
        return np.dtype(f"{'S' if type(numba_type).__name__ == 'CharSeq' else 'U'}{numba_type.count}")
    name = get_dtype_name(numba_type)
    is_scalar = isinstance(name, str) and re.fullmatch(r"bool|[a-z]+\d+(\[\w+\])?", name)
    return np.dtype(name) if is_scalar and name.partition("[")[0] in np.sctypeDict else None


def get_libdevice_signature(name: str) -> tuple[list[str], list[str]]:
    """Return the type names of a libdevice function's arguments, and of its results. Raises `KeyError`."""
    from numba.cuda.libdevicefuncs import functions

    result, parameters = functions[f"__nv_{name}"]
    outputs = [result.name] * (result.name != "none") + [each.ty.name for each in parameters if each.is_ptr]
    return [each.ty.name for each in parameters if not each.is_ptr], outputs


@functools.cache
def find_ufunc_loop(ufunc: np.ufunc, dtypes: tuple[np.dtype[Any], ...]) -> list[np.dtype[Any]] | None:
    """Return the input types of the loop that Numba selects, or None to let NumPy select it."""
    if any(dtype.kind not in "biufc" or dtype == np.float16 for dtype in dtypes):
        return None
    loop = numpy_support.ufunc_find_matching_loop(ufunc, tuple(map(numpy_support.from_dtype, dtypes)))
    return loop and list(map(numpy_support.as_dtype, loop.inputs))


def get_overload_templates(function: object) -> list[type]:
    """Return the templates that a user's `@overload` or `@register_jitable` registered for a GPU.

    Those for the most specific target come first.
    """
    registries = (getattr(sys.modules.get(module), name, None) for module, name in _TEMPLATE_REGISTRIES)
    registered = (pair for registry in registries if registry for pair in registry.globals)
    templates = [
        template
        for value, numba_type in registered
        if value is function
        for template in getattr(numba_type, "templates", ())
        if _is_user_overload(template) and _get_target(template) in _GPU_TARGETS
    ]
    return sorted(templates, key=lambda template: _GPU_TARGETS.index(_get_target(template)))


def _get_target(template: type) -> str:
    return getattr(template, "metadata", {}).get("target", "generic")


def _is_user_overload(template: Any) -> bool:
    if not hasattr(template, "_overload_func"):
        return False
    module = template._overload_func.__module__ or ""
    is_numbas = module.startswith(_NUMBA_PACKAGES) and ".tests." not in module
    return not is_numbas or is_register_jitable_template(template)


def get_overload_argument_types(template: Any, examples: list[object]) -> list[tuple[NumbaType, ...]]:
    """Return the types of `examples` without and with literals, in the order in which Numba tries them."""
    package = template.__mro__[1].__module__.rpartition(".typing")[0] or "numba.core"
    if package == "numba.core" and template.__mro__[1].__module__.startswith("numba_cuda_mlir"):
        package = "numba_cuda_mlir.numba_cuda"
    typeof = importlib.import_module(f"{package}.typing.typeof").typeof
    types = importlib.import_module(f"{package}.types")
    plain = tuple(types.pyobject if isinstance(each, FunctionType) else typeof(each) for each in examples)
    literal = tuple(
        types.literal(example) if type(example) in (int, bool, str) else numba_type
        for example, numba_type in zip(examples, plain, strict=True)
    )
    return [literal, plain] if getattr(template, "prefer_literal", False) else [plain, literal]


def call_overload(template: Any, args: tuple[NumbaType, ...], kwargs: dict[str, NumbaType]) -> Any:
    """Return the implementation that a template's typing function gives for these types, or None."""
    try:
        result = template._overload_func(*args, **kwargs)
    except Exception as error:
        if isinstance(error, TypeError) or any(base.__name__ == "NumbaError" for base in type(error).__mro__):
            return None
        raise
    return result[1] if isinstance(result, tuple) else result


def is_register_jitable_template(template: type) -> bool:
    """Return whether a template compiles the function's own body, as `@register_jitable` does."""
    return getattr(template, "_overload_func", template).__name__ == "ov_wrap"


def build_untyped_ir(function: FunctionType) -> FunctionIR | None:
    """Return Numba's IR before type inference, with `del` statements; None if Numba rejects the bytecode."""
    try:
        return run_frontend(function, emit_dels=True)
    except (NumbaError, UnsupportedBytecodeError):
        return None


def count_returns(function_ir: FunctionIR) -> int:
    """Return the number of basic blocks that end in a return."""
    return sum(isinstance(block.terminator, ir.Return) for block in function_ir.blocks.values())


def find_join_points(function_ir: FunctionIR) -> Iterator[tuple[int, str | None]]:
    """Yield the bytecode offset and the variable of each phi node. None means the top of the stack."""
    lifetime = function_ir.variable_lifetime
    frontiers, setters = lifetime.cfg.dominance_frontier(), defaultdict(set)
    for label, block in function_ir.blocks.items():
        for statement in block.find_insts(ir.Assign):
            setters[statement.target.name].add(label)
    for name in sorted(name for name, labels in setters.items() if len(labels) > 1):
        worklist, join_labels = list(setters[name]), set[int]()
        while worklist:
            worklist += (new := frontiers[worklist.pop()] - join_labels)
            join_labels |= new
        variable = None if name.startswith("$") else name.partition(".")[0]
        yield from (
            (label - _LABEL_OFFSET, variable) for label in join_labels if name in lifetime.livemap[label]
        )


def find_possibly_undefined(function_ir: FunctionIR) -> Iterator[str]:
    """Yield the variables that some path reads before assigning them."""
    lifetime = function_ir.variable_lifetime
    for label, live in lifetime.livemap.items():
        for before, _ in lifetime.cfg.predecessors(label):
            yield from live - lifetime.livemap[before] - lifetime.usedefs.defmap[before]


def parse_signature(signature: Any, return_type: NumbaType = None) -> NumbaSignature:
    """Return a signature that is given as a string, as a tuple of argument types or as itself."""
    if isinstance(signature, str):
        signature, return_type = sigutils.normalize_signature(signature)
    return Signature(return_type, signature, None) if isinstance(signature, tuple) else signature


def recompile_signatures(dispatcher: Any) -> None:
    """Discard a dispatcher's overloads, and compile their signatures as `cuda.jit` does."""
    signatures = [overload.signature for overload in dispatcher.overloads.values()]
    state = dispatcher._can_compile, getattr(dispatcher, "_specialized", False)
    dispatcher.overloads.clear()
    dispatcher._can_compile, dispatcher._specialized = True, False
    for signature in signatures:
        if get_jit_options(dispatcher).get("device"):
            dispatcher.compile_device(signature.args, signature.return_type)
        else:
            dispatcher.compile(signature.args)
    dispatcher._can_compile, dispatcher._specialized = state


def _parse_signatures(first_argument: Any) -> list[NumbaSignature]:
    """Return the signatures in the first argument of `cuda.jit`, as a real dispatcher stores them."""
    if first_argument is None or isinstance(first_argument, FunctionType):
        return []
    return list(
        map(parse_signature, first_argument if isinstance(first_argument, list) else [first_argument])
    )


def patch_numba_simulator(
    should_redirect: Callable[[Any, tuple[Any, ...]], bool], simulate: Callable[[Any], Any]
) -> None:
    """Under `NUMBA_ENABLE_CUDASIM=1`, send a launch to `simulate(kernel)` if `should_redirect(kernel, args)`.

    Also make that mode's `cuda.jit` accept the compiler's options, and keep them as a real dispatcher does.
    """
    original_jit, kernel_class = cuda.jit, type(cuda.jit(lambda: None))
    original_call, original_forall = kernel_class.__call__, kernel_class.forall
    unsupported = set(_COMPILER_ONLY_OPTIONS) - inspect.signature(original_jit).parameters.keys()

    @functools.wraps(original_jit)
    def jit(*args: Any, **options: Any) -> Any:
        def attach_options(result: Any) -> Any:
            if not isinstance(result, kernel_class):  # a decorator
                return lambda function: attach_options(result(function))
            result.targetoptions = options
            result.nopython_signatures = _parse_signatures(args[0] if args else options.get("func_or_sig"))
            result._can_compile = not result.nopython_signatures
            return result

        supported = {name: value for name, value in options.items() if name not in unsupported}
        return attach_options(original_jit(*args, **supported))

    @functools.wraps(original_call)
    def call(kernel: Any, *args: Any) -> Any:
        is_launch = kernel.grid_dim is not None and not kernel._device
        if is_launch and should_redirect(kernel, args):
            return simulate(kernel)[kernel.grid_dim, kernel.block_dim, 0, kernel.dynshared_size](*args)
        return original_call(kernel, *args)

    @functools.wraps(original_forall)
    def forall(kernel: Any, *args: Any, **options: Any) -> Any:
        if should_redirect(kernel, ()):  # Numba's `forall` launches one block per thread
            return simulate(kernel).forall(*args, **options)
        return original_forall(kernel, *args, **options)

    cuda.jit, kernel_class.__call__, kernel_class.forall = jit, call, forall
