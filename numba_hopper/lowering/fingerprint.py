"""Hashing everything that the compiler reads of a kernel: code objects and values, as they are in memory.

Code in this library, Numba, NumPy and the pure parts of the standard library is identified by name, because
a cache key also has their versions. All other code is hashed, with every value that it can reach. A value
whose effect on a kernel cannot be determined raises `Uncacheable`.
"""

import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import sys
import weakref
from collections.abc import Iterable
from types import (
    BuiltinFunctionType,
    CodeType,
    EllipsisType,
    FunctionType,
    MethodType,
    ModuleType,
    NoneType,
    NotImplementedType,
    SimpleNamespace,
)

import numpy as np
from numba.cuda import types

from numba_hopper.isa.declarations import Declaration, Instruction
from numba_hopper.lang import references
from numba_hopper.lang.records import is_const
from numba_hopper.lowering.numba_internals import (
    Dispatcher,
    get_overload_functions,
    has_overload,
)

_VERSIONED_PACKAGES = {
    *("numba_hopper", "numba", "llvmlite", "numpy", "ml_dtypes"),
    *("abc", "bisect", "builtins", "cmath", "collections", "contextlib", "dataclasses", "enum", "fractions"),
    *("functools", "itertools", "math", "operator", "re", "string", "struct", "textwrap", "types", "typing"),
}
# The functions of those packages whose results depend on more than their arguments.
_IMPURE_FUNCTIONS = {
    "builtins": {"__import__", "eval", "exec", "globals", "hash", "id", "input", "open"},
    "numpy": {"fromfile", "fromregex", "genfromtxt", "load", "loadtxt", "memmap"},
}
_IMPURE_MODULES = ("numpy.random", "numpy.lib.format")
_SCALAR_TYPES = (NoneType, EllipsisType, NotImplementedType, bool, int, float, complex, str, bytes, range)
_FIELD_ACCESSOR_TYPES = ("getset_descriptor", "member_descriptor", "_tuplegetter")
_IGNORED_CLASS_ATTRIBUTES = {
    *("__annotate__", "__annotate_func__", "__annotations__", "__annotations_cache__", "__doc__"),
    *("__dataclass_fields__", "__dataclass_params__", "__firstlineno__", "__module__", "__slotnames__"),
    *("__orig_bases__", "__parameters__", "__type_params__", "__classdictcell__", "_abc_impl"),
}

_first_extension_fingerprints: dict[FunctionType, str] = {}


class Uncacheable(Exception):
    """A kernel depends on something that cannot be hashed. The message says what."""


def _is_versioned(module_name: str, attribute: str = "") -> bool:
    """Whether a module's code is known from a version number. Raises `Uncacheable` if it is impure."""
    package = module_name.partition(".")[0].lstrip("_")
    if attribute in _IMPURE_FUNCTIONS.get(package, ()) or module_name.startswith(_IMPURE_MODULES):
        raise Uncacheable(f"{module_name}.{attribute} reads state outside its arguments")
    return package in _VERSIONED_PACKAGES


def _get_versioned_name(value: object) -> str | None:
    """Return the name under which a versioned module exports `value`, if it does."""
    module_name, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not (isinstance(module_name, str) and isinstance(name, str) and _is_versioned(module_name, name)):
        return None
    exported: object = sys.modules.get(module_name)
    for part in name.split("."):
        exported = getattr(exported, part, None)
    return f"{module_name}.{name}" if exported is value else None


def _is_generated_by_dataclass(member: object) -> bool:
    return isinstance(member, FunctionType) and "__create_fn__" in inspect.unwrap(member).__code__.co_qualname


