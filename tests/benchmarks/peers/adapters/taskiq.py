"""Taskiq on Redis streams (hiredis, uvloop): acknowledged after execution, no results."""

import asyncio
import contextlib

import work
from taskiq import TaskiqEvents
from taskiq_redis import RedisStreamBroker
from work import SETTINGS

WORKER = [
    "taskiq",
    "worker",
    "adapters.taskiq:broker",
    "--workers=1",
    "--log-level=ERROR",
    "--no-parse",
    "--ack-type=when_executed",
    f"--max-async-tasks={SETTINGS['concurrency']}",
    f"--max-prefetch={SETTINGS['prefetch']}",
]
broker = RedisStreamBroker(
    work.JOB["redis"], xread_count=SETTINGS["xread_count"], max_connection_pool_size=1000, socket_timeout=None
)
handler = work.Async()


@broker.on_event(TaskiqEvents.WORKER_STARTUP)
async def startup(_state):
    await handler.open()


@broker.task(task_name="page")
async def page(run, cursor, stop):
    if await handler.page(run, cursor, stop):
        await page.kiq(run, cursor + 1, stop)


@contextlib.asynccontextmanager
async def client():
    async def send(runs):
        for run in runs:
            await page.kiq(*run)

    async def submit(runs):  # no bulk submit: several senders at once instead
        n = min(len(runs), SETTINGS["senders"])
        await (send(runs) if n == 1 else asyncio.gather(*(send(runs[i::n]) for i in range(n))))

    await broker.startup()
    yield submit
    await broker.shutdown()
