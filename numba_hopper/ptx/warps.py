"""Leader election, warp reductions, and register reallocation between warpgroups."""

from typing import Annotated, Any, Literal

from numba_hopper.errors import Invalid
from numba_hopper.isa.declarations import instruction
from numba_hopper.isa.forms import asm, result, suffix
from numba_hopper.isa.kinds import Immediate, Requires, Value
from numba_hopper.isa.scalars import f32, pred, s32, u32
from numba_hopper.isa.targets import HOPPER_AND_BLACKWELL
from numba_hopper.isa.value_types import Number

_FLOAT = Requires("a float32 value", lambda bound: bound["value"].dtype == f32)

type LaneMask = Annotated[Any, Value(u32)]
type RegisterCount = Annotated[int, Immediate(range(24, 257, 8), example_values=(128,))]


@instruction("8.0")
def elect_sync(mask: LaneMask = 0xFFFFFFFF) -> bool:
    """Return true in exactly one of the lanes in `mask`, always the same one. All of them must call it.

    Unlike a test of the thread index, it tells ptxas that a single thread executes the branch, so that copies
    and their operands can use uniform registers.
    """
    elected = result("elected", pred)
    return asm(f"elect.sync _|{elected}, {mask}", elected)


@instruction("7.0")
def redux_sync(
    op: Literal["add", "min", "max", "and", "or", "xor"],
    value: Annotated[Any, Value((s32, u32, f32))],
    mask: LaneMask = 0xFFFFFFFF,
    *,
    abs: Annotated[bool, _FLOAT] = False,
    nan: Annotated[bool, _FLOAT] = False,
) -> Number:
    """Reduce an `int32` or `uint32` over the lanes in `mask`, in one instruction. All of them call it.

    `sm_100a` also has "min" and "max" of `float32`: of absolute values with `abs`, and propagating NaN with
    `nan`.
    """
    total = result("total", value.dtype)
    kind = "b32" if op in ("and", "or", "xor") else value.type
    text = f"redux.sync.{op}{suffix('abs', abs)}{suffix('NaN', nan)}.{kind} {total}, {value}, {mask}"
    if value.dtype != f32:
        return asm(text, total)
    if op not in ("min", "max"):
        raise Invalid(f"value is float32, but {op!r} takes int32 or uint32; use shuffles for floats")
    return asm(text, total, isa="8.6", targets="sm_100f")


@instruction("8.0", HOPPER_AND_BLACKWELL)
def setmaxnreg_inc(n: RegisterCount) -> None:
    """Raise this warpgroup's register count to `n` per thread, blocking until the registers are free.

    The kernel needs `launch_bounds=(threads, 1)`, which fixes the count at entry. The total over all
    warpgroups can never exceed the total at entry.
    """
    return asm(f"setmaxnreg.inc.sync.aligned.u32 {n}")


@instruction("8.0", HOPPER_AND_BLACKWELL)
def setmaxnreg_dec(n: RegisterCount) -> None:
    """Lower this warpgroup's register count to `n` per thread, and release the rest to the block's pool."""
    return asm(f"setmaxnreg.dec.sync.aligned.u32 {n}")
