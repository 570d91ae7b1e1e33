"""Blackwell's descriptor bits and tensor-memory layouts, against CUTLASS's C++ headers.

It needs nvcc and the `nvidia-cutlass` package, and no GPU: a host program prints what CUTLASS computes.
"""

import importlib.util
import subprocess
from pathlib import Path

import numpy as np
import pytest

from numba_hopper import tmem
from numba_hopper.layout import descriptors, tensor_memory
from numba_hopper.layout.tiles import TileLayout

CUTLASS = importlib.util.find_spec("cutlass_library")
pytestmark = pytest.mark.skipif(not CUTLASS, reason="needs the nvidia-cutlass package")

PRELUDE = """
#include <cstdio>
#include <cute/tensor.hpp>
#include <cute/atom/mma_traits_sm100.hpp>
#include <cute/atom/copy_traits_sm100.hpp>
using namespace cute;
using namespace cute::UMMA;
constexpr auto K = Major::K, MN = Major::MN;
constexpr auto One = ScaleIn::One, Neg = ScaleIn::Neg;

void show(unsigned long long value) { printf("%llu ", value); }

// The address, in elements, of everything in a fragment, with the first axis fastest.
template <class Fragment, class Shape> void fragment(Shape shape) {
  auto layout = Fragment::make(make_shape(shape, _1{}, _1{})).layout();
  for (int i = 0; i < size(layout); ++i) show(layout(i));
}

// The address, in bits, of the low half of each register of each thread.
template <class Load> void registers(int count) {
  using T = Copy_Traits<Load>;
  for (int t = 0; t < 32; ++t)
    for (int i = 0; i < count; ++i) show(typename T::ValID{}(typename T::DstLayout{}(t, 32 * i)));
}

// The lane that each row of each broadcast goes to.
template <class Copy> void lanes(int rows) {
  auto layout = typename Copy_Traits<Copy>::ValID{};
  int source[128];
  for (int i = 0; i < size(layout); ++i) {
    int address = layout(i), bit = typename Copy_Traits<Copy>::SrcLayout{}(0, i);
    if (address % TMEM::DP_b::value == 0)
      source[address / TMEM::DP_b::value] = bit / (rows * 128) * rows + bit % rows;
  }
  for (int row : source) show(row);
}

// The descriptor of an MN x K tile at address 0 that is stored in panels as wide as the swizzle.
template <Major major, int MN, class Atom, class Order> void matrix(Atom atom, Order order) {
  auto tile = make_tensor(make_smem_ptr((half_t*)0), tile_to_shape(atom, Shape<Int<MN>, _64>{}, order));
  show(make_umma_desc<major>(local_tile(tile, Shape<Int<MN>, _16>{}, make_coord(0, 0))).desc_);
}
"""


def instruction(cpp, *args, **fields):
    scaled = "_block_scaled" * ("kind" in fields)
    return f"show(make_instr_desc{scaled}<{cpp}>().desc_)", [tmem.instruction_descriptor(*args, **fields)]


def accumulator(cpp, rows, cta_group, ws=False):
    lane, column = tensor_memory.get_accumulator_cells(rows, 64, cta_group, ws)
    return f"fragment<{cpp}>(Shape<_{rows}, _64>{{}})", (lane << 16 | column).T


def scales(count):
    lane, column = tensor_memory.get_scale_cells(count)
    cpp = f"tmem_sf_frg<uint8_t, 1, 1, {count} == 128, TmemAllocMode::ScaleFactorDuplicated4by1>"
    return f"fragment<{cpp}>(Shape<_{count}, Shape<_1, _2>>{{}})", [
        4 * (lane << 16 | column) + j for j in (0, 1)
    ]


