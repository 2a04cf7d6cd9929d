"""Each short cut of the hot path gives what the long way round would."""

import asyncio
import random
from dataclasses import replace

import pytest

from orchestrator import App, Page
from orchestrator.bus.rendering import continuation_messages
from orchestrator.store import lanes, outbox, stalls, starts, workers
from orchestrator.store.catalog import register_job, set_job_paused
from orchestrator.store.control import control_run
from orchestrator.store.database import Database
from orchestrator.store.migrate import migrate
from orchestrator.worker import intake, notices
from orchestrator.worker.shared_commits import SharedCommits
from orchestrator.worker.timeouts import Timeouts
from tests.engine import engine
from tests.integration.test_plans import new_runs
from tests.waiting import until


async def no_core(runtime):
    await runtime.stopping.wait()


async def commit_a_page_of_each(database, runs, seed, state, commit):
    """The runs' states are drawn from the seed. Returns the answers and all that was stored."""
    chance, checkpoints = random.Random(seed), []
    await migrate(database)
    await register_job(database, "job", "default", {})
    await starts.insert_runs(database, runs)
    await lanes.claim_lanes(database, starts.new_id(), [lanes.Wanted(run.row.id, 0, 1, 1, "job") for run in runs], 0)

    def rarely(odd, usual):
        return odd if chance.random() < 0.08 else usual

    for token, run in enumerate(runs):
        await database.execute(
            """
            UPDATE ns.runs SET success = $2, failed = $3, skipped = $4, total = $5, open_lanes = $6, watermark = $7,
                               watermark_key = id WHERE id = $1
            """,
            *(run.row.id, chance.randrange(3), rarely(2, 0), chance.randrange(3), chance.choice([None, 9])),
            *(rarely(2, 1), rarely("7", None)),
        )
        if action := rarely(chance.choice(["pause", "cancel"]), None):
            async with database.transaction() as queries:
                await control_run(queries, run.row.id, action)
        fence = (run.row.id, rarely(1, 0), rarely(token + 1000, token), rarely(1, 0))
        position = (rarely("ready", state), "page", 1, 1, 0, None, None, None, None, None, None)
        counts = (chance.randrange(3), rarely(1, 0), chance.randrange(3), 1)
        checkpoints.append((*fence, *position, *counts, "Progress", "Done", None, rarely(1, None), rarely(True, False)))

    if seed == 2:
        await set_job_paused(database, "job", True)
    answers = await commit(checkpoints)
    outcomes = [
        "fenced" if isinstance(answer, lanes.Fenced) else "done" not in checkpoint and checkpoint[0] in answer
        for checkpoint, answer in zip(checkpoints, answers, strict=True)
    ]
    times = "- 'created_at' - 'updated_at' - 'finished_at' - 'due_at' - 'worker'"
    tables = [
        await database.fetch(f"SELECT (to_jsonb(t) {times})::text FROM ns.{table} t ORDER BY 1")
        for table in ("runs", "lanes", "watermarks")
    ]
    _, statuses, _ = await outbox.read_outbox(database, "status")
    return outcomes, tables, sorted((tuple(status)[:-1] for status in statuses), key=lambda status: status[0])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("state", ["done", "running"])
async def test_pages_commit_alike_in_a_batch_and_one_by_one(settings, state, seed):
    """Last pages have a short cut in a batch, and pages that go on have one alone."""
    runs, other = new_runs(100), replace(settings, namespace=f"{settings.namespace}b")
    async with Database(settings) as batched, Database(other) as single:

        async def in_a_batch(checkpoints):
            commits = SharedCommits(batched)
            try:
                each = (commits.commit(checkpoint, alone=False) for checkpoint in checkpoints)
                return await asyncio.gather(*each, return_exceptions=True)
            finally:
                commits.close()

        async def one_by_one(checkpoints):
            each = (asyncio.gather(lanes.commit_pages(single, [one]), return_exceptions=True) for one in checkpoints)
            return [(await answer)[0] for answer in each]

        expected = await commit_a_page_of_each(single, runs, seed, state, one_by_one)
        assert await commit_a_page_of_each(batched, runs, seed, state, in_a_batch) == expected
        assert "fenced" in expected[0]
        assert state != "done" or await batched.fetchval(
            "SELECT count(*) FROM ns.outbox WHERE (statuses[1]).phase = 'Progress' AND (statuses[size]).phase = $1",
            "Completed",
        )


