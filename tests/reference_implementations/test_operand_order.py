"""Our instructions have the operands of libcu++'s `cuda::ptx`, in the same order.

Each operand is computed from a kernel parameter of its own, so the PTX shows where each one went.
"""

import re

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh

pytestmark = pytest.mark.compiler

PARAMETERS = "abcdefghi"
CPP = """
extern "C" __global__ void kernel{number}({parameters}, uint32_t* gl, const void* map) {{
  __shared__ uint32_t sh[64];
  uint32_t* remote = sh;
  uint64_t *bar = (uint64_t*)sh, *remote_bar = bar;
  using U = uint32_t;
  int yx[] = {{int(d), int(c)}}, rows[] = {{int(c), int(d), int(e), int(f), int(g)}};
  U two[] = {{U(b), U(c)}}, lanes[] = {{U(f), U(g), U(h), U(i)}};
  {call};
}}
"""
PYTHON = """
def kernel({parameters}, memory, map, row_map):
    nh.cluster.dims(2)
    gl, sh = ptx.ptr(memory), ptx.ptr(cuda.shared.array(64, np.uint32))
    remote, bar, remote_bar = ptx.mapa(sh, 1), sh.view(np.uint64), ptx.mapa(sh, 1).view(np.uint64)
    two = nh.registers(2, np.uint32)
    two[0], two[1] = b, c
    {call}
"""
MMA, SCALED = "U(a), b, c, U(d)", "U(a), b, c, U(d), U(e), U(f), g"
CALLS = {
    "mbarrier_init(bar + a, U(b))": "mbarrier_init(bar + a, b)",
    "mbarrier_expect_tx(sem_relaxed, scope_cta, space_shared, bar + a, b)": (
        'mbarrier_expect_tx(bar + a, b, scope="cta")'
    ),
    "st_async(remote + a, two, remote_bar + d)": "st_async(remote + a, (b, c), remote_bar + d)",
    "red_async(op_min, remote + a, U(b), remote_bar + c)": 'red_async("min", remote + a, b, remote_bar + c)',
    "cp_async_bulk(space_cluster, space_global, sh + a, gl + b, c, bar + d, e)": (
        "cp_async_bulk_g2s(sh + a, gl + b, c, bar + d, multicast=e)"
    ),
    "cp_async_bulk_cp_mask(space_global, space_shared, gl + a, sh + b, c, d)": (
        "cp_async_bulk_s2g(gl + a, sh + b, c, cp_mask=d)"
    ),
    "cp_reduce_async_bulk(space_cluster, space_shared, op_add, remote + a, sh + b, c, remote_bar + d)": (
        'cp_reduce_async_bulk_s2c("add", remote + a, sh + b, c, remote_bar + d)'
    ),
    "cp_async_bulk_tensor(space_cluster, space_global, cta_group_2, sh + a, map, yx, bar + b, e)": (
        "cp_async_bulk_tensor_g2s(sh + a, map, (c, d), bar + b, multicast=e, cta_group=2)"
    ),
    "cp_reduce_async_bulk_tensor(space_global, space_shared, op_max, map, yx, sh + a)": (
        'cp_reduce_async_bulk_tensor("max", map, (c, d), sh + a)'
    ),
    "cp_async_bulk_tensor_tile_gather4(space_shared, space_global, sh + a, map, rows, bar + b)": (
        "cp_async_bulk_tensor_gather4(sh + a, row_map, (d, e, f, g), c, bar + b)"
    ),
    "cp_async_bulk_tensor_tile_scatter4(space_global, space_shared, map, rows, sh + a)": (
        "cp_async_bulk_tensor_scatter4(row_map, (d, e, f, g), c, sh + a)"
    ),
    "tensormap_replace_global_stride(space_global, gl + a, n32_t<1>{}, b)": (
        'tensormap_replace("global_stride", (gl + a).view(np.uint8), b, -3)'
    ),
    "tensormap_cp_fenceproxy(sem_release, scope_sys, gl + a, sh + b, n32_t<128>{})": (
        "tensormap_cp_fenceproxy((gl + a).view(np.uint8), (sh + b).view(np.uint8))"
    ),
    "multimem_red(sem_relaxed, scope_sys, op_add, gl + a, U(b))": 'multimem_red("add", gl + a, b)',
    "st_bulk(sh + a, b, n32_t<0>{})": "st_bulk(sh + a, b)",
    "clusterlaunchcontrol_try_cancel(sh + a, bar + b)": "clusterlaunchcontrol_try_cancel(bar + a, bar + b)",
    "tcgen05_alloc(cta_group_1, sh + a, b)": "tcgen05_alloc(sh + a, b)",
    "tcgen05_dealloc(cta_group_2, a, b)": "tcgen05_dealloc(a, b, cta_group=2)",
    "tcgen05_commit_multicast(cta_group_1, bar + a, b)": "tcgen05_commit(bar + a, multicast=b)",
    "tcgen05_cp_32x128b_warpx4(cta_group_1, a, b)": 'tcgen05_cp(a, b, shape="32x128b")',
    "tcgen05_ld_16x32bx2(two, a, n32_t<8>{})": 'tcgen05_ld(two, a, shape="16x32bx2", half_offset=8)',
    "tcgen05_st_16x32bx2(a, n32_t<8>{}, two)": 'tcgen05_st(a, two, shape="16x32bx2", half_offset=8)',
    f"tcgen05_mma(kind_f16, cta_group_1, {MMA}, lanes, e, n32_t<3>{{}})": (
        'tcgen05_mma(a, b, c, d, e, kind="f16", disable_output_lane=(f, g, h, i), scale_input_d=3)'
    ),
    f"tcgen05_mma_tmem_a(kind_i8, cta_group_2, {MMA}, e)": (
        'tcgen05_mma(a, b, c, d, e, kind="i8", cta_group=2, a_in_tmem=True)'
    ),
    f"tcgen05_mma_block_scale_vec_4x_collector_a_fill(kind_mxf4nvf4, cta_group_1, {SCALED})": (
        'tcgen05_mma_block_scale(a, b, c, d, e, f, g, kind="mxf4nvf4", '
        'block="scale_vec::4X", collector="a::fill")'
    ),
    f"tcgen05_mma_ws_collector_b2_use(cta_group_1, kind_tf32, {MMA}, e, f)": (
        'tcgen05_mma_ws(a, b, c, d, e, kind="tf32", collector="b2::use", zero_column_mask=f)'
    ),
}


