"""A recorded launch: rows of spans, for a notebook or for Perfetto."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from numba_hopper.profiling.plotting import Picture


class Span(NamedTuple):
    """A time interval on one row of a block. `kind` is "span", "wait", "copy" or "phase"."""

    block: int
    row: str
    name: str
    start: float
    end: float
    depth: int = 0
    kind: str = "span"


class Mark(NamedTuple):
    """An event that a warp recorded. `action` is "role", "begin", "end", or the simulator's "wait"."""

    time: float
    action: str
    name: str = ""


def _pair_marks(marks: Sequence[Mark]) -> Iterator[tuple[Mark, float, int]]:
    """Yield each opening mark with its end time and depth. An unclosed span ends at the last mark."""
    open_marks: list[Mark] = []
    for mark in marks:
        if mark.action in ("begin", "wait"):
            open_marks.append(mark)
        elif mark.action == "end" and open_marks:
            yield open_marks.pop(), mark.time, len(open_marks)
    while open_marks:
        yield open_marks.pop(), marks[-1].time, len(open_marks)


def build_spans(tracks: Mapping[tuple[int, int], Sequence[Mark]]) -> Iterator[Span]:
    """Yield the spans of `tracks`, which has the marks of each (block, warp).

    The warps of a warpgroup that have the same role share a row, which shows the first warp with the most
    marks. Warps without a role share a row if their spans have the same names.
    """
    rows: dict[tuple[int, int, str, frozenset[str]], list[int]] = {}
    for (block, warp), marks in sorted(tracks.items()):
        role = next((mark.name for mark in reversed(marks) if mark.action == "role"), "")
        span_names = frozenset(mark.name for mark in marks if mark.action == "begin" and not role)
        rows.setdefault((block, warp // 4, role, span_names), []).append(warp)
    for (block, _, role, _), warps in rows.items():
        warp_range = f"warp {warps[0]}" if len(warps) == 1 else f"warps {warps[0]}-{warps[-1]}"
        representative = max((tracks[block, warp] for warp in warps), key=len)
        for mark, end, depth in sorted(_pair_marks(representative), key=lambda span: (span[0].time, span[2])):
            kind = "wait" if mark.action == "wait" else "span"
            yield Span(
                block,
                f"{role} ({warp_range})" if role else warp_range,
                mark.name,
                mark.time,
                end,
                depth,
                kind,
            )


@dataclass(frozen=True, repr=False)
class Timeline:
    """The result of `nh.record`. A notebook displays it as a plot.

    Attributes:
        spans: The recorded intervals.
        unit: "microseconds" on a GPU, and "logical steps" in the simulator.
    """

    spans: tuple[Span, ...]
    unit: str

    def __repr__(self) -> str:
        return f"<Timeline of {len(self.spans)} spans on {len(self.rows)} rows, in {self.unit}>"

    @property
    def rows(self) -> list[tuple[int, str]]:
        """The (block index, row name) of each row."""
        return sorted(dict.fromkeys((span.block, span.row) for span in self.spans), key=lambda row: row[0])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a trace in Chrome's JSON format, which ui.perfetto.dev opens."""
        Path(path).write_text(json.dumps({"traceEvents": list(self._build_events())}), encoding="utf-8")

    def _build_events(self) -> Iterable[dict[str, Any]]:
        threads = {row: index for index, row in enumerate(self.rows, start=1)}
        for (block, row), thread in threads.items():
            metadata = {"ph": "M", "pid": block + 1, "tid": thread}
            yield {**metadata, "name": "process_name", "args": {"name": f"block {block}"}}
            yield {**metadata, "name": "thread_name", "args": {"name": row}}
        for index, span in enumerate(self.spans):
            event = {
                "name": span.name,
                "cat": span.kind,
                "pid": span.block + 1,
                "tid": threads[span.block, span.row],
                "ts": span.start,
            }
            if span.kind == "copy":  # copies overlap without nesting, which only asynchronous events may
                yield {**event, "ph": "b", "id": index}
                yield {**event, "ph": "e", "id": index, "ts": span.end}
            else:
                yield {**event, "ph": "X", "dur": span.end - span.start}

    def plot(self, blocks: Sequence[int] = (0,), window: tuple[float, float] | None = None) -> "Picture":
        """Plot the rows of `blocks`, over the whole launch or the time range `window`."""
        from numba_hopper.profiling import plotting

        return plotting.timeline([span for span in self.spans if span.block in blocks], self.unit, window)

    def _repr_png_(self) -> bytes:
        return self.plot()._repr_png_()
