"""Block-scaled warp-level MMA."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from numba_hopper import ptx
from numba_hopper.isa.forms import Form
from numba_hopper.isa.scalars import e4m3, f32, u8, u32
from numba_hopper.layout import mma
from numba_hopper.ptx.mma_block_scale import get_scale_count, get_scale_type
from numba_hopper.ptx.mma_common import get_input_type_name
from numba_hopper.sim.core.collectives import Collective, join_collective
from numba_hopper.sim.core.threads import Thread
from numba_hopper.sim.memory.arrays import Pointer
from numba_hopper.sim.models.mma import scatter_fragments, unpack_elements
from numba_hopper.sim.models.registry import models

# The types that are padded to a byte: the dtype, its lowest bit and its mask.
_PADDED_TYPES = {
    "e3m2": (ml_dtypes.float6_e3m2fn, 0, 63),
    "e2m3": (ml_dtypes.float6_e2m3fn, 0, 63),
    "e2m1": (ml_dtypes.float4_e2m1fn, 2, 15),
}


def _unpack_fragments(words: Any, name: str, bits: int) -> NDArray[Any]:
    registers = np.array(words, u32)
    if bits == 8 and name in _PADDED_TYPES:
        dtype, shift, mask = _PADDED_TYPES[name]
        return (registers.view(u8) >> shift & mask).view(dtype).astype(np.float64)
    return unpack_elements(registers, name)


def _complete_mma(collective: Collective) -> NDArray[Any]:
    collective.synchronize()
    collective.get_uniform_operand("the instruction", lambda value: value[0].text)
    forms, a, b, d, words_a, words_b = zip(*(collective.values[lane] for lane in range(32)), strict=True)
    settings = forms[0].settings
    bits = 8 if settings["kind"] == "mxf8f6f4" else 4
    k, count = 256 // bits, get_scale_count(settings["kind"], settings["scale_vec"])
    is_e4m3 = get_scale_type(settings["kind"], settings["scale_vec"], settings["stype"]) == "ue4m3"

    def decode_scales(words: Any, lanes: NDArray[Any], first: int) -> NDArray[Any]:
        data = np.array(words, u32).view(u8).reshape(32, 4)[lanes, first : first + count]
        factors = (data & 127).view(e4m3) if is_e4m3 else data.view(ml_dtypes.float8_e8m0fnu)
        return factors.astype(np.float64).repeat(k // count, axis=1)

    a_type = get_input_type_name(settings["atype"])
    b_type = a_type if settings["btype"] is None else get_input_type_name(settings["btype"])
    x = scatter_fragments(_unpack_fragments(a, a_type, bits), mma.get_a_coordinates(16, k, bits))
    y = scatter_fragments(_unpack_fragments(b, b_type, bits), mma.get_b_coordinates(k, bits))
    rows, columns = np.arange(16), np.arange(8)
    x *= decode_scales(words_a, rows % 8 * 4 + 2 * settings["thread_id_a"] + rows // 8, settings["byte_id_a"])
    y *= decode_scales(words_b, 4 * columns + settings["thread_id_b"], settings["byte_id_b"]).T
    totals: NDArray[Any] = (x @ y)[mma.get_d_coordinates(16)] + np.array(d)
    return totals.astype(f32)


@models(
    ptx.mma_sync_block_scale,
    ignoring="kind atype btype scale_vec stype byte_id_a thread_id_a byte_id_b thread_id_b",
)
def _mma_sync_block_scale(
    thread: Thread, form: Form, d: Pointer, a: Any, b: Any, scale_a: int, scale_b: int
) -> None:
    d.buffer.check(d.addr, 16, 4, "d")
    operands = form, a, b, np.frombuffer(bytes(d.buffer.read(d.addr, 16)), f32), scale_a, scale_b
    totals = join_collective(
        thread, thread.warp, "ptx.mma_sync_block_scale", operands, _complete_mma, requires_all=True
    ).result
    d.buffer.write(d.addr, totals[thread.lane].tobytes())
