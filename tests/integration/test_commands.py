"""Commands as an outside service sends them, on Kafka."""

import asyncio
import contextlib
import json
import random
from dataclasses import replace
from datetime import timedelta

import pytest
from aiokafka import AIOKafkaProducer
from orchestrator_events import DeadLetter
from pydantic import BaseModel, field_validator

from orchestrator import App, Conflict, Ids, Page, Table
from orchestrator.bus.base import COMMANDS, DEAD_LETTER, STATUS, Partition, Record
from orchestrator.core.command_orders import BATCH_BYTES, Order, in_batches
from orchestrator.core.commands import Commands
from orchestrator.store.catalog import Catalog, register_job
from orchestrator.testing import Clock
from tests.engine import engine
from tests.waiting import until


class Region(BaseModel):
    region: str = "EU"

    @field_validator("region")
    @classmethod
    def is_served(cls, region):
        if region == "Mars":
            raise ValueError("nobody lives there")
        return region


app = App()


@app.job()
async def greet(page: Page[None, Region]):
    page.execute("INSERT INTO greeting VALUES ($1)", page.params.region)


@app.job(source=Ids())
async def collect(page: Page): ...


@app.job(source=Table("price", key="amount"))
async def by_amount(page: Page): ...


class Sender:
    """Writes to one partition, so that the order is known."""

    def __init__(self, e, producer, clock):
        self.e, self.client, self.clock, self._producer = e, e.client, clock, producer
        self.topic = f"{e.runtime.settings.namespace}.{COMMANDS}"
        self._marks = 0

    async def send(self, *commands, **options):
        values = [json.dumps(command).encode() if isinstance(command, dict) else command for command in commands]
        sent = [await self._producer.send(self.topic, value, key=b"k", partition=0, **options) for value in values]
        return [metadata.offset for metadata in await asyncio.gather(*sent)]

    async def obeyed(self, *commands):
        """Sends them, and returns when a command behind them has been obeyed."""
        self._marks += 1
        offsets = await self.send(*commands, start(f"mark-{self._marks}", "collect", ids=[]))
        await self.run(f"mark-{self._marks}")
        return offsets[:-1]

    async def run(self, id):
        await until(lambda: self.e.sql(f"SELECT 1 FROM {self.runs} WHERE command_id = $1", id), 60, f"the run {id}")
        return await self.client.get(id)

    async def ended(self, id):
        return await self.client.wait(await self.run(id), timeout=60)

    async def statuses(self, id, count):
        def own(events):
            return [event for event in events if event["command_id"] == id]

        return own(await self.e.read(STATUS, lambda events: len(own(events)) >= count))

    async def letters(self, count):
        async def stored():
            letters = await self.client.dead_letters(limit=1000)
            return len(letters) >= count and letters

        return sorted(await until(stored, 60), key=lambda letter: letter.offset or 0)

    async def held(self):
        return (await self.e.sql(f"SELECT count(*) FROM {self.e.runtime.settings.namespace}.held_commands"))[0][0]

    async def deploy(self, job):
        """Registers a job, as a worker that starts does."""
        await register_job(self.e.runtime.database, job, "default", (await self.client.job("greet")).definition)

    @property
    def runs(self):
        return f"{self.e.runtime.settings.namespace}.runs"


@pytest.fixture
async def s(kafka_settings, database):
    await database.execute("CREATE TABLE greeting (region text)")
    await database.execute("CREATE TABLE price (amount numeric PRIMARY KEY)")
    clock = await Clock.install(database)
    settings = replace(kafka_settings, job_grace=3600, kafka_partitions=1)
    async with (
        engine(settings, app) as e,
        AIOKafkaProducer(bootstrap_servers=settings.kafka_servers, max_request_size=1_040_000) as producer,
    ):
        for job in app.jobs:
            await e.client.job(job)
        yield Sender(e, producer, clock)


def start(id, job="greet", **fields):
    return {"type": "StartRun", "id": id, "job": job, **fields}


def control(kind, **fields):
    return {"type": f"{kind}Run", **fields}


LATER = {"start_at": "2999-01-01T00:00:00Z"}

