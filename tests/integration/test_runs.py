"""A run from its start to its end, on both buses."""

import asyncio

import asyncpg
import pytest
from orchestrator_events import Continuation, DeadLetter, JobStatus
from pydantic import BaseModel, SecretStr

from orchestrator import App, Conflict, Ids, InvalidInput, Page, RetryableError, Table, UnknownJob
from tests.engine import QUICK, engine
from tests.waiting import until

ACCOUNTS = """
CREATE TABLE account (id int PRIMARY KEY, name text NOT NULL, industry text, touched int NOT NULL DEFAULT 0);
CREATE TABLE page_log (run_id text, lane int, page int);
INSERT INTO account SELECT i, 'name ' || i FROM generate_series(1, 1000) i
"""


@pytest.fixture(params=["settings", "kafka_settings"])
def any_bus(request):
    return request.getfixturevalue(request.param)


async def test_an_enrichment_retries_dead_letters_and_goes_on(any_bus):
    app = App()

    @app.job(source=Table("account", where="industry IS NULL"), page_size=100, retry=QUICK)
    async def enrich(page: Page):
        if page.number == 4 or (page.number == 2 and page.attempt == 1):
            raise RetryableError("the vendor is down")
        page.update("account", [{"id": a["id"], "industry": "x", "touched": a["touched"] + 1} for a in page.records])
        page.execute("INSERT INTO page_log VALUES ($1, $2, $3)", page.run_id, page.lane, page.number)

    async with engine(any_bus, app) as e:
        await e.sql(ACCOUNTS)
        run = await e.run(enrich, id="crm-42")
        assert (run.phase, run.total, run.success, run.failed, run.pages) == ("Completed", 1000, 900, 100, 10)
        assert await e.sql("SELECT touched, count(*) FROM account GROUP BY 1 ORDER BY 1") == [(0, 100), (1, 900)]
        assert await e.sql("SELECT array_agg(page ORDER BY page) FROM page_log") == [([1, 2, 3, 5, 6, 7, 8, 9, 10],)]

        statuses = [JobStatus.model_validate(event) for event in await e.statuses(run)]
        assert [status.phase for status in statuses] == [
            *("Started", "Progress", "Retrying", "Progress", "Progress", "Retrying", "Retrying", "PageFailed"),
            *["Progress"] * 6,
            "Completed",
        ]
        assert [status.sequence for status in statuses] == list(range(1, 16))
        assert {status.command_id for status in statuses} == {"crm-42"}

        (letter,) = map(DeadLetter.model_validate, await e.read("dead-letter", bool))
        assert (letter.kind, letter.page, letter.records, letter.reason) == ("page", 4, 100, "the vendor is down")
        work = map(Continuation.model_validate, await e.read("work.default", lambda events: len(events) >= 13))
        assert sorted((c.page, c.attempt) for c in work) == sorted(
            [(p, 1) for p in range(1, 11)] + [(2, 2), (4, 2), (4, 3)]
        )


async def test_a_job_without_a_source_is_one_page(settings):
    app = App()

    @app.job()
    def log_it(page: Page):
        page.execute("INSERT INTO page_log (page) VALUES ($1)", page.params["n"])

    async with engine(settings, app) as e:
        await e.sql(ACCOUNTS)
        runs = await e.client.start_many(log_it, [{"n": n} for n in range(600)])
        assert {(await e.client.wait(run)).phase for run in runs} == {"Completed"}
        assert await e.sql("SELECT count(*), count(DISTINCT page) FROM page_log") == [(600, 600)]
        assert [event["phase"] for event in await e.statuses(runs[-1])] == ["Started", "Progress", "Completed"]


async def test_a_repeated_id_starts_nothing(settings):
    app, seen = App(), []

    @app.job(source=Ids())
    async def collect(page: Page):
        seen.extend(page.records)

    async with engine(settings, app) as e:
        first, second = await asyncio.gather(*(e.run(collect, ids=[3, 1, 2, 1], id="a") for _ in range(2)))
        assert (first.run_id, seen) == (second.run_id, [1, 2, 3])
        assert (await e.client.get("a")).run_id == first.run_id
        with pytest.raises(Conflict, match="Use a new id"):
            await e.client.start(collect, ids=[4], id="a")
        with pytest.raises(InvalidInput, match="Start it with ids"):
            await e.client.start(collect)
        with pytest.raises(UnknownJob, match="Did you mean 'collect'"):
            await e.client.start("colect")


async def test_a_start_belongs_to_the_callers_transaction(settings):
    app = App()

    @app.job(source=Ids())
    async def nothing(page: Page): ...

    async with engine(settings, app) as e:
        connection = await asyncpg.connect(settings.database_url)
        for ending in ("ROLLBACK", "COMMIT"):
            transaction = connection.transaction()
            await transaction.start()
            run = await e.client.start(nothing, ids=[1], connection=connection)
            assert await e.client.runs() == []
            await getattr(transaction, ending.lower())()
        await connection.close()
        assert (await e.client.wait(run)).success == 1
        assert len(await e.client.runs()) == 1


async def test_a_secret_stays_masked_after_a_deploy_drops_its_field(settings):
    class Login(BaseModel):
        pin: SecretStr

    async def before(page: Page[None, Login]): ...

    async def after(page: Page): ...

    old, new = App(), App()
    old.job(name="job")(before)
    new.job(name="job")(after)
    async with engine(settings, old) as e:
        run = await e.run("job", {"pin": "4711"})
    async with engine(settings, new) as e:
        await until(lambda: e.sql(f"SELECT 1 FROM {settings.namespace}.workers"))
        params = (await e.client.get(run)).params
    assert list(params) == ["pin"]
    assert params["pin"] != "4711"
