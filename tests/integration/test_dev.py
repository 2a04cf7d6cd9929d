"""`dev` and `demo`, each on a private PostgreSQL."""

import asyncio
import contextlib
import os
import re
import signal
import socket
from dataclasses import replace

import asyncpg
import httpx2
import pytest

from orchestrator import Client, Settings
from orchestrator.console.service import DEFAULT_PORT
from orchestrator.embedded.discovery import running_database_url
from tests.processes import Processes, alive
from tests.servers.ports import free_port
from tests.waiting import until

JOBS = """
import asyncio, os, pathlib
import asyncpg
from orchestrator import App, Ids, Page

app = App()

@app.lifespan
async def tables():
    connection = await asyncpg.connect(os.environ["ORCHESTRATOR_DATABASE_URL"])
    await connection.execute("CREATE TABLE IF NOT EXISTS visit (id int)")
    await connection.close()
    yield

@app.job(source=Ids(), page_size=10)
async def visit(page: Page[int]):
    if page.number == 3 and pathlib.Path("stall").exists():
        print("stalled")
        await asyncio.Event().wait()
    page.insert("visit", [{"id": id} for id in page.records])

@app.job()
async def tick(page: Page): ...

@app.subscriber(phases={"Completed"}, start="beginning")
async def tell(status):
    print("heard of", status.job)
"""


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "my jobs (2)").mkdir()
    (folder / "jobs.py").write_text(JOBS)
    return folder


async def test_dev_keeps_its_data_resumes_after_a_kill_and_leaves_no_process(folder):
    (folder / "stall").touch()
    (folder / "schedules.toml").write_text('[schedules.ticks]\njob = "tick"\nevery = "1 second"\n')
    # The run must not wait for the killed worker's lease.
    with Processes(Settings(lease=3600.0, heartbeat=0.1), folder) as cli:
        dev = cli.start("dev", "jobs:app", "--port", 0)
        await dev.logged("Worker ready")
        await cli.run("start", "visit", "--id", "a", "--ids-file", "-", stdin="\n".join(map(str, range(50))))
        await dev.logged("stalled")
        url = running_database_url(folder / ".orchestrator")
        async with Client(url, namespace="orchestrator") as client:
            assert (await client.get("a")).success == 20
        second, refused = await asyncio.gather(
            cli.run("dev", "jobs:app", code=1),
            cli.run("runs", "list", code=1, env={"ORCHESTRATOR_DATABASE_URL": url.replace("@", "wrong@")}),
        )
        assert "already running" in second.stderr.splitlines()[-1]
        assert re.fullmatch(r"Error: .*password authentication failed.*\n", refused.output)
        servers = dev.descendants()
        await dev.stop(signal.SIGKILL)

        (folder / "stall").unlink()
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # Then it is busy already.
                stack.enter_context(socket.create_server(("127.0.0.1", DEFAULT_PORT)))
            dev = cli.start("dev", "jobs:app", "--schedules", "schedules.toml", "--concurrency", 2)
            console = await dev.logged(r"console is at (http://127\.0\.0\.1:(\d+))")
        assert int(console[2]) != DEFAULT_PORT
        await dev.logged("heard of visit")
        await dev.logged("heard of tick")
        async with httpx2.AsyncClient(trust_env=False, timeout=60) as http:
            assert (await http.get(console[1])).status_code == 200
        connection = await asyncpg.connect(running_database_url(folder / ".orchestrator"))
        assert [row[0] for row in await connection.fetch("SELECT id FROM visit ORDER BY 1")] == list(range(50))
        await connection.close()

        servers += dev.descendants()
        assert any(process.name() == "postgres" for process in alive(servers))
        assert await dev.stop(signal.SIGINT, group=True) == 0
        assert alive(servers) == [] and "Traceback" not in dev.output
        assert "No database is configured" in (await cli.run("runs", "list", code=1)).stderr


async def test_dev_uses_a_configured_database_and_refuses_a_busy_port(settings, folder):
    with Processes(settings, folder) as cli, socket.create_server(("127.0.0.1", 0)) as busy:
        dev = await cli.run("dev", "jobs", "--port", busy.getsockname()[1], code=1)
        assert "another --port" in dev.stderr.splitlines()[-1] and "Traceback" not in dev.stderr
        await cli.run("runs", "list")
    assert not (folder / ".orchestrator").exists()


async def test_dev_can_be_stopped_while_it_waits_for_its_database(settings, folder):
    absent = replace(settings, database_url=f"postgresql://u@127.0.0.1:{free_port()}/x")
    with Processes(absent, folder) as cli:
        dev = cli.start("dev", "jobs")
        await dev.logged("Waiting. PostgreSQL is not available")
        assert await dev.stop(signal.SIGINT) == 130 and "Traceback" not in dev.stderr


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGHUP])
async def test_the_demo_ignores_settings_stays_and_leaves_nothing(tmp_path, stop):
    (scratch := tmp_path / "temporary files").mkdir()
    nowhere = f"127.0.0.1:{free_port()}"
    elsewhere = Settings(database_url=f"postgresql://u@{nowhere}/x", kafka_servers=nowhere, webhooks="absent.toml")
    env = {"TMPDIR": str(scratch), "ORCHESTRATOR_LEASE": "nonsense", "VENDOR_URL": f"http://{nowhere}"}
    with Processes(elsewhere, tmp_path, env) as cli:
        demo = cli.start("demo", "--accounts", 4000, "--stay", "--port", 0)
        if stop == signal.SIGINT:
            await demo.logged("Press Ctrl-C")
            assert "3,998 succeeded, 2 failed" in demo.stdout and re.search(r"Retries after a 503: +1\n", demo.stdout)
            assert "A name is blank" in demo.stdout and "Unknown to the vendor" in demo.stdout
            async with httpx2.AsyncClient(trust_env=False, timeout=60) as http:
                assert (await http.get((await demo.logged(r"console is at (\S+)"))[1])).status_code == 200
        else:
            await demo.logged("Enriching")
        servers = await until(demo.descendants)
        assert await demo.stop(stop, group=True) in ((0,) if stop == signal.SIGINT else (0, 130))
        assert alive(servers) == [] and "Traceback" not in demo.output
    assert os.listdir(tmp_path) == [scratch.name] and os.listdir(scratch) == []
