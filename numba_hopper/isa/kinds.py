"""Operand constraints. A declaration names one kind per parameter, as `Annotated[Any, kind]`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from numba_hopper.errors import Invalid
from numba_hopper.isa.arguments import (
    SPACE_WORDS,
    Argument,
    Constant,
    Map,
    Memory,
    Scalar,
    Space,
    Vector,
)
from numba_hopper.isa.forms import Operand
from numba_hopper.isa.scalars import NUMBERS, DType, f32, f64, is_float, pred, s64, u8, u16, u32, u64

type Bound = Mapping[str, Any]  # the preceding parameters, already validated


def format_alternatives(alternatives: Iterable[object]) -> str:
    """Join alternatives as `a, b or c`."""
    *rest, last = map(str, alternatives)
    return f"{', '.join(rest)} or {last}" if rest else last


def check_legal_value(name: str, value: int, legal: Sequence[int]) -> None:
    """Raise `Invalid` unless `value` is in `legal`. The message lists the legal values."""
    if value in legal:
        return
    if not isinstance(legal, range) or len(legal) <= 4:
        raise Invalid(f"{name} is {value}, but must be {format_alternatives(legal)}")
    rule = f"from {legal[0]} to {legal[-1]}"
    if legal.step > 1:
        nearest = legal[min(max((value - legal.start) // legal.step, 0), len(legal) - 1)]
        rule = f"a multiple of {legal.step} {rule}, such as {nearest}"
    raise Invalid(f"{name} is {value}, but must be {rule}")


def get_scalar_dtype(argument: Argument) -> DType | None:
    """Return the dtype that a scalar argument has in a kernel, or None for any other argument."""
    match argument:
        case Scalar(dtype):
            return dtype
        case Constant(bool()):
            return pred
        case Constant(int()):
            return s64
        case Constant(float()):
            return f64
    return None


class Kind:
    """The constraint on one parameter of a declaration."""

    def accept(self, name: str, argument: Argument, bound: Bound) -> Any:
        """Validate `argument`, and return what the declaration's body gets: an `Operand` or a constant."""
        raise NotImplementedError

    def examples(self, bound: Bound) -> Iterable[Argument]:
        """Return arguments that together cover every form. `accept` may reject some of them."""
        raise NotImplementedError


class Choice(Kind):
    """A qualifier: one of a fixed set of constants."""

    def __init__(self, *choices: object) -> None:
        self.choices = choices

    def accept(self, name: str, argument: Argument, bound: Bound) -> Any:
        for choice in self.choices:
            if argument == Constant(choice):
                return choice
        legal = format_alternatives(Constant(choice) for choice in self.choices)
        constant = "" if isinstance(argument, Constant) else "a constant: "
        raise Invalid(f"{name} is {argument}, but must be {constant}{legal}")

    def examples(self, bound: Bound) -> Iterable[Argument]:
        return map(Constant, self.choices)


class Immediate(Kind):
    """An integer in `legal` that is known at compile time. `examples` yields `example_values`."""

    def __init__(self, legal: Sequence[int], example_values: Sequence[int] = ()) -> None:
        self.legal = legal
        self.example_values = example_values or legal[:1]

    def accept(self, name: str, argument: Argument, bound: Bound) -> int:
        if not (isinstance(argument, Constant) and type(argument.value) is int):
            raise Invalid(
                f"{name} is {argument}, but must be a constant integer: a literal, a global, "
                "a closure value, or arithmetic on those (a NumPy integer needs int() outside the kernel)"
            )
        check_legal_value(name, argument.value, self.legal)
        return argument.value

    def examples(self, bound: Bound) -> Iterable[Argument]:
        return map(Constant, self.example_values)


