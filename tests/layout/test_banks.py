import pytest

from numba_hopper.layout.banks import count_sectors, count_wavefronts


def make_request(get_index, size, lanes=range(32)):
    return {lane: (get_index(lane) * size, size) for lane in lanes}


@pytest.mark.parametrize(
    ("get_index", "size", "operation", "expected"),
    [
        (lambda lane: lane, 1, "load", (1, 1)),
        (lambda lane: 2 * lane, 4, "load", (2, 1)),
        (lambda lane: 32 * lane, 4, "store", (32, 1)),
        (lambda lane: 33 * lane, 4, "store", (1, 1)),
        (lambda lane: 0, 4, "load", (1, 1)),
        (lambda lane: 0, 4, "atomic", (32, 1)),
        (lambda lane: lane, 8, "load", (2, 2)),
        (lambda lane: lane % 16, 8, "load", (2, 2)),
        (lambda lane: lane // 2, 8, "load", (1, 1)),
        (lambda lane: lane, 16, "load", (4, 4)),
        (lambda lane: 0, 16, "load", (2, 2)),
        (lambda lane: 8 * lane, 16, "store", (32, 4)),
    ],
)
def test_wavefronts(get_index, size, operation, expected):
    assert count_wavefronts(make_request(get_index, size), operation) == expected


@pytest.mark.parametrize(
    ("get_index", "expected"),
    [
        (lambda lane: lane, (4, 128)),
        (lambda lane: lane + 1, (5, 128)),
        (lambda lane: 8 * lane, (32, 128)),
        (lambda lane: 0, (1, 4)),
    ],
)
def test_sectors(get_index, expected):
    assert count_sectors(make_request(get_index, 4)) == expected
