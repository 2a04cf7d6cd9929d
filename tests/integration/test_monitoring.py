"""Health, readiness, metrics, logs and traces of real processes."""

import asyncio
import json
import re
import socket
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from orchestrator import Client
from orchestrator.bus.base import COMMANDS
from orchestrator.core.service import run_core
from orchestrator.errors import Unavailable
from orchestrator.monitoring.readiness import Readiness
from orchestrator.monitoring.server import monitoring_server
from orchestrator.services import open_runtime, serving
from orchestrator.store.diagnosis import COUNT_LIMIT, read_vitals
from tests.docs import blocks, load
from tests.engine import engine
from tests.processes import Processes
from tests.servers.proxy import StallingProxy
from tests.waiting import until

COMPOSE = Path(__file__).parents[2] / "compose"
APP = """
import logging, os, sys, time
from orchestrator import App, Ids, JobStatus, Page, Retry, RetryableError

logging.basicConfig()
app = App()

@app.job(source=Ids(), page_size=2, retry=Retry(delay="10ms"), uses=app.resource("vendor", concurrency=4))
def count(page: Page):
    logging.getLogger("mine").info("Calling https://ann:hunter2@vendor.test/", extra={"size": len(page.records)})
    logging.getLogger("httpx").info("HTTP Request")
    if page.number == 2 and page.attempt == 1:
        raise RetryableError("not now")
    if page.number == 1:
        page.fail(page.records[0], "unknown")

@app.subscriber(phases={"Completed"}, start="beginning")
async def hear(status: JobStatus): ...

@app.job()
async def block(page: Page):
    while not os.path.exists("unblock"):
        time.sleep(0.01)

@app.job()
async def imports(page: Page):
    print("imported", sorted({"starlette", "uvicorn", "prometheus_client", "opentelemetry"} & set(sys.modules)))
"""
TRACED = """
import json
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
from orchestrator import App, Client, Ids, Page, Retry, RetryableError

provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(formatter=lambda s: s.to_json(None) + "\\n")))
trace.set_tracer_provider(provider)
app = App()

@app.job(source=Ids(), page_size=1, retry=Retry(delay="10ms"))
async def traced(page: Page):
    with trace.get_tracer("mine").start_as_current_span("call"):
        pass
    if page.number == 2 and page.attempt == 1:
        raise RetryableError("see https://ann:hunter2@vendor.test/")

@app.job()
async def caller(page: Page):
    async with Client() as client:
        await client.start("traced", ids=[1], id="inner")
"""


async def address_of(process):
    return (await process.logged(r"Health and metrics at (http://127\.0\.0\.1:\d+)"))[1]


async def get(url):
    async with httpx.AsyncClient(timeout=30, trust_env=False) as http:
        return await http.get(url)


async def problems_become(url, expected):
    async def seen():
        reply = await get(f"{url}/readyz")
        problems = reply.json()["problems"]
        assert reply.status_code == (503 if problems else 200)
        return expected(problems) and reply

    return (await until(seen, 60)).json()["problems"]


async def ready(url):
    await problems_become(url, lambda problems: not problems)


async def scrape(url):
    families = text_string_to_metric_families((await get(f"{url}/metrics")).text)
    return {(s.name, *(value for _, value in sorted(s.labels.items()))): s.value for f in families for s in f.samples}


@pytest.fixture
def processes(kafka_settings, database, tmp_path):
    (tmp_path / "jobs.py").write_text(APP)
    (tmp_path / "traced.py").write_text(TRACED)
    with Processes(kafka_settings, tmp_path) as processes:
        yield processes


