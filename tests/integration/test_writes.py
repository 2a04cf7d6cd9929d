"""Staged writes, and what a refused one costs."""

import contextlib
import random
from datetime import date
from decimal import Decimal

import pytest

from orchestrator import App, Ids, Page, Table, TerminalError
from tests.engine import QUICK, engine

SCHEMA = """
CREATE TABLE account (id int PRIMARY KEY, code varchar(3), n int CHECK (n >= 0), tags text[], doc jsonb, day date);
CREATE TABLE audit (account_id int REFERENCES account DEFERRABLE INITIALLY DEFERRED, note text);
CREATE TABLE score (account_id int PRIMARY KEY, value int CHECK (value >= 0));
INSERT INTO account SELECT generate_series(1, 10)
"""


async def run_once(settings, handler, check, source=None, ids=None):
    app = App()
    job = app.job(source=source or Table("account"), retry=QUICK, name="job")(handler)
    async with engine(settings, app) as e:
        await e.sql(SCHEMA)
        run = await e.run(job, ids=ids)
        return run, {error.key: error.message for error in await e.client.errors(run)}, await e.sql(check)


async def test_a_refused_row_fails_its_record_alone_and_takes_its_other_rows_along(settings):
    calls = []
    bad = {2: {"n": -1}, 3: {"code": "long"}, 5: {"n": "x"}, 6: {"n": [1, 2]}, 7: {"code": "\0"}, 8: {"n": 1.5}}

    async def handler(page: Page):
        calls.append(page.attempt)
        page.insert("audit", [{"account_id": a["id"], "note": "seen"} for a in page.records], key="account_id")
        page.update("account", [{"id": a["id"], "code": "ok", "n": 1} | bad.get(a["id"], {}) for a in page.records])

    check = "SELECT id, (SELECT count(*) FROM audit WHERE account_id = id), n FROM account ORDER BY id"
    run, errors, rows = await run_once(settings, handler, check)
    assert (run.phase, run.success, run.failed, calls) == ("Completed", 4, 6, [1])
    assert set(errors) == set(map(str, bad))
    assert rows == [(id, 0, None) if id in bad else (id, 1, 1) for id in range(1, 11)]


async def test_an_update_that_matches_nothing_and_a_deferred_constraint(settings):
    async def handler(page: Page):
        page.update("account", [{"id": id, "n": 1} for id in page.records if id != 77])
        page.insert("audit", [{"account_id": id} for id in page.records], key="account_id")

    run, errors, rows = await run_once(settings, handler, "SELECT account_id FROM audit", Ids(), [1, 77, 99])
    assert (run.success, rows) == (1, [(1,)])
    assert errors["99"] == "No row of account has id = 99"
    assert "foreign key" in errors["77"]


async def test_values_as_vendors_send_them(settings):
    async def handler(page: Page):
        page.update("account", [{"id": "1", "day": "2027-01-05", "n": "12", "doc": [1, {"a": None}]}])
        page.update("account", [{"id": 2, "tags": ["a", "b"]}, {"id": 3, "tags": []}, {"id": 3, "doc": "text"}])
        page.upsert("score", [{"account_id": 1, "value": 1}, {"account_id": 1, "value": 2}], key="account_id")
        page.update("account", [{"id": 4, "n": 1}, {"id": 4, "n": 2}])

    check = "SELECT day, n, doc, tags, value FROM account LEFT JOIN score ON account_id = id WHERE id < 5 ORDER BY id"
    run, _, rows = await run_once(settings, handler, check)
    assert run.success == 10
    assert rows == [
        (date(2027, 1, 5), 12, [1, {"a": None}], None, 2),
        (None, None, None, ["a", "b"], None),
        (None, None, "text", [], None),
        (None, 2, None, None, None),
    ]