def load(cpp, shape, num, pack=False):
    count = num * tensor_memory.REGISTERS[shape]
    lane, column = tensor_memory.get_ldst_cells(shape, count)
    column = column + num * (np.arange(32)[:, None] // 16) * (shape == "16x32bx2")
    return f"registers<SM100_TMEM_LOAD_{cpp}{num}x{'_16b' * pack}>({count})", 32 * (
        lane << 16 | column << pack
    )


def matrix(swizzle, k_major):
    tile = TileLayout.create((128, 64) if k_major else (64, 128), np.float16, swizzle)
    bits = descriptors.make_descriptor("a", tile, k_major).encode() + descriptors.TCGEN05_VERSION
    major, order = ("K", "_1, _2") if k_major else ("MN", "_2, _1")
    return f"matrix<{major}, 128>(Layout_{major}_SW{swizzle}_Atom<half_t>{{}}, Step<{order}>{{}})", [
        bits % 2**64
    ]


CASES = [
    instruction("bfloat16_t, bfloat16_t, float, 128, 256, K, MN", 128, 256, "bf16", trans_b=True),
    instruction(
        "half_t, half_t, half_t, 64, 8, MN, K, Neg",
        64,
        8,
        np.float16,
        dtype="f16",
        trans_a=True,
        negate_a=True,
    ),
    instruction(
        "tfloat32_t, tfloat32_t, float, 256, 48, K, K, One, Neg",
        256,
        48,
        np.float32,
        cta_group=2,
        negate_b=True,
    ),
    instruction("float_e5m2_t, float_e3m2_t, float, 128, 72, K, K", 128, 72, "e5m2", "e3m2"),
    instruction(
        "int8_t, uint8_t, int, 32, 128, K, K, One, One, Saturate::True, true, MaxShift::MaxShift16",
        *(32, 128, np.int8, np.uint8),
        ws=True,
        saturate=True,
        sparse=True,
        max_shift=16,
    ),
    instruction(
        "float_e4m3_t, float_e2m3_t, float, float_ue8m0_t, 128, 64, K, K",
        128,
        64,
        "e4m3",
        "e2m3",
        kind="mxf8f6f4",
    ),
    instruction(
        "float_e2m1_t, float_e2m1_t, float, float_ue4m3_t, 256, 192, K, K",
        *(256, 192, "e2m1"),
        kind="mxf4nvf4",
        cta_group=2,
        scale_type="ue4m3",
    ),
    (
        "{ using A = float_e4m3_t;"
        "auto d = make_instr_desc_block_scaled<A, A, float, float_ue8m0_t, 128, 8, K, K>();"
        "d.a_sf_id_ = 3; d.b_sf_id_ = 1; show(d.desc_); }",
        [tmem.instruction_descriptor(128, 8, "e4m3", kind="mxf8f6f4", scale_a_id=3, scale_b_id=1)],
    ),
    *(matrix(swizzle, k_major) for swizzle in (32, 64, 128) for k_major in (True, False)),
    *(accumulator(f"tmem_frg_{group}sm<float>", rows, group) for rows in (64, 128) for group in (1, 2)),
    *(accumulator("tmem_frg_ws_1sm<float>", rows, 1, ws=True) for rows in (32, 64, 128)),
    scales(128),
    scales(256),
    *(
        load(cpp, shape, 4, pack)
        for cpp, shape in zip(
            ("32dp32b", "16dp64b", "16dp128b", "16dp256b", "16dp32b"), tensor_memory.REGISTERS, strict=True
        )
        for pack in (False, True)
    ),
    ("lanes<SM100_UTCCP_4x32dp128bit_1cta>(32)", tensor_memory.get_cp_source_rows("warpx4")),
    ("lanes<SM100_UTCCP_2x64dp128bitlw0213_1cta>(64)", tensor_memory.get_cp_source_rows("warpx2::02_13")),
    ("lanes<SM100_UTCCP_2x64dp128bitlw0123_1cta>(32)", tensor_memory.get_cp_source_rows("warpx2::01_23")),
]


def test_results_match_cutlass(nvcc):
    include = Path(CUTLASS.origin).parent / "source" / "include"
    main = "int main() {" + "".join(f'{cpp}; puts("");\n' for cpp, _ in CASES) + "}"
    program = nvcc(main, "-arch=sm_100a", f"-I{include}", prelude=PRELUDE)
    lines = subprocess.run([program], check=True, capture_output=True, text=True).stdout.splitlines()
    printed = [
        [int(word) for word in line.split() if word.isdigit()] for line in lines if "ERROR" not in line
    ]
    differing = [
        cpp
        for (cpp, actual), reference in zip(CASES, printed, strict=True)
        if np.ravel(actual).tolist() != reference
    ]
    assert not differing
