"""What retention deletes, what it spares, and that it is safe beside replays and other replicas."""

import asyncio
import contextlib
import random
from dataclasses import replace

import pytest

from orchestrator import App, Conflict, Ids, NotFound, Page, TerminalError
from orchestrator.core.retention import Sweep, keep_retention
from orchestrator.services import open_runtime
from orchestrator.store import retention
from orchestrator.store.dead_letters import add_dead_letter, resolve_dead_letter
from orchestrator.store.journal import Journal
from orchestrator.store.replay import replay_run
from orchestrator.store.starts import new_id
from orchestrator.testing import Clock
from tests.engine import engine
from tests.waiting import until

TABLES = [remains.table for remains in retention.REMAINS]


@pytest.fixture
async def runtime(settings, database):
    async with open_runtime(replace(settings, retention=3600), "test") as runtime:
        yield runtime


async def add_run(database, age="2 hours", *, live=False, errors=0, **columns):
    id = new_id()
    names = "".join(f", {name}" for name in columns)
    values = "".join(f", ${number}" for number, _ in enumerate(columns, 4))
    await database.execute(
        f"""
        INSERT INTO ns.runs (id, created_at, updated_at, finished_at, open_lanes, job, state, phase, message, params
                             {names})
        SELECT $1, at, at, CASE WHEN NOT $3 THEN at END, 0, 'job', CASE WHEN $3 THEN 'running' ELSE 'failed' END,
               'Failed', '', '{{}}' {values}
        FROM (SELECT ns.clock() - $2::text::interval AS at) moment
        """,
        *(id, age, live, *columns.values()),
    )
    await database.execute(
        """
        INSERT INTO ns.record_errors (run_id, page, lane, attempt, key, item, cause, message)
        SELECT $1, 1, 0, 1, n::text, n::text, 'bad', 'bad' FROM generate_series(1, $2) n
        """,
        *(id, errors),
    )
    return id


async def ids_in(database, table="runs", column="id"):
    return {row[0] for row in await database.fetch(f"SELECT DISTINCT {column}::text FROM ns.{table}")}


async def sweep_fully(runtime):
    while await Sweep(runtime).run():
        pass


async def test_core_prunes_a_real_run_with_all_its_rows_once_its_dead_letter_is_resolved(settings):
    app = App()

    @app.job(source=Ids(), page_size=1, max_failed=0)
    async def refuse(page: Page):
        if page.records == [1]:
            raise TerminalError("no")

    async with engine(replace(settings, retention=5), app) as e:
        database = e.runtime.database
        clock = await Clock.install(database)
        spared, clean = await e.run(refuse, ids=[1, 2, 3]), await e.run(refuse, ids=[2])
        await clock.advance("1h")

        async def only(*run_ids):
            return await ids_in(database) == set(run_ids) and not await ids_in(database, "pruned_runs", "run_id")

        await until(lambda: only(spared.run_id))
        for table in TABLES:
            assert await ids_in(database, table, "run_id") == {spared.run_id}, table
        with pytest.raises(NotFound):
            await e.client.get(clean)

        await e.client.resolve_dead_letters(replay=False)
        await until(only)
        for table in TABLES:
            assert not await ids_in(database, table, "run_id"), table


async def test_what_is_spared(runtime, database):
    old, forgotten = await add_run(database), await add_run(database, "16 days", command_id="old")
    scheduled = [await add_run(database, schedule="nightly") for _ in range(retention.KEPT_PER_SCHEDULE + 2)]
    root = await add_run(database)
    middle = await add_run(database, parent_id=root, original_id=root)
    tip = await add_run(database, live=True, parent_id=middle, original_id=root)
    starter, lettered, slow = [await add_run(database) for _ in range(3)]
    await add_dead_letter(database, "page", "no", run_id=lettered)
    await database.execute("UPDATE ns.runs SET finished_at = ns.clock() WHERE id = $1", slow)
    spared = {
        *(root, middle, tip, lettered, slow, *scheduled[2:]),
        await add_run(database, live=True, parent_id=starter),
        await add_run(database, "14 days", command_id="may still be in the topic"),
        await add_run(database, "59 minutes"),
    }
    assert await Sweep(runtime).run() == len([old, forgotten, starter, *scheduled[:2]])
    assert await ids_in(database) == spared

    await database.execute("UPDATE ns.runs SET finished_at = created_at, state = 'failed' WHERE id = $1", tip)
    await sweep_fully(runtime)
    assert await ids_in(database) == spared - {root, middle, tip}


async def test_a_replay_under_way_keeps_its_run_and_a_late_one_is_refused(runtime, database):
    taken, lost = await add_run(database, errors=3), await add_run(database, errors=3)
    async with database.transaction() as queries:
        replay = await replay_run(queries, taken)
        assert await Sweep(runtime).run() == 1
    assert await Sweep(runtime).run() == 0
    assert await ids_in(database) == {taken, replay}
    assert await ids_in(database, "record_errors", "run_id") == {taken}
    with pytest.raises(Conflict, match="pruned"):
        async with database.transaction() as queries:
            await replay_run(queries, lost)


