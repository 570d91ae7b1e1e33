"""Every entry of the porting guide compiles, in the kernel that the guide shows."""

import re
from pathlib import Path

import pytest

import numba_hopper as nh

GUIDE = (Path(__file__).parents[1] / "docs" / "porting.md").read_text()
KERNEL_TEMPLATE = re.search(r"```python\n(.*?)    \.\.\.\n```", GUIDE, re.DOTALL)[1]
TABLES = dict(re.findall(r"^## (.*)\n[^|#]*((?:\|.*\n)+)", GUIDE, re.MULTILINE))


@pytest.mark.compiler
@pytest.mark.parametrize("table", TABLES)
def test_entries_compile(table):
    rows = [row.split("|")[2:4] for row in TABLES[table].splitlines()[2:]]
    entries = [(re.fullmatch(r" `(.*)` ", code)[1], note) for code, note in rows]
    host_statements = [code for code, note in entries if "on the host" in note]
    for arch in ("sm_90a", "sm_100a"):
        statements = [code for code, note in entries if ("Blackwell" in note) == (arch == "sm_100a")]
        namespace = {}
        exec(
            KERNEL_TEMPLATE
            + "".join(f"    {code}\n" for code in statements if code not in host_statements)
            + "\n".join(host_statements),
            namespace,
        )
        assert nh.compile_for(namespace["kernel"], (namespace["x"], namespace["x_map"]), arch).registers
