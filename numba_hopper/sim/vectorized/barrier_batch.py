"""A batch whose threads synchronize only through block barriers. It needs no `Thread` objects."""

from collections.abc import Callable
from typing import Any

import numpy as np

from numba_hopper.sim.core.threads import Launch
from numba_hopper.sim.cuda_api import cuda_module
from numba_hopper.sim.cuda_api.cuda_module import CUDA
from numba_hopper.sim.memory.arrays import Array, Pointer
from numba_hopper.sim.memory.buffers import Buffer
from numba_hopper.sim.sanitizer.accesses import READ, UPDATE, WRITE, AccessMode
from numba_hopper.sim.vectorized.accesses import convert_values, get_element_addresses
from numba_hopper.sim.vectorized.batch import Batch, Wait, get_block_stride
from numba_hopper.sim.vectorized.lanes import FallbackRequired, require
from numba_hopper.sim.vectorized.stamps import BARRIER, BLOCK, Arguments, Memory
from numba_hopper.sim.vectorized.values import get_example, is_uniform, split_reference

_ATOMIC_NAMES = {getattr(CUDA.atomic, name): name for name in cuda_module.ATOMICS}


class BarrierBatch(Batch):
    """`count` blocks, starting at linear index `first`. Their accesses are checked by `stamps`."""

    def __init__(self, launch: Launch, arguments: Arguments, first: int, count: int) -> None:
        positions = np.transpose(np.unravel_index(first + np.arange(count), launch.grid, "F"))
        super().__init__(launch, positions, get_block_stride(launch, has_warpgroups=False))
        self._arguments = arguments
        self._shared_arrays: dict[object, Array] = {}  # each represents one copy per block
        self._shared_memories: dict[Buffer, Memory] = {}
        self._stamps = self.block_numbers * BLOCK + BARRIER + self.slots
        self._at_barrier: list[Wait] = []

    def _access(self, base: Any, addresses: Any, mode: AccessMode) -> tuple[Memory, Any]:
        """Check each running lane's access, and return the memory and the accessed cells."""
        buffer, selection, size = base.buffer, self.lanes.selection, base.dtype.itemsize
        offsets = addresses - buffer.start
        if memory := self._shared_memories.get(buffer):
            offsets += self.block_numbers[selection] * buffer.stop
        else:
            memory = self._arguments.get(buffer) or self._arguments.add(base)
        require(memory.values.dtype == base.dtype.dtype and not buffer.start % size)
        site = self.frame.function.__code__, self.frame.offset
        return memory, memory.access(offsets // size, mode, self._stamps[selection], site)

    def load(self, base: Any, addresses: Any) -> Any:
        memory, cells = self._access(base, addresses, READ)
        return self.lanes.expand(memory.values[cells])

    def store(self, base: Any, addresses: Any, values: Any) -> None:
        memory, cells = self._access(base, addresses, WRITE)
        if memory.values[cells].tobytes() != values.tobytes():
            self.idle_count = 0
        memory.values[cells] = values

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if function is CUDA.syncthreads and not (args or keywords):
            self._at_barrier.append(Wait(self.frame, self.lanes.mask))
            return self._at_barrier[-1]
        if function is CUDA.shared.array:
            return self._get_shared_array(*args, **keywords)
        if function in _ATOMIC_NAMES:
            return self._update_atomically(_ATOMIC_NAMES[function], *args, **keywords)
        raise FallbackRequired

    def unblock(self) -> bool:
        self._stamps += BARRIER
        self.resumed += [(wait.frame, wait.mask, None) for wait in self._at_barrier]
        self._at_barrier = []
        return bool(self.resumed)

    def _get_shared_array(self, shape: Any, dtype: Any, alignment: int | None = None) -> Array:
        require(is_uniform((shape, alignment)) and self.frame.caller is None)
        extents, number_type, alignment = cuda_module.parse_array_arguments(shape, dtype, alignment, "shared")
        key: object = self.frame.pc, shape, dtype
        dynamic_bytes = self.launch.shared_layout.dynamic_bytes
        if extents == (0,):
            key, extents, alignment = "dynamic", (dynamic_bytes // number_type.itemsize,), None
        if key not in self._shared_arrays:
            buffer = Buffer(b"", 0, "a shared array")
            array = Array(Pointer(buffer, 0, number_type, "shared"), extents, None, alignment)
            buffer.stop = int(array.nbytes)
            self._shared_arrays[key] = array
            self._shared_memories[buffer] = Memory(number_type.dtype, self.block_count * int(array.size))
        static_bytes = sum(
            each.buffer.stop for name, each in self._shared_arrays.items() if name != "dynamic"
        )
        require(self._shared_arrays[key].dtype is number_type)
        require(static_bytes + dynamic_bytes <= self.launch.shared_layout.max_bytes)
        return self._shared_arrays[key]

    def _update_atomically(self, name: str, ary: Any, idx: Any, val: Any) -> Any:
        (dtypes, combine), base = cuda_module.ATOMICS[name], split_reference(ary)[0]
        addresses = get_element_addresses(self, ary, idx)
        require(addresses is not None)
        cuda_module.get_atomic_target(name, base, get_example(idx, self.lanes.first), dtypes)
        values = convert_values(self, val, base.dtype).tolist()
        memory, cells = self._access(base, self.lanes.select(addresses), UPDATE)
        before, contents, fit = memory.values[cells], memory.values.data, base.dtype.fit
        olds = np.empty_like(before)
        for position, (cell, value) in enumerate(zip(cells.tolist(), values, strict=True)):
            olds[position] = old = contents[cell]
            contents[cell] = fit(combine(old, value))
        after = memory.values[cells]
        require((before == before).all() and (after == after).all())  # the scalar engine decides NaN payloads
        if before.tobytes() != after.tobytes():
            self.idle_count = 0
        return self.lanes.expand(olds)