async def test_failed_and_retried_records_keep_no_rows(settings):
    async def save(connection, rows):
        if any(row["id"] == 4 for row in rows):
            raise TerminalError("not 4")
        await connection.executemany("INSERT INTO audit VALUES ($1)", [(row["id"],) for row in rows])

    async def handler(page: Page):
        page.upsert("score", [{"account_id": a["id"], "value": page.attempt} for a in page.records], key="account_id")
        page.write(save, page.records)
        if page.attempt == 1:
            page.fail(1, "bad\0\ud800 https://user:hunter2@host/" + "x" * 10_000_000)
            page.retry(page.records[1])
            page.skip({"id": 3})

    check = "SELECT account_id, value FROM score JOIN audit USING (account_id) ORDER BY 1"
    run, errors, rows = await run_once(settings, handler, check)
    assert (run.success, run.failed, run.skipped) == (7, 2, 1)
    assert rows == [(2, 2), (3, 1), *((id, 1) for id in range(5, 11))]
    assert (errors["4"], len(errors["1"]) < 2100, "hunter2" in errors["1"]) == ("not 4", True, False)


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (lambda page: page.execute("UPDATE account SET n = -1"), "check constraint"),
        (lambda page: page.execute("UPDAT"), "syntax error"),
        (lambda page: page.update("account", [{"id": 1, "cod": "x"}]), "Did you mean 'code'"),
        (lambda page: page.update("account", [{"id": 999, "n": 1}]), "No row of account has id = 999"),
        (lambda page: page.insert("audits", [{"account_id": 1}]), "Did you mean 'audit'"),
    ],
)
async def test_a_refused_write_of_no_record_fails_the_page(settings, stage, message):
    async def handler(page: Page):
        page.update("account", [{"id": a["id"], "code": "ok"} for a in page.records])
        stage(page)

    run, errors, rows = await run_once(settings, handler, "SELECT count(code) FROM account")
    assert (run.phase, run.failed, rows) == ("Failed", 10, [(0,)])
    assert message in errors["5"]


async def test_a_write_that_swallows_its_error_commits_nothing(settings):
    async def careless(connection, rows):
        with contextlib.suppress(Exception):
            await connection.execute("SELECT 1 / 0")

    async def handler(page: Page):
        page.write(careless, ["anything"])

    run, errors, _ = await run_once(settings, handler, "SELECT 1")
    assert (run.phase, run.success) == ("Failed", 0)
    assert "swallowed" in errors["1"]


async def run_with(settings, schema, handler, check, ids):
    app = App()
    job = app.job(source=Ids(), retry=QUICK, name="job")(handler)
    async with engine(settings, app) as e:
        await e.sql(schema)
        run = await e.run(job, ids=ids)
        return {error.key: error.message for error in await e.client.errors(run)}, await e.sql(check)


async def test_lines_may_come_before_their_heads_under_a_deferred_key(settings):
    async def handler(page: Page):
        page.insert("line", [{"id": id} for id in page.records])
        page.insert("head", [{"id": id} for id in page.records if id != 3])

    schema = "CREATE TABLE head (id int PRIMARY KEY); CREATE TABLE line (id int REFERENCES head INITIALLY DEFERRED)"
    errors, rows = await run_with(settings, schema, handler, "SELECT id FROM line ORDER BY id", range(6))
    assert (list(errors), rows) == (["3"], [(0,), (1,), (2,), (4,), (5,)])


async def test_halving_does_not_fail_a_row_for_one_that_comes_later(settings):
    async def handler(page: Page):
        page.insert("staff", [{"id": id, "boss": {2: 99, 6: None}.get(id, 6)} for id in page.records])

    schema = "CREATE TABLE staff (id int PRIMARY KEY, boss int REFERENCES staff)"
    errors, rows = await run_with(settings, schema, handler, "SELECT count(*) FROM staff", range(7))
    assert (list(errors), rows) == (["2"], [(6,)])


async def test_numbers_keep_their_value_and_a_refused_row_is_not_quoted(settings):
    values = {1: {"price": 19.99}, 2: {"n": Decimal("2.9")}, 3: {"price": -1, "note": "sk_live_1"}}

    async def handler(page: Page):
        page.insert("item", [{"id": id} | values[id] for id in page.records])

    schema = "CREATE TABLE item (id int, price numeric CHECK (price > 0), n int, note text)"
    errors, rows = await run_with(settings, schema, handler, "SELECT price FROM item", values)
    assert (rows, "has a fraction" in errors["2"], "sk_live" in errors["3"]) == ([(Decimal("19.99"),)], True, False)


async def test_a_write_may_open_a_transaction_of_its_own(settings):
    async def save(connection, rows):
        async with connection.transaction():
            await connection.executemany("INSERT INTO t VALUES ($1)", [(row["id"],) for row in rows])

    async def handler(page: Page):
        page.write(save, [{"id": id} for id in page.records])

    errors, rows = await run_with(settings, "CREATE TABLE t (id int CHECK (id <> 2))", handler, "TABLE t", [1, 2])
    assert (list(errors), rows) == (["2"], [(1,)])


