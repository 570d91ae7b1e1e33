"""Typing a call to one of this library's functions.

A *planner* takes the arguments' types, refined with their constant values, and returns a `Plan`: the result's
type, and a function that emits the code. The planners are in `emitters`.
"""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numba.cuda import types
from numba.cuda.extending import typeof_impl
from numba.cuda.typing.templates import Signature

from numba_hopper.errors import CompileError, Invalid
from numba_hopper.isa.declarations import Declaration
from numba_hopper.lang.records import RecordClass, is_const
from numba_hopper.lowering import numba_internals, source_location
from numba_hopper.lowering.constants import ConstantFolder
from numba_hopper.lowering.numba_internals import (
    CallConstraint,
    NumbaType,
    TypingContext,
    is_compiling_kernel,
    numba_ir,
)
from numba_hopper.lowering.types import (
    LibraryType,
    NotConstant,
    describe_type,
    get_constant,
    make_constant_type,
    normalize_constant,
)

type Types = Mapping[str, NumbaType]  # of the arguments of a call, by parameter name
type CalleeObject = Declaration | RecordClass


class Plan(NamedTuple):
    """How to compile a call. `emit(emitter, arguments by name)` returns the result's LLVM value, or None."""

    result: NumbaType
    emit: Callable[..., object] = lambda emitter, values: None


@dataclass
class Call:
    """A call being typed. `constants` and `site` are set only for a call expression in source code."""

    context: TypingContext
    callee: Any
    types: Types
    constants: ConstantFolder | None = None
    site: CallConstraint | None = None  # has the IR variables that are passed and assigned

    def get_constant_argument(self, name: str) -> Any:
        """Return the value of parameter `name`, which must be a compile-time constant."""
        try:
            return get_constant(self.types[name])
        except NotConstant:
            raise Invalid(
                f"{name} is {describe_type(self.types[name])}, but must be a constant: a literal, a global, "
                "a closure value, or arithmetic on those"
            ) from None


type Planner = Callable[[Call], Plan]
_PLANNERS: dict[object, Planner] = {}


def register_planner(target: object) -> Callable[[Planner], Planner]:
    """Register the planner of `target`: one declaration, or a class of callees."""

    def register(planner: Planner) -> Planner:
        _PLANNERS[target] = planner
        return planner

    return register


def bind_arguments[T](
    callee: CalleeObject,
    args: Sequence[T],
    kwargs: Mapping[str, T],
    pack: Callable[[list[T]], T],
    default: Callable[[object], T],
) -> dict[str, T]:
    """Bind arguments to parameter names. `pack` combines `*args`, and `default` converts a default value."""
    try:
        given = callee.signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        names = callee.signature.replace(
            parameters=[p.replace(annotation=p.empty) for p in callee.signature.parameters.values()],
            return_annotation=inspect.Signature.empty,
        )
        raise Invalid(f"{error}; the parameters are {names}") from None
    return {
        name: pack(list(given.get(name, ())))
        if parameter.kind is parameter.VAR_POSITIONAL
        else given[name]
        if name in given
        else default(parameter.default)
        for name, parameter in callee.signature.parameters.items()
    }


class ResolvedCall(NamedTuple):
    """A call's plan, and its arguments' refined types in source order."""

    callee: CalleeObject
    plan: Plan
    args: tuple[NumbaType, ...]
    kwargs: Types


def get_title(callee: CalleeObject) -> str:
    """Return the name of `callee` for error messages."""
    return getattr(callee, "title", callee.__name__)


def resolve_call(
    context: TypingContext,
    callee: CalleeObject,
    args: Sequence[NumbaType],
    kwargs: Types,
    constants: ConstantFolder | None = None,
    site: CallConstraint | None = None,
) -> ResolvedCall:
    """Plan a call whose argument types are already refined."""
    with source_location.attach_source_location(get_title(callee)):
        bound = bind_arguments(
            callee, args, kwargs, types.Tuple, lambda value: make_constant_type(normalize_constant(value))
        )
        call = Call(context, callee, bound, constants, site)
        for name, parameter in callee.signature.parameters.items():
            if is_const(parameter.annotation):
                call.get_constant_argument(name)
        planner = _PLANNERS.get(callee) or _PLANNERS[type(callee)]
        return ResolvedCall(callee, planner(call), tuple(args), kwargs)


