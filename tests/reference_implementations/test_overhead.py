"""Each kernel has no more machine instructions than the same kernel in CUDA C++, its docstring.

Both index through pointers: an index into a Numba array also pays for wrapping around when negative.
"""

import re
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import cluster, ptx

pytestmark = pytest.mark.compiler


def bulk_copy(x):
    """
    __shared__ alignas(16) uint32_t buffer[64];
    __shared__ uint64_t bar;
    mbarrier_init(&bar, 1);
    mbarrier_arrive_expect_tx(sem_release, scope_cta, space_shared, &bar, 256);
    cp_async_bulk(space_shared, space_global, buffer, x, 256, &bar);
    while (!mbarrier_try_wait_parity(sem_acquire, scope_cta, &bar, 0)) {}
    cp_async_bulk(space_global, space_shared, x + 64, buffer, 256);
    cp_async_bulk_commit_group();
    cp_async_bulk_wait_group(n32_t<0>{});
    """
    buffer, bar = cuda.shared.array(64, np.uint32), cuda.shared.array(1, np.uint64)
    ptx.mbarrier_init(bar, 1)
    ptx.mbarrier_arrive_expect_tx(bar, 256)
    ptx.cp_async_bulk_g2s(buffer, x, 256, bar)
    ptx.mbarrier_wait_parity(bar, 0, scope="cta")
    ptx.cp_async_bulk_s2g(ptx.ptr(x) + 64, buffer, 256)
    ptx.cp_async_bulk_commit_group()
    ptx.cp_async_bulk_wait_group(0)


def tensor_copy(x, map):
    """
    __shared__ alignas(128) uint32_t buffer[64];
    __shared__ uint64_t bar;
    int corner[] = {0, int(blockIdx.x)};
    cp_async_bulk_tensor(space_shared, space_global, buffer, &map, corner, &bar);
    cp_async_bulk_tensor(space_global, space_shared, &map, corner, buffer);
    """
    buffer, bar = cuda.shared.array(64, np.uint32, alignment=128), cuda.shared.array(1, np.uint64)
    ptx.cp_async_bulk_tensor_g2s(buffer, map, (cuda.blockIdx.x, 0), bar)
    ptx.cp_async_bulk_tensor_s2g(map, (cuda.blockIdx.x, 0), buffer)


def remote_store(x):
    """
    __shared__ uint32_t received[32];
    __shared__ uint64_t bar;
    uint32_t remote = get_sreg_cluster_ctarank() ^ 1, t = threadIdx.x;
    st_async((uint32_t*)__cluster_map_shared_rank(received + t, remote), x[t],
             (uint64_t*)__cluster_map_shared_rank(&bar, remote));
    barrier_cluster_arrive();
    barrier_cluster_wait();
    """
    cluster.dims(2)
    received, bar = cuda.shared.array(32, np.uint32), cuda.shared.array(1, np.uint64)
    remote, t = cluster.rank() ^ 1, cuda.threadIdx.x
    ptx.st_async(ptx.mapa(ptx.ptr(received) + t, remote), ptx.ptr(x)[t], ptx.mapa(bar, remote))
    ptx.barrier_cluster_arrive()
    ptx.barrier_cluster_wait()


def warp_mma(x):
    """
    __shared__ alignas(16) uint32_t tile[128];
    uint32_t t = threadIdx.x, row = __cvta_generic_to_shared(tile + 4 * t), a, b, c, e;
    float4 d = {};
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16; cp.async.wait_all;"
                 :: "r"(row), "l"(x + 4 * t) : "memory");
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(e) : "r"(row) : "memory");
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%4,%5}, {%0,%1,%2,%3};"
        : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w) : "r"(a), "r"(b), "r"(c), "r"(e));
    ((float4*)x)[t] = d;
    """
    tile, t, d = cuda.shared.array(128, np.uint32), cuda.threadIdx.x, nh.registers(4, np.float32)
    d[0] = d[1] = d[2] = d[3] = 0
    ptx.cp_async(ptx.ptr(tile) + 4 * t, ptx.ptr(x) + 4 * t, 16)
    ptx.cp_async_wait_all()
    a = ptx.ldmatrix(ptx.ptr(tile) + 4 * t, 4)
    ptx.mma_sync(d, a, a[:2], atype=nh.bfloat16)
    ptx.st((ptx.ptr(x) + 4 * t).view(np.float32), (d[0], d[1], d[2], d[3]))


