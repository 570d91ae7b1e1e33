"""Helpers for the lessons: launching, printing a diagnostic, checking an exercise, and a few plots."""

import re
import warnings

import numpy as np
from matplotlib.patches import FancyBboxPatch

import numba_hopper as nh

# The lessons' launches are deliberately small.
warnings.filterwarnings("ignore", ".*(Grid size|Host array used)")


def run(kernel):
    """Return `kernel` on a Hopper GPU, or else its simulation: `run(kernel)[grid, block](...)`."""
    return kernel if nh.has_gpu() else nh.simulate(kernel)


def _format_error(error):
    return f"{type(error).__name__}: " + re.sub(r'File "[^"]*ipykernel[^"]*", line', "Cell line", str(error))


def diagnose(launch, expected_error=nh.errors.KernelError):
    """Call `launch`, which must raise `expected_error`, and print the error."""
    try:
        launch()
    except expected_error as error:
        print(_format_error(error))
    else:
        raise AssertionError(f"the launch did not raise {expected_error.__name__}")


def check(launch, result, expected):
    """Call `launch`, and print whether `result` then equals `expected`."""
    try:
        launch()
    except nh.errors.KernelError as error:
        print("Not yet.", _format_error(error))
        return
    expected = np.broadcast_to(expected, result.shape)
    mismatches = np.argwhere(~np.isclose(np.float64(result), np.float64(expected)))
    if mismatches.size:
        index = tuple(mismatches[0].tolist())
        print(f"Not yet. Element {index} is {result[index]}, but should be {expected[index]}.")
    else:
        print("Correct!")


def _draw_box(axes, x, y, width, height, colour, text="", **style):
    axes.add_patch(FancyBboxPatch((x, y), width, height, "round,pad=0.02", fc=colour, ec="0.4"))
    axes.text(x + width / 2, y + height / 2, text, ha="center", va="center", **style)


def draw_clusters(blocks, size, source):
    """Plot a grid's clusters, with an arrow into each block from the rank `source(rank)`."""
    picture = nh.pictures.Picture(1.2 * blocks, 2.6)
    axes = picture.subplots()
    for block in range(blocks):
        cluster_index, rank = divmod(block, size)
        left = cluster_index * (size + 0.4)
        if rank == 0:
            _draw_box(axes, left - 0.1, -0.95, size, 2.4, "0.95")
            axes.text(left - 0.05, 1.2, f"cluster {cluster_index}", weight="bold")
        _draw_box(axes, left + rank, 0.4, 0.8, 0.6, "#bcd9ee", f"block {block}\nrank {rank}")
        _draw_box(axes, left + rank, 0, 0.8, 0.3, "#fdd9a8", "shared")
        bend = (0.5 if source(rank) < rank else -0.5) / abs(source(rank) - rank) ** 0.4
        arrow = {"arrowstyle": "-|>", "connectionstyle": f"arc3,rad={bend}", "color": "0.2"}
        axes.annotate("", (left + rank + 0.3, -0.04), (left + source(rank) + 0.5, -0.04), arrowprops=arrow)
    axes.set(xlim=(-0.2, blocks // size * (size + 0.4) - 0.4), ylim=(-1.05, 1.55))
    axes.set_axis_off()
    return picture


def draw_tensor_memory(allocations):
    """Plot a block's tensor memory. `allocations` maps each allocation's name to its column count."""
    picture = nh.pictures.Picture(9, 2.8)
    axes = picture.subplots()
    left = 0
    for (name, columns), colour in zip(allocations.items(), ("#bcd9ee", "#fdd9a8", "#c9e7c0"), strict=False):
        axes.axvspan(left, left + columns, color=colour)
        axes.text(left + columns / 2, -6, name, ha="center")
        left += columns
    for warp in range(4):
        axes.axhline(32 * warp, color="0.4", linewidth=0.8)
        axes.text(
            506,
            32 * warp + 16,
            f"only warps {warp}, {warp + 4}, ... access these lanes",
            ha="right",
            va="center",
        )
    axes.set(xlim=(0, 512), ylim=(128, 0), xlabel="column (32 bits)", ylabel="lane")
    axes.set(xticks=range(0, 513, 64), yticks=range(0, 129, 32))
    return picture


def draw_segments(length, thread_count, segment):
    """Plot the thread and the register indices that hold each segment of a row of `length` elements."""
    picture = nh.pictures.Picture(10, 1.7)
    axes = picture.subplots()
    end = thread_count * segment * nh.cdiv(length, thread_count * segment)
    for start in range(0, end, segment):
        segment_index, thread = divmod(start // segment, thread_count)
        colour = ("#bcd9ee", "#fdd9a8", "#c9e7c0", "#e3cdea")[thread % 4]
        label = f"thread {thread}\n[{segment_index * segment}:{(segment_index + 1) * segment}]"
        _draw_box(axes, start, 0, segment, 1, colour, label, size=9)
    axes.axvspan(length, end, color="white", alpha=0.65, zorder=4)
    axes.text((length + end) / 2, 1.1, "padding: not accessed", ha="center")
    axes.set(
        xlim=(0, end), ylim=(0, 1), xlabel="column", yticks=[], xticks=[*range(0, length, segment), length]
    )
    return picture


def draw_shares(shares, gpu):
    """Plot the fraction of cuBLAS's speed that each step reaches."""
    picture = nh.pictures.Picture(8, 3)
    axes = picture.subplots()
    axes.bar_label(axes.barh(list(shares), list(shares.values())), fmt="{:.1%}", padding=3)
    axes.set(xlim=(0, 1.15), xlabel=f"fraction of cuBLAS's speed, M = N = K = 4096 in f16, on {gpu}")
    axes.invert_yaxis()
    return picture
