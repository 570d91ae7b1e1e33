"""Blackwell's `tcgen05.mma`: dense MMA, with or without block scaling."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from numba_hopper import ptx
from numba_hopper.errors import Invalid
from numba_hopper.isa.scalars import e4m3, f16, f32, s32, u16, u32
from numba_hopper.layout import tensor_memory
from numba_hopper.layout.descriptors import MMA_K_BYTES
from numba_hopper.layout.instruction_descriptors import InstructionDescriptor
from numba_hopper.limits import TMEM_LANES
from numba_hopper.ptx.mma_common import INPUT_BITS
from numba_hopper.sim.core.errors import Unmodelled
from numba_hopper.sim.core.threads import Block, Thread
from numba_hopper.sim.hardware.tensor_memory import TensorMemory, get_cta_group
from numba_hopper.sim.models.mma import round_to_accumulator, unpack_elements
from numba_hopper.sim.models.registry import models
from numba_hopper.sim.models.tcgen05 import make_async_access, read_shared_matrix

_OPERATION = "a tcgen05 MMA"
_ACCUMULATORS = {"f16": f16, "f32": f32, "s32": s32}
_SCALES = {"ue4m3": e4m3, "ue8m0": np.dtype(ml_dtypes.float8_e8m0fnu)}


@dataclass
class _Mma:
    """One MMA instruction. Each block of the CTA group holds a slice of A's rows and of B's columns."""

    thread: Thread
    fields: InstructionDescriptor
    blocks: list[Block]
    ws: bool

    @classmethod
    def decode(cls, thread: Thread, kind: str, idesc: int, cta_group: int, ws: bool = False) -> "_Mma":
        fields = InstructionDescriptor.decode(kind, idesc)
        try:
            fields.check(cta_group, ws)
        except Invalid as error:
            raise Invalid(f"in idesc, {error}; build it with tmem.instruction_descriptor") from None
        if fields.sparse:
            raise Invalid("idesc says that a is sparse, but there is no metadata")
        for name in (fields.atype, fields.btype):
            if name not in INPUT_BITS and not kind.startswith("mxf4"):
                raise Unmodelled(f"{name} in an MMA of kind {kind}")
        return cls(thread, fields, get_cta_group(thread, cta_group), ws)

    @property
    def rows(self) -> int:
        return self.fields.m // len(self.blocks)

    def _read_shared(
        self, name: str, block: Block, bits: int, rows: int, dtype: str, transposed: bool
    ) -> NDArray[Any]:
        size = INPUT_BITS[dtype] // 8 if transposed else 0
        return unpack_elements(
            read_shared_matrix(self.thread, _OPERATION, name, block, bits, (rows, MMA_K_BYTES), size), dtype
        )

    def _read_tensor_memory(
        self, name: str, block: Block, address: int, lanes: NDArray[Any], columns: NDArray[Any]
    ) -> NDArray[Any]:
        memory = block.get_state(TensorMemory)
        return memory.read(
            memory.record_access(
                self.thread, make_async_access(self.thread, "read", _OPERATION), address, lanes, columns
            ),
            name,
        )

    def read_a(self, block: Block, a: int, in_tmem: bool) -> NDArray[Any]:
        if not in_tmem:
            return self._read_shared("a", block, a, self.rows, self.fields.atype, self.fields.trans_a)
        if self.rows != TMEM_LANES:
            raise Unmodelled(f"an A operand with {self.rows} rows per block in tensor memory")
        words = self._read_tensor_memory("a", block, a, *np.indices((self.rows, MMA_K_BYTES // 4)))
        return unpack_elements(words, self.fields.atype)

    def read_b(self, b: int) -> NDArray[Any]:
        share, fields = self.fields.n // len(self.blocks), self.fields
        return np.vstack(
            [self._read_shared("b", block, b, share, fields.btype, fields.trans_b) for block in self.blocks]
        )

    def apply_scales(
        self, name: str, block: Block, matrix: NDArray[Any], address: int, first: int, count: int
    ) -> NDArray[Any]:
        """Return `matrix` times its `count` scale factors per row, which start at byte `first` of their
        cells.
        """
        if self.rows != TMEM_LANES:
            raise Unmodelled(f"block scales for {self.rows} rows per block")
        copies = self._read_tensor_memory(name, block, address, *tensor_memory.get_scale_cells(len(matrix)))
        scales = copies.view(np.uint8).reshape(4, -1, 4)[..., first : first + count]
        if scales.shape[-1] < count or (scales != scales[0]).any():
            raise Invalid(
                f"{name} needs {count} bytes from byte {first} of a cell, the same in each warp's lanes"
            )
        factors = scales[0].view(_SCALES[self.fields.scale_type]).astype(np.float64)
        return matrix * np.repeat(factors, matrix.shape[1] // count, axis=1)

    def accumulate(self, block: Block, d: int, a: Any, b: Any, keep: float, disabled: int = 0) -> None:
        """Compute `d = a @ b.T + keep * d`, except in the lanes whose bits are set in `disabled`."""
        fields, memory, dtype = self.fields, block.get_state(TensorMemory), _ACCUMULATORS[self.fields.dtype]
        cells = tensor_memory.get_accumulator_cells(self.rows, fields.n, len(self.blocks), self.ws)
        lanes, columns = memory.record_access(
            self.thread, make_async_access(self.thread, "write", _OPERATION), d, *cells
        )
        enabled = np.array([not disabled >> lane & 1 for lane in range(TMEM_LANES)])[lanes]
        index, bits = (lanes[enabled], columns[enabled]), u16 if dtype == f16 else u32
        total = (-1) ** (fields.negate_a + fields.negate_b) * (a @ b.T)[enabled]
        if keep:
            total += keep * memory.read(index, "d, to which this adds,").astype(bits).view(dtype).astype(
                float
            )
        memory.write(index, round_to_accumulator(total, dtype, fields.saturate).view(bits))


@models(ptx.tcgen05_mma, ignoring="collector")
def _mma(
    thread: Thread,
    d: int,
    a: int,
    b: int,
    idesc: int,
    enable_input_d: bool,
    kind: str,
    cta_group: int,
    a_in_tmem: bool,
    disable_output_lane: tuple[int, ...] | None,
    scale_input_d: int | None,
) -> None:
    mma = _Mma.decode(thread, kind, idesc, cta_group)
    right, keep = mma.read_b(b), enable_input_d / 2 ** (scale_input_d or 0)
    disabled = sum(word << 32 * i for i, word in enumerate(disable_output_lane or ()))
    for i, block in enumerate(mma.blocks):
        mma.accumulate(block, d, mma.read_a(block, a, a_in_tmem), right, keep, disabled >> TMEM_LANES * i)


@models(ptx.tcgen05_mma_ws, ignoring="collector")
def _mma_ws(
    thread: Thread, d: int, a: int, b: int, idesc: int, enable_input_d: bool, kind: str, a_in_tmem: bool
) -> None:
    mma = _Mma.decode(thread, kind, idesc, 1, ws=True)
    mma.accumulate(thread.block, d, mma.read_a(thread.block, a, a_in_tmem), mma.read_b(b), enable_input_d)


@models(ptx.tcgen05_mma_block_scale, ignoring="collector")
def _mma_block_scale(
    thread: Thread,
    d: int,
    a: int,
    b: int,
    idesc: int,
    scale_a: int,
    scale_b: int,
    enable_input_d: bool,
    kind: str,
    block: str,
    cta_group: int,
    a_in_tmem: bool,
) -> None:
    mma = _Mma.decode(thread, kind, idesc, cta_group)
    fields, unscaled = mma.fields, mma.read_b(b)
    count = unscaled.shape[1] // int(block[-2:]) if block.startswith("block") else int(block[-2])
    for each in mma.blocks:
        left = mma.apply_scales(
            "scale_a", each, mma.read_a(each, a, a_in_tmem), scale_a, fields.scale_a_id, count
        )
        right = mma.apply_scales("scale_b", each, unscaled, scale_b, fields.scale_b_id, count)
        mma.accumulate(each, d, left, right, enable_input_d)
