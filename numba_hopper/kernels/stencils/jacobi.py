"""`jacobi`: argument validation, and the passes over grids that exceed a cluster's registers."""

from collections.abc import Iterator

import numpy as np

from numba_hopper.errors import Invalid
from numba_hopper.kernels.common import validation
from numba_hopper.kernels.common.aliases import Stream, UserArray
from numba_hopper.kernels.common.tracing import copy_to_output, make_empty_like
from numba_hopper.kernels.stencils.kernel import SplitGrids
from numba_hopper.kernels.stencils.tiling import choose_config, get_tile_length
from numba_hopper.ops import Job, StridedView, TorchOperator, View, is_same_view, is_torch_tracing, operation

MAX_COUNT = 2**30  # of steps, of grids, and of cells along a side
MAX_HALO = 24  # the steps of one pass over a grid that exceeds a cluster
WORKSPACE_BYTES = 64 * 2**20


def jacobi(grids: UserArray, steps: int, *, out: UserArray = None, stream: Stream = None) -> UserArray:
    """Run `steps` five-point Jacobi sweeps on each grid of a batch. The boundary cells stay fixed.

    A sweep sets every interior cell to `((north + west) + (south + east)) / 4`, rounded in that order.

    Args:
        grids: An array of `float32` or `float64`, with any strides. Its last two axes are a grid's rows and
            columns.
        steps: The number of sweeps, from 0 up.
        out: The output array, which can be `grids` itself. By default, a new array of the same library.
        stream: By default, the current stream of the arrays' library.
    """
    if stream is None and is_torch_tracing():
        return copy_to_output(out, _TORCH_OPERATOR(grids, steps))
    return _jacobi(stream, grids, steps, out, out is not None and is_same_view(out, grids))


_TORCH_OPERATOR = TorchOperator(
    "numba_hopper::jacobi", "(Tensor grids, SymInt steps) -> Tensor", jacobi, fake=make_empty_like
)


@operation("nh.kernels.jacobi")
def _jacobi(job: Job, grids: View, steps: object, out: View | None, in_place: bool) -> View:
    if grids.ndim < 2 or grids.dtype not in (np.float32, np.float64):
        raise Invalid(
            f"grids is {grids.dtype} of shape {grids.shape}, but must be float32 or float64, "
            "with at least two axes"
        )
    steps = validation.check_integer("steps", steps, 0, MAX_COUNT, "from 0 to 2**30")
    out = job.get_output(out, grids.shape, grids.dtype, in_place=[grids] if in_place else [])
    if not out.size:
        return out
    if max(*grids.shape[-2:], grids.size // (grids.shape[-2] * grids.shape[-1])) > MAX_COUNT:
        raise Invalid(f"grids is {grids.shape}, but neither a side nor the number of grids may exceed 2**30")
    batches = list(_flatten_batches(out, grids))
    target, source = batches[0]
    halo = MAX_COUNT if in_place or steps > MAX_HALO else steps  # with `MAX_COUNT`, only whole grids fit
    if config := choose_config(job, _make_grids(target), target.shape[1], halo):
        for target, source in batches:
            config.launch(job, _make_grids(target), _make_grids(source), range(target.shape[1]), steps)
    elif steps or not in_place:
        workspace = job.allocate_workspace(
            (min(WORKSPACE_BYTES // out.dtype.itemsize, target.size),), out.dtype
        )
        for target, source in batches:
            _run_large_grids(job, target, source, workspace, steps)
    return out


def _flatten_batches(out: View, grids: View) -> Iterator[tuple[View, View]]:
    """Yield both as 3-D views. The stencil is symmetric, so the axis with the smaller stride goes last."""
    target, source = (array.reshape(-1, *array.shape[-2:]) for array in (out, grids))
    if target is None or source is None:
        for i in range(out.shape[0]):
            yield from _flatten_batches(out[i], grids[i])
    elif abs(target.strides[1]) < abs(target.strides[2]):
        yield target.transpose(0, 2, 1), source.transpose(0, 2, 1)
    else:
        yield target, source


def _make_grids(head: View, tail: View | None = None) -> SplitGrids:
    return SplitGrids(
        StridedView.from_view(head), StridedView.from_view(head[:, :0] if tail is None else tail)
    )


def _run_large_grids(job: Job, out: View, grids: View, workspace: View, steps: int) -> None:
    """Process grids that exceed a cluster, as many at a time as fit in `workspace`."""
    grid_count, height, width = out.shape
    if width > height and workspace.size // width < min(height, 8 * MAX_HALO):
        _run_large_grids(job, out.transpose(0, 2, 1), grids.transpose(0, 2, 1), workspace, steps)
        return
    chunk_size = max(workspace.size // (height * width), 1)
    for start in range(0, grid_count, chunk_size):
        chunk = slice(start, start + chunk_size)
        _run_pingpong_passes(job, out[chunk], grids[chunk], workspace, steps)


def _run_pingpong_passes(job: Job, out: View, grids: View, workspace: View, steps: int) -> None:
    """Run pairs of passes, with no second copy of a grid that is larger than `workspace`.

    The first pass writes each row `shift` rows further up, and the first `shift` rows to `workspace`. It
    proceeds downwards, in bands so short that none overwrites rows that are still to be read. The second pass
    proceeds upwards, and undoes the shift.
    """
    grid_count, height, width = out.shape
    shift = min(workspace.size // (grid_count * width), height)
    halo = MAX_HALO if shift == height else min(MAX_HALO, shift // 4)
    band_height = get_tile_length(height, height, height if shift == height else shift - halo, 0)
    bands = [range(top, min(top + band_height, height)) for top in range(0, height, band_height)]
    head = workspace[: grid_count * shift * width].reshape(grid_count, shift, width)
    assert head is not None
    unshifted, shifted = _make_grids(out), _make_grids(head, out[:, : height - shift])
    while not (config := choose_config(job, unshifted, band_height, halo)):  # no tile holds two halos
        halo //= 2
        if not halo:
            raise Invalid(
                f"no tile of a {height} x {width} grid fits the device, which allows clusters of "
                f"{job.device.max_cluster_size} blocks with {job.device.max_shared_bytes} bytes of shared "
                "memory each"
            )

    def launch_pair(source: SplitGrids, steps: int) -> None:
        for band in bands:
            config.launch(job, shifted, source, band, steps // 2)
        for band in reversed(bands):
            config.launch(job, unshifted, shifted, band, steps - steps // 2)

    full_pair_count, remainder = divmod(steps - 1, 2 * halo)
    launch_pair(_make_grids(grids), remainder + 1)
    with job.repeat(full_pair_count):
        launch_pair(unshifted, 2 * halo)
