"""Kafka's own hazards: foreign producers, lost topics, outages, TLS and SASL."""

import asyncio
import subprocess
from dataclasses import replace

import confluent_kafka
import pytest
from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.record.default_records import _DefaultRecordBatchBuilderPy

from orchestrator.bus.base import COMMANDS, HEARTBEAT, BusUnavailable
from orchestrator.bus.kafka import KafkaBus
from orchestrator.settings import Settings
from tests.integration.buses import commit_all, numbered, receive, values
from tests.servers.kafka import Listener, LocalKafka
from tests.waiting import until


@pytest.fixture
async def bus(kafka_servers, namespace):
    async with KafkaBus(Settings(kafka_servers=kafka_servers, namespace=namespace)) as bus:
        await bus.create_topics([COMMANDS, HEARTBEAT])
        yield bus


class _RawName(str):
    def encode(self, *_):
        return super().encode(errors="surrogateescape")


@pytest.mark.parametrize("codec", range(5), ids=["none", "gzip", "snappy", "lz4", "zstd"])
async def test_an_undecodable_record_costs_no_neighbour(bus, kafka_servers, namespace, codec):
    batch = _DefaultRecordBatchBuilderPy(2, codec, False, -1, -1, -1, 10_000)
    for n, header in enumerate(["good", "\udcff", "good"]):
        batch.append(n, None, None, b"%500d" % n, [(_RawName(header), b"")])
    async with AIOKafkaProducer(bootstrap_servers=kafka_servers) as producer:
        request = ProduceRequest(None, -1, 5000, [(f"{namespace}.{HEARTBEAT}", [(0, bytes(batch.build()))])])
        await producer.partitions_for(f"{namespace}.{HEARTBEAT}")
        leader = producer.client.cluster.leader_for_partition(TopicPartition(f"{namespace}.{HEARTBEAT}", 0))
        await producer.client.send(leader, request)
    async with bus.consume([HEARTBEAT], group=None, start="earliest") as consumer:
        first, bad, last = await receive(consumer, 3)
    assert values([first, last]) == [0, 2]
    assert (bad.offset, bad.undecodable) == (1, "a header's name is not UTF-8")


async def test_aborted_records_are_hidden_and_keys_land_where_librdkafka_puts_them(bus, kafka_servers, namespace):
    producer = confluent_kafka.Producer({"bootstrap.servers": kafka_servers, "transactional.id": namespace})
    producer.init_transactions()
    for first, end in (100, producer.abort_transaction), (0, producer.commit_transaction):
        producer.begin_transaction()
        for key, value, _ in numbered(first, first + 10):
            producer.produce(f"{namespace}.{COMMANDS}", value, key)
        producer.flush()
        end()
    await bus.publish(COMMANDS, numbered(10))
    async with bus.consume([COMMANDS], group=None, start="earliest") as consumer:
        records = await receive(consumer, 20)
    assert values(records) == sorted([*range(10)] * 2)
    assert len({(record.key, record.partition) for record in records}) == 10


