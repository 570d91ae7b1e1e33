"""Each assumption that `sim.numba_internals` makes about Numba."""

import dis
import os
import pathlib
import re
import subprocess
import sys

import numba
import pytest
from numba import cuda
from numba.extending import overload, register_jitable

from numba_hopper.sim import numba_internals


def sum_below(limit):
    total = 0
    while total < limit:
        total += 1
    return total


def test_no_other_module_of_the_simulator_uses_numba_internals():
    path = pathlib.Path(numba_internals.__file__)
    private_import = re.compile(r"^\s*(from|import) (numba\.|unittest)|^\s*from numba import (?!cuda$)", re.M)
    modules = (module for module in path.parent.rglob("*.py") if module != path)
    assert [module.name for module in modules if private_import.search(module.read_text())] == []


def test_dispatcher_keeps_its_jit_options():
    kernel = cuda.jit(launch_bounds=(128, 1))(sum_below)
    assert numba_internals.get_jit_options(kernel)["launch_bounds"] == (128, 1)
    assert numba_internals.get_jit_options(sum_below) == {}


def test_only_eagerly_compiled_dispatchers_have_declared_signatures():
    """`cuda.jit` with a signature needs a GPU. Its dispatcher has the same attributes as the CPU's."""
    (signature,) = numba_internals.get_declared_signatures(numba.njit("int32(int8)")(sum_below))
    assert (signature.return_type, signature.args) == (numba.int32, (numba.int8,))
    kernel = cuda.jit(sum_below)
    assert kernel._can_compile and not kernel.nopython_signatures
    assert numba_internals.get_declared_signatures(kernel) == []


@pytest.mark.parametrize(
    ("numba_type", "expected"), [(numba.float32, "float32"), (numba.uint8, "uint8"), (numba.boolean, "bool")]
)
def test_scalar_types_have_numpy_names(numba_type, expected):
    assert numba_internals.is_numba_type(numba_type)
    assert numba_internals.get_dtype_name(numba_type) == expected
    assert not numba_internals.is_numba_type(float)


def test_bfloat16_name():
    pytest.importorskip("numba_cuda")  # the target that is built into Numba has no bfloat16
    types = pytest.importorskip("numba.cuda.types")
    assert numba_internals.is_numba_type(types.bfloat16)
    assert numba_internals.get_dtype_name(types.bfloat16) == "bfloat16"


def test_overload_and_register_jitable_templates_are_distinguishable():
    def undecorated(x):
        return x

    def overloaded(x):
        return x

    overload(overloaded)(lambda x: lambda x: x + 1)
    jitable = register_jitable(lambda x: x)
    assert numba_internals.get_overload_templates(undecorated) == []
    for function, expected in ((overloaded, False), (jitable, True)):
        (template,) = numba_internals.get_overload_templates(function)
        assert numba_internals.is_register_jitable_template(template) is expected


def test_untyped_ir_has_del_statements_and_returns():
    function_ir = numba_internals.build_untyped_ir(sum_below)
    statements = [statement for block in function_ir.blocks.values() for statement in block.body]
    assert any(isinstance(statement, numba_internals.ir.Del) for statement in statements)
    assert numba_internals.count_returns(function_ir) == 1


def test_unsupported_bytecode_has_no_ir():
    def import_module():
        import math

        return math

    assert numba_internals.build_untyped_ir(import_module) is None


def test_join_points_are_bytecode_jump_targets():
    join_points = set(numba_internals.find_join_points(numba_internals.build_untyped_ir(sum_below)))
    jump_targets = {each.offset for each in dis.get_instructions(sum_below) if each.is_jump_target}
    assert {variable for _, variable in join_points} == {"total"}
    assert {offset for offset, _ in join_points} & jump_targets


def test_liveness_finds_possibly_undefined_variables():
    def assign_conditionally(condition):
        if condition:
            value = 1
        return value

    for function, expected in ((assign_conditionally, {"value"}), (sum_below, set())):
        function_ir = numba_internals.build_untyped_ir(function)
        assert set(numba_internals.find_possibly_undefined(function_ir)) == expected


PATCH_SCRIPT = """
from numba import cuda
import numba_hopper
from numba_hopper.sim import numba_internals

class Recorder:
    def __getitem__(self, configuration):
        return lambda *args: print(configuration, args)

    def forall(self, task_count):
        print("forall", task_count)

numba_internals.patch_numba_simulator(lambda kernel, args: True, lambda kernel: Recorder())
helper = cuda.jit("int8(int8)", device=True)(lambda x: x + 1)
kernel = cuda.jit(lambda x: None, launch_bounds=64)
kernel[2, 3, 0, 16](7)
kernel.forall(5)
signatures = numba_internals.get_declared_signatures(helper)
print(helper._device, *signatures, numba_internals.get_jit_options(kernel))
"""


def test_patch_of_numbas_simulator_sees_the_launch_configuration():
    environment = {**os.environ, "NUMBA_ENABLE_CUDASIM": "1"}
    result = subprocess.run(
        [sys.executable, "-c", PATCH_SCRIPT], env=environment, capture_output=True, text=True
    )
    assert result.stdout.splitlines() == [
        "((2, 1, 1), (3, 1, 1), 0, 16) (7,)",
        "forall 5",
        "True (int8,) -> int8 {'launch_bounds': 64}",
    ], result.stderr
