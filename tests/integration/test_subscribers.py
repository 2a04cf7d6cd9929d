"""Subscribers on both buses: filters, order, retries, dead letters and starting points."""

import asyncio
import random
import threading
import time
from collections import defaultdict
from dataclasses import replace

import pytest
from aiokafka.admin import AIOKafkaAdminClient

from orchestrator import App, Client, Conflict, Retry, RetryableError, Snooze, TerminalError
from orchestrator.bus.base import STATUS, BusUnavailable
from orchestrator.services import open_runtime, serving
from orchestrator.store.database import Database
from orchestrator.subscribers import feed, service
from orchestrator.subscribers.service import subscriber_service
from orchestrator.testing import Clock
from tests.engine import QUICK
from tests.subscribing import PATIENCE, new_run, stage, status, story
from tests.waiting import until

HOURLY = Retry(attempts=3, delay="1h", factor=1, max_delay="1h")


@pytest.fixture(params=["settings", "kafka_settings"])
def any_bus(request):
    return request.getfixturevalue(request.param)


async def test_each_subscriber_gets_what_it_asks_for_while_another_is_stuck(any_bus):
    app, ends, imports, release = App(), [], [], asyncio.Event()

    @app.subscriber(phases={"Completed", "Failed"})
    async def on_end(status):
        ends.append((status.job, status.phase))

    @app.subscriber(jobs="import")
    def on_import(status):
        imports.append((status.phase, threading.current_thread() is threading.main_thread()))

    @app.subscriber(concurrency=1)
    async def stuck(status):
        await release.wait()

    async with stage(any_bus) as s, s.subscribing(app):
        for job, end in (("enrich", "Failed"), ("import", "Completed")):
            run = new_run()
            await s.publish(status(run, 1, "Started", job), status(run, 2, end, job))
        await until(lambda: len(ends) == 2 and len(imports) == 2, PATIENCE)
        release.set()
    assert sorted(ends) == [("enrich", "Failed"), ("import", "Completed")]
    assert imports == [("Started", False), ("Completed", False)]


async def test_runs_go_in_parallel_up_to_the_concurrency(settings):
    app, inside, most, done, release = App(), set(), [], [], asyncio.Event()

    @app.subscriber(concurrency=4)
    async def slow(status):
        assert status.run_id not in inside
        inside.add(status.run_id)
        most.append(len(inside))
        await release.wait()
        await asyncio.sleep(0)
        inside.remove(status.run_id)
        done.append(status.id)

    async with stage(settings) as s, s.subscribing(app):
        await s.publish(*[event for _ in range(8) for event in story(new_run(), 3)])
        await until(lambda: len(inside) == 4)
        release.set()
        await until(lambda: len(done) == 24)
    assert max(most) == 4 and len(most) == 24


@pytest.mark.parametrize(("bus", "seed"), [("settings", 1), ("settings", 2), ("kafka_settings", 3)])
async def test_order_holds_through_random_failures_duplicates_and_a_restart(request, bus, seed):
    app, chance, seen = App(), random.Random(seed), defaultdict(list)

    @app.subscriber(retry=Retry(attempts=100, delay="1ms", factor=1), concurrency=8)
    async def flaky(status):
        await asyncio.sleep(chance.random() / 1000)
        if chance.random() < 0.1:
            raise chance.choice([RuntimeError("no"), Snooze("1ms"), asyncio.CancelledError()])
        seen[status.run_id].append(status.sequence)

    runs = [new_run() for _ in range(12)]
    async with stage(request.getfixturevalue(bus)) as s:
        for sequences in (range(1, 9), range(9, 17)):
            async with s.subscribing(app):
                for sequence in sequences:
                    await s.publish(*[status(run, sequence) for run in runs])
                    await s.publish(status(chance.choice(runs), chance.randint(1, sequence)))
                    await until(lambda: any(sequence in each for each in seen.values()), PATIENCE)  # noqa: B023
                if sequence == 16:
                    await until(lambda: all(16 in seen[run] for run in runs), PATIENCE)
                    await s.until_count("ns.parked_runs", 0)
        assert await s.count("ns.dead_letters") == 0
    assert {tuple(dict.fromkeys(each)) for each in seen.values()} == {tuple(range(1, 17))}


