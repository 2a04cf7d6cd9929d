"""How many StartRun commands a second core turns into runs: `python -m tests.benchmarks.commands`.

Core is a real process, and relays each run's `Started` and first continuation as it goes. No worker runs.
"""

import argparse
import asyncio
import json
import tempfile
import time
import uuid
from pathlib import Path

from pydantic import BaseModel

from orchestrator import App, Page, Settings
from orchestrator.bus.base import COMMANDS, FIXED_TOPICS, STATUS
from orchestrator.jobs.job import Types
from orchestrator.services import open_runtime
from orchestrator.store.catalog import register_job
from orchestrator.store.migrate import migrate
from tests.processes import Processes
from tests.servers.kafka import provide_kafka
from tests.servers.postgres import LocalPostgres
from tests.waiting import until

app = App()


class Params(BaseModel):
    n: int


@app.job()
async def nothing(page: Page[None, Params]): ...


def starts(prefix, count):
    commands = ({"type": "StartRun", "id": f"{prefix}-{n}", "job": "nothing", "params": {"n": n}} for n in range(count))
    return [(command["id"].encode(), json.dumps(command).encode(), []) for command in commands]


async def measure(settings, folder, count):
    async with open_runtime(settings, "benchmark") as runtime:
        database, bus = runtime.database, runtime.bus
        await migrate(database)
        await bus.create_topics(FIXED_TOPICS)
        await register_job(database, "nothing", "default", Types(nothing).definition(None))
        answered = 0

        async def round_trip(messages):
            """From the first send until every answer is on the status topic."""
            nonlocal answered
            answered += len(messages)

            async def all_answered():
                return sum((await bus.end_offsets(STATUS)).values()) >= answered

            began = time.perf_counter()
            await bus.publish(COMMANDS, messages)
            await until(all_answered, 300)
            return len(messages) / (time.perf_counter() - began)

        with Processes(settings, folder) as processes:
            processes.start("core")
            await round_trip(starts("warm", 2000))
            print(f"{await round_trip(starts('new', count)):8,.0f} starts a second")
            print(f"{await round_trip(starts('new', count // 4)):8,.0f} duplicates a second")
            cancel = (b"k", b'{"type": "CancelRun", "command_id": "absent"}', [])
            began = time.perf_counter()
            await bus.publish(COMMANDS, [cancel] * 2000)
            await round_trip([(b"k", value, []) for _, value, _ in starts("new", 1)])
            print(f"{2000 / (time.perf_counter() - began):8,.0f} commands for unknown runs a second")
            assert await database.fetchval("SELECT count(*) FROM ns.runs WHERE state = 'running'") == 2000 + count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commands", type=int, default=40_000)
    count = parser.parse_args().commands
    with LocalPostgres() as postgres, provide_kafka() as kafka, tempfile.TemporaryDirectory() as folder:
        settings = Settings(database_url=postgres.url, kafka_servers=kafka, namespace=f"bench{uuid.uuid4().hex[:8]}")
        asyncio.run(measure(settings, Path(folder), count))
