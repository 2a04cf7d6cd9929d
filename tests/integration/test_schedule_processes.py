"""Schedules with real heartbeats, workers and processes."""

import asyncio
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from signal import SIGKILL

from orchestrator_events import Heartbeat

from orchestrator import App, Client, Page, TerminalError
from orchestrator.bus.base import FIXED_TOPICS, HEARTBEAT
from orchestrator.bus.wire import to_message
from orchestrator.core.heartbeat import slot_of
from orchestrator.services import open_runtime
from orchestrator.store.migrate import migrate
from orchestrator.testing import Clock
from tests.engine import engine
from tests.processes import Processes
from tests.scheduling import open_bench
from tests.waiting import until

HOUR = timedelta(hours=1)
JOBS = """
import asyncio, pathlib
from orchestrator import App, Page

app = App()

@app.job()
async def tick(page: Page):
    pass

@app.job(at_most_once=True)
async def hang(page: Page):
    pathlib.Path("hanging").touch()
    await asyncio.sleep(600)
"""


def test_the_slot_is_snapped_to_the_tick():
    assert slot_of(datetime(2030, 1, 1, 7, 35, 12, tzinfo=UTC).timestamp(), 300) == datetime(
        2030, 1, 1, 7, 35, tzinfo=UTC
    )


async def heartbeats_pass(database, count=3):
    for _ in range(count):
        since = await database.fetchval("SELECT clock_timestamp()")
        await until(lambda at=since: database.fetchval("SELECT heartbeat_at > $1 FROM ns.leader", at), 60)


async def test_a_firing_is_an_ordinary_run_and_an_idle_system_grows_no_table(settings):
    app, slots = App(), []

    @app.job()
    async def flaky(page: Page):
        slots.append(page.scheduled_for)
        if len(slots) == 1:
            raise TerminalError("the vendor said no")

    async with engine(settings, app) as e:
        database = e.runtime.database
        clock = await Clock.install(database)
        await e.client.job("flaky")
        first = (await e.client.set_schedule("s", flaky, every="1h")).next_run_at

        async def fire():
            count = len(slots)
            await clock.advance("1h")
            await until(lambda: len(slots) > count)
            return await e.client.wait((await e.client.schedule("s")).last_run_id, timeout=60)

        await fire()
        assert "the vendor said no" in (await e.client.schedule("s")).last_error
        statuses = await e.statuses(await fire())
        assert [(s["phase"], s["schedule"]) for s in (statuses[0], statuses[-1])] == [
            ("Started", "s"),
            ("Completed", "s"),
        ]
        assert (slots, (await e.client.schedule("s")).last_error) == ([first, first + HOUR], None)

        async def sizes():
            tables = await database.fetch(
                "SELECT tablename FROM pg_tables WHERE schemaname = $1 AND tablename <> 'job_stats'", settings.namespace
            )  # A worker may still be writing the figures of the runs above.
            return {table: await database.fetchval(f"SELECT count(*) FROM ns.{table}") for (table,) in tables}

        await until(lambda: database.fetchval("SELECT count(*) = 0 FROM ns.outbox"))
        before = await sizes()
        await heartbeats_pass(database, 10)
        assert await sizes() == before
        beats = await e.read(HEARTBEAT, lambda events: len(events) >= 3)
        assert all(datetime.fromisoformat(beat["slot"]).microsecond % 50_000 == 0 for beat in beats)


