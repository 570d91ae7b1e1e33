"""Translating a kernel: replacing the objects that it refers to with their simulated equivalents.

A function keeps its line table, so tracebacks, debuggers and coverage tools see the user's source. Its
globals and closure are replaced: `cuda` by the simulated module, `np.float32` by `Float32`, and device
functions by their translations.
"""

import contextlib
import dataclasses
import enum
import functools
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, Literal

import numpy as np

from numba_hopper.errors import Invalid, Line
from numba_hopper.isa.declarations import Declaration
from numba_hopper.isa.tuples import rebuild_tuple
from numba_hopper.lang.functions import CompileTime, DeviceFunction, HostDeviceFunction
from numba_hopper.lang.records import Record, RecordClass
from numba_hopper.lang.references import get_names
from numba_hopper.sim import cuda_api, numba_internals
from numba_hopper.sim.core.errors import (
    DEBUG_FLAG,
    USER_BUILTINS,
    Uncompilable,
    UnmodelledStub,
    iterate_user_frames,
)
from numba_hopper.sim.core.numbers import NUMBER_TYPES, get_dtype_number_type
from numba_hopper.sim.core.threads import Launch
from numba_hopper.sim.cuda_api.cuda_module import CUDA
from numba_hopper.sim.frontend import cast_insertion
from numba_hopper.sim.frontend.instruction_calls import get_callable
from numba_hopper.sim.frontend.overloads import Overloads
from numba_hopper.sim.frontend.signatures import get_numba_element_type, wrap_with_conversions
from numba_hopper.sim.frontend.specialization import ResultInference, Specializer
from numba_hopper.sim.memory.arrays import Array, Pointer
from numba_hopper.sim.memory.buffers import Buffer
from numba_hopper.sim.memory.elements import get_element_type, make_array
from numba_hopper.sim.memory.global_memory import GlobalMemory
from numba_hopper.sim.models.operands import require_constant, to_host_value
from numba_hopper.sim.numba_internals import get_declared_signatures, get_jit_options
from numba_hopper.sim.sanitizer.accepted_races import AcceptedRaces
from numba_hopper.sim.sanitizer.symbolization import MemoryReference, RecordValue

USER_BUILTINS.update(cuda_api.BUILTINS)
_LIBRARY_BUILTINS = dict(USER_BUILTINS)
_EXTERNAL_PACKAGES = (
    "builtins",
    "cmath",
    "llvmlite",
    "math",
    "ml_dtypes",
    "numba",
    "numba_cuda_mlir",
    "numpy",
)
_SCALAR_CLASSES: tuple[type, ...] = (np.number, *(dtype.type for dtype in NUMBER_TYPES))

# How the compiler treats a function: "folded" is an `@nh.device_function`, "inlined" has `inline="always"`,
# and a "python_helper" is an undecorated function, such as a debugging aid.
type _Role = Literal["kernel", "non_inlined", "inlined", "folded", "python_helper"]


def _is_user_code(code: CodeType) -> bool:
    line, outermost = Line(code.co_filename, 0), Line(__file__, 0)
    return Line.find_user_line((line, outermost)) is line


def _reject_aliased_shared_memory(helper: Callable[..., Any], code: CodeType) -> Callable[..., Any]:
    """Wrap a non-inlined device function, whose callers would all get the shared memory that it returns."""
    callers = set()

    @functools.wraps(helper)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = helper(*args, **kwargs)
        for item in result if isinstance(result, tuple) else (result,):
            if isinstance(item, MemoryReference) and item.buffer.block and item.buffer.origin[0] is code:
                callers.add(
                    tuple(
                        (id(frame.f_code), frame.f_lasti) for frame in iterate_user_frames(sys._getframe(1))
                    )
                )
        if len(callers) > 1:
            raise Uncompilable(
                f"{code.co_name} returns shared memory and is called twice, but all calls of a plain "
                "device function get the same memory; make it an @nh.device_function"
            )
        return result

    return call


