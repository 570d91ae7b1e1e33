"""The assumptions that `lowering/numba_internals.py` makes about Numba, numba-cuda and llvmlite."""

import ast
import ctypes
import operator
import pickle
import sys
import threading
import traceback
from pathlib import Path
from types import SimpleNamespace

import numba
import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper.errors import CompileError, LaunchError

pytestmark = pytest.mark.compiler

SIGNATURE = (numba.int64[::1],)
TARGET = (9, 0, "a")
# The modules that Numba's documentation of extensions uses.
PUBLIC_MODULES = {
    *("numba.config", "numba.cuda", "numba.cuda.cgutils", "numba.cuda.datamodel", "numba.cuda.extending"),
    *("numba.cuda.datamodel.manager", "numba.cuda.typeconv", "numba.cuda.types"),
    "numba.cuda.typing.templates",
}


@pytest.fixture
def internals():
    from numba_hopper.lowering import numba_internals

    return numba_internals


def store_one(out):
    out[0] = 1


def test_no_other_module_uses_a_private_name_of_numba(internals):
    violations = []
    for path in set(Path(internals.__file__).parent.rglob("*.py")) - {Path(internals.__file__)}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[-1] != "_":
                is_allowed = ast.unparse(node.value) == "self"
            elif isinstance(node, ast.ImportFrom) and node.module.split(".")[0] in ("numba", "unittest"):
                names = {f"{node.module}.{alias.name}" for alias in node.names}
                is_allowed = names <= PUBLIC_MODULES or node.module in PUBLIC_MODULES - {"numba.cuda"}
            else:
                continue
            violations += [] if is_allowed else [f"{path.name}: {ast.unparse(node)}"]
    assert not violations


def test_the_stack_shows_the_statement_the_call_and_the_kind_of_function(internals):
    from numba.cuda.extending import intrinsic

    observations, flags = set(), []

    def observe(phase):
        frame = internals.find_statement_frames(internals.iterate_frames())[0]
        observations.add((phase, internals.get_statement_line(frame).text, internals.is_compiling_kernel()))

    @intrinsic
    def probe(typing_context, value):
        observe("typing")
        constraint, inferer = internals.get_current_call()
        assert constraint.args[0].name in inferer.typevars
        flags.append((internals.get_compile_flags(outermost=True), internals.get_compile_flags()))
        return numba.void(value), lambda *args: observe("lowering")

    @cuda.jit(device=True)
    def helper():
        probe(1.0)

    def kernel(out):
        probe(out)
        helper()

    nh.compile_for(kernel, SIGNATURE)
    assert observations == {
        (phase, *statement)
        for phase in ("typing", "lowering")
        for statement in (("probe(out)", True), ("probe(1.0)", False))
    }
    assert all(outermost is flags[0][0] and top.compute_capability[:2] == (9, 0) for outermost, top in flags)
    nh.compile_for(lambda out: probe(out[0]), SIGNATURE)
    assert flags[-1][0] is not flags[0][0]


def test_a_traceback_has_the_operands_of_a_failed_assignment(internals):
    def kernel(out):
        out[out.size] = cuda.threadIdx

    with pytest.raises(CompileError) as caught:
        nh.compile_for(kernel, SIGNATURE)
    assert isinstance(caught.value.__cause__, internals.TYPING_ERRORS)
    frames = [frame for frame, _ in traceback.walk_tb(caught.value.__cause__.__traceback__)]
    function, operands = internals.get_typed_operation(internals.find_statement_frames(frames)[-1])
    assert (function, operands[0], type(operands[2])) == (operator.setitem, SIGNATURE[0], internals.Dim3Type)


def test_has_overload(internals):
    from numba.cuda.extending import register_jitable

    assert internals.has_overload(register_jitable(lambda: 1))
    assert not internals.has_overload(store_one)


