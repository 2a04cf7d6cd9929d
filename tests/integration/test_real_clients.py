"""Programs that share no code with us start runs and follow them."""

import asyncio
import json
import subprocess

import confluent_kafka
import pytest
from cloudevents.core.bindings import kafka as binding
from cloudevents.core.v1.event import CloudEvent
from orchestrator_events import CancelRun, JobStatus, StartRun

from orchestrator import App, Ids, Page
from orchestrator.bus.kafka import fetcher
from orchestrator.subscribers.service import subscriber_service
from tests import docs
from tests.engine import engine
from tests.processes import Processes
from tests.servers.tools import require
from tests.subscribing import PATIENCE
from tests.waiting import until

CODECS = {"gzip": 1, "snappy": 2, "lz4": 3, "zstd": 4}
TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
STORY = [("Started", 1), ("Progress", 2), ("Completed", 3)]


@pytest.fixture
def app():
    app = App()

    @app.job(source=Ids())
    async def enrich_accounts(page: Page): ...

    return app


def command(id):
    # librdkafka sends a batch uncompressed unless compressing makes it smaller.
    fields = {"type": "StartRun", "id": id, "job": "enrich_accounts", "ids": [1, 2, 3], "params": {"pad": "x" * 2000}}
    return json.dumps(fields)


def stories(events):
    found = {}
    for event in events:
        found.setdefault(event["command_id"], {})[event["phase"], event["sequence"]] = None
    return {id: list(story) for id, story in found.items()}


async def follow(settings, endings):
    """Status messages, through confluent-kafka, until so many runs have completed."""
    options = {"bootstrap.servers": settings.kafka_servers, "group.id": settings.namespace}
    consumer, messages = confluent_kafka.Consumer(options | {"auto.offset.reset": "earliest"}), []

    async def ended():
        messages.extend(each for each in await asyncio.to_thread(consumer.consume, 100, 0.05) if not each.error())
        return len({each.key() for each in messages if json.loads(each.value())["phase"] == "Completed"}) >= endings

    try:
        consumer.subscribe([f"{settings.namespace}.status"])
        await until(ended, PATIENCE)
    finally:
        await asyncio.to_thread(consumer.close)
    return messages


def send(settings, value, headers=None, **options):
    producer = confluent_kafka.Producer({"bootstrap.servers": settings.kafka_servers} | options)
    producer.produce(f"{settings.namespace}.commands", value, headers=headers)
    assert producer.flush(PATIENCE) == 0


@pytest.fixture
def codecs_read(monkeypatch):
    """The compression of the batches that reached us, by its number on the wire."""
    found, decode = set(), fetcher.decode

    def noting(partition, data, *rest):
        position = 0
        while partition.topic == "commands" and position + 23 <= len(data):
            found.add(data[position + 22] & 7)
            position += 12 + int.from_bytes(data[position + 8 : position + 12])
        return decode(partition, data, *rest)

    monkeypatch.setattr(fetcher, "decode", noting)
    return found


async def test_confluent_kafka_with_every_codec_and_transactions(kafka_settings, app, codecs_read):
    def transact():
        options = {"bootstrap.servers": kafka_settings.kafka_servers, "transactional.id": kafka_settings.namespace}
        producer = confluent_kafka.Producer(options)
        producer.init_transactions(PATIENCE)
        for id, end in (("aborted", producer.abort_transaction), ("committed", producer.commit_transaction)):
            producer.begin_transaction()
            producer.produce(f"{kafka_settings.namespace}.commands", command(id), partition=0)
            assert producer.flush(PATIENCE) == 0  # Or the abort would only drop it from the producer's queue.
            end(PATIENCE)

    async with engine(kafka_settings, app) as e:
        sends = [asyncio.to_thread(send, kafka_settings, command(c), **{"compression.type": c}) for c in CODECS]
        await asyncio.gather(asyncio.to_thread(transact), *sends)
        events = [json.loads(message.value()) for message in await follow(kafka_settings, 5)]
        assert stories(events) == dict.fromkeys([*CODECS, "committed"], STORY)
        assert len(await e.client.runs()) == 5 and await e.client.dead_letters() == []
    assert codecs_read >= set(CODECS.values())


async def test_kcat_with_every_codec_as_the_manual_shows(kafka_settings, app, tmp_path, codecs_read):
    require("kcat")
    produce, consume = docs.blocks("docs/events.md", "Start a run and follow it", "sh")
    servers, namespace = kafka_settings.kafka_servers, kafka_settings.namespace
    async with engine(kafka_settings, app):
        with Processes(kafka_settings, tmp_path, {"KAFKA": servers, "NAMESPACE": namespace}) as processes:
            follower = processes.start("-c", consume, program=["sh"])
            await processes.run("-c", produce, program=["sh"])
            for codec in CODECS:
                arguments = ["kcat", "-P", "-b", servers, "-t", f"{namespace}.commands", "-z", codec]
                await asyncio.to_thread(subprocess.run, arguments, input=command(codec), text=True, check=True)
            await until(lambda: follower.stdout.count('"phase":"Completed"') >= 5, PATIENCE)
            await until(lambda: follower.stdout.endswith("\n"))
    assert stories(map(json.loads, follower.stdout.splitlines())) == dict.fromkeys([*CODECS, "crm-42"], STORY)
    assert codecs_read >= set(CODECS.values())


async def test_cloudevents_and_trace_context_carry_through(kafka_settings, app):
    @app.subscriber(phases="Completed", start="beginning")
    async def follow_up(status, delivery):
        if status.command_id == "plain":
            delivery.start("enrich_accounts", ids=[4])

    async with engine(kafka_settings, app, services=[subscriber_service(app, None)]):
        await asyncio.to_thread(send, kafka_settings, command("plain"), {"traceparent": TRACE})
        for mode, write in (("binary", binding.to_binary_event), ("structured", binding.to_structured_event)):
            attributes = {"type": "StartRun", "source": "crm", "id": mode, "traceparent": TRACE}
            message = write(CloudEvent(attributes, {"job": "enrich_accounts", "ids": [1]}))
            await asyncio.to_thread(send, kafka_settings, message.value, message.headers)
        messages = await follow(kafka_settings, 4)
    events = [binding.from_binary_event(binding.KafkaMessage(dict(m.headers()), m.key(), m.value())) for m in messages]
    assert stories(event.get_data() for event in events) == dict.fromkeys(
        ["plain", "binary", "structured", None], STORY
    )
    for message, event in zip(messages, events, strict=True):
        data = event.get_data()
        assert (event.get_type(), event.get_id(), message.key().decode()) == ("JobStatus", data["id"], data["run_id"])
        assert data["traceparent"] == dict(message.headers())["traceparent"].decode() == TRACE


def test_the_manuals_messages_and_models():
    shown, cancel = docs.blocks("docs/events.md", language="json")
    example = docs.load("docs/events.md", "The contract")
    assert not example.has_ended(shown.encode()) and JobStatus.model_validate_json(shown).command_id == "crm-42"
    assert CancelRun.model_validate_json(cancel).command_id == "crm-42"
    assert StartRun.model_validate_json(example.command).ids == [1, 2, 3]
