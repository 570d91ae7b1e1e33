"""Every declared form assembles: all of them as text, and a covering sample through real kernels."""

import functools
import itertools
import os
import re
from pathlib import Path

import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper.cli.instruction_index import (
    format_argument,
    format_dtype,
    get_examples,
    get_instructions,
    get_target_names,
    select_covering_examples,
)
from numba_hopper.isa.declarations import instruction
from numba_hopper.isa.forms import HOLE, asm
from numba_hopper.isa.kinds import TensorMap
from numba_hopper.isa.scalars import NUMBERS, PTX_NAMES, f32, f64, pred
from numba_hopper.isa.targets import KNOWN_ARCHS, Arch
from numba_hopper.layout.tensor_maps import MapLayout

pytestmark = pytest.mark.compiler

FAMILIES = {
    module.rpartition(".")[2]: list(members)
    for module, members in itertools.groupby(get_instructions(), lambda each: each.__module__)
}
CALLS_PER_KERNEL = 40
REGISTERS = {"p": "pred", "f": "f32", "d": "f64", "h": "b16", "r": "b32", "l": "b64"}

START = ["nh.cluster.dims(2)", "pool = cuda.shared.array(4096, np.uint8, alignment=1024)"]
SPACES = {
    "global": "ptx.ptr(memory)",
    "shared": "ptx.ptr(pool)",
    "remote": "ptx.mapa(pool, 1)",
    "local": "ptx.ptr(nh.registers(256, {dtype}))",
    "generic": "(ptx.ptr(memory) if memory[0] else ptx.ptr(pool))",
}
VARIABLES = {"pred": "memory[0] > 0"}
for each in NUMBERS:
    name, dtype = PTX_NAMES[each], format_dtype(each)
    VARIABLES[name] = f"ptx.ld(ptx.ptr(memory).view({dtype}))"
    VARIABLES |= {
        f"{space}_{name}": f"{at.format(dtype=dtype)}.view({dtype})" for space, at in SPACES.items()
    }
MAPS = {format_argument(each): each for im2col in (False, True) for each in TensorMap(im2col).examples({})}


def statements(example):
    """The call, and stores that keep its results alive."""
    form = example.form
    if form.returns is None or form.retry:
        return [example.call]
    first = "[0]" * (isinstance(form.returns, tuple) + bool(form.results[0].count))
    dtype = form.results[0].dtype
    sink = f"ptx.ptr(memory).view({'np.uint8' if dtype == pred else format_dtype(dtype)})"
    return [f"ptx.st({sink}, {example.call}{first})"]


def compile_calls(batch, arch):
    from numba_hopper.lowering.types import TensorMapType

    body = [line for example in batch for line in statements(example)]
    used = set(re.findall(r'(?<!["\w:.])\w+', " ".join(body)))
    maps = {name: TensorMapType(MapLayout(**vars(value))) for name, value in MAPS.items() if name in used}
    prelude = [f"{name} = {source}" for name, source in VARIABLES.items() if name in used]
    lines = [f"def kernel({', '.join(['memory', *maps])}):", *START, *prelude, *body]

    scope = {"np": np, "nh": nh, "ptx": nh.ptx, "cuda": cuda}
    exec("\n    ".join(lines), scope)
    return nh.compile_for(scope["kernel"], (np.zeros(1, np.uint8), *maps.values()), arch)


def get_batch_key(example):
    """A kernel has one target, and its tcgen05 instructions share a `cta_group`."""
    return get_target_names(example.form.targets)[0], "cta_group::2" in example.form.opcode


@functools.cache
def get_installed_isa():
    return re.findall(r"\.version (\S+)", compile_calls([], "sm_90a").ptx)[0]


def has_target(arch):
    from numba_hopper.lowering import numba_internals, verifier

    return numba_internals.has_target(verifier.get_compute_capability(Arch.parse(arch)))


def is_installed(form):
    """Whether the installed CUDA has the PTX version of `form`, and its first target."""
    return float(form.isa) <= float(get_installed_isa()) and has_target(get_target_names(form.targets)[0])


def assert_kernels_assemble(chosen):
    chosen = [example for example in chosen if is_installed(example.form)]
    for (arch, _), group in itertools.groupby(sorted(chosen, key=get_batch_key), get_batch_key):
        while batch := list(itertools.islice(group, CALLS_PER_KERNEL)):
            words = set(re.findall(r"[\w.:]+", compile_calls(batch, arch).ptx))
            assert not [example.call for example in batch if example.form.opcode not in words]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_qualifier_and_argument_assembles_in_a_kernel(family):
    assert all(map(get_examples, FAMILIES[family]))
    assert_kernels_assemble(
        [one for each in FAMILIES[family] for one in select_covering_examples(get_examples(each))]
    )


def get_register_prefix(operand):
    carrier = operand.register_dtype
    named = {pred: "%p", f32: "%f", f64: "%d"}
    return named.get(carrier) or {4: "%r", 8: "%l"}.get(carrier.itemsize, "%h")


