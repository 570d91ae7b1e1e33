import numpy as np
import pytest

from numba_hopper.errors import Invalid
from numba_hopper.layout.descriptors import Descriptor
from numba_hopper.layout.fragments import get_accumulator_column, get_accumulator_row
from numba_hopper.layout.tiles import SWIZZLES, TileLayout, apply_swizzle


@pytest.mark.parametrize("seed", range(20))
def test_element_offsets_are_distinct_and_within_the_footprint(seed):
    rng = np.random.default_rng(seed)
    swizzle, dtype = SWIZZLES[seed % 4], np.dtype(f"u{rng.choice([1, 2, 4, 8])}")
    rows, columns = int(rng.integers(1, 20)), int(rng.integers(1, 4)) * (swizzle or 24) // dtype.itemsize
    layout = TileLayout.create((rows, columns), dtype, swizzle)
    offsets = apply_swizzle(np.array([layout.offset(*index) for index in np.ndindex(rows, columns)]), swizzle)
    assert len(set(offsets)) == rows * columns
    assert offsets.max() + dtype.itemsize <= layout.footprint
    assert layout.footprint % layout.alignment == 0


def test_the_widest_swizzle_spreads_a_column_over_all_banks():
    layout = TileLayout.create((8, 64), np.float16, 128)
    assert {apply_swizzle(layout.offset(row, 24), 128) % 128 // 16 for row in range(8)} == set(range(8))


@pytest.mark.parametrize(
    ("shape", "message"),
    [((24, 128), "do not divide"), ((4, 192), "use a multiple of 8"), ((8, 96), "straddle")],
)
def test_parts_that_would_be_misaligned_are_rejected(shape, message):
    with pytest.raises(Invalid, match=message):
        TileLayout.create((64, 192), np.float16, 128).part(shape)


def test_descriptors_round_trip():
    rng = np.random.default_rng(0)
    for swizzle in SWIZZLES * 10:
        descriptor = Descriptor(
            *(16 * int(x) for x in rng.integers(2**14, size=3)), swizzle, int(rng.integers(8))
        )
        assert -(2**63) <= descriptor.encode() < 2**63
        assert Descriptor.decode(descriptor.encode()) == descriptor


def test_a_warpgroup_holds_each_element_of_an_accumulator_once():
    thread, index = np.indices((128, 20))
    per_thread = 40 * get_accumulator_row(thread, index) + get_accumulator_column(thread, index)
    assert sorted(per_thread.ravel()) == list(range(64 * 40))
