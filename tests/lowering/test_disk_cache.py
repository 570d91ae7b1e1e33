"""A cached kernel is always the code that a new compile would give."""

import collections
import dataclasses
import enum
import functools
import importlib
import os
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numba
import numpy as np
import pytest
from numba import cuda

import numba_hopper as nh
from numba_hopper.isa.declarations import instruction
from numba_hopper.isa.forms import asm, result
from numba_hopper.isa.kinds import Value
from numba_hopper.isa.scalars import s32

pytestmark = [pytest.mark.compiler, pytest.mark.usefixtures("offline_target")]

SIGNATURE = (numba.int64[::1],)
OFFSET = 0
config = types.ModuleType("config")


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_HOPPER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "numba"))
    numba.config.reload_config()
    yield tmp_path / "cache"
    monkeypatch.undo()
    numba.config.reload_config()


def compile_cached(function, signature=SIGNATURE, **options):
    """Compile a new dispatcher. Return the 4-digit constants in its PTX, and whether it was a cache hit."""
    from numba_hopper.lowering import disk_cache

    kernel = cuda.jit(function, **options)
    disk_cache.enable(kernel)
    ptx = kernel.compile(signature).library.get_asm_str()
    return set(map(int, re.findall(r", (\d{4});", ptx))), bool(kernel.stats.cache_hits)


def call_helper(helper):
    def kernel(out):
        out[0] = helper() + nh.cluster.rank()

    return kernel


def set_global(value):
    globals()["OFFSET"] = value


@nh.device_function
def read_global():
    return OFFSET


@nh.device_function
def read_bias():
    return config.BIAS


@nh.device_function
def read_gain_and_bias():
    return config.GAIN * read_bias()


@nh.compile_time
def compute_from_global():
    return sum(OFFSET for _ in range(1))


@instruction("1.0")
def add_global(value: Annotated[Any, Value(s32)]) -> int:
    total = result("total", s32)
    return asm(f"add.s32 {total}, {value}, {OFFSET}", total, pure=True)


@dataclasses.dataclass(frozen=True)
class Settings:
    gain: int = dataclasses.field(repr=False)

    @property
    def offset(self):
        return OFFSET


class Holder(nh.Record):
    value: int

    @property
    def offset(self):
        return OFFSET


def vary_global(value):
    set_global(value)
    return read_global


def vary_module_attribute(value):
    config.GAIN, config.BIAS = 1, value
    return read_gain_and_bias


def vary_compile_time_global(value):
    set_global(value)
    return compute_from_global


def vary_instruction_global(value):
    set_global(value)
    return nh.device_function(lambda: add_global(1))


def vary_hidden_dataclass_field(value):
    settings = Settings(value)
    return nh.device_function(lambda: settings.gain)


def vary_dataclass_property(value):
    set_global(value)
    settings = Settings(0)
    return nh.device_function(lambda: settings.offset)


def vary_record_property(value):
    set_global(value)
    return nh.device_function(lambda: Holder(1).offset)


def vary_default_argument(value):
    return nh.device_function(lambda offset=value: offset)


def vary_container(value):
    table = {"sizes": [types.SimpleNamespace(size=value)], "tags": {"a", "b"}}
    return nh.compile_time(lambda: table["sizes"][0].size)


def vary_array(value):
    table = np.full(2000, 7)  # repr elides the middle
    table[1000] = value
    return nh.compile_time(lambda: int(table[1000]))


def vary_enum(value):
    class Size(enum.Enum):
        LARGE = value

    return nh.compile_time(lambda: Size.LARGE.value)


def vary_wrapped_function(value):
    @functools.wraps(np.size)
    def wrapper():
        return value

    return nh.compile_time(lambda: wrapper())


def vary_inline_ptx(value):
    add = nh.ptx.asm(f"add.s32 %0, %1, {value};", np.int32, (np.int32,))
    return nh.device_function(lambda: add(1))


def vary_plain_device_function(value):
    return cuda.jit(device=True)(lambda: value)


def vary_source(value):
    namespace = {"__name__": "generated"}
    exec(f"def helper():\n    return {value}", namespace)
    return nh.device_function(namespace["helper"])


