"""Pausing, cancelling, delaying, chaining and taking turns."""

import asyncio
import contextlib
import random
from dataclasses import replace

import pytest

from orchestrator import App, Conflict, Ids, Page, RetryableError
from orchestrator.store.workers import end_lapsed_workers
from tests.engine import QUICK, engine
from tests.http_errors import http_error
from tests.waiting import until


def gated_app():
    """Its job's first page waits for `go`."""
    app, began, go = App(), asyncio.Event(), asyncio.Event()

    @app.job(source=Ids(), page_size=2)
    async def gated(page: Page):
        began.set()
        await go.wait()
        page.insert("done", [{"id": id} for id in page.records])

    return app, began, go


async def lane_states(e):
    return [row[0] for row in await e.runtime.database.fetch("SELECT state FROM ns.lanes ORDER BY run_id, lane")]


@pytest.mark.parametrize("whole_job", [False, True])
async def test_a_paused_page_commits_and_the_next_waits(settings, whole_job):
    app, began, go = gated_app()
    async with engine(settings, app) as e:
        await e.sql("CREATE TABLE done (id int)")
        run = await e.client.start("gated", ids=range(6))
        await began.wait()
        await (e.client.pause_job("gated") if whole_job else e.client.pause(run))
        go.set()
        await until(lambda: not e.runtime.health.parts[0].holds)
        assert ((await e.client.get(run)).success, await lane_states(e)) == (2, ["ready"])
        await (e.client.resume_job("gated") if whole_job else e.client.resume(run))
        assert (await e.client.wait(run)).success == 6
        middle = ["Progress"] if whole_job else ["Paused", "Progress", "Resumed"]
        assert [s["phase"] for s in await e.statuses(run)] == ["Started", *middle, "Progress", "Progress", "Completed"]


async def test_a_cancelled_page_rolls_back_and_final_is_final(settings):
    app, began, go = gated_app()
    async with engine(settings, app) as e:
        await e.sql("CREATE TABLE done (id int)")
        run = await e.client.start("gated", ids=range(6))
        await began.wait()
        cancelled = await e.client.cancel(run)
        go.set()
        await until(lambda: not e.runtime.health.parts[0].holds)
        assert (await e.client.cancel(run), await e.sql("SELECT * FROM done")) == (cancelled, [])
        with pytest.raises(Conflict, match="has ended as cancelled"):
            await e.client.resume(run)
        assert (await e.client.wait(await e.client.replay(run))).success == 6


async def test_a_cancelled_page_stops_making_paid_calls(settings):
    app, stopped = App(), asyncio.Event()

    @app.job(source=Ids())
    async def slow(page: Page):
        try:
            await e.client.cancel(page.run_id)
            await asyncio.Event().wait()
        finally:
            stopped.set()

    async with engine(settings, app) as e:
        await e.client.start(slow, ids=[1])
        await asyncio.wait_for(stopped.wait(), 30)


@pytest.mark.parametrize("seed", range(3))
async def test_every_race_with_a_commit_ends_in_one_truthful_state(settings, seed):
    app, chance = App(), random.Random(seed)

    @app.job(source=Ids(), page_size=3, lanes=3)
    async def work(page: Page):
        page.insert("done", [{"id": id, "run": page.run_id} for id in page.records])

    async def meddle(e):
        run = await e.client.start(work, ids=range(45))
        for _ in range(6):
            with contextlib.suppress(Conflict):
                await chance.choice([e.client.pause, e.client.resume] * 5 + [e.client.cancel])(run)
        with contextlib.suppress(Conflict):
            await e.client.resume(run)
        return await e.client.wait(run, timeout=60)

    async with engine(settings, app, workers=2, concurrency=4) as e:
        await e.sql("CREATE TABLE done (id int, run text)")
        for run in await asyncio.gather(*(meddle(e) for _ in range(8))):
            counts = await e.sql("SELECT count(*), count(DISTINCT id) FROM done WHERE run = $1", run.run_id)
            assert counts == [(run.success, run.success)]
            assert run.phase == "Cancelled" or (run.phase, run.success) == ("Completed", 45)
            statuses = await e.statuses(run)
            assert [s["sequence"] for s in statuses] == list(range(1, run.sequence + 1))
            assert (statuses[-1]["phase"], statuses[-1]["success"]) == (run.phase, run.success)