class Value(Kind):
    """A scalar, or a tuple of scalars, converted to the operand's type.

    Args:
        dtype: The operand's type; or the name of the parameter whose type it takes; or a tuple of the types
            that are accepted without conversion.
        legal: The legal values, checked here for a constant and by the simulator otherwise.
        counts: The legal tuple lengths, with None for a scalar.
    """

    def __init__(
        self,
        dtype: DType | str | tuple[DType, ...],
        legal: Sequence[int] | None = None,
        counts: Sequence[int | None] = (None,),
    ) -> None:
        self.dtype = dtype
        self.legal = legal
        self.counts = counts

    def accept(self, name: str, argument: Argument, bound: Bound) -> Operand:
        items = argument.items if isinstance(argument, Vector) else (argument,)
        count = len(items) if isinstance(argument, Vector) else None
        given = [dtype for dtype in map(get_scalar_dtype, items) if dtype is not None]
        if count not in self.counts or len(given) != len(items):
            raise Invalid(f"{name} is {argument}, but must be {self._describe_shapes()}")
        if isinstance(self.dtype, tuple):
            dtype = given[0]
            if dtype not in self.dtype:
                raise Invalid(
                    f"{name} is {dtype}, but must be {format_alternatives(self.dtype)}; convert it first"
                )
        else:
            dtype = bound[self.dtype].dtype if isinstance(self.dtype, str) else self.dtype
        for item, source in zip(items, given, strict=True):
            if is_float(source) and not is_float(dtype):
                raise Invalid(
                    f"{name} is {source}, but must be an integer ({dtype}); "
                    "use int() for its value or ptx.bitcast() for its bits"
                )
            if isinstance(item, Constant) and self.legal is not None:
                check_legal_value(name, int(item.value), self.legal)
        return Operand(name, dtype, count, argument=argument)

    def _describe_shapes(self) -> str:
        lengths = [count for count in self.counts if count]
        shapes = ["a number"] * (None in self.counts)
        return " or ".join(
            shapes + ([f"a tuple of {format_alternatives(lengths)} numbers"] if lengths else [])
        )

    def examples(self, bound: Bound) -> Iterable[Argument]:
        dtype = bound[self.dtype].dtype if isinstance(self.dtype, str) else self.dtype
        for each in dtype if isinstance(dtype, tuple) else (dtype,):
            for count in self.counts:
                yield Scalar(each) if count is None else Vector((Scalar(each),) * count)


class Address(Kind):
    """A pointer, or an array, which stands for its first element.

    A remote address always has a distinct type. So an address whose state space the compiler cannot infer is
    assumed to be in the first of `spaces` other than "remote", unless `spaces` includes "generic". `examples`
    uses the dtypes in `example_values`.
    """

    def __init__(
        self,
        *spaces: Space,
        dtypes: Sequence[DType] | None = None,
        alignment: int = 1,
        example_values: Sequence[DType] = (),
    ) -> None:
        self.spaces = spaces
        self.dtypes = dtypes
        self.alignment = alignment
        self.example_values = example_values or dtypes or (f32,)

    def accept(self, name: str, argument: Argument, bound: Bound) -> Operand:
        if not isinstance(argument, Memory):
            raise Invalid(
                f"{name} is {argument}, but must be an array or a pointer; "
                "for an element write ptx.ptr(array, i), not array[i]"
            )
        space = argument.space
        if space == "generic" and space not in self.spaces:
            space = next((each for each in self.spaces if each != "remote"), "shared")
        if space not in self.spaces:
            legal = format_alternatives(SPACE_WORDS[each] for each in self.spaces if each != "generic")
            hint = "; ptx.mapa gives such an address" if self.spaces == ("remote",) else ""
            raise Invalid(f"{name} is in {SPACE_WORDS[space]}, but must be in {legal}{hint}")
        if self.dtypes is not None and argument.dtype not in self.dtypes:
            raise Invalid(f"{name} holds {argument.dtype}, but must hold {format_alternatives(self.dtypes)}")
        if (argument.alignment or self.alignment) < self.alignment:
            raise Invalid(
                f"{name} is aligned to {argument.alignment} bytes, but needs {self.alignment}; "
                f"allocate it with alignment={self.alignment}"
            )
        return Operand(name, argument.dtype, role="address", space=space, argument=argument)

    def examples(self, bound: Bound) -> Iterable[Argument]:
        return (Memory(dtype, space) for space in self.spaces for dtype in self.example_values)


