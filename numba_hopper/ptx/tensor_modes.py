"""TMA copies in the gather4, scatter4 and im2col modes."""

from typing import Annotated, Any

from numba_hopper.errors import Invalid
from numba_hopper.isa.arguments import Map
from numba_hopper.isa.declarations import instruction
from numba_hopper.isa.forms import Operand
from numba_hopper.isa.kinds import DependentKind, TensorMap, Value
from numba_hopper.isa.scalars import s32, u32
from numba_hopper.isa.targets import DATACENTER_BLACKWELL
from numba_hopper.ptx.operands import AnyBarrier, BlockMask, CachePolicy
from numba_hopper.ptx.tensor import (
    Box,
    BoxSource,
    BoxTarget,
    LoadGroup,
    MapOperand,
    check_box,
    check_buffer,
    check_column,
    check_native_map,
    check_storable,
    make_load_form,
    make_prefetch_form,
    make_store_form,
)

type Rows = Annotated[Any, Value(s32, counts=(4,))]
type Column = Annotated[Any, Value(s32)]
type PixelMap = Annotated[Any, TensorMap(im2col=True)]
type Pixel = Annotated[Any, Value(s32, counts=(3, 4, 5))]
type Offsets = Annotated[
    Any, DependentKind(lambda bound: Value(u32, range(2**16), counts=(bound["coords"].count - 2,)))
]


def _make_four_row_box(
    mode: str, tensor_map: Operand, rows: Operand, column: Operand, buffer: Operand | None
) -> Box:
    layout = tensor_map.argument
    if isinstance(layout, Map):
        if layout.box[:-1] != (1,) or layout.im2col_rank:
            raise Invalid(f"the tensor map's box is {layout.box}, but must be one row of a 2-D array")
        check_native_map(layout)
        check_column(layout, column.argument)
        check_buffer(layout, buffer, 4)
    coords = ", ".join([f"{column}", *map(rows.register, range(4))])
    return Box(2, f"tile::{mode}", f"[{tensor_map}, {{{coords}}}]", blackwell=True)


@instruction("8.6", DATACENTER_BLACKWELL)
def cp_async_bulk_tensor_gather4(
    dst: BoxTarget,
    tensor_map: MapOperand,
    rows: Rows,
    column: Column,
    bar: AnyBarrier,
    *,
    multicast: BlockMask = None,
    cache_hint: CachePolicy = None,
    cta_group: LoadGroup = None,
) -> None:
    """As `cp_async_bulk_tensor_g2s`, for any four rows of a 2-D map whose box is one row."""
    box = _make_four_row_box("gather4", tensor_map, rows, column, dst)
    return make_load_form(box, dst, bar, multicast, cache_hint, cta_group)


@instruction("8.6", DATACENTER_BLACKWELL)
def cp_async_bulk_tensor_scatter4(
    tensor_map: MapOperand, rows: Rows, column: Column, src: BoxSource, *, cache_hint: CachePolicy = None
) -> None:
    """As `cp_async_bulk_tensor_s2g`, for any four rows of a 2-D map whose box is one row."""
    check_storable(tensor_map, rows)
    return make_store_form(_make_four_row_box("scatter4", tensor_map, rows, column, src), src, cache_hint)


@instruction("8.6", DATACENTER_BLACKWELL)
def cp_async_bulk_prefetch_tensor_gather4(
    tensor_map: MapOperand, rows: Rows, column: Column, *, cache_hint: CachePolicy = None
) -> None:
    """Start prefetching four rows into the L2 cache."""
    return make_prefetch_form(_make_four_row_box("gather4", tensor_map, rows, column, None), cache_hint)


def _make_im2col_box(
    tensor_map: Operand, coords: Operand, offsets: Operand | None, buffer: Operand | None
) -> Box:
    check_box(tensor_map, coords, buffer, im2col=True)
    operand = f"[{tensor_map}, {coords:r}]"
    if not offsets:
        return Box(coords.count, "im2col_no_offs", operand)
    taps = {f"tap{i}": offsets.register(i) for i in reversed(range(offsets.width))}
    before = "".join(f".reg .b16 {tap}; cvt.u16.u32 {tap}, {value};" for tap, value in taps.items())
    return Box(coords.count, "im2col", operand, f", {{{', '.join(taps)}}}", before)


@instruction("8.0")
def cp_async_bulk_tensor_im2col_g2s(
    dst: BoxTarget,
    tensor_map: PixelMap,
    coords: Pixel,
    offsets: Offsets,
    bar: AnyBarrier,
    *,
    multicast: BlockMask = None,
    cache_hint: CachePolicy = None,
    cta_group: LoadGroup = None,
) -> None:
    """Start loading the pixels under one filter tap, for consecutive positions of the filter.

    `coords` is the image index, the filter's first position and the first channel. `offsets` is the tap's
    offset along each spatial axis. Otherwise as `cp_async_bulk_tensor_g2s`.
    """
    return make_load_form(
        _make_im2col_box(tensor_map, coords, offsets, dst), dst, bar, multicast, cache_hint, cta_group
    )


@instruction("8.0")
def cp_async_bulk_tensor_im2col_s2g(
    tensor_map: PixelMap, coords: Pixel, src: BoxSource, *, cache_hint: CachePolicy = None
) -> None:
    """Start storing a row of channels to each consecutive pixel, in this thread's next bulk async-group."""
    check_storable(tensor_map, coords)
    return make_store_form(_make_im2col_box(tensor_map, coords, None, src), src, cache_hint)


@instruction("8.0")
def cp_async_bulk_prefetch_tensor_im2col(
    tensor_map: PixelMap, coords: Pixel, offsets: Offsets, *, cache_hint: CachePolicy = None
) -> None:
    """Start prefetching into the L2 cache what `cp_async_bulk_tensor_im2col_g2s` would load."""
    return make_prefetch_form(_make_im2col_box(tensor_map, coords, offsets, None), cache_hint)
