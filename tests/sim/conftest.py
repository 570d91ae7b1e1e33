import pytest

import numba_hopper as nh

SEEDS = range(4)


@pytest.fixture
def assert_raises_for_all_seeds():
    """Assert that a launch raises `error`, with `expected_substrings` and `source_lines` in its message."""

    def check(error, kernel, configuration, *args, expected_substrings=(), source_lines=(), **options):
        for seed in SEEDS:
            copies = [arg.copy() if getattr(arg, "base", True) is None else arg for arg in args]
            with pytest.raises(error) as caught:
                nh.simulate(kernel, seed, **options)[configuration](*copies)
            message = str(caught.value)
            for text in (*expected_substrings, *source_lines):
                assert text in message, f"seed {seed}: {message}"
        print(message)

    return check


@pytest.fixture
def assert_output():
    """Assert that a launch reports no error under any seed, and writes `expected` to its first argument."""

    def check(kernel, configuration, out, *args, expected, **options):
        for seed in SEEDS:
            result = out.copy()
            nh.simulate(kernel, seed, **options)[configuration](result, *args)
            assert (result == expected).all(), f"seed {seed}: {result}"

    return check
