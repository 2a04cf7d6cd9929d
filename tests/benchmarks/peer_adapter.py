"""Plugs this product into the peer benchmark, as the peer `ours`.

Real Kafka, with core and one worker as processes of their own, and default durability. A page's own checkpoint
stands for the handler's. Every page emits its continuation and every status event is published: `client()` reads
the topics afterwards, and fails the measurement if any is missing or late.
"""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import time
from collections import Counter

import work
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from work import JOB, SETTINGS

from orchestrator import App, Batch, Client, Fetch, Page, Request, Table

PEERS = {
    "ours": {
        "all": {"concurrency": 512, "app_connections": 4},
        "burst": {"concurrency": 1024},
        "enrich": {"concurrency": work.IN_FLIGHT},
    }
}
WORKER = [__name__]
NAMESPACE = JOB["dsn"].rpartition("/")[2]
FINISHED = f"""
SELECT (params::json ->> 'run')::int AS id, pages AS succeeded, finished_at AS updated_at
FROM "{NAMESPACE}".runs WHERE state = 'completed' AND job <> 'ping'
"""
BROKER_WARM_UP = 15

app = App()


async def count_up(request: Request) -> Batch:
    cursor = request.params["first"] if request.cursor is None else request.cursor
    return Batch([{"id": cursor}], cursor + 1 if cursor + 1 < request.params["stop"] else None)


@app.job(source=Fetch(count_up))
async def many_pages(page: Page) -> None:
    pass


@app.job()
async def one_page(page: Page) -> None:
    if work.WORKLOAD == "latency":
        work.trace(page.params["run"], time.monotonic())


@app.job(
    source=Table("account", where="id >= :low AND id < :high", columns=("email", "touched")), page_size=work.PAGE_ROWS
)
async def enrich(page: Page) -> None:
    started = time.monotonic()
    await asyncio.sleep(work.API_SECONDS)
    rows = [{"id": a["id"], "score": len(a["email"]) + a["id"] % 97, "touched": a["touched"] + 1} for a in page.records]
    page.update("account", rows)
    work.trace(page.params["run"], started)


@app.job()
async def ping(page: Page) -> None:
    pass


def configure():
    os.environ["ORCHESTRATOR_DATABASE_URL"] = JOB["dsn"]
    os.environ["ORCHESTRATOR_KAFKA_SERVERS"] = JOB["kafka"]
    os.environ["ORCHESTRATOR_NAMESPACE"] = NAMESPACE
    os.environ["ORCHESTRATOR_DATABASE_CONNECTIONS"] = str(SETTINGS["app_connections"])
    os.environ["ORCHESTRATOR_LOG_LEVEL"] = "warning"


@contextlib.contextmanager
def services():
    from local_servers.kafka import LocalKafka

    with LocalKafka(benchmark=True, parent=os.environ.get("TMPDIR", "/var/tmp")) as kafka:
        asyncio.run(warm_up_broker(kafka.servers))
        yield {"kafka": kafka.servers, "server_pids": kafka.pids}


async def warm_up_broker(servers):
    """The JVM takes a while to compile its hot paths, which a broker in production has long done."""
    admin = AIOKafkaAdminClient(bootstrap_servers=servers)
    await admin.start()
    await admin.create_topics([NewTopic("warm-up", 8, 1)])
    await admin.close()
    consumer = AIOKafkaConsumer("warm-up", bootstrap_servers=servers, isolation_level="read_committed")
    async with AIOKafkaProducer(bootstrap_servers=servers, enable_idempotence=True) as producer, consumer:
        until, sent = time.monotonic() + float(os.environ.get("BROKER_WARM_UP", BROKER_WARM_UP)), 0
        while time.monotonic() < until:
            for _ in range(1 if (sent := sent + 1) % 50 else 500):
                delivery = await producer.send("warm-up", b"x" * 300, headers=[("ce_type", b"WarmUp")])
            await delivery
            await consumer.getmany(timeout_ms=100)


@contextlib.asynccontextmanager
async def client():
    configure()
    command = [sys.executable, "-m", "orchestrator"]
    subprocess.run([*command, "migrate"], check=True, stdout=subprocess.DEVNULL)
    core = subprocess.Popen([*command, "core"], stdout=sys.stderr)
    try:
        async with Client() as orchestrator:
            job = {"chain": many_pages, "fleet": many_pages, "enrich": enrich}.get(work.WORKLOAD, one_page)

            async def submit(runs):
                if runs[0][0] < 0:
                    await until_worker_listens(orchestrator)
                await orchestrator.start_many(job, [params(*run) for run in runs])

            yield submit
            await check_topics(orchestrator)
    finally:
        core.terminate()
        core.wait()


def params(run, first, stop):
    if work.WORKLOAD == "enrich":
        return {"run": run, "low": first * work.PAGE_ROWS, "high": stop * work.PAGE_ROWS}
    return {"run": run, "first": first, "stop": stop}


async def until_worker_listens(orchestrator):
    """Warm-up only. Until the worker has joined its group, it finds its work in PostgreSQL a second late."""
    while True:
        run = await orchestrator.wait(await orchestrator.start(ping))
        if (run.finished_at - run.created_at).total_seconds() < 0.2:
            return


async def check_topics(orchestrator):
    runs = []
    while batch := await orchestrator.runs(before=runs[-1].run_id if runs else None, limit=10_000):
        runs += batch
    deadline = max(run.finished_at for run in runs).timestamp() + max(1, JOB["scale"])
    await asyncio.sleep(max(0, deadline - time.time()))

    statuses = await read_topic("status")
    if {event["id"] for event, _ in statuses} != {f"{r.run_id}:{n + 1}" for r in runs for n in range(r.sequence)}:
        raise RuntimeError("some status events did not reach the topic in time")
    if max(sent_at for _, sent_at in statuses) > deadline:
        raise RuntimeError("the last status event was late")
    pages = Counter(run_id for run_id, _ in {(e["run_id"], e["page"]) for e, _ in await read_topic("work.default")})
    if any(pages[run.run_id] < run.pages for run in runs):
        raise RuntimeError("some pages had no continuation")


async def read_topic(name):
    topic, events = f"{NAMESPACE}.{name}", []
    async with AIOKafkaConsumer(topic, bootstrap_servers=JOB["kafka"], auto_offset_reset="earliest") as consumer:
        ends = await consumer.end_offsets([TopicPartition(topic, n) for n in consumer.partitions_for_topic(topic)])
        while len(events) < sum(ends.values()):
            for records in (await consumer.getmany(timeout_ms=1000)).values():
                events += [(json.loads(record.value), record.timestamp / 1000) for record in records]
    return events


if __name__ == "__main__":
    configure()
    worker = ["worker", f"{__spec__.name}:app", "--concurrency", str(SETTINGS["concurrency"])]
    os.execv(sys.executable, [sys.executable, "-m", "orchestrator", *worker])
