"""Updating a dense run of integer keys by their range does what updating them one by one would."""

import asyncio
import random

import pytest

from orchestrator import App, Page, Table
from orchestrator.jobs.staging import Write
from orchestrator.store.shapes import read_shape
from orchestrator.store.table_writes import statements, write_rows
from tests.engine import engine
from tests.waiting import until

ROWS = 30_000
ROWS_READ = """
    SELECT sum(pg_stat_get_xact_tuples_returned(oid))::int FROM pg_class WHERE relname IN ('t', 't_pkey')
"""


def table(kind="int", order="i", rows=ROWS):
    """Every seventh key is missing. `turn` shows the order in which rows were written."""
    return f"""
        CREATE SEQUENCE turns;
        CREATE TABLE t (id {kind} PRIMARY KEY, score int CHECK (score >= 0), note text, turn bigint)
            WITH (autovacuum_enabled = false);
        INSERT INTO t SELECT i FROM generate_series(-100, {rows}) i WHERE i % 7 <> 0 ORDER BY {order};
    """


NUMBER_THE_WRITES = """
    CREATE FUNCTION take_turn() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN NEW.turn = nextval(''turns''); RETURN NEW; END';
    CREATE TRIGGER take_turn BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION take_turn();
"""


def update(keys, score=1):
    return Write("update", "t", [{"score": score, "id": key} for key in keys], ("id",))


def goes_by_range(shape, write):
    return "BETWEEN" in next(statements(shape, write)).sql


async def rows_read_by(connection, statement):
    await connection.execute("BEGIN")
    before = await connection.fetchval(ROWS_READ)
    await connection.execute(statement.sql, *statement.arguments)
    after = await connection.fetchval(ROWS_READ)
    await connection.execute("ROLLBACK")
    return after - before


@pytest.fixture
async def connection(database):
    async with database.acquire() as connection:
        yield connection


@pytest.mark.parametrize(
    ("setup", "by_range"),
    [
        pytest.param(table() + "ANALYZE t", True, id="in order"),
        pytest.param(table("smallint") + "ANALYZE t", True, id="smallint"),
        pytest.param(table("bigint", "i + hashint4(i) % 5500") + "ANALYZE t", True, id="barely in order"),
        pytest.param(table(order="hashint4(i)") + "ANALYZE t", False, id="shuffled"),
        pytest.param(table(order="-i") + "ANALYZE t", False, id="reversed"),
        pytest.param(table("numeric") + "ANALYZE t", False, id="numeric"),
        pytest.param(table(), False, id="never analysed"),
    ],
)
async def test_writes_just_its_rows_in_key_order_and_reads_few_others(connection, setup, by_range):
    await connection.execute(f"{setup}; {NUMBER_THE_WRITES}")
    shape, chance = await read_shape(connection, "t"), random.Random(1)
    for score in range(12):  # From the sixth, PostgreSQL may keep one plan.
        first = chance.randrange(-100, ROWS - 300) if score else -100
        keys = chance.sample(range(first, first + 300), chance.randrange(160, 301))
        write = update(keys, score)
        assert goes_by_range(shape, write) == by_range
        if by_range:
            assert 0 < await rows_read_by(connection, next(statements(shape, write))) < 1000
        unmatched = await write_rows(connection, shape, write)
        assert sorted(keys[position] for position in unmatched) == sorted(key for key in keys if key % 7 == 0)
        written = await connection.fetch("SELECT id FROM t WHERE score = $1 ORDER BY turn", score)
        expected = sorted(key for key in keys if key % 7)
        assert ([row[0] for row in written] if by_range else sorted(row[0] for row in written)) == expected


@pytest.mark.parametrize("rows", [12_000, 300_000])
async def test_the_kept_plan_does_not_compare_every_row_with_every_key(connection, rows):
    await connection.execute(table(rows=rows) + "ANALYZE t; SET plan_cache_mode = force_generic_plan")
    sql = next(statements(await read_shape(connection, "t"), update(range(500)))).sql
    await connection.execute(f"PREPARE by_range AS {sql}")
    plan = str(await connection.fetch("EXPLAIN EXECUTE by_range('{1}', '{1}', 1, 1)"))
    assert "Index Scan" in plan
    assert "Nested Loop" not in plan


