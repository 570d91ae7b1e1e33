"""Vectorized loads and stores, with memory ordering and cache control.

`sem` is "weak" for an ordinary access. The others are atomic among the threads of `scope`: "relaxed" and
"volatile" order no other access, and a "release" synchronizes with an "acquire" that observes it. `cache` is
one of PTX's cache operators or L1 eviction priorities, `prefetch` fetches the surrounding bytes into L2, and
`cache_hint` comes from `createpolicy`. From `sm_100`, an access to global memory can have 32 bytes.
"""

from dataclasses import replace
from typing import Annotated, Any, Literal

from numba_hopper.errors import Invalid
from numba_hopper.isa.declarations import instruction
from numba_hopper.isa.forms import Operand, asm, result, suffix, trailing
from numba_hopper.isa.kinds import (
    Address,
    Data,
    Immediate,
    Requires,
    Value,
    check_legal_value,
    with_element_count,
)
from numba_hopper.isa.scalars import u64
from numba_hopper.isa.targets import SM_100_UP
from numba_hopper.isa.value_types import Numbers
from numba_hopper.ptx.bulk import check_fits
from numba_hopper.ptx.operands import CachePolicy, Scope
from numba_hopper.ptx.register_arrays import OutputArray, ValueOrArray

COUNTS = (1, 2, 4, 8, 16)

IN_GLOBAL = Requires(
    "an address in global memory", lambda bound: bound["address"].space in ("global", "generic")
)
ORDERED = Requires(
    'sem="relaxed", "acquire" or "release"', lambda bound: bound["sem"] not in ("weak", "volatile")
)
_WEAK = Requires('sem="weak"', lambda bound: bound["sem"] == "weak")
_CACHED = Requires('a sem other than "volatile"', lambda bound: bound["sem"] != "volatile")

type AnyAddress = Annotated[Any, Data("global", "shared", "remote", "generic")]
type Count = Annotated[int, Immediate(COUNTS, example_values=COUNTS)]
type StoreValue = Annotated[Any, ValueOrArray("address", counts=(None, *COUNTS))]
type Eviction = Literal[
    "L1::evict_normal", "L1::evict_unchanged", "L1::evict_first", "L1::evict_last", "L1::no_allocate"
]
type LoadCache = Literal[None, "ca", "cg", "cs", "lu", "cv"] | Eviction
type StoreCache = Literal[None, "wb", "cg", "cs", "wt"] | Eviction
type Prefetch = Literal[None, "L2::64B", "L2::128B", "L2::256B"]


def _check_size(address: Operand, value: Operand) -> tuple[Operand, dict[str, Any]]:
    """Return the address, which is global for a 32-byte access, and the requirements of the access."""
    max_bytes = 32 if address.space in ("global", "generic") else 16
    if value.nbytes > max_bytes:
        raise Invalid(
            f"{value.count} elements of {value.dtype} are {value.nbytes} bytes, but one access moves "
            f"at most 16, or 32 in global memory from sm_100; use {16 // value.dtype.itemsize} at a time"
        )
    if value.nbytes <= 16:
        return address, {}
    requirements = {"isa": "8.8", "targets": SM_100_UP, "condition": " of more than 16 bytes"}
    return replace(address, space="global"), requirements


def _check_output(out: Operand, address: Operand, count: int) -> Operand:
    """Return `out` with its element count: `count`, or by default its own length."""
    if out.dtype != address.dtype:
        raise Invalid(f"out holds {out.dtype}, but address holds {address.dtype}; nh.load_vector converts")
    out = with_element_count(out, count if count > 1 else out.count or 1, f"count={count}")
    check_legal_value("the length of out", out.count or 1, COUNTS)
    return out


def format_ordering(sem: str, scope: str) -> str:
    """Return the qualifiers for `sem` and `scope`. A weak access has none."""
    return {"weak": "", "volatile": ".volatile"}.get(sem, f".{sem}.{scope}")


def _split_cache_options(
    address: Operand, sem: str, cache: str | None, *others: object
) -> tuple[Operand, str, str]:
    """Return the address (global if a cache option is set), the cache operator and the L1 priority."""
    operator = suffix(cache, cache and "::" not in cache)
    if operator and sem != "weak":
        raise Invalid(f'cache is {cache!r}, which needs sem="weak"; use an L1:: priority')
    if cache or any(others):
        address = replace(address, space="global")
    return address, operator, suffix(cache, not operator)


@instruction("7.8")
def ld(
    address: AnyAddress,
    count: Count = 1,
    *,
    sem: Literal["weak", "volatile", "relaxed", "acquire"] = "weak",
    scope: Annotated[Scope, ORDERED] = "sys",
    nc: Annotated[bool, IN_GLOBAL, _WEAK] = False,
    cache: Annotated[LoadCache, IN_GLOBAL, _CACHED] = None,
    prefetch: Annotated[Prefetch, IN_GLOBAL] = None,
    cache_hint: Annotated[CachePolicy, IN_GLOBAL, _CACHED] = None,
    out: Annotated[Any, OutputArray()] = None,
) -> Numbers:
    """Load one element, or a tuple of `count`, in one access of up to 16 bytes, aligned to its size.

    Consecutive threads that load consecutive vectors are coalesced. `nc=True` reads through the non-coherent
    cache, like `__ldg`, and asserts that the kernel never writes that memory.

    With `out`, it fills that register array and returns nothing. A pointer into one gets `count` elements.
    """
    value = (
        _check_output(out, address, count)
        if out
        else result("value", address.dtype, count if count > 1 else None)
    )
    address, requirements = _check_size(address, value)
    if nc and cache in ("lu", "cv"):
        raise Invalid(f"cache is {cache!r}, which a load with nc=True cannot have")
    address, operator, priority = _split_cache_options(address, sem, cache, nc, prefetch, cache_hint)
    caching = operator + suffix("nc", nc) + priority + suffix("L2::cache_hint", cache_hint) + suffix(prefetch)
    opcode = f"ld{format_ordering(sem, scope)}{address.ss}{caching}{value.bits}"
    text = f"{opcode} {value}, [{address}]{trailing(cache_hint)}"
    return asm(text, None if out else value, inputs=(address, value) if out else (address,), **requirements)


@instruction("7.8")
def st(
    address: AnyAddress,
    value: StoreValue,
    *,
    sem: Literal["weak", "volatile", "relaxed", "release"] = "weak",
    scope: Annotated[Scope, ORDERED] = "sys",
    cache: Annotated[StoreCache, IN_GLOBAL, _CACHED] = None,
    cache_hint: Annotated[CachePolicy, IN_GLOBAL, _CACHED] = None,
) -> None:
    """Store a scalar, a tuple or a register array in one access of up to 16 bytes, aligned to its size."""
    address, requirements = _check_size(address, value)
    address, operator, priority = _split_cache_options(address, sem, cache, cache_hint)
    caching = operator + priority + suffix("L2::cache_hint", cache_hint)
    opcode = f"st{format_ordering(sem, scope)}{address.ss}{caching}{value.bits}"
    return asm(f"{opcode} [{address}], {value}{trailing(cache_hint)}", inputs=(address,), **requirements)


@instruction("8.6", SM_100_UP)
def st_bulk(
    address: Annotated[Any, Address("shared", alignment=8)],
    nbytes: Annotated[Any, Value(u64, range(0, 2**24 + 1, 8))],
) -> None:
    """Fill shared memory with zeros. The address and the size are multiples of 8."""
    check_fits(nbytes.constant, address)
    return asm(f"st.bulk.weak.shared::cta [{address}], {nbytes}, 0")
