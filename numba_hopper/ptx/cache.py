"""Prefetches and L2 cache eviction policies. They affect performance only."""

from typing import Annotated, Any, Literal

from numba_hopper.isa.declarations import instruction
from numba_hopper.isa.forms import asm, result, trailing
from numba_hopper.isa.kinds import Address, Value
from numba_hopper.isa.scalars import f32, u64
from numba_hopper.isa.value_types import Integer
from numba_hopper.ptx.operands import U32

type Global = Annotated[Any, Address("global")]
type Primary = Literal["L2::evict_last", "L2::evict_normal", "L2::evict_first", "L2::evict_unchanged"]
type Secondary = Literal["L2::evict_unchanged", "L2::evict_first"]

_POLICY = result("policy", u64)


@instruction("7.4")
def createpolicy(
    primary: Primary,
    fraction: Annotated[Any, Value(f32)] = None,
    *,
    secondary: Secondary = "L2::evict_unchanged",
) -> Integer:
    """Return a `cache_hint` with `primary` for `fraction` of accesses (default all), else `secondary`."""
    opcode = f"createpolicy.fractional.{primary}.{secondary}.b64"
    return asm(f"{opcode} {_POLICY}{trailing(fraction)}", _POLICY, pure=True)


@instruction("7.4")
def createpolicy_range(
    primary: Primary,
    address: Global,
    primary_bytes: U32,
    total_bytes: U32,
    *,
    secondary: Secondary = "L2::evict_unchanged",
) -> Integer:
    """Return a `cache_hint` with `primary` for `primary_bytes`, then `secondary` up to `total_bytes`."""
    opcode = f"createpolicy.range.global.{primary}.{secondary}.b64"
    return asm(f"{opcode} {_POLICY}, [{address}], {primary_bytes}, {total_bytes}", _POLICY, pure=True)


@instruction("7.4")
def prefetch(
    address: Global, level: Literal["L2", "L1", "L2::evict_last", "L2::evict_normal"] = "L2"
) -> None:
    """Start prefetching the cache line that contains `address`."""
    return asm(f"prefetch.global.{level} [{address}]")
