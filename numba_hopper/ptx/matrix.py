"""Loads and stores of 8x8 matrices of 16-bit elements between shared memory and a warp's registers.

Lane `8 * i + r` supplies the address of row `r` of matrix `i`, which is 16 bytes long. Of each matrix, lane
`l` holds one `uint32`: row `l // 4`, columns `2 * (l % 4)` and the next. `trans` transposes.
"""

from typing import Annotated, Any

from numba_hopper.isa.declarations import instruction
from numba_hopper.isa.forms import asm, result, suffix
from numba_hopper.isa.kinds import Address, Immediate, Value
from numba_hopper.isa.scalars import u32
from numba_hopper.isa.value_types import Numbers

type Row = Annotated[Any, Address("shared", alignment=16)]
type Matrices = Annotated[int, Immediate((1, 2, 4), example_values=(1, 2, 4))]
type Fragments = Annotated[Any, Value(u32, counts=(None, 1, 2, 4))]


@instruction("7.8")
def ldmatrix(address: Row, count: Matrices = 1, *, trans: bool = False) -> Numbers:
    """Load one matrix as a `uint32` per lane, or `count` of them as a tuple. The whole warp calls it."""
    value = result("value", u32, count if count > 1 else None)
    opcode = f"ldmatrix.sync.aligned.m8n8.x{count}{suffix('trans', trans)}.shared::cta.b16"
    return asm(f"{opcode} {value:v}, [{address}]", value)


@instruction("7.8")
def stmatrix(address: Row, value: Fragments, *, trans: bool = False) -> None:
    """Store one matrix from a `uint32` per lane, or 2 or 4 from a tuple. The whole warp calls it."""
    opcode = f"stmatrix.sync.aligned.m8n8.x{value.width}{suffix('trans', trans)}.shared::cta.b16"
    return asm(f"{opcode} [{address}], {value:v}")


@instruction("7.8")
def movmatrix(value: Annotated[Any, Value(u32)]) -> Numbers:
    """Transpose one matrix that is in registers. The whole warp calls it."""
    out = result("out", u32)
    return asm(f"movmatrix.sync.aligned.m8n8.trans.b16 {out}, {value}", out)
