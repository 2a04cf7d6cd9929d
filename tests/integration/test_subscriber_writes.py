"""What a subscriber stages commits once for each event."""

import asyncio
from dataclasses import replace
from urllib.parse import urlsplit

from orchestrator import App, Page, Retry, RetryableError
from orchestrator.subscribers.service import subscriber_service
from tests import docs
from tests.engine import QUICK, engine
from tests.servers.proxy import StallingProxy
from tests.subscribing import PATIENCE, new_run, stage, status, story
from tests.waiting import until

LOG = "CREATE TABLE log (id text PRIMARY KEY, note text)"


async def registered(e, app):
    async def all_there():
        return await e.runtime.database.fetchval("SELECT count(*) FROM ns.subscribers") == len(app.subscribers)

    await until(all_there, PATIENCE)


async def test_duplicates_and_rewound_offsets_write_nothing_twice(settings):
    app, calls, events = App(), [], story(new_run(), 3)

    @app.subscriber(retry=QUICK)
    def record(status, delivery):
        delivery.insert("log", {"id": status.id, "note": f"{delivery.context} {delivery.attempt}"})
        if status.sequence == 2 and delivery.attempt == 1:
            raise RetryableError("what was staged so far is dropped")
        calls.append(status.sequence)

    async with stage(settings) as s:
        await s.database.execute(LOG)
        async with s.subscribing(app, "first"):
            await s.publish(*events, *events)
            await s.until_count("log", 3)
            await s.until_count("ns.parked_runs", 0)
        await s.database.execute("UPDATE ns.journal_offsets SET next_offset = 0")
        calls.clear()
        async with s.subscribing(app, "second"):
            await until(lambda: 3 in calls)
            await s.until_count("ns.parked_runs", 0)
        assert calls == [1, 2, 3]
        assert await s.rows("SELECT note FROM log ORDER BY id") == [("first 1",), ("first 2",), ("first 1",)]
        assert await s.count("ns.dead_letters") == 0


async def test_a_refused_write_commits_nothing_until_it_is_replayed(settings):
    app = App()

    @app.subscriber()
    async def record(status, delivery):
        [(rows,)] = await delivery.fetch("SELECT count(*) FROM log")
        delivery.insert("log", {"id": status.id, "note": str(rows)})
        delivery.execute("INSERT INTO later VALUES (1)")

    async with engine(settings, app, services=[subscriber_service(app, None)]) as e, stage(settings) as s:
        await e.sql(LOG)
        await registered(e, app)
        await s.publish(status(new_run()))
        (letter,) = await until(e.client.dead_letters)
        assert 'relation "later" does not exist' in letter.reason
        assert await s.count("log") == await s.count("ns.delivery_receipts") == 0
        assert (await e.read("dead-letter", bool))[0]["subscriber"] == "record"
        await e.sql("CREATE TABLE later (n int)")
        await e.client.replay_dead_letter(letter.id)
        await s.until_count("later", 1)
        assert await s.rows("SELECT note FROM log") == [("0",)]


async def test_a_commit_whose_reply_is_lost_applies_once_and_an_outage_spends_no_attempt(settings):
    app, attempts, url = App(), [], urlsplit(settings.database_url)

    @app.subscriber(retry=Retry(attempts=1))
    async def record(status, delivery):
        attempts.append((status.sequence, delivery.attempt))
        delivery.execute("INSERT INTO log VALUES (gen_random_uuid(), $1)", str(status.sequence))
        if status.sequence == 1:
            proxy.cut_reply_to(b"COMMIT")
        elif len(attempts) == 2:
            proxy.stall()
            raise ConnectionError("the app's own pool is cut off too")

    with StallingProxy(url.port) as proxy:
        address = settings.database_url.replace(f":{url.port}/", f":{proxy.port}/")
        async with stage(settings) as s:
            await s.database.execute(LOG)
            async with s.subscribing(app, settings=replace(settings, database_url=address)) as runtime:
                await s.publish(*story(new_run(), 2))

                async def noticed():
                    if len(attempts) == 2:
                        await asyncio.to_thread(proxy.drop_connections)
                    return "deliveries to record" in runtime.health.waiting

                await until(noticed, PATIENCE)
                proxy.resume()
                await s.until_count("log WHERE note = '2'", 1)
            assert (await s.count("log"), await s.count("ns.dead_letters"), proxy.replies_cut) == (2, 0, 1)
    assert attempts == [(1, 1), (2, 1), (2, 1)]


async def test_a_subscriber_that_reacts_to_its_own_runs_stops_at_the_greatest_depth(settings):
    app = App()

    @app.job()
    async def again(page: Page): ...

    @app.subscriber(phases="Completed", jobs=again)
    async def chain(status, delivery):
        delivery.start(again)

    async with engine(replace(settings, max_depth=2), app, services=[subscriber_service(app, None)]) as e:
        await registered(e, app)
        await e.client.start(again)
        (letter,) = await until(e.client.dead_letters, PATIENCE)
        third, second, first = await e.client.runs()
        assert (first.parent_id, second.parent_id, third.parent_id) == (None, first.run_id, second.run_id)
        assert letter.run_id == third.run_id and "ORCHESTRATOR_MAX_DEPTH" in letter.reason


async def test_the_manuals_examples(settings, capsys):
    page = "docs/subscribers.md"
    first = docs.load(page, "A first subscriber")
    docs.load(page, "Writing and starting jobs exactly once", **{k: v for k, v in vars(first).items() if k[0] != "_"})
    app = first.app
    async with engine(settings, app, services=[subscriber_service(app, None)]) as e:
        await e.sql("CREATE TABLE import_log (run_id uuid, records int)")
        await registered(e, app)
        run = await e.run("import_prices")
        await until(lambda: "rebuild_catalogue ended as Completed" in capsys.readouterr().out, PATIENCE)
        assert await e.sql("SELECT run_id::text FROM import_log") == [(run.run_id,)]
        assert [child.job for child in await e.client.runs(parent_id=run.run_id)] == ["rebuild_catalogue"]
        (forget,) = docs.blocks(page, "Failures", "sql")
        await e.sql(forget.replace("orchestrator.", f"{settings.namespace}."))
