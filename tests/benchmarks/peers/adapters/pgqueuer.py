"""PgQueuer on asyncpg and uvloop, with its default durable (logged) tables and LISTEN/NOTIFY."""

import contextlib
import json

import asyncpg
import uvloop
import work
from pgqueuer import AsyncpgDriver, Queries, QueueManager
from work import SETTINGS

WORKER = ["adapters.pgqueuer"]


@contextlib.asynccontextmanager
async def client():
    queries = Queries(AsyncpgDriver(await asyncpg.connect(work.DSN)))
    await queries.install()

    async def submit(runs):
        await queries.enqueue(["page"] * len(runs), [json.dumps(r).encode() for r in runs], [0] * len(runs))

    yield submit


async def worker():
    handler = await work.Async().open()
    db = await asyncpg.connect(work.DSN, server_settings={"plan_cache_mode": SETTINGS["plan_cache_mode"]})
    queries = Queries(AsyncpgDriver(db))  # one connection: a pool was no faster, or slower
    manager = QueueManager(queries)

    @manager.entrypoint("page")
    async def page(job):
        run, cursor, stop = json.loads(job.payload)
        if await handler.page(run, cursor, stop):
            await queries.enqueue("page", json.dumps((run, cursor + 1, stop)).encode())

    await manager.run(batch_size=SETTINGS["batch_size"], max_concurrent_tasks=SETTINGS["concurrency"])


if __name__ == "__main__":
    uvloop.run(worker())
