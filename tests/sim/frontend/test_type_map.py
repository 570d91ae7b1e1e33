"""The types at control-flow joins, compared with the type map of Numba's own compiler."""

import math
import re

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import ptx, smem
from numba_hopper.sim.core.numbers import get_number_type


class Pair(nh.Record):
    first: object
    second: object
    scale: nh.Const[int]

    @property
    def product(self):
        return self.first * self.second

    def get_scaled(self, offset):
        return self.first * self.scale + offset


SETUP = """
t = cuda.threadIdx.x
tile, halves = smem.tile((1, 32), np.float32), smem.tiles(2, (8, 64), np.float16, swizzle=128)
cells, own = cuda.shared.array(32, np.uint32), nh.registers(2, np.float32)
tile[0, t], halves[1][0, t], cells[t], own[0] = 1, 1, 1, 1
pair = Pair(floats[t], np.int16(2), 3)
"""
EXPRESSIONS = re.split(
    r";\s",
    """\
0; 0.5; True; t; floats[t]; np.uint8(1); np.uint64(t); complexes[t]; complexes[t].imag; tile[0, t];
halves[1][0, t]; tile.pointer(0, t)[0]; tile.T[t, 0]; own[0]; cells.view(np.float32)[t]; pair.first;
pair.second; pair.product; pair.get_scaled(own[0]); structs[t].count; structs['mass'][t];
ptx.ptr(cells, t)[0]; ptx.bitcast(floats[t], np.uint32); nh.warps.lane();
ptx.atom('add', ptx.ptr(cells, t), np.uint32(1)); cuda.atomic.add(cells, t, 1);
cuda.popc(cells[t]); math.sqrt(tile[0, t]); abs(complexes[t]); cuda.float32x2(1, 2).y;
cuda.libdevice.float2int_rn(floats[t]); ptx.ex2_approx(own[0])""",
)
ARGUMENTS = (
    np.ones(32, np.float32),
    np.ones(32, np.complex64),
    np.ones(32, np.dtype([("mass", np.float32), ("count", np.int16)], align=True)),
)


def define_kernel(pairs, observe):
    """Return a kernel in which `v0`, `v1`... each merge two expressions, and are passed to `observe`."""
    lines = SETUP.strip().splitlines()
    for index, (left, right) in enumerate(pairs):
        lines += [
            f"v{index} = {left} if t & 1 else {right}",
            f"w{index} = v{index}",
            f"observe({index}, w{index})",
        ]
    names = {"cuda": cuda, "math": math, "nh": nh, "np": np, "ptx": ptx, "smem": smem, "Pair": Pair}
    source = "def kernel(floats, complexes, structs):\n" + "".join(f"    {line}\n" for line in lines)
    exec(
        compile(source, "generated.py", "exec"),
        names := {**names, "observe": observe, "__name__": "generated"},
    )
    return names["kernel"]


class TypeRecorder(list):
    """A set of type names for each variable. The simulator calls an object as it is."""

    def __call__(self, index, value):
        self[index].add(get_number_type(value).name)


def get_simulated_types(pairs):
    recorder = TypeRecorder(set() for _ in pairs)
    nh.simulate(define_kernel(pairs, recorder), seed=1)[1, 2](*ARGUMENTS)
    return recorder


def get_compiled_types(pairs):
    from numba_hopper.lowering import numba_internals

    kernel = define_kernel(pairs, cuda.jit(device=True)(lambda index, value: None))
    with numba_internals.override_target((9, 0, "a")):
        compiled = numba_internals.Kernel(kernel, tuple(map(numba_internals.typeof, ARGUMENTS)))
    type_map = compiled._type_annotation.typemap
    return [{str(type_map[f"w{index}"])} for index in range(len(pairs))]


@pytest.mark.compiler
@pytest.mark.parametrize("seed", range(3))
def test_merged_values_have_the_types_of_numbas_type_map(seed):
    partners = np.random.default_rng(seed).permutation(EXPRESSIONS) if seed else ["0"] * len(EXPRESSIONS)
    pairs = [
        (left, str(right))
        for left, right in zip(EXPRESSIONS, partners, strict=True)
        if left != right and not ("halves" in left + right and seed)  # Numba unifies float16 with few types
    ]
    simulated, compiled = get_simulated_types(pairs), get_compiled_types(pairs)
    assert dict(zip(pairs, simulated, strict=True)) == dict(zip(pairs, compiled, strict=True))


def test_a_tile_element_merged_with_a_literal_is_a_float64():
    assert get_simulated_types([("tile[0, t]", "0"), ("pair.second", "np.uint8(1)")]) == [
        {"float64"},
        {"int16"},
    ]
