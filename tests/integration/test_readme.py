"""The README's first job, as a new user would run it."""

import os
import re
import sys
from pathlib import Path

from orchestrator import Settings
from tests.docs import ROOT, blocks
from tests.processes import Processes

SECTION = "A first job"
PATH = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
SHELL = ("bash", "-ec")


def save_jobs(folder):
    (folder / "jobs.py").write_text(blocks("README.md", SECTION)[0])
    return blocks("README.md", SECTION, "sh")


async def test_in_one_process(tmp_path):
    dev, commands, _ = save_jobs(tmp_path)
    with Processes(Settings(), tmp_path, PATH) as processes:
        services = processes.start(f"exec {dev}", program=SHELL)
        await services.logged("Worker ready")
        assert re.search(r"fill_domains +completed +10,000", (await processes.run(commands, program=SHELL)).stdout)
        assert await services.stop() == 0


async def test_from_another_language(kafka_settings, tmp_path):
    *_, kcat = save_jobs(tmp_path)
    with Processes(kafka_settings, tmp_path, PATH) as processes:
        await processes.run("migrate")
        processes.start("core")
        processes.start("worker", "jobs:app")
        await processes.run("start", "make_accounts", "--wait")
        script = kcat.replace("-t orchestrator.", f"-u -t {kafka_settings.namespace}.")
        await processes.start(script, program=SHELL).logged(r'"crm-42","phase":"Completed".*"success":10000')


def test_every_link_in_the_docs_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
