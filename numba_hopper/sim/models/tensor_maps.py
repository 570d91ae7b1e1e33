"""Tensor maps in memory. The layout of a CUtensorMap is opaque, so the simulator defines its own encoding."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from numba_hopper import ptx
from numba_hopper.errors import Invalid
from numba_hopper.isa.scalars import bf16, f16, f32, f64, get_unsigned_dtype, s32, s64, u8, u16, u32, u64
from numba_hopper.layout.tensor_maps import MapLayout, check_memory
from numba_hopper.layout.tiles import SWIZZLES
from numba_hopper.limits import TENSOR_MAP_BYTES
from numba_hopper.ptx.tensor_maps import INNERMOST_AXIS, check_map_at
from numba_hopper.sim.core.collectives import Collective, join_collective
from numba_hopper.sim.core.errors import Unmodelled
from numba_hopper.sim.core.numbers import NUMBER_TYPES, UInt8
from numba_hopper.sim.core.threads import Thread, current
from numba_hopper.sim.core.vector_clocks import AgentEpoch
from numba_hopper.sim.memory.arrays import Array, KernelTensorMap, Pointer
from numba_hopper.sim.memory.global_memory import GlobalMemory
from numba_hopper.sim.models.operands import check_compiler_rule, describe_argument
from numba_hopper.sim.models.registry import implements, models
from numba_hopper.sim.sanitizer.symbolization import symbolize

type TensorMapOperand = Any  # a `KernelTensorMap`, or a `Pointer` to a tensor map in memory

_SIGNATURE = 0x70614D686E
_TYPES = (u8, u16, u32, s32, u64, s64, f16, f32, f32, f64, bf16, f32, f32)  # by PTX's `elemtype`
_FIELDS = [
    ("signature", u64),
    ("global_address", u64),
    ("global_stride", u64, 4),
    ("global_dim", u32, 5),
    ("box_dim", u16, 5),
    *((name, u8) for name in ("rank", "elemtype", "swizzle_mode", "fill_mode")),
]
_ENCODING = np.dtype([*_FIELDS, ("unused", u8, TENSOR_MAP_BYTES - np.dtype(_FIELDS).itemsize)])


@dataclass
class _Version:
    """The fence state of a tensor map in global memory since its last write."""

    unreleased: AgentEpoch | None = None
    acquires: list[AgentEpoch] = field(default_factory=list)


class _Versions(dict[int, _Version]):
    def __init__(self, launch: object) -> None:
        super().__init__()


def _encode(tensor_map: KernelTensorMap) -> Any:
    array, map_layout = tensor_map.array, tensor_map.map_layout
    if map_layout.im2col_rank:
        raise Unmodelled("an im2col map in memory")
    fields: Any = np.zeros((), _ENCODING)
    rank = len(map_layout.box)
    fields["signature"], fields["global_address"], fields["rank"] = _SIGNATURE, array.addr, rank
    fields["global_dim"][:rank], fields["box_dim"][:rank] = array.extents[::-1], map_layout.box[::-1]
    fields["global_stride"][: rank - 1] = array.byte_strides[-2::-1]
    fields["elemtype"] = _TYPES.index(
        map_layout.dtype if map_layout.dtype in _TYPES else get_unsigned_dtype(array.itemsize)
    )
    fields["swizzle_mode"], fields["fill_mode"] = SWIZZLES.index(map_layout.swizzle), tensor_map.fill == "nan"
    return fields


def _decode(fields: Any) -> KernelTensorMap:
    rank, address, dtype = int(fields["rank"]), int(fields["global_address"]), _TYPES[fields["elemtype"]]
    shape, box = (tuple(fields[name][:rank].tolist()[::-1]) for name in ("global_dim", "box_dim"))
    steps = (*fields["global_stride"][: rank - 1].tolist()[::-1], dtype.itemsize)
    check_memory(address, shape, steps, dtype)
    buffer = current.thread.launch.get_state(GlobalMemory).find_buffer(address)
    if buffer is None:
        raise Unmodelled("a tensor map of memory that is not among the kernel's arguments")
    span = sum((size - 1) * step for size, step in zip(shape, steps, strict=True)) + dtype.itemsize
    buffer.check(address, span, what=f"the tensor map's array of shape {shape}")
    map_layout = MapLayout.create(shape, dtype, box, SWIZZLES[fields["swizzle_mode"]])
    array = Array(Pointer(buffer, address, NUMBER_TYPES[dtype], "global"), shape, steps)
    return KernelTensorMap(array, map_layout, "nan" if fields["fill_mode"] else "zero", None)


def _get_location(tensor_map: TensorMapOperand) -> Pointer | None:
    """Return a tensor map's address, or None for a kernel parameter."""
    location = tensor_map if isinstance(tensor_map, Pointer) else tensor_map.source
    return location if isinstance(location, Pointer) else None


