"""TMA tensor copies: one box of a tensor map (CUtensorMap) of 1 to 5 dimensions.

`coords` is the index of the box's first element, in NumPy order. The last coordinate must be on a 16-byte
boundary. The shared address is aligned to 128 bytes, or to 8 times the map's swizzle.
"""

import math
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

from numba_hopper.errors import Invalid
from numba_hopper.isa.arguments import Argument, Constant, Map, Memory, Vector
from numba_hopper.isa.declarations import instruction
from numba_hopper.isa.forms import Asm, Operand, asm, suffix
from numba_hopper.isa.kinds import Address, TensorMap, Value
from numba_hopper.isa.scalars import bf16, c128, f16, f32, s32, u64
from numba_hopper.isa.targets import DATACENTER_BLACKWELL
from numba_hopper.layout.tensor_maps import MAX_COMPLEX128_COLUMNS
from numba_hopper.layout.tiles import get_swizzle_alignment
from numba_hopper.limits import TMA_GLOBAL_ALIGNMENT, TMA_SHARED_ALIGNMENT
from numba_hopper.ptx.bulk import (
    COMPLETE_TX,
    GLOBAL_REDUCTIONS,
    check_fits,
    check_same_block,
    format_copy_options,
)
from numba_hopper.ptx.operands import WORDS, AnyBarrier, BlockMask, CachePolicy, Reduction, get_reduction_type

type MapOperand = Annotated[Any, TensorMap()]
type Coords = Annotated[Any, Value(s32, range(-(2**31), 2**31), counts=(1, 2, 3, 4, 5))]
type BoxSource = Annotated[Any, Address("shared", alignment=TMA_SHARED_ALIGNMENT)]
type BoxTarget = Annotated[Any, Address("shared", "remote", alignment=TMA_SHARED_ALIGNMENT)]
type LoadGroup = Literal[None, 1, 2]

_BOUNDARY = f"{TMA_GLOBAL_ALIGNMENT}-byte boundary"
_REDUCTIONS = {**GLOBAL_REDUCTIONS, "add": (*WORDS, u64, f16, bf16, f32)}


def check_box(
    tensor_map: Operand, coords: Operand, buffer: Operand | None = None, im2col: bool = False
) -> None:
    """Check `coords` and a shared `buffer` against the compile-time layout of `tensor_map`."""
    layout = tensor_map.argument
    if not isinstance(layout, Map) or not isinstance(coords.argument, Vector):
        return
    if im2col != bool(layout.im2col_rank):
        raise Invalid("the im2col copies take an nh.Im2colMap, and all others an nh.TensorMap")
    if im2col:
        check_native_map(layout)
    rank = layout.im2col_rank or len(layout.box)
    if coords.count != rank:
        raise Invalid(f"coords has {coords.count} entries, but the tensor map has {rank} axes")
    check_column(layout, coords.argument.items[-1])
    check_buffer(layout, buffer)


def check_column(layout: Map, column: Argument | None) -> None:
    """Raise `Invalid` if `column` is a constant that is not on a 16-byte boundary."""
    unit = TMA_GLOBAL_ALIGNMENT // layout.dtype.itemsize
    if isinstance(column, Constant) and column.value % unit:
        raise Invalid(
            f"the box starts at column {column.value} of {layout.dtype}, but must start on a {_BOUNDARY}: "
            f"a multiple of {unit}, such as {column.value // unit * unit}"
        )


def check_buffer(layout: Map, buffer: Operand | None, boxes: int = 1) -> None:
    """Raise `Invalid` if `buffer` is known to be too small or misaligned for `boxes` boxes of `layout`."""
    if buffer and isinstance(buffer.argument, Memory):
        check_fits(boxes * math.prod(layout.box) * layout.dtype.itemsize, buffer)
        aligned = Address(buffer.space, alignment=get_swizzle_alignment(layout.swizzle))
        aligned.accept(buffer.name, buffer.argument, {})


def check_native_map(layout: Argument | None) -> None:
    """Raise `Invalid` for a map whose coordinates only the tiled copies translate."""
    if isinstance(layout, Map) and layout.empty:
        raise Invalid(
            "the tensor map's array is empty, which only tiled copies support; map one element or more"
        )

    if isinstance(layout, Map) and layout.dtype == c128:
        raise Invalid(f"the tensor map holds {c128}, which only tiled copies support; map a float64 view")


def check_storable(tensor_map: Operand, coords: Operand) -> None:
    """Raise `Invalid` for a store that would write outside the map's array."""
    layout = tensor_map.argument
    if isinstance(layout, Map) and layout.ragged:
        raise Invalid(
            f"the tensor map's rows do not end on a {_BOUNDARY}, so a store would overwrite what "
            f"follows them; map a multiple of {TMA_GLOBAL_ALIGNMENT // layout.dtype.itemsize} columns and "
            "write the rest with ordinary stores"
        )
    if isinstance(coords.argument, Vector) and any(
        getattr(item, "value", 0) < 0 for item in coords.argument.items
    ):
        raise Invalid("coords has a negative entry, which only loads allow")


class Box(NamedTuple):
    """The region of a tensor that a copy moves, as PTX text."""

    rank: int | None
    mode: str
    operand: str
    offsets: str = ""
    before: str = ""
    blackwell: bool = False


