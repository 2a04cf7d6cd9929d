"""Table, Ids and Fetch: every record is read once."""

import math
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from pydantic import BaseModel, Field, SecretStr

from orchestrator import App, Batch, Fetch, Ids, InvalidInput, Page, RetryableError, Table
from tests.engine import QUICK, engine
from tests.waiting import until

KEYS = {
    "int": "i * i",
    "uuid": "md5(i::text)::uuid",
    "text": "(ARRAY['', 'é', 'Z', 'a''', ' '])[i % 5 + 1] || i",
    "varchar(9)": "lpad(i::text, 5, '0')",
    "timestamptz": "timestamptz '2027-01-01' + i * interval '1 microsecond'",
    "numeric": "i / 8.0",
    "bytea": "int4send(i)",
}


@pytest.mark.parametrize("kind", KEYS)
async def test_no_row_is_skipped_or_repeated_while_the_filter_changes(settings, kind):
    app = App()

    @app.job(source=Table("sales.Order Line", key="Key", where="seen = 0 -- :not_a_parameter"), page_size=7, lanes=3)
    async def mark(page: Page):
        page.update("sales.Order Line", [{"Key": row["Key"], "seen": row["seen"] + 1} for row in page.records])
        if page.attempt == 1:
            page.retry(page.records[0], after=0)

    async with engine(settings, app) as e:
        await e.sql(f"""
            CREATE SCHEMA sales; CREATE TABLE sales."Order Line" ("Key" {kind} PRIMARY KEY, seen int DEFAULT 0);
            INSERT INTO sales."Order Line" SELECT {KEYS[kind]} FROM generate_series(1, 60) i""")
        run = await e.run(mark)
        assert (run.phase, run.total, run.success, run.skipped) == ("Completed", 60, 60, 0)
        assert await e.sql('SELECT DISTINCT seen FROM sales."Order Line"') == [(1,)]


async def test_a_composite_key_with_bound_parameters_ids_and_a_limit(settings):
    app, seen = App(), []
    where = "day >= :since AND region = :region AND note <> ':x' AND n::text <> ''"

    @app.job(source=Table("line", key=("day", "n"), where=where), page_size=4, lanes=2)
    async def read(page: Page):
        seen.extend((row["day"].day, row["n"]) for row in page.records)

    async with engine(settings, app) as e:
        await e.sql("""
            CREATE TABLE line (day date, n int, region text, note text DEFAULT '', PRIMARY KEY (day, n));
            INSERT INTO line SELECT date '2027-01-01' + d, n, 'EU'
            FROM generate_series(0, 4) d, generate_series(1, 5) n""")
        params = {"since": "2027-01-03", "region": "EU"}
        assert (await e.run(read, params)).success == 15
        assert sorted(seen) == [(day, n) for day in (3, 4, 5) for n in range(1, 6)]
        seen.clear()
        assert (await e.run(read, params, limit=9)).total == 9
        assert sorted(seen) == [(day, n) for day in (3, 4) for n in range(1, 6)][:9]
        run = await e.run(read, params, ids=[["2027-01-04", 2], [date(2027, 1, 5), "1"], ["2027-01-04", 99]])
        assert (run.success, run.skipped) == (2, 1)
        assert (await e.run(read, params | {"region": "' OR true --"})).total == 0
        with pytest.raises(InvalidInput, match='"region" is a required property'):
            await e.client.start(read, {"since": "2027-01-03"})


async def test_ids_limit_a_table_and_have_one_spelling(settings, database):
    app, seen = App(), []

    @app.job(source=Table("t", require_ids=True), page_size=2)
    async def read(page: Page):
        seen.extend(row["id"] for row in page.records)

    await database.execute("CREATE TABLE t AS SELECT generate_series(1, 9) AS id")
    await database.execute("ALTER TABLE t ADD PRIMARY KEY (id)")
    async with engine(settings, app) as e:
        run = await e.run(read, ids=["007", 7, 3, 2**40, 5, "3"])
        assert (run.total, run.success, run.skipped, seen) == (4, 3, 1, [3, 5, 7])
        assert ((empty := await e.run(read, ids=[])).phase, empty.total, seen) == ("Completed", 0, [3, 5, 7])
        with pytest.raises(InvalidInput, match="Start it with ids"):
            await e.client.start(read)
        with pytest.raises(InvalidInput, match="'abc' does not fit the job's key, which is a whole number"):
            await e.client.start(read, ids=["abc"])


