"""Numba's vector types, such as `cuda.float32x4`."""

import functools
import re
from typing import ClassVar

from numba_hopper.sim.core.errors import Uncompilable
from numba_hopper.sim.core.numbers import NUMBER_TYPES_BY_NAME, KernelValue, NumberType

_COMPONENT_NAMES = "xyzw"


class ShortVector:
    """An immutable value with one to four components, named x, y, z and w."""

    component_type: ClassVar[NumberType]
    length: ClassVar[int]

    def __init__(self, *parts: KernelValue) -> None:
        components = [
            each
            for part in parts
            for each in (vars(part).values() if isinstance(part, ShortVector) else [part])
        ]
        if len(components) != self.length:
            raise Uncompilable(f"{type(self).__name__} takes {self.length} components, not {len(components)}")
        vars(self).update(zip(_COMPONENT_NAMES, map(self.component_type, components), strict=False))

    def __setattr__(self, name: str, value: object) -> None:
        raise Uncompilable(f"a {type(self).__name__} cannot change; construct a new one")

    def __repr__(self) -> str:
        return f"{type(self).__name__}{tuple(vars(self).values())}"


@functools.cache
def get_vector_type(name: str) -> type[ShortVector] | None:
    """Return the type with a name such as "float32x4", or None if the name has another form."""
    match = re.fullmatch(r"(\w+)x([1-4])", name)
    if not match or match[1] not in NUMBER_TYPES_BY_NAME:
        return None
    return type(
        name, (ShortVector,), {"component_type": NUMBER_TYPES_BY_NAME[match[1]], "length": int(match[2])}
    )
