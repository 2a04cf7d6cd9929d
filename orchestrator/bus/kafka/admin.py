"""Topics and their offsets. Each call has its own connection, so it never queues behind a fetch."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any

from aiokafka.errors import KafkaError, LeaderNotAvailableError, for_code
from aiokafka.protocol.admin import CreateTopicsRequest
from aiokafka.protocol.offset import OffsetRequest
from aiokafka.structs import TopicPartition

from orchestrator.bus.base import COMMANDS, DEAD_LETTER, HEARTBEAT, STATUS, BusUnavailable, Partition
from orchestrator.bus.kafka.cluster import FAILURES, Cluster, refresh
from orchestrator.settings import Settings

EARLIEST, LATEST = -2, -1
READ_COMMITTED = 1

_TIMEOUT = 15.0
_EXISTS = 36
_DENIED = (29, 31)


async def check(cluster: Cluster, topics: Sequence[str]) -> None:
    async with _connected(cluster, topics) as client:
        if problem := cluster.missing(client, topics):
            raise BusUnavailable(problem)


async def offsets_at(cluster: Cluster, topic: str, which: int) -> dict[Partition, int]:
    async with _connected(cluster, [topic]) as client:
        if problem := cluster.missing(client, [topic]):
            raise BusUnavailable(problem)
        return await list_offsets(cluster, client, cluster.partitions(client, [topic]), which)


async def create_topics(cluster: Cluster, topics: Sequence[str]) -> None:
    async with _connected(cluster, topics) as client:
        # Asking for a topic that exists needs the right to create it, which we may not have.
        missing = [topic for topic in dict.fromkeys(topics) if not cluster.partitions(client, [topic])]
        if not missing:
            return
        brokers = len(client.cluster.brokers())
        request = CreateTopicsRequest(
            create_topic_requests=[_describe(cluster, topic, brokers) for topic in missing],
            timeout=int(_TIMEOUT * 1000),
            validate_only=False,
        )
        controller = client.cluster.controller
        reply = await client.send(controller.nodeId if controller else client.get_random_node(), request)
        for name, code, message in reply.topic_errors:
            if code in _DENIED:
                raise BusUnavailable(
                    f"Kafka does not allow us to create the topic {name}. "
                    "Ask its administrator to create it and grant access to it."
                )
            if code not in (0, _EXISTS):
                raise BusUnavailable(f"Kafka refused to create the topic {name}: {message or for_code(code).message}")
        # A topic is usable only once its leaders answer for it.
        while cluster.missing(client, missing):
            await asyncio.sleep(0.01)
            await refresh(client)
        await list_offsets(cluster, client, cluster.partitions(client, missing), LATEST)


async def list_offsets(
    cluster: Cluster, client: Any, partitions: Iterable[Partition], which: int
) -> dict[Partition, int]:
    """Waits out changes of leader."""
    wanted = {TopicPartition(cluster.name(partition.topic), partition.number): partition for partition in partitions}
    async with asyncio.timeout(_TIMEOUT):
        while True:
            try:
                return await _ask_leaders(client, wanted, which)
            except KafkaError as error:
                if not error.retriable:
                    raise
            await asyncio.sleep(0.02)
            await refresh(client)


async def _ask_leaders(client: Any, wanted: dict[Any, Partition], which: int) -> dict[Partition, int]:
    requests: dict[int, dict[str, list[tuple[int, int]]]] = defaultdict(lambda: defaultdict(list))
    for key in wanted:
        leader = client.cluster.leader_for_partition(key)
        if leader in (None, -1):
            raise LeaderNotAvailableError(key)
        requests[leader][key.topic].append((key.partition, which))
    offsets = {}
    for leader, topics in requests.items():
        reply = await client.send(leader, OffsetRequest(-1, READ_COMMITTED, list(topics.items())))
        for name, answers in reply.topics:
            for number, code, _, offset in answers:
                if code:
                    raise for_code(code)(name)
                offsets[wanted[TopicPartition(name, number)]] = offset
    return offsets


@contextlib.asynccontextmanager
async def _connected(cluster: Cluster, topics: Sequence[str]) -> AsyncIterator[Any]:
    try:
        async with asyncio.timeout(_TIMEOUT), cluster.connect(topics) as client:
            yield client
    except FAILURES as error:
        cause = "it did not answer in time" if isinstance(error, TimeoutError) else error
        raise BusUnavailable(f"Kafka at {cluster.settings.kafka_servers} is not ready: {cause}.") from error


def _describe(cluster: Cluster, topic: str, brokers: int) -> tuple[str, int, int, list[Any], list[tuple[str, str]]]:
    partitions, retention = _shape(cluster.settings, topic)
    replicas = cluster.settings.kafka_replication or min(3, brokers)
    config = {
        "cleanup.policy": "delete",
        "retention.ms": str(int(retention * 1000)),
        "min.insync.replicas": "2" if replicas >= 3 else "1",
    }
    return cluster.name(topic), partitions, replicas, [], list(config.items())


def _shape(settings: Settings, topic: str) -> tuple[int, float]:
    return {
        COMMANDS: (settings.kafka_partitions or 4, settings.kafka_commands_retention),
        STATUS: (settings.kafka_partitions or 4, settings.kafka_status_retention),
        DEAD_LETTER: (1, settings.kafka_dead_letter_retention),
        HEARTBEAT: (1, settings.kafka_heartbeat_retention),
    }.get(topic, (settings.kafka_partitions or 8, settings.kafka_work_retention))
