"""The calls whose kernels `diff_codegen.py` compares, and the worker process that compiles them.

This file is run against the source trees of other commits, so it uses only the public API. A case calls
`nh.kernels` on small NumPy arrays with no GPU visible. `nh.simulate` is replaced by a recorder, and each
recorded launch is compiled with `nh.compile_for`.

Usage: python codegen_cases.py SOURCE_TREE OUTPUT_DIRECTORY CASE...
"""

import contextlib
import dataclasses
import importlib
import json
import runpy
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np
from ml_dtypes import bfloat16 as bf16
from ml_dtypes import float8_e4m3fn as e4m3
from ml_dtypes import float8_e5m2 as e5m2
from numba import types

f16, f32, f64 = np.float16, np.float32, np.float64

# The names of `Schedule`'s fields in release 0.1.0.
_RELEASED_FIELDS = {
    "tile_m": "rows",
    "tile_n": "columns",
    "split_k": "splits",
    "stream_k": "balanced",
    "swap_ab": "swapped",
    "blocks_per_sm": "resident",
    "evict_first": "streaming",
    "row_interleave": "interleave",
}


def import_library():
    """Import `numba_hopper` from the tree under test. Listing the cases does not need it."""
    return importlib.import_module("numba_hopper")


def call(function_name, *args, **kwargs):
    return getattr(import_library().kernels, function_name)(*args, **kwargs)


def zeros(dtype, *shape):
    return np.zeros(shape, dtype)


def make_schedule(kind, loader="tma", cluster=(1, 1), tile_k_factor=1, **fields):
    """Build a `Schedule` under either set of field names. `tile_k_factor` multiplies the default tile_k."""
    schedule_class = import_library().kernels.Schedule
    defaults = {field.name: field.default for field in dataclasses.fields(schedule_class)}
    if "tile_m" in defaults:
        fields |= {"cluster_m": cluster[0], "cluster_n": cluster[1]}
        if tile_k_factor != 1:
            fields["tile_k"] = tile_k_factor * (defaults["tile_k"] or 64)
    else:
        fields = {_RELEASED_FIELDS[name]: value for name, value in fields.items()}
        fields |= {"multicast": cluster[0] * cluster[1], "abreast": cluster == (1, 2)}
        fields["panels"] = tile_k_factor
    return schedule_class(kind, loader, **fields)


def call_matmul(dtype=bf16, shape=(256, 256, 512), layout="NN", schedule=None, out_dtype=None, **options):
    m, n, k = shape
    a = zeros(dtype, k, m).T if layout[0] == "T" else zeros(dtype, m, k)
    b = zeros(dtype, n, k).T if layout[1] == "T" else zeros(dtype, k, n)
    call("matmul", a, b, dtype=out_dtype, schedule=schedule or make_schedule("cooperative"), **options)


def call_scheduled_matmul(*args, **fields):
    call_matmul(schedule=make_schedule(*args, **fields))


def call_attention(dtype, head_dim, query_count=256, key_count=256, **options):
    q, kv = zeros(dtype, 1, 2, query_count, head_dim), zeros(dtype, 1, 1, key_count, head_dim)
    call("attention", q, kv, kv, **options)


def call_decode(dtype, head_dim, batch, group_size, *lengths):
    kv = zeros(dtype, batch, 1, 512, head_dim)
    call("decode_attention", zeros(dtype, batch, group_size, head_dim), kv, kv, *lengths)


def add_bias_and_clamp(value, row, column, bias):
    return max(value + bias[column], np.float32(0))


def run_example(name):
    """Run an example's `main`. Its own checks are disabled, because no kernel is executed."""
    with mock.patch.multiple(np.testing, assert_allclose=mock.DEFAULT, assert_array_equal=mock.DEFAULT):
        runpy.run_path(f"examples/{name}.py", run_name="__main__")


def launch_tutorial_gemm():
    nh, gemm = import_library(), importlib.import_module("numba_hopper.kernels.gemm")
    maps = [nh.TensorMap(zeros(f16, 256, 256), box, swizzle=128) for box in ((128, 64), (64, 64), (64, 64))]
    nh.simulate(gemm.gemm_kernel(256, False, False))[2, 384](*maps, *np.ones(3, np.int32))


