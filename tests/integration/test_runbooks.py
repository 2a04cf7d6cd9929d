"""The manual's runbooks, typed as they stand."""

import shlex

import httpx
import pytest

from orchestrator import App, Ids, Page, TerminalError
from tests.docs import blocks
from tests.engine import engine
from tests.processes import Processes


def refuse_the_key():
    httpx.Response(401, request=httpx.Request("POST", "https://vendor.test/")).raise_for_status()


def have_a_bug():
    raise TerminalError("no such field")


@pytest.mark.parametrize(("runbook", "fault"), [("An expired key", refuse_the_key), ("A bad deploy", have_a_bug)])
async def test_a_runbook_leaves_every_record_done_once(settings, tmp_path, runbook, fault):
    app, done, fixed = App(), [], False

    @app.job(source=Ids(), page_size=2)
    async def enrich_accounts(page: Page):
        if page.number > 1 and not fixed:
            fault()
        done.extend(page.records)

    async with engine(settings, app) as e:
        run = await e.run(enrich_accounts, ids=range(6))
        assert done == [0, 1]
        with Processes(settings, tmp_path) as processes:
            for line in blocks("docs/operations.md", runbook, "sh")[0].splitlines():
                if line.startswith("#"):
                    fixed = True
                else:
                    await processes.run(*shlex.split(line.replace("RUN", run.run_id), comments=True)[1:])
        [replay] = await e.client.runs(parent_id=run.run_id)
        assert (await e.client.wait(replay, timeout=60)).phase == "Completed"
        assert sorted(done) == list(range(6)) and await e.client.dead_letters() == []


async def test_the_runbook_for_a_stuck_run_says_why(settings, tmp_path):
    app = App()

    @app.job()
    async def tidy(page: Page): ...

    async with engine(settings, app) as e:
        run = await e.client.start(tidy, delay="1h")
        await e.client.pause_job("tidy")
        first = blocks("docs/operations.md", "A stuck run", "sh")[0].splitlines()[0]
        with Processes(settings, tmp_path) as processes:
            shown = await processes.run(*shlex.split(first.replace("RUN", run.run_id), comments=True)[1:])
        assert "The job tidy is paused" in shown.stdout and "Resume the job" in shown.stdout
