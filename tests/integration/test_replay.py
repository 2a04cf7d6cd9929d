"""Replay covers the failed and the unread, once, and never a success."""

import asyncio

import pytest

from orchestrator import App, Batch, Conflict, Fetch, Ids, Page, Table, TerminalError
from tests.engine import engine
from tests.http_errors import http_error

TABLE = "CREATE TABLE t (id int PRIMARY KEY, v int DEFAULT 0); INSERT INTO t SELECT generate_series(0, 39)"


async def pages_of_ids(request):
    first = request.cursor or 0
    return Batch([{"id": id} for id in range(first, first + 5)], first + 5 if first < 35 else None)


@pytest.mark.parametrize("source", [Table("t"), Ids(), Fetch(pages_of_ids)], ids=lambda source: type(source).__name__)
async def test_a_replay_takes_the_failed_records_and_the_remainder(settings, source):
    app, keys, broken, totals = App(), {}, {3: 404, 12: 401}, []

    @app.job(source=source, page_size=5, lanes=1 if isinstance(source, Fetch) else 2)
    async def pay(page: Page):
        async def one(record):
            id = record if isinstance(source, Ids) else record["id"]
            assert keys.setdefault(id, page.key_for(record)) == page.key_for(record)
            if id in broken:
                raise http_error(broken[id])
            page.insert("paid", {"id": id})

        await page.each(one, concurrency=1)

    @pay.finish
    async def finish(step):
        totals.append((step.success, step.failed))

    async with engine(settings, app) as e:
        await e.sql(f"{TABLE}; CREATE TABLE paid (id int)")
        run = await e.run(pay, ids=range(40) if isinstance(source, Ids) else None)
        assert (run.phase, run.failed, totals) == ("Failed", 1, [])
        broken.clear()
        replays = await asyncio.gather(e.client.replay(run), e.client.replay(run))
        assert len({replay.run_id for replay in replays}) == 1
        replay = await e.client.wait(replays[0])
        assert (replay.phase, replay.parent_id, replay.success + run.success) == ("Completed", run.run_id, 40)
        assert await e.sql("SELECT count(*), count(DISTINCT id) FROM paid") == [(40, 40)]
        assert totals == [(40, 0)]
        with pytest.raises(Conflict, match="nothing to replay"):
            await e.client.replay(replay)


@pytest.mark.parametrize("letter_first", [True, False])
async def test_replaying_by_both_routes_pays_once_with_fresh_rows(settings, letter_first):
    app, seen, finishes, broken = App(), [], [], [True]

    @app.job(source=Table("t"), page_size=10)
    async def pay(page: Page):
        if broken and page.number == 2:
            raise TerminalError("no")
        if broken and page.number == 3:
            page.fail(25, "no")
        if not broken:
            seen.extend((row["id"], row["v"]) for row in page.records)

    pay.finish(finishes.append)
    async with engine(settings, app) as e:
        await e.sql(TABLE)
        run = await e.run(pay)
        (letter,) = await e.client.dead_letters()
        broken.clear()
        await e.sql("UPDATE t SET v = 1; DELETE FROM t WHERE id = 19")
        routes = [lambda: e.client.replay_dead_letter(letter.id), lambda: e.client.replay(run)]
        for route in routes * 2 if letter_first else routes[::-1] * 2:
            await route()
        replays = [await e.client.wait(replay) for replay in await e.client.runs(parent_id=run.run_id)]
        assert sorted(seen) == [(id, 1) for id in (*range(10, 19), 25)]
        assert (sum(replay.skipped for replay in replays), len(finishes)) == (1, 1)
        assert (await e.client.dead_letter(letter.id)).state == "replayed"
        with pytest.raises(Conflict):
            await e.client.discard_dead_letter(letter.id)


async def test_a_failed_finish_and_a_failed_single_page_are_replayed(settings):
    app, calls, broken = App(), [], [True]

    @app.job(source=Ids())
    async def count(page: Page):
        calls.append("page")
        page.state["n"] = len(page.records)

    @count.finish
    async def finish(step):
        if broken:
            raise TerminalError("no")
        calls.append((step.success, step.states))

    @app.job()
    async def single(page: Page):
        if broken:
            raise TerminalError("no")
        calls.append("single")

    async with engine(settings, app) as e:
        runs = [await e.run(count, ids=[1, 2]), await e.run(single)]
        assert [run.message for run in runs] == ["The finish step failed: no", "The page failed: no"]
        broken.clear()
        for letter in reversed(await e.client.dead_letters()):
            replay = await e.client.wait((await e.client.replay_dead_letter(letter.id)).replay_id)
            assert replay.phase == "Completed"
        assert calls == ["page", (2, [{"n": 2}]), "single"]


async def test_a_record_that_stays_bad_does_not_keep_a_replay_from_finishing(settings):
    app, finishes = App(), []

    @app.job(source=Ids())
    async def work(page: Page):
        page.fail(1, "bad for good")

    @work.finish
    async def finish(step):
        finishes.append((step.success, step.failed))
        if len(finishes) == 1:
            raise TerminalError("no")

    async with engine(settings, app) as e:
        replay = await e.client.wait(await e.client.replay(await e.run(work, ids=[1, 2])))
        assert (replay.phase, finishes) == ("Completed", [(1, 1), (1, 1)])
