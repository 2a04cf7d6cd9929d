"""Shared limits and the breaker, as the vendor sees them. Load can only delay calls, so each bound holds under it."""

import asyncio
import contextlib
import itertools
import random
import signal
import time
from dataclasses import replace
from datetime import timedelta

import pytest

from orchestrator import App, Client, Retry
from orchestrator.store import workers
from orchestrator.store.resources import Report, exchange_permits, register_resource
from orchestrator.store.starts import new_id
from orchestrator.testing import Clock
from tests.calling_app import calling_app
from tests.docs import ROOT
from tests.engine import engine
from tests.processes import Processes
from tests.vendor import Vendor
from tests.waiting import until


@pytest.fixture
def settings(settings):
    return replace(settings, heartbeat=0.01)


@pytest.fixture
async def vendor():
    async with Vendor().serving() as vendor:
        yield vendor


@contextlib.asynccontextmanager
async def clocked(settings, app, **options):
    async with engine(settings, app, **options) as e:
        yield e, await Clock.install(e.runtime.database)


def served(vendor):
    return sorted(id for call in vendor.calls if call.status == 200 for id in call.body)


async def test_the_rate_holds_across_workers_and_jobs(settings, vendor):
    rate, at_once = 100, 3 + 3 * 2
    async with engine(settings, calling_app(vendor.url, rate=rate, lanes=3, callers=2), workers=3, concurrency=2) as e:
        began = time.monotonic()
        runs = await asyncio.gather(e.run("bulk", ids=range(60), page_size=1), e.run("each", ids=range(60, 150)))
    assert [run.success for run in runs] == [60, 90]
    assert served(vendor) == list(range(150))
    times = [call.at for call in vendor.calls]
    assert all(number <= (at - began) * rate + 1 for number, at in enumerate(times))
    # In any stretch, only calls that had their permit before it, and were held up on the way, can be extra.
    for (i, first), (j, last) in itertools.combinations(enumerate(times), 2):
        assert j - i <= (last - first) * rate + at_once + 1


async def test_the_concurrency_cap_holds_across_workers_and_jobs(settings, vendor):
    full = asyncio.Event()

    async def answer(call):
        if vendor.in_flight == 3:
            full.set()
        await full.wait()
        return 200

    vendor.answer, vendor.latency = answer, 0.01
    async with engine(settings, calling_app(vendor.url, concurrency=3, lanes=4), workers=3, concurrency=3) as e:
        await asyncio.gather(e.run("bulk", ids=range(40), page_size=1), e.run("each", ids=range(40, 120)))

        async def all_given_back():
            return await e.runtime.database.fetchval("SELECT sum(held) = 0 FROM ns.permits")

        await until(all_given_back)
    assert (vendor.peak, served(vendor)) == (3, list(range(120)))


async def test_a_slow_rate_waits_without_a_slot_or_an_attempt(settings, vendor):
    async with clocked(settings, calling_app(vendor.url, rate="1/hour")) as (e, clock), clock.jumping():
        run = await e.run("each", ids=range(4))
    assert run.success == 4 and run.finished_at - run.created_at >= timedelta(hours=3)
    assert [call.headers["Attempt"] for call in vendor.calls] == ["1"] * 4


async def test_a_killed_workers_permit_comes_back_when_its_lease_lapses(settings, database, vendor, tmp_path):
    vendor.answer = lambda call: asyncio.Event().wait() if call is vendor.calls[0] else 200
    variables = {"VENDOR_URL": vendor.url, "VENDOR_OPTIONS": '{"concurrency": 1}', "PYTHONPATH": str(ROOT)}
    with Processes(replace(settings, lease=600), tmp_path, variables) as processes:
        victim = processes.start("dev", "tests.calling_app:app", "--port", 0)
        await victim.logged("Worker ready")
        async with Client(settings=settings) as client:
            first = await client.start("bulk", ids=[1])
        await until(lambda: vendor.calls)
        await victim.stop(signal.SIGKILL)
    holder = await database.fetchval("SELECT worker FROM ns.permits WHERE held = 1")
    async with engine(replace(settings, lease=1), calling_app(vendor.url, concurrency=1)) as e:
        second = await e.client.start("each", ids=[2])
        await until(lambda: database.fetchval("SELECT count(*) FROM ns.permits WHERE waiting_since IS NOT NULL"), 60)
        assert len(vendor.calls) == 1
        await database.execute("UPDATE ns.workers SET expires_at = now() WHERE id = $1", holder)
        assert [(await e.client.wait(run, timeout=60)).success for run in (first, second)] == [1, 1]


