import numpy as np
import pytest
from numba import cuda

from numba_hopper import ptx

ONES = 2**32 - 1


def run_on_random_words(run, function, results):
    """Return pairs of three random words and the results of `function` on them."""
    function = cuda.jit(device=True)(function)

    @cuda.jit
    def kernel(x, out):
        i = cuda.threadIdx.x
        actual = function(x[i, 0], x[i, 1], x[i, 2])
        for j in range(results):
            out[i, j] = actual[j]

    x, out = (
        np.random.default_rng(0).integers(0, 2**32, (64, 3), np.uint32),
        np.zeros((64, results), np.int64),
    )
    x[:3, 0] = 0, ONES, 1
    run(kernel)[1, 64](x, out)
    return zip(x.tolist(), out.tolist(), strict=True)


@pytest.mark.parametrize(
    ("mode", "patterns"),
    [
        (None, None),
        ("f4e", (0x3210, 0x4321, 0x5432, 0x6543)),
        ("b4e", (0x5670, 0x6701, 0x7012, 0x0123)),
        ("rc8", (0x0000, 0x1111, 0x2222, 0x3333)),
        ("ecl", (0x3210, 0x3211, 0x3222, 0x3333)),
        ("ecr", (0x0000, 0x1110, 0x2210, 0x3210)),
        ("rc16", (0x1010, 0x3232, 0x1010, 0x3232)),
    ],
)
def test_prmt(run, mode, patterns):
    for (a, b, c), (actual,) in run_on_random_words(run, lambda a, b, c: (ptx.prmt(a, b, c, mode=mode),), 1):
        source, selector = (b << 32 | a).to_bytes(8, "little"), patterns[c & 3] if mode else c
        nibbles = [selector >> 4 * i & 15 for i in range(4)]
        picked = [255 * (source[n & 7] >> 7) if n & 8 else source[n] for n in nibbles]
        assert actual == int.from_bytes(picked, "little")


def test_lop3_shf_and_bmsk(run):
    def function(a, b, c):
        return (
            ptx.lop3(a, b, c, 0xF0 & 0xCC | 0x55),
            ptx.shf("l", a, b, c & 63),
            ptx.shf("l", a, b, c, mode="wrap"),
            ptx.shf("r", a, b, c & 63),
            ptx.shf("r", a, b, c, mode="wrap"),
            ptx.bmsk(b & 63, c & 63),
            ptx.bmsk(b, c, mode="wrap"),
        )

    for (a, b, c), actual in run_on_random_words(run, function, 7):
        both, amounts = b << 32 | a, (min(c & 63, 32), c & 31)
        shifts = [both << n >> 32 for n in amounts] + [both >> n for n in amounts]
        masks = [(1 << n) - 1 << start for n, start in zip(amounts, (b & 63, b & 31), strict=True)]
        assert actual == [value & ONES for value in (a & b | ~c, *shifts, *masks)]


def test_bfind_and_dp4a(run):
    def function(a, b, c):
        return (
            ptx.bfind(a),
            ptx.bfind(np.int32(a)),
            ptx.bfind(a, shiftamt=True),
            ptx.bfind(np.int64(a) << 20),
            ptx.dp4a(np.int32(a), np.int32(b), 5),
            ptx.dp4a(a, np.int32(b), 5),
            np.int32(ptx.dp4a(a, b, 5)),
        )

    for (a, b, _), actual in run_on_random_words(run, function, 7):
        top = [a.bit_length() - 1, (a ^ ONES if a >> 31 else a).bit_length() - 1]
        top += [32 - a.bit_length() if a else -1, (a << 20).bit_length() - 1]
        (sa, sb), (ua, ub) = (np.uint32([a, b]).view(kind).reshape(2, 4).astype(int) for kind in ("i1", "u1"))
        assert actual == [*top, sa @ sb + 5, ua @ sb + 5, ua @ ub + 5]
