"""A staged value is stored whole, or its record fails."""

from dataclasses import dataclass
from datetime import UTC, datetime
from enum import Enum, IntEnum
from uuid import UUID

import pytest
from pydantic import BaseModel, Field, HttpUrl, field_validator

from orchestrator import App, Batch, Conflict, Fetch, Ids, Page, Table
from tests.engine import QUICK, engine

TYPES = """
CREATE DOMAIN code AS varchar(3); CREATE DOMAIN strict_code AS code NOT NULL DEFAULT 'old';
CREATE DOMAIN doc AS jsonb; CREATE DOMAIN report AS doc; CREATE TYPE colour AS ENUM ('red');
CREATE TYPE pair AS (a int, b text)
"""
ACCOUNTS = """
CREATE TABLE account (id int PRIMARY KEY, name text, region text);
INSERT INTO account VALUES (1, 'a', 'red'), (2, NULL, 'red'), (3, 'c', 'blue')
"""


class Level(IntEnum):
    LOW = 1


class Colour(Enum):
    RED = "red"


class Float(float):
    """Like NumPy's."""


STORED = [
    ("strict_code", "abc", "abc"),
    ("report", {"a": 1}, '{"a": 1}'),
    ("json", [1], "[1]"),
    ("int", Level.LOW, "1"),
    ("int", Float(2), "2"),
    ("colour", Colour.RED, "red"),
    ("text", HttpUrl("http://example.com"), "http://example.com/"),
    ("text", UUID(int=1), str(UUID(int=1))),
    ("numeric", Float(19.99), "19.99"),
    ("numeric[]", [[19.99], [0.1]], "{{19.99},{0.1}}"),
    ("colour[]", [Colour.RED], "{red}"),
    ("pair", (1, "x"), "(1,x)"),
    ("point", (1, 2), "(1,2)"),
]
REFUSED = [("code", "abcd"), ("strict_code", "abcd"), ("int", Float(1.9)), ("int[]", [1, 2.5]), ("int", float("nan"))]


@pytest.fixture
async def put(settings):
    """Updates one column of one row, and gives the run and the stored text. The table is named like a built-in type."""
    app, values = App(), []

    @app.job(source=Ids(), retry=QUICK)
    async def job(page: Page):
        page.update("line", {"id": 1, "value": values[-1]})

    async with engine(settings, app) as e:

        async def run(sql, value):
            await e.sql(f"{sql};")
            values.append(value)
            return await e.run(job, ids=[1]), (await e.sql("SELECT value::text FROM line"))[0][0]

        await e.sql(TYPES)
        yield run


def table_of(kind):
    return (
        f"DROP TABLE IF EXISTS line; CREATE TABLE line (id int PRIMARY KEY, value {kind}); INSERT INTO line VALUES (1)"
    )


async def test_values_are_stored_whole(put):
    assert [(await put(table_of(kind), value))[1] for kind, value, _ in STORED] == [text for *_, text in STORED]


async def test_a_value_that_would_be_cut_fails_its_record(put):
    for kind, value in REFUSED:
        run, stored = await put(table_of(kind), value)
        assert (run.failed, stored in (None, "old")) == (1, True), kind


async def test_a_column_widened_under_a_running_worker_gets_the_whole_value(put):
    await put(table_of("real"), 1.5)
    assert (await put("ALTER TABLE line ALTER value TYPE float8", 52.520006599999))[1] == "52.520006599999"
    await put(table_of("date"), "2020-01-01")
    moment = datetime(2020, 1, 1, 13, 45, 7, tzinfo=UTC)
    assert datetime.fromisoformat((await put("ALTER TABLE line ALTER value TYPE timestamptz", moment))[1]) == moment


class Patch(BaseModel):
    id: int
    name: str | None = None
    region: str | None = None


@dataclass
class Named:
    id: int
    name: str


class Trimmed(BaseModel):
    id: int
    name: str | None

    @field_validator("name")
    @classmethod
    def trim(cls, name):
        return name.strip()


class Aliased(BaseModel):
    colour: Colour = Field(alias="region")


@dataclass(slots=True)
class Slotted:
    region: str


async def test_a_field_that_was_never_given_erases_nothing(settings):
    app = App()

    @app.job(source=Table("account"))
    async def job(page: Page):
        page.update("account", [Patch(id=1, name="new"), Patch(id=2, region=None), Patch(id=3)])
        page.update("account", Named(3, "third"))

    async with engine(settings, app) as e:
        await e.sql(ACCOUNTS)
        await e.run(job)
        rows = await e.sql("SELECT name, region FROM account ORDER BY id")
    assert rows == [("new", "red"), (None, None), ("third", "blue")]


@pytest.mark.parametrize("params", [Aliased, Slotted])
async def test_typed_parameters_bind_and_a_record_that_trips_a_validator_fails_alone(settings, params):
    app = App()

    @app.job(source=Table("account", where="region = :region"), retry=QUICK)
    async def job(page: Page[Trimmed, params]):
        pass

    async with engine(settings, app) as e:
        await e.sql(ACCOUNTS)
        run = await e.run(job, {"region": "red"})
        assert (run.success, [error.key for error in await e.client.errors(run)]) == (1, ["2"])


async def test_a_fetched_model_erases_nothing_and_is_not_replayed_over_a_later_sync(settings):
    app, nights = App(), []

    async def changes(request):
        nights.append(f"night {len(nights) + 1}")
        return Batch([Patch(id=1, name=nights[-1]), Patch(id=2, name="b")], None, watermark=nights[-1])

    @app.job(source=Fetch(changes))
    async def job(page: Page[Patch]):
        page.upsert("account", page.records)
        if len(nights) == 1:
            page.fail(1, "a bad night")

    async with engine(settings, app) as e:
        await e.sql(ACCOUNTS)
        first, second = await e.run(job), await e.run(job)
        with pytest.raises(Conflict, match=f"{second.run_id} has since synced"):
            await e.client.replay(first)
        assert await e.sql("SELECT name, region FROM account WHERE id = 1") == [("night 2", "red")]


async def test_rows_with_different_columns_are_inserted_in_order(settings):
    app = App()

    @app.job()
    async def job(page: Page):
        page.insert("log", [{"n": n} | ({"note": "odd"} if n % 2 else {}) for n in range(4)])

    async with engine(settings, app) as e:
        await e.sql("CREATE TABLE log (id serial, n int, note text)")
        await e.run(job)
        assert await e.sql("SELECT n FROM log ORDER BY id") == [(0,), (1,), (2,), (3,)]


async def test_a_key_repeated_in_an_inheriting_table_fails_the_run(settings):
    app = App()

    @app.job(source=Table("account"), page_size=3, retry=QUICK)
    async def job(page: Page):
        pass

    async with engine(settings, app) as e:
        await e.sql(f"{ACCOUNTS}; CREATE TABLE archive () INHERITS (account); INSERT INTO archive VALUES (3)")
        run = await e.run(job)
        assert (run.phase, "Two rows share a key (id)" in run.message) == ("Failed", True)


async def test_a_validator_that_divides_by_zero_fails_its_record_alone(settings):
    app = App()

    class Share(BaseModel):
        id: int

        @field_validator("id")
        @classmethod
        def divide(cls, id):
            return id * (id - 2) // (id - 2)

    @app.job(source=Table("account"), retry=QUICK)
    async def job(page: Page[Share]):
        pass

    async with engine(settings, app) as e:
        await e.sql(ACCOUNTS)
        run = await e.run(job)
        assert (run.success, [error.key for error in await e.client.errors(run)]) == (2, ["2"])