def _read(tensor_map: TensorMapOperand) -> Any:
    location = _get_location(tensor_map)
    if location is None:
        return _encode(tensor_map)
    location.buffer.check(location.addr, TENSOR_MAP_BYTES, TENSOR_MAP_BYTES, "the tensor map")
    fields: Any = np.frombuffer(location.buffer.read(location.addr, TENSOR_MAP_BYTES), _ENCODING).copy()[0]
    if fields["signature"] != _SIGNATURE:
        raise Invalid(
            f"{symbolize(location.buffer, location.addr)} holds no tensor map; "
            "initialize it with ptx.tensormap_copy"
        )
    return fields


def _write(thread: Thread, location: Pointer, fields: Any, released: bool = False) -> None:
    location.buffer.check(location.addr, TENSOR_MAP_BYTES, TENSOR_MAP_BYTES, "the tensor map")
    location.buffer.write(location.addr, fields.tobytes())
    if location.space == "global":
        thread.launch.get_state(_Versions)[location.addr] = _Version(
            None if released else (thread, thread.epoch)
        )


def resolve_tensor_map(tensor_map: TensorMapOperand) -> KernelTensorMap:
    """Return the tensor map for a copy's operand. One in memory must have been released and acquired."""
    location, thread = _get_location(tensor_map), current.thread
    if location is None:
        return tensor_map
    fields, version = _read(location), thread.launch.get_state(_Versions).get(location.addr, _Version())
    name = symbolize(location.buffer, location.addr)
    if version.unreleased:
        raise Invalid(
            f"the tensor map at {name} was changed and not released, so the copy may use its old contents; "
            'call ptx.fence_proxy_tensormap("release") after the change'
        )
    if not any(
        agent.block is thread.block and thread.is_ordered_after(agent, epoch)
        for agent, epoch in version.acquires
    ):
        raise Invalid(
            f"this block has not acquired the tensor map at {name} since it was last changed, so the copy "
            'may use its old contents; call ptx.fence_proxy_tensormap("acquire", the_map) first'
        )
    return _decode(fields)


@implements(ptx.tensormap_at)
def _tensormap_at(address: Any, like: Any) -> KernelTensorMap:
    check_compiler_rule(check_map_at, describe_argument(address), describe_argument(like))
    location = address.base_pointer if isinstance(address, Array) else address
    stored = KernelTensorMap(like.array, like.map_layout, like.fill, location.view(UInt8))
    stored.layout = like.layout
    return stored


@models(ptx.tensormap_copy)
def _copy(thread: Thread, dst: Pointer, tensor_map: TensorMapOperand) -> None:
    _write(thread, dst, _read(tensor_map))


@models(ptx.tensormap_replace, where=lambda form: form.settings["field"] in (_ENCODING.names or ()))
def _replace(thread: Thread, field: str, address: Pointer, value: Any, axis: int | None) -> None:
    fields = _read(address)
    if axis is None:
        fields[field] = value.addr if isinstance(value, Pointer) else value
    else:
        fields[field][INNERMOST_AXIS[field] - axis] = value
    _write(thread, address, fields)


def _check_uniform_and_sync(collective: Collective) -> None:
    collective.get_uniform_operand("dst")
    collective.synchronize(memory=True)


@models(ptx.tensormap_cp_fenceproxy, ignoring="scope")
def _cp_fenceproxy(thread: Thread, dst: Pointer, src: Pointer) -> None:
    fields = _read(src)
    join_collective(
        thread,
        thread.warp,
        "ptx.tensormap_cp_fenceproxy",
        dst.addr,
        _check_uniform_and_sync,
        requires_all=True,
    )
    if thread.lane == 0:
        _write(thread, dst, fields, released=True)
    join_collective(
        thread,
        thread.warp,
        "ptx.tensormap_cp_fenceproxy",
        dst.addr,
        _check_uniform_and_sync,
        requires_all=True,
    )


@models(ptx.fence_proxy_tensormap, ignoring="scope")
def _fence(thread: Thread, sem: str, tensor_map: TensorMapOperand) -> None:
    versions = thread.launch.get_state(_Versions)
    if sem == "release":
        for version in versions.values():
            if version.unreleased and thread.is_ordered_after(*version.unreleased):
                version.unreleased = None
    elif (location := _get_location(tensor_map)) is not None:
        _read(location)
        version = versions.setdefault(location.addr, _Version())
        if not version.unreleased:
            version.acquires.append((thread, thread.epoch))
