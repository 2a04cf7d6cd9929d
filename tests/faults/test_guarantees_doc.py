"""The page of guarantees and the suite must not drift apart."""

import re
from pathlib import Path

SUITE = Path(__file__).parent
ROOT = SUITE.parent.parent


def test_the_page_names_every_fault_test_and_no_other():
    page = (ROOT / "docs/guarantees.md").read_text()
    defined = {
        f"{file.name}::{name}"
        for file in SUITE.glob("test_*.py")
        for name in re.findall(r"^async def (test_\w+)", file.read_text(), re.MULTILINE)
    }
    assert set(re.findall(r"`(test_\w+\.py::\w+)`", page)) == defined
    assert [path for path in re.findall(r"`(tests/[\w/.]+)`", page) if not (ROOT / path).exists()] == []
