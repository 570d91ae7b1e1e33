"""Compilation targets, and the sets of them that have an instruction."""

import re
from typing import NamedTuple

from numba_hopper.errors import Invalid


class Arch(NamedTuple):
    """A target such as `sm_90a`. Suffix `a` enables architecture-specific features, `f` its family's."""

    number: int
    suffix: str = ""

    @classmethod
    def parse(cls, name: str) -> "Arch":
        """Parse a name such as `"sm_90a"`."""
        match = re.fullmatch(r"sm_(\d{2,3})([af]?)", str(name))
        if not match or (match[2] == "f" and int(match[1]) < 100):
            raise Invalid(f"arch is {name!r}; write it as 'sm_90a' (Hopper) or 'sm_100a' (Blackwell)")
        return cls(int(match[1]), match[2])

    def __str__(self) -> str:
        return f"sm_{self.number}{self.suffix}"


# A target set is a space-separated list: `sm_90a` for that target, `sm_90+` for it and later ones, and
# `sm_100f` for the `a` and `f` targets of its family: the same major version, from that minor version on.
SM_90_UP = "sm_90+"
SM_100_UP = "sm_100+"
HOPPER = "sm_90a"
DATACENTER_BLACKWELL = "sm_100f sm_110f"
DATACENTER_BLACKWELL_SPECIFIC = "sm_100a sm_103a sm_107a sm_110a"  # not the family targets
BLACKWELL = f"{DATACENTER_BLACKWELL} sm_120f"
HOPPER_AND_BLACKWELL = f"{HOPPER} {BLACKWELL}"

KNOWN_ARCHS = (
    Arch(90, "a"),
    *(Arch(number, suffix) for number in (100, 103, 107, 110, 120, 121) for suffix in "af"),
)


def _matches(target: str, arch: Arch) -> bool:
    first = Arch.parse(target.removesuffix("+"))
    if first.suffix == "f":
        return bool(arch.suffix) and arch.number // 10 == first.number // 10 and arch.number >= first.number
    return arch.number >= first.number if target.endswith("+") else arch == first


def supports(targets: str, arch: Arch) -> bool:
    """Return whether `arch` is in the target set `targets`."""
    return any(_matches(target, arch) for target in targets.split())


def check_target(feature: str, targets: str, arch: Arch) -> None:
    """Raise `Invalid` unless `arch` is in `targets`, the target set of `feature`."""
    if not supports(targets, arch):
        names = " or ".join(targets.split()).replace("+", " or later")
        names = re.sub(r"(sm_\d+)f", r"\1a (family \1f)", names)
        raise Invalid(f"{feature} needs {names}, but the target is {arch}")
