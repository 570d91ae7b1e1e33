"""Plots of swizzles, accumulator layouts and timelines. They need matplotlib.

Each plot is a matplotlib figure, which a notebook displays and `savefig` writes.
"""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numba_hopper.errors import Invalid
from numba_hopper.layout.fragments import get_accumulator_column, get_accumulator_row
from numba_hopper.layout.tiles import TileLayout, apply_swizzle
from numba_hopper.profiling.timeline import Span
from numba_hopper.runtime.error_context import error_context

try:
    from matplotlib import colormaps
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch
except ModuleNotFoundError as error:
    error.add_note("nh.pictures needs it: run `pip install matplotlib`.")
    raise

__all__ = ["Picture", "accumulator", "bank_conflicts", "swizzle"]

CHUNK_BYTES, BANK_GROUPS = 16, 8  # one wavefront serves a 16-byte chunk from each group of four banks
WAIT_COLOUR = "0.82"


class Picture(Figure):
    """A matplotlib figure that a notebook displays without pyplot."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__(figsize=(width, height), dpi=90, layout="constrained")

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png", metadata={"Software": None})
        return image.getvalue()


def _get_bank_groups(row_bytes: int, swizzle: int | None) -> NDArray[np.int64]:
    """Return the group of four banks that holds each 16-byte chunk of eight rows."""
    with error_context("nh.pictures"):
        if row_bytes not in range(CHUNK_BYTES, 513, CHUNK_BYTES):
            raise Invalid(f"row_bytes is {row_bytes}, but must be a multiple of 16 up to 512")
        layout = TileLayout.create((BANK_GROUPS, row_bytes), np.uint8, swizzle)
    offsets = np.array(
        [
            [layout.offset(row, column) for column in range(0, row_bytes, CHUNK_BYTES)]
            for row in range(BANK_GROUPS)
        ]
    )
    return apply_swizzle(offsets, swizzle) // CHUNK_BYTES % BANK_GROUPS


def bank_conflicts(row_bytes: int, swizzle: int | None) -> int:
    """Return the bank conflict degree of reading 16 bytes from each of eight rows, as `ldmatrix` does.

    1 means no conflict.
    """
    return int(max(np.bincount(column).max() for column in _get_bank_groups(row_bytes, swizzle).T))


def _draw_grid(axes: Axes, colours: NDArray[np.int64], labels: NDArray[Any], size: float) -> None:
    axes.imshow(colormaps["Set3"](colours), aspect="auto")
    for (row, column), label in np.ndenumerate(labels):
        axes.text(column, row, label, ha="center", va="center", fontsize=size)
    axes.set(xticks=range(labels.shape[1]), yticks=range(len(labels)))
    axes.tick_params(length=0, labelsize=8)


def swizzle(row_bytes: int = 128, swizzles: Sequence[int | None] = (None, 128)) -> Picture:
    """Plot the banks of each 16-byte chunk of eight rows under each of `swizzles`, with the conflicts."""
    picture = Picture(max(0.4 * row_bytes / CHUNK_BYTES + 0.8, 2.8) * len(swizzles), 3.4)
    for axes, mode in zip(picture.subplots(1, len(swizzles), squeeze=False)[0], swizzles, strict=True):
        banks, conflict_degree = _get_bank_groups(row_bytes, mode), bank_conflicts(row_bytes, mode)
        _draw_grid(axes, banks, banks, 9)
        summary = f"{conflict_degree}-way conflict" if conflict_degree > 1 else "no conflict"
        axes.set(title=f"swizzle={mode}: {summary}", xlabel="16-byte chunk of the row", ylabel="row")
    picture.suptitle("The bank group of each chunk. A conflict-free column has all eight.", fontsize=10)
    return picture


def accumulator(columns: int = 16, warp: int = 0) -> Picture:
    """Plot the thread and the register index of each element in one warp's 16 rows of an accumulator."""
    with error_context("nh.pictures"):
        if columns not in range(8, 65, 8) or warp not in range(4):
            raise Invalid(
                f"columns is {columns} and warp is {warp}, but it draws 8, 16, ... 64 columns of warps 0 to 3"
            )
    lanes, labels = np.zeros((16, columns), int), np.zeros((16, columns), object)
    for lane, index in np.ndindex(32, columns // 2):
        element = get_accumulator_row(lane, index), get_accumulator_column(lane, index)
        lanes[element], labels[element] = lane, f"{32 * warp + lane}:{index}"
    picture = Picture(0.48 * columns + 0.8, 4.4)
    axes = picture.subplots()
    _draw_grid(axes, lanes % 8, labels, 8)
    axes.set(title=f"thread:index of each element, in warp {warp}", xlabel="column", ylabel="row")
    axes.set_yticklabels(map(str, range(16 * warp, 16 * warp + 16)))
    return picture


def timeline(spans: Sequence[Span], unit: str, window: tuple[float, float] | None) -> Picture:
    """Plot `spans`, with a row for each role. Nested spans are drawn over their parents; waits are grey."""
    rows = sorted(dict.fromkeys((span.block, span.row) for span in spans), key=lambda row: row[0])
    names = dict.fromkeys(span.name for span in spans if span.kind in ("span", "copy"))
    colours = {name: colormaps["tab10"]((0, 1, 2, 4, 9, 3, 6, 8, 5)[i % 9]) for i, name in enumerate(names)}
    picture = Picture(10, 1.5 + 0.42 * len(rows))
    axes = picture.subplots()
    for span in sorted(spans, key=lambda span: span.depth):
        y: float = rows.index((span.block, span.row))
        if span.kind == "phase":
            axes.plot(span.start, y, "k|", markersize=12)
            continue
        height, colour = 0.8 * 0.65**span.depth, WAIT_COLOUR if span.kind == "wait" else colours[span.name]
        if span.kind == "copy":
            height, y = 0.2, y - 0.3 + 0.2 * (span.depth % 4)
        axes.barh(
            y, span.end - span.start, height, span.start, color=colour, edgecolor="white", linewidth=0.3
        )
    has_several_blocks = len({block for block, _ in rows}) > 1
    axes.set_yticks(
        range(len(rows)),
        [f"block {block}: {row}" if has_several_blocks else row for block, row in rows],
        parse_math=False,
    )
    axes.set(xlabel=unit, xlim=window, ylim=(max(len(rows), 1) - 0.5, -0.5))
    handles = [Patch(color=colour) for colour in colours.values()]
    labels = list(colours)
    if any(span.kind == "wait" for span in spans):
        handles, labels = [*handles, Patch(color=WAIT_COLOUR)], [*labels, "waiting"]
    if handles:
        for text in picture.legend(
            handles, labels, loc="outside upper center", ncols=4, frameon=False
        ).get_texts():
            text.set_parse_math(False)
    return picture
