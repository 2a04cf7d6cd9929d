"""Core, a worker and a client in the test's own process."""

import contextlib
from collections.abc import AsyncIterator

import orjson
from orchestrator_events import FINAL_PHASES

from orchestrator import App, Client, Retry
from orchestrator.bus.base import FIXED_TOPICS, STATUS
from orchestrator.core.service import run_core
from orchestrator.services import open_runtime, serving, worker_service
from orchestrator.store.migrate import migrate
from tests.waiting import until

QUICK = Retry(attempts=3, delay="10ms", factor=1)


class Engine:
    def __init__(self, runtime, client):
        self.runtime, self.client = runtime, client

    async def sql(self, sql, *args):
        """Runs the test's own SQL. Without arguments, it may be several statements if it returns no rows."""
        async with self.runtime.database.acquire() as connection:
            if ";" in sql and not args:
                return await connection.execute(sql)
            return [tuple(row) for row in await connection.fetch(sql, *args)]

    async def run(self, job, params=None, **options):
        return await self.client.wait(await self.client.start(job, params, **options), timeout=60)

    async def read(self, topic, enough):
        """The topic's events from its beginning, once `enough(events)` holds."""
        events = []
        async with self.runtime.bus.consume([topic], group=None, start="earliest") as consumer:

            async def caught_up():
                events.extend(orjson.loads(record.value) for record in await consumer.poll(0.05))
                return enough(events)

            await until(caught_up)
        return events

    async def statuses(self, run):
        """The run's status events, up to its final one."""

        def own(events):
            return [event for event in events if event["run_id"] == run.run_id]

        return own(await self.read(STATUS, lambda events: any(e["phase"] in FINAL_PHASES for e in own(events))))


@contextlib.asynccontextmanager
async def engine(
    settings, app: App, *, concurrency=None, workers=1, services=(), core=run_core
) -> AsyncIterator[Engine]:
    """On the local bus, or on Kafka if the settings name it."""
    async with open_runtime(settings, "test") as runtime, app.open_context() as context:
        await migrate(runtime.database)
        await runtime.bus.create_topics(FIXED_TOPICS)
        working = [worker_service(app, context, concurrency) for _ in range(workers if app.jobs else 0)]
        async with serving(runtime, [*working, *services, core]), Client(settings=settings) as client:
            yield Engine(runtime, client)
