"""The manual's table of errors is the catalogue. Run this module to write it again."""

import re

import pytest

from gpu.errors import Code
from tests.harness import ROOT

pytestmark = pytest.mark.host

PAGE = ROOT / "docs" / "errors.md"
TABLE = re.compile(r"^\| Code \| Status \|.*\n(?:\|.*\n)*", re.MULTILINE)


def table():
    rows = [("Code", "Status", "Stage", "Means", "Do", "Extra members"), ("---",) * 6]
    for code in Code:
        entry = code.value
        aliases = f" ({', '.join(entry.aliases)})" if entry.aliases else ""
        members = ", ".join(f"`{member}`" for member in entry.members)
        hint = entry.hint.replace("__launch_bounds__", "`__launch_bounds__`")
        rows.append(
            (f"`{code.name}`{aliases}", entry.status, entry.stage, entry.title, hint, members)
        )
    return "".join(f"| {' | '.join(str(cell or '') for cell in row)} |\n" for row in rows)


def test_the_manual_lists_the_catalogue():
    assert TABLE.search(PAGE.read_text())[0] == table()


def test_no_two_codes_collapse_into_one():
    assert len(Code) == len(Code.__members__)


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(lambda _: table(), PAGE.read_text()))