def format_form(form):
    operands = {operand.name: operand for operand in (*form.inputs.values(), *form.results)}
    text = f"{{{form.statements}}}"
    indices = {"reduced": "128"}  # ptxas needs the two outputs of tcgen05.ld.red to differ
    return HOLE.sub(lambda hole: get_register_prefix(operands[hole[1]]) + indices.get(hole[1], hole[2]), text)


@pytest.mark.parametrize("arch", [str(arch) for arch in KNOWN_ARCHS])
def test_ptxas_accepts_every_form_on_each_of_its_targets(arch):
    """The forms follow a `ret`, so ptxas checks them without generating code."""
    from cuda.core import Program, ProgramOptions

    if not has_target(arch):
        pytest.skip(f"the installed CUDA has no {arch}")
    forms = [one.form for each in get_instructions() for one in get_examples(each)]
    forms = [form for form in forms if arch in get_target_names(form.targets) and is_installed(form)]
    registers = "".join(f".reg .{kind} %{name}<129>;" for name, kind in REGISTERS.items())
    lines = [f".version {get_installed_isa()}", f".target {arch}", ".address_size 64"]
    for paired, group in itertools.groupby(
        sorted(forms, key=lambda form: "cta_group::2" in form.opcode),
        lambda form: "cta_group::2" in form.opcode,
    ):
        lines += [f".entry kernel{paired:d}() {{ {registers} ret;", *map(format_form, group), "}"]
    try:
        Program("\n".join(lines), "ptx", ProgramOptions(arch=arch)).compile("cubin")
    except Exception as failure:
        errors = re.findall(r"line (\d+); (?:error|fatal)\s*: (.*)", str(failure))
        formatted = {reason: lines[int(number) - 1][:200] for number, reason in errors}
        pytest.fail(
            "\n".join(f"{reason}: {line}" for reason, line in formatted.items()) or str(failure),
            pytrace=False,
        )


def test_a_form_on_a_target_that_lacks_it_is_rejected():
    by_target_set = {}
    for each in get_instructions():
        for example in get_examples(each):
            by_target_set.setdefault((each.__module__, example.form.targets), example)
    for example in by_target_set.values():
        missing = [
            str(arch) for arch in KNOWN_ARCHS if str(arch) not in get_target_names(example.form.targets)
        ]
        for arch in missing[:1]:
            with pytest.raises(
                nh.errors.CompileError,
                match=f"{example.instruction.title}{example.form.condition} needs .* is {arch}",
            ):
                compile_calls([example], arch)


def test_a_form_or_a_target_that_the_installed_cuda_lacks_is_rejected():
    @instruction("99.0")
    def from_the_future() -> None:
        return asm("future")

    with pytest.raises(nh.errors.TargetError, match=f"PTX 99.0 .* installed CUDA has {get_installed_isa()}"):
        nh.compile_for(lambda: from_the_future(), ())
    with pytest.raises(nh.errors.CompileError, match="installed CUDA has no target sm_109a"):
        nh.compile_for(lambda: None, (), "sm_109a")


def strip_default_qualifiers(opcode):
    """An opcode as a set of qualifiers, less those that PTX assumes."""
    words = set(opcode.split("."))
    assumed = {
        "mbarrier": {"release", "acquire", "cta", "shared", "shared::cta"},
        "barrier": {"release", "acquire"},
    }
    return frozenset(words - assumed.get(opcode.partition(".")[0], set()))


def assert_reachable(opcodes):
    known = {}
    for each in get_instructions():
        for example in get_examples(each):
            known.setdefault(strip_default_qualifiers(example.form.opcode), example)
    assert not [opcode for opcode in opcodes if strip_default_qualifiers(opcode) not in known]
    return [known[key] for key in dict.fromkeys(map(strip_default_qualifiers, opcodes))]


def test_every_asynchronous_cluster_and_tensor_opcode_of_libcudacxx_is_declared():
    from cuda.pathfinder import find_nvidia_header_directory

    headers = Path(find_nvidia_header_directory("cccl") or "", "cuda/__ptx/instructions/generated")
    if not headers.is_dir():
        pytest.skip("needs the libcu++ headers")
    families = r"barrier|clusterlaunchcontrol|cp|fence|getctarank|mbarrier|multimem|red"
    families += r"|st\.(?:async|bulk)|tcgen05|tensormap"
    source = re.sub(r'"\s+"|//.*', "", "".join(header.read_text() for header in headers.iterdir()))
    source = re.sub(r"(?s)#if __cccl_ptx_isa >= (88|9\d)0.*?\n#endif", "", source)  # what came after PTX 8.7
    opcodes = set(re.findall(rf'(?:"|\\t) ?((?:{families})\.[\w.:]+)', source))
    assert len(opcodes) > 400
    assert_reachable(opcodes)


@pytest.mark.skipif("NUMBA_HOPPER_OPCODES" not in os.environ, reason="takes a file of opcodes, one per line")
def test_listed_opcodes_assemble_in_kernels():
    assert_kernels_assemble(assert_reachable(Path(os.environ["NUMBA_HOPPER_OPCODES"]).read_text().split()))
