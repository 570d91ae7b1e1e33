"""Blackwell's `tcgen05.mma` (UMMA in CUTLASS): asynchronous MMAs into tensor memory, issued by one thread.

Each starts `d = a @ b + d`, or `d = a @ b` if `enable_input_d` is false; `tcgen05_commit` signals completion.
`d` is an address in tensor memory. `b` is a `tmem.matrix_descriptor`, and `a` is one too, or an address with
`a_in_tmem`. `idesc`, a `tmem.instruction_descriptor`, has the shape and the types. `metadata` is the address
of the sparsity metadata of `a`. `collector` keeps an operand in the tensor core's collector buffer from one
MMA ("fill") to the next ("use", "lastuse").
"""

from dataclasses import replace
from typing import Annotated, Any, Literal

from numba_hopper.errors import Invalid
from numba_hopper.isa.declarations import instruction
from numba_hopper.isa.forms import Asm, Operand, asm, suffix, trailing
from numba_hopper.isa.kinds import Choice, DependentKind, Immediate, Requires, Value
from numba_hopper.isa.scalars import u32
from numba_hopper.isa.targets import DATACENTER_BLACKWELL, DATACENTER_BLACKWELL_SPECIFIC
from numba_hopper.ptx.operands import U32, U64, CtaGroup, Predicate

_USES = ("fill", "use", "lastuse", "discard")
_SCALE_VECTORS = {
    "mxf8f6f4": ("block32", "scale_vec::1X"),
    "mxf4": ("block32", "scale_vec::2X"),
    "mxf4nvf4": ("block16", "block32", "scale_vec::2X", "scale_vec::4X"),
}

type Kind = Literal["f16", "tf32", "f8f6f4", "i8"]
type CollectorA = Annotated[Any, Choice(*(f"a::{use}" for use in _USES))]
type CollectorB = Annotated[Any, Choice(*(f"b{i}::{use}" for i in range(4) for use in _USES))]
type LaneMasks = Annotated[Any, DependentKind(lambda bound: Value(u32, counts=(4 * bound["cta_group"],)))]
type InputScale = Annotated[
    Any,
    Immediate(range(16), example_values=(1,)),
    Requires('kind="f16" or "tf32"', lambda bound: bound["kind"] in ("f16", "tf32")),
]


def _make_mma(
    opcode: str,
    matrices: tuple[Operand, Operand, Operand],
    a_in_tmem: bool,
    metadata: Operand | None,
    trailing_operands: str,
    targets: str = "",
    isa: str = "",
) -> Asm:
    d, a, b = matrices
    if a_in_tmem:
        a = replace(a, dtype=u32)
    a_text, sparsity = f"[{a}]" if a_in_tmem else f"{a}", f", [{metadata}]" if metadata else ""
    targets = targets or ("sm_100a sm_110a" if "kind::i8" in opcode else "")
    return asm(
        f"{opcode} [{d}], {a_text}, {b}{sparsity}, {trailing_operands}", inputs=(a,), targets=targets, isa=isa
    )


@instruction("8.6", DATACENTER_BLACKWELL)
def tcgen05_mma(
    d: U32,
    a: U64,
    b: U64,
    idesc: U32,
    enable_input_d: Predicate = True,
    *,
    kind: Kind,
    cta_group: CtaGroup = 1,
    a_in_tmem: bool = False,
    metadata: U32 = None,
    ashift: Annotated[bool, Requires("a_in_tmem=True", lambda bound: bound["a_in_tmem"])] = False,
    collector: CollectorA = None,
    disable_output_lane: LaneMasks = None,
    scale_input_d: InputScale = None,
) -> None:
    """Start an MMA of 16-bit floats, tf32, floats of 8 bits or fewer, or 8-bit integers.

    `disable_output_lane` has four words per block, with a bit for each lane of `d` that is not updated.
    `scale_input_d` divides the old `d` by that power of two. `ashift` shifts `a` by one row afterwards.
    """
    if ashift and collector in ("a::fill", "a::use"):
        raise Invalid(f"ashift changes a, so collector cannot be {collector!r}")
    opcode = f"tcgen05.mma{suffix('sp', metadata)}.cta_group::{cta_group}.kind::{kind}"
    opcode += suffix("ashift", ashift) + suffix(f"collector::{collector}", collector)
    trailing_operands = f"{idesc}{trailing(disable_output_lane, enable_input_d, scale_input_d)}"
    return _make_mma(
        opcode,
        (d, a, b),
        a_in_tmem,
        metadata,
        trailing_operands,
        "" if scale_input_d is None else "sm_100f",
    )


@instruction("8.6", DATACENTER_BLACKWELL)
def tcgen05_mma_block_scale(
    d: U32,
    a: U64,
    b: U64,
    idesc: U32,
    scale_a: U32,
    scale_b: U32,
    enable_input_d: Predicate = True,
    *,
    kind: Literal["mxf8f6f4", "mxf4", "mxf4nvf4"],
    block: Annotated[Any, DependentKind(lambda bound: Choice(*_SCALE_VECTORS[bound["kind"]]))],
    cta_group: CtaGroup = 1,
    a_in_tmem: bool = False,
    metadata: U32 = None,
    collector: CollectorA = None,
) -> None:
    """Start a block-scaled MMA, with a scale factor for every 16 or 32 elements along K, as `block` selects.

    `scale_a` and `scale_b` are the addresses of the scale factors in tensor memory.
    """
    opcode = f"tcgen05.mma{suffix('sp', metadata)}.cta_group::{cta_group}.kind::{kind}.block_scale.{block}"
    opcode += suffix(f"collector::{collector}", collector)
    trailing_operands = f"{idesc}, [{scale_a}], [{scale_b}], {enable_input_d}"
    targets = DATACENTER_BLACKWELL_SPECIFIC if metadata and kind != "mxf8f6f4" else ""
    requirements = (
        (targets, "8.8")
        if block.startswith("block")
        else ("sm_100a sm_107a", "8.7" if kind == "mxf4nvf4" else "")
    )
    return _make_mma(opcode, (d, a, b), a_in_tmem, metadata, trailing_operands, *requirements)


@instruction("8.6", DATACENTER_BLACKWELL)
def tcgen05_mma_ws(
    d: U32,
    a: U64,
    b: U64,
    idesc: U32,
    enable_input_d: Predicate = True,
    *,
    kind: Kind,
    a_in_tmem: bool = False,
    metadata: U32 = None,
    collector: CollectorB = None,
    zero_column_mask: U64 = None,
) -> None:
    """Start a weight-stationary MMA in one block. `zero_column_mask` describes columns of `b` to zero."""
    opcode = f"tcgen05.mma.ws{suffix('sp', metadata)}.cta_group::1.kind::{kind}"
    opcode += suffix(f"collector::{collector}", collector)
    trailing_operands = f"{idesc}{trailing(enable_input_d, zero_column_mask)}"
    return _make_mma(opcode, (d, a, b), a_in_tmem, metadata, trailing_operands)
