"""Subscribers in the test's own process, fed with made-up status events."""

import contextlib
import uuid
from datetime import UTC, datetime

from orchestrator_events import JobStatus

from orchestrator.bus.base import STATUS
from orchestrator.bus.wire import to_message
from orchestrator.services import open_runtime, serving
from orchestrator.store.migrate import migrate
from orchestrator.subscribers.service import subscriber_service
from tests.waiting import until

PATIENCE = 60


def new_run() -> str:
    return str(uuid.uuid4())


def status(run_id, sequence=1, phase="Progress", job="enrich", **fields) -> JobStatus:
    counts = {"success": 0, "failed": 0, "skipped": 0} | fields
    id, now = f"{run_id}:{sequence}", datetime.now(UTC)
    return JobStatus(id=id, time=now, run_id=run_id, job=job, phase=phase, sequence=sequence, **counts)


def story(run_id, length) -> list[JobStatus]:
    return [status(run_id, sequence) for sequence in range(1, length + 1)]


class Stage:
    """A migrated database and a status topic, with no core and no worker."""

    def __init__(self, runtime):
        self.settings, self.database, self.bus = runtime.settings, runtime.database, runtime.bus

    async def publish(self, *statuses):
        await self.bus.publish(STATUS, [to_message(each) for each in statuses])

    async def rows(self, sql, *args):
        return [tuple(row) for row in await self.database.fetch(sql, *args)]

    async def count(self, table):
        return await self.database.fetchval(f"SELECT count(*) FROM {table}")

    async def until_count(self, table, expected):
        async def reached():
            return await self.count(table) == expected

        await until(reached, PATIENCE, f"{expected} rows in {table}")

    @contextlib.asynccontextmanager
    async def subscribing(self, app, context=None, settings=None):
        """A replica of its own, as after a restart. Yields once its subscribers are registered."""
        async with open_runtime(settings or self.settings, "subscriber") as runtime:
            if not self.settings.kafka_servers:
                runtime.bus = self.bus
            async with serving(runtime, [subscriber_service(app, context)]):
                await until(
                    lambda: runtime.health.parts and len(runtime.health.parts) >= len(app.subscribers), PATIENCE
                )
                yield runtime


@contextlib.asynccontextmanager
async def stage(settings):
    async with open_runtime(settings, "test") as runtime:
        await migrate(runtime.database)
        await runtime.bus.create_topics([STATUS])
        yield Stage(runtime)
