import signal

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh


@cuda.jit
def accumulate(out, step_count):
    for step in range(step_count):
        out[cuda.grid(1)] += step


@pytest.mark.skipif(not hasattr(signal, "SIGPROF"), reason="needs a POSIX timer")
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("error_class", [TimeoutError, KeyError])
def test_an_exception_from_a_signal_handler_reaches_the_caller(seed, error_class):
    error, out = error_class("timeout"), np.zeros(32, np.int64)

    def raise_error(number, frame):
        raise error

    launch = nh.simulate(accumulate, seed)[1, 32]
    launch(out, 1)
    previous = signal.signal(signal.SIGPROF, raise_error)
    try:
        signal.setitimer(signal.ITIMER_PROF, 0.03)
        with pytest.raises(error_class) as caught:
            launch(out, 10**5)
        assert caught.value is error
        assert signal.getsignal(signal.SIGPROF) is raise_error
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
    out[:] = 0
    launch(out, 3)
    assert (out == 3).all()