async def test_a_later_start_and_a_uniqueness_key(settings):
    app, _, go = gated_app()
    go.set()
    async with engine(settings, app) as e:
        await e.sql("CREATE TABLE done (id int)")
        later = await e.client.start("gated", ids=[1], delay="1h", unique_key="k")
        twins = await asyncio.gather(*(e.client.start("gated", ids=[2], unique_key="k") for _ in range(3)))
        assert ({twin.run_id for twin in twins}, await lane_states(e)) == ({later.run_id}, ["waiting"])
        await e.runtime.database.execute("UPDATE ns.lanes SET due_at = due_at - interval '1 hour'")
        assert (await e.client.wait(later)).success == 1
        assert (await e.run("gated", ids=[2], unique_key="k")).run_id != later.run_id


async def test_max_failed_ends_the_run(settings):
    app = App()

    @app.job(source=Ids(), page_size=2, max_failed=2)
    async def picky(page: Page):
        page.fail(page.records[0], "no")

    async with engine(settings, app) as e:
        run = await e.run(picky, ids=range(20))
        assert (run.phase, run.failed, run.success, "max_failed" in run.message) == ("Failed", 3, 3, True)


async def test_at_most_once_repeats_nothing_that_may_have_gone_out(settings):
    app, calls = App(), []

    @app.job(source=Ids(), page_size=1, at_most_once=True, retry=QUICK, timeout=2)
    async def mail(page: Page):
        calls.append(id := page.records[0])
        if id == 1:
            raise http_error(503)
        if id == 2 and page.attempt == 1:
            raise RetryableError("nothing was sent")
        if id == 3:
            await end_lapsed_workers(e.runtime.database, everyone=True)
            await asyncio.Event().wait()

    async with engine(settings, app) as e:
        run = await e.run(mail, ids=range(5))
        assert (calls, run.success, run.failed) == ([0, 1, 2, 2, 3, 4], 3, 2)
        assert all("at_most_once" in letter.reason for letter in await e.client.dead_letters())


async def test_chains_start_once_and_stop_at_the_depth_limit(settings):
    app = App()

    @app.job(source=Ids(), retry=QUICK)
    async def parent(page: Page):
        page.start(child, {"depth": 1})
        if page.attempt == 1:
            raise RetryableError("again")

    @app.job()
    async def child(page: Page): ...

    @child.finish
    async def again(step):
        step.start(child, {"depth": step.params["depth"] + 1})

    async with engine(replace(settings, max_depth=3), app) as e:
        line = [await e.run(parent, ids=[1])]
        while children := await e.client.runs(parent_id=line[-1].run_id):
            (only,) = children
            line.append(await e.client.wait(only))
        assert [run.phase for run in line] == ["Completed"] * 3 + ["Failed"]
        assert "ORCHESTRATOR_MAX_DEPTH" in line[-1].message


async def test_a_small_run_does_not_wait_behind_a_huge_one_and_priorities_go_first(settings):
    app, order, go = App(), [], asyncio.Event()

    async def handler(page: Page):
        await go.wait()
        order.append(page.params["name"])

    bulk = app.job(source=Ids(), page_size=1, lanes=50, name="bulk")(handler)
    urgent = app.job(priority=1, queue="fast", name="urgent")(handler)
    async with engine(settings, app, concurrency=1) as e:
        runs = [await e.client.start(bulk, {"name": "huge"}, ids=range(100))]
        await until(lambda: len(e.runtime.health.parts[0].backlog) >= 49)
        backlog = e.runtime.health.parts[0].backlog
        waiting = len(backlog)
        runs += [
            await e.client.start(bulk, {"name": "small"}, ids=[1]),
            await e.client.start(urgent, {"name": "urgent"}),
        ]
        await until(lambda: len(backlog) >= waiting + 2)
        go.set()
        for run in runs:
            await e.client.wait(run)
        assert order.index("urgent") < order.index("small") < 5
