"""Bad records cost only themselves."""

import asyncio
import random
import threading
from collections import Counter

import pytest

from orchestrator import App, Ids, Page, Retry, RetryableError, Snooze, Table, TerminalError
from tests.engine import QUICK, engine
from tests.http_errors import http_error
from tests.waiting import until

DONE = "CREATE TABLE done (id int, n int CHECK (n >= 0))"


async def test_split_finds_the_bad_records(settings):
    app, keys = App(), {}

    @app.job(source=Ids(), page_size=200, split=True)
    async def bulk(page: Page):
        assert keys.setdefault(page.idempotency_key, page.records) == page.records
        if {17, 150} & set(page.records):
            raise http_error(422)
        page.insert("done", [{"id": id} for id in page.records])

    async with engine(settings, app) as e:
        await e.sql(DONE)
        run = await e.run(bulk, ids=range(200))
        assert (run.phase, run.success) == ("Completed", 198)
        assert sorted(error.key for error in await e.client.errors(run)) == ["150", "17"]
        assert await e.sql("SELECT count(*), count(DISTINCT id) FROM done") == [(198, 198)]
        assert len(keys) < 45
        assert await e.client.dead_letters() == []


async def test_a_page_wide_400_costs_a_few_calls_and_five_such_pages_end_the_run(settings):
    app, calls = App(), Counter()

    @app.job(source=Ids(), page_size=200, split=True)
    async def bulk(page: Page):
        calls[page.number] += 1
        raise http_error(400)

    async with engine(settings, app) as e:
        run = await e.run(bulk, ids=range(2000))
        assert calls == dict.fromkeys(range(1, 6), 11)
        assert (run.phase, run.failed, "5 pages in a row" in run.message) == ("Failed", 1000, True)
        assert [letter.records for letter in await e.client.dead_letters()] == [200] * 5
        assert sorted(int(error.key) for error in await e.client.errors(run)) == list(range(1000))
        assert [(cause.records, "HTTP 400" in cause.cause) for cause in await e.client.causes(run)] == [(1000, True)]


@pytest.mark.parametrize("error", [http_error(413), TimeoutError()])
async def test_a_page_that_is_too_large_is_halved(settings, error):
    app = App()

    @app.job(source=Ids(), split=True, retry=QUICK)
    async def bulk(page: Page):
        if len(page.records) > 10:
            raise error

    async with engine(settings, app) as e:
        assert (await e.run(bulk, ids=range(64))).success == 64


async def test_a_401_ends_the_run_and_a_job_can_classify_for_itself(settings):
    app = App()

    async def handler(page: Page):
        if page.number == 2 and page.attempt == 1:
            raise http_error(401)

    strict = app.job(source=Ids(), page_size=2, name="strict")(handler)
    lenient = app.job(source=Ids(), page_size=2, name="lenient", classify=lambda e: RetryableError("renew", 0))(handler)
    async with engine(settings, app) as e:
        run = await e.run(strict, ids=range(6))
        assert (run.phase, run.success, run.failed, "HTTP 401" in run.message) == ("Failed", 2, 0, True)
        assert (await e.run(lenient, ids=range(6))).success == 6


async def test_each_classifies_every_record_alone(settings):
    app, calls = App(), Counter()

    @app.job(source=Ids(), retry=QUICK)
    async def paid(page: Page):
        async def one(id):
            calls[id] += 1
            page.insert("done", {"n": id})
            if id == 1 or (id == 2 and calls[id] == 1):
                raise http_error(503)
            if id == 3:
                raise http_error(404)
            if id == 4 and calls[id] < 6:
                raise Snooze(0)

        await page.each(one, concurrency=3)

    async with engine(settings, app) as e:
        await e.sql(DONE)
        run = await e.run(paid, ids=range(6))
        assert (run.success, run.failed, calls) == (4, 2, {0: 1, 1: 3, 2: 2, 3: 1, 4: 6, 5: 1})
        assert await e.sql("SELECT array_agg(n ORDER BY n) FROM done") == [([0, 2, 4, 5],)]


@pytest.mark.parametrize("stages_inside", [True, False])
async def test_what_each_finished_is_committed_when_the_page_times_out(settings, stages_inside):
    app, calls = App(), Counter()

    @app.job(source=Ids(), timeout=0.3, retry=Retry(attempts=2, delay=0))
    async def paid(page: Page):
        async def one(id):
            calls[id] += 1
            if id == 3:
                await asyncio.Event().wait()
            return page.insert("done", {"id": id}) if stages_inside else {"id": id}

        page.insert("done", await page.each(one, concurrency=2))

    async with engine(settings, app) as e:
        await e.sql(DONE)
        run = await e.run(paid, ids=range(6))
        assert (run.success, run.failed, {calls[id] for id in calls if id != 3}) == (5, 1, {1})
        assert await e.sql("SELECT array_agg(id ORDER BY id) FROM done") == [([0, 1, 2, 4, 5],)]


async def test_a_stopping_worker_commits_what_each_finished_and_spends_no_attempt(settings):
    app, calls, reached = App(), [], asyncio.Event()

    @app.job(source=Ids())
    async def paid(page: Page):
        async def one(id):
            calls.append((id, page.attempt))
            if id == 2:
                reached.set()
                await until(lambda: first.runtime.health.parts[0].stopping)

        await page.each(one, concurrency=1)

    async with engine(settings, app) as first:
        run = await first.client.start(paid, ids=range(6))
        await reached.wait()
    assert len(calls) == 3
    async with engine(settings, app) as e:
        assert (await e.client.wait(run)).success == 6
        assert calls == [(id, 1) for id in range(6)]