async def test_a_long_list_of_ids_is_shared_between_lanes(settings):
    app, seen, ids = App(), [], [uuid.uuid4() for _ in range(1000)]

    @app.job(source=Ids(), page_size=70, lanes=3)
    async def read(page: Page[uuid.UUID]):
        seen.extend(page.records)

    async with engine(settings, app) as e:
        assert (await e.run(read, ids=[*ids, *(str(id).upper() for id in ids)])).success == 1000
        assert sorted(seen) == sorted(ids)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("id int NOT NULL", "not unique"),
        ("id int UNIQUE", "may be null"),
        ("id int NOT NULL, b int, UNIQUE (id, b)", "not unique"),
        ("idd int PRIMARY KEY", "Did you mean 'idd'"),
        (None, "'thing' does not exist"),
    ],
)
async def test_a_key_that_could_lose_rows_is_refused(settings, columns, message):
    app = App()

    @app.job(source=Table("thing"))
    async def read(page: Page): ...

    async with engine(settings, app) as e:
        if columns:
            await e.sql(f"CREATE TABLE thing ({columns})")
        run = await e.run(read)
        assert run.phase == "Failed"
        assert message in run.message


async def test_lanes_split_skewed_keys_evenly(settings):
    app, finished = App(), []

    @app.job(source=Table("t"), page_size=30, lanes=4)
    async def count(page: Page):
        page.state["rows"] = page.state.get("rows", 0) + len(page.records)

    @count.finish
    async def report(step):
        finished.append((step.total, step.states))

    async with engine(settings, app, workers=2) as e:
        await e.sql("CREATE TABLE t (id bigint PRIMARY KEY); INSERT INTO t SELECT i ^ 5 FROM generate_series(1, 400) i")
        run = await e.run(count)
        assert finished == [(400, [{"rows": 100}] * 4)]
        assert [event["phase"] for event in await e.statuses(run)] == ["Started", *["Progress"] * 16, "Completed"]


async def test_typed_records_and_parameters(settings):
    class Account(BaseModel):
        id: int
        name: str

    class Options(BaseModel):
        since: date
        key: SecretStr

    app, seen = App(), []

    @app.job(source=Table("t"))
    async def read(page: Page[Account, Options]):
        seen.append((page.records, page.params.since, page.params.key.get_secret_value()))

    async with engine(settings, app) as e:
        await e.sql("CREATE TABLE t (id int PRIMARY KEY, name text); INSERT INTO t VALUES (1, 'a'), (2, NULL)")
        run = await e.run(read, Options(since=date(2027, 1, 5), key="hunter2"))
        assert seen == [([Account(id=1, name="a")], date(2027, 1, 5), "hunter2")]
        assert (run.success, run.failed, run.params["key"]) == (1, 1, "********")
        (error,) = await e.client.errors(run)
        assert (error.key, error.message) == ("2", "ValidationError: name: Input should be a valid string")
        with pytest.raises(InvalidInput, match="Did you mean 'since'") as refusal:
            await e.client.start(read, {"sinse": "2027-01-05", "key": ["hunter2"]})
        assert "hunter2" not in str(refusal.value)
        late = await e.run(read, {"since": "soon", "key": "hunter2"})
        assert (late.phase, "Invalid parameters for read" in late.message) == ("Failed", True)


async def test_falsy_cursors_and_empty_pages_go_on(settings):
    app, seen = App(), []
    pages = {None: Batch([{"id": 1}], 0), 0: Batch([], ""), "": Batch([{"id": 2}], None)}

    @app.job(source=Fetch(lambda request: pages[request.cursor]))
    async def sync(page: Page):
        seen.extend(page.records)

    async with engine(settings, app) as e:
        assert (await e.run(sync)).success == 2
        assert seen == [{"id": 1}, {"id": 2}]


