"""Compile-time descriptions of the arguments of a call."""

from dataclasses import dataclass, field
from typing import Any, Literal

from numba_hopper.isa.scalars import DType

# "remote" is the shared memory of any block in the cluster; "generic" is any of the others.
type Space = Literal["shared", "remote", "global", "local", "generic"]

SPACE_WORDS: dict[Space, str] = {
    "shared": "this block's shared memory",
    "remote": "a remote block's shared memory",
    "global": "global memory",
    "local": "a local array",
    "generic": "any memory",
}


@dataclass(frozen=True)
class Constant:
    """A value known at compile time: a number, a string, a dtype, None."""

    value: Any
    _class: type = field(init=False, repr=False)  # distinguishes 1, 1.0 and True in cache keys

    def __post_init__(self) -> None:
        object.__setattr__(self, "_class", type(self.value))

    def __str__(self) -> str:
        return str(self.value) if hasattr(self.value, "itemsize") else repr(self.value)


@dataclass(frozen=True)
class Scalar:
    """A number computed at run time."""

    dtype: DType

    def __str__(self) -> str:
        return f"a run-time {self.dtype}"


@dataclass(frozen=True)
class Vector:
    """A tuple of arguments."""

    items: tuple["Argument", ...]

    def __str__(self) -> str:
        return f"a tuple of {len(self.items)}"


@dataclass(frozen=True)
class Memory:
    """An array or a pointer. `count` and `alignment` are known only for a whole static array."""

    dtype: DType
    space: Space
    count: int | None = None
    alignment: int | None = None

    def __str__(self) -> str:
        return f"{self.dtype} in {SPACE_WORDS[self.space]}"


@dataclass(frozen=True)
class Map:
    """A tensor map. See `layout.tensor_maps.MapLayout` for its fields."""

    dtype: DType
    box: tuple[int, ...]
    swizzle: int | None = None
    ragged: bool = False
    im2col_rank: int = 0
    empty: bool = False

    def __str__(self) -> str:
        return f"a {self.im2col_rank or len(self.box)}-D tensor map"


@dataclass(frozen=True)
class Other:
    """An argument of a type that no instruction accepts."""

    description: str

    def __str__(self) -> str:
        return self.description


type Argument = Constant | Scalar | Vector | Memory | Map | Other
