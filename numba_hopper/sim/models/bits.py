"""Bit and byte manipulation."""

from collections.abc import Callable

from numba_hopper import ptx
from numba_hopper.isa.forms import Form
from numba_hopper.isa.scalars import s32
from numba_hopper.sim.core.threads import Thread
from numba_hopper.sim.models.registry import models

# The byte that each mode puts at position `i`, for the selector's low bits `s`.
_PATTERNS: dict[str, Callable[[int, int], int]] = {
    "f4e": lambda i, s: i + s,
    "b4e": lambda i, s: (s - i) % 8,
    "rc8": lambda i, s: s,
    "ecl": max,
    "ecr": min,
    "rc16": lambda i, s: s % 2 * 2 + i % 2,
}


@models(ptx.prmt)
def _prmt(thread: Thread, a: int, b: int, selector: int, mode: str | None) -> int:
    source = (b << 32 | a).to_bytes(8, "little")
    picks = [_PATTERNS[mode](i, selector & 3) if mode else selector >> 4 * i & 15 for i in range(4)]
    return int.from_bytes([255 * (source[n & 7] >> 7) if n & 8 else source[n] for n in picks], "little")


@models(ptx.lop3)
def _lop3(thread: Thread, a: int, b: int, c: int, table: int) -> int:
    rows = (row for row in range(8) if table >> row & 1)
    return sum((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)


def _limit_shift(amount: int, mode: str) -> int:
    return min(amount, 32) if mode == "clamp" else amount % 32


@models(ptx.shf)
def _shf(thread: Thread, direction: str, low: int, high: int, amount: int, mode: str) -> int:
    amount = _limit_shift(amount, mode)
    return (high << 32 | low) >> (32 - amount if direction == "l" else amount)


@models(ptx.bmsk)
def _bmsk(thread: Thread, start: int, length: int, mode: str) -> int:
    return (1 << _limit_shift(length, mode)) - 1 << _limit_shift(start, mode)


@models(ptx.bfind)
def _bfind(thread: Thread, form: Form, value: int, shiftamt: bool) -> int:
    length = max(value, ~value).bit_length()
    return 8 * form.inputs["value"].nbytes - length if shiftamt and length else length - 1


@models(ptx.dp4a)
def _dp4a(thread: Thread, form: Form, a: int, b: int, c: int) -> int:
    def byte(name: str, word: int, i: int) -> int:
        value = word >> 8 * i & 255
        return value - 256 if value > 127 and form.inputs[name].dtype == s32 else value

    return c + sum(byte("a", a, i) * byte("b", b, i) for i in range(4))
