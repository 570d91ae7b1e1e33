"""The figures in the documentation equal what `tools/generate_figures.py` makes from benchmarks/results."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[2]
figures = SimpleNamespace(**runpy.run_path(str(ROOT / "tools" / "generate_figures.py")))


def test_committed_files_are_up_to_date():
    for path, expected in figures.generate_texts().items():
        assert path.read_text(encoding="utf-8") == expected, f"{path} is stale; run tools/generate_figures.py"
    assert figures.describe_chart() in figures.CHART.read_text(encoding="utf-8")


def test_every_table_and_its_source_appear_once():
    names = [match[2] for text in figures.generate_texts().values() for match in figures.BLOCK.finditer(text)]
    sources = [f"{path.stem}.source" for path in (ROOT / "benchmarks" / "results").glob("*.json")]
    assert sorted(names) == sorted([*figures.COLUMNS, *sources, "headline", "matmul.sweeps", "overview"])


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (0.995, "0.995"),
        (3.0, "3.00"),
        (99.96, "100"),
        (1510.4, "1510"),
        (2.3e-7, "2e-07"),
        (50, "50"),
        (None, ""),
    ],
)
def test_format_value(value, expected):
    assert figures.format_value(value) == expected