def trace_operands(ptx, name):
    """The qualifiers of the instruction `name`, and its operands as the parameters that they come from."""
    origins = {}

    def sources(text):
        parameters = {
            PARAMETERS[int(i)] for i in re.findall(r"_param_(\d+)", text) if int(i) < len(PARAMETERS)
        }
        return parameters.union(*(origins.get(word, ()) for word in re.findall(r"[%\w]+", text)))

    for opcode, operands in re.findall(
        r"([a-z][\w.:]+)\s+([^;]*);", re.sub(r"//.*|\.reg [^;]*;", "", ptx.partition("{")[2])
    ):
        if opcode.startswith(name):
            formatted = re.sub(
                r"[%a-zA-Z][\w]+", lambda word: "".join(sorted(sources(word[0]))) or "?", operands
            )
            return set(opcode.split(".")), "".join(formatted.split())
        target, _, rest = operands.partition(",")
        origins[target.strip()] = sources(rest)
    raise AssertionError(f"no {name} in\n{ptx}")


def test_operands_are_in_the_order_of_libcudacxx(nvcc):
    parameters = ", ".join(f"long long {name}" for name in PARAMETERS)
    source = "".join(CPP.format(number=i, parameters=parameters, call=call) for i, call in enumerate(CALLS))
    references = nvcc(source, "-arch=sm_100a", "-ptx").read_text().split(".entry")[1:]
    array = np.zeros((4, 4), np.uint32)
    args = (*range(len(PARAMETERS)), array, nh.TensorMap(array, (4, 4)), nh.TensorMap(array, (1, 4)))
    for call, reference in zip(CALLS.values(), references, strict=True):
        scope = {"np": np, "nh": nh, "ptx": nh.ptx, "cuda": cuda}
        exec(PYTHON.format(parameters=", ".join(PARAMETERS), call=f"ptx.{call}"), scope)
        name = ".".join(re.split(r"[_(]", call)[:2])
        actual = nh.compile_for(scope["kernel"], args, "sm_100a").ptx
        (actual_qualifiers, actual_operands), (words, operands) = (
            trace_operands(actual, name),
            trace_operands(reference, name),
        )
        assert actual_operands == operands, call
        assert actual_qualifiers ^ words <= {"shared", "shared::cta"}, call
