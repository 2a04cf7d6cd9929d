"""`orchestrator watch`."""

import json
from dataclasses import replace
from signal import SIGINT

from orchestrator.bus.base import STATUS
from orchestrator.settings import Settings
from tests.processes import Processes
from tests.subscribing import new_run, stage, status

APP = """
from orchestrator import App
app = App()

@app.job()
async def hello(page): ...

@app.subscriber(phases="Completed")
async def announce(status):
    print("heard of", status.command_id)
"""


async def test_on_kafka_it_filters_and_needs_no_database(kafka_settings, tmp_path):
    run, old = new_run(), status(new_run(), job="import")
    async with stage(kafka_settings) as s:
        await s.publish(old, status(run, 1, "Started", command_id="crm-42"))
        with Processes(replace(kafka_settings, database_url=None), tmp_path) as processes:
            by_job = processes.start("watch", "--job", "import", "--json")
            history = processes.start("watch", "--job", "import", "--json", "--from-beginning")
            by_run = processes.start("watch", "--run", run)
            await by_job.logged("Watching")
            new = status(new_run(), job="import")
            await s.bus.publish(STATUS, [(run.encode(), b"garbage", [])])
            await s.publish(status(run, 2, "Failed", total=1200, success=1000, failed=2, message="no\n\x1b[2Jway"), new)
            assert await by_run.wait() == 0
            for process in (by_job, history):
                await process.logged(new.id)
                await process.logged(old.id if process is history else "")
                assert await process.stop(SIGINT) == 0
    assert [json.loads(line) for line in by_job.stdout.splitlines()] == [new.model_dump(mode="json")]
    assert {json.loads(line)["id"] for line in history.stdout.splitlines()} == {old.id, new.id}
    started, failed = by_run.stdout.splitlines()
    assert f"{run}  enrich  Started" in started
    assert failed.endswith("Failed      1,002/1,200, 2 failed  no \ufffd[2Jway")
    assert "Skipped offset" in by_run.stderr


async def test_it_follows_a_dev_in_the_same_folder_which_runs_the_subscribers(tmp_path):
    (tmp_path / "jobs.py").write_text(APP)
    with Processes(Settings(), tmp_path) as processes:
        dev = processes.start("dev", "jobs:app", "--port", 0)
        try:
            await dev.logged("announce is running")
            watch = processes.start("watch", "--run", "first", "--json")
            await processes.run("start", "hello", "--id", "first")
            assert await watch.wait() == 0
            await dev.logged("heard of first")
        finally:
            await dev.stop()  # Cleanly, so that its private PostgreSQL stops too.
    assert [json.loads(line)["phase"] for line in watch.stdout.splitlines()] == ["Started", "Progress", "Completed"]