@pytest.mark.parametrize("cycle", [1, 3, 40])
async def test_a_repeated_cursor_fails_the_run(settings, cycle):
    app, seen = App(), []

    async def fetch(request):
        return Batch([{"id": request.cursor or 0}], ((request.cursor or 0) + 1) % cycle)

    @app.job(source=Fetch(fetch))
    async def sync(page: Page):
        seen.append(page.records[0]["id"])

    async with engine(settings, app) as e:
        run = await e.run(sync)
        assert (run.phase, "repeated a cursor" in run.message) == ("Failed", True)
        assert cycle > 16 or len(seen) == len(set(seen))


async def test_fetched_records_survive_a_retry_unchanged(settings):
    record = {"id": "a\0", "n": math.inf, "d": Decimal("1.10"), "b": b"\xff", "at": datetime.now(UTC), "nan": math.nan}
    app, seen, fetches = App(), [], []

    async def fetch(request):
        fetches.append(request.cursor)
        return Batch([dict(record)])

    @app.job(source=Fetch(fetch), retry=QUICK)
    async def sync(page: Page):
        seen.append((repr(page.records[0]), page.idempotency_key))
        page.records[0].clear()
        raise RetryableError("later")

    async with engine(settings, app) as e:
        run = await e.run(sync)
        await e.client.wait(await e.client.replay(run))
        assert (fetches, len(seen), len(set(seen)), seen[0][0]) == ([None], 6, 1, repr(record))


async def test_only_a_clean_full_run_saves_its_watermark(settings):
    app, given, state = App(), [], {"mark": 1, "fail": False}

    async def fetch(request):
        if request.cursor is None:
            given.append(request.watermark)
            return Batch([{"id": 1}], "next", watermark=date(2027, 1, state["mark"]))
        assert request.watermark == given[-1]
        return Batch([{"id": 2}, {"id": 3}])

    @app.job(source=Fetch(fetch))
    async def sync(page: Page):
        if state["fail"] and page.number == 2:
            page.fail(page.records[0], "no")

    async with engine(settings, app) as e:
        await e.run(sync, {"a": 1, "b": 2})
        state.update(mark=2, fail=True)
        await e.run(sync, {"b": 2, "a": 1})
        state.update(mark=3, fail=False)
        assert (await e.run(sync, {"a": 1, "b": 2}, limit=2)).success == 2
        await e.run(sync, {"a": 1, "b": 2})
        await e.run(sync, {"a": 1, "b": 2})
        await e.run(sync, {"a": 9})
        assert given == [None, *[date(2027, 1, 1)] * 3, date(2027, 1, 3), None]


async def test_a_table_that_appears_later_gets_its_key_type_registered(settings):
    app = App()

    @app.job(source=Table("late"))
    async def read(page: Page): ...

    async with engine(settings, app) as e:
        assert (await e.client.job("read")).definition["key_types"] is None
        await e.sql("CREATE TABLE late (id uuid PRIMARY KEY)")

        async def registered():
            return (await e.client.jobs())[0].definition["key_types"] == ["uuid"]

        await until(registered)


async def test_a_fetched_model_is_the_same_on_a_retry(settings):
    class Contact(BaseModel):
        id: int = Field(alias="Id")

    app, seen = App(), []

    @app.job(source=Fetch(lambda request: Batch([Contact(Id=7)])), retry=QUICK)
    async def sync(page: Page[Contact]):
        seen.append((page.records, page.key_for(page.records[0])))
        if page.attempt == 1:
            raise RetryableError("later")

    async with engine(settings, app) as e:
        assert (await e.run(sync)).success == 1
        assert seen[0] == seen[1] == ([Contact(Id=7)], seen[0][1])


async def test_a_decimal_parameter_and_a_time_key_in_a_vendors_spelling(settings):
    app = App()

    @app.job(source=Table("price", key="at", where="amount >= :least"))
    async def copy(page: Page):
        page.insert("copied", [{"at": row["at"].isoformat().replace("+00:00", "Z")} for row in page.records])
        page.fail(page.records[0], "no")

    async with engine(settings, app) as e:
        await e.sql("""
            CREATE TABLE price (at timestamptz PRIMARY KEY, amount numeric); CREATE TABLE copied (at timestamptz);
            INSERT INTO price VALUES ('2027-01-01', 0.10), ('2027-01-02', 0.10), ('2027-01-03', 0.09)""")
        run = await e.run(copy, {"least": 0.1})
        assert (run.success, run.failed, await e.sql("SELECT count(*) FROM copied")) == (1, 1, [(1,)])
