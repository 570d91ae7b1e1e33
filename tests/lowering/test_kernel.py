"""Numba's standard launch, the disk caches, and the watchdog. These need a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper import cluster, ptx
from numba_hopper.errors import LaunchError, PerformanceWarning

pytestmark = pytest.mark.gpu


def run_python(directory, script, **environment):
    path = os.pathsep.join([str(Path(nh.__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    environment = {
        **os.environ,
        "PYTHONPATH": path,
        "NUMBA_HOPPER_CACHE_DIR": str(directory / "cache"),
        **environment,
    }
    command = [sys.executable, "-B", "-W", "ignore", script]
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, timeout=90)


CACHED = """
import numpy as np
from numba import cuda
import numba_hopper as nh
from numba_hopper import cluster, pipeline, smem, tma
from helper import change

@cuda.jit(cache=True, lineinfo=True)
def kernel(source, out):
    cluster.dims(2)
    tile, loaded = smem.tile(32, nh.bfloat16), pipeline.barrier()
    if cuda.threadIdx.x == 0:
        tma.load(tile, source, (0,), loaded)
        loaded.arrive()
    loaded.wait()
    out[cuda.threadIdx.x] = change(nh.ptx.cvt(tile[cuda.threadIdx.x], np.float32))

source, out = nh.TensorMap(np.ones(32, nh.bfloat16), 32), np.zeros(32)
kernel[2, 32](source, out)
try:
    kernel[3, 32](source, out)
except nh.errors.LaunchError:
    print(len(kernel.stats.cache_hits), out[31])
"""


def test_cache_true_keeps_launch_checks_and_detects_a_changed_helper(tmp_path):
    (tmp_path / "main.py").write_text(CACHED)
    outputs = []
    for added in (1, 1, 2):
        helper = f"import numba_hopper as nh\n@nh.device_function\ndef change(x):\n    return x + {added}\n"
        (tmp_path / "helper.py").write_text(helper)
        result = run_python(tmp_path, "main.py")
        outputs.append(result.stdout.strip() or result.stderr)
    assert outputs == ["0 2.0", "1 2.0", "0 3.0"]


def test_a_second_process_loads_ready_made_kernels_from_disk(tmp_path):
    (tmp_path / "main.py").write_text(
        "import numpy as np, numba_hopper as nh\n"
        "from numba.cuda.core import event\n"
        "x = np.ones((64, 64), np.float16)\n"
        "with event.install_recorder('numba-cuda:run_pass') as passes:\n"
        "    print(nh.kernels.matmul(x, x)[0, 0], bool(passes.buffer))"
    )
    results = [run_python(tmp_path, "main.py") for _ in range(2)]
    assert [each.stdout.strip() or each.stderr for each in results] == ["64.0 True", "64.0 False"]


def test_the_standard_launch_accepts_numpy_integers():
    @cuda.jit
    def ranks(out):
        cluster.dims(2)
        out[cuda.blockIdx.x] = cluster.rank()

    ranks[np.int32(4), np.int64(1), 0, np.int32(0)](out := np.zeros(4, np.int32))
    assert out.tolist() == [0, 1, 0, 1]


STUCK = """
import numpy as np
from numba import cuda
from numba_hopper import ptx

@cuda.jit
def kernel():
    ready = cuda.shared.array(1, np.uint64)
    if cuda.threadIdx.x == 0:
        ptx.mbarrier_init(ready, 1)
    cuda.syncthreads()
    if cuda.blockIdx.x == 0 and cuda.threadIdx.x == 0:
        ptx.mbarrier_arrive(ready)
    if cuda.threadIdx.x == 32:  # ends the wait after 8 s, so that a broken watchdog cannot hang the GPU
        for _ in range(8000):
            cuda.nanosleep(1000000)
        ptx.mbarrier_arrive(ready)
    elif cuda.threadIdx.x < 32 and cuda.blockIdx.x == 1:
        ptx.mbarrier_wait_parity(ready, 0)  # 100% stuck

kernel[2, 64]()
cuda.synchronize()
"""


def test_the_watchdog_reports_the_blocked_line(tmp_path):
    (tmp_path / "main.py").write_text(STUCK)
    result = run_python(tmp_path, "main.py", NUMBA_HOPPER_DEBUG="1")
    assert "block (1, 0, 0)" in result.stdout
    assert 'main.py", line 19\n    ptx.mbarrier_wait_parity(ready, 0)  # 100% stuck' in result.stdout
    assert "CUDA_ERROR_ASSERT" in result.stderr


def test_a_grid_that_clusters_do_not_divide():
    @cuda.jit
    def kernel(out):
        cluster.dims(8)
        out[0] = 1

    with pytest.raises(LaunchError, match=r"9 blocks does not divide into clusters of 8.*make it 16"):
        kernel[9, 32](np.zeros(1))


def test_clusters_of_sixteen():
    @cuda.jit
    def kernel(out):
        cluster.dims(16)
        out[cuda.blockIdx.x] = cluster.rank()

    out = np.zeros(32, np.int32)
    kernel[32, 32](out)
    assert out.tolist() == [*range(16)] * 2


def test_setmaxnreg_is_checked_against_the_launch():
    @cuda.jit(launch_bounds=(384, 1))
    def kernel():
        if cuda.threadIdx.x < 256:
            ptx.setmaxnreg_inc(232)
        else:
            ptx.setmaxnreg_dec(40)

    kernel[1, 384]()
    with pytest.raises(LaunchError, match="whole warpgroups"):
        kernel[1, 300]()


def test_a_dropped_setmaxnreg_warns():
    @cuda.jit
    def kernel(out):
        ptx.setmaxnreg_dec(40)
        out[0] = 1

    with pytest.warns(PerformanceWarning, match="launch_bounds"):
        kernel[1, 128](np.zeros(1))


def test_other_kernels_are_untouched():
    @cuda.jit
    def kernel(out):
        out[0] = 1

    kernel[1, 1](np.zeros(1))
    assert [type(each).__module__ for each in kernel.overloads.values()] == ["numba.cuda.dispatcher"]


def test_a_debug_kernel_still_raises_and_a_cooperative_one_still_syncs():
    @cuda.jit(debug=True, opt=False)
    def failing(out):
        out[cluster.rank()] = 1
        raise ValueError("from the kernel")

    @cuda.jit
    def cooperative(out):
        out[cuda.blockIdx.x] = cluster.size()
        cuda.cg.this_grid().sync()
        out[2 + cuda.blockIdx.x] = out[0] + out[1]

    out = np.zeros(4)
    cooperative[2, 1](out)
    assert out.tolist() == [1, 1, 2, 2]
    with pytest.raises(ValueError, match="from the kernel"):
        failing[1, 1](out)


@pytest.mark.compiler
def test_a_kernel_that_reads_its_cluster_size_may_use_st_async_in_a_cluster_of_one():
    @cuda.jit
    def kernel(out):
        cluster.dims(1)
        bar = cuda.shared.array(2, np.uint64)
        if cluster.size() > 1:
            ptx.st_async(ptx.mapa(ptx.ptr(bar, 1), 1), out[0], ptx.mapa(bar, 1))

    assert "st.async" in nh.compile_for(kernel, (np.zeros(1, np.uint64),)).ptx
