"""A subscriber's throughput and latency: `python -m tests.benchmarks.subscribers`.

Throughput: one real subscriber process with a no-op handler reads a backlog from Kafka. Latency: with core running and
nothing else to do, the time from a status event's transaction to the handler.
"""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import uuid
from pathlib import Path

from orchestrator import Settings
from orchestrator.bus.base import FIXED_TOPICS
from orchestrator.store.starts import insert_failed_run
from tests.processes import Processes
from tests.servers.kafka import provide_kafka
from tests.servers.postgres import LocalPostgres
from tests.subscribing import new_run, stage, status

APP = """
import os, time
from orchestrator import App

app, count, expected = App(), 0, int(os.environ["EVENTS"])

@app.subscriber(start="beginning")
async def nothing(status):
    global count, began
    count += 1
    if count == 1:
        began = time.monotonic(), time.process_time()
    elif count == expected:
        print("backlog", time.monotonic() - began[0], time.process_time() - began[1])
    elif count > expected:
        print("latency", status.command_id, time.time() - status.time.timestamp())
"""


async def measure(settings, folder, events, events_per_run, samples):
    (folder / "jobs.py").write_text(APP)
    async with stage(settings) as s:
        await s.bus.create_topics(FIXED_TOPICS)
        runs = [new_run() for _ in range(events // events_per_run)]
        for first in range(0, len(runs), 500):
            sequences = range(1, events_per_run + 1)
            await s.publish(*[status(run, sequence) for sequence in sequences for run in runs[first : first + 500]])
        events = len(runs) * events_per_run
        with Processes(settings, folder, {"EVENTS": str(events)}) as processes:
            subscriber = processes.start("subscriber", "jobs:app")
            seconds, cpu_seconds = map(float, (await subscriber.logged(r"backlog (\S+) (\S+)\n")).groups())
            processes.start("core")
            latencies = []
            for number in range(samples + 5):
                await asyncio.sleep(random.uniform(0, 0.1))  # Out of step with the relay's polling.
                await insert_failed_run(s.database, "nothing", f"n{number}", None, "A single status event", None)
                latencies.append(float((await subscriber.logged(rf"latency n{number} (\S+)\n"))[1]) * 1000)
    return {
        "events_per_second": round(events / seconds),
        "events_per_cpu_second": round(events / cpu_seconds),
        "latency_median_ms": round(statistics.median(latencies[5:]), 1),
        "latency_p95_ms": round(statistics.quantiles(latencies[5:], n=20)[-1], 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=200_000)
    parser.add_argument("--events-per-run", type=int, default=4)
    parser.add_argument("--samples", type=int, default=100)
    options = parser.parse_args()
    with LocalPostgres() as postgres, provide_kafka() as kafka, tempfile.TemporaryDirectory() as folder:
        settings = Settings(database_url=postgres.url, kafka_servers=kafka, namespace=f"bench{uuid.uuid4().hex[:8]}")
        result = asyncio.run(measure(settings, Path(folder), options.events, options.events_per_run, options.samples))
    print(json.dumps(result))


if __name__ == "__main__":
    main()
