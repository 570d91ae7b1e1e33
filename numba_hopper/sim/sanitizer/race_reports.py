"""Formatting race reports: both accesses, their source lines, and the missing synchronization."""

from numba_hopper.errors import DataRace, Invalid, Misuse
from numba_hopper.sim.core.errors import get_current_site
from numba_hopper.sim.core.threads import Thread, current
from numba_hopper.sim.core.vector_clocks import SCOPE_LEVELS
from numba_hopper.sim.sanitizer.accepted_races import ACCEPT_COMMENT, classify_race
from numba_hopper.sim.sanitizer.accesses import (
    AGENT,
    EPOCH,
    MBARRIER_OBJECT,
    MODE,
    Access,
    AccessMode,
    get_access_line,
    get_common_scope,
)
from numba_hopper.sim.sanitizer.fence_hints import get_fence_hint
from numba_hopper.sim.sanitizer.global_shadow import PrecedingKernel
from numba_hopper.sim.sanitizer.shadow import Conflict
from numba_hopper.sim.sanitizer.symbolization import Allocation, symbolize

_UNORDERED = "There is no happens-before relation between them."
_VERBS = {"read": "reads", "write": "writes", "update": "atomically updates"}


def describe_accessor(access: Access) -> str:
    """Return the thread, or the asynchronous operation and its issuer, that made `access`."""
    agent, _, mode, *_ = access
    return f"{mode.operation}, issued by {mode.issuer or agent}," if mode.operation else str(agent)


def make_race_error(
    headline: str, first: Access, first_verb: str, second: Access, second_verb: str, hint: str
) -> DataRace:
    """Return the report of two operations that have no happens-before relation."""
    error = DataRace(
        f"{headline}\n"
        f"First, {describe_accessor(first)} {first_verb}:\n{get_access_line(first)}\n"
        f"Then {describe_accessor(second)} {second_verb}:\n{get_access_line(second)}\n"
        f"{hint}"
    )
    error.line = get_access_line(second)
    return error


def _make_access_race_error(name: str, first: Access, second: Access, hint: str) -> DataRace:
    first_verb, second_verb = (f"{_VERBS[access[MODE].action]} it" for access in (first, second))
    return make_race_error(f"data race on {name}", first, first_verb, second, second_verb, hint)


def make_conflict_error(buffer: Allocation, conflict: Conflict, access: Access) -> Exception:
    """Return the error for the `conflict` that shadow memory found for `access`."""
    name, earlier = symbolize(buffer, conflict.address), conflict.earlier
    if earlier is None:
        return Invalid(
            f"{access[MODE].operation or 'this'} {_VERBS[access[MODE].action]} {name}, which is "
            "uninitialized. Shared memory starts with arbitrary contents"
        )
    if earlier[MODE] == MBARRIER_OBJECT:
        return Invalid(
            f"this {_VERBS[access[MODE].action]} {name}, which has been an mbarrier since line "
            f"{get_access_line(earlier).number}; invalidate it with ptx.mbarrier_inval first"
        )
    if isinstance(earlier[AGENT], PrecedingKernel):
        return make_single_access_race_error(
            f"{describe_accessor(access)} {_VERBS[access[MODE].action]} {name} while the preceding kernel "
            "may still use it, because the launch is programmatic. Call ptx.griddepcontrol_wait() first. If "
            f"that kernel never uses this memory, add the comment `{ACCEPT_COMMENT}` to the line.",
            access,
        )
    if conflict.missing_ordering == "coherence":
        load, write = (access, earlier) if access[MODE].non_coherent else (earlier, access)
        return make_misuse_error(
            f"a load with nc=True asserts that the kernel never writes {name}, but "
            f"{describe_accessor(write)} {_VERBS[write[MODE].action]} it:\n{get_access_line(write)}\n"
            "The load can return a stale value, whatever the synchronization. Drop nc=True here:",
            load,
        )
    if earlier[MODE].is_atomic and access[MODE].is_atomic:
        scope, required = (
            list(SCOPE_LEVELS)[level]
            for level in (min(earlier[MODE].scope, access[MODE].scope), get_common_scope(earlier, access))
        )
        hint = (
            f'Both are atomic, but scope="{scope}" does not include the other thread. Give both '
            f'scope="{required}".'
        )
    elif conflict.missing_ordering == "proxy fence":
        hint = _get_proxy_fence_hint(buffer, earlier, access)
    elif fence_hint := get_fence_hint(buffer, conflict, access):
        hint = fence_hint
    elif conflict.missing_ordering == "visibility":
        hint = (
            "They execute in this order, but the synchronization between them does not make writes visible: "
            "it is relaxed, has too narrow a scope, or is a shuffle or a vote. Within a block use "
            "cuda.syncwarp() or cuda.syncthreads(); between blocks, both the arrival and the wait need "
            'scope="cluster" and their default sem.'
        )
    else:
        hint = _get_ordering_hint(earlier, access)
        for copy, other in ((earlier, access), (access, earlier)):
            if hasattr(copy[AGENT], "describe_stale_wait"):
                hint += copy[AGENT].describe_stale_wait(other[AGENT])
        if (
            access[MODE].async_proxy
            and access[MODE].action == "write"
            and earlier[MODE].action == "read"
            and buffer.block
        ):
            hint += (
                " In a pipeline, release a stage only after its last read, and count every consumer, "
                "including those in remote CTAs if it is filled by multicast."
            )
    error = _make_access_race_error(name, earlier, access, hint)
    error.kind = classify_race(earlier, access)
    return error


