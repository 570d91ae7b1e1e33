"""Declarations: Python functions that kernels call, and that each back end implements."""

import dataclasses
import functools
import inspect
import pkgutil
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal, TypeAliasType

from numba_hopper.errors import Invalid, Misuse
from numba_hopper.isa.arguments import Argument, Constant
from numba_hopper.isa.forms import Form, Operand
from numba_hopper.isa.kinds import Choice, Kind, OptionalKind, Requires
from numba_hopper.isa.targets import SM_90_UP

type BoundArguments = dict[str, Any]  # by parameter: an `Operand`, or a constant


class Declaration:
    """A function that only a kernel can call. Each back end provides its own implementation."""

    __name__: str
    __qualname__: str

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        functools.update_wrapper(self, function)

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        """The parameters that a call binds to."""
        return inspect.signature(self.function)

    @functools.cached_property
    def title(self) -> str:
        """The qualified name that users write, such as `ptx.mapa`, for messages."""
        package, _, remaining = str(self.__module__).partition(".")
        subpackage, _, module = remaining.partition(".")
        prefix = {"ptx": "ptx.", "device": f"{module}."}.get(subpackage, "")
        name = self.__qualname__.rpartition("<locals>.")[2]
        return prefix + name if package == "numba_hopper" else name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise Misuse(f"{self.title} can only be called inside a kernel")

    def __repr__(self) -> str:
        return f"<{self.title}>"

    def __deepcopy__(self, memo: object) -> "Declaration":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if str(self.__module__).startswith("numba_hopper.") and "<locals>" not in self.__qualname__:
            return pkgutil.resolve_name, (f"{self.__module__}:{self.__qualname__}",)
        return type(self), (self.function,)


class Instruction(Declaration):
    """A declaration that lowers to inline PTX. Its body builds the `Form` for a call."""

    def __init__(self, function: Callable[..., Any], isa: str, targets: str) -> None:
        super().__init__(function)
        self.isa = isa
        self.targets = targets
        self._forms: dict[tuple[Argument, ...], Form] = {}

    @functools.cached_property
    def kinds(self) -> dict[str, Kind]:
        """The operand kind of each parameter, read from its annotation."""
        return {name: _get_kind(parameter) for name, parameter in self.signature.parameters.items()}

    @functools.cached_property
    def _requirements(self) -> dict[str, list[Requires]]:
        return {
            name: _get_markers(parameter, Requires) for name, parameter in self.signature.parameters.items()
        }

    def _find_unmet_requirement(self, name: str, bound: Mapping[str, Any]) -> str | None:
        return next(
            (
                requirement.description
                for requirement in self._requirements[name]
                if not requirement.predicate(bound)
            ),
            None,
        )

    def bind(self, arguments: Mapping[str, Argument]) -> Form:
        """Return the form of a call, given an argument for every parameter. Raises `Invalid`."""
        key = tuple(arguments[name] for name in self.kinds)
        if key not in self._forms:
            bound: BoundArguments = {}
            for name, kind in self.kinds.items():
                bound[name] = kind.accept(name, arguments[name], bound)
                unmet = self._find_unmet_requirement(name, bound)
                if unmet and arguments[name] != Constant(self.signature.parameters[name].default):
                    raise Invalid(f"{name} is {arguments[name]}, which needs {unmet}")
            self._forms[key] = self._build_form(bound)
        return self._forms[key]

    def _build_form(self, bound: BoundArguments) -> Form:
        form: Form = self.function(**bound)
        inputs = {name: value for name, value in bound.items() if isinstance(value, Operand)}
        return dataclasses.replace(
            form,
            isa=max(form.isa, self.isa),
            targets=form.targets or self.targets,
            inputs={**inputs, **form.inputs},
            settings={name: value for name, value in bound.items() if name not in inputs},
        )

    def forms(self) -> Iterator[tuple[dict[str, Argument], Form]]:
        """Yield every distinct form, each with example arguments that select it."""
        seen = set()
        for arguments, bound in self._enumerate_arguments(list(self.kinds.items()), {}, {}):
            try:
                form = self._build_form(bound)
            except Invalid:
                continue
            if (form.before, form.text) not in seen:
                seen.add((form.before, form.text))
                yield arguments, form

    def _enumerate_arguments(
        self, parameters: list[tuple[str, Kind]], arguments: dict[str, Argument], bound: BoundArguments
    ) -> Iterator[tuple[dict[str, Argument], BoundArguments]]:
        if not parameters:
            yield arguments, bound
            return
        (name, kind), *remaining = parameters
        default = self.signature.parameters[name].default
        defaults = [] if default is inspect.Parameter.empty else [Constant(default)]
        candidates = () if self._find_unmet_requirement(name, bound) else kind.examples(bound)
        for argument in dict.fromkeys([*defaults, *candidates]):
            try:
                accepted = kind.accept(name, argument, bound)
            except Invalid:
                continue
            yield from self._enumerate_arguments(
                remaining, {**arguments, name: argument}, {**bound, name: accepted}
            )


def _unwrap(annotation: Any) -> tuple[Any, tuple[object, ...]]:
    """Return the type under any nesting of aliases and `Annotated`, and the metadata on the way."""
    if isinstance(annotation, TypeAliasType):
        return _unwrap(annotation.__value__)
    if typing.get_origin(annotation) is Annotated:
        base, metadata = _unwrap(annotation.__origin__)
        return base, (*metadata, *annotation.__metadata__)
    return annotation, ()


def _get_markers[T](parameter: inspect.Parameter, marker_type: type[T]) -> list[T]:
    return [marker for marker in _unwrap(parameter.annotation)[1] if isinstance(marker, marker_type)]


def _get_choices(annotation: object) -> tuple[object, ...]:
    """Return the values of `bool`, of a `Literal`, or of a union of those."""
    base = _unwrap(annotation)[0]
    if base is bool:
        return False, True
    if typing.get_origin(base) is Literal:
        return typing.get_args(base)
    return tuple(choice for member in typing.get_args(base) for choice in _get_choices(member))


def _get_kind(parameter: inspect.Parameter) -> Kind:
    for kind in _get_markers(parameter, Kind):
        return OptionalKind(kind) if parameter.default is None else kind
    return Choice(*_get_choices(parameter.annotation))


def instruction[F: Callable[..., Any]](isa: str, targets: str = SM_90_UP) -> Callable[[F], F]:
    """Declare an instruction that was introduced in PTX ISA version `isa` and exists on `targets`."""

    def declare(function: F) -> F:
        return typing.cast(F, Instruction(function, isa, targets))

    return declare


def primitive[F: Callable[..., Any]](function: F) -> F:
    """Declare an operation that is not a single instruction. Its body is only a docstring."""
    return typing.cast(F, Declaration(function))
