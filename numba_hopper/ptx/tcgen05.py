"""Blackwell's tensor memory (TMEM): 512 columns of 128 lanes of 32 bits in each block.

An address has the lane in its upper 16 bits and the column in the lower. Warp `w` can access only the 32
lanes from `32 * (w % 4)`. All the tcgen05 calls of a kernel have the same `cta_group`: 2 makes the blocks of
ranks `2 * i` and `2 * i + 1` a CTA pair.
"""

from typing import Annotated, Any, Literal

from numba_hopper.errors import Invalid
from numba_hopper.isa.declarations import instruction
from numba_hopper.isa.forms import Operand, asm, suffix, trailing
from numba_hopper.isa.kinds import (
    Address,
    Choice,
    DependentKind,
    Immediate,
    Registers,
    Requires,
    Value,
    check_legal_value,
    with_element_count,
)
from numba_hopper.isa.scalars import f32, s32, u32
from numba_hopper.isa.targets import DATACENTER_BLACKWELL, DATACENTER_BLACKWELL_SPECIFIC
from numba_hopper.layout.tensor_memory import ALLOCATION_SIZES, REGISTERS
from numba_hopper.limits import TMEM_COLUMNS
from numba_hopper.ptx.operands import U32, U64, WORDS, AnyBarrier, BlockMask, CtaGroup

_REPEATS = (1, 2, 4, 8, 16, 32, 64, 128)
_BROADCASTS = {"64x128b": ("warpx2::02_13", "warpx2::01_23"), "32x128b": ("warpx4",)}
_OF_FLOATS = Requires("float32 values", lambda bound: bound["values"].dtype == f32)

type Columns = Annotated[Any, Value(u32, ALLOCATION_SIZES)]
type Shape = Literal["32x32b", "16x64b", "16x128b", "16x256b", "16x32bx2"]
type Repeats = Annotated[Any, Immediate(_REPEATS, example_values=_REPEATS)]
type HalfOffset = Annotated[
    Any,
    Immediate(range(TMEM_COLUMNS), example_values=(128,)),
    Requires('shape="16x32bx2"', lambda bound: bound["shape"] == "16x32bx2"),
]

tcgen05 = instruction("8.6", DATACENTER_BLACKWELL)


@tcgen05
def tcgen05_alloc(
    slot: Annotated[Any, Address("shared", dtypes=WORDS)], columns: Columns, *, cta_group: CtaGroup = 1
) -> None:
    """Allocate `columns`, blocking until they are free, and write their address to `slot`.

    One whole warp calls it. `columns` is a power of two from 32 to 512, and at most the size of the block's
    previous allocation.
    """
    return asm(f"tcgen05.alloc.cta_group::{cta_group}.sync.aligned.shared::cta.b32 [{slot}], {columns}")


@tcgen05
def tcgen05_dealloc(taddr: U32, columns: Columns, *, cta_group: CtaGroup = 1) -> None:
    """Free an allocation, which a block must do before it exits. One whole warp calls it."""
    return asm(f"tcgen05.dealloc.cta_group::{cta_group}.sync.aligned.b32 {taddr}, {columns}")


@tcgen05
def tcgen05_relinquish_alloc_permit(*, cta_group: CtaGroup = 1) -> None:
    """Give up the right to allocate, so that another block can start. One whole warp calls it."""
    return asm(f"tcgen05.relinquish_alloc_permit.cta_group::{cta_group}.sync.aligned")


def _resolve_transfer(
    values: Operand, shape: str, num: int | None, half_offset: int | None
) -> tuple[Operand, str]:
    """Return the registers that a load or a store moves, and its shape and repeat-count qualifiers."""
    registers_per_repeat = REGISTERS[shape]
    if shape == "16x32bx2" and half_offset is None:
        raise Invalid('shape="16x32bx2" needs half_offset, the columns between its two halves')
    if num is None:
        if values.count is None:
            raise Invalid("the length of values is not known here; pass num")
        check_legal_value(
            "the length of values", values.count, [n for n in _REPEATS if n >= registers_per_repeat]
        )
        num = values.count // registers_per_repeat
    check_legal_value("num", num, [n for n in _REPEATS if n * registers_per_repeat <= 128])
    return with_element_count(
        values, num * registers_per_repeat, f"{shape} with num={num}"
    ), f"sync.aligned.{shape}.x{num}"


@tcgen05
def tcgen05_ld(
    values: Annotated[Any, Registers("write", (f32, u32, s32))],
    taddr: U32,
    *,
    shape: Shape = "32x32b",
    num: Repeats = None,
    half_offset: HalfOffset = None,
    pack: bool = False,
) -> None:
    """Start a load into `values`, which is readable after `tcgen05_wait_ld`. The whole warp calls it.

    `shape` is lanes by bits, repeated `num` times along the columns: by default until `values` is full. With
    "32x32b", each thread gets consecutive columns of its own lane. `pack` packs the low halves of two columns
    into each register.
    """
    values, qualifiers = _resolve_transfer(values, shape, num, half_offset)
    opcode = f"tcgen05.ld.{qualifiers}{suffix('pack::16b', pack)}.b32"
    return asm(f"{opcode} {values:v}, [{taddr}]{trailing(half_offset)}", inputs=(values,))


