"""The work of a page does not grow with the tables, even under plans that were cached while they were empty."""

import uuid

import pytest

from orchestrator import App, Budget, Ids, Page
from orchestrator.store import lanes, starts
from orchestrator.store.catalog import register_job
from orchestrator.store.database import Session
from tests.engine import engine

WORK_DONE = """
SELECT sum(pg_stat_get_xact_tuples_returned(oid)) AS rows, sum(pg_stat_get_xact_blocks_fetched(oid)) AS blocks
FROM pg_class WHERE relnamespace = $1::text::regnamespace
"""


def new_runs(count):
    blank = dict.fromkeys(starts.RunRow._fields) | {"job": "job", "params": "{}", "depth": 0}
    return [starts.NewRun(starts.RunRow(**blank | {"id": starts.new_id()}), None) for _ in range(count)]


async def a_few_runs_from_start_to_end(session):
    runs = new_runs(5)
    await starts.insert_runs(session, runs)
    wanted = [lanes.Wanted(run.row.id, 0, 1, 1, "job") for run in runs]
    assert len(await lanes.claim_lanes(session, str(uuid.uuid4()), wanted, 0)) == 5
    for version, state in enumerate(("running", "done")):
        position = (state, "page", 2, 1, 0, None, None, None, None, None, None)
        news = (1, 0, 0, 1, "Progress", "", None, None, False)
        checkpoints = [(w.run_id, 0, n, version, *position, *news) for n, w in enumerate(wanted)]
        await lanes.commit_pages(session, checkpoints[:1])
        await lanes.commit_pages(session, checkpoints[1 : 3 if state == "done" else None])
    assert not await lanes.complete_runs(session, checkpoints[3:])


@pytest.mark.parametrize(("ever", "left"), [(0, 0), (1, 1), (300, 0), (300, 1)])
async def test_hot_statements_read_only_their_own_rows(database, ever, left):
    """The tables are analysed after holding `ever` rows, of which `left` remain."""
    await register_job(database, "job", "default", {})
    await starts.insert_runs(database, new_runs(ever))
    for table, id in (("runs", "id"), ("lanes", "run_id")):
        await database.execute(f"ALTER TABLE ns.{table} SET (autovacuum_enabled = false)")
        await database.execute(f"DELETE FROM ns.{table} WHERE {id} IN (SELECT {id} FROM ns.{table} OFFSET $1)", left)
        await database.execute(f"VACUUM ANALYZE ns.{table}")
    session = Session(database)

    async def work_of_a_few_runs():
        await session.execute("BEGIN")
        before = await session.fetchrow(WORK_DONE, database.namespace)
        await a_few_runs_from_start_to_end(session)
        after = await session.fetchrow(WORK_DONE, database.namespace)
        await session.execute("COMMIT")
        return after["rows"] - before["rows"], after["blocks"] - before["blocks"]

    try:
        for _ in range(8):
            _, blocks_when_small = await work_of_a_few_runs()
        await starts.insert_runs(database, new_runs(20_000))
        rows, blocks = await work_of_a_few_runs()
        assert 0 < rows < 200
        assert blocks < 2 * blocks_when_small  # Each index has grown by a level.
    finally:
        session.close()


async def test_rows_staged_one_at_a_time_share_statements_and_keep_each_records_order(settings):
    app = App()

    @app.job(source=Ids())
    async def family(page: Page):
        async def one(id):
            page.insert("parent", {"id": id})
            page.insert("child", {"parent": id})
            page.execute(
                "UPDATE parent SET children = (SELECT count(*) FROM child WHERE parent = $1) WHERE id = $1", id
            )

        await page.each(one)

    async with engine(settings, app) as e:
        await e.sql(
            "CREATE TABLE parent (id int PRIMARY KEY, children int); CREATE TABLE child (parent int REFERENCES parent)"
        )
        assert (await e.run(family, ids=range(100))).success == 100
        assert await e.sql("SELECT sum(children) FROM parent") == [(100,)]
        assert e.runtime.health.parts[0].stations["family"].meter.so_far()["queries"] == 3


async def test_a_page_near_its_budget_warns_once(settings, caplog):
    app = App()

    @app.job(source=Ids(), page_size=9, budget=Budget(queries=10, rows=100))
    async def chatty(page: Page):
        for id in page.records:
            await page.fetch("SELECT $1::int", id)

    async with engine(settings, app) as e:
        await e.run(chatty, ids=range(27))
    assert [record.getMessage() for record in caplog.records if "budget" in record.getMessage()] == [
        "A page of chatty used 9 of its budget of 10 queries. Read in bulk, not for each record, or raise the limit"
    ]
