"""Calls that are invalid for ptxas or the hardware raise a `CompileError` that gives the reason."""

import re

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh

pytestmark = pytest.mark.compiler

KERNEL = """
def kernel(x, boxes, pixels):
    cluster.dims(1)
    i, f, d = x[0], np.float32(x[1]), nh.registers(4, np.float32)
    shared, bar = cuda.shared.array(64, np.uint32, alignment=128), cuda.shared.array(1, np.uint64)
    {}
"""
INVALID_CALLS = {
    "ptx.ld(shared, nc=True)": "nc is True, which needs an address in global memory",
    "ptx.ld(x, scope='gpu')": "scope is 'gpu', which needs sem=\"relaxed\"",
    "ptx.st(x, 1, sem='release', cache='cg')": 'needs sem="weak"',
    "ptx.red('inc', ptx.ptr(x).view(np.int32), 1)": "address holds int32, but 'inc' takes uint32",
    "ptx.atom('add', ptx.ptr(shared).view(np.float32), (f, f))": "need an address in global memory",
    "ptx.redux_sync('add', f)": "'add' takes int32 or uint32",
    "ptx.cp_async(shared, x, 12)": "nbytes is 12, but must be 4, 8 or 16",
    "ptx.cp_async(shared, x, 8, 9)": "src_size is 9, but must be from 0 to 8",
    "ptx.cp_reduce_async_bulk_s2g('add', ptx.ptr(x).view(np.float32), shared, 16)": "they must match",
    "ptx.cp_reduce_async_bulk_tensor('xor', boxes, (0, 0), shared)": "holds float32, but 'xor' takes",
    "ptx.cp_async_bulk_tensor_g2s(shared, pixels, (0, 0), bar)": "im2col copies take an nh.Im2colMap",
    "ptx.cp_async_bulk_tensor_gather4(shared, boxes, (0, 1, 2, 3), 0, bar)": "must be one row",
    "ptx.tensormap_replace('global_dim', ptx.ptr(x).view(np.uint8), 4)": "pass axis=-1",
    "ptx.tensormap_replace('global_stride', ptx.ptr(x).view(np.uint8), 24, -2)": "multiple of 16",
    "ptx.mma_sync(d, (i, i), (i, i), atype=np.float16)": "a has 2 registers, but m16n8k16 takes 4",
    "ptx.mma_sync(d, i, i, atype=np.int8)": "make it int32",
    "ptx.ex2_approx((f, f))": "make two calls",
    "ptx.tcgen05_alloc(shared, 384)": "columns is 384, but must be 32, 64, 128, 256 or 512",
    "ptx.tcgen05_alloc(shared, 32, cta_group=2)": "cta_group=2 needs clusters made of pairs",
    "ptx.tcgen05_ld(d, i, num=8)": "values has 4 elements, but 32x32b with num=8 takes 8",
    "ptx.tcgen05_ld(nh.registers(3, np.int32), i)": "the length of values is 3",
    "ptx.tcgen05_mma(i, i, i, i, kind='i8', scale_input_d=1)": 'needs kind="f16" or "tf32"',
    "tmem.instruction_descriptor(256, 64, np.float16)": "kind f16 with cta_group=1 takes 64, 128",
    "tmem.instruction_descriptor(128, 12, np.float32)": "takes 8, 16, ..., 256",
    "tmem.instruction_descriptor(128, 8, np.float16, nh.bfloat16)": "btype is bf16",
    "tmem.instruction_descriptor(128, 8, np.float16, transposed=True)": "no field 'transposed'",
    "tmem.allocate(513)": "columns is 513, but must be from 1 to 512",
    "tmem.free(tmem.allocate(64).part(32, 1))": "not a part of it",
}


@pytest.mark.parametrize("call", INVALID_CALLS)
def test_invalid_call_is_a_compile_error(call):
    scope = {"np": np, "cuda": cuda, "nh": nh, "ptx": nh.ptx, "cluster": nh.cluster, "tmem": nh.tmem}
    exec(KERNEL.format(call), scope)
    images = np.zeros((2, 4, 4), np.float32)
    args = np.zeros(4, np.uint32), nh.TensorMap(images[0], (4, 4)), nh.Im2colMap(images, (4, 4))
    with pytest.raises(nh.errors.CompileError, match=re.escape(INVALID_CALLS[call])) as caught:
        nh.compile_for(scope["kernel"], args, "sm_100a")
    assert caught.value.line.number == 6
