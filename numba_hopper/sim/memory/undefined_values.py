"""Undefined values in shared and local memory: copying one is allowed, and using it is an error."""

from typing import Any

from numba_hopper.errors import Invalid
from numba_hopper.sim.core.errors import get_current_site, get_source_line
from numba_hopper.sim.core.numbers import Number, NumberType, Undefined
from numba_hopper.sim.memory.buffers import Buffer


class _UndefinedBytes(dict[int, Undefined]):
    """The addresses of a buffer that hold an undefined value.

    It intercepts that one buffer's accesses, so that those of the others cost nothing extra.
    """

    def __init__(self, buffer: Buffer) -> None:
        self._load, self._read, self._write = buffer.load, buffer.read, buffer.write
        vars(buffer).update(load=self.load, read=self.read, write=self.write, undefined_bytes=self)

    def _find(self, address: int, size: int) -> Undefined | None:
        return next((self[each] for each in range(address, address + size) if each in self), None)

    def load(self, address: int, number_type: NumberType) -> Number:
        number, undefined = self._load(address, number_type), self._find(address, number_type.itemsize)
        return number if undefined is None else undefined

    def read(self, address: int, size: int, *mode: Any) -> memoryview:
        if (undefined := self._find(address, size)) is not None:
            raise Invalid(f"this uses an undefined value: {undefined.reason}")
        return self._read(address, size, *mode)

    def write(self, address: int, data: Any, *mode: Any) -> None:
        self._write(address, data, *mode)
        for each in range(address, address + len(data)):
            self.pop(each, None)


def store_undefined(buffer: Buffer, address: int, size: int, value: Undefined) -> None:
    """Store `value`. In global memory, which is the kernel's result, that counts as a use."""
    if buffer.space == "global":
        raise Invalid(f"this uses an undefined value: {value.reason}")
    buffer.write(address, b"\xff" * size)  # a NaN, for an asynchronous copy that reads it
    undefined_bytes = vars(buffer).get("undefined_bytes")
    if undefined_bytes is None:
        undefined_bytes = _UndefinedBytes(buffer)
    undefined_bytes.update(dict.fromkeys(range(address, address + size), value))


def defer_uninitialized_read(error: Invalid) -> Undefined:
    """Return the value of a load that raised `error`, if that is for uninitialized memory; else raise it."""
    if "which is uninitialized" not in (message := str(error)):
        raise error
    line = get_source_line(*get_current_site()).number
    return Undefined(message.replace("this reads", f"line {line} reads", 1))
