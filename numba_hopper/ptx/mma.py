"""Warp-level matrix multiply-accumulate (`mma.sync`), on fragments in the registers of 32 threads."""

import re
from typing import Annotated, Any, Literal

from numba_hopper.errors import Invalid
from numba_hopper.isa.declarations import instruction
from numba_hopper.isa.forms import Operand, asm, suffix, trailing
from numba_hopper.isa.kinds import (
    Bound,
    Choice,
    DependentKind,
    Immediate,
    Registers,
    Requires,
    Value,
    check_legal_value,
    format_alternatives,
    with_element_count,
)
from numba_hopper.isa.scalars import bf16, e4m3, e5m2, f16, f32, f64, s8, s32, u8, u32
from numba_hopper.ptx.mma_common import (
    INPUT_BITS,
    SPARSE,
    BType,
    InputTypes,
    Saturating,
    get_accumulator_type_name,
    get_input_type_name,
)
from numba_hopper.ptx.operands import U32

# By input type, with the default first. A sparse shape has twice the K of a dense one with 16 rows.
_SHAPES = {
    "f64": ("m16n8k16", "m16n8k8", "m16n8k4", "m8n8k4"),
    "tf32": ("m16n8k8", "m16n8k4"),
    "f16": ("m16n8k16", "m16n8k8", "m8n8k4"),
    "bf16": ("m16n8k16", "m16n8k8"),
    **dict.fromkeys(("e4m3", "e5m2"), ("m16n8k32", "m16n8k16")),
    **dict.fromkeys(("s8", "u8"), ("m16n8k32", "m16n8k16", "m8n8k16")),
    **dict.fromkeys(("s4", "u4"), ("m16n8k64", "m16n8k32", "m8n8k32")),
    "b1": ("m16n8k256", "m16n8k128", "m8n8k128"),
}
_SPARSE_SHAPES = {
    "tf32": ("m16n8k16", "m16n8k8"),
    **dict.fromkeys(("f16", "bf16"), ("m16n8k32", "m16n8k16")),
    **dict.fromkeys(("e4m3", "e5m2"), ("m16n8k64",)),
    **dict.fromkeys(("s8", "u8"), ("m16n8k64", "m16n8k32")),
    **dict.fromkeys(("s4", "u4"), ("m16n8k128", "m16n8k64")),
}


def get_shapes(atype: Any, sparse: object) -> tuple[str, ...]:
    """Return the MMA shapes of the input type `atype`, the default first."""
    return (_SPARSE_SHAPES if sparse else _SHAPES).get(get_input_type_name(atype), ())


def parse_shape(shape: str) -> tuple[int, int, int]:
    """Return (M, N, K) of a shape such as "m16n8k16"."""
    m, n, k = map(int, re.findall(r"\d+", shape))
    return m, n, k


def get_selector_count(k: int, bits: int) -> int:
    """Return the number of legal sparsity selectors for `k` elements of `bits` bits."""
    return 64 // {32: 2 * k, 4: k // 2}.get(bits, k)


def _is_quadpair_mma(bound: Bound) -> bool:
    return get_input_type_name(bound["atype"]) == "f16" and bound["shape"] == "m8n8k4"


def _get_fragment_kind(bound: Bound) -> Value:
    return Value(f64 if bound["d"].dtype == f64 else u32, counts=(None, 1, 2, 4, 8))


def _check_registers(fragment: Operand, bits: int, shape: str) -> None:
    count = bits // (8 * fragment.dtype.itemsize)
    if fragment.width != count:
        raise Invalid(f"{fragment.name} has {fragment.width} registers, but {shape} takes {count}")


type Fragment = Annotated[Any, DependentKind(_get_fragment_kind)]
type Shape = Annotated[
    Any, DependentKind(lambda bound: Choice(*get_shapes(bound["atype"], bound["metadata"])))
]
type Layout = Annotated[Literal["row", "col"], Requires('f16 with shape="m8n8k4"', _is_quadpair_mma)]
type BitOp = Annotated[
    Literal["and", "xor"], Requires('atype="b1"', lambda bound: get_input_type_name(bound["atype"]) == "b1")
]


@instruction("7.8")
def mma_sync(
    d: Annotated[Any, Registers("update", (f32, u32, s32, f64))],
    a: Fragment,
    b: Fragment,
    *,
    atype: Annotated[Any, InputTypes(bf16, f16, f32, f64, e4m3, e5m2, s8, u8, "s4", "u4", "b1")],
    btype: BType = None,
    metadata: U32 = None,
    selector: Annotated[int, Immediate(range(4)), SPARSE] = 0,
    shape: Shape = None,
    satfinite: Saturating = False,
    op: BitOp = "and",
    alayout: Layout = "row",
    blayout: Layout = "col",
) -> None:
    """Compute `d += a @ b`. The default shape is 16 x 8 with the largest K: "m16n8k16" for 16-bit inputs.

    `d` is a local array, or a pointer into one, of four `float32`, `int32` or `float64` (two for 8 rows), or
    of two `uint32` that each hold two f16. `a` and `b` are tuples of `uint32`, as `ldmatrix` returns them, or
    of `float64`. `atype=np.float32` multiplies as tf32; `btype` may be the other fp8 or integer type. With
    `metadata` the MMA is 2:4 sparse: K doubles, and `a` holds the elements that the metadata selects, in
    ascending order. `selector` chooses which of every four threads supply the metadata.
    """
    a_type, b_type = get_input_type_name(atype), get_input_type_name(atype if btype is None else btype)
    if metadata and (a_type not in _SPARSE_SHAPES or (a_type[0] == "e" and d.dtype != f32)):
        raise Invalid(
            f"there is no sparse MMA of {atype} into {d.dtype}; use {format_alternatives(_SPARSE_SHAPES)}"
        )
    shape = shape or get_shapes(atype, metadata)[0]
    (m, n, k), bits = parse_shape(shape), INPUT_BITS[a_type]
    threads = 8 if (a_type, shape) == ("f16", "m8n8k4") else 32
    _check_registers(a, m * k * bits // threads // (2 if metadata else 1), shape)
    _check_registers(b, n * k * bits // threads, shape)
    d = with_element_count(d, m * n // threads // (2 if d.dtype == u32 else 1), shape)
    if metadata:
        check_legal_value("selector", selector, range(get_selector_count(k, bits)))
    d_type = get_accumulator_type_name(d)
    opcode = f"mma{suffix('sp::ordered_metadata', metadata)}.sync.aligned.{shape}.{alayout}.{blayout}"
    opcode += suffix("satfinite", satfinite)
    types = f".{d_type}.{a_type}.{b_type}.{d_type}{suffix(f'{op}.popc', bits == 1)}"
    sparsity = trailing(metadata, selector) if metadata else ""
    fp8_isa = "8.4" if (k, d_type) == (32, "f32") else "8.7"
    isa = "8.5" if metadata else fp8_isa if a_type[0] == "e" else ""
    return asm(f"{opcode}{types} {d:v}, {a:v}, {b:v}, {d:v}{sparsity}", inputs=(d,), isa=isa)
