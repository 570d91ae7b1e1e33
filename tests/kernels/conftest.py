from typing import NamedTuple

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper.ops import specialization
from numba_hopper.runtime import backends, devices


@pytest.fixture(params=["torch", "cupy", "numba"])
def transfers(request):
    """Functions that copy a NumPy array to the GPU as each library's array, and back to the host."""
    module = pytest.importorskip(request.param)
    return {
        "torch": (lambda a: module.tensor(a, device="cuda"), lambda a: a.cpu().numpy()),
        "cupy": (lambda a: module.asarray(a), lambda a: a.get()),
        "numba": (cuda.to_device, lambda a: a.copy_to_host()),
    }[request.param]


@pytest.fixture
def copy_to_random_layout():
    """A function `(rng, values)` that returns a view that holds `values`, and its base array.

    The view is randomly padded, offset, strided, reversed or transposed. The rest of the base array is 77.
    """

    def copy(rng, values):
        order = rng.permutation(values.ndim) if rng.random() < 0.25 else np.arange(values.ndim)
        layouts = [
            (rng.choice([0, 0, 1, 3]), rng.choice([1, 1, 1, 1, 2, -1]), rng.choice([0, 0, 5])) for _ in order
        ]
        sizes = [values.shape[axis] for axis in order]
        spans = [size * abs(step) for size, (_, step, _) in zip(sizes, layouts, strict=True)]
        base = np.full(
            [a + span + b for span, (a, _, b) in zip(spans, layouts, strict=True)], 77, values.dtype
        )
        inner = base[tuple(slice(a, a + span) for span, (a, _, _) in zip(spans, layouts, strict=True))]
        view = inner[tuple(slice(None, None, step) for _, step, _ in layouts)].transpose(np.argsort(order))
        view[...] = values
        return view, base

    return copy


class Launch(NamedTuple):
    """The arguments of one `Job.launch`."""

    kernel: object
    grid: object
    block: object
    args: tuple
    cluster: int = 1
    shared: int = 0
    programmatic: bool = False

    def compile(self, arch="sm_90a"):
        def convert(arg):
            if isinstance(arg, tuple):
                return tuple.__new__(type(arg), map(convert, arg))
            return arg.as_numpy() if isinstance(arg, nh.ops.View) else arg

        return nh.compile_for(self.kernel, convert(self.args), arch)


@pytest.fixture
def call_on_device(monkeypatch):
    """`call_on_device(limits, function, *args)` simulates a call, and returns its result and its launches.

    With `execute=False` it only plans the call, for arrays of any size.
    """

    def call(limits, function, *args, execute=True, **options):
        launches, add_launch = [], nh.ops.Job.launch

        def record_launch(job, kernel, grid, block, *kernel_args, **launch_options):
            launches.append(Launch(kernel, grid, block, kernel_args, **launch_options))
            if execute:
                add_launch(job, kernel, grid, block, *kernel_args, **launch_options)

        new_class = type("Array", (np.ndarray,), {})  # so that no cached plan is reused
        args = [arg.view(new_class) if isinstance(arg, np.ndarray) else arg for arg in args]
        with monkeypatch.context() as patch:
            patch.setattr(backends, "find_driver_problem", lambda: "the device is mocked")
            patch.setattr(devices, "SIMULATED_DEVICE", limits)
            patch.setattr(specialization, "MAX_SIMULATED_BYTES", 2**40)
            patch.setattr(nh.ops.Job, "launch", record_launch)
            return function(*args, **options), launches

    return call