# The value, a part of the reason, and the command id that gets `Failed`.
BAD = [
    (b"start it please", "not JSON", None),
    (b'{"type": "StartRun", "id": "cut", "job": "gre', "not JSON", "cut"),
    (b'{"type": "StartRun", "id": "latin", "job": "gr\xe9et"}', "not UTF-8", "latin"),
    (None, "null", None),
    (b"null", "null", None),
    (b"", "empty", None),
    (b"[" * 5000, "nested", None),
    (b'{"type": "StartRun", "id": "half", "job": "greet", "params": {"region": "\\ud800"}}', "surrogate", "half"),
    ({"type": "StartJob", "id": "type", "job": "greet"}, "Did you mean 'StartRun'", "type"),
    (start("field", parms={}), "Did you mean 'params'", "field"),
    (start("large", params={"region": "x" * 950_000}), "too large", "large"),
    (start("schema", params={"region": 7}), "Invalid parameters for greet", "schema"),
    (start("misspelt", params={"regoin": "x" * 100_000}), "Did you mean 'region'", "misspelt"),
    (start("no-ids", "collect"), "Start it with ids", "no-ids"),
    (start("has-ids", ids=[1]), "takes no ids", "has-ids"),
    (start("nul-id", "collect", ids=["a\0b"]), "does not fit", "nul-id"),
    (start("nan-id", "by_amount", ids=["NaN", "1"]), "id", "nan-id"),
    (start("nul-job", "gr\0eet"), "NUL", "nul-job"),
    (start("year", start_at="9999-12-31T23:59:59-23:00"), "start_at", "year"),
    (start("naive", start_at="2030-01-01T00:00:00"), "start_at", "naive"),
    (start("size", page_size=0), "page_size", "size"),
    (start("x" * 300), "'id'", None),
    (control("Pause", id="both"), "exactly one of", "both"),
    (control("Resume", id="extra", command_id="before", job="greet"), "Unknown field 'job'", "extra"),
    (control("Cancel", run_id="7"), "UUID", None),
]


async def test_every_bad_command_is_answered_and_holds_up_nothing(s):
    offsets = await s.send(start("before"), *(value for value, _, _ in BAD), start("behind"))
    assert [(await s.ended(id)).phase for id in ("before", "behind")] == ["Completed"] * 2

    published = await s.e.read(DEAD_LETTER, lambda events: len({event["id"] for event in events}) >= len(BAD))
    assert max(len(json.dumps(event)) for event in published) < 3000
    letters = {letter.offset: letter for letter in map(DeadLetter.model_validate, published)}
    assert sorted(letters) == offsets[1:-1]
    for offset, (_, cause, id) in zip(offsets[1:], BAD, strict=False):
        letter = letters[offset]
        assert (letter.kind, letter.topic, letter.partition) == ("command", s.topic, 0)
        assert cause in letter.reason
        assert (letter.run_id is None) == (id is None), letter

    ids = {id for _, _, id in BAD if id}
    events = await s.e.read(STATUS, lambda events: ids <= {event["command_id"] for event in events})
    answers = [event for event in events if event["command_id"] not in ("before", "behind")]
    assert {(event["command_id"], event["phase"], event["sequence"]) for event in answers} == {
        (id, "Failed", 1) for id in ids
    }
    assert await s.e.sql("SELECT count(*) FROM greeting") == [(2,)]


async def test_a_duplicate_repeats_the_status_and_a_reused_id_gets_only_a_dead_letter(s):
    await s.send(start("a", params={"region": "US"}), start("a", params={"region": "US"}))
    run = await s.ended("a")
    first = await s.statuses("a", 4)
    assert sorted(event["sequence"] for event in first) == [1, 1, 2, 3]

    _, other, unknown, broken = await s.obeyed(
        start("a", params={"region": "US"}), start("a", params={"region": "EU"}), start("a", "nope"), start("a", x=1)
    )
    assert (await s.statuses("mark-1", 1)) and (await s.statuses("a", 5))[4:] == [first[-1]]
    letters = await s.letters(3)
    assert [(letter.offset, letter.run_id) for letter in letters] == [(other, None), (unknown, None), (broken, None)]
    assert "Use a new id" in letters[0].reason
    assert await s.client.get("a") == run
    assert await s.e.sql("SELECT * FROM greeting") == [("US",)]

    await s.obeyed(start("bad", x=1), start("bad", x=1), start("worse", ids=[1]), start("worse", ids=[1]))
    for id in ("bad", "worse"):
        answer, again = await s.statuses(id, 2)
        assert answer == again
    assert len(await s.letters(5)) == 5

    await s.obeyed(*[{"type": "StartRun", "job": "greet", **LATER}] * 2)
    assert len(await s.client.runs(job="greet", state="running")) == 2, "without ids, they are two commands"


