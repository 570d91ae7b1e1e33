"""What shadow memory records about an access: its agent, epoch, mode and site."""

from collections.abc import Iterable
from types import CodeType
from typing import Any, Final, Literal, NamedTuple

from numba_hopper.errors import Line
from numba_hopper.sim.core.errors import get_source_line
from numba_hopper.sim.core.vector_clocks import (
    SCOPE_LEVELS,
)

GRID_SCOPE = SCOPE_LEVELS["gpu"]


type Action = Literal["read", "write", "update"]


class AccessMode(NamedTuple):
    """How memory is accessed.

    Attributes:
        action: An "update" is an atomic or a strong store.
        operation: The name of the asynchronous operation, or "" for a thread's own access.
        issuer: The thread or group that issued the asynchronous operation.
        async_proxy: Whether the access goes through the async proxy.
        strong: Whether it is a strong load.
        write_only: Whether it is an update that ignores the old value.
        scope: The scope level of an update or a strong load. Two of those do not race if each one's scope
            includes the other's thread.
        non_coherent: Whether it is a load that conflicts with every write of the launch, ordered or not.
    """

    action: Action
    operation: str = ""
    issuer: object = None
    async_proxy: bool = False
    strong: bool = False
    write_only: bool = False
    scope: int = GRID_SCOPE
    non_coherent: bool = False

    @property
    def is_atomic(self) -> bool:
        """Whether it is an update or a strong load."""
        return self.strong or self.action == "update"


READ, WRITE, UPDATE = AccessMode("read"), AccessMode("write"), AccessMode("update")
MBARRIER_OBJECT = AccessMode("write", "an mbarrier")  # marks its bytes, until it is invalidated

# One access: its agent, the agent's epoch, its mode, and its site (a code object and a bytecode offset).
# It is a plain tuple with named indices, because a NamedTuple costs several times more to create.
type Access = tuple[Any, int, AccessMode, CodeType, int]
AGENT: Final = 0
EPOCH: Final = 1
MODE: Final = 2
CODE: Final = 3
OFFSET: Final = 4

# The contents of a shadow cell. Several accesses are keyed by `get_access_key`.
type Accesses = Access | dict[object, Access] | None
type ByteRanges = Iterable[tuple[int, int]]  # addresses and sizes


def get_access_line(access: Access) -> Line:
    """Return the user's source line that made `access`."""
    return get_source_line(access[CODE], access[OFFSET])


def is_same_statement(earlier: Access, access: Access) -> bool:
    """Return whether two accesses have the same mode and site. An exited block's may identify only a line."""
    if earlier[AGENT].block is None:
        return earlier[MODE] == access[MODE] and get_access_line(earlier) == get_access_line(access)
    return earlier[MODE:] == access[MODE:]


def get_common_scope(first: Access, second: Access) -> int:
    """Return the narrowest scope level that includes the threads that made or issued two accesses."""
    one, other = (getattr(each[MODE].issuer, "block", each[AGENT].block) for each in (first, second))
    if one is other and one is not None:
        return SCOPE_LEVELS["cta"]
    cluster = getattr(one, "cluster", None)
    return SCOPE_LEVELS["cluster"] if cluster and cluster is getattr(other, "cluster", None) else GRID_SCOPE


def are_morally_strong(first: Access, second: Access) -> bool:
    """Return whether two accesses are atomic with respect to each other, and so cannot race."""
    one, other = first[MODE], second[MODE]
    if not (one.is_atomic and other.is_atomic):
        return False
    scope = min(one.scope, other.scope)
    return scope == GRID_SCOPE or scope >= get_common_scope(first, second)
