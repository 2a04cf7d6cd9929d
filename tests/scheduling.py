"""A scheduler that is stepped by hand against a clock that stands still. No worker runs, so tests end the runs."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from orchestrator import Client
from orchestrator.core.scheduler import Scheduler
from orchestrator.services import open_runtime
from orchestrator.store.catalog import Catalog, register_job
from orchestrator.store.migrate import migrate
from orchestrator.store.starts import new_id

START = datetime(2030, 1, 31, 7, 35, 12, tzinfo=UTC)
REGION = {
    "type": "object",
    "properties": {"region": {"type": "string"}, "pin": {"type": "string"}},
    "required": ["region"],
    "additionalProperties": False,
}


class Bench:
    def __init__(self, runtime, client):
        self.runtime, self.client, self.database = runtime, client, runtime.database
        self.now = START

    async def replica(self, file=None, **settings):
        runtime = replace(self.runtime, settings=replace(self.runtime.settings, **settings))
        scheduler = Scheduler(runtime, Catalog(self.database), file)
        await scheduler.start()
        return scheduler

    async def register(self, job, schema=None, *, worker=True, ids="refused"):
        await register_job(
            self.database, job, "default", {"params_schema": schema, "ids": ids, "secret_params": ["pin"]}
        )
        if worker:
            await self.database.execute(
                "INSERT INTO ns.workers (id, name, application_name, jobs, queues, concurrency, expires_at)"
                " VALUES ($1, 'test', 'test', $2, '{default}', 1, now() + interval '1 day')",
                *(new_id(), [job]),
            )

    async def set_clock(self, moment):
        self.now = moment
        await self.database.execute("UPDATE ns.test_time SET at = $1", moment)

    async def beat(self, scheduler=None):
        scheduler = scheduler or self.scheduler
        await scheduler.on_heartbeat()
        while await scheduler.run_once():
            pass

    async def beat_at(self, moment=None, **after_start):
        await self.set_clock(moment or START + timedelta(**after_start))
        await self.beat()

    async def end_runs(self, phase="Completed", message="Completed", limit=None):
        await self.database.execute(
            """
            SELECT ns.end_runs(ARRAY(
                SELECT (id, $1, $2)::ns.ending FROM ns.runs WHERE finished_at IS NULL ORDER BY id LIMIT $3))
            """,
            *(phase, message, limit),
        )

    async def slots(self, name):
        return [run.scheduled_for for run in reversed(await self.client.runs(schedule=name, limit=10_000))]

    async def live(self):
        return await self.database.fetchval("SELECT count(*) FROM ns.runs WHERE finished_at IS NULL")


@contextlib.asynccontextmanager
async def open_bench(settings) -> AsyncIterator[Bench]:
    """With the jobs `tick`, and `report`, which needs a region."""
    settings = replace(settings, heartbeat=1, job_grace=0)
    async with open_runtime(settings, "test") as runtime:
        await migrate(runtime.database)
        await runtime.database.execute("CREATE TABLE ns.test_time AS SELECT now() AS at")
        await runtime.database.execute(
            "CREATE OR REPLACE FUNCTION ns.clock() RETURNS timestamptz LANGUAGE sql AS 'SELECT at FROM ns.test_time'"
        )
        async with Client(settings=settings) as client:
            bench = Bench(runtime, client)
            await bench.set_clock(START)
            await bench.register("tick")
            await bench.register("report", REGION)
            bench.scheduler = await bench.replica()
            yield bench
