"""Webhooks, against a receiver on loopback that checks signatures with the reference library."""

import asyncio
import base64
import contextlib
import logging
import ssl
from dataclasses import replace

import pytest
from aiohttp import web
from standardwebhooks import WebhookVerificationError

from orchestrator import App, Client, RetryableError
from orchestrator.subscribers.webhooks import Endpoint
from orchestrator.testing import Clock
from tests import docs
from tests.processes import Processes
from tests.servers import tools
from tests.servers.ports import free_port
from tests.subscribing import PATIENCE, new_run, stage, status
from tests.waiting import until

SECRET, NEXT_SECRET, WRONG_SECRET = ("whsec_" + base64.b64encode(bytes([n]) * 32).decode() for n in (1, 2, 3))
receive = docs.load("docs/subscribers.md", "Receiving one").receive


@contextlib.asynccontextmanager
async def receiver(answer=None, tls=None):
    """Yields its address, and the requests as path, headers and body."""
    requests = []

    async def handle(request):
        requests.append((request.path_qs, dict(request.headers), await request.read()))
        return await answer(await request.json()) if answer else web.Response(status=204)

    runner = web.ServerRunner(web.Server(handle, access_log=None, handler_cancellation=True))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    try:
        yield f"127.0.0.1:{runner.addresses[0][1]}", requests
    finally:
        await runner.cleanup()


def configured(settings, tmp_path, url, more=""):
    (tmp_path / "webhooks.toml").write_text(f'[webhooks.crm]\nurl = "{url}"\nsecret = "{SECRET}"\n{more}')
    return replace(settings, webhooks=str(tmp_path / "webhooks.toml"))


async def test_the_manuals_file_runs_with_no_app_and_its_requests_verify(kafka_settings, tmp_path):
    (file,) = docs.blocks("docs/subscribers.md", "Webhooks", "toml")
    run, secrets = new_run(), {"CRM_WEBHOOK_SECRET": f"{SECRET} {NEXT_SECRET}"}
    last = status(run, 2, "Completed", "import_prices", message="naïve ✓")
    async with receiver() as (address, requests), stage(kafka_settings) as s:
        (tmp_path / "webhooks.toml").write_text(file.replace("https://crm.example.com", f"http://{address}"))
        with Processes(kafka_settings, tmp_path, secrets) as processes:
            process = processes.start("subscriber", "--webhooks", "webhooks.toml")
            await process.logged("webhook.crm is running")
            await s.publish(status(new_run(), 1, "Failed", "other"), status(run, 1, "Started", "import_prices"), last)
            await until(lambda: requests, PATIENCE)
            assert await process.stop() == 0
    ((path, headers, body),) = requests
    assert receive(SECRET, body, headers) == receive(NEXT_SECRET, body, headers) == last.model_dump(mode="json")
    assert (path, headers["webhook-id"]) == ("/hooks/orchestrator", last.id)
    for secret, content in ((WRONG_SECRET, body), (SECRET, body.replace(b"Completed", b"Failed"))):
        with pytest.raises(WebhookVerificationError):
            receive(secret, content, headers)


async def test_retries_last_hours_end_in_a_dead_letter_and_leak_nothing(settings, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    code = 500

    async def answer(_):
        return web.Response(status=code, text="you sent hunter2 to /T0PSECRET")

    async with receiver(answer) as (address, requests):
        url = f"http://crm:hunter2@{address}/T0PSECRET?k=T0PSECRET"
        settings = configured(settings, tmp_path, url, "retry = { attempts = 3, delay = '2h' }")
        async with stage(settings) as s, s.subscribing(App()), Client(settings=settings) as client:
            clock = await Clock.install(s.database)
            await s.publish(status(new_run()))
            stored = []
            for attempt in (2, 3):
                await s.until_count(f"ns.parked_events WHERE attempt = {attempt}", 1)
                assert len(requests) == attempt - 1
                stored += await s.rows("SELECT p::text FROM ns.parked_events p")
                await clock.advance("6h")
            (letter,) = await until(client.dead_letters, PATIENCE)
            assert (letter.subscriber, letter.attempt) == ("webhook.crm", 3)
            assert letter.reason == "The webhook answered HTTP 500 Internal Server Error"
            for table in ("dead_letters", "subscribers", "outbox"):
                stored += await s.rows(f"SELECT t::text FROM ns.{table} t")
            code = 200
            await client.replay_dead_letter(letter.id)
            await s.until_count("ns.parked_runs", 0)
            assert await client.dead_letters() == []
    assert len(requests) == 4 and len({headers["webhook-id"] for _, headers, _ in requests}) == 1
    assert requests[0][1]["Authorization"] == "Basic " + base64.b64encode(b"crm:hunter2").decode()
    assert "gave up" in caplog.text
    for secret in ("hunter2", "T0PSECRET", SECRET[6:]):
        assert secret not in caplog.text + str(stored)


async def test_what_the_endpoint_does_decides_what_is_next(settings, tmp_path):
    async def answer(event):
        if event["job"] == "silent":
            await asyncio.Event().wait()
        return web.Response(status=int(event["job"]), headers={"Location": "/elsewhere", "Retry-After": "7200"})

    async with receiver(answer) as (address, requests):
        more = f"""timeout = "1s"
            jobs = "silent"
            retry.attempts = 1
            [webhooks.answering]
            url = "http://{address}/hook"
            secret = "{SECRET}"
            jobs = ["307", "404", "410", "429"]
            retry.delay = "10m"
            [webhooks.closed]
            url = "http://127.0.0.1:{free_port()}/T0PSECRET"
            secret = "{SECRET}"
            jobs = "closed"
            retry.attempts = 1
        """
        async with stage(configured(settings, tmp_path, f"http://{address}/hook", more)) as s, s.subscribing(App()):
            await s.until_count("ns.subscribers", 3)
            await s.publish(*[status(new_run(), job=job) for job in ("307", "404", "410", "429", "silent", "closed")])
            await s.until_count("ns.dead_letters", 3)
            await s.until_count("ns.parked_events", 3)
            letters = dict(await s.rows("SELECT job, reason FROM ns.dead_letters"))
            parked = await s.rows("SELECT reason, due_at > now() + interval '1 hour' FROM ns.parked_events ORDER BY 1")
    assert letters["silent"] == "Timed out after 1s" and "410 Gone" in letters["410"]
    assert "could not be reached. ConnectError" in letters["closed"] and "T0PSECRET" not in letters["closed"]
    assert [(reason.split()[4], is_late) for reason, is_late in parked] == [
        ("307", False),
        ("404", False),
        ("429", True),
    ]
    assert {path for path, _, _ in requests} == {"/hook"}


async def test_certificates_are_checked_and_the_environment_can_name_a_ca_or_a_proxy(tmp_path, monkeypatch):
    async def post(url):
        async with Endpoint(url, [b"key"]) as endpoint:
            await endpoint.post(status(new_run()))

    make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=receiver"
    tools.run("openssl", *make.split(), "-addext", "subjectAltName=IP:127.0.0.1", cwd=tmp_path)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    async with receiver(tls=tls) as (secure, requests), receiver() as (proxy, forwarded):
        with pytest.raises(RetryableError, match="CERTIFICATE_VERIFY_FAILED"):
            await post(f"https://{secure}/hook")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
        await post(f"https://{secure}/hook")
        monkeypatch.setenv("http_proxy", f"http://{proxy}")
        monkeypatch.setenv("no_proxy", "")
        await post(f"http://{secure}/hook")
    assert len(requests) == 1 and [headers["Host"] for _, headers, _ in forwarded] == [secure]
