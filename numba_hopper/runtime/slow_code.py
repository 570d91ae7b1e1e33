"""Finding the instructions in a kernel's PTX that are often slow by accident."""

import re
from collections.abc import Callable
from typing import NamedTuple

# libdevice's float32 sine and cosine reduce a huge argument in local memory, and multiply it by this float64.
_REDUCTION_FACTOR = "0d3BF921FB54442D19"
_FLOAT64 = rf"\b(add|sub|mul|fma|div|sqrt|rcp|min|max)(\.\w+)*\.f64\b(?!.*{_REDUCTION_FACTOR})"
_DIVISION = r"\b(div|rem)\.[su]64\b"
# The opcodes, other than the cluster barrier, that ptxas assembles to MEMBAR.GPU or MEMBAR.SYS.
_DEVICE_FENCE = (
    r"\bmembar\.(gl|sys)\b|\bfence\.proxy\.async(\.shared::cluster)?\s*;"
    r"|\b(fence|fence\.proxy\.tensormap::generic|st|atom|red|mbarrier\.arrive[\w.]*)"
    r"(\.global|\.shared[:\w]*)?\.(sc|acq_rel|release)\.(cluster|gpu|sys)\b"
)
_CONTROL_FLOW = re.compile(
    r"(?P<label>\$\w+):|(?P<guard>@!?%?\w+\s+)?(?:\bbra(?:\.uni)?\s+(?P<target>\$\w+)|\b(?:ret|exit|trap)\s*;)"
)
_REDUCTION_LOCAL_BYTES = 40  # at most, per argument reduction


def mask_text(ptx: str) -> str:
    """Return `ptx` with spaces for its comments and strings, which hold the user's text. Offsets are kept."""
    return re.sub(r'"[^"\n]*"|//.*|/\*(?s:.*?)\*/', lambda match: " " * len(match[0]), ptx)


def _find_offsets(pattern: str, ptx: str) -> list[int]:
    return [match.start() for match in re.finditer(pattern, mask_text(ptx))]


def _find_fences_in_loops(ptx: str) -> list[int]:
    fences = _find_offsets(_DEVICE_FENCE, ptx)
    statements = list(_CONTROL_FLOW.finditer(mask_text(ptx))) if fences else []
    labels = {match["label"]: index for index, match in enumerate(statements)}

    def is_in_loop(offset: int) -> bool:
        # Node `index` is the straight-line code that ends in statements[index].
        start = sum(match.start() < offset for match in statements)
        reached: set[int] = set()
        pending = [start]
        while pending:
            if (index := pending.pop()) < len(statements):
                match = statements[index]
                successors = {index + 1} if match["label"] or match["guard"] else set()
                if match["target"]:
                    successors.add(labels[match["target"]] + 1)
                pending += successors - reached
                reached |= successors
        return start in reached

    return list(filter(is_in_loop, fences))


def count_local_bytes(ptx: str) -> int:
    """Return the bytes of local memory that `ptx` declares, or 0 if only libdevice or `print` uses them."""
    code = mask_text(ptx)
    nbytes = max(map(int, re.findall(r"\.local\b[^;]*\b__local_depot\d+\[(\d+)\]", code)), default=0)
    if re.search(r"\bvprintf\b", code) and not re.search(r"\bld\.local\b", code):
        return 0
    reduction_count = code.count(_REDUCTION_FACTOR) + len(
        re.findall(r"call.*\s*__internal_trig_reduction", code)
    )
    return 0 if nbytes <= reduction_count * _REDUCTION_LOCAL_BYTES else nbytes


class SlowCode(NamedTuple):
    """A kind of slow instruction."""

    find_offsets: Callable[[str], list[int]]  # of its instances in a PTX text
    source_pattern: str  # matches the Python source that generates it
    message: str


FLOAT64 = SlowCode(
    lambda ptx: _find_offsets(_FLOAT64, ptx),
    r"[-+*/]",
    "float64 arithmetic, with no float64 array among the arguments. A Python float, as an argument or a "
    "literal, is a float64, and so is a mix of float32 and integers; write np.float32(0.5)",
)
DIVISION = SlowCode(
    lambda ptx: _find_offsets(_DIVISION, ptx),
    r"//|%|\bdivmod\b|\brange\b",
    "64-bit division, which takes dozens of instructions; use nh.divmod32 or divide np.uint32 values, "
    "and give a range with a run-time step np.int32 arguments",
)
FENCE_IN_LOOP = SlowCode(
    _find_fences_in_loops,
    r"fence|arrive|release",
    "a device-wide fence in a loop, which waits for all of the thread's memory accesses in each iteration; "
    'move it out of the loop, or use scope="cta" or space="shared::cta" where that is sufficient',
)
LOCAL_ACCESS = SlowCode(
    lambda ptx: _find_offsets(r"\bld\.local\b", ptx) or _find_offsets(r"\bst\.local\b", ptx),
    r"\[",
    "an array or a tuple is in local memory instead of registers; index it only with constants, or with "
    "the variable of an nh.unroll loop",
)
