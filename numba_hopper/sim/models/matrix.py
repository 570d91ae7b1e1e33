"""Moving 8x8 matrices between shared memory and a warp's registers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from numba_hopper import ptx
from numba_hopper.limits import WARP_SIZE
from numba_hopper.sim.core.collectives import Collective, join_collective
from numba_hopper.sim.core.threads import Thread
from numba_hopper.sim.memory.arrays import Pointer
from numba_hopper.sim.models.operands import ValueOperand
from numba_hopper.sim.models.registry import models


def distribute_rows(rows: Any, count: int, trans: bool) -> NDArray[np.uint32]:
    """Return `count` words for each lane, from the 16-byte rows of `count` matrices per warp."""
    matrices = np.frombuffer(rows, np.uint16).reshape(-1, 8, 8)
    words = np.ascontiguousarray(matrices.swapaxes(1, 2) if trans else matrices).view(np.uint32)
    return words.reshape(-1, count, WARP_SIZE).swapaxes(1, 2).reshape(-1, count)


def collect_rows(words: NDArray[np.uint32], trans: bool) -> NDArray[np.uint16]:
    """Invert `distribute_rows`."""
    by_matrix = np.ascontiguousarray(words.reshape(-1, WARP_SIZE, words.shape[1]).swapaxes(1, 2))
    matrices = by_matrix.view(np.uint16).reshape(-1, 8, 8)
    return matrices.swapaxes(1, 2) if trans else matrices


def _complete_ldmatrix(collective: Collective) -> Any:
    collective.synchronize()
    count, trans = collective.get_uniform_operand("count and trans", lambda value: value[1:])
    rows = b"".join(collective.values[lane][0] for lane in range(8 * count))
    return distribute_rows(rows, count, trans).tolist()


@models(ptx.ldmatrix)
def _ldmatrix(thread: Thread, address: Pointer, count: int, trans: bool) -> ValueOperand:
    row = b""
    if thread.lane < 8 * count:
        address.buffer.check(address.addr, 16, 16, "the row")
        row = bytes(address.buffer.read(address.addr, 16))
    words = join_collective(
        thread, thread.warp, "ptx.ldmatrix", (row, count, trans), _complete_ldmatrix, requires_all=True
    ).result[thread.lane]
    return words if count > 1 else words[0]


def _complete_stmatrix(collective: Collective) -> bytes:
    collective.synchronize()
    _, trans = collective.get_uniform_operand(
        "the number of matrices and trans", lambda value: (len(value[0]), value[1])
    )
    words = np.array([collective.values[lane][0] for lane in range(32)], np.uint32)
    return collect_rows(words, trans).tobytes()


@models(ptx.stmatrix)
def _stmatrix(thread: Thread, address: Pointer, value: ValueOperand, trans: bool) -> None:
    words = value if type(value) is tuple else (value,)
    rows = join_collective(
        thread, thread.warp, "ptx.stmatrix", (words, trans), _complete_stmatrix, requires_all=True
    ).result
    if thread.lane < 8 * len(words):
        address.buffer.check(address.addr, 16, 16, "the row")
        address.buffer.write(address.addr, rows[16 * thread.lane : 16 * thread.lane + 16])


@models(ptx.movmatrix)
def _movmatrix(thread: Thread, value: int) -> int:
    transposed = join_collective(
        thread, thread.warp, "ptx.movmatrix", ((value,), True), _complete_stmatrix, requires_all=True
    ).result
    return int.from_bytes(transposed[4 * thread.lane : 4 * thread.lane + 4], "little")