def launch_demo_kernel():
    demo = importlib.import_module("numba_hopper.cli.demo")
    kernel = next(value for value in vars(demo).values() if hasattr(value, "py_func"))
    import_library().simulate(kernel)[4, 128](zeros(np.int32, 4, 128))


CASES: dict[str, Callable[[], object]] = {
    "gemm/cooperative": lambda: call_matmul(schedule="cooperative"),
    "gemm/pingpong": lambda: call_matmul(f16, layout="NT", schedule="pingpong"),
    "gemm/single": lambda: call_scheduled_matmul("single", tile_m=64, tile_n=64, blocks_per_sm=2),
    "gemm/tma": lambda: call_matmul(layout="TN", schedule="tma"),
    "gemm/multistage": lambda: call_scheduled_matmul("multistage", "cp.async", tile_n=64),
    "gemm/cp_async": lambda: call_scheduled_matmul("cooperative", "cp.async", tile_n=64),
    "gemm/cluster_n": lambda: call_scheduled_matmul("cooperative", cluster=(1, 2), tile_n=80),
    "gemm/cluster_2x2": lambda: call_scheduled_matmul("cooperative", cluster=(2, 2), tile_m=256),
    "gemm/split_k": lambda: call_scheduled_matmul("single", tile_m=64, tile_n=64, split_k=4),
    "gemm/stream_k": lambda: call_scheduled_matmul("cooperative", stream_k=True),
    "gemm/swap_ab": lambda: call_matmul(
        shape=(16, 256, 512),
        schedule=make_schedule(
            "single", tile_m=64, tile_n=16, tile_k_factor=2, swap_ab=True, evict_first=True
        ),
    ),
    "gemm/row_interleave": lambda: call_matmul(
        shape=(256, 256, 520), schedule=make_schedule("cooperative", row_interleave=4)
    ),
    "gemm/fp8_scaled": lambda: call_matmul(e4m3, layout="NT", scale_a=zeros(f32, 256, 1), scale_b=2.0),
    "gemm/fp8_repacked": lambda: call_matmul(e5m2, out_dtype=f32),
    "gemm/float32": lambda: call_matmul(f32, (128, 128, 64)),
    "gemm/tf32": lambda: call_matmul(f32, (128, 128, 64), "NT", tf32=True),
    "gemm/epilogue": lambda: call_matmul(epilogue=add_bias_and_clamp, extras=(zeros(f32, 256),)),
    "gemm/unaligned": lambda: call_matmul(f16, (131, 77, 93)),
    "gemm/heuristic": lambda: call("matmul", zeros(bf16, 8, 512), zeros(bf16, 512, 512)),
    "gemm/grouped": lambda: call(
        "grouped_matmul",
        [zeros(bf16, m, 64) for m in (64, 200)],
        [zeros(bf16, 64, 128)] * 2,
        schedule=make_schedule("cooperative"),
    ),
    "gemm/tutorial": launch_tutorial_gemm,
    "attention/dim64": lambda: call_attention(f16, 64),
    "attention/dim128_causal": lambda: call_attention(bf16, 128, causal=True, return_lse=True),
    "attention/dim256": lambda: call_attention(bf16, 256),
    "attention/short_negative_scale": lambda: call_attention(f16, 64, 64, causal=True, scale=-1.0),
    "attention/no_keys": lambda: call_attention(f16, 64, key_count=0, return_lse=True),
    "decode/cluster": lambda: call_decode(bf16, 128, 1, 4),
    "decode/lengths": lambda: call_decode(f16, 64, 4, 16, zeros(np.int32, 4)),
    "decode/strided": lambda: call(
        "decode_attention", zeros(f16, 4, 1, 128)[..., ::2], *[zeros(f16, 4, 1, 64, 64)] * 2
    ),
    "softmax/float32": lambda: call("softmax", zeros(f32, 8, 1000)),
    "softmax/bfloat16": lambda: call("softmax", zeros(bf16, 2, 3, 1000).transpose(1, 0, 2)),
    "rms_norm/float32": lambda: call("rms_norm", zeros(f32, 8, 1000)),
    "rms_norm/weight": lambda: call("rms_norm", zeros(bf16, 8, 1000), zeros(bf16, 1000)),
    "cross_entropy/float32": lambda: call("cross_entropy", zeros(f32, 8, 1000), zeros(np.int64, 8)),
    "cross_entropy/float16": lambda: call("cross_entropy", zeros(f16, 8, 1000), zeros(np.int32, 8)),
    "topk/float32": lambda: call("topk", zeros(f32, 4, 5000), 10),
    "topk/bfloat16": lambda: call("topk", zeros(bf16, 4, 5000), 100),
    "bincount/int32": lambda: call("bincount", zeros(np.int32, 10000), 256),
    "bincount/packed_counters": lambda: call("bincount", zeros(np.uint16, 400000), 40000),
    "bincount/global_atomics": lambda: call("bincount", zeros(np.int64, 2000)[::2], 100000),
    "jacobi/float32": lambda: call("jacobi", zeros(f32, 4, 32, 32), 4),
    "jacobi/float64_cluster": lambda: call("jacobi", zeros(f64, 203, 301), 30),
    "demo/dsmem": launch_demo_kernel,
    **{
        f"examples/{name}": lambda name=name: run_example(name)
        for name in ("blackwell_gemm", "cluster_scan", "stencil_3d", "tma_transpose")
    },
}


