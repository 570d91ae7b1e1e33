"""The inputs of a simulated launch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from numba_hopper.errors import Line
from numba_hopper.isa.launches import Dim3
from numba_hopper.isa.targets import Arch
from numba_hopper.layout.tensor_maps import MapLayout


@dataclass(frozen=True)
class LaunchConfig:
    """A kernel and its execution configuration.

    Attributes:
        cluster: None unless the launch or the kernel sets it.
        programmatic: Whether the preceding kernel may still run, until `griddepcontrol_wait`.
        accepted_races: The kinds and the source lines of the races that are not reported.
    """

    kernel: Callable[..., None]
    grid: Dim3
    block: Dim3
    dynamic_shared_bytes: int
    cluster: Dim3 | None
    arch: Arch
    seed: int
    programmatic: bool = False
    accepted_races: frozenset[str | Line] = frozenset()


@dataclass(frozen=True)
class TensorMapArgument:
    """A tensor map passed to a kernel. `source` is the `nh.TensorMap`, which holds the im2col parameters."""

    array: NDArray[Any]
    layout: MapLayout
    fill: str
    source: object
