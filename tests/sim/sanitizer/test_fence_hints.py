"""A flag orders two threads only with a fence on each side, and the report names the one that is missing."""

import numpy as np
import pytest
from numba import cuda

from numba_hopper.errors import DataRace

NONE, CTA, GPU = range(3)  # the scope of a fence


def zeros(*shape):
    return np.zeros(shape, np.int32)


@cuda.jit
def sum_in_last_block(out, parts, tickets, release, acquire):
    is_last = cuda.shared.array(1, np.bool_)
    if cuda.threadIdx.x == 0:
        parts[cuda.blockIdx.x] = cuda.blockIdx.x
        if release == GPU:
            cuda.threadfence()
        elif release == CTA:
            cuda.threadfence_block()
        is_last[0] = cuda.atomic.add(tickets, 0, 1) == cuda.gridDim.x - 1
        if acquire == GPU:
            cuda.threadfence()
        elif acquire == CTA:
            cuda.threadfence_block()
    cuda.syncthreads()
    if is_last[0] and cuda.threadIdx.x == 1:
        for part in parts:
            out[0] += part
        tickets[0] = 0


def test_fences_and_an_atomic_synchronize_blocks(assert_output):
    assert_output(sum_in_last_block, (5, 32), zeros(1), zeros(5), zeros(1), GPU, GPU, expected=10)


@pytest.mark.parametrize("weaker", [NONE, CTA])
@pytest.mark.parametrize("side", ["release", "acquire"])
def test_the_missing_fence_is_named(assert_raises_for_all_seeds, side, weaker):
    fences, hint = {
        "release": ((weaker, GPU), "call cuda.threadfence() between the first access and that atomic"),
        "acquire": ((GPU, weaker), "Call cuda.threadfence() after line "),
    }[side]
    args = zeros(1), zeros(5), zeros(1), *fences
    assert_raises_for_all_seeds(DataRace, sum_in_last_block, (5, 32), *args, expected_substrings=(hint,))


def test_a_flag_within_a_block_needs_a_block_fence(assert_raises_for_all_seeds):
    @cuda.jit
    def kernel(out, flag):
        if cuda.threadIdx.x == 0:
            out[0] = 1
            cuda.atomic.exch(flag, 0, 1)
        elif cuda.threadIdx.x == 32:
            while cuda.atomic.add(flag, 0, 0) == 0:
                pass
            out[1] = out[0]

    assert_raises_for_all_seeds(
        DataRace, kernel, (1, 64), zeros(2), zeros(1), expected_substrings=("cuda.threadfence_block()",)
    )