class LaunchRecorder:
    """A replacement for `nh.simulate` that compiles each distinct launch instead of running it."""

    def __init__(self, compile_for):
        self._compile_for = compile_for
        self.kernels = []  # (name, PTX) pairs, in launch order
        self._strided_arrays = []

    def wrap_as_numpy(self, view_class):
        """Wrap `View.as_numpy` to remember the views that a GPU launch compiles as non-contiguous."""
        as_numpy = view_class.as_numpy

        def convert_view(view):
            array = as_numpy(view)
            # A subclass may override `order`. The base class's property would call as_numpy again.
            if type(view).order is not view_class.order and view.order == "A":
                self._strided_arrays.append(array)
            return array

        return convert_view

    def _get_type(self, arg):
        if isinstance(arg, tuple):
            return types.BaseTuple.from_types([self._get_type(item) for item in arg], type(arg))
        numba_type = importlib.import_module("numba.cuda.typing.typeof").typeof(arg)
        is_strided = any(arg is array for array in self._strided_arrays)
        return numba_type.copy(layout="A") if is_strided else numba_type

    def __call__(self, kernel, seed=0, arch="sm_90a", **options):
        def launch(*args):
            entry = [kernel.__name__, self._compile_for(kernel, [*map(self._get_type, args)], arch).ptx]
            if entry[1] not in [ptx for _, ptx in self.kernels]:
                self.kernels.append(entry)

        return mock.MagicMock(**{"__getitem__.return_value": launch})


def compile_case(name):
    """Return the name and PTX of each kernel that a case launches."""
    nh = import_library()
    importlib.import_module("numba_hopper.kernels")
    simulate, recorder = nh.simulate, LaunchRecorder(nh.compile_for)
    with contextlib.ExitStack() as stack:
        for module_name, module in list(sys.modules.items()):
            if module_name.partition(".")[0] == "numba_hopper" and vars(module).get("simulate") is simulate:
                stack.enter_context(mock.patch.object(module, "simulate", recorder))
        view_class = (getattr(nh, "ops", None) or importlib.import_module("numba_hopper.host.views")).View
        as_numpy = recorder.wrap_as_numpy(view_class)
        stack.enter_context(mock.patch.object(view_class, "as_numpy", as_numpy))
        stack.enter_context(mock.patch.object(nh, "compile_for", lambda *args, **kwargs: None))
        stack.enter_context(contextlib.redirect_stdout(None))
        CASES[name]()
    if not recorder.kernels:
        raise RuntimeError(f"case {name} launched no kernel through nh.simulate")
    return recorder.kernels


def get_result_path(directory, name):
    return Path(directory, name.replace("/", ".") + ".json")


def main(source_tree, output_directory, *names):
    sys.path.insert(0, source_tree)
    warnings.simplefilter("ignore")
    for name in names:
        path = get_result_path(output_directory, name)
        if path.exists():  # a concurrent run compiled it
            continue
        try:
            kernels = compile_case(name)
        except Exception:
            print(f"{name} failed:\n{traceback.format_exc(limit=-4)}", file=sys.stderr)
        else:
            temporary = path.with_suffix(f".{id(kernels)}.tmp")
            temporary.write_text(json.dumps(kernels))
            temporary.replace(path)


if __name__ == "__main__":
    main(*sys.argv[1:])