async def test_a_thread_that_outlives_its_timeout_is_not_retried_beside_itself(settings):
    app, release, calls = App(), threading.Event(), []

    @app.job(source=Ids(), page_size=1, timeout=0.1, retry=QUICK)
    def stuck(page: Page):
        calls.append(page.records[0])
        if page.records == [1]:
            release.wait(60)
            page.insert("done", {"id": 1})

    async with engine(settings, app) as e:
        await e.sql(DONE)
        run = await e.run(stuck, ids=[1, 2])
        release.set()
        assert (run.success, run.failed, calls.count(1)) == (1, 1, 1)
        assert "could not be stopped" in (await e.client.dead_letters())[0].reason
        await until(lambda: not e.runtime.health.parts[0].holds)
        assert await e.sql("SELECT * FROM done") == []


@pytest.mark.parametrize("error", [SystemExit(1), asyncio.CancelledError(), KeyError("x")])
async def test_no_error_of_a_handler_stops_the_worker(settings, error):
    app = App()

    @app.job(retry=QUICK)
    async def odd(page: Page):
        if page.attempt == 1:
            raise error

    async with engine(settings, app) as e:
        phases = [event["phase"] for event in await e.statuses(await e.run(odd))]
        assert phases == ["Started", "Retrying", "Progress", "Completed"]


@pytest.mark.parametrize("seed", range(8))
async def test_the_ledger_adds_up_whatever_mix_of_trouble(settings, seed):
    chance, app, size = random.Random(seed), App(), 150
    fates = dict(zip(chance.sample(range(size), 16), ["poison", "refused", "fail", "skip"] * 4, strict=True))
    per_record, calls = seed % 2, []

    def trouble(odds):
        if chance.random() < odds:
            raise chance.choice([RetryableError("flaky"), Snooze(0), http_error(503)])

    def process(page, id):
        page.insert("done", {"id": id, "n": -1 if fates.get(id) == "refused" else 1})
        if fates.get(id) == "fail":
            page.fail(id, "marked")
        elif fates.get(id) == "skip":
            page.skip(id)
        elif chance.random() < 0.05:
            page.retry(id)

    @app.job(
        source=Table("t"), page_size=chance.randint(10, 24), lanes=3, split=True, retry=Retry(attempts=99, delay=0)
    )
    async def mixed(page: Page):
        async def one(row):
            await asyncio.sleep(0)
            trouble(0.1)
            if fates.get(row["id"]) == "poison":
                raise TerminalError("poison")
            process(page, row["id"])

        calls.append(page.number)
        trouble(0.1)
        if per_record:
            await page.each(one)
        elif any(fates.get(row["id"]) == "poison" for row in page.records):
            raise TerminalError("poison")
        else:
            for row in page.records:
                process(page, row["id"])
        trouble(0.1)

    async with engine(settings, app) as e:
        await e.sql(f"{DONE}; CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t SELECT generate_series(0, {size - 1})")
        run = await e.client.start(mixed)
        await until(lambda: len(calls) > 3)
    async with engine(settings, app, concurrency=2) as e:  # Like the first, it is stopped in the middle of its pages.
        await until(lambda: len(calls) > 8)
    async with engine(settings, app, workers=2) as e:
        run = await e.client.wait(run, timeout=60)
        bad = sorted(id for id, fate in fates.items() if fate != "skip")
        assert (run.phase, run.success, run.failed, run.skipped) == ("Completed", size - 16, 12, 4)
        assert sorted(int(error.key) for error in await e.client.errors(run)) == bad
        assert await e.sql("SELECT id FROM done ORDER BY id") == [(id,) for id in range(size) if id not in bad]
        assert sorted({event["sequence"] for event in await e.statuses(run)}) == list(range(1, run.sequence + 1))


@pytest.mark.parametrize("at_most_once", [False, True])
async def test_two_eaches_that_never_fit_the_timeout_end(settings, at_most_once):
    app, sent = App(), Counter()

    @app.job(source=Ids(), timeout=0.3, retry=Retry(attempts=2, delay=0), at_most_once=at_most_once)
    async def twice(page: Page):
        async def send(id):
            sent[id] += 1
            if id == 2:
                await asyncio.Event().wait()

        await page.each(send)
        await page.each(send)

    async with engine(settings, app) as e:
        assert (await e.run(twice, ids=[1, 2])).failed == 2
        assert sent[1] == (1 if at_most_once else 2)


async def test_an_error_after_each_and_a_broken_classifier_fail_the_page(settings):
    app = App()

    async def handler(page: Page):
        await page.each(lambda id: page.insert("done", {"id": id}))
        raise KeyError("industry")

    plain = app.job(source=Ids(), retry=QUICK, name="plain")(handler)
    broken = app.job(source=Ids(), classify=lambda error: TerminalError, name="broken")(handler)
    async with engine(settings, app) as e:
        await e.sql(DONE)
        assert "KeyError" in (await e.run(plain, ids=[1])).message
        assert "classify must return an error" in (await e.run(broken, ids=[1])).message
        assert await e.sql("TABLE done") == []
