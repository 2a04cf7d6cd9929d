"""The test kit's engine and its pytest plugin."""

import asyncio
import sys
from datetime import UTC, datetime

import pytest

from orchestrator import App, InvalidInput, JobStatus, Page, RetryableError, Settings
from orchestrator.testing import open_engine
from tests import docs
from tests.processes import Processes

NEW_YEAR = datetime(2030, 1, 1, tzinfo=UTC)


async def test_the_docs_examples_pass_in_a_new_project_on_a_private_database(tmp_path):
    blocks = docs.blocks("docs/testing.md")
    (enabling,) = [block for block in blocks if block.startswith("pytest_plugins")]
    (tmp_path / "conftest.py").write_text(enabling)
    (tmp_path / "test_docs.py").write_text("\n\n".join(block for block in blocks if block != enabling))
    (tmp_path / "test_a_light_plugin.py").write_text(
        "import sys\nloaded = set(sys.modules)\n"
        "def test_nothing_heavy_is_loaded():\n    assert not {'asyncpg', 'pydantic', 'aiokafka'} & loaded\n"
    )
    production = Settings(database_url="postgresql:///must-not-be-used?host=" + str(tmp_path), namespace="production")
    with Processes(production, tmp_path) as processes:
        done = await processes.run("-q", "--asyncio-mode=auto", program=(sys.executable, "-m", "pytest"))
    assert "6 passed" in done.stdout


async def test_settle_follows_chains_and_subscribers_through_their_backoffs(database_url):
    app, heard = App(), []

    @app.job()
    async def count_down(page: Page):
        if page.params["n"]:
            page.start(count_down, {"n": page.params["n"] - 1}, delay="1 day")

    @app.subscriber(phases={"Completed"})
    async def listen(status: JobStatus):
        heard.append(status.run_id)
        if len(heard) == 3:
            raise RetryableError("not now", after="5m")

    async with open_engine(app, database_url=database_url, now=NEW_YEAR) as engine:
        first = await engine.run(count_down, {"n": 2})
        assert (await engine.clock.now()).day == 1
        await engine.settle()
        runs = [run.run_id for run in await engine.client.runs()][::-1]
        assert heard == [*runs, runs[-1]] and len(runs) == 3
        assert (await engine.clock.now()).day == 3
        assert [status.phase for status in await engine.statuses(first)] == ["Started", "Progress", "Completed"]


async def test_advance_stops_at_every_slot_and_a_jump_of_the_clock_does_not(database_url):
    app, slots = App(), []

    @app.job()
    async def tick(page: Page):
        if page.attempt == 1:
            raise RetryableError("not now", after="10m")
        slots.append(page.scheduled_for.hour)

    schedules = {"hourly": {"job": "tick", "cron": "0 * * * *"}}
    async with open_engine(app, database_url=database_url, schedules=schedules, now=NEW_YEAR) as engine:
        await engine.advance("3h5m")
        assert slots == [1, 2]
        await engine.advance("10m")
        assert slots == [1, 2, 3]
        await engine.clock.advance("5h")
        await engine.settle()
        assert slots == [1, 2, 3, 8]


async def test_mistakes_and_endless_waits_are_explained(database_url):
    app = App()

    @app.job()
    async def hang(page: Page):
        await asyncio.Event().wait()

    with pytest.raises(InvalidInput, match=r"The schedule 'typo' cannot run\..*hnag"):
        async with open_engine(app, database_url=database_url, schedules={"typo": {"job": "hnag", "every": "1h"}}):
            pass
    async with open_engine(app, database_url=database_url, shutdown_grace=0) as engine:
        engine.timeout = 0.2
        with pytest.raises(TimeoutError, match=r"The run of hang has not ended \(Started"):
            await engine.run(hang)
        with pytest.raises(TimeoutError, match="still work for the job hang"):
            await engine.settle()
