"""Who is let in. Requests from elsewhere are made in memory, with the peer's address filled in."""

import json
import re
import socket
from dataclasses import replace

import httpx2
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from orchestrator import App, Client, Ids, Page
from orchestrator.console import console_app
from orchestrator.console.api import ENDPOINTS
from orchestrator.console.service import console_service
from orchestrator.errors import InvalidInput
from orchestrator.services import open_runtime
from tests import docs
from tests.browser.serving import console
from tests.processes import Processes

ELSEWHERE = "192.0.2.7"
TOKENS = {"console_token": "all-powerful", "console_read_token": "look-only"}
CHANGE = {"method": "POST", "url": "/ops/api/dead-letters/resolve", "json": {"action": "discard"}}
LOOK = {"method": "GET", "url": "/ops/api/runs"}


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


async def status(app, request, headers=None, peer="127.0.0.1"):
    transport = httpx2.ASGITransport(app, client=(peer, 1234))
    async with httpx2.AsyncClient(transport=transport, base_url="http://localhost:8080") as http:
        return (await http.request(**request, headers=headers)).status_code


def mounted(client):
    return Starlette(routes=[Mount("/ops", console_app(client))])


async def test_without_a_token_only_this_machine_and_this_site_are_served(settings, database):
    async with Client(settings=settings) as client:
        app = mounted(client)
        for host in ("localhost", "127.0.0.1:1", "[::1]:8080", "LOCALHOST:8080"):
            assert await status(app, CHANGE, {"Host": host}) == 200
        for host in ("other.example", "localhost.other.example", "other.example@localhost", ELSEWHERE, ""):
            assert await status(app, LOOK, {"Host": host}) == 403
        assert await status(app, LOOK, peer=ELSEWHERE) == 403
        assert await status(app, LOOK, {"X-Forwarded-For": ELSEWHERE}) == 403
        for headers, expected in (
            ({"Origin": "http://localhost:8080"}, 200),
            ({"Sec-Fetch-Site": "same-origin"}, 200),
            ({"Origin": "http://other.example"}, 403),
            ({"Origin": "http://localhost:3000"}, 403),
            ({"Origin": "null"}, 403),
            ({"Sec-Fetch-Site": "cross-site"}, 403),
            ({"Sec-Fetch-Site": "same-site"}, 403),
        ):
            assert await status(app, CHANGE, headers) == expected, headers


async def test_tokens_guard_every_endpoint(settings, database):
    async with Client(settings=replace(settings, console_hosts="ops.example, console:8080", **TOKENS)) as client:
        app = mounted(client)
        for endpoint in ENDPOINTS:
            request = {"method": endpoint.method, "url": "/ops" + re.sub(r"{.*?}", "x", endpoint.path)}
            assert await status(app, request) == await status(app, request, bearer("all")) == 401
            if endpoint.method != "GET":
                assert await status(app, request, bearer("look-only")) == 403
        assert await status(app, LOOK, bearer("look-only"), ELSEWHERE) == 200
        for host, expected in (("ops.example", 200), ("console", 200), (ELSEWHERE, 200), ("other.example", 403)):
            assert await status(app, CHANGE, bearer("all-powerful") | {"Host": host}, ELSEWHERE) == expected


async def test_the_documented_mount_lets_the_host_app_decide(settings, database, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_DATABASE_URL", settings.database_url)
    monkeypatch.setenv("ORCHESTRATOR_NAMESPACE", settings.namespace)

    async def role_of(request):
        return request.headers.get("role")

    example = docs.load("docs/console.md", "Mount it in your own app", role_of=role_of)
    async with example.lifespan(example.app):
        for role, expected in (("admin", [200, 200]), ("support", [200, 403]), ("guest", [403, 403])):
            assert [await status(example.app, one, {"role": role}, ELSEWHERE) for one in (LOOK, CHANGE)] == expected
        assert await status(example.app, CHANGE, {"role": "admin", "Origin": "http://other.example"}) == 403


async def test_probes_are_open_and_metrics_are_guarded(settings):
    async with console(replace(settings, **TOKENS), App()) as e:
        assert (await e.http.get(f"{e.url}/healthz", headers={"Host": "pod"})).status_code == 200
        assert "ready" in (await e.http.get(f"{e.url}/readyz", headers={"Host": "pod"})).json()
        assert (await e.http.get(f"{e.url}/metrics")).status_code == 401
        assert "orchestrator_" in (await e.http.get(f"{e.url}/metrics", headers=bearer("look-only"))).text
        assert "default-src 'none'" in (await e.http.get(f"{e.url}/")).headers["content-security-policy"]


async def test_it_refuses_to_start_unsafely_or_on_a_busy_port(settings):
    async with open_runtime(settings, "test") as runtime:
        with pytest.raises(InvalidInput, match="needs a token"):
            await console_service("0.0.0.0", 0)(runtime)
        with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(InvalidInput, match=r"in use.*--port"):
            await console_service(port=busy.getsockname()[1])(runtime)
    with pytest.raises(InvalidInput, match="must differ"):
        console_app(Client(settings=replace(settings, console_token="same", console_read_token="same")))


async def test_the_command_serves_before_the_schema_exists_and_stops_on_a_signal(settings, tmp_path):
    with Processes(settings, tmp_path) as processes:
        process = processes.start("console", "--port", 0)
        url = (await process.logged(r"http://127\.0\.0\.1:\d+"))[0]
        async with httpx2.AsyncClient(timeout=60, trust_env=False) as http:
            for path in ("api/runs", "readyz"):
                reply = await http.get(f"{url}/{path}")
                assert (reply.status_code, "orchestrator migrate" in reply.text) == (503, True), path
        assert await process.stop() == 0
        assert "Traceback" not in process.output


async def test_the_documented_requests_work(settings, tmp_path):
    app = App()

    @app.job(source=Ids())
    async def enrich_accounts(page: Page) -> None: ...

    async with console(replace(settings, **TOKENS), app) as e:
        [script] = docs.blocks("docs/console.md", "HTTP API", "sh")
        with Processes(replace(settings, **TOKENS), tmp_path, {"NO_PROXY": "127.0.0.1"}) as processes:
            shell = await processes.run("-ec", script.replace("http://127.0.0.1:8080", e.url), program=["sh"])
        assert '"error"' not in shell.stdout
        assert json.loads(shell.stdout.rpartition("data: ")[2])["success"] == 3
