"""The programs in docs/recipes.md, as they are printed there."""

import asyncio
import itertools
import shlex
import socket
import tomllib
from collections import Counter
from datetime import UTC, datetime

import asyncpg
import pytest
from httpx2 import AsyncClient

from orchestrator import Client
from orchestrator.store.scratch import scratch_database
from orchestrator.testing import open_engine
from tests import docs
from tests.processes import Processes
from tests.vendor import Vendor
from tests.waiting import until

PAGE = "docs/recipes.md"
DIGEST = "A digest that must not go twice"
MEMBERS = "INSERT INTO member SELECT i, i, i <> 30 FROM generate_series(1, 30) i"
NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


def tables(recipe):
    return docs.blocks(PAGE, recipe, "sql")[0]


def schedules(recipe):
    return tomllib.loads(docs.blocks(PAGE, recipe, "toml")[0])["schedules"]


@pytest.fixture
async def vendor(monkeypatch):
    async with Vendor().serving() as vendor:
        for name in ("GEOCODER_URL", "CRM_URL", "MAILER_URL"):
            monkeypatch.setenv(name, vendor.url)
        yield vendor


@pytest.fixture
async def shop(postgres_url, monkeypatch):
    with scratch_database(postgres_url) as url:
        monkeypatch.setenv("SHOP_DATABASE_URL", url)
        connection = await asyncpg.connect(url)
        yield connection
        await connection.close()


async def test_the_backfill_from_the_command_line(settings, shop, tmp_path):
    recipe = "Backfill a large table in another database"
    await shop.execute(tables(recipe))
    await shop.execute(
        """
        INSERT INTO sales.order_line SELECT o, l, l, 1.25 FROM generate_series(1, 2000) o, generate_series(1, 5) l;
        UPDATE sales.order_line SET quantity = -1 WHERE (order_id, line_no) = (1500, 3)
        """
    )
    (tmp_path / "jobs.py").write_text(docs.blocks(PAGE, recipe)[0])
    trial, rest = [shlex.split(line, comments=True)[1:] for line in docs.blocks(PAGE, recipe, "sh")[0].splitlines()]
    with Processes(settings, tmp_path) as processes:
        await processes.start("dev", "jobs:app", "--port", 0).logged("Worker ready")
        await processes.run(*trial)
        await processes.run(*rest, code=3)
        async with Client(settings=settings) as client:
            run, tried = await client.runs()
            assert (tried.success, run.phase, run.success, run.failed) == (100, "Completed", 9899, 1)
            assert [error.key for error in await client.errors(run)] == ["1500, 3"]
            await shop.execute("UPDATE sales.order_line SET quantity = 9 WHERE quantity < 0")
            assert (await client.wait(await client.replay(run), timeout=60)).success == 1
    assert await shop.fetchval("SELECT count(*) FROM sales.order_line WHERE total_cents = quantity * 125") == 10_000


async def test_the_paid_calls(database_url, vendor):
    recipe, trouble = "Paid calls at 50 a second", {"7": [404], "20": [503], "40": [(429, {"Retry-After": "30"})]}

    def answer(call):
        address = call.body["address"]
        return trouble[address].pop() if trouble.get(address) else {"lat": int(address), "lon": 0}

    vendor.answer = answer
    setup = tables(recipe) + "INSERT INTO address SELECT i, i FROM generate_series(1, 110) i"
    async with open_engine(docs.load(PAGE, recipe).app, database_url=database_url, setup=setup) as engine:
        began = await engine.clock.now()
        run = await engine.run("geocode")
        assert (run.phase, run.success, run.failed) == ("Completed", 109, 1)
        assert await engine.fetch("SELECT id FROM address WHERE latitude IS DISTINCT FROM id") == [{"id": 7}]
        assert await engine.fetch("SELECT rate FROM orchestrator.resources") == [{"rate": 50}]
    assert (run.finished_at - began).total_seconds() > 30
    calls = Counter(call.headers["Idempotency-Key"] for call in vendor.calls)
    assert sorted(calls.values()) == [1] * 108 + [2, 2]


