"""The tour in docs/cli.md, typed into a shell."""

import os
import sys
from pathlib import Path

from tests.docs import blocks
from tests.processes import Processes


async def test_the_tour(settings, tmp_path):
    (tmp_path / "jobs.py").write_text(*blocks("docs/cli.md", "A tour"))
    (script,) = blocks("docs/cli.md", "A tour", "sh")
    with Processes(settings, tmp_path, {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}) as cli:
        await cli.start("dev", "jobs:app", "--port", 0).logged("Worker ready")
        for line in script.splitlines():
            last = await cli.run(line, program=["sh", "-c"], code=3 if line.endswith("# exits 3") else 0)
    assert [(run["success"], run["failed"]) for run in last.json()] == [(10, 0), (990, 10)]