@pytest.mark.parametrize("make_helper", [value for name, value in globals().items() if name[:5] == "vary_"])
def test_a_changed_value_is_a_miss_and_an_unchanged_one_a_hit(make_helper):
    outcomes = [compile_cached(call_helper(make_helper(value))) for value in (1111, 2222, 1111, 2222)]
    assert outcomes == [({1111}, False), ({2222}, False), ({1111}, True), ({2222}, True)]


def test_a_plain_helper_compiled_before_a_global_changed_is_not_stored():
    def get_offset():
        return OFFSET

    helper = cuda.jit(device=True)(get_offset)
    set_global(1111)
    nh.compile_for(call_helper(helper), SIGNATURE)
    assert compile_cached(call_helper(helper)) == ({1111}, False)
    assert compile_cached(call_helper(helper)) == ({1111}, True)
    set_global(2222)
    assert compile_cached(call_helper(helper)) == ({1111}, False)  # Numba reuses the helper's overload
    assert compile_cached(call_helper(cuda.jit(device=True)(get_offset))) == ({2222}, False)


def read_environment():
    return int(os.environ["TEST_OFFSET"])


def read_file():
    with open(config.PATH) as file:
        return int(file.read())


def import_environment():
    from os import environ

    return int(environ["TEST_OFFSET"])


@pytest.mark.parametrize(
    "function",
    [
        read_environment,
        read_file,
        import_environment,
        lambda: int(np.loadtxt(config.PATH)),
        lambda: vars(config)["OFFSET"],
    ],
)
def test_a_kernel_that_reads_external_state_is_not_cached(function, cache_directory, tmp_path, monkeypatch):
    config.PATH = str(tmp_path / "offset")
    for value in (1111, 2222):
        config.OFFSET = value
        monkeypatch.setenv("TEST_OFFSET", str(value))
        Path(config.PATH).write_text(str(value))
        assert compile_cached(call_helper(nh.compile_time(function))) == ({value}, False)
    assert not cache_directory.exists()


def test_a_kernel_that_calls_an_overload_is_not_cached(cache_directory):
    from numba.cuda.extending import overload

    def helper():
        raise NotImplementedError

    overload(helper, target="cuda")(lambda: lambda: 1111)
    assert compile_cached(call_helper(helper)) == ({1111}, False)
    assert not cache_directory.exists()


def test_overloads_of_methods_and_numpy_functions_are_part_of_the_key(monkeypatch):
    from numba.cuda.extending import overload, overload_method

    from numba_hopper.lowering.fingerprint import fingerprint_extensions

    offsets = [1111]

    @overload_method(cuda.types.Array, "get_test_offset", target="cuda")
    def overload_get_test_offset(array):
        offset = offsets[0]
        return lambda array: offset

    def kernel(out):
        out[0] = out.get_test_offset() + nh.cluster.rank()

    assert [compile_cached(kernel) for _ in range(2)] == [({1111}, False), ({1111}, True)]
    with monkeypatch.context() as patch:
        patch.setattr(overload_get_test_offset.__closure__[0], "cell_contents", [2222])
        assert [compile_cached(kernel)[1] for _ in range(2)] == [False, False]
    before = fingerprint_extensions()
    overload(np.packbits, target="cuda")(lambda array: None)
    assert fingerprint_extensions() != before


def test_a_value_that_changes_during_the_compile_is_not_stored(cache_directory):
    values = []

    @nh.compile_time
    def append_value():
        values.append(1111)
        return values[0]

    compile_cached(call_helper(append_value))
    assert not cache_directory.exists()


def test_an_unrelated_global_with_an_attributes_name_does_not_prevent_caching(monkeypatch):
    monkeypatch.setitem(globals(), "x", object())

    def kernel(out):
        out[cuda.threadIdx.x] = 1111

    assert [compile_cached(kernel)[1] for _ in range(2)] == [False, True]


class Pair(NamedTuple):
    first: int
    second: int