@pytest.mark.parametrize("group", [None, "g"])
async def test_a_topic_that_is_made_again_is_read_from_its_start(bus, kafka_servers, namespace, group):
    async def gone():
        try:
            await bus.check([HEARTBEAT])
        except BusUnavailable:
            return True

    async with bus.consume([HEARTBEAT], group=group, start="latest") as consumer:
        await bus.publish(HEARTBEAT, numbered(5))
        await commit_all(consumer, await receive(consumer, 5))
        admin = AIOKafkaAdminClient(bootstrap_servers=kafka_servers)
        await admin.start()
        await admin.delete_topics([f"{namespace}.{HEARTBEAT}"])
        await admin.close()
        await until(gone)
        await until(lambda: not consumer.assignment)
        await bus.create_topics([HEARTBEAT])
        await bus.publish(HEARTBEAT, numbered(10, 20))
        assert values(await receive(consumer, 10)) == list(range(10, 20))


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    """A broker that may be stopped, creates topics when asked about them, and has a TLS listener with SASL."""
    folder = tmp_path_factory.mktemp("tls")
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(f"openssl {request} -keyout key -out cert".split(), cwd=folder, check=True, capture_output=True)
    (folder / "both").write_text((folder / "key").read_text() + (folder / "cert").read_text())
    module = "org.apache.kafka.common.security"
    properties = {
        "auto.create.topics.enable": "true",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": str(folder / "both"),
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512",
        "listener.name.safe.plain.sasl.jaas.config": f'{module}.plain.PlainLoginModule required user_alice="hunter2";',
        "listener.name.safe.scram-sha-512.sasl.jaas.config": f"{module}.scram.ScramLoginModule required;",
    }
    scram = ["--add-scram", "SCRAM-SHA-512=[name=alice,password=hunter2]"]
    with LocalKafka(listeners=[Listener("SAFE", "SASL_SSL")], properties=properties, format_options=scram) as kafka:
        yield kafka, str(folder / "cert")


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-512"])
async def test_tls_and_sasl_work_and_their_mistakes_are_named(private, namespace, mechanism):
    kafka, certificate = private
    settings = Settings(
        namespace=namespace,
        kafka_servers=kafka.servers_for("SAFE"),
        kafka_security_protocol="SASL_SSL",
        kafka_ca_file=certificate,
        kafka_sasl_mechanism=mechanism,
        kafka_username="alice",
        kafka_password="hunter2",
    )
    assert "hunter2" not in repr(settings)
    async with KafkaBus(settings) as bus, bus.consume([HEARTBEAT], group=None, start="earliest") as consumer:
        await bus.create_topics([HEARTBEAT])
        await bus.publish(HEARTBEAT, numbered(1))
        assert values(await receive(consumer, 1)) == [0]
    for mistake, cause in [
        ({"kafka_password": "wrong"}, "authentication failed"),
        ({"kafka_ca_file": None}, "certificate is not trusted"),
        ({"kafka_sasl_mechanism": "SCRAM-SHA-256"}, "does not offer this SASL mechanism"),
        ({"kafka_ca_file": None, "kafka_security_protocol": "SASL_PLAINTEXT"}, "SECURITY_PROTOCOL"),
    ]:
        with pytest.raises(BusUnavailable, match=cause):
            await KafkaBus(replace(settings, **mistake)).check()


async def test_topics_are_never_auto_created_and_an_outage_is_survived(private, namespace):
    kafka, _ = private
    before = asyncio.all_tasks()
    settings = Settings(namespace=namespace, kafka_servers=kafka.servers, kafka_send_timeout=2)
    async with KafkaBus(settings) as bus, bus.consume([COMMANDS], group="g", start="earliest") as consumer:
        with pytest.raises(BusUnavailable, match="orchestrator migrate"):
            await bus.publish(COMMANDS, numbered(1))
        await bus.create_topics([COMMANDS])
        assert len(await bus.end_offsets(COMMANDS)) == 4
        await bus.publish(COMMANDS, numbered(10))
        await commit_all(consumer, await receive(consumer, 10))
        await asyncio.to_thread(kafka.stop)
        with pytest.raises(BusUnavailable, match="no acknowledgement"):
            await bus.publish(COMMANDS, numbered(100, 200))
        assert await consumer.poll(0.05) == []
        await asyncio.to_thread(kafka.start)
        async with KafkaBus(replace(settings, kafka_send_timeout=20)) as patient:
            await patient.end_offsets(COMMANDS)  # waits for the leaders
        await bus.publish(COMMANDS, numbered(10, 20))
        assert values(await receive(consumer, 10)) == list(range(10, 20))
        await asyncio.to_thread(kafka.kill)
    await until(lambda: asyncio.all_tasks() <= before, message="no task is left behind")
    await asyncio.to_thread(kafka.start)
