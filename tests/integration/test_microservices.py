"""`migrate`, `core` and workers as separate processes on Kafka, driven and watched with kcat."""

import json
import re
import signal
from dataclasses import replace

import httpx2
import psutil
import pytest

from orchestrator import Client
from orchestrator.demo.app import app as demo_app
from orchestrator.demo.seed import seed
from orchestrator.demo.vendor import vendor_on_loopback
from orchestrator.store.database import Database
from tests.engine import engine
from tests.processes import Processes, alive
from tests.waiting import until

DEMO_APP = "orchestrator.demo.app:app"
COUNTS = ("phase", "total", "success", "failed", "skipped")


def events(kcat):
    return [json.loads(line) for line in kcat.stdout.split("\n")[:-1]]


async def test_services_in_the_wrong_order_match_the_local_bus(settings, kafka_settings, tmp_path, monkeypatch):
    namespace, kcat = settings.namespace, ("kcat", "-q", "-b", kafka_settings.kafka_servers)
    with vendor_on_loopback() as vendor, Processes(kafka_settings, tmp_path) as cli:
        monkeypatch.setenv("VENDOR_URL", vendor)
        workers = [cli.start("worker", DEMO_APP, "--concurrency", 2) for _ in range(2)]
        core = cli.start("core", "--schedules", "absent.toml")

        async with engine(replace(settings, namespace="local"), demo_app) as e:
            await seed(e.runtime.database, 8000)
            local_run = await e.run("enrich_accounts", page_size=100)
            local_rows = await e.sql("SELECT * FROM account ORDER BY id")
            local_errors = sorted(error.key for error in await e.client.errors(local_run))
            await e.sql("UPDATE account SET industry = NULL")
        assert (local_run.success, local_errors) == (7998, ["137", "512"])

        for service in (*workers, core):
            await service.logged("Waiting. The schema .* does not exist. Run `orchestrator migrate`")
        await cli.run("migrate")
        for worker in workers:
            await worker.logged("Worker ready")
        await core.logged("Cannot read absent.toml")

        status, work = (
            cli.start("-C", "-u", "-o", "beginning", "-t", f"{namespace}.{topic}", program=kcat)
            for topic in ("status", "work.default")
        )
        command = {"type": "StartRun", "id": "crm-42", "job": "enrich_accounts", "page_size": 100}
        await cli.run("-P", "-t", f"{namespace}.commands", program=kcat, stdin=json.dumps(command))
        await status.logged(r'"phase": ?"(Completed|Failed)".*\n')
        statuses = list({event["sequence"]: event for event in events(status)}.values())
        assert [event["sequence"] for event in statuses] == list(range(1, len(statuses) + 1))
        assert {event["command_id"] for event in statuses} == {"crm-42"}
        assert {event["phase"] for event in statuses} == {"Started", "Progress", "Retrying", "Completed"}
        assert [statuses[-1][name] for name in COUNTS] == [getattr(local_run, name) for name in COUNTS]

        async with Client(settings=settings) as client, Database(settings) as database:
            assert [tuple(row) for row in await database.fetch("SELECT * FROM account ORDER BY id")] == local_rows
            assert sorted(error.key for error in await client.errors("crm-42")) == local_errors
            pages = (await client.get("crm-42")).pages
        assert pages == local_run.pages
        await until(
            lambda: len({(event["lane"], event["page"]) for event in events(work)}) >= pages,
            message="a continuation for every page",
        )

        for service in (*workers, core):
            service.signal(signal.SIGTERM)
        assert [await service.wait() for service in (*workers, core)] == [0, 0, 0]


JOBS = """
import pathlib
from orchestrator import App, Page

app = App()

@app.lifespan
async def opened():
    if pathlib.Path("broken").exists():
        raise RuntimeError("the vendor's key is missing")
    yield
    print("closed in order")

@app.job()
async def nothing(page: Page): ...
"""


@pytest.fixture
async def supervisor(kafka_settings, database, tmp_path):
    (tmp_path / "jobs.py").write_text(JOBS)
    with Processes(kafka_settings, tmp_path) as cli:
        process = cli.start("worker", "jobs", "--processes", 2, "--port", 0)
        await process.logged(r"(?s)(Worker ready.*){2}")
        yield process


async def test_a_killed_child_is_replaced_and_ctrl_c_stops_all_in_order(supervisor):
    async with httpx2.AsyncClient(trust_env=False, timeout=60) as http:
        first, second = re.findall(r"Health and metrics at (http://[\d.:]+)", supervisor.output)
        assert [(await http.get(f"{url}/metrics")).status_code for url in (first, second)] == [200, 200]
    children = supervisor.descendants()
    children[0].kill()
    replacement = await supervisor.logged(rf"The worker {children[0].pid} was ended by signal 9. Started (\d+)")
    children.append(psutil.Process(int(replacement[1])))
    await supervisor.logged(r"(?s)(Worker ready.*){3}")
    assert await supervisor.stop(signal.SIGINT, group=True) == 0
    assert supervisor.stdout.count("closed in order") == 2 and alive(children) == []


async def test_children_end_with_a_killed_supervisor(supervisor):
    children = supervisor.descendants()
    await supervisor.stop(signal.SIGKILL)
    await until(lambda: not alive(children), 60)
    assert len(children) == supervisor.stdout.count("closed in order") == 2


async def test_a_child_that_fails_ends_the_whole(supervisor, tmp_path):
    (tmp_path / "broken").touch()
    children = supervisor.descendants()
    children[0].kill()
    assert await supervisor.wait() == 1
    assert "the vendor's key is missing" in supervisor.stderr and "so all are stopped" in supervisor.stderr
    assert alive(children) == []