async def test_metrics_logs_and_a_blocked_loop(processes, kafka_settings):
    core, worker = processes.start("core", "--port", 0), processes.start("worker", "jobs:app", "--port", 0)
    subscriber = processes.start("subscriber", "jobs:app", "--port", 0)
    core_url, worker_url, subscriber_url = await asyncio.gather(*map(address_of, (core, worker, subscriber)))
    await worker.logged("Worker ready")
    await asyncio.gather(ready(core_url), ready(worker_url), ready(subscriber_url))
    async with Client(settings=kafka_settings) as client:
        run = await client.wait(await client.start("count", ids=range(5)), timeout=60)

        async def complete():
            metrics = await scrape(core_url) | await scrape(worker_url) | await scrape(subscriber_url)
            heard = metrics.get(("orchestrator_deliveries_total", "delivered", "hear")) == 1
            counted = metrics.get(("orchestrator_page_seconds_count", "count")) == 4
            return heard and counted and metrics.get(("orchestrator_live_runs", "running")) == 0 and metrics

        metrics = await until(complete)
        assert metrics["orchestrator_records_total", "count", "success"] == 4
        assert metrics["orchestrator_records_total", "count", "failed"] == 1
        assert metrics["orchestrator_retries_total", "count"] == 1
        assert metrics["orchestrator_job_workers", "count", "default"] == 1
        assert metrics["orchestrator_breaker_open", "vendor"] == 0
        assert ("orchestrator_workers",) not in await scrape(worker_url)

        rules = [
            rule for group in yaml.safe_load((COMPOSE / "alerts.yml").read_text())["groups"] for rule in group["rules"]
        ]
        panels = json.loads((COMPOSE / "grafana/dashboard.json").read_text())["panels"]
        queries = [each["expr"] for each in [*rules, *(target for panel in panels for target in panel["targets"])]]
        named = set(re.findall(r"\b(?:orchestrator|process)_\w+", " ".join(queries)))
        exported = {name for name, *_ in metrics}
        assert len(named) > 20 and named - exported <= (
            {"process_resident_memory_bytes"} if sys.platform != "linux" else set()
        )
        manual = (COMPOSE.parent / "docs/operations.md").read_text()
        ours = {re.sub("_(bucket|count|sum)$", "", name) for name in exported if name.startswith("orchestrator_")}
        assert [name for name in [*ours, *(rule["alert"] for rule in rules)] if f"`{name}`" not in manual] == []

        blocker = await client.start("block")
        problems = await problems_become(worker_url, lambda problems: "process" in problems)
        assert "blocked" in problems["process"]
        assert (await get(f"{worker_url}/healthz")).status_code == 200
        assert (await scrape(worker_url))["orchestrator_ready",] == 0
        (processes.folder / "unblock").touch()
        await client.wait(blocker, timeout=60)
        await ready(worker_url)

    assert await asyncio.gather(worker.stop(), core.stop(), subscriber.stop()) == [0, 0, 0]
    lines = [json.loads(line) for line in worker.stderr.splitlines()]
    mine = [line for line in lines if line["logger"] == "mine"]
    assert [(line["page"], line["attempt"], line["size"]) for line in mine] == [
        (1, 1, 2),
        (2, 1, 2),
        (2, 2, 2),
        (3, 1, 1),
    ]
    assert {(line["run_id"], line["job"], line["lane"]) for line in mine} == {(run.run_id, "count", 0)}
    assert not re.search("hunter2|HTTP Request|aiokafka|uvicorn", worker.output)


async def test_readiness_follows_postgresql_and_kafka(kafka_settings, database, tmp_path):
    """The service is idle, so only a probe can tell. Kafka is probed at its bootstrap address."""
    postgres, kafka = urlsplit(kafka_settings.database_url), urlsplit(f"//{kafka_settings.kafka_servers.split(',')[0]}")
    with StallingProxy(postgres.port) as to_postgres, StallingProxy(kafka.port) as to_kafka:
        settings = replace(
            kafka_settings,
            database_url=kafka_settings.database_url.replace(f":{postgres.port}/", f":{to_postgres.port}/"),
            kafka_servers=f"127.0.0.1:{to_kafka.port}",
        )
        async with (
            open_runtime(settings, "test") as runtime,
            monitoring_server(runtime, "127.0.0.1", 0, deployment=True) as url,
        ):
            await problems_become(url, lambda problems: problems == {"process": "Starting."})
            runtime.health.due["idle"] = float("inf")
            await ready(url)
            to_postgres.stall()
            to_kafka.stall()
            _, metrics = await asyncio.gather(
                problems_become(url, lambda problems: set(problems) == {"postgresql", "kafka"}),
                until(lambda: lost(url), 60),
            )
            assert metrics["orchestrator_ready",] == metrics["orchestrator_dependency_up", "kafka"] == 0
            assert (await get(f"{url}/healthz")).status_code == 200
            to_postgres.resume()
            to_kafka.resume()
            await ready(url)


async def lost(url):
    metrics = await scrape(url)
    down = [("orchestrator_deployment_readable",), ("orchestrator_dependency_up", "postgresql")]
    return all(metrics.get(key) == 0 for key in down) and metrics


async def test_a_stuck_or_waiting_loop_and_a_shutdown_are_not_ready(settings, database):
    async with open_runtime(settings, "test") as runtime:
        readiness = Readiness(runtime, has_loops=False)

        async def only(*names):
            return set(await readiness.problems()) == set(names)

        await until(only)
        runtime.health.due["relay"] = time.monotonic() - 2 * settings.lease
        await until(lambda: only("relay"))
        runtime.health.trouble("schema", Unavailable("Run `orchestrator migrate`."))
        runtime.stopping.set()
        await until(lambda: only("relay", "schema", "process"))


