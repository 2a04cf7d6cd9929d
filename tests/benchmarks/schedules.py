"""The cost of 100,000 schedules, with the cap out of the way: `python -m tests.benchmarks.schedules`."""

import asyncio
import contextlib
import statistics
import tempfile
import time
import uuid
from datetime import timedelta
from pathlib import Path

from orchestrator.settings import Settings
from tests.scheduling import START, open_bench
from tests.servers.postgres import provide_postgres

TOTAL = 100_000


@contextlib.contextmanager
def timed(what):
    began = time.perf_counter()
    yield
    print(f"{what}: {time.perf_counter() - began:.3f} s", flush=True)


async def idle(b, what):
    seconds = []
    for _ in range(300):
        began = time.perf_counter()
        await b.beat()
        seconds.append(time.perf_counter() - began)
    print(f"{what}: median {statistics.median(seconds) * 1000:.2f} ms, 95% {sorted(seconds)[285] * 1000:.2f} ms")


async def measure(url: str, file: Path) -> None:
    settings = Settings(database_url=url, namespace=f"bench{uuid.uuid4().hex[:8]}", max_scheduled_runs=TOTAL)
    async with open_bench(settings) as b:
        # Plans are first made on a nearly empty table, as they are in a new deployment.
        await b.client.set_schedule("warm", "tick", every="1s", overlap="allow")
        for second in range(10):
            await b.beat_at(seconds=second)
            await b.client.schedules(limit=200)
        await b.client.disable_schedule("warm")
        await b.set_clock(START)
        file.write_text(
            "".join(
                f'[schedules.s{n}]\njob = "report"\nparams = {{ region = "r{n}" }}\n'
                f'every = "{"7h" if n < 1000 else "8h" if n < 11_000 else "30d"}"\n'
                for n in range(TOTAL)
            )
        )
        with timed(f"read and apply {TOTAL:,} schedules"):
            b.scheduler = await b.replica(file)
        await idle(b, "idle heartbeat, with the file watched")
        for hours, due in ((7, 1000), (8, 10_000)):
            before = await b.live()
            with timed(f"{due:,} due at once"):
                await b.beat_at(START + timedelta(hours=hours))
            assert await b.live() - before == due
        await idle(b, "idle heartbeat afterwards")
        for limit in (200, None):
            with timed(f"list {limit or TOTAL:,}"):
                await b.client.schedules(limit=limit)
        await b.database.execute(f"DROP SCHEMA {settings.namespace} CASCADE")


if __name__ == "__main__":
    with provide_postgres() as url, tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(url, Path(folder) / "schedules.toml"))
