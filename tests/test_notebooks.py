"""Every lesson runs and prints what it stores, and its exercise fails as given and passes when solved."""

import copy
import os
import re
import textwrap
from pathlib import Path

import pytest

import numba_hopper as nh

nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")

pytestmark = pytest.mark.manual
NOTEBOOK_DIRECTORY = Path(__file__).parents[1] / "notebooks"


def get_stdout(cell):
    return "".join(output.text for output in cell.get("outputs", ()) if output.get("name") == "stdout")


def get_result_text(cell):
    return [output.data["text/plain"] for output in cell.get("outputs", ()) if "data" in output]


@pytest.mark.parametrize("path", sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb")), ids=lambda path: path.stem)
def test_lesson(path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(nh.__file__).parents[1]), prepend=os.pathsep)
    stored = nbformat.read(path, as_version=4)
    if any("import torch" in cell.source for cell in stored.cells):
        pytest.importorskip("torch")
    lesson = copy.deepcopy(stored)
    assert any(re.search(r"diagnose\(.*nh\.errors\.\w+", cell.source, re.DOTALL) for cell in lesson.cells)

    exercise, check, solution = lesson.cells[-3:]
    answer = re.search(r"```python\n(.*)\n```", solution.source, re.DOTALL)[1]
    solved = re.sub(r"( *)# Your code here\.", lambda gap: textwrap.indent(answer, gap[1]), exercise.source)
    lesson.cells += [nbformat.v4.new_code_cell(solved), nbformat.v4.new_code_cell(check.source)]
    resources = {"metadata": {"path": NOTEBOOK_DIRECTORY}}
    nbclient.NotebookClient(lesson, timeout=300, resources=resources).execute()
    assert get_stdout(check).startswith("Not yet.")
    assert get_stdout(lesson.cells[-1]) == "Correct!\n"

    for cell, stored_cell in zip(lesson.cells, stored.cells, strict=False):
        if "timing" in cell.metadata.get("tags", ()) and nh.has_gpu():
            assert re.fullmatch(r"(.* us\n)+", get_stdout(cell))
            print(get_stdout(cell))  # `pytest -rP` shows the times
        elif "subprocess.run" not in cell.source:  # pytest's report has a duration, and depends on the GPU
            hint = f"run python tools/refresh_notebooks.py {path.name}"
            assert get_stdout(cell) == get_stdout(stored_cell), hint
            assert get_result_text(cell) == get_result_text(stored_cell), hint