def test_the_passes_and_the_inline_lowering_compile_a_function_with_a_loop_and_a_closure():
    @nh.device_function
    def add_squares(count):
        def square(value):
            return value * value

        total = 1000
        for index in range(count):
            total += square(index)
        return total

    def kernel(out):
        out[0] = add_squares(4)

    ptx = nh.compile_for(kernel, SIGNATURE).ptx
    assert "1014" in ptx and ".func" not in ptx


def test_llvmlite_prints_literal_argument_attributes_and_reports_terminators(internals):
    from llvmlite import ir

    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [ir.IntType(8).as_pointer()]), "f")
    builder, terminators = ir.IRBuilder(function.append_basic_block()), []
    internals.set_argument_attributes(function.args[0], ["byval", "align 64"])
    internals.call_before_terminator(builder, terminators.append)
    assert [builder.ret_void()] == terminators
    assert "byval align 64" in str(function)


def test_a_remote_atomic_is_lowered_through_numbas_wrapper():
    def kernel(out):
        cuda.atomic.max(nh.cluster.map(cuda.shared.array(1, np.int64), 1), 0, out[0])

    def local_kernel(out):
        cuda.atomic.max(cuda.shared.array(1, np.int64), 0, out[0])

    assert "atom.relaxed.gpu" in nh.compile_for(kernel, SIGNATURE).ptx
    assert "atom.relaxed.gpu" not in nh.compile_for(local_kernel, SIGNATURE).ptx


@pytest.mark.usefixtures("offline_target")
def test_a_code_library_can_be_edited_linked_and_inspected(internals):
    from numba_hopper.lowering.shared_memory import get_shared_variables

    @cuda.jit(device=True)
    def get_index():
        return cuda.threadIdx.x

    def function(out):
        array = cuda.shared.array(8, np.int64)
        array[get_index()] = 1111
        out[0] = array[out[1]]

    kernel = internals.Kernel(function, SIGNATURE, lto=True)
    library = kernel.library
    assert "get_index" in [callee.name.split(".")[-1] for callee in internals.get_callee_libraries(library)]
    assert "array[get_index()] = 1111" in [line.text for line in internals.get_statement_lines(kernel)]
    internals.set_alignment(library, get_shared_variables(internals.get_module(library))[0], 256)
    assert ".align 256" in library.get_asm_str()
    internals.replace_llvm_text(library, library.llvm_strs[0].replace("i64 1111", "i64 2222"))
    assert "2222" in library.get_asm_str() and "2222" in internals.get_linked_ptx(library, TARGET)
    assert "registers" in internals.link_library(library, internals.get_library_target(library))
    assert "registers" in library.get_linkerinfo(TARGET)
    assert "EXIT" in internals.disassemble(library, TARGET)


@pytest.mark.usefixtures("offline_target")
def test_a_kernel_survives_serialization(internals):
    dispatcher = cuda.jit(store_one)
    kernel = dispatcher.compile("void(int64[::1])")
    state, extra = pickle.loads(internals.serialize_kernel(kernel, "extra"))
    rebuilt = internals.rebuild_kernel(state)
    assert (extra, rebuilt.argument_types) == ("extra", internals.get_argument_types("void(int64[::1])"))
    assert bytes(rebuilt.library.get_cubin().code) == bytes(kernel.library.get_cubin().code)
    assert internals.get_module(rebuilt.library) is None
    assert type(internals.get_cache(dispatcher)) is internals.NullCache
    assert internals.can_compile(dispatcher)
    assert not internals.can_compile(cuda.jit(SIGNATURE)(store_one))


@pytest.mark.usefixtures("offline_target")
def test_the_patches_convert_only_the_kernels_that_use_the_library(internals):
    from numba.cuda.dispatcher import CUDACacheImpl

    def use_cluster(out):
        out[0] = nh.cluster.rank()

    plain, converted = (cuda.jit(function).compile(SIGNATURE) for function in (store_one, use_cluster))
    assert type(plain) is internals.Kernel and isinstance(converted, internals.ByValueKernel)
    assert [CUDACacheImpl.check_cachable(None, kernel) for kernel in (plain, converted)] == [True, False]


