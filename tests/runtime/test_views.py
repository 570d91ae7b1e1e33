import numpy as np
import pytest

from numba_hopper.runtime import arrays


def random_view(rng, whole):
    index = tuple(slice(*sorted(rng.integers(0, n + 1, 2)), rng.integers(1, 4)) for n in whole.shape)
    return whole[index][:: rng.choice([1, -1])].transpose(rng.permutation(whole.ndim))


@pytest.mark.parametrize("seed", range(40))
def test_geometry_agrees_with_numpy(seed):
    rng, whole = np.random.default_rng(seed), np.arange(6 * 7 * 8, dtype=np.int16).reshape(6, 7, 8)
    one, other = random_view(rng, whole), random_view(rng, whole)
    view = arrays.get_view("one", one)
    np.testing.assert_array_equal(view[1:, ..., ::2].T.as_numpy(), one[1:, ..., ::2].T)
    assert view.overlaps(arrays.get_view("other", other)) == bool(np.intersect1d(one, other).size)
    assert not view.overlaps_itself()
    if one.size:
        assert view.get_address_range() == (
            whole.ctypes.data + 2 * int(one.min()),
            whole.ctypes.data + 2 * int(one.max()) + 2,
        )
        assert view.broadcast_to((2, *one.shape)).overlaps_itself()
        assert (view.reshape(-1) is not None) == np.shares_memory(one.reshape(-1), one)
