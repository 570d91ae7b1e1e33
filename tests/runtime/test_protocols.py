"""Arrays that arrive through DLPack or the CUDA Array Interface, JAX's among them."""

import os

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import smem, tma
from numba_hopper.errors import LaunchError

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
VALUES = np.log(np.float32([[1, 1, 2, 4], [4, 2, 1, 1]]))
EXPECTED = np.exp(VALUES) / 8
PLATFORMS = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]


class DLPackArray:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class InterfaceArray:
    def __init__(self, array, **changes):
        self.array, self.changes = array, changes

    @property
    def __cuda_array_interface__(self):
        return {**self.array.__cuda_array_interface__, **self.changes}


@cuda.jit
def double(source, out):
    out[cuda.blockIdx.x, cuda.threadIdx.x] = 2 * source[cuda.blockIdx.x, cuda.threadIdx.x]


@cuda.jit
def clear_tile(target):
    tile = smem.tile(4, np.float32)
    for i in range(4):
        tile[i] = 0
    tma.store(target, (0,), tile)
    tma.store_wait(0)


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


def test_dlpack_on_the_host():
    np.testing.assert_allclose(nh.kernels.softmax(DLPackArray(VALUES[:, ::-1])), EXPECTED[:, ::-1], rtol=1e-6)
    out = DLPackArray(np.zeros_like(VALUES))
    assert nh.kernels.softmax(VALUES, out=out) is out
    np.testing.assert_allclose(out.array, EXPECTED, rtol=1e-6)
    out.array.flags.writeable = False
    with pytest.raises(LaunchError, match="out is read-only"):
        nh.kernels.softmax(VALUES, out=out)


def test_an_export_that_fails_is_a_launch_error():
    nh.kernels.softmax(DLPackArray(VALUES))
    with pytest.raises(LaunchError, match="x cannot be exported with DLPack"):
        nh.kernels.softmax(DLPackArray(VALUES.astype(object)))


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("dtype", [np.float32, nh.bfloat16])
def test_jax_arrays_give_jax_arrays(jax, platform, dtype):
    device = jax.devices(platform)[0]
    x = jax.device_put(VALUES.astype(dtype), device)
    for _ in range(2):
        result = nh.kernels.softmax(x)
        assert isinstance(result, jax.Array)
        assert (result.dtype, result.devices()) == (dtype, {device})
        np.testing.assert_allclose(np.float32(result + 0), EXPECTED, rtol=1e-2)
    _, indices = nh.kernels.topk(x, 2)
    assert (indices + 0).tolist() == [[3, 2], [0, 1]]
    assert nh.kernels.softmax(x[:0]).shape == (0, 4)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_jax_array_is_never_written(jax, platform):
    x = jax.device_put(VALUES, jax.devices(platform)[0])
    with pytest.raises(LaunchError, match="out is read-only"):
        nh.kernels.softmax(x, out=x)
    with pytest.raises(LaunchError, match="JAX tracer"):
        jax.jit(nh.kernels.softmax)(x)
    np.testing.assert_array_equal(x, VALUES)
    x.delete()
    with pytest.raises(LaunchError, match="cannot be exported"):
        nh.kernels.softmax(x)


@pytest.mark.gpu
def test_a_launcher_reads_jax_arrays_and_refuses_to_write_them(jax):
    x, out, launch = jax.numpy.asarray(VALUES), cuda.device_array_like(VALUES), nh.launcher(double)[2, 4]
    launch(x, out)
    np.testing.assert_array_equal(out.copy_to_host(), 2 * VALUES)
    row = nh.TensorMap(x[0], 4)
    for refused in (
        lambda: launch(out, x),
        lambda: nh.launcher(clear_tile)[1, 1](row),
        lambda: clear_tile[1, 1](row),
    ):
        with pytest.raises(LaunchError, match="is read-only"):
            refused()
    np.testing.assert_array_equal(x, VALUES)
    np.testing.assert_array_equal(row.array, VALUES[0])


@pytest.mark.gpu
def test_a_chain_of_jax_temporaries_is_ordered(jax):
    x = jax.random.randint(jax.random.key(0), (4096, 4096), -1, 2).astype(nh.bfloat16)
    identity, y = jax.numpy.eye(4096, dtype=nh.bfloat16), x
    for _ in range(20):
        y = -nh.kernels.matmul(y + 1, identity) + 1
    assert bool((y == x).all())


@pytest.mark.gpu
def test_fp8_jax_arrays(jax):
    x = jax.numpy.ones((16, 16), nh.float8_e4m3fn)
    assert bool((nh.kernels.matmul(x, x) == 16).all())


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [DLPackArray, InterfaceArray])
def test_an_unknown_library_gets_numba_results(wrap):
    cupy = pytest.importorskip("cupy")
    x, out = cupy.asarray(np.ascontiguousarray(VALUES.T)).T, wrap(cupy.zeros_like(cupy.asarray(VALUES)))
    np.testing.assert_allclose(nh.kernels.softmax(wrap(x)).copy_to_host(), EXPECTED, rtol=1e-6)
    assert nh.kernels.softmax(wrap(x), out=out) is out
    np.testing.assert_allclose(out.array.get(), EXPECTED, rtol=1e-6)
    nh.launcher(double)[2, 4](wrap(x), out)
    np.testing.assert_array_equal(out.array.get(), 2 * VALUES)


@pytest.mark.gpu
def test_the_mask_and_the_read_only_flag_of_the_interface():
    x = cuda.to_device(VALUES)
    read_only, launch = (
        InterfaceArray(x, data=(x.device_ctypes_pointer.value, True)),
        nh.launcher(double)[2, 4],
    )
    scratch = InterfaceArray(cuda.device_array_like(x))
    for call in (lambda source, out: nh.kernels.softmax(source, out=out), launch):
        call(InterfaceArray(x), scratch)
        call(read_only, scratch)
        with pytest.raises(LaunchError, match="is read-only"):
            call(scratch, read_only)
        with pytest.raises(LaunchError, match="masked array"):
            call(InterfaceArray(x, mask=x), scratch)
    np.testing.assert_array_equal(x.copy_to_host(), VALUES)
