"""Records: immutable structs with methods, which exist only inside a kernel."""

import inspect
import types
import typing
from typing import Any, ClassVar

from numba_hopper.lang.functions import DeviceFunction

type Const[T] = T
"""Marks a field or a parameter that must be known at compile time, as in `stages: Const[int]`."""


def is_const(annotation: object) -> bool:
    """Return whether `annotation` is `Const[...]`, evaluated or as a string."""
    if isinstance(annotation, str):
        return annotation.partition("[")[0].rpartition(".")[2] == "Const"
    return Const in (annotation, typing.get_origin(annotation))


@typing.dataclass_transform(frozen_default=True)
class RecordClass(type):
    """The metaclass of records. It turns their methods and properties into device functions."""

    signature: inspect.Signature

    def __new__(mcs, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> "RecordClass":
        cls = super().__new__(mcs, name, bases, namespace)
        if not bases:
            cls.signature = inspect.Signature()
            return cls
        for key, member in namespace.items():
            if isinstance(member, types.FunctionType) and not key.startswith("__annotate"):
                setattr(cls, key, DeviceFunction(member))
            elif isinstance(member, property) and member.fget:
                setattr(cls, key, property(DeviceFunction(member.fget), doc=member.__doc__))
        own_fields = [
            inspect.Parameter(
                field,
                inspect.Parameter.POSITIONAL_OR_KEYWORD,
                annotation=annotation,
                default=namespace.get(field, inspect.Parameter.empty),
            )
            for field, annotation in inspect.get_annotations(cls).items()
        ]
        cls.signature = inspect.Signature([*cls.signature.parameters.values(), *own_fields])
        return cls


class Record(metaclass=RecordClass):
    """The base class of structs with methods, which have no cost in the compiled kernel.

    Fields are the annotated names of the class body; `Const[...]` fields are part of the record's type.
    Methods, properties, `__getitem__`, `__setitem__` and `__len__` are device functions. A record is
    immutable, so mutable state goes in a field that `registers` allocates, or in shared memory.
    """

    signature: ClassVar[inspect.Signature]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        fields = type(self).signature.bind(*args, **kwargs)
        fields.apply_defaults()
        self.__dict__.update(fields.arguments)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(
            f"a {type(self).__name__} cannot change; keep state in a field made by registers()"
        )
