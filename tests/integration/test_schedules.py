"""Firing: cadence, outages, overlap, the cap, isolation and what a schedule shows."""

import asyncio
import itertools
import random
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from orchestrator import Conflict, InvalidInput, NotFound, UnknownJob
from orchestrator.store import schedules, starts
from tests.scheduling import REGION, START, open_bench

HOUR = timedelta(hours=1)
HOURLY = {"job": "tick", "every": "1h"}


@pytest.fixture
async def b(settings):
    async with open_bench(settings) as bench:
        yield bench


async def test_a_new_schedule_waits_one_interval_and_does_not_drift(b):
    await b.client.set_schedule("s", "tick", every="6 hours")
    await b.beat_at(hours=6, microseconds=-1)
    assert await b.slots("s") == []
    await b.beat_at(hours=6, minutes=50)
    await b.beat()
    assert await b.slots("s") == [START + 6 * HOUR]
    schedule = await b.client.schedule("s")
    assert (schedule.next_run_at, schedule.last_run_at, schedule.missed) == (START + 12 * HOUR, b.now, 0)


async def test_a_cadence_as_fine_as_the_heartbeat_loses_no_slot_to_a_slow_heartbeat(b):
    await b.set_clock(anchor := START + timedelta(milliseconds=20))
    await b.client.set_schedule("s", "tick", every="1s")
    for second, delay in enumerate([5, 5, 50, 5, 900, 50, 5], 1):
        await b.beat_at(seconds=second, milliseconds=delay)
        await b.end_runs()
    assert await b.slots("s") == [anchor + timedelta(seconds=n) for n in range(1, 7)]
    await b.beat_at(seconds=60, milliseconds=50)
    await b.end_runs()
    await b.beat_at(seconds=61, milliseconds=5)
    assert (await b.slots("s"))[6:] == [anchor + timedelta(seconds=60)], "an outage still ends in one run"


async def test_monthly_from_31_january(b):
    await b.client.set_schedule("s", "tick", every="1 month", overlap="allow")
    for _ in range(3):
        await b.beat_at((await b.client.schedule("s")).next_run_at + HOUR)
    assert await b.slots("s") == [START.replace(month=m, day=d) for m, d in ((2, 28), (3, 31), (4, 30))]


@pytest.mark.parametrize("day", [datetime(2030, 3, 30, tzinfo=UTC), datetime(2030, 10, 25, 23, tzinfo=UTC)])
async def test_crons_across_a_clock_change(b, day):
    await b.set_clock(day)
    berlin = {"job": "tick", "timezone": "Europe/Berlin", "overlap": "allow"}
    await b.client.apply_schedules({"daily": berlin | {"cron": "30 2 * * *"}, "hourly": berlin | {"cron": "@hourly"}})
    hours = [day + number * HOUR for number in range(1, 31)]
    for hour in hours:
        await b.beat_at(hour)
    assert await b.slots("hourly") == hours
    days = [slot.astimezone(ZoneInfo("Europe/Berlin")).day for slot in await b.slots("daily")]
    assert days == ([30, 31] if day.month == 3 else [26, 27])


async def test_an_overdue_schedule_runs_once_and_a_clock_set_back_repeats_nothing(b):
    await b.client.set_schedule("s", "tick", every="1h", overlap="allow")
    for hours in (10.5, 2, 10.1, 10.9):
        await b.beat_at(hours=hours)
    schedule = await b.client.schedule("s")
    assert (await b.slots("s"), schedule.missed, schedule.next_run_at) == ([START + 10 * HOUR], 9, START + 11 * HOUR)


async def test_a_firing_that_fails_to_commit_moves_nothing(b, monkeypatch):
    await b.client.set_schedule("s", "tick", every="1h")
    insert_runs = starts.insert_runs

    async def fail_after(queries, runs):
        await insert_runs(queries, runs)
        raise RuntimeError("before the commit")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(starts, "insert_runs", fail_after)
        await b.beat_at(hours=1)
    assert (await b.slots("s"), (await b.client.schedule("s")).next_run_at) == ([], START + HOUR)
    await b.beat()
    assert await b.slots("s") == [START + HOUR]


async def test_overlap(b):
    await b.client.apply_schedules({"skip": HOURLY} | {o: HOURLY | {"overlap": o} for o in ("queue", "allow")})
    for hours in (1, 2, 3):
        await b.beat_at(hours=hours)
    assert [len(await b.slots(name)) for name in ("skip", "queue", "allow")] == [1, 1, 3]
    await b.end_runs()
    await b.beat_at(hours=3.5)
    assert await b.slots("skip") == [START + HOUR]
    assert await b.slots("queue") == [START + HOUR, START + 3 * HOUR]
    assert {s.name: (s.skipped, s.missed, s.last_skipped_at) for s in await b.client.schedules()} == {
        "skip": (2, 0, START + 3 * HOUR),
        "queue": (0, 1, None),
        "allow": (0, 0, None),
    }