def test_the_target_override_applies_to_one_thread_and_is_undone(internals, monkeypatch):
    from numba.cuda import dispatcher

    monkeypatch.setattr(dispatcher, "get_current_device", lambda: SimpleNamespace(compute_capability=(8, 0)))
    other_thread = []
    with pytest.raises(KeyError), internals.override_target((10, 0, "a")):
        thread = threading.Thread(target=lambda: other_thread.append(internals.get_compute_capability()))
        thread.start()
        thread.join()
        assert internals.get_compute_capability() == (10, 0)
        raise KeyError
    assert other_thread == [internals.get_compute_capability()] == [(8, 0)]


@pytest.mark.usefixtures("offline_target")
def test_the_standard_launch_passes_a_tensor_map_by_value(internals, monkeypatch):
    def function(tensor_map, count):
        nh.cluster.dims(16)

    layout_type = nh.TensorMap(np.zeros(32, np.float32), 32)._numba_type_
    kernel = cuda.jit(function).compile((layout_type, numba.int32))
    launches, attributes = [], []

    def launch_kernel(*arguments):
        addresses = (ctypes.c_void_p * 2).from_address(arguments[-2])
        launches.append(
            (*arguments[:-2], ctypes.string_at(addresses[0], 128), ctypes.string_at(addresses[1], 4))
        )

    driver = SimpleNamespace(
        cuLaunchKernel=launch_kernel, cuKernelSetAttribute=lambda *arguments: attributes.append(arguments[1:])
    )
    device = SimpleNamespace(id=0, MAX_SHARED_MEMORY_PER_BLOCK_OPTIN=1000)
    loaded = SimpleNamespace(handle=7, kernel=SimpleNamespace(handle=7), attrs=SimpleNamespace(shared=100))
    monkeypatch.setattr(internals.driver, "driver", driver)
    monkeypatch.setattr(internals.devices, "get_context", lambda: SimpleNamespace(device=device))
    monkeypatch.setattr(internals.CodeLibrary, "get_cufunc", lambda library: loaded)

    encoded = bytes(range(128))
    tensor_map = SimpleNamespace(prepare_parameter=lambda *context: ctypes.create_string_buffer(encoded))
    kernel.launch((tensor_map, 5), (np.int32(32), 1, 1), (64, 1, 1), SimpleNamespace(handle=9), 900)
    assert launches == [(7, 32, 1, 1, 64, 1, 1, 900, 9, encoded, (5).to_bytes(4, sys.byteorder))]
    assert attributes == [(900, 7, 0), (1, 7, 0)]
    with pytest.raises(LaunchError, match="901 bytes of dynamic shared memory"):
        kernel.launch((tensor_map, 5), (32, 1, 1), (64, 1, 1), SimpleNamespace(handle=9), 901)


@pytest.mark.usefixtures("offline_target")
def test_a_kernel_that_uses_the_library_is_never_compiled_to_nvvms_own_ptx(internals, monkeypatch):
    def use_cluster(out):
        out[0] = nh.cluster.rank()

    calls, compile_ir = [], internals.nvvm.compile_ir
    monkeypatch.setattr(
        internals.nvvm,
        "compile_ir",
        lambda text, **options: calls.append(options) or compile_ir(text, **options),
    )
    library = cuda.jit(use_cluster).compile(SIGNATURE).library
    assert "%cluster_ctarank" in internals.generate_ptx(library, TARGET) == library.get_asm_str()
    assert ["gen-lto" in options for options in calls] == [True]


def test_the_memoization_patches_are_undone_after_an_error(internals):
    @nh.device_function
    def add_text(value):
        return value + "text"

    def function(out):
        out[0] = add_text(out[0])

    original = internals.types.Function.get_call_type
    with pytest.raises(CompileError):
        nh.compile_for(function, SIGNATURE)
    assert internals.types.Function.get_call_type is original