async def test_a_failing_run_waits_in_postgres_while_others_go_on_and_replay_reaches_one_subscriber(any_bus):
    app, bad, good = App(), new_run(), new_run()
    attempts, handled, bystander, broken = [], [], [], True

    @app.subscriber(retry=HOURLY, concurrency=1)
    async def notify(status, delivery):
        if status.id == f"{bad}:2":
            attempts.append((delivery.attempt, delivery.idempotency_key))
            if broken:
                raise RuntimeError("the mail server is down")
        handled.append(status.id)

    @app.subscriber()
    async def audit(status):
        bystander.append(status.id)

    async with stage(any_bus) as s, Client(settings=any_bus) as client:
        clock = await Clock.install(s.database)
        async with s.subscribing(app):
            await s.publish(*story(bad, 3), *story(good, 2))
            await until(lambda: f"{good}:2" in handled and len(bystander) == 5, PATIENCE)
            await s.until_count("ns.parked_events", 2)
        async with s.subscribing(app):  # The wait, and what is behind it, outlive the process.
            await s.publish(status(bad, 4))
            await s.until_count("ns.parked_events", 3)
            assert len(attempts) == 1
            await clock.advance("1h")
            await s.until_count("ns.parked_events WHERE attempt = 3", 1)
            assert [id for id in handled if bad in id] == [f"{bad}:1"]
            await clock.advance("1h")
            await s.until_count("ns.parked_runs", 0)
            assert [id for id in handled if bad in id] == [f"{bad}:1", f"{bad}:3", f"{bad}:4"]

            (letter,) = await client.dead_letters()
            assert (letter.kind, letter.subscriber, letter.event_id) == ("delivery", "notify", f"{bad}:2")
            assert (letter.run_id, letter.attempt, letter.replayable) == (bad, 3, True)
            assert letter.reason == "RuntimeError: the mail server is down"
            broken = False
            for _ in range(2):
                assert (await client.replay_dead_letter(letter.id)).state == "replayed"
            await s.until_count("ns.parked_runs", 0)
            await until(lambda: f"{bad}:4" in bystander, PATIENCE)
    assert handled.count(f"{bad}:2") == bystander.count(f"{bad}:2") == 1
    assert [attempt for attempt, _ in attempts] == [1, 2, 3, 1]
    assert len({key for _, key in attempts}) == 1


async def test_what_a_handler_raises_decides_what_is_next(settings):
    app, calls = App(), defaultdict(list)

    @app.subscriber(retry=QUICK)
    async def picky(status, delivery):
        calls[status.job].append(delivery.attempt)
        if status.job == "terminal":
            raise TerminalError("no such customer")
        if status.job == "snooze" and len(calls["snooze"]) < 6:
            raise Snooze("1ms")
        if status.job == "later":
            raise RetryableError("busy", after="2h")
        if status.job == "exit":
            raise SystemExit(1)

    @app.subscriber(jobs="hang", timeout="20ms", retry=QUICK)
    async def hangs(status):
        await asyncio.Event().wait()

    async with stage(settings) as s, s.subscribing(app):
        await s.publish(*[status(new_run(), job=job) for job in ("terminal", "snooze", "later", "exit", "hang")])
        await s.until_count("ns.dead_letters", 3)
        await until(lambda: len(calls["snooze"]) == 6)
        assert await s.rows("SELECT job, reason FROM ns.dead_letters ORDER BY job") == [
            ("exit", "SystemExit: 1"),
            ("hang", "Timed out after 20ms"),
            ("terminal", "no such customer"),
        ]
        await s.until_count("ns.parked_events WHERE due_at > now() + interval '110 minutes'", 1)
    assert calls == {"terminal": [1], "snooze": [1] * 6, "later": [1], "exit": [1, 2, 3], "hang": [1]}


async def test_replaying_everything_keeps_a_runs_order_and_a_second_failure_is_a_new_letter(settings):
    app, handled, refused = App(), [], {1, 2, 3, 4}

    @app.subscriber()
    async def notify(status):
        if status.sequence in refused:
            raise TerminalError("not yet")
        handled.append(status.sequence)

    async with stage(settings) as s, s.subscribing(app), Client(settings=settings) as client:
        await s.publish(*story(new_run(), 4))
        await s.until_count("ns.dead_letters", 4)
        refused = {3}
        done, _ = await client.resolve_dead_letters(replay=True, kind="delivery")
        assert [letter.event_id[-1] for letter in done] == list("1234")
        await s.until_count("ns.parked_runs", 0)
        assert handled == [1, 2, 4]
        assert [letter.event_id[-1] for letter in await client.dead_letters()] == ["3"]


async def test_a_new_subscriber_starts_at_its_first_registration_unless_it_asks_for_the_beginning(any_bus):
    app, new, everything, run = App(), [], [], new_run()
    app.subscriber(name="new")(lambda status: new.append(status.sequence))
    app.subscriber(name="everything", start="beginning")(lambda status: everything.append(status.sequence))

    async with stage(any_bus) as s:
        await s.publish(status(run, 1))
        async with s.subscribing(app):
            await until(lambda: everything, PATIENCE)
        await s.publish(status(run, 2))  # `new` has no offset yet, and must not take the topic's end again.
        async with s.subscribing(app):
            await until(lambda: new and 2 in everything, PATIENCE)
    assert (new, everything) == ([2], [1, 2])