async def test_replicas_false_heartbeats_and_kills(kafka_settings, tmp_path):
    settings = replace(kafka_settings, lease=3, max_scheduled_runs=10)
    (tmp_path / "jobs.py").write_text(JOBS)
    (tmp_path / "s.toml").write_text("".join(f'[schedules.s{n}]\njob = "tick"\nevery = "1h"\n' for n in range(60)))
    async with open_runtime(settings, "test") as runtime:
        database = runtime.database
        await migrate(database)
        await runtime.bus.create_topics(FIXED_TOPICS)
        clock = await Clock.install(database)

        async def send_false_heartbeats():
            now = await clock.now()
            slots = [now, now, now - 99 * HOUR, now + HOUR, now + 99_999 * HOUR]
            messages = [to_message(Heartbeat(id=slot.isoformat(), time=slot, slot=slot)) for slot in slots]
            await runtime.bus.publish(HEARTBEAT, [*messages, (None, b"not JSON", []), (None, None, [])])

        def runs_reach(count, condition="true"):
            sql = f"SELECT count(*) >= $1 FROM ns.runs WHERE {condition}"
            return until(lambda: database.fetchval(sql, count), 60)

        with Processes(settings, tmp_path) as processes:
            cores = [processes.start("core", "--schedules", "s.toml") for _ in range(3)]
            await asyncio.gather(*(core.logged("Core ready") for core in cores))
            await until(lambda: database.fetchval("SELECT count(error) = 60 FROM ns.schedules"), 60)
            worker = processes.start("worker", "jobs:app")
            await until(lambda: database.fetchval("SELECT count(fire_at) = 60 FROM ns.schedules"), 60)
            await send_false_heartbeats()
            await heartbeats_pass(database)
            assert await database.fetchval("SELECT count(*) FROM ns.runs") == 0

            for round in (1, 2):
                await clock.advance("1h")
                await runs_reach(60 * round - 59)
                await cores.pop(0).stop(SIGKILL)
                await send_false_heartbeats()
                await runs_reach(60 * round, "state = 'completed'")
            await heartbeats_pass(database)
            per_slot = await database.fetch(
                "SELECT count(*), count(DISTINCT schedule), bool_and(created_at >= scheduled_for) FROM ns.runs"
                " GROUP BY scheduled_for"
            )
            assert list(map(tuple, per_slot)) == [(60, 60, True)] * 2
            assert (
                await database.fetchval(
                    """
                SELECT max((SELECT count(*) FROM ns.runs
                            WHERE created_at <= r.created_at AND finished_at > r.created_at))
                FROM ns.runs r
                """
                )
                <= 10
            )

            async with Client(settings=settings) as client:
                await client.set_schedule("hang", "hang", every="10m")
                await clock.advance("10m")
                await until((tmp_path / "hanging").exists, 60)
                await worker.stop(SIGKILL)

                async def last_error():
                    return (await client.schedule("hang")).last_error

                assert "worker was lost" in await until(last_error, 60)
                processes.start("worker", "jobs:app")
                run = await client.wait((await client.schedule("hang")).last_run_id, timeout=60)
                assert (run.phase, await last_error()) == ("Failed", run.last_error)


async def test_the_commands(settings, tmp_path):
    (tmp_path / "s.toml").write_text(
        '[schedules.good]\njob = "tick"\ncron = "0 7 * * mon-fri"\ntimezone = "Europe/Berlin"\n'
        '[schedules.lost]\njob = "tock"\nevery = "1 Day"\n'
        '[schedules.never]\njob = "tick"\ncron = "0 0 31 2 *"\n'
    )
    async with open_bench(settings) as b:
        with Processes(b.runtime.settings, tmp_path) as processes:

            def run(*arguments, code=0):
                return processes.run("schedules", *arguments, code=code)

            dry = await run("apply", "s.toml", "--dry-run", code=1)
            assert "+ lost: tock, every day" in dry.stdout and await b.client.schedules() == []
            applied = await run("apply", "s.toml", code=1)
            assert "3 added." in applied.stdout
            assert [f"'{name}'" in applied.stderr for name in ("good", "lost", "never")] == [False, True, True]
            assert (await run("disable", "good", "--json")).json()["enabled"] is False
            started = (await run("trigger", "good", "--json")).json()
            assert "Its next run is at 2030-" in (await run("enable", "good")).stdout
            table, listed, shown, missing = await asyncio.gather(
                run("list"), run("list", "--json"), run("show", "good"), run("trigger", "god", code=1)
            )
            assert "Monday through Friday (Europe/Berlin)" in table.stdout
            assert [schedule["state"] for schedule in listed.json()] == ["active", "error", "error"]
            assert started["run_id"] in shown.stdout
            assert missing.stderr == "Error: No schedule is named 'god'. Did you mean 'good'?\n"
