import json

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import pipeline, ptx, smem, timeline, tma, warps
from numba_hopper.errors import Invalid, LaunchError
from numba_hopper.profiling.record import decode_trace

NAME_WITH_MARKUP = 'sum "$x" </script>'


def make_streaming_kernel(stages, marked=True):
    @cuda.jit
    def kernel(source, out):
        tiles = smem.tiles(stages, 32, np.float32)
        pipe = pipeline.create(stages, consumers=32)
        if warps.index() == 0:
            if marked:
                timeline.role("producer")
            if ptx.elect_sync():
                for step in range(6):
                    tma.load(tiles[pipe.acquire()], source, (32 * step,), pipe)
                    pipe.commit()
        else:
            if marked:
                timeline.role("consumer")
                timeline.begin("all")
            for _ in range(6):
                tile = tiles[pipe.wait()]
                if marked:
                    timeline.begin(NAME_WITH_MARKUP)
                out[cuda.blockIdx.x, warps.lane()] += tile[warps.lane()]
                if marked:
                    timeline.end()
                pipe.release()

    return kernel


def make_arguments():
    return nh.TensorMap(np.ones(192, np.float32), 32), np.zeros((3, 32), np.float32)


def test_spans_nest_on_the_row_of_their_role(run, tmp_path):
    source, out = make_arguments()
    recorded = nh.record(run(make_streaming_kernel(2)))[3, 64](source, out)
    assert (out == 6).all()
    assert {block for block, _ in recorded.rows} == {0, 1}
    outer, *inner = (s for s in recorded.spans if s[:2] == (1, "consumer (warp 1)") and s.kind == "span")
    assert [(s.name, s.depth) for s in (outer, *inner)] == [("all", 0)] + [(NAME_WITH_MARKUP, 1)] * 6
    times = [outer.start, *(time for span in inner for time in (span.start, span.end)), outer.end]
    assert times == sorted(times)
    assert 0 < outer.end - outer.start < 1000

    recorded.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == NAME_WITH_MARKUP and event["ph"] == "X" for event in events) == 12


def test_logical_time_shows_latency_hiding():
    shallow, deep = (
        nh.record(nh.simulate(make_streaming_kernel(stages)))[1, 64](*make_arguments()) for stages in (1, 4)
    )
    assert max(span.end for span in shallow.spans) == 6 * (3 + 1)
    assert max(span.end for span in deep.spans) == 3 + 6
    assert [span.kind for span in deep.spans].count("copy") == 6
    assert {"wait for pipe.full[0]", "pipe.empty[1] ends phase 0"} <= {span.name for span in deep.spans}


@pytest.mark.compiler
def test_marks_compile_to_nothing_in_a_plain_launch():
    with_marks, without = (
        nh.compile_for(make_streaming_kernel(2, marked), make_arguments()).sass for marked in (True, False)
    )
    assert with_marks.count(" ;") == without.count(" ;")
    assert "GLOBALTIMER" not in with_marks


CLOCK_ORIGIN = 419_000_000 * 2**32 - 2000  # nanoseconds since 1970, just before a carry out of 32 bits
WORK_MARKS = [("begin", "work"), ("end", "")]


def test_decoding_rejects_overflow():
    buffer = np.zeros((1, 32, 3, 2), np.uint64)
    assert decode_trace(buffer, WORK_MARKS).spans == ()
    buffer[0, 0] = 1, CLOCK_ORIGIN
    with pytest.raises(Invalid, match="raise capacity="):
        decode_trace(buffer, WORK_MARKS)


@pytest.mark.parametrize("gap", [1001, 3 * 10**9, 2**32, 3600 * 10**9])
def test_times_are_exact_for_any_gap_between_marks(gap):
    buffer = np.zeros((1, 32, 3, 2), np.uint64)
    buffer[0, 0, :2] = (1, CLOCK_ORIGIN + gap), (2, CLOCK_ORIGIN + 2 * gap)
    buffer[0, 4, :2] = (1, CLOCK_ORIGIN), (2, CLOCK_ORIGIN + 1)
    spans = decode_trace(buffer, WORK_MARKS).spans
    assert [(span.start, span.end) for span in spans] == [(gap / 1000, 2 * gap / 1000), (0, 0.001)]


def test_zero_blocks_is_rejected():
    with pytest.raises(LaunchError, match="positive integers"):
        nh.record(nh.simulate(make_streaming_kernel(1)), blocks=0)


def test_pictures():
    pytest.importorskip("matplotlib")
    recorded = nh.record(nh.simulate(make_streaming_kernel(2)))[1, 64](*make_arguments())
    for picture in (recorded, nh.pictures.swizzle(), nh.pictures.accumulator(24, warp=3)):
        assert picture._repr_png_().startswith(b"\x89PNG")
    assert [
        nh.pictures.bank_conflicts(*tile) for tile in ((128, None), (64, None), (144, None), (256, 64))
    ] == [8, 4, 1, 1]