class _Namespace:
    """A module, a class or a constant object, whose attributes are translated as they are used."""

    def __init__(self, wrapped: Any, translate: "Translator") -> None:
        self.__wrapped__ = wrapped
        self._translate = translate

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = self.__dict__[name] = self._translate(getattr(self.__wrapped__, name))
        return value

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def _is_module(value: Any) -> bool:
    if isinstance(value, _Namespace):
        return isinstance(value.__wrapped__, ModuleType)
    return value is CUDA or type(value) is SimpleNamespace


class _Record(RecordValue):
    _original: RecordClass
    _fields: tuple[str, ...]
    _translate: "Translator"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if kwargs or len(args) != len(self._fields):
            bound = self._original.signature.bind(*args, **kwargs).arguments
            parameters = self._original.signature.parameters
            args = tuple(
                bound[name] if name in bound else self._translate(parameters[name].default)
                for name in self._fields
            )
        self.__dict__.update(zip(self._fields, args, strict=False))

    def __setattr__(self, name: str, value: object) -> None:
        raise Uncompilable(
            f"a {type(self).__name__} cannot change; keep state in a field made by registers()"
        )


class Translator:
    """Maps the objects that a kernel refers to onto their simulated equivalents, and caches the results."""

    def __init__(self) -> None:
        self.is_reusable = True
        self.has_debug_function = False
        self._launch: Any = None
        self._codes: list[CodeType] = []
        self._kernel: FunctionType | None = None
        self._kernel_specializer: Specializer | None = None
        self._non_inlined_code_ids: set[int] = set()
        self._translations: dict[int, tuple[Any, Any]] = {}
        self._constants: dict[object, _Namespace] = {}

    def attach(self, launch: Launch) -> None:
        """Prepare for `launch`."""
        self._launch = weakref.proxy(launch)
        launch.non_inlined_code_ids = self._non_inlined_code_ids
        for code in self._codes:
            launch.get_state(AcceptedRaces).scan_comments(code)

    def translate_kernel(self, kernel: Any) -> FunctionType:
        """Return the function that each thread runs."""
        function = getattr(kernel, "py_func", kernel)
        if not isinstance(function, FunctionType):
            raise Invalid(f"kernel is {kernel!r}, but must be a @cuda.jit function")
        if self._kernel is None:
            self._kernel = self._clone(function, None, "kernel", get_jit_options(kernel))
            self._kernel_specializer = Specializer(self._kernel, False, _is_module)
        return self._kernel

    def specialize_kernel(self, kernel: FunctionType, args: Sequence[Any]) -> FunctionType:
        """Return the specialization of a translated kernel for `args`."""
        if self._kernel_specializer and _is_user_code(kernel.__code__):
            return self._kernel_specializer.specialize(args, {}).function
        return kernel

    def __call__(self, value: Any) -> Any:
        if value is None or type(value) in (int, float, complex, bool, str, slice):
            return value
        if id(value) not in self._translations:
            self._translations[id(value)] = value, self._translate(value)
        return self._translations[id(value)][1]

    def _translate(self, value: Any) -> Any:
        if (replacement := cuda_api.get_replacement(value)) is not None:
            return replacement
        if isinstance(value, DeviceFunction):
            return self._clone(value.function, value, "folded")
        if isinstance(value, CompileTime):
            return self._translate_compile_time(value)
        if isinstance(value, Declaration):
            return get_callable(value)
        if isinstance(value, RecordClass):
            return self._translate_record_class(value)
        if isinstance(value, ModuleType):
            return _Namespace(value, self)
        if isinstance(value, tuple):
            return rebuild_tuple(value, map(self, value))
        if isinstance(value, np.ndarray | np.generic | np.dtype):
            return self._translate_numpy(value)
        if type(value).__name__ == "FakeCUDAArray":
            return self._map_device_array(value._ary)
        if isinstance(value, enum.Enum):
            return value
        if isinstance(getattr(value, "py_func", None), FunctionType):
            return self._translate_dispatcher(value)
        return self._translate_object(value)

    def _translate_dispatcher(self, value: Any) -> Callable[..., Any]:
        if get_jit_options(value).get("inline") in (True, "always"):
            return self._clone(value.py_func, value, "inlined", get_jit_options(value))
        helper = self._clone(value.py_func, value, "non_inlined", get_jit_options(value))
        signatures = get_declared_signatures(value)
        return wrap_with_conversions(helper, signatures) if signatures else helper

    def _translate_overloaded(self, function: Any, templates: list[type]) -> Any:
        if all(map(numba_internals.is_register_jitable_template, templates)):
            return self._clone(function, function, "non_inlined")
        name = getattr(function, "__name__", str(function))
        return Overloads(name, templates, lambda each: self._clone(each, None, "non_inlined")).dispatcher

    def _translate_object(self, value: Any) -> Any:
        if isinstance(value, type) and issubclass(value, _SCALAR_CLASSES):
            with contextlib.suppress(TypeError, Invalid):  # for an abstract or an unsupported type
                return get_dtype_number_type(np.dtype(value))
        if dataclasses.is_dataclass(value) and not isinstance(value, type) and isinstance(value, Hashable):
            return self._constants.setdefault(value, _Namespace(value, self))
        if numba_internals.is_numba_type(value) and (element_type := get_numba_element_type(value)):
            return element_type
        if callable(value) and (templates := numba_internals.get_overload_templates(value)):
            return self._translate_overloaded(value, templates)
        module = getattr(value, "__module__", None) or type(value).__module__
        if isinstance(value, type) and issubclass(value, tuple | BaseException | enum.Enum):
            return value
        if type(value).__name__ == "_Intrinsic":
            return UnmodelledStub(f"{value.__name__}, which is an @intrinsic")
        is_external = module.partition(".")[0] in _EXTERNAL_PACKAGES and ".tests." not in module
        if is_external and callable(value):
            return UnmodelledStub(f"{module}.{getattr(value, '__name__', value)}")
        if isinstance(value, FunctionType):
            return self._clone(value, value, "python_helper")
        return _Namespace(value, self) if isinstance(value, type) else value

    def _translate_numpy(self, value: Any) -> Any:
        try:
            element_type = get_element_type(value if isinstance(value, np.dtype) else value.dtype)
        except Invalid:
            return UnmodelledStub(f"values of type {getattr(value, 'dtype', value)}")
        if isinstance(value, np.dtype):
            return element_type
        if isinstance(value, np.int64 | np.float64 | np.complex128 | np.bool_):
            return value.item()
        buffer = Buffer(value.tobytes(), 0, "a captured array")
        array = make_array(Pointer(buffer, 0, element_type, "generic"), value.shape)
        return array[()] if isinstance(value, np.generic) else array

    def _map_device_array(self, array: np.ndarray[Any, Any]) -> Array:
        """Return a simulated device array that is a global. Numba captures its address, not its contents."""
        self.is_reusable = False
        return self._launch.get_state(GlobalMemory).map_array("a captured device array", array)

    def _clone(
        self, function: Any, source: object, role: _Role, options: dict[str, Any] | None = None
    ) -> Any:
        """Copy `function` with translated globals and closure, and cache the result under `source`."""
        code, old_cells = function.__code__, function.__closure__ or ()
        self._codes.append(code)
        if self._launch is not None:
            self._launch.get_state(AcceptedRaces).scan_comments(code)
        # Among library functions, only pure arithmetic such as `nh.cdiv` has its result type inferred.
        is_typed = (_is_user_code(code) or isinstance(source, HostDeviceFunction)) and role != "python_helper"
        is_reported = _is_user_code(code) and not str(function.__module__).endswith("cuda.random")
        scope = USER_BUILTINS if is_reported or role == "kernel" else _LIBRARY_BUILTINS
        code = cast_insertion.insert_casts(code, code.co_filename, role != "kernel") if is_typed else code
        names = {**function.__globals__, **cast_insertion.make_identity_casts(code), "__builtins__": scope}
        if options and options.get("debug"):
            names[DEBUG_FLAG] = self.has_debug_function = True
        cells = tuple(CellType() for _ in old_cells)
        clone = FunctionType(code, names, function.__name__, None, cells)
        result: Any = clone
        if is_typed and role != "kernel":
            result = Specializer(clone, role == "folded", _is_module).make_dispatcher()
        elif role == "folded":
            vars(clone)["infer_result"] = ResultInference(clone)
        if role == "non_inlined":
            self._non_inlined_code_ids.add(id(code))
            result = _reject_aliased_shared_memory(result, code) if "array" in code.co_names else result
        if source is not None:
            self._translations[id(source)] = source, result  # before its globals, which may lead back to it
        clone.__defaults__ = function.__defaults__ and tuple(map(self, function.__defaults__))
        clone.__kwdefaults__ = {name: self(value) for name, value in (function.__kwdefaults__ or {}).items()}
        for name in get_names(code) & function.__globals__.keys():
            if name.isidentifier():  # the others are pytest's, from a rewritten `assert`
                names[name] = self(function.__globals__[name])
        for cell, old in zip(cells, old_cells, strict=True):
            if old != CellType():
                cell.cell_contents = self(old.cell_contents)
        return result

    def _translate_compile_time(self, declaration: CompileTime) -> Callable[..., Any]:
        @functools.lru_cache(maxsize=None, typed=True)
        def call(*args: Any, **kwargs: Any) -> Any:
            for value in (*args, *kwargs.values()):
                require_constant("an argument", value)
            named = {name: to_host_value(value) for name, value in kwargs.items()}
            try:
                return self(declaration(*to_host_value(args), **named))
            except Invalid as error:
                raise Uncompilable(str(error)) from None

        call.is_compile_time = True  # type: ignore[attr-defined]
        return call

    def _translate_record_class(self, original: RecordClass) -> type:
        if original is Record:
            return _Record
        bases = tuple(self(base) for base in original.__bases__)
        members = {"_original": original, "_fields": tuple(original.signature.parameters), "_translate": self}
        translated = type(original.__name__, bases, members)
        self._translations[id(original)] = original, translated
        for name, member in vars(original).items():
            if isinstance(member, property):
                setattr(translated, name, property(self(member.fget)))
            elif isinstance(member, DeviceFunction) or not (name.startswith("__") or name == "signature"):
                setattr(translated, name, self(member))
        return translated


CUDA.translate = Translator()


def get_translator(launch: Launch, args: Sequence[object]) -> Translator:
    """Return the translator for a launch on the host values `args`.

    Numba reads a kernel's globals when it first compiles it for some argument types, so a `@cuda.jit`
    function keeps a translator for each tuple of types.
    """
    kernel = launch.config.kernel
    translators = (
        vars(kernel).setdefault("_numba_hopper_translators", _TranslatorCache())
        if hasattr(kernel, "py_func")
        else {}
    )
    key = kernel.py_func.__code__ if hasattr(kernel, "py_func") else None, _get_type_key(tuple(args))
    if key not in translators or not translators[key].is_reusable:
        translators[key] = Translator()
    translators[key].attach(launch)
    return translators[key]


class _TranslatorCache(dict[object, Translator]):
    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # a pickled kernel is compiled again


def _get_type_key(arg: object) -> object:
    if isinstance(arg, tuple):
        return type(arg), *map(_get_type_key, arg)
    if isinstance(arg, np.ndarray):
        return arg.dtype, arg.ndim, arg.flags.c_contiguous or (arg.flags.f_contiguous and "F")
    return getattr(arg, "dtype", None) if isinstance(arg, np.generic) else type(arg)
