"""The instructions that move data between memory and registers, or within a warp, in a `ThreadBatch`.

They pack and unpack vectors, and leave each lane's access to its `CheckedBuffer`. A function returns
`NotImplemented` for a call that needs the scalar model in each thread.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from numba_hopper import ptx
from numba_hopper.isa.forms import Form
from numba_hopper.limits import WARP_SIZE
from numba_hopper.sim.cuda_api.warps import FULL_MASK
from numba_hopper.sim.memory.buffers import CheckedBuffer
from numba_hopper.sim.models import matrix
from numba_hopper.sim.models.memory import get_weak_load_mode
from numba_hopper.sim.sanitizer.accesses import READ
from numba_hopper.sim.vectorized.accesses import require_in_bounds, set_item
from numba_hopper.sim.vectorized.lanes import Lanes, get_lanes, pack_mask
from numba_hopper.sim.vectorized.values import split_reference

_ROW_BYTES = 16  # of an 8x8 matrix
_REDUCTIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _locate(address: Any, size: int, lanes: Lanes) -> tuple[Any, Any]:
    """Return the uniform part of a pointer, and the addresses of an aligned access of `size` bytes."""
    base, offsets = split_reference(address)
    addresses = lanes.select(base.addr + offsets)
    require_in_bounds(base.buffer, addresses, size)
    return base, addresses


def _is_checked(address: Any, form: Form) -> bool:
    base = split_reference(address)[0]
    return type(base.buffer) is CheckedBuffer and form.settings.get("sem", "weak") == "weak"


def _stack_columns(value: Any) -> Any:
    return np.stack(value if type(value) is tuple else (value,), axis=1)


def _load(batch: Any, form: Form, address: Any, out: Any = None, cache_hint: Any = None) -> Any:
    result: Any = form.inputs.get("out", form.returns)
    if not _is_checked(address, form) or result.dtype != split_reference(address)[0].dtype.dtype:
        return NotImplemented
    lanes = batch.lanes
    base, addresses = _locate(address, result.nbytes, lanes)
    rows = batch.read(base, addresses, result.nbytes, get_weak_load_mode(form), lanes).view(result.dtype)
    vectors = tuple(map(lanes.expand, rows.T.copy()))
    if out is None:
        return vectors if result.count else vectors[0]
    for index, vector in enumerate(vectors):
        set_item(batch, out, index, vector)
    return None


def _store(batch: Any, form: Form, address: Any, value: Any, cache_hint: Any = None) -> Any:
    operand, lanes = form.inputs["value"], batch.lanes
    if not _is_checked(address, form) or operand.dtype != split_reference(address)[0].dtype.dtype:
        return NotImplemented
    return batch.write(
        *_locate(address, operand.nbytes, lanes), _stack_columns(value)[lanes.selection], lanes
    )


def _get_row_lanes(batch: Any, count: int) -> Lanes:
    """Return the lanes that supply the row addresses of `count` matrices."""
    return get_lanes(batch.lanes.mask & pack_mask(batch.lane_index < 8 * count), batch.width)


def _ldmatrix(batch: Any, form: Form, address: Any) -> Any:
    if not (batch.lanes.has_full_warps and _is_checked(address, form)):
        return NotImplemented
    count = form.settings["count"]
    lanes = _get_row_lanes(batch, count)
    rows = batch.read(*_locate(address, _ROW_BYTES, lanes), _ROW_BYTES, READ, lanes)
    batch.synchronize_warps()
    words = matrix.distribute_rows(rows, count, form.settings["trans"])
    vectors = tuple(map(batch.lanes.expand, words.T.copy()))
    return vectors if count > 1 else vectors[0]


def _stmatrix(batch: Any, form: Form, address: Any, value: Any) -> Any:
    if not (batch.lanes.has_full_warps and _is_checked(address, form)):
        return NotImplemented
    words = _stack_columns(value)[batch.lanes.selection]
    lanes = _get_row_lanes(batch, words.shape[1])
    batch.synchronize_warps()
    rows = matrix.collect_rows(words.view(np.uint32), form.settings["trans"])
    return batch.write(*_locate(address, _ROW_BYTES, lanes), rows, lanes)


def _is_full_warp_call(batch: Any, mask: Any) -> bool:
    return bool(batch.lanes.has_full_warps and (mask[batch.lanes.selection] == FULL_MASK).all())


def _elect(batch: Any, form: Form, mask: Any) -> Any:
    if not _is_full_warp_call(batch, mask):
        return NotImplemented
    batch.synchronize_warps()
    return batch.lane_index == 0


def _redux(batch: Any, form: Form, value: Any, mask: Any) -> Any:
    if value.dtype.kind not in "iu" or not _is_full_warp_call(batch, mask):
        return NotImplemented
    batch.synchronize_warps()
    reduction = _REDUCTIONS[form.settings["op"]]
    return reduction.reduce(value.reshape(-1, WARP_SIZE), axis=1, dtype=value.dtype).repeat(WARP_SIZE)


MODELS: dict[object, Callable[..., Any]] = {
    ptx.ld: _load,
    ptx.st: _store,
    ptx.ldmatrix: _ldmatrix,
    ptx.stmatrix: _stmatrix,
    ptx.elect_sync: _elect,
    ptx.redux_sync: _redux,
}
