"""What every bus must do."""

import asyncio

import pytest

from orchestrator.bus.base import FIXED_TOPICS, STATUS, MessageTooLarge
from orchestrator.bus.kafka import KafkaBus
from orchestrator.bus.local import LocalBus
from orchestrator.store.journal import Journal
from tests.integration.buses import commit_all, numbered, receive, values
from tests.waiting import until

WORK = "work.default"
both_kinds = pytest.mark.parametrize("topic", [STATUS, WORK])


@pytest.fixture(params=["local", "kafka"])
def new_bus(request, settings, database):
    if request.param == "local":
        return lambda: LocalBus(Journal(database))
    kafka_settings = request.getfixturevalue("kafka_settings")
    return lambda: KafkaBus(kafka_settings)


@pytest.fixture
async def bus(new_bus):
    async with new_bus() as bus:
        await bus.create_topics([STATUS, WORK])
        yield bus


async def test_creating_topics_twice_is_harmless(bus):
    await bus.create_topics(FIXED_TOPICS)
    await bus.create_topics(FIXED_TOPICS)
    await bus.check(FIXED_TOPICS)
    assert set((await bus.end_offsets("commands")).values()) == {0}


@both_kinds
async def test_messages_arrive_unchanged(bus, topic):
    sent = [(b"k", b"v", [("a", b"1"), ("b", None)]), (b"k", None, []), (b"k", b"", []), (b"k", b"x" * 1_000_000, [])]
    await bus.publish(topic, sent)
    async with bus.consume([topic], group=None, start="earliest") as consumer:
        records = await receive(consumer, 4)
        assert await consumer.poll(0.01) == []
    assert [(r.key, r.value, list(r.headers)) for r in records] == sent
    assert [(r.partition.topic, r.offset) for r in records] == [(topic, n) for n in range(4)]


@both_kinds
async def test_concurrent_large_publishes_keep_each_key_in_order(bus, topic):
    async def send(key):
        for first, last in (0, 1), (1, 3000), (3000, 3002):
            await bus.publish(topic, [(key, b"%600d" % n, []) for n in range(first, last)])

    keys = [b"a", b"b", b"c", b"d", b"e"]
    await asyncio.gather(*map(send, keys))
    async with bus.consume([topic], group="g", start="earliest") as consumer:
        records = await receive(consumer, 5 * 3002)
    for key in keys:
        assert [int(r.value) for r in records if r.key == key] == list(range(3002))


async def test_an_oversized_message_stops_the_whole_publish(bus):
    with pytest.raises(MessageTooLarge):
        await bus.publish(STATUS, [*numbered(1), (None, b"x" * 1_000_001, [])])
    assert sum((await bus.end_offsets(STATUS)).values()) == 0


@both_kinds
@pytest.mark.parametrize("group", [None, "g"])
async def test_latest_starts_where_the_consumer_opened(bus, topic, group):
    await bus.publish(topic, numbered(10))
    async with bus.consume([topic], group=group, start="latest") as consumer:
        await bus.publish(topic, numbered(10, 20))
        assert values(await receive(consumer, 10)) == list(range(10, 20))


async def test_stored_offsets_survive_a_restart_and_outrank_given_ones(bus, new_bus):
    await bus.publish(STATUS, numbered(10))
    registered = await bus.end_offsets(STATUS)
    await bus.publish(STATUS, numbered(10, 20))
    async with bus.consume([STATUS], group="g", start="latest", offsets=registered) as consumer:
        records = await receive(consumer, 10)
        assert values(records) == list(range(10, 20))
        await commit_all(consumer, records)
    await bus.publish(STATUS, numbered(20, 30))
    async with new_bus() as again, again.consume([STATUS], group="g", start="latest", offsets=registered) as consumer:
        assert values(await receive(consumer, 10)) == list(range(20, 30))


async def test_another_process_sees_new_status_records(bus, new_bus):
    async with new_bus() as other, other.consume([STATUS], group=None, start="latest") as consumer:
        await bus.publish(STATUS, numbered(3))
        await other.publish(STATUS, numbered(3, 6))
        await bus.publish(STATUS, numbered(6, 9))
        assert values(await receive(consumer, 9)) == list(range(9))


async def test_a_paused_partition_waits_and_the_others_go_on(bus):
    async with bus.consume([STATUS, WORK], group="g", start="earliest") as consumer:
        paused = [p for p in await until(lambda: consumer.assignment) if p.topic == STATUS]
        consumer.pause(paused)
        await bus.publish(STATUS, numbered(10))
        await bus.publish(WORK, numbered(10, 20))
        assert values(await receive(consumer, 10)) == list(range(10, 20))
        consumer.resume(paused)
        assert values(await receive(consumer, 10)) == list(range(10))


async def test_members_share_partitions_and_inherit_uncommitted_records(bus):
    everything = set(await bus.end_offsets(WORK))
    first = bus.consume([WORK], group="g", start="earliest")
    leaver = await first.__aenter__()
    await bus.publish(WORK, numbered(20))
    await receive(leaver, 20)
    async with bus.consume([WORK], group="g", start="earliest") as heir:
        await until(lambda: len(everything) == 1 or (heir.assignment and leaver.assignment))
        assert heir.assignment.isdisjoint(leaver.assignment)
        assert heir.assignment | leaver.assignment == everything
        generation = heir.generation
        heir.pause(everything)
        await first.__aexit__(None, None, None)
        assert values(await receive(heir, 20)) == list(range(20))
        assert heir.generation != generation


async def test_a_member_knows_which_keys_it_receives(bus):
    async with (
        bus.consume([WORK], group="g", start="earliest") as one,
        bus.consume([WORK], group="g", start="earliest") as other,
    ):
        everything = set(await bus.end_offsets(WORK))
        await until(lambda: len(everything) == 1 or (one.assignment and other.assignment))
        await bus.publish(WORK, messages := numbered(40))
        shares = [{key for key, _, _ in messages if member.receives(WORK, key)} for member in (one, other)]
        assert sum(map(len, shares)) == 40
        for member, share in zip((one, other), shares, strict=True):
            assert {record.key for record in await receive(member, len(share))} == share


async def test_pruning_the_journal_keeps_offsets(database):
    journal = Journal(database)
    await LocalBus(journal).publish(STATUS, numbered(5))
    assert (await journal.prune(3600), await journal.prune(0)) == (0, 5)
    await LocalBus(journal).publish(STATUS, numbered(5, 7))
    async with LocalBus(journal).consume([STATUS], group="g", start="earliest") as consumer:
        assert [record.offset for record in await receive(consumer, 2)] == [5, 6]
