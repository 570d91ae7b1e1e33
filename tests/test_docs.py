"""The manual's Python runs, and the output that it quotes is the real output.

The `python` blocks of a page form one script, `example.py`. A `text` block that directly follows a `python`
block is that block's output, apart from line wrapping.
"""

import re
import runpy
from pathlib import Path

import pytest

import numba_hopper as nh
from numba_hopper.runtime import backends

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
    if EXAMPLE.search(page.read_text())
]
OPTIONAL_PACKAGES = {"import torch": "torch", "distributed": "distributed", "nh.pictures": "matplotlib"}
BLOCK_SEPARATOR = "\f"


def normalize_whitespace(text):
    return " ".join(text.split())


@pytest.mark.manual
@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_page(page, tmp_path, monkeypatch, capsys):
    blocks, quoted_outputs = zip(*EXAMPLE.findall(page.read_text()), strict=True)
    code = f"print({BLOCK_SEPARATOR!r})\n".join(blocks)
    assert not re.search(r"^\s*except\b", code, re.MULTILINE), "show an error with pytest.raises"
    if "compile_for" in code and (problem := backends.find_compiler_problem()):
        pytest.skip(problem)
    for name, package in OPTIONAL_PACKAGES.items():
        if name in code:
            pytest.importorskip(package)

    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "example.py").write_text(code)
    namespace = runpy.run_path(str(script), run_name="__main__")
    outputs = capsys.readouterr().out.replace(str(script), script.name).split(BLOCK_SEPARATOR)
    for output, quoted_output in zip(outputs, quoted_outputs, strict=True):
        if quoted_output:
            assert normalize_whitespace(output) == normalize_whitespace(quoted_output), output
    for name, function in namespace.items():
        if name.startswith("test_"):
            function(run=nh.simulate)


def test_every_public_name_is_in_the_api_reference():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/api/*.md"))
    documented = set(re.findall(r"^::: numba_hopper\.(\w+)$", pages, re.MULTILINE))
    described_in_prose = {"ptx", "bfloat16", "float8_e4m3fn", "float8_e5m2"}
    assert {*nh.__all__, "pictures"} - documented == described_in_prose