async def test_a_429_holds_everyone_back_and_spends_no_attempt(settings, vendor):
    vendor.answer = lambda call: (429, {"Retry-After": "600"}) if call is vendor.calls[0] else 200
    app = calling_app(vendor.url, retry=Retry(attempts=1))
    async with clocked(settings, app, workers=2) as (e, clock):
        runs = [await e.client.start("bulk", ids=[0])]
        await waiting(e, 1)
        runs += [await e.client.start(job, ids=[id]) for id, job in enumerate(["each", "bulk", "each"], 1)]
        await waiting(e, 4)
        assert len(vendor.calls) == 1
        async with clock.jumping():
            runs = [await e.client.wait(run, timeout=60) for run in runs]
    assert [run.success for run in runs] == [1] * 4
    assert all(run.finished_at - runs[0].created_at >= timedelta(seconds=600) for run in runs)
    assert [call.headers["Attempt"] for call in vendor.calls] == ["1"] * 5


async def waiting(e, count):
    """Until that many lanes wait for a time that has not come."""
    sql = "SELECT count(*) = $1 FROM ns.lanes WHERE state = 'waiting' AND due_at > ns.clock() + '1 second'"
    await until(lambda: e.runtime.database.fetchval(sql, count))


async def test_one_probe_tests_an_open_breaker(settings, vendor):
    vendor.answer = lambda call: 503
    app = calling_app(vendor.url, lanes=4, breaker_failures=2)
    async with clocked(settings, app, workers=2) as (e, clock):
        database = e.runtime.database
        runs = [await e.client.start("bulk", ids=range(40)), await e.client.start("each", ids=range(40, 80))]
        await waiting(e, 8)
        assert await database.fetchval("SELECT open_until IS NOT NULL FROM ns.resources")

        recovered, before = asyncio.Event(), len(vendor.calls)

        async def answer(call):
            await recovered.wait()
            return 200

        vendor.answer = answer
        await clock.advance("10m")
        await until(lambda: database.fetchval("SELECT count(*) = 8 FROM ns.lanes WHERE state = 'running'"))
        await until(lambda: vendor.in_flight)
        asked = "SELECT count(*) FROM ns.permits WHERE seen_at > $1::timestamptz + '0.1 s'"
        now = await database.fetchval("SELECT clock_timestamp()")
        await until(lambda: database.fetchval(asked, now))
        assert len(vendor.calls) == before + 1
        recovered.set()
        assert [(await e.client.wait(run, timeout=60)).success for run in runs] == [40, 40]
        assert await database.fetchval("SELECT open_until IS NULL FROM ns.resources")


@pytest.mark.parametrize("status", [500, 503])
@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize("job", ["bulk", "each"])
async def test_an_outage_of_an_hour_fails_no_record(settings, vendor, job, lanes, status):
    outage = []

    async def answer(call):
        if len(vendor.calls) <= 2:  # So it begins in the middle of a page.
            return 200
        outage.append(await clock.now())
        return status if outage[-1] - outage[0] < timedelta(hours=1) else 200

    vendor.answer = answer
    app = calling_app(vendor.url, lanes=lanes, callers=4)
    async with clocked(settings, app, workers=2) as (e, clock), clock.jumping():
        run = await e.run(job, ids=range(80))
    assert (run.phase, run.success, run.failed) == ("Completed", 80, 0)
    assert served(vendor) == list(range(80))
    assert run.finished_at - run.created_at >= timedelta(hours=1)
    assert sum(call.status != 200 for call in vendor.calls) < 100


async def test_a_source_outlasts_an_outage_too(settings, vendor):
    vendor.answer = lambda call: 502 if 2 < len(vendor.calls) < 14 else 200
    async with clocked(settings, calling_app(vendor.url)) as (e, clock), clock.jumping():
        run = await e.run("fetch")
    assert (run.phase, run.success, served(vendor)) == ("Completed", 5, [0, 1, 2, 3, 4])
    assert run.finished_at - run.created_at >= timedelta(hours=1)


@pytest.mark.parametrize("job", ["bulk", "each"])
async def test_a_vendor_that_never_answers_is_down_too(settings, vendor, job):
    async def answer(call):
        if await clock.now() < recovery:
            await asyncio.Event().wait()
        return 200

    vendor.answer = answer
    app = calling_app(vendor.url, timeout="200ms", retry=Retry(attempts=3, delay="20m", max_delay="20m"))
    async with clocked(settings, app) as (e, clock), clock.jumping():
        recovery = await clock.now() + timedelta(hours=1)
        run = await e.run(job, ids=range(10))
    assert (run.phase, run.success) == ("Completed", 10)


