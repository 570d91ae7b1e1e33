import numpy as np
import pytest

import numba_hopper as nh
from numba_hopper.errors import KernelError
from numba_hopper.sim import driver, vectorized


@pytest.fixture
def run_in_engine(monkeypatch):
    """Call `function` with every launch in one engine. Return its result, or None on an error."""

    class Rejected(Exception):
        pass

    def require_no_clusters(self):
        if self._launch.pending_cluster_count:
            raise Rejected

    def run(engine, function):
        with monkeypatch.context() as patch:
            patch.setattr(vectorized, "is_applicable", lambda launch: engine != "scalar")
            if engine != "scalar":
                patch.setattr(driver._Driver, "_run_scalar", require_no_clusters)
                patch.setattr(vectorized, "_MIN_THREAD_BATCH_WIDTH", 0)
            if engine == "threads":
                patch.setattr(vectorized, "run_blocks", lambda *args: 0)
            try:
                return function()
            except (KernelError, Rejected):
                return None

    return run


@pytest.fixture
def compare_engines(run_in_engine):
    """Assert that both engines reject a launch, or write the same bits. Return whether it passed."""

    def compare(kernel, configuration, make_arguments, note=""):
        def launch():
            args = make_arguments()
            nh.simulate(kernel)[configuration](*args)
            arrays = [arg.array if isinstance(arg, nh.TensorMap) else arg for arg in args]
            return [array.tobytes() for array in arrays if isinstance(array, np.ndarray)]

        expected, result = run_in_engine("scalar", launch), run_in_engine("threads", launch)
        assert (result is None) == (expected is None), f"the scalar engine passes: {bool(expected)}\n{note}"
        assert result == expected, note
        return expected is not None

    return compare