def test_options_settings_and_field_order_are_part_of_the_key(monkeypatch):
    def kernel(out, pair):
        out[0] = pair.first

    def is_hit(pair_class=Pair, **options):
        return compile_cached(kernel, (*SIGNATURE, numba.typeof(pair_class(1, 2))), **options)[1]

    assert [is_hit(), is_hit()] == [False, True]
    assert not is_hit(collections.namedtuple("Pair", "second first"))
    assert not is_hit(fastmath=True)
    monkeypatch.setenv("NUMBA_HOPPER_DEBUG", "1")
    assert not is_hit()
    monkeypatch.setenv("NUMBA_BOUNDSCHECK", "0")
    assert [is_hit(), is_hit()] == [False, True]


def test_cache_true_keys_on_the_imported_helper_and_not_on_its_file(tmp_path, monkeypatch):
    path = tmp_path / "edited_helper.py"
    source = "import numba_hopper as nh\n@nh.device_function\ndef get_value():\n    return {}\n"
    path.write_text(source.format(1111))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    helper = importlib.import_module("edited_helper")
    path.write_text(source.format(2222))
    assert compile_cached(call_helper(helper.get_value), cache=True) == ({1111}, False)
    assert compile_cached(call_helper(helper.get_value), cache=True) == ({1111}, True)
    importlib.reload(helper)
    assert compile_cached(call_helper(helper.get_value), cache=True) == ({2222}, False)
    assert {file.suffix for file in (tmp_path / "numba").rglob("*.*")} == {".kernel"}


def test_a_cached_kernel_keeps_its_launch_checks():
    def kernel(out):
        nh.cluster.dims(2)

    for expected_hit_count in (0, 1):
        dispatcher = cuda.jit(kernel, cache=True)
        assert dispatcher.compile(SIGNATURE).resolve_cluster(None) == (2, 1, 1)
        assert len(dispatcher.stats.cache_hits) == expected_hit_count


def test_a_kernel_that_does_not_use_the_library_keeps_numbas_cache(tmp_path):
    def kernel(out):
        out[0] = 1111

    assert [compile_cached(kernel, cache=True)[1] for _ in range(2)] == [False, True]
    assert {file.suffix for file in (tmp_path / "numba").rglob("*.*")} == {".nbi", ".nbc"}


def test_a_corrupt_or_unloadable_entry_is_a_miss_and_is_replaced(cache_directory):
    from numba_hopper.lowering import cache_files

    kernel = call_helper(vary_default_argument(1111))
    compile_cached(kernel)
    (path,) = cache_directory.iterdir()
    path.write_bytes(path.read_bytes().replace(b"1111", b"2222"))
    assert compile_cached(kernel) == ({1111}, False)
    cache_files.write_entry(cache_directory, path.stem, b"not a pickle")
    assert [compile_cached(kernel) for _ in range(2)] == [({1111}, False), ({1111}, True)]


def test_the_source_digest_is_withheld_after_the_library_is_edited(tmp_path):
    shutil.copy(Path(nh.__file__).with_name("_sources.py"), tmp_path)
    script = (
        "import _sources; print(_sources.get_source_digest());"
        "open('module.py', 'a').write('#'); print(_sources.get_source_digest())"
    )
    (tmp_path / "module.py").touch()
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split()
        for _ in range(2)
    )
    assert first[1] == second[1] == "None"
    assert len({first[0], second[0], "None"}) == 3


def test_every_shipped_kernel_is_cacheable(monkeypatch):
    from numba_hopper.lowering import disk_cache

    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")
    cases = importlib.import_module("codegen_cases")
    monkeypatch.setattr(cuda, "is_available", lambda: False)
    monkeypatch.setattr(
        nh,
        "compile_for",
        lambda kernel, argument_types, arch: types.SimpleNamespace(
            ptx=disk_cache.compute_key(kernel, tuple(argument_types))
        ),
    )
    names = [name for name in cases.CASES if not name.startswith("examples/")]
    keys = [key for name in names if name.startswith("gemm/") for _, key in cases.compile_case(name)]
    assert len(set(keys)) >= 20
    assert all(cases.compile_case(name) for name in names)
