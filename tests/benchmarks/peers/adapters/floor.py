"""No framework: runs arrive by NOTIFY and loop in memory. No queue, lease, retry or recovery."""

import asyncio
import contextlib
import json

import asyncpg
import uvloop
import work

WORKER = ["adapters.floor"]
CHECKPOINT_MANY = work.CHECKPOINT.replace(
    "VALUES ($1, $2, $3, 1, clock_timestamp())",
    "SELECT *, 1, clock_timestamp() FROM unnest($1::int[], $2::int[], $3::int[])",
)


class Batched(work.Async):
    """Checkpoints that are waiting share one statement. Each page still waits for its commit."""

    def __init__(self):
        self.waiting, self.flusher = [], None

    async def checkpoint(self, *row):
        committed = asyncio.get_running_loop().create_future()
        self.waiting.append((row, committed))
        if self.flusher is None or self.flusher.done():
            self.flusher = asyncio.create_task(self.flush())
        await committed

    async def flush(self):
        while self.waiting:
            batch, self.waiting = self.waiting, []
            await self.sql(CHECKPOINT_MANY, *zip(*(row for row, _ in batch), strict=True))
            for _, committed in batch:
                committed.set_result(None)


@contextlib.asynccontextmanager
async def client():
    yield work.notifier(await asyncpg.connect(work.DSN))


async def worker():
    handler = await (Batched if work.SETTINGS["batched"] else work.Async)().open()

    async def loop(run, cursor, stop):
        while await handler.page(run, cursor, stop):
            cursor += 1

    async with asyncio.TaskGroup() as tasks:

        def arrived(_db, _pid, _channel, payload):
            for run in json.loads(payload):
                tasks.create_task(loop(*run))

        db = await asyncpg.connect(work.DSN)
        await db.add_listener("runs", arrived)
        await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(worker())