async def test_jitter_spreads_the_starts_and_keeps_the_slots(b):
    await b.client.apply_schedules(
        {f"s{n}": HOURLY | {"jitter": "10m"} for n in range(40)} | {"wide": HOURLY | {"jitter": "9 days"}}
    )
    *delays, wide = [s.next_run_at - START - HOUR for s in await b.client.schedules()]
    assert all(timedelta() <= delay < timedelta(minutes=10) for delay in delays) and wide < HOUR
    await b.beat_at(minutes=65)
    assert 5 < await b.live() == sum(delay <= timedelta(minutes=5) for delay in [*delays, wide]) < 35
    await b.beat_at(hours=2, seconds=-1)
    assert [run.scheduled_for for run in await b.client.runs()] == [START + HOUR] * 41


async def test_the_cap_holds_across_replicas_and_loses_none(b):
    await b.client.apply_schedules({f"s{n}": HOURLY for n in range(1000)})
    replicas = [await b.replica() for _ in range(4)]
    await b.set_clock(START + HOUR)
    for left in range(1000, 0, -70):
        await asyncio.gather(*map(b.beat, replicas))
        assert await b.live() == min(left, 100)
        await b.end_runs(limit=70)
    runs = await b.client.runs(limit=2000)
    assert len(runs) == len({run.schedule for run in runs}) == 1000


async def test_a_full_cap_still_records_skips_and_serves_the_longest_due_first(b):
    b.scheduler = await b.replica(max_scheduled_runs=1)
    await b.client.apply_schedules({f"every{m}": {"job": "tick", "every": f"{m}m"} for m in (60, 100, 70)})
    await b.beat_at(hours=1)
    await b.beat_at(hours=2)
    assert (await b.client.schedule("every60")).skipped == 1
    await b.end_runs()
    assert await b.scheduler.run_once()  # With no further heartbeat.
    assert [run.schedule for run in await b.client.runs()] == ["every70", "every60"]


async def test_runs_that_cannot_move_do_not_block_the_other_jobs(b):
    b.scheduler = await b.replica(max_scheduled_runs=2)
    await b.register("retired", worker=False)
    await b.client.pause_job("report")
    await b.client.set_schedule("a", "retired", every="10m", overlap="allow")
    await b.client.set_schedule("b", "report", every="10m", overlap="allow", params={"region": "eu"})
    await b.client.set_schedule("c", "tick", every="1h")
    for minutes in range(10, 61, 10):
        await b.beat_at(minutes=minutes)
    assert sorted(run.schedule for run in await b.client.runs()) == ["a", "b", "c"]


@pytest.mark.parametrize("seed", range(2))
async def test_every_slot_is_run_skipped_or_missed_exactly_once(b, seed):
    chance = random.Random(seed)
    minutes = {f"s{n}": chance.randint(1, 30) for n in range(20)}
    overlaps = itertools.cycle(["skip", "queue", "allow"])
    await b.client.apply_schedules(
        {
            name: {"job": "tick", "every": f"{step}m", "overlap": next(overlaps), "jitter": chance.choice([0, 90])}
            for name, step in minutes.items()
        }
    )
    replicas = [await b.replica(max_scheduled_runs=8) for _ in range(3)]
    for _ in range(40):
        await b.set_clock(b.now + timedelta(seconds=chance.choice([1, 45, 200, 600, -500, 9000])))
        await asyncio.gather(b.end_runs(limit=chance.randint(0, 8)), *map(b.beat, replicas))
        assert await b.live() <= 8
    for schedule in await b.client.schedules():
        step, slots = timedelta(minutes=minutes[schedule.name]), await b.slots(schedule.name)
        assert slots and slots == sorted(set(slots)) and not any((slot - START) % step for slot in slots)
        assert len(slots) + schedule.skipped + schedule.missed == (schedule.next_run_at - START) // step - 1
    assert not await b.database.fetch("SELECT FROM ns.runs WHERE created_at < scheduled_for")


async def test_bad_schedules_keep_their_errors_to_themselves_and_recover(b):
    await b.register("needs_ids", ids="required")
    applied = await b.client.apply_schedules(
        {
            "eu": {"job": "report", "every": "1h", "params": {"region": "eu"}},
            "us": {"job": "report", "every": "1h", "params": {"region": "us"}},
            "job": {"job": "tock", "every": "1h"},
            "params": {"job": "report", "every": "1h", "params": {"regoin": "eu"}},
            "date": {"job": "tick", "cron": "0 0 30 2 *"},
            "fine": {"job": "tick", "every": "100ms"},
            "ids": {"job": "needs_ids", "every": "1h"},
        }
    )
    hints = {"job": "'tick'?", "params": "'region'?", "date": "never comes", "fine": "heartbeat of 1s", "ids": "ids"}
    assert applied.errors.keys() == hints.keys()
    await b.beat_at(hours=1)
    assert {run.schedule: run.params["region"] for run in await b.client.runs()} == {"eu": "eu", "us": "us"}
    for name, hint in hints.items():
        schedule = await b.client.schedule(name)
        assert (schedule.state, schedule.next_run_at) == ("error", None) and hint in schedule.last_error
    assert (await schedules.glance(b.database))[1:] == (False, False), "errors must not cost every heartbeat"
    with pytest.raises(UnknownJob):
        await b.client.trigger_schedule("job")

    await b.register("tock")
    await b.beat()
    assert (await b.slots("job"), (await b.client.schedule("job")).last_error) == ([START + HOUR], None)
    await b.beat(await b.replica(heartbeat=0.05))
    assert (await b.client.schedule("fine")).state == "active"