class Data(Address):
    """An address whose elements an instruction loads or stores as numbers."""

    def __init__(self, *spaces: Space) -> None:
        super().__init__(*spaces, dtypes=NUMBERS, example_values=(u8, u16, u32, u64))


class Registers(Kind):
    """A local array whose elements are register operands. `with_element_count` fixes their number."""

    def __init__(self, role: Literal["read", "write", "update"], dtypes: Sequence[DType]) -> None:
        self.role = role
        self.dtypes = dtypes

    def accept(self, name: str, argument: Argument, bound: Bound) -> Operand:
        if not isinstance(argument, Memory) or argument.space not in ("local", "generic"):
            raise Invalid(f"{name} is {argument}, but must be a cuda.local.array or a pointer into one")
        if argument.dtype not in self.dtypes:
            raise Invalid(f"{name} holds {argument.dtype}, but must hold {format_alternatives(self.dtypes)}")
        return Operand(name, argument.dtype, argument.count, self.role, "local", argument)

    def examples(self, bound: Bound) -> Iterable[Argument]:
        return (Memory(dtype, "local") for dtype in self.dtypes)


def with_element_count(registers: Operand, count: int, reason: str) -> Operand:
    """Return `registers` with exactly `count` elements. `reason` names what requires that count."""
    if registers.count not in (None, count):
        raise Invalid(
            f"{registers.name} has {registers.count} elements, but {reason} takes {count}; "
            f"to use part of an array, pass ptx.ptr({registers.name}, start)"
        )
    return Operand(registers.name, registers.dtype, count, registers.role, "local", registers.argument)


class TensorMap(Kind):
    """An `nh.TensorMap` argument, or the address of an encoded CUtensorMap in global memory.

    `examples` yields im2col maps if `im2col` is true.
    """

    def __init__(self, im2col: bool = False) -> None:
        self.im2col = im2col

    def accept(self, name: str, argument: Argument, bound: Bound) -> Operand:
        in_memory = isinstance(argument, Memory) and argument.space in ("global", "generic")
        if not (isinstance(argument, Map) or (in_memory and getattr(argument, "dtype", None) == u8)):
            raise Invalid(f"{name} is {argument}, but must be an nh.TensorMap that the kernel was passed")
        return Operand(name, np.dtype(np.uint8), role="address", argument=argument)

    def examples(self, bound: Bound) -> Iterable[Argument]:
        if self.im2col:
            return (Map(u32, (8, 4), im2col_rank=rank) for rank in range(3, 6))
        return (Map(u32, (1,) * (rank - 1) + (4,)) for rank in range(1, 6))


class OneOf(Kind):
    """The kind `vector` for a tuple argument, and the kind `other` for any other argument."""

    def __init__(self, vector: Kind, other: Kind) -> None:
        self.vector = vector
        self.other = other

    def accept(self, name: str, argument: Argument, bound: Bound) -> Any:
        kind = self.vector if isinstance(argument, Vector) else self.other
        return kind.accept(name, argument, bound)

    def examples(self, bound: Bound) -> Iterable[Argument]:
        return (*self.other.examples(bound), *self.vector.examples(bound))


class OptionalKind(Kind):
    """An optional operand: `kind`, or None."""

    def __init__(self, kind: Kind) -> None:
        self.kind = kind

    def accept(self, name: str, argument: Argument, bound: Bound) -> Any:
        return None if argument == Constant(None) else self.kind.accept(name, argument, bound)

    def examples(self, bound: Bound) -> Iterable[Argument]:
        return (Constant(None), *self.kind.examples(bound))


class DependentKind(Kind):
    """The kind that `pick` returns, given the preceding parameters."""

    def __init__(self, pick: Callable[[Bound], Kind]) -> None:
        self.pick = pick

    def accept(self, name: str, argument: Argument, bound: Bound) -> Any:
        return self.pick(bound).accept(name, argument, bound)

    def examples(self, bound: Bound) -> Iterable[Argument]:
        return self.pick(bound).examples(bound)


class Requires(NamedTuple):
    """Marks a parameter that may differ from its default only if `predicate` accepts the preceding ones."""

    description: str
    predicate: Callable[[Bound], object]