async def test_the_nightly_sync(database_url, vendor):
    recipe, ticks = "A nightly sync from a paged API", itertools.count(1)
    contacts = {f"c{i:03}": (f"{i}@example.com", 0) for i in range(250)}

    def change(id, email):
        contacts[id] = (email, next(ticks))

    def answer(call):
        if len(vendor.calls) == 2:
            change("c001", "moved@example.com")  # Already read, and changed while the sync is under way.
            return 503
        since, cursor = int(call.query.get("updated_since", 0)), call.query.get("cursor", "")
        due = [{"id": id, "email": email} for id, (email, at) in contacts.items() if at >= since and id > cursor]
        page = due[: int(call.query["limit"])]
        return {"contacts": page, "next_cursor": page[-1]["id"] if page != due else None, "server_time": next(ticks)}

    vendor.answer = answer
    options = {"setup": tables(recipe), "schedules": schedules(recipe), "now": NOON}
    async with open_engine(docs.load(PAGE, recipe).app, database_url=database_url, **options) as engine:
        await engine.advance("2 days")
        change("c002", None)
        change("c003", "new@example.com")
        await engine.advance("1 day")
        change("c002", "corrected@example.com")
        await engine.advance("2 days")
        runs = (await engine.client.runs())[::-1]
        assert [(run.success, run.failed) for run in runs] == [(250, 0), (1, 0), (1, 1), (2, 0), (0, 0)]
        assert runs[0].scheduled_for == datetime(2030, 1, 2, 1, tzinfo=UTC)
        stored = {row["id"]: row["email"] for row in await engine.fetch("SELECT * FROM contact")}
    assert stored == {id: email for id, (email, _) in contacts.items()}


async def test_the_digest_goes_once_through_errors_a_restart_and_a_second_start(database_url, vendor):
    trouble = {"3": [500], "9": [(429, {"Retry-After": "60"})]}

    def answer(call):
        if call.body["to"] == "25":
            return asyncio.Event().wait()
        return trouble[call.body["to"]].pop() if trouble.get(call.body["to"]) else 200

    vendor.answer, app = answer, docs.load(PAGE, DIGEST).app
    options = {"setup": tables(DIGEST) + MEMBERS, "schedules": schedules(DIGEST), "now": NOON}
    async with open_engine(app, database_url=database_url, **options) as engine:
        await engine.clock.advance("20h")
        async with engine.clock.jumping():
            await until(lambda: sum(call.status == 200 for call in vendor.calls) == 27 and vendor.in_flight)
    async with open_engine(app, database_url=database_url) as engine:
        await engine.client.trigger_schedule("daily-digest")
        await engine.settle()
        assert [run.phase for run in await engine.client.runs(job="issue_digest")] == ["Failed", "Completed"]
        (run,) = await engine.client.runs(job="send_digest")
        assert run.phase == "Completed" and run.total == 29
        assert {"3", "25"} <= {error.key for error in await engine.client.errors(run)}
    assert sorted(int(call.body["to"]) for call in vendor.calls if call.status != 429) == list(range(1, 30))
    assert {call.body["subject"] for call in vendor.calls} == {"Your digest for 2030-01-02"}


async def test_the_digest_waits_for_a_mail_service_that_refuses_connections(database_url, vendor):
    app, setup = docs.load(PAGE, DIGEST).app, tables(DIGEST) + MEMBERS
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # Ours, and not listening.
        async with (
            AsyncClient(base_url=f"http://127.0.0.1:{closed.getsockname()[1]}") as http,
            open_engine(app, database_url=database_url, setup=setup, context=http) as engine,
        ):
            run = await engine.client.start("send_digest", {"day": "today"})
            await engine.advance("1s")
            assert (await engine.client.get(run)).phase == "Retrying"
            http.base_url = vendor.url
            assert (await engine.wait(run)).success == len(vendor.calls) == 29
