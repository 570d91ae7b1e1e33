import pickle

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import ptx
from numba_hopper.errors import CompileError

add_with_carry = ptx.asm(
    """
    .reg .u32 carry;  // private, so the function can be called twice
    add.cc.u32 %0, %2, %3;
    addc.u32 carry, 0, 0;
    setp.ne.u32 %1, carry, 0;
    """,
    (np.uint32, bool),
    (np.uint32, np.uint32),
    pure=True,
    simulate=lambda a, b: (int(a) + int(b), int(a) + int(b) >= 2**32),
)


def test_several_results_and_a_predicate(run):
    @cuda.jit
    def kernel(x, out):
        out[0], out[1] = add_with_carry(x[0], 5)
        out[2], out[3] = add_with_carry(x[1], 5)

    out = np.zeros(4, np.int64)
    run(kernel)[1, 1](np.uint32([2**32 - 2, 7]), out)
    assert out.tolist() == [3, 1, 12, 0]


def test_addresses_immediates_and_side_effects(run):
    def simulate_store(address, enabled, shift, value):
        if enabled:
            address[0] = value << shift

    template = "{ .reg .b32 v; shl.b32 v, %3, %2; @%1 st.SPACE.b32 [%0], v; }"
    to_shared, to_global, anywhere = (
        ptx.asm(template.replace(".SPACE", ss), None, (space, bool, int, np.int32), simulate=simulate_store)
        for space, ss in (("shared", ".shared"), ("global", ".global"), ("generic", ""))
    )

    @cuda.jit
    def kernel(out):
        cells = cuda.shared.array(2, np.int32)
        to_shared(cells, True, 2, 3)
        to_shared(cells, out[0] > 0, 2, 4)
        anywhere(ptx.ptr(cells, 1), True, 1 + 2, 1)
        to_global(out, True, 0, cells[0] + cells[1])

    out = np.zeros(1, np.int32)
    run(kernel)[1, 1](out)
    assert out[0] == 20


@pytest.mark.compiler
@pytest.mark.parametrize("pure", [False, True])
def test_only_a_pure_call_is_dropped(pure):
    read = ptx.asm("mov.u32 %0, %%pm0;", np.uint32, pure=pure)

    def kernel():
        read()

    assert ("%pm0" in nh.compile_for(kernel, ()).ptx) != pure


@pytest.mark.compiler
def test_an_invalid_template_quotes_the_assembler():
    wrong = ptx.asm("frobnicate.u32 %0;", np.uint32)

    def kernel(out):
        out[0] = wrong()

    with pytest.raises(CompileError, match=r"ptxas failed.*frobnicate"):
        nh.compile_for(kernel, (np.zeros(1),))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("mov.u32 %0, %1;", np.uint32), "has %1, but there are only 1"),
        (("trap;", float), "must be a sized number type"),
        (("trap;", None, np.uint32), "must be a tuple"),
        (("trap;", None, ("constant",)), "an operand is 'constant'"),
        (("mov.u32 ${out0.0}, 0;", np.uint32), "not PTX"),
    ],
)
def test_an_invalid_definition_is_rejected_immediately(args, message):
    with pytest.raises(CompileError, match=message):
        ptx.asm(*args)


def test_pickle_round_trip():
    copy = pickle.loads(pickle.dumps(ptx.asm("mov.u32 %0, %1;", np.uint32, (int,))))
    assert list(copy.kinds) == ["operand1"]


def test_a_definition_inside_a_kernel_is_rejected(run):
    @cuda.jit
    def kernel(out):
        out[0] = ptx.asm("mov.u32 %0, 1;", np.uint32)()

    with pytest.raises(CompileError, match="outside the kernel"):
        run(kernel)[1, 1](np.zeros(1))