@pytest.fixture
def app(monkeypatch):
    monkeypatch.setattr(intake, "_OVERDUE_AFTER", 3600)
    app = App()

    @app.job()
    async def lone(page: Page):
        pass

    return app


async def listeners(e, count):
    def listening():
        return sum(worker._notices._listening is not None for worker in e.runtime.health.parts) == count

    await until(listening)


async def test_a_lone_start_is_begun_without_the_relay_by_the_worker_that_owns_it(kafka_settings, app):
    async with engine(kafka_settings, app, workers=2, core=no_core) as e:
        await listeners(e, 2)
        consumers = await until(
            lambda: (
                all(found := [w._intake._consumer for w in e.runtime.health.parts])
                and all(consumer.assignment for consumer in found)
                and found
            )
        )
        runs = [await e.run("lone") for _ in range(20)]
        keys = [key for key, _, _ in continuation_messages((run.run_id, "lone", 0, 1, 1, None) for run in runs)]
        shares = [sum(consumer.receives("work.default", key) for key in keys) for consumer in consumers]

        def pages():
            return [worker.stations["lone"].meter.so_far()["pages"] for worker in e.runtime.health.parts]

        await until(lambda: sum(pages()) == 20)
        assert pages() == shares


async def test_a_worker_stops_listening_while_notices_come_thick(settings, app, monkeypatch):
    monkeypatch.setattr(notices, "_REST", 3600)
    async with engine(settings, app, core=no_core) as e:
        await listeners(e, 1)
        await e.runtime.database.execute("SELECT pg_notify('ns.outbox', n::text) FROM generate_series(1, 500) n")
        await listeners(e, 0)
        e.runtime.health.parts[0]._notices._resting_until = 0
        await listeners(e, 1)
        assert (await e.run("lone")).phase == "Completed"


async def test_a_notice_that_is_not_ours_is_ignored(settings, app):
    async with engine(settings, app, core=no_core) as e:
        await listeners(e, 1)
        await e.runtime.database.execute("SELECT pg_notify('ns.outbox', $1)", f"1 {'x' * 36} lone 0 1 1")
        assert (await e.run("lone")).phase == "Completed"


async def test_a_lapsed_workers_listener_is_ended_and_comes_back(settings, app):
    async with engine(settings, app, core=no_core) as e:
        await listeners(e, 1)
        heard = e.runtime.health.parts[0]._notices
        first = heard._listening
        async with Database(settings) as core:
            await workers.end_lapsed_workers(core, everyone=True)
        await until(lambda: first.is_closed() and heard._listening is not first)


async def test_a_listener_that_has_stopped_reading_is_cut_off(settings, database):
    async with Database(settings, name="orchestrator worker frozen") as frozen:
        connection = await frozen.connect()
        await outbox.listen_for_work(connection, settings.namespace, lambda _: None)
        assert await stalls.end_stalled_sessions(database, 3600) == []
        connection._transport.pause_reading()

        async def ended_after_more_notices():
            await database.execute(
                "SELECT pg_notify('ns.outbox', repeat('x', 7000) || n) FROM generate_series(1, 200) n"
            )
            return await stalls.end_stalled_sessions(database, 3600)

        assert await until(ended_after_more_notices) == ["orchestrator worker frozen"]
        connection.terminate()


async def test_timeouts_on_one_timer_expire_in_turn_and_never_early():
    timeouts, loop, expired = Timeouts(0.02), asyncio.get_running_loop(), []

    def start(name):
        began = loop.time()
        timeouts.start(name, lambda: expired.append((name, loop.time() >= began + 0.02)))

    start("stopped")
    timeouts.stop("stopped")
    await asyncio.sleep(0.005)
    start("first")
    await asyncio.sleep(0.005)
    start("second")
    await until(lambda: len(expired) == 2)
    start("after a rest")
    await until(lambda: len(expired) == 3)
    assert expired == [("first", True), ("second", True), ("after a rest", True)]
