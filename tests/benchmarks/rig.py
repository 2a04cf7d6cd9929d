"""A deployment to measure: durable PostgreSQL, Kafka, and core and workers as processes of their own."""

import contextlib
import os
import uuid
from dataclasses import replace
from pathlib import Path

import psutil

from orchestrator import Client, Settings
from tests.processes import Processes
from tests.servers.kafka import LocalKafka
from tests.servers.postgres import LocalPostgres

ROOT = Path(__file__).parents[2]
APP = "tests.benchmarks.jobs:app"


@contextlib.contextmanager
def servers():
    """Those named for the tests, or else local ones. Not the tests' own PostgreSQL, which does not flush."""
    url, kafka = os.environ.get("ORCHESTRATOR_TEST_DATABASE_URL"), os.environ.get("ORCHESTRATOR_TEST_KAFKA_SERVERS")
    with contextlib.ExitStack() as stack:
        url = url or stack.enter_context(LocalPostgres(parent=Path("/var/tmp"))).url
        kafka = kafka or stack.enter_context(LocalKafka(benchmark=True)).servers
        yield Settings(database_url=url, kafka_servers=kafka)


class Rig:
    def __init__(self, processes, client):
        self.processes, self.client, self.core, self.workers = processes, client, None, []

    async def add_workers(self, count, *options):
        added = [self.processes.start("worker", APP, *options) for _ in range(count)]
        self.workers += added
        for worker in added:
            await worker.logged("Worker ready")

    async def settle(self):
        """Until work comes by the bus, and not a second late from the safety net."""
        while max([await self.seconds(await self.client.start("nothing")) for _ in range(8)]) > 0.3:
            pass

    async def seconds(self, run):
        run = await self.client.wait(run)
        assert run.phase == "Completed", run
        return (run.finished_at - run.created_at).total_seconds()

    async def sql(self, sql):
        async with self.client.database.acquire() as connection:
            return await connection.execute(sql, timeout=3600)


def cpu_seconds(process):
    return sum(psutil.Process(process.pid).cpu_times()[:2])


def megabytes(process):
    return psutil.Process(process.pid).memory_info().rss / 2**20


@contextlib.asynccontextmanager
async def deployed(settings, *options, workers=1, local_bus=False):
    settings = replace(settings, namespace=f"bench{uuid.uuid4().hex[:8]}")
    with Processes(settings, ROOT) as processes:
        await processes.run("migrate")
        async with Client(settings=settings) as client:
            rig = Rig(processes, client)
            if local_bus:
                rig.workers = [processes.start("dev", APP, *options, settings=replace(settings, kafka_servers=None))]
                await rig.workers[0].logged("Worker ready")
            else:
                rig.core = processes.start("core")
                await rig.add_workers(workers, *options)
            await rig.settle()
            yield rig
            for process in processes.started:
                process.end()
            await rig.sql(f"DROP SCHEMA {settings.namespace} CASCADE")