def warpgroup_mma(x):
    """
    float4 d = {};
    uint64_t a = ((uint64_t*)x)[0], b = ((uint64_t*)x)[1];
    asm volatile("wgmma.fence.sync.aligned;" : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w) :: "memory");
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, 0;"
                 "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
                 : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w) : "l"(a), "l"(b) : "memory");
    ((float4*)x)[threadIdx.x] = d;
    """
    d, descriptors = nh.registers(4, np.float32), ptx.ptr(x).view(np.uint64)
    d[0] = d[1] = d[2] = d[3] = 0
    a, b = descriptors[0], descriptors[1]
    ptx.fence_operand(d)
    ptx.wgmma_fence()
    ptx.wgmma_mma_async(d, a, b, n=8, atype=np.float16)
    ptx.wgmma_commit_group()
    ptx.wgmma_wait_group(0)
    ptx.fence_operand(d)
    ptx.st((ptx.ptr(x) + 4 * cuda.threadIdx.x).view(np.float32), (d[0], d[1], d[2], d[3]))


def scalars_and_atomics(x):
    """
    float power;
    uint32_t word = __byte_perm(__ldg(x + threadIdx.x), 0, 0x0123);
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(__uint_as_float(word)));
    asm volatile("red.relaxed.gpu.global.max.u32 [%0], %1;"
                 :: "l"(x), "r"(__reduce_max_sync(~0u, __float_as_uint(power))) : "memory");
    """
    word = ptx.prmt(ptx.ld(ptx.ptr(x) + cuda.threadIdx.x, nc=True), 0, 0x0123)
    power = ptx.ex2_approx(ptx.bitcast(word, np.float32), ftz=True)
    ptx.red("max", x, ptx.redux_sync("max", ptx.bitcast(power, np.uint32)), scope="gpu")


def tcgen05(x):
    """
    __shared__ uint32_t slot;
    __shared__ uint64_t bar;
    uint32_t row[2];
    tcgen05_alloc(cta_group_1, &slot, 32);
    uint32_t d = slot;
    tcgen05_mma(kind_f16, cta_group_1, d, ((uint64_t*)x)[0], ((uint64_t*)x)[1], 0x8020010, true);
    tcgen05_commit(cta_group_1, &bar);
    tcgen05_fence_after_thread_sync();
    tcgen05_ld_32x32b(row, d);
    tcgen05_wait_ld();
    x[threadIdx.x] = row[0] + row[1];
    tcgen05_dealloc(cta_group_1, d, 32);
    """
    slot, bar, row = (
        cuda.shared.array(1, np.uint32),
        cuda.shared.array(1, np.uint64),
        nh.registers(2, np.uint32),
    )
    ptx.tcgen05_alloc(slot, 32)
    d, descriptors = slot[0], ptx.ptr(x).view(np.uint64)
    ptx.tcgen05_mma(d, descriptors[0], descriptors[1], 0x8020010, kind="f16")
    ptx.tcgen05_commit(bar)
    ptx.tcgen05_fence_after_thread_sync()
    ptx.tcgen05_ld(row, d)
    ptx.tcgen05_wait_ld()
    ptx.ptr(x)[cuda.threadIdx.x] = row[0] + row[1]
    ptx.tcgen05_dealloc(d, 32)


KERNELS = [
    bulk_copy,
    tensor_copy,
    remote_store,
    warp_mma,
    warpgroup_mma,
    scalars_and_atomics,
    tcgen05,
]


def instructions(sass):
    return [each for each in re.findall(r"/\*[0-9a-f]{4}\*/\s+([^;]*);", sass) if not each.startswith("NOP")]


@pytest.mark.parametrize("kernel", KERNELS)
def test_no_more_instructions_than_cpp(nvcc, kernel):
    from numba.cuda.codegen import run_nvdisasm

    arch = "sm_100a" if kernel is tcgen05 else "sm_90a"
    source = f"""
        struct alignas(64) Map {{ char bytes[128]; }};
        __global__ void kernel(uint32_t* x, const __grid_constant__ Map map) {{ {kernel.__doc__} }}
    """
    cubin = SimpleNamespace(code=nvcc(source, f"-arch={arch}", "-cubin").read_bytes())
    reference = instructions(run_nvdisasm(cubin, ["--print-code"]))
    args = np.zeros(64, np.uint32), nh.TensorMap(np.zeros((8, 8), np.uint32), (8, 8))
    report = nh.compile_for(kernel, args[: kernel.__code__.co_argcount], arch)
    release = re.findall(r"release [\d.]+", report.ptx)[0]
    if release not in subprocess.check_output(["nvcc", "--version"], text=True):
        pytest.skip(f"needs nvcc of the same {release} as the compiler")
    actual = instructions(report.sass)
    assert 5 < len(actual) <= len(reference), "\n".join(["Python:", *actual, "C++:", *reference])
