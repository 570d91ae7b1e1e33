"""Non-bulk asynchronous copies (`cp.async`) from global to shared memory, issued per thread."""

from typing import Annotated, Any, Literal

from numba_hopper.errors import Invalid
from numba_hopper.isa.declarations import instruction
from numba_hopper.isa.forms import asm, suffix, trailing
from numba_hopper.isa.kinds import Address, DependentKind, Immediate, Value
from numba_hopper.isa.scalars import s64, u32, u64
from numba_hopper.ptx.bulk import check_fits
from numba_hopper.ptx.memory import Prefetch
from numba_hopper.ptx.operands import CachePolicy, PendingGroups


@instruction("7.8")
def cp_async(
    dst: Annotated[Any, Address("shared")],
    src: Annotated[Any, Address("global")],
    nbytes: Annotated[int, Immediate((4, 8, 16), example_values=(16, 8, 4))],
    src_size: Annotated[Any, DependentKind(lambda bound: Value(u32, range(bound["nbytes"] + 1)))] = None,
    *,
    cache: Literal[None, "ca", "cg"] = None,
    prefetch: Prefetch = None,
    cache_hint: CachePolicy = None,
) -> None:
    """Start copying 4, 8 or 16 bytes, between addresses aligned to that size, in this thread's next group.

    With `src_size`, only that many bytes are read, and the rest are zero-filled. 16-byte copies bypass the L1
    cache ("cg") unless `cache="ca"`. The data is visible to other threads after a wait and then a barrier.
    """
    check_fits(nbytes, dst)
    cache = cache or ("cg" if nbytes == 16 else "ca")
    if cache == "cg" and nbytes != 16:
        raise Invalid(f'cache="cg" copies 16 bytes, not {nbytes}')
    opcode = f"cp.async.{cache}.shared::cta.global{suffix('L2::cache_hint', cache_hint)}{suffix(prefetch)}"
    return asm(f"{opcode} [{dst}], [{src}], {nbytes}{trailing(src_size, cache_hint)}")


@instruction("7.0")
def cp_async_commit_group() -> None:
    """Commit this thread's uncommitted copies as an async-group, for `cp_async_wait_group`."""
    return asm("cp.async.commit_group")


@instruction("7.0")
def cp_async_wait_group(n: PendingGroups) -> None:
    """Wait until at most `n` of this thread's async-groups are pending."""
    return asm(f"cp.async.wait_group {n}")


@instruction("7.0")
def cp_async_wait_all() -> None:
    """Commit a group, and wait for all of this thread's copies."""
    return asm("cp.async.wait_all")


@instruction("7.8")
def cp_async_mbarrier_arrive(
    bar: Annotated[Any, Address("shared", "generic", dtypes=(u64, s64), example_values=(u64,))],
    *,
    noinc: bool = False,
) -> None:
    """Make the current phase of `bar` wait for all the copies that this thread has started.

    With `noinc=True`, their completion counts as one of the arrivals given to `mbarrier_init`.
    """
    return asm(f"cp.async.mbarrier.arrive{suffix('noinc', noinc)}{bar.ss}.b64 [{bar}]")