async def test_an_unknown_job_has_a_grace_and_its_dead_letter_can_be_replayed(s):
    await s.obeyed(
        start("soon", "deployed_soon"),
        start("late", "deployed_late", params={"region": "US"}),
        control("Pause", command_id="soon"),
    )
    assert await s.held() == 3
    await s.deploy("deployed_soon")
    assert [event["phase"] for event in await s.statuses("soon", 2)] == ["Started", "Paused"]

    await s.clock.advance("61m")
    failed = await s.ended("late")
    assert failed.phase == "Failed" and "No worker has registered a job named 'deployed_late'" in failed.message
    (letter,) = await s.letters(1)
    assert (letter.command_id, letter.run_id, await s.held()) == ("late", failed.run_id, 0)

    with pytest.raises(LookupError, match="deployed_late"):
        await s.client.replay_dead_letter(letter.id)
    await s.deploy("deployed_late")
    once, twice = [await s.client.replay_dead_letter(letter.id) for _ in range(2)]
    (replay,) = await s.client.runs(parent_id=failed.run_id)
    assert (once.replay_id, twice.replay_id, replay.params) == (replay.run_id, replay.run_id, {"region": "US"})


async def test_pause_resume_and_cancel_by_either_id(s):
    await s.obeyed(start("r", **LATER))
    run_id = (await s.run("r")).run_id
    pause = control("Pause", id="p1", command_id="r")
    await s.obeyed(pause, control("Resume", run_id=run_id.upper()), pause)
    assert (await s.client.get("r")).state == "running", "a repeated pause must not undo the resume"
    await s.obeyed(control("Pause", run_id=run_id), control("Cancel", command_id="r"), control("Resume", run_id=run_id))
    assert [(event["phase"], event["sequence"]) for event in await s.statuses("r", 7)] == [
        *(("Started", 1), ("Paused", 2), ("Resumed", 3), ("Resumed", 3)),
        *(("Paused", 4), ("Cancelled", 5), ("Cancelled", 5)),
    ]
    assert await s.client.dead_letters() == []


async def test_a_control_that_overtakes_its_start_waits_for_it(s):
    await s.obeyed(
        control("Cancel", command_id="cancelled"),
        control("Pause", command_id="resumed"),
        control("Cancel", command_id="never"),
        control("Cancel", command_id="slow"),
    )
    await s.obeyed(
        start("cancelled"), start("resumed", params={"region": "US"}), control("Resume", command_id="resumed")
    )
    assert [event["phase"] for event in await s.statuses("resumed", 5)] == [
        *("Started", "Paused", "Resumed", "Progress", "Completed")
    ]
    assert [event["phase"] for event in await s.statuses("cancelled", 2)] == ["Started", "Cancelled"]
    assert await s.e.sql("SELECT * FROM greeting") == [("US",)]

    await s.clock.advance("40m")
    await s.obeyed(start("slow", "deployed_slowly"))
    await s.clock.advance("40m")
    (letter,) = await s.letters(1)
    assert "CancelRun names 'never'" in letter.reason
    await s.deploy("deployed_slowly")
    assert (await s.ended("slow")).phase == "Cancelled", "it outlasts its grace while its start is held"


async def test_start_at_unique_key_and_the_workers_own_validators(s):
    at = (await s.clock.now() + timedelta(minutes=30)).isoformat()
    await s.obeyed(start("first", unique_key="k", start_at=at), start("second", unique_key="k"))
    first, second = await s.run("first"), await s.ended("second")
    assert (first.phase, second.phase) == ("Started", "Failed") and first.run_id in second.message
    (letter,) = await s.letters(1)
    with pytest.raises(Conflict, match="unique_key"):
        await s.client.replay_dead_letter(letter.id)
    assert await s.e.sql("SELECT * FROM greeting") == []

    await s.clock.advance("31m")
    assert (await s.ended("first")).phase == "Completed"
    replay_id = (await s.client.replay_dead_letter(letter.id)).replay_id
    assert (await s.client.wait(replay_id, timeout=60)).phase == "Completed"

    await s.send(start("mars", params={"region": "Mars"}))
    mars = await s.ended("mars")
    assert mars.phase == "Failed" and "nobody lives there" in mars.message
    (letter,) = await s.letters(1)
    assert (letter.kind, letter.command_id) == ("command", "mars") and "nobody lives there" in letter.reason


def records(*commands):
    values = [json.dumps(command).encode() if isinstance(command, dict) else command for command in commands]
    return [Record(Partition(COMMANDS, 0), offset, 1, None, value, []) for offset, value in enumerate(values)]


@contextlib.asynccontextmanager
async def by_hand(settings):
    """An engine, and a way to deliver records to core as often as the test likes."""
    async with engine(replace(settings, job_grace=3600), app) as e:
        await e.client.job("by_amount")

        async def deliver(batch):
            commands = Commands(e.runtime, Catalog(e.runtime.database))
            for orders in in_batches(batch):
                await e.runtime.patiently("test", lambda orders=orders: commands.obey(orders))

        yield e, deliver


