"""Special registers. Each function has its register's name, and returns indices as signed integers."""

from typing import Literal

from numba_hopper.isa.declarations import instruction
from numba_hopper.isa.forms import Asm, asm, result
from numba_hopper.isa.scalars import DType, pred, s32, s64, u32, u64
from numba_hopper.ptx.operands import Axis


def _read_register(register: str, dtype: DType = s32, pure: bool = True) -> Asm:
    value = result("value", dtype)
    kind = "pred" if dtype == pred else f"u{8 * dtype.itemsize}"
    return asm(f"mov.{kind} {value}, %{register}", value, pure=pure)


@instruction("7.8")
def cluster_ctarank() -> int:
    """Return this block's linear rank in its cluster, with x varying fastest."""
    return _read_register("cluster_ctarank")


@instruction("7.8")
def cluster_nctarank() -> int:
    """Return the number of blocks in the cluster."""
    return _read_register("cluster_nctarank")


@instruction("7.8")
def cluster_ctaid(axis: Axis = "x") -> int:
    """Return this block's index in its cluster along `axis`."""
    return _read_register(f"cluster_ctaid.{axis}")


@instruction("7.8")
def cluster_nctaid(axis: Axis = "x") -> int:
    """Return the cluster's extent along `axis`, in blocks."""
    return _read_register(f"cluster_nctaid.{axis}")


@instruction("7.8")
def clusterid(axis: Axis = "x") -> int:
    """Return this cluster's index in the grid along `axis`."""
    return _read_register(f"clusterid.{axis}")


@instruction("7.8")
def nclusterid(axis: Axis = "x") -> int:
    """Return the grid's extent along `axis`, in clusters."""
    return _read_register(f"nclusterid.{axis}")


@instruction("7.8")
def is_explicit_cluster() -> bool:
    """Return whether the kernel was launched with clusters."""
    return _read_register("is_explicit_cluster", pred)


@instruction("7.8")
def smid() -> int:
    """Return the ID of the SM that runs this block, below `nsmid()`. It can change after preemption."""
    return _read_register("smid", pure=False)


@instruction("7.8")
def nsmid() -> int:
    """Return one more than the largest `smid()`, which may exceed the number of SMs."""
    return _read_register("nsmid")


@instruction("7.8")
def warpid() -> int:
    """Return the warp's slot in its SM, for profiling. `warps.index()` is its index in the block."""
    return _read_register("warpid", pure=False)


@instruction("7.8")
def nwarpid() -> int:
    """Return the number of warp slots in an SM."""
    return _read_register("nwarpid")


@instruction("7.8")
def gridid() -> int:
    """Return an ID of this launch that is unique within its context."""
    return _read_register("gridid", s64)


@instruction("7.8")
def clock() -> int:
    """Return the SM's cycle counter, as a `uint32` that wraps."""
    return _read_register("clock", u32, pure=False)


@instruction("7.8")
def clock_hi() -> int:
    """Return the upper 32 bits of `clock64()`."""
    return _read_register("clock_hi", u32, pure=False)


@instruction("7.8")
def clock64() -> int:
    """Return the SM's 64-bit cycle counter."""
    return _read_register("clock64", s64, pure=False)


@instruction("7.8")
def globaltimer() -> int:
    """Return the time in nanoseconds on a clock that all SMs share. Its resolution is coarse."""
    return _read_register("globaltimer", s64, pure=False)


@instruction("7.8")
def globaltimer_lo() -> int:
    """Return the lower 32 bits of `globaltimer()`."""
    return _read_register("globaltimer_lo", u32, pure=False)


@instruction("7.8")
def globaltimer_hi() -> int:
    """Return the upper 32 bits of `globaltimer()`."""
    return _read_register("globaltimer_hi", u32, pure=False)


@instruction("7.8")
def dynamic_smem_size() -> int:
    """Return the size of the launch's dynamic shared memory, in bytes."""
    return _read_register("dynamic_smem_size")


@instruction("7.8")
def total_smem_size() -> int:
    """Return the block's static and dynamic shared memory in bytes, rounded up to the allocation unit."""
    return _read_register("total_smem_size")


@instruction("8.1")
def aggr_smem_size() -> int:
    """Return the block's shared memory in bytes, including what the driver reserves."""
    return _read_register("aggr_smem_size")


@instruction("8.0")
def current_graph_exec() -> int:
    """Return the handle of the device graph that runs this kernel, or 0."""
    return _read_register("current_graph_exec", u64)


@instruction("7.8")
def lanemask(relation: Literal["eq", "lt", "le", "gt", "ge"]) -> int:
    """Return a `uint32` mask of the lanes whose index has `relation` to the caller's."""
    return _read_register(f"lanemask_{relation}", u32)