@pytest.mark.parametrize(
    ("job", "lanes", "status", "failed", "longest"),
    [("each", 1, 500, 1, 30), ("each", 4, 500, 1, 30), ("each", 1, 503, 1, 90), ("bulk", 1, 500, 10, 90)],
)
async def test_a_poisonous_record_still_fails(settings, vendor, job, lanes, status, failed, longest):
    """At once where its neighbours clear the vendor, and otherwise after `max_outage`."""
    vendor.answer = lambda call: status if 13 in call.body else 200
    app = calling_app(vendor.url, lanes=lanes, max_outage="40m")
    async with clocked(settings, app) as (e, clock), clock.jumping():
        run = await e.run(job, ids=range(40))
        assert "13" in {error.key for error in await e.client.errors(run)}
    assert (run.phase, run.success, run.failed) == ("Completed", 40 - failed, failed)
    assert run.finished_at - run.created_at < timedelta(minutes=longest)


async def test_bad_records_that_open_the_breaker_are_not_its_only_probes(settings, vendor):
    vendor.answer = lambda call: 500 if call.body[0] < 5 else 200
    async with clocked(settings, calling_app(vendor.url, callers=1)) as (e, clock), clock.jumping():
        run = await e.run("each", ids=range(10))
    assert (run.success, run.failed) == (5, 5)
    assert run.finished_at - run.created_at < timedelta(hours=2)


async def test_last_weeks_failures_do_not_shorten_the_next_outage(settings, vendor):
    vendor.answer = lambda call: 503
    async with clocked(settings, calling_app(vendor.url, max_outage="1h")) as (e, clock):
        given_up = await e.client.start("bulk", ids=[1])
        await waiting(e, 1)
        await e.client.cancel(given_up)
        await clock.advance("7 days")
        vendor.answer = lambda call: 503 if len(vendor.calls) < 7 else 200
        async with clock.jumping():
            assert (await e.run("bulk", ids=[2])).success == 1


@pytest.mark.parametrize("job", ["bulk", "each"])
@pytest.mark.parametrize("limits", [{"rate": 5}, {"concurrency": 1}], ids=["rate", "cap"])
async def test_pages_that_wait_for_permits_leave_room_for_other_jobs(settings, vendor, job, limits):
    vendor.latency = 0.2
    app = calling_app(vendor.url, lanes=4, page_size=1000 if job == "each" else 1, **limits)
    async with engine(replace(settings, shutdown_grace=0), app, concurrency=4) as e:
        huge = await e.client.start(job, ids=range(4000))
        await until(lambda: e.runtime.database.fetchval("SELECT count(*) = 4 FROM ns.lanes WHERE state = 'running'"))
        assert (await e.client.wait(await e.client.start("other"), timeout=20)).phase == "Completed"
        assert (await e.client.get(huge)).failed == 0


@pytest.mark.parametrize("seed", range(2))
async def test_no_order_of_requests_passes_the_cap_or_gets_a_second_probe(database, seed):
    chance, clock = random.Random(seed), await Clock.install(database)
    resource = App().resource("vendor", concurrency=5, breaker_failures=2)
    await register_resource(database, resource)
    held, prober, probes = dict.fromkeys([new_id(), new_id(), new_id()], 0), None, 0
    for worker in held:
        await workers.add_worker(database, worker, workers.Identity("test", "test", [], [], 1), 3600)
    for _ in range(300):
        worker = chance.choice(list(held))
        ended, went_well = chance.randint(0, held[worker]), chance.random() < 0.3
        held[worker] -= ended
        if (ended and went_well) or (worker == prober and not held[worker]):
            prober = None
        outcome = (ended > 0 and went_well, 0 if went_well else ended, "down", 0)
        report = Report(held[worker], chance.randint(0, 4), worker == prober, *outcome)
        standing = await exchange_permits(database, resource, worker, report)
        held[worker] += standing.granted
        assert standing.granted <= report.wanted and sum(held.values()) <= 5
        if standing.is_open and standing.granted:
            assert (standing.granted, prober) == (1, None)
            prober, probes = worker, probes + 1
        await clock.advance(chance.choice([0, 60]))
    assert probes > 5