async def test_redelivery_changes_nothing(settings):
    """Seeded mixes of commands, delivered once, and then again from any offset as after a rebalance."""
    async with by_hand(settings) as (e, deliver):
        rng, sent = random.Random(7), []
        for _ in range(150):
            id = f"r{rng.randrange(25)}"
            sent.append(
                rng.choice(
                    [
                        *[start(id, **LATER)] * 4,
                        start(id, limit=1, **LATER),
                        start(id, wrong=1),
                        start(f"{id}-unknown", "nope"),
                        {"type": "StartRun", "job": "greet", **LATER},
                        *[control(kind, command_id=id) for kind in ("Pause", "Resume") * 2 + ("Cancel",)],
                        control("Cancel", id=f"{id}-bad"),
                        b"junk",
                    ]
                )
            )
        everything = records(*sent)

        async def state():
            held = await e.sql(f"SELECT id FROM {settings.namespace}.held_commands ORDER BY position")
            return await e.client.runs(limit=1000), await e.client.dead_letters(limit=1000), held

        await deliver(everything)
        once = await state()
        assert {run.state for run in once[0]} == {"running", "paused", "cancelled", "failed"} and all(once)
        for offset in (0, 61, 140):
            await deliver(everything[offset:])
            assert await state() == once


async def test_a_bad_control_fails_under_its_own_id_and_harms_no_run(s):
    await s.obeyed(
        start("live", **LATER),
        start("held", "deployed_soon"),
        *(control("Cancel", id=id) for id in ("live", "held", "overtaken")),
        start("overtaken", **LATER),
        control("Pause", id="p1", command_id="live", job="greet"),
        control("Pause", id="lost", command_id="never"),
        control("Pause", command_id="never"),
    )
    await s.deploy("deployed_soon")
    await s.run("held")
    await s.clock.advance("61m")
    letters = await s.letters(6)
    assert [letter.command_id for letter in letters if letter.run_id] == ["overtaken", "p1", "lost"]
    for letter in letters[2:5]:
        failed = [event for event in await s.statuses(letter.command_id, 1) if event["run_id"] == letter.run_id]
        assert [(event["phase"], event["job"], event["message"]) for event in failed] == [("Failed", "", letter.reason)]
    assert [(await s.client.get(id)).phase for id in ("live", "held", "overtaken")] == ["Started"] * 3

    await s.obeyed(control("Pause", id="p1", command_id="live"))
    assert (await s.client.get("live")).phase == "Paused", "corrected, it may keep its id"


async def test_two_replicas_that_read_the_same_records_obey_them_once(settings):
    """As when a replica that was frozen wakes up after its partition has moved."""
    async with by_hand(settings) as (e, deliver):
        ids = [f"r{n}" for n in range(20)]
        script = [(control("Pause", command_id=id), start(id, **LATER), control("Resume", command_id=id)) for id in ids]
        everything = records(b"junk", *(command for commands in script for command in commands))
        await asyncio.gather(deliver(everything), deliver(everything))

        async def all_resumed():
            return [(run.phase, run.sequence) for run in await e.client.runs()] == [("Resumed", 3)] * len(ids)

        await until(all_resumed, 60)
        assert len(await e.client.dead_letters()) == 1


async def test_a_command_that_the_database_refuses_fails_alone(settings):
    async with by_hand(settings) as (e, deliver):
        await e.sql(f"ALTER TABLE {settings.namespace}.runs ADD CHECK (params NOT LIKE '%poison%')")
        await deliver(records(start("a", **LATER), start("b", params={"region": "poison"}), start("c", **LATER)))
        assert [(await e.client.get(id)).phase for id in "abc"] == ["Started", "Failed", "Started"]
        (letter,) = await e.client.dead_letters()
        assert letter.offset == 1 and "CheckViolationError" in letter.reason and "poison" not in letter.reason


def test_batches_are_bounded_and_lock_one_run():
    large = start("large", "collect", ids=list(range(100_000)))
    batches = list(in_batches(records(*[large] * 4, control("Pause", command_id="a"), *[start("small")] * 501)))
    assert [len(batch) for batch in batches] == [3, 2, 500, 1]
    assert 2 * len(json.dumps(large)) < BATCH_BYTES


def test_a_held_command_comes_back_unchanged():
    sent = start(7, params={"big": 2**70, "nul": "a\0b"}, ids=[2**70, "007", [1, "a"]], **LATER)
    order = Order.read(*records(sent))
    assert Order.released(order.held().received) == replace(order, was_held=True)
