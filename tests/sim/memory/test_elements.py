"""Complex numbers, structs, strings and undefined values in a simulated kernel's memory."""

import cmath

import numpy as np
import pytest
from numba import cuda
from numba.cuda import random

import numba_hopper as nh
from numba_hopper.errors import DataRace, Misuse

PARTICLE = np.dtype([("kind", np.uint8), ("position", np.float64, 3), ("mass", np.float32)], align=True)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_arithmetic_through_shared_memory(run, dtype):
    @cuda.jit
    def kernel(out, values):
        t = cuda.threadIdx.x
        staged = cuda.shared.array(32, dtype)
        staged[t] = values[t].conjugate() * 1j
        cuda.syncthreads()
        other = staged[31 - t]
        out[t] = cmath.exp(other) / complex(abs(other), other.imag) + values.real[t]

    values = np.random.default_rng(0).standard_normal(64).view(np.complex128).astype(dtype)
    out, other = np.zeros_like(values), (values.conj() * 1j)[::-1]
    run(kernel)[1, 32](out, values)
    np.testing.assert_allclose(out, np.exp(other) / (abs(other) + 1j * other.imag) + values.real, rtol=1e-5)


def test_struct_fields_by_attribute_key_and_copy(run):
    @cuda.jit
    def kernel(out, particles):
        t = cuda.threadIdx.x
        own = cuda.local.array(1, PARTICLE)
        own[0] = particles[t]
        own[0].position[2] += particles["mass"][t]
        own[0]["kind"] += 255
        out[t] = own[0]

    particles = np.array([(t, (1, 2, t), 0.5) for t in range(32)], PARTICLE)
    out = np.zeros_like(particles)
    run(kernel)[1, 32](out, particles)
    assert out["kind"].tolist() == [255, *range(31)]
    assert out["position"].tolist() == [[1, 2, t + 0.5] for t in range(32)]


@pytest.mark.parametrize("align", [True, False])
def test_races_are_found_per_field(align):
    def kernel(shared_record, is_racy):
        if cuda.threadIdx.x == 0:
            shared_record.flag = 1
        elif cuda.threadIdx.x == 1 or is_racy:
            shared_record.total += 2

    records = np.zeros(1, np.dtype([("flag", np.uint8), ("total", np.int64)], align=align))
    nh.simulate(kernel)[1, 32](records[0], False)
    assert records.tolist() == [(1, 2)]
    with pytest.raises(DataRace, match="shared_record"):
        nh.simulate(kernel)[1, 32](records[0], True)


def test_random_streams_match_numbas_generator_on_the_cpu(run):
    @cuda.jit
    def kernel(out, states):
        t = cuda.threadIdx.x
        out[t] = random.xoroshiro128p_uniform_float64(states, t) + random.xoroshiro128p_uniform_float64(
            states, t
        )

    states = (
        np.random.default_rng(0).integers(2**64, size=64, dtype=np.uint64).view(random.xoroshiro128p_dtype)
    )
    out, host_states = np.zeros(32), states.copy()
    run(kernel)[1, 32](out, states)
    draw = random.xoroshiro128p_uniform_float64
    with np.errstate(over="ignore"):
        assert out.tolist() == [draw(host_states, t) + draw(host_states, t) for t in range(32)]
    assert states.tolist() == host_states.tolist()


@pytest.mark.parametrize("source", ["variable", "memory"])
def test_an_undefined_value_is_reported_when_used_not_when_copied(source):
    is_from_memory = source == "memory"

    def kernel(out, count):
        partial, own = cuda.shared.array(32, np.float64), cuda.local.array(1, np.float64)
        t = cuda.threadIdx.x
        if t < 29:
            value = own[0] = 1.0
        partial[t] = (own[0] if is_from_memory else value) * 2
        cuda.syncthreads()
        if t == 0:
            for other in range(count):
                out[0] += partial[other]

    out = np.zeros(1)
    nh.simulate(kernel)[1, 32](out, 29)
    assert out[0] == 58
    with pytest.raises(
        Misuse, match="uninitialized" if is_from_memory else "`value` is not assigned"
    ) as caught:
        nh.simulate(kernel)[1, 32](out, 30)
    assert caught.value.line.text == "out[0] += partial[other]"
