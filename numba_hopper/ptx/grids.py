"""Grid control: programmatic dependent launch (PDL), cluster launch control, and traps."""

from typing import Annotated, Any, Literal

from numba_hopper.isa.declarations import instruction
from numba_hopper.isa.forms import Asm, Operand, asm, result, suffix
from numba_hopper.isa.kinds import Address, Value
from numba_hopper.isa.scalars import pred, s32, u64
from numba_hopper.isa.targets import BLACKWELL, SM_100_UP
from numba_hopper.isa.value_types import Numbers
from numba_hopper.ptx.bulk import COMPLETE_TX, check_fits
from numba_hopper.ptx.operands import Barrier

type Response = Annotated[Any, Value(u64, counts=(2,))]


@instruction("7.8")
def griddepcontrol_launch_dependents() -> None:
    """Let the dependent kernel start once every block has called this or exited. It orders no memory."""
    return asm("griddepcontrol.launch_dependents")


@instruction("7.8")
def griddepcontrol_wait() -> None:
    """Wait until the preceding kernel has completed and its writes are visible.

    A kernel launched with PDL calls it before accessing any memory that the preceding kernel uses.
    """
    return asm("griddepcontrol.wait")


@instruction("8.6", SM_100_UP)
def clusterlaunchcontrol_try_cancel(
    response: Annotated[Any, Address("shared", dtypes=(u64,), alignment=16)],
    bar: Barrier,
    *,
    multicast: bool = False,
) -> None:
    """Try to cancel a cluster that has not started, to steal its work. 16 bytes complete on `bar`.

    `multicast` delivers `response` to every block of the cluster. Read it with `ptx.ld(response, 2)`. After a
    request has failed, issue no more.
    """
    check_fits(16, response)
    opcode = f"clusterlaunchcontrol.try_cancel.async.shared::cta.{COMPLETE_TX}"
    text = f"{opcode}{suffix('multicast::cluster::all', multicast)}.b128 [{response}], [{bar}]"
    return asm(text, targets=BLACKWELL if multicast else "")


def _make_query(query: str, output: Operand, response: Operand, target: str = "") -> Asm:
    before = f".reg .b128 response; mov.b128 response, {response};"
    text = f"clusterlaunchcontrol.query_cancel.{query}.b128 {target or output}, response"
    return asm(text, output, before=before)


@instruction("8.6", SM_100_UP)
def clusterlaunchcontrol_query_cancel_is_canceled(response: Response) -> bool:
    """Return whether the request that gave `response` cancelled a cluster."""
    return _make_query("is_canceled.pred", result("canceled", pred), response)


@instruction("8.6", SM_100_UP)
def clusterlaunchcontrol_query_cancel_get_first_ctaid(
    response: Response, axis: Literal[None, "x", "y", "z"] = None
) -> Numbers:
    """Return the `blockIdx` of the cancelled cluster's first block: (x, y, z), or one `axis`."""
    if axis:
        return _make_query(f"get_first_ctaid::{axis}.b32", result("index", s32), response)
    index = result("index", s32, 3)
    return _make_query("get_first_ctaid.v4.b32", index, response, f"{index}".replace("}}", "}, _}"))


@instruction("1.0")
def trap() -> None:
    """Abort the kernel. The host gets an error, and the CUDA context is lost."""
    return asm("trap")