def _make_tiled_box(tensor_map: Operand, coords: Operand) -> Box:
    layout = tensor_map.argument
    if isinstance(layout, Map) and layout.empty:
        outside = ", ".join([str(TMA_GLOBAL_ALIGNMENT), *["0"] * (coords.width - 1)])
        return Box(coords.count, "tile", f"[{tensor_map}, {{{outside}}}]")
    if isinstance(layout, Map) and layout.dtype == c128:  # it is encoded as pairs of `float64`
        column, *others = map(coords.register, reversed(range(coords.width)))
        before = (
            f".reg .s32 column; min.s32 column, {column}, {MAX_COMPLEX128_COLUMNS}; "
            f"max.s32 column, column, {-MAX_COMPLEX128_COLUMNS}; add.s32 column, column, column;"
        )
        return Box(
            coords.count, "tile", f"[{tensor_map}, {{{', '.join(['column', *others])}}}]", before=before
        )
    return Box(coords.count, "tile", f"[{tensor_map}, {coords:r}]")


def _make_form(text: str, box: Box, isa: str = "") -> Asm:
    if box.blackwell:
        return asm(text, before=box.before, isa="8.6", targets=DATACENTER_BLACKWELL)
    return asm(text, before=box.before, isa=isa)


def make_load_form(
    box: Box,
    dst: Operand,
    bar: Operand,
    multicast: Operand | None,
    cache_hint: Operand | None,
    cta_group: int | None,
) -> Asm:
    """Return the form that loads `box`."""
    if cta_group != 2:
        check_same_block(dst, bar)
    qualifiers, extra = format_copy_options(multicast, cache_hint, cta_group)
    space = ".shared::cluster" if multicast or bar.space == "remote" else dst.ss
    opcode = f"cp.async.bulk.tensor.{box.rank}d{space}.global.{box.mode}.{COMPLETE_TX}{qualifiers}"
    text = f"{opcode} [{dst}], {box.operand}, [{bar}]{box.offsets}{extra}"
    return _make_form(
        text, box._replace(blackwell=True) if cta_group else box, "8.6" if space == ".shared::cta" else ""
    )


def make_store_form(box: Box, src: Operand, cache_hint: Operand | None, op: str | None = None) -> Asm:
    """Return the form that stores `box`, or reduces it with `op`."""
    qualifiers, extra = format_copy_options(None, cache_hint)
    opcode = f"cp{suffix('reduce', op)}.async.bulk.tensor.{box.rank}d.global.shared::cta{suffix(op)}"
    return _make_form(f"{opcode}.{box.mode}.bulk_group{qualifiers} {box.operand}, [{src}]{extra}", box)


def make_prefetch_form(box: Box, cache_hint: Operand | None) -> Asm:
    """Return the form that prefetches `box` into L2."""
    qualifiers, extra = format_copy_options(None, cache_hint)
    opcode = f"cp.async.bulk.prefetch.tensor.{box.rank}d.L2.global.{box.mode}{qualifiers}"
    return _make_form(f"{opcode} {box.operand}{box.offsets}{extra}", box)


@instruction("8.0")
def check_coords(tensor_map: MapOperand, coords: Coords, store: bool = False) -> None:
    """Apply a copy's compile-time checks to `coords`, before arithmetic makes them non-constant."""
    check_box(tensor_map, coords)
    if store:
        check_storable(tensor_map, coords)
    return asm("", pure=True)


vars(check_coords)["title"] = "tma"  # error messages name the public module that calls it


@instruction("8.0")
def cp_async_bulk_tensor_g2s(
    dst: BoxTarget,
    tensor_map: MapOperand,
    coords: Coords,
    bar: AnyBarrier,
    *,
    multicast: BlockMask = None,
    cache_hint: CachePolicy = None,
    cta_group: LoadGroup = None,
) -> None:
    """Start loading a box into shared memory. The size of the whole box completes on `bar`.

    Out-of-bounds elements get the map's fill value. `multicast` is as in `cp_async_bulk_g2s`. On Blackwell,
    `cta_group=2` lets `bar` be in the other block of the CTA pair.
    """
    check_box(tensor_map, coords, dst)
    return make_load_form(_make_tiled_box(tensor_map, coords), dst, bar, multicast, cache_hint, cta_group)


@instruction("8.0")
def cp_async_bulk_tensor_s2g(
    tensor_map: MapOperand, coords: Coords, src: BoxSource, *, cache_hint: CachePolicy = None
) -> None:
    """Start storing a box, in this thread's next bulk async-group. Out-of-bounds elements are skipped."""
    check_box(tensor_map, coords, src)
    check_storable(tensor_map, coords)
    return make_store_form(_make_tiled_box(tensor_map, coords), src, cache_hint)


@instruction("8.0")
def cp_reduce_async_bulk_tensor(
    op: Reduction, tensor_map: MapOperand, coords: Coords, src: BoxSource, *, cache_hint: CachePolicy = None
) -> None:
    """As `cp_async_bulk_tensor_s2g`, but atomically reduces each element into the array.

    The map's type must support `op`, as in `cp_reduce_async_bulk_s2g`; there is no `float64`, and no "add" of
    `int64`.
    """
    check_box(tensor_map, coords, src)
    check_storable(tensor_map, coords)
    if isinstance(tensor_map.argument, Map):
        get_reduction_type(op, replace(tensor_map, dtype=tensor_map.argument.dtype), _REDUCTIONS)
    return make_store_form(_make_tiled_box(tensor_map, coords), src, cache_hint, op)


@instruction("8.0")
def cp_async_bulk_prefetch_tensor(
    tensor_map: MapOperand, coords: Coords, *, cache_hint: CachePolicy = None
) -> None:
    """Start prefetching a box into the L2 cache."""
    check_box(tensor_map, coords)
    return make_prefetch_form(_make_tiled_box(tensor_map, coords), cache_hint)


@instruction("8.0")
def prefetch_tensormap(tensor_map: MapOperand) -> None:
    """Prefetch a tensor map into the TMA unit's descriptor cache, ahead of its first use."""
    return asm(f"prefetch.tensormap [{tensor_map}]")