@pytest.mark.parametrize("has_committed", [True, False])
async def test_the_starting_point_hides_nothing_in_a_topic_that_is_made_again(kafka_settings, has_committed):
    app, handled, old, new = App(), [], new_run(), new_run()
    app.subscriber(name="notify")(lambda status: handled.append(status.id))

    async with stage(replace(kafka_settings, kafka_partitions=1)) as s:

        async def gone():
            try:
                await s.bus.check([STATUS])
            except BusUnavailable:
                return True

        await s.publish(*story(old, 3))
        async with s.subscribing(app):
            if has_committed:
                await s.publish(status(old, 4))
                await until(lambda: handled, PATIENCE)
        admin = AIOKafkaAdminClient(bootstrap_servers=s.settings.kafka_servers)
        await admin.start()
        await admin.delete_topics([f"{s.settings.namespace}.{STATUS}"])
        await admin.close()
        await until(gone, PATIENCE)
        async with stage(s.settings) as again:
            await again.publish(*story(new, 6))
        handled.clear()
        async with s.subscribing(app):
            await until(lambda: f"{new}:6" in handled, PATIENCE)
    assert handled == [event.id for event in story(new, 6)]


async def test_a_thread_that_hangs_is_dead_lettered_and_keeps_its_slot(settings):
    app, calls, release, run = App(), [], threading.Event(), new_run()

    @app.subscriber(timeout="500ms", concurrency=1)
    def notify(status):
        calls.append((status.sequence, release.is_set()))
        release.wait()

    async with stage(settings) as s, s.subscribing(app):
        try:
            await s.publish(*story(run, 2))
            await s.until_count("ns.journal_offsets WHERE next_offset = 1", 1)
            assert await s.count("ns.dead_letters WHERE reason LIKE '%thread is still running%'") == 1
        finally:
            release.set()
        await until(lambda: len(calls) == 2, PATIENCE)
    assert calls == [(1, False), (2, True)]


async def test_the_offset_stays_at_an_unfinished_event(any_bus):
    app, slow, calls, hang = App(), new_run(), [], True

    @app.subscriber()
    async def notify(status):
        calls.append(status.id)
        if hang and status.run_id == slow:
            await asyncio.Event().wait()

    async with stage(replace(any_bus, shutdown_grace=0.05)) as s:
        async with s.subscribing(app):
            await s.publish(*story(slow, 2), *[status(new_run()) for _ in range(40)])
            await until(lambda: len(calls) == 41, PATIENCE)
        hang = False
        async with s.subscribing(app):
            await until(lambda: f"{slow}:2" in calls, PATIENCE)
        assert await s.count("ns.parked_events") == await s.count("ns.dead_letters") == 0
    assert [id for id in calls if slow in id] == [f"{slow}:1", f"{slow}:1", f"{slow}:2"]


async def test_a_stop_lets_the_call_in_progress_finish_and_begins_no_other(settings):
    app, calls, release = App(), [], asyncio.Event()

    @app.subscriber()
    async def notify(status):
        calls.append(status.sequence)
        await release.wait()

    async with stage(settings) as s:
        async with s.subscribing(app) as runtime:
            await s.publish(*story(new_run(), 3))
            await until(lambda: calls)
            runtime.stopping.set()
            await until(lambda: "subscriber notify" not in runtime.health.due)
            release.set()
        assert calls == [1]
        assert await s.rows("SELECT next_offset FROM ns.journal_offsets") == [(1,)]


async def test_a_slow_run_that_fills_the_buffer_moves_to_postgres(settings, monkeypatch):
    monkeypatch.setattr(feed, "BUFFER", 20)
    monkeypatch.setattr(feed, "_LONGEST_PAUSE", 0)
    app, slow, handled, others = App(), new_run(), [], []

    @app.subscriber()
    async def notify(status):
        if status.run_id != slow:
            return others.append(len(handled))
        await asyncio.sleep(0 if others else 0.2)
        handled.append(status.sequence)

    async with stage(settings) as s, s.subscribing(app):
        await s.publish(*story(slow, 150))
        await until(lambda: handled)
        await s.publish(status(new_run()))
        await until(lambda: len(handled) == 150, PATIENCE)
    assert others[0] < 100 and handled == list(range(1, 151))