async def missing_file(connection, rows):
    raise FileNotFoundError("rows.csv")


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (lambda page: page.execute("BEGIN; INSERT INTO t VALUES (1); commit;"), "Take out its BEGIN and COMMIT"),
        (lambda page: page.write(missing_file, {"id": 1}), "rows.csv"),
        (lambda page: page.each(print).close(), "was not awaited"),
    ],
)
async def test_a_mistake_fails_the_page_and_writes_nothing(settings, stage, message):
    errors, rows = await run_with(settings, "CREATE TABLE t (id int)", stage, "TABLE t", [1])
    assert (message in errors["1"], rows) == (True, [])


async def test_a_replay_sees_that_the_table_was_altered(settings):
    app = App()

    @app.job(source=Ids())
    async def big(page: Page):
        page.insert("t", [{"id": id} for id in page.records])

    async with engine(settings, app) as e:
        await e.sql("CREATE TABLE t (id int)")
        run = await e.run(big, ids=[1, 2**40])
        await e.sql("ALTER TABLE t ALTER id TYPE bigint")
        assert (run.failed, (await e.client.wait(await e.client.replay(run))).success) == (1, 1)


async def test_a_lone_write_shares_a_statement_with_its_checkpoint_and_still_fails_by_record(settings):
    app = App()

    @app.job(source=Ids(key="account_id"), page_size=2)
    async def job(page: Page):
        page.update("score", [{"account_id": id, "value": -1 if id == 6 else page.number} for id in page.records])

    async with engine(settings, app) as e:
        await e.sql(f"{SCHEMA}; INSERT INTO score SELECT i, 0 FROM generate_series(1, 10) i WHERE i <> 8")
        run = await e.run(job, ids=range(1, 11))
        errors = {error.key: error.message for error in await e.client.errors(run)}
        assert (run.success, set(errors), errors["8"]) == (8, {"6", "8"}, "No row of score has account_id = 8")
        assert await e.sql("SELECT array_agg(value ORDER BY account_id) FROM score") == [([1, 1, 2, 2, 3, 0, 4, 5, 5],)]
        same_commit = f"SELECT account_id FROM score s, {settings.namespace}.runs r WHERE s.xmin = r.xmin ORDER BY 1"
        assert await e.sql(same_commit) == [(9,), (10,)]


@pytest.mark.parametrize(
    "texts",
    [
        ["a,b", "{x}", "NULL", "null", "", " padded ", "[1]", "it's", "é😀", None],
        ['say "hi"', "back\\slash", "two\nlines", "tab\t", "NULL", "", "{", "}", ",", None],
    ],
    ids=["plain", "escaped"],
)
async def test_text_that_looks_like_array_syntax_is_stored_as_it_is(settings, texts):
    async def handler(page: Page):
        page.insert("audit", [{"account_id": id, "note": text} for id, text in enumerate(texts, 1)])

    _, errors, rows = await run_once(settings, handler, "SELECT note FROM audit ORDER BY account_id")
    assert ([note for (note,) in rows], errors) == (texts, {})


@pytest.mark.parametrize("bad_rows", [1, 5, 70])
async def test_exactly_the_refused_rows_fail_whether_or_not_the_error_points_at_them(settings, bad_rows):
    chance = random.Random(bad_rows)
    ids = chance.sample(range(11, 111), 100)
    bad = {id: chance.choice([{"n": -1}, {"code": "long"}]) for id in chance.sample(ids, bad_rows)}

    async def handler(page: Page):
        # Rows carry each other's ids, which misleads the guess.
        rows = [{"id": id, "n": chance.choice(ids), "code": str(chance.choice(ids))} | bad.get(id, {}) for id in ids]
        page.insert("account", rows)

    run, errors, rows = await run_once(settings, handler, "SELECT id FROM account WHERE id > 10", Ids(), ids)
    assert (run.success, set(map(int, errors))) == (100 - bad_rows, set(bad))
    assert {id for (id,) in rows} == set(ids) - set(bad)


async def test_a_row_that_row_level_security_refuses_fails_its_record_alone(settings):
    async def handler(page: Page):
        page.execute("ALTER TABLE score ENABLE ROW LEVEL SECURITY; CREATE POLICY few ON score USING (value <> 2)")
        page.execute("SET LOCAL ROLE pg_write_all_data")  # The tests' own role is above any policy.
        page.insert("score", [{"account_id": id, "value": id} for id in page.records], key="account_id")
        page.execute("RESET ROLE")

    run, errors, rows = await run_once(settings, handler, "SELECT value FROM score ORDER BY 1", Ids(), [1, 2, 3])
    assert (run.success, list(errors), rows) == (2, ["2"], [(1,), (3,)])
    assert "row-level security" in errors["2"]
