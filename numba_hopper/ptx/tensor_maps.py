"""Modifying a tensor map (CUtensorMap) on the device.

A map in memory is 128 `uint8`, aligned to 128 bytes. Copy a kernel's map there, replace fields, and release
it: with `tensormap_cp_fenceproxy` from shared memory, or `fence_proxy_tensormap("release")` in global memory.
A thread that uses it first calls `fence_proxy_tensormap("acquire", it)`.
"""

from typing import Annotated, Any

from numba_hopper.errors import Invalid
from numba_hopper.isa.arguments import Argument, Map
from numba_hopper.isa.declarations import instruction, primitive
from numba_hopper.isa.forms import asm, trailing
from numba_hopper.isa.kinds import Address, Bound, Choice, DependentKind, Immediate, Kind, Requires, Value
from numba_hopper.isa.scalars import u8, u32, u64
from numba_hopper.isa.targets import BLACKWELL, HOPPER_AND_BLACKWELL
from numba_hopper.isa.value_types import Addressable, TensorMapParameter
from numba_hopper.limits import (
    MAX_TMA_BOX_DIM,
    MAX_TMA_GLOBAL_DIM,
    MAX_TMA_STRIDE,
    TENSOR_MAP_BYTES,
    TMA_GLOBAL_ALIGNMENT,
)
from numba_hopper.ptx.bulk import check_fits
from numba_hopper.ptx.operands import Scope
from numba_hopper.ptx.tensor import MapOperand, check_native_map

_FIELDS: dict[str, Kind] = {
    "global_address": Address("global"),
    "global_dim": Value(u32, range(1, MAX_TMA_GLOBAL_DIM + 1)),
    "global_stride": Value(u64, range(0, MAX_TMA_STRIDE, TMA_GLOBAL_ALIGNMENT)),
    "box_dim": Value(u32, range(1, MAX_TMA_BOX_DIM + 1)),
    "element_stride": Value(u32, range(1, 9)),
    "rank": Immediate(range(1, 6)),
    "elemtype": Immediate(range(13)),
    "interleave_layout": Immediate(range(3)),
    "swizzle_mode": Immediate(range(4)),
    "swizzle_atomicity": Immediate(range(4)),
    "fill_mode": Immediate(range(2)),
}
# The innermost axis of each per-axis field, from which PTX counts ordinals.
INNERMOST_AXIS = {"global_dim": -1, "box_dim": -1, "element_stride": -1, "global_stride": -2}


def _get_axis_kind(bound: Bound) -> Kind:
    return Immediate(range(-5, INNERMOST_AXIS.get(bound["field"], -1) + 1), example_values=(-2,))


type Writable = Annotated[Any, Address("shared", "global", dtypes=(u8,), alignment=TENSOR_MAP_BYTES)]
type Field = Annotated[str, Choice(*_FIELDS)]
type MapAxis = Annotated[
    Any,
    DependentKind(_get_axis_kind),
    Requires("a per-axis field", lambda bound: bound["field"] in INNERMOST_AXIS),
]


@instruction("8.3")
def tensormap_copy(dst: Writable, tensor_map: MapOperand) -> None:
    """Copy a tensor map to memory, with ordinary loads and stores by one thread."""
    check_fits(TENSOR_MAP_BYTES, dst)
    check_native_map(tensor_map.argument)
    *first, load, store = (
        statement
        for offset in range(0, TENSOR_MAP_BYTES, 16)
        for statement in (
            f"ld.v2.b64 {{low, high}}, [{tensor_map}+{offset}]",
            f"st{dst.ss}.v2.b64 [{dst}+{offset}], {{low, high}}",
        )
    )
    return asm(store, before=";".join([".reg .b64 low, high", *first, load, ""]))


@primitive
def tensormap_at(address: Addressable, like: TensorMapParameter) -> TensorMapParameter:
    """Return the map in global memory at `address`, with the dtype, box and swizzle of the map `like`.

    It is accepted wherever a tensor map parameter is, including `tma.load` and `tma.store`.
    """


def check_map_at(address: Argument, like: Argument) -> None:
    """Check the arguments of `tensormap_at`."""
    Address("global", dtypes=(u8,)).accept("address", address, {})
    if not isinstance(like, Map):
        raise Invalid(f"like is {like}, but must be an nh.TensorMap that the kernel was passed")
    check_native_map(like)


@instruction("8.3", HOPPER_AND_BLACKWELL)
def tensormap_replace(
    field: Field,
    address: Writable,
    value: Annotated[Any, DependentKind(lambda bound: _FIELDS[bound["field"]])],
    axis: MapAxis = None,
) -> None:
    """Replace one field of a map in memory.

    "global_address" takes an array or a pointer, aligned to 16 bytes. "global_dim", "global_stride" (in
    bytes), "box_dim" and "element_stride" take a negative `axis`: -1 is the last. "rank" is the number of
    axes, and the other fields take PTX's codes.
    """
    check_fits(TENSOR_MAP_BYTES, address)
    if field in INNERMOST_AXIS and axis is None:
        raise Invalid(f"{field!r} has one value per axis; pass axis={INNERMOST_AXIS[field]} or lower")
    ordinal = None if axis is None else INNERMOST_AXIS[field] - axis
    bits = 64 if field in ("global_address", "global_stride") else 32
    opcode = f"tensormap.replace.tile.{field}{address.ss}.b1024.b{bits}"
    text = f"{opcode} [{address}]{trailing(ordinal, value - 1 if field == 'rank' else value)}"
    return asm(text, isa="8.6", targets=BLACKWELL) if field == "swizzle_atomicity" else asm(text)


@instruction("8.3")
def tensormap_cp_fenceproxy(
    dst: Annotated[Any, Address("global", dtypes=(u8,))],
    src: Annotated[Any, Address("shared", dtypes=(u8,), alignment=TENSOR_MAP_BYTES)],
    *,
    scope: Scope = "sys",
) -> None:
    """Copy a map from shared to global memory, and release it to TMA. The whole warp calls it."""
    check_fits(TENSOR_MAP_BYTES, src)
    opcode = f"tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.{scope}.sync.aligned"
    return asm(f"{opcode} [{dst}], [{src}], {TENSOR_MAP_BYTES}")
