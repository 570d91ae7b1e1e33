"""Block-scaled warp-level MMA, on compute capability 12: each block of 16 or 32 along K has a scale factor.

A scale factor is a byte: "ue8m0" is the power of two `2 ** (byte - 127)`, and "ue4m3" a non-negative e4m3.
"""

from typing import Annotated, Any, Literal

from numba_hopper.errors import Invalid
from numba_hopper.isa.declarations import instruction
from numba_hopper.isa.forms import asm
from numba_hopper.isa.kinds import (
    Bound,
    Choice,
    DependentKind,
    Immediate,
    Registers,
    Value,
    with_element_count,
)
from numba_hopper.isa.scalars import e4m3, e5m2, f32, u32
from numba_hopper.ptx.mma_common import get_input_type_name
from numba_hopper.ptx.operands import U32

# By kind, the scale factors per row of `a`, with the default first.
_SCALE_COUNTS = {"mxf8f6f4": (1,), "mxf4": (2,), "mxf4nvf4": (4, 2)}


def get_scale_count(kind: str, scale_vec: int | None) -> int:
    """Return the number of scale factors per row of `a` and per column of `b`."""
    return scale_vec or _SCALE_COUNTS[kind][0]


def get_scale_type(kind: str, scale_vec: int | None, stype: str | None) -> str:
    """Return the PTX type of the scale factors."""
    return stype or ("ue4m3" if get_scale_count(kind, scale_vec) == 4 else "ue8m0")


def _get_input_choices(bound: Bound) -> Choice:
    return Choice(e4m3, e5m2, "e3m2", "e2m3", "e2m1") if bound["kind"] == "mxf8f6f4" else Choice("e2m1")


type InputType = Annotated[Any, DependentKind(_get_input_choices)]
type ScaleCount = Annotated[Any, DependentKind(lambda bound: Choice(*_SCALE_COUNTS[bound["kind"]]))]
type FirstByte = Annotated[
    int,
    DependentKind(lambda bound: Immediate(range(0, 4, get_scale_count(bound["kind"], bound["scale_vec"])))),
]


@instruction("8.7", "sm_120f")
def mma_sync_block_scale(
    d: Annotated[Any, Registers("update", (f32,))],
    a: Annotated[Any, Value(u32, counts=(4,))],
    b: Annotated[Any, Value(u32, counts=(2,))],
    scale_a: U32,
    scale_b: U32,
    *,
    kind: Literal["mxf8f6f4", "mxf4", "mxf4nvf4"],
    atype: InputType = "e2m1",
    btype: InputType = None,
    scale_vec: ScaleCount = None,
    stype: Literal[None, "ue8m0", "ue4m3"] = None,
    byte_id_a: FirstByte = 0,
    thread_id_a: Annotated[int, Immediate(range(2))] = 0,
    byte_id_b: FirstByte = 0,
    thread_id_b: Annotated[int, Immediate(range(4))] = 0,
) -> None:
    """Compute `d += (a * scale_a) @ (b * scale_b)` for 16 x 8 results, with the fragments of `mma_sync`.

    "mxf8f6f4" has K = 32 and an element per byte: a 6-bit one in bits 0 to 5, and "e2m1" in bits 2 to 5. The
    other kinds have K = 64 and two elements per byte. `scale_vec` is the number of scale factors along K: 1
    for "mxf8f6f4", 2 for "mxf4", and 4 or 2 for "mxf4nvf4". `stype` defaults to "ue4m3" for 4 of them.

    The factors are consecutive bytes of a word, from `byte_id`. Lane `4 * (row % 8) + 2 * thread_id_a +
    row // 8` supplies those of a row of `a`, and lane `4 * column + thread_id_b` those of a column of `b`.
    """
    count, scale_type = get_scale_count(kind, scale_vec), get_scale_type(kind, scale_vec, stype)
    if scale_type == "ue4m3" and count != 4:
        raise Invalid(f'stype="ue4m3" needs kind="mxf4nvf4" with 4 scale factors, but scale_vec is {count}')
    shape = "m16n8k32" if kind == "mxf8f6f4" else "m16n8k64"
    d = with_element_count(d, 4, shape)
    inputs = ".".join(map(get_input_type_name, (atype, atype if btype is None else btype)))
    opcode = f"mma.sync.aligned.{shape}.row.col.kind::{kind}.block_scale.scale_vec::{count}X"
    scales = f"{scale_a}, {{{byte_id_a}, {thread_id_a}}}, {scale_b}, {{{byte_id_b}, {thread_id_b}}}"
    return asm(
        f"{opcode}.f32.{inputs}.f32.{scale_type} {d:v}, {a:v}, {b:v}, {d:v}, {scales}",
        inputs=(d,),
        isa="9.1" if (count, scale_type) == (4, "ue8m0") else "",
    )
