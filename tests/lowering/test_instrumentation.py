"""The code that timeline recording and the watchdog add to a kernel assembles."""

import re

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh

pytestmark = pytest.mark.compiler


def wait_in_span(out):
    barrier = cuda.shared.array(1, np.uint64)
    nh.timeline.begin("wait")
    nh.ptx.mbarrier_wait_parity(barrier, 0)
    nh.timeline.end()


def compile_ptx():
    return nh.compile_for(wait_in_span, (np.zeros(1),)).ptx


def test_marks_are_emitted_only_while_recording():
    from numba_hopper.lowering.emitters import timeline

    buffer = timeline.TraceBuffer(address=4096, blocks=1, capacity=8, marks=[])
    with timeline.record_marks(buffer):
        ptx = compile_ptx()
    assert ptx.count("mov.u64 now, %globaltimer;") == 2
    # The second mark continues from the mark count that the first one wrote.
    counts = re.findall(r"redux.sync.max.u32 count, (%r\d+),.*?add.u32 (%r\d+), count", ptx)
    assert counts[1][0] == counts[0][1]
    assert buffer.marks == [("begin", "wait"), ("end", "")]
    assert "%globaltimer" not in compile_ptx()


def test_the_watchdog_adds_a_timeout_to_a_wait(monkeypatch):
    monkeypatch.setenv("NUMBA_HOPPER_DEBUG", "1")
    ptx = compile_ptx()
    assert all(name in ptx for name in ("%globaltimer", "vprintf", "__assertfail"))
