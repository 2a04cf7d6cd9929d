"""The next page is read during this one's commit only where nobody could tell."""

import pytest

from orchestrator import App, Page, Table
from orchestrator.worker import read_ahead
from orchestrator.worker.reading import Reader
from tests.engine import engine
from tests.waiting import until

ITEMS = (
    "CREATE TABLE item (id int PRIMARY KEY, n int NOT NULL DEFAULT 0); INSERT INTO item SELECT generate_series(1, 4);"
)
PASS_ON = """
CREATE FUNCTION pass_on() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN UPDATE item SET n = NEW.n WHERE id = NEW.id + 1 AND pg_trigger_depth() = 1; RETURN NULL; END $$;
CREATE TRIGGER pass_on AFTER UPDATE ON {} FOR EACH ROW EXECUTE FUNCTION pass_on();
"""
PARTITIONED = ITEMS.replace("0);", "0) PARTITION BY RANGE (id); CREATE TABLE part PARTITION OF item DEFAULT;")


@pytest.fixture
def reads(monkeypatch):
    """The pages read so far."""
    pages, read = [], Reader.read

    async def noted(reader, run_id, plan, at, *rest):
        chunk = await read(reader, run_id, plan, at, *rest)
        pages.append(at.page)
        return chunk

    monkeypatch.setattr(Reader, "read", noted)
    return pages


@pytest.fixture
def reads_ahead(monkeypatch):
    pages, try_read = [], read_ahead.ReadAhead._try_read

    def noted(ahead, at):
        pages.append(at.page)
        return try_read(ahead, at)

    monkeypatch.setattr(read_ahead, "_FRESH_FOR", 3600)
    monkeypatch.setattr(read_ahead.ReadAhead, "_try_read", noted)
    return pages


def own_row(page, row):
    page.update("item", {"id": row["id"], "n": row["n"] + 1})


def next_row(page, row):
    page.update("item", {"id": min(row["id"] + 1, 4), "n": row["n"] + 1})


def by_sql(page, row):
    page.execute("UPDATE item SET n = $1 WHERE id = $2", row["n"] + 1, row["id"] + 1)


@pytest.mark.parametrize(
    ("tables", "where", "write", "expected", "ahead"),
    [
        (ITEMS, "id IN (1, 2, 3, 4) AND (n = 0)", own_row, [0, 0, 0, 0], [2, 3, 4]),
        (ITEMS, None, lambda *_: None, [0, 0, 0, 0], [2, 3, 4]),
        (ITEMS, None, next_row, [0, 1, 2, 3], []),
        (ITEMS, None, by_sql, [0, 1, 2, 3], []),
        (ITEMS + PASS_ON.format("item"), None, own_row, [0, 1, 2, 3], []),
        (PARTITIONED + PASS_ON.format("part"), None, own_row, [0, 1, 2, 3], []),
        (ITEMS, "(SELECT sum(n) FROM item) < 2", own_row, [0, 0], []),
    ],
)
async def test_a_page_sees_what_the_one_before_it_wrote(settings, reads_ahead, tables, where, write, expected, ahead):
    app, seen = App(), []

    @app.job(source=Table("item", where=where), page_size=1)
    async def job(page: Page):
        seen.append(page.records[0]["n"])
        write(page, page.records[0])

    async with engine(settings, app) as e:
        await e.sql(tables)
        assert (await e.run(job)).success == len(expected)
    assert (seen, reads_ahead) == (expected, ahead)


@pytest.mark.parametrize(("fresh_for", "expected"), [(3600, 0), (0, 7)])
async def test_rows_that_waited_for_a_slow_commit_are_read_again(settings, reads, monkeypatch, fresh_for, expected):
    app, seen = App(), {}
    monkeypatch.setattr(read_ahead, "_FRESH_FOR", 3600)

    @app.job(source=Table("item"), page_size=1)
    async def job(page: Page):
        seen[page.number] = page.records[0]["n"]
        own_row(page, page.records[0])

    async with engine(settings, app) as e:
        await e.sql(ITEMS)
        async with e.runtime.database.transaction(may_idle=True) as other:
            await other.execute("SELECT FROM item WHERE id = 2 FOR UPDATE")
            run = await e.client.start(job)
            await until(lambda: 3 in reads)
            await other.execute("UPDATE item SET n = 7 WHERE id = 3")
            monkeypatch.setattr(read_ahead, "_FRESH_FOR", fresh_for)
        assert (await e.client.wait(run)).success == 4
    assert seen[3] == expected


async def test_a_trigger_added_between_runs_is_heeded(settings, reads_ahead):
    app = App()

    @app.job(source=Table("item"), page_size=1)
    async def job(page: Page):
        own_row(page, page.records[0])

    async with engine(settings, app) as e:
        await e.sql(ITEMS)
        await e.run(job)
        await e.sql(PASS_ON.format("item"))
        await e.run(job)
        assert await e.sql("SELECT n FROM item ORDER BY id") == [(2,), (3,), (4,), (5,)]
    assert reads_ahead == [2, 3, 4]