@instruction("8.8", "sm_103f sm_110f")
def tcgen05_ld_red(
    op: Literal["min", "max"],
    values: Annotated[Any, Registers("write", (f32, u32, s32))],
    reduced: Annotated[Any, DependentKind(lambda bound: Registers("write", (bound["values"].dtype,)))],
    taddr: U32,
    *,
    shape: Literal["32x32b", "16x32bx2"] = "32x32b",
    num: Repeats = None,
    half_offset: HalfOffset = None,
    abs: Annotated[bool, _OF_FLOATS] = False,
    nan: Annotated[bool, _OF_FLOATS] = False,
) -> None:
    """As `tcgen05_ld` of two registers or more, and put each thread's minimum or maximum in `reduced`.

    `reduced` is a register array of one element, which is also readable after `tcgen05_wait_ld`. `abs`
    reduces the absolute values. With `nan`, any NaN makes the result NaN; otherwise NaNs are ignored.
    """
    values, qualifiers = _resolve_transfer(values, shape, num, half_offset)
    if values.count == 1:
        raise Invalid("values has 1 element, but a reduction takes at least 2; use tcgen05_ld")
    reduced = with_element_count(reduced, 1, "the reduction")
    opcode = f"tcgen05.ld.red.{qualifiers}.{values.type}.{op}{suffix('abs', abs)}{suffix('NaN', nan)}"
    return asm(f"{opcode} {values:v}, {reduced}, [{taddr}]{trailing(half_offset)}", inputs=(values, reduced))


@tcgen05
def tcgen05_st(
    taddr: U32,
    values: Annotated[Any, Registers("read", (f32, u32, s32))],
    *,
    shape: Shape = "32x32b",
    num: Repeats = None,
    half_offset: HalfOffset = None,
    unpack: bool = False,
) -> None:
    """Start a store of `values`, the inverse of `tcgen05_ld`. It is complete after `tcgen05_wait_st`."""
    values, qualifiers = _resolve_transfer(values, shape, num, half_offset)
    opcode = f"tcgen05.st.{qualifiers}{suffix('unpack::16b', unpack)}.b32"
    return asm(f"{opcode} [{taddr}]{trailing(half_offset)}, {values:v}", inputs=(values,))


@tcgen05
def tcgen05_wait_ld() -> None:
    """Wait for this thread's `tcgen05_ld`s. The whole warp calls it."""
    return asm("tcgen05.wait::ld.sync.aligned")


@tcgen05
def tcgen05_wait_st() -> None:
    """Wait for this thread's `tcgen05_st`s. The whole warp calls it."""
    return asm("tcgen05.wait::st.sync.aligned")


@tcgen05
def tcgen05_fence_before_thread_sync() -> None:
    """Order this thread's earlier tcgen05 operations before the barrier or the arrival that follows."""
    return asm("tcgen05.fence::before_thread_sync")


@tcgen05
def tcgen05_fence_after_thread_sync() -> None:
    """Order this thread's later tcgen05 operations after the preceding barrier or wait."""
    return asm("tcgen05.fence::after_thread_sync")


@tcgen05
def tcgen05_commit(bar: AnyBarrier, *, multicast: BlockMask = None, cta_group: CtaGroup = 1) -> None:
    """Arrive once on `bar` when this thread's earlier MMAs, copies and shifts have completed.

    `multicast` has a bit per cluster rank; the arrival then goes to the same offset in each selected block.
    """
    opcode = f"tcgen05.commit.cta_group::{cta_group}.mbarrier::arrive::one.shared::cluster"
    return asm(f"{opcode}{suffix('multicast::cluster', multicast)}.b64 [{bar}]{trailing(multicast)}")


@tcgen05
def tcgen05_cp(
    taddr: U32,
    descriptor: U64,
    *,
    shape: Literal["128x256b", "128x128b", "64x128b", "32x128b", "4x256b"],
    multicast: Annotated[
        Any, DependentKind(lambda bound: Choice(*_BROADCASTS.get(bound["shape"], [None])))
    ] = None,
    decompress: Literal[None, "b6x16_p32", "b4x16_p64"] = None,
    cta_group: CtaGroup = 1,
) -> None:
    """Start copying a matrix from shared to tensor memory. One thread calls it, then `tcgen05_commit`.

    "32x128b" is broadcast to the lanes of all four warps, and "64x128b" to the warp pairs that `multicast`
    names. `decompress` widens 6-bit or 4-bit elements to bytes.
    """
    multicast = "warpx4" if shape == "32x128b" else multicast
    if shape == "64x128b" and not multicast:
        raise Invalid('shape="64x128b" needs multicast="warpx2::02_13" or "warpx2::01_23"')
    formats = suffix(f"b8x16.{decompress}", decompress)
    return asm(
        f"tcgen05.cp.cta_group::{cta_group}.{shape}{suffix(multicast)}{formats} [{taddr}], {descriptor}"
    )


@instruction("8.6", DATACENTER_BLACKWELL_SPECIFIC)
def tcgen05_shift(taddr: U32, *, cta_group: CtaGroup = 1) -> None:
    """Start shifting 8 columns by one lane in each warp's 32. One thread calls it, then `tcgen05_commit`."""
    return asm(f"tcgen05.shift.cta_group::{cta_group}.down [{taddr}]")
