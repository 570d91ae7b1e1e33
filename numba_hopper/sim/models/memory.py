"""Loads and stores of vectors."""

from numba_hopper import ptx
from numba_hopper.isa.forms import Form
from numba_hopper.sim.core.threads import Thread
from numba_hopper.sim.hardware import atomics
from numba_hopper.sim.memory.arrays import Pointer, pack_values
from numba_hopper.sim.models.operands import ValueOperand
from numba_hopper.sim.models.registry import models
from numba_hopper.sim.sanitizer.accesses import READ, AccessMode

_NON_COHERENT_READ = AccessMode("read", non_coherent=True)


def get_weak_load_mode(form: Form) -> AccessMode:
    """Return how a weak `ptx.ld` accesses memory."""
    return _NON_COHERENT_READ if form.settings["nc"] else READ


@models(ptx.ld, where=lambda form: form.settings["nc"], ignoring="nc cache prefetch")
def _load_non_coherent(thread: Thread, address: Pointer, count: int) -> ValueOperand:
    values = address.read(count, _NON_COHERENT_READ)
    return values if count > 1 else values[0]


@models(ptx.ld, ignoring="cache prefetch")
def load(thread: Thread, address: Pointer, count: int, sem: str, scope: str) -> ValueOperand:
    values = address.read(count) if sem == "weak" else atomics.load_strong(thread, address, count, sem, scope)
    return values if count > 1 else values[0]


@models(ptx.ld, ignoring="count nc cache prefetch", where=lambda form: "out" in form.inputs)
def _load_into_registers(
    thread: Thread, form: Form, address: Pointer, sem: str, scope: str, out: Pointer
) -> None:
    count = form.inputs["out"].count or 1
    is_weak = sem == "weak"
    values = (
        address.read(count, get_weak_load_mode(form)) if is_weak else load(thread, address, count, sem, scope)
    )
    data = pack_values(out.dtype, values)
    out.buffer.check(out.addr, len(data), out.dtype.itemsize, "out")
    out.buffer.write(out.addr, data)


@models(ptx.st, ignoring="cache")
def store(thread: Thread, address: Pointer, value: ValueOperand, sem: str, scope: str) -> None:
    if sem == "weak":
        address.write(value)
        return
    values = value if type(value) is tuple else (value,)
    size = len(values) * address.dtype.itemsize
    address.buffer.check(address.addr, size, size, f"this {size}-byte store")
    for i, item in enumerate(values):
        atomics.update_atomically(thread, address + i, lambda old, new=item: new, sem, scope, reads=False)  # type: ignore[misc]


@models(ptx.st_bulk)
def _st_bulk(thread: Thread, address: Pointer, nbytes: int) -> None:
    address.buffer.check(address.addr, nbytes, 8)
    address.buffer.write(address.addr, bytes(nbytes))


@models(ptx.isspacep)
def _isspacep(thread: Thread, address: Pointer, space: str) -> bool:
    block = address.buffer.block
    if block:
        return space == "shared::cluster" or (space == "shared::cta" and block is thread.block)
    return space == ("local" if address.space == "local" else "global")