class CallSignature(Signature):
    """A signature that carries its call's plan from typing to lowering."""

    resolved: ResolvedCall | None

    def as_function(self) -> "CallSignature":
        return self


class CalleeType(LibraryType, types.Callable, types.Opaque):
    """The type of a declaration or a record class, or of a method bound to a `receiver` type."""

    def __init__(self, callee: CalleeObject, receiver: NumbaType | None = None) -> None:
        self.callee = callee
        self.receiver = receiver
        super().__init__(get_title(callee))

    @property
    def key(self) -> object:
        return self.callee, self.receiver

    def get_call_type(self, context: TypingContext, args: Sequence[NumbaType], kws: Types) -> Signature:
        site = _CallSite.find_current(context)
        receiver = [self.receiver] if self.receiver else []
        dead = site.is_dead()  # such as a wait_group(STAGES - 3) under `if STAGES > 2`
        result, resolved = types.none, None
        with contextlib.suppress(CompileError) if dead else contextlib.nullcontext():
            resolved = site.resolve(self.callee, receiver, args, kws)
            result = resolved.plan.result
        parameters = [inspect.Parameter(f"_{i}", inspect.Parameter.POSITIONAL_ONLY) for i in range(len(args))]
        parameters += [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in kws]
        signature = CallSignature(
            result, (*args, *kws.values()), self.receiver, inspect.Signature(parameters)
        )
        signature.resolved = None if dead else resolved
        return signature

    def get_call_signatures(self) -> tuple[list[Signature], bool]:
        return [], True

    def get_impl_key(self, signature: Signature) -> object:
        return CalleeType


class _CallSite(NamedTuple):
    """The call expression that Numba is typing."""

    context: TypingContext
    constraint: CallConstraint
    constants: ConstantFolder
    in_kernel: bool

    @classmethod
    def find_current(cls, context: TypingContext) -> "_CallSite":
        constraint, inferer = numba_internals.get_current_call()
        if not hasattr(inferer, "numba_hopper"):

            def inferred(name: str) -> NumbaType | None:
                return inferer.typevars[name].type if name in inferer.typevars else None

            arguments = [inferred(inferer.arg_names[i]) for i in range(len(inferer.arg_names))]
            in_kernel = len(context.callstack) == 1 and is_compiling_kernel()
            inferer.numba_hopper = ConstantFolder(context, inferer.func_ir, arguments, inferred), in_kernel
        return cls(context, constraint, *inferer.numba_hopper)

    def is_dead(self) -> bool:
        """Whether the call is in a branch that constant conditions exclude."""
        blocks = self.constants.blocks
        return any(
            assignment.target.name == self.constraint.target
            for label in blocks.keys() - self.constants.live
            for assignment in blocks[label].find_insts(numba_ir.Assign)
        )

    def resolve(
        self, callee: CalleeObject, receiver: list[NumbaType], args: Sequence[NumbaType], kws: Types
    ) -> ResolvedCall:
        call, constants = self.constraint, self.constants
        refine_value = [
            constants.refine(*pair, self.in_kernel) for pair in zip(call.args, args, strict=False)
        ]
        if call.vararg:
            refine_value += constants.refine(call.vararg, constants.get_type(call.vararg), self.in_kernel)
        keywords = {name: constants.refine(var, kws[name], self.in_kernel) for name, var in call.kws}
        return resolve_call(self.context, callee, receiver + refine_value, keywords, constants, call)


@typeof_impl.register(Declaration)
@typeof_impl.register(RecordClass)
def _typeof_callee(callee: CalleeObject, context: TypingContext) -> CalleeType:
    return CalleeType(callee)
