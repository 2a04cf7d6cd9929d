"""Our public names, as a user's strict type checker sees them."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests import docs


@pytest.mark.timeout(600)
def test_a_typed_program_and_the_references_examples_pass_strict_mypy(tmp_path):
    (tmp_path / "reference.py").write_text("\n\n".join(docs.blocks("docs/jobs.md")))
    files = [Path(__file__).with_name("typed_program.py"), tmp_path / "reference.py"]
    # Errors inside an installed package are not shown to its users.
    options = ["--strict", "--follow-imports=silent", "--cache-dir=.mypy_cache/users"]
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", *options, *files], cwd=docs.ROOT, capture_output=True, text=True
    )
    assert checked.returncode == 0, checked.stdout + checked.stderr