async def test_a_plain_worker_imports_no_server_and_no_tracing(processes, kafka_settings):
    worker = processes.start("worker", "jobs:app")
    await worker.logged("Worker ready")
    async with Client(settings=kafka_settings) as client:
        await client.start("imports")
    assert (await worker.logged(r"imported (\[.*\])"))[1] == "[]"
    assert psutil.Process(worker.pid).memory_info().rss < 90e6


async def test_a_port_in_use_is_named(processes):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        core = await processes.run("core", "--port", taken.getsockname()[1], code=1)
    assert "another --port" in core.stderr and "Traceback" not in core.stderr


async def test_spans_lead_from_a_command_to_its_pages(processes, kafka_settings):
    trace_id, span_id = "ab" * 16, "cd" * 8
    worker = processes.start("worker", "traced:app", env={"ORCHESTRATOR_TRACING": "true"})
    await worker.logged("Worker ready")
    async with open_runtime(kafka_settings, "test") as runtime, serving(runtime, [run_core]):
        await runtime.bus.create_topics([COMMANDS])
        headers = [("traceparent", f"00-{trace_id}-{span_id}-01".encode())]
        commands = [{"job": "traced", "ids": [1, 2]}, {"job": "caller"}]
        await runtime.bus.publish(
            COMMANDS, [(None, json.dumps(c | {"type": "StartRun"}).encode(), headers) for c in commands]
        )
        await until(lambda: worker.stdout.count('"process traced"') == 4 and '"process caller"' in worker.stdout, 60)
    await worker.stop()
    spans = [json.loads(line) for line in worker.stdout.splitlines()]
    assert {span["context"]["trace_id"] for span in spans} == {f"0x{trace_id}"}
    names = {span["context"]["span_id"]: span["name"] for span in spans} | {f"0x{span_id}": "command"}
    assert Counter((names[span["parent_id"]], span["name"]) for span in spans) == {
        ("command", "process traced"): 3,
        ("command", "process caller"): 1,
        ("process caller", "start traced"): 1,
        ("start traced", "process traced"): 1,
        ("process traced", "call"): 4,
    }
    [failed] = [span for span in spans if span["status"]["status_code"] == "ERROR"]
    assert (failed["attributes"]["orchestrator.page"], failed["attributes"]["orchestrator.attempt"]) == (2, 1)
    assert failed["links"][0]["context"]["span_id"] == f"0x{span_id}"
    assert "hunter2" not in worker.output


async def test_counts_stop_at_their_limit_and_a_paused_run_is_no_backlog(database):
    await database.execute("INSERT INTO ns.jobs VALUES ('job', 'default', '{}')")
    await database.execute(
        """
        WITH run AS (
            INSERT INTO ns.runs (id, created_at, updated_at, open_lanes, job, state, phase, message, params)
            SELECT gen_random_uuid(), now(), now(), 1, 'job', CASE n WHEN 0 THEN 'paused' ELSE 'running' END, '', '', ''
            FROM generate_series(0, $1 + 1) n RETURNING id, state
        )
        INSERT INTO ns.lanes (run_id, lane, job, state, due_at)
        SELECT id, 0, 'job', 'ready', now() - CASE state WHEN 'paused' THEN interval '9 days' ELSE '1 day' END FROM run
        """,
        COUNT_LIMIT,
    )
    vitals = await read_vitals(database)
    assert (vitals.running_runs, vitals.paused_runs, vitals.jobs[0].ready_lanes) == (COUNT_LIMIT, 1, COUNT_LIMIT)
    assert round(vitals.jobs[0].backlog_age / 86400) == 1


async def test_the_manuals_budget_warns_once(settings, caplog):
    example = load("docs/operations.md", "Budgets")
    async with engine(settings, example.app) as e:
        assert (await e.run("recount", ids=range(200))).success == 200
    [warning] = blocks("docs/operations.md", "Budgets", "text")
    assert [message for message in caplog.messages if "budget" in message] == [warning.strip()]


async def test_a_fault_that_ends_a_service_is_logged_like_any_other_line(processes):
    lifespan = (
        "\n@app.lifespan\nasync def connect():\n    raise OSError('https://ann:hunter2@vendor.test/')\n    yield\n"
    )
    (processes.folder / "faulty.py").write_text(APP + lifespan)
    worker = await processes.run("worker", "faulty:app", code=1)
    line = json.loads(worker.stderr)
    assert line["level"] == "critical" and "OSError: https://***@vendor.test/" in line["traceback"]
    assert "hunter2" not in worker.output
