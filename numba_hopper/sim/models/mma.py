"""Warp-level MMA (`mma.sync`), and the element types that all MMA models share."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from numba_hopper import ptx
from numba_hopper.errors import Invalid
from numba_hopper.isa.forms import Form
from numba_hopper.isa.scalars import PTX_NAMES, DType, f16, f32, s32, u32
from numba_hopper.layout import mma
from numba_hopper.ptx.mma import get_shapes, parse_shape
from numba_hopper.ptx.mma_common import INPUT_BITS, get_input_type_name
from numba_hopper.sim.core.collectives import Collective, join_collective
from numba_hopper.sim.core.threads import Thread
from numba_hopper.sim.memory.arrays import Pointer
from numba_hopper.sim.models import fp8
from numba_hopper.sim.models.registry import models

_DTYPES = {name: dtype for dtype, name in PTX_NAMES.items()}
_NIBBLES = {
    "u4": np.arange(16),
    "s4": (np.arange(16) ^ 8) - 8,
    "e2m1": np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn),
}


def unpack_elements(words: Any, name: str) -> NDArray[Any]:
    """Return the elements of PTX type `name` that are packed in each row of `words`, as `float64`."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if name == "tf32":  # tensor cores drop the bits that it lacks
        values = (data.view(u32) & 0xFFFFE000).view(f32)
    elif name == "b1":
        values = np.unpackbits(data, axis=-1, bitorder="little")
    elif name in _NIBBLES:
        values = _NIBBLES[name][np.stack([data & 15, data >> 4], -1).reshape(len(data), -1)]
    else:
        values = data.view(_DTYPES[name])
    return values.astype(np.float64)


def round_to_accumulator(total: NDArray[Any], dtype: DType, saturate: bool) -> NDArray[Any]:
    """Return exact sums converted to the accumulator's `dtype`."""
    if dtype == s32:
        total = (total.clip(-(2**31), 2**31 - 1) if saturate else total).astype(np.int64)
    return total.astype(dtype)


def expand_sparse(stored: NDArray[Any], metadata: Any, selector: int, name: str) -> NDArray[Any]:
    """Return the dense form of a 2:4 sparse matrix, from its `stored` half and one warp's metadata per 16
    rows.
    """
    dense = np.zeros((len(stored), 2 * stored.shape[1]))
    warps = np.reshape(metadata, (-1, 32))
    columns = np.vstack(
        [mma.get_sparse_columns(each, selector, dense.shape[1], INPUT_BITS[name]) for each in warps]
    )
    if (np.diff(np.sort(columns)) == 0).any():
        raise Invalid(
            "the metadata selects one column for two elements; the two indices of each nibble must differ"
        )
    np.put_along_axis(dense, columns, stored, 1)
    return dense


def scatter_fragments(values: Any, coordinates: mma.Coordinates) -> NDArray[Any]:
    """Return the matrix that has each lane's `values` at its `coordinates`."""
    matrix = np.empty([axis.max() + 1 for axis in coordinates])
    matrix[coordinates] = values
    return matrix


def _complete_mma(collective: Collective) -> Any:
    collective.synchronize()
    collective.get_uniform_operand("the instruction", lambda value: value[0].opcode)
    form, *_ = collective.values[0]
    _, a, b, d, metadata = zip(*(collective.values[lane] for lane in range(32)), strict=True)
    settings, dtype = form.settings, form.inputs["d"].dtype
    dtype = f16 if dtype == u32 else dtype
    left = get_input_type_name(settings["atype"])
    right = left if settings["btype"] is None else get_input_type_name(settings["btype"])
    sparse, bits = metadata[0] is not None, INPUT_BITS[left]
    m, _, k = parse_shape(settings["shape"] or get_shapes(left, sparse)[0])
    if (left, m) == ("f16", 8):
        in_a, in_b, in_d = mma.get_quadpair_coordinates(
            settings["alayout"], settings["blayout"], 8 * dtype.itemsize
        )
    else:
        in_a, in_b, in_d = (
            mma.get_a_coordinates(m, k >> sparse, bits),
            mma.get_b_coordinates(k, bits),
            mma.get_d_coordinates(m),
        )
    x, y = (
        scatter_fragments(
            unpack_elements(np.array(words, form.inputs["a"].dtype).reshape(32, -1), name), coordinates
        )
        for words, name, coordinates in ((a, left, in_a), (b, right, in_b))
    )
    if sparse:
        x = expand_sparse(x, metadata, settings["selector"], left)
    old = np.frombuffer(b"".join(d), dtype).reshape(32, -1)
    if left in fp8.MIN_EXPONENTS and collective.group.block.launch.arch.number == 90:
        return fp8.accumulate_mma_sync(x, y.T, scatter_fragments(old, in_d), dtype, sparse)[in_d]
    product = x @ (1 - y) + (1 - x) @ y if settings["op"] == "xor" else x @ y
    return round_to_accumulator(product[in_d] + old, dtype, settings["satfinite"])


@models(ptx.mma_sync, ignoring="atype btype selector shape satfinite op alayout blayout")
def _mma_sync(thread: Thread, form: Form, d: Pointer, a: Any, b: Any, metadata: int | None) -> None:
    size = form.inputs["d"].nbytes
    d.buffer.check(d.addr, size, d.dtype.itemsize, "d")
    operands = form, a, b, bytes(d.buffer.read(d.addr, size)), metadata
    totals = join_collective(
        thread, thread.warp, "ptx.mma_sync", operands, _complete_mma, requires_all=True
    ).result
    d.buffer.write(d.addr, totals[thread.lane].tobytes())
