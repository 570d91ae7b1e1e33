"""Hopper's asynchronous warpgroup MMA (WGMMA), which 128 threads issue together."""

from typing import Annotated, Any

from numba_hopper.errors import Invalid
from numba_hopper.isa.declarations import instruction, primitive
from numba_hopper.isa.forms import asm, suffix, trailing
from numba_hopper.isa.kinds import (
    Immediate,
    OneOf,
    Registers,
    Requires,
    Value,
    check_legal_value,
    with_element_count,
)
from numba_hopper.isa.scalars import bf16, e4m3, e5m2, f16, f32, s8, s32, u8, u32, u64
from numba_hopper.isa.targets import HOPPER
from numba_hopper.isa.value_types import Array, Number
from numba_hopper.ptx.mma_common import (
    INPUT_BITS,
    SPARSE,
    BType,
    InputTypes,
    Saturating,
    get_accumulator_type_name,
    get_input_type_name,
)
from numba_hopper.ptx.operands import U32, U64, PendingGroups, Predicate

WGMMA_N_VALUES = range(8, 257, 8)
INTEGER_N_VALUES = (8, 16, 24, *range(32, 257, 16))

_HALF = Requires("f16 or bf16 inputs", lambda bound: get_input_type_name(bound["atype"]) in ("f16", "bf16"))
_FLOAT = Requires("float inputs", lambda bound: bound["d"].dtype != s32)

type Accumulator = Annotated[Any, Registers("update", (f32, u32, s32))]
type MatrixA = Annotated[Any, OneOf(Value(u32, counts=(4,)), Value(u64))]
type Width = Annotated[int, Immediate(WGMMA_N_VALUES, example_values=WGMMA_N_VALUES)]
type InputType = Annotated[Any, InputTypes(bf16, f16, f32, e4m3, e5m2, s8, u8, "b1")]
type Sign = Annotated[int, Immediate((1, -1)), _FLOAT]


@instruction("8.0", HOPPER)
def wgmma_mma_async(
    d: Accumulator,
    a: MatrixA,
    b: U64,
    scale_d: Predicate = True,
    *,
    n: Width,
    atype: InputType,
    btype: BType = None,
    trans_a: Annotated[bool, _HALF] = False,
    trans_b: Annotated[bool, _HALF] = False,
    scale_a: Sign = 1,
    scale_b: Sign = 1,
    satfinite: Saturating = False,
    metadata: U32 = None,
    selector: Annotated[int, Immediate((0, 1)), SPARSE] = 0,
) -> None:
    """Start `d = a @ b + d` for a 64 x K matrix `a` and a K x `n` matrix `b`, where K spans 32 bytes.

    `d` is a local array of `n / 2` `float32` or `int32`, or of `n / 4` `uint32` that each hold two f16. `b`
    is a matrix descriptor, and `a` is one too or a tuple of four `uint32`. An operand in shared memory is
    K-major, or MN-major with `trans_a` or `trans_b`. A false `scale_d` ignores the old `d`.

    `atype=np.float32` multiplies as tf32, and "b1" computes a population count of the AND. `btype` may be the
    other fp8 or 8-bit integer type. With `metadata` the MMA is 2:4 sparse: K doubles, and `a` holds the
    elements that the metadata selects. `selector` chooses which two of every four threads supply it.

    Call it between `wgmma_fence` and `wgmma_commit_group`. Do not access `d` before `wgmma_wait_group`.
    """
    a_type, b_type = get_input_type_name(atype), get_input_type_name(atype if btype is None else btype)
    if a.count and trans_a:
        raise Invalid("trans_a needs a in shared memory, not in registers")
    if d.dtype == s32:
        check_legal_value("n", n, INTEGER_N_VALUES)
    if metadata and a_type == "b1":
        raise Invalid("a b1 MMA cannot be sparse")
    if selector and INPUT_BITS[a_type] == 8:
        raise Invalid("selector must be 0 for 8-bit types, where every thread supplies metadata")
    d = with_element_count(d, n // 4 if d.dtype == u32 else n // 2, f"n={n}")
    shape = f"m64n{n}k{(512 if metadata else 256) // INPUT_BITS[a_type]}"
    types = f"{get_accumulator_type_name(d)}.{a_type}.{b_type}{suffix('and.popc', a_type == 'b1')}"
    opcode = f"wgmma.mma_async{suffix('sp', metadata)}.sync.aligned.{shape}{suffix('satfinite', satfinite)}"
    sparsity = trailing(metadata, selector) if metadata else ""
    modifiers = [] if d.dtype == s32 else [scale_a, scale_b]
    if a_type in ("f16", "bf16"):
        modifiers += [int(trans_b)] if a.count else [int(trans_a), int(trans_b)]
    text = f"{opcode}.{types} {d:v}, {a}, {b}{sparsity}, {scale_d}{trailing(*modifiers)}"
    return asm(text, inputs=(d,), isa="8.4" if a_type != b_type else "8.2" if metadata else "")


@instruction("8.0", HOPPER)
def wgmma_fence() -> None:
    """Order this warpgroup's earlier register accesses before the MMAs that follow."""
    return asm("wgmma.fence.sync.aligned")


@instruction("8.0", HOPPER)
def wgmma_commit_group() -> None:
    """Commit this warpgroup's uncommitted MMAs as a wgmma-group, for `wgmma_wait_group`."""
    return asm("wgmma.commit_group.sync.aligned")


@instruction("8.0", HOPPER)
def wgmma_wait_group(n: PendingGroups) -> None:
    """Wait until at most `n` of this warpgroup's wgmma-groups are pending."""
    return asm(f"wgmma.wait_group.sync.aligned {n}")


@primitive
def fence_operand(value: Number | Array) -> Number:
    """Prevent the compiler from moving the computation or the uses of `value` across this point.

    It returns a scalar unchanged, or applies to each element of a local array, and emits no instruction. Use
    it on an accumulator before `wgmma_fence` and after `wgmma_wait_group`: arithmetic that is moved between
    those makes ptxas serialize the MMAs.
    """