async def test_a_deploy_that_breaks_a_schedule_stops_only_that_one(b):
    await b.client.apply_schedules({"s": HOURLY, "other": {"job": "report", "every": "1h", "params": {"region": "x"}}})
    await b.register("tick", REGION)
    await b.beat_at(hours=1)
    assert [run.schedule for run in await b.client.runs()] == ["other"]
    assert "region" in (await b.client.schedule("s")).last_error
    await b.register("tick")
    await b.beat()
    assert await b.slots("s") == [START + HOUR]


async def test_a_client_goes_by_the_heartbeat_of_a_core_that_is_up(b):
    await b.replica(heartbeat=300)
    await b.database.execute("UPDATE ns.leader SET expires_at = now() + interval '1 hour'")
    with pytest.raises(InvalidInput, match="every minute, is finer than the heartbeat of 5m"):
        await b.client.set_schedule("s", "tick", every="1m")
    assert await b.client.schedules() == []


async def test_the_last_error_stays_until_a_success(b):
    await b.client.set_schedule("s", "tick", every="1h")
    seen = []
    for hours, phase in enumerate(["Failed", "Cancelled", "Completed"], 1):
        await b.beat_at(hours=hours)
        await b.end_runs(phase, f"It was {phase}")
        schedule = await b.client.schedule("s")
        seen.append((schedule.last_phase, schedule.last_error))
    assert seen == [("Failed", "It was Failed"), ("Cancelled", "It was Failed"), ("Completed", None)]


async def test_trigger_runs_now_and_leaves_the_cadence(b):
    before = await b.client.set_schedule("s", "report", every=HOUR, params={"region": "eu", "pin": "1234"})
    assert before.params == {"region": "eu", "pin": "********"}
    await b.set_clock(START + HOUR / 2)
    run = await b.client.trigger_schedule("s")
    after = await b.client.schedule("s")
    assert (run.schedule, run.scheduled_for, after.last_run_id) == ("s", b.now, run.id)
    assert after.next_run_at == before.next_run_at
    assert "1234" in await b.database.fetchval("SELECT params FROM ns.runs")


@pytest.mark.parametrize("typo", [{"job": "reprot"}, {"params": {"region": "eu", "pinn": "hush"}}])
async def test_a_typo_does_not_unmask_a_secret(b, typo):
    good = {"job": "report", "every": "1h", "params": {"region": "eu", "pin": "hush"}}
    for configuration in ({"s": good}, {"s": good | typo}, {"s": good}, {"s": good | typo}, {}):
        applied = await b.client.apply_schedules(configuration)
        assert applied.changes and "hush" not in repr([applied, await b.client.schedules()])


async def test_enabling_does_not_catch_up(b):
    await b.client.set_schedule("s", "tick", every="1h")
    assert (await b.client.disable_schedule("s")).next_run_at is None
    await b.beat_at(hours=5.5)
    enabled = await b.client.enable_schedule("s")
    await b.beat()
    assert (enabled.next_run_at, enabled.missed, await b.slots("s")) == (START + 6 * HOUR, 0, [])


async def test_managing_from_python(b):
    await b.client.set_schedule("Nightly/Ü", "tick", cron="0 3 * * *", timezone="Europe/Berlin")
    await b.client.apply_schedules({"filed": HOURLY})
    await b.client.apply_schedules({})
    assert [(s.name, s.state) for s in await b.client.schedules()] == [("Nightly/Ü", "active"), ("filed", "removed")]
    assert [s.name for s in await b.client.schedules(search="nIGHT", job="tick")] == ["Nightly/Ü"]
    assert [s.name for s in await b.client.schedules(after="Nightly/Ü", limit=1)] == ["filed"]
    with pytest.raises(Conflict, match="Add it there again"):
        await b.client.enable_schedule("filed")
    with pytest.raises(NotFound, match="Did you mean 'filed'"):
        await b.client.disable_schedule("fild\0")
    for bad in ({"every": "soon"}, {"every": "1h", "overlap": "never"}, {"every": "1h", "params": {"region": 1}}):
        with pytest.raises(InvalidInput):
            await b.client.set_schedule("bad", "report", **bad)
    assert (await b.client.remove_schedule("Nightly/Ü")).state == "removed"
    assert (await b.client.set_schedule("early", "not_yet", every="1h")).state == "error"
    assert await b.client.count_schedules() == 3