class _Encoder:
    """Converts a graph of objects to nested sequences of strings, numbers and bytes."""

    def __init__(self, include_paths: bool = False) -> None:
        self.dispatchers: list[Dispatcher] = []
        self._include_paths = include_paths
        self._visited: dict[int, tuple[int, object]] = {}  # holds each object, so that its id stays unique

    def note_mutable(self, value: object) -> None:
        """Called before encoding a value that can change while the process runs."""

    def encode_all(self, values: Iterable[object]) -> list[object]:
        return [self.encode(value) for value in values]

    def encode(self, value: object) -> object:
        if type(value) in _SCALAR_TYPES or isinstance(value, np.dtype):
            return repr(value)
        if isinstance(value, tuple):
            return self.encode(type(value)), self.encode_all(value)
        if isinstance(value, np.generic):
            return repr(value.dtype), value.tobytes()
        if isinstance(value, types.Type):
            return self._encode_numba_type(value)
        if isinstance(value, ModuleType):
            if not _is_versioned(value.__name__):
                raise Uncacheable(f"module {value.__name__} is used as a value")
            return value.__name__
        if not isinstance(value, Dispatcher) and (name := _get_versioned_name(value)):
            return name
        if id(value) in self._visited:
            return self._visited[id(value)][0]
        self._visited[id(value)] = len(self._visited), value
        return type(value).__name__, self._encode_contents(value)

    def _encode_contents(self, value: object) -> object:
        match value:
            case Dispatcher():
                self.note_mutable(value)
                self.dispatchers.append(value)
                return self.encode((sorted(value.targetoptions.items()), value.py_func))
            case Instruction():
                parameters = value.signature.parameters.values()
                marks = [getattr(parameter.annotation, "__metadata__", ()) for parameter in parameters]
                return self.encode_all(
                    (value.function, value.isa, value.targets, *value.kinds.values(), *marks)
                )
            case Declaration():
                return self.encode((value.function, value.signature))
            case FunctionType():
                return self._encode_function(value)
            case CodeType():
                return self._encode_code(value)
            case type():
                return self._encode_class(value)
            case inspect.Signature():
                return [
                    (name, is_const(parameter.annotation), self.encode(parameter.default))
                    for name, parameter in value.parameters.items()
                ]
            case enum.Enum():
                return value.name, self.encode((type(value), value.value))
            case np.ndarray() if type(value) is np.ndarray and not value.dtype.hasobject:
                self.note_mutable(value)
                return repr(value.dtype), value.shape, value.strides, hashlib.sha256(value.tobytes()).digest()
            case list() | dict() | set() | frozenset() if type(value).__module__ == "builtins":
                self.note_mutable(value)
                items = self.encode_all(value.items() if isinstance(value, dict) else value)
                return sorted(items, key=repr) if isinstance(value, set | frozenset) else items
            case slice():
                return self.encode((value.start, value.stop, value.step))
            case property():
                return self.encode(value.fget)
            case functools.cached_property():
                return self.encode(value.func)
            case staticmethod() | classmethod():
                return self.encode(value.__func__)
            case MethodType():
                return self.encode((value.__func__, value.__self__))
            case BuiltinFunctionType() if isinstance(value.__self__, type):
                return value.__name__, self.encode(value.__self__)
            case functools.partial():
                return self.encode((value.func, value.args, tuple(value.keywords.items())))
            case weakref.ref():
                return self.encode(value())
        return self._encode_instance(value)

    def _encode_numba_type(self, numba_type: types.Type) -> object:
        if not _is_versioned(type(numba_type).__module__):
            raise Uncacheable(f"{numba_type} is the type of a Numba extension")
        key = numba_type.value if isinstance(numba_type, types.Omitted) else numba_type.key
        return type(numba_type).__qualname__, self.encode(key)

    def _encode_function(self, function: FunctionType) -> object:
        code = function.__code__
        defaults = self.encode((function.__defaults__, tuple((function.__kwdefaults__ or {}).items())))
        if _is_versioned(references.get_package(function)):
            closure = self.encode_all(references.get_closure(function).items())
            return (
                function.__globals__["__name__"],
                code.co_qualname,
                self._encode_code(code),
                defaults,
                closure,
            )
        self.note_mutable(function)
        if has_overload(function):
            raise Uncacheable(f"{code.co_qualname} is implemented by a Numba overload")
        if any(dis.opmap["IMPORT_NAME"] in nested.co_code[::2] for nested in references.walk_code(code)):
            raise Uncacheable(f"{code.co_qualname} has an import statement")
        path = code.co_filename if self._include_paths else None
        values = [self._encode_reference(reference) for reference in references.get_references(function)]
        return path, self._encode_code(code), defaults, values, self.encode(vars(function) or None)

    def _encode_reference(self, reference: references.Reference) -> object:
        name, value, module = reference
        is_identified_by_name = not (type(value) in _SCALAR_TYPES or isinstance(value, ModuleType))
        if module and _is_versioned(module.__name__, name) and is_identified_by_name:
            return module.__name__, name
        return name, self.encode(value)

    def _encode_code(self, code: CodeType) -> object:
        return (
            (code.co_qualname, code.co_firstlineno, code.co_linetable, code.co_code, code.co_exceptiontable),
            (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags),
            (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars),
            self.encode(code.co_consts),
        )

    def _encode_class(self, cls: type) -> object:
        if cls.__module__ == "builtins" and cls.__flags__ & 1 << 9 == 0:  # not Py_TPFLAGS_HEAPTYPE
            return cls.__qualname__
        self.note_mutable(cls)
        members = [
            (name, member)
            for name, member in vars(cls).items()
            if name not in _IGNORED_CLASS_ATTRIBUTES
            and not _is_generated_by_dataclass(member)
            and type(member).__name__ not in _FIELD_ACCESSOR_TYPES
            and not (issubclass(cls, enum.Enum) and name[0] == name[-1] == "_" and name[1] != "_")
        ]
        if dataclasses.is_dataclass(cls):
            for field in dataclasses.fields(cls):
                defaults = tuple(
                    value
                    for value in (field.default, field.default_factory)
                    if value is not dataclasses.MISSING
                )
                members.append((field.name, (field.init, field.compare, defaults)))
        return cls.__qualname__, self.encode((type(cls), cls.__bases__)), self.encode_all(members)

    def _encode_instance(self, value: object) -> object:
        cls = type(value)
        is_dataclass = dataclasses.is_dataclass(cls)
        if not (is_dataclass or cls is SimpleNamespace or cls.__module__.startswith("numba_hopper.")):
            raise Uncacheable(f"an instance of {cls.__module__}.{cls.__qualname__} cannot be hashed")
        state = {
            name: member
            for name, member in getattr(value, "__dict__", {}).items()
            if not isinstance(getattr(cls, name, None), functools.cached_property)
        }
        for field in dataclasses.fields(value) if is_dataclass else ():  # type: ignore[arg-type]
            state[field.name] = getattr(value, field.name, None)
        return self.encode(cls), self.encode_all(state.items())


