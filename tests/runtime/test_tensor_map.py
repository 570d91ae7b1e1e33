import pickle

import numpy as np
import pytest

import numba_hopper as nh
from numba_hopper.errors import LaunchError
from numba_hopper.runtime.tensor_map_encoding import correct_small_tensor

X = np.zeros((64, 512), nh.bfloat16)


@pytest.mark.parametrize(
    ("array", "box", "options", "message"),
    [
        (np.zeros((4, 511), nh.bfloat16), (4, 64), {}, "stride of 1022 bytes.*pad it to 512 elements"),
        (X, (8, 128), {"swizzle": 128}, "make it 64 elements"),
        (X, (8, 12), {}, "make it 16 elements"),
        (X, (8, 512), {}, "no extent may exceed 256"),
        (X, 64, {}, "one size for each of the array's 2 axes"),
        (X, (0, 64), {}, "positive integers"),
        (X, (8, 64), {"swizzle": 100}, "None, 32, 64 or 128"),
        (X.T, (8, 64), {}, "must be contiguous"),
        (X[:, 2:], (8, 64), {}, "starts 4 bytes past"),
        (X[::-1], (8, 64), {}, "stride of -1024"),
        (X.reshape(2, 2, 2, 2, 4, 512), (1,) * 6, {}, "1 to 5"),
        (X.view(np.int16), (8, 64), {"fill": "nan"}, "'nan' for floats"),
        ([1, 2], 8, {}, "array is a list"),
    ],
)
def test_refusals_name_a_legal_value_and_the_line(array, box, options, message):
    with pytest.raises(LaunchError, match=message) as caught:
        nh.TensorMap(array, box, **options)
    assert caught.value.line.text == "nh.TensorMap(array, box, **options)"


def test_it_is_immutable_and_stays_in_its_process():
    tensor_map = nh.TensorMap(X, [8, np.int64(64)], swizzle=128)
    assert (tensor_map.array is X, tensor_map.box, tensor_map.nbytes) == (True, (8, 64), 1024)
    with pytest.raises(AttributeError):
        tensor_map.box = (16, 64)
    with pytest.raises(LaunchError, match="another process"):
        pickle.dumps(tensor_map)


@pytest.mark.parametrize(
    ("span_bytes", "driver_version", "is_cleared"),
    [(2**17 - 1, 13010, True), (16, 12090, True), (2**17, 13010, False), (16, 13020, False)],
)
def test_bit_85_is_cleared_for_a_small_tensor_on_an_affected_driver(span_bytes, driver_version, is_cleared):
    corrected = correct_small_tensor(b"\xff" * 128, span_bytes, driver_version)
    assert int.from_bytes(corrected, "little") == 2**1024 - 1 - is_cleared * 2**85