async def test_keys_that_make_no_dense_range_of_a_large_table_are_looked_up(connection):
    await connection.execute(table() + "ANALYZE t")
    shape = await read_shape(connection, "t")
    assert goes_by_range(shape, update(range(100)))
    for keys in (range(0, 300, 3), range(5), [*range(50), None, 51], list(map(str, range(100)))):
        assert not goes_by_range(shape, update(keys))
    await connection.execute("DELETE FROM t WHERE id > 200; ANALYZE t")
    assert not goes_by_range(await read_shape(connection, "t"), update(range(100)))


async def test_a_write_that_could_outgrow_work_mem_is_looked_up(connection):
    await connection.execute(table() + "ANALYZE t")
    shape = await read_shape(connection, "t")
    assert not goes_by_range(shape, update(range(20_000)))
    for text in ("plain", 'needs "escapes"'):
        for repeats, by_range in ((1, True), (5000, False)):
            rows = [{"id": key, "note": text * repeats} for key in range(200)]
            assert goes_by_range(shape, Write("update", "t", rows, ("id",))) == by_range


@pytest.mark.parametrize(("rows", "by_range"), [(10_000_000, True), (300_000_000, False)])
async def test_no_table_is_large_enough_for_the_update_to_be_compiled(connection, rows, by_range):
    await connection.execute(table(order="i + hashint4(i) % 5500") + "ANALYZE t")
    await connection.execute("UPDATE pg_class SET reltuples = $1 WHERE oid = 't'::regclass", rows)
    shape, write = await read_shape(connection, "t"), update(range(200))
    assert goes_by_range(shape, write) == by_range
    sql, arguments, *_ = next(statements(shape, write))
    [explained] = await connection.fetchval(f"EXPLAIN (FORMAT JSON) {sql}", *arguments)
    assert explained["Plan"]["Total Cost"] < float(await connection.fetchval("SHOW jit_above_cost"))


async def test_a_role_that_may_not_read_statistics_still_writes(connection):
    await connection.execute(table() + "ANALYZE t; GRANT ALL ON t TO PUBLIC; REVOKE SELECT ON pg_stats FROM PUBLIC")
    async with connection.transaction():
        await connection.execute("SET LOCAL ROLE pg_signal_backend")  # Built in, and with no rights to any table.
        assert await write_rows(connection, await read_shape(connection, "t"), update(range(1, 7))) == []
    assert await connection.fetchval("SELECT count(score) FROM t") == 6


async def test_waits_only_for_its_own_rows_and_keeps_what_another_writer_changed(database, connection):
    await connection.execute(table() + "ANALYZE t")
    shape, write = await read_shape(connection, "t"), update(key for key in range(100) if key % 7 and key != 50)
    assert goes_by_range(shape, write)
    async with database.transaction() as bystander:
        await bystander.execute("UPDATE t SET note = 'passed over' WHERE id = 50")
        async with database.transaction() as rival:
            await rival.execute("UPDATE t SET note = 'kept' WHERE id = 51")
            await rival.execute("DELETE FROM t WHERE id = 52")
            writing = asyncio.create_task(write_rows(connection, shape, write))
            await until(lambda: database.fetchval("SELECT pg_blocking_pids($1)", connection.get_server_pid()))
        assert [write.rows[position]["id"] for position in await writing] == [52]
    rows = await connection.fetch("SELECT id, score, note FROM t WHERE id BETWEEN 50 AND 53 ORDER BY id")
    assert list(map(tuple, rows)) == [(50, None, "passed over"), (51, 1, "kept"), (53, 1, None)]


async def test_a_backfill_loses_only_its_bad_rows(settings):
    app = App()

    @app.job(source=Table("t", where="score IS NULL"), page_size=500, lanes=3)
    async def backfill(page: Page):
        page.update("t", [{"id": row["id"], "score": row["id"] % 5000 - 1} for row in page.records])

    async with engine(settings, app) as e:
        await e.sql(table() + "ANALYZE t")
        run = await e.run(backfill)
        assert await e.sql("SELECT count(*) FROM t WHERE score = (id + 5000) % 5000 - 1") == [(run.success,)]
        bad = await e.sql("SELECT id FROM t WHERE score IS NULL ORDER BY id")
        assert bad == [(key,) for key in range(5000, ROWS + 1, 5000)]
        assert run.failed == len(bad)
