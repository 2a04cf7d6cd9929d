"""Two million ids through `start --ids-file`, and the worker's memory: `python -m tests.benchmarks.ids`."""

import asyncio
import os
import random
import tempfile
import time
import uuid
from pathlib import Path

import psutil

from orchestrator import Client, Settings
from tests.processes import Processes
from tests.servers.kafka import provide_kafka
from tests.servers.postgres import LocalPostgres

COUNT = 2_000_000
JOBS = """
from orchestrator import App, Ids, Page

app = App()

@app.job(source=Ids(), page_size=1000, lanes=4)
async def integers(page: Page[int]): ...

@app.job(source=Ids(), page_size=1000, lanes=4)
async def texts(page: Page[str]): ...
"""


async def measure(settings, folder):
    (folder / "jobs.py").write_text(JOBS)
    numbers = random.Random(1).sample(range(10**9), COUNT)
    (folder / "integers").write_text("\n".join(map(str, numbers)))
    (folder / "texts").write_text("id,name\n" + "\n".join(f"A{number:09},Acme" for number in numbers))
    with Processes(settings, folder) as cli:
        await cli.run("migrate")
        cli.start("core")
        worker = cli.start("worker", "jobs")
        await worker.logged("Worker ready")
        for job in ("integers", "texts"):
            began, spent = time.perf_counter(), sum(os.times()[2:4])
            await cli.run("start", job, "--ids-file", job, "--id", job)
            started, spent, memory = time.perf_counter() - began, sum(os.times()[2:4]) - spent, 0
            async with Client(settings=settings) as client:
                async for run in client.follow(job):  # noqa: B007
                    memory = max(memory, psutil.Process(worker.pid).memory_info().rss)
            assert (run.phase, run.success) == ("Completed", COUNT)
            ended = time.perf_counter() - began
            print(f"{job}: started in {started:.1f} s ({spent:.1f} s of the command's CPU), ended at {ended:.1f} s")
            print(f"  the worker held at most {memory / 1e6:.0f} MB")


if __name__ == "__main__":
    with LocalPostgres() as postgres, provide_kafka() as kafka, tempfile.TemporaryDirectory() as folder:
        settings = Settings(database_url=postgres.url, kafka_servers=kafka, namespace=f"bench{uuid.uuid4().hex[:8]}")
        asyncio.run(measure(settings, Path(folder)))