class _ImmutableEncoder(_Encoder):
    def note_mutable(self, value: object) -> None:
        raise Uncacheable


def compute_fingerprint(value: object, include_paths: bool = False) -> tuple[str, list[Dispatcher]]:
    """Hash `value` and everything that it reaches. Also return the `@cuda.jit` functions among those.

    With `include_paths`, the paths of the users' source files are part of the hash.

    Raises:
        Uncacheable: Some reachable value cannot be hashed.
    """
    encoder = _Encoder(include_paths)
    try:
        encoded = encoder.encode(value)
    except Uncacheable:
        raise
    except Exception as error:  # inspecting an arbitrary object runs its attribute hooks
        raise Uncacheable(f"hashing a value raised {error!r}") from error
    return hashlib.sha256(repr(encoded).encode()).hexdigest(), encoder.dispatchers


def fingerprint_extensions() -> list[str]:
    """Hash the overloads that other packages add to operators, methods and versioned functions.

    A kernel reaches them through Numba's registries, and not through any of its own references.

    Raises:
        Uncacheable: A value that one of them reads has changed. Numba keeps its earlier code.
    """
    fingerprints = set()
    for target, function in get_overload_functions():
        if not _is_third_party_function(function) or _is_third_party_function(target):
            continue  # a kernel that refers to such a target is not cached
        try:
            values = [reference.value for reference in references.get_references(function)]
            fingerprint = compute_fingerprint((function.__code__, values))[0]
        except Uncacheable:  # typically it tests for its own types, and a kernel with those is not cached
            fingerprint = compute_fingerprint(function.__code__)[0]
        if _first_extension_fingerprints.setdefault(function, fingerprint) != fingerprint:
            raise Uncacheable(f"a value that the overload {function.__name__} reads has changed")
        fingerprints.add(fingerprint)
    return sorted(fingerprints)


def _is_third_party_function(value: object) -> bool:
    return isinstance(value, FunctionType) and references.get_package(value) not in _VERSIONED_PACKAGES


def is_immutable(value: object) -> bool:
    """Whether `value` reaches only versioned code and constants, so that it always compiles the same."""
    try:
        _ImmutableEncoder().encode(value)
    except Exception:
        return False
    return True