async def test_handling_an_event_makes_no_query_of_its_own(settings, monkeypatch):
    app, handled, queries, fetch = App(), [], [], Database.fetch

    @app.subscriber()
    async def nothing(status, delivery):
        handled.append(status)

    async def counted(self, sql, *args):
        queries.append(sql)
        return await fetch(self, sql, *args)

    async with stage(settings) as s, s.subscribing(app):
        monkeypatch.setattr(Database, "fetch", counted)
        await s.publish(*[status(new_run()) for _ in range(3000)])
        await until(lambda: len(handled) == 3000)
        assert len(queries) < 300
        assert await s.count("ns.delivery_receipts") == 0


async def test_a_record_that_is_no_status_is_dead_lettered_by_its_offset(any_bus):
    app, handled, run = App(), [], new_run()
    app.subscriber(name="notify")(lambda status: handled.append(status.run_id))
    garbage = [b"\xff not json", None, b'{"type": "Other"}', status("not a uuid").model_dump_json().encode()]

    async with stage(any_bus) as s, s.subscribing(app), Client(settings=any_bus) as client:
        await s.bus.publish(STATUS, [(run.encode(), value, []) for value in garbage])
        await s.publish(status(run))
        await until(lambda: handled, PATIENCE)
        letters = await client.dead_letters()
        assert sorted(letter.offset for letter in letters) == [0, 1, 2, 3]
        assert {(letter.topic, letter.subscriber) for letter in letters} == {(f"{any_bus.namespace}.status", "notify")}
        assert not any(letter.replayable for letter in letters)
        with pytest.raises(Conflict, match="not a status event"):
            await client.replay_dead_letter(letters[0].id)
    assert handled == [run]


async def test_an_app_without_subscribers_needs_nothing(settings):
    async with open_runtime(replace(settings, database_url="postgresql:///unused"), "test") as runtime:
        service = asyncio.create_task(subscriber_service(App(), None)(runtime))
        await asyncio.sleep(0)
        assert not service.done()
        runtime.stopping.set()
        await service
        assert not runtime.health.due and not runtime.health.waiting


async def test_a_stop_ends_the_wait_for_a_missing_topic(kafka_settings, database):
    app = App()
    app.subscriber(name="notify")(lambda status: None)
    async with open_runtime(kafka_settings, "test") as runtime, serving(runtime, [subscriber_service(app, None)]):
        await until(lambda: "deliveries to notify" in runtime.health.waiting, PATIENCE)
    assert await database.fetchval("SELECT count(*) FROM ns.subscribers") == 0


async def test_a_slow_handler_outlasts_the_groups_session_and_a_new_replica(kafka_settings, monkeypatch):
    app, calls, release, feeds, run = App(), [], asyncio.Event(), [], new_run()
    monkeypatch.setattr(service, "Feed", lambda *parts: feeds.append(parts[2]) or feed.Feed(*parts))

    @app.subscriber(timeout="5m")
    async def slow(status):
        calls.append(status.sequence)
        await release.wait()

    async with stage(kafka_settings) as s, s.subscribing(app):
        await s.publish(*story(run, 2))
        await until(lambda: calls, PATIENCE)
        async with s.subscribing(app):
            await until(lambda: [len(consumer.assignment) for consumer in feeds] == [2, 2], PATIENCE)
            generations, session_end = [consumer.generation for consumer in feeds], time.monotonic() + 7
            await until(lambda: time.monotonic() > session_end)  # The broker's 6 s cannot be skipped.
            assert [consumer.generation for consumer in feeds] == generations
            assert calls in ([1], [1, 1])  # Twice if the partition moved.
            release.set()
            await until(lambda: 2 in calls, PATIENCE)
    assert calls.count(2) == 1


async def test_handlers_that_block_the_loop_leave_it_turns_between_them(settings):
    app, turns, seen = App(), 0, []

    @app.subscriber()
    async def blocking(status):
        seen.append(turns)
        time.sleep(0.06)

    async with stage(settings) as s, s.subscribing(app):
        await s.publish(*[status(new_run()) for _ in range(5)])
        while len(seen) < 5:
            turns += 1
            await asyncio.sleep(0)
    assert len(set(seen)) == 5


async def test_a_retry_that_a_stop_cuts_off_is_handed_back_at_once(settings):
    app, attempts = App(), []

    @app.subscriber(retry=QUICK)
    async def notify(status, delivery):
        attempts.append(delivery.attempt)
        if len(attempts) == 1:
            raise RuntimeError("once")
        if len(attempts) == 2:
            await asyncio.Event().wait()

    async with stage(replace(settings, shutdown_grace=0.01, lease=3600)) as s:
        async with s.subscribing(app):
            await s.publish(status(new_run()))
            await until(lambda: len(attempts) == 2)
        async with s.subscribing(app):
            await s.until_count("ns.parked_runs", 0)
    assert attempts == [1, 2, 2]
