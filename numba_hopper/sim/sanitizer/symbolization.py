"""Symbolization: finding the user's variable name for an address, for error messages."""

import sys
from collections.abc import Iterator
from typing import Any, Protocol

from numba_hopper.sim.core.errors import get_assigned_name, get_source_line, iterate_user_frames
from numba_hopper.sim.core.threads import Thread, current


class Allocation(Protocol):
    """What reports use of a `memory.buffers.Buffer`."""

    start: int
    block: Any  # the owning `Block` for shared memory, otherwise None

    @property
    def origin(self) -> Any:
        """An argument's name, or the `Site` of the allocation."""


class MemoryReference:
    """The base of arrays and pointers."""

    __slots__ = ()
    addr: int
    buffer: Any


class RecordValue:
    """The base of simulated records, whose fields may be arrays or pointers."""


def _find_references(name: str, value: Any, owner: Any = None) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(value, MemoryReference):
        yield name, value, owner
    elif isinstance(value, RecordValue):
        for field, member in vars(value).items():
            yield from _find_references(f"{name}.{field}", member, value)
    elif isinstance(value, tuple):
        for position, member in enumerate(value):
            yield from _find_references(f"{name}[{position}]", member)


def _iterate_variables(thread: Thread) -> Iterator[tuple[str, Any, Any]]:
    frame = getattr(thread.greenlet, "gr_frame", None) or sys._getframe()
    for each in iterate_user_frames(frame):
        for name, value in each.f_locals.items():
            yield from _find_references(name, value)


def _format_element(name: str, value: Any, owner: Any, address: int | None) -> str | None:
    """Return the expression for `address` in terms of the variable `name`, or None if it is out of range."""
    offset = 0 if address is None else address - value.addr
    if name.endswith(".base") and hasattr(owner, "layout"):  # a tile, or several
        name, footprint = name.removesuffix(".base"), owner.layout.footprint
        if address is None or not hasattr(owner, "count"):
            return name if 0 <= offset < footprint else None
        return f"{name}[{offset // footprint}]" if 0 <= offset < owner.count * footprint else None
    if address is None or value.buffer.stop - value.buffer.start == value.dtype.itemsize:
        return name
    if not hasattr(type(value), "extents"):
        return f"{name}[{offset // value.dtype.itemsize}]" if offset >= 0 else None
    index = [0] * len(value.extents)
    for axis in sorted(range(len(index)), key=lambda axis: -value.byte_strides[axis]):
        if value.extents[axis] > 1 and value.byte_strides[axis] > 0:
            index[axis], offset = divmod(offset, value.byte_strides[axis])
    inside = all(0 <= position < size for position, size in zip(index, value.extents, strict=True))
    return f"{name}[{', '.join(map(str, index))}]" if inside and 0 <= offset < value.itemsize else None


def symbolize(
    buffer: Allocation, address: int | None = None, thread: Thread | None = None, value: Any = None
) -> str:
    """Return the user's name for `buffer`, for its element at `address`, or for `value`, a view of it."""
    thread = thread or current.thread
    candidates = [
        found
        for found in _iterate_variables(thread)
        if found[1].buffer is buffer
        or (buffer.block and found[1].buffer.block and found[1].buffer.start == buffer.start)
    ]
    candidates.sort(
        key=lambda found: (found[1] is not value, found[1].addr != buffer.start, found[1].space == "remote")
    )
    name = next(filter(None, (_format_element(*found, address) for found in candidates)), None)
    if not name:
        name = buffer.origin if isinstance(buffer.origin, str) else get_assigned_name(*buffer.origin)
    text = f"`{name}`" if name else f"the memory allocated on line {get_source_line(*buffer.origin).number}"
    return f"{text} in {buffer.block}" if buffer.block not in (None, thread.block) else text