@pytest.mark.parametrize("seed", range(3))
async def test_racing_replays_get_all_or_nothing_and_interrupted_sweeps_leave_nothing(
    runtime, database, monkeypatch, seed
):
    chance = random.Random(seed)
    monkeypatch.setattr(retention, "RUNS", 4)
    monkeypatch.setattr(retention, "REMAINS", [remains._replace(rows=7) for remains in retention.REMAINS])
    errors = {await add_run(database, errors=count): count for count in chance.choices(range(1, 20), k=20)}
    replays = {}

    async def replay_some():
        for run_id in chance.sample(list(errors), 12):
            with contextlib.suppress(Conflict):
                async with database.transaction() as queries:
                    replays[run_id] = await replay_run(queries, run_id)

    async def sweep_in_fits():
        for _ in range(4):
            with contextlib.suppress(TimeoutError, retention.Busy):
                await asyncio.wait_for(Sweep(runtime).run(), chance.uniform(0, 0.1))

    async def swept():
        with contextlib.suppress(retention.Busy):  # The server may not have noticed the last interruption yet.
            return await Sweep(runtime).run() == 0

    await asyncio.gather(replay_some(), sweep_in_fits(), sweep_in_fits())
    await until(swept)
    assert await ids_in(database) == {*replays, *replays.values()}
    kept = await database.fetch("SELECT run_id::text, count(*) FROM ns.record_errors GROUP BY 1")
    totals = await database.fetch("SELECT parent_id::text, total FROM ns.runs WHERE parent_id IS NOT NULL")
    assert dict(map(tuple, kept)) == dict(map(tuple, totals)) == {run_id: errors[run_id] for run_id in replays}


async def test_no_statement_deletes_more_than_a_batch(runtime, database):
    await add_run(database, errors=3)
    await add_run(database, errors=2 * retention.ROWS + 1)
    await add_run(database, errors=3)
    recent = await add_run(database, "1 minute", errors=3)
    async with database.acquire() as connection:
        await connection.execute(
            f"""
            CREATE TABLE deletions (rows bigint);
            CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO deletions SELECT count(*) FROM gone; RETURN NULL; END';
            CREATE TRIGGER note AFTER DELETE ON {database.namespace}.record_errors
            REFERENCING OLD TABLE AS gone EXECUTE FUNCTION note()
            """
        )
    await Sweep(runtime).run()
    assert [row[0] for row in await database.fetch("SELECT rows FROM deletions")] == [retention.ROWS, retention.ROWS, 7]
    assert await ids_in(database, "record_errors", "run_id") == {recent}


async def test_letters_commands_statistics_and_the_journal_are_pruned_by_their_own_ages(runtime, database):
    clock, journal = await Clock.install(database), Journal(database)
    letters = {name: new_id() for name in ("open", "replayed", "discarded", "command", "just resolved")}
    for name, id in letters.items():
        await add_dead_letter(database, "command" if name == "command" else "delivery", name, id=id)
        if name not in ("open", "just resolved"):
            await resolve_dead_letter(database, id, "replayed" if name == "replayed" else "discarded")
    await database.execute("INSERT INTO ns.obeyed_commands (id) VALUES ('pause')")
    await database.execute("INSERT INTO ns.delivery_receipts VALUES ('audit', $1, 1)", new_id())
    paused = await add_run(database, live=True)
    await database.execute("INSERT INTO ns.delivery_receipts VALUES ('of a live run', $1, 1)", paused)
    statistics = "INSERT INTO ns.job_stats VALUES (ns.clock(), $1, 0, 0, 0, 0, 0, 0, 0, 0, 0)"
    await database.execute(statistics, "old")
    await journal.append("status", 1, b"old")
    await database.execute("UPDATE ns.journal_batches SET created_at = now() - interval '8 days'")
    await journal.append("status", 1, b"new")
    await clock.advance("2h")
    await database.execute(statistics, "new")
    await resolve_dead_letter(database, letters["just resolved"], "discarded")

    await Sweep(runtime).run()
    assert await ids_in(database, "dead_letters", "reason") == {"open", "command", "just resolved"}
    assert await ids_in(database, "obeyed_commands") == {"pause"}
    assert await ids_in(database, "job_stats", "job") == {"new"}
    assert [payload for *_, payload in await journal.read("status", 0)] == [b"new"]

    await clock.advance("15d")
    await Sweep(runtime).run()
    assert await ids_in(database, "dead_letters", "reason") == {"open"}
    assert not await ids_in(database, "obeyed_commands")
    assert await ids_in(database, "delivery_receipts", "subscriber") == {"audit", "of a live run"}

    await clock.advance("15d")
    await Sweep(runtime).run()
    assert await ids_in(database, "delivery_receipts", "subscriber") == {"of a live run"}


async def test_a_retention_of_zero_keeps_everything(runtime, database):
    run_id = await add_run(database, "10 years")
    await keep_retention(replace(runtime, settings=replace(runtime.settings, retention=0)))
    assert await ids_in(database) == {run_id}
