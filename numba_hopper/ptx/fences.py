"""Memory fences between threads, and proxy fences."""

from typing import Annotated, Any, Literal

from numba_hopper.errors import Invalid
from numba_hopper.isa.declarations import instruction
from numba_hopper.isa.forms import asm, suffix
from numba_hopper.isa.kinds import TensorMap
from numba_hopper.ptx.operands import Scope

_RESTRICTED = {
    "acquire": "acquire.sync_restrict::shared::cluster.cluster",
    "release": "release.sync_restrict::shared::cta.cluster",
}


@instruction("7.8")
def fence(*, sem: Literal["sc", "acq_rel", "acquire", "release"] = "sc", scope: Scope = "sys") -> None:
    """Order this thread's memory accesses, as observed by the threads of `scope`.

    The default is the strongest and the slowest. "acq_rel" is sufficient for message passing through a flag.
    """
    return asm(f"fence.{sem}.{scope}", isa="8.6" if sem in _RESTRICTED else "")


@instruction("8.6")
def fence_sync_restrict(sem: Literal["acquire", "release"]) -> None:
    """Issue a cheap cluster-scope fence for shared memory only, to pair with relaxed barrier operations.

    "release" covers this block's shared memory, and "acquire" that of the whole cluster.
    """
    return asm(f"fence.{_RESTRICTED[sem]}")


@instruction("8.0")
def fence_mbarrier_init() -> None:
    """Make this thread's `mbarrier_init` calls visible to the cluster after the next cluster barrier."""
    return asm("fence.mbarrier_init.release.cluster")


@instruction("8.0")
def fence_proxy_async(*, space: Literal[None, "shared::cta", "shared::cluster", "global"] = None) -> None:
    """Order generic-proxy accesses with those of the async proxy: TMA and tensor cores.

    It is needed between writing a tile and a TMA store or an MMA that reads it, and between reading a tile
    and a TMA load that overwrites it. Without `space` it costs a full memory barrier; "shared::cta" is cheap.
    """
    return asm(f"fence.proxy.async{suffix(space)}")


@instruction("8.6")
def fence_proxy_async_sync_restrict(sem: Literal["acquire", "release"]) -> None:
    """Issue a one-way fence from the generic to the async proxy, restricted as `fence_sync_restrict`."""
    return asm(f"fence.proxy.async::generic.{_RESTRICTED[sem]}")


@instruction("7.5")
def fence_proxy_alias() -> None:
    """Order accesses to the same memory through different virtual addresses."""
    return asm("fence.proxy.alias")


@instruction("8.3")
def fence_proxy_tensormap(
    sem: Literal["acquire", "release"],
    tensor_map: Annotated[Any, TensorMap()] = None,
    *,
    scope: Scope = "sys",
) -> None:
    """Order a tensor map's modification with its use: "release" after writing, "acquire" before a copy."""
    if (sem == "acquire") != (tensor_map is not None):
        raise Invalid('"acquire" takes the tensor map, and "release" takes none')
    operands = f" [{tensor_map}], 128" if tensor_map else ""
    return asm(f"fence.proxy.tensormap::generic.{sem}.{scope}{operands}")