def _get_proxy_fence_hint(buffer: Allocation, earlier: Access, access: Access) -> str:
    space = "shared::cta" if earlier[AGENT].block is buffer.block else "shared::cluster"
    releases = " A pipeline's release() has one, unless fence=False." * (earlier[MODE].action == "read")
    return (
        "They execute in this order, but the second goes through the async proxy, and there is no proxy "
        f'fence between them. Call ptx.fence_proxy_async(space="{space if buffer.block else "global"}") '
        "after the first access: in its thread before it signals, or in the issuing thread after it has "
        f"waited.{releases}"
    )


def _get_ordering_hint(earlier: Access, access: Access) -> str:
    agent, thread = earlier[AGENT], current.thread
    if agent.block is None or agent.block.cluster is not thread.block.cluster:
        return (
            f"{_UNORDERED} Blocks of different clusters run in any order. Use atomics for both, or a second "
            "launch, or pass a flag with an atomic that has cuda.threadfence() before it in the first "
            "thread and after it in the second."
        )
    if hint := agent.get_wait_hint(earlier[EPOCH]):
        return f"The first may still be in flight. {hint}"
    if access[MODE].async_proxy:
        then = ", with a ptx.fence_proxy_async() before it"
    else:
        then = ", or make both atomic" if earlier[MODE].action != "read" != access[MODE].action else ""
    if agent.block is not thread.block:
        return f"{_UNORDERED} Put cluster.sync(), or an mbarrier arrival and wait, between them{then}."
    same_warp = isinstance(agent, Thread) and agent.warp is thread.warp and not access[MODE].operation
    barrier = "cuda.syncwarp() or cuda.syncthreads()" if same_warp else "cuda.syncthreads()"
    return f"{_UNORDERED} Put {barrier}, or an mbarrier arrival and wait, between them{then}."


def make_in_flight_error(buffer: Allocation, address: int, earlier: Access, mode: AccessMode) -> DataRace:
    """Return the error for accessing registers that an asynchronous instruction is still using."""
    hint = f"The first may still be in flight. {earlier[AGENT].get_wait_hint(earlier[EPOCH])}"
    return _make_access_race_error(
        symbolize(buffer, address), earlier, (current.thread, 0, mode, *get_current_site()), hint
    )


def make_unstarted_block_error(buffer: Allocation, access: Access) -> DataRace:
    """Return the error for a remote access that is not ordered after the target block's start."""
    return DataRace(
        f"{describe_accessor(access)} uses {symbolize(buffer)}, but that block may not have started yet. "
        "Put cluster.sync() before the first access to a remote CTA's shared memory.",
        get_access_line(access),
    )


def make_exited_block_error(buffer: Allocation, access: Access) -> DataRace:
    """Return the error for an access to shared memory that does not happen before its block's exit."""
    block, agent = buffer.block, access[AGENT]
    hint = agent.get_wait_hint(access[EPOCH]) or ""
    if agent.block is not block or not hint:
        hint += " End the kernel with cluster.sync(), so that no block exits before the remote accesses to it"
        hint += "; a pipeline's producer ends with close()."
    return DataRace(
        f"{block} can exit while {describe_accessor(access)} still accesses its "
        f"{symbolize(buffer, thread=block.threads[0])}. {hint.strip()}",
        get_access_line(access),
    )


def make_single_access_race_error(message: str, access: Access) -> DataRace:
    """Return a race report that has only one source line."""
    return DataRace(message, get_access_line(access))


def make_misuse_error(message: str, access: Access) -> Misuse:
    """Return a `Misuse` at the line of `access`, for an error that is detected after that line has run."""
    return Misuse(message, get_access_line(access))
