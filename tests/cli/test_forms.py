import runpy
from pathlib import Path

import pytest

from numba_hopper.cli import forms
from numba_hopper.cli.main import main


def test_forms_lists_each_opcode_once_with_its_targets():
    listed = [line.split() for line in forms.format_opcodes()]
    targets = {opcode: names for opcode, *names in listed}
    assert len(targets) == len(listed)
    assert targets["wgmma.fence.sync.aligned"] == ["sm_90a"]
    assert targets["elect.sync"][:2] == targets["mapa.u64"][:2] == ["sm_90a", "sm_100a"]


def test_forms_of_one_function_include_their_coverage(capsys):
    main(["forms", "ptx.tcgen05_shift"])
    assert capsys.readouterr().out.splitlines()[:3] == [
        "ptx.tcgen05_shift(u32)",
        "    tcgen05.shift.cta_group::1.down [taddr];",
        "    PTX ISA 8.6; sm_100a sm_103a sm_107a sm_110a; only assembled",
    ]
    with pytest.raises(SystemExit, match="try mma_sync"):
        main(["forms", "mma_snyc"])


def test_the_reference_is_current():
    root = Path(__file__).parents[2]
    expected = runpy.run_path(str(root / "tools" / "generate_reference.py"))["generate_pages"]()
    written = {page.name: page.read_text() for page in (root / "docs" / "reference").iterdir()}
    stale = sorted({name for name, _ in written.items() ^ expected.items()})
    assert not stale, "run python tools/generate_reference.py docs/reference"
