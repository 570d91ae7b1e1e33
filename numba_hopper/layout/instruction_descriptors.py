"""The 32-bit instruction descriptors that give a `tcgen05.mma` its shape and types."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from numba_hopper.errors import Invalid

_F8F6F4_CODES = {"e4m3": 0, "e5m2": 1, "e2m3": 3, "e3m2": 4, "e2m1": 5}
INPUT_CODES: dict[str, dict[str, int]] = {
    "f16": {"f16": 0, "bf16": 1},
    "tf32": {"tf32": 2},
    "f8f6f4": _F8F6F4_CODES,
    "i8": {"u8": 0, "s8": 1},
    "mxf8f6f4": _F8F6F4_CODES,
    "mxf4": {"e2m1": 1},
    "mxf4nvf4": {"e2m1": 1},
}
_OUTPUT_CODES = {"f16": 0, "f32": 1, "s32": 2}
_SCALE_CODES = {"ue4m3": 0, "ue8m0": 1}
_MAX_SHIFTS = (0, 8, 16, 32)
_PTX_INPUT_NAMES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "tf32",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "uint8": "u8",
    "int8": "s8",
}
_FLAG_BITS = {"sparse": 2, "saturate": 3, "negate_a": 13, "negate_b": 14, "trans_a": 15, "trans_b": 16}


def get_ptx_input_name(dtype: DTypeLike) -> str:
    """Return the PTX name of an input type, which is given as a dtype or by that name."""
    return (
        dtype if isinstance(dtype, str) else _PTX_INPUT_NAMES.get(np.dtype(dtype).name, np.dtype(dtype).name)
    )


def get_mma_kind(dtype: DTypeLike) -> Any:
    """Return the `.kind` qualifier of the MMA without block scaling that takes the input type `dtype`."""
    for kind, codes in INPUT_CODES.items():
        if get_ptx_input_name(dtype) in codes:
            return kind
    raise Invalid(f"tensor cores cannot multiply {dtype}; use f16, bf16, float32, fp8 or 8-bit integers")


def _check_field(name: str, value: object, legal: Collection[object], context: str) -> None:
    if value not in legal:
        choices = [str(each) for each in legal] or ["none"]
        if isinstance(legal, range) and len(legal) > 4:
            choices[2:-1] = ["..."]
        raise Invalid(f"{name} is {value}, but {context} takes {', '.join(choices)}")


@dataclass(frozen=True)
class InstructionDescriptor:
    """A descriptor's fields. The PTX ISA defines them under "Instruction descriptor"."""

    kind: str
    m: int
    n: int
    atype: str
    btype: str
    dtype: str = "f32"
    trans_a: bool = False
    trans_b: bool = False
    negate_a: bool = False
    negate_b: bool = False
    saturate: bool = False
    sparse: bool = False
    selector: int = 0
    max_shift: int = 0
    scale_type: str = "ue8m0"
    scale_a_id: int = 0
    scale_b_id: int = 0

    @property
    def scaled(self) -> bool:
        """Whether the kind uses block scaling."""
        return self.kind.startswith("mx")

    def check(self, cta_group: int, ws: bool) -> None:
        """Raise `Invalid` for fields that the hardware does not support; for `tcgen05.mma.ws` if `ws`."""
        _check_field("kind", self.kind, INPUT_CODES, "tcgen05.mma")
        self._check_types(f"kind {self.kind}")
        _check_field("cta_group", cta_group, (1,) if ws else (1, 2), "this MMA")
        context = f"kind {self.kind} with {'ws' if ws else f'cta_group={cta_group}'}"
        _check_field("m", self.m, self._get_legal_m(cta_group, ws), context)
        _check_field("n", self.n, self._get_legal_n(cta_group, ws), context)
        _check_field("max_shift", self.max_shift, _MAX_SHIFTS if ws else (0,), context)

    def _check_types(self, context: str) -> None:
        is_integer, is_mxf4 = self.kind == "i8", self.kind.startswith("mxf4")
        _check_field("atype", self.atype, INPUT_CODES[self.kind], context)
        _check_field(
            "btype", self.btype, [self.atype] if self.kind == "f16" else INPUT_CODES[self.kind], context
        )
        allows_f16 = self.atype == "f16" or self.kind == "f8f6f4"
        _check_field(
            "dtype", self.dtype, ["s32"] if is_integer else ["f32", "f16"][: 1 + allows_f16], context
        )
        _check_field("selector", self.selector, range(4 if self.sparse and not self.scaled else 1), context)
        _check_field(
            "scale_type", self.scale_type, _SCALE_CODES if self.kind == "mxf4nvf4" else ["ue8m0"], context
        )
        for name in ("scale_a_id", "scale_b_id"):
            _check_field(
                name, getattr(self, name), (0, 2) if is_mxf4 else range(4 if self.scaled else 1), context
            )
        unsupported = ["negate_a", "negate_b"] if is_integer else ["saturate"]
        for name in unsupported + ["trans_a", "trans_b"] * is_mxf4:
            _check_field(name, getattr(self, name), [False], context)

    def _get_legal_m(self, cta_group: int, ws: bool) -> Sequence[int]:
        if ws:
            return () if self.scaled else (32, 64, 128)
        if self.scaled and (cta_group == 1 or self.sparse):
            return (128 * cta_group,)
        return (64 * cta_group, 128 * cta_group)

    def _get_legal_n(self, cta_group: int, ws: bool) -> Sequence[int]:
        if ws:
            return (64, 128) if self.sparse else (64, 128, 256)
        if self.kind == "i8":
            return (8, 16, 24, *range(32, 257, 16)) if cta_group == 1 else range(32, 257, 32)
        return range(8 * cta_group, 257, 8 * cta_group)

    def encode(self) -> int:
        """Return the 32 bits."""
        codes = INPUT_CODES[self.kind]
        bits = sum(bool(getattr(self, name)) << bit for name, bit in _FLAG_BITS.items())
        bits |= codes[self.atype] << 7 | codes[self.btype] << 10 | self.n >> 3 << 17 | self.m >> 4 << 24
        if self.scaled:
            return bits | self.scale_b_id << 4 | _SCALE_CODES[self.scale_type] << 23 | self.scale_a_id << 29
        return bits | self.selector | _OUTPUT_CODES[self.dtype] << 4 | _MAX_SHIFTS.index(self.max_shift) << 30

    @classmethod
    def decode(cls, kind: str, bits: int) -> "InstructionDescriptor":
        """Decode `bits`. A code that is invalid for `kind` becomes a name that `check` rejects."""

        def get_name(codes: Mapping[str, int], code: int) -> str:
            return next((name for name in codes if codes[name] == code), f"code {code}")

        fields: dict[str, Any] = {flag: bool(bits >> bit & 1) for flag, bit in _FLAG_BITS.items()}
        if kind.startswith("mx"):
            fields |= {"scale_b_id": bits >> 4 & 3, "scale_a_id": bits >> 29 & 3}
            fields["scale_type"] = get_name(_SCALE_CODES, bits >> 23 & 1)
        else:
            fields |= {"selector": bits & 3, "max_shift": _MAX_SHIFTS[bits >> 30 & 3]}
            fields["dtype"] = get_name(_OUTPUT_CODES, bits >> 4 & 3)
        atype, btype = (get_name(INPUT_CODES[kind], bits >> shift & 7) for shift in (7, 10))
        return cls(kind, (bits >> 24 & 31) << 4, (bits >> 17 & 63) << 3, atype, btype, **fields)
